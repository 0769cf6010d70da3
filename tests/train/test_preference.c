/* Preference training: against trl, under every division of a step, and across checkpoints. */
#include <math.h>

#include "tests/support/training.h"

#define TEST(name) static void name(__attribute__((unused)) void **state)
#define MPO "--rlhf_type mpo"
#define PAIRS_OF(fixture) " --dataset " fixture "/pairs.jsonl "
#define PACKED(tokens) " --use_packed_ds True --per_device_train_batch_size 1 --max_packed_tokens " #tokens
#define SAVING " --save_strategy steps --save_steps 2 "

static const char *in(const char *folder, const char *name) { return string("%s/%s", folder, name); }

static const char *on_llama(const char *flags) {
    return train_on(LLAMA_FIXTURE, 1, string(PAIRS_OF(LLAMA_FIXTURE) "%s", flags));
}

static Process command_on_llama(int status, const char *command, const char *flags) {
    return run(status,
               "%s %s " LLAMA_FIXTURE
               "/flags.json --device cpu --per_device_train_batch_size 2 --output_dir %s" PAIRS_OF(LLAMA_FIXTURE) "%s",
               lockstep(1), command, fresh_path("out"), flags);
}

TEST(each_loss_matches_trl) {
    json_t *losses = json_member(read_json(FIXTURE "/pairs.json"), "llama"), *unused;
    assert_int_equal(json_object_size(losses), 7);
    const char *loss;
    json_object_foreach(losses, loss, unused) assert_pairs_match_trl("llama", loss, 1, "--chunk_rows 64");
}

/* The reference runs the tower for each conversation, and the adapter has gradients in it. */
TEST(each_family_matches_trl_with_one_pass_of_the_tower) {
    const char *families[] = {"smolvlm", "gemma3", "qwen3_vl"};
    for (int i = 0; i < COUNT_OF(families); i++) {
        assert_pairs_match_trl(families[i], MPO, 1, "--chunk_rows 40 --debug");
        assert_pairs_match_trl(families[i], MPO, 2,
                               "--sequence_parallel_size 2 --per_device_train_batch_size 2 "
                               "--gradient_accumulation_steps 3");
    }
    assert_pairs_match_trl("qwen3_5", MPO, 1, "");
}

/* With random draws, which the pass that finds the running mean must share. */
TEST(the_update_does_not_depend_on_the_division) {
    const char *flags = PAIRS_OF(QWEN_VL_FIXTURE) MPO " --tuner_type lora --adapters " QWEN_VL_FIXTURE "/lora "
                                                      "--loss_reduction square --warmup_steps 0 --max_steps 3";
    const char *dropping =
        PAIRS_OF(QWEN_VL_FIXTURE) MPO " --tuner_type lora --freeze_vit False --lora_dropout 0.3 "
                                      "--disable_dropout False --learning_rate 0.01 --warmup_steps 0 --max_steps 3";
    const struct {
        const char *flags;
        int ranks;
        const char *division;
    } cases[] = {{flags, 3, PACKED(1024) " --zero_stage 1"},
                 {dropping, 2,
                  "--per_device_train_batch_size 1 --gradient_accumulation_steps 3 --packs_per_gather 2 "
                  "--expert_parallel_size 2 --grad_checkpoint True"}};
    const char *names[] = {"loss", "grad_norm", "rewards/chosen", "rewards/margins", "nll_loss"};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *alone = train_on(QWEN_VL_FIXTURE, 1, cases[i].flags);
        const char *divided =
            train_on(QWEN_VL_FIXTURE, cases[i].ranks, string("%s %s", cases[i].flags, cases[i].division));
        assert_near(worst_error(gradients_of(divided), gradients_of(alone), NULL), 0, 2e-5);
        for (int k = 0; k < COUNT_OF(names); k++)
            assert_near(metric(divided, 3, names[k]), metric(alone, 3, names[k]),
                        1e-4 * fmax(1, metric(alone, 3, names[k])));
    }
}

TEST(the_reference_is_the_model_without_its_adapter_unless_named) {
    const char *plain = on_llama("--loss_type sigmoid,bco_pair --sigmoid_loss_weight 0.8 --bco_pair_loss_weight 0.2");
    assert_near(metric(plain, 1, "rewards/chosen"), 0, 0);
    assert_near(metric(plain, 1, "loss"), (0.8 + 2 * 0.2) * log(2), 1e-8);
    assert_near(metric(plain, 4, "rewards/accuracies"), 1, 0);

    const char *adapter = "--rlhf_type dpo --max_steps 1 --tuner_type lora --adapters " LLAMA_FIXTURE "/lora";
    assert_near(metric(on_llama(string("%s --ref_adapters " LLAMA_FIXTURE "/lora", adapter)), 1, "loss"), log(2), 1e-8);

    /* Against the trained model, the first one has the opposite rewards. */
    const char *printed = fresh_path("eval.json");
    command_on_llama(
        0, "eval",
        string("--rlhf_type dpo --model_name_or_path %s --ref_model " LLAMA_FIXTURE "/model > %s", plain, printed));
    double margin = json_number_value(json_member(read_json(printed), "rewards/margins"));
    assert_true(margin > 0.1);
    const char *back = on_llama(string("--rlhf_type dpo --max_steps 1 --ref_model %s", plain));
    assert_near(metric(back, 1, "rewards/margins"), -margin, 1e-5);
}

/* The checkpoint lies within the first epoch and within a window of the log. */
TEST(a_resumed_run_ends_with_the_same_bytes_and_needs_no_reference) {
    const char *flags = MPO SAVING "--per_device_train_batch_size 1 --max_steps 8 --logging_steps 3 "
                                   "--split_dataset_ratio 0.3 --metric_for_best_model eval_rewards/margins";
    const char *whole = on_llama(flags), *checkpoint = in(whole, "checkpoint-2");
    const char *resuming =
        string("%s --resume_from_checkpoint %s --model_name_or_path %s", flags, checkpoint, checkpoint);
    const char *resumed = on_llama(resuming);
    const char *files[] = {"model.safetensors", "checkpoint-8/state/reference.safetensors"};
    for (int i = 0; i < COUNT_OF(files); i++) assert_same_file(in(resumed, files[i]), in(whole, files[i]));
    assert_near(metric(resumed, 3, "rewards/margins"), metric(whole, 3, "rewards/margins"), 0);
    assert_contains(read_text(in(resumed, "train.log")), "Reference: its scores are in the checkpoint");
    assert_contains(read_text(in(whole, "evaluations.jsonl")), "\"rewards/accuracies\"");
    assert_contains(read_text(in(whole, "trainer_state.json")), "\"best_metric\"");
    run(0, "grep -q train/rewards/margins %s/runs/* && grep -q eval/rewards/margins %s/runs/*", whole, whole);
    assert_contains(run(0, "%s replay %s --step 6", lockstep(1), whole).out, "step 6: loss");
}

TEST(a_lengthened_run_scores_its_new_pairs_by_the_first_model) {
    const char *flags = MPO SAVING "--per_device_train_batch_size 1 --lr_scheduler_type constant";
    const char *whole = on_llama(string("%s --max_steps 7", flags));
    const char *checkpoint = in(on_llama(string("%s --max_steps 2", flags)), "checkpoint-2");
    const char *longer = string("%s --max_steps 7 --allow_changes True --resume_from_checkpoint %s", flags, checkpoint);
    assert_same_file(in(on_llama(longer), "model.safetensors"), in(whole, "model.safetensors"));
    assert_contains(command_on_llama(2, "train", string("%s --model_name_or_path %s", longer, checkpoint)).err,
                    "is not the reference that the run began with; give that as --ref_model");
}

TEST(a_skipped_step_adds_nothing_to_the_running_mean) {
    const char *output = on_llama(MPO " --save_strategy steps --save_steps 4 --fault nan:rank=0,at=training,step=3");
    assert_near(metric(output, 3, "skipped_updates"), 1, 0);
    const json_t *saved = json_member(read_json(in(output, "checkpoint-4/state/position.json")), "preference");
    assert_int_equal(json_integer_value(json_member(saved, "reward_steps")), 3);
    double sum = 0;
    for (int step = 1; step <= 4; step++) /* the log has twice the rewards */
        if (step != 3) sum += (metric(output, step, "rewards/chosen") + metric(output, step, "rewards/rejected")) / 4;
    assert_true(fabs(sum) > 1e-3);
    assert_near(strtod(json_member_string(saved, "reward_sum", ""), NULL), sum, 1e-6);
}

TEST(flags_that_would_be_misread_are_refused) {
    static const char *const cases[][2] = {
        {"", "add --rlhf_type dpo or a --loss_type"},
        {"--rpo_alpha 1", "--rpo_alpha acts only in preference training"},
        {"--rlhf_type kto", "give one of: none dpo mpo simpo orpo"},
        {"--loss_type ipo,sft", "ipo cannot be mixed"},
        {"--loss_type sigmoid sft --loss_weights 1", "one weight for each term"},
        {"--loss_type sigmoid --loss_weights x", "--loss_weights x"},
        {"--rlhf_type simpo --ref_model " LLAMA_FIXTURE "/model", "--ref_model acts only with a reference"},
        {MPO " --loss_scale default", "scores only the last answer"},
        {MPO " --ref_model " SMOLVLM_FIXTURE "/model", "it has another tokenizer"},
        {MPO " --ref_adapters " LLAMA_FIXTURE "/lora", "this run has no adapter"},
        {MPO " --ref_adapters " LLAMA_FIXTURE "/lora --tuner_type lora", "another rank or alpha"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_contains(command_on_llama(2, "train", cases[i][0]).err, cases[i][1]);
}

TEST(data_shows_both_answers_and_plan_counts_both_conversations) {
    const char *shown = command_on_llama(0, "data", MPO " --show 1").out;
    assert_contains(strstr(shown, "chosen, "), "No.<|eot_id|>");
    assert_contains(strstr(shown, "chosen, "), "[[Quite.<|eot_id|>]]\nrejected, ");
    assert_contains(strstr(shown, "rejected, "), "[[1234568, that's it");

    assert_contains(command_on_llama(0, "data", MPO " --packing True --max_length 150").out, "of 300 tokens");

    const char *runs[][2] = {{"internvl2_5-8b", "InternVL2_5-8B"}, {"internvl3_5-30b-a3b", "InternVL3_5-30B-A3B"}};
    const char *packs[] = {"at most 12288 tokens and 24 image tiles", "at most 32768 tokens and 64 image tiles"};
    for (int i = 0; i < COUNT_OF(runs); i++) {
        const char *out = run(0,
                              "%s plan configs/%s-mpo.json --model_name_or_path configs/models/%s --device cuda "
                              "--world_size 8 --global_batch_size 8",
                              lockstep(1), runs[i][0], runs[i][1])
                              .out;
        assert_contains(out, packs[i]);
        assert_contains(out, "It fits.");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_loss_matches_trl),
        cmocka_unit_test(each_family_matches_trl_with_one_pass_of_the_tower),
        cmocka_unit_test(the_update_does_not_depend_on_the_division),
        cmocka_unit_test(the_reference_is_the_model_without_its_adapter_unless_named),
        cmocka_unit_test(a_resumed_run_ends_with_the_same_bytes_and_needs_no_reference),
        cmocka_unit_test(a_lengthened_run_scores_its_new_pairs_by_the_first_model),
        cmocka_unit_test(a_skipped_step_adds_nothing_to_the_running_mean),
        cmocka_unit_test(flags_that_would_be_misread_are_refused),
        cmocka_unit_test(data_shows_both_answers_and_plan_counts_both_conversations),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
