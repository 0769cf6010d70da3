/* Conversion between bf16 and fp32, and the one call to BLAS. */
#include <cblas.h>
#include <omp.h>
#include <stdlib.h>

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

WIDE Matrix copied_matrix(Matrix m) {
    Matrix copy = scratch_matrix(m.rows, m.columns);
    for (int64_t r = 0; r < m.rows; r++) {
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

/* Exported by some builds of OpenBLAS only, and declared by none. */
__attribute__((weak)) int blas_thread_shutdown_(void);
__attribute__((weak)) void gotoblas_dynamic_quit(void), gotoblas_dynamic_init(void);

/* An OpenBLAS that is older than the processor falls back to SSE3 kernels, at a fraction of the speed. It reads its
 * setting when it is loaded, so it has to be asked to choose again. */
static void replace_fallback_kernels(void) {
#ifdef __x86_64__
    if (!gotoblas_dynamic_init || !gotoblas_dynamic_quit || strcmp(openblas_get_corename(), "Prescott") != 0) return;
    bool wide = __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
    setenv("OPENBLAS_CORETYPE", wide ? "SkylakeX" : "Haswell", true);
    gotoblas_dynamic_quit();
    gotoblas_dynamic_init();
#endif
}

void blas_open(void) {
    static bool opened;
    if (opened) return;
    opened = true;
    int threads = omp_get_max_threads();
    openblas_set_num_threads(1);
    omp_set_num_threads(threads); /* which the OpenMP build of OpenBLAS has just changed */
    if (blas_thread_shutdown_) blas_thread_shutdown_();
    replace_fallback_kernels();
}

static void call_blas(Matrix c, Form form, Matrix a, Matrix b, float scale, bool accumulate) {
    cblas_sgemm(CblasRowMajor, form == AT_B ? CblasTrans : CblasNoTrans, form == A_BT ? CblasTrans : CblasNoTrans,
                c.rows, c.columns, form == AT_B ? a.rows : a.columns, scale, a.data, a.stride, b.data, b.stride,
                accumulate, row_of(c, 0), c.stride);
}

void multiply(Matrix c, Form form, Matrix a, Matrix b, float scale, bool accumulate) {
    if (openblas_get_parallel() == OPENBLAS_SEQUENTIAL) { /* that build shares its buffers without a lock */
#pragma omp critical(blas)
        call_blas(c, form, a, b, scale, accumulate);
        return;
    }
    call_blas(c, form, a, b, scale, accumulate);
}
