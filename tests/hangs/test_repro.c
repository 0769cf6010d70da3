/* `lockstep repro`: each scenario shows its signature, live ranks stall where the verifier says, and a user's own
 * scenario gets the outcome that its input decides. */
#include <string.h>

#include "base/number.h"
#include "tests/hangs/jobs.h"

static const struct {
    const char *name, *parts[4];
} SCENARIOS[] = {
    {"r1-moe-routing", {"first diverge in step 1,", "pair different tensors in silence", "with 0 steps finished"}},
    {"r2-text-only-rank", {"ALLREDUCE, NumelIn=1, NumelOut=1", "(the bucket that ends", "with 4 steps finished"}},
    {"r3-cut-image", {"475 other tokens and 549 image slots", "1098 slots for 4608 rows", "exits 2"}},
    {"r4-absent-rank",
     {"Init START, nranks 16", "lockstep: rank 15 did not", "rank 8 to rank 15, of node 1, did not come",
      "stopped answering ...\n    The fault is on node 1."}},
    {"r5-forked-loader", {"encodes 4 of 5 samples", "on 2 ranks exits 0", "exits 3", "while loading "}},
    {"unequal-packs", {"after its last batch", "with 2 steps finished", "on 2 ranks exits 0"}},
    {"wrong-pairing", {"ends with no error", "gradient 14% wrong", "on 2 ranks exits 0"}},
};

static void each_scenario_is_reproduced_from_an_installed_copy(void **state) {
    (void)state;
    const char *prefix = fresh_path("prefix");
    run(0, "mkdir -p %s/bin %s/tmp %s/share/lockstep && cp %s %s/bin && cp -r configs %s/share/lockstep", prefix,
        prefix, prefix, built("lockstep"), prefix, prefix);
    for (int i = 0; i < COUNT_OF(SCENARIOS); i++) {
        const char *out =
            run(0, "cd / && TMPDIR=%s/tmp %s/bin/lockstep repro %s", prefix, prefix, SCENARIOS[i].name).out;
        for (int j = 0; j < COUNT_OF(SCENARIOS[i].parts) && SCENARIOS[i].parts[j]; j++)
            assert_contains(out, SCENARIOS[i].parts[j]);
        assert_contains(out, "a mechanism, not what happened");
        assert_contains(out, "\nControl: ");
    }
    run(0, "rmdir %s/tmp", prefix); /* nothing was left in it */
}

static void the_output_repeats_and_needs_no_mpirun(void **state) {
    (void)state;
    assert_string_equal(run(0, "PATH=/none WORLD_SIZE=4 RANK=3 %s repro r1-moe-routing", lockstep(1)).out,
                        run(0, "%s repro R1", lockstep(1)).out);
}

/* The tensor in which the verifier last saw a rank stop. */
static const char *foretold_stop(const char *out, int rank) {
    const char *line = strstr(strstr(out, "in silence"), string("rank %d", rank)), *name = strchr(line, '(') + 1;
    return string("%.*s", (int)strcspn(name, ")"), name);
}

static void live_ranks_stall_where_the_verifier_says(void **state) {
    (void)state;
    Job routing = job_start(2, string("%s repro r1 --live --stall_timeout 3", lockstep(1))),
        forked = job_start(1, string("%s repro r5 --live --stall_timeout 3", lockstep(1)));
    job_finish(&routing, EXIT_JOB_FAILED);
    assert_contains(report_of(&routing), "the ranks diverged");
    for (int rank = 0; rank < 2; rank++)
        assert_contains(first_line(strstr(report_of(&routing), string("rank %d", rank))),
                        string("(gather %s)", foretold_stop(routing.process.out, rank)));
    job_finish(&forked, EXIT_JOB_FAILED);
    assert_contains(report_of(&forked), "rank 0 made no progress");
    assert_contains(run(0, "%s repro wrong-pairing --live", lockstep(2)).out, "Live, 28 gathers brought");
}

static Process run_own(int status, const char *members) {
    const char *path = fresh_path("own.json");
    write_text(path, string("{\"name\": \"mine\", \"ranks\": 2, \"flags\": {\"model_name_or_path\": "
                            "\"tests/fixture/model\", \"meta_path\": \"tests/fixture/meta.json\", \"max_steps\": 3, "
                            "\"force_image_size\": 56, \"per_device_train_batch_size\": 1}, %s}",
                            members));
    return run(status, "%s repro %s", lockstep(1), path);
}

static void a_scenario_of_ones_own_is_judged_by_what_happens(void **state) {
    (void)state;
    assert_contains(run_own(0, "\"outcome\": \"stall\", \"peer\": {\"experts\": \"block\"}").out, "(patches)");
    assert_contains(run_own(1, "\"outcome\": \"stall\", \"peer\": {\"batches\": \"same\"}").out, "not reproduced");
    assert_contains(run_own(1, "\"outcome\": \"stall\", \"controls\": [{\"name\": \"no change\"}]").out, "NOT AS");
    run_own(1, "\"outcome\": \"cut-image\"");
    run_own(1, "\"outcome\": \"frozen-loader\"");
}

static void bad_requests_are_refused(void **state) {
    (void)state;
    assert_contains(run_own(2, "\"outcome\": \"hang\"").err, "own.json: \"outcome\" is \"hang\"; write one of");
    assert_contains(run_own(2, "\"outcome\": \"stall\", \"peer\": {\"expert\": \"all\"}").err, "expert");
    assert_contains(run_own(2, "\"outcome\": \"stall\", \"controls\": [1]").err, "a list of objects");
    assert_contains(run(2, "%s repro r9", lockstep(1)).err, "unequal-packs");
    assert_contains(run(2, "%s repro r1 --live", lockstep(1)).err, "mpirun -np");
    assert_contains(run(2, "%s repro r1", lockstep(2)).err, "add --live");
    assert_contains(run(2, "%s train --live", lockstep(1)).err, "not a flag of `train`");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_scenario_is_reproduced_from_an_installed_copy),
        cmocka_unit_test(the_output_repeats_and_needs_no_mpirun),
        cmocka_unit_test(live_ranks_stall_where_the_verifier_says),
        cmocka_unit_test(a_scenario_of_ones_own_is_judged_by_what_happens),
        cmocka_unit_test(bad_requests_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
