/* Which template a command takes and what it says of that, the flags for prompts, and folders and tables as data. */
#include "tests/support/training.h"

#define QWEN3 "tests/checkpoints/format-1-swift/qwen"
#define RECORD "{\"query\": \"Hi\", \"response\": \"Yo\"}\n"
#define HYBRID "<|im_start|> <tool_call> add_generation_prompt enable_thinking"

static const char *written(const char *folder, const char *name, const char *text) {
    const char *path = string("%s/%s", folder, name);
    run(0, "mkdir -p %s", folder);
    write_text(path, text);
    return path;
}

static const char *copy_with(const char *model, const char *name, const char *text) {
    const char *copy = fresh_path("model");
    run(0, "cp -r %s %s", model, copy);
    written(copy, name, text);
    return copy;
}

/* `flags` start with the model. */
static Process data(int status, const char *flags) {
    const char *records = written(fresh_path("data"), "a.jsonl", RECORD);
    return run(status, "%s data --dataset %s --show 0 %s", lockstep(1), records, flags);
}

static void qwen_s_own_chat_template_shows_its_kind(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"<|im_start|> You are Qwen, created by Alibaba Cloud", "qwen2_5 by ms-swift's rules, because"},
        {HYBRID, "qwen3 by"},
        {"<|im_start|> <tool_call> add_generation_prompt <think>", "qwen3_thinking by"},
        {"<|im_start|> <tool_call> <think> add_generation_prompt", "qwen3_nothinking by"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *model = copy_with(QWEN3, "chat_template.jinja", cases[i][0]);
        assert_contains(data(0, string("--model%s %s", i % 2 ? "" : "_name_or_path", model)).out, cases[i][1]);
    }
    const char *hybrid = copy_with(QWEN3, "tokenizer_config.json", "{\"chat_template\": \"" HYBRID "\"}");
    assert_contains(data(0, string("--model %s", hybrid)).out, "<think>\n\n</think>\n\n[[Yo");
    assert_contains(data(0, string("--model %s --disable_ignore_empty_think true", hybrid)).out, "[[<think>");
    assert_contains(data(0, string("--model %s --conv_style internvl2_5", hybrid)).out,
                    "assistant\n[[Yo<|im_end|>]]\n");
    written(hybrid, "args.json", "{\"template\": \"qwen2_5\"}");
    assert_contains(data(0, string("--model %s", hybrid)).out, "You are Qwen");
}

static void a_template_that_is_unknown_or_does_not_fit_is_refused(void **state) {
    (void)state;
    assert_contains(data(2, "--model " QWEN3).err, "has no chat template to show which; give --template");
    assert_contains(data(2, "--model " QWEN3 " --template gemma").err, "qwen3_thinking");
    const char *coder = copy_with(QWEN3, "chat_template.jinja", HYBRID " <function=");
    assert_contains(data(2, string("--model %s", coder)).err, "Qwen3-Coder");
    run(0, "sed -i s/im_end/other/ %s/tokenizer.json", coder);
    assert_contains(data(2, string("--model %s --template qwen3", coder)).err, "lacks <|im_end|>");
}

static void internvl_keeps_its_own_rules_unless_asked(void **state) {
    (void)state;
    assert_contains(data(0, "--model_name_or_path " FIXTURE "/model").out, "internvl2_5 by InternVL's rules");
    assert_contains(data(0, "--model " FIXTURE "/model").out, "internvl_hf by ms-swift's rules");
    assert_contains(data(2, "--model_name_or_path " FIXTURE "/model --system S").err, "--system needs ms-swift's");
}

static void internvl2_is_not_taught_another_template_in_silence(void **state) {
    (void)state;
    const char *warning = "Warning: config.json names the template Hermes-2";
    const char *model = random_model(
        "{'model_type': 'internvl_chat', 'force_image_size': 28, 'ps_version': 'v2', "
        "'llm_config': {'model_type': 'qwen2', 'hidden_size': 16, 'num_hidden_layers': 1, 'num_attention_heads': 2, "
        "'num_key_value_heads': 1, 'intermediate_size': 8, 'vocab_size': 411}, "
        "'vision_config': {'hidden_size': 16, 'num_hidden_layers': 1, 'num_attention_heads': 2, "
        "'intermediate_size': 8, 'image_size': 28, 'patch_size': 14, 'qk_normalization': false}}",
        "");
    run(0, "sed -i s/internvl2_5/Hermes-2/ %s/config.json", model);
    const char *command = string("%s train --model_name_or_path %s --dataset %s --device cpu --max_steps 1",
                                 lockstep(1), model, written(fresh_path("data"), "a.jsonl", RECORD));
    assert_contains(run(0, "%s --output_dir %s", command, fresh_path("out")).out, warning);
    assert_null(strstr(run(0, "%s --output_dir %s --conv_style internvl2_5", command, fresh_path("out")).out, warning));
}

static void flags_reach_the_sample(void **state) {
    (void)state;
    const char *model = "--model " QWEN3 " --template qwen3_nothinking --agent_template hermes";
    const char *flags =
        "--system 'A\\nB' --loss_scale all --columns '{\"query\": \"answer\", \"response\": \"query\"}'";
    const char *out = data(0, string("%s %s", model, flags)).out;
    assert_contains(out, "<|im_start|>[[system\nA\nB<|im_end|>\n<|im_start|>user\nYo<|im_end|>");
    const char *file = written(fresh_path("text"), "system.txt", "A\\nB\r\n");
    assert_contains(data(0, string("%s --system %s", model, file)).out, "system\nA\\nB\n<|im_end|>");
    const char *beside = written(path_parent(file).text, "flags.json", "{\"system\": \"system.txt\"}");
    assert_contains(data(0, string("%s %s", beside, model)).out, "system\nA\\nB\n<|im_end|>");
    assert_contains(data(2, string("%s --system %s", model, written(fresh_path("text"), "a.md", "A"))).err, ".txt");
    assert_contains(data(2, string("%s --max_length 4", model)).err, "too long");
    assert_contains(data(0, string("%s --max_length 4 --truncation_strategy left", model)).out, ": 4 tokens");
    static const char *const refused[] = {"--loss_scale react", "--columns query", "--agent_template react_en",
                                          "--truncation_strategy split"};
    for (int i = 0; i < COUNT_OF(refused); i++)
        assert_contains(data(2, string("%s %s", model, refused[i])).err, refused[i]);
}

static void a_result_is_prompted_as_it_was_trained(void **state) {
    (void)state;
    static const char *const prompts[] = {"--template qwen3 --system 'A\\nB' --loss_scale all",
                                          "--conv_style internvl2_5"};
    const char *records = written(fresh_path("data"), "a.jsonl", RECORD);
    for (int i = 0; i < COUNT_OF(prompts); i++) {
        const char *output = fresh_path("out"), *common = string("--dataset %s --device cpu", records);
        Process train = run(0, "%s train --model " QWEN3 " %s --max_steps 1 --output_dir %s %s", lockstep(1), common,
                            output, prompts[i]);
        assert_contains(string("%s%s", train.out, train.err), "rules, because --");
        const char *eval = string("%s eval --adapters %s %s", lockstep(1), output, common);
        Process evaluated = run(0, "%s", eval);
        assert_contains(evaluated.err, "args.json names it");
        const char *as_trained = evaluated.out;
        assert_string_equal(as_trained, run(0, "%s %s", eval, prompts[i]).out);
        assert_string_not_equal(as_trained, run(0, "%s --template qwen3 --system ''", eval).out);
    }
}

static void an_adapter_is_not_prompted_as_its_base_model_was(void **state) {
    (void)state;
    const char *base = copy_with(QWEN3, "args.json", "{\"template\": \"qwen3\", \"system\": \"Older\"}");
    const char *common = string("--dataset %s --device cpu", written(fresh_path("data"), "a.jsonl", RECORD));
    const char *output = fresh_path("out"), *eval = string("%s eval --adapters %s %s", lockstep(1), output, common);
    run(0, "%s train --model %s %s --max_steps 1 --output_dir %s", lockstep(1), base, common, output);
    assert_string_equal(run(0, "%s", eval).out, run(0, "%s --system ''", eval).out);
    assert_string_equal(json_member_string(read_json(string("%s/args.json", output)), "model", ""), base);
}

static void a_checkpoint_of_the_first_release_is_prompted_as_it_was_trained(void **state) {
    (void)state;
    const char *eval =
        string("%s eval --model " QWEN3 " --adapters " QWEN3 "-lora/checkpoint-2 --dataset %s --device cpu",
               lockstep(1), written(fresh_path("data"), "a.jsonl", RECORD));
    assert_string_equal(run(0, "%s", eval).out, run(0, "%s --conv_style internvl2_5", eval).out);
    assert_contains(run(0, "%s --template qwen3", eval).err, "qwen3 by ms-swift's rules");
}

static Process data_in(int status, const char *dataset) {
    return data(status, string("--model " QWEN3 " --template qwen3 --dataset '%s'", dataset));
}

static void a_folder_gives_its_files_of_records(void **state) {
    (void)state;
    const char *folder = fresh_path("set");
    written(folder, "README.md", "Words");
    assert_contains(data_in(2, folder).err, "holds no .jsonl or .json file");
    written(string("%s/data", folder), "deep.jsonl", RECORD);
    assert_contains(data_in(0, string("%s#5", folder)).out, "samples   5,");
    written(folder, "b.jsonl", RECORD RECORD);
    written(folder, "a.json", "[" RECORD "]");
    written(folder, "dataset_infos.json", "{}");
    const char *out = data_in(0, folder).out;
    assert_contains(out, "samples   3,");
    assert_contains(out, "a.json:1");
    assert_contains(data_in(2, string("%s#5", folder)).err, "#N takes from one file");
    written(folder, "test-0.jsonl", RECORD);
    assert_contains(data_in(2, folder).err, "holds test-0.jsonl beside b.jsonl");
}

static void a_table_gets_a_command_that_converts_it(void **state) {
    (void)state;
    const char *folder = fresh_path("set");
    const char *csv = written(folder, "a.csv", "query,response\nHi,Yo\n");
    assert_contains(data_in(2, folder).err, "this is CSV, not JSON; convert it with `python3 -c");
    assert_contains(data_in(2, csv).err, string("%s >%s.jsonl`", csv, csv));
    written(folder, "a.csv.jsonl", RECORD);
    assert_contains(data_in(0, folder).out, "samples   1,");
    written(folder, "b.parquet", "PAR1");
    assert_contains(data_in(2, folder).err, "pyarrow.parquet");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(qwen_s_own_chat_template_shows_its_kind),
        cmocka_unit_test(a_template_that_is_unknown_or_does_not_fit_is_refused),
        cmocka_unit_test(internvl_keeps_its_own_rules_unless_asked),
        cmocka_unit_test(internvl2_is_not_taught_another_template_in_silence),
        cmocka_unit_test(flags_reach_the_sample),
        cmocka_unit_test(a_result_is_prompted_as_it_was_trained),
        cmocka_unit_test(an_adapter_is_not_prompted_as_its_base_model_was),
        cmocka_unit_test(a_checkpoint_of_the_first_release_is_prompted_as_it_was_trained),
        cmocka_unit_test(a_folder_gives_its_files_of_records),
        cmocka_unit_test(a_table_gets_a_command_that_converts_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
