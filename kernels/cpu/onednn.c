/* Products on the processor's bf16 instructions, by oneDNN 2 or 3. A build without it has none. */
#include <stdlib.h>

#include "kernels/cpu/product.h"

#if HAS_ONEDNN
#include <dnnl.h>
#include <dnnl_debug.h>
#include <stdio.h>

#include "base/memory.h"

/* With any other threads it would split a product's sums by the number of cores. */
_Static_assert(DNNL_CPU_RUNTIME == DNNL_RUNTIME_OMP || DNNL_CPU_RUNTIME == DNNL_RUNTIME_SEQ,
               "this oneDNN is not built for OpenMP; use one that is, or `make ONEDNN=0`");

/* dnnl_sgemm's twin, which both versions export and neither declares. The matmul primitive is no faster. For a fixed
 * shape it takes longer to compile than an expert's product takes to run, and for any shape it either ends up here or,
 * in some versions, falls back to scalar loops without a word. */
dnnl_status_t dnnl_gemm_bf16bf16f32(char transpose_a, char transpose_b, dnnl_dim_t rows, dnnl_dim_t columns,
                                    dnnl_dim_t depth, float alpha, const uint16_t *a, dnnl_dim_t a_stride,
                                    const uint16_t *b, dnnl_dim_t b_stride, float beta, float *c, dnnl_dim_t c_stride);

/* Each set of instructions has the bits of those that it includes. */
static bool may_use(dnnl_cpu_isa_t set) { return (dnnl_get_effective_cpu_isa() & set) == set; }

bool onednn_can_multiply(void) { return may_use(dnnl_cpu_isa_avx512_core); }
bool onednn_has_bf16_instructions(void) { return may_use(dnnl_cpu_isa_avx512_core_bf16); }

void onednn_multiply(Matrix c, Form form, Matrix a, Matrix b, float scale, bool accumulate) {
    dnnl_status_t status =
        dnnl_gemm_bf16bf16f32(form == AT_B ? 'T' : 'N', form == A_BT ? 'T' : 'N', c.rows, c.columns, depth_of(form, a),
                              scale, a.data, a.stride, b.data, b.stride, accumulate, row_of(c, 0), c.stride);
    if (status == dnnl_success) return;
    Str remedy = host_memory_remedy("free some, or use a larger machine");
    if (status == dnnl_out_of_memory)
        fprintf(stderr, "lockstep: out of host memory in a product; %s\n", remedy.text);
    else
        fprintf(stderr, "lockstep: oneDNN failed (%s); DNNL_MAX_CPU_ISA=AVX2 does without it\n",
                dnnl_status2str(status));
    _Exit(EXIT_JOB_FAILED);
}
#else
#pragma GCC diagnostic ignored "-Wunused-parameter"
bool onednn_can_multiply(void) { return false; }
bool onednn_has_bf16_instructions(void) { return false; }
void onednn_multiply(Matrix c, Form form, Matrix a, Matrix b, float scale, bool accumulate) { abort(); }
#endif
