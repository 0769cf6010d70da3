/* Sequence parallelism, beyond what test_families.c holds every family to. */
#include "tests/train/scene.h"

#define TEST(name) static void name(__attribute__((unused)) void **state)
#define IN_PAIRS "--sequence_parallel_size 2 "
#define ONE_PACK "--per_device_train_batch_size 6 "

static void assert_same_step(const char *got, const char *want) {
    assert_near(worst_error(gradients_of(got), gradients_of(want), NULL), 0, 2e-5);
    const char *names[] = {"loss", "grad_norm", "tokens", "samples"};
    for (int i = 0; i < COUNT_OF(names); i++)
        assert_near(metric(got, 1, names[i]), metric(want, 1, names[i]), 1e-5 * metric(want, 1, names[i]));
}

TEST(it_composes_with_zero_and_expert_parallelism) {
    static const char *const layouts[] = {
        "--per_device_train_batch_size 3 --expert_parallel_size 4 --expert_slices 2 --grad_checkpoint False",
        ("--per_device_train_batch_size 1 --gradient_accumulation_steps 3 --packs_per_gather 2 --zero_stage 1 "
         "--recompute_layers 1 --chunk_rows 24 --debug"),
        /* The second group has no pack. */
        "--use_packed_ds True --per_device_train_batch_size 1 --max_packed_tokens 512 --ranks_per_node 2",
    };
    for (int i = 0; i < COUNT_OF(layouts); i++)
        assert_matches_fixture(train_fixture(4, string(IN_PAIRS "%s", layouts[i])));
}

/* Three query heads share each key-value head, so with 3 ranks the middle one needs both. */
TEST(any_divisor_of_the_query_heads_works) {
    const char *model =
        random_model("{'model_type': 'qwen3', 'hidden_size': 24, 'num_hidden_layers': 2, 'num_attention_heads': 6, "
                     "'num_key_value_heads': 2, 'head_dim': 10, 'intermediate_size': 20, 'vocab_size': 411, "
                     "'initializer_range': 0.2}",
                     "");
    const char *flags = string("--model_name_or_path %s --meta_path %s --max_steps 1 " ONE_PACK, model, text_records());
    const char *alone = train_fixture(1, flags);
    const int sizes[] = {2, 3, 6};
    for (int i = 0; i < COUNT_OF(sizes); i++)
        assert_same_step(train_fixture(sizes[i], string("%s --sequence_parallel_size %d", flags, sizes[i])), alone);
}

TEST(another_size_is_refused_with_those_that_work) {
    static const char *const cases[][2] = {
        {"Llama-3.2-3B --world_size 48 --sequence_parallel_size 16",
         "the model's 24 query heads; the sizes that work here are: 1, 2, 3, 4, 6, 8, 12, 24\n"},
        {"Qwen3.6-35B-A3B --world_size 96 --sequence_parallel_size 32",
         "DeltaNet's 16 key heads; the sizes that work here are: 1, 2, 4, 8, 16\n"},
        {"Qwen3.6-35B-A3B --world_size 12 --sequence_parallel_size 8",
         "the number of ranks (--world_size), which is 12; the sizes that work here are: 1, 2, 4\n"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_contains(run(2, "%s plan --model configs/models/%s", lockstep(1), cases[i][0]).err, cases[i][1]);
}

/* The fixture with the 35B's 16 query heads on 2 key-value heads, and enough heads of DeltaNet for 8 ranks. */
static const char *qwen3_5_with_many_heads(void) {
    const char *source = fresh_path("config"), *model = fresh_path("model");
    run(0,
        "cp -r " QWEN3_5_FIXTURE "/model %s && cd %s && rm model.safetensors && sed -Ei config.json "
        "-e '/\"num_attention_heads/s/2/16/; /num_key_value_heads/s/1/2/; /\"head_dim/s/256/32/' "
        "-e '/linear_num_key/s/1/8/; /linear_num_value/s/2/16/; /linear_.*_dim/s/128/16/; /initializer/s/0.02/0.2/'",
        source, source);
    run(0, "%s init --model_name_or_path %s --output_dir %s", lockstep(1), source, model);
    return model;
}

TEST(deltanet_and_gated_attention_divide_over_eight_ranks) {
    const char *flags = string("--model_name_or_path %s --max_steps 1 " ONE_PACK, qwen3_5_with_many_heads());
    const char *split = string("%s --sequence_parallel_size 8 --expert_parallel_size 4 --recompute_layers 2", flags);
    assert_same_step(train_on(QWEN3_5_FIXTURE, 8, split), train_on(QWEN3_5_FIXTURE, 1, flags));
}

#define JOB_9701                                                                                                       \
    "configs/qwen3_6-35b-a3b-lora.json --per_device_eval_batch_size 1 --eval_steps 100 --padding_free true "           \
    "--attn_impl flash_attn --split_dataset_ratio 0.5 "

TEST(the_job_of_ms_swift_9701_fits_and_trains) {
    json_t *plan = plan_json(JOB_9701 "--model configs/models/Qwen3.6-35B-A3B --device cuda --world_size 8 "
                                      "--memory_limit 32GiB");
    assert_true(json_is_true(json_member(plan, "fits")));

    const char *output = fresh_path("out");
    Process job = run(0,
                      "%s train " JOB_9701 "--model %s --dataset " QWEN3_5_FIXTURE "/train.jsonl --device cpu "
                      "--num_train_epochs 4 --learning_rate 0.01 --output_dir %s",
                      lockstep(8), qwen3_5_with_many_heads(), output);
    assert_contains(job.out, "per group of 8 ranks");
    assert_true(metric(output, 4, "loss") < metric(output, 2, "loss") - 0.1);
}

TEST(data_needs_no_number_of_ranks) {
    const char *command = string("%s data " FIXTURE "/flags.json --index_cache none " IN_PAIRS, lockstep(1));
    assert_contains(run(0, "%s", command).out, "at --world_size 2,");
    assert_contains(run(0, "%s --expert_parallel_size 4", command).out, "at --world_size 4,");
    assert_contains(run(2, "%s --world_size 3", command).err, "which is 3");
}

TEST(evaluation_counts_each_sample_once) {
    const char *printed = fresh_path("eval.json");
    run(0, "%s eval " QWEN_VL_FIXTURE "/flags.json --device cpu --per_device_train_batch_size 2 " IN_PAIRS "> %s",
        lockstep(4), printed);
    const json_t *got = read_json(printed), *want = json_member(read_json(QWEN_VL_FIXTURE "/expected.json"), "eval");
    const char *names[] = {"eval_loss", "token_acc", "exact_match"};
    for (int i = 0; i < COUNT_OF(names); i++)
        assert_near(json_number_value(json_member(got, names[i])), json_real_value(json_member(want, names[i])), 1e-5);
}

TEST(random_draws_and_the_balance_loss_are_the_whole_packs) {
    const char *flags = ONE_PACK "--max_steps 1 --drop_path_rate 0.5 --router_aux_loss_coef 0.5 --tuner_type lora "
                                 "--freeze_vit False --freeze_aligner False --lora_dropout 0.3";
    const char *alone = train_fixture(1, flags), *split = train_fixture(2, string(IN_PAIRS "%s", flags));
    assert_same_step(split, alone);
    assert_near(metric(split, 1, "expert_load"), metric(alone, 1, "expert_load"), 1e-6);
}

TEST(keeping_attentions_output_changes_no_bit) {
    const char *flags = IN_PAIRS ONE_PACK "--max_steps 1";
    const char *plan = string(FIXTURE "/flags.json --device cpu --world_size 2 %s", flags);
    json_int_t least =
        json_integer_value(json_member(plan_json(string("%s --grad_checkpoint True", plan)), "bytes_per_rank"));
    json_int_t limit = least;
    while (!json_integer_value(
        json_member(plan_json(string("%s --memory_limit %lld", plan, limit)), "kept_attention_layers")))
        limit += 16 << 10;
    assert_same_file(gradients_of(train_fixture(2, string("%s --memory_limit %lld", flags, limit))),
                     gradients_of(train_fixture(2, string("%s --memory_limit %lld", flags, least))));
}

TEST(a_checkpoint_resumes_under_another_size_and_replays) {
    const char *whole = train_fixture(2, IN_PAIRS ONE_PACK "--save_strategy steps --save_steps 2");
    const char *resumed = train_fixture(2, string("--resume_from_checkpoint %s/checkpoint-2", whole));
    assert_near(metric(resumed, 4, "loss"), metric(whole, 4, "loss"), 1e-5);
    assert_near(worst_error(resumed, FIXTURE "/final.safetensors", FIXTURE "/model"), 0, 1e-3);
    run(0, "%s replay %s --step 3", lockstep(1), whole);
    run(0, "%s replay %s --step 3 --rank 1", lockstep(1), whole);
}

/* Each rank has its own copy of the pictures, as the nodes of a cluster may. Some copies of one are damaged. */
static Process train_with_damage_on(const char *ranks, const char *output) {
    const char *scene = new_scene();
    run_in(scene, 0,
           "for rank in 0 1; do mkdir $rank && cp -rp images $rank; done && "
           "for rank in %s; do dd if=/dev/zero of=$rank/images/checks.png bs=1 seek=60 count=100 conv=notrunc; done && "
           "touch -r meta.json ?/images/*",
           ranks);
    write_text(string("%s/meta.json", scene),
               "{\"all\": {\"root\": \"/proc/self/cwd/images\", \"annotation\": \"train.jsonl\", \"repeat_time\": 1}}");
    return run_in(
        scene, 0,
        "%s sh -c 'cd $OMPI_COMM_WORLD_RANK && exec %s train %s/flags.json --model_name_or_path %s/model "
        "--device cpu --index_cache none --output_dir %s --max_bad_samples 1 --save_strategy no "
        "--max_steps 2 --per_device_train_batch_size 3 --eval_meta_path %s/meta.json --eval_strategy epoch " IN_PAIRS
        "'",
        launcher(2), built("lockstep"), scene, scene, output, scene);
}

TEST(a_picture_that_fails_on_one_member_costs_the_update) {
    const char *output = fresh_path("out");
    Process job = train_with_damage_on("1", output);
    assert_contains(job.err, "checks.png");
    assert_contains(job.err, "did not all load the same samples, so all ranks skipped the update");
    assert_near(metric(output, 1, "skipped_updates") + metric(output, 2, "skipped_updates"), 1, 0);
    assert_contains(job.err, "the evaluation leaves out its batch");

    output = fresh_path("out");
    job = train_with_damage_on("0 1", output);
    assert_null(strstr(job.err, "the same samples"));
    assert_near(metric(output, 1, "samples") + metric(output, 2, "samples"), 5, 0);
}

TEST(a_group_names_a_sample_that_is_not_finite_once) {
    const char *flags = IN_PAIRS ONE_PACK "--max_steps 2 --fault nan:rank=1,at=gather.1,step=2";
    assert_contains(run(0, "%s", fixture_command(2, fresh_path("out"), flags)).err, "not finite on ranks 0 to 1, in ");
}

#define LONG_SAMPLES                                                                                                   \
    "--model configs/models/Llama-3.1-8B --device cuda --world_size 8 --bf16 True --tuner_type full "                  \
    "--max_length 131072 --per_device_train_batch_size 1 --gradient_accumulation_steps 1 "

static double planned_activations(int size) {
    json_t *plan = plan_json(string(LONG_SAMPLES "--grad_checkpoint True --sequence_parallel_size %d", size));
    return json_number_value(json_member(json_member(plan, "bytes_by_purpose"), "activations"));
}

TEST(plan_divides_the_activations_and_offers_it) {
    double whole = planned_activations(1);
    assert_true(whole > 1e10);
    for (int size = 2; size <= 8; size *= 2) assert_near(planned_activations(size), whole / size, 0.02 * whole / size);
    assert_contains(run(0, "%s plan " LONG_SAMPLES "--memory_limit 48GiB", lockstep(1)).out,
                    "\n  --sequence_parallel_size 2 (");
    assert_contains(run(0, "%s plan " LONG_SAMPLES "--memory_limit 48GiB --world_size 1", lockstep(1)).out,
                    "\n  8 ranks and --sequence_parallel_size 2 (");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_composes_with_zero_and_expert_parallelism),
        cmocka_unit_test(any_divisor_of_the_query_heads_works),
        cmocka_unit_test(another_size_is_refused_with_those_that_work),
        cmocka_unit_test(deltanet_and_gated_attention_divide_over_eight_ranks),
        cmocka_unit_test(the_job_of_ms_swift_9701_fits_and_trains),
        cmocka_unit_test(data_needs_no_number_of_ranks),
        cmocka_unit_test(evaluation_counts_each_sample_once),
        cmocka_unit_test(random_draws_and_the_balance_loss_are_the_whole_packs),
        cmocka_unit_test(keeping_attentions_output_changes_no_bit),
        cmocka_unit_test(a_checkpoint_resumes_under_another_size_and_replays),
        cmocka_unit_test(a_picture_that_fails_on_one_member_costs_the_update),
        cmocka_unit_test(a_group_names_a_sample_that_is_not_finite_once),
        cmocka_unit_test(plan_divides_the_activations_and_offers_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
