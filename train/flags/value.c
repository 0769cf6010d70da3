/* A flag's value: from text into its field of Options, checked, and back out. */
#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <strings.h>

#include "base/memory.h"
#include "base/number.h"
#include "base/path.h"
#include "train/flags/flags.h"

bool next_word(const char **list, Str *word) {
    *list += strspn(*list, " ");
    int length = (int)strcspn(*list, " ");
    *word = strf("%.*s", length, *list);
    *list += length;
    return length > 0;
}

int word_index(const char *list, const char *word) {
    Str each;
    for (int index = 0; next_word(&list, &each); index++)
        if (strcasecmp(each.text, word) == 0) return index;
    return -1;
}

static Str word_at(const char *list, int64_t index) {
    Str word;
    next_word(&list, &word);
    for (int64_t i = 0; i < index; i++) next_word(&list, &word);
    return word;
}

Str flag_name(const Flag *flag) { return word_at(flag->names, 0); }

const Flag *flag_named(const char *name) {
    const Flag *flag = FLAGS;
    while (word_index(flag->names, name) < 0) {
        flag++;
        assert(flag < FLAGS + N_FLAGS);
    }
    return flag;
}

bool flag_serves(const Flag *flag, const char *command) {
    while (flag->kind != HEADING) flag--;
    return word_index(flag->allowed, command) >= 0;
}

static const Flag *native_of(const Flag *flag) {
    const Flag *first = FLAGS;
    while (first->offset != flag->offset) first++;
    return first;
}

void *options_own(Options *options, void *block) {
    APPEND(options->owned, options->n_owned, block);
    return block;
}

/* Fields of the kinds SWITCH, CHOICE, INTEGER and BYTES are bools, enums or int64_ts. */
static void store_whole(void *field, size_t size, int64_t value) {
    if (size == sizeof(bool)) *(bool *)field = value;
    if (size == sizeof(int)) *(int *)field = (int)value;
    if (size == sizeof(int64_t)) *(int64_t *)field = value;
}

static int64_t load_whole(const void *field, size_t size) {
    if (size == sizeof(bool)) return *(const bool *)field;
    return size == sizeof(int) ? *(const int *)field : *(const int64_t *)field;
}

int truth_of(const char *text) {
    if (word_index("true t yes y 1", text) >= 0) return 1;
    if (word_index("false f no n 0", text) >= 0) return 0;
    return -1;
}

/* What a unit such as "GiB" multiplies by, or NaN. */
static double unit_bytes(const char *unit) {
    int decimal = word_index("B KB MB GB TB", unit);
    int binary = (int)max64(word_index("B KiB MiB GiB TiB", unit), word_index("B K M G T", unit));
    if (decimal >= 0) return pow(1000, decimal);
    return binary >= 0 ? pow(1024, binary) : NAN;
}

static bool within(const char *interval, double value) {
    char *end;
    double low = strtod(interval + 1, &end), high = strtod(end + 1, &end);
    return (interval[0] == '(' ? value > low : value >= low) && (*end == ')' ? value < high : value <= high);
}

static bool store_number(void *field, const Flag *flag, const char *text, Error *err) {
    char *end;
    double value = strtod(text, &end);
    if (end == text) value = NAN;
    const char *unit = *end == ' ' ? end + 1 : end;
    if (*end) value = flag->kind == BYTES ? floor(value * unit_bytes(unit)) : NAN;
    if (!within(flag->allowed, value) || (flag->kind != REAL && value != floor(value))) {
        if (flag->kind == BYTES) return fail(err, "give a size such as 80GB or 76GiB");
        return fail(err, "give a %s in %s", flag->kind == REAL ? "number" : "whole number", flag->allowed);
    }
    if (flag->kind == REAL)
        *(double *)field = value;
    else
        store_whole(field, flag->size, (int64_t)value);
    return true;
}

/* A dataset may be named as FILE#N. */
static bool names_input(Path path) {
    if (path_exists(path.text)) return true;
    char *mark = strrchr(path.text, '#');
    if (!mark || !mark[1] || mark[1 + strspn(mark + 1, "0123456789")]) return false;
    *mark = '\0';
    return path_exists(path.text);
}

/* From the working directory; failing that, from the file that names it; then the same for a path typed on Windows. */
static Path input_path(const char *text, const char *folder) {
    Path typed = path_expand_home(text);
    Path with_slashes = typed;
    for (char *at = with_slashes.text; *at; at++)
        if (*at == '\\') *at = '/';
    if (!folder) folder = "";
    Path places[] = {typed, path_join(folder, typed.text), with_slashes, path_join(folder, with_slashes.text)};
    for (int i = 0; i < COUNT_OF(places); i++)
        if (names_input(places[i])) return places[i];
    return typed;
}

static char *own_string(Options *options, const Flag *flag, const char *text, const char *folder) {
    if (flag->kind == PATH || flag->kind == PATHS || (flag->kind == TEXT && ends_with(text, ".txt")))
        return options_own(options, format_string("%s", input_path(text, folder).text));
    return options_own(options, format_string("%s", flag->kind == OUTPUT ? path_expand_home(text).text : text));
}

/* True if a refused flag has the value that asks for what lockstep does anyway. */
static bool is_neutral(const Flag *flag, const char *text) {
    char *end;
    double number = strtod(text, &end);
    int truth = truth_of(text);
    return !text[0] || word_index(flag->allowed, text) >= 0 || strcmp(text, "None") == 0 ||
           (!*end && word_index(flag->allowed, strf("%g", number).text) >= 0) ||
           (truth >= 0 && word_index(flag->allowed, truth ? "true" : "false") >= 0);
}

static bool is_string(const Flag *flag) {
    return flag->kind == WORD || flag->kind == TEXT || flag->kind == PATH || flag->kind == OUTPUT;
}

static bool store_text(Options *options, const Flag *flag, const char *text, const char *folder, Error *err) {
    void *field = (char *)options + flag->offset;
    if (flag->kind == REFUSED) return is_neutral(flag, text) || fail(err, "not supported: %s", flag->help);
    if (flag->kind == INTEGER || flag->kind == REAL || flag->kind == BYTES) return store_number(field, flag, text, err);
    if (flag->kind == SWITCH) {
        if (truth_of(text) < 0) return fail(err, "give True or False");
        store_whole(field, flag->size, truth_of(text));
        return true;
    }
    int index = flag->allowed ? word_index(flag->allowed, text) : 0;
    if (index < 0) return fail(err, "not supported; give one of: %s", flag->allowed);
    if (flag->kind == CHOICE) {
        store_whole(field, flag->size, index);
        return true;
    }
    if (!text[0] && flag->kind != TEXT) return fail(err, "the value is empty; check the shell variable that gives it");
    char *string = own_string(options, flag, flag->allowed ? word_at(flag->allowed, index).text : text, folder);
    if (is_string(flag)) {
        *(char **)field = string;
    } else {
        Strings *list = field;
        list->items[list->count++] = string;
    }
    return true;
}

static bool is_list(const Flag *flag) { return flag->kind == WORDS || flag->kind == PATHS; }

static void clear(Options *options, const Flag *flag, int64_t room) {
    void *field = memset((char *)options + flag->offset, 0, flag->size);
    if (is_list(flag) && room) ((Strings *)field)->items = options_own(options, NEW(char *, room));
}

static void restore_default(Options *options, const Flag *flag) {
    Error err;
    clear(options, flag, flag->fallback ? 1 : 0);
    bool ok = !flag->fallback || store_text(options, flag, flag->fallback, NULL, &err);
    assert(ok);
}

void flags_start(Options *options, const char *command) {
    *options = (Options){.command = command, .given = json_object(), .unused = json_object()};
    for (const Flag *flag = FLAGS; flag < FLAGS + N_FLAGS; flag++)
        if (flag->fallback) restore_default(options, flag);
}

/* As it would be typed. Space around it, such as a script's carriage return, is dropped. */
static void append_typed(Text *text, const json_t *value) {
    const char *string = json_string_value(value);
    if (string) {
        string += strspn(string, " \t");
        int64_t size = strlen(string);
        while (size > 0 && strchr(" \t\r", string[size - 1])) size--;
        text_append(text, string, size);
    } else if (json_is_number(value)) {
        double number = json_number_value(value);
        bool is_exact_in_15 = strtod(strf("%.15g", number).text, NULL) == number;
        text_printf(text, "%.*g", is_exact_in_15 ? 15 : 17, number);
    } else if (json_is_boolean(value)) {
        text_printf(text, json_is_true(value) ? "True" : "False");
    } else if (json_is_array(value)) {
        text_printf(text, "[...]");
    } else {
        text_printf(text, json_object_size(value) ? "{...}" : "{}");
    }
}

static bool store_value(Options *options, const Flag *flag, const char *name, const json_t *value, const char *folder,
                        Error *err) {
    bool several = json_is_array(value), ok = true;
    int64_t count = several ? (int64_t)json_array_size(value) : 1;
    if (count != 1 && !is_list(flag) && flag->kind != REFUSED) return fail(err, "--%s takes one value", name);
    if (is_list(flag)) clear(options, flag, count);
    for (int64_t i = 0; ok && i < count; i++) {
        const json_t *item = several ? json_array_get(value, i) : value;
        bool plain = json_is_string(item) || json_is_number(item) || json_is_boolean(item) || flag->kind == REFUSED;
        Text text = {0};
        if ((flag->kind == TEXT || strcmp(name, "prompt") == 0) && json_is_string(item)) {
            text_printf(&text, "%s", json_string_value(item));
        } else if (flag->kind == TEXT && json_is_object(item)) {
            text = text_view(json_dumps(item, 0));
            plain = true;
        } else {
            append_typed(&text, item);
        }
        ok = plain ? store_text(options, flag, text.data, folder, err) : fail(err, "give a plain value");
        if (!ok) error_prefix(err, "--%s %s", name, text.size ? escaped(text.data).text : "''");
        free(text.data);
    }
    return ok;
}

void flag_withdraw(Options *options, const char *name) {
    restore_default(options, flag_named(name));
    json_object_del(options->given, name);
}

/* The first release refused these, unless the value was empty or None. So such a value still means no flag. */
#define ONCE_REFUSED                                                                                                   \
    "loss_type sigmoid_loss_weight bco_pair_loss_weight rpo_alpha rlhf_type load_best_model_at_end "                   \
    "sequence_parallel_size truncation_strategy loss_scale vit_lr aligner_lr use_rslora modules_to_save "              \
    "nproc_per_node nnodes node_rank master_addr master_port"

static bool means_no_flag(const Flag *flag, const char *name, const json_t *value) {
    const json_t *only = json_array_size(value) == 1 ? json_array_get(value, 0) : value;
    const char *string = json_string_value(only);
    if (!string) return json_is_null(value);
    bool is_none = strcmp(string, "None") == 0;
    if (word_index(ONCE_REFUSED, name) >= 0) return is_none || !string[0];
    bool takes_any_word = flag->kind == WORD || flag->kind == TEXT || flag->kind == OUTPUT || is_list(flag);
    return is_none && only == value && !takes_any_word;
}

bool flag_give(Options *options, const char *name, const json_t *value, const char *folder, Error *err) {
    const Flag *flag = flag_named(name), *native = native_of(flag);
    if (flag->kind == HARMLESS) {
        flag_has_no_effect(options, name);
        return true;
    }
    if (means_no_flag(flag, name, value)) {
        if (flag->size) flag_withdraw(options, flag_name(native).text);
        return true;
    }
    if (!store_value(options, flag, name, value, folder, err)) return false;
    if (flag->size) json_object_set_new(options->given, flag_name(native).text, flag_value(options, native));
    return true;
}

bool flag_given(const Options *options, const char *name) { return json_object_get(options->given, name) != NULL; }

bool flag_imply(Options *options, const char *name, const char *text) {
    Error err;
    return !flag_given(options, name) && store_text(options, flag_named(name), text, NULL, &err);
}

void flag_has_no_effect(Options *options, const char *name) { json_object_set_new(options->unused, name, json_true()); }

/* A path need not be UTF-8, which JSON must be. */
static json_t *json_text(const char *string) {
    json_t *value = string ? json_string(string) : json_null();
    return value ? value : json_string(escaped(string).text);
}

json_t *flag_value(const Options *options, const Flag *flag) {
    const void *field = (const char *)options + flag->offset;
    if (flag->kind == REAL) return json_real(*(const double *)field);
    if (is_string(flag)) return json_text(*(const char *const *)field);
    if (flag->kind == SWITCH) return json_boolean(load_whole(field, flag->size));
    if (flag->kind == CHOICE) return json_string(word_at(flag->allowed, load_whole(field, flag->size)).text);
    if (!is_list(flag)) return json_integer(load_whole(field, flag->size));
    const Strings *strings = field;
    json_t *list = json_array();
    for (int i = 0; i < strings->count; i++) json_array_append_new(list, json_text(strings->items[i]));
    return list;
}

void flag_print(const Options *options, const Flag *flag, Text *appended) {
    json_t *value = flag_value(options, flag);
    Text typed = {0};
    text_printf(&typed, "--%s", flag_name(flag).text);
    for (size_t i = 0; i < (is_list(flag) ? json_array_size(value) : 1); i++) {
        text_printf(&typed, " ");
        append_typed(&typed, is_list(flag) ? json_array_get(value, i) : value);
    }
    text_append_escaped(appended, typed.data, typed.size);
    free(typed.data);
    json_decref(value);
}
