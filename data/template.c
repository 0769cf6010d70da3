/* Text gathers until the labelling changes or a run of slots comes, and is then tokenized as one stretch. */
#include "data/template.h"

#include <stdlib.h>

#include "base/hash.h"
#include "base/memory.h"
#include "base/number.h"
#include "data/python_json.h"
#include "data/thinking.h"

static const char *or_empty(const char *string) { return string ? string : ""; }

const char *template_begin(const ChatFormat *chat, const Tokenizer *tokenizer) {
    return chat->begin ? chat->begin : tokenizer_bos(tokenizer);
}

int32_t template_image_token(const ChatFormat *chat, const Tokenizer *tokenizer) {
    return chat->image_token ? tokenizer_added_id(tokenizer, chat->image_token) : -1;
}

const char *template_lacked_token(const ChatFormat *chat, const Tokenizer *tokenizer) {
    for (int i = 0; i < MAX_NEEDED_TOKENS && chat->needs[i]; i++)
        if (tokenizer_added_id(tokenizer, chat->needs[i]) < 0) return chat->needs[i];
    return NULL;
}

bool template_stops_at(const ChatFormat *chat, const Tokenizer *tokenizer, int32_t id) {
    for (int i = 0; i < MAX_STOP_TOKENS && chat->stop_tokens[i]; i++)
        if (id == tokenizer_added_id(tokenizer, chat->stop_tokens[i])) return true;
    return false;
}

const char *template_answer_text(const ChatFormat *chat, const char *generated) {
    return chat->space && starts_with(generated, chat->space) ? generated + strlen(chat->space) : generated;
}

static int64_t count_tokens(const Tokenizer *tokenizer, const char *text) {
    Tokens tokens = {0};
    tokenizer_encode(tokenizer, text, strlen(text), &tokens);
    free(tokens.ids);
    return tokens.count;
}

/* The first <marker> in the text that is not a token of its own, and so would be spelled out in pieces; or "". */
static Str missing_marker(const Tokenizer *tokenizer, const char *text) {
    for (const char *at = strchr(or_empty(text), '<'); at; at = strchr(at + 1, '<')) {
        Str marker = strf("%.*s", (int)strcspn(at, ">") + 1, at);
        if (tokenizer_added_id(tokenizer, marker.text) < 0) return marker;
    }
    return (Str){""};
}

/* A tokenizer has tokens for only so many rows and columns of tiles. */
static bool check_grid_tokens(const Template *t, Error *err) {
    const DataOptions *o = t->options;
    if (!t->chat->tile_open || o->image.tile_tokens == 0) return true;
    int64_t limit = grid_limit(o, o->max_dynamic_patch, 1);
    for (int side = 2; side <= limit; side++) {
        Str missing = missing_marker(t->tokenizer, strf(t->chat->tile_open, side, side).text);
        if (missing.text[0])
            return fail(err, "a picture may get %ld tiles along a side, but the tokenizer has no %s; use %s", limit,
                        missing.text, grid_limit_flag(o, side - 1, 1).text);
    }
    return true;
}

bool template_create(Template *t, const DataOptions *options, const Tokenizer *tokenizer, Error *err) {
    const ChatFormat *chat = options->chat;
    *t = (Template){.options = options,
                    .chat = chat,
                    .tokenizer = tokenizer,
                    .slot = template_image_token(chat, tokenizer),
                    .header_tokens = count_tokens(tokenizer, or_empty(chat->headers[ROLE_ASSISTANT])),
                    .separator_tokens = count_tokens(tokenizer, or_empty(chat->separator))};
    if (chat->rules == RULES_INTERNVL && chat->default_system) {
        char *turn = format_string("%s%s%s%s%s", or_empty(chat->headers[ROLE_SYSTEM]), or_empty(chat->space),
                                   chat->default_system, or_empty(chat->end), or_empty(chat->separator));
        tokenizer_encode(tokenizer, turn, strlen(turn), &t->default_system);
        free(turn);
    }
    const char *lacked = template_lacked_token(chat, tokenizer);
    if (lacked)
        return fail(err,
                    "the template %s needs the token %s, which the model's tokenizer lacks; give another --template",
                    chat->name, lacked);
    return check_tiling(options, err) && check_grid_tokens(t, err);
}

void template_free(Template *t) { free(t->default_system.ids); }

static uint64_t hash_strings(uint64_t hash, const char *const *strings, int count) {
    for (int i = 0; i < count; i++) hash = strings[i] ? hash_string(hash, strings[i]) : hash_number(hash, 0);
    return hash;
}

static uint64_t hash_flags(uint64_t hash, const DataOptions *o) {
    Text columns = {0};
    python_dumps(&columns, o->columns);
    const char *texts[] = {o->system, columns.data};
    int64_t choices[] = {o->labelling, o->ignore_empty_think, o->truncation_strategy, o->model_name.count,
                         o->plain_boxes};
    hash = hash_strings(hash_bytes(hash, choices, sizeof choices), texts, COUNT_OF(texts));
    free(columns.data);
    hash = hash_strings(hash, (const char *const *)o->model_name.items, o->model_name.count);
    return hash_strings(hash, (const char *const *)o->model_author.items, o->model_author.count);
}

uint64_t template_hash(const Template *t) {
    const ChatFormat *c = t->chat;
    const ToolFormat *tools = c->tools ? c->tools : &(ToolFormat){0};
    const char *turns[] = {c->begin,          c->end,         c->separator, c->space, c->default_system,
                           c->empty_thinking, c->after_system};
    const char *pictures[] = {c->image_token, c->image_open, c->image_close, c->after_image, c->after_added_tag};
    const char *grids[] = {c->tile_open, c->row_end, c->grid_end, c->frame_open, c->frame_separator};
    const char *tool_text[] = {tools->list_open,  tools->list_close,    tools->call_open,
                               tools->call_close, tools->response_open, tools->response_close};
    const GroundingFormat *grounding = c->grounding ? c->grounding : &(GroundingFormat){0};
    const char *objects[] = {grounding->ref_open, grounding->ref_close, grounding->box_open, grounding->box_close};
    int64_t switches[] = {c->rules, c->thinks, c->path_open != NULL, c->trims, c->strips_newlines};
    uint64_t hash = hash_bytes(tokenizer_hash(t->tokenizer), switches, sizeof switches);
    hash = hash_flags(hash, t->options);
    hash = hash_strings(hash, c->headers, CHAT_ROLES);
    hash = hash_strings(hash, c->stop_tokens, MAX_STOP_TOKENS);
    hash = hash_strings(hash, objects, COUNT_OF(objects));
    hash = hash_strings(hash, turns, COUNT_OF(turns));
    hash = hash_strings(hash, pictures, COUNT_OF(pictures));
    hash = hash_strings(hash, grids, COUNT_OF(grids));
    return hash_strings(hash, tool_text, COUNT_OF(tool_text));
}

bool template_check_visuals(const Template *t, const Record *record, Fault *fault) {
    const ChatFormat *chat = t->chat;
    int videos = record->visuals[VISUAL_VIDEO].count;
    if (record->visuals[VISUAL_IMAGE].count + videos == 0) return true;
    if (t->options->image.tile_tokens == 0)
        return blame(fault, CAUSE_NO_VISION, "it has an image, but the model has no vision part");
    if (!chat->image_token)
        return blame(fault, CAUSE_TEMPLATE, "it has an image, which the template %s cannot write", chat->name);
    if (videos > 0 && !chat->frame_open)
        return blame(fault, CAUSE_TEMPLATE, "it has a video, which the template %s cannot write", chat->name);
    const char *markers[] = {chat->image_open, chat->image_token, chat->image_close};
    for (int i = 0; i < COUNT_OF(markers); i++) {
        Str missing = missing_marker(t->tokenizer, markers[i]);
        if (missing.text[0])
            return blame(fault, CAUSE_NO_VISION, "it has an image, but the model's tokenizer has no %s", missing.text);
    }
    return true;
}

typedef struct {
    const Template *template;
    const ChatFormat *chat;
    const Record *record;
    int last_round; /* its first turn */
    Sequence *out;
    Text pending;  /* not yet tokenized */
    bool labelled; /* whether the pending text is */
    bool in_turn;  /* the system text has opened the question's */
    Visual *next[VISUAL_KINDS];
    int left[VISUAL_KINDS];
} Renderer;

/* Lengthens the tokens within the power of two that APPEND expects, and returns the new ones. */
static int32_t *extend(Tokens *tokens, int64_t count) {
    int64_t capacity = 1;
    while (capacity < tokens->count + count) capacity *= 2;
    tokens->ids = reallocate(tokens->ids, capacity, sizeof *tokens->ids);
    tokens->count += count;
    return tokens->ids + tokens->count - count;
}

static void label_new_rows(Sequence *s, bool labelled) {
    int64_t first = s->labels.count;
    extend(&s->labels, s->tokens.count - first);
    for (int64_t row = first; row < s->tokens.count; row++)
        s->labels.ids[row] = labelled ? s->tokens.ids[row] : NO_LABEL;
}

static void put(Renderer *r, const char *string) { text_append_string(&r->pending, or_empty(string)); }

static void flush(Renderer *r) {
    if (r->pending.size == 0) return;
    tokenizer_encode(r->template->tokenizer, r->pending.data, r->pending.size, &r->out->tokens);
    label_new_rows(r->out, r->labelled);
    r->pending.size = 0;
}

static void set_labelled(Renderer *r, bool labelled) {
    if (labelled != r->labelled) flush(r);
    r->labelled = labelled;
}

static void write_slots(Renderer *r, int64_t tiles) {
    flush(r);
    int64_t slots = tiles * r->template->options->image.tile_tokens;
    int32_t *ids = extend(&r->out->tokens, slots);
    for (int64_t i = 0; i < slots; i++) ids[i] = r->template->slot;
    label_new_rows(r->out, false);
    r->out->tiles += tiles;
}

static void write_grid(Renderer *r, Size grid) {
    for (int row = 1; row <= grid.height; row++) {
        for (int column = 1; column <= grid.width; column++) {
            text_printf(&r->pending, r->chat->tile_open, row, column);
            write_slots(r, 1);
        }
        put(r, r->chat->row_end);
    }
    put(r, r->chat->grid_end);
}

/* No part of a picture is labelled. It opens and closes with tokens of their own, so a cut there changes no other. */
static void write_picture(Renderer *r, Size grid, int64_t tiles) {
    bool in_labelled_text = r->labelled;
    set_labelled(r, false);
    flush(r);
    if (r->out->tiles == 0) r->out->images_start = r->out->tokens.count;
    if (r->chat->tile_open && tiles > 1) {
        write_grid(r, grid);
        tiles -= grid.width * grid.height;
    }
    put(r, r->chat->image_open);
    write_slots(r, tiles);
    put(r, r->chat->image_close);
    flush(r);
    r->out->images_end = r->out->tokens.count;
    put(r, r->chat->after_image);
    set_labelled(r, in_labelled_text);
}

static void write_visual(Renderer *r, VisualKind kind) {
    Visual *visual = r->next[kind]++;
    r->left[kind]--;
    visual->first_tile = r->out->tiles;
    if (kind == VISUAL_IMAGE) {
        write_picture(r, visual->grid, visual->tiles);
        return;
    }
    for (int frame = 1; frame <= visual->tiles; frame++) {
        if (frame > 1) put(r, r->chat->frame_separator);
        text_printf(&r->pending, r->chat->frame_open, frame);
        write_picture(r, visual->grid, 1);
    }
}

/* Tags beyond the record's visuals stay text. */
static void write_text(Renderer *r, const Turn *turn) {
    int64_t start = 0;
    for (int64_t at = 0; r->left[VISUAL_IMAGE] + r->left[VISUAL_VIDEO] > 0 && at < turn->text.size; at++)
        for (VisualKind kind = 0; kind < VISUAL_KINDS; kind++) {
            if (r->left[kind] == 0 || !turn_has_tag_at(turn, at, kind)) continue;
            text_append(&r->pending, turn->text.data + start, at - start);
            write_visual(r, kind);
            start = at + strlen(TAGS[kind]);
        }
    text_append(&r->pending, turn->text.data + start, turn->text.size - start);
}

/* For a turn that was tokenized whole, from row `first` on. */
static void label_whole_answer(Renderer *r, int64_t first) {
    Sequence *out = r->out;
    out->answer_start = first + r->template->header_tokens;
    for (int64_t row = out->answer_start; row < out->tokens.count - r->template->separator_tokens; row++)
        out->labels.ids[row] = out->tokens.ids[row];
}

static void write_space(Renderer *r, const Turn *turn) {
    bool starts_with_picture = r->left[VISUAL_IMAGE] > 0 && turn_has_tag_at(turn, 0, VISUAL_IMAGE);
    if (!turn->continues && !starts_with_picture) put(r, r->chat->space);
}

/* One part of an answer, by ms-swift's rules. */
static void write_part(Renderer *r, const Turn *turn) {
    const DataOptions *o = r->template->options;
    bool is_history = o->labelling == LABEL_LAST_ROUND && turn - r->record->turns < r->last_round;
    bool labelled = turn->loss == LOSS_UNSAID ? !is_history : turn->loss == LOSS_ON;
    Text whole = {0};
    if (!turn->continues && !is_history && !starts_thinking(&turn->text))
        text_append_string(&whole, or_empty(r->chat->empty_thinking));
    text_append(&whole, turn->text.data, turn->text.size);
    int64_t ignored = o->ignore_empty_think ? empty_thinking_size(&whole) : 0;
    if (ignored > 0) {
        set_labelled(r, false);
        write_space(r, turn);
        text_append(&r->pending, whole.data, ignored);
    }
    set_labelled(r, labelled);
    if (!turn->continues) r->out->answer_start = r->out->tokens.count;
    if (ignored == 0) write_space(r, turn);
    write_text(r, &(Turn){.takes_tags = true, .text = {.data = whole.data + ignored, .size = whole.size - ignored}});
    free(whole.data);
}

static bool ends_itself(const ChatFormat *chat, const Turn *answer) {
    for (int i = 0; i < MAX_STOP_TOKENS && chat->stop_tokens[i]; i++)
        if (ends_with(answer->text.data, chat->stop_tokens[i])) return true;
    return false;
}

/* The last end is always labelled. Any other is if the token before it is. */
static void end_answer(Renderer *r, const Turn *last_part, bool is_last) {
    if (is_last && ends_itself(r->chat, last_part)) return;
    flush(r);
    const Tokens *labels = &r->out->labels;
    bool follows_label = labels->count > 0 && labels->ids[labels->count - 1] != NO_LABEL;
    set_labelled(r, is_last || follows_label || r->template->options->labelling == LABEL_ALL);
    put(r, r->chat->end);
}

static void write_text_with_tools(Renderer *r, const Turn *system) {
    if (r->chat->tools->list_first) {
        put(r, r->record->tools.data);
        if (system->text.size > 0) put(r, "\n\n");
        write_text(r, system);
    } else {
        write_text(r, system);
        if (system->text.size > 0 || r->chat->rules == RULES_SWIFT) put(r, "\n\n");
        put(r, r->record->tools.data);
    }
}

static void write_turn(Renderer *r, const Turn *turn) {
    const ChatFormat *chat = r->chat;
    bool whole = chat->rules == RULES_INTERNVL, is_answer = turn->role == ROLE_ASSISTANT;
    bool is_last = turn == record_last_turn(r->record);
    if (whole) flush(r);
    int64_t first = r->out->tokens.count;
    if (!turn->continues && !r->in_turn) put(r, chat->headers[turn->role]);
    r->in_turn = turn->role == ROLE_SYSTEM && chat->after_system;
    if (r->in_turn) {
        write_text(r, turn);
        put(r, chat->after_system);
        return;
    }
    if (is_answer && !whole) {
        write_part(r, turn);
        if (!is_last && turn[1].continues) return;
        end_answer(r, turn, is_last);
    } else {
        write_space(r, turn);
        if (turn->role == ROLE_SYSTEM && r->record->tools.size > 0)
            write_text_with_tools(r, turn);
        else
            write_text(r, turn);
        put(r, chat->end);
    }
    set_labelled(r, r->template->options->labelling == LABEL_ALL);
    if (!is_last || whole) put(r, chat->separator);
    if (is_answer && whole && turn->loss != LOSS_OFF) {
        flush(r);
        label_whole_answer(r, first);
    }
}

static void write_default_system(Renderer *r) {
    const Tokens *ready = &r->template->default_system;
    bool has_tools = r->record->tools.size > 0;
    if (ready->count > 0 && !has_tools) {
        flush(r);
        memcpy(extend(&r->out->tokens, ready->count), ready->ids, ready->count * sizeof *ready->ids);
        label_new_rows(r->out, false);
    } else if (r->chat->default_system || has_tools) {
        write_turn(r, &(Turn){.role = ROLE_SYSTEM, .text = text_view(or_empty(r->chat->default_system))});
    }
}

static void write_conversation(Renderer *r) {
    const Record *record = r->record;
    set_labelled(r, r->template->options->labelling == LABEL_ALL);
    if (record->turns[0].role != ROLE_SYSTEM) write_default_system(r);
    for (const Turn *turn = record->turns; turn <= record_last_turn(record); turn++) {
        bool opens = turn == record->turns || turn[-1].role == ROLE_SYSTEM;
        if (opens && turn->role == ROLE_ASSISTANT && r->chat->rules == RULES_SWIFT)
            write_turn(r, &(Turn){.role = ROLE_USER, .text = text_view("")});
        bool is_empty_system = turn->role == ROLE_SYSTEM && turn->text.size == 0 && record->tools.size == 0;
        if (!is_empty_system || r->chat->rules == RULES_INTERNVL || r->chat->after_system) write_turn(r, turn);
    }
    if (r->chat->rules == RULES_SWIFT && record_last_turn(record)->role == ROLE_USER) {
        put(r, r->chat->headers[ROLE_ASSISTANT]); /* of the answer that the record lacks */
        set_labelled(r, false);
        put(r, r->chat->empty_thinking);
    }
}

void template_apply(const Template *t, const Record *record, Visual *visuals, Sequence *sequence) {
    *sequence = (Sequence){.tokens.ids = sequence->tokens.ids, .labels.ids = sequence->labels.ids};
    int images = record->visuals[VISUAL_IMAGE].count, videos = record->visuals[VISUAL_VIDEO].count;
    Renderer r = {.template = t,
                  .chat = t->chat,
                  .record = record,
                  .last_round = record_last_round(record),
                  .out = sequence,
                  .next = {[VISUAL_IMAGE] = visuals, [VISUAL_VIDEO] = visuals + images},
                  .left = {[VISUAL_IMAGE] = images, [VISUAL_VIDEO] = videos}};
    put(&r, template_begin(t->chat, t->tokenizer));
    if (record->plain) {
        set_labelled(&r, true);
        write_text(&r, &record->turns[0]);
    } else {
        write_conversation(&r);
    }
    flush(&r);
    if (t->chat->rules == RULES_SWIFT && sequence->labels.count > 0) sequence->labels.ids[0] = NO_LABEL;
    free(r.pending.data);
}
