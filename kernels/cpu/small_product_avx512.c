/* A panel in AVX-512, where a strip is one vector. Nothing here may run before the processor has been asked. */
#include "kernels/cpu/small_product.h"

#ifdef __x86_64__
#include <immintrin.h>

#define SPECIALISED __attribute__((target("avx512f,avx512bf16"), always_inline)) static inline

enum { MOST_STRIPS = 4 };

SPECIALISED void multiply_strips(const Panel *p, int64_t column, int strips, bool pairs) {
    __m512 sums[PANEL_ROWS][MOST_STRIPS];
    UNROLLED(r, PANEL_ROWS) UNROLLED(s, strips) sums[r][s] = _mm512_setzero_ps();
    for (int64_t k = 0; k < p->b.rows; k++) {
        UNROLLED(r, PANEL_ROWS) UNROLLED(s, strips) {
            __m512 left = _mm512_set1_ps(p->left[r][k * p->step]);
            __m512 right = _mm512_loadu_ps(row_of(p->b, k) + column + s * STRIP);
            sums[r][s] = pairs ? _mm512_dpbf16_ps(sums[r][s], (__m512bh)left, (__m512bh)right)
                               : _mm512_fmadd_ps(left, right, sums[r][s]);
        }
    }
    Panel own = *p; /* which no store can change */
    UNROLLED(r, PANEL_ROWS) {
        if (r >= own.c.rows) break;
        UNROLLED(s, strips) {
            float *out = row_of(own.c, r) + column + s * STRIP;
            if (own.accumulate) sums[r][s] += _mm512_loadu_ps(out);
            _mm512_storeu_ps(out, own.scale * sums[r][s]);
        }
    }
}

/* A loop for each constant number of strips, so that the sums stay in registers. */
SPECIALISED void multiply_columns(const Panel *p, bool pairs) {
    int64_t end = round_up(p->c.columns, STRIP), column = 0;
    for (; column + 4 * STRIP <= end; column += 4 * STRIP) multiply_strips(p, column, 4, pairs);
    for (; column + 2 * STRIP <= end; column += 2 * STRIP) multiply_strips(p, column, 2, pairs);
    if (column < end) multiply_strips(p, column, 1, pairs);
}

__attribute__((target("avx512f,avx512bf16"))) void multiply_panel_avx512(const Panel *p) {
    if (p->pairs)
        multiply_columns(p, true);
    else
        multiply_columns(p, false);
}
#endif
