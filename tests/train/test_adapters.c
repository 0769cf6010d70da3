/* LoRA: adapters saved, resumed and merged. tests/model/test_gradients.c has their gradients. */
#include "tests/support/training.h"

#define EVERYWHERE "--tuner_type lora --freeze_vit False --freeze_aligner False --learning_rate 0.01 --warmup_steps 0"

static double evaluated(const char *flags) {
    const char *printed = fresh_path("eval.json");
    run(0, "%s eval " FIXTURE "/flags.json --device cpu %s > %s", lockstep(1), flags, printed);
    return json_number_value(json_member(read_json(printed), "eval_loss"));
}

static int count_tensors(const char *path, const char *part) {
    TensorFiles files = open_tensors(path);
    int count = 0;
    for (int64_t i = 0; i < files.count; i++) count += strstr(files.tensors[i].name, part) != NULL;
    tensor_files_close(&files);
    return count;
}

static void a_new_adapter_changes_nothing_and_a_merged_one_gives_its_loss(void **state) {
    (void)state;
    const char *output = train_fixture(2, EVERYWHERE " --merge_lora"), *merged = fresh_path("merged");
    double base = evaluated(""), adapted = evaluated(string("--adapters %s", output));
    assert_near(metric(output, 1, "loss"), base, 1e-5);
    assert_true(adapted < base - 1);
    assert_int_equal(count_tensors(output, ".experts."), 2 * 6 * 3 * 2); /* layers, experts, projections, A and B */
    assert_near(evaluated(string("--model_name_or_path %s/merged", output)), adapted, 2e-5);
    run(0, "%s merge --model_name_or_path " FIXTURE "/model --adapters %s --bf16 False --output_dir %s", lockstep(1),
        output, merged);
    assert_same_file(string("%s/model.safetensors", merged), string("%s/merged/model.safetensors", output));
}

static void merging_keeps_the_models_tiling(void **state) {
    (void)state;
    const char *base = train_fixture(1, string("--model_name_or_path %s --max_steps 1", random_model(SMALLEST, "")));
    const char *adapter = train_fixture(1, string("--model_name_or_path %s --use_llm_lora 2", base)),
               *merged = fresh_path("merged");
    run(0, "%s merge --model_name_or_path %s --adapters %s --output_dir %s", lockstep(1), base, adapter, merged);
    assert_true(json_equal(read_json(string("%s/config.json", merged)), read_json(string("%s/config.json", base))));
}

static void an_adapter_is_used_with_the_pictures_that_it_was_trained_on(void **state) {
    (void)state;
    const char *output = train_fixture(1, "--use_llm_lora 4 --vision_select_layer -2 --bf16 --merge_lora"),
               *merged = fresh_path("merged");
    const char *bare = string("--model_name_or_path " FIXTURE "/model --adapters %s", output);
    run(0, "%s merge %s --output_dir %s && diff -r %s %s/merged", lockstep(1), bare, merged, merged, output);
    Process told = run(0, "%s eval " FIXTURE "/flags.json %s --vision_select_layer -2 --device cpu", lockstep(1), bare);
    Process untold =
        run(0, "%s eval %s --meta_path " FIXTURE "/meta.json --loss_reduction square --device cpu", lockstep(1), bare);
    assert_string_equal(untold.out, told.out);
}

static void what_peft_cannot_load_is_announced(void **state) {
    (void)state;
    const char *cases[][2] = {
        {"--tuner_type lora", "holds experts"},
        {"--use_backbone_lora 2", "holds experts"},
        {string("--use_backbone_lora 2 --model_name_or_path %s", random_model(QWEN3_TIED, "")), "holds a tied table"}};
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_contains(run(0, "%s --max_steps 1", fixture_command(1, fresh_path("out"), cases[i][0])).out,
                        cases[i][1]);
}

static void internvls_flags_train_the_projector_beside_the_adapters(void **state) {
    (void)state;
    const char *flags = "--use_llm_lora 4 --use_backbone_lora 2 --freeze_llm --freeze_backbone --lora_dropout 0 "
                        "--lr_scheduler_type constant";
    const char *longer = train_fixture(1, flags), *output = train_fixture(2, string("%s --max_steps 3", flags));
    assert_int_equal(count_tensors(output, ".experts."), 0);
    assert_int_equal(count_tensors(output, "projector"), 6);
    assert_int_equal(count_tensors(output, ""), count_tensors(output, "lora_") + 6);
    assert_contains(read_text(string("%s/adapter_config.json", output)), "multi_modal_projector");
    assert_near(evaluated(string("--adapters %s", output)), metric(longer, 4, "loss"), 2e-5);
}

static void an_adapter_resumes_exactly_and_holds_state_only_for_itself(void **state) {
    (void)state;
    const char *flags = EVERYWHERE " --bf16 True --save_strategy steps --save_steps 2",
               *whole = train_fixture(2, flags);
    const char *resumed = train_fixture(2, string("%s --resume_from_checkpoint %s/checkpoint-2", flags, whole));
    assert_same_file(string("%s/adapter_model.safetensors", resumed), string("%s/adapter_model.safetensors", whole));
    const char *masters = string("%s/checkpoint-2/state/master.safetensors", whole);
    assert_int_equal(count_tensors(masters, ""), count_tensors(whole, "lora_"));
}

static void adapters_that_cannot_be_honoured_are_refused(void **state) {
    (void)state;
    const char *adapter = train_fixture(1, "--use_llm_lora 2 --freeze_backbone --max_steps 1");
    const char *command = fixture_command(1, fresh_path("out"), string("--adapters %s", adapter));
    assert_contains(run(2, "%s --model_name_or_path %s", command, random_model(SMALLEST, "")).err, "lora_");
    assert_contains(run(2, "%s --use_backbone_lora 2", command).err, "--use_backbone_lora");
    run(0, "sed -i 's/\"bias\"/\"use_dora\": true, &/' %s/adapter_config.json", adapter);
    assert_contains(run(2, "%s", command).err, "use_dora");
    assert_contains(
        run(2, "%s", fixture_command(1, fresh_path("out"), "--tuner_type lora --target_modules q_proj v_porj")).err,
        "v_porj");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_new_adapter_changes_nothing_and_a_merged_one_gives_its_loss),
        cmocka_unit_test(merging_keeps_the_models_tiling),
        cmocka_unit_test(an_adapter_is_used_with_the_pictures_that_it_was_trained_on),
        cmocka_unit_test(what_peft_cannot_load_is_announced),
        cmocka_unit_test(internvls_flags_train_the_projector_beside_the_adapters),
        cmocka_unit_test(an_adapter_resumes_exactly_and_holds_state_only_for_itself),
        cmocka_unit_test(adapters_that_cannot_be_honoured_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
