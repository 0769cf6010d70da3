/* Counter-based random numbers. A draw is a pure function of its key, so no generator has state to save or to share:
 * random_key(random_key(seed, step), sample) is the same on any rank, thread and device. */
#pragma once
#include <stdint.h>

#ifdef __CUDACC__
#define HOST_AND_DEVICE __host__ __device__
#else
#define HOST_AND_DEVICE
#endif

/* The first counter after the seed, which keeps unrelated draws apart. */
enum { DRAW_ORDER = 1, DRAW_AUGMENT, DRAW_FRAMES, DRAW_SPLIT, DRAW_WEIGHTS, DRAW_MODEL };

/* SplitMix64's mixing function over a key and a counter. The result is both 64 random bits and a new key. */
static inline HOST_AND_DEVICE uint64_t random_key(uint64_t key, uint64_t counter) {
    uint64_t z = key + (counter + 1) * 0x9e3779b97f4a7c15u;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9u;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebu;
    return z ^ (z >> 31);
}

/* In [0, 1). */
static inline HOST_AND_DEVICE float random_uniform(uint64_t key, uint64_t counter) {
    return (float)(random_key(key, counter) >> 40) * (1.0f / 16777216.0f);
}

/* In [0, bound). */
static inline int64_t random_below(uint64_t key, uint64_t counter, int64_t bound) {
    return (int64_t)(random_key(key, counter) % (uint64_t)bound);
}
