/* Turns a call of attention into cuDNN's terms, and its results into ours. So either direction can be cuDNN's while the
 * other is the portable kernel's. */
#include "kernels/cuda/cudnn/calls.h"

#include <vector>

#include "kernels/cuda/cudnn/entry.h"
#include "kernels/cuda/tile.cuh"

namespace gpu {
namespace {

constexpr int FIRST_VERSION = 92500; /* that takes empty sequences, and has a deterministic backward in linear memory */
constexpr int TILE_ROWS = 128;       /* a kernel's last tile may reach so far beyond the last row */

/* A stream's partials hold forward's workspace and then the batch, and its library_space holds the statistics. */
static_assert(CUDNN_FORWARD_BYTES + sizeof(CudnnBatch) <= PARTIAL_BYTES);

const CudnnEntry *cudnn;

struct Plan {
    FastKind kind;
    AttentionArgs largest;
    CudnnPlan *graph;

    bool takes(const AttentionArgs &a) const {
        const AttentionArgs &l = largest;
        return a.heads == l.heads && a.kv_heads == l.kv_heads && a.head_dim == l.head_dim &&
               a.qk_stride == l.qk_stride && a.v_stride == l.v_stride && a.scale == l.scale && a.causal == l.causal &&
               a.rows <= l.rows && a.sequences <= l.sequences && a.longest <= l.longest &&
               (kind == FAST_ATTENTION || a.workspace_bytes >= l.workspace_bytes);
    }
};

std::vector<Plan> plans;

struct Strides {
    int64_t of[CUDNN_TENSORS];
};

__global__ void describe_sequences(CudnnBatch *batch, const int32_t *starts, int sequences, Strides strides) {
    int s = (int)thread_in_grid();
    if (s > CUDNN_SEQUENCES) return;
    int start = starts[min(s, sequences)];
    if (s < CUDNN_SEQUENCES) batch->lengths[s] = starts[min(s + 1, sequences)] - start;
    for (int tensor = 0; tensor < CUDNN_TENSORS; tensor++) batch->offsets[tensor][s] = start * strides.of[tensor];
}

__global__ void statistics_to_lse(AttentionArgs a, const float *statistics) {
    int64_t i = thread_in_grid();
    if (i < a.rows * a.heads) a.lse[i] = statistics[i % a.rows * a.heads + i / a.rows] * LOG2_E;
}

__host__ __device__ int64_t padded_statistics(const AttentionArgs &a) { return (a.rows + TILE_ROWS) * a.heads; }

/* Zeros follow them. What cuBLASLt left there may be NaN, and would not be in the guard's trial. */
__global__ void lse_to_statistics(AttentionArgs a, float *statistics) {
    int64_t i = thread_in_grid(), row = i / a.heads;
    if (i < padded_statistics(a)) statistics[i] = row < a.rows ? a.lse[i % a.heads * a.rows + row] / LOG2_E : 0;
}

/* In packs of 16 bytes. */
__global__ void spread_rows(Pack<bf16> *to, const Pack<bf16> *from, int64_t count, int width, int stride) {
    int64_t i = thread_in_grid();
    if (i < count) to[i / width * stride + i % width] = from[i];
}

void run_graph(const Plan &plan, const AttentionArgs *a, void *const tensors[], void *workspace, Stream *stream) {
    CudnnBatch *batch = (CudnnBatch *)((char *)stream->partials + CUDNN_FORWARD_BYTES);
    Strides strides;
    for (int tensor = 0; tensor < CUDNN_TENSORS; tensor++) strides.of[tensor] = cudnn_stride(a, tensor);
    launch("describe_sequences", describe_sequences, thread_each(CUDNN_SEQUENCES + 1), stream, batch, a->starts,
           (int)a->sequences, strides);
    Error why;
    if (!cudnn->run(plan.graph, tensors, batch, workspace, stream->handle, &why)) keep_refusal("cuDNN", why.text);
}

void forward(const Plan &plan, const AttentionArgs *a, Stream *stream) {
    float *statistics = (float *)stream->library_space;
    void *tensors[CUDNN_TENSORS] = {(void *)a->q, (void *)a->k, (void *)a->v, a->out, statistics};
    run_graph(plan, a, tensors, stream->partials, stream);
    launch("statistics_to_lse", statistics_to_lse, thread_each(a->rows * a->heads), stream, *a, statistics);
}

void backward(const Plan &plan, const AttentionArgs *a, Stream *stream) {
    float *statistics = (float *)stream->library_space;
    bf16 *d_q = (bf16 *)a->workspace;
    bf16 *d_k = d_q + cudnn_rows(&plan.largest) * cudnn_stride(a, CUDNN_D_Q);
    bf16 *d_v = d_k + cudnn_rows(&plan.largest) * cudnn_stride(a, CUDNN_D_K);
    void *tensors[] = {(void *)a->q, (void *)a->k, (void *)a->v, a->out, statistics, (void *)a->d_out, d_q, d_k, d_v};
    launch("lse_to_statistics", lse_to_statistics, thread_each(padded_statistics(*a)), stream, *a, statistics);
    run_graph(plan, a, tensors, (char *)a->workspace + cudnn_gradients_bytes(&plan.largest), stream);
    void *targets[] = {a->d_q, a->d_k, a->d_v};
    for (int i = 0; i < 3; i++) {
        int width = (int)cudnn_stride(a, CUDNN_D_Q + i) / PACK;
        launch("spread_rows", spread_rows, thread_each(a->rows * width), stream, (Pack<bf16> *)targets[i],
               (const Pack<bf16> *)tensors[CUDNN_D_Q + i], a->rows * width, width, (int)a->d_stride / PACK);
    }
}

bool is_aligned(const AttentionArgs *a) {
    uintptr_t bits = (a->head_dim | a->qk_stride | a->v_stride | a->d_stride) * sizeof(bf16);
    const void *arrays[] = {a->q, a->k, a->v, a->out, a->d_out, a->d_q, a->d_k, a->d_v};
    for (const void *array : arrays) bits |= (uintptr_t)array;
    return bits % 16 == 0;
}

} // namespace

int64_t open_cudnn(const void *(*load)(Error *), Error *why) {
    if (!cudnn) cudnn = (const CudnnEntry *)load(why);
    if (!cudnn) return 0;
    int64_t version = cudnn->version();
    if (version >= FIRST_VERSION) return version;
    error_set(why, "cuDNN %s is older than %s (`make hopper` fetches a newer one)", library_version(version).text,
              library_version(FIRST_VERSION).text);
    return 0;
}

bool plan_cudnn(FastKind kind, const AttentionArgs *largest, Error *why) {
    bool is_backward = kind == FAST_ATTENTION_BACKWARD;
    if (!is_aligned(largest)) return fail(why, "heads of %ld are not a multiple of 8", largest->head_dim);
    if (padded_statistics(*largest) * (int64_t)sizeof(float) > LIBRARY_BYTES)
        return fail(why, "%ld rows of %ld heads are more than its scratch holds", largest->rows, largest->heads);
    int64_t needed = 0, room = cudnn_room(largest, is_backward);
    Plan plan = {kind, *largest, cudnn->plan(largest, is_backward, nullptr, &needed, why)};
    if (!plan.graph) return fail_within(why, "cuDNN has no plan for heads of %ld", largest->head_dim);
    if (needed > room) return fail(why, "cuDNN asks for a workspace of %ld bytes, and has %ld", needed, room);
    plans.push_back(plan);
    return true;
}

bool run_cudnn(FastKind kind, const AttentionArgs *a, Stream *stream) {
    if (!uses_fast(kind) || a->type != TYPE_BF16 || a->rows == 0 || a->intervals || !is_aligned(a)) return false;
    for (const Plan &plan : plans) {
        if (plan.kind != kind || !plan.takes(*a)) continue;
        (kind == FAST_ATTENTION ? forward : backward)(plan, a, stream);
        return true;
    }
    return false;
}

} // namespace gpu
