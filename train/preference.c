#include "train/preference.h"

#include <math.h>
#include <stdlib.h>

#include "dist/agree.h"
#include "train/step.h"

void pairs_add_results(const Job *job, PairSums *sums) {
    const Model *model = job->memory.model;
    for (int pack = 0; speaks_for_group(job) && pack < job->settings.plan.packs_per_step; pack++) {
        int64_t pairs = model_result(model, pack).samples;
        for (int pair = 0; pair < pairs; pair++) {
            PairScore score;
            PairOutcome outcome = model_pair(model, pack, pair, &score);
            sums->pairs++;
            if (outcome.rewards[CHOSEN] > outcome.rewards[REJECTED]) sums->wins++;
            for (Preferred i = 0; i < PAIR; i++) {
                sums->rewards[i] += outcome.rewards[i];
                sums->log_p[i] += score.log_p[i];
            }
            double weight = pow(score.labels[CHOSEN], -job->settings.model.length_power);
            sums->nll -= weight * score.log_p[CHOSEN];
            sums->nll_weight += weight * score.labels[CHOSEN];
        }
    }
}

PairSums pairs_sum_over_ranks(World world, PairSums mine) {
    PairSums *all = NEW(PairSums, world.ranks), total;
    share(world, "pairs", &mine, all, sizeof mine);
    add_in_rank_order(&total, all, sizeof total, world.ranks);
    free(all);
    return total;
}

PairMetrics pairs_metrics(const Options *o, PairSums s) {
    double scale = o->reward_scale / s.pairs;
    return (PairMetrics){{[REWARD_CHOSEN] = scale * s.rewards[CHOSEN],
                          [REWARD_REJECTED] = scale * s.rewards[REJECTED],
                          [REWARD_MARGIN] = scale * (s.rewards[CHOSEN] - s.rewards[REJECTED]),
                          [REWARD_ACCURACY] = s.wins / s.pairs,
                          [LOG_P_CHOSEN] = s.log_p[CHOSEN] / s.pairs,
                          [LOG_P_REJECTED] = s.log_p[REJECTED] / s.pairs,
                          [NLL_LOSS] = s.nll / s.nll_weight}};
}

/* The update divides the gradient by the number of pairs, but the supervised term is a mean over labels. The index has
 * the ratio of the two before any pack is read, and the same for any split of the batch. */
static double mean_label_weight(const Split *split, Range steps, double length_power) {
    double weight = 0, pairs = 0;
    for (int64_t step = steps.first; step < steps.end; step++) {
        int64_t count;
        const int32_t *ids = schedule_step_samples(split->schedule, step, &count);
        for (const int32_t *id = ids; id < ids + count; id++) {
            if (split->references && isnan(split->references[*id][CHOSEN])) continue;
            weight += pow((double)dataset_sample_size(split->dataset, *id).chosen_labelled, 1 - length_power);
            pairs++;
        }
    }
    return pairs > 0 ? weight / pairs : 1;
}

void pairs_begin_batch(Job *job, const Split *split, Range steps, RunningMean rewards) {
    PairLoss loss = job->settings.model.pair_loss;
    loss.mean_label_weight = mean_label_weight(split, steps, loss.length_power);
    loss.mean_reward = rewards.sum / (double)max64(rewards.count, 1);
    model_set_pair_loss(job->memory.model, loss);
}
