/* Every way in which `train` can end, and what is on disk afterwards. Where the job was not changed by what ended it,
 * the same command must then give the bytes of a run that nothing disturbed. */
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/progress.h"
#include "tests/train/scene.h"

/* Four steps, with evaluations at steps 0, 2 and 4, and no checkpoint that an ending does not bring about. */
#define FLAGS "--save_strategy no --eval_meta_path meta.json --eval_steps 2 --eval_on_start True"
#define STEP_2 "training,step=2"
#define CUT_PICTURE "head -c 100 images/rings.png > cut.png && "
#define CUT_RECORD "'{\"image\": \"cut.png\", \"query\": \"Q\", \"response\": \"A\"}'"
#define GOOD_RECORD "'{\"query\": \"Q\", \"response\": \"A\"}'"

typedef struct {
    const char *name;
    bool two_ranks;
    const char *before, *after; /* the shell's words around the command; `after` may add flags */
    const char *pause;          /* where the last rank stands still, for these two: */
    const char *action;
    int signal;

    int status;
    const char *said;        /* on standard output or error */
    const char *checkpoints; /* their steps */
    int evaluations;
    bool result;
    bool changed; /* the run is now another, so there is nothing to compare a resumed one with */
} Ending;

#define SIGNAL_AT_STEP_2(number)                                                                                       \
    {                                                                                                                  \
        .name = #number, .pause = STEP_2, .signal = (number), .said = "Stopped on a signal after step 2",              \
        .checkpoints = "2", .evaluations = 1                                                                           \
    }

// clang-format off
static const Ending endings[] = {
    {.name = "the last step", .said = "Saved the result in out", .evaluations = 3, .result = true},
    {.name = "a refused start", .after = "--learning_rate fast", .status = 2, .said = "--learning_rate"},

    SIGNAL_AT_STEP_2(SIGINT), SIGNAL_AT_STEP_2(SIGTERM), SIGNAL_AT_STEP_2(SIGHUP),
    SIGNAL_AT_STEP_2(SIGUSR1), SIGNAL_AT_STEP_2(SIGUSR2), SIGNAL_AT_STEP_2(SIGXCPU),
    {.name = "a signal to one of two ranks", .two_ranks = true, .pause = STEP_2, .signal = SIGHUP,
     .said = "after step 2", .checkpoints = "2", .evaluations = 1},
    {.name = "a hang-up under nohup", .before = "nohup", .pause = STEP_2, .signal = SIGHUP,
     .said = "Saved the result", .evaluations = 3, .result = true},
    {.name = "a signal in the evaluation on start", .pause = "evaluating", .signal = SIGTERM, .said = "after step 0"},
    {.name = "a signal in an evaluation", .two_ranks = true, .pause = "evaluating,step=2", .signal = SIGUSR1,
     .said = "after step 2", .checkpoints = "2", .evaluations = 1},
    {.name = "a signal in the last evaluation", .pause = "evaluating,step=4", .signal = SIGINT,
     .said = "after step 4", .checkpoints = "4", .evaluations = 2, .result = true},
    {.name = "a signal in a save", .after = "--save_strategy steps --save_steps 2", .pause = "saving", .signal = SIGTERM,
     .said = "after step 2", .checkpoints = "2", .evaluations = 1},

    {.name = "steps that are not finite", .two_ranks = true,
     .after = "--max_nonfinite_steps 1 --fault nan:rank=1,at=training,step=3",
     .status = 3, .said = "resumes after step 3", .checkpoints = "3", .evaluations = 2, .changed = true},
    {.name = "a step that is not finite, before any update",
     .after = "--max_nonfinite_steps 1 --fault nan:rank=0,at=training",
     .status = 3, .said = "nothing to save", .evaluations = 1},
    {.name = "bad samples in training",
     .before = CUT_PICTURE "printf '%s\\n' " CUT_RECORD " " GOOD_RECORD " > two.jsonl &&",
     .after = "--meta_path None --dataset two.jsonl --per_device_train_batch_size 2 --max_bad_samples 0",
     .status = 3, .said = "--max_bad_samples", .checkpoints = "1", .evaluations = 1, .changed = true},
    {.name = "bad samples in an evaluation", .two_ranks = true, .pause = STEP_2, .action = "rm val/*.png",
     .before = "cp -r images val && cp train.jsonl val &&",
     .after = "--eval_meta_path None --val_dataset val/train.jsonl",
     .status = 3, .said = "--max_bad_samples", .checkpoints = "2", .evaluations = 1},
    {.name = "bad samples in the last evaluation", .pause = "evaluating,step=4", .action = "rm val/*.png",
     .before = "cp -r images val && cp train.jsonl val &&",
     .after = "--eval_meta_path None --val_dataset val/train.jsonl",
     .status = 3, .said = "--max_bad_samples", .checkpoints = "4", .evaluations = 2, .result = true},

    {.name = "a line of the log that cannot be written", .two_ranks = true, .after = "--fault error:rank=0,at=file,step=2",
     .status = 3, .said = "out/metrics.jsonl: No space", .checkpoints = "2", .evaluations = 1},
    {.name = "a plot that can never be written", .pause = STEP_2, .action = "mkdir out/.saving-loss.svg",
     .status = 3, .said = "loss.svg", .checkpoints = "3", .evaluations = 2},
    {.name = "gradients that cannot be written", .two_ranks = true, .before = "mkdir grads &&",
     .after = "--dump_grads grads/first", .pause = "training", .action = "rmdir grads && touch grads",
     .status = 3, .said = "--dump_grads", .checkpoints = "1", .evaluations = 1},
    {.name = "a save that fails once on another rank", .two_ranks = true,
     .after = "--save_strategy steps --save_steps 2 --fault error:rank=1,at=file.3,step=2",
     .status = 3, .said = "rank 1: cannot", .checkpoints = "2", .evaluations = 1},
    {.name = "a result that fails once", .after = "--fault error:rank=0,at=file.20,step=4",
     .status = 3, .said = ".saving-final", .checkpoints = "4", .evaluations = 2},

    {.name = "a full standard output", .after = "> /dev/full",
     .status = 3, .said = "standard output: No space left", .evaluations = 3, .result = true},
    {.name = "a closed standard output", .after = ">&-", .said = "standard output", .evaluations = 3, .result = true},
    {.name = "every descriptor closed", .after = "<&- >&- 2>&-", .said = "", .evaluations = 3, .result = true},
    {.name = "Ctrl-C that also ends the reader", .before = "mkfifo pipe && { cat pipe & echo $! > reader; } &&",
     .after = "> pipe", .pause = STEP_2, .signal = SIGINT,
     .action = "kill $(cat reader); while grep -q ') [RSD]' /proc/$(cat reader)/stat; do sleep 0.01; done",
     .said = "standard output: Broken pipe", .checkpoints = "2", .evaluations = 1},
    {.name = "a limit on file size", .before = "ulimit -f 600 &&", .status = 2, .said = "`ulimit -f`"},

    {.name = "a rank that fails", .two_ranks = true,
     .after = "--save_strategy steps --save_steps 2 --fault error:rank=1,at=training,step=3",
     .status = 3, .said = "rank 1 failed", .checkpoints = "2", .evaluations = 2},
    {.name = "a kill in an evaluation", .after = "--save_strategy steps --save_steps 2",
     .pause = "evaluating,step=2", .signal = SIGKILL, .status = 128 + SIGKILL, .said = "Saved out/checkpoint-2",
     .checkpoints = "2", .evaluations = 1},
    {.name = "a kill in the last evaluation", .pause = "evaluating,step=4", .signal = SIGKILL,
     .status = 128 + SIGKILL, .said = "Saved the result", .evaluations = 2, .result = true},
};
// clang-format on

static const char *undisturbed[3]; /* scenes, by ranks */

static int train_undisturbed(void **state) {
    (void)state;
    for (int ranks = 1; ranks <= 2; ranks++) {
        undisturbed[ranks] = new_scene();
        run_in(undisturbed[ranks], 0, "%s", scene_command(ranks, FLAGS));
    }
    return 0;
}

static const char *or_nothing(const char *text) { return text ? text : ""; }

static int count_lines(const char *path) {
    int lines = 0;
    for (const char *c = path_exists(path) ? read_text(path) : ""; *c; c++)
        if (*c == '\n') lines++;
    return lines;
}

static void assert_as_undisturbed(const char *scene, int ranks) {
    const char *names[] = {"model.safetensors", "tokenizer.json", "evaluations.jsonl", "loss.svg"};
    for (int i = 0; i < COUNT_OF(names); i++)
        assert_same_file(string("%s/out/%s", scene, names[i]), string("%s/out/%s", undisturbed[ranks], names[i]));
    assert_true(
        json_equal(json_member(read_json(string("%s/out/trainer_state.json", scene)), "log_history"),
                   json_member(read_json(string("%s/out/trainer_state.json", undisturbed[ranks])), "log_history")));
    assert_int_equal(logged_steps(string("%s/out", scene)), 4);
    assert_false(path_exists(string("%s/out/previous-1", scene)));
}

static void the_work_is_kept(void **state) {
    const Ending *e = *state;
    int ranks = e->two_ranks ? 2 : 1;
    const char *scene = new_scene(), *output = string("%s/out", scene), *command = scene_command(ranks, FLAGS);
    Process job = start("cd %s && %s %s %s %s", scene, or_nothing(e->before), command,
                        e->pause ? pausing_at(ranks, e->pause) : "", or_nothing(e->after));
    if (e->pause) {
        pid_t paused = await_pause(&job);
        if (e->action) run_in(scene, 0, "%s", e->action);
        tgkill(paused, paused, e->signal); /* another thread might note it only after the vote */
        kill(paused, SIGCONT);
    }
    finish(&job, 300);
    if (job.status != e->status) fail_msg("exit %d, expected %d:\n%s%s", job.status, e->status, job.out, job.err);
    assert_contains(string("%s%s", job.out, job.err), e->said);
    assert_string_equal(checkpoints_in(output), or_nothing(e->checkpoints));
    assert_int_equal(path_exists(string("%s/config.json", output)), e->result);
    assert_int_equal(count_lines(string("%s/evaluations.jsonl", output)), e->evaluations);
    if (e->changed) {
        assert_contains(read_text(string("%s/train.log", output)), e->said);
        return;
    }
    if (e->checkpoints || e->evaluations < 3) {
        Process again = run_in(scene, 0, "%s", command);
        if (e->checkpoints) assert_contains(again.out, string("Resuming after step %s", e->checkpoints));
    }
    assert_as_undisturbed(scene, ranks);
}

static void await_file(const char *path) {
    for (double deadline = clock_seconds() + 300; !path_exists(path); sleep_seconds(0.01))
        if (clock_seconds() > deadline) fail_msg("%s never came", path);
}

/* The pipe is full before the job starts, and is not read until the result is there. */
static void a_paused_reader_holds_up_nothing_and_misses_nothing(void **state) {
    (void)state;
    const char *scene = new_scene(), *pipe = string("%s/pipe", scene);
    assert_int_equal(mkfifo(pipe, 0600), 0);
    int held = open(pipe, O_RDWR | O_NONBLOCK | O_CLOEXEC);
    while (write(held, "\n", 1) == 1) continue;
    Process job = start("cd %s && %s > pipe 2>&1", scene, scene_command(1, FLAGS));
    await_file(string("%s/out/config.json", scene));
    int reading = open(pipe, O_RDONLY | O_CLOEXEC);
    close(held);
    Text shown = {0};
    char block[4096];
    for (ssize_t got = read(reading, block, sizeof block); got > 0; got = read(reading, block, sizeof block))
        text_append(&shown, block, got);
    close(reading);
    finish(&job, 300);
    assert_int_equal(job.status, 0);
    char *line, *rest = (char *)read_text(string("%s/out/train.log", scene));
    for (line = strsep(&rest, "\n"); line; line = strsep(&rest, "\n")) assert_contains(shown.data, line);
    free(shown.data);
    assert_as_undisturbed(scene, 1);
}

/* A terminal signals the whole group of processes. The pause outlasts the two seconds that mpirun would give. */
static void the_script_for_mpirun_turns_a_hang_up_into_a_save(void **state) {
    (void)state;
    need_mpi();
    const char *scene = new_scene(), *flags = string("--max_steps 1000000 %s", pausing_at(2, STEP_2));
    Process job = start("script=$PWD/configs/mpirun.sh && cd %s && exec $script --oversubscribe -np 2 %s", scene,
                        scene_command(1, flags));
    pid_t paused = await_pause(&job);
    kill(-job.pid, SIGHUP);
    sleep_seconds(2.5);
    kill(paused, SIGCONT);
    finish(&job, 300);
    assert_int_equal(job.status, 0);
    const char *output = string("%s/out", scene);
    assert_string_equal(checkpoints_in(output), string("%d", logged_steps(output)));
}

static void a_second_ctrl_c_does_not_wait(void **state) {
    (void)state;
    Process job = start("cd %s && exec %s", new_scene(), scene_command(1, "--fault stall:rank=0,at=" STEP_2));
    while (!strstr(read_text(job.err_path), "fires at")) sleep_seconds(0.01);
    run(0, "while kill -INT %d && ! grep -q ') Z' /proc/%d/stat; do sleep 0.3; done", job.pid, job.pid);
    finish(&job, 300);
    assert_int_equal(job.status, 128 + SIGINT);
}

/* The sanitizer's own maps need more room than these limits leave. */
static void skip_if_sanitized(void) {
#ifdef __SANITIZE_ADDRESS__
    skip();
#endif
}

/* Leaves the paused process so much more address space than it has. */
static void limit_memory(pid_t pid, int64_t more_bytes) {
    int64_t pages = strtoll(run(0, "cat /proc/%d/statm", pid).out, NULL, 10);
    rlim_t bytes = pages * sysconf(_SC_PAGESIZE) + more_bytes;
    assert_int_equal(prlimit(pid, RLIMIT_AS, &(struct rlimit){bytes, bytes}, NULL), 0);
    kill(pid, SIGCONT);
}

/* Whether OpenBLAS still needs a buffer at that point depends on its build, so the job may also succeed. */
static void a_limit_on_memory_is_named(void **state) {
    (void)state;
    skip_if_sanitized();
    Process job =
        start("cd %s && %s", new_scene(), scene_command(1, string("--stall_timeout 5 %s", pausing_at(1, "loading"))));
    limit_memory(await_pause(&job), 100 << 20);
    finish(&job, 300);
    if (job.status == 0) return;
    assert_int_equal(job.status, 3);
    assert_contains(job.err, "`ulimit -v` limits this process");
    assert_null(strstr(job.err, "disks"));
}

/* One record of thirty, which the seed puts well after step 2, has a picture whose header says 6,000 x 6,000. */
static void a_picture_too_large_for_the_memory_left_ends_the_job_saved(void **state) {
    (void)state;
    skip_if_sanitized();
    const char *scene = new_scene();
    run_in(scene, 0, "printf '\\0\\0\\27\\160\\0\\0\\27\\160' | dd of=images/rings.png bs=1 seek=16 conv=notrunc");
    run_in(scene, 0, "cp images/rings.png cut.png && { yes " GOOD_RECORD " | head -29; echo " CUT_RECORD "; } > r");
    const char *flags = "--meta_path None --dataset r --max_steps 30 --max_bad_samples 0";
    Process job = start("cd %s && %s %s", scene, scene_command(1, flags), pausing_at(1, STEP_2));
    limit_memory(await_pause(&job), 50 << 20);
    finish(&job, 300);
    assert_int_equal(job.status, 3);
    assert_contains(job.err, "no memory for its 6000 x 6000 pixels; `ulimit -v`");
    const char *output = string("%s/out", scene);
    assert_string_equal(checkpoints_in(output), string("%d", logged_steps(output)));
}

/* --save_minutes. So short an interval is over at every vote. */

#define CLOCK "--save_minutes 1e-9 --max_steps 9 --save_steps 3"

static void a_timed_checkpoint_replaces_only_the_last_of_its_kind(void **state) {
    (void)state;
    const char *scene = new_scene(), *output = string("%s/out", scene), *plain = new_scene();
    const char *command = scene_command(2, CLOCK " --save_total_limit 2");
    run_in(scene, 3, "%s --fault error:rank=1,at=training,step=6", command);
    assert_string_equal(checkpoints_in(output), "3 5");
    Process resumed = run_in(scene, 3, "%s --fault error:rank=1,at=training,step=9", command);
    assert_contains(resumed.out, "Resuming after step 5");
    assert_string_equal(checkpoints_in(output), "3 6 8");
    run_in(scene, 0, "%s", command);
    assert_string_equal(checkpoints_in(output), "6 8 9");

    run_in(plain, 0, "%s --save_minutes 0", command);
    assert_string_equal(checkpoints_in(string("%s/out", plain)), "6 9");
    const char *names[] = {"model.safetensors", "trainer_state.json", "checkpoint-9/manifest.txt"};
    for (int i = 0; i < COUNT_OF(names); i++)
        assert_same_file(string("%s/%s", output, names[i]), string("%s/out/%s", plain, names[i]));
}

static void a_timed_checkpoint_that_fails_does_not_end_the_run(void **state) {
    (void)state;
    const char *scene = new_scene();
    Process job = run_in(scene, 0, "%s --fault error:rank=1,at=file,step=1", scene_command(2, CLOCK));
    assert_contains(job.err, "goes on without the checkpoint");
    assert_string_equal(checkpoints_in(string("%s/out", scene)), "3 6 8 9");
}

static void a_failing_run_deletes_no_checkpoint(void **state) {
    (void)state;
    const char *scene = new_scene();
    const char *flags =
        "--save_steps 2 --save_total_limit 1 --max_nonfinite_steps 1 --fault nan:rank=0,at=training,step=3";
    run_in(scene, 3, "%s", scene_command(1, flags));
    assert_string_equal(checkpoints_in(string("%s/out", scene)), "2 3");
}

/* An open file keeps its room when it is deleted, and on NFS its folder too. */
static void a_resumed_run_lets_go_of_its_checkpoint(void **state) {
    (void)state;
    const char *scene = new_scene(), *command = scene_command(1, "--save_steps 1 --bf16 True");
    run_in(scene, 3, "%s --fault error:rank=0,at=" STEP_2, command);
    Process job = start("cd %s && %s %s", scene, command, pausing_at(1, STEP_2));
    pid_t paused = await_pause(&job);
    const char *open_files = run(0, "ls -l /proc/%d/fd && kill -CONT %d", paused, paused).out;
    finish(&job, 300);
    assert_contains(open_files, "out/train.log");
    assert_null(strstr(open_files, "checkpoint-1"));
}

/* The model's folder */

static void a_model_folder_that_is_moved_costs_the_result_nothing(void **state) {
    (void)state;
    const char *scene = new_scene();
    assert_int_equal(run_with_pause(scene, "", STEP_2, "mv model away").status, 0);
    run_in(scene, 0,
           "cmp away/tokenizer.json out/tokenizer.json && cmp away/tokenizer.json out/checkpoint-4/tokenizer.json");

    scene = new_scene();
    assert_int_equal(run_with_pause(scene, "", "indexing", "mv model/tokenizer.json .").status, 0);
    run_in(scene, 0, "cmp tokenizer.json out/tokenizer.json");
}

static void a_merge_that_fails_keeps_the_adapter_and_says_how_to_merge(void **state) {
    (void)state;
    const char *scene = new_scene(), *flags = "--tuner_type lora --merge_lora True --save_strategy no";
    Process job = run_with_pause(scene, flags, STEP_2, "mv model away");
    assert_int_equal(job.status, 3);
    assert_contains(job.err, "`lockstep merge --model_name_or_path model --adapters out --output_dir out/merged`");
    run_in(scene, 0, "mv away model && %s merge --model_name_or_path model --adapters out --output_dir out/merged",
           lockstep(1));

    const char *other = new_scene();
    assert_int_equal(run_with_pause(other, flags, STEP_2, "mv model/tokenizer.json .").status, 0);
    run_in(other, 0, "cmp tokenizer.json out/merged/tokenizer.json");

    const char *swap = string("cp %s/out/model.safetensors model", undisturbed[1]);
    assert_contains(run_with_pause(new_scene(), flags, STEP_2, swap).err, "other weights than the run began with");
}

int main(void) {
    signal(SIGHUP, SIG_DFL); /* whatever started this test, its jobs start as from a terminal */
    signal(SIGPIPE, SIG_DFL);
    const struct CMUnitTest others[] = {
        cmocka_unit_test(a_paused_reader_holds_up_nothing_and_misses_nothing),
        cmocka_unit_test(the_script_for_mpirun_turns_a_hang_up_into_a_save),
        cmocka_unit_test(a_second_ctrl_c_does_not_wait),
        cmocka_unit_test(a_limit_on_memory_is_named),
        cmocka_unit_test(a_picture_too_large_for_the_memory_left_ends_the_job_saved),
        cmocka_unit_test(a_timed_checkpoint_replaces_only_the_last_of_its_kind),
        cmocka_unit_test(a_timed_checkpoint_that_fails_does_not_end_the_run),
        cmocka_unit_test(a_failing_run_deletes_no_checkpoint),
        cmocka_unit_test(a_resumed_run_lets_go_of_its_checkpoint),
        cmocka_unit_test(a_model_folder_that_is_moved_costs_the_result_nothing),
        cmocka_unit_test(a_merge_that_fails_keeps_the_adapter_and_says_how_to_merge),
    };
    struct CMUnitTest tests[COUNT_OF(endings) + COUNT_OF(others)];
    for (int i = 0; i < COUNT_OF(endings); i++)
        tests[i] = (struct CMUnitTest){
            .name = endings[i].name, .test_func = the_work_is_kept, .initial_state = (void *)&endings[i]};
    memcpy(tests + COUNT_OF(endings), others, sizeof others);
    return cmocka_run_group_tests(tests, train_undisturbed, NULL);
}
