#include "data/tokenizer/pretokenizer.h"

#include <ctype.h>

#include "base/hash.h"
#include "base/text.h"

/* What ByteLevel splits by, unless use_regex is false. */
static const char GPT2_SPLIT[] = "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

/* Unicode's White_Space. PCRE2's own \s differs from it. */
#define SPACES "\\t-\\r \\x85\\xa0\\x{1680}\\x{2000}-\\x{200a}\\x{2028}\\x{2029}\\x{202f}\\x{205f}\\x{3000}"

/* Whether Oniguruma, for which the patterns are written, and PCRE2 agree on the syntax that starts here. */
static bool is_portable(const char *at, bool in_class) {
    if (starts_with(at, "\\p{")) return strcspn(at + 3, "}") <= 2 && at[3] != 'Y'; /* a category, and no script */
    if (at[0] == '\\') return at[1] && (ispunct((uint8_t)at[1]) || strchr("rnt", at[1]));
    if (in_class) return at[0] != '[' && !starts_with(at, "&&");
    if (starts_with(at, "(?")) return (at[2] && strchr(":=!", at[2])) || starts_with(at, "(?i:");
    if (at[0] == '{') return isdigit((uint8_t)at[1]) && at[strspn(at, "{0123456789,}")] != '+';
    return at[0] != '^' && at[0] != '$' && !starts_with(at, "[]") && !starts_with(at, "[^]");
}

/* Rewrites a pattern for PCRE2. */
static bool translate(const char *pattern, Text *out, Error *err) {
    bool in_class = false;
    for (const char *at = pattern; *at;) {
        int64_t length = at[0] == '\\' ? 2 : 1;
        if (starts_with(at, "\\s"))
            text_append_string(out, in_class ? SPACES : "[" SPACES "]");
        else if (starts_with(at, "\\S") && !in_class)
            text_append_string(out, "[^" SPACES "]");
        else if (!is_portable(at, in_class))
            return fail(err, "the pattern of a Split uses syntax that is not implemented, from \"%s\"",
                        escaped(at).text);
        else {
            if (starts_with(at, "\\p{")) length = 3;
            text_append(out, at, length);
        }
        if (at[0] == '[') in_class = true;
        if (at[0] == ']') in_class = false;
        at += length;
    }
    return true;
}

static bool compile(PreTokenizer *pre, const Text *pattern, Error *err) {
    int code;
    PCRE2_SIZE at;
    pcre2_code *split = pcre2_compile((PCRE2_SPTR)pattern->data, pattern->size, PCRE2_UTF, &code, &at, NULL);
    if (!split) {
        Str reason;
        pcre2_get_error_message(code, (PCRE2_UCHAR *)reason.text, sizeof reason.text);
        return fail(err, "the pattern of a Split is broken (%s); copy the tokenizer's files again", reason.text);
    }
    pre->splits[pre->n_splits++] = split;
    pcre2_jit_compile(split, PCRE2_JIT_COMPLETE); /* where that fails, the interpreter runs */
    uint32_t matches_nothing;
    pcre2_pattern_info(split, PCRE2_INFO_MATCHEMPTY, &matches_nothing);
    return !matches_nothing || fail(err, "the pattern of a Split can match an empty text, which is not implemented");
}

static bool add_split(PreTokenizer *pre, const char *pattern, Error *err) {
    if (pre->n_splits == MAX_SPLITS) return fail(err, "the pre_tokenizer has more than %d steps", MAX_SPLITS);
    pre->hash = hash_string(pre->hash, pattern);
    Text translated = {0};
    text_extend(&translated, 0);
    bool ok = translate(pattern, &translated, err) && compile(pre, &translated, err);
    free(translated.data);
    return ok;
}

static bool read_split(PreTokenizer *pre, const json_t *step, Error *err) {
    const char *pattern = json_member_string(json_member(step, "pattern"), "Regex", NULL);
    const char *behavior = json_member_string(step, "behavior", "absent");
    const char *string = json_member_string(json_member(step, "pattern"), "String", "");
    if (json_is_true(json_member(step, "invert"))) return fail(err, "a Split with \"invert\" is not implemented");
    if (pre->spaces_are_gone && strcmp(string, " ") == 0) return true; /* Gemma's, which never matches */
    if (strcmp(behavior, "Isolated") != 0)
        return fail(err, "a Split whose behavior is %s is not implemented; only Isolated is", escaped(behavior).text);
    if (!pattern) return fail(err, "a Split by a String is not implemented; only one by a Regex is");
    return add_split(pre, pattern, err);
}

/* Its other work, to write each byte as a character, is undone on the vocabulary instead. */
static bool read_byte_level(PreTokenizer *pre, const json_t *step, Error *err) {
    if (json_is_true(json_member(step, "add_prefix_space")))
        return fail(err, "ByteLevel with \"add_prefix_space\" is not implemented");
    pre->byte_level = true;
    return json_is_false(json_member(step, "use_regex")) || add_split(pre, GPT2_SPLIT, err);
}

static bool read_step(PreTokenizer *pre, const json_t *step, Error *err) {
    const char *type = json_member_string(step, "type", "with no type");
    if (pre->byte_level)
        return fail(err, "the pre_tokenizer %s follows ByteLevel, which is implemented only as the last step",
                    escaped(type).text);
    if (strcmp(type, "Split") == 0) return read_split(pre, step, err);
    if (strcmp(type, "ByteLevel") == 0) return read_byte_level(pre, step, err);
    if (strcmp(type, "Digits") == 0)
        return add_split(pre, json_is_true(json_member(step, "individual_digits")) ? "\\p{N}" : "\\p{N}+", err);
    if (strcmp(type, "Sequence") != 0)
        return fail(err, "the pre_tokenizer %s is not implemented; only Split, Digits and ByteLevel are",
                    escaped(type).text);
    const json_t *steps = json_member(step, "pretokenizers");
    for (size_t i = 0; i < json_array_size(steps); i++)
        if (!read_step(pre, json_array_get(steps, i), err)) return false;
    return true;
}

bool pretokenizer_read(PreTokenizer *pre, const json_t *declared, Error *err) {
    pre->unlimited = pcre2_match_context_create(NULL);
    pcre2_set_match_limit(pre->unlimited, UINT32_MAX);
    return !declared || read_step(pre, declared, err);
}

void pretokenizer_free(PreTokenizer *pre) {
    for (int i = 0; i < pre->n_splits; i++) pcre2_code_free(pre->splits[i]);
    pcre2_match_context_free(pre->unlimited);
}

Range pretokenizer_find(const PreTokenizer *pre, int split, const char *text, int64_t size, int64_t at,
                        pcre2_match_data *scratch) {
    const pcre2_code *code = pre->splits[split];
    int found = pcre2_match(code, (PCRE2_SPTR)text, size, at, PCRE2_NO_UTF_CHECK, scratch, pre->unlimited);
    if (found == PCRE2_ERROR_JIT_STACKLIMIT) /* a repeated group over a long text; the interpreter has the heap */
        found =
            pcre2_match(code, (PCRE2_SPTR)text, size, at, PCRE2_NO_UTF_CHECK | PCRE2_NO_JIT, scratch, pre->unlimited);
    if (found < 0) return (Range){size, size};
    const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(scratch);
    return (Range){bounds[0], bounds[1]};
}
