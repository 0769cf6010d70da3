/* Finds a model by its hub name in the local Hugging Face cache. Nothing is downloaded. */
#include <stdlib.h>

#include "base/file.h"
#include "base/number.h"
#include "train/flags/flags.h"

static Path cache_folder(void) {
    static const char *const places[][2] = {{"HF_HUB_CACHE", ""},
                                            {"HUGGINGFACE_HUB_CACHE", ""},
                                            {"HF_HOME", "hub"},
                                            {"XDG_CACHE_HOME", "huggingface/hub"},
                                            {"HOME", ".cache/huggingface/hub"}};
    for (int i = 0; i < COUNT_OF(places); i++) {
        const char *root = getenv(places[i][0]);
        if (root && root[0]) return path_join(root, places[i][1]);
    }
    return path_join("", ".cache/huggingface/hub");
}

/* OWNER/NAME, in the letters that the hub allows. */
static bool is_hub_name(const char *name) {
    const char *letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.";
    size_t owner = strspn(name, letters);
    if (!owner || name[0] == '.' || name[owner] != '/') return false;
    const char *model = name + owner + 1;
    return model[0] && !model[strspn(model, letters)];
}

/* The snapshot that refs/main names. */
static bool find_snapshot(const char *cache, const char *name, Path *snapshot) {
    int owner = (int)strcspn(name, "/");
    Path repository = path_join(cache, strf("models--%.*s--%s", owner, name, name + owner + 1).text);
    Text commit = {0};
    Error err;
    bool found = file_read_all(path_join(repository.text, "refs/main").text, 256, &commit, &err);
    int length = found ? (int)strspn(commit.data, "0123456789abcdef") : 0;
    if (length) *snapshot = path_join(repository.text, strf("snapshots/%.*s", length, commit.data).text);
    free(commit.data);
    return length && path_is_folder(snapshot->text);
}

bool hub_find(Options *options, const char *flag, const char **field, Error *err) {
    const char *name = *field;
    if (path_is_folder(name)) return true;
    if (path_exists(name) || !is_hub_name(name))
        return fail(err, "--%s %s: %s; give the folder that holds config.json, or a hub name as OWNER/NAME", flag,
                    escaped(name).text, path_exists(name) ? "not a folder" : "no such folder");
    Path cache = cache_folder(), snapshot;
    if (!find_snapshot(cache.text, name, &snapshot))
        return fail(err,
                    "--%s %s: no such folder, and no such model in the Hugging Face cache at %s; "
                    "check the path, or fetch the model with `hf download %s`",
                    flag, name, escaped(cache.text).text, name);
    *field = options_own(options, format_string("%s", snapshot.text));
    return true;
}

bool hub_resolve(Options *options, Error *err) {
    options->model_name = options->model_name_or_path;
    return hub_find(options, "model_name_or_path", &options->model_name_or_path, err);
}
