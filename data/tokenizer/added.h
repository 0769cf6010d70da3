/* Tokens that are cut out of a text whole, before anything is merged. Gemma has thousands, so they are a trie. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* A node: the tokens that start with the bytes on the way to it. */
typedef struct {
    int32_t child, sibling; /* 0 for none */
    uint8_t byte;
    bool is_token; /* those bytes are one, and the rest describes it */
    int32_t size, id;
    bool lstrip, rstrip; /* it takes in the white space on that side */
} AddedToken;

/* Starts as {0}. Release with free(nodes). */
typedef struct {
    int32_t roots[256]; /* by first byte */
    AddedToken *nodes;  /* (count), of which the first is unused */
    int count;
} AddedTokens;

/* Of two tokens with the same text, the first stays. `size` is at least 1. */
void added_insert(AddedTokens *added, const char *text, int64_t size, int32_t id, bool lstrip, bool rstrip);
/* The longest token with which the text starts, or NULL. */
const AddedToken *added_at(const AddedTokens *added, const char *text, int64_t size);
