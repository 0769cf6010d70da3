/* Self-attention, for the decoder and for the tower:
 *
 *     q, k, v = qkv(x)
 *     y = out(attention(rope(norm(q)), rope(norm(k)), v))          the norms and RoPE as the config asks
 *
 * With a gate, which comes beside q, the attention's result is multiplied by its sigmoid before `out`.
 * It has three steps. The first and the last take each row alone, and the middle one takes each head alone. */
#pragma once
#include "model/blocks/norm.h"
#include "model/blocks/sequence.h"

/* Rows that lie end to end as sequences. A row attends only within its own. */
typedef struct {
    Rows rows;
    const int32_t *starts; /* (count + 1) */
    int64_t count, longest;
    const Interval *intervals; /* (rows) or NULL, as the kernel takes them */
    const int32_t *positions;  /* (rows), for RoPE */
    const float *cos_sin;      /* its table */
} Sequences;

typedef struct {
    const AttentionConfig *config;
    int64_t q_width, kv_width; /* heads * head_dim, and kv_heads * head_dim */
    int members;               /* the ranks that divide its heads; 1 in the tower */
    Projection qkv, out;
    Norm q_norm, k_norm;

    /* Saved */
    void *projected; /* (rows, qkv.out) q, k and v. With a gate, each head of q is followed by its own. */
    void *gated;     /* (rows, q_width) the input of `out`, if there is a gate */
    void *qk;        /* q and k after the norms and RoPE; `projected` itself if there are neither */

    /* The kernel's output. It is saved too, and for its size it costs the most to recompute. */
    void *attended; /* (rows, q_width) */
    float *lse;     /* (heads, rows) the log of each softmax's sum */

    /* Scratch, for backward */
    void *d_attended, *d_projected;
    void *d_q; /* rows as far apart as in d_projected, which it is unless gates lie between the heads there */
    float *d_lse;
    void *workspace; /* cuDNN's, or NULL */
    int64_t workspace_bytes;
    Sequences most; /* the sizes of the kernel's largest call */

    /* If ranks divide the heads, the kernel's arrays have all rows of this rank's. Its q, k and v replace `qk`, and its
     * result's gradient replaces d_attended. */
    void *own_attended, *d_own_qkv;
} Attention;

Attention attention_declare(const Scope *scope, const AttentionConfig *config, const AttentionNames *names,
                            int64_t width, double epsilon);
void attention_lay_out_saved(Attention *a, int64_t rows, Allocator saved);
void attention_lay_out_output(Attention *a, int64_t rows, Allocator saved); /* the kernel's */
void attention_lay_out_scratch(Attention *a, int64_t rows, Allocator scratch);
void attention_lay_out_workspace(Attention *a, int64_t rows, int64_t longest, bool wanted, Allocator scratch);
AttentionArgs attention_largest_call(const Attention *a); /* in bf16 */

void attention_forward(const Pass *p, const Attention *a, Sequences sequences, void *y, const void *x);
/* d_x may be d_y. */
void attention_backward(const Pass *p, const Attention *a, Sequences sequences, void *d_x, const void *d_y,
                        const void *x);

/* The same, step by step. */
void attention_project_inputs(const Pass *p, const Attention *a, Sequences sequences, const void *x);
void attention_mix(const Pass *p, const Attention *a, Sequences sequences);
void attention_project_output(const Pass *p, const Attention *a, Rows rows, void *y);
void attention_project_output_backward(const Pass *p, const Attention *a, Rows rows, const void *d_y);
void attention_mix_backward(const Pass *p, const Attention *a, Sequences sequences);
void attention_project_inputs_backward(const Pass *p, const Attention *a, Sequences sequences, void *d_x,
                                       const void *x);

/* What goes into the middle step and what comes out of it, or their gradients. */
Crossing attention_inputs(const Pass *p, const Attention *a, bool gradients);
Crossing attention_outputs(const Attention *a, bool gradients);
