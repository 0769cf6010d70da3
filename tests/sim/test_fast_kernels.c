/* The choice between the libraries' fast kernels and the portable ones, on the simulated device. */
#include "tests/support/training.h"

#define TEST(name) static void name(__attribute__((unused)) void **state)
#define ALL_OFF "--fast_experts off --fast_attention off --fast_attention_backward off"

static const struct {
    const char *title, *flag, *library, *alone, *calls; /* `alone` turns the others off */
} kinds[] = {
    {"Experts", "fast_experts", "cuBLASLt 13.11.0", ALL_OFF " --fast_experts auto", "grouped_products"},
    {"Attention", "fast_attention", "cuDNN 9.29.0", ALL_OFF " --fast_attention auto", "cudnn_forwards"},
    {"Attention's backward", "fast_attention_backward", "cuDNN 9.29.0", ALL_OFF " --fast_attention_backward auto",
     "cudnn_backwards"},
};

/* One layer, and two samples of about 20 tokens. */
static const char *job(void) {
    static const char *flags;
    if (flags) return flags;
    const char *model = random_model(
        "{'model_type': 'qwen3_moe', 'hidden_size': 64, 'num_hidden_layers': 1, 'num_attention_heads': 2, "
        "'num_key_value_heads': 1, 'head_dim': 64, 'intermediate_size': 8, 'vocab_size': 411, 'num_experts': 9, "
        "'num_experts_per_tok': 2, 'moe_intermediate_size': 64, 'initializer_range': 0.2}",
        "");
    flags = string("--device cuda --bf16 True --model_name_or_path %s --dataset %s --per_device_train_batch_size 1 "
                   "--max_steps 2 --save_steps 1 --max_seq_length 64 --learning_rate 0.01 --report_to none "
                   "--logging_steps 1",
                   model, two_short_records());
    return flags;
}

static Process train(int status, const char *settings, int ranks, const char *output, const char *flags) {
    return run(status, "%s %s train %s --output_dir %s %s", settings, lockstep(ranks), job(), output, flags);
}

static const char *plan_hash_in(const char *said) { return string("%.21s", strstr(said, "Plan ")); }

static void assert_same_weights(const char *a, const char *b) {
    assert_same_file(string("%s/model.safetensors", a), string("%s/model.safetensors", b));
}

static const char *portable_run(void) {
    static const char *output;
    if (output) return output;
    output = fresh_path("out");
    const char *said = train(0, "", 1, output, ALL_OFF).out;
    for (int k = 0; k < COUNT_OF(kinds); k++)
        assert_contains(said, string("%s: the portable kernel, because --%s is off\n", kinds[k].title, kinds[k].flag));
    return output;
}

static long calls_in(Process run, int kind) {
    const char *count = strstr(run.err, string(" %s=", kinds[kind].calls));
    return count ? strtol(strchr(count, '=') + 1, NULL, 10) : 0;
}

/* A step has 6 grouped products, and one call of attention each way. */
TEST(each_is_used_in_every_step_and_trains_as_the_portable_one_does) {
    const char *portable = portable_run(), *hash = "";
    for (int k = 0; k < COUNT_OF(kinds); k++) {
        const char *fast = fresh_path("out"), *shorter = string("%s --max_steps 1", kinds[k].alone);
        Process two = train(0, "LOCKSTEP_SIM_COUNTS=1", 1, fast, kinds[k].alone);
        Process one = train(0, "LOCKSTEP_SIM_COUNTS=1", 1, fresh_path("out"), shorter);
        assert_contains(two.out, string("%s: %s, which passed its trial at ", kinds[k].title, kinds[k].library));
        for (int counted = 0; counted < COUNT_OF(kinds); counted++)
            assert_int_equal(calls_in(two, counted) - calls_in(one, counted), counted != k ? 0 : k == 0 ? 6 : 1);
        assert_string_not_equal(plan_hash_in(two.out), hash);
        hash = plan_hash_in(two.out);
        double loss = metric(portable, 1, "loss"), norm = metric(portable, 1, "grad_norm");
        assert_near(metric(fast, 1, "loss"), loss, 5e-3 * loss);
        assert_near(metric(fast, 1, "grad_norm"), norm, 2e-2 * norm);
    }
}

static const char *assert_falls_back(const char *settings, const char *flags, const char *reason) {
    const char *output = fresh_path("out"), *said = train(0, settings, 1, output, flags).out;
    assert_contains(said, reason);
    assert_same_weights(output, portable_run());
    return said;
}

TEST(another_gpu_or_an_old_library_leaves_the_portable_kernels) {
    assert_falls_back("LOCKSTEP_SIM_MAJOR=8", "", "is not of the Hopper architecture");
    const char *said = assert_falls_back("LOCKSTEP_SIM_CUBLAS=130700 LOCKSTEP_SIM_CUDNN=0", "", "has no cuDNN");
    assert_contains(said, "cuBLASLt 13.7.0 is older than 13.8.0 (`make hopper`");
    assert_falls_back("LOCKSTEP_SIM_CUDNN=92400", "--fast_experts off", "cuDNN 9.24.0 is older than 9.25.0");
}

/* The stand-in splits a depth in two, and ends the job if that leaves whole stages and something over. */
TEST(an_old_cublas_is_kept_from_splitting_a_sum_wrongly) {
    const char *flags = ALL_OFF " --max_steps 1 --tuner_type lora --lora_rank 17";
    const char *old = fresh_path("out"), *sound = fresh_path("out");
    train(0, "LOCKSTEP_SIM_CUBLAS=130100", 1, old, flags);
    train(0, "", 1, sound, flags);
    assert_same_file(string("%s/adapter_model.safetensors", old), string("%s/adapter_model.safetensors", sound));
}

TEST(a_refusal_leaves_the_portable_kernel) {
    for (int k = 0; k < COUNT_OF(kinds); k++) {
        const char *plan = k == 0 ? "cuBLASLt has no grouped product" : "cuDNN has no plan for heads of 64: No valid";
        assert_falls_back("LOCKSTEP_SIM_FAULT=refused_plan:1", kinds[k].alone, plan);
        assert_falls_back("LOCKSTEP_SIM_FAULT=refused_call:2", kinds[k].alone,
                          k == 0 ? "not supported" : "NOT_SUPPORTED");
    }
    assert_falls_back("LOCKSTEP_SIM_FAULT=large_workspace:1", kinds[2].alone, "cuDNN asks for a workspace of");
}

/* A trial's run makes three grouped products, or one call of attention. */
TEST(wrong_numbers_and_varying_bits_are_caught) {
    for (int k = 0; k < COUNT_OF(kinds); k++) {
        for (int run = 0; run < 3; run++) {
            const char *fault = string("LOCKSTEP_SIM_FAULT=wrong_result:%d", k == 0 ? 4 * run + 1 : run + 1);
            const char *said =
                assert_falls_back(fault, kinds[k].alone, run ? "the run before" : "the portable kernel's");
            assert_contains(said, string("Warning: %s: the portable kernel, because %s failed its trial",
                                         kinds[k].title, kinds[k].library));
        }
    }
}

TEST(a_wrong_number_on_one_rank_makes_all_take_the_portable_kernel) {
    const char *spoilt = fresh_path("out"), *off = fresh_path("out");
    const char *said = train(0, "LOCKSTEP_SIM_FAULT=wrong_result:1:1", 2, spoilt, "").out;
    assert_contains(said, "Warning: Experts: the portable kernel, because cuBLASLt 13.11.0 failed its trial: rank 1");
    assert_contains(said, "Attention: cuDNN");
    assert_string_equal(plan_hash_in(said), plan_hash_in(train(0, "", 2, off, "--fast_experts off").out));
    assert_same_weights(spoilt, off);
}

TEST(a_fault_or_a_stall_in_a_trial_names_the_flag) {
    assert_contains(train(2, "LOCKSTEP_SIM_FAULT=bad_kernel:7", 1, fresh_path("out"), "").err,
                    "illegal memory access was encountered. `--fast_experts off` does without it");
    assert_contains(train(3, "LOCKSTEP_SIM_FAULT=hung_kernel:7", 1, fresh_path("out"), "--stall_timeout 1").err,
                    "fast_experts");
}

TEST(a_resumed_run_keeps_its_kernels_unless_it_is_told_otherwise) {
    const char *whole = fresh_path("out"), *resumed = fresh_path("out");
    train(0, "", 1, whole, "--fast_attention off");
    const char *from = string("--resume_from_checkpoint %s/checkpoint-1", whole);
    const char *said = train(0, "", 1, resumed, from).out;
    assert_contains(said, "Experts: cuBLASLt");
    assert_contains(said, "Attention: the portable kernel, because the run began with it (--fast_attention on");
    assert_same_weights(whole, resumed);
    said = train(0, "LOCKSTEP_SIM_CUBLAS=130800", 1, fresh_path("out"), string("%s --fast_attention on", from)).out;
    assert_contains(said, "Attention: cuDNN");
    assert_contains(said, "The run began with cuBLASLt 13.11.0, which may round differently");
}

int main(void) {
    setenv("LOCKSTEP_BUILD", built("sim"), 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_is_used_in_every_step_and_trains_as_the_portable_one_does),
        cmocka_unit_test(another_gpu_or_an_old_library_leaves_the_portable_kernels),
        cmocka_unit_test(an_old_cublas_is_kept_from_splitting_a_sum_wrongly),
        cmocka_unit_test(a_refusal_leaves_the_portable_kernel),
        cmocka_unit_test(wrong_numbers_and_varying_bits_are_caught),
        cmocka_unit_test(a_wrong_number_on_one_rank_makes_all_take_the_portable_kernel),
        cmocka_unit_test(a_fault_or_a_stall_in_a_trial_names_the_flag),
        cmocka_unit_test(a_resumed_run_keeps_its_kernels_unless_it_is_told_otherwise),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
