/* The gated delta rule by chunks. The formulas and their letters are in kernels/cpu/delta_rule.c.
 *
 *     forward     mixers_kernel finds T and P, in all chunks at once; then forward_kernel walks each sequence
 *     backward    backward_kernel walks back, for dV and each chunk's D; then key_grad_kernel takes all chunks at once
 *
 * A walk never mixes the state's value columns. So each warp keeps 16 of them in registers, as the rows of Sᵀ, and
 * works on the transposed formulas. Γ[i][j] is 2 to the γ[i] - γ[j], where γ sums the decays' logarithms within a
 * chunk. */
#include <assert.h>

#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/tile.cuh"

namespace gpu::delta {

constexpr int D = CUDA_DELTA_HEAD_DIM, C = DELTA_CHUNK;
static_assert(C == 16 * TILE_WARPS && D % C == 0, "a warp has 16 of a chunk's rows, or of C value columns");

template <typename T> using Wide = Tile<T, C, D>;
template <typename T> using Square = Tile<T, C, C>;
using Strip = Floats[1][C / 16]; /* a warp's 16 rows of a square */

enum Third { QUERIES, KEYS, VALUES };
enum Mixer { MIXER_T, MIXER_P };

/* Where one value head's chunk lies in the tensors. */
template <typename T> struct Chunk {
    const DeltaRuleArgs &a;
    Piece piece;
    int head;

    __device__ int first() const { return piece.begin + piece.offset; }
    __device__ int count() const { return min(piece.length - piece.offset, C); }
    __device__ Chunk next(int chunks = 1) const {
        return {a, {piece.group, piece.begin, piece.length, piece.offset + chunks * C}, head};
    }

    template <typename E> __device__ Matrix<E> part(E *tensor, int parts, int index, int width) const {
        Matrix<E> rows = rows_of(tensor, parts * width, first(), count(), width);
        rows.data += index * width;
        return rows;
    }
    template <typename E> __device__ Matrix<E> head_in(E *tensor) const { return part(tensor, a.heads, head, D); }
    template <typename E> __device__ Matrix<E> third_in(E *qkv, Third third) const {
        int index = third == VALUES ? head : head / ((int)a.heads / (int)a.key_heads);
        return part(qkv, 2 * a.key_heads + a.heads, third * a.key_heads + index, D);
    }
    __device__ Matrix<const T> input(Third third) const { return third_in((const T *)a.qkv, third); }
    template <typename E> __device__ Matrix<E> mixer_in(E *mixers, Mixer which) const {
        return part(mixers, 2 * a.heads, 2 * head + which, C);
    }

    /* The transposed state that comes in, or its gradient. It has no rows at either end of the sequence. */
    template <typename E> __device__ Matrix<E> state_in(E *states) const {
        bool inside = piece.offset > 0 && piece.offset < piece.length;
        return rows_of(states + (inside ? (first() / C - 1) * a.heads + head : 0) * D * D, D, 0, inside ? D : 0, D);
    }

    /* Past the chunk's end, γ stays as it is. */
    __device__ float *gamma(int row) const { return a.log_decays + head * a.rows + first() + min(row, count() - 1); }
    __device__ int64_t place_of_b(int row) const { return (first() + row) * 2 * a.heads + head; }
};

/* Of one token. */
struct Gates {
    float b, g, slope; /* g is the decay's logarithm, and slope is its derivative by a */

    template <typename T> __device__ Gates(const Chunk<T> &c, int row) {
        float rate = -expf(load_one<T>(c.a.a_log, c.head));
        float step = load_one<T>(c.a.gates, c.place_of_b(row) + c.a.heads) + load_one<T>(c.a.dt_bias, c.head);
        b = load_one<T>(c.a.gates, c.place_of_b(row));
        g = rate * (step > 20 ? step : log1pf(expf(step)));
        slope = rate * sigmoid(step);
    }
};

static __device__ int own_row(int r) { return 16 * warp_in_block() + row_in_warp(r); }
static __device__ int own_column(int n, int i) { return first_column() + columns_on(n, i); }

/* Γ. The exponent above the diagonal may be huge. */
static __device__ float decay(const float *gamma, int row, int column) {
    return column <= row ? power_of_2(gamma[row] - gamma[column]) : 0;
}

static __device__ void store_pair(float *to, float low, float high) { *(float2 *)to = make_float2(low, high); }
static __device__ void store_pair(bf16 *to, float low, float high) { *(uint32_t *)to = round_pair(low, high); }

/* Stores a warp's strip of the block's rows at place(row, column), which gives NULL to skip a row. */
template <int N, typename Place> __device__ __forceinline__ void store_strip(const Floats (&strip)[1][N], Place place) {
    each_number(strip, [&](int, int n, int i, int r) {
        auto *to = place(own_row(r), own_column(n, i));
        if (i % 2 == 0 && to) store_pair(to, strip[0][n][i], strip[0][n][i + 1]);
    });
}

template <typename T> __device__ auto within(Matrix<T> m) {
    return [=](int row, int column) { return row < m.rows ? m.data + (row * m.stride + column) : nullptr; };
}

template <typename T> __device__ auto within(Square<T> tile) {
    return [=](int row, int column) { return (T *)(shared_memory() + tile.offset(row, column)); };
}

/* The mixers. A block takes one chunk of one value head. */

constexpr int SOLVE_PITCH = C + 4;
template <typename T> constexpr int MIXERS_BYTES = 2 * Wide<T>::BYTES + (C * SOLVE_PITCH + 3 * C) * sizeof(float);

/* Thread j finds column j of T, by forward substitution in fp32. */
template <typename T>
__device__ __forceinline__ void solve(Matrix<T> out, const float *kk, const float *beta, const float *gamma) {
    float column[C];
    UNROLL for (int i = 0; i < C; i++) {
        float sum = i == (int)threadIdx.x;
        UNROLL for (int j = 0; j < i; j++) sum -= kk[i * SOLVE_PITCH + j] * column[j];
        column[i] = beta[i] * sum;
    }
    T *to = out.data + threadIdx.x;
    UNROLL for (int i = 0; i < C; i++, to += out.stride) {
        if (i < out.rows) store_one<T>(to, 0, column[i] * decay(gamma, i, threadIdx.x));
    }
}

template <typename T>
__global__ void __launch_bounds__(TILE_THREADS, 3) mixers_kernel(DeltaRuleArgs a, Groups sequences) {
    const Chunk<T> c = {a, find_piece<C>(sequences, blockIdx.x / a.heads), (int)(blockIdx.x % a.heads)};
    if (c.count() <= 0) return;
    const Wide<T> q = {0}, k = {Wide<T>::BYTES};
    float *kk = (float *)(shared_memory() + 2 * Wide<T>::BYTES);
    float *beta = kk + C * SOLVE_PITCH, *g = beta + C, *gamma = g + C;
    int row = threadIdx.x;

    q.fetch(c.input(QUERIES));
    k.fetch(c.input(KEYS));
    commit_copies();
    if (row < C) {
        const Gates gates(c, min(row, c.count() - 1));
        beta[row] = sigmoid(gates.b);
        g[row] = row < c.count() ? gates.g * LOG2_E : 0;
    }
    wait_copies<0>();
    __syncthreads();
    if (row < C) {
        float sum = 0;
        for (int j = 0; j <= row; j++) sum += g[j];
        gamma[row] = sum;
        if (row < c.count()) *c.gamma(row) = sum;
    }
    Strip of_keys = {}, p = {};
    multiply_tiles<D>(of_keys, k.from(16 * uniform_warp(), 0), k);
    store_strip(of_keys, within(Matrix<float>{kk, SOLVE_PITCH, C, C, true}));
    multiply_tiles<D>(p, q.from(16 * uniform_warp(), 0), k);
    __syncthreads();
    each_number(p, [&](int, int n, int i, int r) { p[0][n][i] *= decay(gamma, own_row(r), own_column(n, i)); });
    store_strip(p, within(c.mixer_in((T *)a.mixers, MIXER_P)));
    if (row < C) solve(c.mixer_in((T *)a.mixers, MIXER_T), kk, beta, gamma);
}

/* The walks. A block takes C value columns of one head of one sequence. In its strips a column is a token. */

using State = Floats[1][D / 16];

/* What a walk needs of a chunk, in shared memory. In bf16 there is room for the next chunk's too. */
template <typename T> struct Stage {
    static constexpr int TILE_BYTES = 2 * Wide<T>::BYTES + 2 * Square<T>::BYTES, BYTES = TILE_BYTES + C * sizeof(float);
    static constexpr int COUNT = MAX_SHARED_BYTES / BYTES;
    const Wide<T> q, k;
    const Square<T> t, p;
    float *gamma;

    __device__ explicit Stage(unsigned step)
        : q{step % COUNT * BYTES}, k{q.start + q.BYTES}, t{k.start + k.BYTES}, p{t.start + t.BYTES},
          gamma((float *)(shared_memory() + q.start + TILE_BYTES)) {}

    __device__ void fetch(const Chunk<T> &c) const {
        q.fetch(c.input(QUERIES));
        k.fetch(c.input(KEYS));
        t.fetch(c.mixer_in((const T *)c.a.mixers, MIXER_T));
        p.fetch(c.mixer_in((const T *)c.a.mixers, MIXER_P));
        if (threadIdx.x < C) copy_async<4>(gamma + threadIdx.x, c.gamma(threadIdx.x), true);
        commit_copies();
    }

    __device__ float e(int n, int i) const { return power_of_2(gamma[own_column(n, i)]); }
    __device__ float f(int n, int i) const { return power_of_2(gamma[C - 1] - gamma[own_column(n, i)]); }

    __device__ __forceinline__ void weaken(State &state) const {
        float kept = power_of_2(gamma[C - 1]);
        each_number(state, [&](int, int n, int i, int) { state[0][n][i] *= kept; });
    }
};

static __device__ int first_value() { return blockIdx.x % (D / C) * C; }

/* A warp's 16 value columns, as they lie in a tensor. A lane has 4 neighbouring ones of every eighth token, so row r of
 * a strip or of the state is the value column 4 (r % 8 / 2) + 2 (r / 8) + r % 2. */
template <typename T> using Values = Pack<T, 4>[C / 8];

template <typename T> __device__ Matrix<T> own_values(Matrix<T> tensor) {
    return tensor.from(row_in_warp(0), first_value() + 16 * warp_in_block() + 2 * first_column());
}

template <typename T> __device__ __forceinline__ void load_values(Values<T> &values, Matrix<const T> tensor) {
    Matrix<const T> own = own_values(tensor);
    UNROLL for (int i = 0; i < C / 8; i++) values[i] =
        load<T, 4>(own.data, 8 * i * own.stride, 8 * i < own.rows ? 4 : 0);
}

/* The transpose of a right operand: its product with the identity. */
template <typename T> __device__ Floats transposed(Pack<T> block) {
    Floats identity = {}, result = {};
    UNROLL for (int i = 0; i < 2; i++) identity[i] = identity[6 + i] = row_in_warp(0) == first_column() + i;
    mma(result.words, Pack<T>::rounded(identity).words, block.words);
    return result;
}

template <typename T> __device__ __forceinline__ void turn_into_strip(Strip &strip, const Values<T> &values) {
    UNROLL for (int n = 0; n < C / 16; n++) {
        Pack<T> block;
        memcpy(&block, &values[2 * n], sizeof block);
        strip[0][n] = transposed(block);
    }
}

template <typename T> __device__ __forceinline__ void store_values(Matrix<T> tensor, const Strip &strip) {
    Matrix<T> own = own_values(tensor);
    UNROLL for (int n = 0; n < C / 16; n++) {
        const Floats &b = strip[0][n];
        Floats t = transposed(Pack<T>::rounded(Floats{{b[0], b[1], b[4], b[5], b[2], b[3], b[6], b[7]}}));
        UNROLL for (int i = 0; i < 4; i += 2) {
            int down = 16 * n + 4 * i;
            if (down < own.rows)
                store<T>(own.data, down * own.stride, 4, Pack<float, 4>{{t[i], t[i + 1], t[i + 4], t[i + 5]}});
        }
    }
}

template <typename T> __device__ __forceinline__ void store_state(Matrix<T> to, const State &state) {
    T *own = to.from(first_value() + 16 * warp_in_block() + row_in_warp(0) / 2 * 4 + row_in_warp(0) % 2, first_column())
                 .data;
    if (!to.rows) return;
    each_number(state, [&](int, int n, int i, int r) {
        if (i % 2 == 0) store_pair(own + 2 * r * D + columns_on(n, i), state[0][n][i], state[0][n][i + 1]);
    });
}

/* Calls step(chunk, stage, strip) for each chunk, from the first (direction 1) or from the last (-1). The strip holds
 * the chunk's part of the tensor that values_of(chunk) gives. */
template <typename T, typename ValuesOf, typename Step>
__device__ __forceinline__ void walk(const DeltaRuleArgs &a, int direction, ValuesOf values_of, Step step) {
    int sequence = blockIdx.x / (D / C) / a.heads, head = blockIdx.x / (D / C) % a.heads;
    int begin = a.starts[sequence], length = a.starts[sequence + 1] - begin, chunks = (length + C - 1) / C;
    const Chunk<T> start = {a, {sequence, begin, length, direction > 0 ? 0 : (chunks - 1) * C}, head};
    constexpr int AHEAD = Stage<T>::COUNT - 1;
    Values<T> values;
    auto fetch = [&](int number) {
        Stage<T>(number).fetch(start.next(number * direction));
        load_values<T>(values, values_of(start.next(number * direction)));
    };
    if (AHEAD && chunks > 0) fetch(0);
    NO_UNROLL for (int number = 0; number < chunks; number++) {
        if constexpr (!AHEAD) {
            __syncthreads();
            fetch(number);
        }
        Strip strip;
        turn_into_strip<T>(strip, values);
        wait_copies<0>();
        __syncthreads();
        if (AHEAD && number + 1 < chunks) fetch(number + 1);
        step(start.next(number * direction), Stage<T>(number), strip);
    }
}

template <typename T> __global__ void __launch_bounds__(TILE_THREADS, 2) forward_kernel(DeltaRuleArgs a) {
    State state = {};
    auto values_of = [](const Chunk<T> &c) { return c.input(VALUES); };
    walk<T>(a, 1, values_of, [&](const Chunk<T> &c, const Stage<T> &s, Strip &v) {
        if (a.states) store_state(c.state_in((T *)a.states), state);
        Strip known = {}, u = {}, out = {};
        multiply_onward<PLAIN>(known, state, s.k);
        each_number(v, [&](int, int n, int i, int) { v[0][n][i] -= s.e(n, i) * known[0][n][i]; });
        multiply_onward<PLAIN>(u, v, s.t);
        if (a.states) store_values(c.head_in((T *)a.updates), u);
        multiply_onward<PLAIN>(out, state, s.q);
        each_number(out, [&](int, int n, int i, int) { out[0][n][i] *= s.e(n, i); });
        multiply_onward<PLAIN>(out, u, s.p);
        store_values(c.head_in((T *)a.out), out);
        each_number(u, [&](int, int n, int i, int) { u[0][n][i] *= s.f(n, i); });
        s.weaken(state);
        multiply_onward(state, u, s.k);
    });
}

template <typename T> __global__ void __launch_bounds__(TILE_THREADS, 2) backward_kernel(DeltaRuleArgs a) {
    State d_state = {};
    auto values_of = [&](const Chunk<T> &c) { return c.head_in((const T *)a.d_out); };
    walk<T>(a, -1, values_of, [&](const Chunk<T> &c, const Stage<T> &s, Strip &d_out) {
        Strip d_u = {}, d_v = {};
        multiply_onward<PLAIN>(d_u, d_state, s.k);
        each_number(d_u, [&](int, int n, int i, int) { d_u[0][n][i] *= s.f(n, i); });
        multiply_onward(d_u, d_out, s.p);
        multiply_onward(d_v, d_u, s.t);
        store_values(c.third_in((T *)a.d_qkv, VALUES), d_v);
        each_number(d_v, [&](int, int n, int i, int) {
            d_out[0][n][i] *= s.e(n, i);
            d_v[0][n][i] *= -s.e(n, i);
        });
        s.weaken(d_state);
        multiply_onward(d_state, d_out, s.q);
        multiply_onward(d_state, d_v, s.k);
        store_state(c.state_in((T *)a.d_states), d_state);
    });
}

/* The gradients of queries, keys and gates. A block takes one chunk of one key head, and its value heads in turn. A
 * warp has 16 tokens. The value columns pass through shared memory STEP at a time. */

template <typename T> struct KeyGradient {
    static constexpr int STEP = 128 / sizeof(T);
    using Columns = Tile<T, C, STEP>;
    using States = Tile<T, STEP, C>;
    static constexpr unsigned SQUARES = 3 * Columns::BYTES, NUMBERS = SQUARES + 4 * Square<T>::BYTES;
    static constexpr int BYTES = NUMBERS + 4 * C * sizeof(float);
    static_assert(STORE_BYTES<C> <= SQUARES, "other warps may still be reading the squares");

    const Chunk<T> c;
    const int top; /* the warp's first row */
    const Columns d_out = {0}, d_v = {Columns::BYTES}, u = {2 * Columns::BYTES};
    const Square<T> q = {SQUARES}, k = {q.start + q.BYTES}, m = {k.start + k.BYTES}, b = {m.start + m.BYTES};
    const States state = {q.start}, d_state = {k.start};
    float *const gamma = (float *)(shared_memory() + NUMBERS);

    /* This lane's terms of three sums: two for each of its rows, and one for the chunk. */
    float d_v_u[2] = {}, net[2] = {}, beyond = 0;

    template <typename Fetch> __device__ __forceinline__ void bring(Fetch fetch) const {
        __syncthreads();
        fetch();
        commit_copies();
        wait_copies<0>();
        __syncthreads();
    }

    __device__ void fetch_values(int value) const {
        d_out.fetch(c.head_in((const T *)c.a.d_out).from(0, value));
        d_v.fetch(c.third_in((const T *)c.a.d_qkv, VALUES).from(0, value));
        u.fetch(c.head_in((const T *)c.a.updates).from(0, value));
    }

    __device__ __forceinline__ void find_m_and_b() {
        Strip of_d_out = {}, of_d_v = {};
        NO_UNROLL for (int value = 0; value < D; value += STEP) {
            bring([&] {
                fetch_values(value);
                if (threadIdx.x < C) copy_async<4>(gamma + threadIdx.x, c.gamma(threadIdx.x), true);
            });
            multiply_tiles<STEP>(of_d_out, d_out.from(top, 0), u);
            multiply_tiles<STEP>(of_d_v, d_v.from(top, 0), u);
        }
        each_number(of_d_v, [&](int, int n, int i, int r) {
            bool diagonal = own_row(r) == own_column(n, i);
            float weakened = decay(gamma, own_row(r), own_column(n, i));
            if (diagonal) d_v_u[r] = of_d_v[0][n][i];
            of_d_out[0][n][i] *= weakened;
            of_d_v[0][n][i] *= diagonal ? 0 : -weakened;
        });
        store_strip(of_d_out, within(m));
        store_strip(of_d_v, within(b));
    }

    __device__ float state_dot_gradient() const {
        const Pack<T> *of_state = (Pack<T> *)(shared_memory() + state.start);
        const Pack<T> *of_gradient = (Pack<T> *)(shared_memory() + d_state.start);
        float total = 0;
        NO_UNROLL for (int pack = threadIdx.x; pack < States::SIZE / PACK; pack += TILE_THREADS) {
            const Pack<T> x = of_state[pack], y = of_gradient[pack];
            UNROLL for (int i = 0; i < PACK; i++) total += x[i] * y[i];
        }
        return total;
    }

    /* Adds this lane's terms of each row's dot product to `sums`. */
    __device__ __forceinline__ void add_dots(float (&sums)[2], float sign, const Strip &strip, Square<T> tile) const {
        UNROLL for (int n = 0; n < C / 16; n++) {
            const Pack<T> block = load_operand<LEFT, PLAIN>(tile.from(top, 0), 0, 16 * n);
            UNROLL for (int i = 0; i < 8; i++) sums[i / 2 % 2] += sign * strip[0][n][i] * block[i];
        }
    }

    __device__ __forceinline__ void add_transposed(Strip &sums, Square<T> left, Square<T> right) const {
        auto block = [&](int, int depth) { return load_operand<LEFT, TRANSPOSED>(left, top, 16 * depth); };
        multiply_blocks<C, TRANSPOSED>(sums, block, right);
    }

    /* C of the key columns. */
    __device__ __forceinline__ void store_gradients(int key, bool accumulate) {
        Strip d_q = {}, read = {}, write = {};
        NO_UNROLL for (int value = 0; value < D; value += STEP) {
            bring([&] {
                fetch_values(value);
                state.fetch(c.state_in((const T *)c.a.states).from(value, key));
                d_state.fetch(c.next().state_in((const T *)c.a.d_states).from(value, key));
            });
            multiply_tiles<STEP, PLAIN, TRANSPOSED>(d_q, d_out.from(top, 0), state);
            multiply_tiles<STEP, PLAIN, TRANSPOSED>(read, d_v.from(top, 0), state);
            multiply_tiles<STEP, PLAIN, TRANSPOSED>(write, u.from(top, 0), d_state);
            beyond += power_of_2(gamma[C - 1]) * state_dot_gradient();
        }
        each_number(d_q, [&](int, int n, int i, int r) {
            d_q[0][n][i] *= power_of_2(gamma[own_row(r)]);
            read[0][n][i] *= -power_of_2(gamma[own_row(r)]);
            write[0][n][i] *= power_of_2(gamma[C - 1] - gamma[own_row(r)]);
        });
        bring([&] {
            q.fetch(c.input(QUERIES).from(0, key));
            k.fetch(c.input(KEYS).from(0, key));
        });
        multiply_tiles<C, PLAIN, TRANSPOSED>(d_q, m.from(top, 0), k);
        add_dots(net, 1, d_q, q);
        store_sums(c.third_in((T *)c.a.d_qkv, QUERIES).from(top, key), d_q, 1, accumulate);

        float written[2] = {};
        add_dots(written, 1, write, k);
        beyond += written[0] + written[1];
        multiply_tiles<C, PLAIN, TRANSPOSED>(read, b.from(top, 0), k);
        add_transposed(write, m, q);
        add_transposed(write, b, k);
        add_dots(net, 1, read, k);
        add_dots(net, -1, write, k);
        UNROLL for (int n = 0; n < C / 16; n++) read[0][n] += write[0][n];
        store_sums(c.third_in((T *)c.a.d_qkv, KEYS).from(top, key), read, 1, accumulate);
    }

    /* Leaves each token's terms of d_a_log and d_dt_bias in d_scratch. */
    __device__ __forceinline__ void store_gate_gradients() {
        float *all_d_v_u = gamma + C, *all_net = all_d_v_u + C, *all_beyond = all_net + C;
        UNROLL for (int r = 0; r < 2; r++) { /* the lanes of a row store equal numbers */
            all_d_v_u[own_row(r)] = over_lanes(d_v_u[r], 4);
            all_net[own_row(r)] = over_lanes(net[r], 4);
        }
        all_beyond[warp_in_block()] = over_lanes(beyond);
        __syncthreads();
        int row = threadIdx.x;
        if (row >= c.count()) return;
        float d_g = 0;
        for (int warp = 0; warp < TILE_WARPS; warp++) d_g += all_beyond[warp];
        for (int later = c.count() - 1; later >= row; later--) d_g += all_net[later];
        const Gates gates(c, row);
        int64_t at = c.place_of_b(row);
        store_one<T>(c.a.d_gates, at, all_d_v_u[row] * exponential(fminf(-gates.b, 80)));
        store_one<T>(c.a.d_gates, at + c.a.heads, d_g * gates.slope);
        c.a.d_scratch[at] = d_g * gates.g;
        c.a.d_scratch[at + c.a.heads] = d_g * gates.slope;
    }
};

template <typename T>
__global__ void __launch_bounds__(TILE_THREADS, 2) key_grad_kernel(DeltaRuleArgs a, Groups sequences) {
    Piece piece = find_piece<C>(sequences, blockIdx.x / a.key_heads);
    if (piece.offset >= piece.length) return;
    int group = a.heads / a.key_heads, first_head = blockIdx.x % a.key_heads * group, top = 16 * uniform_warp();
    NO_UNROLL for (int i = 0; i < group; i++) {
        KeyGradient<T> gradient = {{a, piece, first_head + i}, top};
        gradient.find_m_and_b();
        NO_UNROLL for (int key = 0; key < D; key += C) gradient.store_gradients(key, i > 0);
        gradient.store_gate_gradients();
    }
}

static Groups sequences_of(const DeltaRuleArgs *a) { return {a->starts, (int)a->sequences, 0, (int)a->rows}; }

template <int BYTES> static Grid chunks_by(const DeltaRuleArgs *a, int64_t heads) {
    static_assert(BYTES <= MAX_SHARED_BYTES, "the tiles must fit");
    assert(a->head_dim == D);
    return {dim3(sequences_of(a).pieces(C) * heads), TILE_THREADS, BYTES};
}

template <typename T> static Grid walks_of(const DeltaRuleArgs *a) {
    return {dim3(a->sequences * a->heads * (D / C)), TILE_THREADS, Stage<T>::COUNT * Stage<T>::BYTES};
}

template <typename T> static void forward(const DeltaRuleArgs *a, Stream *stream) {
    launch("delta_rule", mixers_kernel<T>, chunks_by<MIXERS_BYTES<T>>(a, a->heads), stream, *a, sequences_of(a));
    launch("delta_rule", forward_kernel<T>, walks_of<T>(a), stream, *a);
}

template <typename T> static void backward(const DeltaRuleArgs *a, Stream *stream) {
    launch("delta_rule_backward", backward_kernel<T>, walks_of<T>(a), stream, *a);
    launch("delta_rule_backward", key_grad_kernel<T>, chunks_by<KeyGradient<T>::BYTES>(a, a->key_heads), stream, *a,
           sequences_of(a));
    ColumnSumsArgs of_a_log = {TYPE_F32, a->d_a_log, a->d_scratch, a->rows, a->heads, 2 * a->heads};
    ColumnSumsArgs of_dt_bias = {TYPE_F32, a->d_dt_bias, a->d_scratch + a->heads, a->rows, a->heads, 2 * a->heads};
    if (a->d_a_log) column_sums(&of_a_log, stream);
    if (a->d_dt_bias) column_sums(&of_dt_bias, stream);
}

} // namespace gpu::delta

void gpu::delta_rule(const DeltaRuleArgs *a, Stream *stream) { TYPED(delta::forward, a->type)(a, stream); }
void gpu::delta_rule_backward(const DeltaRuleArgs *a, Stream *stream) { TYPED(delta::backward, a->type)(a, stream); }
