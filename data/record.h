/* A record of any form, brought to one: turns of text, and the pictures and videos that they mention. */
#pragma once
#include "base/json.h"
#include "base/text.h"
#include "data/fault.h"

enum { MAX_VISUALS = 4096, MAX_TEXT_BYTES = 16 << 20 }; /* in one record */

typedef enum { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_PLAIN } Role;
typedef enum { VISUAL_IMAGE, VISUAL_VIDEO, VISUAL_KINDS } VisualKind;

typedef struct {
    Role role;
    bool silent; /* an answer that its record keeps out of the loss */
    Text text;
} Turn;

typedef struct {
    Turn *turns;
    int n_turns;
    struct {
        const char **names; /* paths or base64, in the order of their placeholders */
        int count;
    } visuals[VISUAL_KINDS];
    Text tools;   /* what follows the system text, if tools are offered */
    json_t *json; /* owns the names */
} Record;

/* Free it also after a failure. */
bool record_parse(Record *record, const char *utf8, int64_t size, Fault *fault);
void record_free(Record *record);
Turn *record_add_turn(Record *record, Role role);
