/* SmolVLM, which transformers calls idefics3: a SigLIP tower, a pixel shuffle and one projection, before a Llama. */
#include "model/families/common.h"

const ChatFormat SMOLVLM_CHAT = {
    .name = "smolvlm",
    .needs = {"<end_of_utterance>", "<|im_start|>"},
    .begin = "<|im_start|>",
    .headers = {[ROLE_SYSTEM] = "System:", [ROLE_USER] = "User:", [ROLE_ASSISTANT] = "Assistant:"},
    .space = " ",
    .end = "<end_of_utterance>",
    .separator = "\n",
    .image_token = "<image>",
    .image_open = "<fake_token_around_image><global-img>",
    .image_close = "<fake_token_around_image>",
    .tile_open = "<fake_token_around_image><row_%d_col_%d>",
    .row_end = "\n",
    .grid_end = "\n",
    .stop_tokens = {"<end_of_utterance>"},
};

static const ConnectorNames CONNECTOR_NAMES = {.linear = "modality_projection.proj"};

/* Transformers also takes a height and a width here, which lockstep does not. */
static int64_t read_longest_edge(Section s, const char *key, int64_t otherwise, int64_t most) {
    if (!has_key(s, key)) return otherwise;
    return read_size(subsection(s, key), "longest_edge", REQUIRED, most);
}

/* A folder with no processor at all, which is enough for `plan`, gets tiles of the tower's size. */
static void read_image_processor(Section s, Config *config) {
    json_int_t side = config->vision.image_size;
    json_int_t picture_edge = read_longest_edge(s, "size", 1456, 4096);
    int64_t tile_edge = read_longest_edge(s, "max_image_size", s.object ? 364 : side, 8192);
    require(s, tile_edge == side, "max_image_size",
            strf("its longest_edge must equal the tower's image_size, %ld", config->vision.image_size).text);
    only_flag(s, "do_resize", true);
    only_number(s, "resample", 1); /* Pillow's number for Lanczos */
    config->image = (ImageFormat){.tiling = TILING_BY_EDGE, .filter = FILTER_LANCZOS};
    siglip_read_colours(s, &config->image);
    config->own_flags = "do_image_splitting image_longest_edge";
    config->image_flags = json_pack("{sI sb sI}", "force_image_size", side, "do_image_splitting",
                                    read_flag(s, "do_image_splitting", true), "image_longest_edge", picture_edge);
}

static TemplateChoice choose_template(const Config *config, TemplateClues clues) {
    (void)config;
    bool by_jinja = clues.jinja && strstr(clues.jinja, SMOLVLM_CHAT.end);
    return (TemplateChoice){.chat = &SMOLVLM_CHAT, .why = "the model is SmolVLM", .by_jinja = by_jinja};
}

static void read_smolvlm(Section top, Config *config) {
    llama_read_decoder(subsection(top, "text_config"), config);
    config->text.tied = read_flag(top, "tie_word_embeddings", config->text.tied);
    config->text.root = (RootName){"model.text_model", "model.text_model"};
    siglip_read_tower(subsection(top, "vision_config"), (SiglipDefaults){.width = 1152, .heads = 16, .patch_size = 32},
                      &config->vision);
    config->vision.root = (RootName){"model.vision_model", "model.vision_model"};
    config->connector = (ConnectorConfig){.shuffle = read_size(top, "scale_factor", 2, 256),
                                          .root = {"model.connector", "model.connector"},
                                          .names = &CONNECTOR_NAMES};
    require(top, tile_shape(config, config->vision.image_size).grid % config->connector.shuffle == 0, "scale_factor",
            "it must divide the patches along a side of the tower's image");
    config->templates[0] = &SMOLVLM_CHAT;
    config->choose_template = choose_template;
    config->model_class = "Idefics3ForConditionalGeneration";
    config->image_tag = SMOLVLM_CHAT.image_token;
    read_image_processor(find_image_processor(top.reader), config);
}

static void write_image_processor(json_t *processor, Trained trained) {
    if (!processor) return;
    json_t *edge = json_member(trained.flags, "image_longest_edge");
    json_object_set(processor, "do_image_splitting", json_member(trained.flags, "do_image_splitting"));
    json_object_set_new(processor, "size", json_pack("{sO}", "longest_edge", edge));
}

static void write_smolvlm(json_t *files, const Config *config, Trained trained) {
    write_vision_model(json_member(files, "config.json"), &config->text, trained);
    write_image_processor(json_member(json_member(files, PROCESSOR_FILE), "image_processor"), trained);
    write_image_processor(json_member(files, IMAGE_PROCESSOR_FILE), trained);
}

const Family SMOLVLM = {.model_types = {"idefics3"}, .read = read_smolvlm, .write = write_smolvlm};
