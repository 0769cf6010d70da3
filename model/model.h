/* The model as a list of stages, forward and backward. It knows no rank: whoever runs a stage hands it the weights to
 * read and the gradients to add to, and does the exchanges that the outline asks for between stages. */
#pragma once
#include "kernels/pair_loss.h"
#include "model/network.h"

typedef struct Model Model;

/* The network's parameters are borrowed. */
Model *model_create(const Network *network, const ModelOptions *options);
void model_destroy(Model *model);
const Outline *model_outline(const Model *model, bool training);

/* Cuts every array from the arenas, or measures them. */
void model_lay_out(Model *model, Arena *device, Arena *pinned);
const Network *model_network(const Model *model, int pack); /* with that pack's arrays */
void *model_channel(const Model *model, int channel);

/* The calls that a GPU's fast kernels must be planned for, of a model that is measured and not yet real. */
typedef struct {
    LinearArgs experts[2]; /* if there are any */
    Routes routes;
    AttentionArgs attentions[2]; /* the decoder's and the tower's */
    int n_attentions;
} LargestCalls;

LargestCalls model_largest_calls(const Model *model);

/* Uploads the constant tables, once the arrays are real. */
void model_start(Model *model, const Backend *backend, Stream *stream);

/* Takes a pack for place `pack` of the step, just before the stage that takes packs runs on it. `key` draws its drop
 * path and dropout. */
void model_take_pack(Model *model, int pack, const Pack *content, bool training, uint64_t key);
/* For the stages that follow, and their results. */
void model_set_pair_loss(Model *model, PairLoss loss);
/* Both arrays are indexed by buffer. Of an experts' buffer they hold this rank's experts. */
void model_run(Model *model, bool training, int stage, int pack, const void *const *weights, float *const *gradients);
/* For fault injection: the pack just taken, which must have a label among this rank's rows, will compute NaN. */
bool model_has_labels(const Model *model, int pack);
void model_spoil_pack(Model *model, int pack);
/* In debug mode: the first stage and tensor that was not finite, or NULL. */
const char *model_first_nonfinite(const Model *model);

typedef struct {
    double loss, aux_loss, weight; /* sums over labels or pairs; dividing by the step's weight normalises them */
    double expert_load;            /* the busiest expert's rows over the mean's, averaged over layers */
    double flops;                  /* of the model's own arithmetic, without recomputation */
    int64_t rows, samples;
    /* Only in evaluation: the labels, those that are the model's first choice, and the samples whose labels all are. Of
     * a pair, only the chosen answer counts. */
    int64_t labels, correct_labels, exact_samples;
    bool finite; /* the loss, and the gradient that reached the lowest layer */
} PackResult;

/* These read a pack of the step, once the stream has drained. Ranks that share a pack each get the results of all of
 * it, but for `finite`. */
PackResult model_result(const Model *model, int pack);
const PackedSample *model_sample(const Model *model, int pack, int sample, double *loss);
PairOutcome model_pair(const Model *model, int pack, int pair, PairScore *score);
const float *model_expert_rows(const Model *model, int pack, int layer); /* (experts) how many rows chose each */
const int32_t *model_predictions(const Model *model, int pack); /* (labels) the likeliest token; only in evaluation */
