/* Builds the tokenizer that a model's files declare, and refuses by name whatever is not implemented. */
#include "base/file.h"
#include "base/hash.h"
#include "base/memory.h"
#include "base/number.h"
#include "data/tokenizer/sentencepiece.h"

enum { TABLE_FILE_LIMIT = 256 << 20 };

static const char QWEN2_SPLIT[] = "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}|"
                                  " ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";

/* A token may be listed in three files, and the first listing counts. `options` may be NULL. */
static bool add_token(Tokenizer *t, const char *text, int32_t id, const json_t *options, Error *err) {
    if (!text || !text[0] || id < 0) return true;
    if (json_is_true(json_member(options, "single_word")))
        return fail(err,
                    "the added token %s sets \"single_word\", which is not implemented; set it to false to match the "
                    "token within words too",
                    escaped(text).text);
    if (tokenizer_added_id(t, text) >= 0) return true;
    int64_t size = strlen(text);
    bpe_set_spelling(&t->bpe, id, text, size);
    bool lstrip = json_is_true(json_member(options, "lstrip")), rstrip = json_is_true(json_member(options, "rstrip"));
    t->hash = hash_number(hash_string(t->hash, text), id);
    if (lstrip || rstrip) t->hash = hash_number(hash_number(t->hash, lstrip), rstrip);
    char *normal = json_is_true(json_member(options, "normalized")) ? normalize(&t->normalizer, text, &size) : NULL;
    added_insert(normal ? &t->added_normalized : &t->added, normal ? normal : text, size, id, lstrip, rstrip);
    free(normal);
    return true;
}

static bool is_step(const json_t *step, const char *type) {
    return strcmp(json_member_string(step, "type", ""), type) == 0;
}

/* It must undo what encoding does, and no more. */
static bool check_decoder(const json_t *decoder, bool byte_level, Error *err) {
    const json_t *steps = json_member(decoder, "decoders");
    bool is_sentencepiece = json_array_size(steps) == 3 && is_replacement(json_array_get(steps, 0), SPACE_MARK, " ") &&
                            is_step(json_array_get(steps, 1), "ByteFallback") &&
                            is_step(json_array_get(steps, 2), "Fuse");
    if (!decoder || (byte_level ? is_step(decoder, "ByteLevel") : is_sentencepiece)) return true;
    return fail(err, "the decoder %s is not implemented; for this model only %s is",
                escaped(json_member_string(decoder, "type", "with no type")).text,
                byte_level ? "ByteLevel" : "a Sequence of Replace, ByteFallback and Fuse");
}

/* Checkpoints hold the hash, and those written with Qwen2's stages hold one of the tables alone. */
static uint64_t hash_with_stages(const Tokenizer *t) {
    bool ignore_merges = t->bpe.whole_pieces;
    uint64_t normalizer = t->normalizer.nfc + 2 * t->normalizer.marks_spaces;
    if (normalizer == 1 && t->pretokenizer.hash == hash_string(0, QWEN2_SPLIT) && !ignore_merges) return t->bpe.hash;
    uint64_t stages[] = {normalizer, t->pretokenizer.hash, ignore_merges};
    return hash_bytes(t->bpe.hash, stages, sizeof stages);
}

/* `declared` is a whole tokenizer.json. Its post-processor, padding and truncation are left to the chat template and
 * the packer. */
static bool read_declared(Tokenizer *t, const json_t *declared, Error *err) {
    if (!normalizer_read(&t->normalizer, json_member(declared, "normalizer"), err)) return false;
    t->pretokenizer.spaces_are_gone = t->normalizer.marks_spaces;
    if (!pretokenizer_read(&t->pretokenizer, json_member(declared, "pre_tokenizer"), err) ||
        !bpe_read(&t->bpe, json_member(declared, "model"), t->pretokenizer.byte_level, err) ||
        !check_decoder(json_member(declared, "decoder"), t->pretokenizer.byte_level, err))
        return false;
    t->hash = hash_with_stages(t);
    const json_t *added = json_member(declared, "added_tokens");
    for (size_t i = 0; i < json_array_size(added); i++) {
        const json_t *token = json_array_get(added, i);
        const char *text = json_member_string(token, "content", NULL);
        if (!add_token(t, text, token_id_from(json_member(token, "id")), token, err)) return false;
    }
    return true;
}

static bool read_tokenizer_json(Tokenizer *t, const char *path, Error *err) {
    json_t *declared = json_read_object(path, err);
    if (!declared) return false;
    bool ok = read_declared(t, declared, err);
    json_decref(declared);
    return ok || fail_within(err, "%s", path);
}

static bool read_merges_txt(const char *path, json_t *merges, Error *err) {
    Text lines = {0};
    bool ok = file_read_text(path, TABLE_FILE_LIMIT, &lines, err);
    for (char *rest = lines.data; ok && rest;) {
        const char *line = strsep(&rest, "\r\n");
        bool is_header = line == lines.data && starts_with(line, "#version");
        if (line[0] && !is_header) json_array_append_new(merges, json_string_nocheck(line));
    }
    free(lines.data);
    return ok;
}

/* The tokenizer.json that the class Qwen2Tokenizer stands for. It takes over its arguments. */
static json_t *declare_qwen2(json_t *entries, json_t *merges) {
    json_t *split =
        json_pack("{ss s{ss} ss}", "type", "Split", "pattern", "Regex", QWEN2_SPLIT, "behavior", "Isolated");
    json_t *byte_level = json_pack("{ss sb}", "type", "ByteLevel", "use_regex", false);
    json_t *steps = json_pack("{ss s[oo]}", "type", "Sequence", "pretokenizers", split, byte_level);
    json_t *model = json_pack("{so so ss}", "vocab", entries, "merges", merges, "unk_token", "");
    return json_pack("{s{ss} so so}", "normalizer", "type", "NFC", "pre_tokenizer", steps, "model", model);
}

/* vocab.json and merges.txt hold only the tables. The stages come with the tokenizer's class. */
static bool read_vocab_and_merges(Tokenizer *t, const char *folder, const json_t *config, Error *err) {
    const char *class = json_member_string(config, "tokenizer_class", "Qwen2Tokenizer");
    if (strcmp(class, "Qwen2Tokenizer") != 0 && strcmp(class, "Qwen2TokenizerFast") != 0)
        return fail(err,
                    "%s has no tokenizer.json, and its tokenizer_class is %s; only Qwen2Tokenizer is read from "
                    "vocab.json and merges.txt, so copy the model's tokenizer.json there",
                    folder, escaped(class).text);
    json_t *entries = json_read_object(path_join(folder, "vocab.json").text, err);
    if (!entries) return false;
    json_t *merges = json_array(), *declared = declare_qwen2(entries, merges);
    bool ok = read_merges_txt(path_join(folder, "merges.txt").text, merges, err) &&
              (read_declared(t, declared, err) || fail_within(err, "%s: vocab.json and merges.txt", folder));
    json_decref(declared);
    return ok;
}

static bool read_tokenizer_model(Tokenizer *t, const char *path, Error *err) {
    Text file = {0};
    bool ok = file_read_all(path, TABLE_FILE_LIMIT, &file, err) &&
              (sentencepiece_read(t, &file, err) || fail_within(err, "%s", path));
    free(file.data);
    return ok;
}

bool tokenizer_exists(const char *folder) {
    return folder_has(folder, "tokenizer.json") || folder_has(folder, "vocab.json") ||
           folder_has(folder, "tokenizer.model");
}

/* InternLM2 is trained with its tokenizer.model, even where a tokenizer.json lies beside it. */
static bool uses_sentencepiece(const char *folder, const json_t *config) {
    return starts_with(json_member_string(config, "tokenizer_class", ""), "InternLM2Tokenizer") ||
           (!folder_has(folder, "tokenizer.json") && !folder_has(folder, "vocab.json"));
}

static bool read_tables(Tokenizer *t, const char *folder, const json_t *config, Error *err) {
    if (!tokenizer_exists(folder))
        return fail(
            err, "%s has neither tokenizer.json nor vocab.json nor tokenizer.model; copy the model's tokenizer there",
            folder);
    if (uses_sentencepiece(folder, config)) {
        if (folder_has(folder, "tokenizer.model"))
            return read_tokenizer_model(t, path_join(folder, "tokenizer.model").text, err);
        return fail(err, "%s has no tokenizer.model, with which its tokenizer_class is trained; copy it there", folder);
    }
    Path single = path_join(folder, "tokenizer.json");
    if (path_exists(single.text)) return read_tokenizer_json(t, single.text, err);
    return read_vocab_and_merges(t, folder, config, err);
}

/* tokenizer_config.json lists added tokens as {"id": {"content": "text"}}, and some of its settings change the ids. */
static bool apply_config(Tokenizer *t, const json_t *config, Error *err) {
    static const char *const refused[] = {"add_prefix_space", "split_special_tokens"};
    for (int i = 0; i < COUNT_OF(refused); i++)
        if (json_is_true(json_member(config, refused[i])))
            return fail(err, "it sets \"%s\", which is not implemented", refused[i]);
    if (json_is_true(json_member(json_member(config, "sp_model_kwargs"), "enable_sampling")))
        return fail(err, "its \"sp_model_kwargs\" sets \"enable_sampling\", which is not implemented");
    json_t *tokens = json_member(config, "added_tokens_decoder"), *token;
    const char *key;
    json_object_foreach(tokens, key, token) {
        long id = strtol(key, NULL, 10);
        const char *text = json_member_string(token, "content", NULL);
        if (id < MAX_TOKEN_ID && !add_token(t, text, id, token, err)) return false;
    }
    return true;
}

/* The classes that wrap SentencePiece put a token before each text, unless their config says otherwise. */
static bool read_bos(Tokenizer *t, const json_t *config, Error *err) {
    if (json_is_true(json_member(config, "add_eos_token")))
        return fail(err, "it sets \"add_eos_token\", which is not implemented; set it to false");
    if (json_is_false(json_member(config, "add_bos_token"))) return true;
    const char *usual = json_member_string(json_member(config, "bos_token"), "content", "<s>");
    t->bos = strf("%s", json_member_string(config, "bos_token", usual));
    t->hash = hash_string(t->hash, t->bos.text);
    return tokenizer_added_id(t, t->bos.text) >= 0 ||
           fail(err, "no \"added_tokens_decoder\" there lists the bos_token, %s; copy the model's own file there",
                escaped(t->bos.text).text);
}

/* An absent file reads as an empty object. */
static json_t *read_optional(const char *path, Error *err) {
    return path_exists(path) ? json_read_object(path, err) : json_object();
}

/* added_tokens.json lists them as {"text": id}. */
static bool read_added_tokens_json(Tokenizer *t, const char *path, Error *err) {
    json_t *tokens = read_optional(path, err), *id;
    if (!tokens) return false;
    const char *text;
    json_object_foreach(tokens, text, id) add_token(t, text, token_id_from(id), NULL, err);
    json_decref(tokens);
    return true;
}

Tokenizer *tokenizer_open(const char *model_folder, Error *err) {
    Tokenizer *t = NEW(Tokenizer, 1);
    Path config_path = path_join(model_folder, "tokenizer_config.json");
    json_t *config = read_optional(config_path.text, err);
    bool ok = config && read_tables(t, model_folder, config, err) &&
              (apply_config(t, config, err) || fail_within(err, "%s", config_path.text)) &&
              read_added_tokens_json(t, path_join(model_folder, "added_tokens.json").text, err);
    if (ok && uses_sentencepiece(model_folder, config))
        ok = read_bos(t, config, err) || fail_within(err, "%s", config_path.text);
    json_decref(config);
    if (ok) return t;
    tokenizer_close(t);
    return NULL;
}

void tokenizer_close(Tokenizer *t) {
    if (!t) return;
    free(t->added.nodes);
    free(t->added_normalized.nodes);
    free(t->user_defined.nodes);
    pretokenizer_free(&t->pretokenizer);
    bpe_free(&t->bpe);
    free(t);
}
