/* The reader notes each value that it uses. Whatever else in the record looks like a picture or a text raises a doubt,
 * so a form that the reader does not know needs no rule of its own here. */
#include "data/doubt.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/number.h"
#include "data/base64.h"
#include "data/frames.h"
#include "data/values.h"

static const char *const OTHER_MEDIA_ENDINGS = "tif tiff jfif jpe jp2 jxl avif heic heif svg ppm pgm tga dcm pdf "
                                               "mp4 m4v mov avi mkv webm mpg mpeg wmv flv ogv 3gp";
/* A key for pictures ends in one of the first words, perhaps with one of the second: "left_image_2", "videoPath". */
static const char *const PICTURE_WORDS[] = {"image", "img", "picture", "photo",      "video",     "frame",    "clip",
                                            "media", "pic", "figure",  "screenshot", "thumbnail", "keyframe", "visual",
                                            "pixel", "png", "jpg",     "jpeg",       "webp",      "mp4"};
static const char *const SOURCE_WORDS = "path paths file files filename name names url urls uri src list dir folder "
                                        "base64 b64 bytes data values";
/* What such a key holds when it names no picture, as in "has_image": "yes" or "media": "image". */
static const char *const PLAIN_WORDS = "none null nan n/a true false yes no image video text";
/* How texts show that a picture goes here. Each needs one. */
static const char *const PLACEHOLDERS[] = {"<image",  "<video",      "<|image",          "<|video",
                                           "<IMAGE>", "<ImageHere>", "<start_of_image>", "[IMG]"};
/* How a prompt holds a picture of its own: as Qwen-VL, HTML, or content parts that were turned into text. */
static const char *const INLINE_PICTURES[] = {"<img",           "data:image/", "\"image\":",  "\"image_url\"",
                                              "'image':",       "<IMG>",       "'image_url'", "\"type\": \"image\"",
                                              "'type': 'image'"};

/* Keys of texts, beside those that the reader knows: in the record itself, and in a turn or a part. */
static const char *const RECORD_TEXT_KEYS[] = {CONVERSATION_KEYS,
                                               QUERY_KEYS,
                                               RESPONSE_KEYS,
                                               SYSTEM_KEYS,
                                               "instruction history context passage choices options",
                                               "questions answers responses chosen rejected rejected_response"};
static const char *const TURN_TEXT_KEYS[] = {CONTENT_KEYS,
                                             CALL_KEYS,
                                             USER_NAMES,
                                             ASSISTANT_NAMES,
                                             "system message parts refusal reasoning_content reasoning thinking",
                                             "chosen rejected"};

typedef struct {
    const Record *record;
    Doubts *doubts;
} Search;

static void raise_doubt(Doubts *doubts, Doubt doubt, const char *evidence) {
    if (has_doubt(doubts->found, doubt)) return;
    doubts->found |= 1U << doubt;
    doubts->evidence[doubt] = escaped(strf("%.40s", evidence).text);
}

static int by_address(const void *left, const void *right) {
    uintptr_t a = (uintptr_t) * (json_t *const *)left, b = (uintptr_t) * (json_t *const *)right;
    if (a == b) return 0;
    return a < b ? -1 : 1;
}

static bool was_used(const Record *record, const json_t *value) {
    return bsearch(&value, record->used, record->n_used, sizeof(json_t *), by_address) != NULL;
}

/* Pictures */

/* As "sourceVideo" has a word at V, and "timeframe" and "TOPIC" have only one. */
static bool starts_word(const char *key, const char *at) {
    return at == key || !isalpha((uint8_t)at[-1]) || (islower((uint8_t)at[-1]) && isupper((uint8_t)at[0]));
}

static bool is_picture_key(const char *key) {
    if (starts_with(key, "num_") || starts_with(key, "n_")) return false;
    for (int i = 0; i < COUNT_OF(PICTURE_WORDS); i++) {
        const char *word = strcasestr(key, PICTURE_WORDS[i]);
        if (!word || !starts_word(key, word)) continue;
        const char *rest = word + strlen(PICTURE_WORDS[i]);
        if (*rest == 's' || *rest == 'S') rest++;
        rest += strspn(rest, "_- 0123456789");
        if (!*rest || is_one_of(rest, SOURCE_WORDS)) return true;
    }
    return false;
}

/* Less a URL's query or fragment, white space, and what closes a list that was turned into text. */
static int64_t name_size(const char *string) {
    int64_t size = strstr(string, "://") ? strcspn(string, "?#") : strlen(string);
    while (size > 0 && strchr(" \t\r\n\"']}", string[size - 1])) size--;
    return size;
}

static bool looks_like_picture(const char *string) {
    if (base64_picture_in(string)) return true;
    int64_t size = name_size(string);
    const char *ending = memrchr(string, '.', size);
    if (!ending || ending == string) return false;
    char name[8] = {0};
    memcpy(name, ending, min64(string + size - ending, sizeof name - 1));
    return is_picture_name(name) || is_one_of(name + 1, OTHER_MEDIA_ENDINGS);
}

static bool is_tail_of(const char *path, const char *tail) {
    int64_t folders = (int64_t)strlen(path) - (int64_t)strlen(tail);
    return ends_with(path, tail) && (folders == 0 || path[folders - 1] == '/');
}

/* Notes often repeat a picture's name: with fewer or more folders, without its ending, or in the URL that it came from.
 */
static bool is_other_name(const char *path, const char *string) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    if (is_tail_of(path, string) || (slash && is_tail_of(string, path))) return true;
    if (starts_with(name, string) && name + strlen(string) == strrchr(name, '.')) return true;
    return strstr(string, "://") && is_tail_of(strf("%.*s", (int)name_size(string), string).text, name);
}

static bool is_shown(const Record *record, const char *string) {
    for (VisualKind kind = 0; kind < VISUAL_KINDS; kind++)
        for (int i = 0; i < record->visuals[kind].count; i++)
            if (is_other_name(record->visuals[kind].names[i], string)) return true;
    return false;
}

static int count_shown(const Record *record) {
    return record->visuals[VISUAL_IMAGE].count + record->visuals[VISUAL_VIDEO].count;
}

static bool is_an_answer(const Record *record, const char *string) {
    for (const Turn *turn = record->turns; turn < record->turns + record->n_turns; turn++)
        if (turn->role == ROLE_ASSISTANT && strcmp(turn->text.data, string) == 0) return true;
    return false;
}

static void check_string(const Search *s, const char *key, const char *string, bool used) {
    if (!string[0] || has_doubt(s->doubts->found, DOUBT_PICTURE)) return;
    bool is_prose = used && strchr(string, ' ');
    bool suspect =
        (is_picture_key(key) && !is_one_of(string, PLAIN_WORDS)) || (!is_prose && looks_like_picture(string));
    if (suspect && !is_shown(s->record, string) && !is_an_answer(s->record, string))
        raise_doubt(s->doubts, DOUBT_PICTURE, key);
}

/* The mark by which a text holds a picture of its own, or NULL. */
static const char *inline_picture(const char *text) {
    for (int i = 0; i < COUNT_OF(INLINE_PICTURES); i++)
        if (strstr(text, INLINE_PICTURES[i])) return INLINE_PICTURES[i];
    return NULL;
}

/* Signs that count only in a record that shows no picture, since they may describe one that it shows: an "image_id",
 * pixels or bytes as a list of numbers, and a note in JSON or HTML. */
static bool hints_at_picture(const char *key, const json_t *value) {
    enum { FEWEST_NUMBERS = 16 };
    if (json_is_array(value)) return json_array_size(value) >= FEWEST_NUMBERS && is_picture_key(key);
    const char *string = json_string_value(value);
    if (string && inline_picture(string)) return true;
    int stem = (int)strlen(key) - (int)strlen("id");
    if (stem <= 0 || strcasecmp(key + stem, "id") != 0 || !is_picture_key(strf("%.*s", stem, key).text)) return false;
    return string ? string[0] && !is_one_of(string, PLAIN_WORDS) : json_integer_value(value) > 0;
}

static int64_t occurrences(const Text *text, const char *mark) {
    int64_t count = 0;
    for (const char *at = strstr(text->data, mark); at; at = strstr(at + 1, mark)) count++;
    return count;
}

/* ![words](path), which Rust's vec![1] is not. */
static bool has_markdown_picture(const char *text) {
    for (const char *at = strstr(text, "!["); at && *at; at = strstr(at, "![")) {
        at += strcspn(at, "]");
        if (starts_with(at, "](")) return true;
    }
    return false;
}

/* An answer may well be HTML or Markdown, so only prompts are searched for pictures of their own. */
static void check_marks(const Record *record, Doubts *doubts) {
    int64_t unmatched = -count_shown(record);
    for (const Turn *turn = record->turns; turn < record->turns + record->n_turns; turn++) {
        const char *mark = turn->role == ROLE_ASSISTANT ? NULL : inline_picture(turn->text.data);
        if (mark) raise_doubt(doubts, DOUBT_PICTURE, mark);
        if (turn->role != ROLE_ASSISTANT && has_markdown_picture(turn->text.data))
            raise_doubt(doubts, DOUBT_PICTURE, "![");
        for (int i = 0; i < COUNT_OF(PLACEHOLDERS); i++) {
            unmatched += occurrences(&turn->text, PLACEHOLDERS[i]);
            if (unmatched > 0) raise_doubt(doubts, DOUBT_PICTURE, PLACEHOLDERS[i]);
        }
    }
}

/* Texts */

static bool is_conversation(const json_t *value) {
    const json_t *turn = json_array_get(value, 0);
    return any_member(turn, "from role") && any_member(turn, CONTENT_KEYS);
}

static bool holds_text(const char *key, const json_t *value, bool of_record) {
    if (of_record && is_conversation(value)) return true;
    for (int i = 0; of_record && i < COUNT_OF(RECORD_TEXT_KEYS); i++)
        if (is_one_of(key, RECORD_TEXT_KEYS[i])) return true;
    for (int i = 0; !of_record && i < COUNT_OF(TURN_TEXT_KEYS); i++)
        if (is_one_of(key, TURN_TEXT_KEYS[i])) return true;
    return false;
}

/* Whether a turn starts or ends with the text, up to a tag or a line's end. */
static bool starts_or_ends(const Text *turn, const Text *text) {
    int64_t rest = turn->size - text->size;
    if (rest < 0) return false;
    if (memcmp(turn->data, text->data, text->size) == 0 && strchr("\n<", turn->data[text->size])) return true;
    return rest > 0 && memcmp(turn->data + rest, text->data, text->size) == 0 && strchr("\n>", turn->data[rest - 1]);
}

/* Whether it only repeats a turn. A second answer is no repeat for being among the question's options. */
static bool is_repeat(const Record *record, const char *key, const json_t *value) {
    if (json_array_size(value) == 1 && json_is_string(json_array_get(value, 0))) value = json_array_get(value, 0);
    Text text = {0};
    append_value(record->rules, &text, value);
    bool found = false, is_answer = is_one_of(key, RESPONSE_KEYS) && !is_one_of(key, CONTENT_KEYS);
    for (const Turn *turn = record->turns; !found && turn < record->turns + record->n_turns; turn++)
        found = (!is_answer || turn->role == ROLE_ASSISTANT) && starts_or_ends(&turn->text, &text);
    free(text.data);
    return found;
}

/* A server's prompt ends with <think>, so the answers that it logs begin in the middle of a thought. */
static void check_thoughts(const Record *record, Doubts *doubts) {
    for (const Turn *turn = record->turns; turn < record->turns + record->n_turns; turn++)
        if (turn->role == ROLE_ASSISTANT && strstr(turn->text.data, "</think>") && !strstr(turn->text.data, "<think>"))
            raise_doubt(doubts, DOUBT_THOUGHT, "");
}

static bool search_value(const Search *s, const char *key, json_t *value);

/* Texts count only beside something that was used, since notes such as "metadata" may hold any key. */
static bool search_object(const Search *s, const char *outer_key, json_t *object) {
    const char *key, *unread = NULL;
    json_t *member;
    bool any_used = false, of_picture = is_picture_key(outer_key);
    json_object_foreach(object, key, member) {
        if (looks_like_picture(key)) check_string(s, key, key, false);
        bool is_source = of_picture && is_one_of(key, SOURCE_WORDS);
        if (search_value(s, is_source ? outer_key : key, member))
            any_used = true;
        else if (!unread && !is_empty(member) && holds_text(key, member, object == s->record->json) &&
                 !is_repeat(s->record, key, member))
            unread = key;
    }
    if (unread && (any_used || object == s->record->json)) raise_doubt(s->doubts, DOUBT_TEXT, unread);
    return any_used;
}

/* Returns whether the value, or any part of it, was used. */
static bool search_value(const Search *s, const char *key, json_t *value) {
    bool used = was_used(s->record, value);
    if (json_is_string(value)) check_string(s, key, json_string_value(value), used);
    if (used) return true;
    if (count_shown(s->record) == 0 && hints_at_picture(key, value)) raise_doubt(s->doubts, DOUBT_PICTURE, key);
    if (json_is_object(value)) return search_object(s, key, value);
    for (size_t i = 0; i < json_array_size(value); i++)
        if (search_value(s, key, json_array_get(value, i))) used = true;
    return used;
}

void find_doubts(Record *record, Doubts *doubts) {
    if (record->n_used > 0) qsort(record->used, record->n_used, sizeof(json_t *), by_address);
    if (record->overruled) raise_doubt(doubts, DOUBT_TEXT, record->overruled);
    if (record->n_used > 0) search_value(&(Search){record, doubts}, "", record->json);
    check_marks(record, doubts);
    check_thoughts(record, doubts);
    if (record->liberties.key_twice) raise_doubt(doubts, DOUBT_TWICE, "");
    if (record->liberties.mended) raise_doubt(doubts, DOUBT_MENDED, "");
    if (record->may_be_table) raise_doubt(doubts, DOUBT_TABLE, "");
}
