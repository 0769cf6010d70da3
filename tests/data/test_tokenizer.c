/* The tokenizer: its files, what they may declare, each stage, and its merges against the plain quadratic rule. */
#include "base/json.h"
#include "base/memory.h"
#include "base/number.h"
#include "base/random.h"
#include "tests/data/fixtures.h"

/* Each token's text, followed by a bar. */
static const char *pieces(const Tokenizer *tokenizer, const char *text) {
    Tokens tokens = {0};
    Text out = {0};
    tokenizer_encode(tokenizer, text, strlen(text), &tokens);
    for (int64_t i = 0; i < tokens.count; i++) {
        tokenizer_decode(tokenizer, tokens.ids[i], &out);
        text_printf(&out, "|");
    }
    const char *result = string("%s", out.data ? out.data : "");
    free(tokens.ids);
    free(out.data);
    return result;
}

static void every_form_of_file_gives_one_tokenizer(void **state) {
    (void)state;
    uint64_t first_hash = 0;
    for (TokenizerForm form = MERGES_AS_STRINGS; form <= VOCAB_AND_MERGES; form++) {
        Error err;
        Tokenizer *tokenizer = tokenizer_open(write_tokenizer(form, true), &err);
        assert_ok(tokenizer, err);
        assert_string_equal(pieces(tokenizer, "###<img>abc"), "##|#|<img>|abc|"); /* a merge may start with # */
        if (form == MERGES_AS_STRINGS) first_hash = tokenizer_hash(tokenizer);
        assert_int_equal(tokenizer_hash(tokenizer), first_hash);
        tokenizer_close(tokenizer);
    }
}

static void bad_files_are_refused(void **state) {
    (void)state;
    Error err;
    const char *folder = write_tokenizer(VOCAB_AND_MERGES, true);
    write_text(string("%s/merges.txt", folder), "a b\nx y\n");
    assert_null(tokenizer_open(folder, &err));
    assert_contains(err.text, "merge 2");
    write_text(string("%s/vocab.json", folder), "{\"a\": 1}");
    assert_null(tokenizer_open(folder, &err));
    assert_contains(err.text, "no entry for byte 0");
    write_text(string("%s/tokenizer_config.json", folder), "{\"tokenizer_class\": \"GPT2Tokenizer\"}");
    assert_null(tokenizer_open(folder, &err));
    assert_contains(err.text, "tokenizer_class is GPT2Tokenizer");
    assert_null(tokenizer_open(fresh_path("absent"), &err));
    assert_contains(err.text, "neither tokenizer.json nor vocab.json");
}

/* A folder with the test tokenizer, into whose tokenizer.json `changes` are merged. A null there removes an entry. */
static const char *changed(const char *changes) {
    const char *folder = write_tokenizer(MERGES_AS_PAIRS, true), *path = string("%s/tokenizer.json", folder);
    json_t *whole = json_load_file(path, 0, NULL), *parts = json_loads(double_quoted(changes), 0, NULL);
    assert_int_equal(json_object_update_recursive(whole, parts), 0);
    json_dump_file(whole, path, 0);
    json_decref(whole);
    json_decref(parts);
    return folder;
}

static const char *pieces_with(const char *changes, const char *text) {
    Error err;
    Tokenizer *tokenizer = tokenizer_open(changed(changes), &err);
    assert_ok(tokenizer, err);
    assert_int_not_equal(tokenizer_hash(tokenizer), tokenizer_hash(test_tokenizer()));
    const char *result = pieces(tokenizer, text);
    tokenizer_close(tokenizer);
    return result;
}

#define STEPS(steps) "{'pre_tokenizer': {'pretokenizers': [" steps "]}}"
#define SPLIT(regex) "{'type': 'Split', 'pattern': {'Regex': '" regex "'}, 'behavior': 'Isolated'}, "
#define BYTES_ONLY "{'type': 'ByteLevel', 'use_regex': false}"

static void the_declared_splits_are_made(void **state) {
    (void)state;
    assert_string_equal(pieces_with(STEPS("{'type': 'ByteLevel'}"), "12\n\n1"), "12|\n|\n|1|");
    const char *smollm = STEPS("{'type': 'Digits', 'individual_digits': true}, {'type': 'ByteLevel'}");
    assert_string_equal(pieces_with(smollm, "12\n\n1"), "1|2|\n\n|1|");
    assert_string_equal(pieces_with(STEPS("{'type': 'Digits'}, " BYTES_ONLY), "ab12ab"), "ab|12|ab|");
    assert_string_equal(pieces_with(STEPS(SPLIT("\\\\p{N}{1,3}") BYTES_ONLY), "121212"), "12|1|2|12|");
    assert_string_equal(pieces_with(STEPS(SPLIT("c") BYTES_ONLY), "aabcab"), "a|ab|c|ab|"); /* gaps are kept */
    assert_string_equal(pieces_with(STEPS(SPLIT("\\\\s[a]|\\\\S") BYTES_ONLY), "\u180eaa"), "\xe1|\xa0|\x8e|a|a|");
}

static void the_declared_normalizer_is_applied(void **state) {
    (void)state;
    assert_string_equal(pieces_with("{'normalizer': null}", "e\u0301"), "e|\xcc|\x81|");
    assert_string_equal(pieces_with("{'normalizer': null}", "\xff"), "\xef|\xbf|\xbd|");
    const char *tokens = "{'normalizer': {'type': 'Sequence', 'normalizers': [{'type': 'NFC'}]}, 'added_tokens': ["
                         "{'id': 300, 'content': 'é!', 'normalized': true}, {'id': 301, 'content': 'é?'},"
                         "{'id': 302, 'content': '!!'}]}";
    assert_string_equal(pieces_with(tokens, "e\u0301!e\u0301?é?"), "é!|\xc3|\xa9|?|é?|");
    assert_string_equal(pieces_with(tokens, "é!!"), "\xc3|\xa9|!!|"); /* those in the raw text go first */
}

static void the_models_options_are_honoured(void **state) {
    (void)state;
    assert_string_equal(pieces_with("{'model': {'ignore_merges': true, 'vocab': {'cab': 300}}}", "cab\ncabc"),
                        "cab|\n|c|abc|");
    const char *no_x = "{'model': {'vocab': {'x': null}}}";
    assert_string_equal(pieces_with(no_x, "axb"), "ab|"); /* a byte with no token is dropped before merging */
    assert_string_equal(pieces_with(no_x, "x"), "");
}

static void an_added_token_takes_in_the_space_that_it_strips(void **state) {
    (void)state;
    const char *tokens = "{'added_tokens': [{'id': 300, 'content': '<l>', 'lstrip': true}, "
                         "{'id': 301, 'content': '<r>', 'rstrip': true}]}";
    assert_string_equal(pieces_with(tokens, "x y \u3000\n<l> <r>\t\u00a0z<r> <l>"), "x| |y|<l>| |<r>|z|<r>|<l>|");
}

/* In Gemma's manner. "a▁" makes merges cross a space, and two merges give "▁ab". */
static const char *sentencepiece(const char *changes) {
    json_t *whole = json_loads(
        double_quoted(
            "{'normalizer': {'type': 'Replace', 'pattern': {'String': ' '}, 'content': '▁'},"
            "'pre_tokenizer': {'type': 'Split', 'pattern': {'String': ' '}, 'behavior': 'MergedWithPrevious'},"
            "'decoder': {'type': 'Sequence', 'decoders': [{'type': 'Replace', 'pattern': {'String': '▁'}, 'content': ' "
            "'},"
            "{'type': 'ByteFallback'}, {'type': 'Fuse'}]},"
            "'added_tokens': [{'id': 266, 'content': '▁▁'}, {'id': 267, 'content': '\\n'}, {'id': 268, 'content': "
            "'\\n\\n\\n'}],"
            "'model': {'byte_fallback': true, 'unk_token': 'a', 'vocab': {'▁': 256, 'a': 257, 'b': 258, 'é': 259, "
            "'a▁': 260, "
            "'▁a': 261, 'ab': 262, '▁ab': 263, '▁b': 264, '<0x21>▁': 265},"
            "'merges': [['a', '▁'], ['▁', 'a'], ['a', 'b'], ['▁', 'ab'], ['▁a', 'b'], ['▁', 'b'], ['<0x21>', '▁']]}}"),
        0, NULL);
    json_t *entries = json_member(json_member(whole, "model"), "vocab"),
           *parts = json_loads(double_quoted(changes), 0, NULL);
    for (int byte = 0; byte < 256; byte++) json_object_set_new(entries, string("<0x%02X>", byte), json_integer(byte));
    assert_int_equal(json_object_update_recursive(whole, parts), 0);
    const char *folder = write_tokenizer(MERGES_AS_PAIRS, false);
    json_dump_file(whole, string("%s/tokenizer.json", folder), 0);
    json_decref(whole);
    json_decref(parts);
    return folder;
}

static void characters_merge_across_spaces_and_fall_back_to_bytes(void **state) {
    (void)state;
    Error err;
    Tokenizer *t = tokenizer_open(sentencepiece("{}"), &err);
    assert_ok(t, err);
    assert_string_equal(pieces(t, "b ab b"), "b| ab| b|");
    assert_string_equal(pieces(t, "a b! "), "a |b|<0x21> |");
    assert_string_equal(pieces(t, "éñe\u0301"), "é|\xc3|\xb1|e|\xcc|\x81|");
    assert_string_equal(pieces(t, "b  b▁▁b\n\n\n\n\n"), "b| | b|  |b|\n\n\n|\n|\n|"); /* added tokens match raw text */
    tokenizer_close(t);
    static const char *const refused[][2] = {
        {"{'model': {'byte_fallback': false}}", "byte_fallback"},
        {"{'model': {'vocab': {'<0x07>': null}}}", "no entry for byte 7"},
        {"{'normalizer': {'content': '_'}}", "Replace"},
        {"{'normalizer': null}", "MergedWithPrevious"},
        {"{'decoder': {'decoders': []}}", "the decoder Sequence"},
    };
    for (int i = 0; i < COUNT_OF(refused); i++) {
        assert_null(tokenizer_open(sentencepiece(refused[i][0]), &err));
        assert_contains(err.text, refused[i][1]);
    }
}

static void what_is_not_implemented_is_refused_by_name(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"{'model': {'type': 'Unigram'}}", "Unigram"},
        {"{'model': {'dropout': 0.1}}", "dropout"},
        {"{'model': {'end_of_word_suffix': '</w>'}}", "end_of_word_suffix"},
        {"{'model': {'continuing_subword_prefix': '##'}}", "continuing_subword_prefix"},
        {"{'model': {'unk_token': 'a', 'vocab': {'x': null}}}", "unk_token"},
        {"{'model': {'byte_fallback': true, 'vocab': {'x': null}}}", "byte_fallback"},
        {"{'model': {'merges': null}}", "merges is missing"},
        {"{'normalizer': {'type': 'Sequence', 'normalizers': [{'type': 'NFC'}, {'type': 'Lowercase'}]}}", "Lowercase"},
        {"{'pre_tokenizer': null}", "no ByteLevel step"},
        {"{'pre_tokenizer': {'type': 'Metaspace'}}", "Metaspace"},
        {STEPS("{'type': 'ByteLevel', 'add_prefix_space': true}"), "add_prefix_space"},
        {STEPS(BYTES_ONLY ", {'type': 'Digits'}"), "Digits follows ByteLevel"},
        {STEPS("{'type': 'Split', 'behavior': 'Removed'}"), "Removed"},
        {STEPS("{'type': 'Split', 'behavior': 'Isolated', 'invert': true}"), "invert"},
        {STEPS("{'type': 'Split', 'behavior': 'Isolated', 'pattern': {'String': ' '}}"), "String"},
        {STEPS(SPLIT("a|\\\\w+") BYTES_ONLY), "w+"},
        {STEPS(SPLIT("\\\\p{Han}") BYTES_ONLY), "p{Han}"},
        {STEPS(SPLIT("a{1,3}+") BYTES_ONLY), "{1,3}+"},
        {STEPS(SPLIT("[a&&b]") BYTES_ONLY), "&&b]"},
        {STEPS(SPLIT("a*") BYTES_ONLY), "empty text"},
        {STEPS(SPLIT("(a") BYTES_ONLY), "is broken"},
        {"{'added_tokens': [{'id': 300, 'content': '<x>', 'single_word': true}]}", "single_word"},
        {"{'decoder': {'type': 'WordPiece'}}", "WordPiece"},
    };
    Error err;
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_null(tokenizer_open(changed(cases[i][0]), &err));
        assert_contains(err.text, "tokenizer.json: ");
        assert_contains(err.text, cases[i][1]);
    }
    const char *folder = changed("{}");
    write_text(string("%s/tokenizer_config.json", folder), "{\"split_special_tokens\": true}");
    assert_null(tokenizer_open(folder, &err));
    assert_contains(err.text, "tokenizer_config.json: it sets \"split_special_tokens\"");
}

static void added_tokens_and_pieces_bound_the_merges(void **state) {
    (void)state;
    const Tokenizer *t = test_tokenizer();
    assert_string_equal(pieces(t, "a<t>><t>a<T>"), "a|<t>>|<t>|a|<|T|>|");
    assert_string_equal(pieces(t, "12"), "1|2|");
    assert_string_equal(pieces(t, "x'sa"), "x|'s|a|");
    assert_string_equal(pieces(t, "x  a\n\n"), "x| | a|\n\n|");
    assert_string_equal(pieces(t, ""), "");
    assert_int_equal(tokenizer_added_id(t, "<t>x"), -1);
}

static void text_is_normalised(void **state) {
    (void)state;
    const Tokenizer *t = test_tokenizer();
    assert_string_equal(pieces(t, "e\u0301"), pieces(t, "é"));
    assert_string_equal(pieces(t, "q\u0301\u0323"), pieces(t, "q\u0323\u0301"));
    assert_string_equal(pieces(t, "\u1100\u1161\u11a7"), string("%s%s", pieces(t, "가"), pieces(t, "\u11a7")));
    assert_string_not_equal(pieces(t, "²"), pieces(t, "2"));
    assert_string_equal(pieces(t, "\xff"), pieces(t, "\ufffd"));
}

/* For words of a, b and c: the first of these that occurs is joined, until none does. */
static const char *merged_slowly(const char *word) {
    static const char *const merges[] = {"|b|c|", "|a|b|", "|a|a|", "|aa|aa|", "|ab|ab|", "|a|bc|"};
    char *text = (char *)string("%*s", (int)(2 * strlen(word) + 1), "");
    for (size_t i = 0; text[i]; i++) text[i] = i % 2 ? word[i / 2] : '|';
    for (int rank = 0; rank < COUNT_OF(merges); rank++) {
        char *at = strstr(text, merges[rank]);
        if (!at) continue;
        at = strchr(at + 1, '|');
        memmove(at, at + 1, strlen(at));
        rank = -1;
    }
    return text + 1;
}

static void merges_follow_rank_then_position(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 300; seed++) {
        char word[301] = {0};
        for (uint64_t i = 0; i <= seed; i++) word[i] = "aaabbc"[random_below(seed, i, 6)];
        assert_string_equal(pieces(test_tokenizer(), word), merged_slowly(word));
    }
}

/* Any quadratic stage would take hours over these. */
static void a_megabyte_in_one_piece_comes_back_whole(void **state) {
    (void)state;
    static const char *const units[][2] = {{"ab", "ab"}, {" ", " "}, {"\u0301\u0323", NULL}};
    for (int kind = 0; kind < COUNT_OF(units); kind++) {
        Text text = {0}, back = {0};
        Tokens tokens = {0};
        while (text.size < 1 << 20) text_append(&text, units[kind][0], strlen(units[kind][0]));
        tokenizer_encode(test_tokenizer(), text.data, text.size, &tokens);
        for (int64_t i = 0; i < tokens.count; i++) tokenizer_decode(test_tokenizer(), tokens.ids[i], &back);
        assert_int_equal(back.size, text.size);
        if (units[kind][1]) assert_memory_equal(back.data, text.data, text.size);
        free(text.data);
        free(back.data);
        free(tokens.ids);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_form_of_file_gives_one_tokenizer),
        cmocka_unit_test(bad_files_are_refused),
        cmocka_unit_test(the_declared_splits_are_made),
        cmocka_unit_test(the_declared_normalizer_is_applied),
        cmocka_unit_test(the_models_options_are_honoured),
        cmocka_unit_test(an_added_token_takes_in_the_space_that_it_strips),
        cmocka_unit_test(characters_merge_across_spaces_and_fall_back_to_bytes),
        cmocka_unit_test(what_is_not_implemented_is_refused_by_name),
        cmocka_unit_test(added_tokens_and_pieces_bound_the_merges),
        cmocka_unit_test(text_is_normalised),
        cmocka_unit_test(merges_follow_rank_then_position),
        cmocka_unit_test(a_megabyte_in_one_piece_comes_back_whole),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
