/* What follows from the shapes of a pack's pictures. A view is the tiles that attend to each other in the tower: a
 * single one, or all of a picture that is seen whole. N is the tower's rows, tiles * R. */
#pragma once
#include "base/memory.h"
#include "model/options.h"
#include "model/parameters.h"

#define TAKE_ARRAY(arena, type, count) ((type *)arena_take(arena, FOR_ACTIVATIONS, (count) * sizeof(type)))

static inline bool sees_whole(const Parameters *p) { return p->config->image.tiling == TILING_WHOLE; }

/* In tiles, of the view that this tile is part of. */
static inline int64_t view_size(const Pack *content, int64_t tile) {
    return content->grids ? tiles_in(content->grids[tile]) : 1;
}

enum { CORNERS = 4 }; /* of the position table, between which a patch lies */

typedef struct {
    int32_t *along[AXES]; /* (rows); NULL for an axis that the rows lack */
} Coordinates;

/* Whole views that pass a layer of the tower together. */
typedef struct {
    int32_t first_tile, tiles;
    int32_t first_start, views, largest; /* its place in view_starts; the last is in tiles */
} ViewChunk;

/* The arguments of move_rows, each (N * CORNERS). */
typedef struct {
    int32_t *to, *from;
    float *weights;
} WeightedRows;

/* Part of a PackInput. */
typedef struct {
    ViewChunk *chunks;    /* only the host reads these */
    int32_t *view_starts; /* for each chunk (views + 1) rows, from 0 */

    /* Only for pictures that are seen whole */
    Coordinates of_text, of_patches;     /* (T) and (N) */
    WeightedRows interpolation, reverse; /* from the position table to the patches; back, if the table is trained */
} ViewInput;

ViewInput views_lay_out(const Parameters *parameters, const ModelOptions *options, Arena *arena);

/* Returns the number of chunks. */
int64_t views_divide(const ViewInput *input, const Pack *content, TileShape tile, const ModelOptions *options);
/* These two are only for pictures that are seen whole. The first takes one sequence, and its tiles among the pack's. */
void views_place_text(const ViewInput *input, Range rows, const TileGrid *grids, const int32_t *tile_rows, Range tiles);
void views_place_patches(const ViewInput *input, const Pack *content, const Parameters *parameters);
