/* Under transformers 5 a layer's experts are two tensors, gate_up_proj and down_proj. peft joins our matrices, which
 * are one pair for each expert and projection, as it loads them. It needs to be told of those tensors, of the doubled
 * rank of the first, and of no dropout. Under transformers 4 the same keys match nothing, and do no harm. */
#include "model/files/adapter.h"

#include <stdlib.h>
#include <strings.h>

#include "base/path.h"

/* Reading */

static bool is_off(const json_t *value) {
    return !value || json_is_false(value) || (json_is_string(value) && strcmp(json_string_value(value), "none") == 0) ||
           (json_is_object(value) && !json_object_size(value)) || (json_is_array(value) && !json_array_size(value));
}

static bool check_plain(const json_t *config, Error *err) {
    static const char *const variants[] = {"use_dora",
                                           "bias",
                                           "lora_bias",
                                           "fan_in_fan_out",
                                           "layer_replication",
                                           "trainable_token_indices",
                                           "alora_invocation_tokens",
                                           "use_qalora",
                                           "use_bdlora",
                                           "arrow_config",
                                           "kasa_config",
                                           "monteclora_config"};
    if (strcmp(json_member_string(config, "peft_type", ""), "LORA") != 0) return fail(err, "peft_type must be LORA");
    for (int i = 0; i < COUNT_OF(variants); i++)
        if (!is_off(json_member(config, variants[i])))
            return fail(err, "%s is set, and lockstep has plain LoRA only; merge this adapter with peft first",
                        variants[i]);
    return true;
}

/* The other ways, such as PiSSA, OLoRA and LoftQ, take the adapter's first value out of the model's weights. */
static bool check_initialisation(const json_t *config, Error *err) {
    static const char *const harmless[] = {"gaussian", "eva", "orthogonal", "nora", "mica"};
    const char *init = json_member_string(config, "init_lora_weights", harmless[0]);
    for (int i = 0; i < COUNT_OF(harmless); i++)
        if (strcasecmp(init, harmless[i]) == 0) return true;
    return fail(err,
                "init_lora_weights is %s, so peft changes the model's own weights as it loads this adapter, which "
                "lockstep cannot. Give the plain LoRA that ms-swift saves beside it, under converted/, or merge it "
                "with peft first",
                escaped(init).text);
}

static bool has_separate_experts(const TensorFiles *files, const DecoderNames *names) {
    Str first_expert = strf(".%s.0.", names->experts);
    for (int64_t i = 0; i < files->count; i++)
        if (strstr(files->tensors[i].name, first_expert.text)) return true;
    return false;
}

/* The uses of patterns that lockstep writes, and reads: the fused experts' rank, and another for the vision tower. */
static bool parse_patterns(const json_t *config, const Config *model, Lora *lora, Error *err) {
    const json_t *ranks = json_member(config, "rank_pattern"), *alphas = json_member(config, "alpha_pattern");
    size_t known = 0;
    if (has_separate_experts(lora->existing, model->text.names)) {
        if (json_member(ranks, model->text.names->gated_mlp.fused_gate_up)) known++;
    } else if (!is_off(json_member(config, "target_parameters"))) {
        return fail(err, "target_parameters is set, and lockstep adapts each expert's projections apart, not the "
                         "fused tensors of transformers 5; merge this adapter with peft first");
    }
    const char *tower = model->vision.layers ? model->vision.names->any_module : "";
    int64_t rank = json_integer_value(json_member(ranks, tower));
    double alpha = json_number_value(json_member(alphas, tower));
    if (rank >= 1 && rank <= 4096 && alpha > 0) {
        lora->size[PART_TOWER] = lora_size(lora, rank, alpha);
        known++;
    }
    return (json_object_size(ranks) == known && json_object_size(alphas) == known) ||
           fail(err, "rank_pattern and alpha_pattern are not supported; merge this adapter with peft first");
}

static bool parse_sizes(const json_t *config, Lora *lora, Error *err) {
    int64_t rank = json_integer_value(json_member(config, "r"));
    double alpha = json_number_value(json_member(config, "lora_alpha"));
    lora->dropout = json_number_value(json_member(config, "lora_dropout"));
    lora->rank_stabilised = !is_off(json_member(config, "use_rslora"));
    if (rank < 1 || rank > 4096 || alpha <= 0 || lora->dropout < 0 || lora->dropout >= 1)
        return fail(err, "r must be from 1 to 4096, lora_alpha positive, and lora_dropout from 0 to below 1");
    for (Part part = 0; part < PARTS; part++) lora->size[part] = lora_size(lora, rank, alpha);
    return true;
}

/* Its own config had neither of these keys. One that it took over from peft is known by the files around it. */
static bool is_of_first_release(const json_t *config, const char *folder) {
    if (!json_member(config, "inference_mode") && !json_member(config, "ensure_weight_tying")) return true;
    return (folder_has(folder, "run.json") || folder_has(folder, "manifest.txt")) && !folder_has(folder, "args.json");
}

/* peft gives each saved module a copy of its own, which parts a tied head from its table. The first release saved the
 * table alone, by its full name, and meant it for both. */
static bool unties_head(const json_t *config, const char *folder, const TextConfig *text) {
    if (!text->tied || !is_off(json_member(config, "ensure_weight_tying"))) return false;
    const json_t *modules = json_member(config, "modules_to_save");
    Str table = strf("%s.%s", text->root.memory, text->names->embedding);
    for (size_t i = 0; i < json_array_size(modules); i++) {
        const char *module = json_string_value(json_array_get(modules, i));
        if (!module || (strcmp(module, table.text) == 0 && is_of_first_release(config, folder))) continue;
        if (ends_with(table.text, module) || ends_with(text->head_root.memory, module)) return true;
    }
    return false;
}

bool adapter_files_add(TensorFiles *files, const char *folder, Error *err) {
    Path vision = path_join(folder, "vit.safetensors"); /* what ms-swift's lora_llm has trained in full */
    return tensor_files_add_folder(files, folder, "adapter_model", err) &&
           (!path_exists(vision.text) || tensor_files_add(files, vision.text, err));
}

json_t *adapter_config_read(const char *folder, const Config *model, ParameterOptions *options, Error *err) {
    Path path = path_join(folder, "adapter_config.json");
    json_t *config = json_read_object(path.text, err);
    if (!config) return NULL;
    options->untie_head = unties_head(config, folder, &model->text);
    if (check_plain(config, err) && check_initialisation(config, err) && parse_sizes(config, &options->lora, err) &&
        parse_patterns(config, model, &options->lora, err))
        return config;
    error_prefix(err, "%s", path_shown(path.text).text);
    json_decref(config);
    return NULL;
}

/* What is adapted */

static bool is_of_experts(const Parameters *p, const Tensor *t) { return p->buffers[buffer_of(p, t->param)].experts; }

/* The module that this A adapts, by its name in memory. */
static Str adapted_module(const Tensor *lora_a) {
    const char *name = lora_a->adapter_name + strlen(PEFT_PREFIX);
    return strf("%.*s", (int)(strlen(name) - strlen("." PEFT_LORA_A)), name);
}

typedef struct {
    bool gate, up, down;
} GatedTargets;

static bool has_any(GatedTargets targets) { return targets.gate || targets.up || targets.down; }

static GatedTargets gated_targets(const Parameters *p, bool only_experts) {
    const GatedMlpNames *names = &p->config->text.names->gated_mlp;
    GatedTargets found = {0};
    for (const Tensor *t = p->tensors; t < p->tensors + p->n_tensors; t++) {
        if (t->role != TENSOR_LORA_A || t->expert > 0 || (only_experts && !is_of_experts(p, t))) continue;
        Str module = adapted_module(t);
        found.gate |= ends_with(module.text, names->gate);
        found.up |= ends_with(module.text, names->up);
        found.down |= ends_with(module.text, names->down);
    }
    return found;
}

/* The experts' projections that peft will wrap. In a language model it goes by a target's last word alone, so a dense
 * layer's adapter brings the experts' with it, as zeros. */
static GatedTargets wrapped_experts(const Parameters *p) {
    return gated_targets(p, p->config->vision.layers || !p->config->text.moe.layers);
}

static bool holds_buffer(SavedAdapter adapter, int buffer) {
    for (int i = 0; i < adapter.n_buffers; i++)
        if (adapter.buffers[i] == buffer) return true;
    return false;
}

/* Writing */

/* The module as a regular expression in which any layer matches, and any expert or all of them as one. */
static Str module_pattern(const char *module, const char *experts) {
    Str pattern = {""};
    for (const char *c = module; *c; c++) {
        size_t digits = *c == '.' ? strspn(c + 1, "0123456789") : 0;
        if (digits && c[1 + digits] == '.') {
            bool is_expert = ends_with(strf("%.*s", (int)(c - module), module).text, experts);
            pattern = strf("%s%s", pattern.text, is_expert ? "(\\.\\d+)?" : "\\.\\d+");
            c += digits;
        } else {
            pattern = strf("%s%s%c", pattern.text, *c == '.' ? "\\" : "", *c);
        }
    }
    return pattern;
}

static json_t *target_modules(const Parameters *p) {
    json_t *seen = json_object();
    Text targets = {0};
    for (const Tensor *t = p->tensors; t < p->tensors + p->n_tensors; t++) {
        if (t->role != TENSOR_LORA_A || t->expert > 0) continue;
        Str pattern = module_pattern(adapted_module(t).text, p->config->text.names->experts);
        if (json_object_get(seen, pattern.text)) continue;
        json_object_set_new(seen, pattern.text, json_true());
        text_printf(&targets, "%s%s", targets.size ? "|" : "", pattern.text);
    }
    json_t *expression = json_string(targets.data);
    free(targets.data);
    json_decref(seen);
    return expression;
}

static void add_pattern(json_t *config, const char *pattern, const Lora *lora, LoraSize size) {
    json_object_set_new(json_member(config, "rank_pattern"), pattern, json_integer(size.rank));
    json_object_set_new(json_member(config, "alpha_pattern"), pattern, json_real(lora_alpha(lora, size)));
}

static void add_fused_experts(json_t *config, const Parameters *p) {
    const DecoderNames *names = p->config->text.names;
    const Lora *lora = &p->options.lora;
    GatedTargets targets = gated_targets(p, true);
    if (!has_any(targets)) return;
    json_t *tensors = json_array();
    if (targets.gate || targets.up) {
        LoraSize joined = {.rank = 2 * lora->size[PART_TEXT].rank, .scale = lora->size[PART_TEXT].scale};
        add_pattern(config, names->gated_mlp.fused_gate_up, lora, joined);
        json_array_append_new(tensors, json_sprintf("%s.%s", names->experts, names->gated_mlp.fused_gate_up));
    }
    /* Even with no adapter, which leaves it zero: peft looks for the other's matrices inside this one's wrapper. */
    json_array_append_new(tensors, json_sprintf("%s.%s", names->experts, names->gated_mlp.fused_down));
    json_object_set_new(config, "target_parameters", tensors);
}

/* peft has one rank and one alpha. Any other goes in its patterns. */
static json_t *fresh_config(const Parameters *p) {
    const Lora *lora = &p->options.lora;
    LoraSize usual = lora_of(p, p->adapted[p->n_adapted - 1].weight), tower = lora->size[PART_TOWER];
    json_t *config = json_pack("{ss sI sf sb sf so s{} s{} ss sn}", "peft_type", "LORA", "r", (json_int_t)usual.rank,
                               "lora_alpha", lora_alpha(lora, usual), "use_rslora", lora->rank_stabilised,
                               "lora_dropout", has_any(wrapped_experts(p)) ? 0 : lora->dropout, "target_modules",
                               target_modules(p), "rank_pattern", "alpha_pattern", "bias", "none", "task_type");
    if (part_has_adapters(p, PART_TOWER) && tower.rank != usual.rank)
        add_pattern(config, p->config->vision.names->any_module, lora, tower);
    add_fused_experts(config, p);
    return config;
}

static void set_modules_to_save(json_t *config, SavedAdapter adapter) {
    const Parameters *p = adapter.parameters;
    json_t *modules = json_array();
    const char *last = "";
    for (const int *b = adapter.buffers; b < adapter.buffers + adapter.n_buffers; b++) {
        const char *module = p->info[*b].module;
        if (!module || strcmp(module, last) == 0) continue; /* a decoder layer is two buffers */
        json_array_append_new(modules, json_string(module));
        last = module;
    }
    bool holds_tied = p->tied && holds_buffer(adapter, buffer_of(p, p->token_table));
    if (holds_tied) json_array_append_new(modules, json_string(p->config->text.head_root.memory));
    if (p->config->text.tied && (holds_tied || !p->tied))
        json_object_set_new(config, "ensure_weight_tying", json_boolean(holds_tied));
    json_object_set(config, "modules_to_save", json_array_size(modules) ? modules : json_null());
    json_decref(modules);
}

/* For peft's Auto classes, which have a task for language models, and otherwise need the model's class. */
static void set_model_class(json_t *config, const Config *model) {
    if (!model->vision.layers)
        json_object_set_new(config, "task_type", json_string("CAUSAL_LM"));
    else if (model->model_class)
        json_object_set_new(
            config, "auto_mapping",
            json_pack("{ss ss}", "base_model_class", model->model_class, "parent_library", "transformers"));
}

json_t *adapter_config_for_saving(SavedAdapter adapter, const json_t *started_from, const char *base_model) {
    const Parameters *p = adapter.parameters;
    json_t *config = started_from && !has_any(wrapped_experts(p)) ? json_deep_copy(started_from) : fresh_config(p);
    set_modules_to_save(config, adapter);
    set_model_class(config, p->config);
    char *printable = escaped_copy(base_model); /* a path need not be UTF-8 */
    json_object_set_new(config, "base_model_name_or_path", json_string(printable));
    free(printable);
    return config;
}

/* Start-up */

/* The shortest ending of a module's name that no expert shares. */
static const char *ending_without_experts(const char *module, const GatedMlpNames *names) {
    const char *dot = strrchr(module, '.');
    if (ends_with(module, names->gate) || ends_with(module, names->up) || ends_with(module, names->down))
        dot = memrchr(module, '.', dot - module);
    return dot + 1;
}

static void describe_all_linear(const Parameters *p, const char *targets_flag, Text *text) {
    const Lora *lora = &p->options.lora;
    bool all_linear = false;
    for (int i = 0; !lora->existing && i < lora->n_targets; i++)
        all_linear |= strcmp(lora->targets[i], "all-linear") == 0;
    Str others = {" "}; /* with a space after each */
    int64_t of_experts = 0;
    for (const Tensor *t = p->tensors; all_linear && t < p->tensors + p->n_tensors; t++) {
        if (t->role != TENSOR_OF_MODEL && is_of_experts(p, t)) of_experts += shape_elements(t->shape);
        if (t->role != TENSOR_LORA_A || is_of_experts(p, t)) continue;
        Str module = adapted_module(t);
        const char *ending = ending_without_experts(module.text, &p->config->text.names->gated_mlp);
        if (!strstr(others.text, strf(" %s ", ending).text)) others = strf("%s%s ", others.text, ending);
    }
    if (of_experts)
        text_printf(text,
                    "Note: all-linear takes in the %ld experts of each layer, whose adapters are %ld of the trained "
                    "parameters. To leave them out, give %s%.*s\n",
                    p->config->text.moe.experts, of_experts, targets_flag, (int)strlen(others.text) - 1, others.text);
}

static int64_t layers_run_by_config(const Config *config) {
    const json_t *stated = json_member(config->image_flags, "vision_select_layer");
    return vision_layers_up_to(config, stated ? json_integer_value(stated) : -1);
}

/* An adapter has no config.json. transformers' own classes take tiles of any size, but keep their position table. */
static bool needs_other_config(SavedAdapter adapter) {
    const Parameters *p = adapter.parameters;
    if (!p->config->vision.layers) return false;
    for (const Tensor *t = p->tensors; t < p->tensors + p->n_tensors; t++) {
        if (shapes_equal(t->shape, t->stored_shape)) continue;
        if (!p->config->model_class || holds_buffer(adapter, buffer_of(p, t->param))) return true;
    }
    return p->options.vision_layers != layers_run_by_config(p->config);
}

/* Why peft cannot load it under transformers 5, and what to change so that it can; or NULL. */
static const char *obstacle_to_peft(SavedAdapter adapter) {
    const Parameters *p = adapter.parameters;
    bool as_in_memory = p->options.naming.fused_experts && !p->options.naming.transposed;
    for (const int *b = adapter.buffers; b < adapter.buffers + adapter.n_buffers; b++)
        if (p->buffers[*b].experts && !p->info[*b].is_adapters && !as_in_memory)
            return "it holds the experts' whole weights, which peft does not convert to that version's layout. "
                   "Freeze the language model, or give it adapters too";
    GatedTargets targets = wrapped_experts(p);
    if (has_any(targets) && p->config->vision.layers && !p->config->model_class)
        return "peft joins the experts' adapters only for transformers' own classes, and this model brings its own "
               "code. Leave the experts out of --target_modules, or train the model in transformers' layout";
    if (targets.gate != targets.up)
        return "that version fuses the experts' gate and up projections, and only one of them is adapted. Name both "
               "in --target_modules";
    if (needs_other_config(adapter))
        return "it builds the model by the base model's config.json, whose tile size or vision layer is not this "
               "run's. Give that file's values as --force_image_size and --vision_select_layer";
    return NULL;
}

void adapter_describe(SavedAdapter adapter, const char *targets_flag, Text *text) {
    describe_all_linear(adapter.parameters, targets_flag, text);
    const char *obstacle = obstacle_to_peft(adapter);
    if (obstacle)
        text_printf(text,
                    "Warning: peft will not load this adapter under transformers 5: %s. Or serve the model that "
                    "--merge_lora True or `lockstep merge` writes, which loads anywhere\n",
                    obstacle);
}
