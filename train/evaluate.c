#include "train/evaluate.h"

#include <stdlib.h>

#include "base/console.h"
#include "base/progress.h"
#include "dist/agree.h"
#include "dist/watchdog/watchdog.h"

typedef struct {
    int64_t labels, correct_labels;
    int64_t samples, exact_samples;
} Score;

static void add_score(Score *sum, Score more) {
    sum->labels += more.labels;
    sum->correct_labels += more.correct_labels;
    sum->samples += more.samples;
    sum->exact_samples += more.exact_samples;
}

static void score_packs(const Job *job, Score *sum) {
    for (int pack = 0; speaks_for_group(job) && pack < job->settings.plan.packs_per_step; pack++) {
        PackResult result = model_result(job->memory.model, pack);
        add_score(sum, (Score){.labels = result.labels,
                               .correct_labels = result.correct_labels,
                               .samples = result.samples,
                               .exact_samples = result.exact_samples});
    }
}

static Score sum_over_ranks(World world, Score mine) {
    Score *scores = NEW(Score, world.ranks), sum = {0};
    share(world, "scores", &mine, scores, sizeof mine);
    for (int rank = 0; rank < world.ranks; rank++) add_score(&sum, scores[rank]);
    free(scores);
    return sum;
}

/* The index fixes how often the plan repeats, and only a vote can end it early. */
bool evaluate(Job *job, bool (*interrupted)(void), Evaluation *result, Error *err) {
    watchdog_phase("evaluating", job->position.steps);
    if (job->training) apply_update(job); /* an offloaded optimiser still owes the last one */
    int64_t steps = job->corpus.eval.size.steps;
    Loader *loader = corpus_start_loader(&job->corpus, &job->corpus.eval, 0, steps);
    double loss = 0, weight = 0;
    Score mine = {0};
    PairSums pairs = {0};
    bool has_pairs = job->options->data.pairs;
    if (has_pairs) pairs_begin_batch(job, &job->corpus.eval, (Range){0, steps}, job->position.rewards);
    Feed feed = {.loader = loader, .packs = job->settings.plan.packs_per_step, .interrupted = interrupted};
    bool ok = true;
    int64_t done = 0;
    while (ok && done < steps) {
        Vote total = forward_only(job, feed);
        done++;
        if (!job->corpus.packs_differed) {
            loss += total.loss;
            weight += total.weight;
            score_packs(job, &mine);
            if (has_pairs) pairs_add_results(job, &pairs);
        } else if (job->world.rank == 0) {
            console_note("lockstep: the evaluation leaves out its batch %ld, since " PACKS_DIFFERED "\n", done);
        }
        if (total.failed_loads > 0) ok = corpus_share_failures(&job->corpus, err);
        progress_show("Evaluating", done, steps);
        if (total.interrupts > 0) break;
    }
    progress_show("Evaluating", 1, 1);
    loader_stop(loader);
    Score all = sum_over_ranks(job->world, mine);
    *result = (Evaluation){.loss = loss / weight,
                           .token_acc = (double)all.correct_labels / (double)all.labels,
                           .exact_match = (double)all.exact_samples / (double)all.samples,
                           .unfinished = done < steps};
    if (has_pairs) result->pairs = pairs_metrics(job->options, pairs_sum_over_ranks(job->world, pairs));
    return ok;
}
