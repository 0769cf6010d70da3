#include "train/corpus.h"

#include <math.h>
#include <stdlib.h>

#include "base/console.h"
#include "base/file.h"
#include "dist/agree.h"
#include "dist/watchdog/watchdog.h"

static void exchange(void *world, const Text *mine, Text *all) { share_texts(*(World *)world, "index", mine, all); }

static bool open_dataset(Corpus *corpus, Split *split, const DataOptions *options, Error *err) {
    World world = corpus->world;
    Sharing sharing = {.part = world.rank, .parts = world.ranks, .exchange = exchange, .context = &world};
    split->dataset = dataset_open(options, corpus->tokenizer, &sharing, err);
    if (split->dataset) corpus->datasets[corpus->n_datasets++] = split->dataset;
    if (!agree(world, split->dataset != NULL, err)) return false;
    return agree_on(world, json_pack("{ss}", "the data", hex(dataset_hash(split->dataset)).text), err);
}

Capacity capacity_of_both(Capacity a, Capacity b) {
    return (Capacity){.rows = max64(a.rows, b.rows),
                      .tiles = max64(a.tiles, b.tiles),
                      .samples = max64(a.samples, b.samples),
                      .longest = max64(a.longest, b.longest),
                      .largest_view = max64(a.largest_view, b.largest_view)};
}

static bool divide_into_steps(Corpus *corpus, Split *split, Costs costs, bool held_out, Error *err) {
    const Options *o = corpus->options;
    ScheduleOptions options = {.packs = options_data_ranks(o, corpus->ranks) * options_packs_per_step(o),
                               .samples_per_pack = o->per_device_train_batch_size,
                               .held_out = held_out,
                               .for_evaluation = split == &corpus->eval,
                               .row_cost = costs.row,
                               .pair_cost = costs.pair,
                               .tile_cost = costs.tile,
                               .tile_pair_cost = costs.tile_pair};
    split->schedule = schedule_create(split->dataset, &options);
    split->size = schedule_size(split->schedule);
    corpus->capacity = capacity_of_both(corpus->capacity, split->size.capacity);
    if (split->size.samples > 0) return true;
    return fail(err, "--split_dataset_ratio %g leaves one side with no sample; change it", o->data.split_dataset_ratio);
}

bool corpus_open(Corpus *corpus, Costs costs, bool for_training, Error *err) {
    const Options *o = corpus->options;
    bool named = o->eval_meta_path || o->val_dataset.count;
    bool held_out = !named && o->data.split_dataset_ratio > 0;
    corpus->failed = json_object();
    corpus->eval_options = o->data;
    corpus->eval_options.meta_path = o->eval_meta_path;
    corpus->eval_options.dataset = o->val_dataset;
    corpus->eval_options.split_dataset_ratio = 0;

    watchdog_phase("indexing", 0);
    if ((for_training || !named) && !open_dataset(corpus, &corpus->train, &o->data, err)) return false;
    if (named && !open_dataset(corpus, &corpus->eval, &corpus->eval_options, err))
        return fail_within(err, "the evaluation set");
    if (!named) corpus->eval.dataset = corpus->train.dataset;

    if (for_training && !divide_into_steps(corpus, &corpus->train, costs, false, err)) return false;
    double steps_of_epochs = ceil(o->num_train_epochs * (double)corpus->train.size.steps);
    corpus->total_steps = o->max_steps > 0 ? o->max_steps : (int64_t)steps_of_epochs;
    bool evaluates = named || held_out || !for_training;
    return !evaluates || divide_into_steps(corpus, &corpus->eval, costs, held_out, err);
}

void corpus_close(Corpus *corpus) {
    schedule_destroy(corpus->train.schedule);
    schedule_destroy(corpus->eval.schedule);
    free(corpus->train.references);
    free(corpus->eval.references);
    for (int i = 0; i < corpus->n_datasets; i++) dataset_close(corpus->datasets[i]);
    free(corpus->just_failed.data);
    json_decref(corpus->failed);
}

Loader *corpus_start_loader(const Corpus *corpus, const Split *split, int64_t first_step, int64_t end_step) {
    const Options *o = corpus->options;
    return loader_start(split->schedule, corpus->world.rank / (int)o->sequence_parallel_size,
                        options_data_ranks(o, corpus->ranks), first_step, end_step);
}

bool corpus_share_failures(Corpus *corpus, Error *err) {
    World world = corpus->world;
    Text *news = NEW(Text, world.ranks);
    share_texts(world, "skipped samples", &corpus->just_failed, news);
    for (int rank = 0; rank < world.ranks; rank++) {
        char *rest = news[rank].data;
        for (char *line = strtok_r(rest, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
            if (world.rank == 0 && !json_object_get(corpus->failed, line)) console_note("lockstep: skipped %s\n", line);
            json_object_set_new(corpus->failed, line, json_true());
        }
    }
    texts_free(news, world.ranks);

    int64_t count = (int64_t)json_object_size(corpus->failed), allowed = 0;
    for (int i = 0; i < corpus->n_datasets; i++) {
        count += dataset_bad_samples(corpus->datasets[i])->count;
        allowed += dataset_bad_samples(corpus->datasets[i])->allowed;
    }
    if (count <= allowed) return true;
    return fail(err,
                "%ld bad samples are more than the %ld that --max_bad_samples allows; mend those in skipped.jsonl, "
                "which `lockstep data --decode` finds in advance, and resume with --allow_changes True, or raise the "
                "limit and resume",
                count, allowed);
}

bool corpus_write_skipped(const Corpus *corpus, const char *folder, Error *err) {
    Text lines = {0};
    for (int i = 0; i < corpus->n_datasets; i++) {
        const Text *indexed = &dataset_bad_samples(corpus->datasets[i])->jsonl;
        text_append(&lines, indexed->data, indexed->size);
    }
    const char *line;
    json_t *unused;
    json_object_foreach(corpus->failed, line, unused) text_printf(&lines, "%s\n", line);
    Path path = path_join(folder, "skipped.jsonl");
    bool ok = lines.size ? file_replace(path.text, lines.data, lines.size, err) : path_remove(path.text, err);
    free(lines.data);
    return ok;
}
