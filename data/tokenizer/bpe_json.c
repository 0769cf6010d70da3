/* Reads the "model" of a tokenizer.json. */
#include <stdlib.h>
#include <utf8proc.h>

#include "base/hash.h"
#include "base/memory.h"
#include "base/number.h"
#include "data/tokenizer/bpe.h"

/* The files write a printable byte as itself, and the other 68, in order, as U+0100 onward. -1: `c` is no byte. */
static int byte_written_as(int32_t c) {
    if ((c >= 33 && c <= 126) || (c >= 161 && c <= 255 && c != 173)) return c;
    if (c >= 0x100 && c <= 0x120) return c - 0x100;
    if (c >= 0x121 && c <= 0x142) return c - 0x121 + 127;
    return c == 0x143 ? 173 : -1;
}

/* False for an entry that is not written in bytes, which no piece can match. */
static bool bytes_of_entry(const char *entry, Text *bytes) {
    bytes->size = 0;
    while (*entry) {
        int32_t c;
        int64_t length = utf8proc_iterate((const uint8_t *)entry, -1, &c);
        if (byte_written_as(c) < 0) return false;
        *text_extend(bytes, 1) = (char)byte_written_as(c);
        entry += length;
    }
    return bytes->size > 0;
}

static void read_entries_in_bytes(Bpe *bpe, json_t *entries) {
    memset(bpe->byte_ids, -1, sizeof bpe->byte_ids);
    Text bytes = {0};
    const char *entry;
    json_t *number;
    json_object_foreach(entries, entry, number) {
        int32_t id = token_id_from(number);
        if (id < 0) continue;
        if (!bytes_of_entry(entry, &bytes)) {
            bpe_set_spelling(bpe, id, entry, strlen(entry));
            continue;
        }
        bpe_set_spelling(bpe, id, bytes.data, bytes.size);
        if (bytes.size == 1) bpe->byte_ids[(uint8_t)bytes.data[0]] = id;
        if (bpe->whole_pieces) json_object_setn_nocheck(bpe->whole_pieces, bytes.data, bytes.size, number);
    }
    free(bytes.data);
}

static void read_entries_in_characters(Bpe *bpe, json_t *entries) {
    bpe_start_from_characters(bpe);
    const char *entry;
    json_t *number;
    json_object_foreach(entries, entry, number) {
        if (token_id_from(number) < 0) continue;
        bpe_add_entry(bpe, token_id_from(number), entry, strlen(entry));
        if (bpe->whole_pieces) json_object_set(bpe->whole_pieces, entry, number);
    }
    bpe_find_bytes(bpe, entries);
    bpe->hash = hash_bytes(bpe->hash, bpe->character_ids, CODE_POINTS * sizeof *bpe->character_ids);
}

/* A merge is "a b" or ["a", "b"]. `both` is scratch. */
static bool read_merge(const json_t *entries, const json_t *merge, Text *both, MergeRule *rule) {
    const char *left = json_string_value(json_is_array(merge) ? json_array_get(merge, 0) : merge);
    if (!left) return false;
    size_t split = strcspn(left, json_is_array(merge) ? "" : " ");
    const char *right = left[split] ? left + split + 1 : json_string_value(json_array_get(merge, 1));
    if (!right) return false;
    both->size = 0;
    text_append(both, left, split);
    text_append_string(both, right);
    rule->left = token_id_from(json_object_getn(entries, left, split));
    rule->right = token_id_from(json_object_get(entries, right));
    rule->joined = token_id_from(json_object_get(entries, both->data));
    return rule->left >= 0 && rule->right >= 0 && rule->joined >= 0;
}

static bool read_merges(Bpe *bpe, const json_t *entries, const json_t *merges, Error *err) {
    size_t count = json_array_size(merges), rank = 0;
    MergeRule *rules = NEW(MergeRule, count);
    Text scratch = {0};
    for (; rank < count && read_merge(entries, json_array_get(merges, rank), &scratch, &rules[rank]); rank++) {
        int32_t ids[] = {rules[rank].left, rules[rank].right, rules[rank].joined};
        bpe->hash = hash_bytes(bpe->hash, ids, sizeof ids);
        rules[rank].rank = rank;
    }
    bpe_set_merges(bpe, rules, rank);
    free(scratch.data);
    free(rules);
    if (rank == count) return true;
    return fail(err, "merge %zu does not join two entries of the vocabulary; copy the tokenizer's files again",
                rank + 1);
}

static bool check_options(const json_t *model, bool byte_level, Error *err) {
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    const char *type = json_member_string(model, "type", "BPE");
    if (strcmp(type, "BPE") != 0)
        return fail(err, "the model is %s, which is not implemented; only BPE is", escaped(type).text);
    if (!byte_level && !json_is_true(json_member(model, "byte_fallback")))
        return fail(err, "the pre_tokenizer has no ByteLevel step and the model no \"byte_fallback\"; only BPE with "
                         "one of them is implemented");
    if (json_number_value(json_member(model, "dropout")) != 0)
        return fail(err, "the model sets \"dropout\", which is not implemented; set it to null");
    for (int i = 0; i < COUNT_OF(affixes); i++)
        if (json_string_length(json_member(model, affixes[i])) > 0)
            return fail(err, "the model sets \"%s\", which is not implemented", affixes[i]);
    if (json_object_size(json_member(model, "vocab")) == 0 || !json_is_array(json_member(model, "merges")))
        return fail(err, "the vocabulary or the list of merges is missing; copy the tokenizer's files again");
    return true;
}

/* These two options say what stands for a byte that has no token, so they matter only where there is one. */
static bool check_missing_bytes(const Bpe *bpe, const json_t *model, Error *err) {
    const char *option = NULL;
    if (json_member(model, "unk_token")) option = "unk_token";
    if (json_is_true(json_member(model, "byte_fallback"))) option = "byte_fallback";
    for (int byte = 0; option && byte < 256; byte++)
        if (bpe->byte_ids[byte] < 0)
            return fail(
                err, "the vocabulary has no entry for byte %d, and \"%s\" is implemented only where every byte has one",
                byte, option);
    return true;
}

bool bpe_read(Bpe *bpe, const json_t *model, bool byte_level, Error *err) {
    if (!check_options(model, byte_level, err)) return false;
    json_t *entries = json_member(model, "vocab");
    if (json_is_true(json_member(model, "ignore_merges"))) bpe->whole_pieces = json_object();
    if (byte_level)
        read_entries_in_bytes(bpe, entries);
    else
        read_entries_in_characters(bpe, entries);
    bpe->hash = hash_bytes(bpe->hash, bpe->byte_ids, sizeof bpe->byte_ids);
    return check_missing_bytes(bpe, model, err) && read_merges(bpe, entries, json_member(model, "merges"), err);
}
