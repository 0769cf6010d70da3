#include "model/files/safetensors.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/path.h"

static const char *const stored_names[] = {[STORED_F32] = "F32", [STORED_BF16] = "BF16", [STORED_F16] = "F16"};
static int64_t stored_bytes(StoredType type) { return type == STORED_F32 ? 4 : 2; }

int64_t shape_elements(Shape shape) {
    int64_t count = 1;
    for (int i = 0; i < shape.dimensions; i++) count *= shape.size[i];
    return count;
}

bool shapes_equal(Shape a, Shape b) {
    return a.dimensions == b.dimensions && memcmp(a.size, b.size, a.dimensions * sizeof *a.size) == 0;
}

Str shape_text(Shape shape) {
    Str sizes = {""};
    for (int i = 0; i < shape.dimensions; i++) sizes = strf("%s%s%ld", sizes.text, i ? ", " : "", shape.size[i]);
    return strf("[%s]", sizes.text);
}

static bool parse_shape(const json_t *list, Shape *shape) {
    if (!json_is_array(list) || json_array_size(list) > MAX_DIMENSIONS) return false;
    double elements = 1;
    *shape = (Shape){.dimensions = (int)json_array_size(list)};
    for (int i = 0; i < shape->dimensions; i++) {
        shape->size[i] = json_integer_value(json_array_get(list, i));
        if (!json_is_integer(json_array_get(list, i)) || shape->size[i] < 0) return false;
        elements *= fmax((double)shape->size[i], 1);
    }
    return elements < 1e15;
}

static bool parse_entry(const json_t *entry, int64_t data_start, int64_t file_size, StoredTensor *tensor, Error *err) {
    const char *type = json_member_string(entry, "dtype", "");
    int known = 0;
    while (known < COUNT_OF(stored_names) && strcmp(type, stored_names[known]) != 0) known++;
    if (known == COUNT_OF(stored_names))
        return fail(err, "has type '%s'; use a checkpoint in BF16, F16 or F32, not a quantised one",
                    escaped(type).text);
    tensor->type = known;
    json_int_t first, end;
    bool sound = parse_shape(json_member(entry, "shape"), &tensor->shape) &&
                 json_unpack(json_member(entry, "data_offsets"), "[II!]", &first, &end) == 0 && first >= 0 &&
                 end >= first && end - first == shape_elements(tensor->shape) * stored_bytes(tensor->type);
    if (!sound) return fail(err, "its shape and offsets do not agree; copy or download the file again");
    if (end > file_size - data_start) return fail(err, "the file is cut short; copy or download it again");
    tensor->offset = data_start + first;
    return true;
}

static json_t *read_header(const File *file, int64_t *data_start, Error *err) {
    uint64_t length = 0;
    if (!file_read_at(file, &length, sizeof length, 0, err)) return NULL;
    json_t *header = NULL;
    if (length <= SAFETENSORS_HEADER_LIMIT && (int64_t)length + 8 <= file->size) {
        char *text = NEW(char, length);
        if (file_read_at(file, text, length, 8, err)) header = json_loadb(text, length, JSON_REJECT_DUPLICATES, NULL);
        free(text);
        *data_start = 8 + (int64_t)length;
    }
    if (json_is_object(header)) return header;
    json_decref(header);
    error_set(err,
              "%s has no whole safetensors header of at most %s; "
              "download it again (a Git LFS pointer needs `git lfs pull`)",
              path_shown(file->path).text, human_bytes(SAFETENSORS_HEADER_LIMIT).text);
    return NULL;
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const StoredTensor *)a)->name, ((const StoredTensor *)b)->name);
}

static int by_offset(const void *a, const void *b) {
    int64_t x = ((const StoredTensor *)a)->offset, y = ((const StoredTensor *)b)->offset;
    return (x > y) - (x < y);
}

static bool check_disjoint(StoredTensor *tensors, int64_t count, const char *path, Error *err) {
    if (count) qsort(tensors, count, sizeof *tensors, by_offset);
    int64_t end = 0;
    for (const StoredTensor *t = tensors; t < tensors + count; t++) {
        int64_t bytes = shape_elements(t->shape) * stored_bytes(t->type);
        if (bytes && t->offset < end)
            return fail(err, "%s: tensor %s overlaps another; download the file again", path_shown(path).text,
                        escaped(t->name).text);
        end = max64(end, t->offset + bytes);
    }
    return true;
}

static bool sort_by_name(TensorFiles *files, Error *err) {
    if (files->count) qsort(files->tensors, files->count, sizeof *files->tensors, by_name);
    for (const StoredTensor *t = files->tensors + 1; t < files->tensors + files->count; t++)
        if (by_name(t - 1, t) == 0)
            return fail(err, "tensor %s is in both %s and %s; remove the stale file", escaped(t->name).text,
                        path_shown(files->paths[t[-1].file]).text, path_shown(files->paths[t->file]).text);
    return true;
}

bool tensor_files_add(TensorFiles *files, const char *path, Error *err) {
    File file;
    if (!file_open(&file, path, err)) return false;
    int64_t data_start = 0, before = files->count;
    json_t *header = read_header(&file, &data_start, err), *entry;
    APPEND(files->paths, files->n_files, format_string("%s", path));
    bool ok = header != NULL;
    const char *name;
    json_object_foreach(header, name, entry) {
        if (!ok || strcmp(name, "__metadata__") == 0) continue;
        StoredTensor tensor = {.name = format_string("%s", name), .file = files->n_files - 1};
        ok = parse_entry(entry, data_start, file.size, &tensor, err) ||
             fail_within(err, "%s: tensor %s", path_shown(path).text, escaped(name).text);
        APPEND(files->tensors, files->count, tensor);
    }
    json_decref(header);
    file_close(&file);
    if (!ok || files->count == before) return ok;
    return check_disjoint(files->tensors + before, files->count - before, path, err) && sort_by_name(files, err);
}

static bool add_shards(TensorFiles *files, const char *folder, const char *index_path, const json_t *map, Error *err) {
    if (!json_is_object(map)) return fail(err, "%s has no weight_map; download it again", index_path);
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)map, name, value) {
        const char *shard = json_is_string(value) ? json_string_value(value) : "";
        if (!shard[0] || strpbrk(shard, "/\\") || strcmp(escaped(shard).text, shard) != 0)
            return fail(err, "%s: tensor %s is placed in '%s'; a shard must be a plain file name in the model's folder",
                        index_path, escaped(name).text, escaped(shard).text);
        Path path = path_join(folder, shard);
        int seen = files->n_files - 1;
        while (seen >= 0 && strcmp(files->paths[seen], path.text) != 0) seen--;
        if (seen < 0 && !tensor_files_add(files, path.text, err)) return false;
    }
    return true;
}

bool tensor_files_add_folder(TensorFiles *files, const char *folder, const char *stem, Error *err) {
    Path single = path_join(folder, strf("%s.safetensors", stem).text);
    Path index_path = path_join(folder, strf("%s.safetensors.index.json", stem).text);
    if (path_exists(single.text)) return tensor_files_add(files, single.text, err);
    if (!path_exists(index_path.text))
        return fail(err,
                    "%s has neither %s.safetensors nor its index; download the weights, convert .bin files to "
                    "safetensors, or make random ones with `lockstep init`",
                    path_shown(folder).text, stem);
    json_t *index = json_read_object(index_path.text, err);
    bool ok =
        index && add_shards(files, folder, path_shown(index_path.text).text, json_member(index, "weight_map"), err);
    json_decref(index);
    return ok;
}

void tensor_files_close(TensorFiles *files) {
    for (int i = 0; i < files->n_files; i++) free(files->paths[i]);
    for (int64_t i = 0; i < files->count; i++) free(files->tensors[i].name);
    free(files->paths);
    free(files->tensors);
    file_close(&files->open);
    *files = (TensorFiles){0};
}

const StoredTensor *tensor_find(const TensorFiles *files, const char *name) {
    StoredTensor key = {.name = (char *)name};
    return files->count ? bsearch(&key, files->tensors, files->count, sizeof key, by_name) : NULL;
}

static float f16_to_float(uint16_t half) {
    int exponent = half >> 10 & 31, fraction = half & 1023;
    float size = exponent ? ldexpf((float)(fraction + 1024), exponent - 25) : ldexpf((float)fraction, -24);
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return half & 0x8000 ? -size : size;
}

static void convert(void *out, Type type, const void *stored, StoredType stored_type, int64_t count) {
    Type plain = stored_type == STORED_F32 ? TYPE_F32 : TYPE_BF16;
    for (int64_t i = 0; i < count; i++) {
        bool half = stored_type == STORED_F16;
        store_element(out, i, type,
                      half ? f16_to_float(((const uint16_t *)stored)[i]) : load_element(stored, i, plain));
    }
}

bool tensor_read(TensorFiles *files, const StoredTensor *tensor, int64_t first, int64_t count, Type type, void *out,
                 Error *err) {
    assert(first >= 0 && first + count <= shape_elements(tensor->shape));
    const char *path = files->paths[tensor->file];
    if (!files->open.path || strcmp(files->open.path, path) != 0) {
        file_close(&files->open);
        if (!file_open(&files->open, path, err)) return false;
    }
    int64_t width = stored_bytes(tensor->type), offset = tensor->offset + first * width;
    if (tensor->type == (type == TYPE_F32 ? STORED_F32 : STORED_BF16))
        return file_read_at(&files->open, out, count * width, offset, err);

    enum { PIECE = 1 << 18 };
    void *piece = allocate(min64(count, PIECE), width);
    bool ok = true;
    for (int64_t done = 0; ok && done < count; done += PIECE) {
        int64_t n = min64(PIECE, count - done);
        ok = file_read_at(&files->open, piece, n * width, offset + done * width, err);
        convert(element_at(out, done, type), type, piece, tensor->type, n);
    }
    free(piece);
    return ok;
}

int64_t tensor_bytes(const StoredTensor *t) { return shape_elements(t->shape) * stored_bytes(t->type); }

bool tensor_copy(const TensorFiles *files, const StoredTensor *t, const File *to, int64_t offset, Error *err) {
    enum { PIECE = 16 << 20 };
    File from = {0};
    void *piece = allocate(min64(tensor_bytes(t), PIECE), 1);
    bool ok = file_open(&from, files->paths[t->file], err);
    for (int64_t done = 0; ok && done < tensor_bytes(t); done += PIECE) {
        int64_t n = min64(PIECE, tensor_bytes(t) - done);
        ok = file_read_at(&from, piece, n, t->offset + done, err) && file_write_at(to, piece, n, offset + done, err);
    }
    file_close(&from);
    free(piece);
    return ok;
}

int64_t tensor_header_add_copy(TensorHeader *header, const StoredTensor *t) {
    if (!header->entries) header->entries = json_object();
    json_t *sizes = json_array();
    for (int i = 0; i < t->shape.dimensions; i++) json_array_append_new(sizes, json_integer(t->shape.size[i]));
    json_int_t first = header->data_bytes, end = first + tensor_bytes(t);
    json_object_set_new(
        header->entries, t->name,
        json_pack("{ss so s[II]}", "dtype", stored_names[t->type], "shape", sizes, "data_offsets", first, end));
    header->data_bytes = end;
    return first;
}

int64_t tensor_header_add(TensorHeader *header, const char *name, Shape shape, Type type) {
    StoredTensor t = {.name = (char *)name, .shape = shape, .type = type == TYPE_F32 ? STORED_F32 : STORED_BF16};
    return tensor_header_add_copy(header, &t);
}

void tensor_header_finish(TensorHeader *header, Text *appended) {
    json_t *whole = json_pack("{s{ss}}", "__metadata__", "format", "pt");
    json_object_update(whole, header->entries);
    char *text = json_dumps(whole, JSON_COMPACT);
    uint64_t length = round_up(strlen(text), 8); /* padded with spaces, so that the data is aligned */
    text_append(appended, &length, sizeof length);
    text_printf(appended, "%-*s", (int)length, text);
    free(text);
    json_decref(whole);
    json_decref(header->entries);
    *header = (TensorHeader){0};
}
