/* One record made ready: parsed, its pictures found, templated, fitted to the length limit, and checked. The index and
 * the loader take this same path, so they cannot disagree. */
#pragma once
#include "base/number.h"
#include "data/doubt.h"
#include "data/fingerprint.h"
#include "data/template.h"

/* A bad record has only a cause, and perhaps a length and tiles.
 * Checkpoints keep a hash of these very bytes, so a new field goes in Entry. */
typedef struct {
    int32_t rows, length; /* after the cut, and before it */
    int32_t labelled;
    uint32_t tiles : 24, cause : 7;
    uint32_t unseen : 1; /* only for that hash: see earlier_unseen() */
} Measure;

/* A view is the tiles that attend to each other in the vision tower: a whole picture's, or else a single one. */
typedef struct {
    int32_t largest;
    float pairs; /* of tiles that attend, over all of a sample's views */
} Views;

/* What a pair's measure holds of its chosen conversation. */
typedef struct {
    int32_t rows, length, labelled;
} ChosenPart;

/* What the index keeps of a record. A bad one has only its measure. */
typedef struct {
    Measure measure;
    Views views;
    ChosenPart chosen; /* zeros unless it is a pair */
    Fingerprint pictures;
    uint32_t doubts; /* as Doubts.found */
} Entry;

/* Of a pair this is the chosen conversation, but `measure` and `views` are of both. */
typedef struct Sample {
    Record record;
    struct Sample *rejected; /* NULL unless it is a pair */
    Visual *visuals;
    int n_visuals;
    Sequence sequence; /* before the cut */
    Range kept;        /* the rows that the cut keeps */
    Measure measure;
    Views views;
    bool is_question;   /* the sequence ends where the record's last turn, an answer, starts */
    bool has_reference; /* that answer is the record's own */
} Sample;

/* Free it also after a failure. `dependencies` may be NULL. */
bool sample_read(Sample *sample, const Template *template, const Source *source, const File *file, Span span,
                 Dependencies *dependencies, Fault *fault);
/* What the index keeps of a sample that was read, and the evidence of its doubts. `dependencies` may be NULL. */
Entry sample_entry(Sample *sample, Dependencies *dependencies, Doubts *doubts);
ChosenPart sample_chosen_part(const Sample *sample);
/* Writes (tiles, size, size, 3), or with NULL only checks that every picture decodes. */
bool sample_decode(const Sample *sample, Draw draw, uint8_t *pixels, Fault *fault);
/* Writes its rows and tiles at the start of `into`, whose arrays have room for them. */
bool sample_write(const Sample *sample, Draw draw, Pack into, Fault *fault);
void sample_free(Sample *sample);

Pack pack_create(const DataOptions *options, Capacity capacity);       /* empty */
Pack pack_for_sample(const DataOptions *options, PackedSample sample); /* ready for sample_write() */
