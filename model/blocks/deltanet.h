/* Gated DeltaNet, which takes attention's place in a layer, at a cost that is linear in the length:
 *
 *     q, k, v = convolution(qkv(x))          each head of q and k is normalised
 *     y = out(RMSNorm(delta_rule(q, k, v, gates(x))) ⊙ SiLU(z(x)))
 *
 * It has three steps. The first and the last take each row alone, and the middle one takes each key head alone.
 * If ranks divide the heads, the middle step finds all rows of its own heads in the same arrays. */
#pragma once
#include "model/blocks/attention.h"

typedef struct {
    const DeltaNetConfig *config;
    Projection qkv, gates, z, out;
    Param convolution, a_log, dt_bias;
    Norm norm;

    /* Saved */
    void *projected, *convolved; /* (rows, qkv.out) */
    void *gate_logits;           /* (rows, gates.out) */
    void *mixed, *z_logits;      /* (rows, z.out) the delta rule's output, and its gate */
    void *mixers, *states, *updates;
    float *log_decays; /* these four are as in DeltaRuleArgs */

    /* Scratch */
    void *gated; /* (rows, z.out) the input of `out`. Backward replaces it by the gradient of z_logits. */
    void *d_mixed, *d_convolved, *d_gate_logits, *d_projected, *d_states;
    float *d_scratch;
} DeltaNet;

/* The scope is the block's own module. */
DeltaNet deltanet_declare(Scope scope, const DeltaNetConfig *config, const DeltaNetNames *names, int64_t width,
                          double epsilon);
void deltanet_lay_out_saved(DeltaNet *d, const ModelOptions *options, Allocator saved);
void deltanet_lay_out_scratch(DeltaNet *d, const ModelOptions *options, Allocator scratch);

void deltanet_project_inputs(const Pass *p, const DeltaNet *d, Rows rows, const void *x);
/* Backward needs the latest of these to have been `for_backward`. */
void deltanet_mix(const Pass *p, const DeltaNet *d, Sequences sequences, bool for_backward);
void deltanet_project_output(const Pass *p, const DeltaNet *d, Rows rows, void *y);

void deltanet_project_output_backward(const Pass *p, const DeltaNet *d, Rows rows, const void *d_y);
void deltanet_mix_backward(const Pass *p, const DeltaNet *d, Sequences sequences);
void deltanet_project_inputs_backward(const Pass *p, const DeltaNet *d, Rows rows, void *d_x, const void *x);

/* What goes into the middle step and what comes out of it, or their gradients. */
Crossing deltanet_inputs(const Pass *p, const DeltaNet *d, bool gradients);
Crossing deltanet_outputs(const Pass *p, const DeltaNet *d, bool gradients);
