/* GELU, SwiGLU and the loss. */
#include <float.h>
#include <limits.h>

#include "kernels/cuda/reduce.cuh"

namespace gpu {

/* GELU(z) = z * cdf(z), for either of two distributions. SiLU is the same with the logistic one. */
struct Distribution {
    float cdf, density;
};

static __device__ Distribution normal(float z) {
    return {0.5f + 0.5f * erff(z * 0.70710678118654752f), 0.39894228040143268f * exponential(-0.5f * z * z)};
}

/* (1 + tanh(u)) / 2 is sigmoid(2u). Taking that from exp(-|2u|) neither overflows nor cancels. */
static __device__ Distribution tanh_approximation(float z) {
    constexpr float LINEAR = 1.59576912f, CUBIC = 0.044715f * LINEAR; /* 2u = LINEAR z + CUBIC z³ */
    float square = fminf(z * z, 256); /* from here on `decay` is 0, and must not meet an infinity */
    float decay = exponential(-fabsf(z) * (LINEAR + CUBIC * square));
    float above = __fdividef(1, 1 + decay), below = decay * above;
    return {z < 0 ? below : above, above * below * (LINEAR + 3 * CUBIC * square)};
}

static __device__ Distribution distribution_of(const GeluArgs &a, float z) {
    return a.tanh_form ? tanh_approximation(z) : normal(z);
}

template <typename T> __device__ Floats gelu_input(const GeluArgs &a, Spot at) {
    const Pack<T> x = load<T>(a.x, at.index, at.count), bias = load<T>(a.bias, at.column, at.count);
    Floats input;
    UNROLL for (int i = 0; i < PACK; i++) input[i] = x[i] + bias[i];
    return input;
}

template <typename T> __global__ void gelu_kernel(GeluArgs a) {
    Spot at = own_pack(a.rows, a.width);
    if (!at.count) return;
    Floats x = gelu_input<T>(a, at);
    UNROLL for (int i = 0; i < PACK; i++) x[i] *= distribution_of(a, x[i]).cdf;
    store<T>(a.y, at.index, at.count, x);
}

void gelu(const GeluArgs *a, Stream *stream) {
    launch("gelu", TYPED(gelu_kernel, a->type), pack_each(a->rows, a->width), stream, *a);
}

template <typename T> __global__ void gelu_backward_kernel(GeluArgs a, float *sums) {
    down_columns(a.rows, a.width, sums, [&](Spot at) {
        const Pack<T> d_y = load<T>(a.d, at.index, at.count);
        Floats x = gelu_input<T>(a, at), d_x;
        UNROLL for (int i = 0; i < PACK; i++) {
            Distribution p = distribution_of(a, x[i]);
            d_x[i] = d_y[i] * (p.cdf + x[i] * p.density);
        }
        store<T>(a.d, at.index, at.count, d_x);
        return d_x;
    });
}

void gelu_backward(const GeluArgs *a, Stream *stream) {
    launch_down_columns("gelu_backward", TYPED(gelu_backward_kernel, a->type), *a, a->d_bias, stream);
}

static __device__ Distribution distribution_of(const SwigluArgs &a, float z) {
    if (a.tanh_gelu) return tanh_approximation(z);
    float open = sigmoid(z);
    return {open, open * (1 - open)};
}

template <typename T> __device__ float weight_of(const SwigluArgs &a, const Routes &routes, int64_t row) {
    if (a.logits) return sigmoid(load_one<T>(a.logits, row));
    return routes.offsets ? routes.choices[pair_in(routes, row)].weight : 1;
}

template <typename T> __global__ void swiglu_kernel(SwigluArgs a, Routes routes) {
    Spot at = own_pack(a.rows, a.width);
    if (!at.count || !row_in_use(routes, at.row)) return;
    int64_t gate_at = at.row * 2 * a.width + at.column;
    const Pack<T> gate = load<T>(a.gate_up, gate_at, at.count), up = load<T>(a.gate_up, gate_at + a.width, at.count);
    float weight = weight_of<T>(a, routes, at.row);
    Floats y;
    UNROLL for (int i = 0; i < PACK; i++) y[i] = weight * (gate[i] * distribution_of(a, gate[i]).cdf * up[i]);
    store<T>(a.y, at.index, at.count, y);
}

void swiglu(const SwigluArgs *a, Stream *stream) {
    launch("swiglu", TYPED(swiglu_kernel, a->type), pack_each(a->rows, a->width), stream, *a,
           routes_or_none(a->routes));
}

template <typename T>
__global__ void __launch_bounds__(MAX_ROW_THREADS) swiglu_backward_kernel(SwigluArgs a, Routes routes) {
    int64_t row = blockIdx.x, gate_at = row * 2 * a.width, up_at = gate_at + a.width;
    if (!row_in_use(routes, row)) return;
    float weight = weight_of<T>(a, routes, row), d_weight = 0;
    along_row(a.width, [&](int column, int count) {
        const Pack<T> gate = load<T>(a.gate_up, gate_at + column, count);
        const Pack<T> up = load<T>(a.gate_up, up_at + column, count);
        const Pack<T> d_y = load<T>(a.d_y, row * a.width + column, count);
        Floats d_gate, d_up;
        UNROLL for (int i = 0; i < PACK; i++) {
            Distribution p = distribution_of(a, gate[i]);
            float activated = gate[i] * p.cdf;
            d_weight += d_y[i] * activated * up[i];
            d_gate[i] = weight * d_y[i] * up[i] * (p.cdf + gate[i] * p.density);
            d_up[i] = weight * d_y[i] * activated;
        }
        store<T>(a.d_gate_up, gate_at + column, count, d_gate);
        store<T>(a.d_gate_up, up_at + column, count, d_up);
    });
    if (!a.logits && !(routes.offsets && a.d_choices)) return;
    d_weight = over_block(d_weight);
    if (threadIdx.x > 0) return;
    if (a.logits)
        store_one<T>(a.d_logits, row, d_weight * weight * (1 - weight));
    else
        a.d_choices[pair_in(routes, row)] = d_weight;
}

void swiglu_backward(const SwigluArgs *a, Stream *stream) {
    launch("swiglu_backward", TYPED(swiglu_backward_kernel, a->type), block_each(a->rows, a->width), stream, *a,
           routes_or_none(a->routes));
}

/* along_row, with a short first pack that aligns the others: a vocabulary need not be a multiple of anything. */
template <typename T, typename Visit> __device__ void along_logits(const T *logits, int vocabulary, Visit visit) {
    int skew = (uintptr_t)logits % 16 / sizeof(T);
    along_row(skew + vocabulary, [&](int column, int count) {
        int missing = column == 0 ? skew : 0;
        visit(column - skew + missing, at_most(count, PACK) - missing);
    });
}

/* One pass finds the largest logit and the sum of exponentials together, and a second writes the gradient. */
template <typename T> __global__ void __launch_bounds__(MAX_ROW_THREADS) cross_entropy_kernel(CrossEntropyArgs a) {
    T *logits = (T *)a.logits + blockIdx.x * a.stride;
    int label = a.labels[blockIdx.x], own_best = 0;
    float of_label = 0, own_largest = -FLT_MAX, own_total = 0;
    bool has_label = false; /* only its owner reads it, since the second pass overwrites it */
    along_logits(logits, a.vocabulary, [&](int column, int count) {
        const Pack<T> x = load<T>(logits, column, count);
        if (column <= label && label < column + count) {
            has_label = true;
            of_label = load_one<T>(logits, label);
        }
        float before = own_largest;
        UNROLL for (int i = 0; i < PACK; i++) {
            if (i < count && x[i] > own_largest) {
                own_largest = x[i];
                own_best = column + i;
            }
        }
        float of_pack = 0;
        UNROLL for (int i = 0; i < PACK; i++) of_pack += i < count ? exponential(x[i] - own_largest) : 0;
        own_total = own_total * exponential(before - own_largest) + of_pack;
    });
    float largest = over_block<Larger>(own_largest);
    float total = over_block(own_total * exponential(own_largest - largest));
    if (has_label) a.losses[blockIdx.x] = logf(total) + (largest - of_label);
    if (a.predictions) {
        int best = over_block<Smaller>(own_largest == largest ? own_best : INT_MAX);
        if (threadIdx.x == 0) a.predictions[blockIdx.x] = best;
    }
    if (!a.weights) return;
    float weight = a.weights[blockIdx.x], share = weight / total;
    along_logits(logits, a.vocabulary, [&](int column, int count) {
        const Pack<T> x = load<T>(logits, column, count);
        Floats d;
        UNROLL for (int i = 0; i < PACK; i++) {
            d[i] = share * exponential(x[i] - largest) - (column + i == label ? weight : 0);
        }
        store<T>(logits, column, count, d);
    });
}

void cross_entropy(const CrossEntropyArgs *arguments, Stream *stream) {
    CrossEntropyArgs a = *arguments;
    if (!a.stride) a.stride = a.vocabulary;
    launch("cross_entropy", TYPED(cross_entropy_kernel, a.type), block_each(a.rows, a.vocabulary), stream, a);
}

} // namespace gpu
