/* Residual sums, LayerNorm and RMSNorm.
 * A norm gives a block one row at a time and passes over it two or three times, with no limit on its width. The block
 * first asks for all of the row at once, so the passes find it in a cache. */
#include <assert.h>

#include "kernels/cuda/reduce.cuh"

namespace gpu {

/* keep * scale ⊙ values */
template <typename T> __device__ Floats scaled(const ResidualArgs &a, Spot at, float keep, const Pack<T> values) {
    const Pack<T> scale = a.scale ? load<T>(a.scale, at.column, at.count) : Pack<T>{};
    Floats product;
    UNROLL for (int i = 0; i < PACK; i++) product[i] = (a.scale ? keep * scale[i] : keep) * values[i];
    return product;
}

static __device__ float keep_of(const ResidualArgs &a, int64_t row) {
    return a.keep ? a.keep[(unsigned)row / (unsigned)a.rows_per_keep] : 1;
}

template <typename T> __device__ void add_branch(const ResidualArgs &a, Spot at, float keep) {
    const Pack<T> x = load<T>(a.x, at.index, at.count), branch = load<T>(a.branch, at.index, at.count);
    Floats total = scaled(a, at, keep, branch);
    total += x;
    store<T>(a.sum, at.index, at.count, total);
}

template <typename T> __global__ void residual_kernel(ResidualArgs a) {
    Spot at = own_pack(a.rows, a.width);
    if (at.count) add_branch<T>(a, at, keep_of(a, at.row));
}

void residual(const ResidualArgs *a, Stream *stream) {
    launch("residual", TYPED(residual_kernel, a->type), pack_each(a->rows, a->width), stream, *a);
}

template <typename T> __global__ void residual_backward_kernel(ResidualArgs a, float *sums) {
    down_columns(a.rows, a.width, sums, [&](Spot at) {
        const Pack<T> d_sum = load<T>(a.d_sum, at.index, at.count);
        const Pack<T> branch = sums ? load<T>(a.branch, at.index, at.count) : Pack<T>{};
        float keep = keep_of(a, at.row);
        store<T>(a.d_branch, at.index, at.count, scaled(a, at, keep, d_sum));
        Floats d_scale;
        UNROLL for (int i = 0; i < PACK; i++) d_scale[i] = keep * branch[i] * d_sum[i];
        return d_scale;
    });
}

void residual_backward(const ResidualArgs *a, Stream *stream) {
    launch_down_columns("residual_backward", TYPED(residual_backward_kernel, a->type), *a, a->d_scale, stream);
}

template <typename T> __device__ void prefetch_row(const NormArgs &a, const void *array, int64_t row) {
    along_row(a.width, [&](int column, int) { prefetch((const T *)array + row * a.stride + column); });
}

static __device__ float mean_of(const NormArgs &a, float total) { return __fdividef(total, (int)a.width); }

/* What the norm subtracts. The variance needs a pass of its own after this, or a large mean would cancel it. */
template <typename T> __device__ float centre_of(const NormArgs &a, int64_t row) {
    if (a.rms) return 0;
    float total = 0;
    along_row(a.width, [&](int column, int count) {
        const Pack<T> x = load<T>(a.x, row * a.stride + column, count);
        UNROLL for (int i = 0; i < PACK; i++) total += x[i];
    });
    return mean_of(a, over_block(total));
}

template <typename T> __device__ Floats centred(const NormArgs &a, int64_t index, int count, float centre) {
    const Pack<T> x = load<T>(a.x, index, count);
    Floats difference;
    UNROLL for (int i = 0; i < PACK; i++) difference[i] = i < count ? x[i] - centre : 0;
    return difference;
}

/* A thread reads back only the part of the residual sum that it wrote itself, so no barrier lies between. */
template <typename T>
__global__ void __launch_bounds__(MAX_ROW_THREADS, 2) norm_kernel(NormArgs a, ResidualArgs first) {
    int64_t row = blockIdx.x, start = row * a.stride;
    prefetch_row<T>(a, a.first ? first.x : a.x, row);
    if (a.first) {
        prefetch_row<T>(a, first.branch, row);
        float keep = keep_of(first, row);
        along_row(a.width, [&](int column, int count) {
            add_branch<T>(first, {row, column, start + column, count}, keep);
        });
    }
    float centre = centre_of<T>(a, row), squares = 0;
    along_row(a.width, [&](int column, int count) {
        Floats x = centred<T>(a, start + column, count, centre);
        UNROLL for (int i = 0; i < PACK; i++) squares += x[i] * x[i];
    });
    float factor = rsqrtf(mean_of(a, over_block(squares)) + a.epsilon);
    along_row(a.width, [&](int column, int count) {
        const Pack<T> weight = load<T>(a.weight, column, count);
        const Pack<T> bias = a.bias ? load<T>(a.bias, column, count) : Pack<T>{};
        const Pack<T> x = load<T>(a.x, start + column, count);
        Floats y;
        UNROLL for (int i = 0; i < PACK; i++) y[i] = (x[i] - centre) * factor * (weight[i] + a.weight_offset) + bias[i];
        store<T>(a.y, start + column, count, y);
    });
}

void norm(const NormArgs *arguments, Stream *stream) {
    NormArgs a = *arguments;
    if (!a.stride) a.stride = a.width;
    assert(!a.first || a.stride == a.width);
    if (a.first) a.x = a.first->sum;
    Grid grid = block_each(a.rows, a.width, 4); /* with fewer rounds, the sums over the block would set the pace */
    launch("norm", TYPED(norm_kernel, a.type), grid, stream, a, a.first ? *a.first : ResidualArgs{});
}

/* With n the normalised row and g = weight ⊙ d_y:  d_x = factor (g - mean(g) - n mean(g ⊙ n)), less mean(g) for RMS.
 * Adds the row's share of the parameters' gradients to the two arrays of whole packs, unless they are NULL. */
template <typename T>
__device__ void norm_backward_row(const NormArgs &a, int64_t row, Floats *d_weight, Floats *d_bias) {
    enum { X_X, G_X, G };
    int64_t start = row * a.stride;
    float centre = centre_of<T>(a, row);
    Pack<float, 4> sums = {};
    along_row(a.width, [&](int column, int count) {
        const Pack<T> d_y = load<T>(a.d_y, start + column, count), weight = load<T>(a.weight, column, count);
        Floats x = centred<T>(a, start + column, count, centre);
        UNROLL for (int i = 0; i < PACK; i++) {
            float gain = weight[i] + a.weight_offset;
            sums[X_X] += x[i] * x[i];
            sums[G_X] += gain * d_y[i] * x[i];
            sums[G] += gain * d_y[i];
        }
    });
    sums = over_block(sums);
    float factor = rsqrtf(mean_of(a, sums[X_X]) + a.epsilon);
    float mean_g = a.rms ? 0 : mean_of(a, sums[G]), mean_g_n = factor * mean_of(a, sums[G_X]);
    along_row(a.width, [&](int column, int count) {
        const Pack<T> d_y = load<T>(a.d_y, start + column, count), weight = load<T>(a.weight, column, count);
        Floats x = centred<T>(a, start + column, count, centre), d_x, d_y_n;
        UNROLL for (int i = 0; i < PACK; i++) {
            d_x[i] = factor * ((weight[i] + a.weight_offset) * d_y[i] - mean_g - x[i] * factor * mean_g_n);
            d_y_n[i] = d_y[i] * x[i] * factor;
        }
        if (d_weight) d_weight[column / PACK] += d_y_n;
        if (d_bias) d_bias[column / PACK] += d_y;
        if (a.accumulate) d_x += load<T>(a.d_x, start + column, count);
        store<T>(a.d_x, start + column, count, d_x);
    });
}

/* parts is (blocks, 2, packs): each block's gradients of weight and bias. They grow in shared memory if they fit. */
template <typename T>
__global__ void __launch_bounds__(MAX_ROW_THREADS, 2)
    norm_backward_kernel(NormArgs a, Floats *parts, int packs, bool fit) {
    Floats *part = parts + blockIdx.x * 2 * packs;
    Floats *sums = fit ? (Floats *)(shared_memory() + OVER_BLOCK_BYTES) : part;
    for (int pack = threadIdx.x; pack < packs; pack += blockDim.x) {
        sums[pack] = {};
        sums[packs + pack] = {};
    }
    for (int64_t row = blockIdx.x; row < a.rows; row += gridDim.x) {
        if (int64_t next = row + gridDim.x; next < a.rows) { /* too few blocks run at once to wait for their own */
            prefetch_row<T>(a, a.x, next);
            prefetch_row<T>(a, a.d_y, next);
            if (a.accumulate) prefetch_row<T>(a, a.d_x, next);
        }
        norm_backward_row<T>(a, row, a.d_weight ? sums : nullptr, a.d_bias ? sums + packs : nullptr);
    }
    for (int pack = threadIdx.x; fit && pack < packs; pack += blockDim.x) {
        if (a.d_weight) part[pack] = sums[pack];
        if (a.d_bias) part[packs + pack] = sums[packs + pack];
    }
}

void norm_backward(const NormArgs *arguments, Stream *stream) {
    NormArgs a = *arguments;
    if (a.rows == 0 || a.width == 0) return;
    if (!a.stride) a.stride = a.width;
    int packs = ceil_div(a.width, PACK), part_bytes = 2 * packs * sizeof(Floats);
    assert(part_bytes <= PARTIAL_BYTES);
    int blocks = min64(ceil_div(a.rows, 4), min64(MANY_BLOCKS, PARTIAL_BYTES / part_bytes));
    Grid grid = block_each(blocks, a.width);
    bool fit = part_bytes <= 40 << 10;
    if (fit) grid.shared_bytes += part_bytes;
    launch("norm_backward", TYPED(norm_backward_kernel, a.type), grid, stream, a, (Floats *)stream->partials, packs,
           fit);
    const float *parts = (const float *)stream->partials;
    add_parts(a.d_weight, parts, blocks, a.width, 2 * packs * PACK, true, stream);
    add_parts(a.d_bias, parts + packs * PACK, blocks, a.width, 2 * packs * PACK, true, stream);
}

} // namespace gpu
