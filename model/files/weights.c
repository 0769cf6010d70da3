#include "model/files/weights.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/memory.h"
#include "base/progress.h"
#include "base/random.h"
#include "model/files/resample.h"

void weight_source_close_files(WeightSource *source) {
    file_close(&source->state.open);
    file_close(&source->adapter.open);
    file_close(&source->model.open);
}

void weight_source_close(WeightSource *source) {
    tensor_files_close(&source->state);
    tensor_files_close(&source->adapter);
    tensor_files_close(&source->model);
}

/* Walks the tensors that meet a range of a buffer. Start with the first three fields. */
typedef struct {
    const Parameters *p;
    int buffer;
    Range range;
    int64_t next_tensor, next_run;

    const Tensor *tensor;
    int64_t in_tensor, in_range, count; /* so many elements, from these places in each */
} Overlap;

static bool next_overlap(Overlap *o) {
    Range tensors = o->p->info[o->buffer].tensors;
    while (o->next_tensor < range_size(tensors)) {
        o->tensor = &o->p->tensors[tensors.first + o->next_tensor];
        int64_t run = o->next_run++;
        if (o->next_run == o->tensor->runs) {
            o->next_tensor++;
            o->next_run = 0;
        }
        Range whole = tensor_run(o->p, o->tensor, run), both = range_overlap(whole, o->range);
        o->in_tensor = run * range_size(whole) + both.first - whole.first;
        o->in_range = both.first - o->range.first;
        o->count = range_size(both);
        if (o->count) return true;
    }
    return false;
}

/* Reading */

static float initial_value(const Parameters *p, const Tensor *t, uint64_t key, int64_t i) {
    if (t->init.kind == INIT_CONSTANT) return t->init.constant;
    if (t->init.kind == INIT_KAIMING_UNIFORM) return (2 * random_uniform(key, i) - 1) / sqrtf((float)t->shape.size[1]);
    float radius = sqrtf(-2 * logf(1 - random_uniform(key, 2 * i)));
    return (float)p->config->text.initializer_range * radius * cosf(2 * (float)M_PI * random_uniform(key, 2 * i + 1));
}

static float *read_whole(TensorFiles *files, const StoredTensor *stored, Error *err) {
    float *values = NEW(float, shape_elements(stored->shape));
    if (tensor_read(files, stored, 0, shape_elements(stored->shape), TYPE_F32, values, err)) return values;
    free(values);
    return NULL;
}

static bool read_resampled(const Overlap *o, TensorFiles *files, const StoredTensor *stored, Type type, void *out,
                           Error *err) {
    const VisionConfig *v = &o->p->config->vision;
    float *table = read_whole(files, stored, err);
    if (!table) return false;
    TileShape from = tile_shape(o->p->config, v->image_size);
    for (int64_t i = 0; i < o->count; i++)
        store_element(out, i, type, resampled_position(table, from, o->p->tile, v->width, o->in_tensor + i));
    free(table);
    return true;
}

static bool read_overlap(const Overlap *o, WeightSource *source, Type type, void *out, Error *err) {
    const Tensor *t = o->tensor;
    assert(t->adapter_name);
    TensorFiles *places[] = {&source->state, &source->adapter, &source->model};
    const char *names[] = {tensor_name(t, has_adapters(o->p)), t->adapter_name, t->copy_of ? t->copy_of : t->name};
    for (int i = 0; i < COUNT_OF(places); i++) {
        const StoredTensor *stored = names[i] ? tensor_find(places[i], names[i]) : NULL;
        if (stored && !shapes_equal(stored->shape, t->shape))
            return read_resampled(o, places[i], stored, type, out, err);
        if (stored) return tensor_read(places[i], stored, o->in_tensor, o->count, type, out, err);
    }
    uint64_t key = random_key(random_key(source->seed, DRAW_WEIGHTS), hash_string(0, t->adapter_name));
#pragma omp parallel for if (o->count > 100000)
    for (int64_t i = 0; i < o->count; i++) store_element(out, i, type, initial_value(o->p, t, key, o->in_tensor + i));
    progress_tick();
    return true;
}

bool weights_read(const Parameters *p, WeightSource *source, int buffer, Range range, Type type, void *out,
                  Error *err) {
    memset(out, 0, range_size(range) * type_bytes(type));
    for (Overlap o = {.p = p, .buffer = buffer, .range = range}; next_overlap(&o);)
        if (!read_overlap(&o, source, type, element_at(out, o.in_range, type), err)) return false;
    return true;
}

/* Merging */

/* weights[i] += scale * (B A)[first + i], for B (out, rank) and A (rank, in). */
static void add_low_rank(float *weights, Range part, const float *a, const float *b, int64_t in, LoraSize lora) {
    for (int64_t row = part.first / in; row * in < part.end; row++) {
        Range columns = range_overlap((Range){0, in}, (Range){part.first - row * in, part.end - row * in});
        for (int64_t r = 0; r < lora.rank; r++) {
            float factor = (float)lora.scale * b[row * lora.rank + r];
            for (int64_t c = columns.first; c < columns.end; c++)
                weights[row * in + c - part.first] += factor * a[r * in + c];
        }
    }
}

static bool merge_projection(const Parameters *p, WeightSource *source, const Projection *w, Range range, float *values,
                             Error *err) {
    for (const Adapter *adapter = w->adapters; adapter < w->adapters + w->n_adapters; adapter++) {
        int buffer = buffer_of(p, adapter->a);
        ParamArray a = p->arrays[adapter->a], b = p->arrays[adapter->b]; /* neighbours */
        float *both = NEW(float, b.offset + b.size - a.offset);
        bool ok = true;
        for (int64_t e = 0; ok && e < max64(p->buffers[buffer].experts, 1); e++) {
            int64_t start = p->arrays[w->weight].offset + e * expert_stride(p, w->weight) + adapter->first * w->in;
            int64_t block = e * expert_stride(p, adapter->a);
            Range part = range_overlap(range, (Range){start, start + adapter->out * w->in});
            if (!range_size(part)) continue;
            ok = weights_read(p, source, buffer, (Range){block + a.offset, block + b.offset + b.size}, TYPE_F32, both,
                              err);
            add_low_rank(values + part.first - range.first, (Range){part.first - start, part.end - start}, both,
                         both + b.offset - a.offset, w->in, lora_of(p, adapter->a));
        }
        free(both);
        if (!ok) return false;
    }
    return true;
}

bool weights_merge(const Parameters *p, WeightSource *source, int buffer, Range range, float *values, Error *err) {
    for (const Projection *w = p->adapted; w < p->adapted + p->n_adapted; w++)
        if (buffer_of(p, w->weight) == buffer && !merge_projection(p, source, w, range, values, err)) return false;
    return true;
}

/* Writing */

int copies_in_file(const Parameters *p, int buffer, FileKind kind) {
    return kind == FILE_OF_ADAPTER && p->tied && buffer == buffer_of(p, p->token_table) ? 2 : 1;
}

bool in_draft_head(const Config *config, const StoredTensor *t) {
    return config->draft_head && starts_with(t->name, config->draft_head);
}

/* The tensors are sorted by name, so these are neighbours. */
Copied draft_head_in(const Config *config, const TensorFiles *model) {
    Range found = {0, 0};
    for (int64_t i = 0; i < model->count; i++)
        if (in_draft_head(config, &model->tensors[i])) found = (Range){found.end ? found.first : i, i + 1};
    return (Copied){.from = model, .tensors = found};
}

bool weight_file_create(WeightFile *file, const Parameters *p, const char *path, const int *buffers, int n_buffers,
                        Copied copied, FileKind kind, Type type, Error *err) {
    *file = (WeightFile){.kind = kind, .type = type, .offsets = NEW(int64_t, p->n_tensors)};
    TensorHeader header = {0};
    for (const int *b = buffers; b < buffers + n_buffers; b++) {
        for (int64_t i = p->info[*b].tensors.first; i < p->info[*b].tensors.end; i++)
            file->offsets[i] = tensor_header_add(&header, tensor_name(&p->tensors[i], kind != FILE_OF_MODEL),
                                                 p->tensors[i].shape, type);
        if (copies_in_file(p, *b, kind) > 1)
            tensor_header_add(&header, strf(PEFT_PREFIX "%s.weight", p->config->text.head_root.memory).text,
                              tensor_of(p, p->token_table)->shape, type);
    }
    int64_t offset = header.data_bytes;
    for (int64_t i = copied.tensors.first; i < copied.tensors.end; i++)
        tensor_header_add_copy(&header, &copied.from->tensors[i]);
    Text start = {0};
    tensor_header_finish(&header, &start);
    for (int i = 0; i < p->n_tensors; i++) file->offsets[i] += start.size;
    bool ok = file_create(&file->file, path, err) && file_write_at(&file->file, start.data, start.size, 0, err);
    for (int64_t i = copied.tensors.first; ok && i < copied.tensors.end; i++) {
        ok = tensor_copy(copied.from, &copied.from->tensors[i], &file->file, start.size + offset, err);
        offset += tensor_bytes(&copied.from->tensors[i]);
    }
    free(start.data);
    return ok;
}

/* A second copy of a tensor lies right after the first. */
static bool write_copy(WeightFile *file, Overlap o, int copy, const void *values, Error *err) {
    int64_t width = type_bytes(file->type);
    Range pending = {0, 0}; /* of `values`: neighbours in both the buffer and the file go in one write */
    int64_t pending_offset = 0;
    for (bool more = true; more;) {
        more = next_overlap(&o);
        int64_t element = more ? copy * shape_elements(o.tensor->shape) + o.in_tensor : 0;
        int64_t offset = more ? file->offsets[o.tensor - o.p->tensors] + element * width : -1;
        if (o.in_range != pending.end || offset != pending_offset + range_size(pending) * width) {
            if (!file_write_at(&file->file, element_at(values, pending.first, file->type), range_size(pending) * width,
                               pending_offset, err))
                return false;
            pending.first = o.in_range;
            pending_offset = offset;
        }
        pending.end = o.in_range + o.count;
    }
    return true;
}

bool weight_file_write(WeightFile *file, const Parameters *p, int buffer, Range range, const void *values, Error *err) {
    for (int copy = 0; copy < copies_in_file(p, buffer, file->kind); copy++)
        if (!write_copy(file, (Overlap){.p = p, .buffer = buffer, .range = range}, copy, values, err)) return false;
    return true;
}

bool weight_file_finish(WeightFile *file, Error *err) {
    bool ok = file_sync(&file->file, err);
    file_close(&file->file);
    free(file->offsets);
    *file = (WeightFile){0};
    return ok;
}
