/* Llama, and what shares its model_type, such as SmolLM2: language models, and the decoder of SmolVLM. */
#include "model/families/common.h"

const ChatFormat LLAMA3_CHAT = {
    .name = "llama3",
    .needs = {"<|start_header_id|>", "<|eot_id|>"},
    .begin = "<|begin_of_text|>",
    .headers = {[ROLE_SYSTEM] = "<|start_header_id|>system<|end_header_id|>\n\n",
                [ROLE_USER] = "<|start_header_id|>user<|end_header_id|>\n\n",
                [ROLE_ASSISTANT] = "<|start_header_id|>assistant<|end_header_id|>\n\n"},
    .end = "<|eot_id|>",
    .stop_tokens = {"<|eot_id|>"},
};

const ChatFormat CHATML = {
    .name = "chatml",
    .needs = {"<|im_start|>", "<|im_end|>"},
    .headers = {[ROLE_SYSTEM] = "<|im_start|>system\n",
                [ROLE_USER] = "<|im_start|>user\n",
                [ROLE_ASSISTANT] = "<|im_start|>assistant\n"},
    .end = "<|im_end|>\n",
    .stop_tokens = {"<|im_end|>"},
};

void llama_read_decoder(Section s, Config *config) {
    DecoderDefaults defaults = {
        .layers = 32, .width = 4096, .heads = 32, .mlp_width = 11008, .vocabulary = 32000, .max_positions = 2048};
    only_word(s, "model_type", "llama");
    read_decoder(s, defaults, config);
    read_rope(s, ROPE_LLAMA3, &config->text.rope);
    only_flag(s, "attention_bias", false);
    only_flag(s, "mlp_bias", false);
    config->text.pad_token = read_token(s, "pad_token_id", -1, config->text.vocabulary);
}

static void read_llama(Section top, Config *config) {
    llama_read_decoder(top, config);
    config->templates[0] = &LLAMA3_CHAT;
    config->templates[1] = &CHATML;
}

const Family LLAMA = {.model_types = {"llama"}, .read = read_llama, .write = write_language_model};
