/* ms-swift's rules for Qwen's and InternVL's templates. See spelled() for the notation. */
#include "model/families/family.h"
#include "tests/data/fixtures.h"

#define TURN(role, text) "{'role': '" role "', 'content': '" text "'}"
#define USER(text) TURN("user", text)
#define ANSWER(text) TURN("assistant", text)
#define FLAGGED(text, loss) "{'role': 'assistant', 'content': '" text "', 'loss': " loss "}"
#define MESSAGES(turns) "{'messages': [" turns "]}"
#define TWO_ROUNDS(first, second) MESSAGES(USER("A") "," ANSWER(first) "," USER("C") "," ANSWER(second))
#define EMPTY_THINKING "<think>\n\n</think>\n\n"

static DataOptions with(const ChatFormat *chat) {
    DataOptions options = test_options();
    options.chat = chat;
    if (!chat->image_token) options.image = (ImageFormat){0};
    return options;
}

static void the_system_text_is_the_record_s_then_the_flag_s_then_the_template_s(void **state) {
    (void)state;
    DataOptions options = with(&INTERNVL2_5_CHAT);
    const char *bare = "{'query': 'A', 'response': 'B'}";
    assert_string_equal(outcome(options, bare), "{system\nD}\n{user\nA}\n{assistant\n[B}\n]");
    assert_contains(outcome(with(&QWEN2_5_CHAT), bare), "{system\nYou are Qwen, created by Alibaba Cloud. You are");
    options.system = "";
    assert_string_equal(outcome(options, bare), "{user\nA}\n{assistant\n[B}\n]");
    options.system = "F";
    assert_contains(outcome(options, bare), "{system\nF}\n{user");
    assert_contains(outcome(options, "{'system': 'R', 'query': 'A', 'response': 'B'}"), "{system\nR}\n{user");
    assert_string_equal(outcome(options, MESSAGES(TURN("system", "") "," ANSWER("B"))), "{user\n}\n{assistant\n[B}\n]");
}

static void neighbours_join_and_each_part_keeps_its_flag(void **state) {
    (void)state;
    DataOptions options = with(&QWEN3_NOTHINKING_CHAT);
    assert_string_equal(outcome(options, MESSAGES(USER("A") "," USER("B") "," FLAGGED("C", "false") "," ANSWER("E"))),
                        "{user\nAB}\n{assistant\nC[E}\n]");
    assert_string_equal(
        outcome(options, MESSAGES(USER("A") "," FLAGGED("B", "false") "," USER("C") "," FLAGGED("E", "false"))),
        "{user\nA}\n{assistant\nB}\n{user\nC}\n{assistant\nE[}\n]");
    assert_string_equal(outcome(options, MESSAGES(USER("A") "," ANSWER("B<|im_end|>"))), "{user\nA}\n{assistant\n[B}]");
    assert_string_equal(outcome(options, MESSAGES(USER("A") "," ANSWER("B") "," USER("C"))),
                        "{user\nA}\n{assistant\n[B}\n]{user\nC}\n{assistant\n");
}

static void loss_scale_chooses_the_labels(void **state) {
    (void)state;
    DataOptions options = with(&QWEN3_NOTHINKING_CHAT);
    options.labelling = LABEL_LAST_ROUND;
    assert_string_equal(outcome(options, TWO_ROUNDS("B", "E")),
                        "{user\nA}\n{assistant\nB}\n{user\nC}\n{assistant\n[E}\n]");
    assert_contains(outcome(options, MESSAGES(USER("A") "," FLAGGED("B", "true") "," USER("C") "," ANSWER("E"))),
                    "[B}\n]");
    options.labelling = LABEL_ALL;
    assert_string_equal(outcome(options, TWO_ROUNDS("B", "E")),
                        "{[user\nA}\n{assistant\nB}\n{user\nC}\n{assistant\nE}\n]");
}

static void hybrid_qwen3_opens_each_answer_with_thinking(void **state) {
    (void)state;
    DataOptions options = with(&QWEN3_CHAT);
    const char *record = TWO_ROUNDS("<think>T</think> B ", "E");
    assert_string_equal(outcome(options, record), "{user\nA}\n{assistant\n[<think>T</think> B }\n]"
                                                  "{user\nC}\n{assistant\n[" EMPTY_THINKING "E}\n]");
    options.ignore_empty_think = true;
    assert_contains(outcome(options, TWO_ROUNDS("B", "<think> </think>\\u3000E")), "<think> </think>\u3000[E}\n]");
    assert_contains(outcome(options, MESSAGES(ANSWER("B") "," ANSWER("</think> E"))), "[B]</think> [E}\n]");
    options.labelling = LABEL_LAST_ROUND;
    assert_string_equal(outcome(options, record),
                        "{user\nA}\n{assistant\nB}\n{user\nC}\n{assistant\n" EMPTY_THINKING "[E}\n]");
    options.chat = &QWEN3_THINKING_CHAT;
    assert_string_equal(outcome(options, record), "{user\nA}\n{assistant\nB}\n{user\nC}\n{assistant\n[E}\n]");
}

static void tools_are_written_as_python_writes_json(void **state) {
    (void)state;
    DataOptions options = with(&QWEN3_NOTHINKING_CHAT);
    const char *got = outcome(options, "{'tools': [{'name': 'f'}], 'messages': [" USER("A") "," FLAGGED(
                                           "B", "false") ", {'role': "
                                                         "'tool_call', 'content': {'name': 'f', 'arguments': {'é': "
                                                         "[123456789012345678901, 1e3, 1e-7, 0.1]}}}]}");
    assert_contains(got, "{system\n\n\n# Tools\n");
    assert_contains(got, double_quoted("<tools>\n{'type': 'function', 'function': {'name': 'f'}}\n</tools>"));
    assert_contains(got, double_quoted("B[<tool_call>\n{'name': 'f', 'arguments': "
                                       "{'é': [123456789012345678901, 1000.0, 1e-07, 0.1]}}\n</tool_call>}\n]"));
}

static void qwen3_5_trims_each_text_and_pads_thinking(void **state) {
    (void)state;
    DataOptions options = with(&QWEN3_5_CHAT);
    options.ignore_empty_think = true;
    assert_string_equal(
        outcome(options, MESSAGES(TURN("system", " ") "," USER(" A ") "," USER("\\nB") "," ANSWER(" C\\u3000"))),
        "{user\nAB}\n{assistant\n" EMPTY_THINKING "[C}\n]");
    assert_string_equal(outcome(options, TWO_ROUNDS("x<think>y<think> T </think>\\n\\n B", "<think></think>E")),
                        "{user\nA}\n{assistant\n[<think>\nT\n</think>\n\n B}\n]{user\nC}\n{assistant\n" EMPTY_THINKING
                        "[E}\n]");

    ChatFormat with_known_tokens = INTERNVL3_5_CHAT;
    with_known_tokens.trims = true;
    const char *record = string("{'images': ['%s'], 'query': ' A ', 'response': 'B'}", write_picture((Size){8, 8}));
    assert_contains(outcome(with(&with_known_tokens), record),
                    "</img>\n A}"); /* the tag comes first, and keeps the space */
}

#define CALL(arguments) "{'role': 'tool_call', 'content': {'name': 'f', 'arguments': " arguments "}}"

static void qwen3_5_writes_calls_as_tags(void **state) {
    (void)state;
    DataOptions options = with(&QWEN3_5_CHAT);
    const char *got = outcome(
        options,
        "{'tools': [{'name': 'f'}], 'system': 'S ', 'messages': [" USER("A") "," ANSWER("B ") "," CALL(
            "{'s': 'x', "
            "'n': [1, "
            "null]}") "," CALL("{}") "," TURN("tool", " R\\n") "," ANSWER("<think>T</think>") "," CALL("{}") "]}");
    assert_contains(got, "{system\n# Tools\n\nYou have access");
    assert_contains(got, "</IMPORTANT>\n\nS}\n");
    assert_contains(
        got, "B\n\n<tool_call>\n<function=f>\n<parameter=s>\nx\n</parameter>\n<parameter=n>\n[1, null]\n"
             "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=f>\n</function>\n</tool_call>}\n]");
    assert_contains(got, "{user\n<tool_response>\nR\n</tool_response>}");
    assert_contains(got, "T\n</think>\n\n<tool_call>");
    assert_contains(outcome(options, MESSAGES(USER("A") "," CALL("'not JSON'"))), "must be an object");
}

static void a_schema_loses_the_nulls_that_a_table_gave_it(void **state) {
    (void)state;
    const char *record = "{'tools': [{'type': 'function', 'strict': null, 'properties': {'default': null, "
                         "'a': {'default': null, 'enum': [{'b': null}], 'items': null}}}], " QUESTION("A", "B") "}";
    assert_contains(
        outcome(with(&QWEN3_CHAT), record),
        double_quoted("{'type': 'function', 'properties': {'a': {'default': null, 'enum': [{'b': null}]}}}"));
}

static void responses_follow_the_order_of_their_calls(void **state) {
    (void)state;
    DataOptions options = with(&QWEN3_NOTHINKING_CHAT);
    const char *turns = USER("A") ", {'role': 'assistant', 'tool_calls': [{'id': 'x', 'function': {'name': 'f'}}, "
                                  "{'id': 'y', 'function': {'name': 'g'}}]}, {'role': 'tool', 'tool_call_id': 'y', "
                                  "'content': 'Y'}, {'role': 'tool', 'tool_call_id': 'x', 'content': 'X'}";
    assert_contains(outcome(options, string(MESSAGES("%s," ANSWER("B")), turns)),
                    "{user\n<tool_response>\nX\n</tool_response>\n<tool_response>\nY\n</tool_response>}\n");
    assert_contains(outcome(options, string(MESSAGES("%s," USER("C") "," ANSWER("B")), turns)),
                    "bad: turn 5: a question follows a tool's response");
    assert_contains(outcome(options, MESSAGES(ANSWER("Action: f Action Input: 1") "," TURN("tool", "X"))), "ReAct");
}

static void a_picture_goes_in_any_turn_and_has_the_whole_tile_limit(void **state) {
    (void)state;
    DataOptions options = with(&INTERNVL3_5_CHAT);
    const char *small = write_picture((Size){8, 8}), *wide = write_picture((Size){48, 8});
    assert_string_equal(outcome(options, string("{'images': ['%s', '%s', '%s'], 'system': '<image>', 'query': 'A', "
                                                "'response': 'B<image>C'}",
                                                small, wide, small)),
                        "{system\n<img>#</img>\n}\n{user\n<img>#######</img>\nA}\n{assistant\n[B]<img>#</img>\n[C}\n]");
    assert_string_equal(outcome(options, string("{'query': 'A<img>%s</img>B', 'response': 'C'}", small)),
                        "{user\nA<img>#</img>\nB}\n{assistant\n[C}\n]");
    assert_string_equal(outcome(options, string("{'image': '%s', 'messages': [" ANSWER("B") "]}", small)),
                        "{user\n}\n{assistant\n<img>#</img>\n[B}\n]");
    assert_contains(outcome(options, "{'query': '<img>absent.png</img>', 'response': 'C'}"), "bad: absent.png");
    options.questions = true;
    use_records(&options, string("{'image': '%s', " QUESTION("A", "<image>") "}", small));
    assert_contains(refusal(&options), "the answer that is to be generated shows a picture");
}

static const char *grounded(const ChatFormat *chat, const char *objects) {
    const char *picture = chat->image_token ? write_picture((Size){16, 8}) : "";
    return outcome(with(chat), string("{'image': '%s', 'query': '<ref-object>', 'response': '<bbox><bbox>', "
                                      "'objects': {%s}}",
                                      picture, objects));
}

static void objects_become_names_and_boxes_in_thousandths(void **state) {
    (void)state;
    const ChatFormat *chat = &INTERNVL3_5_CHAT;
    assert_contains(grounded(chat, "'ref': ['cat'], 'bbox': [[16, 2, 1, 4], [3, 8]]"), /* 62.5 and 187.5 go to even */
                    "<ref>cat</ref>}\n{assistant\n[<box>[[62, 250, 1000, 500]]</box><box>[[188, 1000]]</box>}");
    assert_contains(grounded(chat, "'bbox': [[0.5, 0.25]], 'bbox_type': 'norm1'"),
                    "<ref-object>}\n{assistant\n[<box>[[500, 250]]</box><bbox>}");
    assert_contains(grounded(chat, "'bbox': [[1, 2, 3]]"), "bad: box 1 must be [x1, y1, x2, y2]");
    assert_contains(grounded(chat, "'bbox': [[1, 2]], 'image_id': [1]"), "bad: box 1 is in picture 1");
    assert_contains(grounded(&QWEN3_CHAT, "'ref': ['cat']"), "the template qwen3 cannot write");
}

static void a_long_sample_is_cut_on_either_side_or_dropped(void **state) {
    (void)state;
    DataOptions options = with(&INTERNVL3_5_CHAT);
    const char *record = "{'query': 'A', 'response': 'BCEFGH'}"; /* 28 tokens */
    options.max_seq_length = 22;
    assert_string_equal(outcome(options, record), "{user\nA}\n{assistant\n[BC]");
    options.truncation_strategy = TRUNCATE_DELETE;
    assert_contains(outcome(options, record), "bad: it has 28 tokens");
    options.truncation_strategy = TRUNCATE_LEFT;
    options.max_seq_length = 7;
    assert_string_equal(outcome(options, record), "C[EFGH}\n]");
    assert_contains(outcome(options, string("{'image': '%s', " QUESTION("A", "B") "}", write_picture((Size){8, 8}))),
                    "would fall after the start of an image");
}

static void columns_are_renamed_at_once_and_names_filled_in(void **state) {
    (void)state;
    DataOptions options = with(&QWEN3_NOTHINKING_CHAT);
    json_t *columns = json_pack("{ss ss ss}", "QUERY", "response", "response", "query", "absent", "system");
    options.columns = columns;
    assert_string_equal(outcome(options, "{'query': '{{NAME}}', 'response': 'A'}"),
                        "{user\nA}\n{assistant\n[{{NAME}}}\n]");
    json_decref(columns);
    options.columns = NULL;
    options.model_name = (Strings){(char *[]){"Z", "E"}, 2};
    options.model_author = (Strings){(char *[]){"W"}, 1};
    assert_contains(outcome(options, "{'query': '{{AUTHOR}}', 'response': '{{NAME}}'}"), "W}\n{assistant\n[E}");
    assert_contains(outcome(options, "{'tag': 'zh', 'query': '{{AUTHOR}}', 'response': '{{NAME}}'}"),
                    "W}\n{assistant\n[Z}");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_system_text_is_the_record_s_then_the_flag_s_then_the_template_s),
        cmocka_unit_test(neighbours_join_and_each_part_keeps_its_flag),
        cmocka_unit_test(loss_scale_chooses_the_labels),
        cmocka_unit_test(hybrid_qwen3_opens_each_answer_with_thinking),
        cmocka_unit_test(tools_are_written_as_python_writes_json),
        cmocka_unit_test(qwen3_5_trims_each_text_and_pads_thinking),
        cmocka_unit_test(qwen3_5_writes_calls_as_tags),
        cmocka_unit_test(a_schema_loses_the_nulls_that_a_table_gave_it),
        cmocka_unit_test(responses_follow_the_order_of_their_calls),
        cmocka_unit_test(a_picture_goes_in_any_turn_and_has_the_whole_tile_limit),
        cmocka_unit_test(objects_become_names_and_boxes_in_thousandths),
        cmocka_unit_test(a_long_sample_is_cut_on_either_side_or_dropped),
        cmocka_unit_test(columns_are_renamed_at_once_and_names_filled_in),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
