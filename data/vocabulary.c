/* Reads tokenizer.json, or vocab.json with merges.txt, and the added tokens from wherever they are listed. */
#include "data/vocabulary.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/file.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/memory.h"

enum { MAX_TOKEN_ID = 1 << 24, MERGES_FILE_LIMIT = 256 << 20 };

static int32_t id_from(const json_t *value) {
    double id = json_is_number(value) ? json_number_value(value) : -1;
    return id >= 0 && id < MAX_TOKEN_ID ? (int32_t)id : -1;
}

static void set_spelling(Vocabulary *v, int32_t id, const char *bytes, int64_t size) {
    while (v->n_ids <= id) {
        v->spellings = make_room(v->spellings, v->n_ids, sizeof *v->spellings);
        memset(&v->spellings[v->n_ids++], 0, sizeof *v->spellings);
    }
    v->spellings[id].start = v->bytes.size, v->spellings[id].size = size;
    text_append(&v->bytes, bytes, size);
}

/* The files write each byte as a printable character: itself, or else U+0100 onward. */
static uint8_t byte_written_as(int32_t c) {
    int32_t k = c - 256;
    return k < 0 ? c : k <= 32 ? k : k < 67 ? k - 33 + 127 : 173;
}

static bool read_entries(Vocabulary *v, json_t *entries, Error *err) {
    memset(v->byte_ids, -1, sizeof v->byte_ids);
    Text bytes = {0};
    const char *entry;
    json_t *number;
    json_object_foreach(entries, entry, number) {
        int32_t id = id_from(number), c;
        bytes.size = 0;
        for (int64_t at = 0, n; (n = utf8proc_iterate((const uint8_t *)entry + at, -1, &c)) > 0 && c; at += n)
            *text_extend(&bytes, 1) = (char)byte_written_as(c);
        if (id >= 0) set_spelling(v, id, bytes.data, bytes.size);
        if (bytes.size == 1) v->byte_ids[(uint8_t)bytes.data[0]] = id;
    }
    free(bytes.data);
    v->hash = hash_bytes(v->hash, v->byte_ids, sizeof v->byte_ids);
    for (int byte = 0; byte < 256; byte++)
        if (v->byte_ids[byte] < 0)
            return fail(err, "the vocabulary has no entry for byte %d; only Qwen's byte-level BPE is supported", byte);
    return true;
}

/* A merge is "a b" or ["a", "b"]. */
static bool add_merge(Vocabulary *v, const json_t *entries, const json_t *merge, int32_t rank, Text *both) {
    const char *left = json_string_value(json_is_array(merge) ? json_array_get(merge, 0) : merge);
    if (!left) return false;
    size_t split = strcspn(left, " ");
    const char *right = left[split] ? left + split + 1 : json_string_value(json_array_get(merge, 1));
    if (!right) return false;
    both->size = 0;
    text_append(both, left, split);
    text_append_string(both, right);
    int32_t ids[] = {id_from(json_object_getn(entries, left, split)), id_from(json_object_get(entries, right)),
                     id_from(json_object_get(entries, both->data))};
    if (ids[0] < 0 || ids[1] < 0 || ids[2] < 0) return false;
    uint64_t pair = merge_pair(ids[0], ids[1]);
    *merge_slot(v, pair) = (Merge){pair, rank, ids[2]};
    v->hash = hash_bytes(v->hash, ids, sizeof ids);
    return true;
}

static bool read_merges(Vocabulary *v, const json_t *entries, const json_t *merges, Error *err) {
    size_t count = json_array_size(merges), rank = 0;
    for (v->merge_slots = 1; v->merge_slots <= 2 * count;) v->merge_slots *= 2;
    v->merges = NEW(Merge, v->merge_slots);
    Text scratch = {0};
    while (rank < count && add_merge(v, entries, json_array_get(merges, rank), rank, &scratch)) rank++;
    free(scratch.data);
    return rank == count ||
           fail(err, "merge %zu does not join two entries of the vocabulary; copy the tokenizer's files again",
                rank + 1);
}

static void add_token(Vocabulary *v, const char *text, int32_t id) {
    if (!text || !text[0] || id < 0) return;
    for (int i = 0; i < v->n_added; i++)
        if (strcmp(v->added[i].text, text) == 0) return;
    AddedToken token = {format_string("%s", text), strlen(text), id};
    int at = v->n_added;
    APPEND(v->added, v->n_added, token);
    for (; at > 0 && v->added[at - 1].size < token.size; at--) v->added[at] = v->added[at - 1];
    v->added[at] = token;
    set_spelling(v, id, text, token.size);
    v->hash = hash_number(hash_string(v->hash, text), id);
}

/* Either {"text": id}, or {"id": {"content": "text"}} under `member`. The file may be absent. */
static bool read_added(Vocabulary *v, const char *path, const char *member, Error *err) {
    if (!path_exists(path)) return true;
    json_t *file = json_read_object(path, err), *value;
    if (!file) return false;
    json_t *tokens = member ? json_member(file, member) : file;
    const char *key;
    json_object_foreach(tokens, key, value) {
        long id = member ? strtol(key, NULL, 10) : id_from(value);
        add_token(v, member ? json_member_string(value, "content", NULL) : key, id < MAX_TOKEN_ID ? id : -1);
    }
    json_decref(file);
    return true;
}

static bool read_one_file(Vocabulary *v, const char *path, Error *err) {
    json_t *file = json_read_object(path, err);
    if (!file) return false;
    json_t *model = json_member(file, "model"), *entries = json_member(model, "vocab");
    json_t *splitter = json_array_get(json_member(json_member(file, "pre_tokenizer"), "pretokenizers"), 0);
    const char *qwen = QWEN_SPLIT("\\s", "\\s", "\\S");
    bool ok = (strcmp(json_member_string(json_member(splitter, "pattern"), "Regex", qwen), qwen) == 0 ||
               fail(err, "it splits text by a rule of its own; only Qwen2's and Qwen3's tokenizer is supported")) &&
              read_entries(v, entries, err) && read_merges(v, entries, json_member(model, "merges"), err);
    json_t *added = json_member(file, "added_tokens"), *token;
    for (size_t i = 0; (token = json_array_get(added, i)); i++)
        add_token(v, json_member_string(token, "content", NULL), id_from(json_member(token, "id")));
    json_decref(file);
    return ok || fail_within(err, "%s", path);
}

static bool read_two_files(Vocabulary *v, const char *folder, Error *err) {
    json_t *entries = json_read_object(path_join(folder, "vocab.json").text, err), *merges = json_array();
    Text lines = {0};
    bool ok = entries && file_read_text(path_join(folder, "merges.txt").text, MERGES_FILE_LIMIT, &lines, err);
    for (char *rest = lines.data, *line; ok && (line = strsep(&rest, "\r\n"));)
        if (line[0] && !(line == lines.data && starts_with(line, "#version")))
            json_array_append_new(merges, json_string_nocheck(line));
    if (ok && !(read_entries(v, entries, err) && read_merges(v, entries, merges, err)))
        ok = fail_within(err, "%s: vocab.json and merges.txt", folder);
    free(lines.data);
    json_decref(entries);
    json_decref(merges);
    return ok;
}

bool vocabulary_read(Vocabulary *v, const char *folder, Error *err) {
    *v = (Vocabulary){0};
    Path single = path_join(folder, "tokenizer.json");
    bool has_single = path_exists(single.text);
    if (!has_single && !path_exists(path_join(folder, "vocab.json").text))
        return fail(err, "%s has neither tokenizer.json nor vocab.json; copy the model's tokenizer there", folder);
    return (has_single ? read_one_file(v, single.text, err) : read_two_files(v, folder, err)) &&
           read_added(v, path_join(folder, "tokenizer_config.json").text, "added_tokens_decoder", err) &&
           read_added(v, path_join(folder, "added_tokens.json").text, NULL, err);
}

void vocabulary_free(Vocabulary *v) {
    for (int i = 0; i < v->n_added; i++) free(v->added[i].text);
    free(v->added);
    free(v->merges);
    free(v->spellings);
    free(v->bytes.data);
}
