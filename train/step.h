/* A step: forward and backward over every rank's packs, one vote, and the update that the vote decides.
 * A pack is a micro-batch, with its samples laid end to end in place of padding. */
#pragma once
#include "train/job.h"
#include "train/output/report.h"

/* Where a step gets this rank's packs. */
typedef struct {
    Loader *loader;
    int packs;                 /* so many come from the loader; the step's others are empty */
    const Pack *single;        /* or else this is the only one */
    bool (*interrupted)(void); /* asked for this rank's vote; may be NULL */
} Feed;

/* What each rank says at the end of a step. All ranks add the votes in rank order, so all take the same decisions.
 * It is doubles throughout, so that the sum is one loop. */
typedef struct {
    double loss, balance_loss; /* sums over labels, or over pairs */
    double weight;             /* of those: dividing by it gives the mean */
    double gradient_squares;   /* of this rank's shards */
    double rows, samples, packs, expert_load, flops;
    double failed_loads; /* above 0 if a sample could not be loaded */
    double nonfinite_packs;
    double interrupts; /* above 0 if a rank has something that all must hear; see interrupts.h */
} Vote;

/* The ranks of a sequence-parallel group all have the results of its packs, which must count once. */
static inline bool speaks_for_group(const Job *job) { return job->settings.model.sp_rank == 0; }

/* Adds up structs of doubles, such as votes, one from each rank. */
void add_in_rank_order(void *total, const void *of_ranks, size_t bytes, int ranks);

/* These run a plan, and return the sum of the votes. The first adds to the gradient; `key` draws its dropout. */
Vote forward_backward(Job *job, Feed feed, uint64_t key);
Vote forward_only(Job *job, Feed feed);

/* Runs the next step as far as deciding its update. */
Vote train_step(Job *job, Feed feed, StepReport *report);
/* Applies the update that has been decided, unless that is done. */
void apply_update(Job *job);
