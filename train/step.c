/* Here the three parts of the trainer meet. The executor (dist/) walks the plan: it all-gathers a layer's weights, asks
 * for that layer's stage to be run, and reduce-scatters its gradients. The loader (data/) supplies the packs, and the
 * model (model/) runs each stage by calling kernels. */
#include "train/step.h"

#include <math.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/progress.h"
#include "base/random.h"
#include "dist/agree.h"
#include "dist/watchdog/fault.h"
#include "dist/watchdog/watchdog.h"
#include "kernels/profile.h"

/* Forward and backward */

/* One run of a plan, as the executor's callbacks see it. */
typedef struct {
    Job *job;
    Feed feed;
    bool training;
    bool has_draws; /* of drop path and dropout, by this key */
    uint64_t key;
    bool has_packs; /* the plan before has taken them */
    uint64_t packs_hash;
    Vote *votes; /* by rank */
} Step;

static const Pack *next_pack(const Step *step, int number) {
    static const Pack empty;
    if (step->feed.single) return number == 0 ? step->feed.single : &empty;
    if (number >= step->feed.packs) return &empty;
    return loader_next(step->feed.loader, &step->job->corpus.just_failed);
}

/* Of all that decides where a row lies and which rows it sees. */
static uint64_t hash_pack(uint64_t hash, const Pack *pack) {
    for (int i = 0; i < pack->n_samples; i++) hash = hash_number(hash, pack->samples[i].id);
    if (pack->grids) hash = hash_bytes(hash, pack->grids, pack->tiles * sizeof *pack->grids);
    return hash_bytes(hash, pack->tokens, pack->rows * sizeof *pack->tokens);
}

static void take_pack(Step *step, int number) {
    Model *model = step->job->memory.model;
    double started = clock_seconds();
    const Pack *pack = next_pack(step, number);
    if (step->job->options->profile) profile_add("waiting for data", clock_seconds() - started);
    model_take_pack(model, number, pack, step->has_draws, step->key);
    step->packs_hash = hash_pack(step->packs_hash, pack);
    if (step->has_draws && model_has_labels(model, number) && fault_take_nan()) model_spoil_pack(model, number);
}

/* The executor calls this for each stage and pack, once the stage's weights are gathered. */
static void run_stage(void *context, const Op *op, const void *const *weights, float *const *gradients) {
    Step *step = context;
    Model *model = step->job->memory.model;
    int stage = op->subject;
    if (model_outline(model, step->training)->stages[stage].takes_pack && !step->has_packs) take_pack(step, op->pack);
    model_run(model, step->training, stage, op->pack, weights, gradients);

    const char *culprit = model_first_nonfinite(model);
    if (!culprit) return;
    Error err;
    error_set(&err, "--debug: the first tensor that is not finite is in %s, of pack %d", culprit, op->pack);
    watchdog_fail(&err);
}

/* The executor calls this when the device has finished, and then all-gathers the votes. */
static void cast_vote(void *context) {
    const Step *step = context;
    const Job *job = step->job;
    Vote *vote = &step->votes[job->world.rank];
    *vote = (Vote){.failed_loads = (double)job->corpus.just_failed.size};
    if (step->feed.interrupted && step->feed.interrupted()) vote->interrupts = 1;
    for (int pack = 0; pack < job->settings.plan.packs_per_step; pack++) {
        PackResult result = model_result(job->memory.model, pack);
        if (!result.finite) vote->nonfinite_packs++;
        if (!speaks_for_group(job)) continue;
        vote->loss += result.loss;
        vote->balance_loss += result.aux_loss;
        vote->weight += result.weight;
        vote->rows += (double)result.rows;
        vote->samples += (double)result.samples;
        vote->expert_load += result.expert_load;
        vote->flops += result.flops;
        if (result.rows > 0) vote->packs++;
    }
    const Parameters *parameters = &job->files.parameters;
    for (int b = 0; step->training && b < parameters->n_buffers; b++)
        if (parameters->buffers[b].trained) vote->gradient_squares += job->memory.engine->squares[b];
}

void add_in_rank_order(void *total, const void *of_ranks, size_t bytes, int ranks) {
    size_t count = bytes / sizeof(double);
    double *sums = memset(total, 0, bytes);
    for (size_t i = 0; i < count * ranks; i++) sums[i % count] += ((const double *)of_ranks)[i];
}

static bool packs_differ_in_a_group(const Job *job, uint64_t packs_hash) {
    int size = job->settings.model.sp_size;
    if (size == 1) return false;
    uint64_t *hashes = NEW(uint64_t, job->world.ranks);
    share(job->world, "packs", &packs_hash, hashes, sizeof packs_hash);
    bool differ = false;
    for (int rank = 0; rank < job->world.ranks; rank++) differ |= hashes[rank] != hashes[rank - rank % size];
    free(hashes);
    return differ;
}

static Vote run_plan(const Plan *plan, Step step) {
    Job *job = step.job;
    if (!step.has_packs) job->corpus.just_failed.size = 0;
    step.votes = NEW(Vote, job->world.ranks);
    execute(plan, &(Run){.world = job->world,
                         .engine = job->memory.engine,
                         .outline = model_outline(job->memory.model, step.training),
                         .shared = step.votes,
                         .spans = step.training ? job->step_spans : NULL,
                         .context = &step,
                         .stage = run_stage,
                         .drained = cast_vote});
    Vote total;
    add_in_rank_order(&total, step.votes, sizeof total, job->world.ranks);
    free(step.votes);
    if (!step.has_packs) job->corpus.packs_differed = packs_differ_in_a_group(job, step.packs_hash);
    return total;
}

Vote forward_backward(Job *job, Feed feed, uint64_t key) {
    return run_plan(&job->plans.step,
                    (Step){.job = job, .feed = feed, .training = true, .has_draws = true, .key = key});
}

Vote forward_only(Job *job, Feed feed) { return run_plan(&job->plans.evaluation, (Step){.job = job, .feed = feed}); }

static PairSums sum_pairs(const Job *job) {
    PairSums mine = {0};
    pairs_add_results(job, &mine);
    return pairs_sum_over_ranks(job->world, mine);
}

/* The term bco_pair measures rewards from a running mean that includes this step's. So under it the whole step is
 * scored before any of it runs backward. */
static Vote forward_backward_on_pairs(Job *job, Feed feed, uint64_t key, RunningMean *rewards) {
    Step step = {.job = job, .feed = feed, .has_draws = true, .key = key};
    if (job->settings.model.scores_first) {
        apply_update(job); /* an offloaded optimiser still owes the last one */
        run_plan(&job->plans.evaluation, step);
        step.has_packs = true;
        PairSums sums = sum_pairs(job);
        double mean = (sums.rewards[CHOSEN] + sums.rewards[REJECTED]) / (PAIR * sums.pairs);
        /* Otherwise the step will be skipped, and only the pair that is at fault should be blamed. */
        if (isfinite(mean)) *rewards = (RunningMean){rewards->sum + mean, rewards->count + 1};
    }
    pairs_begin_batch(job, &job->corpus.train, (Range){job->position.steps - 1, job->position.steps}, *rewards);
    step.training = true;
    return run_plan(&job->plans.step, step);
}

/* The update */

static double peak_rate(const Options *o, Part part) {
    if (part == PART_TOWER && o->vit_lr >= 0) return o->vit_lr;
    if (part == PART_CONNECTOR && o->aligner_lr >= 0) return o->aligner_lr;
    return o->learning_rate;
}

/* Of the job's latest step. As in transformers, with any warm-up the first step's rate is 0. */
static double learning_rate(const Job *job, Part part) {
    const Options *o = job->options;
    double peak = peak_rate(o, part);
    if (o->lr_scheduler_type == RATE_CONSTANT) return peak;
    double done = (double)(job->position.steps - 1), total = (double)job->total_steps;
    double warmup = o->warmup_steps > 0 ? (double)o->warmup_steps : ceil(total * o->warmup_ratio);
    if (done < warmup) return peak * done / warmup;
    double progress = (done - warmup) / fmax(1, total - warmup);
    if (o->lr_scheduler_type == RATE_COSINE) return peak * (1 + cos(M_PI * progress)) / 2;
    if (o->lr_scheduler_type == RATE_LINEAR) return peak * (1 - progress);
    return peak;
}

/* The gradient is still a plain sum over the global batch. It is normalised and clipped here, by one factor. */
static AdamWArgs adamw_args(const Job *job, Part part, double grad_norm, double weight) {
    const Options *o = job->options;
    double updates = (double)job->position.updates;
    double clip = o->max_grad_norm > 0 ? fmin(1, o->max_grad_norm / (grad_norm + 1e-6)) : 1;
    return (AdamWArgs){.rate = (float)learning_rate(job, part),
                       .decay = (float)o->weight_decay,
                       .epsilon = (float)o->adam_epsilon,
                       .gradient_scale = (float)(clip / weight),
                       .correction1 = (float)(1 - pow(o->adam_beta1, updates)),
                       .correction2 = (float)(1 - pow(o->adam_beta2, updates)),
                       .beta1 = o->adam_beta1,
                       .beta2 = o->adam_beta2};
}

Vote train_step(Job *job, Feed feed, StepReport *report) {
    const Options *o = job->options;
    Position *position = &job->position;
    position->steps++;
    int64_t step = position->steps;
    watchdog_phase("training", step);

    uint64_t key = random_key(random_key(o->data.seed, DRAW_MODEL), step);
    RunningMean rewards = position->rewards;
    Vote total = o->data.pairs ? forward_backward_on_pairs(job, feed, key, &rewards) : forward_backward(job, feed, key);

    *report = (StepReport){
        .step = step,
        .epoch = (double)step / (double)job->corpus.train.size.steps,
        .loss = (total.loss + total.balance_loss) / total.weight,
        .grad_norm = sqrt(total.gradient_squares) / total.weight,
        .learning_rate = learning_rate(job, PART_TEXT),
        .tokens = (int64_t)total.rows,
        .samples = (int64_t)total.samples,
        .balance_loss = total.balance_loss / total.weight,
        .expert_load = total.expert_load / fmax(total.packs, 1),
        .memory_bytes = memory_bytes(&job->memory, &job->settings),
    };
    if (o->data.pairs) report->pairs = pairs_metrics(o, sum_pairs(job));
    report->skipped =
        job->corpus.packs_differed || total.nonfinite_packs > 0 || !isfinite(report->loss + report->grad_norm);
    if (report->skipped) {
        position->nonfinite++;
        engine_decide(job->memory.engine, NULL); /* the gradient is discarded */
    } else {
        position->nonfinite = 0;
        position->updates++;
        position->rewards = rewards;
        AdamWArgs update[PARAM_GROUPS] = {0};
        for (Part part = 0; part < PARTS; part++) update[part] = adamw_args(job, part, report->grad_norm, total.weight);
        engine_decide(job->memory.engine, update);
    }
    return total;
}

void apply_update(Job *job) {
    execute(&job->plans.update, &(Run){.world = job->world, .engine = job->memory.engine, .spans = job->update_spans});
}
