/* The flags that change a sample's text and labels: from what was typed to what data/ follows. */
#include <stdlib.h>

#include "base/file.h"
#include "train/flags/flags.h"

enum { SYSTEM_FILE_LIMIT = 16 << 20 };

static bool settle_columns(Options *o, Error *err) {
    if (!o->columns || !o->columns[0]) return true;
    int line;
    json_t *columns = json_parse_settings(o->columns, strlen(o->columns), 0, &line, err), *new_name;
    o->data.columns = columns;
    const char *old_name;
    bool ok = json_is_object(columns);
    json_object_foreach(columns, old_name, new_name) {
        if (!json_is_string(new_name)) ok = false;
    }
    return ok ||
           fail(err, "--columns %s: give a JSON object of names, as '{\"old\": \"new\"}'", escaped(o->columns).text);
}

static void make_newlines(Text *text, const char *mark) {
    char *to = text->data;
    for (const char *from = text->data; *from; to++) {
        bool is_mark = starts_with(from, mark);
        *to = is_mark ? '\n' : *from;
        from += is_mark ? strlen(mark) : 1;
    }
    *to = '\0';
}

/* A file is read as Python reads text, with a newline for any system's end of a line. */
static bool read_system(const char *value, Text *text, Error *err) {
    if (ends_with(value, ".txt")) {
        if (!file_read_text(value, SYSTEM_FILE_LIMIT, text, err)) return fail_within(err, "--system");
        make_newlines(text, "\r\n");
        make_newlines(text, "\r");
        return true;
    }
    if (strchr(value, '.') && path_exists(value) && !path_is_folder(value))
        return fail(err, "--system %s names a file, but only one whose name ends in .txt is read; rename it",
                    escaped(value).text);
    text_append_string(text, value);
    make_newlines(text, "\\n");
    return true;
}

static bool settle_system(Options *o, Error *err) {
    if (!o->system) return true;
    Text text = {0};
    text_extend(&text, 0);
    bool ok = read_system(o->system, &text, err);
    o->data.system = options_own(o, text.data);
    if (!ok) return false;
    json_t *as_utf8 = json_string(text.data);
    ok = as_utf8 != NULL;
    json_decref(as_utf8);
    return ok || fail(err, "--system %s: the text is not UTF-8; save it as that", escaped(o->system).text);
}

static void settle_labels(Options *o) {
    if (starts_with(o->loss_scale, "last_round")) o->data.labelling = LABEL_LAST_ROUND;
    /* A question ends where the labels would start. */
    if (starts_with(o->loss_scale, "all") && !command_is(o, "generate")) o->data.labelling = LABEL_ALL;
    o->data.ignore_empty_think = ends_with(o->loss_scale, "ignore_empty_think");
}

/* InternVL's rules have none of these. The first release accepted the values that are dropped here, to no effect. */
static bool check_for_conv_style(Options *o, Error *err) {
    bool has_system = o->system && o->system[0];
    bool scales_loss = strcmp(o->loss_scale, o->rlhf_type == RLHF_NONE ? "default" : "last_round") != 0;
    if (has_system || scales_loss)
        return fail(err,
                    "--%s needs ms-swift's rules, but the template is InternVL's own, because %s; "
                    "leave it out, or start a run with --template and no --conv_style",
                    has_system ? "system" : "loss_scale", o->why_template.text);
    const char *names = "template system model_name model_author";
    for (Str name; next_word(&names, &name);) {
        const json_t *value = json_object_get(o->given, name.text);
        if (json_is_string(value) || json_array_size(value) > 0) flag_has_no_effect(o, name.text);
        flag_give(o, name.text, json_null(), NULL, err);
    }
    return true;
}

static bool check_names(const char *flag, Strings names, Error *err) {
    return names.count <= 2 ||
           fail(err, "--%s takes a Chinese name and an English one, or one for both; quote a name with spaces", flag);
}

bool prompt_settle(Options *o, Error *err) {
    if (o->conv_style && !check_for_conv_style(o, err)) return false;
    settle_labels(o);
    return check_names("model_name", o->data.model_name, err) &&
           check_names("model_author", o->data.model_author, err) && settle_columns(o, err) && settle_system(o, err);
}
