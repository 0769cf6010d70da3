/* Seeded faults in the real trainer: test_campaign [RUNS [SEED [FIRST [TIMEOUT]]]]. Clean runs first show which phases
 * and kinds of operation exist. The runs then go through every pairing of those with a kind of fault, on varied ranks,
 * and over MPI and TCP in turn. Those numbered below FIRST are left out, so a campaign can go on from a run that
 * failed. On a machine so busy that a rank waits TIMEOUT seconds for a core, the watchdog rightly names that rank
 * instead. */
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>

#include "base/progress.h"
#include "base/random.h"
#include "dist/watchdog/flight.h"
#include "tests/hangs/jobs.h"

enum { STEPS = 3, SAMPLES = 6, MOST_AT_ONCE = 12, MOST_STARTING = 2, QUICK_RUNS = 10 };
typedef enum { STALL, CRASH, ERROR, SPOIL, STOP, FAULTS } Fault;

static const char *const fault_names[FAULTS] = {"stall", "crash", "error", "nan", "stop"};

static struct {
    int ranks, ep_size;
    FlightRecord clean; /* rank 0's, of a run with no fault */
} layouts[] = {
    {.ranks = 1, .ep_size = 1}, {.ranks = 2, .ep_size = 2}, {.ranks = 3, .ep_size = 1},
    {.ranks = 4, .ep_size = 2}, {.ranks = 6, .ep_size = 3},
};

/* A kind of operation within a phase or, with no kind, a point that --fault knows by name. */
typedef struct {
    const char *phase, *kind;
} Site;

static Site sites[128];
static int n_sites, runs = QUICK_RUNS, first_run, timeout = 2;
static uint64_t seed = 1;

typedef struct {
    int number;
    Job job;
    Fault fault;
    Site site;
    int culprit;
    int64_t serial; /* or 0 */
    double started, fired;
} Trial;

static struct {
    int of_fault[FAULTS], of_rank_0, over_tcp, unrecorded;
    double slowest;
} tally;

static Job start_trainer(int layout, const char *flags) {
    return job_start(
        layouts[layout].ranks,
        string("%s train tests/fixture/flags.json --model_name_or_path tests/fixture/model --meta_path "
               "tests/fixture/meta.json --eval_meta_path tests/fixture/meta.json --output_dir OUTPUT --device cpu "
               "--index_cache none --max_steps %d --per_device_train_batch_size 1 --save_steps 2 --eval_strategy steps "
               "--eval_steps 2 --expert_parallel_size %d %s",
               built("lockstep"), STEPS, layouts[layout].ep_size, flags));
}

static bool is_site(Site site, const char *phase, const char *kind) {
    return !strcmp(site.phase, phase) && !strcmp(site.kind, kind);
}

static void add_site(const char *phase, const char *kind) {
    for (int i = 0; i < n_sites; i++)
        if (is_site(sites[i], phase, kind)) return;
    assert_true(n_sites < COUNT_OF(sites));
    sites[n_sites++] = (Site){phase, kind};
}

static void survey(void) {
    static const char *const named[] = {"launching", "starting", "sample", "file", "finishing"};
    for (int i = 0; i < COUNT_OF(named); i++) add_site(named[i], "");
    Job jobs[COUNT_OF(layouts)];
    for (int i = 0; i < COUNT_OF(layouts); i++) jobs[i] = start_trainer(i, "");
    for (int i = 0; i < COUNT_OF(layouts); i++) {
        FlightRecord *record = &layouts[i].clean;
        bool running;
        Error err;
        job_finish(&jobs[i], 0);
        assert_ok(flight_read(string("%s/flight/rank-0.rec", jobs[i].output), record, &running, &err), err);
        assert_in_range(record->count, 100, FLIGHT_PLACES);
        for (const Place *p = record->places; p < record->places + record->count; p++) {
            add_site(p->phase, "");
            add_site(p->phase, p->kind);
        }
    }
}

/* Chooses one of the site's operations. A NaN needs a later step to spoil, and a sample on every rank. */
static bool aim(Trial *trial, int layout, uint64_t key) {
    const FlightRecord *record = &layouts[layout].clean;
    if (trial->fault == SPOIL && SAMPLES % layouts[layout].ranks) return false;
    if (trial->fault == STOP && layouts[layout].ranks == 1) return false; /* that is a suspended job, and no stall */
    if (!trial->site.kind[0]) return layouts[layout].ranks > 1 || !is_site(trial->site, "launching", "");
    int found = 0;
    for (const Place *p = record->places; p < record->places + record->count; p++)
        if (is_site(trial->site, p->phase, p->kind) && (trial->fault != SPOIL || p->step < STEPS) &&
            random_below(key, p->serial, ++found) == 0)
            trial->serial = p->serial;
    return found > 0;
}

/* What follows `at=`. Every rank loads two samples and changes two files; rank 0 changes many more files. */
static const char *point_of(const Trial *trial, uint64_t key) {
    if (trial->serial) return string("%lld", (long long)trial->serial);
    bool is_file = is_site(trial->site, "file", "");
    if (!is_file && !is_site(trial->site, "sample", "")) return trial->site.phase;
    int most = is_file && trial->culprit == 0 ? 40 : 2;
    return string("%s.%d", trial->site.phase, 1 + (int)random_below(key, 4, most));
}

static Trial start_trial(int number) {
    uint64_t key = random_key(seed, number);
    int site = (int)(runs < n_sites ? random_below(key, 0, n_sites) : number % n_sites);
    Trial trial = {
        .number = number, .site = sites[site], .fault = (runs < n_sites ? number : number / n_sites + site) % FAULTS};
    if (trial.fault == SPOIL && is_site(trial.site, "finishing", "")) trial.fault = STALL;
    int layout = (int)random_below(key, 1, COUNT_OF(layouts));
    for (int tries = 0; !aim(&trial, layout, random_key(key, 2)); layout = (layout + 1) % COUNT_OF(layouts))
        assert_true(++tries < COUNT_OF(layouts));
    trial.culprit = (int)random_below(key, 3, layouts[layout].ranks);
    const char *at = point_of(&trial, key);
    if (HAS_MPI) starter = (runs < n_sites ? number : number / n_sites) % STARTERS;
    trial.job = start_trainer(layout, string("--stall_timeout %d --fault %s:rank=%d,at=%s", timeout,
                                             fault_names[trial.fault], trial.culprit, at));
    trial.started = clock_seconds();
    return trial;
}

static void check_place(const Trial *trial, const char *verdict) {
    assert_names_only(verdict, trial->culprit);
    if (!trial->serial) return;
    assert_contains(verdict, trial->site.phase);
    assert_contains(verdict, string("operation %lld (%s", (long long)trial->serial, trial->site.kind));
}

static bool has_records(const Job *job) {
    Process probe = start("%s explain %s", lockstep(1), job->output);
    finish(&probe, 60);
    return probe.status == 0;
}

static bool is_early(const Trial *trial) {
    return !strcmp(trial->site.phase, "launching") || !strcmp(trial->site.phase, "starting") ||
           is_site(trial->site, "file", "");
}

static void check_crash(Trial *trial) {
    Job *job = &trial->job;
    job_finish(job, 128 + SIGKILL);
    if (!is_early(trial) || has_records(job)) {
        check_place(trial, first_line(explained(job->output)));
        return;
    }
    tally.unrecorded++; /* before the output folder is claimed, only the launcher can know */
    if (job->starter == BY_ITSELF) assert_names_only(report_of(job), trial->culprit);
    const char *named = strstr(job->process.err, "process rank "); /* now and then, mpirun omits this */
    if (named) assert_contains(named, string("process rank %d with PID", trial->culprit));
}

static void check_nan(Trial *trial) {
    job_finish(&trial->job, 0);
    const char *report = first_line(report_of(&trial->job));
    const char *metrics = read_text(string("%s/metrics.jsonl", trial->job.output));
    assert_names_only(report, trial->culprit);
    assert_contains(report, "train.jsonl:");
    assert_contains(metrics, "\"skipped_updates\": 1");
    assert_lacks(metrics, "\"skipped_updates\": 2");
}

static void check_report(Trial *trial) {
    Job *job = &trial->job;
    bool disk_full = trial->fault == ERROR && is_site(trial->site, "file", "");
    job_finish(job, disk_full ? ANY_STATUS : EXIT_JOB_FAILED);
    const char *report = first_line(report_of(job));
    if (disk_full) assert_contains(report, "No space left");
    if (disk_full && job->process.status == EXIT_BAD_INPUT) { /* found before training; rank 0 goes unnamed in those */
        assert_names_only(report, trial->culprit ? trial->culprit : -1);
        return;
    }
    assert_int_equal(job->process.status, EXIT_JOB_FAILED);
    assert_names_only(report, trial->culprit);
    if (trial->fault != STOP || !is_early(trial)) check_place(trial, report);
    if (trial->fault == STALL && is_site(trial->site, "sample", "")) assert_contains(report, "train.jsonl:");
    if (!is_early(trial)) assert_string_equal(first_line(explained(job->output)), report);
}

/* Returns true once the trial has ended and passed. */
static bool poll_trial(Trial *trial) {
    siginfo_t info = {0};
    waitid(P_PID, trial->job.process.pid, &info, WEXITED | WNOHANG | WNOWAIT);
    if (!trial->fired && strstr(read_text(trial->job.process.err_path), " fires at ")) trial->fired = clock_seconds();
    double lasted = clock_seconds() - (trial->fired ? trial->fired : trial->started);
    if (!info.si_pid && lasted < 60) return false;
    print_message("run %d, %.1f s: %d ranks%s, %s", trial->number, lasted, trial->job.ranks,
                  trial->job.starter == BY_ITSELF ? " over TCP" : "", strstr(trial->job.process.command, "--fault"));
    print_message(" (%s %s)\n", trial->site.phase, trial->site.kind);
    if (!trial->fired) fail_msg("the job did not reach its fault:\n%s", read_text(trial->job.process.err_path));
    if (trial->fault == CRASH)
        check_crash(trial);
    else if (trial->fault == SPOIL)
        check_nan(trial);
    else
        check_report(trial);
    if (trial->fault != SPOIL) tally.slowest = fmax(tally.slowest, lasted);
    tally.of_fault[trial->fault]++;
    if (trial->culprit == 0) tally.of_rank_0++;
    if (trial->job.starter == BY_ITSELF) tally.over_tcp++;
    Error err;
    assert_ok(path_remove(trial->job.output, &err), err);
    return true;
}

/* A job keeps the cores busy until its fault. After that it mostly waits for its timeout. */
static bool has_room(const Trial *trials, int running) {
    int starting = 0;
    for (int i = 0; i < running; i++) starting += !trials[i].fired;
    return starting < MOST_STARTING && running < min64(2 + timeout, MOST_AT_ONCE);
}

static void every_fault_ends_the_job_and_names_its_rank(void **state) {
    (void)state;
    survey();
    Trial trials[MOST_AT_ONCE];
    for (int started = first_run, running = 0; started < runs || running > 0; sleep_seconds(0.05)) {
        if (started < runs && has_room(trials, running)) trials[running++] = start_trial(started++);
        for (int i = running - 1; i >= 0; i--)
            if (poll_trial(&trials[i])) trials[i] = trials[--running];
    }
    for (int i = 0; i < FAULTS; i++) print_message("%d %s, ", tally.of_fault[i], fault_names[i]);
    print_message("at %d sites; %d on rank 0; %d over TCP; %d crashes before any record; the slowest end took %.1f s "
                  "at a timeout of %d s\n",
                  n_sites, tally.of_rank_0, tally.over_tcp, tally.unrecorded, tally.slowest, timeout);
}

int main(int argc, char **argv) {
    if (argc > 1) runs = (int)strtol(argv[1], NULL, 10);
    if (argc > 2) seed = strtoull(argv[2], NULL, 10);
    if (argc > 3) first_run = (int)strtol(argv[3], NULL, 10);
    if (argc > 4) timeout = (int)strtol(argv[4], NULL, 10);
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_fault_ends_the_job_and_names_its_rank)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
