#include "train/output/companions.h"

#include <stdlib.h>

#include "model/families/families.h"
#include "train/flags/flags.h"
#include "train/output/jinja.h"

static const char GENERATION[] = "generation_config.json", JINJA[] = "chat_template.jinja";

bool is_companion_file(const char *name) {
    static const char *const endings[] = {"tokenizer.json",
                                          "tokenizer_config.json",
                                          "tokenizer.model",
                                          "vocab.json",
                                          "merges.txt",
                                          "added_tokens.json",
                                          "special_tokens_map.json",
                                          JINJA,
                                          "chat_template.json",
                                          "processor_config.json",
                                          GENERATION,
                                          ".py"};
    for (int i = 0; i < COUNT_OF(endings); i++)
        if (ends_with(name, endings[i])) return true;
    return false;
}

/* Both take what they are given. */

static void put_bytes(json_t *files, const char *name, Text bytes) {
    json_object_set_new_nocheck(files, name, json_stringn_nocheck(bytes.size ? bytes.data : "", bytes.size));
    free(bytes.data);
}

static void put_json(json_t *files, const char *name, json_t *value) {
    put_bytes(files, name, json_file_text(value));
    json_decref(value);
}

static bool copy_from_model(json_t *files, const char *folder, Error *err) {
    Listing listing;
    bool ok = folder_list(folder, &listing, err);
    for (int i = 0; ok && i < listing.count; i++) {
        const char *name = listing.names[i];
        Path path = path_join(folder, name);
        if (!is_companion_file(name) || !path_exists(path.text) || path_is_folder(path.text)) continue;
        Text content = {0};
        ok = file_read_all(path.text, 1 << 30, &content, err);
        put_bytes(files, name, content);
    }
    listing_free(&listing);
    return ok;
}

/* config.json, and the processor's files. Random weights were trained on no pictures, so they get no new processor. */
static bool put_configs(json_t *files, const Parameters *p, const Options *o, Text *notes, Error *err) {
    Config config = *o->config;
    config.text.tied = p->tied;
    json_t *flags = options_json(o, FLAGS_OF_RESULT), *content;
    Trained trained = {
        .dtype = o->bf16 ? "bfloat16" : "float32", .flags = flags, .image = &o->data.image, .warnings = notes};
    json_t *configs = config_files_for_saving(&config, o->model_name_or_path, trained, err);
    const char *name;
    json_object_foreach(configs, name, content) {
        if (!command_is(o, "init") || folder_has(o->model_name_or_path, name))
            put_json(files, name, json_incref(content));
    }
    if (config.vision.layers) put_json(files, IMAGE_FLAGS_FILE, options_image_flags(o));
    json_decref(flags);
    json_decref(configs);
    return configs != NULL;
}

/* ms-swift reads this file too, and finds an adapter's model by it. */
static void put_prompt_flags(json_t *files, const ModelFiles *model, const Options *o) {
    json_t *flags = options_prompt_flags(o);
    if (has_adapters(&model->parameters)) json_object_set_new(flags, "model", json_string(model->base_model));
    put_json(files, PROMPT_FLAGS_FILE, flags);
}

/* Stop tokens */

/* What transformers makes of config.json where a model has no such file. A vision model has these keys further in. */
static json_t *default_generation(json_t *config) {
    static const char *const keys[] = {"bos_token_id", "eos_token_id", "pad_token_id"};
    json_t *generation = json_object(), *section;
    for (int i = 0; i < COUNT_OF(keys); i++) {
        const char *name;
        json_t *value = json_member(config, keys[i]);
        json_object_foreach(config, name, section) value = value ? value : json_member(section, keys[i]);
        if (value) json_object_set_new(generation, keys[i], json_deep_copy(value));
    }
    return generation;
}

/* False if it was there. */
static bool add_token(json_t *ids, int32_t id) {
    for (size_t i = 0; i < json_array_size(ids); i++)
        if (json_integer_value(json_array_get(ids, i)) == id) return false;
    json_array_append_new(ids, json_integer(id));
    return true;
}

static bool put_stop_tokens(ModelFiles *model, const Options *o, const Tokenizer *tokenizer, Error *err) {
    static const char FOR_ADAPTER[] = ". peft does not read that file: give it to generate(), or merge the adapter";
    bool saves_adapter = has_adapters(&model->parameters) && !command_is(o, "merge");
    json_t *files = model->companions;
    json_t *generation = json_member(files, GENERATION)
                             ? json_read_object(path_join(o->model_name_or_path, GENERATION).text, err)
                             : default_generation(json_member(o->config->files, "config.json"));
    if (!generation) return false;
    json_t *given = json_member(generation, "eos_token_id");
    json_t *ids = json_is_array(given) ? json_incref(given) : json_pack("[O*]", given);
    const char *const *tokens = o->data.chat->stop_tokens;
    bool added = false;
    for (int i = 0; i < MAX_STOP_TOKENS && tokens[i]; i++) {
        int32_t id = tokenizer_added_id(tokenizer, tokens[i]);
        if (id < 0 || !add_token(ids, id)) continue;
        added = true;
        if (i == 0)
            text_printf(&model->companion_notes,
                        "Stopping: answers end with %s, which the result's %s adds to the model's end tokens%s\n",
                        tokens[i], GENERATION, saves_adapter ? FOR_ADAPTER : "");
    }
    json_object_set_new(generation, "eos_token_id", ids);
    json_object_del(generation, "_from_model_config"); /* with it, transformers may make the file anew */
    if (added) put_json(files, GENERATION, json_incref(generation));
    json_decref(generation);
    return true;
}

/* The chat template */

/* In the text itself, since a tokenizer's config may hold a number that no JSON library of C keeps whole. */
static void replace_template_in(json_t *files, const char *name, const json_t *jinja) {
    static const char key[] = "\"chat_template\"";
    const char *bytes = json_member_string(files, name, ""), *value = strstr(bytes, key);
    if (!value) return;
    value += strlen(key);
    value += strspn(value, " \t\r\n:");
    json_error_t end;
    json_t *old = json_loads(value, JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &end);
    char *quoted = json_dumps(jinja, JSON_ENCODE_ANY);
    if (old && quoted) {
        Text amended = {0};
        text_printf(&amended, "%.*s%s%s", (int)(value - bytes), bytes, quoted, value + end.position);
        put_bytes(files, name, amended);
    }
    free(quoted);
    json_decref(old);
}

/* The model's own is kept where it writes the same, since it may know more than training used. */
static bool writes_the_same(const Options *o, const char *jinja) {
    if (!jinja || jinja_is_ours(jinja) || o->data.system || !o->config->choose_template) return false;
    TemplateChoice choice = o->config->choose_template(o->config, (TemplateClues){.name = "", .jinja = jinja});
    return choice.by_jinja && choice.chat == o->data.chat;
}

static bool put_chat_template(json_t *files, const Options *o, const Tokenizer *tokenizer, Text *notes, Error *err) {
    static const char *const older_places[] = {"tokenizer_config.json", "chat_template.json", "processor_config.json"};
    Text own = {0}, ours = {0};
    bool ok = template_read_jinja(o, &own, err);
    if (ok && !writes_the_same(o, own.data)) {
        jinja_write(&o->data, tokenizer, o->config->image_tag, own.data, &ours);
        if (own.size && strcmp(own.data, ours.data) != 0)
            text_printf(notes, "Serving: the result's %s writes what is trained here, in place of the model's own\n",
                        JINJA);
        put_bytes(files, JINJA, ours);
        for (int i = 0; i < COUNT_OF(older_places); i++)
            replace_template_in(files, older_places[i], json_member(files, JINJA));
    }
    free(own.data);
    return ok;
}

/* An adapter of another trainer may not say what it was trained with. */
static bool knows_template(const Options *o) {
    return !command_is(o, "merge") || flag_given(o, "template") || flag_given(o, "conv_style") ||
           folder_has(o->adapters, PROMPT_FLAGS_FILE);
}

bool companions_make(ModelFiles *model, const Options *o, const Tokenizer *tokenizer, Error *err) {
    json_t *files = json_object();
    Text *notes = &model->companion_notes;
    model->companions = files;
    if (!copy_from_model(files, o->model_name_or_path, err) || !put_configs(files, &model->parameters, o, notes, err))
        return false;
    if (!command_is(o, "init")) put_prompt_flags(files, model, o);
    if (!tokenizer) return true;
    return put_stop_tokens(model, o, tokenizer, err) &&
           (!knows_template(o) || put_chat_template(files, o, tokenizer, notes, err));
}

/* Beside an adapter, a config.json would pass for a whole model's. */
bool companions_write(const ModelFiles *model, const char *folder, bool of_adapter, Error *err) {
    const char *name;
    json_t *content;
    json_object_foreach(model->companions, name, content) {
        if (of_adapter && strcmp(name, "config.json") == 0) continue;
        Path path = path_join(folder, name);
        if (!file_write_all(path.text, json_string_value(content), (int64_t)json_string_length(content), err))
            return false;
    }
    return true;
}
