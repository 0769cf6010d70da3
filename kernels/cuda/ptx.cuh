/* The instructions that C++ cannot spell. All of the inline PTX is here, and the simulator has a twin of each wrapper.
 *
 * A warp holds a 16 x 16 block as 8 numbers a lane, in four 8 x 8 quarters. Of quarter q, a lane has row lane / 4 and
 * columns 2 (lane % 4) and the next, as its numbers 2q and 2q + 1. Sums and left operands count their quarters down
 * and then across. Right operands, whose rows are the product's columns, count across and then down. */
#pragma once
#include <stdint.h>

namespace gpu {

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;

/* What mma computes, on fp32 blocks, with no tensor core and so no rounding of the operands. */
inline __device__ void mma_by_shuffles(float (&c)[8], const float (&a)[8], const float (&b)[8]);

#ifdef __CUDACC__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

inline __device__ char *shared_memory() {
    extern __shared__ __align__(128) char block_memory[];
    return block_memory;
}

inline __device__ uint32_t shared_address(const void *pointer) { return (uint32_t)__cvta_generic_to_shared(pointer); }

/* Begins to copy 4 or 16 aligned bytes to shared memory. If not `present`, it reads nothing and writes zeros. */
template <int BYTES> __device__ void copy_async(void *to, const void *from, bool present) {
    uint32_t target = shared_address(to), size = present ? BYTES : 0;
    size_t source = __cvta_generic_to_global(from);
    if (BYTES == 16)
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(size)
                     : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source), "r"(size) : "memory");
}

/* Closes this thread's group of copies, which may be empty. */
inline __device__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/* Waits for all but this thread's latest PENDING groups. Other threads see the bytes after a barrier. */
template <int PENDING> __device__ void wait_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Loads four 8 x 8 bf16 quarters. Lane 8q + r gives the address of row r of quarter q. */
template <bool TRANSPOSE> __device__ void load_quarters(uint32_t (&to)[4], const void *row) {
    if (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(shared_address(row))
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(shared_address(row))
                     : "memory");
}

/* c += a bᵀ on 16 x 16 blocks. One instruction makes 8 columns. */
inline __device__ void mma(float (&c)[8], const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    UNROLL for (int half = 0; half < 2; half++) {
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(c[4 * half]), "+f"(c[4 * half + 1]), "+f"(c[4 * half + 2]), "+f"(c[4 * half + 3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * half]), "r"(b[2 * half + 1]));
    }
}

inline __device__ void mma(float (&c)[8], const float (&a)[8], const float (&b)[8]) { mma_by_shuffles(c, a, b); }

/* Rounds two numbers to the nearest bf16. The instruction's first operand goes to the upper half. */
inline __device__ uint32_t round_pair(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* 2 to the x, within 2 units in the last place. Results below 2 to the -126 are 0. */
inline __device__ float power_of_2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

/* 16 aligned bytes to global memory. Written in C++, this store is often split in four. */
inline __device__ void store_chunk(void *to, const uint32_t *words) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

inline __device__ void prefetch(const void *from) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(from)));
}
#endif

inline __device__ void mma_by_shuffles(float (&c)[8], const float (&a)[8], const float (&b)[8]) {
    int lane = threadIdx.x % WARP;
    NO_UNROLL for (int holder = 0; holder < 4; holder++) { /* each of four neighbours holds a quarter of the depth */
        float left[8], right[2][8];                        /* right[i] serves this lane's columns i and 8 + i */
        UNROLL for (int i = 0; i < 8; i++) {
            left[i] = __shfl_sync(ALL_LANES, a[i], lane / 4 * 4 + holder);
            right[0][i] = __shfl_sync(ALL_LANES, b[i], lane % 4 * 8 + holder);
            right[1][i] = __shfl_sync(ALL_LANES, b[i], lane % 4 * 8 + 4 + holder);
        }
        UNROLL for (int i = 0; i < 8; i++) {
            UNROLL for (int k = 0; k < 4; k++) c[i] += left[k / 2 * 4 + (i & 2) + k % 2] * right[i % 2][(i & 4) + k];
        }
    }
}

} // namespace gpu
