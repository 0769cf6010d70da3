/* Products by OpenBLAS, on the calling thread. */
#include <cblas.h>
#include <omp.h>
#include <stdlib.h>

#include "kernels/cpu/product.h"

/* Exported by some builds of OpenBLAS only, and declared by none. */
__attribute__((weak)) int blas_thread_shutdown_(void);
__attribute__((weak)) void gotoblas_dynamic_quit(void), gotoblas_dynamic_init(void);

/* An OpenBLAS that is older than the processor falls back to SSE3 kernels, at a fraction of the speed. It reads its
 * setting when it is loaded, so it has to be asked to choose again. */
static void replace_fallback_kernels(void) {
#ifdef __x86_64__
    if (!gotoblas_dynamic_init || !gotoblas_dynamic_quit || strcmp(openblas_get_corename(), "Prescott") != 0) return;
    setenv("OPENBLAS_CORETYPE", "Haswell", true);
    gotoblas_dynamic_quit();
    gotoblas_dynamic_init();
#endif
}

void blas_open(void) {
    int threads = omp_get_max_threads();
    openblas_set_num_threads(1);
    omp_set_num_threads(threads); /* which the OpenMP build of OpenBLAS has just changed */
    if (blas_thread_shutdown_) blas_thread_shutdown_();
    replace_fallback_kernels();
}

static void call_blas(Matrix c, Form form, Matrix a, Matrix b, float scale, bool accumulate) {
    cblas_sgemm(CblasRowMajor, form == AT_B ? CblasTrans : CblasNoTrans, form == A_BT ? CblasTrans : CblasNoTrans,
                c.rows, c.columns, depth_of(form, a), scale, a.data, a.stride, b.data, b.stride, accumulate,
                row_of(c, 0), c.stride);
}

void blas_multiply(Matrix c, Form form, Matrix a, Matrix b, float scale, bool accumulate) {
    a = load_matrix(a);
    b = load_matrix(b);
    if (openblas_get_parallel() == OPENBLAS_SEQUENTIAL) { /* that build shares its buffers without a lock */
#pragma omp critical(blas)
        call_blas(c, form, a, b, scale, accumulate);
        return;
    }
    call_blas(c, form, a, b, scale, accumulate);
}
