#include "train/output/save.h"

#include <assert.h>
#include <stdlib.h>

#include "base/console.h"
#include "base/path.h"
#include "base/progress.h"
#include "dist/agree.h"
#include "model/files/adapter.h"
#include "train/output/companions.h"
#include "train/output/ownership.h"

static const int64_t FILE_ELEMENTS = (int64_t)1 << 30; /* 2 GiB of bf16. More files mean more ranks writing at once. */

/* Sets of files */

static Type compute_type(const Options *options) { return options->bf16 ? TYPE_BF16 : TYPE_F32; }

typedef bool Choose(const ModelFiles *model, int buffer);

static bool in_model(const ModelFiles *model, int b) { return !model->parameters.info[b].is_adapters; }
static bool in_state(const ModelFiles *model, int b) { return model->parameters.buffers[b].trained; }

/* With the adapters go the other trained buffers, and those that the adapter we started from had replaced. */
static bool in_adapter(const ModelFiles *model, int b) {
    const Parameters *p = &model->parameters;
    for (int64_t i = p->info[b].tensors.first; i < p->info[b].tensors.end; i++)
        if (tensor_find(&model->source.adapter, p->tensors[i].adapter_name)) return true;
    return p->info[b].is_adapters || p->buffers[b].trained;
}

/* Divides the chosen buffers among files by their sizes alone, so the files do not depend on the number of ranks. */
static void add_files(FileSet *set, const char *name, Choose *choose, int64_t most, SavedFile like) {
    const Parameters *p = &set->model->parameters;
    int first = set->count;
    int64_t elements = 0;
    for (int b = 0; b < p->n_buffers; b++) {
        if (!choose(set->model, b)) continue;
        if (set->count == first || elements > most - p->buffers[b].size) {
            APPEND(set->files, set->count, like);
            elements = 0;
        }
        SavedFile *file = &set->files[set->count - 1];
        APPEND(file->buffers, file->n_buffers, b);
        elements += p->buffers[b].size;
    }
    int parts = set->count - first, stem = (int)(strlen(name) - strlen(".safetensors"));
    for (int part = 0; part < parts; part++) {
        if (parts == 1)
            set->files[first].name = format_string("%s", name);
        else
            set->files[first + part].name = format_string("%.*s-%05d-of-%05d.safetensors", stem, name, part + 1, parts);
    }
}

static Copied draft_head_of(const FileSet *set) {
    return draft_head_in(set->options->config, &set->model->source.model);
}

/* The draft head is all that a save needs of the input model, and no trained work may be lost for want of it. */
void file_set_add_model(FileSet *set) {
    assert(set->count == 0);
    add_files(set, "model.safetensors", in_model, FILE_ELEMENTS, (SavedFile){.type = compute_type(set->options)});
    Copied draft = draft_head_of(set);
    for (int64_t i = draft.tensors.first; i < draft.tensors.end; i++)
        if (!path_exists(draft.from->paths[draft.from->tensors[i].file])) return;
    assert(set->files); /* a model has tensors */
    set->files->copied = draft;
}

void file_set_add_adapter(FileSet *set) {
    add_files(set, "adapter_model.safetensors", in_adapter, INT64_MAX,
              (SavedFile){.type = compute_type(set->options), .kind = FILE_OF_ADAPTER});
}

void file_set_add_trained(FileSet *set, const char *name, Field field, bool whole) {
    FileKind kind = has_adapters(&set->model->parameters) ? FILE_OF_ADAPTER_STATE : FILE_OF_MODEL;
    SavedFile like = {.field = field, .type = TYPE_F32, .kind = kind};
    add_files(set, name, in_state, whole ? INT64_MAX : FILE_ELEMENTS, like);
}

static int64_t bytes_in_file(const Parameters *p, int buffer, const SavedFile *file) {
    return copies_in_file(p, buffer, file->kind) * p->buffers[buffer].size * type_bytes(file->type);
}

static int64_t copied_bytes(Copied copied) {
    int64_t bytes = 0;
    for (int64_t i = copied.tensors.first; i < copied.tensors.end; i++) bytes += tensor_bytes(&copied.from->tensors[i]);
    return bytes;
}

int64_t file_set_bytes(const FileSet *set) {
    int64_t bytes = 0;
    for (const SavedFile *file = set->files; file < set->files + set->count; file++) {
        bytes += copied_bytes(file->copied);
        for (int i = 0; i < file->n_buffers; i++)
            bytes += bytes_in_file(&set->model->parameters, file->buffers[i], file);
    }
    return bytes;
}

int64_t file_set_largest(const FileSet *set) {
    enum { HEADER_BYTES_PER_TENSOR = 256 };
    const Parameters *p = &set->model->parameters;
    int64_t largest = 0;
    for (const SavedFile *file = set->files; file < set->files + set->count; file++) {
        int64_t bytes = copied_bytes(file->copied) + range_size(file->copied.tensors) * HEADER_BYTES_PER_TENSOR;
        for (const int *b = file->buffers; b < file->buffers + file->n_buffers; b++)
            bytes += bytes_in_file(p, *b, file) + range_size(p->info[*b].tensors) * HEADER_BYTES_PER_TENSOR;
        largest = max64(largest, bytes);
    }
    return largest;
}

void file_set_free(FileSet *set) {
    for (int i = 0; i < set->count; i++) {
        free(set->files[i].name);
        free(set->files[i].buffers);
    }
    free(set->files);
}

/* Writing the weights */

typedef struct {
    const FileSet *set;
    double scale;
    WeightFile open;
    int64_t written, expected; /* bytes, for the progress line */
    bool failed;
    Error *err;
} Writer;

/* Pieces come in order: a file is created at its first and synced at its last. `values` is overwritten. */
static bool write_piece(Writer *w, const SavedFile *file, int b, Range range, Type type, void *values, Error *err) {
    const Parameters *p = &w->set->model->parameters;
    if (b == file->buffers[0] && range.first == 0) {
        Path path = path_join(w->set->folder, file->name);
        if (!folder_create(path_parent(path.text).text, err) ||
            !weight_file_create(&w->open, p, path.text, file->buffers, file->n_buffers, file->copied, file->kind,
                                file->type, err))
            return false;
        w->written += copied_bytes(file->copied);
    }
    if (type != file->type || w->scale != 1) /* in place, since the file's type is never the wider one */
        for (int64_t i = 0; i < range_size(range); i++)
            store_element(values, i, file->type, (float)(load_element(values, i, type) * w->scale));
    w->written += copies_in_file(p, b, file->kind) * range_size(range) * type_bytes(file->type);
    progress_show("Saving", min64(w->written, w->expected - 1), w->expected);
    if (!weight_file_write(&w->open, p, b, range, values, err)) return false;
    bool is_last = b == file->buffers[file->n_buffers - 1] && range.end == p->buffers[b].size;
    return !is_last || weight_file_finish(&w->open, err);
}

static void abandon_file(Writer *w) {
    file_close(&w->open.file);
    free(w->open.offsets);
    w->failed = true;
}

/* A rank that cannot write still goes through the plan, so that the ranks stay together and can save otherwise. */
static bool write_collected(void *context, const Op *op, void *values, __attribute__((unused)) Error *fatal) {
    Writer *w = context;
    Range range = {op->first, op->first + op->count};
    if (!w->failed && !write_piece(w, &w->set->files[op->pack], op->subject, range, op->type, values, w->err))
        abandon_file(w);
    return true;
}

bool save_shards(Job *job, const FileSet *set, double scale, Error *err) {
    PlannedFile *files = NEW(PlannedFile, set->count);
    for (int i = 0; i < set->count; i++)
        files[i] = (PlannedFile){
            .buffers = set->files[i].buffers, .n_buffers = set->files[i].n_buffers, .field = set->files[i].field};
    Plan plan = plan_save(job->memory.engine->outline, &job->settings.plan, files, set->count);
    Writer writer = {
        .set = set, .scale = scale, .expected = file_set_bytes(set) / min64(set->count, job->world.ranks), .err = err};
    execute_once(
        plan, &(Run){.world = job->world, .engine = job->memory.engine, .context = &writer, .write = write_collected});
    progress_show("Saving", 1, 1);
    free(files);
    return agree_naming_rank(job->world, !writer.failed, err);
}

bool save_gradients(Job *job, const char *path, double scale, Error *err) {
    FileSet set = {.folder = "", .model = &job->files, .options = job->options};
    file_set_add_trained(&set, path, FIELD_GRADIENT, true);
    bool ok = save_shards(job, &set, scale, err);
    file_set_free(&set);
    return ok || fail_within(err, "--dump_grads");
}

static bool save_from_source(ModelFiles *model, const FileSet *set, Error *err) {
    enum { PIECE = 1 << 22 };
    const Parameters *p = &model->parameters;
    float *values = NEW(float, PIECE);
    Writer writer = {.set = set, .scale = 1, .expected = file_set_bytes(set)};
    bool ok = true;
    for (const SavedFile *file = set->files; file < set->files + set->count; file++) {
        for (const int *b = file->buffers; b < file->buffers + file->n_buffers; b++) {
            for (int64_t first = 0; ok && first < p->buffers[*b].size; first += PIECE) {
                Range range = {first, min64(first + PIECE, p->buffers[*b].size)};
                ok = weights_read(p, &model->source, *b, range, TYPE_F32, values, err) &&
                     weights_merge(p, &model->source, *b, range, values, err) &&
                     write_piece(&writer, file, *b, range, TYPE_F32, values, err);
            }
        }
    }
    progress_show("Saving", 1, 1);
    if (!ok) abandon_file(&writer);
    free(values);
    return ok;
}

/* The rest of a model's folder */

static bool write_new(const char *folder, const char *name, json_t *value, Error *err) {
    bool ok = json_write(path_join(folder, name).text, value, err);
    json_decref(value);
    return ok;
}

static json_t *index_of(const FileSet *set) {
    const Parameters *p = &set->model->parameters;
    json_t *map = json_object();
    Copied copied = set->files->copied;
    json_int_t bytes = copied_bytes(copied);
    for (int64_t i = copied.tensors.first; i < copied.tensors.end; i++)
        json_object_set_new(map, copied.from->tensors[i].name, json_string(set->files->name));
    for (const SavedFile *file = set->files; file < set->files + set->count && starts_with(file->name, "model");
         file++) {
        for (const int *b = file->buffers; b < file->buffers + file->n_buffers; b++) {
            for (int64_t i = p->info[*b].tensors.first; i < p->info[*b].tensors.end; i++) {
                json_object_set_new(map, p->tensors[i].name, json_string(file->name));
                bytes += shape_elements(p->tensors[i].shape) * type_bytes(file->type);
            }
        }
    }
    return json_pack("{s{sI} so}", "metadata", "total_size", bytes, "weight_map", map);
}

static SavedAdapter adapter_of(const FileSet *set) {
    return (SavedAdapter){
        .parameters = &set->model->parameters, .buffers = set->files->buffers, .n_buffers = set->files->n_buffers};
}

bool save_companions(const FileSet *set, Error *err) {
    const ModelFiles *model = set->model;
    assert(set->files);
    bool of_adapter = set->files->kind == FILE_OF_ADAPTER;
    if (!companions_write(model, set->folder, of_adapter, err)) return false;
    if (of_adapter)
        return write_new(set->folder, "adapter_config.json",
                         adapter_config_for_saving(adapter_of(set), model->adapter_config, model->base_model), err);
    if (range_size(set->files->copied.tensors) < range_size(draft_head_of(set).tensors))
        console_note("lockstep: the input model's files are gone, so this save lacks its draft head, %s*, which only "
                     "speculative decoding needs\n",
                     set->options->config->draft_head);
    bool sharded = strcmp(set->files->name, "model.safetensors") != 0;
    return !sharded || write_new(set->folder, "model.safetensors.index.json", index_of(set), err);
}

void describe_saves(const ModelFiles *model, const Options *options, Text *text) {
    if (model->companion_notes.size) text_append_string(text, model->companion_notes.data);
    if (!has_adapters(&model->parameters)) return;
    FileSet set = {.model = model, .options = options};
    file_set_add_adapter(&set);
    assert(set.files);
    bool ignores_targets = options->tuner_type == TUNER_LORA_LLM;
    adapter_describe(adapter_of(&set), ignores_targets ? "--tuner_type lora --target_modules" : "--target_modules",
                     text);
    file_set_free(&set);
}

/* Putting it in place */

static bool have_same_bytes(const char *a, const char *b) {
    uint64_t first, second;
    Error unreadable;
    return file_checksum(a, &first, &unreadable) && file_checksum(b, &second, &unreadable) && first == second;
}

/* Takes out of the folder either its configs, or the rest of what would be mistaken for the new model's or be replaced
 * by it. Only an exact copy of a new file is deleted. */
static bool clear_the_way(Aside *aside, const char *written, bool configs, Error *err) {
    Listing listing;
    bool ok = folder_list(aside->folder, &listing, err);
    for (int i = 0; ok && i < listing.count; i++) {
        const char *name = listing.names[i];
        Path old = path_join(aside->folder, name), new = path_join(written, name);
        bool in_the_way = is_config_file(name) || is_weights_file(name) || path_exists(new.text);
        if (!in_the_way || is_config_file(name) != configs) continue;
        ok = have_same_bytes(new.text, old.text) ? path_remove(old.text, err) : move_aside(aside, name, err);
    }
    listing_free(&listing);
    return ok && folder_sync(aside->folder, err);
}

static bool move_in(const char *written, const char *folder, bool configs, Error *err) {
    Listing listing;
    bool ok = folder_list(written, &listing, err);
    for (int i = 0; ok && i < listing.count; i++) {
        const char *name = listing.names[i];
        if (is_config_file(name) == configs)
            ok = path_rename(path_join(written, name).text, path_join(folder, name).text, err);
    }
    listing_free(&listing);
    return ok && folder_sync(folder, err);
}

bool publish_model(const char *written, Error *err) {
    Path folder = path_parent(written);
    Aside aside = {.folder = folder.text};
    bool ok = clear_the_way(&aside, written, true, err) && clear_the_way(&aside, written, false, err) &&
              move_in(written, folder.text, false, err) && move_in(written, folder.text, true, err) &&
              path_remove(written, err);
    if (aside.to.text[0])
        console_note("Moved what the new model would replace to %s\n", path_shown(aside.to.text).text);
    return ok;
}

bool export_model(ModelFiles *model, const Options *options, const char *folder, Error *err) {
    Path temporary = path_join(folder, ".saving-final");
    FileSet set = {.folder = temporary.text, .model = model, .options = options};
    file_set_add_model(&set);
    bool ok = path_remove(temporary.text, err) && save_from_source(model, &set, err) && save_companions(&set, err) &&
              publish_model(temporary.text, err);
    file_set_free(&set);
    return ok;
}
