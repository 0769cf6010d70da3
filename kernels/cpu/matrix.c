/* Conversion between bf16 and fp32, and matrices in scratch. */
#include "kernels/cpu/cpu.h"

WIDE float *widen(float *to, const uint16_t *from, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i] = bf16_to_float(from[i]);
    return to;
}

WIDE void narrow(uint16_t *to, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i] = float_to_bf16(from[i]);
}

Matrix scratch_matrix(int64_t rows, int64_t columns) {
    int64_t stride = round_up(columns, STRIP);
    return (Matrix){
        .type = TYPE_F32, .data = scratch(rows * stride), .rows = rows, .columns = columns, .stride = stride};
}

Matrix zero_matrix(int64_t rows, int64_t columns) {
    Matrix m = scratch_matrix(rows, columns);
    memset(row_of(m, 0), 0, rows * m.stride * sizeof(float));
    return m;
}

/* The processor's own prefetching follows a row, and does not foresee the jump to the next. */
static void prefetch_row(Matrix m, int64_t row) {
    enum { LINE_BYTES = 64 };
    if (row >= m.rows) return;
    const char *first = element_at(m.data, row * m.stride, m.type);
    for (int64_t at = 0; at < m.columns * type_bytes(m.type); at += LINE_BYTES) __builtin_prefetch(first + at);
}

WIDE Matrix copied_matrix(Matrix m) {
    enum { ROWS_AHEAD = 8 };
    Matrix copy = scratch_matrix(m.rows, m.columns);
    for (int64_t r = 0; r < m.rows; r++) {
        prefetch_row(m, r + ROWS_AHEAD);
        float *row = row_of(copy, r);
        const void *from = element_at(m.data, r * m.stride, m.type);
        if (m.type == TYPE_F32)
            memcpy(row, from, m.columns * sizeof *row);
        else
            widen(row, from, m.columns);
        for (int64_t c = m.columns; c < copy.stride; c++) row[c] = 0;
    }
    return copy;
}

Matrix stage_matrix(Matrix m) { return m.type == TYPE_F32 ? m : scratch_matrix(m.rows, m.columns); }

Matrix load_matrix(Matrix m) { return m.type == TYPE_F32 ? m : copied_matrix(m); }
void store_matrix(Matrix to, Matrix values) {
    for (int64_t r = 0; r < to.rows; r++) store(to.type, (void *)to.data, r * to.stride, row_of(values, r), to.columns);
}
