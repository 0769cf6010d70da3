/* Which template a command uses, and why. docs/templates.md lists the reasons in the order that they are tried here. */
#include <stdlib.h>

#include "base/file.h"
#include "base/number.h"
#include "train/flags/flags.h"
#include "train/output/folder.h"

enum { JINJA_LIMIT = 16 << 20 };

static ChatRules rules_of(const Options *o) { return o->conv_style ? RULES_INTERNVL : RULES_SWIFT; }

static bool is_candidate(const Options *o, const ChatFormat *chat) {
    const char *name = o->conv_style ? o->conv_style : o->template;
    return chat && chat->rules == rules_of(o) && (!name || word_index(chat->name, name) >= 0);
}

static const ChatFormat *first_candidate(const Options *o) {
    for (int i = 0; i < MAX_TEMPLATES; i++)
        if (is_candidate(o, o->config->templates[i])) return o->config->templates[i];
    return NULL;
}

static Str template_names(const Config *config, ChatRules rules) {
    Str names = {""};
    for (int i = 0; i < MAX_TEMPLATES; i++) {
        const ChatFormat *chat = config->templates[i];
        if (chat && chat->rules == rules && word_index(names.text, chat->name) < 0)
            names = strf("%s%s%s", names.text, names.text[0] ? " " : "", chat->name);
    }
    return names;
}

/* *json is NULL if the folder has no such file. */
static bool read_optional(const char *folder, const char *name, json_t **json, Error *err) {
    Path path = path_join(folder, name);
    bool exists = path_exists(path.text);
    *json = exists ? json_read_object(path.text, err) : NULL;
    return *json || !exists;
}

/* The choice */

/* The first release had only InternVL's rules, and took --template as another spelling of --conv_style. */
static void keep_conv_style_of_run(Options *o) {
    json_t *identity = command_is(o, "train plan data") ? identity_to_resume(o) : NULL;
    const char *style = json_member_string(identity, "conv_style", NULL);
    if (style && (!o->template || word_index(style, o->template) >= 0)) {
        flag_imply(o, "conv_style", style);
        o->why_template = strf("this run began with it, and so keeps its tokens and batches");
    }
    json_decref(identity);
}

json_t *options_prompt_flags(const Options *o) {
    return json_pack("{ss* ss* ss* ss}", "template", o->template, "conv_style", o->conv_style, "system", o->data.system,
                     "loss_scale", o->loss_scale);
}

/* The first release saved no such file. Its run's record has the style: in a checkpoint, or beside a result. */
static bool take_style_of_first_release(Options *o, const char *folder) {
    bool is_merged = ends_with(path_join(folder, "").text, "merged/");
    const char *records[] = {POSITION, is_merged ? "../run.json" : "run.json"};
    for (int i = 0; i < COUNT_OF(records) && !o->conv_style && !o->template; i++) {
        Error absent;
        Path path = path_join(folder, records[i]);
        json_t *record = json_read_object(path.text, &absent);
        if (flag_imply(o, "conv_style", json_member_string(json_member(record, "identity"), "conv_style", "")))
            o->why_template = strf("%s shows that it was trained so", escaped(path.text).text);
        json_decref(record);
    }
    return o->conv_style != NULL;
}

/* A command that uses a model prompts it as it was trained. A new run takes only the name of an ms-swift template. */
static bool take_saved_flags(Options *o, const char *folder, bool *found, Error *err) {
    bool as_trained = command_is(o, "eval generate merge");
    json_t *saved;
    if (!read_optional(folder, PROMPT_FLAGS_FILE, &saved, err)) return false;
    *found = saved || (as_trained && take_style_of_first_release(o, folder));
    if (saved && !o->template && !o->conv_style) {
        if (!flag_imply(o, "template", json_member_string(saved, "template", "")) && as_trained)
            flag_imply(o, "conv_style", json_member_string(saved, "conv_style", ""));
        o->why_template = strf("%s names it", escaped(path_join(folder, PROMPT_FLAGS_FILE).text).text);
    }
    if (as_trained && !o->conv_style) {
        const char *system = json_member_string(saved, "system", NULL);
        if (system) o->data.system = options_own(o, format_string("%s", system));
        flag_imply(o, "loss_scale", json_member_string(saved, "loss_scale", ""));
    }
    json_decref(saved);
    return true;
}

/* tokenizer_config.json may hold a list of named ones. */
bool template_read_jinja(const Options *o, Text *jinja, Error *err) {
    const char *folder = o->model_name_or_path;
    Path path = path_join(folder, "chat_template.jinja");
    if (path_exists(path.text)) return file_read_text(path.text, JINJA_LIMIT, jinja, err);
    json_t *config;
    if (!read_optional(folder, "tokenizer_config.json", &config, err)) return false;
    const json_t *given = json_member(config, "chat_template");
    if (json_is_string(given)) text_append_string(jinja, json_string_value(given));
    for (size_t i = 0; i < json_array_size(given); i++)
        if (strcmp(json_member_string(json_array_get(given, i), "name", ""), "default") == 0)
            text_append_string(jinja, json_member_string(json_array_get(given, i), "template", ""));
    json_decref(config);
    return true;
}

static bool ask_family(Options *o, Error *err) {
    Text jinja = {0};
    Path name = path_join("", o->model_name);
    bool ok = template_read_jinja(o, &jinja, err);
    while (ends_with(name.text, "/")) name.text[strlen(name.text) - 1] = '\0';
    TemplateClues clues = {.name = basename(name.text), .jinja = jinja.size ? jinja.data : NULL};
    TemplateChoice choice = o->config->choose_template(o->config, clues);
    if (choice.chat) o->template = choice.chat->name;
    o->why_template = strf("%s", choice.why);
    free(jinja.data);
    return ok;
}

/* It may leave both names NULL, for options_for_tokenizer() to choose or to refuse. */
static bool choose(Options *o, Error *err) {
    o->why_template = strf("--%s names it", o->conv_style ? "conv_style" : "template");
    bool as_internvl = o->config->trains_by_flags && !o->from_swift && !o->template;
    if (!o->conv_style && !as_internvl) keep_conv_style_of_run(o);
    bool is_named = o->conv_style || o->template;
    if (command_is(o, "eval generate merge") || (!is_named && !as_internvl)) {
        bool found = false;
        if (o->adapters && !take_saved_flags(o, o->adapters, &found, err)) return false;
        if (!found && !take_saved_flags(o, o->model_name_or_path, &found, err)) return false;
    }
    if (o->conv_style || o->template) return true;
    if (as_internvl) {
        o->conv_style = o->config->templates[0]->name;
        o->why_template = strf("--model_name_or_path names an InternVL model");
        return true;
    }
    o->why_template = strf("the tokenizer has its tokens");
    return !o->config->choose_template || ask_family(o, err);
}

static bool refuse_name(const Options *o, Error *err) {
    Str offered = template_names(o->config, rules_of(o));
    if (o->conv_style && !offered.text[0])
        return fail(err, "--conv_style %s: this model cannot take that; leave it out, or give --template",
                    escaped(o->conv_style).text);
    if (o->conv_style)
        return fail(err, "--conv_style %s: not supported; give one of: %s", escaped(o->conv_style).text, offered.text);
    return fail(err, "the template %s, chosen because %s, is not supported for this model; give --template, one of: %s",
                escaped(o->template).text, o->why_template.text, offered.text);
}

static void use_name_of(Options *o, const ChatFormat *chat) {
    if (chat->rules == RULES_INTERNVL) {
        o->conv_style = chat->name;
        o->template = NULL;
    } else {
        o->template = chat->name;
    }
}

bool asks_for_swift_rules(const Options *o) { return !o->conv_style && (o->from_swift || flag_given(o, "template")); }

/* All of a model's templates write tools alike. */
static bool check_agent_template(const Options *o, const ChatFormat *chat, Error *err) {
    const char *given = o->agent_template, *own = chat->tools ? chat->tools->name : "hermes";
    return !given || !given[0] || strcmp(given, "None") == 0 || word_index(own, given) >= 0 ||
           fail(err, "--agent_template %s: not supported for this model; give %s, or leave it out", escaped(given).text,
                own);
}

bool template_settle(Options *o, Error *err) {
    if (!choose(o, err)) return false;
    const ChatFormat *chat = first_candidate(o);
    if (!chat) return refuse_name(o, err);
    if (o->conv_style && o->template && word_index(o->conv_style, o->template) < 0) flag_has_no_effect(o, "template");
    if (o->conv_style || o->template) use_name_of(o, chat);
    if (asks_for_swift_rules(o)) flag_imply(o, "truncation_strategy", "delete");
    return check_agent_template(o, chat, err);
}

bool template_tiles_by_processor(const Options *o) { return first_candidate(o)->tiles_by_processor; }

/* With the tokenizer */

static bool lacks_slot(const ChatFormat *chat, const Tokenizer *tokenizer) {
    return chat->image_token && template_image_token(chat, tokenizer) < 0;
}

/* The first candidate whose needs are met. It gives way to the next if the tokenizer lacks its token for pictures. */
bool options_for_tokenizer(Options *o, const Tokenizer *tokenizer, Error *err) {
    Str offered = template_names(o->config, RULES_SWIFT), lacked = {""};
    if (o->config->needs_tokenizer_json && !folder_has(o->model_name_or_path, "tokenizer.json"))
        return fail(err, "%s has no tokenizer.json, which alone says how this model splits text; copy it there",
                    escaped(o->model_name_or_path).text);
    if (!o->conv_style && !o->template && o->config->choose_template)
        return fail(err, "%s: no template can be chosen for this model, because %s; give --template, one of: %s",
                    escaped(o->model_name).text, o->why_template.text, offered.text);
    const ChatFormat *chosen = NULL;
    for (int i = 0; i < MAX_TEMPLATES; i++) {
        const ChatFormat *chat = o->config->templates[i];
        if (!is_candidate(o, chat)) continue;
        const char *token = template_lacked_token(chat, tokenizer);
        if (token)
            lacked = strf("%s%s%s for the template %s", lacked.text, lacked.text[0] ? ", and " : "", token, chat->name);
        else if (!chosen || lacks_slot(chosen, tokenizer))
            chosen = chat;
    }
    if (!chosen)
        return fail(err, "%s: the tokenizer lacks %s; use a model whose tokenizer has one of these templates: %s",
                    o->model_name_or_path, lacked.text, offered.text);
    use_name_of(o, chosen);
    o->data.chat = chosen;
    if (chosen->empty_thinking && !o->disable_ignore_empty_think) o->data.ignore_empty_think = true;
    if (!chosen->image_token && !o->config->family) o->data.image.tile_tokens = 0; /* the tower was only assumed */
    return true;
}

Str options_describe_template(const Options *o) {
    return strf("%s by %s rules, because %s", o->data.chat->name, o->conv_style ? "InternVL's" : "ms-swift's",
                o->why_template.text);
}
