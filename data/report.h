/* Bad records, told to people by cause and listed for programs one by one; and warnings of doubtful ones. */
#pragma once
#include "data/doubt.h"
#include "data/sample.h"

typedef struct {
    const char *path;
    int64_t line;
} Place;

typedef struct {
    int64_t count, shown, longest, most_tile_units;
    Text examples;
} FaultGroup;

/* Starts as {.bad = ..., .image = ...}. Records are added in the order of the files. */
typedef struct {
    BadSamples *bad;
    const ImageFormat *image;
    FaultGroup groups[CAUSES];
    int64_t doubts[DOUBTS]; /* the records with each */
} Report;

/* A bad record comes with its reason, or with "" to be only counted. */
void report_add(Report *report, Place place, Entry entry, const char *reason);
/* Writes the summary, and frees the groups. */
void report_finish(Report *report);
/* These add a line to the warning. */
void report_doubt(BadSamples *bad, Doubt doubt, int64_t count, Place first, const char *evidence);
void report_no_sample(BadSamples *bad, const Source *source);

void append_skipped_line(Place place, const char *reason, Text *jsonl);
