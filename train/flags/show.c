/* Flags written out: as --help, as the settings at start-up, and as JSON for ranks and checkpoints to compare. */
#include <stdlib.h>
#include <string.h>

#include "train/flags/flags.h"

enum { LINE_WIDTH = 120, HELP_COLUMN = 42 };

/* Appends a space and an item, on a new line with that indent if this one is full. */
static void append_wrapped(Text *text, int indent, const char *item) {
    const char *newline = memrchr(text->data, '\n', text->size);
    int64_t column = text->data + text->size - (newline ? newline + 1 : text->data);
    if (column > indent && column + 1 + (int64_t)strlen(item) > LINE_WIDTH) text_printf(text, "\n%*s", indent - 1, "");
    text_printf(text, " %s", item);
}

static void help_for_flag(const Flag *flag, Text *text) {
    static const char *const values[] = {
        [SWITCH] = "[True|False]", [INTEGER] = "N", [REAL] = "X",       [BYTES] = "SIZE",
        [CHOICE] = "WORD",         [WORD] = "TEXT", [PATH] = "PATH",    [OUTPUT] = "PATH",
        [WORDS] = "WORD...",       [TEXT] = "TEXT", [PATHS] = "PATH..."};
    const char *aliases = flag->names, *help = flag->help;
    Str word;
    next_word(&aliases, &word);
    text_printf(text, "  %-*s", HELP_COLUMN - 3, strf("--%s %s", word.text, values[flag->kind]).text);
    while (next_word(&help, &word)) append_wrapped(text, HELP_COLUMN, word.text);
    if (flag->allowed && (flag->kind == CHOICE || flag->kind == WORD))
        append_wrapped(text, HELP_COLUMN, strf("{%s}", flag->allowed).text);
    if (flag->fallback) append_wrapped(text, HELP_COLUMN, strf("(default %s)", flag->fallback).text);
    while (next_word(&aliases, &word)) append_wrapped(text, HELP_COLUMN, strf("(or --%s)", word.text).text);
    text_printf(text, "\n");
}

void options_help(const char *command, Text *appended) {
    for (const Flag *flag = FLAGS; flag < FLAGS + N_FLAGS; flag++) {
        if (!flag_serves(flag, command)) continue;
        if (flag->kind == HEADING) text_printf(appended, "\n%s:\n", flag->help);
        if (flag->size) help_for_flag(flag, appended);
        if (flag->kind != HARMLESS) continue;
        text_printf(appended, "  No effect:");
        Str name;
        for (const char *names = flag->names; next_word(&names, &name);)
            append_wrapped(appended, 4, strf("--%s", name.text).text);
        text_printf(appended, "\n");
    }
}

json_t *options_json(const Options *options, FlagSet set) {
    json_t *object = json_object();
    for (const Flag *flag = FLAGS; flag < FLAGS + N_FLAGS; flag++)
        if (flag->scope == RESULT || (flag->scope == JOB && set == FLAGS_OF_JOB))
            json_object_set_new(object, flag_name(flag).text, flag_value(options, flag));
    return object;
}

json_t *options_default_json(FlagSet set) {
    Options defaults;
    flags_start(&defaults, "train");
    json_t *object = options_json(&defaults, set);
    options_free(&defaults);
    return object;
}

/* One paragraph: the settings that the user gave, or those that follow from them and differ from the defaults. */
static void describe_settings(const Options *options, bool given, const char *title, Text *text) {
    Options defaults;
    flags_start(&defaults, options->command);
    defaults.eval_steps = options->save_steps;
    int count = 0;
    for (const Flag *flag = FLAGS; flag < FLAGS + N_FLAGS; flag++) {
        if (flag->scope == LOCAL || flag_given(options, flag_name(flag).text) != given) continue;
        Text setting = {0}, usual = {0};
        flag_print(options, flag, &setting);
        flag_print(&defaults, flag, &usual);
        if (given || strcmp(setting.data, usual.data) != 0) {
            if (count == 0) text_printf(text, "%s:", title);
            count++;
            append_wrapped(text, 4, setting.data);
        }
        free(setting.data);
        free(usual.data);
    }
    if (count) text_printf(text, "\n");
    options_free(&defaults);
}

void options_describe(const Options *options, Text *appended) {
    describe_settings(options, true, "settings", appended);
    describe_settings(options, false,
                      options->from_swift ? "implied, with ms-swift's defaults because of --model" : "implied",
                      appended);
    if (options->data.chat) text_printf(appended, "template: %s\n", options_describe_template(options).text);
    preference_describe(options, appended);
    if (options->legacy_flags && !flag_given(options, "legacy_flags"))
        text_printf(appended,
                    "Note: this run began with --legacy_flags, or on the first release, and keeps its batches\n");
    if (options->config) {
        model_describe_rewiring(options, appended);
        model_describe_blurring(options, appended);
    }
    if (!json_object_size(options->unused)) return;
    text_printf(appended, "accepted, with no effect:");
    const char *name;
    json_t *value;
    json_object_foreach(options->unused, name, value) append_wrapped(appended, 4, strf("--%s", name).text);
    text_printf(appended, "\n");
}
