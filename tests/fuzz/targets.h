/* Each parser of ours as a function of bytes, with sound inputs to start from. A target must neither crash nor leak,
 * and asserts what must hold of whatever it accepts. */
#pragma once
#include "base/text.h"

enum { MOST_SEEDS = 12 };

typedef struct {
    const char *name;
    void (*run)(Text input);
    void (*seed)(Text seeds[]); /* fills fewer than MOST_SEEDS */
} Target;

extern const Target TARGETS[]; /* ends with one of no name */
