/* A pack as the blocks see it. Whatever follows from the tokens alone is worked out on the host, and copied to the
 * device in one piece; the results come back in another. T is the pack's rows.
 *
 * Under sequence parallelism a rank computes a range of the rows, and the pictures that meet it. The arrays of rows,
 * image slots and labels still describe the whole pack, but the rows that they name count from the rank's first. The
 * lookups, the pixels and all that is for the tower are the rank's own. */
#pragma once
#include "base/memory.h"
#include "kernels/kernels.h"
#include "model/views.h"

enum { NO_ROW = -(1 << 30) }; /* it stays below 0 when counted from any rank's first row */

typedef struct {
    void *block; /* holds all of the arrays but the pixels */
    int64_t bytes;
    int32_t *tokens, *positions, *starts; /* (T), (T), (sequences + 1) */
    Interval *intervals[REACHES];         /* (T) the rows that each sees; only in a model that is not plainly causal */
    int32_t *image_rows;                  /* the rows that the tiles' tokens replace */
    int32_t *twin_rows;                   /* only for pairs: the same in the rejected conversation, or NO_ROW */
    int32_t *lookup_rows, *lookup_tokens; /* the rows whose gradient goes to the token table, sorted by token */
    int32_t *label_rows, *labels;         /* the rows that predict a label, and that label */
    int32_t *first_label;                 /* (sequences + 1) */
    float *label_weights;                 /* in the loss; a pair's are worked out on the device */
    float *references;                    /* (pairs, PAIR) */
    float *drop_path;                     /* (tower layers, 2, capacity of tiles) the factor on each branch, or NULL */
    uint64_t *keys, *image_keys, *tower_keys; /* dropout's key for each row; NULL if there is no dropout */
    ViewInput views;
    uint8_t *pixels; /* (tiles, side, side, 3) */
} PackInput;

typedef struct {
    void *block;
    int64_t bytes;
    double *gradient_squares; /* of the residual streams after backward: finite or not */
    float *load;              /* (layers, 2, experts) how often each was chosen, and its summed probability */
    float *total_load;        /* (2, experts) the sum over layers */
    float *losses;            /* (labels) */
    int32_t *predictions;     /* (labels) the likeliest token; only in evaluation */
} PackOutput;

/* The host's side of a pack, which lasts until the step's vote. */
typedef struct {
    PackInput input;
    PackOutput output;
    PackedSample *samples;

    const uint8_t *pixels;     /* to upload */
    const int32_t *kept_tiles; /* as in Pack */
    int64_t all_rows, all_tiles, longest, n_samples, n_sequences, n_labels;
    int64_t first_row, rows, first_tile, tiles, n_lookups; /* this rank's */
    Range own_labels;
    int64_t new_tiles;       /* that pass the tower: its tiles, or none if they are kept */
    int64_t view_chunks;     /* in which they pass it */
    double tile_pairs;       /* of the whole pack, that attend to each other there */
    double weight;           /* of its labels together, or the number of its pairs */
    bool is_causal[REACHES]; /* each row sees just those up to itself, so the intervals are not needed */
    bool has_draws;          /* of drop path and dropout */
    bool training;           /* a backward pass follows */
    bool spoiled;            /* by fault injection */
} HostPack;

/* The host and the device lay these out alike. The pixels are left to the caller. */
PackInput pack_lay_out_input(const Parameters *parameters, const ModelOptions *options, Arena *arena);
PackOutput pack_lay_out_output(const Parameters *parameters, const ModelOptions *options, Arena *arena);

/* Fills in the counts and the input. `key` draws drop path and dropout. */
void pack_prepare(HostPack *pack, const Pack *content, const Parameters *parameters, const ModelOptions *options,
                  bool training, uint64_t key);
/* For pairs: with the device's arrays, the kernel's arguments. With the host's they give the results. */
PairWeightsArgs pack_pairs(const HostPack *pack, const PackInput *input, const PackOutput *output,
                           const ModelOptions *options);
/* Whether the pixels are copied into the input, since they are read after the content is gone. */
static inline bool keeps_pixels(const ModelOptions *o) { return o->on_gpu || o->scores_first; }
/* Of these image slots, the first run whose rows are this rank's; it is empty if there is none. `slot_rows` is the
 * host's image_rows or twin_rows, and may be NULL. */
Range pack_own_slots(const HostPack *pack, const int32_t *slot_rows, Range slots);
/* Which entries of an increasing list of rows, such as label_rows, are within a range. */
Range entries_within(const int32_t *rows, int64_t count, Range range);
