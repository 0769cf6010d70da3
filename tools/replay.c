/* `lockstep replay`: one step of a run of any size, again, in one process. The global batch and every random draw are
 * functions of the step alone, so it is the same run with the ranks' packs accumulated. It writes nothing. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/console.h"
#include "base/path.h"
#include "dist/agree.h"
#include "tools/commands.h"
#include "train/output/checkpoint.h"
#include "train/output/data_check.h"
#include "train/output/folder.h"
#include "train/reference.h"

typedef struct {
    const Options *asked;
    Options options; /* the run's own, for one rank */
    char *folder;
    int ranks, group_size;        /* of the run; the ranks of a sequence-parallel group had the same packs */
    json_t *run;                  /* run.json */
    int64_t first_step;           /* the run's flags hold from this step on */
    const char *first_checkpoint; /* the state before that step, or NULL for the model's own */
    json_t *logged;               /* the lines of metrics.jsonl */
    double loss_sum;              /* of the replayed steps since the last of those lines */
    int64_t summed_steps;
    Job job;
} Replay;

/* This process accumulates the packs of all the run's ranks, on the device that was asked for. */
static void fold_into_one_rank(Replay *r) {
    Options *o = &r->options;
    r->group_size = (int)o->sequence_parallel_size;
    o->gradient_accumulation_steps *= r->ranks / r->group_size;
    o->sequence_parallel_size = 1;
    o->expert_parallel_size = 1;
    o->packs_per_gather = 1;
    o->ranks_per_node = 0;
    o->memory_limit = 0;
    o->eval_strategy = EVERY_NEVER;
    o->eval_on_start = false;
    o->output_dir = r->folder;
    o->device = r->asked->device;
    o->debug = r->asked->debug;
    if (json_object_get(r->asked->given, "offload")) o->offload = r->asked->offload;
}

static bool adopt_flags(Replay *r, json_t *run, Error *err) {
    const Options *asked = r->asked;
    json_t *flags = json_member(run, "flags");
    r->ranks = (int)json_integer_value(json_member(run, "ranks"));
    if (r->ranks < 1 || !json_is_object(flags))
        return fail(err, "%s/run.json is not lockstep's; give a run's output folder", path_shown(r->folder).text);
    if (asked->rank >= r->ranks)
        return fail(err, "--rank %ld: that run had %d ranks, numbered from 0", asked->rank, r->ranks);
    if (chdir(json_member_string(run, "directory", ".")) != 0)
        console_note("The run's working directory is gone; its paths start here\n");
    if (!json_member(flags, "legacy_flags")) json_object_set_new(flags, "legacy_flags", json_true()); /* an older run */
    if (!options_from_json(&r->options, "train", flags, err) || !options_for_ranks(&r->options, r->ranks, err))
        return false;
    fold_into_one_rank(r);
    return true;
}

/* The lines that can be read. Without them a replay is only less checked. */
static json_t *read_log(const char *folder) {
    json_t *lines = json_array();
    Text text = {0};
    Error absent;
    if (file_read_all(path_join(folder, "metrics.jsonl").text, INT32_MAX, &text, &absent))
        for (char *line = strtok(text.data, "\n"); line; line = strtok(NULL, "\n"))
            json_array_append_new(lines, json_loads(line, 0, NULL));
    free(text.data);
    return lines;
}

/* The first release recorded no start. Of its runs, one that named a checkpoint began there. */
static void note_start(Replay *r) {
    const json_t *start = json_member(r->run, "start");
    r->first_step = json_integer_value(json_member(start, "step")) + 1;
    r->first_checkpoint = json_member_string(start, "checkpoint", NULL);
    if (start || !r->options.resume_from_checkpoint) return;
    r->first_checkpoint = r->options.resume_from_checkpoint;
    r->first_step = checkpoint_steps(r->first_checkpoint) + 1;
}

static bool open_run(Replay *r, Error *err) {
    if (r->asked->arguments.count != 1 || r->asked->step < 1)
        return fail(err, "replay needs a run's output folder and --step S");
    const char *folder = r->asked->arguments.items[0];
    r->folder = realpath(folder, NULL);
    if (!r->folder) return fail(err, "%s does not exist; give a run's output folder", path_shown(folder).text);
    r->run = json_read_object(path_join(folder, "run.json").text, err);
    if (!r->run || !adopt_flags(r, r->run, err)) return false;
    r->logged = read_log(r->folder);
    note_start(r);
    if (r->asked->step >= r->first_step) return true;
    return fail(
        err,
        "--step %ld: this run took its flags, or another folder's checkpoint, after step %ld. Replay step %ld or "
        "a later one",
        r->asked->step, r->first_step - 1, r->first_step);
}

static bool check_inputs(const Replay *r, Error *err) {
    json_t *now = run_identity(&r->job);
    Text changes = {0};
    json_t *then = json_member(r->run, "identity");
    check_data(r->job.corpus.train.dataset, path_join(r->folder, RUN_INVENTORY).text, then, 0, &changes);
    bool same = identity_matches(then, now, &changes);
    if (!same) error_set(err, "since that run, %s. Put back its data and its model, to replay it", changes.data);
    free(changes.data);
    json_decref(now);
    return same;
}

/* The newest whole checkpoint that these flags wrote before the step; failing that, the state that they started from.
 */
static bool find_start(Replay *r, World world, Error *err) {
    int count;
    int64_t *steps = list_checkpoints(r->folder, &count), chosen = 0;
    for (int i = 0; !chosen && i < count; i++) {
        if (steps[i] >= r->asked->step || steps[i] < r->first_step) continue;
        if (!checkpoint_has_state(checkpoint_path(r->folder, steps[i]).text)) continue;
        if (checkpoint_verify(world, checkpoint_path(r->folder, steps[i]).text, err))
            chosen = steps[i];
        else
            error_report(err, 0);
    }
    free(steps);
    if (chosen) {
        r->options.allow_changes = false;
        return checkpoint_open(&r->job, checkpoint_path(r->folder, chosen).text, err);
    }
    if (!r->first_checkpoint) return true;
    r->options.allow_changes = true;                          /* other flags wrote it */
    Path own = checkpoint_path(r->folder, r->first_step - 1); /* the folder may have been moved since */
    const char *first = checkpoint_steps(own.text) ? own.text : r->first_checkpoint;
    if (!checkpoint_verify(world, first, err))
        return fail(err, "%s. The run started from it, so put it back, or replay a later step", err->text);
    if (!checkpoint_open(&r->job, first, err)) return false;
    return r->job.position.steps == r->first_step - 1 ||
           fail(err, "%s is no longer the checkpoint that the run started from", path_shown(first).text);
}

static void print_samples(const Replay *r) {
    const Model *model = r->job.memory.model;
    for (int pack = 0; pack < r->job.settings.plan.packs_per_step; pack++) {
        for (int i = 0; i < model_result(model, pack).samples; i++) {
            double loss;
            const PackedSample *sample = model_sample(model, pack, i, &loss);
            printf("  pack %d: %s, %d tokens, %d tiles, weighted loss %.6g\n", pack,
                   dataset_place(r->job.corpus.train.dataset, sample->id).text, sample->rows, sample->tiles, loss);
        }
    }
}

/* The logged line that covers a step, or NULL. Its loss is the mean of the *covered steps since the line before. */
static const json_t *line_covering(const Replay *r, int64_t step, int64_t *covered) {
    int64_t before = 0;
    for (size_t i = 0; i < json_array_size(r->logged); i++) {
        const json_t *line = json_array_get(r->logged, i);
        int64_t at = json_integer_value(json_member(line, "step"));
        *covered = at - before;
        if (at >= step) return line;
        before = at;
    }
    return NULL;
}

/* The log is the judge. The bounds allow for sums in another order, and for another device. */
static bool check_against_log(Replay *r, const StepReport *step, Error *err) {
    int64_t covered = 0;
    const json_t *line = line_covering(r, step->step, &covered);
    r->loss_sum += step->loss;
    r->summed_steps++;
    if (json_integer_value(json_member(line, "step")) != step->step) return true;
    double loss = r->loss_sum / (double)r->summed_steps, logged = json_number_value(json_member(line, "loss"));
    double rate = json_number_value(json_member(line, "learning_rate")), bound = r->options.bf16 ? 3e-2 : 1e-3;
    bool comparable = covered == r->summed_steps && !json_integer_value(json_member(line, "skipped_updates"));
    r->loss_sum = 0;
    r->summed_steps = 0;
    const char *differs = NULL;
    if (comparable && fabs(loss - logged) > bound * fmax(logged, 1)) differs = "loss";
    if (fabs(rate - step->learning_rate) > 1e-6 * rate) differs = "learning rate";
    if (json_integer_value(json_member(line, "tokens")) != step->tokens) differs = "number of tokens";
    if (!differs) return true;
    return fail(
        err,
        "at step %ld the replay has another %s than metrics.jsonl, so it is not that run. Its flags or pictures "
        "have changed since, or the run met a fault that does not repeat",
        step->step, differs);
}

/* Runs the next step with the packs of one rank, or with those of all if `rank` is negative. */
static bool replay_step(Replay *r, int rank, StepReport *step, Vote *total, Error *err) {
    Job *job = &r->job;
    int64_t done = job->position.steps;
    int consumer = rank < 0 ? 0 : rank / r->group_size;
    int consumers = rank < 0 ? 1 : r->ranks / r->group_size;
    Loader *loader = loader_start(job->corpus.train.schedule, consumer, consumers, done, done + 1);
    apply_update(job);
    *total = train_step(job, (Feed){.loader = loader, .packs = job->settings.plan.packs_per_step / consumers}, step);
    loader_stop(loader);
    if (rank < 0 && !check_against_log(r, step, err)) return false;
    printf("step %ld%s: loss %.9g, grad_norm %.9g, %ld tokens\n", step->step,
           rank < 0 ? "" : strf(", rank %d alone", rank).text, step->loss, step->grad_norm, step->tokens);
    return true;
}

/* A step on the way that the run skipped, for a fault that does not repeat, must make no update here either. */
static void skip_as_the_run_did(Replay *r, const StepReport *step, Position before) {
    int64_t covered = 0;
    const json_t *line = line_covering(r, step->step, &covered);
    int64_t skipped = json_integer_value(json_member(line, "skipped_updates"));
    if (!skipped || step->skipped) return;
    if (skipped < covered) {
        fprintf(stderr,
                "lockstep: the run skipped an update near step %ld, and its log does not say which. If the "
                "replay skips none, what follows is not the run's\n",
                step->step);
        return;
    }
    printf("The run skipped that update, and so does the replay\n");
    r->job.position.updates = before.updates;
    r->job.position.rewards = before.rewards;
    engine_decide(r->job.memory.engine, NULL);
}

/* The steps on the way there are whole. Of the step itself, --rank takes only that rank's packs. */
static bool replay(Replay *r, Error *err) {
    Job *job = &r->job;
    printf("Replaying step %ld of %d ranks on %s, from the state after step %ld\n", r->asked->step, r->ranks,
           job->backend->name, job->position.steps);
    if (!reference_score_and_load(job, r->asked->step, err)) return false;
    StepReport step;
    Vote total;
    while (job->position.steps + 1 < r->asked->step) {
        Position before = job->position;
        if (!replay_step(r, -1, &step, &total, err)) return false;
        skip_as_the_run_did(r, &step, before);
    }
    if (!replay_step(r, (int)r->asked->rank, &step, &total, err)) return false;
    print_samples(r);
    if (!step.skipped || total.weight == 0) return true;
    return fail(err, "step %ld is not finite; --debug names the first tensor that is not", step.step);
}

static bool start(Replay *r, World world, Error *err) {
    Job *job = &r->job;
    if (!open_run(r, err) || !job_open(job, &r->options, world, true, err) || !job_open_data(job, err)) return false;
    if (r->asked->step > job->total_steps)
        return fail(err, "--step %ld: that run has %ld steps", r->asked->step, job->total_steps);
    return check_inputs(r, err) && find_start(r, world, err) && reference_check(job, r->asked->step, err) &&
           job_prepare(job, job->corpus.capacity, err);
}

int command_replay(Options *options, World world) {
    if (world.ranks > 1)
        return report_agreed(world, &(Error){"replay runs as one process; start it without mpirun"}, EXIT_BAD_INPUT);
    Replay r = {.asked = options};
    Error err;
    int status = EXIT_BAD_INPUT;
    if (start(&r, world, &err)) status = replay(&r, &err) ? 0 : EXIT_JOB_FAILED;
    job_close(&r.job);
    options_free(&r.options);
    json_decref(r.run);
    json_decref(r.logged);
    free(r.folder);
    return status ? error_report(&err, status) : 0;
}
