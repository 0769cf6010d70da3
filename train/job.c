#include "train/job.h"

#include <stdlib.h>

#include "base/hash.h"
#include "base/progress.h"
#include "base/version.h"
#include "dist/agree.h"
#include "dist/verify.h"
#include "model/files/check.h"
#include "train/device.h"
#include "train/fast_kernels.h"
#include "train/output/advice.h"
#include "train/reference.h"

bool plans_compile(Plans *plans, const Memory *memory, const Settings *s, Error *err) {
    *plans = (Plans){.evaluation = plan_step(model_outline(memory->model, false), &s->plan)};
    if (s->model.training) {
        plans->step = plan_step(model_outline(memory->model, true), &s->plan);
        plans->update = plan_update(model_outline(memory->model, true), &s->plan);
    }
    int64_t choices[] = {s->model.recompute_layers, s->model.chunk_rows, s->model.capacity.rows,
                         s->model.capacity.tiles, s->plan.ranks};
    plans->hash = hash_bytes(0, choices, sizeof choices);
    if (s->model.one_expert_window) plans->hash = hash_bytes(plans->hash, "one window", 10);
    for (FastKind kind = 0; kind < FAST_KINDS; kind++) {
        int64_t library[] = {kind, s->fast_versions[kind]};
        if (s->fast_versions[kind]) plans->hash = hash_bytes(plans->hash, library, sizeof library);
    }
    const Plan *each[] = {&plans->step, &plans->update, &plans->evaluation};
    for (int i = 0; i < COUNT_OF(each); i++) {
        plans->hash = plan_hash(plans->hash, each[i]);
        if (!plan_verify(each[i], s->plan.ranks, err)) return false;
    }
    return true;
}

void plans_free(Plans *plans) {
    plan_free(&plans->step);
    plan_free(&plans->update);
    plan_free(&plans->evaluation);
}

bool job_open(Job *job, Options *options, World world, bool training, Error *err) {
    *job = (Job){.options = options, .world = world, .training = training};
    json_t *facts = json_pack("{ss ss}", "the command", options->command, "the build", build_identity());
    json_object_update_new(facts, options_json(options, FLAGS_OF_JOB));
    if (!agree_on(world, facts, err)) return false;

    Node node = find_node(world);
    job->local_ranks = node.ranks;
    job->ranks_per_node = options->ranks_per_node ? (int)options->ranks_per_node : node.run;
    bool ok = model_files_open(&job->files, options, WITH_WEIGHTS | (training ? FOR_TRAINING : 0), err) &&
              model_fingerprint(&job->files, &job->fingerprint, err);
    if (ok && options->merge_lora)
        ok = weights_hash_sample(options->config, &job->files.source.model, &job->base_sample, err);
    if (ok) job->tokenizer = tokenizer_open(options->model_name_or_path, err);
    ok = job->tokenizer && options_for_tokenizer(options, job->tokenizer, err) && device_open(job, node, err);
    if (!agree(world, ok, err)) return false;
    const char *device = job->backend->on_gpu ? "cuda" : "cpu";
    facts = json_pack("{ss ss}", "the model", hex(job->fingerprint).text, "the device", device);
    return agree_on(world, facts, err);
}

bool job_open_data(Job *job, Error *err) {
    const Options *o = job->options;
    Costs costs = model_costs(o->config, o->data.force_image_size, o->vision_layers);
    job->corpus = (Corpus){.options = o, .tokenizer = job->tokenizer, .world = job->world, .ranks = job->world.ranks};
    if (!corpus_open(&job->corpus, costs, job->training, err)) return false;
    job->total_steps = job->corpus.total_steps;
    return reference_open(job, err);
}

/* The least that any rank has, so that all make the same choices. */
static int64_t common_room(const Job *job) {
    int64_t room = memory_room(job->options, job->backend->memory_bytes, job->backend->on_gpu, job->local_ranks);
    int64_t *rooms = NEW(int64_t, job->world.ranks);
    share(job->world, "memory", &room, rooms, sizeof room);
    for (int rank = 0; rank < job->world.ranks; rank++) room = min64(room, rooms[rank]);
    free(rooms);
    return room;
}

bool job_prepare(Job *job, Capacity capacity, Error *err) {
    const Options *o = job->options;
    Settings *s = &job->settings;
    if (!check_longest_sample(o->config, capacity.longest, err)) return false;
    watchdog_phase("planning", 0);
    *s = settings_from(o, capacity, job->world, job->backend->on_gpu, job->training);
    s->model.image_token = template_image_token(job->options->data.chat, job->tokenizer);
    s->plan.ranks_per_node = job->ranks_per_node;
    if (job->resumed.same_layout && o->recompute_layers < 0) s->model.recompute_layers = job->resumed.recompute_layers;
    if (job->resumed.same_layout && o->packs_per_gather == 0) s->plan.packs_per_gather = job->resumed.packs_per_gather;
    if (job->resumed.same_layout && o->expert_slices == 0) s->model.expert_slices = job->resumed.expert_slices;
    if (job->resumed.same_layout && s->may_widen_window) s->model.one_expert_window = job->resumed.one_expert_window;
    if (job->resumed.same_layout) s->may_widen_window = false;
    fast_kernels_find(job);
    s->wants_workspace = s->fast_versions[FAST_ATTENTION_BACKWARD];
    int64_t room = common_room(job);
    if (!memory_fit(&job->files.network, s, room)) {
        advise_on_memory(&job->files.network, *s, room, err);
        return false;
    }
    job->memory = memory_measure(&job->files.network, s, job->world.rank);
    if (!fast_kernels_try(job, err)) return false;
    if (!agree(job->world, plans_compile(&job->plans, &job->memory, s, err), err)) return false;
    if (!agree_on(job->world, json_pack("{ss}", "the plan", hex(job->plans.hash).text), err)) return false;
    if (!device_start(job, err)) return false;
    if (o->profile) {
        job->step_spans = NEW(Span, job->plans.step.n_ops);
        job->update_spans = NEW(Span, job->plans.update.n_ops);
    }
    model_start(job->memory.model, job->backend, job->memory.engine->streams[ON_COMPUTE]);
    return true;
}

typedef struct {
    const Parameters *parameters;
    WeightSource *sources[FIELD_GRADIENT]; /* by field: the weights, and perhaps two moments */
    int fields;
} Loading;

static bool read_share(void *context, const Op *op, Range range, Type type, void *values, Error *err) {
    const Loading *l = context;
    int buffers = l->parameters->n_buffers;
    progress_show("Loading", op->field * buffers + op->subject, l->fields * buffers);
    return weights_read(l->parameters, l->sources[op->field], op->subject, range, type, values, err);
}

static void load(const Job *job, Loading loading) {
    watchdog_phase("loading", 0);
    execute_once(plan_load(job->memory.engine->outline, loading.fields > 1),
                 &(Run){.world = job->world, .engine = job->memory.engine, .context = &loading, .read = read_share});
    progress_show("Loading", 1, 1);
    /* Or the checkpoint, once it is deleted, would keep its room on the disk. */
    for (int field = 0; field < loading.fields; field++) weight_source_close_files(loading.sources[field]);
}

void job_load(Job *job) {
    WeightSource *moments = job->resumed.moments;
    load(job, (Loading){.parameters = &job->files.parameters,
                        .sources = {&job->files.source, &moments[0], &moments[1]},
                        .fields = moments[0].state.n_files > 0 ? 3 : 1});
}

void job_load_weights(Job *job, WeightSource *source) {
    load(job, (Loading){.parameters = &job->files.parameters, .sources = {source}, .fields = 1});
}

void job_close(Job *job) {
    device_stop(job);
    plans_free(&job->plans);
    free(job->step_spans);
    free(job->update_spans);
    for (int i = 0; i < COUNT_OF(job->resumed.moments); i++) weight_source_close(&job->resumed.moments[i]);
    weight_source_close(&job->reference.source);
    corpus_close(&job->corpus);
    tokenizer_close(job->tokenizer);
    model_files_close(&job->files);
}
