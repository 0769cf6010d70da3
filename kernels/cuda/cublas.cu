/* The three linear kernels, as products of cuBLASLt. */
#include "kernels/cuda/cublas.h"

#include <cuda_bf16.h>
#include <stdio.h>

namespace gpu {

cublasLtHandle_t cublas;
static int32_t usable_sms;    /* 0: all. Its kernels keep a block on each, and take twice as long if one is NCCL's. */
static int32_t *host_offsets; /* (MAX_EXPERTS + 1) pinned; set when each expert's product is a call of its own */

Product product_of(const LinearArgs &l, Direction direction) {
    Operand x = {l.x, l.type, l.rows, l.in, l.x_stride ? l.x_stride : l.in};
    Operand y = {l.d_y, l.type, l.rows, l.out, l.y_stride ? l.y_stride : l.out};
    Operand weight = {l.weight, l.type, l.out, l.in, l.in, l.expert_stride ? l.expert_stride : l.out * l.in};
    if (direction == FORWARD) {
        y.data = l.y;
        weight.transposed = true;
        return {y, x, weight, l.scale, l.accumulate, l.bias};
    }
    if (direction == INPUT_GRAD) {
        x.data = l.d_x;
        return {x, y, weight, l.scale, l.accumulate};
    }
    weight.data = l.d_weight;
    weight.type = TYPE_F32;
    y.transposed = true;
    return {weight, y, x, l.scale, true};
}

LibraryCall::LibraryCall(const Product &p) {
    status = cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F); /* true fp32, not TF32 */
    set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSA, p.right.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSB, p.left.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, usable_sms);
    if (p.bias) set<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    if (p.bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.bias);
    if (!status) status = cublasLtMatmulPreferenceCreate(&preference);
    prefer<uint64_t>(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, LIBRARY_BYTES);
    /* The other schemes add the parts of a split sum in the output's type. */
    prefer<uint32_t>(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
}

LibraryCall::~LibraryCall() {
    if (preference) cublasLtMatmulPreferenceDestroy(preference);
}

void LibraryCall::promise_alignments(uint32_t a, uint32_t b, uint32_t d) {
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, d);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, d);
}

cublasLtMatmulAlgo_t LibraryCall::choose(cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t d) {
    cublasLtMatmulHeuristicResult_t choice = {};
    int found = 0;
    if (!status)
        status = cublasLtMatmulAlgoGetHeuristic(cublas, &operation, a, b, d, d, preference, 1, &choice, &found);
    if (!status && !found) status = CUBLAS_STATUS_NOT_SUPPORTED;
    return choice.algo;
}

namespace {

uint32_t alignment(const void *address) {
    uintptr_t bits = (uintptr_t)address | 256;
    return (uint32_t)(bits & -bits);
}

cublasLtMatrixLayoutOpaque_t layout_of(const Operand &m, cublasStatus_t *status) {
    cublasLtMatrixLayoutOpaque_t layout = {};
    if (!*status) *status = cublasLtMatrixLayoutInit(&layout, library_type(m.type), m.columns, m.rows, m.stride);
    return layout;
}

/* From 12.6.3 to 13.7, Hopper's kernels give a wrong sum if they split its depth into parts of whole stages with
 * something left over (NVIDIA's issue 6580689). A weight gradient's depth is a pack's rows, so it can be any number. */
bool splits_wrongly(const cublasLtMatmulAlgo_t &algorithm, int64_t depth) {
    constexpr int LEAST_STAGE = 8;
    int32_t parts = 1;
    size_t written;
    cublasLtMatmulAlgoConfigGetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &parts, sizeof parts, &written);
    return parts > 1 && depth % parts != 0 && depth / parts % LEAST_STAGE == 0;
}

/* The library keeps its latest choices in a cache of bounded size, which suits row counts that change at every step. */
cublasStatus_t run_library(const Product &p, Stream *stream) {
    LibraryCall call(p);
    auto a = layout_of(p.right, &call.status), b = layout_of(p.left, &call.status), d = layout_of(p.out, &call.status);
    call.promise_alignments(alignment(p.right.data), alignment(p.left.data), alignment(p.out.data));
    cublasLtMatmulAlgo_t algorithm = call.choose(&a, &b, &d);
    if (!call.status && cublasLtGetVersion() < SOUND_CUBLAS && splits_wrongly(algorithm, p.depth())) {
        call.prefer<uint32_t>(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_NONE);
        algorithm = call.choose(&a, &b, &d);
    }
    if (call.status) return call.status;
    float beta = p.accumulate ? 1 : 0;
    void *out = (void *)p.out.data;
    return cublasLtMatmul(cublas, &call.operation, &p.scale, p.right.data, &a, p.left.data, &b, &beta, out, &d, out, &d,
                          &algorithm, stream->library_space, LIBRARY_BYTES, stream->handle);
}

template <typename T> __global__ void write_bias(Operand out, const T *bias, bool accumulate) {
    T *row = (T *)out.data + blockIdx.x * out.stride;
    for (int64_t c = threadIdx.x; c < out.columns; c += blockDim.x)
        row[c] = (T)((accumulate ? (float)row[c] : 0.0f) + (bias ? (float)bias[c] : 0.0f));
}

/* Writes all of the result but the product, which is then left to be added. */
void start_with_bias(Product *p, Stream *stream) {
    Grid grid = {dim3(p->out.rows), 128};
    if (p->out.type == TYPE_F32)
        launch("bias", write_bias<float>, grid, stream, p->out, (const float *)p->bias, p->accumulate);
    else
        launch("bias", write_bias<__nv_bfloat16>, grid, stream, p->out, (const __nv_bfloat16 *)p->bias, p->accumulate);
    p->bias = nullptr;
    p->accumulate = true;
}

void multiply(Product p, Stream *stream) {
    int64_t depth = p.depth();
    if (p.out.rows == 0 || p.out.columns == 0) return;
    /* No preference tells the library how a bias is aligned, and its kernels may read 16 bytes of it at a time. */
    if (alignment(p.bias) < 16 || (depth == 0 && (p.bias || !p.accumulate))) start_with_bias(&p, stream);
    if (depth == 0) return;
    cublasStatus_t status = run_library(p, stream);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED && p.bias) {
        start_with_bias(&p, stream);
        status = run_library(p, stream);
    }
    if (!status) return;
    char what[128];
    snprintf(what, sizeof what, "cuBLASLt's product of %ld x %ld by %ld x %ld", p.out.rows, depth, depth,
             p.out.columns);
    keep_failure(what, cublasLtGetStatusString(status));
}

/* Moves to a later row and output, and to the matrix that starts `matrix_at` elements on. */
LinearArgs advanced(LinearArgs l, int64_t row, int64_t output, int64_t matrix_at) {
    l.x = element_at(l.x, row * l.x_stride, l.type);
    l.d_x = element_at(l.d_x, row * l.x_stride, l.type);
    l.y = element_at(l.y, row * l.y_stride + output, l.type);
    l.d_y = element_at(l.d_y, row * l.y_stride + output, l.type);
    l.bias = element_at(l.bias, output, l.type);
    l.weight = element_at(l.weight, matrix_at, l.type);
    l.d_weight = (float *)element_at(l.d_weight, matrix_at, TYPE_F32);
    return l;
}

/* The fast kernels want extents in multiples of 8. A vocabulary of 151,674 is not one, so its last 2 go apart. */
void run_dense(LinearArgs l, Direction direction, Stream *stream) {
    if (l.out > 4096 && l.out % 8 && l.y_stride % 8 == 0) {
        int64_t bulk = l.out / 8 * 8;
        LinearArgs tail = advanced(l, 0, bulk, bulk * l.in);
        tail.out = l.out - bulk;
        multiply(product_of(tail, direction), stream);
        l.out = bulk;
        if (direction == INPUT_GRAD) l.accumulate = true; /* there the outputs are what is summed over */
    }
    multiply(product_of(l, direction), stream);
}

/* The library takes its sizes from the host, so this waits for the device. */
void run_each_expert(const LinearArgs &l, Direction direction, Stream *stream) {
    const Routes &routes = *l.routes;
    size_t bytes = (routes.experts + 1) * sizeof(int32_t);
    if (!check(cudaMemcpyAsync(host_offsets, routes.offsets, bytes, cudaMemcpyDefault, stream->handle), "routes") ||
        !check(cudaStreamSynchronize(stream->handle), "waiting for the routes"))
        return;
    for (int64_t e = 0; e < routes.experts; e++) {
        int64_t first = max64(host_offsets[e] - routes.first, 0);
        LinearArgs expert = advanced(l, first, 0, e * l.expert_stride);
        expert.rows = min64(host_offsets[e + 1] - routes.first, l.rows) - first;
        if (expert.rows > 0) multiply(product_of(expert, direction), stream);
    }
}

void run(const LinearArgs *arguments, Direction direction, void (*grouped)(const LinearArgs *, Stream *),
         Stream *stream) {
    LinearArgs l = *arguments;
    if (!l.x_stride) l.x_stride = l.in;
    if (!l.y_stride) l.y_stride = l.out;
    if (!l.routes) return run_dense(l, direction, stream);
    if (uses_fast(FAST_EXPERTS) && run_grouped_cublas(l, direction, stream)) return;
    if (!host_offsets) return grouped(arguments, stream);
    if (l.rows > 0) run_each_expert(l, direction, stream);
}

} // namespace

void linear(const LinearArgs *arguments, Stream *stream) { run(arguments, FORWARD, grouped_linear, stream); }

void linear_input_grad(const LinearArgs *arguments, Stream *stream) {
    run(arguments, INPUT_GRAD, grouped_input_grad, stream);
}

void linear_weight_grad(const LinearArgs *arguments, Stream *stream) {
    if (arguments->d_weight) run(arguments, WEIGHT_GRAD, grouped_weight_grad, stream);
}

bool open_cublas(bool experts_by_library, int sms, Error *err) {
    usable_sms = sms;
    cublasStatus_t status = cublas ? CUBLAS_STATUS_SUCCESS : cublasLtCreate(&cublas);
    if (status) return fail(err, "cannot start cuBLASLt: %s", cublasLtGetStatusString(status));
    if (host_offsets) check(cudaFreeHost(host_offsets), "releasing memory");
    host_offsets = nullptr;
    if (!experts_by_library) return true;
    cudaError_t pinned = cudaHostAlloc(&host_offsets, (MAX_EXPERTS + 1) * sizeof(int32_t), cudaHostAllocDefault);
    return !pinned || fail(err, "cannot pin host memory: %s", cudaGetErrorString(pinned));
}

} // namespace gpu
