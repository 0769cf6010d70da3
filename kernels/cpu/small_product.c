/* Products of blocks that are in cache already. BLAS would spend a quarter of its time on repacking them. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vector.h"

typedef float Vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));

enum { HEIGHT = 6 }; /* rows of two vectors each, which leaves four of AVX2's registers for the factors */

#define EACH_ROW(r) _Pragma("GCC unroll 6") for (int r = 0; r < HEIGHT; r++) // NOLINT(bugprone-macro-parentheses)

/* One STRIP of up to HEIGHT rows. Element k of row r of the left factor is left[r][k * step]. */
static inline void multiply_strip(Matrix c, const float *const *left, int64_t step, Matrix b, bool accumulate) {
    Vector low[HEIGHT], high[HEIGHT];
    EACH_ROW(r) low[r] = high[r] = (Vector){0};
    for (int64_t k = 0; k < b.rows; k++) {
        const Vector *right = (const Vector *)row_of(b, k);
        EACH_ROW(r) low[r] += left[r][k * step] * right[0], high[r] += left[r][k * step] * right[1];
    }
    EACH_ROW(r) {
        if (r >= c.rows) break;
        Vector *out = (Vector *)row_of(c, r);
        if (accumulate) low[r] += out[0], high[r] += out[1];
        out[0] = low[r], out[1] = high[r];
    }
}

void multiply_small(Matrix c, Form form, Matrix a, Matrix b, bool accumulate) {
    for (int64_t row = 0; row < c.rows; row += HEIGHT) {
        int64_t rows = min64(HEIGHT, c.rows - row);
        const float *left[HEIGHT]; /* past the end, the last row again */
        EACH_ROW(r) left[r] = row_of(a, 0) + (row + min64(r, rows - 1)) * (form == AT_B ? 1 : a.stride);
        for (int64_t column = 0; column < c.columns; column += STRIP)
            multiply_strip(part_of(c, row, rows, column, STRIP), left, form == AT_B ? a.stride : 1,
                           part_of(b, 0, b.rows, column, STRIP), accumulate);
    }
}
