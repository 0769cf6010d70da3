/* The gated delta rule by chunks (Yang, Kautz and Hatamizadeh, 2025). A task walks one key head of one sequence, with
 * the value heads that share it. In a chunk Q, K and V have a row for each token, and S is the state that comes in:
 *
 *     Γ[i][j] = the product of the decays after token j up to token i, and 0 for j > i
 *     e[i]    = that product from the chunk's start;   f = the last row of Γ
 *     T = (I + β∘K Kᵀ below the diagonal)⁻¹ ⊙ Γ, with column j times β[j]          P = Q Kᵀ ⊙ Γ
 *     U = T (V - e∘K S)          O = e∘Q S + P U          S' = e[last] S + Kᵀ f∘U
 *
 * a∘M scales row i by a[i]. A row of U is the update that its token writes under its key. */
#include "base/progress.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vector.h"

/* Small matrices, in scratch */

static Matrix product(Form form, Matrix a, Matrix b) {
    Matrix c = scratch_matrix(form == AT_B ? a.columns : a.rows, form == A_BT ? b.rows : b.columns);
    multiply(c, form, a, b, 1, false);
    return c;
}

static void add_product(Matrix c, Form form, Matrix a, Matrix b) { multiply(c, form, a, b, 1, true); }

static void add_matrix(Matrix sum, Matrix m) {
    for (int64_t i = 0; i < m.rows; i++) add_to(row_of(sum, i), row_of(m, i), m.columns);
}

static Matrix scaled_rows(const float *factors, Matrix m) {
    Matrix scaled = scratch_matrix(m.rows, m.columns);
    for (int64_t i = 0; i < m.rows; i++) EACH(c, m.columns) row_of(scaled, i)[c] = factors[i] * row_of(m, i)[c];
    return scaled;
}

static Matrix masked(Matrix m, Matrix decay) {
    Matrix result = scratch_matrix(m.rows, m.columns);
    for (int64_t i = 0; i < m.rows; i++)
        EACH(j, m.columns) row_of(result, i)[j] = row_of(m, i)[j] * row_of(decay, i)[j];
    return result;
}

static float dot_rows(Matrix a, Matrix b, int64_t row) { return dot(row_of(a, row), row_of(b, row), a.columns); }

static float dot_all(Matrix a, Matrix b) {
    float sum = 0;
    for (int64_t i = 0; i < a.rows; i++) sum += dot_rows(a, b, i);
    return sum;
}

/* A chunk, and what the value heads of one key head share in it */

typedef struct {
    const DeltaRuleArgs *a;
    int64_t first, count; /* rows */
    bool has_state;       /* it is not its sequence's first */
    Matrix q, k, qk, kk;
} Chunk;

static Matrix head_in(const Chunk *c, const void *tensor, int64_t heads, int64_t head) {
    Matrix whole = {.type = c->a->type, .data = tensor, .stride = heads * c->a->head_dim};
    return part_of(whole, c->first, c->count, head * c->a->head_dim, c->a->head_dim);
}

enum Third { QUERIES, KEYS, VALUES };

static Matrix head_in_qkv(const Chunk *c, const void *qkv, enum Third third, int64_t head) {
    return head_in(c, qkv, 2 * c->a->key_heads + c->a->heads, third * c->a->key_heads + head);
}

static Matrix saved_state(const Chunk *c, int64_t head) {
    const DeltaRuleArgs *a = c->a;
    int64_t d = a->head_dim, index = (c->first / DELTA_CHUNK - 1) * a->heads + head;
    return (Matrix){
        .type = a->type, .data = element_at(a->states, index * d * d, a->type), .rows = d, .columns = d, .stride = d};
}

static Chunk load_chunk(const DeltaRuleArgs *a, int64_t sequence, int64_t number, int64_t key_head) {
    Chunk c = {.a = a, .first = a->starts[sequence] + number * DELTA_CHUNK, .has_state = number > 0};
    c.count = min64(DELTA_CHUNK, a->starts[sequence + 1] - c.first);
    c.q = load_matrix(head_in_qkv(&c, a->qkv, QUERIES, key_head));
    c.k = load_matrix(head_in_qkv(&c, a->qkv, KEYS, key_head));
    c.qk = product(A_BT, c.q, c.k);
    c.kk = product(A_BT, c.k, c.k);
    return c;
}

/* One value head in a chunk */

typedef struct {
    float b[DELTA_CHUNK], beta[DELTA_CHUNK];
    float g[DELTA_CHUNK], slope[DELTA_CHUNK]; /* the decay's logarithm, and its derivative by a */
    float e[DELTA_CHUNK];
    const float *f;
    Matrix decay, t, p, u; /* decay is Γ */
} Head;

static int64_t place_of_b(const Chunk *c, int64_t row, int64_t head) {
    return (c->first + row) * 2 * c->a->heads + head;
}

static void read_gates(Head *h, const Chunk *c, int64_t head) {
    const DeltaRuleArgs *a = c->a;
    float rate = -expf(load_element(a->a_log, head, a->type)), bias = load_element(a->dt_bias, head, a->type);
    for (int64_t i = 0; i < c->count; i++) {
        float step = load_element(a->gates, place_of_b(c, i, head) + a->heads, a->type) + bias;
        h->b[i] = load_element(a->gates, place_of_b(c, i, head), a->type);
        h->beta[i] = sigmoid(h->b[i]);
        h->g[i] = rate * (step > 20 ? step : log1pf(expf(step)));
        h->slope[i] = rate * sigmoid(step);
    }
}

/* What has all but decayed counts as 0, or the products would slow down on subnormal numbers. */
static float decayed(float x, float factor) { return x * factor < 1e-18f ? 0 : x * factor; }

static void multiply_decays(Head *h, int64_t count) {
    h->decay = zero_matrix(count, count);
    for (int64_t i = 0; i < count; i++) {
        float factor = exponential(h->g[i]), *row = row_of(h->decay, i);
        EACH(j, i) row[j] = decayed(row[j - h->decay.stride], factor);
        row[i] = 1;
        h->e[i] = decayed(i ? h->e[i - 1] : 1, factor);
    }
    h->f = row_of(h->decay, count - 1);
}

/* T before Γ, by forward substitution. */
static Matrix solve(Matrix kk, const float *beta) {
    Matrix t = zero_matrix(kk.rows, kk.rows);
    for (int64_t i = 0; i < t.rows; i++) {
        float *row = row_of(t, i);
        for (int64_t first = 0; first < i; first += STRIP) {
            float sum[STRIP] = {0};
            for (int64_t j = first; j < i; j++)
                EACH(s, STRIP) sum[s] = fmaf(row_of(kk, i)[j], row_of(t, j)[first + s], sum[s]);
            EACH(s, STRIP) row[first + s] = -beta[i] * sum[s];
        }
        row[i] = beta[i];
    }
    return t;
}

static Head compute_updates(const Chunk *c, int64_t head, Matrix state) {
    Head h = {0};
    read_gates(&h, c, head);
    multiply_decays(&h, c->count);
    h.t = masked(solve(c->kk, h.beta), h.decay);
    h.p = masked(c->qk, h.decay);
    Matrix missing = copied_matrix(head_in_qkv(c, c->a->qkv, VALUES, head));
    if (c->has_state) multiply(missing, A_B, scaled_rows(h.e, c->k), state, -1, true);
    h.u = product(A_B, h.t, missing);
    return h;
}

/* The states of a key head's value heads, or their gradients, one below the other. */
static int64_t group_of(const DeltaRuleArgs *a) { return a->heads / a->key_heads; }
static Matrix zero_states(const DeltaRuleArgs *a) { return zero_matrix(group_of(a) * a->head_dim, a->head_dim); }
static Matrix state_among(Matrix states, int64_t i) {
    return part_of(states, i * states.columns, states.columns, 0, states.columns);
}

static int64_t chunks_in(const DeltaRuleArgs *a, int64_t sequence) {
    return ceil_div(a->starts[sequence + 1] - a->starts[sequence], DELTA_CHUNK);
}

static int64_t task_cost(const DeltaRuleArgs *a) {
    return a->rows / max64(a->sequences, 1) * a->head_dim * a->head_dim;
}

/* Forward */

static void forward_head(const Chunk *c, int64_t head, Matrix state) {
    const DeltaRuleArgs *a = c->a;
    if (a->states && c->has_state) store_matrix(saved_state(c, head), state);
    Head h = compute_updates(c, head, state);
    Matrix out = product(A_B, h.p, h.u);
    if (c->has_state) add_product(out, A_B, scaled_rows(h.e, c->q), state);
    store_matrix(head_in(c, a->out, a->heads, head), out);
    scale_by(row_of(state, 0), h.e[c->count - 1], state.rows * state.stride);
    add_product(state, AT_B, c->k, scaled_rows(h.f, h.u));
}

static void walk_forward(const void *arguments, int64_t index) {
    const DeltaRuleArgs *a = arguments;
    int64_t sequence = index / a->key_heads, key_head = index % a->key_heads;
    Matrix states = zero_states(a);
    int64_t mark = scratch_mark();
    for (int64_t number = 0; number < chunks_in(a, sequence); number++) {
        Chunk c = load_chunk(a, sequence, number, key_head);
        for (int64_t i = 0; i < group_of(a); i++) forward_head(&c, key_head * group_of(a) + i, state_among(states, i));
        scratch_release(mark);
        progress_tick();
    }
}

KERNEL(delta_rule, DeltaRuleArgs) { parallel_for(walk_forward, a, a->sequences * a->key_heads, task_cost(a)); }

/* Backward. With D the gradient of S', and a key's gradient in two parts, for reading the state and for writing it:
 *
 *     dV = Tᵀ (Pᵀ dO + f∘K D)                    dS = e[last] D + Qᵀ e∘dO - Kᵀ e∘dV
 *     M  = dO Uᵀ ⊙ Γ                             B  = -dV Uᵀ ⊙ Γ below the diagonal
 *     dQ = e∘dO Sᵀ + M K                         read = -e∘dV Sᵀ + B K          write = f∘U Dᵀ + Mᵀ Q + Bᵀ K
 *
 * A token's decay weakens what was written before it, wherever that is read from the token on. */

typedef struct {
    Matrix d_q, d_k; /* of the chunk, over the value heads so far */
    float *d_a_log, *d_dt_bias;
} Sums;

/* d_g[i] is `beyond`, which the later chunks owe, and the sum of `net` from i on. */
static void store_gate_gradients(const Chunk *c, const Head *h, int64_t head, Sums sums, Matrix d_v, const float *net,
                                 float beyond) {
    const DeltaRuleArgs *a = c->a;
    double d_g = beyond;
    for (int64_t i = c->count - 1; i >= 0; i--) {
        d_g += net[i];
        float d_a = (float)d_g * h->slope[i];
        float odds_against = exponential(fminf(-h->b[i], 80)); /* (1 - β) / β. Both dV and U hold a factor β. */
        store_element(a->d_gates, place_of_b(c, i, head), a->type, dot_rows(d_v, h->u, i) * odds_against);
        store_element(a->d_gates, place_of_b(c, i, head) + a->heads, a->type, d_a);
        sums.d_a_log[head] += (float)d_g * h->g[i];
        sums.d_dt_bias[head] += d_a;
    }
}

static void backward_head(const Chunk *c, int64_t head, Matrix d_state, Sums sums) {
    const DeltaRuleArgs *a = c->a;
    Matrix state = c->has_state ? load_matrix(saved_state(c, head)) : zero_matrix(a->head_dim, a->head_dim);
    Head h = compute_updates(c, head, state);
    Matrix d_out = load_matrix(head_in(c, a->d_out, a->heads, head));
    Matrix d_u = product(AT_B, h.p, d_out);
    add_product(d_u, A_B, scaled_rows(h.f, c->k), d_state);
    Matrix d_v = product(AT_B, h.t, d_u);
    store_matrix(head_in_qkv(c, a->d_qkv, VALUES, head), d_v);

    Matrix e_d_out = scaled_rows(h.e, d_out), e_d_v = scaled_rows(h.e, d_v);
    Matrix m = masked(product(A_BT, d_out, h.u), h.decay), minus_b = masked(product(A_BT, d_v, h.u), h.decay);
    for (int64_t i = 0; i < c->count; i++) row_of(minus_b, i)[i] = 0;
    Matrix d_q = product(A_B, m, c->k), read = scratch_matrix(c->count, a->head_dim);
    multiply(read, A_B, minus_b, c->k, -1, false);
    if (c->has_state) {
        add_product(d_q, A_BT, e_d_out, state);
        multiply(read, A_BT, e_d_v, state, -1, true);
    }
    Matrix write = product(A_BT, scaled_rows(h.f, h.u), d_state);
    float kept = h.e[c->count - 1], beyond = dot_all(c->k, write) + kept * dot_all(state, d_state);
    add_product(write, AT_B, m, c->q);
    multiply(write, AT_B, minus_b, c->k, -1, true);

    float net[DELTA_CHUNK];
    for (int64_t i = 0; i < c->count; i++)
        net[i] = dot_rows(c->q, d_q, i) + dot_rows(c->k, read, i) - dot_rows(c->k, write, i);
    store_gate_gradients(c, &h, head, sums, d_v, net, beyond);
    add_matrix(sums.d_q, d_q);
    add_matrix(sums.d_k, read);
    add_matrix(sums.d_k, write);

    if (!c->has_state) return;
    scale_by(row_of(d_state, 0), kept, d_state.rows * d_state.stride);
    add_product(d_state, AT_B, c->q, e_d_out);
    multiply(d_state, AT_B, c->k, e_d_v, -1, true);
}

static void walk_backward(const void *arguments, int64_t index, float *of_heads) {
    const DeltaRuleArgs *a = arguments;
    int64_t sequence = index / a->key_heads, key_head = index % a->key_heads;
    Matrix d_states = zero_states(a);
    int64_t mark = scratch_mark();
    for (int64_t number = chunks_in(a, sequence) - 1; number >= 0; number--) {
        Chunk c = load_chunk(a, sequence, number, key_head);
        Sums sums = {.d_q = zero_matrix(c.count, a->head_dim),
                     .d_k = zero_matrix(c.count, a->head_dim),
                     .d_a_log = of_heads,
                     .d_dt_bias = of_heads + a->heads};
        int64_t head_mark = scratch_mark();
        for (int64_t i = 0; i < group_of(a); i++) {
            backward_head(&c, key_head * group_of(a) + i, state_among(d_states, i), sums);
            scratch_release(head_mark);
        }
        store_matrix(head_in_qkv(&c, a->d_qkv, QUERIES, key_head), sums.d_q);
        store_matrix(head_in_qkv(&c, a->d_qkv, KEYS, key_head), sums.d_k);
        scratch_release(mark);
        progress_tick();
    }
}

KERNEL(delta_rule_backward, DeltaRuleArgs) {
    parallel_sum(walk_backward, a, a->sequences * a->key_heads, task_cost(a), a->heads, a->d_a_log, a->d_dt_bias);
}
