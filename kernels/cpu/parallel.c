/* Deals tasks to threads, and gives each thread its scratch. */
#include <assert.h>
#include <omp.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/progress.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vector.h"

enum {
    BAND_COST = 1 << 15,       /* the least work that is worth handing to another thread */
    MOST_SUMMING_BANDS = 64,   /* each has partial sums of its own */
    SCRATCH_FLOATS = 16 << 20, /* addresses only: a page costs memory once it is used */
    LINE_FLOATS = 16,
};

static int thread_count = 1;
static _Thread_local float *stack;
static _Thread_local int64_t stack_used;
static pthread_key_t stack_owner; /* frees a stack when its thread ends */

void parallel_set_threads(int threads) { thread_count = threads; }

static void create_stack_owner(void) { pthread_key_create(&stack_owner, free); }

static void create_stack(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_stack_owner);
    float *block = NEW(float, SCRATCH_FLOATS + LINE_FLOATS);
    pthread_setspecific(stack_owner, block);
    stack = block + (-(uintptr_t)block / sizeof(float)) % LINE_FLOATS; /* the first whole cache line */
}

float *scratch(int64_t count) {
    if (!stack) create_stack();
    float *taken = stack + stack_used;
    stack_used += round_up(count, LINE_FLOATS);
    assert(stack_used <= SCRATCH_FLOATS);
    return taken;
}

float *scratch_filled(int64_t count, float value) {
    float *taken = scratch(count);
    set_to(taken, value, count);
    return taken;
}

int64_t scratch_mark(void) { return stack_used; }
void scratch_release(int64_t mark) { stack_used = mark; }

/* A band is a run of tasks that one thread takes in order. */
typedef struct {
    Task *task;
    SummingTask *summing_task;
    const void *arguments;
    int64_t count, per_band;
    float *sums; /* (bands, sums_stride) */
    int64_t sums_stride;
} Bands;

static void run_band(const Bands *b, int64_t band) {
    omp_set_num_threads(1); /* so a library that a task calls stays on its thread; lasts until the region ends */
    int64_t mark = scratch_mark();
    float *sums = b->task ? NULL : b->sums + band * b->sums_stride;
    if (sums) set_to(sums, 0, b->sums_stride);
    for (int64_t i = band * b->per_band; i < min64(b->count, (band + 1) * b->per_band); i++) {
        if (b->task)
            b->task(b->arguments, i);
        else
            b->summing_task(b->arguments, i, sums);
        scratch_release(mark);
    }
    progress_tick();
}

static void run_bands(const Bands *b) {
    int64_t bands = ceil_div(b->count, b->per_band);
#pragma omp parallel for schedule(dynamic) num_threads(thread_count) if (bands > 1)
    for (int64_t band = 0; band < bands; band++) run_band(b, band);
}

static int64_t tasks_per_band(int64_t cost) { return ceil_div(BAND_COST, max64(cost, 1)); }

void parallel_for(Task *task, const void *arguments, int64_t count, int64_t cost) {
    run_bands(&(Bands){.task = task, .arguments = arguments, .count = count, .per_band = tasks_per_band(cost)});
}

void parallel_sum(SummingTask *task, const void *arguments, int64_t count, int64_t cost, int64_t width, float *first,
                  float *second) {
    int64_t mark = scratch_mark(), per_band = max64(tasks_per_band(cost), ceil_div(count, MOST_SUMMING_BANDS));
    int64_t bands = ceil_div(count, per_band), stride = round_up(2 * width, LINE_FLOATS);
    float *sums = scratch(bands * stride);
    run_bands(&(Bands){.summing_task = task,
                       .arguments = arguments,
                       .count = count,
                       .per_band = per_band,
                       .sums = sums,
                       .sums_stride = stride});
    for (int64_t band = 1; band < bands; band++) add_to(sums, sums + band * stride, 2 * width);
    if (bands && first) add_to(first, sums, width);
    if (bands && second) add_to(second, sums + width, width);
    scratch_release(mark);
}
