/* A pack: whole samples laid end to end, with no padding. data/ makes it and model/ consumes it. It may be empty. */
#pragma once
#include <stdint.h>

enum { NO_LABEL = -100 };

typedef enum { CHOSEN, REJECTED, PAIR } Preferred; /* the two conversations of a preference pair */

/* A pair is one sample: the rows of its chosen conversation, and then those of its rejected one. If the first shows all
 * of the sample's tiles, then any image slots of the second show those same tiles again. */
typedef struct {
    int64_t id; /* its place in the dataset, repeats counted; keys its random draws */
    int32_t rows, tiles;
    int32_t chosen_rows;   /* 0 unless it is a pair */
    float reference[PAIR]; /* the log-probability of each answer under the reference model */
} PackedSample;

/* A sequence is the rows that attend to each other: a sample's, or one conversation's of a pair. */
static inline int sequences_in(PackedSample sample) { return sample.chosen_rows ? PAIR : 1; }
static inline int32_t sequence_rows(PackedSample sample, int sequence) {
    if (!sample.chosen_rows) return sample.rows;
    return sequence == CHOSEN ? sample.chosen_rows : sample.rows - sample.chosen_rows;
}

typedef struct {
    int32_t columns, rows;
} TileGrid;

static inline int64_t tiles_in(TileGrid grid) { return (int64_t)grid.columns * grid.rows; }

typedef struct {
    int32_t n_samples, rows, tiles;
    PackedSample *samples;
    int32_t *tokens; /* (rows) */
    int32_t *labels; /* (rows) not shifted: the token itself, or NO_LABEL */
    uint8_t *pixels; /* (tiles, size, size, 3) in the order of the image slots among the tokens */
    /* (tiles) the grid of the picture that each tile is part of. Only for TILING_WHOLE, and otherwise NULL. */
    TileGrid *grids;
    /* If this is set the pixels are not read, and the vision tower does not run: tile i takes its output for tile
     * kept_tiles[i] of the pack before. They must increase. Only for a forward pass over one pack at a time. */
    const int32_t *kept_tiles;
} Pack;

/* The most that any pack of a job holds. */
typedef struct {
    int64_t rows, tiles, samples;
    int64_t longest;      /* rows of one sequence */
    int64_t largest_view; /* tiles that attend to each other in the vision tower; 0 stands for 1 */
} Capacity;
