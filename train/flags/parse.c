/* The syntax of a command line and of a file of flags, which is that of Hugging Face's HfArgumentParser. */
#include <stdlib.h>
#include <strings.h>

#include "base/memory.h"
#include "base/number.h"
#include "base/path.h"
#include "train/flags/flags.h"

/* Letters added, dropped or replaced, and neighbours swapped. */
static int64_t edit_distance(const Str *from, const Str *to) {
    const char *a = from->text, *b = to->text;
    int64_t rows[3][sizeof(Str)] = {0}, n_rows = strlen(a), n_columns = strlen(b);
    for (int64_t j = 0; j <= n_columns; j++) rows[0][j] = j;
    for (int64_t i = 1; i <= n_rows; i++) {
        int64_t *row = rows[i % 3], *above = rows[(i + 2) % 3], *two_above = rows[(i + 1) % 3];
        row[0] = i;
        for (int64_t j = 1; j <= n_columns; j++) {
            row[j] = min64(above[j - 1] + (a[i - 1] != b[j - 1]), 1 + min64(above[j], row[j - 1]));
            bool swapped = i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1];
            if (swapped) row[j] = min64(row[j], two_above[j - 2] + 1);
        }
    }
    return rows[n_rows % 3][n_columns];
}

/* A flag that is farther off than so many slips of the hand is another flag, and would mislead. */
static bool is_near(const Str *typed, const Str *name) {
    return edit_distance(typed, name) <= (strlen(typed->text) < 12 ? 1 : 2);
}

typedef struct {
    Str name, elsewhere; /* the second: the commands that take it, if this one does not */
    bool exact, negated;
    int matches; /* flags that start with the typed name */
    Text candidates;
} Search;

static void search_flags(Search *search, const char *command, const Str *typed) {
    const Flag *heading = FLAGS, *matched = NULL;
    for (const Flag *flag = FLAGS; flag < FLAGS + N_FLAGS && !search->exact; flag++) {
        if (flag->kind == HEADING) heading = flag;
        Str name;
        for (const char *names = flag->names; !search->exact && next_word(&names, &name);) {
            bool same = strcmp(name.text, typed->text) == 0;
            if (!flag_serves(flag, command)) {
                if (same) search->elsewhere = strf("%s", heading->allowed);
                continue;
            }
            bool can_negate = flag->kind == SWITCH || !flag->size;
            search->negated = can_negate && strcmp(strf("no_%s", name.text).text, typed->text) == 0;
            search->exact = same || search->negated;
            bool is_alias = flag == matched && flag->size;
            if (!search->exact && (!starts_with(name.text, typed->text) || is_alias)) continue;
            search->name = name;
            search->matches++;
            matched = flag;
            text_printf(&search->candidates, " --%s", name.text);
        }
    }
}

static void refuse_unknown(const char *command, const Str *typed, Error *err) {
    Str nearest = {""};
    for (const Flag *flag = FLAGS; flag < FLAGS + N_FLAGS; flag++) {
        Str name;
        for (const char *names = flag->names; flag_serves(flag, command) && next_word(&names, &name);)
            if (!nearest.text[0] || edit_distance(typed, &name) < edit_distance(typed, &nearest)) nearest = name;
    }
    if (!nearest.text[0])
        error_set(err, "unknown flag --%s; `%s` takes none", typed->text, command);
    else if (is_near(typed, &nearest))
        error_set(err, "unknown flag --%s; the nearest is --%s", typed->text, nearest.text);
    else
        error_set(err, "unknown flag --%s; leave it out, or see `lockstep %s --help`", typed->text, command);
}

/* Finds the flag that `spelling` names: whole, as no_NAME, or by a unique prefix, with - or _ between its words. */
static bool find_flag(const char *command, const char *spelling, Str *name, bool *negated, Error *err) {
    Str typed = escaped(spelling + strspn(spelling, "-"));
    for (char *at = typed.text; (at = strchr(at, '-'));) *at = '_';
    Search search = {0};
    search_flags(&search, command, &typed);
    *name = search.name;
    *negated = search.negated;
    bool found = search.exact || (search.matches == 1 && !search.elsewhere.text[0]);
    if (!found && search.elsewhere.text[0])
        error_set(err, "--%s is not a flag of `%s`, but of: %s", typed.text, command, search.elsewhere.text);
    else if (!found && search.matches > 1 && typed.text[0])
        error_set(err, "--%s is ambiguous; write one of:%s", typed.text, search.candidates.data);
    else if (!found)
        refuse_unknown(command, &typed, err);
    free(search.candidates.data);
    return found;
}

/* Sets a flag, and those that its spelling also decides. */
static bool give(Options *options, const char *name, const json_t *value, const char *folder, Error *err) {
    if (strcmp(name, "model") == 0) options->from_swift = true;
    if (word_index("max_length max_packed_tokens packing_length", name) >= 0)
        options->packs_follow_max_length = strcmp(name, "max_length") == 0;
    bool is_accumulation = strcmp(name, "gradient_accumulation_steps") == 0;
    if (is_accumulation || strcmp(name, "global_batch_size") == 0) /* the later of the two holds */
        flag_withdraw(options, is_accumulation ? "global_batch_size" : "gradient_accumulation_steps");
    return flag_give(options, name, value, folder, err) &&
           (strcmp(name, "max_length") != 0 || flag_give(options, "max_packed_tokens", value, folder, err));
}

/* Reading goes on past a flag that is refused, so that one run names them all. */
typedef struct {
    Text lines;
    int count;
} Refusals;

static void add_refusal(Refusals *refusals, const Error *err) {
    text_printf(&refusals->lines, "%s%s", refusals->count ? "\n  " : "", err->text);
    refusals->count++;
}

static bool none_refused(Refusals *refusals, Error *err) {
    if (refusals->count == 1) error_set(err, "%s", refusals->lines.data);
    if (refusals->count > 1) error_set(err, "%d flags are refused:\n  %s", refusals->count, refusals->lines.data);
    free(refusals->lines.data);
    return refusals->count == 0;
}

static bool read_member(Options *options, const char *key, const json_t *value, const char *folder, Error *err) {
    Str name;
    bool negated;
    if (!find_flag(options->command, key, &name, &negated, err)) return false;
    if (negated && !json_is_true(value)) return fail(err, "write \"%s\", not \"%s\"", name.text, escaped(key).text);
    return give(options, name.text, negated ? json_false() : value, folder, err);
}

/* `path` is that of the file which holds the object, or NULL. */
static void read_object(Options *options, const json_t *object, const char *path, Refusals *refusals) {
    Path folder = path_parent(path ? path : "");
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)object, key, value) {
        Error err;
        if (read_member(options, key, value, path ? folder.text : NULL, &err)) continue;
        if (path) error_prefix(&err, "%s", escaped(path).text);
        add_refusal(refusals, &err);
    }
}

bool flags_read_object(Options *options, const json_t *object, const char *path, Error *err) {
    Refusals refusals = {0};
    read_object(options, object, path, &refusals);
    return none_refused(&refusals, err);
}

static bool names_flag_file(const char *word) {
    const char *extension = strrchr(word, '.');
    return extension && strcasecmp(extension, ".json") == 0;
}

static bool takes_arguments(const char *command) { return word_index("explain repro replay selftest", command) >= 0; }

/* Whether a word is one more value of a flag that has `count` so far. */
static bool continues(const Options *options, const Flag *flag, size_t count, const char *word) {
    if (starts_with(word, "--")) return false;
    bool is_file = names_flag_file(word);
    if (flag->kind == PATHS) return true;
    if (flag->kind == SWITCH) return !count && !is_file && (truth_of(word) >= 0 || !takes_arguments(options->command));
    return !count || (!is_file && (flag->kind == WORDS || !flag->size));
}

/* Reads the flag at argv[*at] with its values, and moves past them. */
static bool read_flag(Options *options, int argc, char **argv, int *at, Error *err) {
    const char *word = argv[(*at)++], *equals = strchr(word, '=');
    Str name;
    bool negated;
    if (!find_flag(options->command, strf("%.*s", (int)strcspn(word, "=\r"), word).text, &name, &negated, err)) {
        while (!equals && *at < argc && !starts_with(argv[*at], "--")) (*at)++; /* its values */
        return false;
    }
    if (negated && equals) return fail(err, "--no_%s takes no value", name.text);
    const Flag *flag = flag_named(name.text);
    json_t *values = json_array();
    if (equals) json_array_append_new(values, json_string_nocheck(equals + 1));
    while (!equals && !negated && *at < argc && continues(options, flag, json_array_size(values), argv[*at]))
        json_array_append_new(values, json_string_nocheck(argv[(*at)++]));
    if (!json_array_size(values) && (flag->kind == SWITCH || !flag->size))
        json_array_append_new(values, json_boolean(!negated));
    size_t count = json_array_size(values);
    bool ok = count ? give(options, name.text, count > 1 ? values : json_array_get(values, 0), NULL, err)
                    : fail(err, "--%s needs a value: %s", name.text, flag->help);
    json_decref(values);
    return ok;
}

/* What a file of flags refuses goes straight to the list. */
static bool read_argument(Options *options, char *word, Refusals *refusals, Error *err) {
    char *path = options_own(options, format_string("%s", path_expand_home(word).text));
    options->arguments.items[options->arguments.count++] = path;
    if (takes_arguments(options->command)) return true;
    if (!names_flag_file(word))
        return fail(err, "'%s' is neither a flag, the value of one, nor a .json file of flags; %s", escaped(word).text,
                    ends_with(word, ".py") ? "leave the Python script out" : "write flags as --name value");
    json_t *object = json_read_object(path, err);
    if (!object) return false;
    read_object(options, object, path, refusals);
    json_decref(object);
    return true;
}

bool flags_read_words(Options *options, int argc, char **argv, Error *err) {
    options->arguments.items = options_own(options, NEW(char *, argc + 1));
    Refusals refusals = {0};
    for (int at = 0; at < argc;) {
        bool ok = starts_with(argv[at], "--") ? read_flag(options, argc, argv, &at, err)
                                              : read_argument(options, argv[at++], &refusals, err);
        if (!ok) add_refusal(&refusals, err);
    }
    return none_refused(&refusals, err);
}
