/* What a run shows of itself: the terminal, train.log, metrics.jsonl, evaluations.jsonl, TensorBoard events, loss.svg
 * and trainer_state.json. Rank 0 alone has a Report. Every function takes NULL for it, and then does nothing. */
#pragma once
#include "train/output/ranking.h"
#include "train/preference.h"

typedef struct Report Report;

typedef struct {
    int64_t step; /* from 1 */
    double epoch, loss, grad_norm, learning_rate, step_seconds;
    int64_t tokens, samples; /* over all ranks */
    double balance_loss;     /* the router's share of `loss`, or 0 */
    double expert_load;      /* the busiest expert's rows over the mean's, averaged over layers; 0 with no experts */
    double share_of_peak;    /* of the devices' arithmetic; 0 if unknown */
    int64_t memory_bytes;    /* per rank */
    PairMetrics pairs;
    bool skipped; /* the loss or the gradient was not finite, so no update was made */
} StepReport;

typedef struct {
    double loss;
    double token_acc;   /* the share of labelled tokens that are the model's first choice, given the true ones before */
    double exact_match; /* the share of samples in which all are */
    PairMetrics pairs;
    bool unfinished; /* it was interrupted, so the figures are not of the whole set */
} Evaluation;

/* Keeps what the output folder holds of the steps up to steps_done as it is, and drops the rest. */
Report *report_open(const Options *options, const char *folder, int64_t steps_done, int64_t total_steps, Error *err);
void report_close(Report *report);

/* A line for people, on the terminal and in the log. */
PRINTF_LIKE(2) void report_say(Report *report, const char *format, ...);
/* Takes every step. It logs each logging_steps-th and the last, with the mean loss since the line before. */
bool report_step(Report *report, const StepReport *step, Error *err);
bool report_evaluation(Report *report, int64_t step, const Evaluation *result, Error *err);
bool report_has_evaluation(const Report *report, int64_t step);
void report_save_is_due(Report *report);      /* the latest step's checkpoint is one to rank */
Ranking report_ranking(const Report *report); /* by the evaluations so far */
/* Adds to train.log the error that ends the run, in case nobody reads standard error. */
void report_log_failure(Report *report, const Error *failure);
/* Writes any line that could not be written before, syncs the logs, and redraws loss.svg, as each evaluation does. */
bool report_sync(Report *report, Error *err);
/* Writes trainer_state.json into a checkpoint or the output folder. */
bool report_save(Report *report, const char *folder, Error *err);
/* After the output folder was removed and replaced. */
bool report_restore_logs(Report *report, Error *err);

/* Adds to a JSON object those that the run has. */
void set_pair_metrics(json_t *object, const Options *options, const PairMetrics *pairs);
/* An interval flag as a number of steps, at least 1. */
int64_t interval_steps(double flag, int64_t total_steps);
