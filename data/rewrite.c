#include "data/rewrite.h"

#include <math.h>
#include <stdlib.h>

#include "data/thinking.h"
#include "data/values.h"

enum { BOX_SCALE = 1000 };

/* A walk through a text that replaces stretches of it, from left to right. */
typedef struct {
    Text *text, result;
    const char *rest; /* of the text, not yet in the result */
} Editor;

static Editor edit(Text *text) { return (Editor){.text = text, .rest = text->data}; }

/* Keeps the text up to `at`, and leaves out `size` bytes. What the caller appends to the result takes their place. */
static void cut(Editor *e, const char *at, int64_t size) {
    text_append(&e->result, e->rest, at - e->rest);
    e->rest = at + size;
}

static bool cut_next(Editor *e, const char *mark) {
    const char *at = e->result.size <= MAX_TEXT_BYTES ? strstr(e->rest, mark) : NULL;
    if (at) cut(e, at, strlen(mark));
    return at != NULL;
}

static void finish(Editor *e) {
    if (e->rest == e->text->data) return;
    cut(e, e->text->data + e->text->size, 0);
    free(e->text->data);
    *e->text = e->result;
}

/* `names` are the Chinese one and the English one, or one for both. */
static void fill_name(Text *text, const char *mark, Strings names, const Record *record) {
    if (names.count == 0) return;
    bool in_chinese = strcmp(json_member_string(record->json, "tag", ""), "zh") == 0;
    Editor e = edit(text);
    while (cut_next(&e, mark)) text_append_string(&e.result, names.items[in_chinese ? 0 : names.count - 1]);
    finish(&e);
}

/* A path is not empty, and lies on one line. */
static bool take_paths(Text *text, Record *record, const ChatFormat *chat, Error *err) {
    Editor e = edit(text);
    bool ok = true;
    for (const char *open = strstr(e.rest, chat->path_open); ok && open;) {
        const char *path = open + strlen(chat->path_open), *end = path;
        while (*end && *end != '\n' && (end == path || !starts_with(end, chat->path_close))) end++;
        if (starts_with(end, chat->path_close)) {
            json_t *name = json_stringn_nocheck(path, end - path);
            if (!record->paths_in_text) record->paths_in_text = json_array();
            json_array_append_new(record->paths_in_text, name);
            ok = record_add_visual(record, VISUAL_IMAGE, json_string_value(name), err);
            cut(&e, open, end + strlen(chat->path_close) - open);
            text_append_string(&e.result, TAGS[VISUAL_IMAGE]);
        }
        open = strstr(end, chat->path_open);
    }
    finish(&e);
    return ok;
}

static void strip_newlines(Text *text) {
    while (text->size > 0 && text->data[text->size - 1] == '\n') text->data[--text->size] = '\0';
    int64_t leading = strspn(text->data, "\n");
    text->size -= leading;
    memmove(text->data, text->data + leading, text->size + 1);
}

bool rewrite_turns(Record *record, const DataOptions *o, Fault *fault) {
    if (record->rules != RULES_SWIFT) return true;
    bool has_system = o->system && (o->system[0] || !o->chat->after_system); /* an empty one would leave a trace */
    if (has_system && !record->plain && record->turns[0].role != ROLE_SYSTEM)
        text_append_string(&record_insert_turn(record, 0, ROLE_SYSTEM)->text, o->system);
    bool seeks_paths = o->chat->path_open && o->image.tile_tokens > 0 && record->visuals[VISUAL_IMAGE].count == 0;
    int forgotten = o->chat->thinks && o->labelling == LABEL_LAST_ROUND ? record_last_round(record) : 0;
    for (int i = 0; i < record->n_turns; i++) {
        Turn *turn = &record->turns[i];
        if (turn->role == ROLE_SYSTEM) continue;
        fill_name(&turn->text, "{{NAME}}", o->model_name, record);
        fill_name(&turn->text, "{{AUTHOR}}", o->model_author, record);
        bool is_whole = !turn->continues && (turn == record_last_turn(record) || !turn[1].continues);
        if (o->chat->strips_newlines && turn->role == ROLE_ASSISTANT && is_whole && !record->plain)
            strip_newlines(&turn->text);
        if (i < forgotten && turn->role == ROLE_ASSISTANT && !turn->continues) remove_thinking(&turn->text);
        if (seeks_paths && !take_paths(&turn->text, record, o->chat, &fault->why)) return blame_as(fault, CAUSE_FORM);
    }
    return true;
}

/* Grounding */

typedef struct {
    const GroundingFormat *format;
    const json_t *refs, *boxes, *image_ids;
    bool in_fractions; /* of the picture's sides; otherwise in its pixels */
    const Visual *images;
    int n_images;
    size_t next_ref, next_box;
} Objects;

static bool find_size(const Objects *o, size_t box, Size *size, Error *err) {
    *size = (Size){1, 1};
    if (o->in_fractions) return true;
    json_int_t image = json_integer_value(json_array_get(o->image_ids, box));
    if (image < 0 || image >= o->n_images)
        return fail(err, "box %zu is in picture %lld, counted from 0, but the record has %d; check \"image_id\"",
                    box + 1, image, o->n_images);
    *size = o->images[image].size;
    return true;
}

static bool write_box(const Objects *o, size_t box, Text *text, Error *err) {
    const json_t *numbers = json_array_get(o->boxes, box);
    size_t count = json_array_size(numbers);
    Size size;
    if (!find_size(o, box, &size, err)) return false;
    double sides[] = {(double)size.width, (double)size.height}, scaled[4] = {0};
    bool well_formed = count == 2 || count == 4;
    for (size_t i = 0; well_formed && i < count; i++) {
        well_formed = json_is_number(json_array_get(numbers, i));
        double share = json_number_value(json_array_get(numbers, i)) / sides[i % 2];
        scaled[i] = nearbyint(share * BOX_SCALE) + 0.0; /* the sum turns -0 into 0 */
    }
    if (!well_formed) return fail(err, "box %zu must be [x1, y1, x2, y2] or [x, y], in numbers", box + 1);
    const GroundingFormat *f = o->format;
    text_append_string(text, f->box_open);
    if (count == 2) {
        text_printf(text, "%.0f%s%.0f", scaled[0], f->after_x, scaled[1]);
    } else {
        text_printf(text, "%.0f%s%.0f", fmin(scaled[0], scaled[2]), f->after_x, fmin(scaled[1], scaled[3]));
        text_append_string(text, f->between_corners);
        text_printf(text, "%.0f%s%.0f", fmax(scaled[0], scaled[2]), f->after_x, fmax(scaled[1], scaled[3]));
    }
    text_append_string(text, f->box_close);
    return true;
}

/* Marks beyond the record's objects stay text. */
static bool write_objects(Objects *o, Text *text, Error *err) {
    bool ok = true;
    Editor e = edit(text);
    while (ok && o->next_box < json_array_size(o->boxes) && cut_next(&e, "<bbox>"))
        ok = write_box(o, o->next_box++, &e.result, err);
    finish(&e);
    e = edit(text);
    while (o->next_ref < json_array_size(o->refs) && cut_next(&e, "<ref-object>")) {
        text_append_string(&e.result, o->format->ref_open);
        append_value(RULES_SWIFT, &e.result, json_array_get(o->refs, o->next_ref++));
        text_append_string(&e.result, o->format->ref_close);
    }
    finish(&e);
    return ok;
}

static bool is_list_or_absent(const json_t *value) { return !value || json_is_array(value); }

bool rewrite_objects(Record *record, const DataOptions *o, const Visual *images, Fault *fault) {
    static const GroundingFormat plain = {
        .ref_open = "", .ref_close = "", .box_open = "[", .box_close = "]", .after_x = ", ", .between_corners = ", "};
    const ChatFormat *chat = o->chat;
    const json_t *given = json_member(record->json, "objects");
    const char *type = json_member_string(given, "bbox_type", "real");
    Objects objects = {.format = o->plain_boxes ? &plain : chat->grounding,
                       .refs = json_member(given, "ref"),
                       .boxes = json_member(given, "bbox"),
                       .image_ids = json_member(given, "image_id"),
                       .in_fractions = strcmp(type, "norm1") == 0,
                       .images = images,
                       .n_images = record->visuals[VISUAL_IMAGE].count};
    if (record->rules != RULES_SWIFT || (is_empty(objects.refs) && is_empty(objects.boxes))) return true;
    if (!chat->grounding)
        return blame(fault, CAUSE_TEMPLATE, "it has \"objects\", which the template %s cannot write", chat->name);
    if (!is_list_or_absent(objects.refs) || !is_list_or_absent(objects.boxes) || !is_list_or_absent(objects.image_ids))
        return blame(fault, CAUSE_FORM, "in \"objects\", \"ref\", \"bbox\" and \"image_id\" must be lists");
    if (!objects.in_fractions && strcmp(type, "real") != 0)
        return blame(fault, CAUSE_FORM, "\"bbox_type\" is \"%s\"; give real or norm1", escaped(type).text);
    for (int i = 0; i < record->n_turns; i++)
        if (!write_objects(&objects, &record->turns[i].text, &fault->why)) return blame_as(fault, CAUSE_FORM);
    return true;
}
