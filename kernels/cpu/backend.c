/* The CPU as a device: its memory, its share of the cores, and streams on which everything happens at once. */
#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/cpu/cpu.h"

#define UNUSED __attribute__((unused))

enum {
    ALIGNMENT = 256,
    HUGE_PAGE = 2 << 20,
    COPY_BYTES = 256 << 10, /* in one task */
    MOST_THREADS = 128,     /* Debian's OpenBLAS has buffers for this many callers */
};

/* The C library maps a large block afresh, so its pages cost nothing until they are used. */
static void *cpu_allocate(UNUSED Space space, int64_t bytes) {
    bool large = bytes >= 8 * HUGE_PAGE;
    void *block = NULL;
    if (posix_memalign(&block, large ? HUGE_PAGE : ALIGNMENT, max64(bytes, 1))) return NULL;
    if (large) madvise(block, bytes, MADV_HUGEPAGE); /* only advice, so it may fail */
    return block;
}

static void cpu_release(UNUSED Space space, void *block) { free(block); }
static int64_t cpu_free_bytes(void) { return sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE); }

typedef struct {
    char *to;
    const char *from; /* NULL fills */
    int byte;
    int64_t bytes;
} Transfer;

static void transfer_part(const void *arguments, int64_t part) {
    const Transfer *t = arguments;
    int64_t first = part * COPY_BYTES, bytes = min64(COPY_BYTES, t->bytes - first);
    if (t->from)
        memcpy(t->to + first, t->from + first, bytes);
    else
        memset(t->to + first, t->byte, bytes);
}

static void transfer(Transfer t) { parallel_for(transfer_part, &t, ceil_div(t.bytes, COPY_BYTES), COPY_BYTES / 4); }

static void cpu_copy(void *to, const void *from, int64_t bytes, UNUSED Stream *stream) {
    if (to != from) transfer((Transfer){.to = to, .from = from, .bytes = bytes});
}

static void cpu_fill(void *to, int byte, int64_t bytes, UNUSED Stream *stream) {
    transfer((Transfer){.to = to, .byte = byte, .bytes = bytes});
}

static char handle; /* stands for every stream and event */
static Stream *create_stream(UNUSED bool urgent) { return (Stream *)&handle; }
static Event *create_event(void) { return (Event *)&handle; }
static void ignore_stream(UNUSED Stream *stream) {}
static void ignore_event(UNUSED Event *event) {}
static void ignore_order(UNUSED Event *event, UNUSED Stream *stream) {}
static bool has_passed(UNUSED Event *event) { return true; }
static void ignore_range(UNUSED const char *name) {}

static void cpu_mark(volatile int64_t *place, int64_t value, UNUSED Stream *stream) {
    __atomic_store_n(place, value, __ATOMIC_RELEASE);
}

static bool cpu_poll(UNUSED Stream *stream, bool *drained, UNUSED Error *err) {
    *drained = true;
    return true;
}

/* A container's limit: the file's number, or the quotient of its two. With no file or no limit, `otherwise`. */
static int64_t container_limit(const char *path, int64_t otherwise) {
    char line[64] = "", *rest;
    FILE *file = fopen(path, "re");
    if (!file) return otherwise;
    bool read = fgets(line, sizeof line, file);
    fclose(file);
    int64_t amount = read ? strtoll(line, &rest, 10) : 0;
    if (amount <= 0) return otherwise;
    int64_t divisor = max64(1, strtoll(rest, NULL, 10));
    return min64(otherwise, ceil_div(amount, divisor));
}

static int cores_of(pid_t process) {
    cpu_set_t cores;
    return sched_getaffinity(process, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
}

/* The ranks on a host share the cores of their launcher, which may have bound each of them to fewer. */
static int fair_share(int local_ranks) {
    int64_t cores = container_limit("/sys/fs/cgroup/cpu.max", max64(omp_get_num_procs(), cores_of(getppid())));
    return (int)max64(1, cores / max64(1, local_ranks));
}

const Backend *cpu_backend(int threads, int local_ranks) {
#define LIST_KERNEL(name, Arguments) .name = cpu_##name,
    static Backend backend = {.free_bytes = cpu_free_bytes,
                              .allocate = cpu_allocate,
                              .release = cpu_release,
                              .copy = cpu_copy,
                              .fill = cpu_fill,
                              .stream_create = create_stream,
                              .stream_destroy = ignore_stream,
                              .event_create = create_event,
                              .event_destroy = ignore_event,
                              .event_record = ignore_order,
                              .event_wait = ignore_order,
                              .event_passed = has_passed,
                              .mark = cpu_mark,
                              .poll = cpu_poll,
                              .range = ignore_range,
                              KERNELS(LIST_KERNEL)};
    int share = fair_share(local_ranks), allowed = omp_get_num_procs();
    if (threads <= 0) threads = getenv("OMP_NUM_THREADS") ? omp_get_max_threads() : (int)min64(share, allowed);
    threads = (int)min64(threads, MOST_THREADS);
    products_open();
    parallel_set_threads(threads);
    snprintf(backend.name, sizeof backend.name, "CPU, %d thread%s%s%s", threads, threads == 1 ? "" : "s",
             allowed == 1 && share > 1 ? " (the launcher bound this rank to one core; try --bind-to none)" : "",
             instructions.bf16 ? "; with bf16 instructions" : "");
    backend.memory_bytes =
        container_limit("/sys/fs/cgroup/memory.max", sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
    return &backend;
}
