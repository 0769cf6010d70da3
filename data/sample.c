#include "data/sample.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/number.h"
#include "base/random.h"

/* The number of a video's frames decides a length that the index fixes, so it is drawn once for the record. */
static int64_t frames_wanted(const DataOptions *options, uint64_t record_hash) {
    int64_t least = max64(1, options->min_num_frame), choices = max64(1, options->max_num_frame - least + 1);
    return least + random_below(random_key(options->seed, DRAW_FRAMES), record_hash, choices);
}

static bool open_visuals(Sample *s, const Template *template, const Source *source, uint64_t record_hash,
                         Dependencies *dependencies, Fault *fault) {
    int images = s->record.visuals[VISUAL_IMAGE].count, count = images + s->record.visuals[VISUAL_VIDEO].count;
    s->visuals = NEW(Visual, count);
    if (count > 0 && !template_takes_images(template))
        return blame(fault, CAUSE_NO_VISION,
                     "it has an image, but the model has no vision part, "
                     "or its tokenizer no <img>, </img> and <IMG_CONTEXT>");
    for (int i = 0; i < count; i++) {
        Visual *v = &s->visuals[s->n_visuals++];
        *v = (Visual){template->options, source, .kind = i < images ? VISUAL_IMAGE : VISUAL_VIDEO};
        if (!visual_open(v, s->record.visuals[v->kind].names[i < images ? i : i - images], dependencies, fault))
            return false;
        v->most_tiles = i < images ? max64(1, source->max_dynamic_patch / images)
                                   : min64(v->n_frames, frames_wanted(v->options, record_hash));
    }
    if (dependencies) dependencies->on_seed |= count > images;
    return template_add_placeholders(&s->record, fault);
}

/* Templates the record with at most so many tiles an image or frames a video, unless it already has them. */
static void lay_out(Sample *s, const Template *template, int64_t most) {
    bool changed = s->sequence.tokens.count == 0;
    for (int i = 0; i < s->n_visuals; i++) {
        int64_t before = s->visuals[i].tiles;
        visual_divide(&s->visuals[i], most);
        changed |= s->visuals[i].tiles != before;
    }
    if (changed) template_apply(template, &s->record, s->visuals, &s->sequence);
}

static int64_t row_limit(const DataOptions *o) {
    return o->use_packed_ds ? min64(o->max_seq_length, o->max_packed_tokens) : o->max_seq_length;
}

static bool has_room_for_tiles(const DataOptions *o, int64_t tiles) {
    return !o->use_packed_ds || o->num_images_expected <= 0 || tiles <= o->num_images_expected;
}

static bool fits_whole(const Sample *s, const DataOptions *o) {
    return s->sequence.tokens.count <= row_limit(o) && has_room_for_tiles(o, s->sequence.tiles);
}

/* Lowers the tile count until nothing is cut, or to one tile an image. Returns the limit that it reached. */
static int64_t lower_tiles(Sample *s, const Template *template) {
    int64_t most = 1;
    for (int i = 0; i < s->n_visuals; i++) most = max64(most, s->visuals[i].most_tiles);
    while (most > 1 && !fits_whole(s, template->options)) lay_out(s, template, --most);
    return most;
}

/* Adds to a fault the tile limit that would have fitted, if any would. */
static bool suggest_fewer_tiles(Sample *s, const Template *template, Fault *fault) {
    int64_t most = lower_tiles(s, template), images = s->record.visuals[VISUAL_IMAGE].count;
    if (fits_whole(s, template->options))
        error_set(&fault->why, "%s, or %s %ld", fault->why.text, images ? "--max_dynamic_patch" : "--max_num_frame",
                  most * max64(images, 1));
    return false;
}

static bool check_tokens(const Sample *s, const Template *template, Fault *fault) {
    const Tokens *tokens = &s->sequence.tokens;
    int32_t slots = 0, highest = 0;
    for (int64_t i = 0; i < tokens->count; i++) {
        slots += tokens->ids[i] == template->image_slot;
        highest = tokens->ids[i] > highest ? tokens->ids[i] : highest;
    }
    if (template->options->tile_tokens > 0 && slots != s->sequence.tiles * template->options->tile_tokens)
        return blame(fault, CAUSE_SLOTS, "its text holds <IMG_CONTEXT>, so the image slots do not match the tiles");
    return template->options->vocabulary <= 0 || highest < template->options->vocabulary ||
           blame(fault, CAUSE_VOCABULARY, "it has token %d, but the model's table has %ld rows", highest,
                 template->options->vocabulary);
}

/* Nothing predicts the first row, so its label does not count. */
static int32_t count_labels(const Sample *s, int64_t rows) {
    int32_t count = 0;
    for (int64_t i = 1; i < rows; i++) count += s->sequence.labels.ids[i] != NO_LABEL;
    return count;
}

/* A placeholder too many, or a picture under a key that means nothing here, such as "image_name". */
static bool mentions_unseen_picture(const Sample *s) {
    const char *key, *answer = s->record.turns[s->record.n_turns - 1].text.data;
    json_t *value;
    json_object_foreach(s->n_visuals ? NULL : s->record.json, key, value) {
        const char *name = json_string_value(json_is_array(value) ? json_array_get(value, 0) : value);
        if (name && is_picture_name(name) && strcmp(name, answer) != 0) return true;
    }
    return template_placeholders(&s->record, VISUAL_IMAGE) + template_placeholders(&s->record, VISUAL_VIDEO) >
           s->n_visuals;
}

static bool cut(Sample *s, const Template *template, Fault *fault) {
    const DataOptions *o = template->options;
    int32_t length = s->sequence.tokens.count, rows = min64(length, row_limit(o)), tiles = s->sequence.tiles;
    s->measure = (Measure){rows, length, count_labels(s, rows), tiles, CAUSE_NONE, mentions_unseen_picture(s)};
    if (s->measure.labelled == 0 && count_labels(s, length) == 0)
        return blame(fault, CAUSE_NO_LABEL, "it has no answer to learn from");
    if (s->sequence.images_end > rows || s->measure.labelled == 0) {
        bool pack_too = o->use_packed_ds && o->max_packed_tokens < length;
        fault->cause = CAUSE_TOO_LONG;
        error_set(&fault->why, "it has %d tokens, and a cut at %d would %s; it needs --max_seq_length %d%s", length,
                  rows, s->sequence.images_end > rows ? "fall before the end of an image" : "leave no answer", length,
                  pack_too ? " with as many --max_packed_tokens" : "");
        return suggest_fewer_tiles(s, template, fault);
    }
    if (has_room_for_tiles(o, tiles)) return true;
    fault->cause = CAUSE_TOO_MANY_TILES;
    error_set(&fault->why, "it has %d tiles, and a pack holds %ld; it needs --num_images_expected %d", tiles,
              o->num_images_expected, tiles);
    return suggest_fewer_tiles(s, template, fault);
}

bool sample_read(Sample *s, const Template *template, const Source *source, const File *file, Span span,
                 Dependencies *dependencies, Fault *fault) {
    *s = (Sample){0};
    Text text = {0};
    bool ok = (read_record(file, source->encoding, span, &text, &fault->why) || blame_as(fault, CAUSE_SYNTAX)) &&
              record_parse(&s->record, text.data, text.size, fault) &&
              open_visuals(s, template, source, span.hash, dependencies, fault);
    free(text.data);
    if (!ok) return false;
    lay_out(s, template, INT64_MAX);
    if (template->options->fit_tiles) lower_tiles(s, template);
    return check_tokens(s, template, fault) && cut(s, template, fault);
}

bool sample_decode(const Sample *s, uint64_t key, uint8_t *pixels, Fault *fault) {
    for (int i = 0; i < s->n_visuals; i++) {
        const Visual *v = &s->visuals[i];
        if (!visual_decode(v, random_key(key, i), element_at(pixels, v->first_tile * tile_bytes(v->options), TYPE_BYTE),
                           fault))
            return false;
    }
    return true;
}

void sample_free(Sample *s) {
    for (int i = 0; i < s->n_visuals; i++) visual_close(&s->visuals[i]);
    free(s->visuals);
    free(s->sequence.tokens.ids);
    free(s->sequence.labels.ids);
    record_free(&s->record);
}

Pack pack_create(const DataOptions *options, Capacity capacity) {
    return (Pack){.samples = NEW(PackedSample, capacity.samples),
                  .tokens = NEW(int32_t, capacity.rows),
                  .labels = NEW(int32_t, capacity.rows),
                  .pixels = NEW(uint8_t, capacity.tiles * tile_bytes(options))};
}

Pack pack_for_sample(const DataOptions *options, PackedSample sample) {
    Pack pack = pack_create(options, (Capacity){sample.rows, sample.tiles, 1, sample.rows});
    pack.n_samples = 1, pack.rows = sample.rows, pack.tiles = sample.tiles;
    pack.samples[0] = sample;
    return pack;
}

void pack_free(Pack *pack) {
    free(pack->samples), free(pack->tokens), free(pack->labels), free(pack->pixels);
    *pack = (Pack){0};
}

static bool pack_question(Sample *s, const Template *template, Pack *pack, Fault *fault) {
    lay_out(s, template, INT64_MAX);
    template_open_answer(template, &s->sequence);
    int32_t rows = s->sequence.tokens.count;
    *pack = pack_for_sample(template->options, (PackedSample){0, rows, s->sequence.tiles});
    memcpy(pack->tokens, s->sequence.tokens.ids, rows * sizeof *pack->tokens);
    memcpy(pack->labels, s->sequence.labels.ids, rows * sizeof *pack->labels);
    return check_tokens(s, template, fault) && sample_decode(s, 0, pack->pixels, fault);
}

bool pack_from_prompt(const DataOptions *options, const Tokenizer *tokenizer, const char *prompt, const Strings *images,
                      Pack *pack, Error *err) {
    Template template = template_create(options, tokenizer);
    Source source = {.folders = {(char *[]){""}, 1}, .max_dynamic_patch = options->max_dynamic_patch};
    Sample s = {0};
    text_append_string(&record_add_turn(&s.record, ROLE_USER)->text, prompt);
    for (int i = 0; images && i < images->count; i++)
        APPEND(s.record.visuals[VISUAL_IMAGE].names, s.record.visuals[VISUAL_IMAGE].count, images->items[i]);
    Fault fault;
    *pack = (Pack){0};
    bool ok = open_visuals(&s, &template, &source, 0, NULL, &fault) && pack_question(&s, &template, pack, &fault);
    if (!ok) pack_free(pack), error_set(err, "the question: %s", fault.why.text);
    sample_free(&s);
    template_free(&template);
    return ok;
}
