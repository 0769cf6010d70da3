/* Qwen's tokenizer: added tokens, then NFC, a split into pieces, and byte-pair merges within each piece. */
#define PCRE2_CODE_UNIT_WIDTH 8
#include <assert.h>
#include <pcre2.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "base/number.h"
#include "base/progress.h"
#include "data/data.h"
#include "data/vocabulary.h"

struct Tokenizer {
    Vocabulary vocabulary;
    bool starts_added[256];
    pcre2_code *split;
    pcre2_match_context *unlimited;
};

/* Unicode's White_Space. PCRE2's own \s differs from it. */
#define SPACES "\\t-\\r \\x85\\xa0\\x{1680}\\x{2000}-\\x{200a}\\x{2028}\\x{2029}\\x{202f}\\x{205f}\\x{3000}"

Tokenizer *tokenizer_open(const char *model_folder, Error *err) {
    Tokenizer *t = NEW(Tokenizer, 1);
    if (!vocabulary_read(&t->vocabulary, model_folder, err)) return tokenizer_close(t), NULL;
    for (int i = 0; i < t->vocabulary.n_added; i++) t->starts_added[(uint8_t)t->vocabulary.added[i].text[0]] = true;
    int code;
    PCRE2_SIZE at;
    t->split = pcre2_compile((PCRE2_SPTR)QWEN_SPLIT(SPACES, "[" SPACES "]", "[^" SPACES "]"), PCRE2_ZERO_TERMINATED,
                             PCRE2_UTF | PCRE2_ANCHORED, &code, &at, NULL);
    assert(t->split);
    pcre2_jit_compile(t->split, PCRE2_JIT_COMPLETE); /* where that fails, the interpreter runs */
    t->unlimited = pcre2_match_context_create(NULL);
    pcre2_set_match_limit(t->unlimited, UINT32_MAX);
    return t;
}

void tokenizer_close(Tokenizer *t) {
    if (!t) return;
    vocabulary_free(&t->vocabulary);
    pcre2_code_free(t->split);
    pcre2_match_context_free(t->unlimited);
    free(t);
}

/* A piece being merged: a linked list of symbols, under a tournament tree whose root is the next merge. So a piece of
 * n bytes takes n log n. */
typedef struct {
    int32_t id, merged_id, previous, next;
} Symbol;

typedef struct {
    const Vocabulary *vocabulary;
    int32_t size;
    Symbol *symbols; /* (size) */
    uint64_t *tree;  /* (2 size) rank << 32 | position; the leaves are the second half */
} Piece;

static const uint64_t NO_MERGE = UINT64_MAX;

/* Looks up the merge of a symbol with the next. */
static uint64_t find_merge(Piece *piece, int32_t at) {
    Symbol *symbol = &piece->symbols[at];
    if (symbol->next == piece->size) return NO_MERGE;
    const Merge *merge = merge_slot(piece->vocabulary, merge_pair(symbol->id, piece->symbols[symbol->next].id));
    symbol->merged_id = merge->id;
    return merge->pair ? (uint64_t)merge->rank << 32 | (uint32_t)at : NO_MERGE;
}

static uint64_t winner(const uint64_t *tree, int64_t node) {
    return tree[2 * node] < tree[2 * node + 1] ? tree[2 * node] : tree[2 * node + 1];
}

static void set_leaf(Piece *piece, int32_t at, uint64_t merge) {
    int64_t node = (int64_t)piece->size + at;
    for (piece->tree[node] = merge; node /= 2;) piece->tree[node] = winner(piece->tree, node);
}

static void merge_at(Piece *piece, int32_t at) {
    Symbol *symbol = &piece->symbols[at];
    set_leaf(piece, symbol->next, NO_MERGE);
    symbol->id = symbol->merged_id;
    symbol->next = piece->symbols[symbol->next].next;
    if (symbol->next < piece->size) piece->symbols[symbol->next].previous = at;
    set_leaf(piece, at, find_merge(piece, at));
    if (symbol->previous >= 0) set_leaf(piece, symbol->previous, find_merge(piece, symbol->previous));
}

static void encode_piece(const Vocabulary *vocabulary, const uint8_t *bytes, int32_t size, Tokens *out) {
    enum { SHORT = 128 };
    Symbol symbols[SHORT];
    uint64_t tree[2 * SHORT];
    assert(size > 0);
    Piece piece = {vocabulary, size, symbols, tree};
    if (size > SHORT) piece.symbols = NEW(Symbol, size), piece.tree = NEW(uint64_t, 2 * (int64_t)size);
    for (int32_t i = 0; i < size; i++) piece.symbols[i] = (Symbol){vocabulary->byte_ids[bytes[i]], 0, i - 1, i + 1};
    for (int32_t i = 0; i < size; i++) piece.tree[size + i] = find_merge(&piece, i);
    for (int32_t node = size - 1; node > 0; node--) piece.tree[node] = winner(piece.tree, node);
    while (piece.tree[1] != NO_MERGE) {
        merge_at(&piece, (int32_t)(uint32_t)piece.tree[1]);
        if (size > SHORT) progress_tick();
    }
    for (int32_t i = 0; i < size; i = piece.symbols[i].next) APPEND(out->ids, out->count, piece.symbols[i].id);
    if (size > SHORT) free(piece.symbols), free(piece.tree);
}

static int by_value(const void *a, const void *b) {
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

/* Orders each run of combining marks by class. utf8proc would, but in quadratic time. */
static void sort_marks(int32_t *points, int64_t count) {
    for (int64_t first = 0, end; first < count; first = end + 1) {
        for (end = first; end < count && utf8proc_get_property(points[end])->combining_class;) end++;
        if (end - first < 2) continue;
        int64_t *keys = NEW(int64_t, end - first); /* class, position, code point */
        for (int64_t i = first; i < end; i++)
            keys[i - first] = (int64_t)utf8proc_get_property(points[i])->combining_class << 54 | i << 21 | points[i];
        qsort(keys, end - first, sizeof *keys, by_value);
        for (int64_t i = first; i < end; i++) points[i] = keys[i - first] & 0x1fffff;
        free(keys);
    }
}

/* NFC, with U+FFFD for bytes that are not UTF-8. Release with free(). */
static uint8_t *normalized(const uint8_t *text, int64_t *size) {
    enum { NFC = UTF8PROC_STABLE | UTF8PROC_COMPOSE, LONGEST_DECOMPOSITION = 4 };
    enum { OLD_HANGUL_VOWEL = 0x11a7, STAND_IN = 0xd800 }; /* utf8proc 2.8 would drop this one after a syllable */
    int32_t *points = NULL, c, parts[LONGEST_DECOMPOSITION];
    int64_t count = 0;
    for (int64_t at = 0, length; at < *size; at += max64(length, 1)) {
        length = utf8proc_iterate(text + at, *size - at, &c);
        int64_t n = utf8proc_decompose_char(length > 0 ? c : 0xfffd, parts, COUNT_OF(parts), (int)NFC, NULL);
        for (int64_t i = 0; i < n; i++) APPEND(points, count, parts[i] == OLD_HANGUL_VOWEL ? STAND_IN : parts[i]);
    }
    sort_marks(points, count);
    APPEND(points, count, 0); /* room for the terminator that utf8proc writes */
    count = utf8proc_normalize_utf32(points, count - 1, (int)NFC);
    for (int64_t i = 0; i < count; i++) points[i] = points[i] == STAND_IN ? OLD_HANGUL_VOWEL : points[i];
    *size = utf8proc_reencode(points, count, (int)UTF8PROC_STABLE);
    return (uint8_t *)points;
}

/* Text with no added token in it. */
static void encode_stretch(const Tokenizer *t, const uint8_t *text, int64_t size, Tokens *out) {
    if (size == 0) return;
    uint8_t bits = 0;
    for (int64_t i = 0; i < size; i++) bits |= text[i];
    uint8_t *copy = bits < 0x80 ? NULL : normalized(text, &size);
    if (copy) text = copy;
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    for (int64_t at = 0, end; at < size; at = end) {
        int found = pcre2_match(t->split, text, size, at, PCRE2_NO_UTF_CHECK, match, t->unlimited);
        end = found > 0 ? (int64_t)pcre2_get_ovector_pointer(match)[1] : size;
        encode_piece(&t->vocabulary, text + at, end - at, out);
    }
    pcre2_match_data_free(match);
    free(copy);
    progress_tick();
}

static const AddedToken *added_at(const Tokenizer *t, const char *text, int64_t size) {
    for (int i = 0; t->starts_added[(uint8_t)text[0]] && i < t->vocabulary.n_added; i++) {
        const AddedToken *token = &t->vocabulary.added[i];
        if (token->size <= size && memcmp(token->text, text, token->size) == 0) return token;
    }
    return NULL;
}

void tokenizer_encode(const Tokenizer *t, const char *utf8, int64_t size, Tokens *appended) {
    int64_t start = 0;
    for (int64_t at = 0; at < size; at = max64(at + 1, start)) {
        const AddedToken *token = added_at(t, utf8 + at, size - at);
        if (!token) continue;
        encode_stretch(t, (const uint8_t *)utf8 + start, at - start, appended);
        APPEND(appended->ids, appended->count, token->id);
        start = at + token->size;
    }
    if (start < size) encode_stretch(t, (const uint8_t *)utf8 + start, size - start, appended);
}

void tokenizer_decode(const Tokenizer *t, int32_t id, Text *appended) {
    const Vocabulary *v = &t->vocabulary;
    bool known = id >= 0 && id < v->n_ids; /* a model's table has spare rows */
    text_append(appended, v->bytes.data + (known ? v->spellings[id].start : 0), known ? v->spellings[id].size : 0);
}

int32_t tokenizer_added_id(const Tokenizer *t, const char *token) {
    int64_t size = strlen(token);
    const AddedToken *found = added_at(t, token, size);
    return found && found->size == size ? found->id : -1;
}

uint64_t tokenizer_hash(const Tokenizer *t) { return t->vocabulary.hash; }
