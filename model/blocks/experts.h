/* A layer's experts, or this rank's share of them:
 *
 *     y += Σ over the row's choices of down(weight * SiLU(gate(x)) ⊙ up(x))
 *
 * The (row, choice) pairs are sorted by expert once, and go through in windows of that order. A window then holds few
 * experts with many rows each. The choice's weight is applied before `down`, so that backward never needs an expert's
 * output. */
#pragma once
#include "model/blocks/gated_mlp.h"

typedef struct {
    const MoeConfig *config;
    GatedMlp mlp; /* its projections are grouped: one matrix for each expert */

    /* Scratch */
    int32_t *offsets, *pair_at, *place_of; /* as in Routes */
    void *sorted, *d_sorted;               /* (window, H) */
    float *sums;                           /* (T, H) y between windows; NULL if y itself rounds no more often */
} Experts;

/* The rows that come to the experts: one pack's, or under expert parallelism a slice of every rank's in the group. */
typedef struct {
    int64_t count;
    const Choice *choices; /* (count, top_k) */
    const uint64_t *keys;  /* for dropout, or NULL */
    void *x, *y, *d_x, *d_y;
    float *d_choices; /* (count, top_k) */
} ExpertRows;

/* The most (row, choice) pairs that can come at once. */
static inline int64_t most_pairs(const ModelOptions *o, const MoeConfig *c) {
    if (o->ep_size == 1) return o->capacity.rows * c->top_k;
    return o->ep_size * ceil_div(o->capacity.rows, o->expert_slices) * c->top_k;
}

/* How many of those go through the experts at a time. */
static inline int64_t pairs_per_window(const ModelOptions *o, const MoeConfig *c) {
    return o->one_expert_window ? max64(most_pairs(o, c), 1) : rows_per_window(o, most_pairs(o, c));
}

void experts_lay_out_scratch(Experts *experts, const ModelOptions *options, Allocator scratch);

void experts_forward(const Pass *p, const Experts *experts, ExpertRows rows);
/* Of d_choices it writes only the pairs that chose one of this rank's experts. */
void experts_backward(const Pass *p, const Experts *experts, ExpertRows rows);
