#include "train/output/inputs.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "base/memory.h"
#include "base/path.h"
#include "base/progress.h"
#include "data/source.h"
#include "train/output/ownership.h"

/* Of two paths without links: what is left of the inner one below the outer, or NULL if it lies elsewhere. */
static const char *way_down(const char *outer, const char *inner) {
    if (!starts_with(inner, outer)) return NULL;
    const char *tail = inner + strlen(outer);
    if (*tail == '/') return tail + 1;
    return *tail ? NULL : tail;
}

bool path_is_within(const char *folder, const char *path, Path *rest) {
    Path outer, inner;
    if (!folder || !path || !realpath(folder, outer.text) || !realpath(path, inner.text)) return false;
    const char *tail = way_down(outer.text, inner.text);
    if (tail) *rest = path_join("", tail);
    return tail != NULL;
}

/* An input that is missing is reported by whatever reads it. */
static void add(Inputs *inputs, const char *flag, const char *path) {
    char *real = path ? realpath(path, NULL) : NULL;
    progress_tick();
    if (!real) return;
    Input input = {.named = format_string("%s %s", flag, path_shown(path).text), .real = real};
    APPEND(inputs->items, inputs->count, input);
}

static void add_model(Inputs *inputs, const char *flag, const char *folder) {
    Listing listing;
    Error unreadable;
    if (!folder || !folder_list(folder, &listing, &unreadable)) return;
    for (int i = 0; i < listing.count; i++)
        if (is_model_file(listing.names[i]) || ends_with(listing.names[i], ".safetensors"))
            add(inputs, flag, path_join(folder, listing.names[i]).text);
    listing_free(&listing);
}

static void add_data(Inputs *inputs, const DataOptions *options) {
    add(inputs, "the meta file", options->meta_path);
    Sources sources;
    Error unreadable;
    sources_read(&sources, options, &unreadable);
    for (int i = 0; i < sources.count; i++) {
        const Source *source = &sources.items[i];
        add(inputs, "the dataset", source->path);
        for (int k = 0; k < source->folders.count; k++) add(inputs, "the pictures' folder", source->folders.items[k]);
    }
    sources_free(&sources);
}

Inputs inputs_list(const Options *o) {
    Inputs inputs = {0};
    for (int i = 0; i < o->arguments.count; i++) add(&inputs, "the file of flags", o->arguments.items[i]);
    add(&inputs, "--deepspeed", o->deepspeed);
    add_model(&inputs, "the model's file", o->model_name_or_path);
    add_model(&inputs, "the adapter's file", o->adapters);
    add_model(&inputs, "the reference's file", o->ref_model);
    add_model(&inputs, "the reference's file", o->ref_adapters);
    DataOptions held_out = o->data;
    held_out.meta_path = o->eval_meta_path;
    held_out.dataset = o->val_dataset;
    add_data(&inputs, &o->data);
    add_data(&inputs, &held_out);
    return inputs;
}

void inputs_free(Inputs *inputs) {
    for (int i = 0; i < inputs->count; i++) {
        free(inputs->items[i].named);
        free(inputs->items[i].real);
    }
    free(inputs->items);
}

static bool is_hard_link_to(const struct stat *file, const char *path) {
    struct stat other;
    return S_ISREG(file->st_mode) && file->st_nlink > 1 && stat(path, &other) == 0 && other.st_dev == file->st_dev &&
           other.st_ino == file->st_ino;
}

bool inputs_are_spared(const Inputs *inputs, const char *path, const char *flag, Error *err) {
    Path real;
    struct stat status;
    if (!realpath(path, real.text) || stat(path, &status) != 0) return true;
    for (int i = 0; i < inputs->count; i++)
        if (way_down(real.text, inputs->items[i].real) || is_hard_link_to(&status, inputs->items[i].real))
            return fail(err, "%s lies where this run writes, at %s; use another %s", inputs->items[i].named,
                        path_shown(path).text, flag);
    return true;
}

bool path_spares_inputs(const Options *options, const char *path, const char *flag, Error *err) {
    Inputs inputs = inputs_list(options);
    bool ok = inputs_are_spared(&inputs, path, flag, err);
    inputs_free(&inputs);
    return ok;
}
