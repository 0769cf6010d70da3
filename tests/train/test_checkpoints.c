/* Saving, resuming, and the output folder, through real runs. */
#include <signal.h>
#include <unistd.h>

#include "base/progress.h"
#include "tests/support/training.h"

#define SAVING "--save_strategy steps --save_steps 2"
#define FORMAT_1 "tests/checkpoints/format-1"

/* Two samples a step on two ranks, so three steps an epoch; with drop path and augmentation. */
static const char *noisy, *whole;

static int train_undisturbed(void **state) {
    (void)state;
    const char *meta = fresh_path("meta.json");
    write_text(meta, "{\"a\": {\"root\": \"" FIXTURE "/images\", \"annotation\": \"" FIXTURE "/train.jsonl\", "
                     "\"data_augment\": true}}");
    noisy = string("--meta_path %s --per_device_train_batch_size 1 --global_batch_size 2 --drop_path_rate 0.4 "
                   "--max_steps 5 " SAVING,
                   meta);
    whole = train_fixture(2, noisy);
    return 0;
}

static const char *in(const char *folder, const char *name) { return string("%s/%s", folder, name); }

/* The undisturbed run's folder, as if the job had died after its second checkpoint. */
static const char *interrupted(void) {
    const char *copy = fresh_path("out");
    run(0, "cp -r %s %s && cd %s && rm -r checkpoint-5 config.json model.safetensors", whole, copy, copy);
    return copy;
}

static void flip_a_bit(const char *path) {
    Text content = {0};
    Error err;
    assert_ok(file_read_all(path, 1 << 30, &content, &err), err);
    content.data[content.size / 2] ^= 1;
    assert_ok(file_write_all(path, content.data, content.size, &err), err);
    free(content.data);
}

static void resuming_gives_the_same_bytes(void **state) {
    (void)state;
    const char *output = interrupted();
    assert_contains(run(0, "%s", fixture_command(2, output, noisy)).out, "Resuming after step 4");
    assert_same_file(in(output, "model.safetensors"), in(whole, "model.safetensors"));
    assert_same_file(in(output, "checkpoint-5/manifest.txt"), in(whole, "checkpoint-5/manifest.txt"));
    assert_same_file(in(output, "loss.svg"), in(whole, "loss.svg"));
    assert_int_equal(logged_steps(output), 5);
    assert_true(metric(output, 4, "step_seconds") == metric(whole, 4, "step_seconds"));
}

/* One step is left, so a rank loads one sample; an error waits at its second. */
static void resuming_reads_no_earlier_sample(void **state) {
    (void)state;
    run(0, "%s --fault error:rank=1,at=sample.2", fixture_command(2, interrupted(), noisy));
    run(3, "%s --fault error:rank=1,at=sample.1", fixture_command(2, interrupted(), noisy));
}

static void any_layout_continues_the_run(void **state) {
    (void)state;
    const char *layouts[] = {"", "--expert_parallel_size 2 --zero_stage 1"};
    for (int ranks = 1; ranks <= 2; ranks++) {
        const char *output = train_fixture(
            ranks, string("%s --resume_from_checkpoint %s/checkpoint-2 %s", noisy, whole, layouts[ranks - 1]));
        for (int step = 3; step <= 5; step++)
            assert_near(metric(output, step, "loss"), metric(whole, step, "loss"), 2e-5);
        assert_near(worst_error(output, whole, FIXTURE "/model"), 0, 1e-3);
    }
}

static void a_checkpoint_of_sharded_experts_resumes_on_three_ranks(void **state) {
    (void)state;
    const char *flags = SAVING " --per_device_train_batch_size 1 --global_batch_size 12";
    const char *first = train_fixture(4, string("%s --expert_parallel_size 2 --ranks_per_node 2", flags));
    const char *output = train_fixture(3, string("%s --resume_from_checkpoint %s/checkpoint-2", flags, first));
    assert_near(worst_error(output, FIXTURE "/final.safetensors", FIXTURE "/model"), 0, 1e-3);
}

static void one_wrong_bit_in_any_file_is_named(void **state) {
    (void)state;
    const char *output = interrupted(), *checkpoint = in(output, "checkpoint-4");
    char *names = (char *)run(0, "find %s -type f", checkpoint).out;
    int files = 0;
    for (const char *path; (path = strtok_r(names, "\n", &names)); files++) {
        flip_a_bit(path);
        assert_contains(
            run(2, "%s --resume_from_checkpoint %s", fixture_command(1, fresh_path("out"), noisy), checkpoint).err,
            path);
        flip_a_bit(path);
    }
    assert_true(files >= 8);
}

static void resuming_falls_back_past_a_damaged_checkpoint(void **state) {
    (void)state;
    const char *output = interrupted();
    flip_a_bit(in(output, "checkpoint-4/state/moment1.safetensors"));
    Process resumed = run(0, "%s", fixture_command(2, output, noisy));
    assert_contains(resumed.err, "checkpoint-4/state/moment1.safetensors");
    assert_contains(resumed.out, "Resuming after step 2");
    assert_same_file(in(output, "model.safetensors"), in(whole, "model.safetensors"));
    assert_true(path_exists(in(output, "previous-1/checkpoint-4")));
}

static void changes_are_named_and_refused_unless_allowed(void **state) {
    (void)state;
    const char *output = interrupted(), *changes[][2] = {{"--learning_rate 0.5", "--learning_rate was 0.001"},
                                                         {"--global_batch_size 3", "the global batch was 2"},
                                                         {"--meta_path " FIXTURE "/meta.json", "the data was"}};
    for (int i = 0; i < COUNT_OF(changes); i++)
        assert_contains(run(2, "%s %s", fixture_command(1, output, noisy), changes[i][0]).err, changes[i][1]);
    assert_same_file(in(output, "metrics.jsonl"), in(whole, "metrics.jsonl"));
    run(0, "%s --max_steps 6 --allow_changes", fixture_command(1, output, noisy));
    assert_int_equal(logged_steps(output), 6);
}

static void another_config_or_tile_size_is_refused(void **state) {
    (void)state;
    const char *model = fresh_path("model");
    run(0, "cp -r " FIXTURE "/model %s && sed -i 's/_per_tok\": 2/_per_tok\": 1/' %s/config.json", model, model);
    const char *command =
        string("%s --resume_from_checkpoint %s/checkpoint-2", fixture_command(1, fresh_path("out"), noisy), whole);
    assert_contains(run(2, "%s --model_name_or_path %s", command, model).err, "1 experts a token");
    assert_contains(run(2, "%s --force_image_size 84 --allow_changes", command).err, "--force_image_size was 56");

    const char *llama = train_on(LLAMA_FIXTURE, 1, "--max_steps 1 --save_strategy steps");
    run(0, "rm -r %s && cp -r " LLAMA_FIXTURE "/model %s && sed -i 's/\"factor\": 8/\"factor\": 4/' %s/config.json",
        model, model, model);
    Process scaled = run(2,
                         "%s train " LLAMA_FIXTURE
                         "/flags.json --device cpu --index_cache none --max_steps 1 --per_device_train_batch_size 6 "
                         "--model_name_or_path %s --output_dir %s --resume_from_checkpoint %s/checkpoint-1",
                         lockstep(1), model, fresh_path("out"), llama);
    assert_contains(scaled.err, "the RoPE scaling and padding was \"factor 8");
}

static void a_named_checkpoint_yields_only_to_the_same_commands_later_ones(void **state) {
    (void)state;
    const char *output = interrupted();
    const char *command =
        string("%s --resume_from_checkpoint %s/checkpoint-2/", fixture_command(1, output, noisy), output);
    assert_contains(run(0, "%s", command).out, "after step 2");
    assert_contains(run(0, "%s", command).out, "none is left to train");
    assert_contains(run(0, "%s --learning_rate 1e-4 --allow_changes", command).out, "after step 2");
}

static void links_and_users_files_are_left_alone(void **state) {
    (void)state;
    const char *output = interrupted(), *disk = fresh_path("disk");
    run(0, "cd %s && mv checkpoint-4 %s && ln -s %s checkpoint-4", output, disk, disk);
    write_text(in(output, "model_best.safetensors"), "precious");
    write_text(in(disk, "state/moment1_copy.safetensors"), "precious");
    run(0, "%s", fixture_command(2, output, noisy));
    assert_same_file(in(output, "model.safetensors"), in(whole, "model.safetensors"));
    assert_string_equal(read_text(in(output, "model_best.safetensors")), "precious");
    assert_false(path_exists(in(output, "previous-1")));
}

static void a_refused_start_keeps_the_last_runs_records(void **state) {
    (void)state;
    const char *output = interrupted();
    run(2, "%s --learning_rate 0.5", fixture_command(2, output, noisy));
    run(0, "diff -r %s/flight %s/flight", output, whole);
}

static void ranks_must_share_the_folder(void **state) {
    (void)state;
    need_mpi();
    const char *host = fresh_path("host");
    run(0, "cp -r " FIXTURE " %s0 && cp -r " FIXTURE " %s1", host, host);
    Process job = run(2,
                      "mpirun --oversubscribe -np 2 sh -c 'cd %s$OMPI_COMM_WORLD_RANK && exec %s train flags.json "
                      "--model_name_or_path model --output_dir out'",
                      host, built("lockstep"));
    assert_contains(job.err, "rank 1 does not see");
}

static void automatic_choices_are_reused(void **state) {
    (void)state;
    const char *output = fresh_path("out"), *command = fixture_command(1, output, SAVING);
    assert_contains(run(0, "%s --recompute_layers 1", command).out, "recomputes 1 layer");
    assert_contains(run(0, "%s", command).out, "recomputes 1 layer");
}

static Process start_endless(int ranks, const char *output) {
    Process job = start("exec %s", fixture_command(ranks, output, "--max_steps 1000000"));
    for (int tries = 0; logged_steps(output) == 0 && tries < 30000; tries++) sleep_seconds(0.01);
    return job;
}

static void a_signal_saves_and_stops(void **state) {
    (void)state;
    const int cases[][2] = {{1, SIGINT}, {2, SIGUSR1}, {2, SIGTERM}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *output = fresh_path("out");
        Process job = start_endless(cases[i][0], output);
        char *children = (char *)run(0, "cat /proc/%d/task/*/children", job.pid).out;
        strtol(children, &children, 10);
        kill(cases[i][0] == 1 ? job.pid : (pid_t)strtol(children, NULL, 10), cases[i][1]); /* to one rank alone */
        finish(&job, 300);
        assert_int_equal(job.status, 0);
        assert_true(path_exists(string("%s/checkpoint-%d/manifest.txt", output, logged_steps(output))));
        assert_false(path_exists(in(output, "config.json")));
        assert_contains(read_text(in(output, "loss.svg")), "<polyline class=\"training\"");
    }
}

static void a_live_job_holds_its_folder_and_a_dead_one_does_not(void **state) {
    (void)state;
    const char *output = fresh_path("out");
    Process job = start_endless(1, output);
    Process second = start("%s", fixture_command(1, output, "--overwrite_output_dir True"));
    finish(&second, 300);
    kill(job.pid, SIGKILL);
    finish(&job, 300);
    assert_int_equal(second.status, 2);
    assert_contains(second.err, "another job");
    run(0, "%s", fixture_command(1, output, ""));
}

static void overwriting_deletes_nothing_and_spares_the_input(void **state) {
    (void)state;
    const char *output = fresh_path("out");
    run(0, "cp -r %s %s", whole, output);
    const char *inputs[] = {output, in(output, "checkpoint-2")};
    for (int i = 0; i < COUNT_OF(inputs); i++)
        assert_contains(
            run(2, "%s --overwrite_output_dir True --model_name_or_path %s", fixture_command(1, output, ""), inputs[i])
                .err,
            "where this run writes");
    run(0, "%s --overwrite_output_dir True", fixture_command(1, output, ""));
    const char *kept[] = {"model.safetensors", "metrics.jsonl", "loss.svg", "checkpoint-2/model.safetensors"};
    for (int i = 0; i < COUNT_OF(kept); i++)
        assert_same_file(string("%s/previous-1/%s", output, kept[i]), in(whole, kept[i]));
    assert_int_equal(logged_steps(output), 4);
}

static void a_foreign_or_unusable_folder_is_refused(void **state) {
    (void)state;
    const char *output = fresh_path("out");
    write_text(in(output, "thesis.tex"), "precious");
    assert_contains(run(2, "%s", fixture_command(1, output, "")).err, "thesis.tex");
    assert_contains(run(2, "%s", fixture_command(1, in(output, "thesis.tex/below"), "")).err, "--output_dir");
    const char *model = random_model(SMALLEST, "");
    write_text(in(model, "conversation.py"), "the model's");
    write_text(in(output, "conversation.py"), "precious");
    const char *command =
        fixture_command(1, output, string("--overwrite_output_dir True --model_name_or_path %s", model));
    assert_contains(run(2, "%s --dump_grads %s/model.safetensors", command, model).err, "--dump_grads");
    run(0, "%s", command);
    assert_string_equal(read_text(in(output, "thesis.tex")), "precious");
    assert_string_equal(read_text(in(output, "previous-1/conversation.py")), "precious");
}

static void saves_that_will_not_fit_are_announced(void **state) {
    (void)state;
    const char *flags = "--save_strategy steps --save_steps 1 --max_steps 1000000000 --fault error:rank=0,at=training";
    assert_contains(run(3, "%s", fixture_command(1, fresh_path("out"), flags)).err, "will not fit");
}

static void only_a_requeued_job_resumes_despite_overwriting(void **state) {
    (void)state;
    const char *output = fresh_path("out"),
               *command = fixture_command(1, output, SAVING " --overwrite_output_dir True");
    run(3, "SLURM_JOB_ID=7 %s --fault error:rank=0,at=training,step=3", command);
    Process requeued = run(0, "SLURM_JOB_ID=7 SLURM_RESTART_COUNT=1 %s", command);
    assert_contains(requeued.out, "Resuming after step 2");
    assert_contains(requeued.out, "requeued");
    assert_null(strstr(run(0, "SLURM_JOB_ID=8 SLURM_RESTART_COUNT=1 %s", command).out, "Resuming"));
}

static void saves_follow_the_strategy_and_the_limit(void **state) {
    (void)state;
    const char *output =
        train_fixture(1, string("%s --max_steps 10 --save_strategy epoch --save_total_limit 3", noisy));
    assert_string_equal(run(0, "cd %s && ls -d checkpoint-* | sort -V", output).out,
                        "checkpoint-6\ncheckpoint-9\ncheckpoint-10\n");
}

/* A promise to users: these folders are never remade. tests/checkpoints/README.md says how they were written. */
static void checkpoints_of_format_1_resume(void **state) {
    (void)state;
    const struct {
        const char *name;
        double tolerance;
    } runs[] = {{"full", 2e-5}, {"lora", 0.01}}; /* the second is in bf16 */
    for (int i = 0; i < COUNT_OF(runs); i++) {
        const char *folder = in(FORMAT_1, runs[i].name), *output = fresh_path("out");
        run(0, "%s train %s/flags.json --resume_from_checkpoint %s/checkpoint-2 --output_dir %s", lockstep(1), folder,
            folder, output);
        for (int step = 3; step <= 5; step++)
            assert_near(metric(output, step, "loss"), metric(folder, step, "loss"), runs[i].tolerance);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(resuming_gives_the_same_bytes),
        cmocka_unit_test(resuming_reads_no_earlier_sample),
        cmocka_unit_test(any_layout_continues_the_run),
        cmocka_unit_test(a_checkpoint_of_sharded_experts_resumes_on_three_ranks),
        cmocka_unit_test(one_wrong_bit_in_any_file_is_named),
        cmocka_unit_test(resuming_falls_back_past_a_damaged_checkpoint),
        cmocka_unit_test(changes_are_named_and_refused_unless_allowed),
        cmocka_unit_test(another_config_or_tile_size_is_refused),
        cmocka_unit_test(a_named_checkpoint_yields_only_to_the_same_commands_later_ones),
        cmocka_unit_test(links_and_users_files_are_left_alone),
        cmocka_unit_test(a_refused_start_keeps_the_last_runs_records),
        cmocka_unit_test(ranks_must_share_the_folder),
        cmocka_unit_test(automatic_choices_are_reused),
        cmocka_unit_test(a_signal_saves_and_stops),
        cmocka_unit_test(a_live_job_holds_its_folder_and_a_dead_one_does_not),
        cmocka_unit_test(overwriting_deletes_nothing_and_spares_the_input),
        cmocka_unit_test(a_foreign_or_unusable_folder_is_refused),
        cmocka_unit_test(saves_that_will_not_fit_are_announced),
        cmocka_unit_test(only_a_requeued_job_resumes_despite_overwriting),
        cmocka_unit_test(saves_follow_the_strategy_and_the_limit),
        cmocka_unit_test(checkpoints_of_format_1_resume),
    };
    return cmocka_run_group_tests(tests, train_undisturbed, NULL);
}
