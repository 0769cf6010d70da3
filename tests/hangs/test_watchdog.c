/* The transport, the watchdog and the recorder, in real processes. Stalled jobs sleep, so several run at once. */
#include <signal.h>
#include <unistd.h>

#include "base/progress.h"
#include "dist/watchdog/flight.h"
#include "tests/hangs/jobs.h"

#define TIMEOUT 2.0

/* A row of the tables below: a job, the rank that its report must name or -1, and what the report must say. */
typedef struct {
    int ranks;
    const char *scene, *fault;
    int culprit;
    const char *words[3];
} Case;

static void play(const Case *cases, int count) {
    Job jobs[16];
    for (int i = 0; i < count; i++) {
        jobs[i] = toy_start(cases[i].ranks, cases[i].scene, TIMEOUT, cases[i].fault);
        sleep_seconds(0.2);
    }
    for (int i = 0; i < count; i++) {
        job_finish(&jobs[i], EXIT_JOB_FAILED);
        const char *report = report_of(&jobs[i]);
        assert_names_only(cases[i].culprit < 0 ? first_line(report) : report, cases[i].culprit);
        for (int w = 0; w < 3 && cases[i].words[w]; w++) assert_contains(report, cases[i].words[w]);
        if (strstr(report, "lockstep explain"))
            assert_string_equal(first_line(explained(jobs[i].output)), first_line(report));
    }
}

static void collectives_deliver_every_byte_in_every_group(void **state) {
    (void)state;
    for (int ranks = 1; ranks <= 6; ranks += ranks < 5 ? 4 : 1) {
        Job job = toy_start(ranks, "collectives", 60, NULL);
        job_finish(&job, 0);
        assert_contains(first_line(explained(job.output)), "ended cleanly");
    }
}

static void one_report_names_the_culprit_and_its_place(void **state) {
    (void)state;
    static const Case cases[] = {
        {3,
         "three_steps",
         "stall:rank=1,at=gather.4",
         1,
         {"no progress", "step 2 (training), in operation 5 (gather layer.0)", "on host "}},
        {4,
         "three_steps",
         "stop:rank=0,at=forward.1,step=3",
         0,
         {"stopped answering", "3 others were only waiting", "step 3"}},
        {2, "three_steps", "error:rank=1,at=6", 1, {"failed", "operation 6 (forward layer.0)", "injected"}},
        {2, "three_steps", "error:rank=0,at=file.2", 0, {"No space left"}},
        {1, "three_steps", "stall:rank=0,at=sample.2", 0, {"while loading toy.jsonl:2"}},
        {2, "three_steps", "stall:rank=1,at=finishing", 1, {"finishing"}},
        {3, "broken_collective", NULL, 2, {"stopped answering"}},
        {3, "hung_kernel", NULL, 2, {"no progress", "(backward layer.5)"}},
    };
    play(cases, COUNT_OF(cases));
}

static void start_up_and_blameless_stalls_are_told_apart(void **state) {
    (void)state;
    bool by_mpi = starter == BY_MPIRUN;
    const Case cases[] = {
        {3,
         "three_steps",
         "stall:rank=2,at=launching",
         2,
         {by_mpi ? "stuck in MPI's own start-up" : "did not come to port"}},
        {3,
         "three_steps",
         "stop:rank=0,at=launching",
         0,
         {by_mpi ? "stuck in MPI's own start-up" : "did not answer at port"}},
        {3, "three_steps", "stall:rank=0,at=starting", 0, {"roll call"}},
        {1, "three_steps", "stall:rank=0,at=starting", 0, {"no progress", "at starting"}},
        {2, "dead_link", NULL, -1, {"the link is at fault", "(reduce layer.7)"}},
        {2, "hung_device_link", NULL, -1, {"the link is at fault", "(reduce layer.5)"}},
        {3, "divergence", NULL, -1, {"diverged", "rank 2: starting, in operation 2 (gather loss)"}},
        {2, "early_return", NULL, -1, {"diverged", "rank 1: finishing"}},
    };
    play(cases, COUNT_OF(cases));
}

static void slow_work_and_pauses_are_no_stall(void **state) {
    (void)state;
    Job alone = toy_start(3, "lone_work", TIMEOUT, NULL), job = toy_start(3, "endless", TIMEOUT, NULL);
    job_await_running(&job);
    kill(job_pid(&job, 0), SIGSTOP);
    sleep_seconds(TIMEOUT / 4);
    kill(job_pid(&job, 0), SIGCONT);
    sleep_seconds(0.3);
    job_signal_all(&job, SIGSTOP);
    sleep_seconds(2 * TIMEOUT);
    job_signal_all(&job, SIGCONT);
    sleep_seconds(1);
    assert_contains(first_line(explained(job.output)), "still running");
    job_signal_all(&job, SIGSTOP); /* so that all records end at one moment */
    job_signal_all(&job, SIGKILL);
    job_finish(&job, 128 + SIGKILL);
    if (job.starter == BY_MPIRUN)
        assert_lacks(job.process.err, "lockstep:");
    else
        assert_contains(report_of(&job), "was ended by signal 9");
    assert_contains(first_line(explained(job.output)), "no rank is seen at fault");
    job_finish(&alone, 0);
}

static void the_dead_are_named(void **state) {
    (void)state;
    Job killed = toy_start(3, "three_steps", 60, "crash:rank=1,at=forward.2"),
        crashed = toy_start(2, "segfault", 60, NULL);
    Job hubs = toy_start(4, "endless", TIMEOUT, NULL);
    job_await_running(&hubs);
    kill(job_pid(&hubs, 0), SIGSTOP);
    kill(job_pid(&hubs, 3), SIGSTOP);

    job_finish(&killed, 128 + SIGKILL);
    const char *text = explained(killed.output);
    assert_names_only(first_line(text), 1);
    assert_contains(first_line(text), "step 2 (training)");
    assert_contains(text, "waiting   step 2 (training), in operation 7 (gather loss)");

    finish(&crashed.process, 60); /* the status is the launcher's, or a sanitizer's */
    text = first_line(explained(crashed.output));
    assert_names_only(text, 1);
    assert_contains(text, "crashed (Segmentation fault)");
    assert_contains(text, "toy.jsonl:41");

    job_finish(&hubs, EXIT_JOB_FAILED);
    assert_contains(report_of(&hubs), "rank 0 and rank 3 stopped answering");

    /* A later, smaller run in the same folder, with a record of the earlier one put back. */
    const char *old = fresh_path("old.rec"), *record = string("%s/flight/rank-2.rec", killed.output);
    run(0, "cp %s %s && %s three_steps 60 %s", record, old, built("tests/hangs/toy"), killed.output);
    assert_false(path_exists(record));
    run(0, "cp %s %s", old, record);
    assert_contains(first_line(explained(killed.output)), "ended cleanly");
    assert_int_equal(strtol(run(0, "stat -c %%s %s", old).out, NULL, 10), sizeof(FlightRecord));
}

static void foreign_launchers_and_bad_faults_are_refused(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"PMI_RANK=0 PMI_SIZE=2", "", "each would train alone"},
        {"", "stall:rank=1,at=3", "ranks are 0 to 0"},
        {"", "stall:rank=0", "KIND:rank=R,at=OP"},
        {"", "stall:rank=0,at=gather.0", "KIND:rank=R,at=OP"},
        {"", "hang:rank=0,at=3", "KIND:rank=R,at=OP"},
    };
    const char *toy = string("%s three_steps 60 %s", built("tests/hangs/toy"), fresh_path("out"));
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_contains(run(EXIT_BAD_INPUT, "%s %s %s", cases[i][0], toy, cases[i][1]).err, cases[i][2]);
    run(0, "SLURM_NTASKS=8 SLURM_PROCID=0 %s", toy); /* a batch script's own shell */
    run(0, "TORCHELASTIC_RUN_ID=x RANK=0 WORLD_SIZE=1 %s", toy);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(collectives_deliver_every_byte_in_every_group),
        cmocka_unit_test(one_report_names_the_culprit_and_its_place),
        cmocka_unit_test(start_up_and_blameless_stalls_are_told_apart),
        cmocka_unit_test(slow_work_and_pauses_are_no_stall),
        cmocka_unit_test(the_dead_are_named),
        cmocka_unit_test(foreign_launchers_and_bad_faults_are_refused),
    };
    int failed = HAS_MPI ? cmocka_run_group_tests_name("over MPI", tests, NULL, NULL) : 0;
    starter = BY_ITSELF;
    return failed + cmocka_run_group_tests_name("over TCP", tests, NULL, NULL);
}
