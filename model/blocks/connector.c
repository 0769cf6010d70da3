#include "model/blocks/connector.h"

#include "model/blocks/inspect.h"
#include "model/blocks/projection.h"

static int64_t patches_per_cell(const Connector *c) { return c->config->shuffle * c->config->shuffle; }
static int64_t cell_width(const Connector *c) { return (c->config->pools ? 1 : patches_per_cell(c)) * c->vision_width; }

static Projection declare_matrix(const Scope *s, const char *name, int64_t in, int64_t out) {
    Param weight = declare_tensor(s, (TensorSpec){.name = name, .shape = SHAPE(in, out), .decays = true});
    return (Projection){.weight = weight, .in = in, .out = out, .transposed = true};
}

static Connector declare(Parameters *table, const ConnectorConfig *config, const char *name, Module module) {
    const ConnectorNames *names = config->names;
    Connector c = {.config = config,
                   .tile = table->tile,
                   .vision_width = table->config->vision.width,
                   .text_width = table->config->text.width};
    int64_t cell = cell_width(&c), H = c.text_width;
    Scope s = declare_buffer(
        table, (BufferSpec){
                   .name = name, .module = module, .part = PART_CONNECTOR, .trained = table->options.train_connector});
    int64_t normed = config->norms_patches ? c.vision_width : cell;
    if (config->has_norm) c.norm = norm_declare(scope_within(&s, names->norm), config->norm, normed, config->epsilon);
    if (config->is_mlp)
        c.mlp = mlp_declare(&s, &names->mlp, cell, config->mlp_width ? config->mlp_width : H, H, GELU_ERF);
    else if (names->matrix)
        c.linear = declare_matrix(&s, names->matrix, cell, H);
    else
        c.linear = declare_projection(&s, (ProjectionSpec){.in = cell, .linears = {{names->linear, H}}});
    return c;
}

Connector connector_declare(Parameters *table) {
    const ConnectorConfig *config = &table->config->connector;
    return declare(table, config, "projector", root_module(table, config->root));
}

Connector deepstack_declare(Parameters *table, int index) {
    const ConnectorConfig *config = &table->config->deepstack.connector;
    Module module = submodule(root_module(table, config->root), strf("%d", index).text);
    Connector c = declare(table, config, strf("deepstack.%d", index).text, module);
    c.mode = ACCUMULATE;
    return c;
}

void connector_lay_out(Connector *c, const ModelOptions *o, Allocator saved, Allocator scratch) {
    c->chunk_tiles = tiles_per_chunk(o, c->tile);
    int64_t tokens = c->chunk_tiles * c->tile.tokens;
    c->shuffled_rows = TAKE(saved, int32_t, tokens * patches_per_cell(c));
    if (c->config->pools) {
        c->cell_of = TAKE(saved, int32_t, tokens * patches_per_cell(c));
        c->shares = TAKE(saved, float, tokens *patches_per_cell(c));
    }
    c->cells = take(scratch, tokens * cell_width(c));
    c->normed = c->config->has_norm ? take(scratch, tokens * cell_width(c)) : c->cells;
    c->d_cells = take(scratch, tokens * cell_width(c));
    c->out = take(scratch, tokens * c->text_width);
    if (!c->config->is_mlp) return;
    mlp_lay_out_saved(&c->mlp, tokens, scratch);
    mlp_lay_out_scratch(&c->mlp, tokens, scratch);
}

/* Cells run along the tile's rows, or down its columns if the shuffle is transposed. Their patches run along rows. */
void connector_upload_tables(const Pass *p, const Connector *c) {
    int64_t s = c->config->shuffle, G = c->tile.grid, count = c->chunk_tiles * G * G;
    int32_t *rows = NEW(int32_t, count);
    for (int64_t n = 0; n < count; n++) {
        int64_t tile = n / (G * G), cell = n % (G * G) / (s * s), patch = n % (s * s);
        int64_t slow = cell / (G / s), fast = cell % (G / s);
        int64_t y = s * (p->options->transposed_shuffle ? fast : slow) + patch / s;
        int64_t x = s * (p->options->transposed_shuffle ? slow : fast) + patch % s;
        rows[n] = tile * c->tile.rows + c->tile.first_patch + y * G + x;
    }
    upload(p, c->shuffled_rows, rows, count * sizeof *rows);
    if (!c->config->pools) return;
    int32_t *cell_of = NEW(int32_t, count);
    for (int64_t n = 0; n < count; n++) cell_of[n] = n / (s * s);
    upload(p, c->cell_of, cell_of, count * sizeof *cell_of);
    upload_constant(p, c->shares, count, 1.0f / (float)(s * s));
}

/* Some tiles of the pack. */
typedef struct {
    int64_t tiles;
    Rows tokens;
    void *features;
    Range slots; /* of its tokens, among the whole pack's */
} ConnectorChunk;

static ConnectorChunk chunk_at(const Pass *p, const Connector *c, const void *features, int64_t first_tile) {
    int64_t tiles = min64(c->chunk_tiles, p->pack->tiles - first_tile), tokens = tiles * c->tile.tokens;
    int64_t first_slot = (p->pack->first_tile + first_tile) * c->tile.tokens;
    return (ConnectorChunk){.tiles = tiles,
                            .tokens = {.count = tokens, .keys = keys_from(p, p->input->image_keys, first_slot)},
                            .features = row_at(p, features, first_tile * c->tile.rows, c->vision_width),
                            .slots = {first_slot, first_slot + tokens}};
}

/* Moves a chunk's tokens to the rows of text that they replace, of those that are this rank's; or in backward moves
 * those rows' gradients to the tokens. A pair shows a token twice, and the two gradients are added. */
static void splice(const Pass *p, const Connector *c, ConnectorChunk chunk, void *text, const void *d_text) {
    const int32_t *on_host[] = {p->pack->input.image_rows, p->pack->input.twin_rows};
    const int32_t *on_device[] = {p->input->image_rows, p->input->twin_rows};
    for (int i = 0; i < COUNT_OF(on_host); i++) {
        for (Range run = {.end = chunk.slots.first}; run.end < chunk.slots.end;) {
            run = pack_own_slots(p->pack, on_host[i], (Range){run.end, chunk.slots.end});
            if (range_size(run) == 0) break;
            void *tokens = row_at(p, c->out, run.first - chunk.slots.first, c->text_width);
            const int32_t *rows = on_device[i] + run.first;
            MoveRowsArgs move = {.out = text, .to = rows, .in = tokens, .accumulate = c->mode == ACCUMULATE};
            if (d_text) move = (MoveRowsArgs){.out = tokens, .in = d_text, .from = rows, .accumulate = i > 0};
            move.count = range_size(run);
            move.width = c->text_width;
            move_rows(p, move);
        }
    }
}

static int64_t norm_rows(const Connector *c, int64_t tokens) { return tokens * cell_width(c) / c->norm.width; }

static void shuffle_and_norm(const Pass *p, const Connector *c, ConnectorChunk chunk) {
    move_rows(p, (MoveRowsArgs){.out = c->cells,
                                .in = chunk.features,
                                .to = c->cell_of,
                                .from = c->shuffled_rows,
                                .weights = c->shares,
                                .count = chunk.tokens.count * patches_per_cell(c),
                                .width = c->vision_width});
    if (c->config->has_norm) norm_forward(p, &c->norm, norm_rows(c, chunk.tokens.count), c->normed, c->cells);
}

static void chunk_forward(const Pass *p, const Connector *c, ConnectorChunk chunk, void *text) {
    int64_t tokens = chunk.tokens.count, H = c->text_width;
    shuffle_and_norm(p, c, chunk);
    if (c->config->is_mlp)
        mlp_forward(p, &c->mlp, chunk.tokens, c->out, c->normed);
    else
        project(p, &c->linear, chunk.tokens, c->out, c->normed, OVERWRITE);
    inspect(p, "output", c->out, tokens * H);
    splice(p, c, chunk, text, NULL);
}

static void chunk_backward(const Pass *p, const Connector *c, ConnectorChunk chunk, const void *d_text) {
    int64_t tokens = chunk.tokens.count, H = c->text_width;
    shuffle_and_norm(p, c, chunk);
    if (range_size(pack_own_slots(p->pack, p->pack->input.image_rows, chunk.slots)) < tokens)
        zero_elements(p, c->out, tokens * H);
    splice(p, c, chunk, NULL, d_text);
    if (c->config->is_mlp) {
        mlp_forward(p, &c->mlp, chunk.tokens, NULL, c->normed);
        mlp_backward(p, &c->mlp, chunk.tokens, c->d_cells, c->out, c->normed);
    } else {
        project_backward(p, &c->linear, chunk.tokens, c->d_cells, c->out, c->normed, OVERWRITE);
    }
    if (c->config->has_norm)
        norm_backward(p, &c->norm, norm_rows(c, tokens), c->d_cells, c->d_cells, c->cells, OVERWRITE);
    inspect(p, "input gradient", c->d_cells, tokens * cell_width(c));

    zero_elements(p, chunk.features, chunk.tiles * c->tile.rows * c->vision_width); /* a class token gets none */
    move_rows(p, (MoveRowsArgs){.out = chunk.features,
                                .to = c->shuffled_rows,
                                .in = c->d_cells,
                                .from = c->cell_of,
                                .weights = c->shares,
                                .count = tokens * patches_per_cell(c),
                                .width = c->vision_width});
}

void connector_forward(const Pass *p, const Connector *c, void *text, const void *features) {
    for (int64_t first = 0; first < p->pack->tiles; first += c->chunk_tiles)
        chunk_forward(p, c, chunk_at(p, c, features, first), text);
}

void connector_backward(const Pass *p, const Connector *c, void *features, const void *d_text) {
    for (int64_t first = 0; first < p->pack->tiles; first += c->chunk_tiles)
        chunk_backward(p, c, chunk_at(p, c, features, first), d_text);
}
