#include "train/model_files.h"

#include <stdlib.h>

#include "base/hash.h"
#include "base/memory.h"
#include "model/files/adapter.h"
#include "model/files/check.h"

static bool check_experts(const MoeConfig *moe, const Options *o, Error *err) {
    if (o->expert_parallel_size <= max64(moe->experts, 1)) return true;
    return fail(err, "--expert_parallel_size %ld: this model has %ld experts per layer; use at most %ld",
                o->expert_parallel_size, moe->experts, max64(moe->experts, 1));
}

static Lora lora_from_flags(const Options *o) {
    Lora lora = {.dropout = o->lora_dropout};
    if (o->tuner_type == TUNER_FULL) { /* InternVL's flags, whose alpha is twice the rank */
        lora.size[PART_TOWER] = (LoraSize){.rank = o->use_backbone_lora, .scale = 2};
        lora.size[PART_TEXT] = (LoraSize){.rank = o->use_llm_lora, .scale = 2};
        return lora;
    }
    lora.rank_stabilised = o->use_rslora;
    LoraSize size = lora_size(&lora, o->lora_rank, o->lora_alpha);
    if (o->tuner_type == TUNER_LORA && !o->freeze_backbone) lora.size[PART_TOWER] = size;
    if (o->tuner_type == TUNER_LORA && !o->freeze_mlp) lora.size[PART_CONNECTOR] = size;
    if (!o->freeze_llm) lora.size[PART_TEXT] = size;
    lora.targets = o->target_modules.items;
    lora.n_targets = o->target_modules.count;
    lora.saved = o->modules_to_save.items;
    lora.n_saved = o->modules_to_save.count;
    return lora;
}

static void choose_what_is_trained(ParameterOptions *wanted, const Options *o) {
    int64_t layers = o->config->vision.layers, from = o->unfreeze_vit_layers;
    bool full = o->tuner_type != TUNER_LORA;
    wanted->lora = lora_from_flags(o);
    wanted->train_adapters = true;
    wanted->train_patches = full && !o->freeze_backbone;
    wanted->train_connector = full && !o->freeze_mlp;
    wanted->train_text = o->tuner_type == TUNER_FULL && !o->freeze_llm;
    wanted->train_head = o->unfreeze_lm_head;
    if (from != 0)
        wanted->trained_vision_layers = from < 0 ? -from : layers - from; /* as Python slices layers[from:] */
    if (wanted->train_patches) wanted->trained_vision_layers = layers;
    wanted->decay_everything = o->decay_everything;
    wanted->disable_dropout = o->data.pairs && o->disable_dropout;
}

/* As in peft, an adapter's own list holds. InternVL's flags, and the first release, leave those modules as they are. */
static void take_saved_modules(ModelFiles *files, const Options *o, Lora *lora) {
    const json_t *words = json_member(files->adapter_config, "modules_to_save");
    Strings *saved = &files->saved_modules;
    for (size_t i = 0; o->tuner_type != TUNER_FULL && !o->legacy_flags && i < json_array_size(words); i++) {
        const char *word = json_string_value(json_array_get(words, i));
        if (word) APPEND(saved->items, saved->count, (char *)word);
    }
    lora->saved = saved->items;
    lora->n_saved = saved->count;
}

static bool open_adapter(ModelFiles *files, const Options *o, ParameterOptions *wanted, Error *err) {
    wanted->lora.existing = &files->source.adapter;
    if (!adapter_files_add(&files->source.adapter, o->adapters, err)) return false;
    files->adapter_config = adapter_config_read(o->adapters, o->config, wanted, err);
    return files->adapter_config != NULL;
}

/* A hub name as it is, and a folder by a path that leads to it from anywhere. */
static char *name_for_adapter(const Options *o) {
    char *absolute = o->model_name[0] == '/' ? NULL : realpath(o->model_name, NULL);
    return absolute ? absolute : format_string("%s", o->model_name);
}

static bool adapts(const Parameters *p, const char *target) {
    for (const Tensor *t = p->tensors; t < p->tensors + p->n_tensors; t++)
        if (ends_with(t->adapter_name, strf(".%s." PEFT_LORA_A, target).text)) return true;
    return strcmp(target, "all-linear") == 0;
}

static const char *last_word(const char *module) {
    const char *dot = strrchr(module, '.');
    return dot ? dot + 1 : module;
}

/* No flag that asks for adapters may go without effect. */
static bool check_adapted(const Parameters *p, const Options *o, Error *err) {
    bool by_tuner = o->tuner_type != TUNER_FULL;
    const AttentionNames *attention = &p->config->text.names->attention;
    if ((by_tuner || o->use_llm_lora || o->use_backbone_lora || o->merge_lora) && !has_adapters(p))
        return fail(err,
                    "no module of this model gets an adapter; "
                    "check the LoRA flags, the --freeze flags, and that --target_modules names its modules, such as %s",
                    last_word(attention->qkv ? attention->qkv : attention->q));
    for (int i = 0; by_tuner && !o->adapters && i < o->target_modules.count; i++)
        if (!adapts(p, o->target_modules.items[i]))
            return fail(err,
                        "--target_modules %s names no attention, MLP, expert or projector layer of a part that is "
                        "not frozen; leave it out, or train it whole by --modules_to_save%s",
                        escaped(o->target_modules.items[i]).text,
                        p->config->text.moe.always_fused ? ". This model's routed experts take no adapter" : "");
    bool lacks_tower = o->use_backbone_lora && !part_has_adapters(p, PART_TOWER);
    bool lacks_text = o->use_llm_lora && !part_has_adapters(p, PART_TEXT);
    if (o->adapters && (lacks_tower || lacks_text))
        return fail(err, "--%s: --adapters %s has none for that part, and none is added; merge it first",
                    lacks_text ? "use_llm_lora" : "use_backbone_lora", o->adapters);
    return true;
}

/* A buffer is trained whole or not at all, so a word may not name only some of its tensors. */
static bool check_saved_module(const Parameters *p, const char *word, Error *err) {
    bool of_adapter = p->options.lora.existing != NULL, names_any = false;
    for (const Tensor *t = p->tensors; t < p->tensors + p->n_tensors; t++) {
        if (t->role != TENSOR_OF_MODEL || !saves_module(p, word, t->adapter_name + strlen(PEFT_PREFIX))) continue;
        const char *module = p->info[buffer_of(p, t->param)].module;
        if (!is_saved_module(p, module))
            return fail(err, "%s %s names a piece of a layer, %s, and a layer is trained whole or not at all; %s",
                        of_adapter ? "the adapter's modules_to_save:" : "--modules_to_save", escaped(word).text, module,
                        of_adapter ? "merge the adapter first, or keep its modules frozen by --legacy_flags True"
                                   : "name the layer, or leave the word out");
        names_any = true;
    }
    if (names_any || of_adapter) return true;
    return fail(err, "--modules_to_save %s names nothing in this model; give whole modules, such as %s, %s or layers.0",
                escaped(word).text, p->config->text.names->embedding, last_word(p->config->text.head_root.memory));
}

static bool check_unfrozen(const Network *n, const Options *o, Error *err) {
    if (!o->unfreeze_vit_layers || !n->has_vision) return true;
    for (int i = 0; i < n->tower.n_layers; i++)
        if (is_trained(n->parameters, n->tower.layers[i].attention.qkv.weight)) return true;
    if (part_has_adapters(n->parameters, PART_TOWER))
        return fail(err,
                    "--unfreeze_vit_layers cannot train layers that have adapters; leave it out, or freeze the tower");
    return fail(err,
                "--unfreeze_vit_layers %ld names none of the %ld vision layers that run, numbered from 0; change it",
                o->unfreeze_vit_layers, n->tower.n_layers);
}

bool model_files_open(ModelFiles *files, const Options *o, unsigned use, Error *err) {
    *files = (ModelFiles){.base_model = name_for_adapter(o), .source.seed = o->data.seed};
    WeightSource *source = &files->source;
    Parameters *p = &files->parameters;
    if (!check_experts(&o->config->text.moe, o, err)) return false;
    if ((use & WITH_WEIGHTS) && !tensor_files_add_folder(&source->model, o->model_name_or_path, "model", err))
        return false;

    ParameterOptions wanted = {.naming = naming_of(o->config, &source->model),
                               .image_size = o->data.force_image_size,
                               .vision_layers = o->vision_layers};
    if (use & FOR_TRAINING) choose_what_is_trained(&wanted, o);
    if (o->adapters && !open_adapter(files, o, &wanted, err)) return false;
    if (o->adapters && (use & FOR_TRAINING)) take_saved_modules(files, o, &wanted.lora);
    files->network = network_declare(p, o->config, &wanted);

    if ((use & WITH_WEIGHTS) && !weights_check_model(p, &source->model, err)) return false;
    if (o->adapters && !weights_check_adapter(p, &source->adapter, err)) return false;
    if (!(use & FOR_TRAINING)) return true;
    if (!check_adapted(p, o, err) || !check_unfrozen(&files->network, o, err)) return false;
    for (int i = 0; i < wanted.lora.n_saved; i++)
        if (!check_saved_module(p, wanted.lora.saved[i], err)) return false;
    return parameters_count(p, true) > 0 ||
           fail(err, "every part of the model is frozen; set one of the --freeze flags to False");
}

void model_files_close(ModelFiles *files) {
    network_free(&files->network);
    parameters_free(&files->parameters);
    weight_source_close(&files->source);
    json_decref(files->adapter_config);
    json_decref(files->companions);
    free(files->companion_notes.data);
    free(files->saved_modules.items);
    free(files->base_model);
}

bool check_model_for_gpu(const Config *config, Error *err) {
    int64_t sizes[] = {config->text.attention.head_dim, config->vision.attention.head_dim}; /* 0 with no tower */
    for (int i = 0; i < COUNT_OF(sizes); i++)
        if (sizes[i] > MAX_CUDA_HEAD_DIM)
            return fail(err,
                        "this model has attention heads of size %ld, and the CUDA kernels take up to %d; "
                        "use --device cpu",
                        sizes[i], MAX_CUDA_HEAD_DIM);
    int64_t linear = config->text.deltanet.head_dim;
    return !linear || linear == CUDA_DELTA_HEAD_DIM ||
           fail(err, "this model has DeltaNet heads of size %ld, and the CUDA kernels take only %d; use --device cpu",
                linear, CUDA_DELTA_HEAD_DIM);
}

bool check_longest_sample(const Config *config, int64_t tokens, Error *err) {
    int64_t most = config->text.rope.original_positions;
    if (config->text.rope.scaling != ROPE_DYNAMIC || tokens <= most) return true;
    return fail(err,
                "a sample has up to %ld tokens, and this model's dynamic RoPE scaling, which lockstep lacks, "
                "starts past %ld; use --max_seq_length %ld",
                tokens, most, most);
}

bool model_fingerprint(ModelFiles *files, uint64_t *fingerprint, Error *err) {
    const Config *config = files->parameters.config;
    const char *name;
    json_t *file;
    *fingerprint = 0;
    json_object_foreach(config->files, name, file) {
        char *json = json_dumps(file, JSON_SORT_KEYS);
        *fingerprint = hash_string(*fingerprint, json);
        free(json);
    }
    return weights_hash_sample(config, &files->source.model, fingerprint, err) &&
           weights_hash_sample(config, &files->source.adapter, fingerprint, err);
}
