/* Qwen3.5 and Qwen3.6, dense or with experts: Qwen3-VL's tower without DeepStack, before a decoder in which most layers
 * have Gated DeltaNet and the rest gated attention. */
#include "kernels/kernels.h"
#include "model/families/common.h"

static void read_deltanet(Section s, TextConfig *t) {
    bool is_linear[MAX_LAYERS], any = false;
    read_layer_types(s, "linear_attention", read_size(s, "full_attention_interval", 4, INT32_MAX), t->layers,
                     is_linear);
    for (int64_t i = 0; i < t->layers; i++) {
        t->layer[i].has_deltanet = is_linear[i];
        any |= is_linear[i];
    }
    if (!any) return;
    DeltaNetConfig *d = &t->deltanet;
    d->key_heads = read_size(s, "linear_num_key_heads", 16, 1024);
    d->heads = read_size(s, "linear_num_value_heads", 32, 1024);
    d->head_dim = read_size(s, "linear_key_head_dim", 128, 256);
    require(s, d->heads % d->key_heads == 0, "linear_num_key_heads", "it must divide linear_num_value_heads");
    require(s, d->heads <= 64 * d->key_heads, "linear_num_value_heads", "at most 64 may share a key head");
    require(s, read_size(s, "linear_value_head_dim", 128, 256) == d->head_dim, "linear_value_head_dim",
            "it must equal linear_key_head_dim");
    only_number(s, "linear_conv_kernel_dim", TAPS);
}

static void read_attention(Section s, TextConfig *t) {
    AttentionConfig *a = &t->attention;
    a->gated = true; /* whatever attn_output_gate says */
    a->qk_norm = QK_NORM_EACH_HEAD;
    a->qk_norm_kind = NORM_RMS_ZERO_CENTRED;
    only_flag(s, "attention_bias", false);
    t->rope = (RopeConfig){.theta = 1e4, .sections = {11, 11, 10}, .partial_factor = 0.25};
    qwen_vl_read_mrope(s, &t->rope);
    double turned = (double)a->head_dim * t->rope.partial_factor;
    bool fits = turned >= 2 && turned <= (double)a->head_dim && (int64_t)turned % 2 == 0;
    require(s, fits, "partial_rotary_factor", "it must take an even number of a head's values");
    if (fits) a->rotary_dim = (int64_t)turned;
}

/* Every layer has them, whatever mlp_only_layers says. */
static void read_experts(Section s, TextConfig *t) {
    qwen_read_experts(s, &t->moe);
    t->moe.shared_width = read_size(s, "shared_expert_intermediate_size", 512, MAX_WIDTH);
    t->moe.normalize_top_k = true;
    t->moe.always_fused = true;
    t->moe.layers = t->layers;
    for (int64_t i = 0; i < t->layers; i++) t->layer[i].has_experts = true;
}

static void read_text(Section s, bool has_experts, Config *config) {
    TextConfig *t = &config->text;
    DecoderDefaults defaults = {.layers = REQUIRED,
                                .width = REQUIRED,
                                .heads = REQUIRED,
                                .kv_heads = REQUIRED,
                                .head_dim = 256,
                                .mlp_width = has_experts ? 0 : REQUIRED,
                                .vocabulary = REQUIRED,
                                .max_positions = 32768};
    read_decoder(s, defaults, config);
    t->norm = NORM_RMS_ZERO_CENTRED;
    t->pad_token = read_token(s, "pad_token_id", -1, t->vocabulary);
    read_attention(s, t);
    read_deltanet(s, t);
    if (has_experts) read_experts(s, t);
}

static TemplateChoice choose_template(const Config *config, TemplateClues clues) {
    bool by_jinja = clues.jinja && strstr(clues.jinja, config->image_tag) && strstr(clues.jinja, "<function=");
    return (TemplateChoice){.chat = &QWEN3_5_CHAT, .why = "the model is Qwen3.5 or Qwen3.6", .by_jinja = by_jinja};
}

static void read_qwen3_5(Section top, Config *config) {
    bool has_experts = is_word(top, "model_type", "", "qwen3_5_moe");
    read_text(subsection(top, "text_config"), has_experts, config);
    qwen_vl_read_vision(top, config);
    config->needs_tokenizer_json = true;
    config->draft_head = "mtp.";
    config->templates[0] = &QWEN3_5_CHAT;
    config->choose_template = choose_template;
    config->model_class = has_experts ? "Qwen3_5MoeForConditionalGeneration" : "Qwen3_5ForConditionalGeneration";
}

/* Only transformers 5 has this family, so RoPE keeps its spelling. */
static void write_qwen3_5(json_t *files, const Config *config, Trained trained) {
    json_t *text = json_member(json_member(files, "config.json"), "text_config");
    json_t *rope = json_incref(json_member(text, "rope_parameters"));
    json_object_del(text, "rope_parameters");
    qwen_vl_write(files, config, trained);
    if (rope) json_object_set_new(text, "rope_parameters", rope);
}

const Family QWEN3_5 = {.model_types = {"qwen3_5", "qwen3_5_moe"}, .read = read_qwen3_5, .write = write_qwen3_5};
