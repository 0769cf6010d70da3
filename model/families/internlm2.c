/* InternLM2, the decoder of InternVL2.5 at 2B, 8B and 26B. It computes what Llama does, and stores it otherwise. */
#include "model/families/common.h"

static const DecoderNames NAMES = {
    .embedding = "tok_embeddings",
    .layers = "layers",
    .final_norm = "norm",
    .norm1 = "attention_norm",
    .norm2 = "ffn_norm",
    .attention = {.qkv = "attention.wqkv", .qkv_in_groups = true, .out = "attention.wo"},
    .mlp = "feed_forward",
    .experts = "experts", /* it has none, but every model's files are searched for these and the fused names */
    .gated_mlp = {.gate = "w1", .up = "w3", .down = "w2", .fused_gate_up = "gate_up_proj", .fused_down = "down_proj"},
    .ignored = "*.rotary_emb.inv_freq",
};

void internlm2_read_decoder(Section s, Config *config) {
    DecoderDefaults defaults = {
        .layers = 32, .width = 4096, .heads = 32, .mlp_width = 11008, .vocabulary = 103168, .max_positions = 2048};
    TextConfig *t = &config->text;
    read_decoder(s, defaults, config);
    read_rope(s, ROPE_DYNAMIC, &t->rope);
    t->rope.original_positions = t->max_positions;
    t->attention.qkv_bias = read_flag(s, "bias", true);
    t->attention.out_bias = t->attention.qkv_bias;
    t->pad_token = read_token(s, "pad_token_id", 0, t->vocabulary);
    t->names = &NAMES;
    config->templates[0] = &INTERNLM2_CHAT;
    config->templates[1] = &INTERNLM2_SWIFT_CHAT;
}
