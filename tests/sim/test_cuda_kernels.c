/* The kernel cases on the simulated GPU, and then the simulator's own test: it must catch each bug planted in them. */
#include "tests/support/support.h"

#include <math.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/kernels/cases.h"
#include "tests/sim/bugs.h"
#include "tests/sim/probes.h"

static const Backend *gpu;

/* Runs the function in a child process, and returns what it printed if it failed, or NULL. */
static const char *failure_of(void (*function)(void)) {
    const char *log = fresh_path("log");
    fflush(NULL);
    pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        setenv("CMOCKA_TEST_ABORT", "1", 1);
        if (!freopen(log, "w", stdout) || dup2(fileno(stdout), STDERR_FILENO) < 0) _exit(0);
        function();
        _exit(0);
    }
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    return status ? read_text(log) : NULL;
}

/* Runs the cases that reach the planted file's barriers and waits. */
static void run_cases_with_the_bug(void) {
    static const char *const reach[][2] = {
        {"attention.cu", "test_attention"}, {"grouped.cu", "test_grouped_linear"}, {"tile.cuh", "test_grouped_linear"},
        {"routing.cu", "test_sort_routes"}, {"reduce.cuh", "test_rope"},           {"reduce.cuh", "test_norm"},
        {"sums.cu", "test_column_sums"},    {"delta_rule.cu", "test_delta_rule"},
    };
    for (int i = 0; i < COUNT_OF(reach); i++) {
        if (!strstr(simulated_bugs()->planted_at.file, reach[i][0])) continue;
        setenv("LOCKSTEP_CASES", reach[i][1], 1);
        if (run_kernel_cases(gpu)) _exit(1);
    }
}

/* Plants the bug at each of its sites in turn, in files whose name holds `within`. */
static void assert_caught_everywhere(Bug bug, const char *within) {
#ifdef __SANITIZE_ADDRESS__
    skip(); /* slow, and the sanitizers have nothing to say of a bug that is planted */
#endif
    Bugs *bugs = simulated_bugs();
    int planted = 0, missed = 0;
    for (int i = 0; i < bugs->site_count[bug]; i++) {
        Site site = bugs->sites[bug][i];
        if (!strstr(site.file, within)) continue;
        bugs->bug = bug;
        bugs->planted_at = site;
        planted++;
        if (!failure_of(run_cases_with_the_bug)) {
            print_error("missed at %s:%d\n", site.file, site.line);
            missed++;
        }
        bugs->planted_at.line = 0;
    }
    print_message("caught %d of %d\n", planted - missed, planted);
    assert_true(planted > 0 && missed == 0);
}

#define TEST(name) static void name(__attribute__((unused)) void **state)

TEST(no_matrix_load_has_a_bank_conflict) {
    Bugs *bugs = simulated_bugs();
    assert_true(bugs->matrix_loads > 0);
    assert_int_equal(bugs->bank_conflicts, 0);
    load_quarters_with_no_permutation();
    assert_int_equal(bugs->bank_conflicts, 4);
}

TEST(with_no_bug_nothing_is_caught) {
    simulated_bugs()->planted_at = (Site){"sums.cu", 0};
    assert_null(failure_of(run_cases_with_the_bug));
}

TEST(each_lost_barrier_is_caught) { assert_caught_everywhere(LOST_BARRIER, ""); }
TEST(each_lost_warp_barrier_is_caught) { assert_caught_everywhere(LOST_WARP_BARRIER, ""); }
TEST(each_lost_wait_is_caught) { assert_caught_everywhere(LOST_WAIT, ""); }
TEST(each_wait_that_is_one_group_short_is_caught) { assert_caught_everywhere(WAIT_OFF_BY_ONE, ""); }
/* Attention waits for all of its copies, so it needs no empty group. */
TEST(a_lost_empty_group_is_caught) { assert_caught_everywhere(LOST_EMPTY_COMMIT, "grouped.cu"); }

TEST(the_fp32_product_is_what_the_simulator_runs) { assert_true(fp32_mma_matches_its_twin()); }

TEST(shared_memory_is_poison_until_the_wait) {
    float seen[3];
    watch_a_copy(seen);
    assert_true(isnan(seen[0]) && isnan(seen[1]) && seen[2] == 1);
}

static void assert_refused(void (*probe)(void), const char *cause) {
    const char *message = failure_of(probe);
    assert_non_null(message);
    assert_contains(message, "probes.cu:");
    assert_contains(message, cause);
}

TEST(a_broken_rule_is_refused_with_its_line) {
    assert_refused(shuffle_in_one_branch, "only some lanes");
    assert_refused(barrier_in_one_warp, "only some threads");
    assert_refused(copy_from_a_misaligned_address, "misaligned");
    assert_refused(load_quarters_past_shared_memory, "outside shared memory");
}

int main(void) {
    Error err;
    gpu = cuda_backend(&(CudaOptions){.local_ranks = 1}, &err);
    if (!gpu) return error_report(&err, 1);
    int failures = run_kernel_cases(gpu);
    if (failures || getenv("LOCKSTEP_CASES")) return failures; /* the rest needs all of the cases to have passed */
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_matrix_load_has_a_bank_conflict),
        cmocka_unit_test(with_no_bug_nothing_is_caught),
        cmocka_unit_test(each_lost_barrier_is_caught),
        cmocka_unit_test(each_lost_warp_barrier_is_caught),
        cmocka_unit_test(each_lost_wait_is_caught),
        cmocka_unit_test(each_wait_that_is_one_group_short_is_caught),
        cmocka_unit_test(a_lost_empty_group_is_caught),
        cmocka_unit_test(the_fp32_product_is_what_the_simulator_runs),
        cmocka_unit_test(shared_memory_is_poison_until_the_wait),
        cmocka_unit_test(a_broken_rule_is_refused_with_its_line),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
