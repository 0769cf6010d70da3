/* How a model is run: everything that decides its arrays and its stages, besides its parameters. */
#pragma once
#include "base/batch.h"
#include "base/number.h"
#include "kernels/kernels.h"
#include "model/config.h"

typedef struct {
    Type type;
    Capacity capacity; /* of a pack. The blocks see that of one rank's share, which model_create() works out, */
    Capacity whole;    /* and find the pack's here. */
    int32_t image_token;
    float mean[3], std[3];   /* of pixels */
    bool transposed_shuffle; /* ps_version v1 */
    double drop_path_rate, aux_loss_coef;
    double length_power; /* a label's weight is its sample's label count to the minus this */

    bool pairs; /* every sample is a preference pair, and has this loss */
    PairLoss pair_loss;
    bool scores_first; /* a step's packs all run forward, with its random draws, before the step itself */

    bool training;                       /* false: there is no backward, and nothing is kept for one */
    int64_t recompute_layers;            /* the lowest so many of the tower and of the decoder keep only their input */
    int64_t kept_attention_layers;       /* the decoder's lowest so many also keep the attention kernel's output */
    int64_t chunk_rows;                  /* bounds the scratch of the tower, the MLPs, the experts and the head */
    bool one_expert_window;              /* but the experts take all of a pack's pairs at once */
    bool cudnn_workspace;                /* attention has room for cuDNN's backward */
    int packs_per_step, packs_in_flight; /* pack i of a step uses the activations i % packs_in_flight */
    int ep_size, ep_rank;                /* the ranks that divide the experts, and which of them this is */
    int expert_slices;                   /* if they are several, a pack's rows travel to them in so many parts */
    int sp_size, sp_rank;                /* the ranks that divide a pack's rows, and which of them this is */
    bool on_gpu;
    bool debug;
} ModelOptions;

static inline int sequences_per_sample(const ModelOptions *o) { return o->pairs ? PAIR : 1; }

/* Of a pack with so many rows, those of one sequence-parallel rank. The last ranks may have none. */
static inline Range rows_of_member(const ModelOptions *o, int64_t rows, int member) {
    int64_t each = ceil_div(rows, o->sp_size);
    return (Range){min64(member * each, rows), min64((member + 1) * each, rows)};
}

/* Tiles pass the tower and the connector so many at a time, at most. Those that see each other pass together. */
static inline int64_t tiles_per_chunk(const ModelOptions *o, TileShape tile) {
    return min64(max64(ceil_div(o->chunk_rows, max64(tile.rows, 1)), o->capacity.largest_view), o->capacity.tiles);
}

/* Of so many rows, those that pass a gated MLP or the experts at a time. */
static inline int64_t rows_per_window(const ModelOptions *o, int64_t rows) {
    return max64(min64(2 * o->chunk_rows, rows), 1);
}
