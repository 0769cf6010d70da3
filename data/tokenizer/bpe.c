#include "data/tokenizer/bpe.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "base/number.h"
#include "base/progress.h"
#include "base/random.h"
#include "data/tokenizer/normalizer.h"

static uint64_t pair_of(int32_t left, int32_t right) { return (uint64_t)(left + 1) << 32 | (uint32_t)right; }

/* The slot that holds the pair, or the free one where it would go. */
static Merge *merge_slot(const Bpe *bpe, uint64_t pair) {
    for (uint64_t at = random_key(pair, 0);; at++) {
        Merge *slot = &bpe->merges[at & (bpe->merge_slots - 1)];
        if (slot->pair == pair || !slot->pair) return slot;
    }
}

int32_t token_id_from(const json_t *value) {
    double id = json_is_number(value) ? json_number_value(value) : -1;
    return id >= 0 && id < MAX_TOKEN_ID ? (int32_t)id : -1;
}

void bpe_set_spelling(Bpe *bpe, int32_t id, const char *bytes, int64_t size) {
    while (bpe->n_ids <= id) APPEND(bpe->spellings, bpe->n_ids, (Spelling){0});
    int64_t start = bpe->bytes.size, mark_size = strlen(SPACE_MARK);
    for (int64_t at = 0; at < size;) {
        bool is_mark = bpe->character_ids && size - at >= mark_size && memcmp(bytes + at, SPACE_MARK, mark_size) == 0;
        text_append(&bpe->bytes, is_mark ? " " : bytes + at, 1);
        at += is_mark ? mark_size : 1;
    }
    bpe->spellings[id] = (Spelling){start, bpe->bytes.size - start};
}

void bpe_start_from_characters(Bpe *bpe) { bpe->character_ids = NEW(int32_t, CODE_POINTS); }

void bpe_add_entry(Bpe *bpe, int32_t id, const char *utf8, int64_t size) {
    int32_t c;
    bpe_set_spelling(bpe, id, utf8, size);
    if (size > 0 && utf8proc_iterate((const uint8_t *)utf8, size, &c) == size) bpe->character_ids[c] = 1 + id;
}

bool bpe_find_bytes(Bpe *bpe, const json_t *ids) {
    bool has_all = true;
    for (int byte = 0; byte < 256; byte++) {
        bpe->byte_ids[byte] = token_id_from(json_object_get(ids, strf("<0x%02X>", byte).text));
        if (bpe->byte_ids[byte] >= 0)
            bpe_set_spelling(bpe, bpe->byte_ids[byte], &(char){(char)byte}, 1);
        else
            has_all = false;
    }
    return has_all;
}

/* A spelling has a space for SPACE_MARK. */
static void note_joined_mark(Bpe *bpe, Spelling left, Spelling right) {
    if (!left.size || !right.size || bpe->bytes.data[right.start] != ' ') return;
    uint8_t last = bpe->bytes.data[left.start + left.size - 1];
    bpe->joins_mark[last] = true;
    if (last == ' ') bpe->joins_mark[(uint8_t)SPACE_MARK[strlen(SPACE_MARK) - 1]] = true;
}

void bpe_set_merges(Bpe *bpe, const MergeRule *rules, int64_t count) {
    bpe->merge_slots = 1;
    while (bpe->merge_slots <= 2 * (uint64_t)count) bpe->merge_slots *= 2;
    bpe->merges = NEW(Merge, bpe->merge_slots);
    for (int64_t i = 0; i < count; i++) {
        uint64_t pair = pair_of(rules[i].left, rules[i].right);
        *merge_slot(bpe, pair) = (Merge){.pair = pair, .rank = rules[i].rank, .id = rules[i].joined};
        note_joined_mark(bpe, bpe->spellings[rules[i].left], bpe->spellings[rules[i].right]);
    }
}

void bpe_free(Bpe *bpe) {
    json_decref(bpe->whole_pieces);
    free(bpe->character_ids);
    free(bpe->merges);
    free(bpe->spellings);
    free(bpe->bytes.data);
}

/* A piece being merged: a linked list of symbols, under a tournament tree whose root is the next merge. So a piece of
 * n bytes takes n log n. */
typedef struct {
    int32_t id, merged_id, previous, next;
} Symbol;

typedef struct {
    const Bpe *bpe;
    int32_t size;
    Symbol *symbols; /* (size) */
    uint64_t *tree;  /* (2 size) rank << 32 | position; the leaves are the second half */
} Piece;

enum { SHORT_PIECE = 128 }; /* up to this many bytes are merged on the stack */
static const uint64_t NO_MERGE = UINT64_MAX;

/* Looks up the merge of a symbol with the next. */
static uint64_t find_merge(Piece *piece, int32_t at) {
    Symbol *symbol = &piece->symbols[at];
    if (symbol->next == piece->size) return NO_MERGE;
    const Merge *merge = merge_slot(piece->bpe, pair_of(symbol->id, piece->symbols[symbol->next].id));
    symbol->merged_id = merge->id;
    return merge->pair ? (uint64_t)merge->rank << 32 | (uint32_t)at : NO_MERGE;
}

static uint64_t winner(const uint64_t *tree, int64_t node) {
    return tree[2 * node] < tree[2 * node + 1] ? tree[2 * node] : tree[2 * node + 1];
}

static void set_leaf(Piece *piece, int32_t at, uint64_t merge) {
    int64_t leaf = (int64_t)piece->size + at;
    piece->tree[leaf] = merge;
    for (int64_t node = leaf / 2; node > 0; node /= 2) piece->tree[node] = winner(piece->tree, node);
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

/* The id of the symbol that merging starts from, at the start of the text, and its bytes. */
static int32_t first_symbol(const Bpe *bpe, const char *text, int32_t size, int32_t *length) {
    int32_t c = -1;
    if (bpe->character_ids) *length = (int32_t)utf8proc_iterate((const uint8_t *)text, size, &c);
    if (c >= 0 && bpe->character_ids[c]) return bpe->character_ids[c] - 1;
    *length = 1;
    return bpe->byte_ids[(uint8_t)text[0]];
}

/* `piece` comes empty, with room for `size` symbols. */
static void merge_bytes(Piece *piece, const char *bytes, int32_t size, Tokens *out) {
    int32_t n = 0;
    for (int32_t at = 0, length; at < size; at += length) {
        int32_t id = first_symbol(piece->bpe, bytes + at, size - at, &length);
        if (id < 0) continue;
        piece->symbols[n] = (Symbol){.id = id, .previous = n - 1, .next = n + 1};
        n++;
    }
    if (n == 0) return;
    piece->size = n;
    for (int32_t i = 0; i < n; i++) piece->tree[n + i] = find_merge(piece, i);
    for (int32_t node = n - 1; node > 0; node--) piece->tree[node] = winner(piece->tree, node);
    while (piece->tree[1] != NO_MERGE) {
        merge_at(piece, (int32_t)(uint32_t)piece->tree[1]);
        if (n > SHORT_PIECE) progress_tick();
    }
    for (int32_t i = 0; i < n; i = piece->symbols[i].next) APPEND(out->ids, out->count, piece->symbols[i].id);
}

static void merge_piece(const Bpe *bpe, const char *bytes, int32_t size, Tokens *out) {
    if (size <= SHORT_PIECE) {
        Symbol symbols[SHORT_PIECE];
        uint64_t tree[2 * SHORT_PIECE];
        merge_bytes(&(Piece){.bpe = bpe, .symbols = symbols, .tree = tree}, bytes, size, out);
        return;
    }
    Piece piece = {.bpe = bpe, .symbols = NEW(Symbol, size), .tree = NEW(uint64_t, 2 * (int64_t)size)};
    merge_bytes(&piece, bytes, size, out);
    free(piece.symbols);
    free(piece.tree);
}

/* SentencePiece merges a whole paragraph at once. Word by word is quicker, and the same where no merge can cross. */
static int32_t first_word_size(const Bpe *bpe, const char *bytes, int32_t size) {
    if (!bpe->character_ids || !bpe->character_ids[SPACE_MARK_POINT]) return size;
    int32_t mark_size = strlen(SPACE_MARK);
    for (int32_t at = 1; at + mark_size <= size; at++)
        if (memcmp(bytes + at, SPACE_MARK, mark_size) == 0 && !bpe->joins_mark[(uint8_t)bytes[at - 1]]) return at;
    return size;
}

void bpe_encode(const Bpe *bpe, const char *bytes, int32_t size, Tokens *appended) {
    const json_t *whole = bpe->whole_pieces ? json_object_getn(bpe->whole_pieces, bytes, size) : NULL;
    if (whole) {
        APPEND(appended->ids, appended->count, token_id_from(whole));
        return;
    }
    for (int32_t at = 0, word; at < size; at += word) {
        word = first_word_size(bpe, bytes + at, size - at);
        merge_piece(bpe, bytes + at, word, appended);
    }
}

void bpe_decode(const Bpe *bpe, int32_t id, Text *appended) {
    Spelling spelling = {0}; /* a model's table has spare rows, which spell nothing */
    if (id >= 0 && id < bpe->n_ids) spelling = bpe->spellings[id];
    text_append(appended, bpe->bytes.data + spelling.start, spelling.size);
}
