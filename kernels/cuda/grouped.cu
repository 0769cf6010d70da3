/* The experts' products, all experts in one launch. A block makes 128 x 128 of one expert's result, and a warp 64 x 64.
 * The depth passes through shared memory in slices of 128 bytes, three at a time: one in use and two on their way. */
#include "kernels/cuda/tile.cuh"

namespace gpu {

constexpr int EDGE = 128, WARP_EDGE = 64, STAGES = 3, SLICE_BYTES = 128;
constexpr int PRODUCT_BYTES = STAGES * 2 * EDGE * SLICE_BYTES;
static_assert(PRODUCT_BYTES <= MAX_SHARED_BYTES, "the stages must fit");

/* One operand's slices. Stage s holds the left operand's in its first half and the right one's in its second. */
template <typename T, Side SIDE, Order ORDER> struct Slices {
    static constexpr int DEPTH = SLICE_BYTES / sizeof(T);
    using Slice = Tile<T, ORDER == PLAIN ? EDGE : DEPTH, ORDER == PLAIN ? DEPTH : EDGE>;
    Matrix<const T> source; /* from the block's first row or column on */

    __device__ int count() const { return ((ORDER == PLAIN ? source.columns : source.rows) + DEPTH - 1) / DEPTH; }
    __device__ Slice in(int stage) const { return {(2u * stage + SIDE) * Slice::BYTES}; }
    __device__ Slice in(int stage, int outer) const {
        return ORDER == PLAIN ? in(stage).from(outer, 0) : in(stage).from(0, outer);
    }
    __device__ void fetch(int slice, int stage) const {
        in(stage).fetch(ORDER == PLAIN ? source.from(0, slice * DEPTH) : source.from(slice * DEPTH, 0));
    }
};

/* The top left 128 x 128 of out = (accumulate ? out : 0) + scale * left rightᵀ. */
template <Order LEFT_ORDER, Order RIGHT_ORDER, typename Out, typename T>
__device__ __forceinline__ void product(Matrix<Out> out, Matrix<const T> left_matrix, Matrix<const T> right_matrix,
                                        float scale, bool accumulate) {
    const Slices<T, LEFT, LEFT_ORDER> left = {left_matrix};
    const Slices<T, RIGHT, RIGHT_ORDER> right = {right_matrix};
    auto fetch = [&](int slice, int stage) {
        if (slice < left.count()) {
            left.fetch(slice, stage);
            right.fetch(slice, stage);
        }
        commit_copies(); /* even with nothing in it, so that the wait's count holds to the end */
    };
    int warp = uniform_warp(), row = warp / 2 * WARP_EDGE, column = warp % 2 * WARP_EDGE;
    bool needed = row < out.rows && column < out.columns;
    Floats sums[WARP_EDGE / 16][WARP_EDGE / 16] = {};
    NO_UNROLL for (int slice = 0; slice < STAGES - 1; slice++) fetch(slice, slice);
    NO_UNROLL for (int slice = 0, stage = 0; slice < left.count();
                   slice++, stage = stage == STAGES - 1 ? 0 : stage + 1) {
        wait_copies<STAGES - 2>();
        __syncthreads(); /* this slice is here, and the stage before it is free */
        fetch(slice + STAGES - 1, stage == 0 ? STAGES - 1 : stage - 1);
        if (needed)
            multiply_tiles<SLICE_BYTES / sizeof(T), LEFT_ORDER, RIGHT_ORDER>(sums, left.in(stage, row),
                                                                             right.in(stage, column));
    }
    __syncthreads();
    if (needed) store_sums(out.from(row, column), sums, scale, accumulate);
}

/* The forward product, or with TRANSPOSED weights the input gradient. Neighbouring blocks share their rows, and then
 * their expert, so both operands stay in the L2 cache. */
template <typename T, Order ORDER>
__global__ void __launch_bounds__(TILE_THREADS) grouped_kernel(LinearArgs a, Groups experts) {
    int across = ((ORDER == PLAIN ? a.out : a.in) + EDGE - 1) / EDGE, column = blockIdx.x % across * EDGE;
    Piece piece = find_piece<EDGE>(experts, blockIdx.x / across);
    int first = piece.begin + piece.offset, count = piece.length - piece.offset;
    if (count <= 0) return;
    auto weight = rows_of((const T *)a.weight + piece.group * a.expert_stride, a.in, 0, a.out, a.in);
    if constexpr (ORDER == PLAIN)
        product<PLAIN, PLAIN>(rows_of((T *)a.y, a.y_stride, first, count, a.out).from(0, column),
                              rows_of((const T *)a.x, a.x_stride, first, count, a.in), weight.from(column, 0), a.scale,
                              a.accumulate);
    else
        product<PLAIN, TRANSPOSED>(rows_of((T *)a.d_x, a.x_stride, first, count, a.in).from(0, column),
                                   rows_of((const T *)a.d_y, a.y_stride, first, count, a.out), weight.from(0, column),
                                   a.scale, a.accumulate);
}

/* One block adds up all of an expert's rows for its part of the gradient, so the order is fixed. */
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS) grouped_weight_grad_kernel(LinearArgs a, Groups experts) {
    int expert = blockIdx.z, row = blockIdx.y * EDGE, column = blockIdx.x * EDGE;
    int first = experts.begin(expert), count = experts.begin(expert + 1) - first;
    if (count == 0) return;
    product<TRANSPOSED, TRANSPOSED>(
        rows_of(a.d_weight + expert * a.expert_stride, a.in, 0, a.out, a.in).from(row, column),
        rows_of((const T *)a.d_y, a.y_stride, first, count, a.out).from(0, row),
        rows_of((const T *)a.x, a.x_stride, first, count, a.in).from(0, column), a.scale, true);
}

static void launch_product(const char *name, void (*kernel)(LinearArgs, Groups), dim3 blocks, LinearArgs a,
                           Stream *stream) {
    if (!a.x_stride) a.x_stride = a.in;
    if (!a.y_stride) a.y_stride = a.out;
    if (!a.expert_stride) a.expert_stride = a.out * a.in;
    launch(name, kernel, {blocks, TILE_THREADS, PRODUCT_BYTES}, stream, a, experts_of(&a));
}

void grouped_linear(const LinearArgs *a, Stream *stream) {
    auto kernel = a->type == TYPE_BF16 ? grouped_kernel<bf16, PLAIN> : grouped_kernel<float, PLAIN>;
    launch_product("grouped_linear", kernel, experts_of(a).pieces(EDGE) * ceil_div(a->out, EDGE), *a, stream);
}

void grouped_input_grad(const LinearArgs *a, Stream *stream) {
    auto kernel = a->type == TYPE_BF16 ? grouped_kernel<bf16, TRANSPOSED> : grouped_kernel<float, TRANSPOSED>;
    launch_product("grouped_input_grad", kernel, experts_of(a).pieces(EDGE) * ceil_div(a->in, EDGE), *a, stream);
}

void grouped_weight_grad(const LinearArgs *a, Stream *stream) {
    if (!a->d_weight || a->rows == 0) return;
    dim3 blocks(ceil_div(a->in, EDGE), ceil_div(a->out, EDGE), a->routes->experts);
    launch_product("grouped_weight_grad", TYPED(grouped_weight_grad_kernel, a->type), blocks, *a, stream);
}

} // namespace gpu
