/* Byte-pair encoding. Merging starts from bytes, as in GPT-2, or from characters, as in SentencePiece, where one that
 * has no token falls back to its bytes. */
#pragma once
#include "base/json.h"
#include "data/data.h"

enum { MAX_TOKEN_ID = 1 << 24, CODE_POINTS = 0x110000 };

typedef struct {
    uint64_t pair; /* the two ids that it joins; 0: a free slot */
    uint32_t rank;
    int32_t id;
} Merge;

/* Of the pairs that can be merged, the one of the lowest rank goes first, and the leftmost on a tie. */
typedef struct {
    int32_t left, right, joined;
    uint32_t rank;
} MergeRule;

typedef struct {
    int32_t start, size;
} Spelling;

typedef struct {
    int32_t byte_ids[256];  /* -1: the byte has no token, and is dropped */
    int32_t *character_ids; /* (every code point) 1 + its id, or 0; NULL if merging starts from bytes */
    Merge *merges;          /* (merge_slots) open addressing, at most half full */
    uint64_t merge_slots;
    bool joins_mark[256]; /* whether a merge joins a token that ends in this byte to a following SPACE_MARK */
    json_t *whole_pieces; /* under ignore_merges, a map from each entry's bytes to its id; otherwise NULL */
    Spelling *spellings;  /* (n_ids) each id's place in `bytes` */
    int64_t n_ids;
    Text bytes;
    uint64_t hash; /* of the first symbols and the merges, if bpe_read() has read them */
} Bpe;

/* From the "model" of a tokenizer.json. `bpe` starts as {0}. Free it also after a failure. */
bool bpe_read(Bpe *bpe, const json_t *model, bool byte_level, Error *err);
void bpe_free(Bpe *bpe);

/* For a reader of characters, in this order. */
void bpe_start_from_characters(Bpe *bpe);
void bpe_add_entry(Bpe *bpe, int32_t id, const char *utf8, int64_t size);
bool bpe_find_bytes(Bpe *bpe, const json_t *ids); /* the entries <0xHH> in a map from text to id; false if any lacks */
void bpe_set_merges(Bpe *bpe, const MergeRule *rules, int64_t count);

/* Sets what an id decodes to. Where merging starts from characters, SPACE_MARK decodes to a space. */
void bpe_set_spelling(Bpe *bpe, int32_t id, const char *bytes, int64_t size);

void bpe_encode(const Bpe *bpe, const char *bytes, int32_t size, Tokens *appended);
void bpe_decode(const Bpe *bpe, int32_t id, Text *appended);

/* The value as a token id, or -1 if it cannot be one. */
int32_t token_id_from(const json_t *value);
