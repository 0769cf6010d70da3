/* The families against transformers and peft. Each test runs on every fixture; its state is the fixture's folder. */
#include "tests/support/training.h"

static const char *in(const char *folder, const char *name) { return string("%s/%s", folder, name); }

static const json_t *expected(const char *folder, const char *key) {
    return json_member(read_json(in(folder, "expected.json")), key);
}

static double number(const json_t *object, const char *key) {
    if (!json_is_number(json_member(object, key))) fail_msg("%s is not a number", key);
    return json_number_value(json_member(object, key));
}

/* A file of JSON lines, as one list. */
static const json_t *read_lines(const char *path) {
    const char *list = fresh_path("list.json");
    run(0, "printf '[%%s]' \"$(paste -sd , %s)\" > %s", path, list);
    return read_json(list);
}

static const json_t *evaluate(const char *fixture, int ranks, const char *flags) {
    const char *printed = fresh_path("eval.json");
    run(0, "%s eval %s/flags.json --device cpu --per_device_train_batch_size 2 %s > %s", lockstep(ranks), fixture,
        flags, printed);
    return read_json(printed);
}

static void assert_same_scores(const json_t *got, const json_t *want) {
    assert_near(number(got, "eval_loss"), number(want, "eval_loss"), 1e-5);
    assert_near(number(got, "token_acc"), number(want, "token_acc"), 1e-6);
    assert_near(number(got, "exact_match"), number(want, "exact_match"), 1e-6);
}

static void tokens_and_labels_are_the_references(void **state) {
    const char *fixture = *state, *dump = fresh_path("dump");
    run(0, "%s data %s/flags.json --dump %s", lockstep(1), fixture, dump);
    const json_t *got = read_lines(in(dump, "samples.jsonl")), *want = read_lines(in(fixture, "tokens.jsonl"));
    assert_int_equal(json_array_size(got), 6);
    const char *keys[] = {"input_ids", "labels"};
    for (size_t i = 0; i < json_array_size(got); i++)
        for (int k = 0; k < COUNT_OF(keys); k++)
            if (!json_equal(json_member(json_array_get(got, i), keys[k]),
                            json_member(json_array_get(want, i), keys[k])))
                fail_msg("sample %zu has other %s", i, keys[k]);
}

static const struct {
    int ranks;
    const char *flags;
} layouts[] = {
    {1, "--grad_checkpoint False"},
    {1, "--grad_checkpoint True --chunk_rows 40 --debug"},
    {2, "--use_packed_ds True --max_packed_tokens 256 --per_device_train_batch_size 1 "
        "--gradient_accumulation_steps 2 --packs_per_gather 2"},
};

static void training_matches_transformers(void **state) {
    const char *fixture = *state;
    for (int i = 0; i < COUNT_OF(layouts); i++)
        assert_matches(train_on(fixture, layouts[i].ranks, layouts[i].flags), fixture, in(fixture, "model"));
}

static void training_an_adapter_matches_peft(void **state) {
    const char *fixture = *state, *adapter = in(fixture, "lora");
    for (int i = 0; i < COUNT_OF(layouts); i++) {
        const char *flags = string("--tuner_type lora --adapters %s %s", adapter, layouts[i].flags);
        assert_matches(train_on(fixture, layouts[i].ranks, flags), adapter, adapter);
    }
}

static void evaluation_matches_both(void **state) {
    const char *fixture = *state, *adapter = in(fixture, "lora");
    assert_same_scores(evaluate(fixture, 1, ""), expected(fixture, "eval"));
    assert_same_scores(evaluate(fixture, 2, ""), expected(fixture, "eval"));
    assert_same_scores(evaluate(fixture, 1, string("--adapters %s", adapter)), expected(adapter, "eval"));
}

static void two_ranks_share_a_pack(void **state) {
    const char *fixture = *state;
    const char *flags = "--sequence_parallel_size 2 --per_device_train_batch_size 6 --recompute_layers 1";
    assert_matches(train_on(fixture, 2, flags), fixture, in(fixture, "model"));
}

/* Every step has the same batch, so the model saved after step 3 has the loss of step 4. */
static void a_checkpoint_loads_as_a_model_and_resumes(void **state) {
    const char *fixture = *state, *flags = "--save_strategy steps --save_steps 3";
    const char *whole = train_on(fixture, 2, flags), *checkpoint = in(whole, "checkpoint-3");
    assert_near(number(evaluate(fixture, 1, string("--model_name_or_path %s", checkpoint)), "eval_loss"),
                number(json_array_get(expected(fixture, "steps"), 3), "loss"), 1e-5);
    const char *resumed = train_on(fixture, 2, string("%s --resume_from_checkpoint %s", flags, checkpoint));
    assert_same_file(in(resumed, "model.safetensors"), in(whole, "model.safetensors"));
}

static void assert_same_names_and_shapes(const char *got_path, const char *want_path) {
    TensorFiles got = open_tensors(got_path), want = open_tensors(want_path);
    assert_int_equal(got.count, want.count);
    for (const StoredTensor *tensor = want.tensors; tensor < want.tensors + want.count; tensor++) {
        const StoredTensor *namesake = tensor_find(&got, tensor->name);
        if (!namesake || !shapes_equal(namesake->shape, tensor->shape))
            fail_msg("%s is missing or misshapen", tensor->name);
    }
    tensor_files_close(&got);
    tensor_files_close(&want);
}

static void a_new_adapter_has_pefts_tensors_and_resumes_and_merges(void **state) {
    const char *fixture = *state;
    const char *flags = "--tuner_type lora --lora_rank 2 --lora_dropout 0.2 --learning_rate 0.01 --merge_lora "
                        "--save_strategy steps --save_steps 2";
    const char *whole = train_on(fixture, 2, flags);
    assert_same_names_and_shapes(whole, in(fixture, "lora"));
    assert_same_names_and_shapes(in(whole, "merged"), in(fixture, "model"));

    const json_t *adapted = evaluate(fixture, 1, string("--adapters %s", whole));
    assert_true(number(adapted, "eval_loss") < number(expected(fixture, "eval"), "eval_loss") - 0.3);
    assert_same_scores(evaluate(fixture, 1, string("--model_name_or_path %s/merged", whole)), adapted);

    const char *resumed = train_on(fixture, 2, string("%s --resume_from_checkpoint %s/checkpoint-2", flags, whole));
    assert_same_file(in(resumed, "adapter_model.safetensors"), in(whole, "adapter_model.safetensors"));
}

static void bf16_stays_near_fp32(void **state) {
    const char *fixture = *state, *output = train_on(fixture, 1, "--bf16 True --max_steps 1");
    assert_near(metric(output, 1, "loss"), number(expected(fixture, "eval"), "eval_loss"), 0.02);
    assert_near(worst_error(gradients_of(output), in(fixture, "grads.safetensors"), NULL), 0, 0.1);
}

/* The model knows the first two records by heart, their closing tokens included. */
static void generation_recites_and_stops(void **state) {
    const char *fixture = *state, *printed = fresh_path("answers.jsonl");
    run(0, "%s generate --model_name_or_path %s/model --val_dataset %s/train.jsonl --bf16 False --device cpu > %s",
        lockstep(1), fixture, fixture, printed);
    const json_t *answers = read_lines(printed);
    assert_int_equal(json_array_size(answers), 6);
    for (size_t i = 0; i < json_array_size(answers); i++) {
        const json_t *line = json_array_get(answers, i);
        assert_int_equal(json_equal(json_member(line, "answer"), json_member(line, "reference")), i < 2);
    }
}

static void image_flags_match_the_processor_and_are_saved(void **state) {
    const char *fixture = *state;
    json_t *variants = (json_t *)expected(fixture, "eval_with"), *want;
    assert_int_equal(json_object_size(variants), 3);
    const char *flags;
    json_object_foreach(variants, flags, want) {
        assert_same_scores(evaluate(fixture, 1, flags), want);
        /* The one step warms up at a rate of zero, so the saved weights are the fixture's. */
        const char *saved = train_on(fixture, 1, string("%s --max_steps 1", flags));
        assert_same_scores(evaluate(fixture, 1, string("--model_name_or_path %s", saved)), want);
    }
}

#define ON(family, fixture, test)                                                                                      \
    { .name = family ": " #test, .test_func = (test), .initial_state = (fixture) }
#define ON_ALL_BUT_QWEN3_5(test)                                                                                       \
    ON("Llama", LLAMA_FIXTURE, test), ON("SmolVLM", SMOLVLM_FIXTURE, test), ON("Gemma", GEMMA_FIXTURE, test),          \
        ON("Qwen3-VL", QWEN_VL_FIXTURE, test), ON("InternVL2.5", INTERNVL2_5_FIXTURE, test)
#define ON_EACH(test) ON_ALL_BUT_QWEN3_5(test), ON("Qwen3.5", QWEN3_5_FIXTURE, test)

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH(tokens_and_labels_are_the_references),
        ON_EACH(training_matches_transformers),
        ON_EACH(training_an_adapter_matches_peft),
        ON_EACH(evaluation_matches_both),
        ON_ALL_BUT_QWEN3_5(two_ranks_share_a_pack), /* it has one key head; test_sequence.c gives it more */
        ON_EACH(a_checkpoint_loads_as_a_model_and_resumes),
        ON_EACH(a_new_adapter_has_pefts_tensors_and_resumes_and_merges),
        ON_ALL_BUT_QWEN3_5(bf16_stays_near_fp32), /* test_qwen3_5.c has its own */
        ON_EACH(generation_recites_and_stops),
        ON("SmolVLM", SMOLVLM_FIXTURE, image_flags_match_the_processor_and_are_saved),
        ON("Qwen3-VL", QWEN_VL_FIXTURE, image_flags_match_the_processor_and_are_saved),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
