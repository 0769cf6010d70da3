/* `lockstep train`: start-up, and the loop over steps. Every branch here follows from the flags, the step number or a
 * vote, so all ranks take it together. Read it from the end: command_train, train, advance, and then step.c. */
#include "train/train.h"

#include <stdlib.h>

#include "base/console.h"
#include "base/path.h"
#include "base/progress.h"
#include "dist/agree.h"
#include "kernels/profile.h"
#include "train/evaluate.h"
#include "train/interrupts.h"
#include "train/output/describe.h"
#include "train/output/output.h"
#include "train/output/save.h"
#include "train/output/trace.h"
#include "train/reference.h"

typedef struct {
    Job job;
    Output output;
    Interrupts interrupts;
    int64_t first_step;   /* of this start, from 1 */
    bool owes_evaluation; /* of the latest step */
    bool stopped_early;   /* by --early_stop_interval */
} Trainer;

static bool steps_are_done(const Trainer *t) { return t->stopped_early || t->job.position.steps >= t->job.total_steps; }

/* In steps; 0 is never. */
static int64_t interval(const Job *job, Strategy strategy, double steps) {
    if (strategy == EVERY_NEVER) return 0;
    return strategy == EVERY_EPOCH ? job->corpus.train.size.steps : interval_steps(steps, job->total_steps);
}

/* At each multiple of the interval, and at the end. */
static bool is_due(const Job *job, Strategy strategy, double steps) {
    int64_t every = interval(job, strategy, steps);
    return every && (job->position.steps % every == 0 || job->position.steps == job->total_steps);
}

static bool evaluation_is_due(const Job *job) {
    const Options *o = job->options;
    if (job->position.steps == 0) return o->eval_on_start && job->corpus.eval.schedule;
    int64_t unit = o->eval_strategy == EVERY_EPOCH ? job->corpus.train.size.steps : 1; /* of --eval_delay */
    return (double)job->position.steps >= o->eval_delay * (double)unit && is_due(job, o->eval_strategy, o->eval_steps);
}

/* Whatever can be refused is refused before any weight is read, and before anything in the folder changes. */
static bool start(Trainer *t, Options *o, World world, Error *err) {
    Job *job = &t->job;
    char *resumed_from = NULL;
    bool ok = job_open(job, o, world, true, err) && output_claim(&t->output, err) && job_open_data(job, err) &&
              checkpoint_resume(job, &t->output.folder.candidates, &resumed_from, err) &&
              reference_check(job, job->total_steps, err) && job_prepare(job, job->corpus.capacity, err) &&
              output_begin(&t->output, resumed_from, interval(job, o->save_strategy, o->save_steps), err);
    free(resumed_from);
    if (!ok) return false;
    interrupts_set_clock(o->save_minutes); /* scoring a reference is work that the first such save keeps */
    ok = reference_score_and_load(job, job->total_steps, err);
    if (has_reference(o)) output_skipped_samples(&t->output);
    if (!ok) return false;
    t->first_step = job->position.steps + 1;
    t->owes_evaluation = evaluation_is_due(job) && !output_has_evaluation(&t->output);
    return true;
}

/* A step */

static bool note_failed_loads(Trainer *t, Error *err) {
    bool within_limit = corpus_share_failures(&t->job.corpus, err);
    output_skipped_samples(&t->output);
    return within_limit;
}

static bool note_skipped_update(const Job *job, const Vote *total, Error *err) {
    describe_skipped_update(job, total, err);
    if (job->position.nonfinite >= job->options->max_nonfinite_steps)
        return fail(err, "%s. That is %ld in a row, so the run stops (--max_nonfinite_steps)", err->text,
                    job->position.nonfinite);
    report_agreed(job->world, err, 0);
    return true;
}

/* False if the step shows that the run has gone wrong. */
static bool advance(Trainer *t, Loader *loader, Error *err) {
    Job *job = &t->job;
    const Options *o = job->options;
    double started = clock_seconds();
    Feed feed = {.loader = loader, .packs = job->settings.plan.packs_per_step, .interrupted = interrupt_is_pending};
    StepReport step;
    Vote total = train_step(job, feed, &step);
    if (o->dump_grads && step.step == t->first_step && !save_gradients(job, o->dump_grads, 1 / total.weight, err))
        interrupts_fail(&t->interrupts, err);
    if (!job->settings.plan.offload_optimizer) apply_update(job); /* otherwise it overlaps the next step */

    step.step_seconds = clock_seconds() - started;
    if (job->backend->peak_flops > 0)
        step.share_of_peak = total.flops / step.step_seconds / job->backend->peak_flops / job->world.ranks;
    if (!report_step(t->output.report, &step, err)) interrupts_raise(err);
    t->owes_evaluation = evaluation_is_due(job);
    if (total.interrupts > 0) interrupts_confer(&t->interrupts, job->world);
    if (total.failed_loads > 0 && !note_failed_loads(t, err)) return false;
    return !step.skipped || note_skipped_update(job, &total, err);
}

/* Between two steps. A failure here leaves the ranks healthy, so it is recorded, and they go on to save. */

/* The run did not ask for this checkpoint, so it goes on without it. */
static void save_by_clock(Trainer *t) {
    Error err;
    t->interrupts.save_due = false;
    if (output_checkpoint(&t->output, SAVE_BY_CLOCK, &err)) return;
    error_prefix(&err, "the run goes on without the checkpoint of --save_minutes");
    report_agreed(t->job.world, &err, 0);
}

static void save_result(Trainer *t) {
    Error err;
    if (!output_result(&t->output, &err)) interrupts_fail(&t->interrupts, &err);
}

/* Under --load_best_model_at_end, the result waits for the last evaluation. */
static bool weights_are_the_result(const Trainer *t) {
    return steps_are_done(t) && !t->job.options->load_best_model_at_end;
}

static void save_as_asked(Trainer *t) {
    bool is_to_resume = t->job.options->save_only_model && (must_stop(&t->interrupts) || t->interrupts.save_due);
    Error err;
    t->interrupts.save_due = false;
    report_save_is_due(t->output.report);
    if (!output_checkpoint(&t->output, is_to_resume ? SAVE_TO_RESUME : SAVE_AS_ASKED, &err))
        interrupts_fail(&t->interrupts, &err);
}

static void save_what_is_due(Trainer *t) {
    const Options *o = t->job.options;
    if (is_due(&t->job, o->save_strategy, o->save_steps)) save_as_asked(t);
    if (weights_are_the_result(t)) save_result(t);
    if (!steps_are_done(t) && t->interrupts.save_due && !must_stop(&t->interrupts)) save_by_clock(t);
}

/* A stop skips it or ends it early, and then it is still owed. */
static void evaluate_if_owed(Trainer *t) {
    Job *job = &t->job;
    if (!t->owes_evaluation) return;
    interrupts_confer(&t->interrupts, job->world);
    if (must_stop(&t->interrupts)) return;

    Evaluation result;
    Error err;
    bool within_limit = evaluate(job, stop_is_pending, &result, &err);
    output_skipped_samples(&t->output);
    if (!within_limit) {
        interrupts_fail(&t->interrupts, &err);
    } else if (result.unfinished) {
        interrupts_confer(&t->interrupts, job->world);
    } else {
        t->owes_evaluation = false;
        output_evaluation(&t->output, &result);
    }
    if (weights_are_the_result(t)) save_result(t); /* its log has grown */
}

/* Once the latest checkpoint has been evaluated: whether to stop early, and which model is the result. */
static void judge_checkpoints(Trainer *t) {
    const Job *job = &t->job;
    const Options *o = job->options;
    if (!o->metric_for_best_model || t->owes_evaluation || t->interrupts.failed) return;
    bool is_at_start = job->position.steps < t->first_step;
    if (!is_due(job, o->save_strategy, o->save_steps) && !is_at_start) return;
    Ranking ranking = output_rank_checkpoints(&t->output);
    t->stopped_early = ranking.is_stale && !steps_are_done(t);
    if (t->stopped_early)
        report_say(t->output.report,
                   "Stopping after step %ld, since the held-out %s has not improved (--early_stop_interval %ld)",
                   job->position.steps, o->metric_for_best_model, o->early_stop_interval);
    if (steps_are_done(t) && !t->output.result_saved) save_result(t);
}

/* Saving comes first, so that nothing which happens in an evaluation can cost the training. */
static void save_and_evaluate(Trainer *t) {
    save_what_is_due(t);
    evaluate_if_owed(t);
    judge_checkpoints(t);
}

/* The run */

static bool is_complete(const Trainer *t) { return t->output.result_saved && !t->owes_evaluation; }

/* However the run has ended, it saves unless it is complete. Returns a line that says where the work is. */
static char *keep_the_work(Trainer *t) {
    const Job *job = &t->job;
    Interrupts *interrupts = &t->interrupts;
    int64_t step = job->position.steps;
    if (is_complete(t)) return format_string("The result is in %s", path_shown(job->folder).text);
    if (job->position.updates == 0) return format_string("No update was made, so there is nothing to save");
    Error err;
    if (!output_checkpoint(&t->output, interrupts->failed ? SAVE_ON_FAILURE : SAVE_TO_RESUME, &err)) {
        interrupts_fail(interrupts, &err);
        return format_string("No checkpoint of step %ld could be saved (%s)", step, err.text);
    }
    return format_string("The same command, with --output_dir %s and without --overwrite_output_dir, resumes after "
                         "step %ld",
                         path_quoted(job->folder).text, step);
}

static bool finish(Trainer *t, Error *err) {
    Interrupts *interrupts = &t->interrupts;
    Report *report = t->output.report;
    char *kept = keep_the_work(t);
    if (!report_sync(report, err)) interrupts_raise(err);
    interrupts_confer(interrupts, t->job.world);
    if (interrupts->failed) {
        error_set(err, "%s\n%s", interrupts->failure.text, kept);
        report_log_failure(report, err);
    } else if (!is_complete(t)) {
        error_set(err, "Stopped on a signal after step %ld. %s", t->job.position.steps, kept);
        report_say(report, "%s", err->text);
        if (console_failure()) console_note("%s\n", err->text); /* Ctrl-C ends `tee` too */
    }
    free(kept);
    return !interrupts->failed;
}

static void report_profile(const Job *job) {
    Error err;
    if (job->world.rank == 0) profile_print();
    if (!trace_write(job, &err)) interrupts_raise(&err);
}

static bool train(Trainer *t, Error *err) {
    Job *job = &t->job;
    World world = job->world;
    int64_t done = job->position.steps;
    Loader *loader = corpus_start_loader(&job->corpus, &job->corpus.train, done, max64(job->total_steps, done));
    interrupts_catch_in_loop();
    save_and_evaluate(t); /* --eval_on_start, or what the last start left undone */
    if (!has_reference(job->options)) interrupts_set_clock(job->options->save_minutes);
    while (!steps_are_done(t) && !must_stop(&t->interrupts)) {
        double started = clock_seconds();
        profile_begin_step();
        bool advanced = advance(t, loader, err);
        profile_end_step(clock_seconds() - started);
        if (advanced)
            save_and_evaluate(t);
        else
            interrupts_fail(&t->interrupts, err);
    }
    loader_stop(loader);

    if (job->options->profile && job->position.steps > done) report_profile(job);
    if (world.ranks > 1)
        report_say(t->output.report, "Each rank sent %ld bytes, not counting saves", job->memory.engine->sent_bytes);
    return finish(t, err);
}

int command_train(Options *options, World world) {
    Trainer t = {.output.job = &t.job};
    Error err;
    interrupts_catch_at_start();
    int status = EXIT_BAD_INPUT;
    if (start(&t, options, world, &err)) status = train(&t, &err) ? 0 : EXIT_JOB_FAILED;
    output_close(&t.output);
    if (status) report_agreed(world, &err, status);
    job_close(&t.job);
    return status;
}
