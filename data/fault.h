/* Why a record cannot be trained on. Reports group the bad ones by cause. */
#pragma once
#include "base/error.h"

/* The values are in the hash that checkpoints keep of the index, so a new cause goes last. */
typedef enum {
    CAUSE_NONE,
    CAUSE_SYNTAX,
    CAUSE_FORM,
    CAUSE_NO_VISION,
    CAUSE_URL,
    CAUSE_MISSING,
    CAUSE_UNREADABLE,
    CAUSE_VIDEO_FILE,
    CAUSE_SLOTS,
    CAUSE_VOCABULARY,
    CAUSE_NO_LABEL,
    CAUSE_TOO_LONG,
    CAUSE_TOO_MANY_TILES,
    CAUSE_TEMPLATE,
    CAUSE_PAIR,
    CAUSE_NO_PAIR,
    CAUSE_SAME_PAIR,
    CAUSE_PAIR_OVERFILLS,
    CAUSES
} Cause;

#define SAVE_BY_ROWS "save it by rows, in pandas with to_json(orient=\"records\", lines=True)"

typedef struct {
    Cause cause;
    Error why;
} Fault;

/* For `return blame(fault, cause, ...)`, as with fail(). The second form is for when `why` is already set. */
#define blame(fault, kind, ...) ((fault)->cause = (kind), fail(&(fault)->why, __VA_ARGS__))
#define blame_as(fault, kind) ((fault)->cause = (kind), false)
