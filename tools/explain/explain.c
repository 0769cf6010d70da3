/* lockstep explain PATH...: sorts the paths into our own records, Flight Recorder dumps and logs, and prints what they
 * show. Dumps and logs given together are taken to be of one job. */
#include "tools/explain/explain.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "tools/commands.h"

enum { MOST_BYTES = 1 << 30 };

/* In the order of their bits. */
static const struct {
    const char *name, *scenario;
} ways[] = {
    {"H1, ranks use different experts", "r1-moe-routing"},
    {"H2, a rank has no image", "r2-text-only-rank"},
    {"H3, ranks have unequal numbers of batches", "unequal-packs"},
    {"H4, a tensor's size depends on the rank's data", NULL},
    {"H5, one rank works alone while the rest wait", "r4-absent-rank"},
    {"H6, a data loader blocks", "r5-forked-loader"},
    {"H7, a rank is absent or unreachable at start-up", "r4-absent-rank"},
    {"H8, a rank or a link is lost", "r4-absent-rank"},
    {"S1, the length limit cuts through an image", "r3-cut-image"},
    {"S6, different tensors of one size are paired", "wrong-pairing"},
};

static Error formatted(const char *format, va_list args) {
    Error line;
    vsnprintf(line.text, sizeof line.text, format, args);
    return line;
}

void note(Text *list, const char *format, ...) {
    va_list args;
    va_start(args, format);
    Error line = formatted(format, args);
    va_end(args);
    if (list->size < 6000 && !(list->data && strstr(list->data, line.text))) text_printf(list, "  - %s\n", line.text);
}

void conclude(Findings *findings, int best, int possible, const char *format, ...) {
    va_list args;
    va_start(args, format);
    Error line = formatted(format, args);
    va_end(args);
    if (findings->verdict.size) {
        if (!strstr(findings->verdict.data, line.text)) note(&findings->follows, "Also, %s.", line.text);
        findings->possible |= best;
        return;
    }
    text_printf(&findings->verdict, "%s", line.text);
    findings->best = best;
    findings->possible = possible;
}

static void write_ways(const char *heading, int chosen, Text *out) {
    if (chosen) text_printf(out, "\n%s:\n", heading);
    for (int i = 0; i < COUNT_OF(ways); i++) {
        if (!(chosen >> i & 1)) continue;
        bool nearest = 1 << i == LONE_WORK || 1 << i == LOST_PEER; /* these have no scenario of their own */
        text_printf(out, "  - %s", ways[i].name);
        if (ways[i].scenario)
            text_printf(out, ": %s`lockstep repro %s`", nearest ? "nearest is " : "", ways[i].scenario);
        text_printf(out, "\n");
    }
}

static void write_findings(Findings *findings, Text *out) {
    text_printf(out, "%s\n",
                findings->verdict.size
                    ? findings->verdict.data
                    : "no verdict: nothing here is a known sign of a hang. Give every rank's whole log");
    if (findings->follows.size) text_printf(out, "\nWhat follows:\n%s", findings->follows.data);
    if (findings->unknown.size) text_printf(out, "\nWhat does not follow:\n%s", findings->unknown.data);
    write_ways("Best fit", findings->best, out);
    write_ways(findings->best ? "Also possible" : "Each of these fits", findings->possible & ~findings->best, out);
    if (findings->best || findings->possible)
        text_printf(out, "\nA scenario reproduces a mechanism, not what happened on that machine.\n");
    free(findings->verdict.data);
    free(findings->follows.data);
    free(findings->unknown.data);
}

typedef struct {
    Text out, log;
    Dumps dumps;
    int foreign_files;
} Reading;

/* A log in UTF-16 may be cut, or go on in another encoding. Every sign of a hang is ASCII, which outlasts that. */
static bool read_log(const char *path, Text *text, Error *err) {
    if (file_read_text(path, MOST_BYTES, text, err)) return true;
    text->size = 0;
    if (!file_read_all(path, MOST_BYTES, text, err)) return false;
    int64_t kept = 0;
    for (int64_t i = 0; i < text->size; i++)
        if (text->data[i] && isascii(text->data[i])) text->data[kept++] = text->data[i];
    text->data[kept] = '\0';
    text->size = kept;
    fprintf(stderr, "lockstep: warning: %s has damaged characters, so only its ASCII is read\n", escaped(path).text);
    return true;
}

static bool read_file(Reading *reading, const char *path, Error *err) {
    Text text = {0};
    bool ok = read_log(path, &text, err);
    if (ok && text.data[0] == '\x80' && text.data[1] >= 2 && text.data[1] <= 5)
        ok = fail(err,
                  "%s is a Python pickle, which can run code when it is loaded, so lockstep never opens one. Have each "
                  "rank write the bytes of torch._C._distributed_c10d._dump_nccl_trace_json() to rank_N.json, and give "
                  "those files",
                  escaped(path).text);
    json_t *json = ok ? json_loadb(text.data, text.size, 0, NULL) : NULL;
    if (json_member(json, "entries") || json_member(json, "pg_config"))
        ok = dumps_add(&reading->dumps, path, json, err);
    else if (ok && !json && text.data[0] == '{' && strstr(text.data, "\"collective_seq_id\""))
        ok = fail(err, "%s is a Flight Recorder dump, but cut short or damaged; copy it again", escaped(path).text);
    else if (ok) {
        text_append(&reading->log, text.data, text.size);
        text_printf(&reading->log, "\n%c\n", FILE_BREAK);
    }
    reading->foreign_files++;
    json_decref(json);
    free(text.data);
    return ok;
}

static bool read_path(Reading *reading, const char *path, Error *err) {
    Path flight = path_join(path, "flight");
    if (path_is_folder(flight.text)) return explain_records(flight.text, &reading->out, err);
    if (ends_with(path, ".rec") && path_exists(path))
        return explain_records(path_parent(path).text, &reading->out, err);
    if (!path_is_folder(path)) return read_file(reading, path, err);
    Listing listing;
    bool ok = folder_list(path, &listing, err), ours = false;
    for (int i = 0; i < listing.count; i++) ours |= ends_with(listing.names[i], ".rec");
    int before = reading->foreign_files;
    for (int i = 0; ok && !ours && i < listing.count; i++) {
        Path inside = path_join(path, listing.names[i]);
        bool weights = ends_with(inside.text, ".safetensors") || ends_with(inside.text, ".bin");
        bool hidden = listing.names[i][0] == '.'; /* such as the lock of a run that ended before its first record */
        if (!weights && !hidden && !path_is_folder(inside.text)) ok = read_file(reading, inside.text, err);
    }
    listing_free(&listing);
    if (ours) return explain_records(path, &reading->out, err);
    return ok && (reading->foreign_files > before ||
                  fail(err, "%s holds no flight records and no logs; give a run's --output_dir", escaped(path).text));
}

int command_explain(Options *options) {
    Error err;
    Reading *reading = NEW(Reading, 1);
    bool ok = options->arguments.count > 0 || fail(&err, "explain needs a run's output folder, or files of logs");
    for (int i = 0; ok && i < options->arguments.count; i++) {
        const char *path = options->arguments.items[i];
        bool same_records = i > 0 && ends_with(path, ".rec") && ends_with(options->arguments.items[i - 1], ".rec");
        if (!same_records) ok = read_path(reading, path, &err);
    }
    if (ok && reading->foreign_files) {
        Findings findings = {0};
        if (reading->dumps.ranks.count) explain_dumps(&reading->dumps, &findings);
        if (reading->log.size) explain_paste(&reading->log, &findings);
        write_findings(&findings, &reading->out);
    }
    if (ok) fputs(reading->out.data, stdout);
    free(reading->out.data);
    free(reading->log.data);
    free(reading->dumps.calls.items);
    json_decref(reading->dumps.groups);
    free(reading);
    return ok ? 0 : error_report(&err, EXIT_BAD_INPUT);
}
