/* InternVL2.5, 3 and 3.5: InternViT, a 2 x 2 pixel shuffle and an MLP, before a Qwen or InternLM2 decoder. They are
 * released in two layouts, the original one and transformers' ("HF"), which differ only in names. */
#include "base/number.h"
#include "model/families/common.h"

#define OWN_FLAGS                                                                                                      \
    "force_image_size dynamic_image_size use_thumbnail min_dynamic_patch max_dynamic_patch pad2square "                \
    "normalize_type vision_select_layer drop_path_rate"
#define ANY_TOWER_MODULE "vision_(model|tower)\\..*"

static const TowerNames ORIGINAL_TOWER = {
    .embeddings = "embeddings",
    .patches = "patch_embedding",
    .class_token = "class_embedding",
    .positions = "position_embedding",
    .layers = "encoder.layers",
    .norm1 = "norm1",
    .norm2 = "norm2",
    .scale1 = "ls1",
    .scale2 = "ls2",
    .attention = {.qkv = "attn.qkv", .q_norm = "attn.q_norm", .k_norm = "attn.k_norm", .out = "attn.proj"},
    .mlp = {"mlp.fc1", "mlp.fc2"},
    .any_module = ANY_TOWER_MODULE,
};

static const TowerNames HF_TOWER = {
    .embeddings = "embeddings",
    .patches = "patch_embeddings.projection",
    .class_token = "cls_token",
    .positions = "position_embeddings",
    .layers = "encoder.layer",
    .norm1 = "layernorm_before",
    .norm2 = "layernorm_after",
    .scale1 = "lambda_1",
    .scale2 = "lambda_2",
    .attention = {.q = "attention.q_proj",
                  .k = "attention.k_proj",
                  .v = "attention.v_proj",
                  .q_norm = "attention.q_norm",
                  .k_norm = "attention.k_norm",
                  .out = "attention.projection_layer"},
    .mlp = {"mlp.fc1", "mlp.fc2"},
    .any_module = ANY_TOWER_MODULE,
};

static const ConnectorNames ORIGINAL_CONNECTOR = {.norm = "0", .mlp = {"1", "3"}};
static const ConnectorNames HF_CONNECTOR = {.norm = "layer_norm", .mlp = {"linear_1", "linear_2"}};

/* The flags that the original layout records in config.json. */
static const struct {
    const char *key, *flag;
} RECORDED[] = {
    {"force_image_size", "force_image_size"},
    {"select_layer", "vision_select_layer"},
    {"min_dynamic_patch", "min_dynamic_patch"},
    {"max_dynamic_patch", "max_dynamic_patch"},
    {"ps_version", "ps_version"},
    {"template", "conv_style"},
    {"dynamic_image_size", "dynamic_image_size"},
    {"use_thumbnail", "use_thumbnail"},
    {"pad2square", "pad2square"},
};

/* What holds for every InternVL. The epsilon is PyTorch's default, which no config states. */
static void describe(Config *config) {
    config->vision = (VisionConfig){.gelu = GELU_ERF, .class_token = true, .layer_scale = true, .batch_axis = true};
    config->connector =
        (ConnectorConfig){.shuffle = 2, .has_norm = true, .norm = NORM_LAYER, .epsilon = 1e-5, .is_mlp = true};
    config->image = (ImageFormat){.tiling = TILING_BY_ASPECT, .filter = FILTER_BICUBIC};
    config->own_flags = OWN_FLAGS " ps_version";
    config->trains_by_flags = true;
}

/* `is_original` chooses the defaults: the original layout's are those of the 6B tower. */
static void read_tower(Section s, bool is_original, VisionConfig *v) {
    v->layers = read_size(s, "num_hidden_layers", REQUIRED, MAX_LAYERS);
    v->width = read_size(s, "hidden_size", REQUIRED, MAX_WIDTH);
    v->attention = read_tower_attention(s, REQUIRED, v->width);
    v->mlp_width = read_size(s, "intermediate_size", REQUIRED, MAX_WIDTH);
    v->image_size = read_size(s, "image_size", REQUIRED, 8192);
    v->patch_size = read_size(s, "patch_size", 14, 256);
    v->epsilon = read_real(s, "layer_norm_eps", 1e-6);
    v->initial_layer_scale = read_real(s, either(s, "initializer_factor", "layer_scale_init_value"), 0.1);
    v->norm = is_word(s, "norm_type", is_original ? "rms_norm" : "layer_norm", "rms_norm") ? NORM_RMS : NORM_LAYER;
    v->attention.qkv_bias = read_flag(s, either(s, "qkv_bias", "attention_bias"), false);
    if (read_flag(s, either(s, "qk_normalization", "use_qk_norm"), is_original))
        v->attention.qk_norm = QK_NORM_ALL_HEADS;
    require(s, v->norm == NORM_RMS || is_word(s, "norm_type", "layer_norm", "layer_norm"), "norm_type",
            "use layer_norm or rms_norm");
    require(s, v->image_size % v->patch_size == 0, "image_size", "it must be a multiple of patch_size");
    only_word(s, "hidden_act", "gelu");
    only_number(s, "num_channels", 3);
    only_number(s, "dropout", 0);
    only_number(s, "hidden_dropout_prob", 0);
    only_number(s, "projection_dropout", 0);
    only_flag(s, "use_mean_pooling", true);
    only_flag(s, "use_absolute_position_embeddings", true);
    only_flag(s, "use_mask_token", false);
}

static void read_top(Section top, Config *config) {
    const char *merge_first = "merge that adapter into the weights first, with InternVL's tools/merge_lora.py";
    only_number(top, "downsample_ratio", 0.5);
    only_word(top, "projector_hidden_act", "gelu");
    only_word(top, "vision_feature_select_strategy", "default");
    require(top, read_real(top, "use_llm_lora", 0) == 0, "use_llm_lora", merge_first);
    require(top, read_real(top, "use_backbone_lora", 0) == 0, "use_backbone_lora", merge_first);

    config->image_flags =
        json_pack("{sI ss sO*}", "force_image_size", (json_int_t)config->vision.image_size, "ps_version", "v2",
                  "vision_select_layer", json_member(top.object, "vision_feature_layer"));
    for (int i = 0; i < COUNT_OF(RECORDED); i++)
        if (has_key(top, RECORDED[i].key))
            json_object_set(config->image_flags, RECORDED[i].flag, json_member(top.object, RECORDED[i].key));
}

static TemplateChoice choose_for_original(const Config *config, TemplateClues clues) {
    (void)clues;
    if (strcmp(json_member_string(config->image_flags, "conv_style", ""), INTERNVL_CHAT.name) != 0)
        return (TemplateChoice){.why = "the \"template\" in its config.json is not internvl2_5"};
    if (config->templates[0] == &INTERNLM2_CHAT)
        return (TemplateChoice){.chat = &INTERNLM2_SWIFT_CHAT, .why = "the model is InternVL on an InternLM2 decoder"};
    if (qwen_is_third(config))
        return (TemplateChoice){.chat = &INTERNVL3_5_CHAT, .why = "the model is InternVL on a Qwen3 decoder"};
    return (TemplateChoice){.chat = &INTERNVL2_5_CHAT, .why = "the model is InternVL on a Qwen2 decoder"};
}

static TemplateChoice choose_for_hf(const Config *config, TemplateClues clues) {
    (void)config;
    (void)clues;
    return (TemplateChoice){.chat = &INTERNVL_HF_CHAT, .why = "the model is InternVL in transformers' layout"};
}

static void read_qwen(Section s, Config *config) {
    qwen_read_decoder(s, config);
    chatml_offer_templates(config, &INTERNVL_CHAT);
}

static void read_original(Section top, Config *config) {
    Section llm = subsection(top, "llm_config");
    bool is_internlm2 = is_word(llm, "model_type", "", "internlm2");
    require(llm, is_internlm2 || qwen_is_decoder(llm), "model_type",
            "lockstep trains this model on qwen2, qwen3, qwen3_moe or internlm2");
    require(
        top, !is_internlm2 || is_word(top, "template", INTERNLM2_CHAT.name, INTERNLM2_CHAT.name), "template",
        "InternVL2's template is not implemented; to tune this model with InternVL2.5's, write \"internvl2_5\" there");
    describe(config);
    if (is_internlm2)
        internlm2_read_decoder(llm, config);
    else
        read_qwen(llm, config);
    read_tower(subsection(top, "vision_config"), true, &config->vision);
    read_top(top, config);
    config->text.root = (RootName){"language_model.model", "language_model.model"};
    const char *head = is_internlm2 ? "language_model.output" : "language_model.lm_head";
    config->text.head_root = (RootName){head, head};
    config->vision.root = (RootName){"vision_model", "vision_model"};
    config->vision.names = &ORIGINAL_TOWER;
    config->connector.root = (RootName){"mlp1", "mlp1"};
    config->connector.names = &ORIGINAL_CONNECTOR;
    config->choose_template = choose_for_original;
    config->image_tag = "<image>";
}

static void read_hf(Section top, Config *config) {
    describe(config);
    read_qwen(subsection(top, "text_config"), config);
    read_tower(subsection(top, "vision_config"), false, &config->vision);
    read_top(top, config);
    config->text.root = (RootName){"language_model.model", "model.language_model"};
    config->text.head_root = (RootName){"language_model.lm_head", "lm_head"};
    config->vision.root = (RootName){"vision_tower", "model.vision_tower"};
    config->vision.names = &HF_TOWER;
    config->connector.root = (RootName){"multi_modal_projector", "model.multi_modal_projector"};
    config->connector.names = &HF_CONNECTOR;
    config->choose_template = choose_for_hf;
    config->model_class = "InternVLForConditionalGeneration";
    config->image_tag = INTERNVL_HF_CHAT.image_token;
    config->own_flags = OWN_FLAGS; /* this layout has no key for ps_version */
}

/* The tokenizer then tells whether the template is one for pictures. The tower is as deep as any --vision_select_layer.
 */
void internvl_assume(Config *config) {
    describe(config);
    config->vision.layers = MAX_LAYERS;
    config->vision.patch_size = 14;
    chatml_offer_templates(config, &INTERNVL_CHAT);
    config->templates[MAX_TEMPLATES - 1] = &QWEN_CHAT;
}

static void write_original(json_t *files, const Config *config, Trained trained) {
    json_t *top = json_member(files, "config.json"), *vision = json_member(top, "vision_config");
    write_decoder(json_member(top, "llm_config"), &config->text, trained);
    write_dtype(top, trained);
    write_dtype(vision, trained);
    json_object_set(vision, "image_size", json_member(trained.flags, "force_image_size"));
    json_object_set(vision, "drop_path_rate", json_member(trained.flags, "drop_path_rate"));
    for (int i = 0; i < COUNT_OF(RECORDED); i++)
        if (json_member(trained.flags, RECORDED[i].flag))
            json_object_set(top, RECORDED[i].key, json_member(trained.flags, RECORDED[i].flag));
    internvl_write_pixels(json_member(files, IMAGE_PROCESSOR_FILE), json_member(vision, "image_size"), trained);
}

static void write_hf(json_t *files, const Config *config, Trained trained) {
    json_t *top = json_member(files, "config.json"), *vision = json_member(top, "vision_config");
    json_int_t side = json_integer_value(json_member(trained.flags, "force_image_size"));
    write_decoder(json_member(top, "text_config"), &config->text, trained);
    write_dtype(top, trained);
    write_dtype(vision, trained);
    json_object_set_new(vision, "image_size", json_pack("[II]", side, side));
    json_object_set_new(top, "image_seq_length", json_integer(tile_shape(config, side).tokens));
    json_object_set(top, "vision_feature_layer", json_member(trained.flags, "vision_select_layer"));
    json_object_set_new(top, "tie_word_embeddings", json_boolean(config->text.tied));
    internvl_write_processor(files, trained);
}

const Family INTERNVL_ORIGINAL = {.model_types = {"internvl_chat"}, .read = read_original, .write = write_original};
const Family INTERNVL_HF = {
    .model_types = {"internvl"}, .read = read_hf, .read_processor = internvl_read_processor, .write = write_hf};
