/* DeltaNet's short convolution. A warp walks down one head of a piece of a sequence, and each lane keeps the latest
 * rows of its channels in registers. */
#include <assert.h>

#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/tile.cuh"

namespace gpu {

constexpr int WALK_ROWS = 64, CHANNELS = CUDA_DELTA_HEAD_DIM / WARP; /* of a piece, and of a lane */
constexpr int ROWS_AHEAD = 8;                                        /* so far on, a row is asked into the cache */
using Channels = Pack<float, CHANNELS>;

template <typename T> struct Window {
    const ConvolutionArgs &a;
    const int column = blockIdx.x * CUDA_DELTA_HEAD_DIM + lane_in_warp() * CHANNELS;
    Pack<T, TAPS> taps[CHANNELS];
    Pack<T, CHANNELS> x[TAPS]; /* the latest row is last */
    Piece piece;

    __device__ Window(const ConvolutionArgs &arguments) : a(arguments) {
        UNROLL for (int c = 0; c < CHANNELS; c++) taps[c] = load<T, TAPS>(a.weight, (column + c) * TAPS, TAPS);
    }

    __device__ int64_t index(int row) const { return (piece.begin + row) * a.stride + column; }

    /* A row outside the sequence is zeros. */
    __device__ Pack<T, CHANNELS> read(const void *tensor, int row) const {
        if (row + ROWS_AHEAD < piece.length) prefetch((const T *)tensor + index(row + ROWS_AHEAD));
        return load<T, CHANNELS>(tensor, index(row), row >= 0 && row < piece.length ? CHANNELS : 0);
    }

    __device__ void begin(Piece next) {
        piece = next;
        UNROLL for (int j = 1; j < TAPS; j++) x[j] = read(a.x, piece.offset - TAPS + j);
    }

    /* Moves on to the row, and returns its sum before SiLU. */
    __device__ Channels advance(int row) {
        UNROLL for (int j = 1; j < TAPS; j++) x[j - 1] = x[j];
        x[TAPS - 1] = read(a.x, row);
        Channels sum = {};
        UNROLL for (int i = 0; i < CHANNELS * TAPS; i++) sum[i / TAPS] +=
            taps[i / TAPS][i % TAPS] * x[i % TAPS][i / TAPS];
        return sum;
    }
};

template <typename T> __device__ float along_head(Channels x, Pack<T, CHANNELS> y) {
    float total = 0;
    UNROLL for (int c = 0; c < CHANNELS; c++) total += x[c] * y[c];
    return over_lanes(total);
}

/* The grid is heads by shares. The warps of a head are its walkers, and take the pieces in turn. */
static __device__ int walker() { return blockIdx.y * TILE_WARPS + warp_in_block(); }

template <typename Visit> __device__ void each_piece(Groups sequences, Visit visit) {
    for (int number = walker(); number < sequences.pieces(WALK_ROWS); number += gridDim.y * TILE_WARPS) {
        Piece piece = find_piece<WALK_ROWS>(sequences, number);
        if (piece.offset < piece.length) visit(piece, min(piece.length, piece.offset + WALK_ROWS));
    }
}

template <typename T>
__global__ void __launch_bounds__(TILE_THREADS) convolution_kernel(ConvolutionArgs a, Groups sequences) {
    Window<T> window(a);
    each_piece(sequences, [&](Piece piece, int end) {
        window.begin(piece);
        for (int row = piece.offset; row < end; row++) {
            Channels y = window.advance(row);
            UNROLL for (int c = 0; c < CHANNELS; c++) y[c] *= sigmoid(y[c]);
            float factor = a.length ? a.length * rsqrtf(along_head(y, y) + L2_EPSILON) : 1;
            UNROLL for (int c = 0; c < CHANNELS; c++) y[c] *= factor;
            store<T>(a.y, window.index(row), CHANNELS, y);
        }
    });
}

template <typename T> __device__ Channels gradient_of_sum(Channels sum, Pack<T, CHANNELS> d_y, float length) {
    Channels open, silu, d_sum;
    UNROLL for (int c = 0; c < CHANNELS; c++) {
        open[c] = sigmoid(sum[c]);
        silu[c] = sum[c] * open[c];
    }
    float factor = 1, along = 0;
    if (length) {
        float inverse = rsqrtf(along_head(silu, silu) + L2_EPSILON);
        factor = length * inverse;
        along = along_head(silu, d_y) * inverse * inverse;
    }
    UNROLL for (int c = 0; c < CHANNELS; c++) {
        d_sum[c] = factor * (d_y[c] - along * silu[c]) * (open[c] + silu[c] * (1 - open[c]));
    }
    return d_sum;
}

/* A row of d_x is whole TAPS - 1 rows later, so the walk goes that far into the next piece.
 * parts is (walkers, channels, TAPS): each one's gradient of the weight. NULL skips it. */
template <typename T>
__global__ void __launch_bounds__(TILE_THREADS)
    convolution_backward_kernel(ConvolutionArgs a, Groups sequences, float *parts) {
    Window<T> window(a);
    Pack<float, TAPS> d_taps[CHANNELS] = {};
    each_piece(sequences, [&](Piece piece, int end) {
        Channels d_x[TAPS] = {}; /* of the window's rows */
        window.begin(piece);
        for (int row = piece.offset; row < end + TAPS - 1; row++) {
            const Pack<T, CHANNELS> d_y = window.read(a.d_y, row);
            Channels d_sum = gradient_of_sum(window.advance(row), d_y, a.length);
            UNROLL for (int i = 0; i < CHANNELS * TAPS; i++) {
                int c = i / TAPS, j = i % TAPS;
                d_x[j][c] = (j + 1 < TAPS ? d_x[j + 1][c] : 0) + window.taps[c][j] * d_sum[c];
                if (row < end) d_taps[c][j] += d_sum[c] * window.x[j][c];
            }
            int oldest = row - (TAPS - 1);
            if (oldest >= piece.offset) store<T>(a.d_x, window.index(oldest), CHANNELS, d_x[0]);
        }
    });
    if (!parts) return;
    int64_t first = walker() * a.heads * CUDA_DELTA_HEAD_DIM + window.column;
    UNROLL for (int c = 0; c < CHANNELS; c++) store<float>(parts, (first + c) * TAPS, TAPS, d_taps[c]);
}

static Groups sequences_of(const ConvolutionArgs *a) { return {a->starts, (int)a->sequences, 0, (int)a->rows}; }

static Grid walkers_for(const ConvolutionArgs *a) {
    assert(a->head_dim == CUDA_DELTA_HEAD_DIM);
    int64_t shares = ceil_div(sequences_of(a).pieces(WALK_ROWS), TILE_WARPS);
    int64_t share_bytes = TILE_WARPS * max64(a->heads, 1) * a->head_dim * TAPS * sizeof(float);
    return {dim3(a->heads, min64(shares, PARTIAL_BYTES / share_bytes)), TILE_THREADS};
}

void convolution(const ConvolutionArgs *a, Stream *stream) {
    launch("convolution", TYPED(convolution_kernel, a->type), walkers_for(a), stream, *a, sequences_of(a));
}

void convolution_backward(const ConvolutionArgs *a, Stream *stream) {
    Grid grid = walkers_for(a);
    int64_t width = a->heads * a->head_dim * TAPS;
    float *parts = a->d_weight ? (float *)stream->partials : nullptr;
    launch("convolution_backward", TYPED(convolution_backward_kernel, a->type), grid, stream, *a, sequences_of(a),
           parts);
    add_parts(a->d_weight, parts, grid.blocks.y * TILE_WARPS, width, width, true, stream);
}

} // namespace gpu
