/* The gates on the heads that attention and DeltaNet give out. A thread takes a pack, and with a norm HEAD_LANES
 * neighbours share a head. */
#include <assert.h>

#include "kernels/cuda/reduce.cuh"

namespace gpu {

constexpr int HEAD_LANES = CUDA_DELTA_HEAD_DIM / PACK;

static __host__ __device__ int packs_in_head(const GateArgs &a) { return (a.head_dim + PACK - 1) / PACK; }
static __host__ __device__ int64_t packs_of(const GateArgs &a) { return a.rows * a.heads * packs_in_head(a); }

/* Past the last row its count is 0, and it takes part only in the shuffles. */
template <typename T> struct GatedPack {
    int64_t index, gate_index;
    int count;
    Pack<T> x, gate;
    Floats weight;
    float factor = 1; /* of the norm */

    __device__ GatedPack(const GateArgs &a, unsigned pack) {
        unsigned head_row = pack / packs_in_head(a), column = pack % packs_in_head(a) * PACK;
        unsigned row = head_row / (unsigned)a.heads, head = head_row % (unsigned)a.heads;
        index = head_row * a.head_dim + column;
        gate_index = row * a.gate_stride + head * a.gate_head_stride + column;
        count = row < a.rows ? a.head_dim - column : 0;
        x = load<T>(a.x, index, count);
        gate = load<T>(a.gate, gate_index, count);
        const Pack<T> stored = a.weight ? load<T>(a.weight, column, count) : Pack<T>{};
        float squares = 0;
        UNROLL for (int i = 0; i < PACK; i++) {
            weight[i] = a.weight ? stored[i] : 1;
            squares += x[i] * x[i];
        }
        if (a.weight) factor = rsqrtf(over_lanes(squares, HEAD_LANES) / CUDA_DELTA_HEAD_DIM + a.epsilon);
    }
};

template <typename T> __global__ void gate_kernel(GateArgs a) {
    const GatedPack<T> at(a, thread_in_grid());
    Floats y;
    UNROLL for (int i = 0; i < PACK; i++) {
        y[i] = at.x[i] * at.factor * at.weight[i] * sigmoid(at.gate[i]) * (a.silu ? at.gate[i] : 1);
    }
    store<T>(a.y, at.index, at.count, y);
}

/* parts is (blocks, head_dim): each block's gradient of the weight. NULL skips it. */
template <typename T> __global__ void __launch_bounds__(THREADS, 3) gate_backward_kernel(GateArgs a, float *parts) {
    Floats d_weight = {};
    for (int64_t first = blockIdx.x * THREADS; first < packs_of(a); first += gridDim.x * THREADS) {
        const GatedPack<T> at(a, first + threadIdx.x);
        const Pack<T> d_y = load<T>(a.d_y, at.index, at.count);
        Floats d_x, d_gate;
        float along = 0;
        UNROLL for (int i = 0; i < PACK; i++) {
            float open = sigmoid(at.gate[i]), slope = open * (1 - open), unit = at.x[i] * at.factor;
            float d_normed = d_y[i] * open * (a.silu ? at.gate[i] : 1);
            d_gate[i] = d_y[i] * unit * at.weight[i] * (a.silu ? open + at.gate[i] * slope : slope);
            if (at.count) d_weight[i] += d_normed * unit;
            d_x[i] = d_normed * at.weight[i];
            along += d_x[i] * unit;
        }
        if (a.weight) {
            along = over_lanes(along, HEAD_LANES) * at.factor / CUDA_DELTA_HEAD_DIM;
            UNROLL for (int i = 0; i < PACK; i++) d_x[i] = at.factor * (d_x[i] - at.x[i] * along);
        }
        store<T>(a.d_x, at.index, at.count, d_x);
        store<T>(a.d_gate, at.gate_index, at.count, d_gate);
    }
    if (!parts) return;
    float total = down_block(d_weight, HEAD_LANES);
    if (threadIdx.x < CUDA_DELTA_HEAD_DIM) parts[blockIdx.x * CUDA_DELTA_HEAD_DIM + threadIdx.x] = total;
}

void gate(const GateArgs *a, Stream *stream) {
    assert((!a->weight || a->head_dim == CUDA_DELTA_HEAD_DIM) && packs_of(*a) <= INT32_MAX);
    launch("gate", TYPED(gate_kernel, a->type), thread_each(packs_of(*a)), stream, *a);
}

void gate_backward(const GateArgs *a, Stream *stream) {
    int blocks = min64(ceil_div(packs_of(*a), 4 * THREADS), 3 * MANY_BLOCKS);
    float *parts = a->d_weight ? (float *)stream->partials : nullptr;
    launch("gate_backward", TYPED(gate_backward_kernel, a->type), {dim3(blocks), THREADS, DOWN_BLOCK_BYTES}, stream, *a,
           parts);
    add_parts(a->d_weight, parts, blocks, a->head_dim, a->head_dim, true, stream);
}

} // namespace gpu
