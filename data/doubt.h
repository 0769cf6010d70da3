/* Why a usable record may not be what its author meant. It is trained on as it was read, with a warning. */
#pragma once
#include "data/record.h"

typedef enum { DOUBT_PICTURE, DOUBT_TEXT, DOUBT_TWICE, DOUBT_MENDED, DOUBT_TABLE, DOUBT_THOUGHT, DOUBTS } Doubt;

typedef struct {
    uint32_t found;       /* a bit for each Doubt */
    Str evidence[DOUBTS]; /* of those found: the first key or mark that raised it, or "" */
} Doubts;

static inline bool has_doubt(uint32_t found, Doubt doubt) { return found & (1U << doubt); }

/* Compares all that a record holds with what was read of it, and adds to the doubts. Its missing tags must have been
 * added. */
void find_doubts(Record *record, Doubts *doubts);
