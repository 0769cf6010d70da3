#include "dist/watchdog/monitor.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/path.h"
#include "base/progress.h"
#include "dist/launch/launcher.h"
#include "dist/launch/spawn.h"
#include "dist/watchdog/heartbeat.h"
#include "dist/watchdog/sign_in.h"
#include "dist/watchdog/state.h"
#include "dist/watchdog/verdict.h"

static void exit_at_once(__attribute__((unused)) int signal) { _exit(EXIT_JOB_FAILED); }

_Noreturn void end_job(const char *report, int ranks_heard) {
    signal(SIGALRM, exit_at_once); /* standard error or the launcher may block too */
    alarm(2);
    flight_note_report(report, ranks_heard);
    state_lock();
    error_set(&watchdog.report, "%s", report);
    watchdog.own.ending = true;
    watchdog.reporting = true;
    watchdog.urgent = true;
    flight_note(&watchdog.own);
    Path output = watchdog.output;
    state_unlock();
    dprintf(STDERR_FILENO, "lockstep: %s", report);
    if (output.text[0])
        dprintf(STDERR_FILENO, "`lockstep explain %s` shows where each rank was.\n", path_quoted(output.text).text);
    flight_flush(0.5);
    if (watchdog.membership == JOINED && watchdog.own.ranks > 1) {
        sleep_seconds(2.5 * BEAT_SECONDS); /* for the others to hear, and to note it in their records */
        if (world_wire()->abort) world_wire()->abort(EXIT_JOB_FAILED);
    }
    spawn_abort();
    _exit(EXIT_JOB_FAILED);
}

/* While heartbeats travel */

/* OpenBLAS asks for a buffer of 128 MiB, and if it gets none, asks again for ever. So a rank that stands still at its
 * limit of memory fails with that cause, before it is taken for stuck. */
static void check_memory(const Status *status) {
    if (status->failed || status->waiting || status->idle < 0.7 * status->timeout) return;
    if (host_memory_has_room(129 << 20)) return;
    Str remedy = host_memory_remedy("free some, or use a larger machine");
    state_lock();
    snprintf(watchdog.own.error, sizeof watchdog.own.error, "out of host memory; %s", remedy.text);
    watchdog.own.failed = true;
    watchdog.urgent = true;
    state_unlock();
}

/* A rank that has been silent for so long has missed its beat. */
static double overdue_seconds(void) { return fmin(1 + 2 * heartbeat_period_seconds(), 0.8 * watchdog.own.timeout); }

/* How long a verdict must stand before this rank reports it: rank 0 goes first, then the other hub, then the rest.
 * A hub that hears a minority may be the one cut off, so it goes later. */
static double turn_seconds(int ranks_heard) {
    int rank = watchdog.own.rank, ranks = watchdog.own.ranks;
    if (!is_hub(rank, ranks)) return 2 + (double)rank / ranks;
    if (2 * ranks_heard < ranks) return rank == 0 ? 1.5 : 1.75;
    return rank == 0 ? 0 : 1;
}

/* After a sudden failure the others are given time to come to rest, and to be heard from there. */
static double settling_seconds(Verdict verdict) {
    return verdict.kind == FAILURE_ERROR && watchdog.own.ranks > 1 ? heartbeat_period_seconds() + BEAT_SECONDS : 0;
}

/* Adds to the others' silence, and returns how many ranks are not overdue. The caller holds the lock. */
static int age_statuses(double elapsed) {
    int ranks_heard = 0;
    watchdog.seen[heartbeat_index(watchdog.own.rank)] = watchdog.own;
    for (Status *s = watchdog.seen; s < watchdog.seen + watchdog.n_seen; s++) {
        if (s->rank != watchdog.own.rank) s->silence += elapsed;
        if (s->silence < overdue_seconds()) ranks_heard++;
    }
    return ranks_heard;
}

static void write_nodes(Verdict verdict, const Status *seen, int count, Text *report) {
    int *ranks = NEW(int, count), blamed = 0;
    for (int i = 0; i < count; i++)
        if (verdict_blames(verdict, &seen[i])) ranks[blamed++] = seen[i].rank;
    Str nodes = name_nodes(ranks, blamed, launched().ranks_per_node);
    if (nodes.text[0]) text_printf(report, "The fault is on %s.\n", nodes.text);
    free(ranks);
}

/* `seen` is a copy of the table, since reading a silent rank's record may block. */
static _Noreturn void report_verdict(Verdict verdict, Status *seen, int ranks_heard) {
    int count = watchdog.n_seen;
    int64_t run = seen[heartbeat_index(watchdog.own.rank)].run;
    verdict = verdict_as_seen_from(watchdog.own.host, verdict, seen, count);
    for (int i = 0; i < count; i++)
        if (verdict.kind == FAILURE_SILENT && verdict_blames(verdict, &seen[i])) flight_refresh(&seen[i], run);
    Text report = {0};
    verdict_write(verdict, seen, count, &report);
    write_nodes(verdict, seen, count, &report);
    end_job(report.data, ranks_heard);
}

/* `standing` is how long there has been a verdict. */
static void check_ranks(double elapsed, double *standing) {
    state_lock();
    int ranks_heard = age_statuses(elapsed);
    Verdict verdict = verdict_reach(watchdog.seen, watchdog.n_seen, watchdog.own.timeout, overdue_seconds());
    *standing = verdict.kind == NO_FAILURE ? 0 : *standing + elapsed;
    if (verdict.kind == NO_FAILURE || watchdog.own.ending ||
        *standing < turn_seconds(ranks_heard) + settling_seconds(verdict)) {
        state_unlock();
        return;
    }
    Status *seen = NEW(Status, watchdog.n_seen);
    memcpy(seen, watchdog.seen, watchdog.n_seen * sizeof *seen);
    state_unlock();
    report_verdict(verdict, seen, ranks_heard);
}

/* While the ranks join or leave, when nobody can be asked */

/* The ranks' deadlines differ, so that the launcher ends the rest after one message. */
static double deadline_alone(const Status *status) {
    if (status->ranks == 1) return status->timeout;
    return status->timeout + (status->rank == 0 ? 1.5 : 2.5 + fmin(status->rank, 10) / 10);
}

static bool still_joining_at(double seconds) {
    while (watchdog.membership == JOINING && status_now().idle < seconds) sleep_seconds(BEAT_SECONDS);
    return watchdog.membership == JOINING;
}

/* The first rank whose turn comes collects every file. One that finds its own gone leaves the report to that rank. */
void *sign_in_thread(void *output_folder) {
    Status status = status_now();
    if (!still_joining_at(status.timeout / 2) || !sign_in(output_folder, status.rank)) return NULL;
    bool stuck = still_joining_at(deadline_alone(&status) - 0.5);
    bool is_first = sign_out(output_folder, status.rank);
    if (!stuck) return NULL;
    Str names = is_first ? sign_absentees(output_folder, (World){status.rank, status.ranks}) : (Str){""};
    state_lock();
    watchdog.absentees = names;
    if (!is_first) watchdog.own.ending = true;
    state_unlock();
    return NULL;
}

static void check_alone(const Status *status, Membership membership) {
    if (status->idle < deadline_alone(status) || status->ending) return;
    Text report = {0};
    state_lock();
    if (watchdog.absentees.text[0])
        text_printf(&report, "%s did not sign in at the output folder, and the rest are ", watchdog.absentees.text);
    state_unlock();
    text_printf(&report, "stuck in %s's own %s after %.0f s, as seen from host %s\n%s\n",
                launched().by_mpi ? "MPI" : "lockstep", membership == JOINING ? "start-up" : "finalisation",
                status->idle, status->host,
                membership == JOINING ? "Some rank was never started or cannot be reached. Check the hosts' names, the "
                                        "firewall and the choice of network interface."
                                      : "The job's own work was done.");
    end_job(report.data, 1);
}

static void repeat_report(void) {
    state_lock();
    Error report = watchdog.report;
    state_unlock();
    if (report.text[0] && !watchdog.reporting) dprintf(STDERR_FILENO, "lockstep: %s", report.text);
}

void *monitor_thread(void *unused) {
    double before = clock_seconds(), standing = 0, since_the_end = 0;
    for (; watchdog.membership != UNWATCHED; sleep_seconds(BEAT_SECONDS)) {
        /* Time for which this process was suspended counts against nobody. */
        double now = clock_seconds(), elapsed = fmin(now - before, fmin(0.5, watchdog.own.timeout / 4));
        before = now;
        state_lock();
        watchdog.own.idle += elapsed;
        Membership membership = watchdog.membership;
        state_unlock();
        Status status = status_now();
        if (status.ending && since_the_end == 0) repeat_report();
        if (status.ending) since_the_end += elapsed;
        if (since_the_end > 1) _exit(EXIT_JOB_FAILED); /* the launcher has not done it */
        if (watchdog.terminated) continue;
        if (membership == JOINED) {
            check_memory(&status);
            check_ranks(elapsed, &standing);
        } else if (membership != UNWATCHED) {
            check_alone(&status, membership);
        }
    }
    return unused;
}
