/* Everything that lockstep asks of a device: one table, which kernels/cpu and kernels/cuda each fill.
 *
 * Rules for every kernel:
 *   - Its arguments are one struct, which is read before the call returns. A backward kernel takes its forward's struct
 *     with the d_ fields set too.
 *   - Pointers are device pointers. `void *` tensors hold `type`, fp32 or bf16. Arithmetic and sums are in fp32.
 *   - Arrays are row-major. A stride is the distance between rows, in elements; 0 means the row's width.
 *   - Any size is valid, zero included, and no alignment beyond the element's is promised.
 *   - Parameter gradients are fp32 and are added to; NULL skips one. Other outputs are overwritten unless noted.
 *   - Sums have a fixed order, so results repeat bit for bit, with any number of threads. A NaN is never hidden, and
 *     never leads to an index out of range.
 *   - It may return before the stream has run it, and takes no memory that grows with the rows. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "base/number.h"
#include "base/text.h"

typedef struct Stream Stream; /* work on one stream runs in order; on the CPU, at once */
typedef struct Event Event;

/* out[i] = (accumulate ? out[i] : 0) + part 0 [i] + part 1 [i] + ..., in that order. With one part it is a cast. */
typedef struct {
    Type out_type, in_type;
    void *out;      /* (count) */
    const void *in; /* (parts, count), rows `stride` apart */
    int64_t count, parts, stride;
    bool accumulate;
} SumArgs;

/* Takes a piece of each part of a gradient out of its slot, for sending: out = in, and then in = 0. */
typedef struct {
    Type type;
    void *out; /* (parts, count) */
    float *in; /* (parts, count), rows `stride` apart */
    int64_t count, parts, stride;
} TakePartsArgs;

/* out[c] += the sum over r of x[r, c]. */
typedef struct {
    Type type;
    float *out;    /* (width) */
    const void *x; /* (rows, width) */
    int64_t rows, width, stride;
} ColumnSumsArgs;

/* *out += the sum of x², to double precision's range; not finite if any x is not. */
typedef struct {
    Type type;
    double *out;
    const void *x; /* (count) */
    int64_t count;
} SumSquaresArgs;

/* Row to[i] of out becomes (accumulate ? itself : 0) + weights[i] * row from[i] of in. Equal targets must be neighbours
 * in `to`; their rows are added in order. This one kernel is the embedding, its gradient, the splice, the pixel
 * shuffle, interpolation and a copy of some columns. */
typedef struct {
    Type out_type, in_type;
    void *out;                /* (any, width) */
    const void *in;           /* (any, width) */
    const int32_t *to, *from; /* (count); NULL stands for 0, 1, 2, ... */
    const float *weights;     /* (count); NULL stands for ones */
    int64_t count, width, out_stride, in_stride;
    bool accumulate;
} MoveRowsArgs;

/* Bytes to normalised patches: (pixel / 255 - mean) / std, each operation rounded to fp32.
 * size / patch rounds down: the pixels beyond the last whole patch are not used. */
typedef struct {
    Type type;
    void *out;             /* (tiles, size/patch, size/patch, 3, frames, patch, patch) */
    const uint8_t *pixels; /* (tiles, size, size, 3) */
    int64_t tiles, size, patch;
    int64_t frames; /* a tower that also takes videos sees a picture as so many equal frames; at least 1 */
    float mean[3], std[3];
} PatchesArgs;

/* One of a row's choices. A pair is its index, row * k + choice. */
typedef struct {
    int32_t expert; /* negative in a row that holds no token */
    float weight;
} Choice;

/* The pairs that chose experts first_expert .. first_expert + experts - 1, in a stable order by expert: sort_routes
 * fills the three arrays, and the host never reads them.
 * Other kernels work on a window of that order, sorted places first .. first + rows - 1, where `rows` is the kernel's
 * own argument and row 0 of its tensors is place `first`. Places from offsets[experts] on hold no pair: those rows are
 * neither read nor written. */
typedef struct {
    const Choice *choices; /* (tokens, k) */
    int32_t *offsets;      /* (experts + 1) the first place of each expert */
    int32_t *pair_at;      /* (tokens * k) place -> pair */
    int32_t *place_of;     /* (tokens * k) pair -> place, or -1 if its expert is not among these */
    int64_t tokens, k, first_expert, experts;
    int64_t first;
} Routes;

/* linear:             y         = (accumulate ? y : 0)   + scale * x weightᵀ + bias
 * linear_input_grad:  d_x       = (accumulate ? d_x : 0) + scale * d_y weight
 * linear_weight_grad: d_weight += scale * d_yᵀ x
 * With both a bias and accumulate, a GPU may round y twice.
 * With routes the product is grouped: a row uses the matrix of its expert, and there is no bias. */
typedef struct {
    Type type;
    void *y, *d_x;
    const void *x, *d_y; /* x and d_x are (rows, in); y and d_y are (rows, out) */
    const void *weight;  /* (out, in) */
    const void *bias;    /* (out) or NULL */
    float *d_weight;     /* (out, in) */
    int64_t rows, in, out, x_stride, y_stride;
    float scale;
    bool accumulate;
    const Routes *routes;  /* a host pointer, or NULL */
    int64_t expert_stride; /* from one expert's weight, or d_weight, to the next */
} LinearArgs;

/* residual:          sum = x + keep * scale ⊙ branch
 * residual_backward: d_branch = keep * scale ⊙ d_sum, and d_scale += the column sums of keep * branch ⊙ d_sum */
typedef struct {
    Type type;
    void *sum, *d_branch;           /* (rows, width); sum may be x */
    const void *x, *branch, *d_sum; /* (rows, width) */
    const void *scale;              /* (width), or NULL for ones */
    const float *keep;              /* (rows / rows_per_keep), or NULL for ones: drop path */
    float *d_scale;
    int64_t rows, width, rows_per_keep;
} ResidualArgs;

/* norm:          y = LayerNorm(x) or RMSNorm(x)
 * norm_backward: d_x = (accumulate ? d_x : 0) + the gradient, with the statistics computed again from x */
typedef struct {
    Type type;
    void *y, *d_x;             /* d_x may be d_y when not accumulating */
    const void *x, *d_y;       /* all four are (rows, width), with rows `stride` apart */
    const void *weight, *bias; /* (width); bias is NULL for RMSNorm */
    float *d_weight, *d_bias;
    int64_t rows, width, stride;
    float epsilon;
    float weight_offset; /* is added to each weight: 1 for a norm that multiplies by 1 + w */
    bool rms, accumulate;
    const ResidualArgs *first; /* forward only; a host pointer or NULL. Runs fused before the norm: x is its sum,
                              and y may be its branch. */
} NormArgs;

/* rope:          qk = RoPE(RMSNorm of each q and k head of qkv). Of a head's first rotary_dim elements, j turns with
 *                j + rotary_dim / 2.
 * rope_backward: turns the q and k columns of d_qkv, in place, from the gradient of qk into that of qkv. */
typedef struct {
    Type type;
    void *qk;        /* (rows, (heads + kv_heads) * head_dim) */
    const void *qkv; /* (rows, (heads + 2 kv_heads) * head_dim), and the gates if `gated` */
    void *d_qkv;     /* like qkv */
    const void *d_q; /* if `gated`, the gradient of q comes from here: (rows, heads, head_dim), with qkv's stride */
    const void *q_weight, *k_weight; /* (head_dim); both NULL for no norm */
    float *d_q_weight, *d_k_weight;
    const int32_t *positions; /* (rows); NULL stands for 0, 1, 2, ... */
    const float *cos_sin;     /* (any position, 2, rotary_dim / 2): cosines, then sines */
    int64_t rows, heads, kv_heads, head_dim, rotary_dim;
    float epsilon, weight_offset; /* as for norm */
    bool gated; /* in qkv each head of q is followed by its gate, of the same size, which is left alone */
} RopeArgs;

/* Rows first .. end - 1 of a sequence, counted from its start. */
typedef struct {
    int32_t first, end;
} Interval;

/* out = softmax(scale * q kᵀ) v within each sequence. The scores are never stored whole.
 * A query sees all of its sequence, or if `causal` the keys up to its own, unless `intervals` says otherwise. Blocks of
 * keys that a block of queries does not see cost nothing. */
typedef struct {
    Type type;
    void *out;             /* (rows, heads, head_dim); an input of backward */
    float *lse;            /* (heads, rows) written by forward and read by backward, in the back end's own units */
    const void *q, *k, *v; /* (rows, heads, head_dim), and (rows, kv_heads, head_dim) twice */
    const void *d_out;     /* like out */
    void *d_q, *d_k, *d_v; /* rows d_stride apart */
    float *d_scratch;      /* (heads, rows) */
    const int32_t *starts; /* (sequences + 1), from 0 to rows */
    /* (rows) or NULL: the keys that each query sees. They include its own, and along a sequence neither edge falls. */
    const Interval *intervals;
    int64_t rows, sequences, longest, heads, kv_heads, head_dim;
    int64_t qk_stride, v_stride, d_stride; /* never 0 */
    float scale;                           /* above 0 */
    bool causal;
    void *workspace; /* or NULL: cudnn_workspace_bytes, without which backward is the portable kernel */
    int64_t workspace_bytes;
} AttentionArgs;

/* A plan of cuDNN's has a fixed number of sequences. A pack with more has short ones, whose attention costs little. */
enum { CUDNN_SEQUENCES = 64 };

static inline int64_t cudnn_rows(const AttentionArgs *a) { return ceil_div(a->rows, 128) * 128; }

/* For backward: the three gradients in bf16, their sums for each query head in fp32, a number for each row and head,
 * and counters for each block of rows. It is 0 for heads whose workspace would grow with sequences times the longest.
 */
static inline int64_t cudnn_workspace_bytes(const AttentionArgs *a) {
    int64_t of_row = (2 * (a->heads + 2 * a->kv_heads) + 12 * a->heads) * a->head_dim + 4 * a->heads;
    int64_t counters = 8 * a->sequences * a->heads * ceil_div(a->longest, 64);
    return a->head_dim % 16 ? 0 : cudnn_rows(a) * of_row + counters + (1 << 20);
}

/* gate:          y = x ⊙ sigmoid(gate), or ⊙ SiLU(gate). With a weight, each head of x first passes RMSNorm.
 * gate_backward: writes d_x and d_gate */
typedef struct {
    Type type;
    void *y, *d_x;       /* d_x may be d_y */
    const void *x, *d_y; /* all four are (rows, heads, head_dim) */
    const void *gate;    /* likewise, with the two strides */
    void *d_gate;        /* like gate */
    const void *weight;  /* (head_dim), or NULL for no norm */
    float *d_weight;
    int64_t rows, heads, head_dim;
    int64_t gate_stride, gate_head_stride; /* never 0 */
    float epsilon;
    bool silu;
} GateArgs;

enum {
    TAPS = 4,                  /* of the convolution */
    DELTA_CHUNK = 64,          /* the delta rule takes so many rows of a sequence at once */
    CUDA_DELTA_HEAD_DIM = 128, /* the one size that CUDA takes in these two, and in a gate's norm */
};
#define L2_EPSILON 1e-6f

/* y[t] = SiLU(the sum over j of weight[:, j] ⊙ x[t - (TAPS - 1) + j]), where x is 0 before its sequence's start.
 * With a length, each head of y is then multiplied by length / sqrt(its sum of squares + L2_EPSILON). */
typedef struct {
    Type type;
    void *y, *d_x;
    const void *x, *d_y; /* all four are (rows, heads, head_dim), with rows `stride` apart */
    const void *weight;  /* (heads * head_dim, TAPS) */
    float *d_weight;
    const int32_t *starts; /* (sequences + 1), from 0 to rows */
    int64_t rows, sequences, heads, head_dim;
    int64_t stride; /* never 0 */
    float length;   /* or 0 */
} ConvolutionArgs;

/* The gated delta rule. Each head has a state S of (head_dim, head_dim), which is 0 at a sequence's start. For each
 * row, S *= exp(-exp(a_log) softplus(a + dt_bias));    S += kᵀ sigmoid(b) (v - k S);    out = q S Neighbouring heads
 * share a key head's q and k. A NaN may reach the earlier rows of its chunk too. */
typedef struct {
    Type type;
    void *out;                   /* (rows, heads, head_dim) */
    const void *qkv;             /* (rows, 2 key_heads + heads, head_dim) */
    const void *gates;           /* (rows, 2, heads): b, then a */
    const void *a_log, *dt_bias; /* (heads) */
    const void *d_out;           /* like out */
    void *d_qkv, *d_gates;       /* like qkv and gates */
    float *d_a_log, *d_dt_bias;
    const int32_t *starts; /* (sequences + 1), from 0 to rows */
    int64_t rows, sequences, key_heads, heads, head_dim;

    /* What these hold is the back end's own affair. They are aligned to 8 bytes. Forward leaves them for backward: */
    void *mixers;      /* (rows, heads, 2, DELTA_CHUNK) */
    float *log_decays; /* (heads, rows) */
    void *states;      /* (delta_states) those between two chunks; NULL if no backward follows */
    void *updates;     /* like out; likewise */
    /* and backward's scratch is */
    void *d_states;   /* like states */
    float *d_scratch; /* like gates */
} DeltaRuleArgs;

/* The state before row r is number r / DELTA_CHUNK - 1, however many sequences there are. */
static inline int64_t delta_states(int64_t rows, int64_t heads, int64_t head_dim) {
    return rows / DELTA_CHUNK * heads * head_dim * head_dim;
}

/* gelu:          y = GELU(z) with z = x + bias. That is z (1 + erf(z / √2)) / 2, or in the tanh form
 *                z (1 + tanh(√(2/π) (z + 0.044715 z³))) / 2.
 * gelu_backward: turns d, in place, from the gradient of y into that of x, and adds its column sums to d_bias */
typedef struct {
    Type type;
    void *y, *d;      /* (rows, width) */
    const void *x;    /* (rows, width) */
    const void *bias; /* (width) */
    float *d_bias;
    int64_t rows, width;
    bool tanh_form; /* transformers' gelu_pytorch_tanh and gelu_new */
} GeluArgs;

/* swiglu:          y = w * SiLU(gate) ⊙ up, where w is the weight of the row's choice, or the sigmoid of the row's
 *                  logit, or 1 with neither routes nor logits
 * swiglu_backward: writes d_gate_up, and d_choices of the window's pairs or d_logits */
typedef struct {
    Type type;
    void *y;             /* (rows, width) */
    const void *gate_up; /* (rows, 2, width) */
    const void *d_y;     /* like y */
    void *d_gate_up;     /* like gate_up, and may be it */
    float *d_choices;    /* (tokens, k) the gradient of each pair's weight */
    const void *logits;  /* (rows) or NULL */
    void *d_logits;      /* like logits, and may be it */
    int64_t rows, width;
    bool tanh_gelu; /* in place of SiLU */
    const Routes *routes;
} SwigluArgs;

/* route:          p = softmax(logits); a row chooses its k largest, largest first and the lower expert on a tie.
 *                 If `load` is set, load[0, e] becomes how often e was chosen and load[1, e] the sum of p[e].
 * route_backward: d_logits from d_choices and, if `load` is set, from a gradient of balance * load[0, e] on each p[e].
 */
typedef struct {
    Type type;
    Choice *choices;        /* (rows, k); an input of backward */
    const void *logits;     /* (rows, experts) */
    void *d_logits;         /* like logits, and may be it */
    const float *d_choices; /* (rows, k) */
    float *load;            /* (2, experts) or NULL */
    int64_t rows, experts, k;
    float balance;
    bool normalize; /* a row's weights are divided by their sum */
} RouteArgs;

/* permute:   each row of sorted becomes its pair's row of tokens.
 * unpermute: each row of tokens gains the rows of sorted that are its pairs, in order of choice. */
typedef struct {
    Type type;
    void *tokens; /* (routes->tokens, width) */
    void *sorted; /* (rows, width) */
    int64_t rows, width;
    const Routes *routes;
    bool wide_tokens; /* unpermute only: tokens is fp32, whatever the type */
} PermuteArgs;

/* out = (accumulate ? out : 0) + (kept ? x / (1 - rate) : 0). Column c of a row is kept if
 * random_uniform(random_key(the row's key, salt), c) >= rate. With routes, the key is that of the pair's token. */
typedef struct {
    Type type;
    void *out;            /* (rows, width) */
    const void *x;        /* (rows, width) */
    const uint64_t *keys; /* (rows), or (routes->tokens) */
    uint64_t salt;
    int64_t rows, width;
    float rate;
    bool accumulate;
    const Routes *routes;
} DropoutArgs;

/* losses[r] = -log softmax(logits[r])[labels[r]]. With weights, logits become the gradient of the sum of weight * loss.
 */
typedef struct {
    Type type;
    float *losses;         /* (rows) */
    void *logits;          /* (rows, vocabulary) */
    const int32_t *labels; /* (rows) */
    const float *weights;  /* (rows) or NULL */
    int64_t rows, vocabulary, stride;
    int32_t *predictions; /* (rows) or NULL: the token with the largest logit, the lowest on a tie. A NaN is passed
                             over, since the row's loss shows it. */
} CrossEntropyArgs;

typedef enum { TERM_SIGMOID, TERM_BCO_PAIR, TERM_HINGE, TERM_IPO, TERM_SFT, TERM_ODDS_RATIO, TERMS } Term;

/* A loss on preference pairs, which pair_loss.h computes. */
typedef struct {
    double weights[TERMS];
    double beta, smoothing, margin;
    bool per_label;           /* an answer's reward is a mean over its labels, and not a sum */
    double mean_reward;       /* BCO's running mean */
    double length_power;      /* in TERM_SFT a label weighs its answer's label count to the minus this, */
    double mean_label_weight; /* and a chosen answer's labels weigh so much together, on average over the step */
} PairLoss;

/* weights[i] = the derivative by losses[i] of its pair's loss. An answer's log-probability is minus the sum of its
 * labels' losses. This kernel's arithmetic is in double precision. */
typedef struct {
    float *weights;             /* (labels) */
    const float *losses;        /* (labels) */
    const int32_t *first_label; /* (2 pairs + 1) of each answer, the chosen one first. None is empty. */
    const float *references;    /* (pairs, 2) */
    int64_t pairs;
    PairLoss loss;
} PairWeightsArgs;

/* With g = gradient * gradient_scale (which holds the clipping):
 *   m = beta1 m + (1 - beta1) g,  v = beta2 v + (1 - beta2) g²
 *   master = master (1 - rate decay) - rate (m / correction1) / (sqrt(v / correction2) + epsilon)
 * Then it zeroes the gradient. */
typedef struct {
    Type type;
    float *master, *m, *v, *gradient; /* (count) */
    void *copy;                       /* (count) the new master as `type`, or NULL */
    int64_t count;
    float rate, decay, epsilon, gradient_scale, correction1, correction2;
    double beta1, beta2; /* 1 - beta loses too many digits in fp32 */
    bool pinned;         /* some of the arrays are in pinned host memory, so the bus sets the pace */
} AdamWArgs;

#define KERNELS(X)                                                                                                     \
    X(sum, SumArgs)                                                                                                    \
    X(take_parts, TakePartsArgs)                                                                                       \
    X(column_sums, ColumnSumsArgs)                                                                                     \
    X(sum_squares, SumSquaresArgs)                                                                                     \
    X(move_rows, MoveRowsArgs)                                                                                         \
    X(patches, PatchesArgs)                                                                                            \
    X(linear, LinearArgs)                                                                                              \
    X(linear_input_grad, LinearArgs)                                                                                   \
    X(linear_weight_grad, LinearArgs)                                                                                  \
    X(residual, ResidualArgs)                                                                                          \
    X(residual_backward, ResidualArgs)                                                                                 \
    X(norm, NormArgs)                                                                                                  \
    X(norm_backward, NormArgs)                                                                                         \
    X(rope, RopeArgs)                                                                                                  \
    X(rope_backward, RopeArgs)                                                                                         \
    X(attention, AttentionArgs)                                                                                        \
    X(attention_backward, AttentionArgs)                                                                               \
    X(gate, GateArgs)                                                                                                  \
    X(gate_backward, GateArgs)                                                                                         \
    X(convolution, ConvolutionArgs)                                                                                    \
    X(convolution_backward, ConvolutionArgs)                                                                           \
    X(delta_rule, DeltaRuleArgs)                                                                                       \
    X(delta_rule_backward, DeltaRuleArgs)                                                                              \
    X(gelu, GeluArgs)                                                                                                  \
    X(gelu_backward, GeluArgs)                                                                                         \
    X(swiglu, SwigluArgs)                                                                                              \
    X(swiglu_backward, SwigluArgs)                                                                                     \
    X(route, RouteArgs)                                                                                                \
    X(route_backward, RouteArgs)                                                                                       \
    X(sort_routes, Routes)                                                                                             \
    X(permute, PermuteArgs)                                                                                            \
    X(unpermute, PermuteArgs)                                                                                          \
    X(dropout, DropoutArgs)                                                                                            \
    X(cross_entropy, CrossEntropyArgs)                                                                                 \
    X(pair_weights, PairWeightsArgs)                                                                                   \
    X(adamw, AdamWArgs)

enum {
    MAX_EXPERTS = 1024,
    MAX_TOP_K = 32,
    MAX_CUDA_HEAD_DIM = 256,
    CUDA_STREAM_BYTES = 48 << 20, /* device memory that each CUDA stream keeps for cuBLASLt and for partial sums */
};

/* Pinned memory is host memory that kernels and asynchronous copies can reach too, at the same address. */
typedef enum { SPACE_DEVICE, SPACE_PINNED } Space;

/* On Hopper, NVIDIA's libraries have fast forms of these bf16 kernels. Ours, the portable ones, stay as the reference,
 * and take every call that a library has no plan for. A set of kinds has a bit for each. */
typedef enum { FAST_EXPERTS, FAST_ATTENTION, FAST_ATTENTION_BACKWARD, FAST_KINDS } FastKind;

typedef struct {
    /* Of the library that has the kind, or 0, with the reason, if there is none or the GPU is no Hopper. */
    int64_t (*version)(FastKind kind, Error *why);
    /* These plan for calls up to the sizes of `largest`, whose tensors are NULL. Either may be refused. */
    bool (*plan_experts)(const LinearArgs *largest, Error *why);
    bool (*plan_attention)(FastKind kind, const AttentionArgs *largest, Error *why);
    /* At first none is used. A call that a library refuses fails the device, unless there is a `refusal` to set. */
    void (*use)(unsigned set, Error *refusal);
} FastKernels;

/* 92900 is 9.29.0. */
static inline Str library_version(int64_t version) {
    return strf("%ld.%ld.%ld", version / 10000, version / 100 % 100, version % 100);
}

typedef struct Backend {
    char name[128];       /* of the device, for people */
    bool on_gpu;          /* streams run behind the host, and device memory is not the host's */
    int64_t memory_bytes; /* in total */
    double peak_flops;    /* dense bf16, by the maker's figure; 0 if unknown */
    int visible_gpus;     /* to this process */
    FastKernels fast;     /* only on a GPU */

    int64_t (*free_bytes)(void);                   /* of the device. For checks: no choice may depend on it. */
    void *(*allocate)(Space space, int64_t bytes); /* aligned to 256 bytes, not zeroed; NULL if there is no room */
    void (*release)(Space space, void *block);
    /* Within and between the two spaces. One side may be ordinary host memory, and then the host may have to wait. */
    void (*copy)(void *to, const void *from, int64_t bytes, Stream *stream);
    void (*fill)(void *to, int byte, int64_t bytes, Stream *stream);

    Stream *(*stream_create)(bool urgent); /* an urgent stream's kernels do not queue behind the other's long ones */
    void (*stream_destroy)(Stream *stream);
    Event *(*event_create)(void);
    void (*event_destroy)(Event *event);
    void (*event_record)(Event *event, Stream *stream);
    void (*event_wait)(Event *event, Stream *stream); /* the stream waits for the event's latest record */
    bool (*event_passed)(Event *event);               /* never blocks; true also if the device has failed */
    /* Stores the value in pinned memory once the stream gets here. Another host thread may be watching it. */
    void (*mark)(volatile int64_t *place, int64_t value, Stream *stream);
    /* Never blocks. False, with the cause, if any call so far has failed; else sets whether the stream has drained. */
    bool (*poll)(Stream *stream, bool *drained, Error *err);
    void (*range)(const char *name); /* begins a named range for a profiler; NULL ends it */

// NOLINTNEXTLINE(bugprone-macro-parentheses): this declares a member
#define DECLARE_KERNEL(name, Arguments) void (*name)(const Arguments *arguments, Stream *stream);
    KERNELS(DECLARE_KERNEL)
#undef DECLARE_KERNEL
} Backend;

/* With threads 0: OMP_NUM_THREADS if set, else this process's cores, shared fairly with the `local_ranks` - 1 other
 * processes on the host if they may use the same ones. */
const Backend *cpu_backend(int threads, int local_ranks);

typedef struct {
    int local_rank, local_ranks; /* choose the GPU */
    bool experts_by_library;     /* one cuBLASLt call an expert, in place of the grouped kernel */
    int spare_sms;               /* cuBLASLt leaves so many of the GPU's multiprocessors to NCCL */
} CudaOptions;

/* False, with the reason, only if there is no NVIDIA driver or it finds no GPU. One that is present may be unusable. */
bool gpu_is_present(Error *err);
/* Loads the CUDA shared object and opens a GPU, or says why it cannot. */
const Backend *cuda_backend(const CudaOptions *options, Error *err);
/* After that, loads the shared object of the NCCL transport, and returns its NcclEntry. One GPU needs neither. */
const void *load_nccl(Error *err);
