/* A family is a description: its file reads a model's config into a Config, and holds no arithmetic.
 * docs/families.md says how to add one. */
#pragma once
#include "model/families/families.h"
#include "model/families/section.h"

enum { MAX_MODEL_TYPES = 4 };

#define PROCESSOR_FILE "processor_config.json"
#define IMAGE_PROCESSOR_FILE "preprocessor_config.json"
#define VIDEO_PROCESSOR_FILE "video_preprocessor_config.json"

typedef struct Family {
    const char *model_types[MAX_MODEL_TYPES];
    /* Reads config.json, and refuses by name whatever lockstep does not implement. */
    void (*read)(Section top, Config *config);
    Processor (*read_processor)(ConfigReader *reader, const Config *config); /* NULL if `read` has done that */
    /* Amends copies of config.json and the processor's files, for a saved model. */
    void (*write)(json_t *files, const Config *config, Trained trained);
} Family;

extern const Family QWEN, INTERNVL_ORIGINAL, INTERNVL_HF, LLAMA, SMOLVLM, GEMMA3, GEMMA3_TEXT, QWEN3_VL, QWEN3_5;

extern const ChatFormat INTERNVL_CHAT, QWEN_CHAT;             /* by InternVL's rules, with and without pictures */
extern const ChatFormat INTERNLM2_CHAT, INTERNLM2_SWIFT_CHAT; /* internvl2_5 on that decoder, by either's rules */
extern const ChatFormat INTERNVL2_5_CHAT, INTERNVL3_5_CHAT, INTERNVL_HF_CHAT;
extern const ChatFormat QWEN2_5_CHAT, QWEN3_CHAT, QWEN3_THINKING_CHAT, QWEN3_NOTHINKING_CHAT;
extern const ChatFormat QWEN3_VL_CHAT, QWEN3_5_CHAT;
extern const ChatFormat LLAMA3_CHAT, CHATML, SMOLVLM_CHAT, GEMMA3_VISION_CHAT, GEMMA3_TEXT_CHAT;

/* What one family takes from another. */
bool qwen_is_decoder(Section s); /* its model_type is one that this reads: */
void qwen_read_decoder(Section s, Config *config);
void qwen_read_experts(Section s, MoeConfig *moe);
void qwen_read_layers_with_experts(Section s, TextConfig *text);
bool qwen_is_third(const Config *config);                                  /* its decoder is Qwen3 or Qwen3-MoE */
void chatml_offer_templates(Config *config, const ChatFormat *conv_style); /* InternVL's and Qwen's, for either */
void llama_read_decoder(Section s, Config *config);
void internlm2_read_decoder(Section s, Config *config); /* with its templates */
void internvl_assume(Config *config);

/* qwen_vl.c */
void qwen_vl_read_mrope(Section s, RopeConfig *rope);  /* its theta, sections and factor come in as the defaults */
void qwen_vl_read_vision(Section top, Config *config); /* after the decoder: all that pictures need but DeepStack */
void qwen_vl_write(json_t *files, const Config *config, Trained trained);

/* siglip.c */
typedef struct {
    int64_t width, heads, patch_size;
} SiglipDefaults;

void siglip_read_tower(Section s, SiglipDefaults defaults, VisionConfig *vision); /* all but its root */
void siglip_read_colours(Section image_processor, ImageFormat *image);

/* internvl_processor.c */
Processor internvl_read_processor(ConfigReader *reader, const Config *config);
void internvl_write_processor(json_t *files, Trained trained);
void internvl_write_pixels(json_t *settings, json_t *size, Trained trained); /* a tile's size and its normalisation */
