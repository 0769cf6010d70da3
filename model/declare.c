#include "model/declare.h"

#include <assert.h>
#include <stdio.h>

#include "base/memory.h"

static const Init ZEROS = {.kind = INIT_CONSTANT, .constant = 0};

Module root_module(const Parameters *p, RootName root) {
    return (Module){.disk = strf("%s", p->options.naming.memory_names ? root.memory : root.disk),
                    .memory = strf("%s", root.memory)};
}

Module tower_module(const Parameters *p) {
    const VisionConfig *v = &p->config->vision;
    Module module = root_module(p, v->root);
    if (v->wrapper && !p->options.naming.unwrapped) module.disk = submodule(module, v->wrapper).disk;
    return module;
}

Module submodule(Module parent, const char *name) {
    return (Module){.disk = strf("%s.%s", parent.disk.text, name), .memory = strf("%s.%s", parent.memory.text, name)};
}

static int add_buffer(Parameters *p, const char *name, Buffer buffer, BufferInfo info) {
    snprintf(buffer.name, sizeof buffer.name, "%.*s", NAME_BYTES - 1, name);
    static_assert((int)PARTS <= PARAM_GROUPS, "each part has a learning rate of its own");
    buffer.param_group = (int)info.part;
    int n_info = p->n_buffers;
    APPEND(p->info, n_info, info);
    APPEND(p->buffers, p->n_buffers, buffer);
    return p->n_buffers - 1;
}

Scope declare_buffer(Parameters *p, BufferSpec spec) {
    Buffer buffer = {.experts = spec.experts, .pool = spec.pool, .trained = spec.trained};
    BufferInfo info = {.part = spec.part, .module = format_string("%s", spec.module.memory.text), .adapters = -1};
    return (Scope){.parameters = p, .buffer = add_buffer(p, spec.name, buffer, info), .module = spec.module};
}

Scope scope_within(const Scope *s, const char *name) {
    return (Scope){.parameters = s->parameters, .buffer = s->buffer, .module = submodule(s->module, name)};
}

static Param add_array(Parameters *p, ParamArray array) {
    array.decays |= p->options.decay_everything;
    APPEND(p->arrays, p->n_arrays, array);
    return p->n_arrays - 1;
}

static void add_tensor(Parameters *p, Module module, const char *leaf, Tensor tensor) {
    Module name = submodule(module, leaf);
    if (tensor.role == TENSOR_OF_MODEL) tensor.name = format_string("%s", name.disk.text);
    tensor.adapter_name = format_string(PEFT_PREFIX "%s", name.memory.text);
    if (!tensor.stored_shape.dimensions) tensor.stored_shape = tensor.shape;
    if (tensor.heads.groups) tensor.runs = tensor.heads.groups * (tensor.heads.queries + 2);
    if (!tensor.runs) tensor.runs = 1;
    APPEND(p->tensors, p->n_tensors, tensor);
}

Param declare_tensor(const Scope *s, TensorSpec spec) {
    ParamArray array = {.buffer = s->buffer, .size = shape_elements(spec.shape), .decays = spec.decays};
    Param param = add_array(s->parameters, array);
    Tensor tensor = {.copy_of = spec.copy_of,
                     .shape = spec.shape,
                     .stored_shape = spec.stored_shape,
                     .param = param,
                     .init = spec.init};
    add_tensor(s->parameters, s->module, spec.name, tensor);
    return param;
}

/* Projections */

static int64_t experts_in(const Scope *s) { return s->parameters->buffers[s->buffer].experts; }

/* The linear's module; that of one expert, if the buffer has them. */
static Module module_of(const Scope *s, LinearSpec linear, int64_t expert) {
    return submodule(s->module, experts_in(s) ? strf("%ld.%s", expert, linear.name).text : linear.name);
}

static bool wants_adapter(const Scope *s, LinearSpec linear) {
    const Lora *lora = &s->parameters->options.lora;
    if (!lora->size[s->parameters->info[s->buffer].part].rank) return false;
    if (experts_in(s) && s->parameters->config->text.moe.always_fused) return false;
    Str module = module_of(s, linear, 0).memory;
    if (lora->existing) return tensor_find(lora->existing, strf(PEFT_PREFIX "%s." PEFT_LORA_A, module.text).text);
    if (is_saved_module(s->parameters, module.text)) return false;
    if (!lora->targets) return !experts_in(s);
    for (int i = 0; i < lora->n_targets; i++)
        if (strcmp(lora->targets[i], "all-linear") == 0 || ends_with(module.text, strf(".%s", lora->targets[i]).text))
            return true;
    return false;
}

/* The buffer of the scope's adapters, which is added with the first of them. */
static int adapters_of(const Scope *s) {
    Parameters *p = s->parameters;
    if (p->info[s->buffer].adapters >= 0) return p->info[s->buffer].adapters;
    Buffer base = p->buffers[s->buffer];
    Buffer buffer = {.experts = base.experts, .pool = base.pool + POOLS / 2, .trained = p->options.train_adapters};
    BufferInfo info = {.part = p->info[s->buffer].part, .adapters = -1, .is_adapters = true};
    int added = add_buffer(p, strf("%s.lora", base.name).text, buffer, info);
    p->info[s->buffer].adapters = added;
    return added;
}

/* `first` is the linear's first output among the projection's. */
static void add_adapter(const Scope *s, Projection *w, LinearSpec linear, HeadGroups heads, int64_t first) {
    Parameters *p = s->parameters;
    int buffer = adapters_of(s);
    int64_t rank = lora_of(p, w->weight).rank;
    Tensor a = {.role = TENSOR_LORA_A, .shape = SHAPE(rank, w->in), .init.kind = INIT_KAIMING_UNIFORM};
    Tensor b = {.role = TENSOR_LORA_B, .shape = SHAPE(linear.out, rank), .heads = heads, .init = ZEROS};
    a.param = add_array(p, (ParamArray){.buffer = buffer, .size = rank * w->in, .decays = true});
    b.param = add_array(p, (ParamArray){.buffer = buffer, .size = linear.out * rank, .decays = true});
    for (int64_t expert = 0; expert < max64(experts_in(s), 1); expert++) {
        a.expert = expert;
        b.expert = expert;
        add_tensor(p, module_of(s, linear, expert), PEFT_LORA_A, a);
        add_tensor(p, module_of(s, linear, expert), PEFT_LORA_B, b);
    }
    w->adapters[w->n_adapters++] = (Adapter){.a = a.param, .b = b.param, .first = first, .out = linear.out};
}

static void add_linear(const Scope *s, const Projection *w, LinearSpec linear, HeadGroups heads, int64_t first) {
    Tensor weight = {.shape = SHAPE(linear.out, w->in), .param = w->weight, .within = first * w->in, .heads = heads};
    Tensor bias = {.shape = SHAPE(linear.out), .param = w->bias, .within = first, .heads = heads, .init = ZEROS};
    for (int64_t expert = 0; expert < max64(experts_in(s), 1); expert++) {
        weight.expert = expert;
        add_tensor(s->parameters, module_of(s, linear, expert), "weight", weight);
    }
    if (w->bias) add_tensor(s->parameters, module_of(s, linear, 0), "bias", bias);
}

Projection declare_projection(const Scope *s, ProjectionSpec spec) {
    Parameters *p = s->parameters;
    Projection w = {.in = spec.in};
    for (int i = 0; i < MAX_STACKED; i++) w.out += spec.linears[i].out;
    w.weight = add_array(p, (ParamArray){.buffer = s->buffer, .size = w.out * w.in, .decays = true});
    if (spec.bias) w.bias = add_array(p, (ParamArray){.buffer = s->buffer, .size = w.out});

    int64_t experts = experts_in(s), first = 0;
    bool fused = experts && p->options.naming.fused_experts;
    if (fused) {
        w.transposed = p->options.naming.transposed;
        Shape shape = w.transposed ? SHAPE(experts, w.in, w.out) : SHAPE(experts, w.out, w.in);
        add_tensor(p, s->module, spec.fused_name, (Tensor){.shape = shape, .param = w.weight, .runs = experts});
    }
    for (int i = 0; i < MAX_STACKED && spec.linears[i].name; i++) {
        if (!fused) add_linear(s, &w, spec.linears[i], spec.heads, first);
        if (wants_adapter(s, spec.linears[i])) add_adapter(s, &w, spec.linears[i], spec.heads, first);
        first += spec.linears[i].out;
    }
    if (w.n_adapters) APPEND(p->adapted, p->n_adapted, w);
    return w;
}
