/* The RMSNorm of each query and key head, fused with its rotation. A few neighbouring lanes share a head. Each holds a
 * pack of the first half of what turns and the matching pack of the second half, so a rotation stays within a thread.
 * Further lanes hold the rest of the head in the same way. */
#include <assert.h>

#include "kernels/cuda/reduce.cuh"

namespace gpu {

/* The heads of each row that one launch covers, and the lanes that share one of them. */
struct Heads {
    int first, count, lanes;
};

static Heads heads_of(const RopeArgs *a, int64_t first, int64_t count) {
    int lanes = 1;
    while (lanes < ceil_div(a->rotary_dim, 2 * PACK) + ceil_div(a->head_dim - a->rotary_dim, 2 * PACK)) lanes *= 2;
    assert(lanes <= WARP);
    return {(int)first, (int)count, lanes};
}

/* The columns of a lane's two packs. */
struct Columns {
    int column, half, count; /* the second pack is `half` after the first */
    bool turns;

    __device__ Columns(const RopeArgs &a, int lane) {
        int turning_lanes = ((int)a.rotary_dim / 2 + PACK - 1) / PACK;
        turns = lane < turning_lanes;
        int within = (turns ? lane : lane - turning_lanes) * PACK;
        column = turns ? within : a.rotary_dim + within;
        half = (turns ? a.rotary_dim : a.head_dim - a.rotary_dim) / 2;
        count = half - within;
    }
};

/* A thread's piece of a head. Past the last row its count is 0, and it takes part only in the shuffles. */
template <typename T> struct HeadPiece : Columns {
    int64_t row, start, index; /* the last two are in qkv */
    int head;
    Pack<T> x[2], weight[2];
    Floats cosine, sine;
    float factor; /* of the norm */

    __device__ HeadPiece(const RopeArgs &a, Heads heads, int64_t thread) : Columns(a, threadIdx.x & (heads.lanes - 1)) {
        uint64_t item = thread >> (__ffs(heads.lanes) - 1);
        row = item / heads.count;
        head = heads.first + (item - row * heads.count);
        if (row >= a.rows) count = 0;
        int gates = a.gated ? a.heads : 0;
        start = row * (a.heads + gates + 2 * a.kv_heads) * a.head_dim;
        index = start + (head + min(head, gates)) * a.head_dim + column;
        const void *weights = head < a.heads ? a.q_weight : a.k_weight;
        UNROLL for (int side = 0; side < 2; side++) {
            x[side] = load<T>(a.qkv, index + side * half, count);
            weight[side] = weights ? load<T>(weights, column + side * half, count) : Pack<T>{};
        }
        int64_t turn = (count > 0 && a.positions ? a.positions[row] : row) * a.rotary_dim + column;
        cosine = turns ? load<float>(a.cos_sin, turn, count) : Floats{{1, 1, 1, 1, 1, 1, 1, 1}};
        sine = turns ? load<float>(a.cos_sin, turn + half, count) : Floats{};
        float squares = 0;
        UNROLL for (int i = 0; i < PACK; i++) squares += x[0][i] * x[0][i] + x[1][i] * x[1][i];
        factor = a.q_weight ? rsqrtf(over_lanes(squares, heads.lanes) / a.head_dim + a.epsilon) : 1;
    }
};

template <typename T> __global__ void rope_kernel(RopeArgs a, Heads heads) {
    const HeadPiece<T> at(a, heads, thread_in_grid());
    Floats turned[2];
    UNROLL for (int i = 0; i < PACK; i++) {
        float low = a.q_weight ? at.x[0][i] * at.factor * (at.weight[0][i] + a.weight_offset) : at.x[0][i];
        float high = a.q_weight ? at.x[1][i] * at.factor * (at.weight[1][i] + a.weight_offset) : at.x[1][i];
        turned[0][i] = low * at.cosine[i] - high * at.sine[i];
        turned[1][i] = high * at.cosine[i] + low * at.sine[i];
    }
    int64_t index = (at.row * heads.count + at.head) * a.head_dim + at.column;
    UNROLL for (int side = 0; side < 2; side++) store<T>(a.qk, index + side * at.half, at.count, turned[side]);
}

void rope(const RopeArgs *a, Stream *stream) {
    Heads heads = heads_of(a, 0, a->heads + a->kv_heads);
    launch("rope", TYPED(rope_kernel, a->type), thread_each(a->rows * heads.count * heads.lanes), stream, *a, heads);
}

/* Turns d from the gradient of the norm's output into that of its input. */
template <typename T>
__device__ void head_norm_backward(const RopeArgs &a, const HeadPiece<T> &at, int lanes, Floats (&d)[2],
                                   Floats (&d_weight)[2]) {
    float along = 0;
    UNROLL for (int i = 0; i < 2 * PACK; i++) {
        int side = i / PACK, j = i % PACK;
        if (j < at.count) d_weight[side][j] += d[side][j] * at.x[side][j] * at.factor;
        d[side][j] *= at.weight[side][j] + a.weight_offset;
        along += d[side][j] * at.x[side][j];
    }
    along = over_lanes(along, lanes) * at.factor * at.factor / (int)a.head_dim;
    UNROLL for (int i = 0; i < 2 * PACK; i++) {
        int side = i / PACK, j = i % PACK;
        d[side][j] = at.factor * (d[side][j] - at.x[side][j] * along);
    }
}

/* parts is (blocks, head_dim): each block's gradient of the weight. NULL skips it. */
template <typename T>
__global__ void __launch_bounds__(THREADS, 2) rope_backward_kernel(RopeArgs a, Heads heads, float *parts) {
    Floats d_weight[2] = {};
    for (int64_t first = blockIdx.x * THREADS; first < a.rows * heads.count * heads.lanes;
         first += gridDim.x * THREADS) {
        const HeadPiece<T> at(a, heads, first + threadIdx.x);
        const T *given = a.gated && at.head < a.heads ? (const T *)a.d_q + (at.start + at.head * a.head_dim + at.column)
                                                      : (const T *)a.d_qkv + at.index;
        const Pack<T> low = load<T>(given, 0, at.count), high = load<T>(given, at.half, at.count);
        Floats d[2];
        UNROLL for (int i = 0; i < PACK; i++) {
            d[0][i] = low[i] * at.cosine[i] + high[i] * at.sine[i];
            d[1][i] = high[i] * at.cosine[i] - low[i] * at.sine[i];
        }
        if (a.q_weight) head_norm_backward(a, at, heads.lanes, d, d_weight);
        UNROLL for (int side = 0; side < 2; side++) store<T>(a.d_qkv, at.index + side * at.half, at.count, d[side]);
    }
    if (!parts) return;
    const Columns summed(a, threadIdx.x / PACK);
    int element = threadIdx.x % PACK;
    UNROLL for (int side = 0; side < 2; side++) {
        float total = down_block(d_weight[side], heads.lanes);
        if (element < summed.count)
            parts[blockIdx.x * a.head_dim + summed.column + side * summed.half + element] = total;
    }
}

static void rope_backward_of(const RopeArgs *a, Heads heads, float *d_weight, Stream *stream) {
    if (!a->q_weight) d_weight = nullptr;
    int blocks = min64(ceil_div(a->rows * heads.count * heads.lanes, 4 * THREADS), MANY_BLOCKS);
    float *parts = d_weight ? (float *)stream->partials : nullptr;
    launch("rope_backward", TYPED(rope_backward_kernel, a->type), {dim3(blocks), THREADS, DOWN_BLOCK_BYTES}, stream, *a,
           heads, parts);
    add_parts(d_weight, parts, blocks, a->head_dim, a->head_dim, true, stream);
}

void rope_backward(const RopeArgs *a, Stream *stream) {
    rope_backward_of(a, heads_of(a, 0, a->heads), a->d_q_weight, stream);
    rope_backward_of(a, heads_of(a, a->heads, a->kv_heads), a->d_k_weight, stream);
}

} // namespace gpu
