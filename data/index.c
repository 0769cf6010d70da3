/* Every part scans the files, measures its share of the chunks on threads, and receives the rest in one exchange. */
#include "data/index.h"

#include <math.h>
#include <omp.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/memory.h"
#include "base/number.h"
#include "base/progress.h"
#include "data/cache.h"

/* The start of a part's message to the others. The error follows, or else for each of its chunks the entries and then
 * a string for each bad record. */
typedef struct {
    int64_t failed;
    uint64_t records_hash;
} MessageHeader;

const Source *record_source(const Index *index, int64_t record) {
    const Source *source = index->sources.items;
    while (record >= source->first + source->count) source++;
    return source;
}

Place record_place(const Index *index, int64_t record) {
    return (Place){.path = record_source(index, record)->path, .line = index->records.items[record].line};
}

bool index_read(const Index *index, int64_t record, Sample *sample, Fault *fault) {
    const Source *source = record_source(index, record);
    File file;
    *sample = (Sample){0};
    bool ok = file_open(&file, source->path, &fault->why) &&
              sample_read(sample, &index->template, source, &file, index->records.items[record], NULL, fault);
    file_close(&file);
    return ok;
}

static bool scan_source(Index *index, Source *source, Error *err) {
    Spans *records = &index->records;
    File file;
    source->first = records->count;
    bool ok = file_open(&file, source->path, err) && scan_records(&file, &source->encoding, records, err);
    file_close(&file);
    if (!ok) return false;
    source->count = records->count - source->first;
    if (source->repeat < 1) source->count = source->count * source->repeat;
    records->count = source->first + source->count;
    for (int64_t i = source->first; i < records->count; i++)
        index->hash = hash_number(index->hash, records->items[i].hash);
    int64_t settings[] = {source->count, source->max_dynamic_patch, source->augment};
    index->hash = hash_bytes(index->hash, settings, sizeof settings);
    return records->count <= MAX_SAMPLES || fail(err, "the data is over the limit of %d records", MAX_SAMPLES);
}

static bool scan_sources(Index *index, Error *err) {
    if (!sources_read(&index->sources, index->options, err)) return false;
    for (int i = 0; i < index->sources.count; i++)
        if (!scan_source(index, &index->sources.items[i], err)) return false;
    double limit = index->options->max_bad_samples;
    index->bad.allowed = fmin(limit < 1 ? limit * index->records.count + 1e-9 : limit, MAX_SAMPLES);
    index->entries = NEW(Entry, index->records.count);
    return true;
}

static RecordChunk chunk_at(const Index *index, int64_t first) {
    const Source *source = record_source(index, first);
    return (RecordChunk){.source = source,
                         .first = first,
                         .count = min64(CHUNK_RECORDS, source->first + source->count - first),
                         .records = index->records.items + first,
                         .entries = index->entries + first};
}

static int thread_count(const DataOptions *options) {
    return options->dataloader_num_workers > 0 ? options->dataloader_num_workers : omp_get_max_threads();
}

/* Replaces *reason: by a new string if the record is bad, and otherwise by NULL. */
static Entry measure_record(const Index *index, const Source *source, const File *file, Span span,
                            Dependencies *dependencies, char **reason) {
    Sample sample;
    Fault fault;
    progress_loading(source->path, span.line);
    bool ok = sample_read(&sample, &index->template, source, file, span, dependencies, &fault) &&
              (!index->options->decode || sample_decode(&sample, (Draw){0}, NULL, &fault));
    Doubts doubts;
    Entry entry = ok ? sample_entry(&sample, dependencies, &doubts) : (Entry){.measure = sample.measure};
    progress_loading(NULL, 0);
    sample_free(&sample);
    free(*reason);
    *reason = ok ? NULL : format_string("%s", fault.why.text);
    entry.measure.cause = ok ? CAUSE_NONE : fault.cause;
    return entry;
}

/* The cache keeps no reasons, and a fault may have been a passing one. Returns whether the entries stand. */
static bool recheck_bad_records(const Index *index, RecordChunk chunk, const File *file, char **reasons) {
    int64_t changed = 0;
#pragma omp parallel for num_threads(thread_count(index->options)) schedule(dynamic, 8) reduction(+ : changed)
    for (int64_t i = 0; i < chunk.count; i++) {
        if (chunk.entries[i].measure.cause == CAUSE_NONE) continue;
        Entry again = measure_record(index, chunk.source, file, chunk.records[i], NULL, &reasons[i]);
        if (memcmp(&again.measure, &chunk.entries[i].measure, sizeof again.measure) != 0) changed++;
    }
    return changed == 0;
}

/* Fills the chunk's entries, and for each bad record a reason, which the caller frees. */
static bool measure_chunk(const Index *index, Cache *cache, RecordChunk chunk, char **reasons, Error *err) {
    File file;
    if (!file_open(&file, chunk.source->path, err)) return false;
    if (!cache_read(cache, chunk) || !recheck_bad_records(index, chunk, &file, reasons)) {
        Dependencies *dependencies = NEW(Dependencies, chunk.count);
#pragma omp parallel for num_threads(thread_count(index->options)) schedule(dynamic, 8)
        for (int64_t i = 0; i < chunk.count; i++)
            chunk.entries[i] =
                measure_record(index, chunk.source, &file, chunk.records[i], &dependencies[i], &reasons[i]);
        cache_write(cache, chunk, dependencies);
        for (int64_t i = 0; i < chunk.count; i++) free(dependencies[i].files.data);
        free(dependencies);
    }
    file_close(&file);
    return true;
}

/* Far past the limit the run is refused anyway, and only the first reasons of each cause are worth their memory. */
static void append_chunk(const Index *index, RecordChunk chunk, char **reasons, int64_t bad[CAUSES], Text *message) {
    enum { SPARE_REASONS = 1000 };
    text_append(message, chunk.entries, chunk.count * sizeof(Entry));
    for (int64_t i = 0; i < chunk.count; i++) {
        if (!reasons[i]) continue;
        Cause cause = chunk.entries[i].measure.cause;
        const char *reason = bad[cause] <= index->bad.allowed + SPARE_REASONS ? reasons[i] : "";
        text_append(message, reason, strlen(reason) + 1);
        bad[cause]++;
        free(reasons[i]);
    }
}

static bool measure_share(const Index *index, const Sharing *sharing, Text *message, Error *err) {
    Cache *cache = NEW(Cache, 1);
    cache->template = &index->template;
    cache->threads = thread_count(index->options);
    int64_t bad[CAUSES] = {0};
    bool ok = true;
    for (int64_t first = 0, number = 0; ok && first < index->records.count; number++) {
        RecordChunk chunk = chunk_at(index, first);
        char *reasons[CHUNK_RECORDS] = {0};
        if (number % sharing->parts == sharing->part) {
            ok = measure_chunk(index, cache, chunk, reasons, err);
            if (ok) append_chunk(index, chunk, reasons, bad, message);
        }
        first += chunk.count;
        progress_show("indexing", first, index->records.count);
    }
    free(cache);
    return ok;
}

static const MessageHeader *header_of(const Text *message) { return (const MessageHeader *)message->data; }

static bool parts_agree(const Text *messages, int parts, Error *err) {
    uint64_t usual = 0; /* the majority's hash, by Boyer and Moore's vote */
    for (int part = 0, lead = 0; part < parts; part++) {
        const MessageHeader *header = header_of(&messages[part]);
        if (header->failed) return fail(err, "%s", messages[part].data + sizeof *header);
        if (lead == 0) usual = header->records_hash;
        lead += header->records_hash == usual ? 1 : -1;
    }
    for (int part = 0; part < parts; part++)
        if (header_of(&messages[part])->records_hash != usual)
            return fail(err, "rank %d read different records from the other ranks; give every machine the same files",
                        part);
    return true;
}

/* Returns the rest of the message. */
static const char *take_chunk(RecordChunk chunk, const char *message, Report *report) {
    memcpy(chunk.entries, message, chunk.count * sizeof(Entry));
    message += chunk.count * sizeof(Entry);
    for (int64_t i = 0; i < chunk.count; i++) {
        Place place = {.path = chunk.source->path, .line = chunk.records[i].line};
        report_add(report, place, chunk.entries[i], message);
        if (chunk.entries[i].measure.cause != CAUSE_NONE) message += strlen(message) + 1;
    }
    return message;
}

/* The entries keep no evidence, so the first record with the doubt is read again. */
static void warn_of_doubt(Index *index, Doubt doubt, int64_t count) {
    int64_t first = 0;
    while (!has_doubt(index->entries[first].doubts, doubt)) first++;
    Sample sample;
    Fault fault;
    Doubts doubts = {0};
    if (index_read(index, first, &sample, &fault)) sample_entry(&sample, NULL, &doubts);
    sample_free(&sample);
    report_doubt(&index->bad, doubt, count, record_place(index, first), doubts.evidence[doubt].text);
}

static void take_messages(Index *index, const Text *messages, int parts) {
    const char **rest = NEW(const char *, parts);
    for (int part = 0; part < parts; part++) rest[part] = messages[part].data + sizeof(MessageHeader);
    Report report = {.bad = &index->bad, .image = &index->options->image};
    for (int64_t first = 0, number = 0; first < index->records.count; number++) {
        RecordChunk chunk = chunk_at(index, first);
        rest[number % parts] = take_chunk(chunk, rest[number % parts], &report);
        first += chunk.count;
        progress_tick();
    }
    report_finish(&report);
    for (Doubt doubt = 0; doubt < DOUBTS; doubt++)
        if (report.doubts[doubt] > 0) warn_of_doubt(index, doubt, report.doubts[doubt]);
    free(rest);
}

bool index_build(Index *index, const DataOptions *options, const Tokenizer *tokenizer, const Sharing *sharing,
                 Error *err) {
    *index = (Index){.options = options, .hash = tokenizer_hash(tokenizer)};
    Text mine = {0}, *messages = NEW(Text, sharing->parts);
    text_extend(&mine, sizeof(MessageHeader));
    bool ok = template_create(&index->template, options, tokenizer, err) && scan_sources(index, err) &&
              measure_share(index, sharing, &mine, err);
    if (!ok) {
        mine.size = sizeof(MessageHeader);
        text_append(&mine, err->text, strlen(err->text) + 1);
    }
    *(MessageHeader *)mine.data = (MessageHeader){.failed = !ok, .records_hash = index->hash};
    if (sharing->exchange) {
        sharing->exchange(sharing->context, &mine, messages);
        free(mine.data);
    } else {
        messages[0] = mine;
    }
    ok = parts_agree(messages, sharing->parts, err);
    if (ok) take_messages(index, messages, sharing->parts);
    for (int part = 0; part < sharing->parts; part++) free(messages[part].data);
    free(messages);
    return ok;
}

void index_free(Index *index) {
    template_free(&index->template);
    sources_free(&index->sources);
    free(index->records.items);
    free(index->entries);
    free(index->bad.summary.data);
    free(index->bad.warning.data);
    free(index->bad.jsonl.data);
}
