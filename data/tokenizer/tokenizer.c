/* Text to ids, by the stages of the tokenizers library. Read from the bottom: each stage feeds the one above it. */
#include "data/tokenizer/tokenizer.h"

#include "base/memory.h"
#include "base/progress.h"

typedef struct {
    const Tokenizer *tokenizer;
    pcre2_match_data *scratch;
    Tokens *out;
} Encoder;

/* Cuts the text by this split and the later ones, and merges within each piece. */
static void encode_pieces(const Encoder *e, int split, const char *text, int64_t size) {
    const PreTokenizer *pre = &e->tokenizer->pretokenizer;
    if (split == pre->n_splits) {
        bpe_encode(&e->tokenizer->bpe, text, size, e->out);
        return;
    }
    for (int64_t at = 0; at < size;) {
        Range match = pretokenizer_find(pre, split, text, size, at, e->scratch);
        if (at < match.first) encode_pieces(e, split + 1, text + at, match.first - at);
        if (match.first < match.end) encode_pieces(e, split + 1, text + match.first, match.end - match.first);
        at = match.end;
    }
}

static void split_and_merge(const Encoder *e, const char *text, int64_t size) {
    encode_pieces(e, 0, text, size);
    progress_tick();
}

static int64_t size_without_end_space(const char *text, int64_t size) {
    int64_t kept = 0;
    for (int64_t at = 0; at < size; at++) {
        int64_t space = white_space_size(text + at, size - at);
        if (space > 0)
            at += space - 1;
        else
            kept = at + 1;
    }
    return kept;
}

/* Gives each added token its id, and the stretches between them to the next stage. */
static void cut_added(const Encoder *e, const AddedTokens *added, const char *text, int64_t size,
                      void next_stage(const Encoder *, const char *, int64_t)) {
    int64_t start = 0;
    for (int64_t at = 0; added->count > 0 && at < size;) {
        const AddedToken *token = added_at(added, text + at, size - at);
        if (!token) {
            at++;
            continue;
        }
        int64_t before = token->lstrip ? size_without_end_space(text + start, at - start) : at - start;
        if (before > 0) next_stage(e, text + start, before);
        APPEND(e->out->ids, e->out->count, token->id);
        at += token->size;
        while (token->rstrip && white_space_size(text + at, size - at) > 0)
            at += white_space_size(text + at, size - at);
        start = at;
    }
    if (start < size) next_stage(e, text + start, size - start);
}

static void cut_user_defined(const Encoder *e, const char *text, int64_t size) {
    cut_added(e, &e->tokenizer->user_defined, text, size, split_and_merge);
}

static bool is_ascii(const char *text, int64_t size) {
    uint8_t bits = 0;
    for (int64_t i = 0; i < size; i++) bits |= (uint8_t)text[i];
    return bits < 0x80;
}

static void normalize_and_encode(const Encoder *e, const char *text, int64_t size) {
    const Normalizer *normalizer = &e->tokenizer->normalizer;
    char *normal = !normalizer->marks_spaces && is_ascii(text, size) ? NULL : normalize(normalizer, text, &size);
    cut_added(e, &e->tokenizer->added_normalized, normal ? normal : text, size, cut_user_defined);
    free(normal);
}

void tokenizer_encode(const Tokenizer *t, const char *utf8, int64_t size, Tokens *appended) {
    Encoder encoder = {.tokenizer = t, .scratch = pcre2_match_data_create(1, NULL), .out = appended};
    cut_added(&encoder, &t->added, utf8, size, normalize_and_encode);
    pcre2_match_data_free(encoder.scratch);
}

void tokenizer_decode(const Tokenizer *t, int32_t id, Text *appended) { bpe_decode(&t->bpe, id, appended); }

int32_t tokenizer_added_id(const Tokenizer *t, const char *token) {
    int64_t size = strlen(token);
    const AddedToken *found = added_at(&t->added, token, size);
    if (!found || found->size != size) found = added_at(&t->added_normalized, token, size);
    return found && found->size == size ? found->id : -1;
}

const char *tokenizer_bos(const Tokenizer *t) { return t->bos.text; }

uint64_t tokenizer_hash(const Tokenizer *t) { return t->hash; }
