/* Gemma 3: a decoder whose layers mostly see a sliding window, alone or after a SigLIP tower and a pooled projector.
 * The released configs leave out most keys, so the defaults here are those of transformers. */
#include <math.h>

#include "model/families/common.h"

#define TURNS                                                                                                          \
    .needs = {"<start_of_turn>", "<end_of_turn>"}, .begin = "<bos>",                                                   \
    .headers = {[ROLE_SYSTEM] = "<start_of_turn>user\n",                                                               \
                [ROLE_USER] = "<start_of_turn>user\n",                                                                 \
                [ROLE_ASSISTANT] = "<start_of_turn>model\n"},                                                          \
    .after_system = "\n\n", .end = "<end_of_turn>", .separator = "\n", .strips_newlines = true,                        \
    .stop_tokens = {"<end_of_turn>", "<eos>"}

const ChatFormat GEMMA3_TEXT_CHAT = {TURNS, .name = "gemma3_text"};
const ChatFormat GEMMA3_VISION_CHAT = {
    TURNS,
    .name = "gemma3_vision",
    .image_token = "<image_soft_token>",
    .image_open = "\n\n<start_of_image>",
    .image_close = "<end_of_image>\n\n",
};

static const ConnectorNames CONNECTOR_NAMES = {.norm = "mm_soft_emb_norm", .matrix = "mm_input_projection_weight"};

static const char *const LAYER_TYPES[REACHES] = {[REACH_ALL] = "full_attention", [REACH_WINDOW] = "sliding_attention"};

static void read_reaches(Section s, TextConfig *t) {
    bool slides[MAX_LAYERS];
    int64_t period = read_size(s, "sliding_window_pattern", 6, INT32_MAX);
    t->window = read_size(s, "sliding_window", 4096, INT32_MAX);
    read_layer_types(s, LAYER_TYPES[REACH_WINDOW], period, t->layers, slides);
    for (int64_t i = 0; i < t->layers; i++) t->layer[i].reach = slides[i] ? REACH_WINDOW : REACH_ALL;
}

/* Transformers 5 has an entry of rope_parameters for each type of layer, and falls back on the keys of 4. */
static void read_ropes(Section s, TextConfig *t) {
    Section by_type = optional_subsection(s, "rope_parameters");
    Section full = optional_subsection(by_type, LAYER_TYPES[REACH_ALL]);
    Section sliding = optional_subsection(by_type, LAYER_TYPES[REACH_WINDOW]);
    require(s, !has_key(by_type, "rope_type") && !has_key(by_type, "rope_theta"), "rope_parameters",
            "its settings must be under \"full_attention\" and \"sliding_attention\"");
    double theta = read_real(full, "rope_theta", read_real(s, "rope_theta", 1e6));
    read_rope_from(s, has_key(s, "rope_scaling") ? subsection(s, "rope_scaling") : full, theta, ROPE_LINEAR, &t->rope);
    read_rope_from(s, sliding, read_real(s, "rope_local_base_freq", 1e4), ROPE_PLAIN, &t->window_rope);
}

static void read_text(Section s, Config *config) {
    DecoderDefaults defaults = {.layers = 26,
                                .width = 2304,
                                .heads = 8,
                                .kv_heads = 4,
                                .head_dim = 256,
                                .mlp_width = 9216,
                                .vocabulary = 262208,
                                .max_positions = 131072,
                                .gelu_gate = true};
    TextConfig *t = &config->text;
    only_word(s, "model_type", "gemma3_text");
    read_decoder(s, defaults, config);
    read_reaches(s, t);
    read_ropes(s, t);
    t->norm = NORM_RMS_ZERO_CENTRED;
    t->sandwich_norms = true;
    t->scaled_embedding = true;
    t->attention.qk_norm = QK_NORM_EACH_HEAD;
    t->attention.qk_norm_kind = t->norm;
    t->attention.score_divisor = read_real(s, "query_pre_attn_scalar", 256);
    t->tied = read_flag(s, "tie_word_embeddings", true);
    t->pad_token = read_token(s, "pad_token_id", 0, t->vocabulary);
    require(s, t->attention.score_divisor > 0, "query_pre_attn_scalar", "it must be positive");
    only_flag(s, "attention_bias", false);
    only_flag(s, "use_bidirectional_attention", false);
    require(s, !has_key(s, "attn_logit_softcapping"), "attn_logit_softcapping", "lockstep supports only null");
    require(s, !has_key(s, "final_logit_softcapping"), "final_logit_softcapping", "lockstep supports only null");
    config->templates[0] = &GEMMA3_TEXT_CHAT;
}

/* A folder with no processor at all, which is enough for `plan`, gets pictures of the tower's size. */
static void read_image_processor(Section s, Config *config) {
    json_int_t side = config->vision.image_size;
    Section size = optional_subsection(s, "size");
    int64_t otherwise = s.object ? 224 : side;
    require(s, read_size(size, "height", otherwise, 8192) == side && read_size(size, "width", otherwise, 8192) == side,
            "size", strf("its height and width must equal the tower's image_size, %lld", side).text);
    only_flag(s, "do_resize", true);
    only_flag(s, "do_pan_and_scan", false);
    only_number(s, "resample", 2); /* Pillow's number for bilinear */
    config->image = (ImageFormat){.tiling = TILING_BY_ASPECT, .filter = FILTER_BILINEAR};
    siglip_read_colours(s, &config->image);
    config->own_flags = ""; /* so a picture is one tile */
    config->image_flags = json_pack("{sI}", "force_image_size", side);
}

static void read_connector(Section top, Config *config) {
    int64_t tokens = read_size(top, "mm_tokens_per_image", 256, 1 << 24), side = lround(sqrt((double)tokens));
    int64_t grid = config->vision.image_size / config->vision.patch_size;
    require(top, side * side == tokens && grid % side == 0, "mm_tokens_per_image",
            strf("it must be a square whose root divides the %ld patches along a side of a picture", grid).text);
    config->connector = (ConnectorConfig){.shuffle = max64(grid / side, 1),
                                          .pools = true,
                                          .has_norm = true,
                                          .norm = NORM_RMS_ZERO_CENTRED,
                                          .epsilon = config->vision.epsilon,
                                          .root = {"multi_modal_projector", "model.multi_modal_projector"},
                                          .names = &CONNECTOR_NAMES};
    only_number(optional_file(top.reader, PROCESSOR_FILE), "image_seq_length", (double)tokens);
}

static void read_gemma(Section top, Config *config) {
    read_text(optional_subsection(top, "text_config"), config);
    config->text.tied = read_flag(top, "tie_word_embeddings", config->text.tied);
    config->text.two_way_pictures = true;
    config->text.root = (RootName){"language_model.model", "model.language_model"};
    config->text.head_root = (RootName){"language_model.lm_head", "lm_head"};

    Section tower = optional_subsection(top, "vision_config");
    only_word(tower, "model_type", "siglip_vision_model");
    only_flag(tower, "vision_use_head", false);
    siglip_read_tower(tower, (SiglipDefaults){.width = 768, .heads = 12, .patch_size = 16}, &config->vision);
    config->vision.root = (RootName){"vision_tower", "model.vision_tower"};
    config->vision.wrapper = "vision_model";
    read_image_processor(find_image_processor(top.reader), config);
    read_connector(top, config);

    config->templates[0] = &GEMMA3_VISION_CHAT;
    config->templates[1] = &GEMMA3_TEXT_CHAT;
    config->model_class = "Gemma3ForConditionalGeneration";
    config->image_tag = "<start_of_image>";
}

/* In the spelling of transformers 4, rope_parameters is that of the full layers alone. */
static void write_ropes(json_t *text, const TextConfig *t) {
    json_t *by_type = json_member(text, "rope_parameters"), *full = json_member(by_type, LAYER_TYPES[REACH_ALL]);
    if (!by_type) return;
    json_object_set_new(text, "rope_local_base_freq", json_real(t->window_rope.theta));
    if (full) json_object_set(text, "rope_parameters", full);
}

static void write_text(json_t *files, const Config *config, Trained trained) {
    write_ropes(json_member(files, "config.json"), &config->text);
    write_language_model(files, config, trained);
    json_object_set_new(json_member(files, "config.json"), "tie_word_embeddings", json_boolean(config->text.tied));
}

static void write_gemma(json_t *files, const Config *config, Trained trained) {
    json_t *top = json_member(files, "config.json");
    write_ropes(json_member(top, "text_config"), &config->text);
    write_vision_model(top, &config->text, trained);
}

const Family GEMMA3_TEXT = {.model_types = {"gemma3_text"}, .read = read_text, .write = write_text};
const Family GEMMA3 = {.model_types = {"gemma3"}, .read = read_gemma, .write = write_gemma};
