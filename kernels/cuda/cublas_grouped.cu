/* The experts' products through cuBLASLt's grouped interface, which reads each expert's sizes from device memory. */
#include <vector>

#include "kernels/cuda/cublas.h"
#include "kernels/cuda/tile.cuh"

/* The toolkit's headers may be older than the library that is found at run time, or the library older than this. */
extern "C" __attribute__((weak)) cublasStatus_t cublasLtGroupedMatrixLayoutCreate(cublasLtMatrixLayout_t *layout,
                                                                                  cudaDataType type, int groups,
                                                                                  const void *rows, const void *columns,
                                                                                  const void *strides);

namespace gpu {
namespace {

constexpr int PREFER_AVERAGE_DEPTH = 13, PREFER_AVERAGE_ROWS = 14, PREFER_AVERAGE_COLUMNS = 15; /* each of 8 bytes */
constexpr int ALIGNMENT = 16;

/* On the device: one operand of every expert's product. */
struct alignas(ALIGNMENT) Operands {
    const void *data[MAX_EXPERTS];
    int32_t rows[MAX_EXPERTS], columns[MAX_EXPERTS], stride[MAX_EXPERTS];
};

struct Batch {
    Operands out, left, right;
    float alpha, beta;
};

__device__ void place(Operands *operands, int expert, Operand m, int first_row, int rows) {
    int64_t at = m.expert_stride ? expert * m.expert_stride : first_row * m.stride;
    operands->data[expert] = (const char *)m.data + at * (m.type == TYPE_F32 ? 4 : 2);
    operands->rows[expert] = m.expert_stride ? (int)m.rows : rows;
    operands->columns[expert] = (int)m.columns;
    operands->stride[expert] = (int)m.stride;
}

__global__ void describe_experts(Batch *batch, Product p, Groups experts) {
    int e = (int)thread_in_grid();
    if (e >= experts.count) return;
    int rows = experts.begin(e + 1) - experts.begin(e), first_row = rows ? experts.begin(e) : 0;
    /* A depth of 0 has given wrong gradients. So an empty expert's product has a depth of 1, and no result. */
    if (rows == 0 && p.out.expert_stride) {
        rows = 1;
        p.left.columns = 0;
        p.out.rows = 0;
    }
    place(&batch->out, e, p.out, first_row, rows);
    place(&batch->left, e, p.left, first_row, rows);
    place(&batch->right, e, p.right, first_row, rows);
    if (e > 0) return;
    batch->alpha = p.scale;
    batch->beta = p.accumulate;
}

/* For choosing an algorithm, `p` is a typical expert's product. */
struct GroupedCall : LibraryCall {
    cublasLtMatrixLayout_t a = nullptr, b = nullptr, d = nullptr;

    GroupedCall(const Product &p, const Batch *batch, int experts) : LibraryCall(p) {
        set<int32_t>(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
        promise_alignments(ALIGNMENT, ALIGNMENT, ALIGNMENT);
        prefer<int64_t>(PREFER_AVERAGE_DEPTH, p.depth());
        prefer<int64_t>(PREFER_AVERAGE_ROWS, p.out.columns);
        prefer<int64_t>(PREFER_AVERAGE_COLUMNS, p.out.rows);
        lay_out(&a, p.right.type, &batch->right, experts);
        lay_out(&b, p.left.type, &batch->left, experts);
        lay_out(&d, p.out.type, &batch->out, experts);
    }

    ~GroupedCall() {
        for (cublasLtMatrixLayout_t layout : {a, b, d})
            if (layout) cublasLtMatrixLayoutDestroy(layout);
    }

    void lay_out(cublasLtMatrixLayout_t *layout, Type type, const Operands *o, int experts) {
        if (status) return;
        status = cublasLtGroupedMatrixLayoutCreate(layout, library_type(type), experts, o->columns, o->rows, o->stride);
    }
};

/* The algorithms are chosen once, so that those which the guard has tried are the only ones that run. */
struct Plan {
    int64_t in, out;
    cublasLtMatmulAlgo_t algorithms[DIRECTIONS];
};

std::vector<Plan> plans;

bool is_aligned(const Operand &m) {
    return ((uintptr_t)m.data | (m.columns | m.stride | m.expert_stride) * type_bytes(m.type)) % ALIGNMENT == 0;
}

bool is_aligned(const Product &p) { return is_aligned(p.out) && is_aligned(p.left) && is_aligned(p.right); }

cublasStatus_t choose(cublasLtMatmulAlgo_t *algorithm, const Product &typical, const Batch *batch, int experts) {
    GroupedCall call(typical, batch, experts);
    *algorithm = call.choose(call.a, call.b, call.d);
    return call.status;
}

void multiply(const Product &p, const cublasLtMatmulAlgo_t &algorithm, Groups experts, Stream *stream) {
    Batch *batch = (Batch *)stream->partials;
    launch("describe_experts", describe_experts, thread_each(experts.count), stream, batch, p, experts);
    GroupedCall call(p, batch, experts.count);
    if (!call.status)
        call.status = cublasLtMatmul(cublas, &call.operation, &batch->alpha, batch->right.data, call.a,
                                     batch->left.data, call.b, &batch->beta, batch->out.data, call.d, batch->out.data,
                                     call.d, &algorithm, stream->library_space, LIBRARY_BYTES, stream->handle);
    if (call.status) keep_refusal("cuBLASLt's grouped product", cublasLtGetStatusString(call.status));
}

} // namespace

/* Hopper has grouped kernels from 13.4 on. Up to 13.7 they leave stale descriptors in their workspace, on which a later
 * product may hang or fault (NVIDIA's issue 6456362). That takes a race, so the guard would not see it. */
int64_t grouped_cublas_version(Error *why) {
    int64_t version = cublasLtGetVersion();
    if (version >= SOUND_CUBLAS && cublasLtGroupedMatrixLayoutCreate) return version;
    error_set(why, "cuBLASLt %s is older than %s (`make hopper` fetches a newer one)", library_version(version).text,
              library_version(SOUND_CUBLAS).text);
    return 0;
}

bool plan_grouped_cublas(const LinearArgs *largest, Error *why) {
    const Routes &routes = *largest->routes;
    LinearArgs typical = *largest;
    typical.rows = min64(ceil_div(routes.tokens * routes.k, routes.experts), largest->rows);
    if (!is_aligned(product_of(typical, FORWARD))) return fail(why, "the experts' widths are not multiples of 8");
    Batch *batch = nullptr; /* a layout needs its arrays, though only a product reads them */
    if (!check(cudaMalloc(&batch, sizeof *batch), "planning")) return fail(why, "the device has failed");
    Plan plan = {largest->in, largest->out, {}};
    cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
    for (Direction direction : {FORWARD, INPUT_GRAD, WEIGHT_GRAD})
        if (!status)
            status = choose(&plan.algorithms[direction], product_of(typical, direction), batch, routes.experts);
    check(cudaFree(batch), "planning");
    if (status)
        return fail(why, "cuBLASLt has no grouped product for weights of %ld x %ld: %s", plan.out, plan.in,
                    cublasLtGetStatusString(status));
    plans.push_back(plan);
    return true;
}

/* An adapter's products have other widths, and so no plan. */
bool run_grouped_cublas(const LinearArgs &l, Direction direction, Stream *stream) {
    Product p = product_of(l, direction);
    if (l.type != TYPE_BF16 || l.rows == 0 || !is_aligned(p) || p.accumulate != (direction == WEIGHT_GRAD))
        return false;
    for (const Plan &plan : plans) {
        if (plan.in != l.in || plan.out != l.out) continue;
        multiply(p, plan.algorithms[direction], experts_of(&l), stream);
        return true;
    }
    return false;
}

} // namespace gpu
