/* Arithmetic that the compiler turns into SIMD. Every fused multiply-add and every order of summation is written out,
 * so a result depends neither on the vector width nor on an element's place in its array. */
#pragma once
#include <math.h>

#include "base/number.h"

/* A loop whose rounds are independent. An array that it writes may be one that it reads, at the same index. */
// NOLINTNEXTLINE(bugprone-macro-parentheses): i is declared here
#define EACH(i, count) _Pragma("omp simd") for (int64_t i = 0; i < (count); i++)

enum { LANES = 8 };

/* Within about 1 ulp. Gives 0 below -87.7 and infinity above 88.4. */
static inline float exponential(float x) {
    x = x < -88.0f ? -88.0f : x;
    x = x > 89.0f ? 89.0f : x;
    const float integer_maker = 0x1.8p23f + 127; /* leaves n + 127, the exponent field of 2^n, in the low bits */
    float shifted = fmaf(x, 1.44269504f, integer_maker), n = shifted - integer_maker;
    float r = fmaf(n, 2.12194440e-4f, fmaf(n, -0.693359375f, x)); /* x - n log 2 */
    float p = fmaf(fmaf(fmaf(0.00138145313f, r, 0.00836871285f), r, 0.041668389f), r, 0.166665211f);
    p = fmaf(fmaf(fmaf(p, r, 0.49999994f), r, 1), r, 1);
    union {
        float value;
        uint32_t bits;
    } power = {shifted};
    power.bits <<= 23;
    return p * power.value;
}

static inline float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

/* (1 + erf(x / √2)) / 2, given bell = exp(-x² / 2). The polynomial is a minimax fit of tail / bell, within 7e-8 of it
 * relatively, so the far left tail keeps its digits too. */
static inline float normal_cdf(float x, float bell) {
    float t = 1 / fmaf(fabsf(x), 0.25f, 1);
    float p =
        fmaf(fmaf(fmaf(fmaf(0.0265328009f, t, -0.156813458f), t, 0.304564595f), t, -0.215671763f), t, 0.208780199f);
    p = fmaf(fmaf(fmaf(fmaf(p, t, 0.0298385657f), t, 0.104567505f), t, 0.0983966142f), t, 0.099804908f);
    float tail = p * t * bell;
    return x < 0 ? tail : 1 - tail;
}

static inline float add(float a, float b) { return a + b; }
static inline float larger(float a, float b) { return a > b ? a : b; }

/* Defines a function that folds `step` over 2 * LANES running values, then joins those pairwise. */
#define REDUCTION(name, parameters, start, step, join)                                                                 \
    static inline float name parameters {                                                                              \
        float lanes[2 * LANES];                                                                                        \
        EACH(l, 2 * LANES) lanes[l] = start;                                                                           \
        int64_t whole = count - count % (2 * LANES);                                                                   \
        for (int64_t first = 0; first < whole; first += 2 * LANES) EACH(l, 2 * LANES) {                                \
                float so_far = lanes[l];                                                                               \
                int64_t i = first + l;                                                                                 \
                lanes[l] = step;                                                                                       \
            }                                                                                                          \
        EACH(l, 8) lanes[l] = join(lanes[l], lanes[l + 8]);                                                            \
        EACH(l, 4) lanes[l] = join(lanes[l], lanes[l + 4]);                                                            \
        float so_far = join(join(lanes[0], lanes[2]), join(lanes[1], lanes[3]));                                       \
        for (int64_t i = whole; i < count; i++) so_far = step;                                                         \
        return so_far;                                                                                                 \
    }

REDUCTION(total, (const float *x, int64_t count), 0, so_far + x[i], add)
REDUCTION(dot, (const float *x, const float *y, int64_t count), 0, fmaf(x[i], y[i], so_far), add)
REDUCTION(largest, (const float *x, int64_t count), -INFINITY, larger(x[i], so_far), larger) /* passes over a NaN */

static inline void add_to(float *sum, const float *x, int64_t count) { EACH(i, count) sum[i] += x[i]; }
static inline void add_products(float *sum, const float *x, const float *y, int64_t count) {
    EACH(i, count) sum[i] = fmaf(x[i], y[i], sum[i]);
}
static inline void scale_by(float *x, float factor, int64_t count) { EACH(i, count) x[i] *= factor; }
static inline void set_to(float *x, float value, int64_t count) { EACH(i, count) x[i] = value; }

/* Sets y = exp(x - shift) and returns its sum. */
static inline float exponentials(float *y, const float *x, float shift, int64_t count) {
    EACH(i, count) y[i] = exponential(x[i] - shift);
    return total(y, count);
}
