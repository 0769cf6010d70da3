/* The "pre_tokenizer" of a tokenizer.json, which cuts text into the pieces that no merge may cross. Every step that
 * is implemented comes down to a regular expression, whose matches and the gaps between them are the next step's
 * texts. */
#pragma once
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/json.h"
#include "base/number.h"

enum { MAX_SPLITS = 8 };

typedef struct {
    pcre2_code *splits[MAX_SPLITS];
    int n_splits;
    bool spaces_are_gone; /* the normalizer has replaced them; the caller sets this */
    bool byte_level;      /* the last step, ByteLevel, has been read */
    pcre2_match_context *unlimited;
    uint64_t hash; /* of the patterns */
} PreTokenizer;

/* `pre` starts empty, and `declared` may be NULL. Free it also after a failure. */
bool pretokenizer_read(PreTokenizer *pre, const json_t *declared, Error *err);
void pretokenizer_free(PreTokenizer *pre);

/* The next match of one split in valid UTF-8, from `at`. With none left, an empty one at the text's end. */
Range pretokenizer_find(const PreTokenizer *pre, int split, const char *text, int64_t size, int64_t at,
                        pcre2_match_data *scratch);
