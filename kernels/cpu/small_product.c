/* Products of blocks that are in cache already. BLAS would spend a quarter of its time on repacking them. */
#include "kernels/cpu/cpu.h"

#ifdef __AVX2__
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
typedef float Vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(float)), may_alias));

/* The sums fill three quarters of the registers, with AVX2 and with NEON. */
enum { HEIGHT = 6, VECTORS = STRIP * sizeof(float) / VECTOR_BYTES };

// NOLINTNEXTLINE(bugprone-macro-parentheses): i is declared here
#define UNROLLED(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)

/* One strip of up to HEIGHT rows. Element k of row r of the left factor is left[r][k * step]. */
static inline void multiply_strip(Matrix c, const float *const *left, int64_t step, Matrix b, bool accumulate) {
    Vector sums[HEIGHT][VECTORS];
    UNROLLED(r, HEIGHT) UNROLLED(v, VECTORS) sums[r][v] = (Vector){0};
    for (int64_t k = 0; k < b.rows; k++) {
        const Vector *right = (const Vector *)row_of(b, k);
        UNROLLED(r, HEIGHT) UNROLLED(v, VECTORS) sums[r][v] += left[r][k * step] * right[v];
    }
    UNROLLED(r, HEIGHT) {
        if (r >= c.rows) break;
        Vector *out = (Vector *)row_of(c, r);
        if (accumulate) UNROLLED(v, VECTORS) sums[r][v] += out[v];
        UNROLLED(v, VECTORS) out[v] = sums[r][v];
    }
}

void multiply_small(Matrix c, Form form, Matrix a, Matrix b, bool accumulate) {
    for (int64_t row = 0; row < c.rows; row += HEIGHT) {
        int64_t rows = min64(HEIGHT, c.rows - row);
        const float *left[HEIGHT]; /* past the end, the last row again */
        UNROLLED(r, HEIGHT) left[r] = row_of(a, 0) + (row + min64(r, rows - 1)) * (form == AT_B ? 1 : a.stride);
        for (int64_t column = 0; column < c.columns; column += STRIP)
            multiply_strip(part_of(c, row, rows, column, STRIP), left, form == AT_B ? a.stride : 1,
                           part_of(b, 0, b.rows, column, STRIP), accumulate);
    }
}
