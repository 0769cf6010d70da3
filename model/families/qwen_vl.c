/* Qwen3-VL, dense or with experts: a tower that sees each picture whole, before a Qwen3 decoder. Some of the tower's
 * layers also feed the decoder's lowest (DeepStack), and RoPE follows a picture's rows and columns (M-RoPE). */
#include <math.h>

#include "model/families/common.h"

static const TowerNames TOWER_NAMES = {
    .embeddings = "patch_embed",
    .patches = "proj",
    .position_table = "pos_embed",
    .layers = "blocks",
    .norm1 = "norm1",
    .norm2 = "norm2",
    .attention = {.qkv = "attn.qkv", .out = "attn.proj"},
    .mlp = {"mlp.linear_fc1", "mlp.linear_fc2"},
    .any_module = "visual\\.blocks\\..*",
};

static const ConnectorNames MERGER_NAMES = {.norm = "norm", .mlp = {"linear_fc1", "linear_fc2"}};

static void read_tower(Section s, VisionConfig *v) {
    *v = (VisionConfig){.epsilon = 1e-6,
                        .norm = NORM_LAYER,
                        .gelu = GELU_TANH,
                        .rope = {.theta = 10000, .axes = ROPE_BY_HALVES},
                        .root = {"model.visual", "model.visual"},
                        .names = &TOWER_NAMES};
    v->layers = read_size(s, "depth", 27, MAX_LAYERS);
    v->width = read_size(s, "hidden_size", 1152, MAX_WIDTH);
    v->mlp_width = read_size(s, "intermediate_size", 4304, MAX_WIDTH);
    v->patch_size = read_size(s, "patch_size", 16, 256);
    v->frames = read_size(s, "temporal_patch_size", 2, 16);
    int64_t heads = read_size(s, "num_heads", 16, v->width);
    require(s, v->width % (4 * heads) == 0, "num_heads", "it must divide hidden_size into heads of a multiple of 4");
    v->attention = (AttentionConfig){.heads = heads,
                                     .kv_heads = heads,
                                     .head_dim = v->width / heads,
                                     .qkv_bias = true,
                                     .out_bias = true,
                                     .rope = true};
    int64_t entries = read_size(s, "num_position_embeddings", 2304, MAX_WIDTH);
    v->position_table_side = llround(sqrt((double)entries));
    require(s, v->position_table_side * v->position_table_side == entries, "num_position_embeddings",
            "it must be a square");
    only_word(s, "hidden_act", "gelu_pytorch_tanh");
    only_number(s, "in_channels", 3);
    only_number(optional_subsection(s, "rope_parameters"), "rope_theta", v->rope.theta);
}

static void read_image_processor(Section s, Config *config) {
    const VisionConfig *v = &config->vision;
    const char *as_tower = "it must be as in the vision_config of config.json";
    config->image = (ImageFormat){.tiling = TILING_WHOLE, .filter = FILTER_BICUBIC};
    siglip_read_colours(s, &config->image);
    if (!s.object) return; /* a config alone is enough for `plan` */
    require(s, has_key(s, "image_mean"), "image_mean", "give the one that the model was trained with");
    require(s, has_key(s, "image_std"), "image_std", "give the one that the model was trained with");
    require(s, read_size(s, "patch_size", 14, 256) == v->patch_size, "patch_size", as_tower);
    require(s, read_size(s, "temporal_patch_size", 2, 16) == v->frames, "temporal_patch_size", as_tower);
    require(s, read_size(s, "merge_size", 2, 16) == config->connector.shuffle, "merge_size", as_tower);
    only_number(s, "resample", 3); /* Pillow's number for bicubic */
}

void qwen_vl_read_vision(Section top, Config *config) {
    Section s = subsection(top, "vision_config");
    config->text.root = (RootName){"model.language_model", "model.language_model"};
    config->text.tied = read_flag(top, "tie_word_embeddings", false); /* transformers 5 ignores the inner key */
    read_tower(s, &config->vision);
    config->connector = (ConnectorConfig){.shuffle = read_size(s, "spatial_merge_size", 2, 16),
                                          .has_norm = true,
                                          .norms_patches = true,
                                          .norm = NORM_LAYER,
                                          .epsilon = 1e-6,
                                          .is_mlp = true,
                                          .root = {"model.visual.merger", "model.visual.merger"},
                                          .names = &MERGER_NAMES};
    config->connector.mlp_width = config->connector.shuffle * config->connector.shuffle * config->vision.width;
    require(s, read_size(s, "out_hidden_size", REQUIRED, MAX_WIDTH) == config->text.width, "out_hidden_size",
            "it must equal the hidden_size of text_config");
    config->vision.image_size = config->connector.shuffle * config->vision.patch_size;
    config->own_flags = "image_min_token_num image_max_token_num bbox_format";
    config->image_flags = json_pack("{sI}", "force_image_size", (json_int_t)config->vision.image_size);
    config->image_tag = "<|vision_start|><|image_pad|><|vision_end|>";
    read_image_processor(find_image_processor(top.reader), config);
}

void qwen_vl_read_mrope(Section s, RopeConfig *rope) {
    Section inner = optional_subsection(s, either(s, "rope_scaling", "rope_parameters"));
    read_rope_from(s, inner, read_real(s, "rope_theta", rope->theta), ROPE_PLAIN, rope);
    require(inner, read_numbers(inner, "mrope_section", rope->sections, AXES, AXES) == AXES, "mrope_section",
            "it must be three numbers, for time, rows and columns");
    rope->axes = ROPE_INTERLEAVED;
}

static void read_deepstack(Section s, Config *config) {
    DeepStackConfig *d = &config->deepstack;
    *d = (DeepStackConfig){.tower_layers = {8, 16, 24}, .connector = config->connector};
    d->connector.norms_patches = false;
    d->connector.root = (RootName){"model.visual.deepstack_merger_list", "model.visual.deepstack_merger_list"};
    d->count = read_numbers(s, "deepstack_visual_indexes", d->tower_layers, 3, MAX_DEEPSTACK);
    for (int64_t i = 0; i < d->count; i++)
        require(s, d->tower_layers[i] < (i + 1 < d->count ? d->tower_layers[i + 1] : config->vision.layers),
                "deepstack_visual_indexes", "it must be layers of the tower, in rising order");
    require(s, d->count <= config->text.layers, "deepstack_visual_indexes",
            "it must not outnumber the decoder's layers");
}

static void read_text(Section s, bool has_experts, Config *config) {
    TextConfig *t = &config->text;
    DecoderDefaults defaults = {.layers = REQUIRED,
                                .width = REQUIRED,
                                .heads = REQUIRED,
                                .head_dim = has_experts ? 0 : 128,
                                .mlp_width = REQUIRED,
                                .vocabulary = REQUIRED,
                                .max_positions = 128000};
    read_decoder(s, defaults, config);
    t->attention.qk_norm = QK_NORM_EACH_HEAD;
    t->pad_token = read_token(s, "pad_token_id", -1, t->vocabulary);
    only_flag(s, "attention_bias", false);
    t->rope = (RopeConfig){.theta = 5e5, .sections = {24, 20, 20}};
    qwen_vl_read_mrope(s, &t->rope);
    if (!has_experts) return;
    qwen_read_experts(s, &t->moe);
    qwen_read_layers_with_experts(s, t);
    t->moe.normalize_top_k = true; /* whatever norm_topk_prob says */
    t->moe.always_fused = true;
    t->moe.transposed = true;
}

static TemplateChoice choose_template(const Config *config, TemplateClues clues) {
    bool by_jinja = clues.jinja && strstr(clues.jinja, config->image_tag);
    return (TemplateChoice){.chat = &QWEN3_VL_CHAT, .why = "the model is Qwen3-VL", .by_jinja = by_jinja};
}

static void read_qwen3_vl(Section top, Config *config) {
    bool has_experts = is_word(top, "model_type", "", "qwen3_vl_moe");
    read_text(subsection(top, "text_config"), has_experts, config);
    qwen_vl_read_vision(top, config);
    read_deepstack(subsection(top, "vision_config"), config);
    config->templates[0] = &QWEN3_VL_CHAT;
    config->choose_template = choose_template;
    config->model_class = has_experts ? "Qwen3VLMoeForConditionalGeneration" : "Qwen3VLForConditionalGeneration";
}

static json_int_t area_of(const Config *config, Trained trained, const char *tokens_flag) {
    return json_integer_value(json_member(trained.flags, tokens_flag)) * config->vision.image_size *
           config->vision.image_size;
}

/* The processor's limits are areas. It has no first step for --max_pixels, so that becomes its upper limit. */
static json_int_t most_pixels(const Config *config, Trained trained) {
    json_int_t most = area_of(config, trained, "image_max_token_num");
    json_int_t max_pixels = json_integer_value(json_member(trained.flags, "max_pixels"));
    return max_pixels ? min64(most, max64(max_pixels, area_of(config, trained, "image_min_token_num"))) : most;
}

static void warn_of_lower_limit(const json_t *processor, const Config *config, Trained trained) {
    const json_t *given = json_member(processor, "max_pixels"); /* the older key, which wins */
    json_int_t own = json_integer_value(given ? given : json_member(json_member(processor, "size"), "longest_edge"));
    if (own > 0 && own < most_pixels(config, trained))
        text_printf(trained.warnings,
                    "Warning: the processor's limit of %lld pixels is not used, as under ms-swift. To keep it, give "
                    "--image_max_token_num %lld\n",
                    own, own / config->vision.image_size / config->vision.image_size);
}

static void write_limits(json_t *processor, const Config *config, Trained trained) {
    json_object_set_new(processor, "size",
                        json_pack("{sI sI}", "shortest_edge", area_of(config, trained, "image_min_token_num"),
                                  "longest_edge", most_pixels(config, trained)));
    json_object_del(processor, "min_pixels");
    json_object_del(processor, "max_pixels");
}

void qwen_vl_write(json_t *files, const Config *config, Trained trained) {
    json_t *newer = json_member(json_member(files, PROCESSOR_FILE), "image_processor");
    json_t *older = json_member(files, IMAGE_PROCESSOR_FILE);
    write_vision_model(json_member(files, "config.json"), &config->text, trained);
    warn_of_lower_limit(newer ? newer : older, config, trained);
    if (newer) write_limits(newer, config, trained);
    if (older) write_limits(older, config, trained);
    if (older && !json_member(files, VIDEO_PROCESSOR_FILE)) /* an adapter has no config.json to tell that class by */
        json_object_update_missing_new(older, json_pack("{ss}", "video_processor_type", "Qwen3VLVideoProcessor"));
}

const Family QWEN3_VL = {.model_types = {"qwen3_vl", "qwen3_vl_moe"}, .read = read_qwen3_vl, .write = qwen_vl_write};
