#include "base/memory.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/number.h"

static void *or_exit(void *block, int64_t count, int64_t size) {
    if (block) return block;
    fprintf(stderr, "lockstep: out of host memory asking for %.0f bytes; free some, or use a larger machine\n",
            (double)count * (double)size);
    _Exit(EXIT_JOB_FAILED);
}

void *allocate(int64_t count, int64_t size) { return or_exit(calloc(count ? count : 1, size ? size : 1), count, size); }

void *reallocate(void *block, int64_t count, int64_t size) {
    return or_exit(reallocarray(block, count ? count : 1, size ? size : 1), count, size);
}

void *make_room(void *array, int64_t count, int64_t size) {
    bool full = (count & (count - 1)) == 0;
    return full ? reallocate(array, count ? 2 * count : 1, size) : array;
}

void *arena_take(Arena *arena, Purpose purpose, int64_t bytes) {
    int64_t start = arena->used;
    arena->used += round_up(bytes, ARENA_ALIGNMENT);
    if (arena->used > arena->peak) {
        arena->peak_for[purpose] += arena->used - arena->peak;
        arena->peak = arena->used;
    }
    return arena->block ? arena->block + start : NULL;
}
