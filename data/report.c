#include "data/report.h"

#include <stdlib.h>

#include "base/number.h"

enum { EXAMPLES = 5, EXAMPLE_BYTES = 500 }; /* a cause shows so many, or fewer long ones, so that all fit one Error */

typedef struct {
    const char *what, *remedy;
} Explanation;

static const Explanation EXPLANATIONS[CAUSES] = {
    [CAUSE_SYNTAX] = {"not JSON", "write one JSON object a line, or one JSON array"},
    [CAUSE_FORM] = {"not a known form of record", "see docs/data.md for the forms"},
    [CAUSE_NO_VISION] = {"an image for a text model", "use a vision-language model, or records with no images"},
    [CAUSE_URL] = {"a URL", "download the files, and give their paths"},
    [CAUSE_MISSING] = {"a missing image", "check the dataset's \"root\" and the working directory"},
    [CAUSE_UNREADABLE] = {"an unreadable image", "fetch it again, or convert it to JPEG or PNG"},
    [CAUSE_VIDEO_FILE] = {"a video file", "extract the frames, and name their folder in its place"},
    [CAUSE_SLOTS] = {"image slots that do not match", "write one <image> for each picture, in a turn of the user"},
    [CAUSE_VOCABULARY] = {"a token that the model lacks", "use the tokenizer that came with the model"},
    [CAUSE_NO_LABEL] = {"no label", "add a turn of the assistant, or remove the record"},
    [CAUSE_TOO_LONG] = {"too long", "--fit_tiles True lowers the tiles of such samples; all fit with --max_seq_length"},
    [CAUSE_TOO_MANY_TILES] = {"too many tiles for a pack",
                              "--fit_tiles True lowers them; all fit with --num_images_expected"},
    [CAUSE_TEMPLATE] = {"something that the template cannot write",
                        "rewrite it as text and pictures, or remove the record"},
    [CAUSE_PAIR] =
        {"a preference pair, in supervised training",
         "add --rlhf_type dpo or a --loss_type; docs/preference.md also says how to pass over the rejected answer"},
    [CAUSE_NO_PAIR] = {"a single answer, in preference training",
                       "give pairs as docs/preference.md describes, or leave out --rlhf_type and --loss_type"},
    [CAUSE_SAME_PAIR] = {"a pair with nothing to choose between", "remove the record"},
    [CAUSE_PAIR_OVERFILLS] = {"a pair too long for a pack",
                              "--fit_tiles True lowers the tiles of such samples; all fit with --max_packed_tokens"},
};

static const Explanation WARNINGS[DOUBTS] = {
    [DOUBT_PICTURE] = {"mention a picture that training will not see",
                       "pictures go under the record's \"image\", one for each <image>, and videos under \"videos\""},
    [DOUBT_TEXT] = {"hold a second text that training will not see",
                    "join it to the one that is read, or remove its key"},
    [DOUBT_TWICE] = {"have the same key twice in one object, where only the last counts", "remove one"},
    [DOUBT_MENDED] = {"were mended to parse, which can change a value that is trained on as JSON",
                      "check with --show, or write strict JSON with huge integers in quotes"},
    [DOUBT_TABLE] = {"may be a table saved by columns, which is trained on as one text", "if so, " SAVE_BY_ROWS},
    [DOUBT_THOUGHT] = {"have an answer with </think> and no <think>, so its thought is trained on as part of the reply",
                       "begin it with <think>"},
};

/* A path need not be UTF-8, but JSON must. */
static json_t *printable(const char *string) {
    char *safe = escaped_copy(string);
    json_t *value = json_string(safe);
    free(safe);
    return value;
}

void append_skipped_line(Place place, const char *reason, Text *jsonl) {
    json_t *entry = json_pack("{sosIso}", "file", printable(place.path), "line", (json_int_t)place.line, "reason",
                              printable(reason));
    char *line = json_dumps(entry, 0);
    text_printf(jsonl, "%s\n", line);
    free(line);
    json_decref(entry);
}

void report_add(Report *report, Place place, Entry entry, const char *reason) {
    for (Doubt doubt = 0; entry.doubts && doubt < DOUBTS; doubt++)
        if (has_doubt(entry.doubts, doubt)) report->doubts[doubt]++;
    Measure measure = entry.measure;
    if (measure.cause == CAUSE_NONE) return;
    FaultGroup *group = &report->groups[measure.cause];
    report->bad->count++;
    group->count++;
    group->longest = max64(group->longest, measure.length);
    group->most_tile_units = max64(group->most_tile_units, in_tile_units(report->image, measure.tiles));
    if (!reason[0]) return;
    append_skipped_line(place, reason, &report->bad->jsonl);
    if (group->count > EXAMPLES || group->examples.size >= EXAMPLE_BYTES / 2) return;
    text_printf(&group->examples, "    %s: %.*s\n", file_and_line(place.path, place.line).text, EXAMPLE_BYTES, reason);
    group->shown++;
}

static void summarise(const FaultGroup *group, Cause cause, Text *summary) {
    text_printf(summary, "  %s: %ld record%s; %s", EXPLANATIONS[cause].what, group->count, group->count == 1 ? "" : "s",
                EXPLANATIONS[cause].remedy);
    if (cause == CAUSE_TOO_LONG || cause == CAUSE_PAIR_OVERFILLS) text_printf(summary, " %ld", group->longest);
    if (cause == CAUSE_TOO_MANY_TILES) text_printf(summary, " %ld", group->most_tile_units);
    text_printf(summary, "\n%s", group->examples.data ? group->examples.data : "");
    if (group->shown < group->count) text_printf(summary, "    and %ld more\n", group->count - group->shown);
}

void report_finish(Report *report) {
    BadSamples *bad = report->bad;
    text_extend(&bad->summary, 0); /* so that each is a string, even if empty */
    text_extend(&bad->warning, 0);
    text_extend(&bad->jsonl, 0);
    for (Cause cause = CAUSE_NONE + 1; cause < CAUSES; cause++) {
        FaultGroup *group = &report->groups[cause];
        if (group->count > 0) summarise(group, cause, &bad->summary);
        if (group->shown < group->count) bad->abridged = true;
        free(group->examples.data);
    }
}

void report_doubt(BadSamples *bad, Doubt doubt, int64_t count, Place first, const char *evidence) {
    text_printf(&bad->warning, "warning: %ld of the records, first %s, %s%s; %s\n", count,
                file_and_line(first.path, first.line).text, WARNINGS[doubt].what,
                evidence[0] ? strf(" (at \"%s\")", evidence).text : "", WARNINGS[doubt].remedy);
}

void report_no_sample(BadSamples *bad, const Source *source) {
    const char *why = "all of its records are bad";
    if (source->count == 0) why = source->repeat < 1 ? "its repeat_time leaves no record" : "it holds no record";
    text_printf(&bad->warning, "warning: %s gives no sample, since %s\n", escaped(source->path).text, why);
}
