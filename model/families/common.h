/* The keys and names that transformers uses alike for most models. */
#pragma once
#include "model/families/family.h"

/* For keys that a config leaves out. Any may be REQUIRED. A head_dim of 0 divides the width among the heads, and
 * a kv_heads of 0 stands for as many as those. */
typedef struct {
    int64_t layers, width, heads, kv_heads, head_dim, mlp_width, vocabulary, max_positions;
    bool gelu_gate;
} DecoderDefaults;

/* A causal decoder with RMSNorm, RoPE and a gated MLP, named as in a language model alone. It has no
 * biases and no pad token unless the family then says so. */
void read_decoder(Section s, DecoderDefaults defaults, Config *config);
/* Which layers are of the `other` type and not "full_attention". With no list, all are but the last of each period. */
void read_layer_types(Section s, const char *other, int64_t period, int64_t layers, bool *is_other);
/* `scaling` is the one kind besides ROPE_PLAIN that the family has, or ROPE_PLAIN if it has none. */
void read_rope(Section s, RopeScaling scaling, RopeConfig *rope);
/* The same from a given object within s. `theta` is for one that has none. */
void read_rope_from(Section s, Section inner, double theta, RopeScaling scaling, RopeConfig *rope);
/* Every row attends to all, with as many heads for keys as for queries. */
AttentionConfig read_tower_attention(Section s, int64_t default_heads, int64_t width);
/* Transformers 5 keeps the picture's settings within processor_config.json, and 4 in a file of their own. */
Section find_image_processor(ConfigReader *reader);
void only_usual_scaling(Section image_processor); /* a byte is divided by 255, and then normalised */

void write_dtype(json_t *section, Trained trained);
/* In the spelling of transformers 4, which both versions read. */
void write_decoder(json_t *section, const TextConfig *text, Trained trained);
/* The `write` of a language model alone. */
void write_language_model(json_t *files, const Config *config, Trained trained);
/* For a config.json that holds a text_config and a vision_config. */
void write_vision_model(json_t *top, const TextConfig *text, Trained trained);
