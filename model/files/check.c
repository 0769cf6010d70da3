#include "model/files/check.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/memory.h"
#include "model/files/weights.h"

/* Transformers 5 saves such a release the usual way round, under the same names. At most one of the two is square. */
static bool is_transposed(const TextConfig *text, const StoredTensor *t) {
    const DecoderNames *names = text->names;
    if (t->shape.dimensions != 3 || t->shape.size[1] == t->shape.size[2]) return false;
    if (ends_with(t->name, strf(".%s.%s", names->experts, names->gated_mlp.fused_gate_up).text))
        return t->shape.size[1] == text->width;
    return ends_with(t->name, strf(".%s.%s", names->experts, names->gated_mlp.fused_down).text) &&
           t->shape.size[2] == text->width;
}

Naming naming_of(const Config *config, const TensorFiles *files) {
    const DecoderNames *names = config->text.names;
    Str in_memory = strf("%s.", config->text.root.memory);
    Str fused = strf(".%s.%s", names->experts, names->gated_mlp.fused_gate_up);
    const MoeConfig *moe = &config->text.moe;
    if (files->count == 0) return (Naming){.fused_experts = moe->always_fused, .transposed = moe->transposed};
    const char *wrapper = config->vision.wrapper;
    Naming naming = {.unwrapped = wrapper != NULL};
    for (int64_t i = 0; i < files->count; i++) {
        if (in_draft_head(config, &files->tensors[i])) continue; /* its experts may be laid out otherwise */
        naming.memory_names |= starts_with(files->tensors[i].name, in_memory.text);
        if (wrapper && strstr(files->tensors[i].name, strf(".%s.", wrapper).text)) naming.unwrapped = false;
        naming.fused_experts |= ends_with(files->tensors[i].name, fused.text);
        naming.transposed |= moe->transposed && is_transposed(&config->text, &files->tensors[i]);
    }
    return naming;
}

typedef enum { UNWANTED, OPTIONAL, NEEDED } Need;

/* A head that is saved beside a tied table is left unread, so it must be a copy. Rows are compared at intervals. */
static bool check_tied_head(const Parameters *p, TensorFiles *files, bool in_adapter, const StoredTensor *head,
                            Error *err) {
    const StoredTensor *table = tensor_find(files, tensor_name(tensor_of(p, p->token_table), in_adapter));
    bool same = table && shapes_equal(table->shape, head->shape);
    int64_t size = shape_elements(head->shape);
    for (int64_t at = 0; same && at < size; at += ceil_div(size, 64)) {
        float a[256], b[256];
        int64_t count = min64(COUNT_OF(a), size - at);
        if (!tensor_read(files, head, at, count, TYPE_F32, a, err) ||
            !tensor_read(files, table, at, count, TYPE_F32, b, err))
            return false;
        for (int64_t i = 0; i < count; i++) same &= a[i] == b[i];
    }
    return same || fail(err,
                        "%s: tensor %s differs from the token table, to which the config ties it; "
                        "use a model with tie_word_embeddings false",
                        files->paths[head->file], escaped(head->name).text);
}

static bool check_tensor(const TensorFiles *files, const Tensor *t, const char *name, Need need, bool *used,
                         Error *err) {
    const StoredTensor *stored = tensor_find(files, name);
    if (!stored && need == NEEDED)
        return fail(err, "%s: tensor %s is missing; check that the weights are whole and belong to this config",
                    path_parent(files->paths[0]).text, name);
    if (!stored) return true;
    used[stored - files->tensors] = true;
    if (shapes_equal(stored->shape, t->shape) || shapes_equal(stored->shape, t->stored_shape)) return true;
    return fail(err, "%s: tensor %s has shape %s, but the config gives %s; use the config that came with these weights",
                files->paths[stored->file], name, shape_text(stored->shape).text, shape_text(t->stored_shape).text);
}

/* Some tools save a tied head, and RoPE's frequencies, although neither is a parameter. */
static bool check_surplus(const Parameters *p, TensorFiles *files, bool in_adapter, const StoredTensor *stored,
                          Error *err) {
    const TextConfig *text = &p->config->text;
    if (text->tied && ends_with(stored->name, strf("%s.weight", text->head_root.memory).text))
        return check_tied_head(p, files, in_adapter, stored, err);
    if (in_adapter && (strstr(stored->name, ".base_layer.") || strstr(stored->name, ".lora_embedding_")))
        return fail(err,
                    "%s: tensor %s belongs to LoRA on the token table or the head, which lockstep lacks; merge this "
                    "adapter with peft first",
                    files->paths[stored->file], escaped(stored->name).text);
    if (!in_adapter && in_draft_head(p->config, stored)) return true;
    return fnmatch(text->names->ignored, stored->name, 0) == 0 ||
           fail(err, "%s: tensor %s has no place in this model; check that the weights belong to this config",
                files->paths[stored->file], escaped(stored->name).text);
}

static bool check(const Parameters *p, TensorFiles *files, bool in_adapter,
                  Need (*need)(const Parameters *, int buffer), Error *err) {
    if (!files->n_files) return fail(err, "the index of the weights names no file; download it again");
    bool *used = NEW(bool, files->count), ok = true;
    for (const Tensor *t = p->tensors; ok && t < p->tensors + p->n_tensors; t++) {
        Need wanted = need(p, buffer_of(p, t->param));
        if (t->copy_of && !in_adapter) continue;
        if (wanted != UNWANTED) ok = check_tensor(files, t, tensor_name(t, in_adapter), wanted, used, err);
    }
    for (int64_t i = 0; ok && i < files->count; i++)
        if (!used[i]) ok = check_surplus(p, files, in_adapter, &files->tensors[i], err);
    free(used);
    return ok;
}

static Need model_needs(const Parameters *p, int b) { return p->info[b].is_adapters ? UNWANTED : NEEDED; }
static Need adapter_needs(const Parameters *p, int b) { return p->info[b].is_adapters ? NEEDED : OPTIONAL; }
static Need state_needs(const Parameters *p, int b) { return p->buffers[b].trained ? NEEDED : OPTIONAL; }

bool weights_check_model(const Parameters *p, TensorFiles *files, Error *err) {
    return check(p, files, false, model_needs, err);
}
bool weights_check_adapter(const Parameters *p, TensorFiles *files, Error *err) {
    return check(p, files, true, adapter_needs, err);
}
bool weights_check_state(const Parameters *p, TensorFiles *files, Error *err) {
    return check(p, files, has_adapters(p), state_needs, err);
}

/* The start of every tensor, but of separate experts only the first of each layer. */
bool weights_hash_sample(const Config *config, TensorFiles *files, uint64_t *hash, Error *err) {
    Str any_expert = strf(".%s.", config->text.names->experts), first_expert = strf("%s0.", any_expert.text);
    float values[256];
    for (int64_t i = 0; i < files->count; i++) {
        const char *name = files->tensors[i].name;
        if (strstr(name, any_expert.text) && ends_with(name, ".weight") && !strstr(name, first_expert.text)) continue;
        int64_t count = min64(shape_elements(files->tensors[i].shape), COUNT_OF(values));
        if (!tensor_read(files, &files->tensors[i], 0, count, TYPE_F32, values, err)) return false;
        *hash = hash_bytes(*hash, values, count * sizeof *values);
    }
    return true;
}
