#include "model/views.h"

#include <assert.h>
#include <stdlib.h>

static WeightedRows lay_out_weighted(Arena *arena, int64_t count) {
    WeightedRows rows;
    rows.to = TAKE_ARRAY(arena, int32_t, count);
    rows.from = TAKE_ARRAY(arena, int32_t, count);
    rows.weights = TAKE_ARRAY(arena, float, count);
    return rows;
}

ViewInput views_lay_out(const Parameters *p, const ModelOptions *o, Arena *arena) {
    int64_t tiles = o->capacity.tiles, N = tiles * p->tile.rows;
    int64_t chunks = tiles ? 2 * ceil_div(tiles, tiles_per_chunk(o, p->tile)) : 0; /* two in a row overfill one */
    ViewInput in = {.chunks = TAKE_ARRAY(arena, ViewChunk, chunks)};
    in.view_starts = TAKE_ARRAY(arena, int32_t, tiles + chunks);
    if (!sees_whole(p)) return in;
    for (Axis axis = 0; axis < AXES; axis++) in.of_text.along[axis] = TAKE_ARRAY(arena, int32_t, o->whole.rows);
    in.of_patches.along[AXIS_Y] = TAKE_ARRAY(arena, int32_t, N);
    in.of_patches.along[AXIS_X] = TAKE_ARRAY(arena, int32_t, N);
    in.interpolation = lay_out_weighted(arena, N * CORNERS);
    if (is_trained(p, p->position_table)) in.reverse = lay_out_weighted(arena, N * CORNERS);
    return in;
}

int64_t views_divide(const ViewInput *in, const Pack *content, TileShape tile, const ModelOptions *o) {
    int64_t most = tiles_per_chunk(o, tile), n_chunks = 0, n_starts = 0;
    ViewChunk *chunk = NULL;
    for (int32_t first = 0, view; first < content->tiles; first += view) {
        view = view_size(content, first);
        assert(view <= most);
        if (!chunk || chunk->tiles + view > most) {
            chunk = &in->chunks[n_chunks++];
            *chunk = (ViewChunk){.first_tile = first, .first_start = n_starts};
            in->view_starts[n_starts++] = 0;
        }
        chunk->tiles += view;
        chunk->views++;
        chunk->largest = max64(chunk->largest, view);
        in->view_starts[n_starts++] = chunk->tiles * tile.rows;
    }
    return n_chunks;
}

/* A token of text is a picture of one tile. Each starts at the highest coordinate so far in its sequence, plus one. */
void views_place_text(const ViewInput *in, Range rows, const TileGrid *grids, const int32_t *tile_rows, Range tiles) {
    int32_t *const *along = in->of_text.along;
    int64_t tile = tiles.first;
    for (int32_t start = 0, row = rows.first; row < rows.end;) {
        bool is_picture = tile < tiles.end && tile_rows[tile] == row;
        TileGrid grid = is_picture ? grids[tile] : (TileGrid){1, 1};
        for (int32_t i = 0; i < tiles_in(grid); i++) {
            along[AXIS_TIME][row] = start;
            along[AXIS_Y][row] = start + i / grid.columns;
            along[AXIS_X][row++] = start + i % grid.columns;
        }
        if (is_picture) tile += tiles_in(grid);
        start += max64(grid.rows, grid.columns);
    }
}

/* The two entries along a side of the table that a patch lies between, and their weights. The ends are aligned. */
typedef struct {
    int32_t entry[2];
    double weight[2];
} Between;

static Between between(int64_t patch, int64_t patches, int64_t side) {
    double at = (double)(patch * (side - 1)) / (double)max64(patches - 1, 1);
    int32_t low = (int32_t)at;
    return (Between){.entry = {low, min64(low + 1, side - 1)}, .weight = {1 - (at - low), at - low}};
}

static void interpolate(WeightedRows rows, int64_t row, Between y, Between x, int64_t side) {
    for (int corner = 0; corner < CORNERS; corner++) {
        int64_t i = row * CORNERS + corner;
        rows.to[i] = row;
        rows.from[i] = y.entry[corner / 2] * side + x.entry[corner % 2];
        rows.weights[i] = (float)(y.weight[corner / 2] * x.weight[corner % 2]);
    }
}

/* A counting sort, since move_rows wants equal targets side by side. */
static void reverse(WeightedRows reversed, WeightedRows rows, int64_t count, int64_t entries) {
    int32_t *next = NEW(int32_t, entries + 1);
    for (int64_t i = 0; i < count; i++) next[rows.from[i] + 1]++;
    for (int64_t entry = 0; entry < entries; entry++) next[entry + 1] += next[entry];
    for (int64_t i = 0; i < count; i++) {
        int32_t at = next[rows.from[i]]++;
        reversed.to[at] = rows.from[i];
        reversed.from[at] = rows.to[i];
        reversed.weights[at] = rows.weights[i];
    }
    free(next);
}

void views_place_patches(const ViewInput *in, const Pack *content, const Parameters *p) {
    int64_t G = p->tile.grid, R = p->tile.rows, side = p->config->vision.position_table_side;
    for (int64_t first = 0; first < content->tiles; first += tiles_in(content->grids[first])) {
        TileGrid grid = content->grids[first];
        for (int64_t n = 0; n < tiles_in(grid) * R; n++) {
            int64_t row = first * R + n, tile = n / R, patch = n % R;
            int32_t y = tile / grid.columns * G + patch / G, x = tile % grid.columns * G + patch % G;
            in->of_patches.along[AXIS_Y][row] = y;
            in->of_patches.along[AXIS_X][row] = x;
            interpolate(in->interpolation, row, between(y, grid.rows * G, side), between(x, grid.columns * G, side),
                        side);
        }
    }
    if (in->reverse.to) reverse(in->reverse, in->interpolation, content->tiles * R * CORNERS, side * side);
}
