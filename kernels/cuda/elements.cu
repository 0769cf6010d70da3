/* Kernels in which no thread needs another: moving rows, patches, dropout and the optimiser. */
#include "base/random.h"
#include "kernels/cuda/pack.cuh"

namespace gpu {

/* The first of a run of equal targets adds up the whole run. */
template <typename Out, typename In> __global__ void move_rows_kernel(MoveRowsArgs a) {
    Spot at = own_pack(a.count, a.width);
    if (!at.count) return;
    int64_t i = at.row, to = a.to ? a.to[i] : i;
    if (a.to && i > 0 && a.to[i - 1] == to) return;
    Floats total = {};
    if (a.accumulate) total += load<Out>(a.out, to * a.out_stride + at.column, at.count);
    do {
        int64_t from = a.from ? a.from[i] : i;
        const Pack<In> row = load<In>(a.in, from * a.in_stride + at.column, at.count);
        float weight = a.weights ? a.weights[i] : 1;
        UNROLL for (int c = 0; c < PACK; c++) total[c] += weight * row[c];
        i++;
    } while (a.to && i < a.count && a.to[i] == to);
    store<Out>(a.out, to * a.out_stride + at.column, at.count, total);
}

void move_rows(const MoveRowsArgs *a, Stream *stream) {
    MoveRowsArgs move = *a;
    if (!move.out_stride) move.out_stride = a->width;
    if (!move.in_stride) move.in_stride = a->width;
    launch("move_rows", TYPED_TWICE(move_rows_kernel, a->out_type, a->in_type), pack_each(a->count, a->width), stream,
           move);
}

/* A thread takes a pixel. They go in the order of `pixels`, which may be across the bus in pinned memory. */
template <typename T> __global__ void patches_kernel(PatchesArgs a) {
    int64_t pixel = thread_in_grid(), tile = pixel / (a.size * a.size);
    int size = a.size, patch = a.patch, side = size / patch, within = pixel - tile * size * size;
    int y = within / size, x = within % size;
    if (tile >= a.tiles || y >= side * patch || x >= side * patch) return;
    int64_t row = (tile * side + y / patch) * side + x / patch;
    UNROLL for (int channel = 0; channel < 3; channel++) {
        float value = (a.pixels[pixel * 3 + channel] / 255.0f - a.mean[channel]) / a.std[channel];
        for (int frame = 0; frame < a.frames; frame++) {
            int64_t plane = (row * 3 + channel) * a.frames + frame;
            store_one<T>(a.out, (plane * patch + y % patch) * patch + x % patch, value);
        }
    }
}

void patches(const PatchesArgs *a, Stream *stream) {
    launch("patches", TYPED(patches_kernel, a->type), thread_each(a->tiles * a->size * a->size), stream, *a);
}

template <typename T> __global__ void dropout_kernel(DropoutArgs a, Routes routes) {
    Spot at = own_pack(a.rows, a.width);
    if (!at.count || !row_in_use(routes, at.row)) return;
    const Pack<T> x = load<T>(a.x, at.index, at.count);
    uint64_t key = random_key(a.keys[routes.offsets ? pair_in(routes, at.row) / routes.k : at.row], a.salt);
    Floats out;
    UNROLL for (int i = 0; i < PACK; i++) {
        out[i] = random_uniform(key, at.column + i) >= a.rate ? x[i] / (1 - a.rate) : 0;
    }
    if (a.accumulate) out += load<T>(a.out, at.index, at.count);
    store<T>(a.out, at.index, at.count, out);
}

void dropout(const DropoutArgs *a, Stream *stream) {
    launch("dropout", TYPED(dropout_kernel, a->type), pack_each(a->rows, a->width), stream, *a,
           routes_or_none(a->routes));
}

constexpr int ADAMW_PACK = 4; /* so that a warp's access to an fp32 array has no gaps */

/* These keep 512 KiB of loads on the bus. A full grid would hold every SM while it waited, and no stage could run. */
constexpr int PINNED_BLOCKS = 32;

template <typename T>
__device__ void adamw_pack(const AdamWArgs &a, int64_t index, float2 beta, float2 one_minus_beta) {
    constexpr int N = ADAMW_PACK;
    int count = at_most(a.count - index, N);
    Pack<float, N> master = load<float, N>(a.master, index, count), gradient = load<float, N>(a.gradient, index, count);
    Pack<float, N> m = load<float, N>(a.m, index, count), v = load<float, N>(a.v, index, count);
    UNROLL for (int i = 0; i < N; i++) {
        float g = gradient[i] * a.gradient_scale;
        m[i] = beta.x * m[i] + one_minus_beta.x * g;
        v[i] = beta.y * v[i] + one_minus_beta.y * g * g;
        float step = m[i] / a.correction1 / (sqrtf(v[i] / a.correction2) + a.epsilon);
        master[i] = master[i] * (1 - a.rate * a.decay) - a.rate * step;
    }
    store<float>(a.master, index, count, master);
    store<float>(a.m, index, count, m);
    store<float>(a.v, index, count, v);
    store<float>(a.gradient, index, count, Pack<float, N>{});
    if (a.copy) store<T>(a.copy, index, count, master);
}

template <typename T> __global__ void adamw_kernel(AdamWArgs a, float2 beta, float2 one_minus_beta) {
    int64_t stride = (int64_t)gridDim.x * blockDim.x * ADAMW_PACK;
    for (int64_t index = thread_in_grid() * ADAMW_PACK; index < a.count; index += stride)
        adamw_pack<T>(a, index, beta, one_minus_beta);
}

void adamw(const AdamWArgs *a, Stream *stream) {
    int64_t threads = ceil_div(a->count, ADAMW_PACK);
    if (a->pinned) threads = min64(threads, PINNED_BLOCKS * THREADS);
    launch("adamw", TYPED(adamw_kernel, a->type), thread_each(threads), stream, *a, make_float2(a->beta1, a->beta2),
           make_float2(1 - a->beta1, 1 - a->beta2));
}

} // namespace gpu
