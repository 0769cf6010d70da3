/* What each rank says at the end of a step. All ranks add the votes in rank order, so all take the same decisions. */
#pragma once

/* Doubles throughout, so that the sum is one loop. */
typedef struct {
    double loss, balance_loss, weight; /* not yet normalised */
    double gradient_squares;           /* of this rank's shards */
    double rows, samples, packs, expert_load, flops;
    double skipped; /* bytes of news about samples that failed to load */
    double nonfinite_packs;
    double stop; /* a signal has asked to save and stop */
} Vote;
