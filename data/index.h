/* The index: where each record lies and what it measures, in 64 bytes. Text and pixels stay on disk. */
#pragma once
#include "data/report.h"

enum { MAX_SAMPLES = INT32_MAX };

typedef struct {
    const DataOptions *options;
    Template template;
    Sources sources;
    Spans records;
    Entry *entries; /* (records) */
    uint64_t hash;  /* of the tokenizer, the records and the sources' settings */
    BadSamples bad;
} Index;

/* Every part of a job gets the same index, or the same failure. Free it also after a failure. */
bool index_build(Index *index, const DataOptions *options, const Tokenizer *tokenizer, const Sharing *sharing,
                 Error *err);
void index_free(Index *index);

const Source *record_source(const Index *index, int64_t record);
Place record_place(const Index *index, int64_t record);
/* Reads a record again. Free the sample also after a failure. */
bool index_read(const Index *index, int64_t record, Sample *sample, Fault *fault);
