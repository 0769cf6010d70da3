/* Finds a scenario's file, reads it, and opens the model and the data that it names. */
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "tools/repro/repro.h"
#include "train/flags/flags.h"
#include "train/output/companions.h"
#include "train/output/save.h"

const char *const OUTCOME_NAMES[OUTCOMES] = {"finish", "stall", "wrong-pairing", "cut-image", "frozen-loader"};

/* From the program's folder: once installed, and in a build folder. Failing those, from the working directory. */
static Path list_bundled(Listing *listing) {
    static const char *const roots[] = {"../share/lockstep", "..", "../.."};
    Path program = {""}, folder = {"configs/hangs"};
    bool known = readlink("/proc/self/exe", program.text, sizeof program.text - 1) > 0;
    for (int i = COUNT_OF(roots) - 1; known && i >= 0; i--) {
        Path real, tried = path_join(path_parent(program.text).text, strf("%s/configs/hangs", roots[i]).text);
        if (realpath(tried.text, real.text)) folder = real;
    }
    Error err;
    if (!folder_list(folder.text, listing, &err)) *listing = (Listing){0};
    return folder;
}

void scenarios_list(Text *text) {
    Listing files;
    Path folder = list_bundled(&files);
    for (int i = 0; i < files.count; i++) {
        Error err;
        if (!ends_with(files.names[i], ".json")) continue;
        json_t *json = json_read_object(path_join(folder.text, files.names[i]).text, &err);
        text_printf(text, "\n  %-18.*s %s", (int)(strlen(files.names[i]) - strlen(".json")), files.names[i],
                    json_member_string(json, "name", ""));
        json_decref(json);
    }
    if (!files.count) text_printf(text, "\n  none, since configs/hangs is missing; `make install` copies it");
    listing_free(&files);
}

bool scenario_find(const char *name, Path *path, Error *err) {
    *path = path_join("", name);
    if (ends_with(name, ".json")) return true;
    Listing files;
    Path folder = list_bundled(&files);
    int found = 0;
    for (int i = 0; i < files.count; i++)
        if (ends_with(files.names[i], ".json") && strncasecmp(files.names[i], name, strlen(name)) == 0) {
            *path = path_join(folder.text, files.names[i]);
            found++;
        }
    listing_free(&files);
    if (found == 1) return true;
    Text list = {0};
    scenarios_list(&list);
    error_set(err, "'%s' does not name one scenario; give a .json file, or one of these:%s", escaped(name).text,
              list.data);
    free(list.data);
    return false;
}

static bool choose(const char *key, const char *word, const char *choices, int *index, Error *err) {
    *index = word_index(choices, word);
    return *index >= 0 || fail(err, "\"%s\" is \"%s\"; write one of: %s", key, escaped(word).text, choices);
}

static bool read_members(Scenario *s, json_t **changes, Error *err) {
    const char *outcome = "finish", *experts = "used", *batches = "own", *about;
    json_t *controls = NULL, *fault = NULL;
    json_error_t why;
    s->nodes = 1;
    s->peer.bucket_size = 500000000; /* DeepSpeed's default */
    if (json_unpack_ex(s->json, &why, JSON_STRICT, "{ss s?s s?s si s?i so s?o s?o s?o s?{s?s s?s s?b s?I}}", "name",
                       &s->name, "about", &about, "outcome", &outcome, "ranks", &s->ranks, "nodes", &s->nodes, "flags",
                       &s->flags, "fault", &fault, "random_weights", changes, "controls", &controls, "peer", "experts",
                       &experts, "batches", &batches, "dummy_image", &s->peer.dummy_image, "bucket_size",
                       &s->peer.bucket_size) != 0)
        return fail(err, "%s; docs/repro.md lists a scenario's members", escaped(why.text).text);
    s->fault = json_string_value(fault);
    if (s->ranks < 1 || s->ranks > 1024) return fail(err, "\"ranks\" is %d; give 1 to 1024", s->ranks);
    if (s->nodes < 1 || s->ranks % s->nodes) return fail(err, "\"nodes\" is %d; give a divisor of \"ranks\"", s->nodes);
    if (!json_is_object(s->flags) || (*changes && !json_is_object(*changes) && !json_is_null(*changes)))
        return fail(err, "\"flags\" and \"random_weights\" must be objects");
    bool listed = !controls || json_is_array(controls);
    for (size_t i = 0; i < json_array_size(controls); i++)
        if (!json_is_object(json_array_get(controls, i))) listed = false;
    if (!listed) return fail(err, "\"controls\" must be a list of objects");
    if (fault && !s->fault && !json_is_null(fault)) return fail(err, "\"fault\" must be a string, as for --fault");
    return choose("outcome", outcome, "finish stall wrong-pairing cut-image frozen-loader", (int *)&s->expected, err) &&
           choose("experts", experts, "used all block", (int *)&s->peer.experts, err) &&
           choose("batches", batches, "own same padded", (int *)&s->peer.batches, err);
}

static void look_beside(const char *folder, json_t *value) {
    for (size_t i = 0; i < json_array_size(value); i++) look_beside(folder, json_array_get(value, i));
    if (!json_is_string(value)) return;
    Path beside = path_join(folder, json_string_value(value));
    if (path_exists(beside.text)) json_string_set_nocheck(value, beside.text);
}

static bool parse_flags(Scenario *s, Error *err) {
    Options *o = &s->options;
    if (!options_from_json(o, "train", s->flags, err) || !options_for_ranks(o, s->ranks, err)) return false;
    s->packs = (int)options_packs_per_step(o);
    if (o->data.use_packed_ds) o->per_device_train_batch_size = 1;
    o->gradient_accumulation_steps = s->packs;
    o->expert_parallel_size = 1; /* this process stands for every rank */
    o->sequence_parallel_size = 1;
    o->packs_per_gather = 1;
    o->ranks_per_node = 0;
    return true;
}

static bool read_flags(Scenario *s, const char *folder, Error *err) {
    const char *inputs = "model_name_or_path model adapters meta_path dataset eval_meta_path val_dataset deepspeed";
    for (Str name; next_word(&inputs, &name);) look_beside(folder, json_member(s->flags, name.text));
    json_object_update_new(s->flags, json_pack("{ss ss ss si}", "device", "cpu", "index_cache", "none", "save_strategy",
                                               "no", "logging_steps", 1));
    return parse_flags(s, err);
}

/* The model's config is read with the flags, so another model means parsing them again. */
static bool use_model(Scenario *s, const char *folder, Error *err) {
    const char *flag = json_member(s->flags, "model") ? "model" : "model_name_or_path";
    json_object_set_new(s->flags, flag, json_string_nocheck(folder));
    options_free(&s->options);
    return parse_flags(s, err);
}

/* As `lockstep init` does, from a copy of the model's folder in which the config has been changed. */
static bool make_random_model(Scenario *s, json_t *changes, Error *err) {
    Path source, copy = path_join(s->scratch.text, "config");
    Listing files = {0};
    json_t *config = json_read_object(path_join(s->options.model_name_or_path, "config.json").text, err);
    bool ok = config && realpath(s->options.model_name_or_path, source.text) && folder_list(source.text, &files, err) &&
              json_object_update_recursive(config, changes) == 0 && folder_create(copy.text, err) &&
              json_write(path_join(copy.text, "config.json").text, config, err);
    for (int i = 0; ok && i < files.count; i++)
        ok = !is_companion_file(files.names[i]) ||
             symlink(path_join(source.text, files.names[i]).text, path_join(copy.text, files.names[i]).text) == 0 ||
             fail(err, "cannot make a link in %s; set TMPDIR to another folder", copy.text);
    listing_free(&files);
    json_decref(config);
    ModelFiles model = {0};
    Path made = path_join(s->scratch.text, "model");
    ok = ok && use_model(s, copy.text, err) && model_files_open(&model, &s->options, 0, err) &&
         companions_make(&model, &s->options, NULL, err) && export_model(&model, &s->options, made.text, err);
    model_files_close(&model);
    return ok && use_model(s, made.text, err);
}

/* The file's groups may not divide these ranks, and the peer has none. */
static void replace_ranks(json_t *scenario, int ranks) {
    json_object_set_new(scenario, "ranks", json_integer(ranks));
    json_object_del(json_member(scenario, "flags"), "expert_parallel_size");
    json_object_del(json_member(scenario, "flags"), "sequence_parallel_size");
}

bool scenario_open(Scenario *s, const char *path, json_t *control, int ranks, Error *err) {
    *s = (Scenario){.json = json_read_object(path, err)};
    if (!s->json) return false;
    if (control) {
        json_object_del(s->json, "outcome");
        json_object_update_recursive(s->json, control);
    }
    if (control || ranks) json_object_del(s->json, "nodes"); /* only the contrast has any */
    if (ranks) replace_ranks(s->json, ranks);
    json_t *changes = NULL;
    if (!read_members(s, &changes, err) || !read_flags(s, path_parent(path).text, err))
        return fail_within(err, "%s", escaped(path).text);
    Path scratch = path_join(getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp", "lockstep-repro-XXXXXX");
    if (!mkdtemp(scratch.text)) return fail(err, "cannot make %s; set TMPDIR to a writable folder", scratch.text);
    s->scratch = scratch;
    return (!json_is_object(changes) || make_random_model(s, changes, err)) &&
           job_open(&s->job, &s->options, (World){0, 1}, true, err);
}

/* The schedule is that of all the ranks, and the job then takes its packs one at a time. */
bool scenario_index(Scenario *s, bool uncut, Error *err) {
    Options *o = &s->options;
    if (uncut) {
        o->data.max_seq_length = INT32_MAX;
        o->data.use_packed_ds = false;
    }
    o->gradient_accumulation_steps = (int64_t)s->packs * s->ranks;
    bool ok = job_open_data(&s->job, err);
    o->gradient_accumulation_steps = 1;
    return ok;
}

static void remove_scratch(const Scenario *s) {
    Error err;
    if (s->scratch.text[0] && !path_remove(s->scratch.text, &err)) error_report(&err, 0);
}

void scenario_before_stalling(Scenario *s) {
    if (!s->live) return;
    if (s->live->rank == 0 && s->findings.size) {
        fputs(s->findings.data, stdout);
        fflush(stdout);
    }
    s->findings.size = 0;
    remove_scratch(s);
}

void scenario_close(Scenario *s) {
    job_close(&s->job);
    options_free(&s->options);
    remove_scratch(s);
    json_decref(s->json);
    free(s->findings.data);
}
