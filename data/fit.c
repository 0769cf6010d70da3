#include "data/fit.h"

#include "base/number.h"
#include "data/earlier.h"

static void drop_answer(Sequence *sequence) {
    sequence->tokens.count = sequence->answer_start;
    sequence->labels.count = sequence->answer_start;
    for (int64_t row = 0; row < sequence->labels.count; row++) sequence->labels.ids[row] = NO_LABEL;
}

/* Templates the record with each picture and video within the limit, unless it already stands so. */
static void lay_out(Sample *s, const Template *template, int64_t limit) {
    if (s->rejected) lay_out(s->rejected, template, limit);
    bool changed = s->sequence.tokens.count == 0;
    for (int i = 0; i < s->n_visuals; i++) {
        int64_t before = s->visuals[i].tiles;
        visual_divide(&s->visuals[i], limit);
        if (s->visuals[i].tiles != before) changed = true;
    }
    if (!changed) return;
    template_apply(template, &s->record, s->visuals, &s->sequence);
    if (s->is_question) drop_answer(&s->sequence);
}

static bool show_the_same(const Sample *a, const Sample *b) {
    for (VisualKind kind = 0; kind < VISUAL_KINDS; kind++) {
        if (a->record.visuals[kind].count != b->record.visuals[kind].count) return false;
        for (int i = 0; i < a->record.visuals[kind].count; i++)
            if (strcmp(a->record.visuals[kind].names[i], b->record.visuals[kind].names[i]) != 0) return false;
    }
    for (int i = 0; i < a->n_visuals; i++)
        if (a->visuals[i].first_tile != b->visuals[i].first_tile) return false;
    return true;
}

const Sample *with_other_pictures(const Sample *s) {
    return s->rejected && !show_the_same(s, s->rejected) ? s->rejected : NULL;
}

static int64_t count_all_tiles(const Sample *s) {
    const Sample *other = with_other_pictures(s);
    return s->sequence.tiles + (other ? other->sequence.tiles : 0);
}

/* A pair is not cut to fit a pack, since either conversation could give way. */
static int64_t row_limit(const DataOptions *o) {
    return o->use_packed_ds && !o->pairs ? min64(o->max_seq_length, o->max_packed_tokens) : o->max_seq_length;
}

static bool has_room_for_rows(const DataOptions *o, int64_t rows) {
    return !o->use_packed_ds || rows <= o->max_packed_tokens;
}

static bool has_room_for_tiles(const DataOptions *o, int64_t tiles) {
    return !o->use_packed_ds || o->num_images_expected <= 0 ||
           in_tile_units(&o->image, tiles) <= o->num_images_expected;
}

static bool fits_whole(const Sample *s, const DataOptions *o) {
    int64_t rows = s->sequence.tokens.count, more = s->rejected ? s->rejected->sequence.tokens.count : 0;
    return max64(rows, more) <= row_limit(o) && has_room_for_rows(o, rows + more) &&
           has_room_for_tiles(o, count_all_tiles(s));
}

/* The highest limit up to `high` at which nothing is cut, or else the lowest. A whole picture has too many to try in
 * turn, and its tiles only grow with the limit. */
static int64_t bisect_tiles(Sample *s, const Template *template, int64_t high) {
    int64_t low = min64(template->options->image_min_token_num, high);
    while (low < high) {
        int64_t middle = (low + high + 1) / 2;
        lay_out(s, template, middle);
        if (fits_whole(s, template->options))
            low = middle;
        else
            high = middle - 1;
    }
    lay_out(s, template, low);
    return low;
}

static int64_t highest_limit(const Sample *s) {
    int64_t limit = s->rejected ? highest_limit(s->rejected) : 1;
    for (int i = 0; i < s->n_visuals; i++) limit = max64(limit, s->visuals[i].limit);
    return limit;
}

/* Lowers the limit on tiles until nothing is cut, or to one tile an image. Returns the limit that it reached. */
static int64_t lower_tiles(Sample *s, const Template *template) {
    int64_t limit = highest_limit(s);
    if (is_seen_whole(template->options) && !fits_whole(s, template->options)) return bisect_tiles(s, template, limit);
    while (limit > 1 && !fits_whole(s, template->options)) {
        limit--;
        lay_out(s, template, limit);
    }
    return limit;
}

/* Adds to a fault the flag with which the sample would have fitted, if there is one. */
static void suggest_fewer_tiles(Sample *s, const Template *template, Fault *fault) {
    int64_t limit = lower_tiles(s, template), images = s->record.visuals[VISUAL_IMAGE].count;
    if (!fits_whole(s, template->options)) return;
    Str flag = images > 0 ? grid_limit_flag(template->options, limit, sharing_tiles(&s->record))
                          : strf("--max_num_frame %ld", limit);
    error_set(&fault->why, "%s, or %s", fault->why.text, flag.text);
}

static bool check_tokens(const Sample *s, const Template *template, Fault *fault) {
    const DataOptions *o = template->options;
    const Tokens *tokens = &s->sequence.tokens;
    int64_t slots = 0, highest = 0;
    for (int64_t i = 0; i < tokens->count; i++) {
        if (tokens->ids[i] == template->slot) slots++;
        highest = max64(highest, tokens->ids[i]);
    }
    if (s->sequence.images_end > tokens->count)
        return blame(fault, CAUSE_SLOTS, "the answer that is to be generated shows a picture");
    if (o->image.tile_tokens > 0 && slots != s->sequence.tiles * o->image.tile_tokens)
        return blame(fault, CAUSE_SLOTS,
                     "its text holds %s with no picture for it, so the image slots do not match the tiles",
                     template->chat->image_token);
    if (o->vocabulary > 0 && highest >= o->vocabulary)
        return blame(fault, CAUSE_VOCABULARY, "it has token %ld, but the model's table has %ld rows", highest,
                     o->vocabulary);
    return true;
}

/* Nothing predicts the first row, so its label does not count. */
static int32_t count_labels(const Sample *s, Range rows) {
    int32_t count = 0;
    for (int64_t i = rows.first + 1; i < rows.end; i++)
        if (s->sequence.labels.ids[i] != NO_LABEL) count++;
    return count;
}

static void add_views(Views *views, const Sample *s) {
    for (const Visual *v = s->visuals; v < s->visuals + s->n_visuals; v++) {
        int64_t view = is_seen_whole(v->options) ? v->tiles : 1;
        views->largest = max64(views->largest, view);
        views->pairs += (float)(v->tiles * view);
    }
}

static void cut_and_measure(Sample *s, int64_t most_rows, Truncation truncation) {
    s->measure = (Measure){.tiles = count_all_tiles(s), .unseen = earlier_unseen(s)};
    for (Sample *each = s; each; each = each->rejected) {
        int64_t length = each->sequence.tokens.count, rows = min64(length, most_rows);
        each->kept = truncation == TRUNCATE_LEFT ? (Range){length - rows, length} : (Range){0, rows};
        s->measure.rows += rows;
        s->measure.length += length;
        s->measure.labelled += count_labels(each, each->kept);
    }
    for (const Sample *each = s; each; each = with_other_pictures(each)) add_views(&s->views, each);
}

/* What the cut would spoil, or NULL. Pictures stay whole, and so does a question that is to be answered. */
static const char *harm_of_cut(const Sample *s, const DataOptions *o) {
    Range all = {0, s->sequence.tokens.count};
    if (range_size(s->kept) == all.end) return NULL;
    if (s->sequence.images_end > s->kept.end) return "fall before the end of an image";
    if (s->sequence.tiles > 0 && s->sequence.images_start < s->kept.first) return "fall after the start of an image";
    if (s->is_question) return "fall inside the question";
    if (count_labels(s, s->kept) == 0) return "leave no answer";
    if (o->truncation_strategy != TRUNCATE_DELETE) return NULL;
    if (!o->pairs) return "take --truncation_strategy right or left";
    return count_labels(s, s->kept) < count_labels(s, all) ? "fall inside an answer" : NULL;
}

static bool are_the_same(const Sample *a, const Sample *b, Range of_a, Range of_b) {
    const int32_t *left = a->sequence.tokens.ids + of_a.first, *right = b->sequence.tokens.ids + of_b.first;
    return range_size(of_a) == range_size(of_b) && memcmp(left, right, range_size(of_a) * sizeof *left) == 0 &&
           show_the_same(a, b);
}

static bool check_answers(const Sample *s, Fault *fault) {
    const Sample *rejected = s->rejected;
    for (const Sample *each = s; each && !s->is_question; each = each->rejected)
        if (count_labels(each, (Range){0, each->sequence.tokens.count}) == 0)
            return blame(fault, CAUSE_NO_LABEL, "it has no answer to learn from");
    return !rejected ||
           !are_the_same(s, rejected, (Range){0, s->sequence.tokens.count},
                         (Range){0, rejected->sequence.tokens.count}) ||
           blame(fault, CAUSE_SAME_PAIR, "its chosen and rejected conversations are the same");
}

/* The report takes the length that would fit from the measure. */
static bool check_cut(Sample *s, const DataOptions *o, Fault *fault) {
    const Sample *rejected = s->rejected;
    const char *harm = harm_of_cut(s, o);
    if (!harm && rejected) harm = harm_of_cut(rejected, o);
    if (!harm && rejected && are_the_same(s, rejected, s->kept, rejected->kept)) harm = "leave the two the same";
    if (!harm) return true;
    Str pack_too = {""};
    if (!has_room_for_rows(o, s->measure.length))
        pack_too = rejected ? strf(" with --max_packed_tokens %d", s->measure.length)
                            : strf(" with as many --max_packed_tokens");
    if (rejected) s->measure.length = max64(s->sequence.tokens.count, rejected->sequence.tokens.count);
    return blame(fault, CAUSE_TOO_LONG, "%s %d tokens, and a cut at %ld would %s; it needs --max_seq_length %d%s",
                 rejected ? "its longer conversation has" : "it has", s->measure.length, row_limit(o), harm,
                 s->measure.length, pack_too.text);
}

static bool check_room(const Sample *s, const DataOptions *o, Fault *fault) {
    Measure m = s->measure;
    if (!has_room_for_rows(o, m.rows))
        return blame(fault, CAUSE_PAIR_OVERFILLS,
                     "its two conversations have %d tokens, and a pack holds %ld; it needs --max_packed_tokens %d",
                     m.rows, o->max_packed_tokens, m.rows);
    return has_room_for_tiles(o, m.tiles) ||
           blame(fault, CAUSE_TOO_MANY_TILES,
                 "it has %d tiles, and a pack holds %ld; it needs --num_images_expected %ld", m.tiles,
                 o->num_images_expected * tile_unit(&o->image), in_tile_units(&o->image, m.tiles));
}

bool sample_fit(Sample *s, const Template *template, Fault *fault) {
    const DataOptions *o = template->options;
    lay_out(s, template, INT64_MAX);
    if (o->fit_tiles) lower_tiles(s, template);
    if (!check_tokens(s, template, fault) || (s->rejected && !check_tokens(s->rejected, template, fault))) return false;
    cut_and_measure(s, row_limit(o), o->truncation_strategy);
    if (!check_answers(s, fault)) return false;
    if (check_cut(s, o, fault) && check_room(s, o, fault)) return true;
    suggest_fewer_tiles(s, template, fault);
    return false;
}

bool sample_measure_whole(Sample *s, const Template *template, Fault *fault) {
    lay_out(s, template, INT64_MAX);
    cut_and_measure(s, INT32_MAX, TRUNCATE_RIGHT);
    return check_tokens(s, template, fault);
}

ChosenPart sample_chosen_part(const Sample *s) {
    if (!s->rejected) return (ChosenPart){0};
    return (ChosenPart){
        .rows = range_size(s->kept), .length = s->sequence.tokens.count, .labelled = count_labels(s, s->kept)};
}
