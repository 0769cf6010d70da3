/* Qwen2, Qwen3 and Qwen3-MoE: language models, and the decoders of InternVL. */
#include <strings.h>

#include "kernels/kernels.h"
#include "model/families/common.h"

void qwen_read_layers_with_experts(Section s, TextConfig *t) {
    const char *why = "it must be a list of layer numbers";
    int64_t step = read_size(s, "decoder_sparse_step", 1, MAX_LAYERS);
    for (int64_t i = 0; i < t->layers; i++) t->layer[i].has_experts = (i + 1) % step == 0;
    const json_t *dense = json_member(s.object, "mlp_only_layers");
    require(s, !dense || json_is_array(dense), "mlp_only_layers", why);
    for (size_t i = 0; i < json_array_size(dense); i++) {
        json_int_t layer = json_integer_value(json_array_get(dense, i));
        require(s, json_is_integer(json_array_get(dense, i)), "mlp_only_layers", why);
        if (layer >= 0 && layer < t->layers) t->layer[layer].has_experts = false;
    }
    for (int64_t i = 0; i < t->layers; i++)
        if (t->layer[i].has_experts) t->moe.layers++;
}

void qwen_read_experts(Section s, MoeConfig *moe) {
    moe->experts = read_size(s, either(s, "num_experts", "num_local_experts"), REQUIRED, MAX_EXPERTS);
    moe->top_k = read_size(s, "num_experts_per_tok", REQUIRED, min64(moe->experts, MAX_TOP_K));
    moe->width = read_size(s, "moe_intermediate_size", REQUIRED, MAX_WIDTH);
    moe->normalize_top_k = read_flag(s, "norm_topk_prob", false);
    if (read_flag(s, "output_router_logits", false)) moe->aux_loss_coef = read_real(s, "router_aux_loss_coef", 0.001);
}

bool qwen_is_decoder(Section s) {
    for (int i = 0; i < MAX_MODEL_TYPES && QWEN.model_types[i]; i++)
        if (is_word(s, "model_type", "", QWEN.model_types[i])) return true;
    return false;
}

void qwen_read_decoder(Section s, Config *config) {
    bool qwen2 = is_word(s, "model_type", "", "qwen2");
    bool qwen3 = is_word(s, "model_type", "", "qwen3");
    bool moe = is_word(s, "model_type", "", "qwen3_moe");
    require(s, qwen_is_decoder(s), "model_type", "lockstep trains this model on qwen2, qwen3 or qwen3_moe");
    DecoderDefaults defaults = {.layers = REQUIRED,
                                .width = REQUIRED,
                                .heads = REQUIRED,
                                .head_dim = qwen3 ? 128 : 0,
                                .mlp_width = REQUIRED,
                                .vocabulary = REQUIRED};
    read_decoder(s, defaults, config);
    TextConfig *t = &config->text;
    t->attention.qkv_bias = qwen2;
    t->attention.qk_norm = qwen2 ? QK_NORM_NONE : QK_NORM_EACH_HEAD;
    if (!qwen2) only_flag(s, "attention_bias", false);
    only_flag(s, "use_sliding_window", false);
    read_rope(s, ROPE_DYNAMIC, &t->rope);
    if (!moe) return;
    qwen_read_experts(s, &t->moe);
    qwen_read_layers_with_experts(s, t);
}

bool qwen_is_third(const Config *config) { return config->text.attention.qk_norm == QK_NORM_EACH_HEAD; }

/* The end of a Jinja template, which says how an answer starts. */
static const char *generation_prompt(const char *jinja) {
    const char *mark = "add_generation_prompt", *tail = "";
    for (const char *at = strstr(jinja, mark); at; at = strstr(at + 1, mark)) tail = at;
    return tail;
}

/* The three kinds of Qwen3 have the same shapes, so only the model's own chat template tells them apart. */
static TemplateChoice choose_template(const Config *config, TemplateClues clues) {
    const char *jinja = clues.jinja;
    if (!jinja && strncasecmp(clues.name, "qwen", strlen("qwen")) == 0)
        return (TemplateChoice){.why = "it is named as a release of Qwen, but has no chat template to show which"};
    if (!jinja)
        return (TemplateChoice){.chat = &QWEN3_NOTHINKING_CHAT,
                                .why = "the model has no chat template, and this is bare ChatML"};
    if (!strstr(jinja, "<|im_start|>")) return (TemplateChoice){.why = "its chat template is not ChatML"};
    if (strstr(jinja, "<function="))
        return (TemplateChoice){.why = "its chat template calls tools as Qwen3-Coder does"};
    if (strstr(jinja, "You are Qwen, created by Alibaba Cloud"))
        return (TemplateChoice){
            .chat = &QWEN2_5_CHAT, .why = "the model's chat template has Qwen2.5's system text", .by_jinja = true};
    if (strstr(generation_prompt(jinja), "enable_thinking"))
        return (TemplateChoice){
            .chat = &QWEN3_CHAT, .why = "the model's chat template can turn thinking on and off", .by_jinja = true};
    if (!qwen_is_third(config) || !strstr(jinja, "<tool_call>"))
        return (TemplateChoice){.why = "its chat template is none of Qwen2.5's and Qwen3's"};
    if (strstr(generation_prompt(jinja), "<think>"))
        return (TemplateChoice){.chat = &QWEN3_THINKING_CHAT,
                                .why = "the model's chat template starts each answer by thinking",
                                .by_jinja = true};
    return (TemplateChoice){.chat = &QWEN3_NOTHINKING_CHAT,
                            .why = "the model's chat template is Qwen3's without thinking",
                            .by_jinja = true};
}

static void read_qwen(Section top, Config *config) {
    qwen_read_decoder(top, config);
    chatml_offer_templates(config, &QWEN_CHAT);
    config->choose_template = choose_template;
}

const Family QWEN = {.model_types = {"qwen2", "qwen3", "qwen3_moe"}, .read = read_qwen, .write = write_language_model};
