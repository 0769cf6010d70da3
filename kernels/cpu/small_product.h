/* The innermost loops of small products. In fp32, both give the same bits. */
#pragma once
#include "kernels/cpu/cpu.h"

// NOLINTNEXTLINE(bugprone-macro-parentheses): i is declared here
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

#if defined __x86_64__ && (__GNUC__ >= 10 || __clang_major__ >= 9) /* older ones do not know bf16 */
#define COMPILES_AVX512
#endif

bool has_avx512(void);

enum { PANEL_ROWS = 6 }; /* so that the sums fill three quarters of the registers, or half of NEON's */

/* Up to PANEL_ROWS rows of a product: c = (accumulate ? c : 0) + scale * left b. */
typedef struct {
    Matrix c, b;
    const float *left[PANEL_ROWS]; /* element k of row r is left[r][k * step]; past c's end, the last row again */
    int64_t step;
    float scale;
    bool accumulate;
    bool pairs; /* each element of the factors is two of bf16, and a product of two is their dot product */
} Panel;

void multiply_panel(const Panel *p);
void multiply_panel_avx512(const Panel *p);

/* `to` is (m.columns, m.rows), in scratch. Its padding is zeroed. fp32 keeps its bits, so it may hold pairs. */
void transpose(Matrix to, Matrix m);
void transpose_avx512(Matrix to, Matrix m);
