/* The rules of the source tree: which folder may include which, and the one door through which collectives pass. */
#include <fnmatch.h>
#include <regex.h>
#include <string.h>

#include "base/number.h"
#include "tests/support/support.h"

typedef struct {
    const char *files; /* this and `except` are shell patterns, with | between */
    const char *except;
    const char *pattern; /* that their code must not match */
    const char *breach;  /* code that the rule must catch */
} Rule;

#define INCLUDES(folders) "#[ ]*include[ ]*[\"<](" folders ")/"
#define CALLS(functions) "(^|[^[:alnum:]_])(" functions ")[ ]*\\("

static const Rule RULES[] = {
    {"base/*", "", INCLUDES("data|dist|kernels|model|train|tools"), "#include \"kernels/kernels.h\""},
    {"kernels/*", "", INCLUDES("data|dist|model|train|tools"), "#include \"dist/transport.h\""},
    {"data/*", "", INCLUDES("dist|kernels|model|train|tools"), "#include \"kernels/kernels.h\""},
    {"model/*", "", INCLUDES("data|dist|train|tools"), "#include <dist/transport.h>"},
    {"dist/*", "", INCLUDES("data|model|train|tools"), "#include \"model/config.h\""},
    {"train/*", "", INCLUDES("tools"), "#include \"tools/commands.h\""},
    {"model/blocks/*", "", "#[ ]*include[ ]*\"model/(families/|files/|model\\.h|network\\.h|program\\.h)",
     "#include \"model/model.h\""},
    {"model/families/*", "", "#[ ]*include[ ]*\"model/(blocks/|model\\.h|network\\.h|parameters\\.h)",
     "#include \"model/blocks/ops.h\""},
    {"*", "model/*", INCLUDES("model/blocks"), "#include \"model/blocks/tower.h\""},
    {"*", "", INCLUDES("tests|\\.\\."), "#include \"../model/config.h\""},
    {"*", "tools/repro/*", INCLUDES("tools/repro"), "#include \"tools/repro/peer.h\""},
    {"*", "dist/transport_*.c", "(^|[^[:alnum:]_])(P?MPI_|nccl[A-Z])|<(mpi|nccl)\\.h>", "x = ncclAllGather(y);"},
    {"*", "dist/transport*|dist/collectives.c", "(->|\\.)(all_gather|all_to_all)[ ]*\\(|" CALLS("host_gather_to_root"),
     "link->all_gather(parts);"},
    {"*", "dist/executor*|dist/collectives.c|dist/proof/*", CALLS("op_communicate"),
     "ok = op_communicate(run, op, err);"},
    {"*", "tools/repro/*|dist/launch/spawn.c", CALLS("v?fork|system|popen|posix_spawnp?|clone|daemon"),
     "pid = fork();"},
};

/* A family is a description: its tokens, the names of its tensors and its model_type are spelled nowhere else. This
 * rule alone is applied to the strings in the code. */
static const Rule FAMILY_NAMES = {
    "*", "model/families/*|train/flags/*",
    "<\\|[a-z_]+\\|>|</?(img|IMG_CONTEXT|tool_call|tool_response|end_of_utterance|global-img)>|fake_token|"
    "[a-z]_proj|lm_head\\.|embed_tokens|layernorm|self_attn|\\.experts\\.|mlp1|fc[12]|"
    "vision_(model|tower)|language_model|text_model|llm_config|text_config|"
    "\"(internvl|internvl_chat|qwen[0-9a-z_]*|llama|idefics3)\"",
    "bool tied = ends_with(name, \"lm_head.weight\");"};

static bool is_among(const char *path, const char *patterns) {
    return fnmatch(string("@(%s)", patterns), path, FNM_EXTMATCH) == 0;
}

typedef enum { CODE, STRINGS } Kept;

/* Blanks out comments, and either the strings or all else. Included files' names stay, and lines keep their numbers. */
static const char *keep_only(const char *source, Kept kept) {
    char *code = (char *)string("%s", source);
    for (char *at = code, *end; *at; at = end) {
        end = at + 1;
        if (starts_with(at, "#include")) {
            end = at + strcspn(at, "\n");
            continue;
        }
        if (starts_with(at, "/*")) {
            end = strstr(at, "*/") ? strstr(at, "*/") + 2 : at + strlen(at);
        } else if (starts_with(at, "//")) {
            end = at + strcspn(at, "\n");
        } else if (*at == '"' || *at == '\'') {
            while (*end && *end != *at && *end != '\n') end += end[0] == '\\' && end[1] ? 2 : 1;
            end += *end != '\0';
            if (kept == STRINGS) continue;
        } else if (kept == CODE) {
            continue;
        }
        for (; at < end; at++) *at = *at == '\n' ? '\n' : ' ';
    }
    return code;
}

/* The line of the first breach, or 0. */
static int breach_in(const Rule *rule, const char *code) {
    regex_t pattern;
    regmatch_t match;
    assert_int_equal(regcomp(&pattern, rule->pattern, REG_EXTENDED | REG_NEWLINE), 0);
    int line = regexec(&pattern, code, 1, &match, 0) == 0;
    for (int at = 0; line && at < match.rm_so; at++) line += code[at] == '\n';
    regfree(&pattern);
    return line;
}

static void check_file(const char *path, const Rule *rule, const char *code) {
    int line = is_among(path, rule->files) && !is_among(path, rule->except) ? breach_in(rule, code) : 0;
    if (line) fail_msg("%s:%d: this file may not match %s", path, line, rule->pattern);
}

/* Returns the number of source files under the path. */
static int check_tree(const char *path) {
    if (is_among(path, "*.c|*.h|*.cu|*.cuh|*.cpp")) {
        const char *source = read_text(path), *code = keep_only(source, CODE);
        for (int i = 0; i < COUNT_OF(RULES); i++) check_file(path, &RULES[i], code);
        check_file(path, &FAMILY_NAMES, keep_only(source, STRINGS));
        return 1;
    }
    Listing inside;
    Error err;
    if (!folder_list(path, &inside, &err)) return 0;
    int files = 0;
    for (int i = 0; i < inside.count; i++) files += check_tree(path_join(path, inside.names[i]).text);
    listing_free(&inside);
    return files;
}

static void the_tree_keeps_the_rules(void **state) {
    (void)state;
    static const char *const folders[] = {"base", "data", "dist", "kernels", "model", "train", "tools"};
    for (int i = 0; i < COUNT_OF(folders); i++) assert_true(check_tree(folders[i]) > 0);
}

static void assert_catches_only_code(const Rule *rule, Kept kept) {
    assert_int_equal(breach_in(rule, keep_only(string("/* \" */ char c = '\"';\n%s\n", rule->breach), kept)), 2);
    assert_int_equal(breach_in(rule, keep_only(string("/*\n%s */\n// %s\n", rule->breach, rule->breach), kept)), 0);
}

static void each_rule_catches_code_but_not_comments(void **state) {
    (void)state;
    for (int i = 0; i < COUNT_OF(RULES); i++) assert_catches_only_code(&RULES[i], CODE);
    assert_catches_only_code(&FAMILY_NAMES, STRINGS);
    assert_int_equal(breach_in(&FAMILY_NAMES, "id = tokenizer_added_id(tokenizer, \"<|im_end|>\");"), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_tree_keeps_the_rules),
                                       cmocka_unit_test(each_rule_catches_code_but_not_comments)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
