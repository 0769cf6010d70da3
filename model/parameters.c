#include "model/parameters.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"

enum { ARRAY_ALIGNMENT = 64 }; /* elements, so that every array can be read 16 bytes at a time */

static double alpha_divisor(const Lora *lora, int64_t rank) {
    return lora->rank_stabilised ? sqrt((double)rank) : (double)rank;
}

LoraSize lora_size(const Lora *lora, int64_t rank, double alpha) {
    return (LoraSize){.rank = rank, .scale = alpha / alpha_divisor(lora, rank)};
}

double lora_alpha(const Lora *lora, LoraSize size) { return size.scale * alpha_divisor(lora, size.rank); }

void parameters_begin(Parameters *p, const Config *config, const ParameterOptions *options) {
    *p = (Parameters){.config = config, .options = *options, .tile = tile_shape(config, options->image_size)};
    APPEND(p->arrays, p->n_arrays, (ParamArray){.buffer = -1}); /* Param 0 */
    const TextConfig *text = &config->text;
    Str table = strf("%s.%s", text->root.memory, text->names->embedding);
    if (!options->lora.existing) /* an adapter's config says whether it unties them */
        p->options.untie_head = is_saved_module(p, table.text) || is_saved_module(p, text->head_root.memory);
}

/* Adapters take the place of a part's own training. */
static void freeze_adapted_parts(Parameters *p) {
    for (Part part = 0; part < PARTS; part++) {
        if (!part_has_adapters(p, part)) continue;
        for (int b = 0; b < p->n_buffers; b++)
            if (p->info[b].part == part && !p->info[b].is_adapters) p->buffers[b].trained = false;
    }
}

static void train_saved_modules(Parameters *p) {
    for (int b = 0; b < p->n_buffers; b++)
        if (p->info[b].module && is_saved_module(p, p->info[b].module)) p->buffers[b].trained = true;
}

static void place_array(Parameters *p, ParamArray *array) {
    Buffer *buffer = &p->buffers[array->buffer];
    array->offset = buffer->size;
    buffer->size += round_up(array->size, ARRAY_ALIGNMENT);
}

/* Within a buffer the arrays that decay come first, so that the optimiser needs one boundary and no mask. */
static void place_arrays(Parameters *p) {
    for (Param param = 1; param < p->n_arrays; param++)
        if (p->arrays[param].decays) place_array(p, &p->arrays[param]);
    for (int b = 0; b < p->n_buffers; b++) p->buffers[b].decayed = p->buffers[b].size;
    for (Param param = 1; param < p->n_arrays; param++)
        if (!p->arrays[param].decays) place_array(p, &p->arrays[param]);

    for (Buffer *buffer = p->buffers; buffer < p->buffers + p->n_buffers; buffer++) {
        if (!buffer->experts) continue;
        buffer->size *= buffer->experts; /* so far it was one expert's block */
        buffer->decayed = buffer->size;  /* an expert is only matrices */
    }
}

static int by_place(const void *left, const void *right, void *parameters) {
    const Parameters *p = parameters;
    const Tensor *a = left, *b = right;
    int64_t order = buffer_of(p, a->param) - buffer_of(p, b->param);
    if (order == 0) order = tensor_run(p, a, 0).first - tensor_run(p, b, 0).first;
    return (order > 0) - (order < 0);
}

static void sort_tensors(Parameters *p) {
    qsort_r(p->tensors, p->n_tensors, sizeof *p->tensors, by_place, p);
    for (int i = 0; i < p->n_tensors; i++) {
        Range *range = &p->info[buffer_of(p, p->tensors[i].param)].tensors;
        if (range->end == 0) range->first = i;
        range->end = i + 1;
    }
}

void parameters_finish(Parameters *p) {
    freeze_adapted_parts(p);
    train_saved_modules(p);
    place_arrays(p);
    sort_tensors(p);
}

void parameters_free(Parameters *p) {
    for (int i = 0; i < p->n_tensors; i++) {
        free(p->tensors[i].name);
        free(p->tensors[i].adapter_name);
    }
    for (int b = 0; b < p->n_buffers; b++) free(p->info[b].module);
    free(p->buffers);
    free(p->info);
    free(p->arrays);
    free(p->tensors);
    free(p->adapted);
    *p = (Parameters){0};
}

int64_t parameters_count(const Parameters *p, bool trained_only) {
    int64_t count = 0;
    for (const Tensor *t = p->tensors; t < p->tensors + p->n_tensors; t++)
        if (!trained_only || p->buffers[buffer_of(p, t->param)].trained) count += shape_elements(t->shape);
    return count;
}

static bool is_within(const char *name, const char *module) {
    return strstr(strf(".%s.", name).text, strf(".%s.", module).text) != NULL;
}

/* Whether it is the weight of an nn.Embedding. Other position tables are bare parameters. */
static bool is_position_embedding(const VisionConfig *vision, const char *name) {
    if (vision->position_table_side) return is_within(name, vision->names->position_table);
    return vision->layers && ends_with(name, vision->names->positions) && ends_with(name, ".weight");
}

bool saves_module(const Parameters *p, const char *word, const char *name) {
    if (strcmp(word, "all-norm") == 0) return strstr(name, "norm") != NULL;
    if (strcmp(word, "all-embedding") == 0)
        return is_within(name, p->config->text.names->embedding) || is_position_embedding(&p->config->vision, name);
    return is_within(name, word);
}

bool is_saved_module(const Parameters *p, const char *name) {
    for (int i = 0; i < p->options.lora.n_saved; i++)
        if (saves_module(p, p->options.lora.saved[i], name)) return true;
    return false;
}

bool part_has_adapters(const Parameters *p, Part part) {
    for (int i = 0; i < p->n_adapted; i++)
        if (part_of(p, p->adapted[i].weight) == part) return true;
    return false;
}

bool has_gradient(const Parameters *p, Param param) {
    int buffer = buffer_of(p, param), adapters = p->info[buffer].adapters;
    return p->buffers[buffer].trained || (adapters >= 0 && p->buffers[adapters].trained);
}

int64_t expert_stride(const Parameters *p, Param param) {
    const Buffer *buffer = &p->buffers[buffer_of(p, param)];
    return buffer->experts ? buffer->size / buffer->experts : 0;
}

const Tensor *tensor_of(const Parameters *p, Param param) {
    const Tensor *t = p->tensors;
    while (t->param != param) t++;
    return t;
}

/* From a head's place on disk to its place in the buffer. */
static int64_t place_of_head(HeadGroups heads, int64_t stored) {
    int64_t group = stored / (heads.queries + 2), member = stored % (heads.queries + 2);
    return member < heads.queries ? group * heads.queries + member : member * heads.groups + group;
}

Range tensor_run(const Parameters *p, const Tensor *t, int64_t run) {
    int64_t size = shape_elements(t->shape) / t->runs, first = p->arrays[t->param].offset + t->within;
    if (t->heads.groups)
        first += place_of_head(t->heads, run) * size;
    else
        first += (t->expert + run) * expert_stride(p, t->param);
    return (Range){first, first + size};
}
