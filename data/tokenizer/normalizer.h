/* The "normalizer" of a tokenizer.json: Unicode's NFC, SentencePiece's mark for a space, both or neither. */
#pragma once
#include "base/json.h"

#define SPACE_MARK "\u2581"
enum { SPACE_MARK_POINT = 0x2581 };

typedef struct {
    bool nfc;
    bool marks_spaces; /* each becomes SPACE_MARK */
} Normalizer;

/* `normalizer` starts as {0}, and `declared` may be NULL. */
bool normalizer_read(Normalizer *normalizer, const json_t *declared, Error *err);
/* Whether a step of a normalizer or a decoder replaces this string by that. */
bool is_replacement(const json_t *step, const char *from, const char *to);
/* The normal form, with U+FFFD for bytes that are not UTF-8, and its size. Release with free(). */
char *normalize(const Normalizer *normalizer, const char *text, int64_t *size);
/* The bytes of the text's first character if Unicode counts it as white space, and otherwise 0. */
int64_t white_space_size(const char *text, int64_t size);
