#include "data/sample.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/number.h"
#include "base/random.h"
#include "data/fit.h"
#include "data/rewrite.h"

/* The number of a video's frames decides a length that the index fixes, so it is drawn once for the record. */
static int64_t frames_wanted(const DataOptions *options, uint64_t record_hash) {
    int64_t least = max64(1, options->min_num_frame), choices = max64(1, options->max_num_frame - least + 1);
    return least + random_below(random_key(options->seed, DRAW_FRAMES), record_hash, choices);
}

static bool open_visuals(Sample *s, const Template *template, const Source *source, uint64_t record_hash,
                         Dependencies *dependencies, Fault *fault) {
    const DataOptions *o = template->options;
    int images = s->record.visuals[VISUAL_IMAGE].count, videos = s->record.visuals[VISUAL_VIDEO].count;
    s->visuals = NEW(Visual, images + videos);
    if (!template_check_visuals(template, &s->record, fault)) return false;
    for (VisualKind kind = 0; kind < VISUAL_KINDS; kind++)
        for (int i = 0; i < s->record.visuals[kind].count; i++) {
            Visual *v = &s->visuals[s->n_visuals++];
            *v = (Visual){.options = o, .source = source, .kind = kind};
            if (!visual_open(v, s->record.visuals[kind].names[i], dependencies, fault)) return false;
            if (kind == VISUAL_IMAGE)
                v->limit = grid_limit(o, source->max_dynamic_patch, sharing_tiles(&s->record));
            else
                v->limit = min64(v->n_frames, frames_wanted(o, record_hash));
        }
    if (dependencies && videos > 0) dependencies->on_seed = true;
    return true;
}

/* All that comes between reading a record and templating it. */
static bool complete(Sample *s, const Template *template, const Source *source, uint64_t record_hash,
                     Dependencies *dependencies, Fault *fault) {
    return rewrite_turns(&s->record, template->options, fault) &&
           open_visuals(s, template, source, record_hash, dependencies, fault) &&
           rewrite_objects(&s->record, template->options, s->visuals, fault) &&
           record_add_missing_tags(&s->record, template->chat, fault);
}

static void join_last_parts(Record *record) {
    int first = record->n_turns - 1;
    while (record->turns[first].continues) first--;
    for (const Turn *part = record->turns + first + 1; part <= record_last_turn(record); part++) {
        text_append(&record->turns[first].text, part->text.data, part->text.size);
        free(part->text.data);
    }
    record->n_turns = first + 1;
}

/* A question is templated with its answer, or with an empty one, so that it has the very tokens of training. */
static bool make_question(Sample *s, Fault *fault) {
    if (s->record.plain) return blame(fault, CAUSE_FORM, "it is plain text, with no question to answer");
    s->is_question = true;
    s->has_reference = record_last_turn(&s->record)->role == ROLE_ASSISTANT;
    if (!s->has_reference) record_add_turn(&s->record, ROLE_ASSISTANT);
    join_last_parts(&s->record);
    record_last_turn(&s->record)->loss = LOSS_ON;
    return true;
}

static bool parse(Sample *s, const DataOptions *o, const Text *text, Fault *fault) {
    if (!record_parse(&s->record, o, text->data, text->size, fault)) return false;
    if (!o->pairs) return true;
    s->rejected = NEW(Sample, 1);
    return record_parse_rejected(&s->rejected->record, o, text->data, text->size, fault);
}

bool sample_read(Sample *s, const Template *template, const Source *source, const File *file, Span span,
                 Dependencies *dependencies, Fault *fault) {
    const DataOptions *o = template->options;
    *s = (Sample){0};
    Text text = {0};
    bool ok = (read_record(file, source->encoding, span, &text, &fault->why) || blame_as(fault, CAUSE_SYNTAX)) &&
              parse(s, o, &text, fault);
    free(text.data);
    for (Sample *each = s; ok && each; each = each->rejected)
        ok = complete(each, template, source, span.hash, dependencies, fault);
    return ok && (!o->questions || make_question(s, fault)) && sample_fit(s, template, fault);
}

Entry sample_entry(Sample *s, Dependencies *dependencies, Doubts *doubts) {
    doubts->found = 0;
    find_doubts(&s->record, doubts);
    if (s->rejected) find_doubts(&s->rejected->record, doubts);
    Entry entry = {.measure = s->measure, .views = s->views, .chosen = sample_chosen_part(s), .doubts = doubts->found};
    entry.pictures = fingerprint_visuals(s->visuals, s->n_visuals, dependencies);
    const Sample *other = with_other_pictures(s); /* its pictures count as one more */
    if (other) entry.pictures.sum += fingerprint_visuals(other->visuals, other->n_visuals, dependencies).weighted;
    return entry;
}

bool sample_decode(const Sample *s, Draw draw, uint8_t *pixels, Fault *fault) {
    int64_t tiles_before = 0;
    for (const Sample *each = s; each; each = with_other_pictures(each)) {
        for (int i = 0; i < each->n_visuals; i++) {
            const Visual *v = &each->visuals[i];
            Draw own = {.key = random_key(draw.key, i), .augment = draw.augment};
            int64_t first_byte = (tiles_before + v->first_tile) * tile_bytes(v->options);
            if (!visual_decode(v, own, element_at(pixels, first_byte, TYPE_BYTE), fault)) return false;
        }
        tiles_before += each->sequence.tiles;
    }
    return true;
}

bool sample_write(const Sample *s, Draw draw, Pack into, Fault *fault) {
    for (const Sample *each = s; each; each = each->rejected) {
        int64_t rows = range_size(each->kept);
        memcpy(into.tokens, each->sequence.tokens.ids + each->kept.first, rows * sizeof *into.tokens);
        memcpy(into.labels, each->sequence.labels.ids + each->kept.first, rows * sizeof *into.labels);
        if (each->kept.first > 0) into.labels[0] = NO_LABEL;
        into.tokens += rows;
        into.labels += rows;
    }
    for (const Sample *each = s; each && into.grids; each = with_other_pictures(each)) {
        for (const Visual *v = each->visuals; v < each->visuals + each->n_visuals; v++)
            for (int64_t tile = v->first_tile; tile < v->first_tile + v->tiles; tile++)
                into.grids[tile] = (TileGrid){.columns = v->grid.width, .rows = v->grid.height};
        into.grids += each->sequence.tiles;
    }
    return sample_decode(s, draw, into.pixels, fault);
}

void sample_free(Sample *s) {
    if (s->rejected) sample_free(s->rejected);
    free(s->rejected);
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
                  .pixels = NEW(uint8_t, capacity.tiles * tile_bytes(options)),
                  .grids = is_seen_whole(options) ? NEW(TileGrid, capacity.tiles) : NULL};
}

Pack pack_for_sample(const DataOptions *options, PackedSample sample) {
    Pack pack = pack_create(options, (Capacity){.rows = sample.rows, .tiles = sample.tiles, .samples = 1});
    pack.n_samples = 1;
    pack.rows = sample.rows;
    pack.tiles = sample.tiles;
    pack.samples[0] = sample;
    return pack;
}

void pack_free(Pack *pack) {
    free(pack->samples);
    free(pack->tokens);
    free(pack->labels);
    free(pack->pixels);
    free(pack->grids);
    *pack = (Pack){0};
}

/* No limit on the length applies. */
static bool pack_question(Sample *s, const Template *template, const Source *source, Pack *pack, Fault *fault) {
    if (!complete(s, template, source, 0, NULL, fault) || !make_question(s, fault)) return false;
    if (!sample_measure_whole(s, template, fault)) return false;
    *pack = pack_for_sample(template->options, (PackedSample){.rows = s->measure.rows, .tiles = s->measure.tiles});
    return sample_write(s, (Draw){0}, *pack, fault);
}

bool pack_from_prompt(const DataOptions *options, const Tokenizer *tokenizer, const char *prompt, const Strings *images,
                      Pack *pack, Error *err) {
    *pack = (Pack){0};
    Source source = {.folders = {(char *[]){""}, 1}, .max_dynamic_patch = options->max_dynamic_patch};
    Sample s = {.record.rules = options->chat->rules};
    text_append_string(&record_add_turn(&s.record, ROLE_USER)->text, prompt);
    for (int i = 0; images && i < images->count; i++)
        APPEND(s.record.visuals[VISUAL_IMAGE].names, s.record.visuals[VISUAL_IMAGE].count, images->items[i]);
    Template template;
    Fault fault;
    bool ok = template_create(&template, options, tokenizer, err) &&
              (pack_question(&s, &template, &source, pack, &fault) || fail(err, "the question: %s", fault.why.text));
    template_free(&template);
    sample_free(&s);
    if (!ok) pack_free(pack);
    return ok;
}
