/* The reference model of preference training, which is never in memory beside the trained one. Before the first step
 * its weights are loaded in the other's place, and the evaluation plan gives each pair that the run will use its two
 * log-probabilities. Checkpoints keep those. Every rank calls these together, unless noted. */
#pragma once
#include "train/job.h"

#define REFERENCE_SCORES "state/reference.safetensors" /* in a checkpoint */

/* Reads the reference's headers and checks them against the model. It ends job_open_data. */
bool reference_open(Job *job, Error *err);
/* Fails if the steps up to `end_step` need scores that only an absent model could give. No other rank is needed. */
bool reference_check(const Job *job, int64_t end_step, Error *err);
/* In place of job_load: it first computes what those steps and the evaluations lack. */
bool reference_score_and_load(Job *job, int64_t end_step, Error *err);
void reference_describe(const Job *job, Text *appended);

/* For a checkpoint; no other rank is needed. `fingerprint` is the reference's, when the scores were computed. */
bool reference_write(const Job *job, const char *folder, Error *err);
bool reference_read(Job *job, const char *folder, uint64_t fingerprint, Error *err);
