/* Failures of order. Step by step the verifier runs the peer's ranks against each other: by identity, which finds the
 * first divergence, and by shape, as NCCL pairs them, which finds the stall that a user would see. */
#include <stdlib.h>
#include <unistd.h>

#include "base/hash.h"
#include "dist/verify.h"
#include "dist/watchdog/verdict.h"
#include "tools/repro/peer.h"
#include "train/step.h"

typedef struct {
    PeerRanks peer;
    const Plan **views;
    int *stops;
    int64_t passed, mispaired; /* collectives of the steps before; those of them that carried different tensors */
    int64_t foreign;           /* live: gathers that brought this rank a shard of another tensor */
} PeerRun;

static bool all_meet(const PeerRun *run, Matching matching) {
    return plans_meet(run->views, run->peer.scenario->ranks, matching, run->stops);
}

static Str describe_stop(const PeerRun *run, int rank) {
    const Plan *view = run->views[rank];
    const Op *op = &view->ops[run->stops[rank]];
    if (run->stops[rank] == view->n_ops) return strf("never comes");
    return op->pack ? peer_describe(&run->peer, op) : strf("Init START, nranks %d", op->group.size);
}

/* A line for each call that ranks have stopped in. */
static void write_stops(const PeerRun *run) {
    Scenario *s = run->peer.scenario;
    int *alike = NEW(int, s->ranks);
    for (int rank = 0; rank < s->ranks; rank++) {
        int count = 0;
        Str stop = describe_stop(run, rank);
        for (int other = 0; other < s->ranks; other++)
            if (strcmp(stop.text, describe_stop(run, other).text) == 0) alike[count++] = other;
        if (alike[0] == rank) text_printf(&s->findings, "    %s: %s\n", name_ranks(alike, count).text, stop.text);
    }
    free(alike);
}

/* Among the calls that have paired up. */
static int64_t count_mispaired(const PeerRun *run) {
    int64_t count = 0;
    for (int at = 0; at < run->stops[0]; at++) {
        bool differs = false;
        const Op *first = &run->views[0]->ops[at];
        for (int rank = 1; rank < run->peer.scenario->ranks; rank++) {
            const Op *other = &run->views[rank]->ops[at];
            if (other->first != first->first || other->unit != first->unit) differs = true;
        }
        if (differs) count++;
    }
    return count;
}

/* Returns false if the step stalls. Sequence numbers count from 1, after start-up. */
static bool check_step(PeerRun *run, int64_t step) {
    Scenario *s = run->peer.scenario;
    bool is_first = !all_meet(run, MATCH_IDENTITY) && !run->mispaired;
    int agreed = run->stops[0];
    if (is_first) {
        text_printf(&s->findings, "  The ranks first diverge in step %ld, at SeqNum=%ld:\n", step,
                    run->passed + agreed + 1);
        write_stops(run);
    }
    bool ends = all_meet(run, MATCH_SHAPE);
    run->mispaired += count_mispaired(run);
    run->passed += run->stops[0];
    if (ends && is_first && s->options.zero_stage == 3 && s->packs == 1)
        text_printf(&s->findings,
                    "  The step ends with no error, and its reductions alone make its gradient %.0f%% wrong.\n",
                    100 * peer_gradient_error(&run->peer, step));
    if (ends) return true;
    if (!is_first || run->stops[0] != agreed) {
        text_printf(&s->findings, "  Sizes agree, so %ld collective%s pair different tensors in silence, until:\n",
                    run->mispaired, run->mispaired == 1 ? " can" : "s");
        write_stops(run);
    }
    text_printf(&s->findings, "  There they stall, with %ld step%s finished: last enqueued %ld, last completed %ld.\n",
                step - 1, step == 2 ? "" : "s", run->passed + 1, run->passed);
    return false;
}

/* Hands this rank's view to the real executor. In place of weights, a shard holds the hash of its tensor's name. */
static void issue_live(PeerRun *run, int64_t step) {
    Scenario *s = run->peer.scenario;
    if (!s->live) return;
    scenario_before_stalling(s);
    const Plan *view = run->views[s->live->rank];
    watchdog_phase(step ? "training" : "connecting", step);
    while (!view->n_ops) pause(); /* the absent rank */
    for (Op *op = view->ops; op < view->ops + view->n_ops; op++) {
        int64_t room = round_up(op->count, 8) * s->ranks;
        float *parts = NEW(float, 2 * room);
        float mark = (float)(hash_string(0, op->unit) >> 40);
        Engine engine = *s->job.memory.engine;
        engine.rank = s->live->rank;
        engine.regions = (void *[]){parts};
        engine.received = parts + room;
        engine.options.staging_bytes = room * (int64_t)sizeof(float);
        parts[engine.rank * op->count] = mark;
        execute(&(Plan){.ops = op, .n_ops = 1}, &(Run){.world = *s->live, .engine = &engine});
        bool foreign = false;
        for (int rank = 0; op->kind == OP_ALL_GATHER && rank < s->ranks; rank++)
            if (parts[rank * op->count] != mark) foreign = true;
        if (foreign) run->foreign++;
        free(parts);
    }
}

/* The rank that the scenario's fault holds back at start-up, or -1. On fewer ranks it is the last. */
static int absent_rank(const Scenario *s) {
    const char *rank = s->fault ? strstr(s->fault, "rank=") : NULL;
    if (!rank || !(strstr(s->fault, "at=starting") || strstr(s->fault, "at=launching"))) return -1;
    return (int)min64(strtol(rank + strlen("rank="), NULL, 10), s->ranks - 1);
}

static Outcome run_steps(PeerRun *run) {
    Scenario *s = run->peer.scenario;
    peer_start_up(&run->peer, absent_rank(s));
    bool ends = all_meet(run, MATCH_SHAPE);
    if (!ends) {
        text_printf(&s->findings, "  Start-up never completes. No collective is issued, and no error is printed:\n");
        write_stops(run);
    }
    issue_live(run, 0);
    int64_t steps = s->job.total_steps;
    for (int64_t step = 1; ends && step <= steps; step++) {
        peer_step(&run->peer, step);
        ends = check_step(run, step);
        issue_live(run, step);
    }
    if (!ends) return STALL;
    text_printf(&s->findings, "  The run finishes. Of its %ld collectives, %ld pair different tensors.\n", run->passed,
                run->mispaired);
    if (s->live)
        text_printf(&s->findings, "  Live, %ld gathers brought rank 0 a shard of a tensor that it had not asked for.\n",
                    run->foreign);
    return run->mispaired ? WRONG_PAIRING : FINISH;
}

bool run_collectives(Scenario *s, Outcome *outcome, Error *err) {
    if (s->ranks < 2)
        return fail(err, "one rank cannot diverge; %s",
                    s->live ? "start --live with --nproc_per_node N, or `mpirun -np N`"
                            : "give the scenario at least 2 \"ranks\"");
    if (!scenario_index(s, false, err) || !job_prepare(&s->job, s->job.corpus.capacity, err)) return false;
    job_load(&s->job);
    PeerRun run = {.peer = peer_create(s), .views = NEW(const Plan *, s->ranks), .stops = NEW(int, s->ranks)};
    for (int rank = 0; rank < s->ranks; rank++) run.views[rank] = &run.peer.views[rank];
    *outcome = run_steps(&run);
    peer_destroy(&run.peer);
    free(run.views);
    free(run.stops);
    return true;
}
