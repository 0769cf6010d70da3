#include "train/output/output.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/console.h"
#include "base/path.h"
#include "dist/agree.h"
#include "train/interrupts.h"
#include "train/output/companions.h"
#include "train/output/data_check.h"
#include "train/output/describe.h"
#include "train/output/prune.h"
#include "train/output/save.h"
#include "train/reference.h"

/* The folder */

/* Every rank takes hold of the folder that rank 0 has locked. */
static bool join_folder(Output *out, Error *err) {
    World world = out->job->world;
    Lease lease = out->folder.lease;
    share_from_first(world, "the folder", &lease, sizeof lease);
    const char *held = world.rank == 0 ? out->folder.path : folder_join(&lease, world.rank, err);
    if (held) out->job->folder = held;
    return agree(world, held != NULL, err);
}

bool output_claim(Output *out, Error *err) {
    Job *job = out->job;
    World world = job->world;
    /* Indexing may take hours, in which the model's folder may change, so its small files are read before. */
    bool ok = world.rank > 0 || (companions_make(&job->files, job->options, job->tokenizer, err) &&
                                 folder_claim(&out->folder, job->options, err));
    return agree(world, ok, err) && join_folder(out, err) && agree(world, watchdog_record_in(job->folder, err), err);
}

static bool is_gone(const Output *out) {
    bool gone = out->job->world.rank == 0 && folder_is_gone(&out->folder);
    share_from_first(out->job->world, "the folder", &gone, sizeof gone);
    return gone;
}

static bool write_data_files(const Job *job, Error *err) {
    return write_inventories(&job->corpus, job->folder, err) && corpus_write_skipped(&job->corpus, job->folder, err);
}

/* The logs come along. What was saved went with the old folder. */
static bool take_new_folder(Output *out, Error *err) {
    Job *job = out->job;
    out->saved_step = 0;
    out->result_saved = false;
    if (!agree(job->world, job->world.rank > 0 || folder_replace(&out->folder, err), err) || !join_folder(out, err))
        return false;
    if (job->world.rank > 0) return true;
    console_note("lockstep: the output folder was removed, so the run goes on in %s\n", path_shown(job->folder).text);
    if (!report_restore_logs(out->report, err) || !write_data_files(job, err)) interrupts_raise(err);
    return true;
}

static bool keep_a_folder(Output *out, Error *err) { return !is_gone(out) || take_new_folder(out, err); }

/* Starting and closing */

/* A signal to any one rank is enough, whichever launcher started them. */
static void describe_how_to_stop(Text *notes) {
    Str host = {""};
    gethostname(host.text, sizeof host.text - 1);
    text_printf(notes, "To save and stop, run `kill -USR1 %d` on %s. Ctrl-C on plain mpirun does not wait for a save\n",
                getpid(), host.text);
}

static void describe_start(const Job *job, Text *notes) {
    describe_device(job, notes);
    options_describe(job->options, notes);
    describe_data(&job->corpus, notes);
    reference_describe(job, notes);
    describe_plans(&job->plans, &job->memory, &job->settings, &job->files.parameters, notes);
    describe_saves(&job->files, job->options, notes);
    if (job->world.ranks > 1) describe_how_to_stop(notes);
}

static bool begin_on_first_rank(Output *out, const char *resumed_from, int64_t save_interval, Error *err) {
    Job *job = out->job;
    const Options *o = job->options;
    int64_t done = job->position.steps;
    Text notes = {0};
    if (resumed_from) text_printf(&notes, "Resuming after step %ld, from %s\n", done, path_shown(resumed_from).text);
    if (!resumed_from && o->expects_checkpoint)
        text_printf(&notes,
                    "Warning: --resume_from_checkpoint True finds no checkpoint in %s, so the run starts at step 1\n",
                    path_shown(job->folder).text);
    if (resumed_from) warn_of_changed_evaluation(&job->corpus, job->folder, &notes);
    if (done >= job->total_steps)
        text_printf(&notes, "This run has %ld steps, so none is left to train\n", job->total_steps);
    json_t *identity = run_identity(job);
    if (folder_begin_run(&out->folder, resumed_from, done, identity, &job->corpus, &notes, err) &&
        write_data_files(job, err))
        out->report = report_open(o, job->folder, done, job->total_steps, err);
    if (out->report) {
        describe_start(job, &notes);
        report_say(out->report, "%s", notes.data);
        warn_if_saves_will_not_fit(job, save_interval);
    }
    json_decref(identity);
    free(notes.data);
    return out->report != NULL;
}

bool output_begin(Output *out, const char *resumed_from, int64_t save_interval, Error *err) {
    World world = out->job->world;
    out->saved_step = out->job->position.steps;
    return agree(world, check_file_size_limit(out->job, err), err) &&
           agree(world, world.rank > 0 || begin_on_first_rank(out, resumed_from, save_interval, err), err);
}

void output_close(Output *out) {
    report_close(out->report);
    folder_release(&out->folder);
}

/* Saving */

static void sync_logs(const Output *out) {
    Error err;
    if (!report_sync(out->report, &err)) interrupts_raise(&err);
}

/* A run that is failing deletes nothing: an older checkpoint may be the one to go back to. */
static void prune(const Output *out, SaveCause cause) {
    const Job *job = out->job;
    if (job->world.rank > 0 || cause == SAVE_ON_FAILURE) return;
    Error err;
    bool timed = cause == SAVE_BY_CLOCK;
    int64_t kept = timed ? 1 : job->options->save_total_limit;
    int64_t best = report_ranking(out->report).best_step;
    if (!prune_checkpoints(job->folder, timed, kept, best, &err)) interrupts_raise(&err);
}

bool output_checkpoint(Output *out, SaveCause cause, Error *err) {
    Job *job = out->job;
    int64_t step = job->position.steps;
    if (!keep_a_folder(out, err)) return false;
    bool with_state = saves_state(job, cause);
    if (out->saved_step == step && !(with_state && out->lacks_state)) return true;
    watchdog_phase("saving", step);
    sync_logs(out);
    bool ok = checkpoint_save(job, out->report, cause, err);
    if (!ok && is_gone(out)) ok = take_new_folder(out, err) && checkpoint_save(job, out->report, cause, err);
    if (with_state) interrupts_set_clock(job->options->save_minutes);
    if (!ok) return false;
    out->saved_step = step;
    out->lacks_state = !with_state;
    report_say(out->report, "Saved %s", path_shown(checkpoint_path(job->folder, step).text).text);
    bool awaits_ranking = cause == SAVE_AS_ASKED && job->options->metric_for_best_model;
    if (!awaits_ranking) prune(out, cause);
    return true;
}

/* Rank 0's log holds the figures, which all ranks voted on. */
static Ranking agreed_ranking(const Output *out) {
    Ranking ranking = report_ranking(out->report);
    share_from_first(out->job->world, "the ranking", &ranking, sizeof ranking);
    return ranking;
}

Ranking output_rank_checkpoints(Output *out) {
    prune(out, SAVE_AS_ASKED);
    return agreed_ranking(out);
}

/* It is the run's own, or lies beside the one that the run resumed from. False if the job's weights are to serve. */
static bool find_best(const Output *out, Path *best) {
    const Job *job = out->job;
    const Options *o = job->options;
    int64_t step = agreed_ranking(out).best_step;
    if (!step) {
        report_say(out->report, "Warning: the result is the last step's model, since no checkpoint has a held-out %s",
                   o->metric_for_best_model);
        return false;
    }
    Error err, elsewhere;
    *best = checkpoint_path(job->folder, step);
    bool found = step == job->position.steps || checkpoint_verify(job->world, best->text, &err);
    if (!found && o->resume_from_checkpoint) {
        *best = checkpoint_path(path_join(o->resume_from_checkpoint, "..").text, step);
        found = checkpoint_verify(job->world, best->text, &elsewhere);
    }
    if (found)
        report_say(out->report, "The result is the model of step %ld, which had the best %s", step,
                   o->metric_for_best_model);
    else
        report_say(out->report,
                   "Warning: the result is the last step's model, and not that of step %ld, which had the best %s: %s",
                   step, o->metric_for_best_model, err.text);
    return found && step != job->position.steps;
}

static bool save_chosen_model(const Output *out, Error *err) {
    Path best;
    bool from_checkpoint = out->job->options->load_best_model_at_end && find_best(out, &best);
    return result_save(out->job, out->report, from_checkpoint ? best.text : NULL, err);
}

bool output_result(Output *out, Error *err) {
    Job *job = out->job;
    if (!keep_a_folder(out, err)) return false;
    watchdog_phase("saving", job->position.steps);
    sync_logs(out);
    if (!report_save(out->report, job->folder, err)) interrupts_raise(err);
    if (out->result_saved) return true;
    bool ok = save_chosen_model(out, err);
    if (!ok && is_gone(out)) ok = take_new_folder(out, err) && save_chosen_model(out, err);
    out->result_saved = ok;
    return ok && (!job->options->merge_lora || result_merge(job, err));
}

/* Logs */

void output_skipped_samples(Output *out) {
    const Job *job = out->job;
    if (json_object_size(job->corpus.failed) == 0) return;
    Error err;
    bool ok =
        keep_a_folder(out, &err) && (job->world.rank > 0 || corpus_write_skipped(&job->corpus, job->folder, &err));
    if (!ok) interrupts_raise(&err);
}

void output_evaluation(Output *out, const Evaluation *result) {
    Error err;
    bool ok = keep_a_folder(out, &err) && report_evaluation(out->report, out->job->position.steps, result, &err);
    if (!ok) interrupts_raise(&err);
}

bool output_has_evaluation(const Output *out) {
    bool has = report_has_evaluation(out->report, out->job->position.steps);
    share_from_first(out->job->world, "the log", &has, sizeof has);
    return has;
}
