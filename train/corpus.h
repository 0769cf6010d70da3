/* A job's data: the training and the evaluation set, indexed by all ranks together and divided into steps. */
#pragma once
#include "dist/transport.h"
#include "model/costs.h"
#include "model/model.h"
#include "train/options.h"

typedef struct {
    Dataset *dataset;
    Schedule *schedule; /* NULL if there is no such set */
    ScheduleSize size;
    float (*references)[PAIR]; /* by sample of the dataset, if there is a reference; see reference.h */
} Split;

/* Starts as {options, tokenizer, world, ranks}. */
typedef struct {
    const Options *options;
    const Tokenizer *tokenizer;
    World world; /* that indexes it */
    int ranks;   /* that will train on it */

    Split train, eval;    /* the two share a dataset if one is held out of the other */
    Dataset *datasets[2]; /* each of theirs once */
    int n_datasets;
    DataOptions eval_options;
    Capacity capacity;   /* holds for both */
    int64_t total_steps; /* of the run */

    /* Lines of skipped.jsonl, for samples that passed the index and then failed to load: */
    Text just_failed; /* on this rank, in the last step */
    json_t *failed;   /* as keys: on any rank, in the whole run */

    /* In the last step, the ranks of some sequence-parallel group did not load the same packs. Attention then mixed the
     * rows of different ones, and the results are wrong. All ranks know. */
    bool packs_differed;
} Corpus;

#define PACKS_DIFFERED "the ranks of a sequence-parallel group did not all load the same samples"

/* Without `for_training` only the evaluation set is opened: the one named, the held-out share, or else all the data.
 * Packs are dealt to the ranks by their `costs`. Close it also after a failure. */
bool corpus_open(Corpus *corpus, Costs costs, bool for_training, Error *err);
void corpus_close(Corpus *corpus);

/* Of this rank's packs. The ranks of a sequence-parallel group each load the same ones. */
Loader *corpus_start_loader(const Corpus *corpus, const Split *split, int64_t first_step, int64_t end_step);

/* The least that holds a pack of either kind. */
Capacity capacity_of_both(Capacity a, Capacity b);

/* After a step in which some rank failed to load a sample: all learn which. False once they pass --max_bad_samples. */
bool corpus_share_failures(Corpus *corpus, Error *err);
bool corpus_write_skipped(const Corpus *corpus, const char *folder, Error *err);
