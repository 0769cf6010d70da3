#include "model/blocks/tower.h"

#include <assert.h>

#include "model/blocks/inspect.h"

static Scope declare_tower_buffer(Parameters *table, const char *name, const char *module, int64_t layer) {
    const VisionConfig *c = &table->config->vision;
    int64_t from_top = max64(c->layers - layer, 1); /* the final norm is trained with the last layer */
    return declare_buffer(table, (BufferSpec){.name = name,
                                              .module = submodule(tower_module(table), module),
                                              .part = PART_TOWER,
                                              .pool = layer % 2,
                                              .trained = from_top <= table->options.trained_vision_layers});
}

static Param declare_scale(const Scope *s, const VisionConfig *c, const char *name) {
    Init init = {INIT_CONSTANT, (float)c->initial_layer_scale};
    return declare_tensor(s, (TensorSpec){.name = name, .shape = SHAPE(c->width), .init = init, .decays = true});
}

static TowerLayer declare_layer(Parameters *table, int index) {
    const VisionConfig *c = &table->config->vision;
    const TowerNames *names = c->names;
    Scope s =
        declare_tower_buffer(table, strf("vision.%d", index).text, strf("%s.%d", names->layers, index).text, index);
    TowerLayer l = {0};
    l.norm1 = norm_declare(scope_within(&s, names->norm1), c->norm, c->width, c->epsilon);
    l.attention = attention_declare(&s, &c->attention, &names->attention, c->width, c->epsilon);
    if (c->layer_scale) l.scale1 = declare_scale(&s, c, names->scale1);
    l.norm2 = norm_declare(scope_within(&s, names->norm2), c->norm, c->width, c->epsilon);
    l.mlp = mlp_declare(&s, &names->mlp, c->width, c->mlp_width, c->width, c->gelu);
    if (c->layer_scale) l.scale2 = declare_scale(&s, c, names->scale2);
    return l;
}

Tower tower_declare(Parameters *table) {
    const VisionConfig *c = &table->config->vision;
    Tower t = {.config = c,
               .tile = table->tile,
               .layers = NEW(TowerLayer, c->layers),
               .n_layers = table->options.vision_layers};
    for (int i = 0; i < c->layers; i++) t.layers[i] = declare_layer(table, i);
    if (c->final_norm)
        t.final_norm = norm_declare(declare_tower_buffer(table, "vision.norm", c->names->final_norm, c->layers),
                                    c->norm, c->width, c->epsilon);
    return t;
}

/* Laying out */

static void lay_out_saved(TowerLayer *l, int64_t rows, int64_t C, Allocator saved) {
    l->normed1 = take(saved, rows * C);
    l->branch1 = take(saved, rows * C);
    l->middle = take(saved, rows * C);
    l->normed2 = take(saved, rows * C);
    l->branch2 = take(saved, rows * C);
    attention_lay_out_saved(&l->attention, rows, saved);
    attention_lay_out_output(&l->attention, rows, saved);
    mlp_lay_out_saved(&l->mlp, rows, saved);
}

static void lay_out_scratch(TowerLayer *l, const ModelOptions *o, TileShape tile, int64_t C, Allocator scratch) {
    int64_t chunk_rows = tiles_per_chunk(o, tile) * tile.rows, longest = max64(o->capacity.largest_view, 1) * tile.rows;
    int64_t rows = l->has_backward ? chunk_rows : 0;
    l->d_branch = take(scratch, rows * C);
    l->d_normed = take(scratch, rows * C);
    int64_t shared = scratch.arena->used; /* the two branches take turns */
    attention_lay_out_scratch(&l->attention, rows, scratch);
    attention_lay_out_workspace(&l->attention, chunk_rows, longest, rows && o->cudnn_workspace, scratch);
    scratch.arena->used = shared;
    mlp_lay_out_scratch(&l->mlp, rows, scratch);
}

void tower_lay_out(Tower *t, const DeepStackConfig *deepstack, const ModelOptions *o, Allocator saved,
                   Allocator scratch) {
    const VisionConfig *c = t->config;
    int64_t rows = o->capacity.tiles * t->tile.rows, chunk_rows = tiles_per_chunk(o, t->tile) * t->tile.rows,
            C = c->width;
    int64_t longest_side = o->capacity.largest_view * t->tile.grid;
    if (c->attention.rope) t->rope = rope_lay_out(&c->rope, c->attention.head_dim, longest_side, rows, saved);
    for (int i = 0; i < deepstack->count; i++) t->layers[deepstack->tower_layers[i]].tap = take(saved, rows * C);
    t->input = take(saved, rows * C);
    t->unnormed = t->input;
    int64_t shared = scratch.arena->used;
    for (int i = 0; i < t->n_layers; i++) {
        TowerLayer *l = &t->layers[i];
        l->x = t->unnormed;
        l->y = l->has_backward ? take(saved, rows * C) : l->x;
        t->unnormed = l->y;
        l->is_recomputed = !l->has_backward || i < o->recompute_layers;
        scratch.arena->used = shared;
        if (l->is_recomputed)
            lay_out_saved(l, chunk_rows, C, scratch);
        else
            lay_out_saved(l, rows, C, saved);
        lay_out_scratch(l, o, t->tile, C, scratch);
    }
    t->features = c->final_norm ? take(saved, rows * C) : t->unnormed;
}

void tower_upload_tables(const Pass *p, const Tower *t) {
    if (t->config->attention.rope) rope_upload_table(p, &t->rope);
}

/* One layer's work on a chunk of tiles: what both directions start from. */
typedef struct {
    Sequences views;
    int64_t first_row;
    void *x, *normed1, *branch1, *middle, *normed2, *branch2, *y; /* the chunk's rows of the layer's arrays */
    ResidualArgs addition1, addition2;
} TowerChunk;

/* sum = x + drop_path(scale ⊙ branch), less the three arrays. Layer i has branches 2i and 2i + 1. */
static ResidualArgs addition_of(const Pass *p, const Tower *t, Param scale, int branch, int64_t first_tile, Rows rows) {
    const float *drop_path = p->input->drop_path;
    return (ResidualArgs){.type = p->type,
                          .scale = weight_of(p, scale),
                          .d_scale = gradient_of(p, scale),
                          .keep = drop_path ? drop_path + branch * p->options->capacity.tiles + first_tile : NULL,
                          .rows = rows.count,
                          .width = t->config->width,
                          .rows_per_keep = t->tile.rows};
}

static TowerChunk chunk_at(const Pass *p, const Tower *t, int layer, int64_t index) {
    const TowerLayer *l = &t->layers[layer];
    ViewChunk chunk = p->pack->input.views.chunks[index];
    int64_t first_tile = chunk.first_tile, R = t->tile.rows, C = t->config->width;
    Rows rows = {.count = chunk.tiles * R,
                 .first = l->is_recomputed ? 0 : first_tile * R,
                 .keys = keys_from(p, p->input->tower_keys, first_tile * R)};
    TowerChunk c = {.views = {.rows = rows,
                              .starts = p->input->views.view_starts + chunk.first_start,
                              .count = chunk.views,
                              .longest = chunk.largest * R},
                    .first_row = first_tile * R,
                    .normed1 = row_at(p, l->normed1, rows.first, C),
                    .branch1 = row_at(p, l->branch1, rows.first, C),
                    .normed2 = row_at(p, l->normed2, rows.first, C),
                    .branch2 = row_at(p, l->branch2, rows.first, C),
                    .x = row_at(p, l->x, first_tile * R, C),
                    .middle = row_at(p, l->middle, rows.first, C),
                    .y = row_at(p, l->y, first_tile * R, C),
                    .addition1 = addition_of(p, t, l->scale1, 2 * layer, first_tile, rows),
                    .addition2 = addition_of(p, t, l->scale2, 2 * layer + 1, first_tile, rows)};
    if (t->rope.of_rows) c.views.cos_sin = t->rope.of_rows + c.first_row * t->rope.width;
    c.addition1.x = c.x;
    c.addition1.branch = c.branch1;
    c.addition1.sum = c.middle;
    c.addition2.x = c.middle;
    c.addition2.branch = c.branch2;
    c.addition2.sum = c.y;
    return c;
}

/* Forward */

/* The kept tiles are in increasing order, so none is overwritten before it has moved. */
static void keep_tiles(const Pass *p, const Tower *t, void *features) {
    int64_t size = t->tile.rows * t->config->width;
    for (int64_t tile = 0; features && tile < p->pack->tiles; tile++) {
        int64_t from = p->pack->kept_tiles[tile];
        assert(from >= tile);
        copy_elements(p, row_at(p, features, tile, size), row_at(p, features, from, size), size);
    }
}

void tower_take_pack(const Pass *p, const Tower *t) {
    rope_take_pack(p, &t->rope, p->input->views.of_patches, p->pack->new_tiles * t->tile.rows);
    if (!p->pack->kept_tiles) return;
    keep_tiles(p, t, t->features);
    for (int i = 0; i < t->n_layers; i++) keep_tiles(p, t, t->layers[i].tap);
}

/* Everything but the last addition, which backward does not need. */
static void compute_branches(const Pass *p, const TowerLayer *l, const TowerChunk *c) {
    norm_forward(p, &l->norm1, c->views.rows.count, c->normed1, c->x);
    attention_forward(p, &l->attention, c->views, c->branch1, c->normed1);
    add_and_norm_forward(p, &l->norm2, c->normed2, &c->addition1);
    mlp_forward(p, &l->mlp, c->views.rows, c->branch2, c->normed2);
}

void tower_layer_forward(const Pass *p, const Tower *t, int layer) {
    const TowerLayer *l = &t->layers[layer];
    for (int64_t index = 0; index < p->pack->view_chunks; index++) {
        TowerChunk c = chunk_at(p, t, layer, index);
        compute_branches(p, l, &c);
        RUN(p, residual, &c.addition2);
        inspect(p, "output", c.y, c.views.rows.count * t->config->width);
    }
    if (l->tap) copy_elements(p, l->tap, l->y, p->pack->new_tiles * t->tile.rows * t->config->width);
}

void tower_norm_forward(const Pass *p, const Tower *t) {
    norm_forward(p, &t->final_norm, p->pack->new_tiles * t->tile.rows, t->features, t->unnormed);
}

/* Backward */

static void addition_backward(const Pass *p, ResidualArgs addition, void *d_branch, const void *d_sum) {
    addition.d_branch = d_branch;
    addition.d_sum = d_sum;
    RUN(p, residual_backward, &addition);
}

/* `d` comes in as the gradient of y, gains each branch's in turn, and leaves as the gradient of x. */
static void chunk_backward(const Pass *p, const TowerLayer *l, const TowerChunk *c, void *d) {
    Rows rows = c->views.rows;
    addition_backward(p, c->addition2, l->d_branch, d);
    mlp_backward(p, &l->mlp, rows, l->d_normed, l->d_branch, c->normed2);
    norm_backward(p, &l->norm2, rows.count, d, l->d_normed, c->middle, ACCUMULATE);

    addition_backward(p, c->addition1, l->d_branch, d);
    attention_backward(p, &l->attention, c->views, l->d_normed, l->d_branch, c->normed1);
    norm_backward(p, &l->norm1, rows.count, d, l->d_normed, c->x, ACCUMULATE);
    inspect(p, "input gradient", d, rows.count * l->norm1.width);
}

void tower_layer_backward(const Pass *p, const Tower *t, int layer) {
    const TowerLayer *l = &t->layers[layer];
    int64_t rows = p->pack->new_tiles * t->tile.rows, C = t->config->width;
    if (l->tap)
        move_rows(p, (MoveRowsArgs){.out = t->features, .in = l->tap, .count = rows, .width = C, .accumulate = true});
    for (int64_t index = 0; index < p->pack->view_chunks; index++) {
        TowerChunk c = chunk_at(p, t, layer, index);
        if (l->is_recomputed) compute_branches(p, l, &c);
        chunk_backward(p, l, &c, row_at(p, t->features, c.first_row, C));
    }
}

void tower_norm_backward(const Pass *p, const Tower *t) {
    int64_t rows = p->pack->new_tiles * t->tile.rows;
    norm_backward(p, &t->final_norm, rows, t->features, t->features, t->unnormed, OVERWRITE);
}
