/* The verdict on one of our own runs, and where each rank was, from the flight records. */
#include <math.h>
#include <stdlib.h>
#include <time.h>

#include "base/memory.h"
#include "dist/watchdog/verdict.h"
#include "tools/explain/explain.h"

/* A recorder writes every 0.1 s, and Open MPI lets the others outlive a killed rank by 2 s, or 0.5 s from version 5. */
#define EARLY_SECONDS 0.3

typedef struct {
    Status *seen; /* in rank order; `silence` is how long before the last record each ends */
    int count, running;
    FlightRecord *reporter; /* of those that reported, the one that heard most ranks */
    RankSet recorded;
} RecordedRun;

static int by_rank(const void *a, const void *b) { return ((const Status *)a)->rank - ((const Status *)b)->rank; }

/* Keeps only the newest run's records. */
static void add_record(RecordedRun *run, const FlightRecord *record, bool running) {
    const Status *status = &record->status;
    if (run->count && status->run < run->seen->run) return;
    if (run->count && status->run > run->seen->run) {
        *run = (RecordedRun){.seen = run->seen, .reporter = run->reporter};
        run->reporter->ranks_heard = 0;
    }
    if (status->rank >= MOST_RANKS || run->recorded.has[status->rank]) return;
    ranks_add(&run->recorded, status->rank);
    run->seen[run->count++] = *status;
    if (running) run->running++;
    if (record->ranks_heard > run->reporter->ranks_heard) *run->reporter = *record;
}

static bool read_run(const char *folder, RecordedRun *run, Error *err) {
    Listing listing;
    if (!folder_list(folder, &listing, err)) return false;
    error_set(err, "%s holds no flight record; the job ended before it had made one", escaped(folder).text);
    run->seen = NEW(Status, listing.count);
    FlightRecord *record = NEW(FlightRecord, 1);
    for (int i = 0; i < listing.count; i++) {
        bool running;
        if (ends_with(listing.names[i], ".rec") &&
            flight_read(path_join(folder, listing.names[i]).text, record, &running, err))
            add_record(run, record, running);
    }
    free(record);
    listing_free(&listing);
    qsort(run->seen, run->count, sizeof *run->seen, by_rank);
    double last = 0;
    for (int i = 0; i < run->count; i++) last = fmax(last, run->seen[i].clock);
    for (int i = 0; i < run->count; i++) run->seen[i].silence = last - run->seen[i].clock;
    return run->count > 0;
}

/* For a job that ended with no report: the launcher or a person was faster than the watchdog. */
static Verdict examine(const RecordedRun *run) {
    double earliest = 0;
    for (const Status *s = run->seen; s < run->seen + run->count; s++) {
        if (s->signal) return (Verdict){FAILURE_CRASHED, 0};
        if (s->failed && !s->waiting) return (Verdict){FAILURE_ERROR, 0};
        earliest = fmax(earliest, s->silence);
    }
    if (earliest > EARLY_SECONDS) return (Verdict){FAILURE_KILLED, earliest - EARLY_SECONDS / 2};
    Verdict stuck = {FAILURE_STUCK, fmin(run->seen->timeout / 2, 10)}, failed = {FAILURE_ERROR, 0};
    if (verdict_blames_any(stuck, run->seen, run->count)) return stuck;
    /* A collective may have failed only because a rank that left no record had gone. */
    if (run->count == run->seen->ranks && verdict_blames_any(failed, run->seen, run->count)) return failed;
    return (Verdict){run->seen->ranks == 1 ? FAILURE_KILLED : NO_FAILURE, 0};
}

static void write_verdict(const RecordedRun *run, Text *out) {
    const Status *first = run->seen, *finished = NULL;
    for (int i = run->count - 1; i >= 0; i--)
        if (run->seen[i].finished) finished = &run->seen[i];
    RankSet missing = ranks_without(&run->recorded, first->ranks);
    Verdict verdict = examine(run);
    if (run->reporter->ranks_heard > 0)
        text_printf(out, "%s", run->reporter->report);
    else if (run->running)
        text_printf(out, "the job is still running, at %s\n", describe_place(&first->place).text);
    else if (finished && finished->exit_status == 0)
        text_printf(out, "the job ended cleanly; no rank is at fault\n");
    else if (finished)
        text_printf(out, "the job did not hang, but stopped with exit %d: %s\n", finished->exit_status,
                    finished->error[0] ? finished->error : "see its message");
    else if (verdict.kind)
        verdict_write(verdict, run->seen, run->count, out);
    else if (missing.count)
        text_printf(out, "%s left no record, and no other is seen at fault\n", ranks_named(&missing).text);
    else
        text_printf(out,
                    "no rank is seen at fault: all ended within %g s, at %s\nThe job was ended from outside, or its "
                    "launcher ended every rank the moment that one died.\n",
                    EARLY_SECONDS, describe_place(&first->place).text);
    if (missing.count)
        text_printf(out,
                    "%d of %d records are missing or damaged. A rank that ends very early leaves none, and a folder "
                    "that is not shared holds only its own host's.\n",
                    missing.count, first->ranks);
}

static const char *state_of(const Status *status) {
    if (status->finished) return "finished";
    if (status->signal) return "crashed";
    if (status->failed && !status->waiting) return "failed"; /* in a collective, a peer may be the cause */
    return status->waiting ? "waiting" : "working";
}

static void write_table(const RecordedRun *run, Text *out) {
    char date[32] = "";
    struct tm parts;
    if (gmtime_r(&(time_t){run->seen->run / 1000000}, &parts)) strftime(date, sizeof date, "%F %T UTC", &parts);
    text_printf(out, "\nThe run began at %s. Times are in seconds.\n%5s  %-16s %10s %8s  %-8s  %s\n", date, "rank",
                "host", "last alive", "idle", "state", "where");
    for (const Status *s = run->seen; s < run->seen + run->count; s++) {
        text_printf(out, "%5d  %-16s %10.2f %8.2f  %-8s  %s%s%s\n", s->rank, s->host, s->clock, s->idle, state_of(s),
                    describe_place(&s->place).text, s->loading[0] ? ", loading " : "", s->loading);
    }
}

bool explain_records(const char *folder, Text *out, Error *err) {
    RecordedRun run = {.reporter = NEW(FlightRecord, 1)};
    bool ok = read_run(folder, &run, err);
    if (ok) {
        write_verdict(&run, out);
        write_table(&run, out);
    }
    free(run.seen);
    free(run.reporter);
    return ok;
}
