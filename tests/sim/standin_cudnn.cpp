/* The stand-in for the shared object around cuDNN, over BLAS. Like cuDNN, it knows a call only by its plan and by the
 * lengths and offsets on the device, and it uses all of its workspace. */
#include <cblas.h>
#include <cmath>
#include <vector>

#include "kernels/cuda/cudnn/entry.h"
#include "tests/sim/standins.h"

extern "C" {
#include "base/progress.h"
}

struct CudnnPlan {
    AttentionArgs largest;
    bool backward;
    int64_t workspace_bytes;
};

namespace {

using Floats = std::vector<float>;

struct Call {
    CudnnPlan plan;
    void *tensors[CUDNN_TENSORS];
    const CudnnBatch *batch;
    void *workspace;
    bool spoilt;
};

/* out += scale * left right, for row-major matrices of which `out` has these rows and columns. */
void multiply(Floats &out, int rows, int columns, const Floats &left, bool left_transposed, const Floats &right,
              bool right_transposed, float scale) {
    int depth = (int)(left.size() / rows);
    cblas_sgemm(CblasRowMajor, left_transposed ? CblasTrans : CblasNoTrans,
                right_transposed ? CblasTrans : CblasNoTrans, rows, columns, depth, scale, left.data(),
                left_transposed ? rows : depth, right.data(), right_transposed ? depth : columns, 1, out.data(),
                columns);
}

struct Sequence {
    const Call &call;
    int index;
    const AttentionArgs &a = call.plan.largest;
    int length = call.batch->lengths[index], d = (int)a.head_dim;

    int64_t at(CudnnTensor tensor, int row, int64_t head) const {
        int64_t width = tensor == CUDNN_STATISTICS ? 1 : d;
        return call.batch->offsets[tensor][index] + row * cudnn_stride(&a, tensor) + head * width;
    }

    float &statistic(int row, int64_t head) const {
        return ((float *)call.tensors[CUDNN_STATISTICS])[at(CUDNN_STATISTICS, row, head)];
    }

    Floats load(CudnnTensor tensor, int64_t head) const {
        Floats values(length * d);
        for (int i = 0; i < length * d; i++)
            values[i] = bf16_to_float(((const uint16_t *)call.tensors[tensor])[at(tensor, i / d, head) + i % d]);
        return values;
    }

    void store(CudnnTensor tensor, int64_t head, Floats values) const {
        if (call.spoilt) values[0] += 1000;
        for (int i = 0; i < length * d; i++)
            ((uint16_t *)call.tensors[tensor])[at(tensor, i / d, head) + i % d] = float_to_bf16(values[i]);
    }

    /* The softmax's weights, (length, length). Forward finds the statistics, and backward relies on them. */
    Floats weights(const Floats &q, const Floats &k, int64_t head) const {
        Floats p((size_t)length * length);
        multiply(p, length, length, q, false, k, true, a.scale);
        for (int row = 0; row < length; row++) {
            float *scores = &p[(size_t)row * length], top = -INFINITY, total = 0;
            int seen = a.causal ? row + 1 : length;
            for (int key = 0; key < seen; key++) top = fmaxf(top, scores[key]);
            for (int key = 0; key < seen && !call.plan.backward; key++) total += expf(scores[key] - top);
            if (!call.plan.backward) statistic(row, head) = top + logf(total);
            float log_sum = statistic(row, head);
            for (int key = 0; key < length; key++) scores[key] = key < seen ? expf(scores[key] - log_sum) : 0;
        }
        return p;
    }

    void forward(int64_t head, const Floats &k, const Floats &v) const {
        Floats out(length * d);
        multiply(out, length, d, weights(load(CUDNN_Q, head), k, head), false, v, false, 1);
        store(CUDNN_OUT, head, out);
    }

    void backward(int64_t head, const Floats &k, const Floats &v, Floats &d_k, Floats &d_v) const {
        Floats q = load(CUDNN_Q, head), out = load(CUDNN_OUT, head), d_out = load(CUDNN_D_OUT, head);
        Floats p = weights(q, k, head), d_scores(p.size()), d_q(q.size()), along(length);
        for (int i = 0; i < length * d; i++) along[i / d] += out[i] * d_out[i];
        multiply(d_scores, length, length, d_out, false, v, true, 1);
        for (size_t i = 0; i < p.size(); i++) d_scores[i] = p[i] * (d_scores[i] - along[i / length]);
        multiply(d_v, length, d, p, true, d_out, false, 1);
        multiply(d_k, length, d, d_scores, true, q, false, a.scale);
        multiply(d_q, length, d, d_scores, false, k, false, a.scale);
        store(CUDNN_D_Q, head, d_q);
    }

    void run() const {
        if (length > a.longest) sim::refuse("a sequence is longer than cuDNN's plan allows");
        int64_t group = a.heads / a.kv_heads;
        for (int64_t kv_head = 0; kv_head < a.kv_heads && length > 0; kv_head++) {
            Floats k = load(CUDNN_K, kv_head), v = load(CUDNN_V, kv_head), d_k(k.size()), d_v(v.size());
            for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++)
                call.plan.backward ? backward(head, k, v, d_k, d_v) : forward(head, k, v);
            if (call.plan.backward) store(CUDNN_D_K, kv_head, d_k);
            if (call.plan.backward) store(CUDNN_D_V, kv_head, d_v);
            progress_tick();
        }
    }
};

int64_t version() { return sim::setting("LOCKSTEP_SIM_CUDNN", 92900); }

CudnnPlan *plan(const AttentionArgs *a, bool backward, const char *, int64_t *workspace_bytes, Error *why) {
    if (sim::fault_due("refused_plan")) {
        error_set(why, "No valid execution plans built");
        return nullptr;
    }
    int64_t usual = backward ? cudnn_rows(a) * a->heads * (12 * a->head_dim + 4) : 0;
    *workspace_bytes = sim::fault_due("large_workspace") ? 1ll << 40 : usual;
    return new CudnnPlan{*a, backward, *workspace_bytes};
}

bool run(const CudnnPlan *plan, void *const tensors[], CudnnBatch *batch, void *workspace, cudaStream_t stream,
         Error *why) {
    if (sim::fault_due("refused_call")) return fail(why, "CUDNN_STATUS_NOT_SUPPORTED");
    Call call = {*plan, {}, batch, workspace, sim::fault_due("wrong_result")};
    std::copy(tensors, tensors + CUDNN_TENSORS, call.tensors);
    for (const void *array : call.tensors)
        if ((uintptr_t)array % 16) sim::refuse("a tensor of cuDNN's is not aligned to 16 bytes");
    if ((uintptr_t)workspace % 16 || !sim::reachable(workspace, plan->workspace_bytes))
        sim::refuse("cuDNN's workspace is too small, or not aligned");
    sim::count(plan->backward ? "cudnn_backwards" : "cudnn_forwards");
    sim::enqueue(stream, [call] {
        memset(call.workspace, 0xff, call.plan.workspace_bytes);
        for (int s = 0; s < call.plan.largest.sequences; s++) Sequence{call, s}.run();
        return sim::Outcome::done;
    });
    return true;
}

} // namespace

const CudnnEntry cudnn_entry = {version, plan, run};
