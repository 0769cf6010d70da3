#include "data/cache.h"

#include <stdlib.h>

#include "base/hash.h"
#include "base/memory.h"
#include "base/number.h"

enum { CACHE_FILE_LIMIT = 1 << 30 };

/* Followed by the entries, then by the dependencies' files. */
typedef struct {
    uint64_t checksum; /* of all that follows, so a torn write is harmless */
    int64_t on_seed, seed;
} CacheHeader;

static uint64_t chunk_key(const Template *template, RecordChunk chunk) {
    const DataOptions *o = template->options;
    const Source *source = chunk.source;
    int64_t reading[] = {source->encoding, o->stored_pixels, o->decode, o->min_num_frame, o->max_num_frame};
    int64_t tiles[] = {o->image.tiling, o->image.tile_tokens, o->force_image_size, o->max_pixels, o->fit_tiles};
    int64_t by_aspect[] = {o->dynamic_image_size, o->min_dynamic_patch, source->max_dynamic_patch, o->use_thumbnail,
                           o->pad2square};
    int64_t by_edge[] = {o->do_image_splitting, o->image_longest_edge};
    int64_t whole[] = {o->image_min_token_num, o->image_max_token_num};
    int64_t limits[] = {
        o->max_seq_length, o->use_packed_ds, o->max_packed_tokens, o->num_images_expected, o->vocabulary,
        o->questions,      o->pairs,         o->ignores_pairs};
    uint64_t key = hash_number(template_hash(template), path_stamp("/proc/self/exe"));
    key = hash_bytes(key, reading, sizeof reading);
    key = hash_bytes(key, tiles, sizeof tiles);
    key = hash_bytes(key, by_aspect, sizeof by_aspect);
    key = hash_bytes(key, by_edge, sizeof by_edge);
    key = hash_bytes(key, whole, sizeof whole);
    key = hash_bytes(key, limits, sizeof limits);
    for (int i = 0; i < source->folders.count; i++) key = hash_string(key, source->folders.items[i]);
    for (int64_t i = 0; i < chunk.count; i++) key = hash_number(key, chunk.records[i].hash);
    return key;
}

/* False if there is to be no cache. */
static bool find_folder(const char *given, Path *folder) {
    const char *caches = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (given && strcmp(given, "none") == 0) return false;
    if (given)
        *folder = path_join("", given);
    else if (caches && caches[0])
        *folder = path_join(caches, "lockstep");
    else if (home)
        *folder = path_join(home, ".cache/lockstep");
    else
        return false;
    return true;
}

static bool find_cache_file(const Cache *cache, RecordChunk chunk, Path *path) {
    Path folder;
    if (!find_folder(cache->template->options->index_cache, &folder)) return false;
    *path = path_join(folder.text, strf("%s.index", hex(chunk_key(cache->template, chunk)).text).text);
    return true;
}

static uint64_t checksum_of(const Text *content) {
    return hash_bytes(0, content->data + sizeof(uint64_t), content->size - (int64_t)sizeof(uint64_t));
}

/* Notes the bytes in a table of hashes, which forgets on a collision. Returns whether they were new to it. */
static bool is_new(uint64_t *seen, int size, const char *bytes, int64_t count) {
    uint64_t hash = hash_bytes(0, bytes, count), before = seen[hash % size];
    seen[hash % size] = hash;
    return hash != before;
}

/* The list is in the form of Dependencies.files. */
static bool files_are_unchanged(Cache *cache, const char *list, const char *end) {
    const char **files = NULL;
    int64_t count = 0, changed = 0;
    while (list + sizeof(uint64_t) < end) {
        int64_t size = sizeof(uint64_t) + strlen(list + sizeof(uint64_t)) + 1;
        if (is_new(cache->unchanged, COUNT_OF(cache->unchanged), list, size)) APPEND(files, count, list);
        list += size;
    }
#pragma omp parallel for num_threads(cache->threads) reduction(+ : changed) if (count > 1)
    for (int64_t i = 0; i < count; i++) {
        uint64_t stamp = path_stamp(files[i] + sizeof stamp);
        if (memcmp(&stamp, files[i], sizeof stamp) != 0) changed++;
    }
    if (changed) memset(cache->unchanged, 0, sizeof cache->unchanged);
    free(files);
    return changed == 0;
}

static bool take_content(Cache *cache, const Text *content, RecordChunk chunk) {
    CacheHeader header;
    int64_t entry_bytes = chunk.count * sizeof(Entry), files_at = sizeof header + entry_bytes;
    if (content->size < files_at) return false;
    memcpy(&header, content->data, sizeof header);
    if (header.checksum != checksum_of(content)) return false;
    if (header.on_seed && header.seed != cache->template->options->seed) return false;
    if (!files_are_unchanged(cache, content->data + files_at, content->data + content->size)) return false;
    memcpy(chunk.entries, content->data + sizeof header, entry_bytes);
    return true;
}

bool cache_read(Cache *cache, RecordChunk chunk) {
    Path path;
    Text content = {0};
    Error ignored;
    bool ok = find_cache_file(cache, chunk, &path) && file_read_all(path.text, CACHE_FILE_LIMIT, &content, &ignored) &&
              take_content(cache, &content, chunk);
    free(content.data);
    return ok;
}

void cache_write(const Cache *cache, RecordChunk chunk, const Dependencies *dependencies) {
    Path path;
    if (!find_cache_file(cache, chunk, &path)) return;
    CacheHeader header = {.seed = cache->template->options->seed};
    Text content = {0};
    text_extend(&content, sizeof header);
    text_append(&content, chunk.entries, chunk.count * sizeof(Entry));
    uint64_t seen[2 * CHUNK_RECORDS] = {0}; /* questions share pictures, and one look at each is enough */
    for (const Dependencies *each = dependencies; each < dependencies + chunk.count; each++) {
        if (each->on_seed) header.on_seed = true;
        if (is_new(seen, COUNT_OF(seen), each->files.data, each->files.size))
            text_append(&content, each->files.data, each->files.size);
    }
    memcpy(content.data, &header, sizeof header);
    header.checksum = checksum_of(&content);
    memcpy(content.data, &header.checksum, sizeof header.checksum);
    File file = {0};
    Error ignored;
    if (folder_create(path_parent(path.text).text, &ignored) && file_create(&file, path.text, &ignored))
        file_write_at(&file, content.data, content.size, 0, &ignored);
    file_close(&file);
    free(content.data);
}
