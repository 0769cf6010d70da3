/* SigLIP, the vision tower of SmolVLM and of Gemma 3. */
#include "model/families/common.h"

static const TowerNames NAMES = {
    .embeddings = "embeddings",
    .patches = "patch_embedding",
    .positions = "position_embedding.weight",
    .layers = "encoder.layers",
    .norm1 = "layer_norm1",
    .norm2 = "layer_norm2",
    .attention = {.q = "self_attn.q_proj",
                  .k = "self_attn.k_proj",
                  .v = "self_attn.v_proj",
                  .out = "self_attn.out_proj"},
    .mlp = {"mlp.fc1", "mlp.fc2"},
    .final_norm = "post_layernorm",
    .any_module = "encoder\\.layers\\..*",
};

void siglip_read_tower(Section s, SiglipDefaults defaults, VisionConfig *v) {
    *v = (VisionConfig){.norm = NORM_LAYER, .gelu = GELU_TANH, .final_norm = true, .names = &NAMES};
    v->layers = read_size(s, "num_hidden_layers", 12, MAX_LAYERS);
    v->width = read_size(s, "hidden_size", defaults.width, MAX_WIDTH);
    v->attention = read_tower_attention(s, defaults.heads, v->width);
    v->attention.qkv_bias = true;
    v->mlp_width = read_size(s, "intermediate_size", 3072, MAX_WIDTH);
    v->image_size = read_size(s, "image_size", 224, 8192);
    v->patch_size = read_size(s, "patch_size", defaults.patch_size, 256);
    v->epsilon = read_real(s, "layer_norm_eps", 1e-6);
    require(s, v->patch_size <= v->image_size, "patch_size", "it must not be above image_size");
    only_word(s, "hidden_act", "gelu_pytorch_tanh");
    only_number(s, "num_channels", 3);
}

void siglip_read_colours(Section image_processor, ImageFormat *image) {
    only_usual_scaling(image_processor);
    read_colour(image_processor, "image_mean", 0.5f, image->mean);
    read_colour(image_processor, "image_std", 0.5f, image->std);
    for (int i = 0; i < 3; i++) require(image_processor, image->std[i] > 0, "image_std", "it must be positive");
}
