#include "train/output/checkpoint.h"

#include <stdlib.h>
#include <sys/resource.h>

#include "base/console.h"
#include "base/hash.h"
#include "base/path.h"
#include "dist/agree.h"
#include "model/files/check.h"
#include "train/fast_kernels.h"
#include "train/output/data_check.h"
#include "train/output/folder.h"
#include "train/output/manifest.h"
#include "train/output/ownership.h"
#include "train/output/save.h"
#include "train/reference.h"

static const char MODEL_KEY[] = "the input model";
static const char *const state_stems[] = {
    [FIELD_WEIGHTS] = "master", [FIELD_MOMENT1] = "moment1", [FIELD_MOMENT2] = "moment2"};

/* What the config says of the arithmetic that the tensors' shapes do not. */
static Str describe_config(const Config *c) {
    const TextConfig *t = &c->text;
    return strf("%ld and %ld heads, %ld experts a token, normalised %d, balance %g, RoPE %g, epsilon %g and %g",
                t->attention.heads, c->vision.attention.heads, t->moe.top_k, t->moe.normalize_top_k,
                t->moe.aux_loss_coef, t->rope.theta, t->epsilon, c->vision.epsilon);
}

/* The same for what the first release lacked. The sentence above is in its checkpoints, and cannot grow. */
static Str describe_rope_and_padding(const TextConfig *t) {
    return strf("factor %g, low %g and high %g over %ld positions; pad token %ld", t->rope.factor,
                t->rope.low_freq_factor, t->rope.high_freq_factor, t->rope.original_positions, t->pad_token);
}

bool configs_compute_alike(const Config *a, const Config *b) {
    return strcmp(describe_config(a).text, describe_config(b).text) == 0 &&
           strcmp(describe_rope_and_padding(&a->text).text, describe_rope_and_padding(&b->text).text) == 0;
}

json_t *run_identity(const Job *job) {
    const Options *o = job->options;
    json_t *identity = options_json(o, FLAGS_OF_RESULT);
    json_int_t batch =
        options_data_ranks(o, job->world.ranks) * o->per_device_train_batch_size * o->gradient_accumulation_steps;
    json_object_update_new(identity, json_pack("{sI ss ss}", "the global batch", batch, "the config",
                                               describe_config(o->config).text, MODEL_KEY, hex(job->fingerprint).text));
    json_object_update_new(identity, data_identity(job->corpus.train.dataset));
    json_object_set_new(identity, "the RoPE scaling and padding",
                        json_string(describe_rope_and_padding(&o->config->text).text));
    if (o->data.system)
        json_object_set_new(identity, "the system text", json_string(hex(hash_string(0, o->data.system)).text));
    return identity;
}

/* What the automatic choices were made for. */
static json_t *layout_of(const Job *job) {
    const Options *o = job->options;
    Str groups = o->sequence_parallel_size > 1 ? strf(" in groups of %ld", o->sequence_parallel_size) : (Str){""};
    return json_string(
        strf("%s, %d ranks%s, batch %ld, accumulation %ld, stage %ld, experts over %ld, offload %d, limit %ld",
             job->backend->on_gpu ? "cuda" : "cpu", job->world.ranks, groups.text, o->per_device_train_batch_size,
             o->gradient_accumulation_steps, o->zero_stage, o->expert_parallel_size, o->offload, o->memory_limit)
            .text);
}

/* Saving */

static FileSet files_of(const Job *job, const char *folder, bool with_state) {
    FileSet set = {.folder = folder, .model = &job->files, .options = job->options};
    if (has_adapters(&job->files.parameters))
        file_set_add_adapter(&set);
    else
        file_set_add_model(&set);
    /* In fp32 the model's own files are the masters. */
    Field first = job->options->bf16 ? FIELD_WEIGHTS : FIELD_MOMENT1;
    for (Field field = first; with_state && field <= FIELD_MOMENT2; field++)
        file_set_add_trained(&set, strf("state/%s.safetensors", state_stems[field]).text, field, false);
    return set;
}

static int64_t saved_bytes(const Job *job, bool with_state) {
    FileSet set = files_of(job, "", with_state);
    int64_t bytes = file_set_bytes(&set);
    file_set_free(&set);
    return bytes;
}

void warn_if_saves_will_not_fit(const Job *job, int64_t interval) {
    const Options *o = job->options;
    int64_t steps_left = max64(job->total_steps - job->position.steps, 0);
    int64_t count = interval ? ceil_div(steps_left, interval) : 0;
    int64_t least_kept = o->metric_for_best_model ? 2 : 1; /* the newest, and the best */
    if (o->save_total_limit) count = min64(count, max64(o->save_total_limit, least_kept) + 1);
    double needed = (double)count * (double)saved_bytes(job, !o->save_only_model) + (double)saved_bytes(job, false);
    double free_bytes = (double)folder_free_bytes(job->folder);
    if (needed > free_bytes)
        console_note("lockstep: the saves will not fit: %ld checkpoints and the result need %s, and %s has %s free. "
                     "Make room, or lower --save_total_limit\n",
                     count, human_bytes(needed).text, path_shown(job->folder).text, human_bytes(free_bytes).text);
}

bool check_file_size_limit(const Job *job, Error *err) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return true;
    FileSet set = files_of(job, "", job->options->save_strategy != EVERY_NEVER);
    int64_t largest = file_set_largest(&set);
    file_set_free(&set);
    json_t *content;
    const char *name;
    json_object_foreach(job->files.companions, name, content) largest =
        max64(largest, (int64_t)json_string_length(content));
    return (rlim_t)largest <= limit.rlim_cur ||
           fail(err, "a save writes a file of %s, and the limit on file size is %s; raise it with `ulimit -f`",
                human_bytes((double)largest).text, human_bytes((double)limit.rlim_cur).text);
}

static bool write_manifest(const char *folder, const Text *from_ranks, int ranks, Error *err) {
    Text lines = {0};
    Listing listing;
    bool ok = folder_list(folder, &listing, err) && manifest_add(&lines, folder, POSITION, err) &&
              manifest_add(&lines, folder, INVENTORY, err) &&
              (!folder_has(folder, REFERENCE_SCORES) || manifest_add(&lines, folder, REFERENCE_SCORES, err));
    for (int i = 0; ok && i < listing.count; i++)
        if (!ends_with(listing.names[i], ".safetensors") && strcmp(listing.names[i], "state") != 0)
            ok = manifest_add(&lines, folder, listing.names[i], err);
    for (int rank = 0; rank < ranks; rank++) text_append(&lines, from_ranks[rank].data, from_ranks[rank].size);
    ok = ok && manifest_write(&lines, folder, err);
    listing_free(&listing);
    free(lines.data);
    return ok;
}

/* The sum is a string, so that it keeps every bit. */
static json_t *preference_state(const Job *job) {
    RunningMean rewards = job->position.rewards;
    return json_pack("{ss ss sI}", "reference", hex(job->reference.fingerprint).text, "reward_sum",
                     strf("%.17g", rewards.sum).text, "reward_steps", (json_int_t)rewards.count);
}

static bool write_position(const Job *job, const char *folder, SaveCause cause, Error *err) {
    json_t *choices = json_object(), *state = json_object();
    json_object_set_new(choices, "layout", layout_of(job));
    json_object_set_new(choices, "recompute_layers", json_integer(job->settings.model.recompute_layers));
    json_object_set_new(choices, "packs_per_gather", json_integer(job->settings.plan.packs_per_gather));
    json_object_set_new(choices, "expert_slices", json_integer(job->settings.model.expert_slices));
    if (job->settings.model.one_expert_window) json_object_set_new(choices, "one_expert_window", json_true());
    for (FastKind kind = 0; kind < FAST_KINDS; kind++)
        if (job->settings.fast_versions[kind])
            json_object_set_new(choices, FAST_FLAGS[kind], json_integer(job->settings.fast_versions[kind]));
    json_object_set_new(state, "format", json_integer(CHECKPOINT_FORMAT));
    json_object_set_new(state, "steps", json_integer(job->position.steps));
    json_object_set_new(state, "updates", json_integer(job->position.updates));
    json_object_set_new(state, "nonfinite_steps", json_integer(job->position.nonfinite));
    json_object_set(state, "skipped", job->corpus.failed);
    json_object_set_new(state, "identity", run_identity(job));
    json_object_set_new(state, "choices", choices);
    if (has_reference(job->options)) json_object_set_new(state, "preference", preference_state(job));
    if (cause == SAVE_BY_CLOCK) json_object_set_new(state, "timed", json_true());
    if (!saves_state(job, cause)) json_object_set_new(state, "only_model", json_true());
    bool ok = json_write(path_join(folder, POSITION).text, state, err);
    json_decref(state);
    return ok;
}

/* Each agreement is also a barrier: no rank goes on until all have come to it. */
static bool make_empty_folder(World world, const char *folder, Error *err) {
    return agree_naming_rank(world, world.rank > 0 || (path_remove(folder, err) && folder_create(folder, err)), err);
}

static bool write_files(Job *job, const FileSet *set, Error *err) {
    World world = job->world;
    apply_update(job);
    return make_empty_folder(world, set->folder, err) && save_shards(job, set, 1, err) &&
           agree_naming_rank(world, world.rank > 0 || save_companions(set, err), err);
}

/* Each rank reads back the files that it wrote. */
static bool share_checksums(World world, const FileSet *set, Text *checksums, Error *err) {
    Text mine = {0};
    bool ok = true;
    for (int i = world.rank; ok && i < set->count; i += world.ranks)
        ok = manifest_add(&mine, set->folder, set->files[i].name, err);
    share_texts(world, "checksums", &mine, checksums);
    free(mine.data);
    return agree_naming_rank(world, ok, err);
}

static bool complete_folder(const Job *job, const char *folder, SaveCause cause, const Text *checksums, Error *err) {
    Path state = path_join(folder, "state");
    return folder_create(state.text, err) && write_position(job, folder, cause, err) &&
           dataset_write_inventory(job->corpus.train.dataset, path_join(folder, INVENTORY).text, err) &&
           (!has_reference(job->options) || reference_write(job, folder, err)) &&
           write_manifest(folder, checksums, job->world.ranks, err) && folder_sync(state.text, err) &&
           folder_sync(folder, err);
}

/* Only a whole folder gets a checkpoint's name. */
static bool give_name(const Job *job, const char *folder, Error *err) {
    Path name = checkpoint_path("", job->position.steps), path = path_join(job->folder, name.text);
    if (path_is_taken(path.text) && !move_aside(&(Aside){.folder = job->folder}, name.text, err)) return false;
    return path_rename(folder, path.text, err) && folder_sync(job->folder, err);
}

/* So that a full disk has its room back. */
static void discard(World world, const char *folder) {
    Error ignored;
    if (world.rank == 0) path_remove(folder, &ignored);
}

bool checkpoint_save(Job *job, Report *report, SaveCause cause, Error *err) {
    World world = job->world;
    Path temporary = path_join(job->folder, strf(".saving-%ld", job->position.steps).text);
    FileSet set = files_of(job, temporary.text, saves_state(job, cause));
    Text *checksums = NEW(Text, world.ranks);
    bool ok = write_files(job, &set, err) && share_checksums(world, &set, checksums, err);
    if (ok) {
        ok = world.rank > 0 ||
             (report_save(report, temporary.text, err) && complete_folder(job, temporary.text, cause, checksums, err) &&
              give_name(job, temporary.text, err));
        ok = agree_naming_rank(world, ok, err);
    }
    if (!ok) discard(world, temporary.text);
    texts_free(checksums, world.ranks);
    file_set_free(&set);
    return ok;
}

/* The ranks take the files in turn. */
static bool copy_model(World world, const char *checkpoint, const char *folder, Error *err) {
    if (!make_empty_folder(world, folder, err)) return false;
    Listing files;
    bool ok = manifest_names(checkpoint, &files, err);
    for (int i = world.rank; ok && i < files.count; i += world.ranks) {
        const char *name = files.names[i];
        if (starts_with(name, "state/") || strcmp(name, "trainer_state.json") == 0) continue;
        ok = file_copy(path_join(checkpoint, name).text, path_join(folder, name).text, err);
    }
    listing_free(&files);
    return agree_naming_rank(world, ok, err);
}

bool result_save(Job *job, Report *report, const char *checkpoint, Error *err) {
    World world = job->world;
    Path temporary = path_join(job->folder, ".saving-final");
    FileSet set = files_of(job, temporary.text, false);
    bool ok = checkpoint ? copy_model(world, checkpoint, temporary.text, err) : write_files(job, &set, err);
    ok = ok && agree_naming_rank(world, world.rank > 0 || publish_model(temporary.text, err), err);
    if (ok)
        report_say(report, "Saved the result in %s", path_shown(job->folder).text);
    else
        discard(world, temporary.text);
    file_set_free(&set);
    return ok;
}

static bool check_same_base(const Job *job, ModelFiles *now, Error *err) {
    uint64_t sample = 0;
    if (!weights_hash_sample(job->options->config, &now->source.model, &sample, err)) return false;
    return sample == job->base_sample || fail(err, "%s now holds other weights than the run began with",
                                              path_shown(job->options->model_name_or_path).text);
}

/* From the adapter as it was saved, so the result is what `lockstep merge` would give. */
static bool save_merged(Job *job, Error *err) {
    Options options = *job->options;
    options.adapters = job->folder;
    Path folder = path_join(job->folder, "merged");
    ModelFiles merged;
    bool ok = model_files_open(&merged, &options, WITH_WEIGHTS, err) && check_same_base(job, &merged, err);
    merged.companions = json_incref(job->files.companions);
    ok = ok && export_model(&merged, &options, folder.text, err);
    model_files_close(&merged);
    return ok || fail(err,
                      "--merge_lora: %s. The adapter is saved. With the model that it was trained on at hand, merge it "
                      "by `lockstep merge --model_name_or_path %s --adapters %s --output_dir %s`",
                      err->text, path_quoted(options.model_name_or_path).text, path_quoted(options.adapters).text,
                      path_quoted(folder.text).text);
}

bool result_merge(Job *job, Error *err) {
    return agree_naming_rank(job->world, job->world.rank > 0 || save_merged(job, err), err);
}

/* Opening */

bool checkpoint_verify(World world, const char *folder, Error *err) {
    return agree(world, manifest_verify_share(world, folder, err), err) ||
           fail_within(err, "%s is not a whole lockstep checkpoint", path_shown(folder).text);
}

static bool check_identity(const Job *job, const char *folder, json_t *then, Error *err) {
    /* A checkpoint that was asked for by name, and holds every weight, does not need the model that it grew from. */
    if (job->options->resume_from_checkpoint && !has_adapters(&job->files.parameters)) json_object_del(then, MODEL_KEY);
    int64_t size = json_integer_value(json_member(then, "force_image_size"));
    if (job->options->config->vision.layers && size != job->options->data.force_image_size)
        return fail(err,
                    "--force_image_size was %ld, and the optimiser's state cannot be resized. Keep it, or start a "
                    "new run with the checkpoint as --model_name_or_path",
                    size);
    json_t *now = run_identity(job);
    Text changes = {0};
    check_data(job->corpus.train.dataset, path_join(folder, INVENTORY).text, then, job->world.rank, &changes);
    if (changes.size && job->options->allow_changes) console_note("lockstep: warning: %s\n", changes.data);
    bool same = identity_matches(then, now, &changes);
    if (!same)
        error_set(err,
                  "%s. Use the same settings, add --allow_changes True to go on knowingly, or use a new --output_dir",
                  changes.data);
    free(changes.data);
    json_decref(now);
    return same || job->options->allow_changes;
}

static bool add_state(TensorFiles *files, const Parameters *p, const char *folder, Field field, Error *err) {
    Path state = path_join(folder, "state");
    Listing listing;
    bool ok = folder_list(state.text, &listing, err);
    for (int i = 0; ok && i < listing.count; i++)
        if (is_part_of(state_stems[field], listing.names[i]))
            ok = tensor_files_add(files, path_join(state.text, listing.names[i]).text, err);
    listing_free(&listing);
    return ok && ((field == FIELD_WEIGHTS && !files->n_files) || weights_check_state(p, files, err));
}

static bool open_tensors(Job *job, const char *folder, Error *err) {
    const Parameters *p = &job->files.parameters;
    WeightSource *source = &job->files.source;
    bool ok;
    if (has_adapters(p)) {
        tensor_files_close(&source->adapter);
        ok = tensor_files_add_folder(&source->adapter, folder, "adapter_model", err) &&
             weights_check_adapter(p, &source->adapter, err);
    } else {
        tensor_files_close(&source->model);
        ok = tensor_files_add_folder(&source->model, folder, "model", err) &&
             weights_check_model(p, &source->model, err);
    }
    if (!checkpoint_has_state(folder)) return ok;
    return ok && add_state(&source->state, p, folder, FIELD_WEIGHTS, err) &&
           add_state(&job->resumed.moments[0].state, p, folder, FIELD_MOMENT1, err) &&
           add_state(&job->resumed.moments[1].state, p, folder, FIELD_MOMENT2, err);
}

static void restore_choices(Job *job, const json_t *choices) {
    json_t *layout = layout_of(job);
    job->resumed.same_layout = json_equal(layout, json_member(choices, "layout"));
    job->resumed.recompute_layers = json_integer_value(json_member(choices, "recompute_layers"));
    job->resumed.packs_per_gather = (int)json_integer_value(json_member(choices, "packs_per_gather"));
    json_int_t slices = json_integer_value(json_member(choices, "expert_slices")); /* the first release had none */
    job->resumed.expert_slices = (int)max64(1, min64(slices, MAX_SLICES));
    job->resumed.one_expert_window = json_is_true(json_member(choices, "one_expert_window"));
    for (FastKind kind = 0; kind < FAST_KINDS; kind++)
        job->resumed.fast_versions[kind] = json_integer_value(json_member(choices, FAST_FLAGS[kind]));
    json_decref(layout);
}

static bool restore_preference(Job *job, const char *folder, const json_t *saved, Error *err) {
    job->position.rewards = (RunningMean){.sum = strtod(json_member_string(saved, "reward_sum", "0"), NULL),
                                          .count = json_integer_value(json_member(saved, "reward_steps"))};
    return reference_read(job, folder, strtoull(json_member_string(saved, "reference", "0"), NULL, 16), err);
}

static bool restore_position(Job *job, const char *folder, json_t *state, Error *err) {
    json_int_t format = json_integer_value(json_member(state, "format"));
    if (format != CHECKPOINT_FORMAT)
        return fail(err,
                    "it has format %lld, and this lockstep reads %d; use the release that wrote it, or a later one",
                    format, CHECKPOINT_FORMAT);
    job->position = (Position){.steps = json_integer_value(json_member(state, "steps")),
                               .updates = json_integer_value(json_member(state, "updates")),
                               .nonfinite = json_integer_value(json_member(state, "nonfinite_steps"))};
    if (json_is_true(json_member(state, "only_model"))) job->position.updates = 0; /* Adam starts anew */
    json_object_update(job->corpus.failed, json_member(state, "skipped"));
    restore_choices(job, json_member(state, "choices"));
    return check_identity(job, folder, json_member(state, "identity"), err) &&
           restore_preference(job, folder, json_member(state, "preference"), err);
}

int64_t checkpoint_steps(const char *folder) {
    Error unreadable;
    json_t *state = json_read_object(path_join(folder, POSITION).text, &unreadable);
    int64_t steps = json_integer_value(json_member(state, "steps"));
    json_decref(state);
    return steps;
}

static bool is_marked(const char *folder, const char *key) {
    Error unreadable;
    json_t *state = json_read_object(path_join(folder, POSITION).text, &unreadable);
    bool marked = json_is_true(json_member(state, key));
    json_decref(state);
    return marked;
}

bool checkpoint_is_timed(const char *folder) { return is_marked(folder, "timed"); }
bool checkpoint_has_state(const char *folder) { return !is_marked(folder, "only_model"); }

bool checkpoint_open(Job *job, const char *folder, Error *err) {
    json_t *state = json_read_object(path_join(folder, POSITION).text, err);
    bool ok = state && restore_position(job, folder, state, err) && open_tensors(job, folder, err);
    json_decref(state);
    return agree(job->world, ok, err) || fail_within(err, "cannot resume from %s", path_shown(folder).text);
}

/* Another trainer's checkpoint, or a finished model, has weights that a new run can start from. */
static bool advise_on_unresumable(const char *named, Error *err) {
    bool is_adapter = named && folder_has(named, "adapter_config.json");
    bool is_model = named && (folder_has(named, "config.json") || folder_has(named, "trainer_state.json"));
    if ((!is_adapter && !is_model) || folder_has(named, POSITION) || folder_has(named, MANIFEST))
        return fail(err, "%s. Resume from another, or start afresh in a new --output_dir", err->text);
    return fail(err,
                "--resume_from_checkpoint %s holds no optimiser state of lockstep's, and another trainer's cannot be "
                "read. To keep its weights, leave that flag out and give `%s %s`%s. The optimiser, the schedule and "
                "the order of the data then start anew",
                path_shown(named).text, is_adapter ? "--adapters" : "--model_name_or_path", path_quoted(named).text,
                is_adapter ? "" : ", or the same by --model, in place of the base model");
}

/* Whether the run ends at that step: it is the last, or the result's log shows that the run stops there early. */
static bool is_end_of_run(const Job *job, int64_t step) {
    Error absent;
    json_t *state = json_read_object(path_join(job->folder, "trainer_state.json").text, &absent);
    bool stops =
        json_integer_value(json_member(state, "global_step")) == step && rank_checkpoints(job->options, state).is_stale;
    json_decref(state);
    return stops || step >= job->total_steps;
}

/* Without the optimiser's state, a run that has steps left would not end as it would have. */
static bool check_resumable(const Job *job, const char *folder, Error *err) {
    if (checkpoint_has_state(folder) || is_end_of_run(job, checkpoint_steps(folder))) return true;
    error_set(err, "%s lacks the optimiser's state, which --save_only_model left out", path_shown(folder).text);
    if (!job->options->allow_changes)
        return fail(err, "%s (with --allow_changes True, the newest weights go on with a new optimiser)", err->text);
    if (job->world.rank == 0) console_note("lockstep: warning: %s, so the optimiser starts anew\n", err->text);
    return true;
}

bool checkpoint_resume(Job *job, const Text *candidates, char **chosen, Error *err) {
    World world = job->world;
    watchdog_phase("resuming", 0);
    Text *lists = NEW(Text, world.ranks);
    share_texts(world, "checkpoints", candidates, lists);
    bool none_offered = lists[0].size == 0;
    for (const char *folder = lists[0].data, *end = folder + lists[0].size; folder < end && !*chosen;) {
        const char *next = folder + strlen(folder) + 1;
        if (agree(world, check_resumable(job, folder, err), err) && checkpoint_verify(world, folder, err))
            *chosen = format_string("%s", folder);
        else if (next < end && world.rank == 0)
            console_note("lockstep: %s; falling back to the checkpoint before\n", err->text);
        folder = next;
    }
    texts_free(lists, world.ranks);
    if (none_offered) return true;
    if (!*chosen) return advise_on_unresumable(job->options->resume_from_checkpoint, err);
    return checkpoint_open(job, *chosen, err);
}
