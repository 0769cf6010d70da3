#include "data/dataset.h"

#include <assert.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/memory.h"
#include "base/number.h"
#include "base/progress.h"
#include "base/random.h"
#include "data/python_json.h"

/* Whole copies of the usable records, and for FILE#N a random subset to make up N. */
static bool add_samples(Dataset *d, Source *source, Error *err) {
    const Entry *entries = d->index.entries;
    int64_t usable = 0, end = source->first + source->count;
    for (int64_t record = source->first; record < end; record++)
        if (entries[record].measure.cause == CAUSE_NONE) usable++;
    if (usable == 0) {
        report_no_sample(&d->index.bad, source);
        return true;
    }
    int64_t left = source->wanted ? source->wanted : usable * max64(1, source->repeat);
    if (left > MAX_SAMPLES - d->n_samples)
        return fail(err, "%s: repeating it passes the limit of %d samples", escaped(source->path).text, MAX_SAMPLES);
    source->samples = left;
    uint64_t key = random_key(random_key(d->options->seed, DRAW_SPLIT), source->first + 1);
    while (left > 0)
        for (int64_t record = source->first, to_come = usable; record < end; record++) {
            if (entries[record].measure.cause != CAUSE_NONE) continue;
            if (random_below(key, record, to_come) < left) {
                APPEND(d->samples, d->n_samples, record);
                left--;
            }
            to_come--;
        }
    return true;
}

static void compute_hashes(Dataset *d) {
    const Index *index = &d->index;
    Measure *measures = NEW(Measure, index->records.count);
    for (int64_t record = 0; record < index->records.count; record++) {
        const Entry *entry = &index->entries[record];
        measures[record] = entry->measure;
        if (entry->measure.tiles)
            d->pictures_hash = hash_bytes(d->pictures_hash, &entry->pictures, sizeof entry->pictures);
    }
    d->hash = hash_bytes(index->hash, measures, index->records.count * sizeof *measures);
    d->hash = hash_bytes(d->hash, d->samples, d->n_samples * sizeof *d->samples);
    free(measures);
}

static bool list_samples(Dataset *d, Error *err) {
    const Index *index = &d->index;
    const BadSamples *bad = &index->bad;
    int shown = max64(0, bad->summary.size - 1); /* without the last newline */
    if (bad->count > bad->allowed)
        return fail(err,
                    "%ld of %ld records are bad, and --max_bad_samples allows %ld; "
                    "mend them, or raise it to skip them\n%.*s",
                    bad->count, index->records.count, bad->allowed, shown, bad->summary.data);
    for (int i = 0; i < index->sources.count; i++)
        if (!add_samples(d, &index->sources.items[i], err)) return false;
    if (d->n_samples == 0)
        return fail(err, "%s%s: no usable sample; check that it holds records, and its repeat_time%s%.*s",
                    escaped(index->sources.items[0].path).text, index->sources.count > 1 ? " and the other files" : "",
                    shown ? "\n" : "", shown, bad->summary.data);
    compute_hashes(d);
    return true;
}

Dataset *dataset_open(const DataOptions *options, const Tokenizer *tokenizer, const Sharing *sharing, Error *err) {
    Sharing alone = {.parts = 1};
    Dataset *d = NEW(Dataset, 1);
    d->options = options;
    if (index_build(&d->index, options, tokenizer, sharing ? sharing : &alone, err) && list_samples(d, err)) return d;
    dataset_close(d);
    return NULL;
}

void dataset_close(Dataset *d) {
    if (!d) return;
    index_free(&d->index);
    free(d->samples);
    free(d);
}

Str dataset_place(const Dataset *d, int64_t id) {
    Place place = sample_place(d, id);
    return file_and_line(place.path, place.line);
}

uint64_t dataset_hash(const Dataset *d) { return d->hash; }
uint64_t dataset_pictures_hash(const Dataset *d) { return d->pictures_hash; }
const BadSamples *dataset_bad_samples(const Dataset *d) { return &d->index.bad; }
int64_t dataset_samples(const Dataset *d) { return d->n_samples; }

SampleSize dataset_sample_size(const Dataset *d, int64_t id) {
    Measure m = sample_measure(d, id);
    return (SampleSize){.rows = m.rows,
                        .length = m.length,
                        .labelled = m.labelled,
                        .tiles = m.tiles,
                        .largest_view = sample_views(d, id).largest,
                        .longest = max64(sample_chosen(d, id).length, m.length - sample_chosen(d, id).length),
                        .chosen_labelled = sample_chosen(d, id).labelled};
}

/* Reads a sample again and writes it into a pack. Free the sample also after a failure. */
static bool read_into(const Dataset *d, int64_t id, Draw draw, Sample *sample, Pack into, Error *err) {
    Place place = sample_place(d, id);
    Measure indexed = sample_measure(d, id);
    Fault fault;
    progress_loading(place.path, place.line);
    bool ok = index_read(&d->index, d->samples[id], sample, &fault);
    bool has_grown = ok && sample->views.largest > sample_views(d, id).largest;
    bool has_shifted = ok && sample_chosen_part(sample).rows != sample_chosen(d, id).rows;
    if (ok && (has_grown || has_shifted || memcmp(&sample->measure, &indexed, sizeof indexed) != 0))
        ok = fail(&fault.why, "an image changed while in use");
    ok = ok && sample_write(sample, draw, into, &fault);
    progress_loading(NULL, 0);
    return ok || fail(err, "%s", fault.why.text);
}

Draw sample_draw(const Dataset *d, int64_t id, int64_t epoch, bool for_training) {
    return (Draw){.key = random_key(random_key(random_key(d->options->seed, DRAW_AUGMENT), epoch), id),
                  .augment = for_training};
}

bool load_sample(const Dataset *d, int64_t id, Draw draw, Pack into, Error *err) {
    Sample sample;
    bool ok = read_into(d, id, draw, &sample, into, err);
    sample_free(&sample);
    return ok;
}

bool dataset_load(const Dataset *d, int64_t id, Pack *pack, Error *err) {
    *pack = pack_for_sample(d->options, packed_sample(d, id));
    if (load_sample(d, id, sample_draw(d, id, 0, true), *pack, err)) return true;
    pack_free(pack);
    return fail_within(err, "%s", dataset_place(d, id).text);
}

bool dataset_load_question(const Dataset *d, int64_t id, Question *question, Error *err) {
    assert(d->options->questions);
    *question = (Question){.pack = pack_for_sample(d->options, packed_sample(d, id))};
    Sample sample;
    bool ok = read_into(d, id, sample_draw(d, id, 0, false), &sample, question->pack, err);
    if (ok) {
        const json_t *record_id = json_member(sample.record.json, "id");
        Text id_text = {0};
        if (record_id) python_dumps(&id_text, record_id);
        question->id = id_text.data;
        if (sample.has_reference)
            question->reference = format_string("%s", record_last_turn(&sample.record)->text.data);
    } else {
        question_free(question);
        error_prefix(err, "%s", dataset_place(d, id).text);
    }
    sample_free(&sample);
    return ok;
}

void question_free(Question *question) {
    pack_free(&question->pack);
    free(question->id);
    free(question->reference);
    *question = (Question){0};
}
