/* The tables of a byte-level BPE, read from a model's folder. */
#pragma once
#include "base/random.h"
#include "base/text.h"

typedef struct {
    uint64_t pair; /* 0: a free slot */
    int32_t rank, id;
} Merge;

typedef struct {
    char *text;
    int32_t size, id;
} AddedToken;

typedef struct {
    int32_t byte_ids[256];
    Merge *merges; /* open addressing, at most half full */
    uint64_t merge_slots;
    AddedToken *added; /* longest first */
    int n_added;
    struct {
        int32_t start, size;
    } * spellings; /* (n_ids) each id's place in `bytes` */
    int64_t n_ids;
    Text bytes;
    uint64_t hash; /* of all that decides an encoding */
} Vocabulary;

/* Qwen's rule for splitting text into pieces. The arguments spell a space inside a class, a space, and a non-space. */
#define QWEN_SPLIT(in_class, space, non_space)                                                                         \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}| ?[^" in_class "\\p{L}\\p{N}]+[\\r\\n]*|" space \
    "*[\\r\\n]+|" space "+(?!" non_space ")|" space "+"

/* Free it also after a failure. */
bool vocabulary_read(Vocabulary *vocabulary, const char *folder, Error *err);
void vocabulary_free(Vocabulary *vocabulary);

static inline uint64_t merge_pair(int32_t left, int32_t right) { return (uint64_t)(left + 1) << 32 | (uint32_t)right; }

/* The slot that holds the pair, or the free one where it would go. */
static inline Merge *merge_slot(const Vocabulary *vocabulary, uint64_t pair) {
    for (uint64_t at = random_key(pair, 0);; at++) {
        Merge *slot = &vocabulary->merges[at & (vocabulary->merge_slots - 1)];
        if (slot->pair == pair || !slot->pair) return slot;
    }
}
