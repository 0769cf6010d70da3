/* A job's data: the training and the evaluation set, indexed by all ranks together and divided into steps. */
#pragma once
#include "train/job.h"

typedef struct {
    Dataset *dataset;
    Schedule *schedule; /* NULL if there is no such set */
    ScheduleSize size;
} Split;

typedef struct {
    Split train, eval; /* the two share a dataset if one is held out of the other */
    DataOptions eval_options;
    Capacity capacity; /* holds for both */
    json_t *late;      /* as keys: the lines of skipped.jsonl for samples that failed only when they were loaded */
} Corpus;

/* Without `for_training` only the evaluation set is opened: the one named, the held-out share, or else all the data.
 * Close it also after a failure. */
bool corpus_open(Corpus *corpus, const Job *job, bool for_training, Error *err);
void corpus_close(Corpus *corpus);
void corpus_describe(const Corpus *corpus, Text *appended);

/* After a pass: all ranks learn which samples failed to load in it. False once they pass --max_bad_samples. */
bool corpus_note_skipped(Corpus *corpus, const Job *job, const Vote *total, Error *err);
bool corpus_write_skipped(const Corpus *corpus, const char *folder, Error *err);

/* One forward pass over the evaluation set. The index fixes how often the plan repeats, so no rank can end early. */
bool corpus_evaluate(Corpus *corpus, Job *job, double *loss, Error *err);
