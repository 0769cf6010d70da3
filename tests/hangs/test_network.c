/* Ranks on several hosts, which are network namespaces. */
#include <stdio.h>

#include "tests/hangs/jobs.h"
#include "tests/support/training.h"

#define NETWORK "tests/hangs/network.sh"

static void need_namespaces(void) {
    Process probe = start(NETWORK " probe");
    finish(&probe, 30);
    if (probe.status == 0) return;
    printf("[  SKIPPED ] this needs iproute2, and the right to make network namespaces: %s\n", first_line(probe.err));
    skip();
}

static Job start_cutting(const char *cables) {
    Job job = {.output = fresh_path("out")};
    job.process =
        start(NETWORK " cut '%s' %s/running %s endless 2 %s", cables, job.output, built("tests/hangs/toy"), job.output);
    return job;
}

static void a_cut_link_ends_every_rank_and_names_the_host(void **state) {
    (void)state;
    need_mpi();
    need_namespaces();
    Job jobs[] = {start_cutting("data-b"), start_cutting("data-a control-a")};
    const int culprits[] = {1, 0};
    for (int i = 0; i < 2; i++) {
        job_finish(&jobs[i], 0);
        assert_contains(jobs[i].process.out, "ranks before the cut: 3\n");
        assert_contains(jobs[i].process.out, "ranks left: 0,");
        assert_contains(jobs[i].process.err, string("on host %c", 'a' + culprits[i]));
        assert_names_only(jobs[i].process.err, culprits[i]); /* the rank that is cut off may report too */
        assert_names_only(first_line(explained(jobs[i].output)), culprits[i]);
    }
    assert_contains(jobs[0].process.out, "mpirun's status: 3\n");
}

static void a_transfer_that_outlasts_the_timeout_is_no_stall(void **state) {
    (void)state;
    need_mpi();
    need_namespaces();
    Process job = run(0, NETWORK " slow 160mbit %s long_transfer 2 %s", built("tests/hangs/toy"), fresh_path("out"));
    assert_true(strtod(job.out, NULL) > 2); /* 64 MiB at 20 MB/s cannot take less */
}

/* Without mpirun */

#define TWO_NODES "'a,NODE_RANK=0 b,NODE_RANK=1'"

static const char *trainer(const char *output, int steps) {
    return string("%s train " FIXTURE "/flags.json --device cpu --per_device_train_batch_size 1 --save_steps 2 "
                  "--lr_scheduler_type constant --max_steps %d --output_dir %s",
                  built("lockstep"), steps, output);
}

static void two_nodes_of_eight_train_and_resume_under_mpi(void **state) {
    (void)state;
    need_namespaces();
    const char *whole = fresh_path("whole"), *resumed = fresh_path("resumed");
    /* ms-swift's examples give node 0 the loopback address. */
    const char *out = run(0,
                          NETWORK " nodes 'a,MASTER_ADDR=127.0.0.1 b,NODE_RANK=1,LOCKSTEP_LISTEN_ADDR=10.0.1.2' - "
                                  "NNODES=2 NPROC_PER_NODE=8 %s",
                          trainer(whole, 4))
                          .out;
    assert_contains(out, "verified for 16 ranks");
    assert_contains(out, "a: status 0\n");
    assert_contains(out, "b: status 0\n");
    need_mpi();
    run(0, "mkdir %s && cp -r %s/checkpoint-2 %s", resumed, whole, resumed);
    assert_contains(run(0, NETWORK " mpirun a:8,b:8 %s", trainer(resumed, 4)).out, "Resuming");
    assert_same_file(string("%s/model.safetensors", whole), string("%s/model.safetensors", resumed));
}

static int count_of(const char *part, const char *text) {
    int count = 0;
    for (const char *at = strstr(text, part); at; at = strstr(at + 1, part)) count++;
    return count;
}

static void every_node_says_what_is_wrong(void **state) {
    (void)state;
    need_namespaces();
    static const struct {
        const char *nodes, *variables, *fault;
        const char *said[5];
    } cases[] = {
        {TWO_NODES,
         "NNODES=3",
         "",
         {"a: lockstep: rank 4 and rank 5, of node 2, did not come",
          "b: lockstep: rank 4 and rank 5, of node 2, did not come", "a: status 3", "b: status 3"}},
        {"b,NODE_RANK=1",
         "NNODES=2",
         "",
         {"b: lockstep: rank 0, of node 0, did not answer at port 29500 of 10.0.1.1", "b: status 3"}},
        {"'a b'",
         "NNODES=2",
         "",
         {"a: lockstep: rank 0 is claimed twice", "b: lockstep: rank 0 is claimed twice", "a: status 2",
          "b: status 2"}},
        {"'a b,NODE_RANK=1 c,NODE_RANK=1'",
         "NNODES=3",
         "",
         {"a: lockstep: rank 2 is claimed twice", "c: lockstep: rank 2 is claimed twice", "on host b", "on host c"}},
        {TWO_NODES,
         "NNODES=2 MASTER_ADDR=10.0.1.3",
         "",
         {"a: lockstep: rank 0 cannot reach itself at port 29500 of 10.0.1.3",
          "b: lockstep: rank 0, of node 0, did not answer at port 29500 of 10.0.1.3"}},
        {TWO_NODES,
         "NNODES=2 MASTER_ADDR=nowhere.invalid",
         "",
         {"a: lockstep: rank 0 cannot reach itself at port 29500 of nowhere.invalid", "b: status 3"}},
        {"'a,LOCKSTEP_SECRET=one b,NODE_RANK=1,LOCKSTEP_SECRET=other'",
         "NNODES=2",
         "",
         {"a: lockstep: rank 2 and rank 3, of node 1, did not come", "calls were refused",
          "b: lockstep: port 29500 of 10.0.1.1 is in use by another job", "b: status 2"}},
        {TWO_NODES,
         "NNODES=2",
         "stall:rank=3,at=6",
         {"a: lockstep: rank 3 made no progress", "b: lockstep: rank 3 made no progress", "The fault is on node 1.",
          "b: status 3"}},
        {TWO_NODES,
         "NNODES=2",
         "crash:rank=3,at=6",
         {"a: lockstep: rank 3 stopped answering", "b: lockstep: rank 3 was ended by signal 9", "a: status 3",
          "b: status 137"}},
    };
    Process jobs[COUNT_OF(cases)];
    for (int i = 0; i < COUNT_OF(cases); i++)
        jobs[i] = start(NETWORK " nodes %s - NPROC_PER_NODE=2 %s %s three_steps 3 %s %s", cases[i].nodes,
                        cases[i].variables, built("tests/hangs/toy"), fresh_path("out"), cases[i].fault);
    for (int i = 0; i < COUNT_OF(cases); i++) {
        finish(&jobs[i], 60);
        for (int j = 0; cases[i].said[j]; j++) assert_contains(jobs[i].out, cases[i].said[j]);
        assert_contains(jobs[i].out, "ranks left: 0,");
        assert_int_equal(count_of("lockstep: ", jobs[i].out) - count_of(" fires at ", jobs[i].out),
                         count_of(": status ", jobs[i].out));
    }
}

static void assert_ended_in_time(const Process *job, double timeout) {
    const char *last = "ranks left: 0, after ";
    assert_contains(job->out, "a: status 3\n");
    assert_contains(job->out, last);
    assert_true(strtod(strstr(job->out, last) + strlen(last), NULL) < timeout + 5);
}

static void a_node_of_eight_that_is_absent_or_cut_off_is_named_in_time(void **state) {
    (void)state;
    need_namespaces();
    const char *output = fresh_path("out"), *variables = "NNODES=2 NPROC_PER_NODE=8";
    Process absent = start(NETWORK " nodes a - %s %s --stall_timeout 3", variables, trainer(fresh_path("out"), 4));
    Process cut = run(0, NETWORK " nodes " TWO_NODES " %s/metrics.jsonl %s %s --stall_timeout 3", output, variables,
                      trainer(output, 1000000));
    finish(&absent, 60);
    assert_contains(absent.out, "a: lockstep: rank 8 to rank 15, of node 1, did not come");
    assert_ended_in_time(&absent, 3);
    assert_contains(cut.out, "a: lockstep: rank 8 to rank 15 stopped answering");
    assert_contains(cut.out, "on host b");
    assert_contains(cut.out, "a: The fault is on node 1.");
    assert_contains(cut.out, "b: status 3\n");
    assert_ended_in_time(&cut, 3);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_cut_link_ends_every_rank_and_names_the_host),
        cmocka_unit_test(a_transfer_that_outlasts_the_timeout_is_no_stall),
        cmocka_unit_test(two_nodes_of_eight_train_and_resume_under_mpi),
        cmocka_unit_test(every_node_says_what_is_wrong),
        cmocka_unit_test(a_node_of_eight_that_is_absent_or_cut_off_is_named_in_time),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
