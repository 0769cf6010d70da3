/* Looking at a run: evaluation, generate, replay, and numbers that are not finite. */
#include <math.h>

#include "data/data.h"
#include "tests/support/training.h"

static double expected_loss(int step) {
    const json_t *steps = json_member(read_json(FIXTURE "/expected.json"), "steps");
    return json_number_value(json_member(json_array_get(steps, step - 1), "loss"));
}

static double number_after(const char *text, const char *words) {
    assert_contains(text, words);
    return strtod(strstr(text, words) + strlen(words), NULL);
}

static void eval_gives_transformers_loss_on_any_ranks(void **state) {
    (void)state;
    for (int ranks = 1; ranks <= 4; ranks += 3) { /* four ranks take two steps, and two are idle in the second */
        Process eval =
            run(0, "%s eval " FIXTURE "/flags.json --device cpu --per_device_train_batch_size 1 --drop_path_rate 0.5",
                lockstep(ranks));
        assert_near(number_after(eval.out, "\"eval_loss\":"), expected_loss(1), 1e-5);
    }
}

/* The set is the training set, so the loss after a step is that of the next. */
static void evaluating_during_training_changes_nothing(void **state) {
    (void)state;
    const char *output = train_fixture(2, "--eval_meta_path " FIXTURE "/meta.json --eval_steps 3");
    assert_matches_fixture(output);
    const char *lines = read_text(string("%s/evaluations.jsonl", output));
    assert_near(number_after(lines, "{\"step\": 3, \"loss\":"), expected_loss(4), 1e-5);
    assert_true(number_after(lines, "{\"step\": 4, \"loss\":") < expected_loss(4));
}

static void a_held_out_share_is_not_trained_on(void **state) {
    (void)state;
    const char *flags = "--split_dataset_ratio 0.34", *output = train_fixture(2, flags);
    assert_near(metric(output, 1, "samples"), 4, 0);
    Process eval =
        run(0, "%s eval " FIXTURE "/flags.json --device cpu %s --model_name_or_path %s", lockstep(1), flags, output);
    assert_near(number_after(eval.out, "\"samples\":"), 2, 0);
    assert_near(number_after(eval.out, "\"eval_loss\":"),
                number_after(read_text(string("%s/evaluations.jsonl", output)), "{\"step\": 4, \"loss\":"), 1e-5);
}

static void generate_gives_transformers_tokens(void **state) {
    (void)state;
    Error err;
    Tokenizer *tokenizer = tokenizer_open(FIXTURE "/model", &err);
    assert_ok(tokenizer, err);
    const json_t *ids = json_member(json_member(read_json(FIXTURE "/expected.json"), "greedy"), "ids");
    Text want = {0};
    for (size_t i = 0; i < json_array_size(ids); i++)
        tokenizer_decode(tokenizer, (int32_t)json_integer_value(json_array_get(ids, i)), &want);
    text_printf(&want, "\n");
    Process answer = run(0,
                         "%s generate " FIXTURE "/flags.json --device cpu --image " FIXTURE "/images/stripes.png "
                         "--prompt 'What is this?' --max_new_tokens %zu",
                         lockstep(1), json_array_size(ids));
    assert_string_equal(answer.out, want.data);
    free(want.data);
    tokenizer_close(tokenizer);
}

static void generate_recites_what_was_learnt_from_each_picture(void **state) {
    (void)state;
    const char *output = train_fixture(1, "--max_steps 60 --learning_rate 0.01"),
               *prompts = fresh_path("prompts.jsonl");
    write_text(prompts, "{\"prompt\": \"What is this?\", \"image\": \"" FIXTURE "/images/rings.png\"}\n"
                        "{\"prompt\": \"Name three colours!\"}\n");
    assert_string_equal(run(0, "%s generate " FIXTURE "/flags.json --device cpu --model_name_or_path %s --prompts %s",
                            lockstep(1), output, prompts)
                            .out,
                        "\"Rings.\"\n\"Red, green and blue, in that order.\"\n");
}

static void replay_repeats_a_step_of_three_ranks_in_one_process(void **state) {
    (void)state;
    const char *output =
        train_fixture(3, "--per_device_train_batch_size 1 --drop_path_rate 0.5 --expert_parallel_size 3 "
                         "--max_steps 5 --save_strategy steps --save_steps 2");
    Process whole = run(0, "cd / && %s replay %s --step 4 --debug --device cpu", lockstep(1), output);
    assert_contains(whole.out, "after step 2");
    assert_near(number_after(whole.out, "step 4: loss"), metric(output, 4, "loss"), 1e-5);
    assert_near(number_after(strstr(whole.out, "step 4: loss"), "grad_norm"), metric(output, 4, "grad_norm"), 1e-4);
    for (int rank = 0; rank < 3; rank++) {
        const char *alone = run(0, "%s replay %s --step 4 --rank %d --device cpu", lockstep(1), output, rank).out;
        assert_contains(alone, "train.jsonl:");
        assert_contains(whole.out, strstr(alone, "train.jsonl:")); /* its one sample, with the same loss */
    }
    assert_contains(run(2, "%s replay %s --step 6", lockstep(1), output).err, "5 steps");
}

/* Every step has the same batch and rate, so four steps with one skipped are three steps. */
static void a_nonfinite_step_is_skipped_by_all_and_traced(void **state) {
    (void)state;
    const char *output = fresh_path("out"), *flags = "--lr_scheduler_type constant";
    Process job = run(0, "%s --fault nan:rank=1,at=training,step=2", fixture_command(2, output, flags));
    assert_contains(job.err, "step 2: the loss or the gradient is not finite on rank 1, in ");
    assert_contains(job.err, "train.jsonl:");
    assert_null(strstr(job.err, "rank 0"));
    assert_true(isnan(metric(output, 2, "loss")));
    assert_near(worst_error(output, train_fixture(2, string("%s --max_steps 3", flags)), FIXTURE "/model"), 0, 1e-3);
}

static void nonfinite_steps_in_a_row_stop_the_run_and_replay_names_the_unit(void **state) {
    (void)state;
    const char *model = random_model(SMALLEST, ""), *output = fresh_path("out");
    TensorFiles files = open_tensors(model);
    const StoredTensor *weight = tensor_find(&files, "language_model.model.layers.0.self_attn.o_proj.weight");
    run(0, "printf '\\377\\377\\377\\377' | dd of=%s bs=1 seek=%ld conv=notrunc", files.paths[0], weight->offset);
    tensor_files_close(&files);
    assert_contains(run(3, "%s --model_name_or_path %s", fixture_command(2, output, ""), model).err, "3 in a row");
    assert_false(path_exists(string("%s/model.safetensors", output)));
    assert_contains(run(3, "%s replay %s --step 1 --debug --device cpu", lockstep(1), output).err, "layer.0");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(eval_gives_transformers_loss_on_any_ranks),
        cmocka_unit_test(evaluating_during_training_changes_nothing),
        cmocka_unit_test(a_held_out_share_is_not_trained_on),
        cmocka_unit_test(generate_gives_transformers_tokens),
        cmocka_unit_test(generate_recites_what_was_learnt_from_each_picture),
        cmocka_unit_test(replay_repeats_a_step_of_three_ranks_in_one_process),
        cmocka_unit_test(a_nonfinite_step_is_skipped_by_all_and_traced),
        cmocka_unit_test(nonfinite_steps_in_a_row_stop_the_run_and_replay_names_the_unit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
