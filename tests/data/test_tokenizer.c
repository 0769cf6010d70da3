/* The tokenizer: its files, each of its four stages, and its merges against the plain quadratic rule. */
#include "base/memory.h"
#include "base/number.h"
#include "base/random.h"
#include "tests/data/fixtures.h"

/* Each token's text, followed by a bar. */
static const char *pieces(const Tokenizer *tokenizer, const char *text) {
    Tokens tokens = {0};
    Text out = {0};
    tokenizer_encode(tokenizer, text, strlen(text), &tokens);
    for (int64_t i = 0; i < tokens.count; i++) tokenizer_decode(tokenizer, tokens.ids[i], &out), text_printf(&out, "|");
    const char *result = string("%s", out.data ? out.data : "");
    free(tokens.ids), free(out.data);
    return result;
}

static void every_form_of_file_gives_one_tokenizer(void **state) {
    (void)state;
    for (TokenizerForm form = MERGES_AS_STRINGS; form <= VOCAB_AND_MERGES; form++) {
        Error err;
        Tokenizer *tokenizer = tokenizer_open(write_tokenizer(form, true), &err);
        assert_ok(tokenizer, err);
        assert_string_equal(pieces(tokenizer, "###<img>abc"), "##|#|<img>|abc|"); /* a merge may start with # */
        assert_int_equal(tokenizer_hash(tokenizer), tokenizer_hash(test_tokenizer()));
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
    write_text(string("%s/tokenizer.json", folder), "{\"model\": {\"vocab\": {\"a\": 1}}}");
    assert_null(tokenizer_open(folder, &err));
    assert_contains(err.text, "byte-level BPE");
    write_text(string("%s/tokenizer.json", folder),
               double_quoted("{'pre_tokenizer': {'pretokenizers': [{'pattern': {'Regex': '.'}}]}}"));
    assert_null(tokenizer_open(folder, &err));
    assert_contains(err.text, "rule of its own");
    assert_null(tokenizer_open(fresh_path("absent"), &err));
    assert_contains(err.text, "neither tokenizer.json nor vocab.json");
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
        free(text.data), free(back.data), free(tokens.ids);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_form_of_file_gives_one_tokenizer),
        cmocka_unit_test(bad_files_are_refused),
        cmocka_unit_test(added_tokens_and_pieces_bound_the_merges),
        cmocka_unit_test(text_is_normalised),
        cmocka_unit_test(merges_follow_rank_then_position),
        cmocka_unit_test(a_megabyte_in_one_piece_comes_back_whole),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
