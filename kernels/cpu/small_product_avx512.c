/* The innermost loops in AVX-512, where a strip is one vector. None may run unless has_avx512(). */
#include "kernels/cpu/small_product.h"

#ifdef COMPILES_AVX512
#include <immintrin.h>

#define AVX512 __attribute__((target("avx512f,avx512bw,avx512vl,avx512bf16")))
#define SPECIALISED AVX512 __attribute__((always_inline)) static inline

bool has_avx512(void) { return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"); }

enum { MOST_STRIPS = 4 };

SPECIALISED void multiply_in_registers(const Panel *p, int64_t column, int strips, bool pairs) {
    __m512 sums[PANEL_ROWS][MOST_STRIPS];
    UNROLLED(r, PANEL_ROWS) UNROLLED(s, strips) {
        sums[r][s] = _mm512_setzero_ps();
        if (r < p->c.rows) __builtin_prefetch(row_of(p->c, r) + column + s * STRIP);
    }
    for (int64_t k = 0; k < p->b.rows; k++) {
        UNROLLED(r, PANEL_ROWS) UNROLLED(s, strips) {
            __m512 left = _mm512_set1_ps(p->left[r][k * p->step]);
            __m512 right = _mm512_loadu_ps(row_of(p->b, k) + column + s * STRIP);
            sums[r][s] = pairs ? _mm512_dpbf16_ps(sums[r][s], (__m512bh)left, (__m512bh)right)
                               : _mm512_fmadd_ps(left, right, sums[r][s]);
        }
    }
    Panel own = *p; /* which no store can change */
    __m512 scale = _mm512_set1_ps(own.scale);
    UNROLLED(r, PANEL_ROWS) {
        if (r >= own.c.rows) break;
        UNROLLED(s, strips) {
            float *out = row_of(own.c, r) + column + s * STRIP;
            if (own.accumulate)
                _mm512_storeu_ps(out, _mm512_fmadd_ps(scale, sums[r][s], _mm512_loadu_ps(out)));
            else
                _mm512_storeu_ps(out, _mm512_mul_ps(scale, sums[r][s]));
        }
    }
}

/* A loop for each constant number of strips, so that the sums stay in registers. */
SPECIALISED void multiply_columns(const Panel *p, bool pairs) {
    int64_t end = round_up(p->c.columns, STRIP), column = 0;
    for (; column + 4 * STRIP <= end; column += 4 * STRIP) multiply_in_registers(p, column, 4, pairs);
    for (; column + 2 * STRIP <= end; column += 2 * STRIP) multiply_in_registers(p, column, 2, pairs);
    if (column < end) multiply_in_registers(p, column, 1, pairs);
}

AVX512 void multiply_panel_avx512(const Panel *p) {
    if (p->pairs)
        multiply_columns(p, true);
    else
        multiply_columns(p, false);
}

/* With zeros for what lies outside the matrix. */
SPECIALISED __m512 load_strip(Matrix m, int64_t row, int64_t column) {
    if (row >= m.rows) return _mm512_setzero_ps();
    __mmask16 inside = (1U << min64(m.columns - column, STRIP)) - 1;
    const void *first = element_at(m.data, row * m.stride + column, m.type);
    if (m.type == TYPE_F32) return _mm512_maskz_loadu_ps(inside, first);
    return (__m512)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(inside, first)), 16);
}

/* Riffles the first half of a square's elements with the second. Four times over, that transposes it. */
SPECIALISED void riffle(__m512 square[STRIP]) {
    __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(STRIP / 2));
    __m512 before[STRIP];
    UNROLLED(i, STRIP) before[i] = square[i];
    UNROLLED(i, STRIP) square[i] = _mm512_permutex2var_ps(before[i / 2], i % 2 ? high : low, before[(STRIP + i) / 2]);
}

AVX512 void transpose_avx512(Matrix to, Matrix m) {
    for (int64_t row = 0; row < m.rows; row += STRIP) {
        for (int64_t column = 0; column < m.columns; column += STRIP) {
            __m512 square[STRIP];
            UNROLLED(i, STRIP) square[i] = load_strip(m, row + i, column);
            UNROLLED(round, 4) riffle(square);
            UNROLLED(i, STRIP) {
                if (column + i < m.columns) _mm512_storeu_ps(row_of(to, column + i) + row, square[i]);
            }
        }
    }
}
#else
bool has_avx512(void) { return false; }
#endif
