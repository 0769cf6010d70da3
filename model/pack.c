#include "model/pack.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"

enum { DRAW_DROP_PATH, DRAW_TEXT_ROW, DRAW_TOWER_ROW };

static bool has_intervals(const TextConfig *text) { return text->window || text->two_way_pictures; }

PackInput pack_lay_out_input(const Parameters *p, const ModelOptions *o, Arena *arena) {
    int64_t T = o->whole.rows, slots = o->whole.tiles * p->tile.tokens, tiles = o->capacity.tiles, start = arena->used;
    int64_t sequences = o->capacity.samples * sequences_per_sample(o);
    PackInput in = {.block = TAKE_ARRAY(arena, char, 0)};
    in.tokens = TAKE_ARRAY(arena, int32_t, T);
    in.positions = TAKE_ARRAY(arena, int32_t, T);
    in.starts = TAKE_ARRAY(arena, int32_t, sequences + 1);
    if (has_intervals(&p->config->text))
        for (Reach reach = 0; reach < reaches_of(&p->config->text); reach++)
            in.intervals[reach] = TAKE_ARRAY(arena, Interval, T);
    in.image_rows = TAKE_ARRAY(arena, int32_t, slots);
    in.lookup_rows = TAKE_ARRAY(arena, int32_t, o->capacity.rows);
    in.lookup_tokens = TAKE_ARRAY(arena, int32_t, o->capacity.rows);
    in.label_rows = TAKE_ARRAY(arena, int32_t, T);
    in.labels = TAKE_ARRAY(arena, int32_t, T);
    in.first_label = TAKE_ARRAY(arena, int32_t, sequences + 1);
    in.label_weights = TAKE_ARRAY(arena, float, T);
    if (o->pairs) {
        in.twin_rows = TAKE_ARRAY(arena, int32_t, slots);
        in.references = TAKE_ARRAY(arena, float, sequences);
    }
    if (o->drop_path_rate > 0) in.drop_path = TAKE_ARRAY(arena, float, p->options.vision_layers * 2 * tiles);
    if (has_dropout(p)) {
        in.keys = TAKE_ARRAY(arena, uint64_t, T);
        in.image_keys = TAKE_ARRAY(arena, uint64_t, slots);
        in.tower_keys = TAKE_ARRAY(arena, uint64_t, tiles * p->tile.rows);
    }
    in.views = views_lay_out(p, o, arena);
    in.bytes = arena->used - start;
    return in;
}

PackOutput pack_lay_out_output(const Parameters *p, const ModelOptions *o, Arena *arena) {
    const TextConfig *text = &p->config->text;
    int64_t start = arena->used;
    PackOutput out = {.block = TAKE_ARRAY(arena, char, 0)};
    out.gradient_squares = TAKE_ARRAY(arena, double, 1);
    out.load = TAKE_ARRAY(arena, float, text->layers * 2 * text->moe.experts);
    out.total_load = TAKE_ARRAY(arena, float, 2 * text->moe.experts);
    out.losses = TAKE_ARRAY(arena, float, o->whole.rows);
    out.predictions = TAKE_ARRAY(arena, int32_t, o->whole.rows);
    out.bytes = arena->used - start;
    return out;
}

/* Each of these appends one sequence's share, after the pack's rows so far. */

/* Its image slots are the first of `slots`, and their rows go to `slot_rows`. Returns the slot after its last. */
static int64_t add_rows(HostPack *pack, const Parameters *p, const ModelOptions *o, const int32_t *tokens, int64_t rows,
                        int32_t *slot_rows, Range slots, uint64_t key) {
    const TextConfig *text = &p->config->text;
    const PackInput *in = &pack->input;
    int64_t slot = slots.first;
    for (int64_t t = 0; t < rows; t++) {
        int64_t row = pack->all_rows + t, own_row = row - pack->first_row;
        assert(tokens[t] >= 0 && tokens[t] < text->vocabulary);
        in->tokens[row] = tokens[t];
        in->positions[row] = t;
        if (in->keys) in->keys[row] = random_key(random_key(key, DRAW_TEXT_ROW), t);
        if (tokens[t] == o->image_token && slot < slots.end) { /* one that the model has generated has no tile */
            if (in->keys && slot_rows == in->image_rows) in->image_keys[slot] = in->keys[row];
            slot_rows[slot++] = row;
        } else if (tokens[t] != text->pad_token && own_row >= 0 && own_row < pack->rows) {
            in->lookup_rows[pack->n_lookups++] = own_row;
        }
    }
    return slot;
}

/* Row t predicts label t + 1, within its sequence. */
static void add_labels(HostPack *pack, const ModelOptions *o, const int32_t *labels, int64_t rows) {
    int64_t first = pack->n_labels;
    for (int64_t t = 1; t < rows; t++) {
        if (labels[t] == NO_LABEL) continue;
        pack->input.label_rows[pack->n_labels] = pack->all_rows + t - 1;
        pack->input.labels[pack->n_labels++] = labels[t];
    }
    float weight = (float)pow((double)(pack->n_labels - first), -o->length_power);
    for (int64_t i = first; i < pack->n_labels; i++) {
        pack->input.label_weights[i] = weight;
        pack->weight += weight;
    }
}

/* Drop path's rate rises from 0 at the tower's first layer to drop_path_rate at its last. The tiles are
 * numbered within their sample. */
static void add_tiles(HostPack *pack, const Parameters *p, const ModelOptions *o, Range tiles, uint64_t key) {
    double top = (double)max64(p->config->vision.layers - 1, 1);
    for (int64_t branch = 0; pack->input.drop_path && branch < 2 * p->options.vision_layers; branch++) {
        int64_t layer = branch / 2;
        double rate = pack->has_draws ? o->drop_path_rate * (double)layer / top : 0;
        uint64_t draws = random_key(random_key(key, DRAW_DROP_PATH), branch);
        float *factors = pack->input.drop_path + branch * o->capacity.tiles + pack->tiles;
        for (int64_t t = tiles.first; t < tiles.end; t++)
            *factors++ = random_uniform(draws, t) < rate ? 0 : (float)(1 / (1 - rate));
    }
    int64_t at = pack->tiles * p->tile.rows;
    for (int64_t row = tiles.first * p->tile.rows; pack->input.tower_keys && row < tiles.end * p->tile.rows; row++)
        pack->input.tower_keys[at++] = random_key(random_key(key, DRAW_TOWER_ROW), row);
    pack->tiles += range_size(tiles);
}

/* A picture is a run of image rows, since other tokens open and close it. */
static void see_whole_pictures(Interval *seen, const int32_t *slot_rows, int64_t slots) {
    for (int64_t slot = slots - 2; slot >= 0; slot--) {
        int32_t row = slot_rows[slot];
        if (slot_rows[slot + 1] == row + 1) seen[row].end = seen[row + 1].end;
    }
}

static void find_intervals(HostPack *pack, const Parameters *p, Reach reach) {
    const TextConfig *text = &p->config->text;
    const PackInput *in = &pack->input;
    int64_t window = reach == REACH_WINDOW ? text->window : INT32_MAX;
    int64_t slots = text->two_way_pictures ? pack->all_tiles * p->tile.tokens : 0;
    pack->is_causal[reach] = slots == 0 && pack->longest <= window;
    if (pack->is_causal[reach]) return;
    Interval *seen = in->intervals[reach];
    for (int64_t row = 0; row < pack->all_rows; row++)
        seen[row] = (Interval){max64(0, in->positions[row] + 1 - window), in->positions[row] + 1};
    see_whole_pictures(seen, in->image_rows, slots);
    if (in->twin_rows) see_whole_pictures(seen, in->twin_rows, slots);
}

static int by_token_then_row(const void *left, const void *right, void *context) {
    const int32_t *tokens = context;
    int32_t a = *(const int32_t *)left, b = *(const int32_t *)right;
    return tokens[a] != tokens[b] ? tokens[a] - tokens[b] : a - b;
}

Range entries_within(const int32_t *rows, int64_t count, Range range) {
    Range entries = {0, count};
    while (entries.first < count && rows[entries.first] < range.first) entries.first++;
    while (entries.end > entries.first && rows[entries.end - 1] >= range.end) entries.end--;
    return entries;
}

static void add_sample(HostPack *pack, const Pack *content, PackedSample sample, const Parameters *p,
                       const ModelOptions *o, uint64_t key) {
    const PackInput *in = &pack->input;
    Range slots = {pack->all_tiles * p->tile.tokens, (pack->all_tiles + sample.tiles) * p->tile.tokens};
    for (int64_t slot = slots.first; in->twin_rows && slot < slots.end; slot++) in->twin_rows[slot] = NO_ROW;
    int64_t next_slot = slots.first;
    for (int i = 0; i < sequences_in(sample); i++) {
        Range rows = {pack->all_rows, pack->all_rows + sequence_rows(sample, i)};
        assert(range_size(rows) <= o->whole.longest);
        bool is_twin = i == REJECTED && next_slot == slots.end;
        int32_t *slot_rows = is_twin ? in->twin_rows : in->image_rows;
        Range own = {is_twin ? slots.first : next_slot, slots.end};
        own.end = add_rows(pack, p, o, content->tokens + rows.first, range_size(rows), slot_rows, own, key);
        if (!is_twin) next_slot = own.end;
        if (sees_whole(p)) views_place_text(&in->views, rows, content->grids, slot_rows, own);
        in->starts[pack->n_sequences] = rows.first;
        in->first_label[pack->n_sequences++] = pack->n_labels;
        add_labels(pack, o, content->labels + rows.first, range_size(rows));
        pack->all_rows = rows.end;
        pack->longest = max64(pack->longest, range_size(rows));
    }
    assert(next_slot == slots.end);
    pack->all_tiles += sample.tiles;
}

/* What needs the whole pack: the positions, the labels and their weights, and what each row sees. */
static void add_text(HostPack *pack, const Pack *content, const Parameters *p, const ModelOptions *o, uint64_t key) {
    const PackInput *in = &pack->input;
    for (int i = 0; i < content->n_samples; i++) {
        PackedSample sample = content->samples[i];
        assert(sequences_in(sample) == sequences_per_sample(o));
        pack->samples[i] = sample;
        add_sample(pack, content, sample, p, o, random_key(key, sample.id));
        if (o->pairs) memcpy(in->references + PAIR * (int64_t)i, sample.reference, sizeof sample.reference);
    }
    in->starts[pack->n_sequences] = pack->all_rows;
    in->first_label[pack->n_sequences] = pack->n_labels;
    if (o->pairs) pack->weight = (double)pack->n_samples;
    for (Reach reach = 0; reach < reaches_of(&p->config->text); reach++) find_intervals(pack, p, reach);
}

static void take_own_rows(HostPack *pack, const Parameters *p) {
    const PackInput *in = &pack->input;
    int32_t *tokens = in->tokens + pack->first_row;
    for (int64_t slot = 0; slot < pack->all_tiles * p->tile.tokens; slot++) {
        in->image_rows[slot] -= pack->first_row;
        if (in->twin_rows) in->twin_rows[slot] -= pack->first_row;
    }
    for (int64_t i = 0; i < pack->n_labels; i++) in->label_rows[i] -= pack->first_row;
    pack->own_labels = entries_within(in->label_rows, pack->n_labels, (Range){0, pack->rows});
    qsort_r(in->lookup_rows, pack->n_lookups, sizeof *in->lookup_rows, by_token_then_row, tokens);
    for (int64_t i = 0; i < pack->n_lookups; i++) in->lookup_tokens[i] = tokens[in->lookup_rows[i]];
}

Range pack_own_slots(const HostPack *pack, const int32_t *slot_rows, Range slots) {
    Range run = {slot_rows ? slots.first : slots.end, slots.end};
    while (run.first < slots.end && (slot_rows[run.first] < 0 || slot_rows[run.first] >= pack->rows)) run.first++;
    run.end = run.first;
    while (run.end < slots.end && slot_rows[run.end] >= 0 && slot_rows[run.end] < pack->rows) run.end++;
    return run;
}

/* The tiles of the views that have a slot among this rank's rows. A view on the border passes the tower on both ranks,
 * and each takes the gradient of its own slots back through it. */
static Range find_own_tiles(const HostPack *pack, const Pack *content, TileShape tile) {
    const PackInput *in = &pack->input;
    Range own = {0};
    for (int64_t first = 0, end; first < content->tiles; first = end) {
        end = first + view_size(content, first);
        Range slots = {first * tile.tokens, end * tile.tokens};
        if (range_size(pack_own_slots(pack, in->image_rows, slots)) ||
            range_size(pack_own_slots(pack, in->twin_rows, slots)))
            own = (Range){range_size(own) ? own.first : first, end};
    }
    return own;
}

static void add_views(HostPack *pack, const Pack *content, const Parameters *p, const ModelOptions *o) {
    const PackInput *in = &pack->input;
    Pack own = {.tiles = pack->tiles, .grids = content->grids ? content->grids + pack->first_tile : NULL};
    pack->new_tiles = pack->tiles;
    pack->view_chunks = views_divide(&in->views, &own, p->tile, o);
    if (sees_whole(p)) views_place_patches(&in->views, &own, p);
    pack->pixels = content->pixels + pack->first_tile * p->tile.bytes;
    if (keeps_pixels(o)) pack->pixels = memcpy(in->pixels, pack->pixels, pack->tiles * p->tile.bytes);
}

static void take_own_tiles(HostPack *pack, const Pack *content, const Parameters *p, const ModelOptions *o,
                           uint64_t key) {
    Range own = find_own_tiles(pack, content, p->tile);
    assert(range_size(own) <= o->capacity.tiles);
    pack->first_tile = own.first;
    int64_t before = 0;
    for (const PackedSample *sample = pack->samples; sample < pack->samples + pack->n_samples; sample++) {
        Range tiles = range_overlap((Range){own.first - before, own.end - before}, (Range){0, sample->tiles});
        add_tiles(pack, p, o, tiles, random_key(key, sample->id));
        before += sample->tiles;
    }
    if (content->kept_tiles) return;
    if (pack->tiles) add_views(pack, content, p, o);
    for (int64_t tile = 0; tile < content->tiles; tile++) pack->tile_pairs += (double)view_size(content, tile);
}

void pack_prepare(HostPack *pack, const Pack *content, const Parameters *p, const ModelOptions *o, bool training,
                  uint64_t key) {
    Capacity most = o->whole;
    assert(content->rows <= most.rows && content->tiles <= most.tiles && content->n_samples <= most.samples);
    Range own = rows_of_member(o, content->rows, o->sp_rank);
    *pack = (HostPack){.input = pack->input,
                       .output = pack->output,
                       .samples = pack->samples,
                       .kept_tiles = content->kept_tiles,
                       .n_samples = content->n_samples,
                       .first_row = own.first,
                       .rows = range_size(own),
                       .has_draws = training,
                       .training = training};
    add_text(pack, content, p, o, key);
    take_own_rows(pack, p);
    take_own_tiles(pack, content, p, o, key);
}

PairWeightsArgs pack_pairs(const HostPack *pack, const PackInput *input, const PackOutput *output,
                           const ModelOptions *o) {
    return (PairWeightsArgs){.weights = input->label_weights,
                             .losses = output->losses,
                             .first_label = input->first_label,
                             .references = input->references,
                             .pairs = pack->n_samples,
                             .loss = o->pair_loss};
}
