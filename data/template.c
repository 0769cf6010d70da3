/* Each turn is "<|im_start|>ROLE\n", its text and "<|im_end|>\n", tokenized alone. An answer and its <|im_end|> are
 * labelled. Plain text has no frame, and all of it but the images is labelled. */
#include "data/template.h"

#include <stdlib.h>

#include "base/memory.h"

#define TURN_END "<|im_end|>\n"

static const char *const HEADERS[] = {"<|im_start|>system\n", "<|im_start|>user\n", "<|im_start|>assistant\n", ""};
static const char *const PLACEHOLDERS[] = {"<image>", "<video>"};
enum { PLACEHOLDER_BYTES = sizeof "<image>" - 1 };

Template template_create(const DataOptions *options, const Tokenizer *tokenizer) {
    Template t = {options, tokenizer, .image_start = tokenizer_added_id(tokenizer, "<img>"),
                  .image_slot = tokenizer_added_id(tokenizer, "<IMG_CONTEXT>"),
                  .image_end = tokenizer_added_id(tokenizer, "</img>")};
    const char *system = "<|im_start|>system\n" INTERNVL_SYSTEM TURN_END, *answer = HEADERS[ROLE_ASSISTANT];
    if (options->tile_tokens > 0) tokenizer_encode(tokenizer, system, strlen(system), &t.default_system);
    tokenizer_encode(tokenizer, answer, strlen(answer), &t.answer_header);
    return t;
}

void template_free(Template *t) {
    free(t->default_system.ids);
    free(t->answer_header.ids);
}

bool template_takes_images(const Template *t) {
    return t->options->tile_tokens > 0 && t->image_start >= 0 && t->image_slot >= 0 && t->image_end >= 0;
}

static bool shows_visuals(const Turn *turn) { return turn->role == ROLE_USER || turn->role == ROLE_PLAIN; }

static bool has_placeholder_at(const Turn *turn, int64_t at, int kind) {
    return turn->text.data[at] == '<' && starts_with(turn->text.data + at, PLACEHOLDERS[kind]);
}

int64_t template_placeholders(const Record *record, int kind) {
    int64_t count = 0;
    for (const Turn *turn = record->turns; turn < record->turns + record->n_turns; turn++)
        for (int64_t at = 0; shows_visuals(turn) && at < turn->text.size; at++)
            count += has_placeholder_at(turn, at, kind);
    return count;
}

bool template_add_placeholders(Record *record, Fault *fault) {
    Turn *first = record->turns, *end = first + record->n_turns;
    while (first < end && !shows_visuals(first)) first++;
    for (int kind = VISUAL_KINDS - 1; kind >= 0; kind--) {
        int64_t missing =
            record->visuals[kind].count ? record->visuals[kind].count - template_placeholders(record, kind) : 0;
        if (missing <= 0) continue;
        if (first == end) return blame(fault, CAUSE_SLOTS, "there is no turn of the user to show the image in");
        Text text = {0};
        while (missing-- > 0) text_printf(&text, "%s\n", PLACEHOLDERS[kind]);
        text_append(&text, first->text.data, first->text.size);
        free(first->text.data);
        first->text = text;
    }
    return true;
}

/* Lengthens the tokens within the power of two that APPEND expects. */
static int32_t *extend(Tokens *tokens, int64_t count) {
    int64_t capacity = 1;
    while (capacity < tokens->count + count) capacity *= 2;
    tokens->ids = reallocate(tokens->ids, capacity, sizeof *tokens->ids);
    tokens->count += count;
    return tokens->ids + tokens->count - count;
}

static void append_tokens(Tokens *tokens, const Tokens *more) {
    if (more->count) memcpy(extend(tokens, more->count), more->ids, more->count * sizeof *more->ids);
}

/* Labels the rows that have no label yet: those from `first` to before `end` with their token, others with none. */
static void add_labels(Sequence *s, int64_t first, int64_t end) {
    int64_t row = s->labels.count;
    extend(&s->labels, s->tokens.count - row);
    for (; row < s->tokens.count; row++) s->labels.ids[row] = row >= first && row < end ? s->tokens.ids[row] : NO_LABEL;
}

typedef struct {
    const Template *template;
    Sequence *out;
    Text pending; /* not yet tokenized */
    Visual *next[VISUAL_KINDS];
    int left[VISUAL_KINDS];
} Writer;

static void put(Writer *w, const char *string) { text_append_string(&w->pending, string); }

static void flush(Writer *w) {
    tokenizer_encode(w->template->tokenizer, w->pending.data, w->pending.size, &w->out->tokens);
    w->pending.size = 0;
}

static void write_image(Writer *w, int64_t tiles, bool label_text) {
    Sequence *out = w->out;
    flush(w);
    add_labels(out, 0, label_text ? INT64_MAX : 0);
    int64_t slots = tiles * w->template->options->tile_tokens;
    int32_t *ids = extend(&out->tokens, slots + 2);
    for (int64_t i = 1; i <= slots; i++) ids[i] = w->template->image_slot;
    ids[0] = w->template->image_start, ids[slots + 1] = w->template->image_end;
    add_labels(out, 0, 0);
    out->tiles += tiles, out->images_end = out->tokens.count;
}

static void write_visual(Writer *w, int kind, bool label_text) {
    Visual *visual = w->next[kind]++;
    w->left[kind]--;
    visual->first_tile = w->out->tiles;
    if (kind == VISUAL_IMAGE) write_image(w, visual->tiles, label_text);
    for (int64_t frame = 1; kind == VISUAL_VIDEO && frame <= visual->tiles; frame++) {
        text_printf(&w->pending, "%sFrame-%ld: ", frame > 1 ? "\n" : "", frame);
        write_image(w, 1, label_text);
    }
}

/* Placeholders beyond the record's visuals stay text. */
static void write_text(Writer *w, const Turn *turn) {
    int64_t start = 0;
    for (int64_t at = 0; shows_visuals(turn) && w->left[0] + w->left[1] > 0 && at < turn->text.size; at++)
        for (int kind = 0; kind < VISUAL_KINDS; kind++) {
            if (w->left[kind] == 0 || !has_placeholder_at(turn, at, kind)) continue;
            text_append(&w->pending, turn->text.data + start, at - start);
            write_visual(w, kind, turn->role == ROLE_PLAIN);
            start = at + PLACEHOLDER_BYTES;
        }
    text_append(&w->pending, turn->text.data + start, turn->text.size - start);
}

static void write_turn(Writer *w, const Turn *turn, const Text *tools) {
    int64_t first = w->out->tokens.count;
    put(w, HEADERS[turn->role]);
    write_text(w, turn);
    if (turn->role == ROLE_SYSTEM && tools->size) put(w, turn->text.size ? "\n\n" : ""), put(w, tools->data);
    if (turn->role != ROLE_PLAIN) put(w, TURN_END);
    flush(w);
    if (turn->role == ROLE_ASSISTANT && !turn->silent)
        add_labels(w->out, first + w->template->answer_header.count, w->out->tokens.count - 1);
    else
        add_labels(w->out, 0, turn->role == ROLE_PLAIN ? INT64_MAX : 0);
}

static void write_default_system(Writer *w, const Text *tools) {
    const char *text = w->template->default_system.count ? INTERNVL_SYSTEM : "";
    if (tools->size)
        write_turn(w, &(Turn){ROLE_SYSTEM, .text = text_view(text)}, tools);
    else
        append_tokens(&w->out->tokens, &w->template->default_system);
    add_labels(w->out, 0, 0);
}

void template_apply(const Template *t, const Record *record, Visual *visuals, Sequence *sequence) {
    sequence->tokens.count = sequence->labels.count = sequence->tiles = sequence->images_end = 0;
    int images = record->visuals[VISUAL_IMAGE].count, videos = record->visuals[VISUAL_VIDEO].count;
    Writer w = {t, sequence, .next = {visuals, visuals + images}, .left = {images, videos}};
    Role opening = record->turns[0].role;
    if (opening != ROLE_SYSTEM && opening != ROLE_PLAIN) write_default_system(&w, &record->tools);
    for (int i = 0; i < record->n_turns; i++) write_turn(&w, &record->turns[i], &record->tools);
    free(w.pending.data);
}

void template_open_answer(const Template *t, Sequence *sequence) {
    append_tokens(&sequence->tokens, &t->answer_header);
    add_labels(sequence, 0, 0);
}
