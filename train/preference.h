/* What preference training adds to a step, besides the reference: the mean weight that divides the supervised term, and
 * the figures that are reported of the pairs. */
#pragma once
#include "train/job.h"

typedef struct {
    double of[PAIR_METRICS];
} PairMetrics;

/* Sums over pairs. It is doubles throughout, as a Vote is. */
typedef struct {
    double pairs, wins;
    double rewards[PAIR], log_p[PAIR];
    double nll, nll_weight;
} PairSums;

/* Adds this rank's pairs, of the plan that has just run. */
void pairs_add_results(const Job *job, PairSums *sums);
/* Every rank calls this together. */
PairSums pairs_sum_over_ranks(World world, PairSums mine);
PairMetrics pairs_metrics(const Options *options, PairSums sums);

/* Readies the model's loss for the pairs of these steps, taken as one batch. */
void pairs_begin_batch(Job *job, const Split *split, Range steps, RunningMean rewards);
