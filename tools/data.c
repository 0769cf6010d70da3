/* lockstep data: indexes a dataset as training would, and says what training would get. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/number.h"
#include "base/progress.h"
#include "tools/commands.h"
#include "train/corpus.h"
#include "train/model_files.h"
#include "train/output/targets.h"

enum { BINS = 32, BAR_WIDTH = 40 };

typedef struct {
    int64_t samples, tokens, labelled, tiles, with_images, most_tiles, longest, cut, tokens_cut, needed;
    int64_t lengths[BINS]; /* bin b counts those of 2^b tokens or more, and fewer than twice that */
} Totals;

static Totals add_up(const Dataset *dataset) {
    Totals t = {.samples = dataset_samples(dataset)};
    for (int64_t id = 0; id < t.samples; id++) {
        SampleSize size = dataset_sample_size(dataset, id);
        t.tokens += size.rows;
        t.labelled += size.labelled;
        t.tiles += size.tiles;
        if (size.tiles > 0) t.with_images++;
        t.most_tiles = max64(t.most_tiles, size.tiles);
        t.longest = max64(t.longest, size.rows);
        if (size.length > size.rows) t.cut++;
        t.tokens_cut += size.length - size.rows;
        t.needed = max64(t.needed, size.longest);
        t.lengths[ilogb((double)size.rows)]++;
    }
    return t;
}

static void print_totals(const Totals *t) {
    printf("samples   %ld, of which %ld with images\n", t->samples, t->with_images);
    printf("tokens    %ld, a mean of %.1f and at most %ld per sample\n", t->tokens, (double)t->tokens / t->samples,
           t->longest);
    printf("labelled  %ld tokens, %.2f%%\n", t->labelled, 100.0 * t->labelled / t->tokens);
    printf("tiles     %ld, at most %ld per sample\n", t->tiles, t->most_tiles);
    if (t->cut)
        printf("cut       %ld of the samples, by %ld tokens in all; a length of %ld would cut none\n", t->cut,
               t->tokens_cut, t->needed);
    else
        printf("cut       none\n");
}

/* From the first bin that has a sample to the last. */
static void print_lengths(const Totals *t) {
    int64_t seen = 0;
    for (int bin = 0; seen < t->samples; bin++) {
        int64_t count = t->lengths[bin];
        if (seen + count == 0) continue;
        printf("%-9s %6ld to %6ld %9ld ", seen ? "" : "lengths", 1L << bin, (2L << bin) - 1, count);
        for (int64_t i = 0; i < ceil_div(BAR_WIDTH * count, t->samples); i++) putchar('#');
        putchar('\n');
        seen += count;
    }
}

static void print_epoch(const Corpus *corpus, Costs costs) {
    const Options *options = corpus->options;
    const DataOptions *data = &options->data;
    const Dataset *dataset = corpus->train.dataset;
    ScheduleSize size = corpus->train.size;
    if (data->split_dataset_ratio > 0) printf("held out  %ld samples\n", (dataset_samples(dataset) - size.samples));
    if (data->use_packed_ds)
        printf("packs     %ld of %ld tokens, fill %.2f%%; the most tiles in one is %ld, of %ld allowed\n", size.packs,
               data->max_packed_tokens, 100.0 * size.tokens / size.packs / data->max_packed_tokens, size.capacity.tiles,
               data->num_images_expected * tile_unit(&data->image));
    printf("steps     %ld per epoch at --world_size %ld, with a mean of %.1f samples per step\n", size.steps,
           options->world_size, (double)size.samples / size.steps);
    int data_ranks = options_data_ranks(options, (int)options->world_size);
    if (costs.row > 0 && data_ranks > 1)
        printf("balance   the slowest rank has an estimated %.2f%% more work than the mean\n",
               100 * (schedule_imbalance(corpus->train.schedule, data_ranks) - 1));
}

static void print_bad(const BadSamples *bad) {
    printf("bad       %ld records skipped, of %ld allowed\n%s%s", bad->count, bad->allowed, bad->summary.data,
           bad->warning.data);
}

static void print_summary(const Corpus *corpus, Costs costs) {
    const Dataset *dataset = corpus->train.dataset;
    const BadSamples *bad = dataset_bad_samples(dataset);
    if (bad->abridged) puts(bad->jsonl.data); /* first, so that it cannot scroll the rest away */
    Totals totals = add_up(dataset);
    print_totals(&totals);
    print_lengths(&totals);
    print_epoch(corpus, costs);
    printf("template  %s\n", options_describe_template(corpus->options).text);
    print_bad(bad);
}

static void print_evaluation_set(const Corpus *corpus) {
    const Dataset *dataset = corpus->eval.dataset;
    if (dataset == corpus->train.dataset) return;
    printf("\nevaluation set: %ld samples\n", dataset_samples(dataset));
    print_bad(dataset_bad_samples(dataset));
}

static void print_text(const Text *text) {
    Text safe = {0};
    text_append_escaped_lines(&safe, text->data, text->size);
    printf("%s%s", safe.data, !safe.size || ends_with(safe.data, "\n") ? "" : "\n");
    free(safe.data);
}

/* One of the sequences of a pack's only sample, with its tokens, labels and rows. */
static Pack sequence_of(const Pack *pack, int sequence) {
    int32_t first = sequence == REJECTED ? pack->samples[0].chosen_rows : 0;
    return (Pack){.rows = sequence_rows(pack->samples[0], sequence),
                  .tokens = pack->tokens + first,
                  .labels = pack->labels + first};
}

static void print_sequence(Pack pack, const Tokenizer *tokenizer, int32_t slot) {
    Text text = {0};
    for (int32_t row = 0, end; row < pack.rows; row = end) {
        end = row + 1; /* a run of image slots is shown once, with its length */
        while (pack.tokens[row] == slot && end < pack.rows && pack.tokens[end] == slot) end++;
        bool labelled = pack.labels[row] != NO_LABEL;
        if (labelled && (row == 0 || pack.labels[row - 1] == NO_LABEL)) text_printf(&text, "[[");
        tokenizer_decode(tokenizer, pack.tokens[row], &text);
        if (end - row > 1) text_printf(&text, " x %d", end - row);
        if (labelled && (end == pack.rows || pack.labels[end] == NO_LABEL)) text_printf(&text, "]]");
    }
    print_text(&text);
    free(text.data);
}

static const char *const PREFERRED_NAMES[PAIR] = {"chosen", "rejected"};

static bool show(const Options *options, const Dataset *dataset, const Tokenizer *tokenizer, Error *err) {
    int64_t id = options->show;
    Pack pack;
    if (id >= dataset_samples(dataset))
        return fail(err, "--show %ld: the samples are numbered 0 to %ld", id, dataset_samples(dataset) - 1);
    if (!dataset_load(dataset, id, &pack, err)) return false;
    printf("\nsample %ld, %s: %d tokens, %d tiles; labelled text is in [[ ]]\n", id, dataset_place(dataset, id).text,
           pack.rows, pack.tiles);
    for (int i = 0; i < sequences_in(pack.samples[0]); i++) {
        if (options->data.pairs) printf("%s, %d tokens:\n", PREFERRED_NAMES[i], sequence_of(&pack, i).rows);
        print_sequence(sequence_of(&pack, i), tokenizer, template_image_token(options->data.chat, tokenizer));
    }
    pack_free(&pack);
    return true;
}

static json_t *json_of_ids(const int32_t *ids, int32_t count) {
    json_t *array = json_array();
    for (int32_t i = 0; i < count; i++) json_array_append_new(array, json_integer(ids[i]));
    return array;
}

static json_t *json_of_sequence(Pack pack) {
    return json_pack("{so so}", "input_ids", json_of_ids(pack.tokens, pack.rows), "labels",
                     json_of_ids(pack.labels, pack.rows));
}

static bool dump_tokens(const Pack *pack, File *lines, Error *err) {
    bool is_pair = sequences_in(pack->samples[0]) == PAIR;
    json_t *sample = is_pair ? json_object() : json_of_sequence(*pack);
    for (int i = 0; is_pair && i < PAIR; i++)
        json_object_set_new(sample, PREFERRED_NAMES[i], json_of_sequence(sequence_of(pack, i)));
    json_object_set_new(sample, "tiles", json_integer(pack->tiles));
    char *line = json_dumps(sample, 0);
    bool ok = file_append(lines, line, strlen(line), err) && file_append(lines, "\n", 1, err);
    free(line);
    json_decref(sample);
    return ok;
}

static void append_ppm(Text *file, const uint8_t *tiles, TileGrid grid, int64_t side) {
    text_printf(file, "P6\n%ld %ld\n255\n", side * grid.columns, side * grid.rows);
    for (int64_t y = 0; y < side * grid.rows; y++)
        for (int64_t column = 0; column < grid.columns; column++)
            text_append(file, tiles + ((y / side * grid.columns + column) * side + y % side) * side * 3, side * 3);
}

/* One binary PPM, with the tiles stacked from top to bottom. Pictures that are seen whole are each an image in it. */
static bool dump_tiles(const Options *options, const Pack *pack, Error *err) {
    if (pack->tiles == 0) return true;
    Text picture = {0};
    int64_t side = options->data.force_image_size;
    for (int64_t tile = 0; tile < pack->tiles;) {
        TileGrid grid = pack->grids ? pack->grids[tile] : (TileGrid){.columns = 1, .rows = pack->tiles};
        append_ppm(&picture, pack->pixels + tile * side * side * 3, grid, side);
        tile += tiles_in(grid);
    }
    Path path = path_join(options->dump, strf("%ld.ppm", pack->samples[0].id).text);
    bool ok = file_write_all(path.text, picture.data, picture.size, err);
    free(picture.data);
    return ok;
}

static bool dump(const Options *options, const Dataset *dataset, Error *err) {
    File lines = {0};
    const Text *skipped = &dataset_bad_samples(dataset)->jsonl;
    bool ok = folder_create(options->dump, err) &&
              file_create(&lines, path_join(options->dump, "samples.jsonl").text, err) &&
              (skipped->size == 0 ||
               file_write_all(path_join(options->dump, "skipped.jsonl").text, skipped->data, skipped->size, err));
    for (int64_t id = 0; ok && id < dataset_samples(dataset); id++) {
        Pack pack;
        ok =
            dataset_load(dataset, id, &pack, err) && dump_tokens(&pack, &lines, err) && dump_tiles(options, &pack, err);
        pack_free(&pack);
        progress_show("dumping", id + 1, dataset_samples(dataset));
    }
    file_close(&lines);
    return ok;
}

/* The flags that `train` would refuse for this model. Its weights need not be here. */
static bool check_model(const Options *options, Costs *costs, Error *err) {
    if (!options->config->family) return true; /* there is only a tokenizer */
    *costs = model_costs(options->config, options->data.force_image_size, options->vision_layers);
    ModelFiles files;
    bool ok = model_files_open(&files, options, FOR_TRAINING, err);
    model_files_close(&files);
    return ok && (options->device != DEVICE_CUDA || check_model_for_gpu(options->config, err));
}

static int check_data(Corpus *corpus, Error *err) {
    const Options *options = corpus->options;
    Costs costs = {0};
    if (!check_model(options, &costs, err) || !corpus_open(corpus, costs, true, err)) return EXIT_BAD_INPUT;
    print_summary(corpus, costs);
    print_evaluation_set(corpus);
    if (!check_longest_sample(options->config, corpus->capacity.longest, err)) return EXIT_BAD_INPUT;
    if (options->show >= 0 && !show(options, corpus->train.dataset, corpus->tokenizer, err)) return EXIT_BAD_INPUT;
    if (options->dump && !dump(options, corpus->train.dataset, err)) return EXIT_JOB_FAILED;
    return 0;
}

int command_data(Options *options) {
    Error err;
    if (options->dump && !check_dump_target(options, &err)) return error_report(&err, EXIT_BAD_INPUT);
    Tokenizer *tokenizer = tokenizer_open(options->model_name_or_path, &err);
    Corpus corpus = {.options = options, .tokenizer = tokenizer, .world = {0, 1}, .ranks = (int)options->world_size};
    int status = EXIT_BAD_INPUT;
    if (tokenizer && options_for_tokenizer(options, tokenizer, &err)) status = check_data(&corpus, &err);
    corpus_close(&corpus);
    tokenizer_close(tokenizer);
    return status ? error_report(&err, status) : 0;
}
