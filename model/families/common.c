#include "model/families/common.h"

#include <math.h>

static const DecoderNames USUAL_NAMES = {
    .embedding = "embed_tokens",
    .layers = "layers",
    .final_norm = "norm",
    .norm1 = "input_layernorm",
    .norm2 = "post_attention_layernorm",
    .sandwich = {"post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"},
    .attention = {.q = "self_attn.q_proj",
                  .k = "self_attn.k_proj",
                  .v = "self_attn.v_proj",
                  .q_norm = "self_attn.q_norm",
                  .k_norm = "self_attn.k_norm",
                  .out = "self_attn.o_proj"},
    .deltanet = {.module = "linear_attn",
                 .qkv = "in_proj_qkv",
                 .z = "in_proj_z",
                 .b = "in_proj_b",
                 .a = "in_proj_a",
                 .norm = "norm",
                 .out = "out_proj",
                 .convolution = "conv1d.weight",
                 .a_log = "A_log",
                 .dt_bias = "dt_bias"},
    .mlp = "mlp",
    .router = "mlp.gate",
    .experts = "mlp.experts",
    .shared_expert = "mlp.shared_expert",
    .shared_gate = "mlp.shared_expert_gate",
    .gated_mlp = {.gate = "gate_proj",
                  .up = "up_proj",
                  .down = "down_proj",
                  .fused_gate_up = "gate_up_proj",
                  .fused_down = "down_proj"},
    .ignored = "*.rotary_emb.inv_freq",
};

static AttentionConfig read_attention(Section s, DecoderDefaults defaults, int64_t width) {
    AttentionConfig a = {.rope = true, .causal = true};
    a.heads = read_size(s, "num_attention_heads", defaults.heads, 1024);
    a.kv_heads = read_size(s, "num_key_value_heads", defaults.kv_heads ? defaults.kv_heads : a.heads, a.heads);
    a.head_dim = read_size(s, "head_dim", defaults.head_dim ? defaults.head_dim : width / a.heads, 1024);
    require(s, a.heads % a.kv_heads == 0, "num_key_value_heads", "it must divide num_attention_heads");
    require(s, a.head_dim > 0 && a.head_dim % 2 == 0, "head_dim", "RoPE needs an even head size");
    only_number(s, "attention_dropout", 0);
    only_flag(s, "is_causal", true);
    return a;
}

void read_decoder(Section s, DecoderDefaults defaults, Config *config) {
    TextConfig *t = &config->text;
    t->layers = read_size(s, "num_hidden_layers", defaults.layers, MAX_LAYERS);
    t->width = read_size(s, "hidden_size", defaults.width, MAX_WIDTH);
    t->attention = read_attention(s, defaults, t->width);
    t->mlp_width = read_size(s, "intermediate_size", defaults.mlp_width, MAX_WIDTH);
    t->vocabulary = read_size(s, "vocab_size", defaults.vocabulary, 1 << 24);
    t->max_positions = read_size(s, "max_position_embeddings", defaults.max_positions, INT32_MAX);
    t->epsilon = read_real(s, "rms_norm_eps", 1e-6);
    t->initializer_range = read_real(s, "initializer_range", 0.02);
    t->tied = read_flag(s, "tie_word_embeddings", false);
    t->pad_token = -1;
    t->root = (RootName){"model", "model"};
    t->head_root = (RootName){"lm_head", "lm_head"};
    t->names = &USUAL_NAMES;
    t->gelu_gate = defaults.gelu_gate;
    only_word(s, t->gelu_gate ? "hidden_activation" : "hidden_act", t->gelu_gate ? "gelu_pytorch_tanh" : "silu");
    config->dtype = read_word(s, either(s, "torch_dtype", "dtype"), "float32");
}

void read_layer_types(Section s, const char *other, int64_t period, int64_t layers, bool *is_other) {
    const json_t *types = json_member(s.object, "layer_types");
    require(s, !types || (int64_t)json_array_size(types) == layers, "layer_types", "it must list every layer");
    for (int64_t i = 0; i < layers; i++) {
        const char *type = (i + 1) % period ? other : "full_attention";
        const json_t *listed = json_array_get(types, i);
        if (types) type = json_is_string(listed) ? json_string_value(listed) : "";
        is_other[i] = strcmp(type, other) == 0;
        require(s, is_other[i] || strcmp(type, "full_attention") == 0, "layer_types",
                strf("each must be \"%s\" or \"full_attention\"", other).text);
    }
}

static void read_llama3_scaling(Section s, RopeConfig *rope) {
    rope->low_freq_factor = read_real(s, "low_freq_factor", 0);
    rope->high_freq_factor = read_real(s, "high_freq_factor", 0);
    rope->original_positions = read_size(s, "original_max_position_embeddings", REQUIRED, INT32_MAX);
    require(s, rope->low_freq_factor > 0, "low_freq_factor", "it must be positive");
    require(s, rope->high_freq_factor > rope->low_freq_factor, "high_freq_factor", "it must be above low_freq_factor");
}

static void read_partial_factor(Section s, RopeConfig *rope) {
    if (!rope->partial_factor)
        only_number(s, "partial_rotary_factor", 1);
    else
        rope->partial_factor = read_real(s, "partial_rotary_factor", rope->partial_factor);
}

void read_rope_from(Section s, Section inner, double theta, RopeScaling scaling, RopeConfig *rope) {
    static const char *const types[] = {
        [ROPE_PLAIN] = "default", [ROPE_DYNAMIC] = "dynamic", [ROPE_LINEAR] = "linear", [ROPE_LLAMA3] = "llama3"};
    const char *type = either(inner, "rope_type", "type");
    rope->theta = read_real(inner, "rope_theta", theta);
    rope->scaling = is_word(inner, type, "default", "default") ? ROPE_PLAIN : scaling;
    require(s, rope->theta > 0, "rope_theta", "it must be positive");
    if (scaling == ROPE_PLAIN) only_word(inner, type, "default");
    require(inner, is_word(inner, type, "default", types[rope->scaling]), type,
            strf("for this model lockstep supports only \"default\" and \"%s\"", types[scaling]).text);
    require(inner, has_key(inner, type) || !has_key(inner, "factor"), type, "it must say what the factor scales");
    read_partial_factor(s, rope);
    read_partial_factor(inner, rope);
    if (rope->scaling == ROPE_DYNAMIC)
        rope->original_positions = read_size(s, "max_position_embeddings", 32768, INT32_MAX);
    if (rope->scaling == ROPE_LINEAR || rope->scaling == ROPE_LLAMA3) {
        rope->factor = read_real(inner, "factor", 0);
        require(inner, rope->factor >= 1, "factor", "it must be 1 or more");
    }
    if (rope->scaling == ROPE_LLAMA3) {
        read_llama3_scaling(inner, rope);
        /* Transformers 5 would prefer this one to the inner one, and 4 would not. */
        only_number(s, "original_max_position_embeddings", (double)rope->original_positions);
    }
}

void read_rope(Section s, RopeScaling scaling, RopeConfig *rope) {
    Section inner = optional_subsection(s, either(s, "rope_scaling", "rope_parameters"));
    read_rope_from(s, inner, read_real(s, "rope_theta", 10000), scaling, rope);
}

AttentionConfig read_tower_attention(Section s, int64_t default_heads, int64_t width) {
    int64_t heads = read_size(s, "num_attention_heads", default_heads, width);
    require(s, width % heads == 0, "num_attention_heads", "it must divide hidden_size");
    only_number(s, "attention_dropout", 0);
    return (AttentionConfig){.heads = heads, .kv_heads = heads, .head_dim = width / heads, .out_bias = true};
}

/* Both files are read, so that a saved model's agree. */
Section find_image_processor(ConfigReader *reader) {
    Section processor = optional_file(reader, PROCESSOR_FILE);
    Section older = optional_file(reader, IMAGE_PROCESSOR_FILE);
    return has_key(processor, "image_processor") ? subsection(processor, "image_processor") : older;
}

void only_usual_scaling(Section s) {
    only_flag(s, "do_rescale", true);
    require(s, fabs(255 * read_real(s, "rescale_factor", 1.0 / 255) - 1) < 1e-6, "rescale_factor",
            "lockstep supports only 1/255");
    only_flag(s, "do_normalize", true);
}

void write_dtype(json_t *section, Trained trained) {
    json_object_del(section, "dtype");
    json_object_set_new(section, "torch_dtype", json_string(trained.dtype));
}

void write_decoder(json_t *section, const TextConfig *t, Trained trained) {
    json_t *rope = json_member(section, "rope_parameters");
    if (rope) {
        json_object_del(rope, "rope_theta");
        json_object_set_new(section, "rope_theta", json_real(t->rope.theta));
        bool is_plain = t->rope.scaling == ROPE_PLAIN && t->rope.axes == ROPE_ONE_AXIS;
        if (!json_member(section, "rope_scaling"))
            json_object_set(section, "rope_scaling", is_plain ? json_null() : rope);
        json_object_del(section, "rope_parameters");
    }
    if (json_object_del(section, "num_local_experts") == 0 && t->moe.experts)
        json_object_set_new(section, "num_experts", json_integer(t->moe.experts));
    if (json_member(section, "tie_word_embeddings"))
        json_object_set_new(section, "tie_word_embeddings", json_boolean(t->tied));
    write_dtype(section, trained);
}

void write_language_model(json_t *files, const Config *config, Trained trained) {
    write_decoder(json_member(files, "config.json"), &config->text, trained);
}

void write_vision_model(json_t *top, const TextConfig *text, Trained trained) {
    json_t *inner = json_member(top, "text_config");
    write_decoder(inner, text, trained);
    /* Transformers 5 goes by the outer key alone, and a reader may go by either. */
    json_object_set_new(top, "tie_word_embeddings", json_boolean(text->tied));
    json_object_set_new(inner, "tie_word_embeddings", json_boolean(text->tied));
    write_dtype(top, trained);
    write_dtype(json_member(top, "vision_config"), trained);
}
