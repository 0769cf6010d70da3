/* Checkpoints, which exist whole or not at all, and the final model. docs/checkpoints.md gives the format.
 * Every rank calls these together, unless noted. */
#pragma once
#include "train/step.h"

enum { CHECKPOINT_FORMAT = 1 };

/* A new object of all that must be the same for a checkpoint to continue a run. No other rank is needed. */
json_t *run_identity(const Job *job);

/* Whether the same weights give the same results under both, as far as that identity can tell. */
bool configs_compute_alike(const Config *a, const Config *b);

typedef enum {
    SAVE_AS_ASKED,  /* by --save_strategy */
    SAVE_TO_RESUME, /* the same, or by a signal, and with the optimiser's state whatever --save_only_model says */
    SAVE_BY_CLOCK,  /* by --save_minutes */
    SAVE_ON_FAILURE,
} SaveCause;

static inline bool saves_state(const Job *job, SaveCause cause) {
    return cause != SAVE_AS_ASKED || !job->options->save_only_model;
}

/* These write under the output folder. A failure leaves every earlier checkpoint whole, and the ranks together. */
bool checkpoint_save(Job *job, Report *report, SaveCause cause, Error *err);
/* The job's own weights or, unless `checkpoint` is NULL, a copy of the model in that verified one. */
bool result_save(Job *job, Report *report, const char *checkpoint, Error *err);
bool result_merge(Job *job, Error *err); /* the saved adapter with its model, into merged/ */
/* Fails if `ulimit -f` would cut a file that the run is to save. No other rank is needed. */
bool check_file_size_limit(const Job *job, Error *err);
/* For a checkpoint every `interval` steps, or none if that is 0, and the final model. No other rank is needed. */
void warn_if_saves_will_not_fit(const Job *job, int64_t interval);

/* Fails, naming the file, if any differs from the manifest by as much as a bit. */
bool checkpoint_verify(World world, const char *folder, Error *err);

/* The steps that it says are done, or 0. No other rank is needed. */
int64_t checkpoint_steps(const char *folder);
bool checkpoint_is_timed(const char *folder);  /* it was saved by the clock; likewise */
bool checkpoint_has_state(const char *folder); /* it was not saved under --save_only_model; likewise */
/* Makes a verified checkpoint the source of the job's weights and moments, and sets its position. It comes before
 * job_prepare, since it restores the automatic choices. */
bool checkpoint_open(Job *job, const char *folder, Error *err);
/* Opens the first whole one of rank 0's candidates, which are folders, each followed by a NUL. The caller frees
 * *chosen, which stays NULL if there is no candidate. */
bool checkpoint_resume(Job *job, const Text *candidates, char **chosen, Error *err);
