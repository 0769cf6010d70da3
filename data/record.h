/* A record of any form, brought to one: turns of text, and the pictures and videos that they mention. */
#pragma once
#include "base/input_format.h"
#include "base/json.h"
#include "base/text.h"
#include "data/data.h"
#include "data/fault.h"

enum { MAX_VISUALS = 4096, MAX_TEXT_BYTES = 16 << 20 }; /* in one record */

/* Keys and names that mean the same, separated by spaces. Of keys, the first that a record has is read. */
#define CONVERSATION_KEYS "conversations messages conversation"
#define QUERY_KEYS "query prompt input question problem"
#define RESPONSE_KEYS "response answer output target solution completion text"
#define SYSTEM_KEYS "system system_prompt"
#define CONTENT_KEYS "value content text"
#define CALL_KEYS "tool_calls function_call"
#define USER_NAMES "human user"
#define ASSISTANT_NAMES "gpt assistant bot model chatgpt"

typedef enum { VISUAL_IMAGE, VISUAL_VIDEO, VISUAL_KINDS } VisualKind;

typedef enum { LOSS_UNSAID, LOSS_ON, LOSS_OFF } LossFlag;

typedef struct {
    Role role;
    LossFlag loss;   /* of an answer, as its record has it */
    bool continues;  /* it is a further part of the answer before it */
    bool takes_tags; /* see TAGS */
    Text text;
} Turn;

typedef struct {
    ChatRules rules; /* by which it was read */
    Turn *turns;
    int n_turns;
    bool plain; /* it is not a conversation but text to pretrain on, which stands as one turn of the user */
    struct {
        const char **names; /* paths or base64, in the order of their tags */
        int count;
    } visuals[VISUAL_KINDS];
    Text tools;                   /* what follows the system text, if tools are offered */
    json_t *json, *paths_in_text; /* these own the names */

    /* How it was read, for find_doubts() */
    const json_t **used; /* (n_used) the values that went into the fields above */
    int n_used;
    JsonLiberties liberties;
    const char *overruled;       /* a key that was read only in part, or that another contradicts */
    bool is_table, may_be_table; /* saved by columns; the first makes it bad */
} Record;

/* Of a pair, these give the chosen conversation and the rejected one. Free the record also after a failure. */
bool record_parse(Record *record, const DataOptions *options, const char *utf8, int64_t size, Fault *fault);
bool record_parse_rejected(Record *record, const DataOptions *options, const char *utf8, int64_t size, Fault *fault);
void record_free(Record *record);
Turn *record_add_turn(Record *record, Role role);
Turn *record_insert_turn(Record *record, int at, Role role);
bool record_add_visual(Record *record, VisualKind kind, const char *name, Error *err);
static inline Turn *record_last_turn(const Record *record) { return &record->turns[record->n_turns - 1]; }
int record_last_round(const Record *record); /* the turn after the last question or tool response */

/* A tag says where the next picture or video goes. By InternVL's rules it is text, unless in a turn of the user. */
extern const char *const TAGS[VISUAL_KINDS];
bool turn_has_tag_at(const Turn *turn, int64_t at, VisualKind kind);
int64_t record_count_tags(const Record *record, VisualKind kind);
/* Puts the tags that the record lacks before its first question. */
bool record_add_missing_tags(Record *record, const ChatFormat *chat, Fault *fault);
