/* Takes the place of kernels/load_cuda.c. The simulated back end is linked in, so no ordinary build can load it.
 * Here a kernel could read any of the host's memory, so the table that this gives checks each pointer first.
 * It also counts what only the table can see: marks, ranges, and the bytes of each kernel. */
#include <initializer_list>

#include "kernels/cuda/cudnn/entry.h"
#include "kernels/cuda/runtime.h"
#include "tests/sim/standins.h"

extern "C" {
#include "dist/transport.h"
extern const NcclEntry nccl_entry;
}

namespace {

using Pointers = std::initializer_list<const void *>;

/* An array of no rows may lie anywhere. */
bool on_device(int64_t rows, Pointers pointers) {
    for (const void *pointer : pointers)
        if (rows > 0 && pointer && !sim::reachable(pointer, 0)) return false;
    return true;
}

bool valid(const Routes *a) { return !a || on_device(a->tokens, {a->choices, a->offsets, a->pair_at, a->place_of}); }
bool valid(const SumArgs *a) { return on_device(a->count, {a->out, a->in}); }
bool valid(const TakePartsArgs *a) { return on_device(a->count, {a->out, a->in}); }
bool valid(const ColumnSumsArgs *a) { return on_device(a->rows, {a->out, a->x}); }
bool valid(const SumSquaresArgs *a) { return on_device(a->count, {a->out, a->x}); }
bool valid(const MoveRowsArgs *a) { return on_device(a->count, {a->out, a->in, a->to, a->from}); }
bool valid(const PatchesArgs *a) { return on_device(a->tiles, {a->out, a->pixels}); }
bool valid(const GeluArgs *a) { return on_device(a->rows, {a->y, a->d, a->x, a->bias, a->d_bias}); }
bool valid(const RouteArgs *a) {
    return on_device(a->rows, {a->choices, a->logits, a->d_logits, a->d_choices, a->load});
}
bool valid(const PermuteArgs *a) { return valid(a->routes) && on_device(a->rows, {a->tokens, a->sorted}); }
bool valid(const DropoutArgs *a) { return valid(a->routes) && on_device(a->rows, {a->out, a->x, a->keys}); }
bool valid(const CrossEntropyArgs *a) { return on_device(a->rows, {a->losses, a->logits, a->labels, a->weights}); }
bool valid(const PairWeightsArgs *a) {
    return on_device(a->pairs, {a->weights, a->losses, a->first_label, a->references});
}
bool valid(const AdamWArgs *a) { return on_device(a->count, {a->master, a->m, a->v, a->gradient, a->copy}); }
bool valid(const LinearArgs *a) {
    return valid(a->routes) && on_device(a->rows, {a->y, a->d_x, a->x, a->d_y, a->weight, a->bias, a->d_weight});
}
bool valid(const ResidualArgs *a) {
    return !a || on_device(a->rows, {a->sum, a->d_branch, a->x, a->branch, a->d_sum, a->scale, a->keep, a->d_scale});
}
bool valid(const NormArgs *a) {
    return valid(a->first) &&
           on_device(a->rows, {a->y, a->d_x, a->x, a->d_y, a->weight, a->bias, a->d_weight, a->d_bias});
}
bool valid(const RopeArgs *a) {
    return on_device(a->rows, {a->qk, a->qkv, a->d_qkv, a->d_q, a->q_weight, a->k_weight, a->d_q_weight, a->d_k_weight,
                               a->positions, a->cos_sin});
}
bool valid(const AttentionArgs *a) {
    return on_device(a->rows, {a->out, a->lse, a->q, a->k, a->v, a->d_out, a->d_q, a->d_k, a->d_v, a->d_scratch,
                               a->starts, a->intervals, a->workspace});
}
bool valid(const GateArgs *a) {
    return on_device(a->rows, {a->y, a->d_x, a->x, a->d_y, a->gate, a->d_gate, a->weight, a->d_weight});
}
bool valid(const ConvolutionArgs *a) {
    return on_device(a->rows, {a->y, a->d_x, a->x, a->d_y, a->weight, a->d_weight, a->starts});
}
bool valid(const DeltaRuleArgs *a) {
    return on_device(a->rows,
                     {a->out, a->qkv, a->gates, a->a_log, a->dt_bias, a->d_out, a->d_qkv, a->d_gates, a->d_a_log,
                      a->d_dt_bias, a->starts, a->mixers, a->log_decays, a->updates, a->d_scratch}) &&
           on_device(a->rows / DELTA_CHUNK, {a->states, a->d_states});
}
bool valid(const SwigluArgs *a) {
    return valid(a->routes) &&
           on_device(a->rows, {a->y, a->gate_up, a->d_y, a->d_gate_up, a->d_choices, a->logits, a->d_logits});
}

/* The least that a call reads and writes, without its indices and vectors. A window of pairs counts as full. */
#define TRAFFIC(Arguments, bytes)                                                                                      \
    int64_t traffic(const Arguments *a, [[maybe_unused]] bool backward) { return bytes; }
#define TIMES(Arguments, elements, forward_passes, backward_passes)                                                    \
    TRAFFIC(Arguments, (elements)*type_bytes(a->type) * (backward ? (backward_passes) : (forward_passes)))

TRAFFIC(SumArgs, (a->parts * type_bytes(a->in_type) + (1 + a->accumulate) * type_bytes(a->out_type)) * a->count)
TRAFFIC(TakePartsArgs, (2 * sizeof(float) + type_bytes(a->type)) * a->parts * a->count)
TRAFFIC(MoveRowsArgs, (type_bytes(a->in_type) + (1 + a->accumulate) * type_bytes(a->out_type)) * a->count * a->width)
TRAFFIC(PatchesArgs, (1 + type_bytes(a->type)) * 3 * a->tiles * a->size * a->size)
TRAFFIC(Routes, (2 * sizeof(Choice) + 2 * sizeof(int32_t)) * a->tokens * a->k)
TRAFFIC(AdamWArgs, (8 * sizeof(float) + (a->copy ? type_bytes(a->type) : 0)) * a->count)
TIMES(ColumnSumsArgs, a->rows * a->width, 1, 0)
TIMES(SumSquaresArgs, a->count, 1, 0)
TIMES(ResidualArgs, a->rows * a->width, 3, 3)
TIMES(NormArgs, a->rows * a->width, a->first ? 4 : 2, 3 + a->accumulate)
TIMES(RopeArgs, (a->heads + a->kv_heads) * a->rows * a->head_dim, 2, 3)
TIMES(AttentionArgs, (a->heads + a->kv_heads) * a->rows * a->head_dim, 2, 4)
TIMES(GateArgs, a->rows * a->heads * a->head_dim, 3, 5)
TIMES(ConvolutionArgs, a->rows * a->heads * a->head_dim, 2, 3)
TIMES(DeltaRuleArgs, a->rows *(a->key_heads + a->heads) * a->head_dim, 2, 4)
TIMES(GeluArgs, a->rows * a->width, 2, 3)
TIMES(SwigluArgs, a->rows * a->width, 3, 5)
TIMES(RouteArgs, a->rows * a->experts, 1, 2)
TIMES(PermuteArgs, a->rows * a->width, 2, 0)
TIMES(DropoutArgs, a->rows * a->width, 2 + a->accumulate, 0)
TIMES(CrossEntropyArgs, a->rows * a->vocabulary, a->weights ? 2 : 1, 0)
int64_t traffic(const PairWeightsArgs *, bool) { return 0; } /* its size is on the device, and small */

/* Here `backward` means the weights' gradient. A window meets its share of the experts. */
int64_t traffic(const LinearArgs *a, bool backward) {
    int64_t matrices = a->routes ? a->routes->experts * a->rows / max64(a->routes->tokens * a->routes->k, 1) : 1;
    return a->rows * (a->in + a->out) * type_bytes(a->type) +
           matrices * a->in * a->out * (backward ? 2 * sizeof(float) : type_bytes(a->type));
}

const void *load_cudnn(Error *err) {
    if (cudnn_entry.version()) return &cudnn_entry;
    error_set(err, "this build has no cuDNN");
    return nullptr;
}

} // namespace

const Backend *cuda_backend(const CudaOptions *options, Error *err) {
    static Backend checked;
    if (!cuda_open(options, load_cudnn, err)) return nullptr;
    checked = *cuda_opened();
#define CHECK_KERNEL(name, Arguments)                                                                                  \
    checked.name = [](const Arguments *arguments, Stream *stream) {                                                    \
        if (!valid(arguments)) sim::refuse(#name " was given a pointer outside device and pinned memory");             \
        sim::count(#name "_bytes", traffic(arguments, strstr(#name, "backward") || strstr(#name, "weight_grad")));     \
        cuda_opened()->name(arguments, stream);                                                                        \
    };
    KERNELS(CHECK_KERNEL)
    checked.mark = [](volatile int64_t *place, int64_t value, Stream *stream) {
        sim::count("marks");
        cuda_opened()->mark(place, value, stream);
    };
    checked.range = [](const char *name) {
        sim::count(name ? "ranges" : "range_ends");
        cuda_opened()->range(name);
    };
    return &checked;
}

bool gpu_is_present(Error *) { return true; }
const void *load_nccl(Error *) { return &nccl_entry; }
