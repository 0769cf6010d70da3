/* Asynchronous copies, ldmatrix and mma, after the PTX manual. */
#include "tests/sim/device.h"

#include <vector>

namespace sim {

static void require_shared(const void *address, size_t bytes, Site site) {
    size_t offset = (const char *)address - running.shared;
    if (offset > running.shared_bytes || offset + bytes > running.shared_bytes)
        refuse(site, "an address outside shared memory");
    if (offset % bytes) refuse(site, "a misaligned address in shared memory");
}

/* A copy spoils its target at once and fills it as late as it may: at the wait that covers its group. */
struct Copy {
    void *to;
    const void *from; /* NULL for zeros */
    int bytes, group;
};

static struct {
    std::vector<Copy> pending;
    int open_group;
} copies_of[1024];

void begin_copy(void *to, const void *from, int bytes, Site site) {
    require_shared(to, bytes, site);
    auto &copies = copies_of[running.thread.x];
    copies.pending.push_back({to, from, bytes, copies.open_group});
    bytes == 16 ? memset(to, 0xff, 16) : memset(to, 0xff, 4);
}

void close_copies(Site site) {
    auto &copies = copies_of[running.thread.x];
    bool empty = copies.pending.empty() || copies.pending.back().group < copies.open_group;
    if (!empty || !planted(LOST_EMPTY_COMMIT, site)) copies.open_group++;
}

void finish_copies(int groups_left, Site site) {
    static const char zeros[16] = {};
    if (planted(LOST_WAIT, site)) return;
    if (planted(WAIT_OFF_BY_ONE, site)) groups_left++;
    auto &copies = copies_of[running.thread.x];
    auto copy = copies.pending.begin();
    for (; copy != copies.pending.end() && copy->group < copies.open_group - groups_left; ++copy) {
        const void *from = copy->from ? copy->from : zeros;
        copy->bytes == 16 ? memcpy(copy->to, from, 16) : memcpy(copy->to, from, 4);
    }
    copies.pending.erase(copies.pending.begin(), copy);
}

void forget_copies() {
    copies_of[running.thread.x].pending.clear();
    copies_of[running.thread.x].open_group = 0;
}

template <bool TRANSPOSE> void ldmatrix(const Operands *lanes, Site site) {
    Bugs *bugs = simulated_bugs();
    for (int matrix = 0; matrix < 4; matrix++) {
        uint16_t elements[8][8];
        unsigned banks = 0; /* in eight groups of 16 bytes */
        for (int row = 0; row < 8; row++) {
            const void *address = lanes[8 * matrix + row].a;
            require_shared(address, 16, site);
            memcpy(elements[row], address, 16);
            banks |= 1 << (uintptr_t)address / 16 % 8;
        }
        bugs->matrix_loads++;
        bugs->bank_conflicts += banks != 0xff;
        for (int lane = 0; lane < 32; lane++) {
            int group = lane / 4, pair = lane % 4 * 2;
            uint32_t low = TRANSPOSE ? elements[pair][group] : elements[group][pair];
            uint32_t high = TRANSPOSE ? elements[pair + 1][group] : elements[group][pair + 1];
            ((uint32_t *)lanes[lane].result)[matrix] = low | high << 16;
        }
    }
}

template void ldmatrix<false>(const Operands *, Site);
template void ldmatrix<true>(const Operands *, Site);

static float number(const float *registers, int i) { return registers[i]; }
static float number(const uint32_t *registers, int i) { return bf16_to_float(registers[i / 2] >> i % 2 * 16); }

/* Two m16n8k16 side by side: the second has b's numbers 4 to 7, and c's. The whole warp's product is made at once.
 * It only moves between arrays of fixed size, and the sanitizers would slow it tenfold. */
template <typename Register>
__attribute__((no_sanitize("address", "undefined"))) void mma(const Operands *lanes, Site) {
    typedef float Row __attribute__((vector_size(64)));
    float a[16][16], b[16][16], c[16][16]; /* (m, k), (k, n) and (m, n) */
    for (int lane = 0; lane < 32; lane++) {
        int group = lane / 4, pair = lane % 4 * 2;
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = number((const Register *)lanes[lane].a, i);
            b[pair + i % 2 + i / 2 % 2 * 8][group + i / 4 * 8] = number((const Register *)lanes[lane].b, i);
        }
    }
    for (int m = 0; m < 16; m++) {
        Row sums = {};
#pragma GCC unroll 16
        for (int k = 0; k < 16; k++) {
            Row row;
            memcpy(&row, b[k], sizeof row);
            sums += a[m][k] * row;
        }
        memcpy(c[m], &sums, sizeof sums);
    }
    for (int lane = 0; lane < 32; lane++) {
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++)
            ((float *)lanes[lane].result)[i] += c[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8];
    }
}

template void mma<float>(const Operands *, Site);
template void mma<uint32_t>(const Operands *, Site);

} // namespace sim
