#include "model/blocks/patches.h"

#include <string.h>

#include "model/blocks/inspect.h"
#include "model/blocks/projection.h"

static Shape shape_of_positions(const Config *config, int64_t side) {
    int64_t R = tile_shape(config, side).rows, C = config->vision.width;
    return config->vision.batch_axis ? SHAPE(1, R, C) : SHAPE(R, C);
}

/* The projection is stored as a convolution, and LoRA never adapts it. */
Patches patches_declare(Parameters *table) {
    const VisionConfig *c = &table->config->vision;
    const TowerNames *names = c->names;
    int64_t C = c->width, P = c->patch_size;
    Shape kernel = c->frames ? SHAPE(C, 3, c->frames, P, P) : SHAPE(C, 3, P, P);
    Scope s = declare_buffer(table, (BufferSpec){.name = "patches",
                                                 .module = submodule(tower_module(table), names->embeddings),
                                                 .part = PART_TOWER,
                                                 .pool = 1,
                                                 .trained = table->options.train_patches});
    Patches e = {.config = c, .tile = table->tile, .projection = {.in = shape_elements(kernel) / C, .out = C}};
    if (c->class_token)
        e.class_token =
            declare_tensor(&s, (TensorSpec){.name = names->class_token, .shape = SHAPE(1, 1, C), .decays = true});
    if (!c->position_table_side)
        e.positions = declare_tensor(&s, (TensorSpec){.name = names->positions,
                                                      .shape = shape_of_positions(table->config, e.tile.side),
                                                      .stored_shape = shape_of_positions(table->config, c->image_size),
                                                      .decays = true});
    s = scope_within(&s, names->patches);
    e.projection.weight = declare_tensor(&s, (TensorSpec){.name = "weight", .shape = kernel, .decays = true});
    e.projection.bias = declare_tensor(&s, (TensorSpec){.name = "bias", .shape = SHAPE(C), .init = {INIT_CONSTANT, 0}});
    return e;
}

static int64_t patches_in(const Patches *e, int64_t tiles) { return tiles * e->tile.grid * e->tile.grid; }

void patches_lay_out(Patches *e, const ModelOptions *o, Allocator saved, Allocator scratch) {
    int64_t tiles = tiles_per_chunk(o, e->tile);
    e->chunk_tiles = tiles;
    e->position_of = TAKE(saved, int32_t, tiles * e->tile.rows);
    e->patch_rows = TAKE(saved, int32_t, patches_in(e, tiles));
    e->class_rows = TAKE(saved, int32_t, tiles);
    e->zeros = TAKE(saved, int32_t, tiles);
    e->pixels = take(scratch, patches_in(e, tiles) * e->projection.in);
    e->embedded = take(scratch, patches_in(e, tiles) * e->projection.out);
}

void patches_upload_tables(const Pass *p, const Patches *e) {
    int64_t tiles = e->chunk_tiles, R = e->tile.rows, patches = patches_in(e, 1);
    int32_t *position_of = NEW(int32_t, tiles * R);
    int32_t *patch_rows = NEW(int32_t, tiles * patches);
    int32_t *class_rows = NEW(int32_t, tiles);
    for (int64_t tile = 0; tile < tiles; tile++) {
        class_rows[tile] = tile * R;
        for (int64_t row = 0; row < R; row++) position_of[tile * R + row] = row;
        for (int64_t n = 0; n < patches; n++) patch_rows[tile * patches + n] = tile * R + e->tile.first_patch + n;
    }
    upload(p, e->position_of, position_of, tiles * R * sizeof(int32_t));
    upload(p, e->patch_rows, patch_rows, tiles * patches * sizeof(int32_t));
    upload(p, e->class_rows, class_rows, tiles * sizeof(int32_t));
    upload(p, e->zeros, NEW(int32_t, tiles), tiles * sizeof(int32_t));
}

/* Fills e->pixels from the pack's bytes. That is cheap, so backward does it again. */
static Rows cut_patches(const Pass *p, const Patches *e, int64_t first_tile, int64_t tiles) {
    PatchesArgs cut = {.type = p->type,
                       .out = e->pixels,
                       .pixels = p->input->pixels + first_tile * e->tile.bytes,
                       .tiles = tiles,
                       .size = e->tile.side,
                       .patch = e->config->patch_size,
                       .frames = max64(e->config->frames, 1)};
    memcpy(cut.mean, p->options->mean, sizeof cut.mean);
    memcpy(cut.std, p->options->std, sizeof cut.std);
    RUN(p, patches, &cut);
    return (Rows){.count = patches_in(e, tiles)};
}

/* y = the positions + the class token and e->embedded */
static void add_positions(const Pass *p, const Patches *e, int64_t tiles, void *y) {
    int64_t rows = tiles * e->tile.rows, C = e->config->width;
    move_rows(p, (MoveRowsArgs){
                     .out = y, .in = weight_of(p, e->positions), .from = e->position_of, .count = rows, .width = C});
    if (e->config->class_token)
        move_rows(p, (MoveRowsArgs){.out = y,
                                    .to = e->class_rows,
                                    .in = weight_of(p, e->class_token),
                                    .from = e->zeros,
                                    .count = tiles,
                                    .width = C,
                                    .accumulate = true});
    move_rows(p, (MoveRowsArgs){.out = y,
                                .to = e->patch_rows,
                                .in = e->embedded,
                                .count = patches_in(e, tiles),
                                .width = C,
                                .accumulate = true});
}

static void chunk_forward(const Pass *p, const Patches *e, int64_t first_tile, int64_t tiles, void *y) {
    Rows patches = cut_patches(p, e, first_tile, tiles);
    project(p, &e->projection, patches, e->positions ? e->embedded : y, e->pixels, OVERWRITE);
    if (e->positions) add_positions(p, e, tiles, y);
    inspect(p, "output", y, tiles * e->tile.rows * e->config->width);
}

static void chunk_backward(const Pass *p, const Patches *e, int64_t first_tile, int64_t tiles, const void *d_y) {
    int64_t R = e->tile.rows, C = e->config->width;
    Rows patches = cut_patches(p, e, first_tile, tiles);
    ColumnSumsArgs over_tiles = {
        .type = p->type, .out = gradient_of(p, e->positions), .x = d_y, .rows = tiles, .width = R * C, .stride = R * C};
    if (e->positions) RUN(p, column_sums, &over_tiles);
    if (e->config->class_token) {
        over_tiles.out = gradient_of(p, e->class_token);
        over_tiles.width = C;
        RUN(p, column_sums, &over_tiles);
    }
    move_rows(p,
              (MoveRowsArgs){.out = e->embedded, .in = d_y, .from = e->patch_rows, .count = patches.count, .width = C});
    project_backward(p, &e->projection, patches, NULL, e->embedded, e->pixels, OVERWRITE);
}

void patches_forward(const Pass *p, const Patches *e, void *y) {
    for (int64_t first = 0; first < p->pack->new_tiles; first += e->chunk_tiles)
        chunk_forward(p, e, first, min64(e->chunk_tiles, p->pack->new_tiles - first),
                      row_at(p, y, first * e->tile.rows, e->config->width));
}

void patches_backward(const Pass *p, const Patches *e, const void *d_y) {
    for (int64_t first = 0; first < p->pack->new_tiles; first += e->chunk_tiles)
        chunk_backward(p, e, first, min64(e->chunk_tiles, p->pack->new_tiles - first),
                       row_at(p, d_y, first * e->tile.rows, e->config->width));
}
