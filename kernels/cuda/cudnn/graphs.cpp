/* Attention as graphs of cuDNN's front end. Only this file needs cuDNN, and only `make hopper` builds it. */
#include <cudnn_frontend.h>

#include "kernels/cuda/cudnn/entry.h"

namespace frontend = cudnn_frontend;
using frontend::DataType_t;
using frontend::graph::Tensor_attributes;
using Tensor = std::shared_ptr<Tensor_attributes>;

struct CudnnPlan {
    frontend::graph::Graph graph;
    int tensors; /* of CudnnTensor */
};

namespace {

/* The numbers by which a graph knows its tensors. */
constexpr int64_t FIRST_TENSOR = 1, FIRST_OFFSETS = 101, QUERY_LENGTHS = 201, KEY_LENGTHS = 202;

cudnnHandle_t handle;

struct Builder {
    frontend::graph::Graph &graph;
    const AttentionArgs &a;

    Tensor numbers(int64_t id, int64_t count, DataType_t type) const {
        return graph.tensor(
            Tensor_attributes().set_uid(id).set_dim({count, 1, 1, 1}).set_stride({1, 1, 1, 1}).set_data_type(type));
    }

    Tensor laid_out(Tensor tensor, CudnnTensor which) const {
        int64_t width = which == CUDNN_STATISTICS ? 1 : a.head_dim, stride = cudnn_stride(&a, which);
        tensor->set_uid(FIRST_TENSOR + which);
        tensor->set_data_type(which == CUDNN_STATISTICS ? DataType_t::FLOAT : DataType_t::BFLOAT16);
        tensor->set_dim({a.sequences, cudnn_heads(&a, which), a.longest, width});
        tensor->set_stride({a.longest * stride, width, stride, 1});
        tensor->set_ragged_offset(numbers(FIRST_OFFSETS + which, a.sequences + 1, DataType_t::INT64));
        return tensor;
    }

    Tensor input(CudnnTensor which) const { return laid_out(graph.tensor(Tensor_attributes()), which); }
    void output(Tensor tensor, CudnnTensor which) const { laid_out(tensor, which)->set_output(true); }

    template <typename Attributes> Attributes masked(Attributes attributes) const {
        attributes.set_attn_scale(a.scale).set_padding_mask(true);
        attributes.set_seq_len_q(numbers(QUERY_LENGTHS, a.sequences, DataType_t::INT32));
        attributes.set_seq_len_kv(numbers(KEY_LENGTHS, a.sequences, DataType_t::INT32));
        if (a.causal) attributes.set_diagonal_band_right_bound(0);
        return attributes;
    }

    void forward() const {
        auto attributes = masked(frontend::graph::SDPA_attributes().set_generate_stats(true));
        auto [out, statistics] = graph.sdpa(input(CUDNN_Q), input(CUDNN_K), input(CUDNN_V), attributes);
        output(out, CUDNN_OUT);
        output(statistics, CUDNN_STATISTICS);
    }

    void backward() const {
        /* Otherwise the deterministic way keeps every score's gradient. Only this variable chooses the linear one. */
        setenv("CUDNN_FRONTEND_ATTN_DP_WORKSPACE_LIMIT", "0", 1);
        auto attributes = masked(frontend::graph::SDPA_backward_attributes().set_deterministic_algorithm(true));
        attributes.set_max_total_seq_len_q(cudnn_rows(&a)).set_max_total_seq_len_kv(cudnn_rows(&a));
        auto [d_q, d_k, d_v] = graph.sdpa_backward(input(CUDNN_Q), input(CUDNN_K), input(CUDNN_V), input(CUDNN_OUT),
                                                   input(CUDNN_D_OUT), input(CUDNN_STATISTICS), attributes);
        output(d_q, CUDNN_D_Q);
        output(d_k, CUDNN_D_K);
        output(d_v, CUDNN_D_V);
    }
};

bool succeeded(frontend::error_t result, Error *why) {
    return result.is_good() || fail(why, "%s", result.get_message().c_str());
}

bool succeeded(cudnnStatus_t status, Error *why) { return !status || fail(why, "%s", cudnnGetErrorString(status)); }

bool choose_device(frontend::graph::Graph &graph, const char *device, Error *why) {
    if (!device) return handle || succeeded(cudnnCreate(&handle), why);
    auto properties = std::make_shared<frontend::DeviceProperties>();
    graph.set_device_properties(properties).set_sm_version(90);
    return succeeded(properties->deserialize(std::vector<uint8_t>(device, device + strlen(device))), why);
}

int64_t version() { return (int64_t)cudnnGetVersion(); }

CudnnPlan *plan(const AttentionArgs *largest, bool backward, const char *device, int64_t *workspace_bytes, Error *why) {
    auto made = std::make_unique<CudnnPlan>();
    frontend::graph::Graph &graph = made->graph;
    if (!choose_device(graph, device, why)) return nullptr;
    made->tensors = backward ? CUDNN_TENSORS : CUDNN_D_OUT;
    graph.set_io_data_type(DataType_t::BFLOAT16);
    graph.set_intermediate_data_type(DataType_t::FLOAT).set_compute_data_type(DataType_t::FLOAT);
    if (backward)
        Builder{graph, *largest}.backward();
    else
        Builder{graph, *largest}.forward();
    /* The first engine that cuDNN's heuristic names and that builds is taken, so no timing decides. */
    const std::vector<frontend::HeurMode_t> heuristics = {frontend::HeurMode_t::A};
    bool ok = succeeded(device ? graph.build(heuristics) : graph.build(handle, heuristics), why) &&
              succeeded(graph.get_workspace_size(*workspace_bytes), why);
    return ok ? made.release() : nullptr;
}

bool run(const CudnnPlan *plan, void *const tensors[], CudnnBatch *batch, void *workspace, cudaStream_t stream,
         Error *why) {
    std::unordered_map<int64_t, void *> pointers = {{QUERY_LENGTHS, batch->lengths}, {KEY_LENGTHS, batch->lengths}};
    for (int i = 0; i < plan->tensors; i++) {
        pointers[FIRST_TENSOR + i] = tensors[i];
        pointers[FIRST_OFFSETS + i] = batch->offsets[i];
    }
    return succeeded(cudnnSetStream(handle, stream), why) &&
           succeeded(plan->graph.execute(handle, pointers, workspace), why);
}

} // namespace

const CudnnEntry cudnn_entry = {version, plan, run};
