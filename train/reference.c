#include "train/reference.h"

#include <math.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/path.h"
#include "base/progress.h"
#include "dist/agree.h"
#include "model/families/families.h"
#include "model/files/adapter.h"
#include "model/files/check.h"
#include "train/output/checkpoint.h"

/* No log-probability is above 0. A pair that could not be loaded gets NaN, which makes the loader leave it out. */
static const float UNKNOWN = 1;

enum { SPLITS = 2 };

static Split *split_at(const Job *job, int i) { return (Split *)(i == 0 ? &job->corpus.train : &job->corpus.eval); }
static const char *folder_of(const Options *o) { return o->ref_model ? o->ref_model : o->model_name_or_path; }

/* Opening */

/* Its weights are run by the trained model's config and tokenizer. */
static bool check_other_model(const Job *job, Error *err) {
    const Options *o = job->options;
    Config *config = config_read(o->ref_model, err);
    Tokenizer *tokenizer = config ? tokenizer_open(o->ref_model, err) : NULL;
    bool ok = tokenizer != NULL;
    if (ok && tokenizer_hash(tokenizer) != tokenizer_hash(job->tokenizer)) ok = fail(err, "it has another tokenizer");
    if (ok && !configs_compute_alike(config, o->config))
        ok = fail(err, "its config.json has other heads, experts, RoPE or epsilons");
    tokenizer_close(tokenizer);
    config_free(config);
    return ok;
}

static bool open_model(Job *job, Error *err) {
    const Options *o = job->options;
    TensorFiles *files = &job->reference.source.model;
    if (!o->ref_model) return tensor_files_add_folder(files, o->model_name_or_path, "model", err);
    return (check_other_model(job, err) && tensor_files_add_folder(files, o->ref_model, "model", err) &&
            weights_check_model(&job->files.parameters, files, err)) ||
           fail(err, "--ref_model %s: %s. The reference must differ from the model in nothing but its weights",
                path_shown(o->ref_model).text, err->text);
}

static bool check_adapter(const Job *job, TensorFiles *files, Error *err) {
    const Parameters *p = &job->files.parameters;
    ParameterOptions theirs = {.naming = p->options.naming, .lora.existing = files};
    json_t *config = adapter_config_read(job->options->ref_adapters, p->config, &theirs, err);
    if (!config) return false;
    json_decref(config);
    if (!has_adapters(p)) return fail(err, "this run has no adapter");
    for (Part part = 0; part < PARTS; part++) {
        LoraSize a = theirs.lora.size[part], b = p->options.lora.size[part];
        if (part_has_adapters(p, part) && (a.rank != b.rank || a.scale != b.scale))
            return fail(err, "it has another rank or alpha than this run's adapter");
    }
    return weights_check_adapter(p, files, err);
}

static bool open_adapter(Job *job, Error *err) {
    const char *folder = job->options->ref_adapters;
    TensorFiles *files = &job->reference.source.adapter;
    return !folder || (adapter_files_add(files, folder, err) && check_adapter(job, files, err)) ||
           fail(err,
                "--ref_adapters %s: %s. Give it as --adapters too, or merge it by `lockstep merge` and give the "
                "result as --ref_model",
                path_shown(folder).text, err->text);
}

bool reference_open(Job *job, Error *err) {
    if (!has_reference(job->options)) return true;
    Reference *r = &job->reference;
    const Config *config = job->options->config;
    r->source.seed = job->files.source.seed; /* an adapter that no file has starts as no change */
    bool ok = open_model(job, err) && open_adapter(job, err) &&
              weights_hash_sample(config, &r->source.model, &r->fingerprint, err) &&
              weights_hash_sample(config, &r->source.adapter, &r->fingerprint, err);
    if (!agree(job->world, ok, err)) return false;
    for (int i = 0; i < SPLITS; i++) {
        Split *split = split_at(job, i);
        if (!split->schedule) continue;
        split->references = allocate(dataset_samples(split->dataset), sizeof *split->references);
        for (int64_t id = 0; id < dataset_samples(split->dataset); id++) split->references[id][CHOSEN] = UNKNOWN;
        schedule_use_references(split->schedule, *split->references);
    }
    return agree_on(job->world, json_pack("{ss}", "the reference", hex(r->fingerprint).text), err);
}

/* What is lacking */

/* The steps of a split that the run has before it. Within two epochs it has met every pair. */
static Range steps_ahead(const Job *job, const Split *split, int64_t end_step) {
    const Options *o = job->options;
    bool evaluates = !job->training || o->eval_strategy != EVERY_NEVER || o->eval_on_start;
    if (split == &job->corpus.eval) return (Range){0, evaluates ? split->size.steps : 0};
    return (Range){job->position.steps, min64(end_step, job->position.steps + 2 * split->size.steps)};
}

/* Of those, from the first to the last that brings a pair without scores. */
static Range lacking_steps(const Job *job, const Split *split, int64_t end_step) {
    Range ahead = steps_ahead(job, split, end_step), lacking = {0, 0};
    if (!split->references) return lacking;
    bool *met = NEW(bool, dataset_samples(split->dataset));
    for (int64_t step = ahead.first; step < ahead.end; step++) {
        int64_t count;
        const int32_t *ids = schedule_step_samples(split->schedule, step, &count);
        for (const int32_t *id = ids; id < ids + count; id++) {
            if (met[*id] || split->references[*id][CHOSEN] != UNKNOWN) continue;
            met[*id] = true;
            lacking = (Range){lacking.end ? lacking.first : step, step + 1};
        }
    }
    free(met);
    return lacking;
}

static int64_t count_lacking_steps(const Job *job, int64_t end_step) {
    return range_size(lacking_steps(job, &job->corpus.train, end_step)) +
           range_size(lacking_steps(job, &job->corpus.eval, end_step));
}

bool reference_check(const Job *job, int64_t end_step, Error *err) {
    return !job->reference.is_absent || count_lacking_steps(job, end_step) == 0 ||
           fail(err,
                "the checkpoint lacks the reference's scores of some pairs, and %s is not the reference that the run "
                "began with; give that as --ref_model",
                path_shown(folder_of(job->options)).text);
}

/* Scoring */

typedef struct {
    int32_t id;
    float log_p[PAIR];
} Scored;

static void append_scores(const Job *job, Text *scores) {
    const Model *model = job->memory.model;
    for (int pack = 0; speaks_for_group(job) && pack < job->settings.plan.packs_per_step; pack++) {
        int64_t pairs = model_result(model, pack).samples;
        for (int pair = 0; pair < pairs; pair++) {
            PairScore score;
            double loss;
            model_pair(model, pack, pair, &score);
            Scored scored = {.id = model_sample(model, pack, pair, &loss)->id,
                             .log_p = {(float)score.log_p[CHOSEN], (float)score.log_p[REJECTED]}};
            text_append(scores, &scored, sizeof scored);
        }
    }
}

static bool take_scores(const Split *split, const Text *scores, Error *err) {
    for (const Scored *s = (Scored *)scores->data; s < (Scored *)(scores->data + scores->size); s++) {
        if (!isfinite(s->log_p[CHOSEN] + s->log_p[REJECTED]))
            return fail(err, "%s: the reference's log-probability is not finite; --debug names the tensor",
                        dataset_place(split->dataset, s->id).text);
        if (split->references[s->id][CHOSEN] == UNKNOWN) memcpy(split->references[s->id], s->log_p, sizeof s->log_p);
    }
    return true;
}

/* Every rank learns the scores of the step that has just run. */
static bool share_scores(const Job *job, const Split *split, int64_t step, Error *err) {
    World world = job->world;
    Text mine = {0}, *all = NEW(Text, world.ranks);
    append_scores(job, &mine);
    share_texts(world, "reference", &mine, all);
    bool ok = true;
    for (int rank = 0; ok && rank < world.ranks; rank++) ok = take_scores(split, &all[rank], err);
    texts_free(all, world.ranks);
    free(mine.data);
    int64_t count;
    const int32_t *ids = schedule_step_samples(split->schedule, step, &count);
    for (const int32_t *id = ids; id < ids + count; id++)
        if (split->references[*id][CHOSEN] == UNKNOWN) split->references[*id][CHOSEN] = NAN;
    return ok;
}

/* The packs are those of the run itself. So if the reference is the starting model, step 1 has rewards of exactly 0. */
static bool score_steps(Job *job, const Split *split, Range steps, Range *progress, Error *err) {
    if (range_size(steps) == 0) return true;
    Loader *loader = corpus_start_loader(&job->corpus, split, steps.first, steps.end);
    bool ok = true;
    for (int64_t step = steps.first; ok && step < steps.end; step++) {
        Vote total = forward_only(job, (Feed){.loader = loader, .packs = job->settings.plan.packs_per_step});
        if (total.failed_loads > 0) ok = corpus_share_failures(&job->corpus, err);
        if (ok && job->corpus.packs_differed) ok = fail(err, "the reference cannot be scored, since " PACKS_DIFFERED);
        ok = ok && share_scores(job, split, step, err);
        progress->first++;
        progress_show("Scoring the reference", progress->first, progress->end);
    }
    loader_stop(loader);
    return ok;
}

static bool is_the_model_to_train(const Job *job) {
    const Options *o = job->options;
    return job->position.steps == 0 && !o->adapters && !o->ref_model && !o->ref_adapters;
}

bool reference_score_and_load(Job *job, int64_t end_step, Error *err) {
    Range lacking[SPLITS], progress = {0, 0};
    for (int i = 0; i < SPLITS; i++) {
        lacking[i] = lacking_steps(job, split_at(job, i), end_step);
        progress.end += range_size(lacking[i]);
    }
    bool loads_twice = progress.end > 0 && !is_the_model_to_train(job);
    if (loads_twice)
        job_load_weights(job, &job->reference.source);
    else
        job_load(job);
    weight_source_close(&job->reference.source);
    if (progress.end > 0) watchdog_phase("scoring", 0);
    for (int i = 0; i < SPLITS; i++)
        if (!score_steps(job, split_at(job, i), lacking[i], &progress, err)) return false;
    if (loads_twice) job_load(job);
    return true;
}

void reference_describe(const Job *job, Text *text) {
    const Options *o = job->options;
    if (!has_reference(o)) return;
    int64_t steps = count_lacking_steps(job, job->total_steps);
    if (steps == 0) {
        text_printf(text, "Reference: its scores are in the checkpoint\n");
        return;
    }
    text_printf(text, "Reference: %s", path_shown(folder_of(o)).text);
    if (o->ref_adapters) text_printf(text, " with the adapter %s", path_shown(o->ref_adapters).text);
    if (o->adapters && !o->ref_adapters) text_printf(text, ", without the adapter, which --ref_adapters would add");
    text_printf(text, "; it first scores the pairs of %ld step%s\n", steps, steps == 1 ? "" : "s");
}

/* In a checkpoint */

/* Scores hold only for the same tokens and pixels, computed in the same way. */
static Str tensor_name_of(const Job *job, const Split *split) {
    const Options *o = job->options;
    json_t *flags = json_pack("[o o s I b]", options_image_flags(o), options_prompt_flags(o), o->ps_version,
                              (json_int_t)o->vision_layers, o->bf16);
    char *text = json_dumps(flags, JSON_SORT_KEYS);
    uint64_t inputs[] = {dataset_hash(split->dataset), dataset_pictures_hash(split->dataset), o->data.seed,
                         o->data.ignore_empty_think, o->data.truncation_strategy};
    uint64_t hash = hash_bytes(hash_string(0, text), inputs, sizeof inputs);
    free(text);
    json_decref(flags);
    return strf("%s.%s", split == &job->corpus.train ? "train" : "eval", hex(hash).text);
}

static Shape shape_of(const Split *split) { return (Shape){2, {dataset_samples(split->dataset), PAIR}}; }

bool reference_write(const Job *job, const char *folder, Error *err) {
    TensorHeader header = {0};
    Text file = {0};
    for (int i = 0; i < SPLITS; i++) {
        const Split *split = split_at(job, i);
        if (split->references) tensor_header_add(&header, tensor_name_of(job, split).text, shape_of(split), TYPE_F32);
    }
    tensor_header_finish(&header, &file);
    for (int i = 0; i < SPLITS; i++) {
        const Split *split = split_at(job, i);
        if (split->references) text_append(&file, split->references, shape_elements(shape_of(split)) * sizeof(float));
    }
    bool ok = file_write_all(path_join(folder, REFERENCE_SCORES).text, file.data, file.size, err);
    free(file.data);
    return ok;
}

bool reference_read(Job *job, const char *folder, uint64_t fingerprint, Error *err) {
    const Options *o = job->options;
    Reference *r = &job->reference;
    if (!has_reference(o) || !folder_has(folder, REFERENCE_SCORES)) return true;
    if (fingerprint != r->fingerprint && (o->ref_model || o->ref_adapters))
        return o->allow_changes ||
               fail(err, "--ref_model and --ref_adapters name another reference than the run began with. Name that "
                         "one, or add --allow_changes True to go on with this");
    r->is_absent = fingerprint != r->fingerprint;
    r->fingerprint = fingerprint;
    TensorFiles files = {0};
    bool ok = tensor_files_add(&files, path_join(folder, REFERENCE_SCORES).text, err);
    for (int i = 0; ok && i < SPLITS; i++) {
        const Split *split = split_at(job, i);
        const StoredTensor *stored = split->references ? tensor_find(&files, tensor_name_of(job, split).text) : NULL;
        if (stored && shapes_equal(stored->shape, shape_of(split)))
            ok = tensor_read(&files, stored, 0, shape_elements(stored->shape), TYPE_F32, split->references, err);
    }
    tensor_files_close(&files);
    return ok;
}
