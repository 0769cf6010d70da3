#include "train/corpus.h"

#include <stdlib.h>

#include "base/progress.h"
#include "dist/agree.h"

static void exchange(void *world, const Text *mine, Text *all) { share_texts(*(World *)world, "index", mine, all); }

static Dataset *open_dataset(const Job *job, const DataOptions *options, Error *err) {
    World world = job->world;
    Dataset *dataset =
        dataset_open(options, job->tokenizer, &(Sharing){world.rank, world.ranks, exchange, &world}, err);
    json_t *facts = dataset ? json_pack("{ss}", "the data", hex(dataset_hash(dataset)).text) : NULL;
    bool ok = agree(world, dataset != NULL, err) && agree_on(world, facts, err);
    json_decref(facts);
    if (!ok) dataset_close(dataset);
    return ok ? dataset : NULL;
}

static void schedule(Corpus *corpus, Split *split, const Job *job, bool held_out) {
    const Options *o = job->options;
    Costs costs = model_costs(&job->files.config, o->data.force_image_size, job->files.vision_layers);
    int64_t packs = job->world.ranks * o->gradient_accumulation_steps;
    ScheduleOptions options = {packs, o->per_device_train_batch_size, held_out, costs.row, costs.pair, costs.tile};
    split->schedule = schedule_create(split->dataset, &options);
    split->size = schedule_size(split->schedule);
    Capacity a = corpus->capacity, b = split->size.capacity;
    corpus->capacity = (Capacity){max64(a.rows, b.rows), max64(a.tiles, b.tiles), max64(a.samples, b.samples),
                                  max64(a.longest, b.longest)};
}

bool corpus_open(Corpus *corpus, const Job *job, bool for_training, Error *err) {
    const Options *o = job->options;
    bool named = o->eval_meta_path || o->val_dataset.count, held_out = !named && o->data.split_dataset_ratio > 0;
    *corpus = (Corpus){.eval_options = o->data, .late = json_object()};
    corpus->eval_options.meta_path = o->eval_meta_path;
    corpus->eval_options.dataset = o->val_dataset;
    corpus->eval_options.split_dataset_ratio = 0;
    watchdog_phase("indexing", 0);
    if ((for_training || !named) && !(corpus->train.dataset = open_dataset(job, &o->data, err))) return false;
    corpus->eval.dataset = named ? open_dataset(job, &corpus->eval_options, err) : corpus->train.dataset;
    if (!corpus->eval.dataset) return false;
    if (for_training) schedule(corpus, &corpus->train, job, false);
    if (named || held_out || !for_training) schedule(corpus, &corpus->eval, job, held_out);
    if ((corpus->train.schedule && !corpus->train.size.samples) ||
        (corpus->eval.schedule && !corpus->eval.size.samples))
        return fail(err, "--split_dataset_ratio %g leaves one side with no sample; change it",
                    o->data.split_dataset_ratio);
    return true;
}

/* Its datasets, each once. */
static int datasets_of(const Corpus *corpus, Dataset *datasets[2]) {
    int count = 0;
    if (corpus->train.dataset) datasets[count++] = corpus->train.dataset;
    if (corpus->eval.dataset && corpus->eval.dataset != corpus->train.dataset) datasets[count++] = corpus->eval.dataset;
    return count;
}

void corpus_close(Corpus *corpus) {
    schedule_destroy(corpus->train.schedule);
    schedule_destroy(corpus->eval.schedule);
    Dataset *datasets[2];
    for (int i = datasets_of(corpus, datasets) - 1; i >= 0; i--) dataset_close(datasets[i]);
    json_decref(corpus->late);
}

void corpus_describe(const Corpus *corpus, Text *text) {
    Dataset *datasets[2];
    for (int i = 0; i < datasets_of(corpus, datasets); i++) {
        const BadSamples *bad = dataset_bad_samples(datasets[i]);
        if (bad->count) text_printf(text, "Skipped: %ld bad records, listed in skipped.jsonl\n", bad->count);
        text_printf(text, "%s%s", bad->summary.data, bad->warning.data);
    }
    ScheduleSize size = corpus->train.size;
    if (size.steps)
        text_printf(text, "Data: %ld samples and %ld tokens; %ld steps an epoch, of %.1f samples each\n", size.samples,
                    size.tokens, size.steps, (double)size.samples / (double)size.steps);
    if (corpus->eval.schedule) text_printf(text, "Evaluation: %ld samples\n", corpus->eval.size.samples);
}

bool corpus_note_skipped(Corpus *corpus, const Job *job, const Vote *total, Error *err) {
    if (!total->skipped) return true;
    Text *news = NEW(Text, job->world.ranks);
    share_texts(job->world, "skipped samples", &job->skipped, news);
    for (int rank = 0; rank < job->world.ranks; rank++) {
        for (char *rest = news[rank].data, *line; (line = strtok_r(rest, "\n", &rest));) {
            if (!json_object_get(corpus->late, line) && job->world.rank == 0)
                fprintf(stderr, "lockstep: skipped %s\n", line);
            json_object_set_new(corpus->late, line, json_true());
        }
    }
    texts_free(news, job->world.ranks);
    Dataset *datasets[2];
    int64_t count = (int64_t)json_object_size(corpus->late), allowed = 0;
    for (int i = 0; i < datasets_of(corpus, datasets); i++)
        count += dataset_bad_samples(datasets[i])->count, allowed += dataset_bad_samples(datasets[i])->allowed;
    if (count <= allowed) return true;
    return fail(err,
                "%ld bad samples are more than the %ld that --max_bad_samples allows; mend those in skipped.jsonl, "
                "which `lockstep data --decode` finds in advance, or raise the limit and resume",
                count, allowed);
}

bool corpus_write_skipped(const Corpus *corpus, const char *folder, Error *err) {
    Text lines = {0};
    Dataset *datasets[2];
    for (int i = 0; i < datasets_of(corpus, datasets); i++)
        text_append(&lines, dataset_bad_samples(datasets[i])->jsonl.data, dataset_bad_samples(datasets[i])->jsonl.size);
    for (void *at = json_object_iter(corpus->late); at; at = json_object_iter_next(corpus->late, at))
        text_printf(&lines, "%s\n", json_object_iter_key(at));
    Path path = path_join(folder, "skipped.jsonl");
    bool ok = lines.size ? file_replace(path.text, lines.data, lines.size, err) : path_remove(path.text, err);
    free(lines.data);
    return ok;
}

bool corpus_evaluate(Corpus *corpus, Job *job, double *loss, Error *err) {
    int64_t steps = corpus->eval.size.steps;
    Loader *loader = loader_start(corpus->eval.schedule, job->world.rank, job->world.ranks, 0, steps);
    double sum = 0, weight = 0;
    bool ok = true;
    for (int64_t step = 0; ok && step < steps; step++) {
        Vote total = job_pass(job, (Feed){.loader = loader, .packs = job->settings.plan.packs_per_step});
        sum += total.loss, weight += total.weight;
        ok = corpus_note_skipped(corpus, job, &total, err);
        progress_show("Evaluating", step + 1, steps);
    }
    loader_stop(loader);
    *loss = sum / weight;
    return ok;
}
