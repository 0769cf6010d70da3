/* The forms of a preference pair: InternVL's, ms-swift's, TRL's and LLaMA-Factory's. Each of its two conversations
 * becomes a record for supervised training, and turns to append to that. */
#pragma once
#include "base/batch.h"
#include "base/json.h"
#include "data/fault.h"

/* The key that makes the record a pair, or NULL. */
const char *pair_key(const json_t *record);

/* Leaves in the record only what belongs to that conversation. Returns a new list of the turns that follow it, or NULL
 * if the record is no pair. */
json_t *pair_take(json_t *record, Preferred which, Fault *fault);
