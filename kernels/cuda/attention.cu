/* Attention after FlashAttention-2 (Dao, 2023). A block owns some rows of one head of one sequence, and the other side
 * of the product passes through shared memory a step at a time. Scores live only in registers.
 * Backward is two kernels, so that every gradient has one owner and nothing is added atomically: one owns queries and
 * one owns keys, and both compute the scores again. lse, the log-sum-exp, is to base 2.
 * D is the size of head that a kernel is compiled for. A smaller head is filled up with zeros on its way in. */
#include <assert.h>
#include <float.h>

#include "kernels/cuda/cudnn/calls.h"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/tile.cuh"

namespace gpu {

/* A warp owns STRIPS of 16 rows, which is as many as its registers hold. Where they do not hold one, SHARERS warps own
 * the same rows: all compute the scores, and each keeps its COLUMNS of the results. A step is as long as shared memory
 * allows. */
template <typename T, int D, int STRIPS_, int STEP_, int SHARERS> struct Shape {
    static constexpr int STRIPS = STRIPS_, STEP = STEP_, COLUMNS = D / SHARERS;
    static constexpr int WARP_ROWS = 16 * STRIPS, ROWS = TILE_WARPS / SHARERS * WARP_ROWS;
    using Owned = Tile<T, ROWS, PADDED<D>>;
    using Passing = Tile<T, STEP, PADDED<D>>;
    using Results = Floats[STRIPS][COLUMNS / 16];

    static __device__ int own_row(int warp) { return warp / SHARERS * WARP_ROWS; }
    static __device__ int own_column(int warp) { return warp % SHARERS * COLUMNS; }
};

template <typename T> constexpr bool IS_F32 = sizeof(T) == 4;
template <typename T, int D> constexpr int FORWARD_SHARERS = D > 128 && IS_F32<T> ? 2 : 1;
template <typename T, int D> constexpr int BACKWARD_SHARERS = D > 128 ? 2 * FORWARD_SHARERS<T, D> : 1;
template <typename T, int D> constexpr int BACKWARD_STEP = IS_F32<T> ? 16 : PADDED<D> == 128 ? 64 : 32;

template <typename T, int D> struct Forward : Shape<T, D, D <= 128 ? 2 : 1, 128 / sizeof(T), FORWARD_SHARERS<T, D>> {
    static constexpr int BYTES = Forward::Owned::BYTES + 2 * Forward::Passing::BYTES;
};

/* Two owned tiles, then two stages of two passing tiles, then two stages of two numbers for each passing row. */
template <typename T, int D>
struct Backward : Shape<T, D, D <= 64 ? 2 : 1, BACKWARD_STEP<T, D>, BACKWARD_SHARERS<T, D>> {
    using Owned = typename Backward::Owned;
    using Passing = typename Backward::Passing;
    static constexpr int TILE_BYTES = 2 * Owned::BYTES + 4 * Passing::BYTES;
    static constexpr int BYTES = TILE_BYTES + 4 * Backward::STEP * sizeof(float);

    static __device__ Owned owned(int which) { return {(unsigned)which * Owned::BYTES}; }
    static __device__ Passing passing(int step, int which) {
        return {owned(2).start + (step % 2u * 2 + which) * Passing::BYTES};
    }
    static __device__ float *numbers(int step, int which) {
        return (float *)(shared_memory() + TILE_BYTES) + (step % 2u * 2 + which) * Backward::STEP;
    }
};

/* One head of the piece's sequence, in a tensor of (rows, heads, head_dim). */
template <typename T>
__device__ Matrix<T> head_of(const AttentionArgs &a, T *tensor, int64_t stride, Piece piece, int head) {
    Matrix<T> rows = rows_of(tensor, stride, piece.begin, piece.length, a.head_dim);
    rows.data += head * (int)a.head_dim;
    return rows;
}

static __device__ Interval rows_from(int first, int count) { return {first, first + count}; }
static __device__ bool overlap(Interval a, Interval b) { return a.first < b.end && b.first < a.end; }

/* Which keys the queries of one sequence see. A query past its end sees what the last one does. */
struct Mask {
    const Interval *intervals;
    int begin, length;
    bool causal;

    __device__ Mask(const AttentionArgs &a, Piece piece)
        : intervals(a.intervals), begin(piece.begin), length(piece.length), causal(a.causal) {}

    __device__ Interval keys_of(int query) const {
        query = min(query, length - 1);
        return intervals ? intervals[begin + query] : Interval{0, causal ? query + 1 : length};
    }

    __device__ Interval seen_by(Interval queries) const {
        return {keys_of(queries.first).first, queries.first < length ? keys_of(queries.end - 1).end : 0};
    }

    __device__ bool shows_all(Interval queries, Interval keys) const {
        return keys_of(queries.end - 1).first <= keys.first && keys.end <= keys_of(queries.first).end;
    }

    /* The first query whose keys pass the test, which those of all later ones do too. */
    template <typename Test> __device__ int first_query(Test passes) const {
        int low = 0, high = length;
        while (low < high) {
            int middle = (low + high) / 2;
            if (passes(keys_of(middle)))
                high = middle;
            else
                low = middle + 1;
        }
        return low;
    }

    __device__ Interval queries_of(Interval keys) const {
        return {first_query([&](Interval seen) { return seen.end > keys.first; }),
                first_query([&](Interval seen) { return seen.first >= keys.end; })};
    }

    /* A lane fetches one query's keys for the warp, which leaves forward just enough registers. */
    template <int M, int N>
    __device__ __forceinline__ void hide_unseen(Floats (&scores)[M][N], Interval queries, Interval keys) const {
        if (shows_all(queries, keys)) return;
        Interval of_lane = keys_of(queries.first + lane_in_warp());
        UNROLL for (int row = 0; row < 2 * M; row++) {
            Interval seen = {__shfl_sync(ALL_LANES, of_lane.first, row_in_warp(row)),
                             __shfl_sync(ALL_LANES, of_lane.end, row_in_warp(row))};
            int first = keys.first + first_column() - seen.first, count = seen.end - seen.first;
            each_number(scores, [&](int m, int n, int i, int r) {
                if (r == row && (unsigned)(first + columns_on(n, i)) >= (unsigned)count) scores[m][n][i] = -INFINITY;
            });
        }
    }

    /* The same where a row of the scores is a key. */
    template <int M, int N>
    __device__ __forceinline__ void hide_transposed(Floats (&scores)[M][N], Interval queries, Interval keys) const {
        if (shows_all(queries, keys)) return;
        each_number(scores, [&](int m, int n, int i, int r) {
            Interval seen = keys_of(queries.first + first_column() + columns_on(n, i));
            int key = keys.first + row_in_warp(r);
            if (key < seen.first || key >= seen.end) scores[m][n][i] = -INFINITY;
        });
    }
};

/* The softmax of a lane's rows over the keys so far. Four neighbouring lanes share a row, and each has its own total.
 * Weights are relative to `base`, a largest score so far, which is raised only once a score passes it by SLACK bits. */
template <int M, int COLUMNS> struct RunningSoftmax {
    using Results = Floats[M][COLUMNS / 16];
    static constexpr float SLACK = 4;
    float base[2 * M], total[2 * M];

    __device__ RunningSoftmax() {
        UNROLL for (int r = 0; r < 2 * M; r++) {
            base[r] = -FLT_MAX; /* finite, since a query may see nothing of the first keys */
            total[r] = 0;
        }
    }

    /* Turns scores into weights, and rescales what `out` has gathered to match them. */
    template <int N> __device__ __forceinline__ void add(Floats (&scores)[M][N], float scale, Results &out) {
        float top[2 * M];
        bool passed = false;
        UNROLL for (int r = 0; r < 2 * M; r++) top[r] = -INFINITY;
        each_number(scores, [&](int m, int n, int i, int r) { top[r] = fmaxf(top[r], scores[m][n][i]); });
        UNROLL for (int r = 0; r < 2 * M; r++) {
            top[r] = over_lanes<Larger>(top[r], 4) * (scale * LOG2_E);
            passed |= top[r] > base[r] + SLACK;
        }
        if (passed) raise_to(top, out);
        each_number(scores, [&](int m, int n, int i, int r) {
            scores[m][n][i] = power_of_2(scores[m][n][i] * (scale * LOG2_E) - base[r]);
            total[r] += scores[m][n][i];
        });
    }

    __device__ __forceinline__ void raise_to(const float (&top)[2 * M], Results &out) {
        float shrink[2 * M];
        UNROLL for (int r = 0; r < 2 * M; r++) {
            float raised = top[r] > base[r] + SLACK ? top[r] : base[r];
            shrink[r] = power_of_2(base[r] - raised);
            total[r] *= shrink[r];
            base[r] = raised;
        }
        each_number(out, [&](int m, int n, int i, int r) { out[m][n][i] *= shrink[r]; });
    }

    /* Divides `out` by the totals, and writes the first `rows` of lse. */
    __device__ __forceinline__ void finish(Results &out, float *lse, int rows) {
        UNROLL for (int r = 0; r < 2 * M; r++) {
            total[r] = over_lanes(total[r], 4);
            if (lane_in_warp() % 4 == 0 && row_in_warp(r) < rows) lse[row_in_warp(r)] = base[r] + log2f(total[r]);
            total[r] = 1 / total[r];
        }
        each_number(out, [&](int m, int n, int i, int r) { out[m][n][i] *= total[r]; });
    }
};

/* The grid is heads by pieces, so the heads of a group run together and find their keys in the L2 cache. */
static __device__ int piece_number() { return blockIdx.z * gridDim.y + blockIdx.y; }

/* Under a causal mask the last queries are the most work, so they go first. */
template <int ROWS> __device__ Piece own_queries(Groups sequences) {
    return find_piece<ROWS>(sequences, gridDim.z * gridDim.y - 1 - piece_number());
}

/* Values arrive while the keys are in use, and the next keys while the values are. */
template <typename T, int D>
__global__ void __launch_bounds__(TILE_THREADS, 2) attention_kernel(AttentionArgs a, Groups sequences) {
    using S = Forward<T, D>;
    int head = blockIdx.x, warp = uniform_warp(), own_row = S::own_row(warp), own_column = S::own_column(warp);
    Piece piece = own_queries<S::ROWS>(sequences);
    if (piece.offset >= piece.length) return;
    int kv_head = head / (int)(a.heads / a.kv_heads);
    auto keys = head_of(a, (const T *)a.k, a.qk_stride, piece, kv_head);
    auto values = head_of(a, (const T *)a.v, a.v_stride, piece, kv_head);
    const typename S::Owned q = {0};
    const typename S::Passing k = {S::Owned::BYTES}, v = {S::Owned::BYTES + S::Passing::BYTES};
    const Mask mask(a, piece);
    const Interval seen = mask.seen_by(rows_from(piece.offset, S::ROWS));
    const Interval queries = rows_from(piece.offset + own_row, S::WARP_ROWS), seen_by_warp = mask.seen_by(queries);

    q.fetch(head_of(a, (const T *)a.q, a.qk_stride, piece, head).from(piece.offset, 0));
    k.fetch(keys.from(seen.first, 0));
    commit_copies();
    RunningSoftmax<S::STRIPS, S::COLUMNS> softmax;
    typename S::Results out = {};
    NO_UNROLL for (int key = seen.first; key < seen.end; key += S::STEP) {
        bool needed = overlap(seen_by_warp, rows_from(key, S::STEP));
        wait_copies<0>();
        __syncthreads();
        v.fetch(values.from(key, 0));
        commit_copies();
        Floats scores[S::STRIPS][S::STEP / 16] = {};
        if (needed) multiply_tiles<D>(scores, q.from(own_row, 0), k);
        wait_copies<0>();
        __syncthreads();
        if (key + S::STEP < seen.end) k.fetch(keys.from(key + S::STEP, 0));
        commit_copies();
        if (!needed) continue;
        mask.hide_unseen(scores, queries, rows_from(key, S::STEP));
        softmax.add(scores, a.scale, out);
        multiply_onward(out, scores, v.from(0, own_column));
    }
    if (v.start < STORE_BYTES<S::COLUMNS>) __syncthreads(); /* other warps may still be reading v */
    if (queries.first >= piece.length) return;
    softmax.finish(out, a.lse + head * a.rows + piece.begin + queries.first,
                   own_column ? 0 : piece.length - queries.first);
    store_sums(head_of(a, (T *)a.out, a.heads * a.head_dim, piece, head).from(queries.first, own_column), out, 1,
               false);
}

/* The sum of out ⊙ d_out over one row of a head, by the four lanes that share the row. */
template <typename T, int D>
__device__ float along_output(const AttentionArgs &a, int64_t row, int head, bool present) {
    float total = 0;
    UNROLL for (int first = 0; first < D; first += 4 * PACK) {
        int column = first + lane_in_warp() % 4 * PACK, count = present ? (int)a.head_dim - column : 0;
        int64_t index = (row * a.heads + head) * a.head_dim + column;
        const Pack<T> out = load<T>(a.out, index, count), d_out = load<T>(a.d_out, index, count);
        UNROLL for (int i = 0; i < PACK; i++) total += out[i] * d_out[i];
    }
    return over_lanes(total, 4);
}

/* With p the weights, d_scores = p ⊙ (d_out vᵀ - along), and d_q = d_scores k. Leaves `along` in d_scratch. */
template <typename T, int D>
__global__ void __launch_bounds__(TILE_THREADS, 2) query_grad_kernel(AttentionArgs a, Groups sequences) {
    using S = Backward<T, D>;
    int head = blockIdx.x, warp = uniform_warp(), own_row = S::own_row(warp), own_column = S::own_column(warp);
    Piece piece = own_queries<S::ROWS>(sequences);
    if (piece.offset >= piece.length) return;
    int kv_head = head / (int)(a.heads / a.kv_heads);
    const Mask mask(a, piece);
    const Interval seen = mask.seen_by(rows_from(piece.offset, S::ROWS));
    const Interval queries = rows_from(piece.offset + own_row, S::WARP_ROWS), seen_by_warp = mask.seen_by(queries);
    auto fetch = [&](int step) {
        S::passing(step, 0).fetch(head_of(a, (const T *)a.k, a.qk_stride, piece, kv_head).from(step * S::STEP, 0));
        S::passing(step, 1).fetch(head_of(a, (const T *)a.v, a.v_stride, piece, kv_head).from(step * S::STEP, 0));
        commit_copies();
    };

    S::owned(0).fetch(head_of(a, (const T *)a.q, a.qk_stride, piece, head).from(piece.offset, 0));
    S::owned(1).fetch(head_of(a, (const T *)a.d_out, a.heads * a.head_dim, piece, head).from(piece.offset, 0));
    fetch(seen.first / S::STEP);
    float lse[2 * S::STRIPS], along[2 * S::STRIPS];
    UNROLL for (int r = 0; r < 2 * S::STRIPS; r++) {
        int query = queries.first + row_in_warp(r), row = piece.begin + query;
        bool present = query < piece.length;
        lse[r] = present ? a.lse[head * a.rows + row] : 0;
        along[r] = along_output<T, D>(a, row, head, present);
        if (present && own_column == 0 && lane_in_warp() % 4 == 0) a.d_scratch[head * a.rows + row] = along[r];
    }
    typename S::Results d_q = {};
    NO_UNROLL for (int step = seen.first / S::STEP; step * S::STEP < seen.end; step++) {
        const Interval keys = rows_from(step * S::STEP, S::STEP);
        wait_copies<0>();
        __syncthreads();
        if (keys.end < seen.end) fetch(step + 1);
        if (!overlap(seen_by_warp, keys)) continue;
        Floats scores[S::STRIPS][S::STEP / 16] = {}, d[S::STRIPS][S::STEP / 16] = {};
        multiply_tiles<D>(scores, S::owned(0).from(own_row, 0), S::passing(step, 0));
        mask.hide_unseen(scores, queries, keys);
        multiply_tiles<D>(d, S::owned(1).from(own_row, 0), S::passing(step, 1));
        each_number(d, [&](int m, int n, int i, int r) {
            d[m][n][i] = power_of_2(scores[m][n][i] * (a.scale * LOG2_E) - lse[r]) * (d[m][n][i] - along[r]);
        });
        multiply_onward(d_q, d, S::passing(step, 0).from(0, own_column));
    }
    __syncthreads();
    store_sums(head_of(a, (T *)a.d_q, a.d_stride, piece, head).from(queries.first, own_column), d_q, a.scale, false);
}

/* One step of a warp's keys against the passing queries. The blocks here are transposed: a row is a key. Queries past
 * the sequence's end are zeros, and add nothing. */
template <typename T, int D, typename Results>
__device__ __forceinline__ void key_grad_step(int step, Mask mask, Interval queries, Interval keys, float scale,
                                              Results &d_k, Results &d_v) {
    using S = Backward<T, D>;
    int own_row = S::own_row(warp_in_block()), own_column = S::own_column(warp_in_block());
    const float *lse = S::numbers(step, 0) + first_column(), *along = S::numbers(step, 1) + first_column();
    Floats p[S::STRIPS][S::STEP / 16] = {}, d[S::STRIPS][S::STEP / 16] = {};
    multiply_tiles<D>(p, S::owned(0).from(own_row, 0), S::passing(step, 0));
    mask.hide_transposed(p, queries, keys);
    multiply_tiles<D>(d, S::owned(1).from(own_row, 0), S::passing(step, 1));
    each_number(p, [&](int m, int n, int i, int) {
        p[m][n][i] = power_of_2(p[m][n][i] * (scale * LOG2_E) - lse[columns_on(n, i)]);
        d[m][n][i] = p[m][n][i] * (d[m][n][i] - along[columns_on(n, i)]);
    });
    multiply_onward(d_v, p, S::passing(step, 1).from(0, own_column));
    multiply_onward(d_k, d, S::passing(step, 0).from(0, own_column));
}

/* d_v = pᵀ d_out and d_k = d_scoresᵀ q, over all the query heads of the group. Every block starts from the last queries
 * that see it, so that blocks which run together read the same ones. */
template <typename T, int D>
__global__ void __launch_bounds__(TILE_THREADS, 2) key_grad_kernel(AttentionArgs a, Groups sequences) {
    using S = Backward<T, D>;
    int kv_head = blockIdx.x, group = a.heads / a.kv_heads, warp = uniform_warp();
    Piece piece = find_piece<S::ROWS>(sequences, piece_number());
    if (piece.offset >= piece.length) return;
    const Mask mask(a, piece);
    const Interval seeing = mask.queries_of(rows_from(piece.offset, S::ROWS));
    const Interval keys = rows_from(piece.offset + S::own_row(warp), S::WARP_ROWS);
    int last = (seeing.end - 1) / S::STEP, steps = (last + 1 - seeing.first / S::STEP) * group;
    auto first_query = [&](int step) { return (last - step / group) * S::STEP; };
    auto fetch = [&](int step) {
        int query = first_query(step), head = kv_head * group + step % group;
        S::passing(step, 0).fetch(head_of(a, (const T *)a.q, a.qk_stride, piece, head).from(query, 0));
        S::passing(step, 1).fetch(head_of(a, (const T *)a.d_out, a.heads * a.head_dim, piece, head).from(query, 0));
        int which = threadIdx.x / S::STEP, row = threadIdx.x % S::STEP;
        const float *numbers = (which ? a.d_scratch : a.lse) + head * a.rows + piece.begin + query;
        if (which < 2) copy_async<4>(S::numbers(step, which) + row, numbers + row, query + row < piece.length);
        commit_copies();
    };

    S::owned(0).fetch(head_of(a, (const T *)a.k, a.qk_stride, piece, kv_head).from(piece.offset, 0));
    S::owned(1).fetch(head_of(a, (const T *)a.v, a.v_stride, piece, kv_head).from(piece.offset, 0));
    fetch(0);
    typename S::Results d_k = {}, d_v = {};
    NO_UNROLL for (int step = 0; step < steps; step++) {
        const Interval queries = rows_from(first_query(step), S::STEP);
        bool needed = overlap(mask.seen_by(queries), keys);
        wait_copies<0>();
        __syncthreads();
        if (step + 1 < steps) fetch(step + 1);
        if (needed) key_grad_step<T, D>(step, mask, queries, keys, a.scale, d_k, d_v);
    }
    __syncthreads();
    int column = S::own_column(warp);
    store_sums(head_of(a, (T *)a.d_k, a.d_stride, piece, kv_head).from(keys.first, column), d_k, a.scale, false);
    store_sums(head_of(a, (T *)a.d_v, a.d_stride, piece, kv_head).from(keys.first, column), d_v, 1, false);
}

template <typename S>
static void launch_pieces(const char *name, void (*kernel)(AttentionArgs, Groups), int64_t heads,
                          const AttentionArgs *a, Stream *stream) {
    static_assert(STORE_BYTES<S::COLUMNS> <= S::BYTES && S::BYTES <= MAX_SHARED_BYTES, "the tiles must fit");
    Groups sequences = {a->starts, (int)a->sequences, 0, (int)a->rows};
    int64_t pieces = sequences.pieces(S::ROWS), layers = pieces / 65535 + 1; /* y can count no further */
    dim3 blocks(heads, ceil_div(pieces, layers), layers);
    launch(name, kernel, {blocks, TILE_THREADS, S::BYTES}, stream, *a, sequences);
}

enum AttentionPass { FORWARD, BACKWARD };

template <typename T, int D> static void attend(const AttentionArgs *a, AttentionPass pass, Stream *stream) {
    if (pass == FORWARD) {
        launch_pieces<Forward<T, D>>("attention", attention_kernel<T, D>, a->heads, a, stream);
        return;
    }
    launch_pieces<Backward<T, D>>("attention_backward", query_grad_kernel<T, D>, a->heads, a, stream);
    launch_pieces<Backward<T, D>>("attention_backward", key_grad_kernel<T, D>, a->kv_heads, a, stream);
}

template <typename T> static void attend_by_head_dim(const AttentionArgs *a, AttentionPass pass, Stream *stream) {
    assert(a->head_dim <= MAX_CUDA_HEAD_DIM);
    if (a->head_dim <= 64)
        attend<T, 64>(a, pass, stream);
    else if (a->head_dim <= 80)
        attend<T, 80>(a, pass, stream);
    else if (a->head_dim <= 128)
        attend<T, 128>(a, pass, stream);
    else
        attend<T, MAX_CUDA_HEAD_DIM>(a, pass, stream);
}

static void attend_by_type(const AttentionArgs *a, AttentionPass pass, Stream *stream) {
    if (a->type == TYPE_BF16)
        attend_by_head_dim<bf16>(a, pass, stream);
    else
        attend_by_head_dim<float>(a, pass, stream);
}

void attention(const AttentionArgs *a, Stream *stream) {
    if (!run_cudnn(FAST_ATTENTION, a, stream)) attend_by_type(a, FORWARD, stream);
}

void attention_backward(const AttentionArgs *a, Stream *stream) {
    if (!run_cudnn(FAST_ATTENTION_BACKWARD, a, stream)) attend_by_type(a, BACKWARD, stream);
}

} // namespace gpu
