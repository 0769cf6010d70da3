/* `plan`, `data` and `train` agree beforehand, and `replay` agrees afterwards. */
#include "tests/support/training.h"
#include "train/output/folder.h"

static const char *const COMMANDS[] = {"plan", "data", "train"};

static Process run_command(int status, const char *command, const char *flags) {
    return run(status, "%s %s " FIXTURE "/flags.json --device cpu --index_cache none --output_dir %s %s", lockstep(1),
               command, fresh_path("out"), flags);
}

static void all_three_refuse_the_same_things(void **state) {
    (void)state;
    const char *dynamic = random_model(
        "{'model_type': 'qwen3', 'hidden_size': 8, 'num_hidden_layers': 1, 'num_attention_heads': 1, 'vocab_size': "
        "411, "
        "'intermediate_size': 8, 'max_position_embeddings': 4, 'rope_scaling': {'type': 'dynamic', 'factor': 2}}",
        "");
    const char *const cases[][2] = {
        {"--force_image_size 70", "multiple of 28"},
        {"--freeze_llm True --freeze_mlp True --freeze_backbone True", "every part of the model is frozen"},
        {"--tuner_type lora --target_modules nothing", "no module"},
        {"--freeze_backbone True --unfreeze_vit_layers 9", "none of the 2 vision layers"},
        {"--freeze_backbone True --unfreeze_vit_layers -1 --vision_select_layer -2", "none of the 1 vision layers"},
        {"--tuner_type lora --unfreeze_vit_layers -1", "layers that have adapters"},
        {"--val_dataset absent.jsonl", "the evaluation set"},
        {string("--model_name_or_path %s --meta_path %s", dynamic, text_records()), "dynamic RoPE"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        for (int c = 0; c < COUNT_OF(COMMANDS); c++)
            assert_contains(run_command(2, COMMANDS[c], cases[i][0]).err, cases[i][1]);
    const char *wide =
        random_model("{'model_type': 'qwen3', 'hidden_size': 8, 'num_hidden_layers': 1, 'head_dim': 258, "
                     "'num_attention_heads': 1, 'num_key_value_heads': 1, 'intermediate_size': 8, 'vocab_size': 411}",
                     "");
    const char *wide_heads = string("--model_name_or_path %s --meta_path %s --device cuda", wide, text_records());
    assert_contains(run_command(2, "plan", wide_heads).err, "take up to 256");
    assert_contains(run_command(2, "data", wide_heads).err, "take up to 256");
}

static const char *line_with(const char *text, const char *start) {
    assert_contains(text, start);
    const char *at = strstr(text, start);
    return string("%.*s", (int)strcspn(at, "\n"), at);
}

static void plan_sizes_the_job_by_its_data(void **state) {
    (void)state;
    const char *flags = "--use_packed_ds True --max_packed_tokens 4096 --max_steps 12 --gradient_accumulation_steps 1";
    const char *planned = run_command(0, "plan", flags).out, *trained = run_command(0, "train", flags).out;
    static const char *const lines[] = {"Data: ", "Length: ", "Warning: ", "Packs ", "Plan ", "Memory per rank: "};
    for (int i = 0; i < COUNT_OF(lines); i++)
        assert_string_equal(line_with(planned, lines[i]), line_with(trained, lines[i]));
    assert_contains(trained, "12 steps in all, or 12 epochs");
    assert_contains(trained, "give --max_steps 1\n");
    assert_null(strstr(run_command(0, "plan", "--max_steps 99").out, "Warning"));
    assert_contains(run_command(0, "plan", "--model_name_or_path configs/models/InternVL3_5-1B").out, "not read");
}

static float *values_of(const char *path, const char *name) {
    TensorFiles files = open_tensors(path);
    float *values = tensor_values(&files, tensor_find(&files, name));
    tensor_files_close(&files);
    return values;
}

static void layers_that_never_run_do_not_decay(void **state) {
    (void)state;
    const char *output = train_fixture(2, "--vision_select_layer -2 --learning_rate 0.05 --weight_decay 0.5");
    for (int layer = 0; layer < 2; layer++) {
        const char *name = string("vision_tower.encoder.layer.%d.mlp.fc1.weight", layer);
        float *before = values_of(FIXTURE "/model", name), *after = values_of(output, name);
        assert_int_equal(before[0] == after[0] && before[7] == after[7], layer == 1);
        free(before);
        free(after);
    }
}

static void a_flag_that_a_checkpoint_lacks_is_compared_as_its_default(void **state) {
    (void)state;
    json_t *then = json_pack("{sf}", "learning_rate", 0.5);
    json_t *now = json_pack("{sf sb}", "learning_rate", 0.5, "do_image_splitting", true);
    Text changes = {0};
    assert_true(identity_matches(then, now, &changes));
    json_object_set_new(now, "do_image_splitting", json_false());
    assert_false(identity_matches(then, now, &changes));
    assert_string_equal(changes.data, "--do_image_splitting was true and is now false");
    free(changes.data);
    json_decref(then);
    json_decref(now);
}

static Process replay(int status, const char *output, int step) {
    return run(status, "%s replay %s --step %d --device cpu", lockstep(1), output, step);
}

static void assert_replays(const char *output, int step) {
    assert_contains(replay(0, output, step).out, string("step %d: loss %.9g,", step, metric(output, step, "loss")));
}

static void replay_starts_where_the_run_did(void **state) {
    (void)state;
    const char *first = train_fixture(1, "--save_strategy steps --save_steps 2");
    const char *changed =
        string("--resume_from_checkpoint %s/checkpoint-2 --allow_changes True --learning_rate 0.01", first);
    const char *branch = train_fixture(1, changed);
    assert_replays(branch, 4);
    assert_contains(replay(2, branch, 2).err, "Replay step 3");
    run(0, "sed -i 's/\"start\"/\"other\"/' %s/run.json", branch); /* as the first release wrote it */
    assert_replays(branch, 3);

    run(0, "%s", fixture_command(1, first, "--save_strategy steps --save_steps 2 --max_steps 7 --allow_changes True"));
    const char *moved = fresh_path("moved");
    run(0, "mv %s %s", first, moved);
    assert_replays(moved, 6);
    run(0, "mv %s %s", moved, first);
    assert_contains(replay(2, first, 4).err, "Replay step 5");
    run(0, "sed -i 's/\"start\"/\"other\"/' %s/run.json && rm -r %s/checkpoint-[24]", first, first);
    assert_contains(replay(3, first, 4).err, "it is not that run");
    assert_contains(replay(2, branch, 3).err, "put it back");
}

static void replay_refuses_other_data_and_skips_what_the_run_skipped(void **state) {
    (void)state;
    const char *copy = fresh_path("fixture");
    run(0, "cp -r " LLAMA_FIXTURE " %s", copy);
    const char *output =
        train_on(LLAMA_FIXTURE, 1, string("--dataset %s/train.jsonl --fault nan:rank=0,at=training,step=2", copy));
    assert_replays(output, 4);
    run(0, "sed -i '$d' %s/train.jsonl", copy);
    assert_contains(replay(2, output, 1).err, "the data");

    output = train_on(LLAMA_FIXTURE, 1, string("--dataset %s/train.jsonl --save_strategy steps --save_steps 2", copy));
    run(0, "sed -i '2s/{/{\"id\": 2, /' %s/train.jsonl", copy);
    assert_contains(replay(2, output, 1).err, "train.jsonl:2 has changed");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(all_three_refuse_the_same_things),
        cmocka_unit_test(plan_sizes_the_job_by_its_data),
        cmocka_unit_test(layers_that_never_run_do_not_decay),
        cmocka_unit_test(a_flag_that_a_checkpoint_lacks_is_compared_as_its_default),
        cmocka_unit_test(replay_starts_where_the_run_did),
        cmocka_unit_test(replay_refuses_other_data_and_skips_what_the_run_skipped),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
