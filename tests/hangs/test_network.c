/* Ranks on three hosts, which are network namespaces, over TCP. */
#include <stdio.h>

#include "tests/hangs/jobs.h"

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
    need_namespaces();
    Process job = run(0, NETWORK " slow 160mbit %s long_transfer 2 %s", built("tests/hangs/toy"), fresh_path("out"));
    assert_true(strtod(job.out, NULL) > 2); /* 64 MiB at 20 MB/s cannot take less */
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_cut_link_ends_every_rank_and_names_the_host),
        cmocka_unit_test(a_transfer_that_outlasts_the_timeout_is_no_stall),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
