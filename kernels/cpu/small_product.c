/* Products of blocks that are in cache already. A library would spend a third of its time on repacking them. */
#include "kernels/cpu/small_product.h"

#ifdef __AVX2__
#include <immintrin.h>
#define VECTOR_BYTES 32
/* Said outright, since gcc fuses only from -O2 on, and AVX-512 must give the same bits. */
#define MULTIPLY_ADD(number, vector, sum) _mm256_fmadd_ps(_mm256_set1_ps(number), vector, sum)
#else
#define VECTOR_BYTES 16
#define MULTIPLY_ADD(number, vector, sum) ((number) * (vector) + (sum))
#endif
typedef float Vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(float)), may_alias));

enum { VECTORS = STRIP * sizeof(float) / VECTOR_BYTES };

static inline void multiply_strip(const Panel *p, int64_t column) {
    Vector sums[PANEL_ROWS][VECTORS];
    UNROLLED(r, PANEL_ROWS) UNROLLED(v, VECTORS) sums[r][v] = (Vector){0};
    for (int64_t k = 0; k < p->b.rows; k++) {
        const Vector *right = (const Vector *)(row_of(p->b, k) + column);
        UNROLLED(r, PANEL_ROWS) {
            UNROLLED(v, VECTORS) sums[r][v] = MULTIPLY_ADD(p->left[r][k * p->step], right[v], sums[r][v]);
        }
    }
    UNROLLED(r, PANEL_ROWS) {
        if (r >= p->c.rows) break;
        Vector *out = (Vector *)(row_of(p->c, r) + column);
        if (p->accumulate)
            UNROLLED(v, VECTORS) out[v] = MULTIPLY_ADD(p->scale, sums[r][v], out[v]);
        else
            UNROLLED(v, VECTORS) out[v] = p->scale * sums[r][v];
    }
}

/* What the bf16 instructions compute, spelled out. */
static void multiply_pairs(const Panel *p, int64_t row, int64_t column) {
    float sum = 0, *out = row_of(p->c, row) + column;
    for (int64_t k = 0; k < p->b.rows; k++) {
        uint16_t left[2], right[2];
        memcpy(left, &p->left[row][k * p->step], sizeof left);
        memcpy(right, row_of(p->b, k) + column, sizeof right);
        sum += bf16_to_float(left[1]) * bf16_to_float(right[1]);
        sum += bf16_to_float(left[0]) * bf16_to_float(right[0]);
    }
    *out = (p->accumulate ? *out : 0) + p->scale * sum;
}

void multiply_panel(const Panel *p) {
    if (p->pairs) {
        for (int64_t row = 0; row < p->c.rows; row++)
            for (int64_t column = 0; column < round_up(p->c.columns, STRIP); column++) multiply_pairs(p, row, column);
    } else {
        for (int64_t column = 0; column < p->c.columns; column += STRIP) multiply_strip(p, column);
    }
}

static void panel_by_panel(Matrix c, Form form, Matrix a, Panel *p) {
    void (*multiply_one)(const Panel *) = multiply_panel;
#ifdef COMPILES_AVX512
    if (instructions.avx512) multiply_one = multiply_panel_avx512;
#endif
    p->step = form == AT_B ? a.stride : 1;
    for (int64_t row = 0; row < c.rows; row += PANEL_ROWS) {
        p->c = part_of(c, row, min64(PANEL_ROWS, c.rows - row), 0, c.columns);
        UNROLLED(r, PANEL_ROWS)
        p->left[r] = row_of(a, 0) + (row + min64(r, p->c.rows - 1)) * (form == AT_B ? 1 : a.stride);
        multiply_one(p);
    }
}

void small_product(Matrix c, Form form, Matrix a, Matrix b, float scale, bool accumulate) {
    panel_by_panel(c, form, a, &(Panel){.b = b, .scale = scale, .accumulate = accumulate});
}

void transpose(Matrix to, Matrix m) {
    m = load_matrix(m);
    for (int64_t r = 0; r < to.rows; r++) {
        for (int64_t c = 0; c < to.columns; c++) memcpy(row_of(to, r) + c, row_of(m, c) + r, sizeof(float));
        for (int64_t c = to.columns; c < to.stride; c++) row_of(to, r)[c] = 0;
    }
}

Matrix transposed_matrix(Matrix m) {
    void (*transpose_one)(Matrix, Matrix) = transpose;
#ifdef COMPILES_AVX512
    if (instructions.avx512) transpose_one = transpose_avx512;
#endif
    Matrix t = scratch_matrix(m.columns, m.rows);
    transpose_one(t, m);
    return t;
}

/* In scratch, with neighbours in a row as one element. An odd row ends with a zero. */
static Matrix paired(Matrix m) {
    Matrix pairs = scratch_matrix(m.rows, ceil_div(m.columns, 2));
    for (int64_t r = 0; r < m.rows; r++) {
        row_of(pairs, r)[pairs.columns - 1] = 0;
        memcpy(row_of(pairs, r), element_at(m.data, r * m.stride, TYPE_BF16), m.columns * sizeof(uint16_t));
    }
    return pairs;
}

Transpose transpose_of(Matrix m) {
    bool pairs = m.type == TYPE_BF16 && instructions.bf16;
    return (Transpose){transposed_matrix(pairs ? paired(m) : m), pairs};
}

Matrix times_transpose(Matrix a, Transpose b, float scale) {
    Matrix c = scratch_matrix(a.rows, b.matrix.columns);
    int64_t mark = scratch_mark();
    panel_by_panel(c, A_B, b.pairs ? paired(a) : load_matrix(a),
                   &(Panel){.b = b.matrix, .scale = scale, .pairs = b.pairs});
    scratch_release(mark);
    return c;
}
