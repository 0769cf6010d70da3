/* The whole trainer on the simulated device. The program under test is sim/lockstep. */
#include "dist/launch/socket.h"
#include "tests/support/training.h"

#include <stdio.h>

#include "base/text.h"

#define TEST(name) static void name(__attribute__((unused)) void **state)
#define ON_GPU "--device cuda --chunk_rows 256 "

/* The simulator's settings, which the programs that a test starts inherit. */
static void simulate(const char *order, const char *fault) {
    setenv("LOCKSTEP_SIM_ORDER", order, 1);
    setenv("LOCKSTEP_SIM_FAULT", fault, 1);
}

static void assert_trains_the_fixture(const char *order, int ranks, const char *flags) {
    simulate(order, "");
    assert_matches_fixture(train_fixture(ranks, string(ON_GPU "%s", flags)));
}

TEST(one_rank_matches_transformers) { assert_trains_the_fixture("hct", 1, ""); }
TEST(two_ranks_do) { assert_trains_the_fixture("htc", 2, "--grad_checkpoint True"); }
TEST(expert_parallel_ranks_do) { assert_trains_the_fixture("tch", 2, "--expert_parallel_size 2 --expert_slices 3"); }
TEST(sequence_parallel_ranks_do) {
    assert_trains_the_fixture("thc", 2, "--sequence_parallel_size 2 --per_device_train_batch_size 6 --offload all");
}
TEST(offloaded_state_does) { assert_trains_the_fixture("cht", 2, "--offload all"); }
TEST(experts_by_cublas_do) { assert_trains_the_fixture("thc", 1, "--experts_by_cublas True"); }

/* In full on one rank, and with LoRA on two. */
static void assert_trains_the_family(const char *fixture) {
    const char *adapter = string("%s/lora", fixture);
    simulate("hct", "");
    assert_matches(train_on(fixture, 1, ON_GPU), fixture, string("%s/model", fixture));
    simulate("thc", "");
    assert_matches(
        train_on(fixture, 2, string(ON_GPU "--tuner_type lora --adapters %s --grad_checkpoint True", adapter)), adapter,
        adapter);
}

TEST(llama_matches_transformers_and_peft) { assert_trains_the_family(LLAMA_FIXTURE); }
TEST(smolvlm_matches_transformers_and_peft) { assert_trains_the_family(SMOLVLM_FIXTURE); }
TEST(gemma_matches_transformers_and_peft) { assert_trains_the_family(GEMMA_FIXTURE); }
TEST(qwen_vl_matches_transformers_and_peft) { assert_trains_the_family(QWEN_VL_FIXTURE); }
TEST(qwen3_5_matches_transformers_and_peft) { assert_trains_the_family(QWEN3_5_FIXTURE); }

TEST(preference_pairs_match_trl) {
    simulate("thc", "");
    assert_pairs_match_trl("smolvlm", "--rlhf_type mpo", 2,
                           ON_GPU "--sequence_parallel_size 2 --gradient_accumulation_steps 2");
}

/* This bound only shows that the parts are joined. test_units.c has the tight ones. */
TEST(bf16_follows_the_cpu) {
    simulate("cth", "");
    const char *got = train_fixture(2, ON_GPU "--bf16 True --chunk_rows 128"), *want = train_fixture(1, "--bf16 True");
    for (int step = 1; step <= 4; step++)
        assert_near(metric(got, step, "loss"), metric(want, step, "loss"), 5e-3 * metric(want, step, "loss"));
}

/* The rest needs many runs, so it uses a smaller job: two layers of experts, and one short sample a rank.
 * A layer's experts are larger than the token table, with which they share slots, so any mix-up of the two shows. */
static const char *small_job(void) {
    static const char *flags;
    if (flags) return flags;
    const char *model = random_model(
        "{'model_type': 'qwen3_moe', 'hidden_size': 16, 'num_hidden_layers': 2, 'num_attention_heads': 1, "
        "'num_key_value_heads': 1, 'head_dim': 64, 'intermediate_size': 8, 'vocab_size': 411, 'num_experts': 2, "
        "'num_experts_per_tok': 2, 'moe_intermediate_size': 72, 'initializer_range': 0.2}",
        "");
    flags = string(ON_GPU "--model_name_or_path %s --dataset %s --per_device_train_batch_size 1 --max_steps 2 "
                          "--max_seq_length 64 --lr_scheduler_type constant --learning_rate 0.01 "
                          "--grad_checkpoint True --save_strategy no --report_to none --logging_steps 1",
                   model, two_short_records());
    return flags;
}

static const char *small_command(int ranks, const char *output, const char *flags) {
    return string("%s train %s --output_dir %s %s", lockstep(ranks), small_job(), output, flags);
}

typedef struct {
    bool transfer, is_stage;
    int after; /* the operation that it waits for, or -1 */
    const char *line;
} Listed;

/* The operations of a step, up to the host's wait, as `plan --list` prints them. */
static int list_plan(int ranks, const char *flags, Listed ops[256]) {
    char *rest = (char *)run(0, "%s plan %s --world_size %d --list True", lockstep(1), flags, ranks).out;
    for (int n = 0;; n++) {
        const char *line = strsep(&rest, "\n"), *after = strstr(line, "; after ");
        if (strstr(line, "await device")) return n;
        assert_true(n < 256);
        ops[n] = (Listed){.transfer = strstr(line, " transfer "),
                          .is_stage = strstr(line, "ward ") && !strstr(line, "put, pack"),
                          .after = after ? atoi(after + strlen("; after ")) : -1,
                          .line = line};
    }
}

/* Loses each wait of step 2 in turn, while the stream that should have waited has priority. */
static void assert_each_lost_wait_is_caught(int ranks, const char *flags) {
#ifdef __SANITIZE_ADDRESS__
    skip(); /* slow, and the sanitizers have nothing to say of a bug that is planted */
#endif
    Listed ops[256];
    int n_ops = list_plan(ranks, string("%s %s", small_job(), flags), ops), nth = 0, lost = 0, missed = 0;
    for (int i = 0; i < n_ops; i++) nth += ops[i].after >= 0; /* those of step 1 */
    const char *sound = fresh_path("out"), *control = fresh_path("out");
    simulate("hct", "");
    run(0, "%s", small_command(ranks, sound, flags));
    simulate("htc", "");
    run(0, "%s", small_command(ranks, control, flags));
    assert_true(worst_error(control, sound, NULL) == 0);
    for (const Listed *op = ops; op < ops + n_ops; op++) {
        if (op->after < 0) continue;
        nth++;
        if (op->after == 0 && strstr(flags, "--offload")) continue; /* no update is queued between two such steps */
        const char *output = fresh_path("out");
        simulate(op->transfer ? "htc" : "hct", string("lost_wait:%d", nth));
        lost++;
        run(0, "%s", small_command(ranks, output, flags));
        if (worst_error(output, sound, NULL) == 0) {
            print_error("missed:%s\n", op->line);
            missed++;
        }
    }
    print_message("caught %d of %d\n", lost - missed, lost);
    assert_true(lost > 10 && missed == 0);
}

TEST(each_lost_wait_for_a_slot_is_caught) { assert_each_lost_wait_is_caught(1, "--offload all"); }
TEST(each_lost_wait_with_expert_parallelism_is_caught) {
    assert_each_lost_wait_is_caught(2, "--expert_parallel_size 2");
}

/* Whether some stage is ordered neither before this transfer nor after it. */
static bool can_overlap(const Listed *ops, int n_ops, int transfer) {
    int after = -1;
    for (int i = 0; i <= transfer; i++)
        if (ops[i].transfer && ops[i].after > after) after = ops[i].after;
    for (int i = 0; i < n_ops && (ops[i].transfer || ops[i].after < transfer); i++)
        if (i > after && ops[i].is_stage) return true;
    return false;
}

TEST(each_gather_but_the_first_and_each_reduction_of_experts_has_compute_beside_it) {
    Listed ops[256];
    int n_ops = list_plan(8, FIXTURE "/flags.json --device cuda", ops), seen = 0;
    for (int i = 0; i < n_ops; i++) {
        if (!strstr(ops[i].line, " gather ") && !(ops[i].transfer && strstr(ops[i].line, ".experts"))) continue;
        if (can_overlap(ops, n_ops, i) != (seen++ > 0)) fail_msg("not so of%s", ops[i].line);
    }
    assert_true(seen > 15);
}

static const char *counts_of(int ranks, int steps, const char *flags) {
    simulate("hct", "");
    return run(0, "LOCKSTEP_SIM_COUNTS=1 %s --max_steps %d", small_command(ranks, fresh_path("out"), flags), steps).err;
}

static long count_in(const char *counts, const char *what) {
    const char *line = strstr(counts, "gpu 0:"), *at = line ? strstr(line, string(" %s=", what)) : NULL;
    if (!at) fail_msg("no count of %s in: %s", what, counts);
    return atol(strchr(at, '=') + 1);
}

TEST(the_host_waits_for_the_device_once_a_step) {
    const char *variants[] = {"", "--expert_parallel_size 2 --offload all --gradient_accumulation_steps 2"};
    for (int i = 0; i < COUNT_OF(variants); i++)
        assert_int_equal(count_in(counts_of(2, 4, variants[i]), "host_waits"),
                         count_in(counts_of(2, 1, variants[i]), "host_waits") + 3);
}

TEST(experts_by_cublas_are_products_of_the_library) {
    const char *own = counts_of(1, 1, ""), *library = counts_of(1, 1, "--experts_by_cublas True");
    int layers = 2, experts = 2, matrices = 2, directions = 3, recomputed = 1;
    assert_int_equal(count_in(library, "products") - count_in(own, "products"),
                     layers * experts * (matrices * directions + recomputed));
}

TEST(products_leave_sms_to_nccl_only_where_it_runs) {
    const char *alone = counts_of(1, 1, "");
    assert_int_equal(count_in(alone, "products_on_every_sm"), count_in(alone, "products"));
    assert_null(strstr(counts_of(2, 1, ""), "products_on_every_sm"));
}

TEST(each_operation_on_the_device_is_a_range_for_the_profiler) {
    Listed ops[256];
    const char *counts = counts_of(1, 1, "");
    assert_true(count_in(counts, "ranges") >= list_plan(1, small_job(), ops));
    assert_int_equal(count_in(counts, "ranges"), count_in(counts, "range_ends"));
}

/* The first line of what a job says when this fault ends it. */
static const char *verdict_on(const char *fault, int ranks, const char *flags) {
    simulate("hct", fault);
    char *said = (char *)run(3, "%s", small_command(ranks, fresh_path("out"), flags)).err;
    if (starts_with(said, "lockstep: --fault")) strsep(&said, "\n");
    return strsep(&said, "\n");
}

TEST(a_kernel_that_never_ends_is_named_with_its_rank) {
    const char *verdict = verdict_on("hung_kernel:100:1", 2, "--stall_timeout 2");
    assert_contains(verdict, "lockstep: rank 1 made no progress");
    assert_contains(verdict, "at step 1 (training), in operation");
    assert_contains(verdict, "ward layer.");
}

TEST(a_collective_that_never_ends_is_blamed_on_the_link) {
    const char *verdict = verdict_on("hung_nccl:18:1", 2, "--stall_timeout 2");
    assert_contains(verdict, "the link is at fault");
    assert_contains(verdict, "(gather layer.");
}

TEST(failures_of_nccl_end_the_job) {
    assert_contains(verdict_on("nccl_error:18:1", 2, ""), "NCCL failed in a collective");
    assert_contains(verdict_on("wrong_bytes:2:1", 2, ""), "wrong bytes from rank 0 to rank 1");
    assert_contains(verdict_on("hung_start:1:1", 2, "--stall_timeout 2"), "NCCL was still connecting the ranks");
}

/* The step has more launches than a stream's queue holds, and the watchdog would wait longer than the test does. */
TEST(an_error_of_nccl_early_in_a_long_step_is_told_at_once) {
    const char *verdict = verdict_on("nccl_error:18:1", 2, "--gradient_accumulation_steps 200 --packs_per_gather 1");
    assert_contains(verdict, "NCCL failed in a collective: remote error. simulated: a remote process exited");
}

static int64_t planned(int ranks, const char *flags, const char *key) {
    return json_integer_value(json_member(plan_json(string("%s %s --world_size %d", small_job(), flags, ranks)), key));
}

/* On a device with no more memory than the plan and its reserve. */
static Process run_with_nothing_spare(int status, int ranks, const char *settings, const char *flags) {
    int64_t bytes = planned(ranks, flags, "bytes_per_rank") + planned(ranks, flags, "reserved_bytes_per_rank");
    simulate("hct", "");
    return run(status, "LOCKSTEP_SIM_MEMORY=%ld %s %s --memory_limit 1GiB --max_steps 1", bytes, settings,
               small_command(ranks, fresh_path("out"), flags));
}

TEST(the_reserve_holds_what_nccl_takes) {
    const char *said = run_with_nothing_spare(0, 8, "", "").out;
    assert_contains(said, "Link: 8 ranks in a node; gathers of ");
    assert_contains(said, "Reserve: CUDA, NCCL and other processes hold 2.3 GiB");
    assert_contains(said, "Cores: rank ");
    said = run_with_nothing_spare(0, 4, "", "--expert_parallel_size 2 --nccl_channels 3").out;
    assert_contains(said, "Link: 2 ranks in a node, 2 apart; gathers of ");
}

TEST(too_little_free_memory_is_refused_with_numbers) {
    const char *said = run_with_nothing_spare(2, 2, "NCCL_MIN_NCHANNELS=16", "").err;
    assert_contains(said, "more than is planned if NCCL_MIN_NCHANNELS");
    assert_contains(said, "this job needs 3");
    assert_contains(said, "hold 1.9 GiB of the GPU's 2.1 GiB, and the plan reserves 2.0 GiB");
    assert_contains(run_with_nothing_spare(3, 2, "NCCL_MAX_CTAS=32", "").err, "Cuda failure 2 'out of memory'");
}

/* Trying the link of all four would take 384 MiB more. */
TEST(a_link_that_no_operation_uses_is_not_connected) {
    simulate("hct", "");
    const char *said = run(0, "%s --max_steps 1", small_command(4, fresh_path("out"), "--ranks_per_node 2")).out;
    assert_contains(said, "Link: 2 ranks across nodes, 2 apart");
    assert_contains(said, "hold 2.4 GiB");
    assert_null(strstr(said, "Link: 4 ranks"));
}

TEST(pinning_for_longer_than_the_timeout_is_no_stall) {
    const char *flags = "--offload all --chunk_rows 4 --gradient_accumulation_steps 8 --stall_timeout 2";
    simulate("hct", "");
    Process job = run(0, "LOCKSTEP_SIM_PINNING=%ld %s --max_steps 1", planned(1, flags, "pinned_bytes_per_rank") / 4,
                      small_command(1, fresh_path("out"), flags));
    assert_contains(job.err, "Pinning host memory: ");
}

TEST(gpus_that_the_scheduler_hides_are_named) {
    simulate("hct", "");
    const char *said = run(3, "LOCKSTEP_SIM_GPUS=1 %s", small_command(2, fresh_path("out"), "")).err;
    assert_contains(said, "Warning: each rank sees only one GPU");
    assert_contains(said, "'invalid device ordinal'. Note that each rank sees only one GPU");
}

/* The ranks have no MPI, and each node sees only its own two GPUs. */
TEST(two_nodes_may_share_a_host) {
    simulate("hct", "");
    const char *want = fresh_path("mpirun"), *output = fresh_path("out");
    const char *node =
        string("LOCKSTEP_SIM_GPUS=2 LOCKSTEP_LISTEN_ADDR=127.0.0.1 NNODES=2 NPROC_PER_NODE=2 MASTER_PORT=%d %s",
               free_port(), small_command(1, output, "--max_steps 1"));
    run(0, "NODE_RANK=1 %s & NODE_RANK=0 %s && wait $!", node, node);
    run(0, "%s", small_command(4, want, "--max_steps 1 --ranks_per_node 2"));
    assert_same_file(string("%s/model.safetensors", want), string("%s/model.safetensors", output));
}

TEST(selftest_times_the_links) {
    simulate("hct", "");
    const char *report = run(0, "%s selftest links", lockstep(2)).out;
    assert_contains(report, "ok     links between devices (NCCL)");
    assert_contains(report, "\nLink: 2 ranks in a node; gathers of ");
    assert_contains(report, " GB/s; exchanges of ");
    assert_contains(report, "hold 1.7 GiB; a plan reserves 2.0 GiB");
    assert_contains(report, "\n2 passed, 0 failed");
}

/* Rank 0 only waits in vain. */
TEST(selftest_reports_the_rank_that_knows_the_cause) {
    simulate("hct", "wrong_bytes:2:1");
    assert_contains(run(3, "%s selftest links --stall_timeout 6", lockstep(2)).out,
                    "rank 1: NCCL delivered wrong bytes");
}

/* Were a collective only queued, the profile's next wait for the stream would meet the failure, and never end. */
TEST(a_profile_times_transfers_to_their_end) {
    simulate("hct", "nccl_error:18:1");
    assert_contains(run(3, "%s", small_command(2, fresh_path("out"), "--profile True")).err, "NCCL failed in a");
}

TEST(debug_names_the_operation_of_a_faulting_kernel) {
    const char *verdict = verdict_on("bad_kernel:12", 1, "--debug True");
    assert_contains(verdict, "forward layer.0, pack 0: ");
    assert_contains(verdict, "illegal memory access");
}

TEST(debug_names_the_first_tensor_that_is_not_finite) {
    assert_contains(verdict_on("", 1, "--debug True --fault nan:rank=0,at=forward.1"), "backward head: logits");
    const char *model = fresh_path("model"), *name = "language_model.model.layers.2.mlp.experts.4.up_proj.weight";
    TensorFiles files = open_tensors(FIXTURE "/model");
    run(0, "cp -r " FIXTURE "/model %s && printf '\\377\\377' | dd of=%s/model.safetensors bs=1 seek=%ld conv=notrunc",
        model, model, tensor_find(&files, name)->offset + 100);
    tensor_files_close(&files);
    const char *flags = string(ON_GPU "--debug True --model_name_or_path %s", model);
    assert_contains(run(3, "%s", fixture_command(1, fresh_path("out"), flags)).err,
                    string("forward layer.2.experts: %s", name));
}

TEST(gpu_check_passes_only_if_the_numbers_are_right) {
    const char *check = string("cd %s && LOCKSTEP=%s $OLDPWD/scripts/gpu-check fixture",
                               path_parent(fresh_path("report")).text, lockstep(1));
    simulate("hct", "");
    assert_contains(run(0, "%s", check).out, "gpu-check passed");
    assert_contains(run(1, "export LOCKSTEP_SIM_DRY=1 && %s", check).out, "step 1: loss is 0");
}

int main(void) {
    setenv("LOCKSTEP_BUILD", built("sim"), 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_rank_matches_transformers),
        cmocka_unit_test(two_ranks_do),
        cmocka_unit_test(expert_parallel_ranks_do),
        cmocka_unit_test(sequence_parallel_ranks_do),
        cmocka_unit_test(offloaded_state_does),
        cmocka_unit_test(experts_by_cublas_do),
        cmocka_unit_test(llama_matches_transformers_and_peft),
        cmocka_unit_test(smolvlm_matches_transformers_and_peft),
        cmocka_unit_test(gemma_matches_transformers_and_peft),
        cmocka_unit_test(qwen_vl_matches_transformers_and_peft),
        cmocka_unit_test(qwen3_5_matches_transformers_and_peft),
        cmocka_unit_test(preference_pairs_match_trl),
        cmocka_unit_test(bf16_follows_the_cpu),
        cmocka_unit_test(each_lost_wait_for_a_slot_is_caught),
        cmocka_unit_test(each_lost_wait_with_expert_parallelism_is_caught),
        cmocka_unit_test(each_gather_but_the_first_and_each_reduction_of_experts_has_compute_beside_it),
        cmocka_unit_test(the_host_waits_for_the_device_once_a_step),
        cmocka_unit_test(experts_by_cublas_are_products_of_the_library),
        cmocka_unit_test(products_leave_sms_to_nccl_only_where_it_runs),
        cmocka_unit_test(each_operation_on_the_device_is_a_range_for_the_profiler),
        cmocka_unit_test(a_kernel_that_never_ends_is_named_with_its_rank),
        cmocka_unit_test(a_collective_that_never_ends_is_blamed_on_the_link),
        cmocka_unit_test(failures_of_nccl_end_the_job),
        cmocka_unit_test(an_error_of_nccl_early_in_a_long_step_is_told_at_once),
        cmocka_unit_test(the_reserve_holds_what_nccl_takes),
        cmocka_unit_test(too_little_free_memory_is_refused_with_numbers),
        cmocka_unit_test(a_link_that_no_operation_uses_is_not_connected),
        cmocka_unit_test(pinning_for_longer_than_the_timeout_is_no_stall),
        cmocka_unit_test(gpus_that_the_scheduler_hides_are_named),
        cmocka_unit_test(two_nodes_may_share_a_host),
        cmocka_unit_test(selftest_times_the_links),
        cmocka_unit_test(selftest_reports_the_rank_that_knows_the_cause),
        cmocka_unit_test(a_profile_times_transfers_to_their_end),
        cmocka_unit_test(debug_names_the_operation_of_a_faulting_kernel),
        cmocka_unit_test(debug_names_the_first_tensor_that_is_not_finite),
        cmocka_unit_test(gpu_check_passes_only_if_the_numbers_are_right),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
