#include "dist/watchdog/verdict.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"

bool verdict_blames(Verdict verdict, const Status *status) {
    switch (verdict.kind) {
    case FAILURE_ERROR: return status->failed;
    case FAILURE_CRASHED: return status->signal;
    case FAILURE_ABSENT: return !status->roll_calls && status->silence >= verdict.seconds;
    case FAILURE_SILENT:
    case FAILURE_KILLED: return status->silence >= verdict.seconds;
    case FAILURE_CUT_OFF: return status->silence < verdict.seconds;
    case FAILURE_STUCK: return !status->waiting && status->idle >= verdict.seconds;
    case NO_FAILURE:
    case FAILURE_DIVERGED:
    case FAILURE_LINK: break;
    }
    return false;
}

bool verdict_blames_any(Verdict verdict, const Status *seen, int count) {
    for (int i = 0; i < count; i++)
        if (verdict_blames(verdict, &seen[i])) return true;
    return false;
}

/* The oldest operation that a blameless rank waits in, or NULL. */
static const Place *oldest_wait(Verdict verdict, const Status *seen, int count) {
    const Place *oldest = NULL;
    for (const Status *s = seen; s < seen + count; s++)
        if (s->waiting && !verdict_blames(verdict, s) && (!oldest || s->place.serial < oldest->serial))
            oldest = &s->place;
    return oldest;
}

static bool same_operation(const Place *a, const Place *b) {
    return a->serial == b->serial && !strcmp(a->kind, b->kind) && !strcmp(a->unit, b->unit);
}

/* When all ranks wait, all have entered the oldest unfinished collective, unless they disagree on what it is. */
static FailureKind why_all_wait(const Status *seen, int count) {
    const Place *oldest = oldest_wait((Verdict){0}, seen, count);
    for (const Status *s = seen; s < seen + count; s++)
        if (s->roll_calls != seen->roll_calls ||
            (s->place.serial == oldest->serial && !same_operation(&s->place, oldest)))
            return FAILURE_DIVERGED;
    return FAILURE_LINK;
}

Verdict verdict_reach(const Status *seen, int count, double timeout, double overdue) {
    double failed_in_wait = -1, least_idle = INFINITY;
    bool all_wait = count == seen->ranks;
    for (const Status *s = seen; s < seen + count; s++) {
        if (s->failed && !s->waiting) return (Verdict){FAILURE_ERROR, 0};
        if (s->failed) failed_in_wait = fmax(failed_in_wait, s->idle + s->silence);
        least_idle = fmin(least_idle, s->idle);
        if (!s->waiting) all_wait = false;
    }
    /* Ranks that one event stopped reach the limit a little apart, so those close to it are named too. */
    static const FailureKind timed[] = {FAILURE_ABSENT, FAILURE_SILENT, FAILURE_STUCK};
    for (int i = 0; i < COUNT_OF(timed); i++)
        if (verdict_blames_any((Verdict){timed[i], timeout}, seen, count)) return (Verdict){timed[i], 0.8 * timeout};
    /* A collective that fails or hangs is most often the work of a peer that has gone. */
    bool all_stalled = all_wait && least_idle >= timeout;
    if (!all_stalled && failed_in_wait < overdue) return (Verdict){0};
    Verdict gone = {FAILURE_SILENT, overdue};
    if (verdict_blames_any(gone, seen, count)) return gone;
    return failed_in_wait >= 0 ? (Verdict){FAILURE_ERROR, 0} : (Verdict){why_all_wait(seen, count), timeout};
}

Verdict verdict_as_seen_from(const char *host, Verdict verdict, const Status *seen, int count) {
    if (verdict.kind != FAILURE_SILENT) return verdict;
    int lost = 0;
    for (const Status *s = seen; s < seen + count; s++) {
        if (!verdict_blames(verdict, s)) continue;
        if (strcmp(s->host, host) == 0) return verdict;
        lost++;
    }
    return 2 * lost > count ? (Verdict){FAILURE_CUT_OFF, verdict.seconds} : verdict;
}

/* Five or more ranks in a row are named as a range. Returns the index of its last, or else `first`. */
static int end_of_range(const int *ranks, int count, int first) {
    int last = first;
    while (last + 1 < count && ranks[last + 1] == ranks[last] + 1) last++;
    return last - first >= 4 ? last : first;
}

static Str name_numbered(const char *noun, const int *numbers, int count) {
    Str names = {""};
    for (int first = 0; first < count;) {
        if (strlen(names.text) > 180) return strf("%s and %d more", names.text, count - first);
        int last = end_of_range(numbers, count, first);
        if (first > 0) names = strf("%s%s", names.text, last + 1 < count ? ", " : " and ");
        names = strf("%s%s %d", names.text, noun, numbers[first]);
        if (last > first) names = strf("%s to %s %d", names.text, noun, numbers[last]);
        first = last + 1;
    }
    return names;
}

Str name_ranks(const int *ranks, int count) { return name_numbered("rank", ranks, count); }

Str name_nodes(const int *ranks, int count, int ranks_per_node) {
    int *nodes = NEW(int, count), n_nodes = 0;
    for (int i = 0; i < count && ranks_per_node > 0; i++)
        if (n_nodes == 0 || nodes[n_nodes - 1] != ranks[i] / ranks_per_node)
            nodes[n_nodes++] = ranks[i] / ranks_per_node;
    Str names = name_numbered("node", nodes, n_nodes);
    free(nodes);
    return names;
}

Str describe_place(const Place *place) {
    Str step = place->step > 0 ? strf("step %ld (%s)", place->step, place->phase) : strf("%s", place->phase);
    if (!place->kind[0]) return step;
    return strf("%s, %s operation %ld (%s%s%s)", step.text, place->inside ? "in" : "after", place->serial, place->kind,
                place->unit[0] ? " " : "", place->unit);
}

static Str what_happened(FailureKind kind, const Status *culprit) {
    if (kind == FAILURE_ABSENT) return strf("did not come to the roll call in %.0f s", culprit->silence);
    if (kind == FAILURE_SILENT) return strf("stopped answering for %.0f s", culprit->silence);
    if (kind == FAILURE_STUCK) return strf("made no progress for %.0f s", culprit->idle);
    if (kind == FAILURE_CUT_OFF) return strf("lost contact with the other hosts");
    if (kind == FAILURE_ERROR) return strf("failed");
    return kind == FAILURE_CRASHED ? strf("crashed (%s)", strsignal(culprit->signal)) : strf("was killed");
}

static const char *advice_for(FailureKind kind) {
    switch (kind) {
    case FAILURE_CUT_OFF: return "Its link is down, unless all of those hosts are.\n";
    case FAILURE_CRASHED:
        return "That is a bug, or faulty hardware. `lockstep replay` reruns the step in one process.\n";
    case FAILURE_ABSENT: return "Check that each host is up, starts the same command and can reach the others.\n";
    case FAILURE_SILENT: return "Its process is stopped or dead, or its host or its link is down.\n";
    case FAILURE_KILLED:
        return "Look in its host's log (dmesg) for the out-of-memory killer, and in the scheduler's.\n";
    case FAILURE_STUCK: return "Check that host's disks and device. If the work is only slow, raise --stall_timeout.\n";
    case FAILURE_ERROR: /* its message has the remedy */
    case FAILURE_DIVERGED:
    case FAILURE_LINK:
    case NO_FAILURE: break;
    }
    return "";
}

static void write_blame(Verdict verdict, const Status *seen, int count, Text *report) {
    int *ranks = NEW(int, count), blamed = 0, waiting = 0;
    const Status *first = NULL;
    for (const Status *s = seen; s < seen + count; s++) {
        if (!verdict_blames(verdict, s)) {
            if (s->waiting) waiting++;
            continue;
        }
        ranks[blamed++] = s->rank;
        if (!first || (first->waiting && !s->waiting)) first = s; /* one that does not wait says more */
    }
    if (!first) abort();
    text_printf(report, "%s %s", name_ranks(ranks, blamed).text, what_happened(verdict.kind, first).text);
    free(ranks);
    if (verdict.kind != FAILURE_ABSENT) {
        text_printf(report, "%s on host %s, %s %s", blamed > 1 ? strf("; rank %d", first->rank).text : "", first->host,
                    verdict.kind == FAILURE_SILENT ? "last seen at" : "at", describe_place(&first->place).text);
        if (first->loading[0]) text_printf(report, ", while loading %s", first->loading);
    }
    text_printf(report, "%s%s\n", first->failed ? ": " : "", first->failed ? first->error : "");
    const Place *wait = oldest_wait(verdict, seen, count);
    if (wait)
        text_printf(report, "%d other%s only waiting, from %s.\n", waiting, waiting > 1 ? "s were" : " was",
                    describe_place(wait).text);
    text_printf(report, "%s", advice_for(verdict.kind));
}

/* One line for each operation that ranks wait in. */
static void write_waits(const Status *seen, int count, Text *report) {
    int *ranks = NEW(int, count);
    bool *listed = NEW(bool, count);
    for (int i = 0, lines = 0; i < count && lines < 8; i++) {
        if (listed[i]) continue;
        int n = 0;
        for (int j = i; j < count; j++)
            if (same_operation(&seen[i].place, &seen[j].place)) {
                ranks[n++] = seen[j].rank;
                listed[j] = true;
            }
        text_printf(report, "  %s: %s\n", name_ranks(ranks, n).text, describe_place(&seen[i].place).text);
        lines++;
    }
    free(ranks);
    free(listed);
}

void verdict_write(Verdict verdict, const Status *seen, int count, Text *report) {
    if (verdict.kind == FAILURE_LINK) {
        text_printf(report,
                    "the link is at fault: nothing moved for %.0f s at %s, though every rank is alive and has entered "
                    "it\nCheck the network and the GPUs' links; `lockstep selftest` tries them.\n",
                    verdict.seconds, describe_place(oldest_wait(verdict, seen, count)).text);
    } else if (verdict.kind == FAILURE_DIVERGED) {
        text_printf(report, "the ranks diverged, and have waited for each other for %.0f s in different operations\n",
                    verdict.seconds);
        write_waits(seen, count, report);
    } else {
        write_blame(verdict, seen, count, report);
    }
}
