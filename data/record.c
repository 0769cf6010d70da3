/* The forms of a record: InternVL's `conversations`, OpenAI's and ms-swift's `messages`, ShareGPT's pairs, a query with
 * its response, and Alpaca. */
#include "data/record.h"

#include <stdlib.h>
#include <strings.h>

#include "base/memory.h"
#include "data/pair.h"
#include "data/thinking.h"
#include "data/tools.h"

/* Who speaks: one of the roles, or else these. A tool's turns become those of the assistant and of the user. */
enum { NOBODY = -1, PLAIN_TEXT = CHAT_ROLES, TOOL_CALL, TOOL_RESPONSE, SPEAKERS };

/* Names that mean the same, separated by spaces. */
static const char *const SPEAKER_NAMES[SPEAKERS] = {
    [ROLE_SYSTEM] = "system developer",
    [ROLE_USER] = USER_NAMES,
    [ROLE_ASSISTANT] = ASSISTANT_NAMES,
    [PLAIN_TEXT] = "pretrain",
    [TOOL_CALL] = "tool_call function_call",
    [TOOL_RESPONSE] = "tool tool_response function function_response observation observations",
};

const char *const TAGS[VISUAL_KINDS] = {[VISUAL_IMAGE] = "<image>", [VISUAL_VIDEO] = "<video>"};

typedef struct {
    Record *record;
    const ChatFormat *chat;
    Fault *fault;
    Error *err;     /* the fault's */
    json_t *answer; /* of a pair: turns that follow the record's own */
    int last_speaker;
    int bare_parts[VISUAL_KINDS], named_parts[VISUAL_KINDS]; /* of content, without and with a source of their own */
} Reader;

Turn *record_add_turn(Record *record, Role role) {
    bool takes_tags = role == ROLE_USER || record->rules == RULES_SWIFT;
    APPEND(record->turns, record->n_turns, (Turn){.role = role, .takes_tags = takes_tags});
    text_extend(&record_last_turn(record)->text, 0);
    return record_last_turn(record);
}

Turn *record_insert_turn(Record *record, int at, Role role) {
    Turn turn = *record_add_turn(record, role);
    memmove(record->turns + at + 1, record->turns + at, (record->n_turns - 1 - at) * sizeof turn);
    record->turns[at] = turn;
    return &record->turns[at];
}

bool record_add_visual(Record *record, VisualKind kind, const char *name, Error *err) {
    if (record->visuals[kind].count == MAX_VISUALS)
        return fail(err, "the record is over the limit of %d images", MAX_VISUALS);
    APPEND(record->visuals[kind].names, record->visuals[kind].count, name);
    return true;
}

int record_last_round(const Record *record) {
    int first = record->n_turns;
    while (first > 0 && record->turns[first - 1].role == ROLE_ASSISTANT) first--;
    return first;
}

bool turn_has_tag_at(const Turn *turn, int64_t at, VisualKind kind) {
    return turn->takes_tags && turn->text.data[at] == '<' && starts_with(turn->text.data + at, TAGS[kind]);
}

int64_t record_count_tags(const Record *record, VisualKind kind) {
    int64_t count = 0;
    for (const Turn *turn = record->turns; turn < record->turns + record->n_turns; turn++)
        for (int64_t at = 0; turn->takes_tags && at < turn->text.size; at++)
            if (turn_has_tag_at(turn, at, kind)) count++;
    return count;
}

static void append_tag(Text *text, const ChatFormat *chat, VisualKind kind) {
    text_append_string(text, TAGS[kind]);
    if (chat->after_added_tag) text_append_string(text, chat->after_added_tag);
}

bool record_add_missing_tags(Record *record, const ChatFormat *chat, Fault *fault) {
    Text text = {0};
    for (VisualKind kind = 0; kind < VISUAL_KINDS; kind++) {
        if (record->visuals[kind].count == 0) continue;
        for (int64_t tags = record_count_tags(record, kind); tags < record->visuals[kind].count; tags++)
            append_tag(&text, chat, kind);
    }
    for (Turn *turn = record->turns; turn < record->turns + record->n_turns; turn++) {
        if (turn->role == ROLE_SYSTEM || !turn->takes_tags) continue;
        if (text.size > 0) {
            text_append(&text, turn->text.data, turn->text.size);
            free(turn->text.data);
            turn->text = text;
        }
        if (chat->trims && !record->plain) trim_start(&turn->text, 0);
        return true;
    }
    free(text.data);
    return text.size == 0 || blame(fault, CAUSE_SLOTS, "there is no turn of the user to show the image in");
}

static void note_use(Record *record, const json_t *value) { APPEND(record->used, record->n_used, value); }

/* An object becomes text as a whole, but is not noted, so that it is still searched for pictures. */
static void use_as_text(Record *record, Text *text, const json_t *value) {
    if (!json_is_object(value)) note_use(record, value);
    append_value(record->rules, text, value);
}

static bool add_visual(Reader *r, VisualKind kind, const json_t *source) {
    note_use(r->record, source);
    if (json_is_object(source))
        source = is_empty(json_member(source, "bytes")) ? any_member(source, "url path") : json_member(source, "bytes");
    const char *name = json_string_value(source);
    if (!name || strlen(name) != json_string_length(source))
        return fail(r->err, "an image or a video must be given as a path or as base64 text");
    return record_add_visual(r->record, kind, name, r->err);
}

static bool read_part(Reader *r, Turn *turn, const json_t *part) {
    const json_t *text = json_is_object(part) ? json_member(part, "text") : part;
    const json_t *image = any_member(part, "image image_url"), *video = any_member(part, "video video_url");
    const char *type = json_member_string(part, "type", NULL);
    if (type) note_use(r->record, json_member(part, "type"));
    if (!type && image) type = "image";
    if (!type) type = video ? "video" : "text";
    if (is_one_of(type, "text input_text output_text")) {
        if (!text || json_is_null(text)) return fail(r->err, "a part of its content has no \"text\"");
        use_as_text(r->record, &turn->text, text);
        return true;
    }
    VisualKind kind = is_one_of(type, "video video_url") ? VISUAL_VIDEO : VISUAL_IMAGE;
    if (kind == VISUAL_IMAGE && !is_one_of(type, "image image_url input_image"))
        return fail(r->err, "content of type \"%s\" is not supported; use text, image or video", escaped(type).text);
    if (!turn->takes_tags)
        return fail(r->err, "only the user and tools can show an image or a video; move it to their turn");
    append_tag(&turn->text, r->chat, kind);
    const json_t *source = kind == VISUAL_IMAGE ? image : video;
    if (!source) source = any_member(part, "url path");
    if (is_empty(source)) {
        r->bare_parts[kind]++;
        return true;
    }
    r->named_parts[kind]++;
    return add_visual(r, kind, source);
}

static bool read_content(Reader *r, Turn *turn, const json_t *content) {
    if (!content || json_is_null(content)) return fail(r->err, "its text is missing or null");
    const char *type = json_member_string(content, "type", ""); /* of a part that is not in a list */
    if (is_one_of(type, "text image image_url") && json_member(content, type)) return read_part(r, turn, content);
    if (!json_is_array(content)) {
        use_as_text(r->record, &turn->text, content);
        return true;
    }
    if (json_array_size(content) > 1 && !json_is_object(json_array_get(content, 0)))
        return fail(
            r->err,
            "its text is a list of values; give one string, or if this is a table saved by columns, " SAVE_BY_ROWS);
    for (size_t i = 0; i < json_array_size(content); i++)
        if (!read_part(r, turn, json_array_get(content, i))) return false;
    return true;
}

static bool is_answering(int speaker) { return speaker == ROLE_ASSISTANT || speaker == TOOL_CALL; }

/* A run of tool responses shares a turn of the user. By InternVL's rules, calls go on in the assistant's turn. By
 * ms-swift's, questions in a row share a turn, as calls do, and an answer's other neighbours are further parts. */
static Turn *turn_for(Reader *r, int speaker) {
    int before = r->last_speaker;
    bool by_swift = r->record->rules == RULES_SWIFT;
    bool runs_on = speaker == TOOL_RESPONSE || speaker == TOOL_CALL || (speaker == ROLE_USER && by_swift);
    r->last_speaker = speaker;
    if (runs_on && speaker == before) return record_last_turn(r->record);
    if (speaker == TOOL_CALL && before == ROLE_ASSISTANT && !by_swift) return record_last_turn(r->record);
    if (!is_answering(speaker)) return record_add_turn(r->record, speaker == ROLE_SYSTEM ? ROLE_SYSTEM : ROLE_USER);
    Turn *turn = record_add_turn(r->record, ROLE_ASSISTANT);
    turn->continues = by_swift && is_answering(before);
    return turn;
}

/* Trims the message that starts at this byte, if the template asks. The start of the first question waits for
 * record_add_missing_tags(), since white space after such a tag stays. */
static void trim_message(const Reader *r, Turn *turn, int64_t first) {
    if (!r->chat->trims || r->record->plain) return;
    bool opens = first == 0 && (turn == r->record->turns || turn[-1].role == ROLE_SYSTEM);
    if (!opens || turn->role != ROLE_USER) trim_start(&turn->text, first);
    trim_end(&turn->text, first);
    if (turn->role == ROLE_ASSISTANT) pad_thinking(&turn->text);
}

static bool add_text_turn(Reader *r, int speaker, const json_t *content) {
    if (r->record->rules == RULES_SWIFT && speaker == ROLE_USER && r->last_speaker == TOOL_RESPONSE)
        return fail(r->err, "a question follows a tool's response; put an answer between them");
    if (speaker == PLAIN_TEXT) r->record->plain = true;
    Turn *turn = turn_for(r, speaker);
    int64_t first = turn->text.size;
    bool ok = read_content(r, turn, content);
    trim_message(r, turn, first);
    return ok;
}

static bool check_takes_tools(Reader *r) {
    return r->chat->tools ||
           blame(r->fault, CAUSE_TEMPLATE, "it uses tools, which the template %s cannot write", r->chat->name);
}

static bool add_calls(Reader *r, json_t *calls) {
    if (!check_takes_tools(r)) return false;
    note_use(r->record, calls);
    bool follows_text =
        r->last_speaker == ROLE_ASSISTANT && says_more_than_thinking(&record_last_turn(r->record)->text);
    Text *text = &turn_for(r, TOOL_CALL)->text;
    if (follows_text && r->chat->tools->before_calls) text_append_string(text, r->chat->tools->before_calls);
    return tools_write_calls(r->chat, calls, text, &r->record->liberties, r->err);
}

/* ms-swift writes the response to such an answer in another format. */
static bool follows_react(const Reader *r) {
    if (r->record->rules != RULES_SWIFT || r->last_speaker != ROLE_ASSISTANT) return false;
    const char *answer = record_last_turn(r->record)->text.data;
    return strstr(answer, "Action:") && strstr(answer, "Action Input:");
}

static bool add_response(Reader *r, const json_t *content) {
    if (!check_takes_tools(r)) return false;
    if (follows_react(r))
        return blame(r->fault, CAUSE_TEMPLATE, "it calls a tool in ReAct's format; write a turn of the role tool_call");
    Turn *turn = turn_for(r, TOOL_RESPONSE);
    if (turn->text.size > 0) text_append_string(&turn->text, "\n");
    text_append_string(&turn->text, r->chat->tools->response_open);
    int64_t first = turn->text.size;
    bool is_data = json_is_array(content) && !json_member(json_array_get(content, 0), "type");
    if (is_data || json_is_object(content)) note_use(r->record, content);
    if (is_data) append_value(r->record->rules, &turn->text, content);
    bool ok = is_data || read_content(r, turn, content);
    trim_message(r, turn, first);
    text_append_string(&turn->text, r->chat->tools->response_close);
    return ok;
}

/* Of the flags that one turn is given, the first counts by ms-swift's rules, and the last by InternVL's. */
static bool read_loss_flag(Reader *r, const json_t *message) {
    const json_t *flag = any_member(message, "loss weight loss_scale");
    Turn *turn = record_last_turn(r->record);
    if (!flag || turn->role != ROLE_ASSISTANT) return true;
    Text word = {0};
    append_value(r->record->rules, &word, flag);
    bool off = is_one_of(word.data, "false 0 0.0");
    if (turn->loss == LOSS_UNSAID || r->record->rules == RULES_INTERNVL) turn->loss = off ? LOSS_OFF : LOSS_ON;
    bool ok = off || is_one_of(word.data, "true 1 1.0") ||
              fail(r->err, "a loss weight of %s is not supported; use true or false", escaped(word.data).text);
    free(word.data);
    return ok;
}

static bool add_pair(Reader *r, const json_t *query, const json_t *response) {
    return add_text_turn(r, ROLE_USER, query) && (!response || add_text_turn(r, ROLE_ASSISTANT, response));
}

static int speaker_named(const char *name) {
    int speaker = 0;
    while (speaker < SPEAKERS && !is_one_of(name, SPEAKER_NAMES[speaker])) speaker++;
    return speaker;
}

static bool read_message(Reader *r, const json_t *message) {
    const char *name = json_string_value(any_member(message, "from role"));
    json_t *content = any_member(message, CONTENT_KEYS);
    json_t *calls = any_member(message, CALL_KEYS);
    const json_t *query = name ? NULL : any_member(message, USER_NAMES);
    if (query) return add_pair(r, query, any_member(message, ASSISTANT_NAMES));
    if (!name) return fail(r->err, "it needs \"from\" and \"value\", or \"role\" and \"content\"");
    int speaker = speaker_named(name);
    note_use(r->record, any_member(message, "from role"));
    if (speaker_named(json_member_string(message, "role", name)) != speaker) r->record->overruled = "role";
    if (speaker == SPEAKERS)
        return fail(r->err, "unknown role \"%s\"; use system, user, assistant or tool", escaped(name).text);
    if (speaker == ROLE_SYSTEM && !content) return true;
    if (speaker == TOOL_RESPONSE) return add_response(r, content);
    if (speaker == TOOL_CALL) return add_calls(r, content) && read_loss_flag(r, message);
    if (speaker != ROLE_ASSISTANT || is_empty(calls))
        return add_text_turn(r, speaker, content) && read_loss_flag(r, message);
    if (!is_empty(content) && !(add_text_turn(r, speaker, content) && read_loss_flag(r, message))) return false;
    return add_calls(r, calls) && read_loss_flag(r, message);
}

static bool read_messages(Reader *r, json_t *messages) {
    if (!json_is_array(messages))
        return fail(r->err,
                    "the conversation must be a list of turns; if this is a table saved by columns, " SAVE_BY_ROWS);
    if (r->record->rules == RULES_SWIFT) tools_order_responses(messages);
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (!read_message(r, json_array_get(messages, i))) return fail_within(r->err, "turn %zu", i + 1);
    return true;
}

/* pandas saves a table as {"column": {"0": first, "1": second}}, with other keys if its rows have names. */
static bool check_not_table(Reader *r, json_t *column, const json_t *other) {
    if (!json_is_object(column) || is_empty(column)) return true;
    bool numbered = true, aligned = !other || json_object_size(other) == json_object_size(column);
    const char *row;
    json_t *cell;
    json_object_foreach(column, row, cell) {
        if (!row[0] || row[strspn(row, "0123456789")]) numbered = false;
        if (other && !json_object_get(other, row)) aligned = false;
    }
    r->record->may_be_table = aligned;
    r->record->is_table = aligned && numbered;
    return !r->record->is_table || fail(r->err, "this is a table saved by columns; " SAVE_BY_ROWS);
}

static bool read_question(Reader *r, const json_t *json) {
    json_t *instruction = json_member(json, "instruction"), *query = any_member(json, QUERY_KEYS);
    const json_t *history = json_member(json, "history"), *response = any_member(json, RESPONSE_KEYS);
    json_t *text = json_member(json, "text");
    if (!instruction && !query && text) return check_not_table(r, text, NULL) && add_text_turn(r, PLAIN_TEXT, text);
    if (!instruction && !query && json_member(json_object_iter_value(json_object_iter((json_t *)json)), "annotation"))
        return fail(r->err, "this is a meta file; give it as --meta_path");
    if (!instruction && !query)
        return fail(r->err,
                    "the record has no \"conversations\", \"messages\", \"instruction\", \"query\" or \"text\"");
    if (!check_not_table(r, instruction ? instruction : query, response)) return false;
    if (!is_empty(history) && !json_is_array(history))
        return fail(r->err, "\"history\" must be a list of [query, response] pairs");
    for (size_t i = 0; i < json_array_size(history); i++) {
        const json_t *pair = json_array_get(history, i);
        if (json_array_size(pair) > 2) r->record->overruled = "history";
        if (!add_pair(r, json_array_get(pair, 0), json_array_get(pair, 1))) return fail_within(r->err, "history");
    }
    if (!add_text_turn(r, ROLE_USER, instruction ? instruction : query)) return false;
    if (instruction && !is_empty(query)) {
        Text *question = &record_last_turn(r->record)->text;
        if (question->size) text_append_string(question, "\n");
        use_as_text(r->record, question, query);
    }
    return !response || add_text_turn(r, ROLE_ASSISTANT, response);
}

/* A top-level system text counts only where the turns bring none. */
static void add_system_text(Reader *r, const json_t *system) {
    Record *record = r->record;
    bool given = !is_empty(system) || (record->rules == RULES_SWIFT && json_is_string(system));
    if (!given || record->turns[0].role == ROLE_SYSTEM || record->plain) return;
    use_as_text(record, &record_insert_turn(record, 0, ROLE_SYSTEM)->text, system);
    trim_message(r, record->turns, 0);
}

static bool read_tools(Reader *r, json_t *given) {
    if (is_empty(given)) return true;
    note_use(r->record, given);
    json_t *tools = unquoted(r->record->rules, given, &r->record->liberties, r->err);
    bool ok = json_is_array(tools) || fail(r->err, "\"tools\" must be a list, or its JSON text");
    if (json_array_size(tools) > 0) {
        ok = check_takes_tools(r);
        if (ok) tools_write_list(r->chat, tools, &r->record->tools, &r->record->liberties);
    }
    json_decref(tools);
    return ok;
}

/* One source or a list, under either key. Content parts with no source of their own draw on these. */
static bool read_visuals(Reader *r, VisualKind kind, const json_t *single, const json_t *plural) {
    const json_t *given = is_empty(single) ? plural : single;
    if (r->named_parts[kind] && (r->bare_parts[kind] || !is_empty(given)))
        return fail(r->err, "some images are named in content parts and some are not; name them all in one way");
    if (!is_empty(given) && !json_is_array(given) && !add_visual(r, kind, given)) return false;
    for (size_t i = 0; i < json_array_size(given); i++) {
        const json_t *source = json_array_get(given, i);
        if (!is_empty(source) && !add_visual(r, kind, source)) return false;
    }
    return r->bare_parts[kind] <= r->record->visuals[kind].count ||
           fail(r->err, "%d content parts show an image or a video, but the record names only %d", r->bare_parts[kind],
                r->record->visuals[kind].count);
}

static bool check_turns(const Record *record, Error *err) {
    if (record->plain && record->n_turns > 1) return fail(err, "a pretrain turn must be the only one");
    int64_t bytes = record->tools.size;
    for (int i = 0; i < record->n_turns; i++) {
        if (record->turns[i].role == ROLE_SYSTEM && i > 0) return fail(err, "a system turn must come first");
        bytes += record->turns[i].text.size;
    }
    return bytes <= MAX_TEXT_BYTES ||
           fail(err, "the record is over the limit of %s of text; split it", human_bytes(MAX_TEXT_BYTES).text);
}

static bool read_object(Reader *r, const json_t *json) {
    if (!json_is_object(json)) return fail(r->err, "a record must be a JSON object, {...}");
    if (!is_empty(any_member(json, "audios audio"))) return fail(r->err, "\"audios\" are not supported");
    if (r->record->rules == RULES_INTERNVL && !is_empty(json_member(json_member(json, "objects"), "bbox")))
        return fail(r->err, "\"objects\" are not supported without --template; give one, or write boxes into the text");
    json_t *messages = any_member(json, CONVERSATION_KEYS);
    bool ok = messages ? read_messages(r, messages) : read_question(r, json);
    if (!ok || (r->answer && !read_messages(r, r->answer))) return false;
    if (r->record->n_turns == 0) return fail(r->err, "the conversation has no turns");
    add_system_text(r, any_member(json, SYSTEM_KEYS));
    if (!read_visuals(r, VISUAL_IMAGE, json_member(json, "image"), json_member(json, "images"))) return false;
    const json_t *video = r->record->visuals[VISUAL_IMAGE].count ? NULL : json_member(json, "video"); /* as InternVL */
    return read_visuals(r, VISUAL_VIDEO, video, json_member(json, "videos")) &&
           read_tools(r, json_member(json, "tools")) && check_turns(r->record, r->err);
}

/* All at once, so that two keys can change places. */
static void rename_columns(json_t *object, const json_t *columns) {
    json_t *renamed = json_object(), *value, *new_name;
    const char *key, *old_name;
    void *next;
    json_object_foreach_safe(object, next, key, value) {
        json_object_foreach((json_t *)columns, old_name, new_name) {
            if (strcasecmp(key, old_name) != 0) continue;
            if (!json_is_null(value)) json_object_set(renamed, json_string_value(new_name), value);
            json_object_del(object, key);
            break;
        }
    }
    json_object_update_new(object, renamed);
}

/* Only the last answer is scored. */
static bool read_half_of_pair(Reader *r, Preferred which) {
    Record *record = r->record;
    r->answer = pair_take(record->json, which, r->fault);
    if (!r->answer) return false;
    bool ok = read_object(r, record->json);
    json_object_set_new(record->json, which == CHOSEN ? "chosen" : "rejected", r->answer);
    if (!ok) return false;
    int last_round = record_last_round(record);
    for (int i = 0; i < last_round; i++) record->turns[i].loss = LOSS_OFF;
    return last_round < record->n_turns ||
           blame(r->fault, CAUSE_NO_PAIR, "its %s conversation does not end in an answer",
                 which == CHOSEN ? "chosen" : "rejected");
}

static bool parse(Record *record, const DataOptions *options, const char *utf8, int64_t size, Preferred which,
                  Fault *fault) {
    const ChatFormat *chat = options->chat;
    *record = (Record){.rules = chat->rules};
    record->json = parse_value(chat->rules, utf8, size, &record->liberties, &fault->why);
    if (!record->json) return blame_as(fault, CAUSE_SYNTAX);
    if (options->columns) rename_columns(record->json, options->columns);
    Reader reader = {.record = record, .chat = chat, .fault = fault, .err = &fault->why, .last_speaker = NOBODY};
    fault->cause = CAUSE_FORM; /* unless the failure names another */
    const char *key = options->ignores_pairs ? NULL : pair_key(record->json);
    if ((options->pairs && json_is_object(record->json)) || (options->questions && key))
        return read_half_of_pair(&reader, which);
    if (key) return blame(fault, CAUSE_PAIR, "it has \"%s\"", key);
    return read_object(&reader, record->json);
}

bool record_parse(Record *record, const DataOptions *options, const char *utf8, int64_t size, Fault *fault) {
    return parse(record, options, utf8, size, CHOSEN, fault);
}

bool record_parse_rejected(Record *record, const DataOptions *options, const char *utf8, int64_t size, Fault *fault) {
    return parse(record, options, utf8, size, REJECTED, fault);
}

void record_free(Record *record) {
    for (int i = 0; i < record->n_turns; i++) free(record->turns[i].text.data);
    for (int kind = 0; kind < VISUAL_KINDS; kind++) free(record->visuals[kind].names);
    free(record->turns);
    free(record->used);
    free(record->tools.data);
    json_decref(record->json);
    json_decref(record->paths_in_text);
    *record = (Record){0};
}
