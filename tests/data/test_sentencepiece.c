/* tokenizer.model: its merges against SentencePiece's plain rule, what it may declare, and the files beside it. */
#include <stdio.h>

#include "base/memory.h"
#include "base/number.h"
#include "base/random.h"
#include "tests/data/fixtures.h"

enum { NORMAL = 1, CONTROL = 3, USER_DEFINED = 4, UNUSED = 5, BYTE = 6 };

typedef struct {
    const char *text;
    float score;
    int type;
} Piece;

/* Their ids follow the bytes'. Scores tie, and do not follow ids. */
static const Piece PIECES[] = {
    {"<s>", 0, CONTROL},  {"cc", 0, USER_DEFINED}, {"cc▁", 0, USER_DEFINED}, {"a", -9, NORMAL},  {"b", -9, NORMAL},
    {"c", -9, NORMAL},    {"▁", -9, NORMAL},       {"ab", -2, NORMAL},       {"ba", -2, NORMAL}, {"aa", -1, NORMAL},
    {"aab", -3, NORMAL},  {"bab", -1, NORMAL},     {"▁a", -2, NORMAL},       {"b▁", -2, NORMAL}, {"▁▁", -4, NORMAL},
    {"bc", -0.f, NORMAL}, {"ca", 0, NORMAL},       {"acc", 1, NORMAL},       {"b▁a", 2, NORMAL}, {"abab", -5, NORMAL},
};

/* As protocol buffers spell them: BPE with byte fallback; no dummy prefix, and spaces are kept. */
#define BPE "\x18\x02\x98\x02\x01"
#define AS_IT_IS "\x18\x00\x20\x00"
#define CONFIG(more) "{'added_tokens_decoder': {'256': {'content': '<s>'}}" more "}"

static void append_field(Text *message, int number, Text bytes) {
    assert_in_range(bytes.size, 0, 127);
    text_append(message, (char[]){(char)(number << 3 | 2), (char)bytes.size}, 2);
    text_append(message, bytes.data, bytes.size);
}

static void append_piece(Text *file, Piece piece) {
    Text message = {0};
    append_field(&message, 1, text_view(piece.text));
    text_append(&message, "\x15", 1);
    text_append(&message, (char *)&piece.score, sizeof piece.score);
    text_append(&message, (char[]){0x18, (char)piece.type}, 2);
    append_field(file, 1, message);
    free(message.data);
}

static Text model_file(Piece extra, Text trainer_spec, Text normalizer_spec) {
    Text file = {0};
    for (int byte = 0; byte < 256; byte++) append_piece(&file, (Piece){strf("<0x%02X>", byte).text, 0, BYTE});
    for (int i = 0; i < COUNT_OF(PIECES); i++) append_piece(&file, PIECES[i]);
    if (extra.text) append_piece(&file, extra);
    append_field(&file, 2, trainer_spec);
    append_field(&file, 3, normalizer_spec);
    return kept_text(file);
}

static Text sound_file(void) { return model_file((Piece){0}, BYTES(BPE), BYTES(AS_IT_IS)); }

static Error err;

static Tokenizer *open_in(const char *folder, Text file, const char *config) {
    write_bytes(string("%s/tokenizer.model", folder), file);
    write_text(string("%s/tokenizer_config.json", folder), double_quoted(config));
    return tokenizer_open(folder, &err);
}

/* The index in PIECES of what text[from, to) spells, if it is of this type; or -1. */
static int piece_at(const char *text, int from, int to, int type) {
    char spelled[128] = "";
    for (char *end = spelled; from < to; from++) end = stpcpy(end, text[from] == ' ' ? "▁" : (char[]){text[from], 0});
    for (int i = 0; i < COUNT_OF(PIECES); i++)
        if (PIECES[i].type == type && strcmp(PIECES[i].text, spelled) == 0) return i;
    return -1;
}

/* Symbol i is text[cuts[i], cuts[i + 1]). Returns how many are left. */
static int merge_slowly(const char *text, int *cuts) {
    int count = 0, size = (int)strlen(text);
    for (cuts[0] = 0; cuts[count] < size; count++) {
        cuts[count + 1] = cuts[count] + 1;
        for (int to = cuts[count] + 2; to <= size; to++)
            if (piece_at(text, cuts[count], to, USER_DEFINED) >= 0) cuts[count + 1] = to;
    }
    for (;; count--) {
        int best = -1, where = 0;
        for (int i = 1; i < count; i++) {
            bool is_frozen = piece_at(text, cuts[i - 1], cuts[i], USER_DEFINED) >= 0 ||
                             piece_at(text, cuts[i], cuts[i + 1], USER_DEFINED) >= 0;
            int joined = is_frozen ? -1 : piece_at(text, cuts[i - 1], cuts[i + 1], NORMAL);
            if (joined < 0 || (best >= 0 && PIECES[joined].score <= PIECES[best].score)) continue;
            best = joined;
            where = i;
        }
        if (best < 0) return count;
        memmove(cuts + where, cuts + where + 1, (count - where) * sizeof *cuts);
    }
}

static void the_highest_score_merges_first_and_then_the_leftmost(void **state) {
    (void)state;
    Tokenizer *t = open_in(fresh_path("model"), sound_file(), CONFIG(""));
    assert_ok(t, err);
    for (uint64_t seed = 0; seed < 2000; seed++) {
        char text[25] = "";
        int cuts[25] = {0};
        for (uint64_t i = 0; i <= seed % 24; i++) text[i] = "aaaabbbcc  x"[random_below(seed, i, 12)];
        Tokens tokens = {0};
        Text back = {0};
        tokenizer_encode(t, text, strlen(text), &tokens);
        assert_int_equal(tokens.count, merge_slowly(text, cuts));
        for (int i = 0; i < tokens.count; i++) {
            int piece =
                max64(piece_at(text, cuts[i], cuts[i + 1], NORMAL), piece_at(text, cuts[i], cuts[i + 1], USER_DEFINED));
            assert_int_equal(tokens.ids[i], piece < 0 ? 'x' : 256 + piece);
            tokenizer_decode(t, tokens.ids[i], &back);
        }
        assert_string_equal(back.data, text);
        free(tokens.ids);
        free(back.data);
    }
    tokenizer_close(t);
}

static void what_is_not_implemented_is_refused_by_name(void **state) {
    (void)state;
    const Text sound = sound_file(), bpe = BYTES(BPE), as_it_is = BYTES(AS_IT_IS);
    const Piece none = {0};
    Text holed = sound_file();
    memset(holed.data, 0, 2 * (2 + (size_t)holed.data[1])); /* in place of the first two pieces */
    const struct {
        Text file;
        const char *config, *message;
    } cases[] = {
        {model_file(none, BYTES("\x98\x02\x01"), as_it_is), CONFIG(""), "model_type"},
        {model_file(none, BYTES("\x18\x02"), as_it_is), CONFIG(""), "byte_fallback"},
        {model_file(none, bpe, BYTES("\x20\x00")), CONFIG(""), "add_dummy_prefix"},
        {model_file(none, bpe, BYTES("\x18\x00")), CONFIG(""), "remove_extra_whitespaces"},
        {model_file(none, bpe, BYTES(AS_IT_IS "\x28\x00")), CONFIG(""), "escape_whitespaces"},
        {model_file(none, bpe, BYTES(AS_IT_IS "\x12\x01x")), CONFIG(""), "precompiled_charsmap"},
        {model_file((Piece){"cb", 0, UNUSED}, bpe, as_it_is), CONFIG(""), "piece 276 has the type UNUSED"},
        {model_file((Piece){"ab", 0, NORMAL}, bpe, as_it_is), CONFIG(""), "piece 276 repeats"},
        {model_file((Piece){"az", 0, NORMAL}, bpe, as_it_is), CONFIG(""), "piece 276 holds a character"},
        {{.data = sound.data, .size = sound.size - 1}, CONFIG(""), "tokenizer.model: it is not a whole"},
        {holed, CONFIG(""), "tokenizer.model: it is not a whole"},
        {sound, CONFIG(", 'sp_model_kwargs': {'enable_sampling': true}"), "enable_sampling"},
        {BYTES("version https://git-lfs.github.com/spec/v1\n"), CONFIG(""), "git lfs pull"},
        {sound, CONFIG(", 'add_eos_token': true"), "add_eos_token"},
        {sound, "{}", "tokenizer_config.json: no \"added_tokens_decoder\" there lists the bos_token"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_null(open_in(fresh_path("model"), cases[i].file, cases[i].config));
        assert_contains(err.text, cases[i].message);
    }
}

/* Only a tokenizer.model has a first token of its own, so that also tells which file was read. */
static void assert_first_token(const char *folder, const char *config, const char *token) {
    Tokenizer *t = open_in(folder, sound_file(), config);
    assert_ok(t, err);
    assert_string_equal(tokenizer_bos(t), token);
    tokenizer_close(t);
}

static void the_config_chooses_the_file_and_the_first_token(void **state) {
    (void)state;
    assert_first_token(fresh_path("model"), CONFIG(""), "<s>");
    assert_first_token(fresh_path("model"), CONFIG(", 'add_bos_token': false"), "");
    const char *with_json = write_tokenizer(MERGES_AS_PAIRS, false);
    assert_first_token(with_json, "{'tokenizer_class': 'GemmaTokenizer'}", "");
    assert_first_token(with_json, CONFIG(", 'tokenizer_class': 'InternLM2Tokenizer'"), "<s>");
    remove(string("%s/tokenizer.model", with_json));
    assert_null(tokenizer_open(with_json, &err));
    assert_contains(err.text, "has no tokenizer.model");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_highest_score_merges_first_and_then_the_leftmost),
        cmocka_unit_test(what_is_not_implemented_is_refused_by_name),
        cmocka_unit_test(the_config_chooses_the_file_and_the_first_token),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
