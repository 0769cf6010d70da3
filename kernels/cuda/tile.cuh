/* What the tensor-core kernels are made of. A block of four warps copies tiles of matrices to shared memory, and each
 * warp multiplies them in blocks of 16 x 16 (see ptx.cuh), which are Floats as sums and a Pack as operands.
 * fp32 runs the same code. Only load_operand and mma differ, and some tiles are shorter, so that they fit. */
#pragma once
#include "kernels/cuda/pack.cuh"

namespace gpu {

constexpr int TILE_WARPS = 4, TILE_THREADS = TILE_WARPS * WARP;
constexpr int MAX_SHARED_BYTES = 99 << 10; /* that a block can have on every GPU from sm_80 on */

/* In global memory. What lies past its edges reads as zero and is not written. */
template <typename T> struct Matrix {
    T *data;
    int stride, rows, columns;
    bool aligned; /* every row is whole chunks of 16 aligned bytes; only a fetch asks, and it starts at such a chunk */

    __device__ Matrix from(int row, int column) const {
        return {data + (int64_t)row * stride + column, stride, rows - row, columns - column, aligned};
    }
};

/* `count` rows of a tensor, from `first` on. */
template <typename T> __device__ Matrix<T> rows_of(T *tensor, int stride, int first, int count, int width) {
    bool aligned = ((uintptr_t)tensor | (stride | width) * sizeof(T)) % 16 == 0;
    return {tensor + (int64_t)first * stride, stride, count, width, aligned};
}

/* In shared memory. The 16-byte chunks of each 128-byte line are permuted by the row, so that a column of chunks
 * down 8 rows, which is what ldmatrix reads, falls in 8 different banks. */
template <typename T, int ROWS, int COLUMNS> struct Tile {
    using Element = T;
    static constexpr int CHUNK = 16 / sizeof(T), LINE = 8 * CHUNK, SIZE = ROWS * COLUMNS, BYTES = SIZE * sizeof(T);
    static_assert(COLUMNS % LINE == 0 && SIZE % (TILE_THREADS * CHUNK) == 0, "threads must share whole lines evenly");
    unsigned start; /* in bytes, a multiple of 128 */

    __device__ unsigned offset(unsigned row, unsigned column) const {
        return start + row * COLUMNS * (unsigned)sizeof(T) + (column * (unsigned)sizeof(T) ^ row % 8 * 16);
    }

    /* The address so many rows and columns on from an offset, where the rows are a multiple of 8 and the columns share
     * no bit with the offset's own column. A constant move then costs one instruction, or none. */
    static __device__ T *moved(unsigned offset, int rows, int columns) {
        return (T *)(shared_memory() + (offset ^ columns % LINE * (unsigned)sizeof(T))) +
               (rows * COLUMNS + columns / LINE * LINE);
    }

    /* The rest of the tile from a multiple of 8 rows and of LINE columns, where the permutation starts again. */
    __device__ Tile from(int row, int column) const { return {start + (row * COLUMNS + column) * (unsigned)sizeof(T)}; }

    /* The whole block fills it from the matrix's top left. It is ready after commit, wait and a barrier. */
    __device__ void fetch(Matrix<const T> source) const {
        if (!source.aligned) return fetch_unaligned(source);
        constexpr int ACROSS = COLUMNS / CHUNK, DOWN = TILE_THREADS / ACROSS;
        int row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * CHUNK;
        const T *from = source.data + (row * source.stride + column);
        int rows = column < source.columns ? source.rows - row : 0;
        UNROLL for (int down = 0; down < ROWS; down += DOWN, from += DOWN * source.stride) {
            copy_async<16>(moved(offset(row + down % 8, column), down / 8 * 8, 0), from, down < rows);
        }
    }

    __device__ void fetch_unaligned(Matrix<const T> source) const {
        NO_UNROLL for (unsigned i = threadIdx.x; i < SIZE; i += TILE_THREADS) {
            int row = i / COLUMNS, column = i % COLUMNS;
            bool present = row < source.rows && column < source.columns;
            *(T *)(shared_memory() + offset(row, column)) = present ? source.data[row * source.stride + column] : T{};
        }
    }
};

/* Through a shuffle, which shows the compiler that the lanes agree: what follows from it needs no register in each. */
inline __device__ int uniform_warp() { return __shfl_sync(ALL_LANES, warp_in_block(), 0); }

/* Where a lane's sums lie among its warp's. It has two rows of each strip of 16, and number i of its block n is
 * columns_on(n, i) from its first column. */
inline __device__ int row_in_warp(int r) { return 8 * r + lane_in_warp() / 4; }
inline __device__ int first_column() { return lane_in_warp() % 4 * 2; }
inline __device__ int columns_on(int n, int i) { return 16 * n + i / 4 * 8 + i % 2; }

/* Calls visit(m, n, i, r) for each of a lane's numbers, blocks[m][n][i], which lies in its row r. */
template <int M, int N, typename Visit>
__device__ __forceinline__ void each_number(const Floats (&)[M][N], Visit visit) {
    UNROLL for (int at = 0; at < M * N * 8; at++) visit(at / 8 / N, at / 8 % N, at % 8, at / 8 / N * 2 + at / 2 % 2);
}

enum Side { LEFT, RIGHT };
/* An operand's rows are the product's rows or columns, and its columns are the depth. A tile may hold its transpose. */
enum Order { PLAIN, TRANSPOSED };

/* The operand's block whose top left is (outer, depth). */
template <Side SIDE, Order ORDER, typename Source> __device__ auto load_operand(Source tile, int outer, int depth) {
    constexpr bool DOWN_FIRST = (SIDE == LEFT) == (ORDER == PLAIN); /* the order of the quarters in the tile */
    int top = ORDER == PLAIN ? outer : depth, left = ORDER == PLAIN ? depth : outer;
    auto in_quarter = [&](unsigned quarter, unsigned row, unsigned column) {
        unsigned down = DOWN_FIRST ? quarter % 2 : quarter / 2, across = DOWN_FIRST ? quarter / 2 : quarter % 2;
        return tile.moved(tile.offset(8 * down + row, 8 * across + column), top, left);
    };
    Pack<typename Source::Element> operand;
    unsigned lane = lane_in_warp();
    if constexpr (sizeof(typename Source::Element) == 2) {
        load_quarters<ORDER == TRANSPOSED>(operand.words, in_quarter(lane / 8, lane % 8, 0));
    } else {
        UNROLL for (int i = 0; i < 8; i++) {
            int row = lane / 4, column = lane % 4 * 2 + i % 2;
            operand[i] = ORDER == PLAIN ? *in_quarter(i / 2, row, column) : *in_quarter(i / 2, column, row);
        }
    }
    return operand;
}

/* sums += left rightᵀ over DEPTH, where left(m, k) gives the left operand's block. */
template <int DEPTH, Order RIGHT_ORDER, int M, int N, typename Left, typename Right>
__device__ __forceinline__ void multiply_blocks(Floats (&sums)[M][N], Left left, Right right) {
    UNROLL for (int k = 0; k < DEPTH / 16; k++) {
        Pack<typename Right::Element> a[M];
        UNROLL for (int m = 0; m < M; m++) a[m] = left(m, k);
        UNROLL for (int n = 0; n < N; n++) {
            auto b = load_operand<RIGHT, RIGHT_ORDER>(right, 16 * n, 16 * k);
            UNROLL for (int m = 0; m < M; m++) mma(sums[m][n].words, a[m].words, b.words);
        }
    }
}

/* sums += left rightᵀ, of two tiles. */
template <int DEPTH, Order LEFT_ORDER = PLAIN, Order RIGHT_ORDER = PLAIN, int M, int N, typename Left, typename Right>
__device__ __forceinline__ void multiply_tiles(Floats (&sums)[M][N], Left left, Right right) {
    auto block = [&](int m, int k) { return load_operand<LEFT, LEFT_ORDER>(left, 16 * m, 16 * k); };
    multiply_blocks<DEPTH, RIGHT_ORDER>(sums, block, right);
}

/* sums += left right, or left rightᵀ if PLAIN, where left is an earlier product. It is rounded to the tile's type and
 * never leaves registers. */
template <Order RIGHT_ORDER = TRANSPOSED, int M, int N, int K, typename Right>
__device__ __forceinline__ void multiply_onward(Floats (&sums)[M][N], const Floats (&left)[M][K], Right right) {
    auto block = [&](int m, int k) { return Pack<typename Right::Element>::rounded(left[m][k]); };
    multiply_blocks<16 * K, RIGHT_ORDER>(sums, block, right);
}

/* The least power of 2 that holds so many columns, which threads can share evenly. */
template <int COLUMNS> constexpr int PADDED = COLUMNS <= 64 ? 64 : COLUMNS <= 128 ? 128 : 256;

template <int COLUMNS> constexpr int STORE_PITCH = PADDED<COLUMNS> + 8; /* spreads four rows over the banks */
template <int COLUMNS> constexpr int STORE_BYTES = TILE_WARPS * 16 * STORE_PITCH<COLUMNS> * sizeof(float);

/* out = (accumulate ? out : 0) + scale * sums, for one warp. 16 rows at a time pass through the first STORE_BYTES of
 * shared memory, which the whole block must be done with, and leave in whole chunks. */
template <typename T, int M, int N>
__device__ __forceinline__ void store_sums(Matrix<T> out, const Floats (&sums)[M][N], float scale, bool accumulate) {
    constexpr int CHUNK = 16 / sizeof(T), ACROSS = PADDED<16 * N> / CHUNK, DOWN = WARP / ACROSS;
    constexpr int PITCH = STORE_PITCH<16 * N>;
    float *strip = (float *)shared_memory() + warp_in_block() * 16 * PITCH;
    int row = lane_in_warp() / ACROSS, column = lane_in_warp() % ACROSS * CHUNK;
    UNROLL for (int m = 0; m < M; m++) {
        Matrix<T> own = out.from(16 * m + row, column);
        auto count = [&](int down) { return down < own.rows ? own.columns : 0; };
        Pack<T, CHUNK> before[16 / DOWN] = {};
        UNROLL for (int down = 0; down < 16; down += DOWN) {
            if (accumulate) before[down / DOWN] = load<T, CHUNK>(own.data, down * own.stride, count(down));
        }
        UNROLL for (int i = 0; i < 8 * N; i += 2) {
            *(float2 *)&strip[row_in_warp(i / 2 % 2) * PITCH + first_column() + columns_on(i / 8, i % 8)] =
                make_float2(scale * sums[m][i / 8][i % 8], scale * sums[m][i / 8][i % 8 + 1]);
        }
        __syncwarp();
        UNROLL for (int down = 0; down < 16; down += DOWN) {
            Pack<float, CHUNK> values = *(Pack<float, CHUNK> *)&strip[(row + down) * PITCH + column];
            if (accumulate) values += before[down / DOWN];
            store<T>(own.data, down * own.stride, count(down), values);
        }
        __syncwarp();
    }
}

/* Groups of rows (experts, or sequences) whose edges only the device knows, seen through a window of the rows.
 * Each is cut into pieces of HEIGHT rows. The pieces of group g are numbered from begin(g) / HEIGHT + g, which leaves
 * at most one number unused and needs no running sum. */
struct Groups {
    const int32_t *edges; /* (count + 1) */
    int count, first, rows;

    __device__ int begin(int group) const { return min(max(edges[group] - first, 0), rows); }
    __host__ __device__ int64_t pieces(int height) const { return rows ? rows / height + count : 0; }
};

inline Groups experts_of(const LinearArgs *a) {
    return {a->routes->offsets, (int)a->routes->experts, (int)a->routes->first, (int)a->rows};
}

struct Piece {
    int group, begin, length; /* of the whole group */
    int offset;               /* within the group; `length` or more for an unused number */
};

/* Whole warps call it. */
template <int HEIGHT> __device__ Piece find_piece(Groups groups, int number) {
    int begun = 0;
    for (int other = lane_in_warp(); other < groups.count; other += WARP)
        begun += groups.begin(other) / HEIGHT + other <= number;
    int group = __reduce_add_sync(ALL_LANES, begun) - 1;
    int begin = groups.begin(group);
    return {group, begin, groups.begin(group + 1) - begin, (number - begin / HEIGHT - group) * HEIGHT};
}

} // namespace gpu
