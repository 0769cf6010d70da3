/* The templates of Qwen and InternVL. All are ChatML. */
#include "base/number.h"
#include "model/families/family.h"

#define TOOL_TAGS                                                                                                      \
    .call_open = "<tool_call>\n", .call_close = "\n</tool_call>", .response_open = "<tool_response>\n",                \
    .response_close = "\n</tool_response>"

/* The style that Qwen was trained on, until 3.5. */
static const ToolFormat HERMES_TOOLS = {
    .name = "hermes",
    .list_open = "# Tools\n\n"
                 "You may call one or more functions to assist with the user query.\n\n"
                 "You are provided with function signatures within <tools></tools> XML tags:\n"
                 "<tools>\n",
    .list_close = "</tools>\n\n"
                  "For each function call, return a json object with function name and arguments "
                  "within <tool_call></tool_call> XML tags:\n"
                  "<tool_call>\n{\"name\": <function-name>, \"arguments\": <args-json-object>}\n</tool_call>",
    TOOL_TAGS,
};

static const ToolFormat QWEN3_5_TOOLS = {
    .name = "qwen3_5",
    .list_open = "# Tools\n\n"
                 "You have access to the following functions:\n\n"
                 "<tools>\n",
    .list_close = "</tools>\n\n"
                  "If you choose to call a function ONLY reply in the following format with NO suffix:\n\n"
                  "<tool_call>\n<function=example_function_name>\n"
                  "<parameter=example_parameter_1>\nvalue_1\n</parameter>\n"
                  "<parameter=example_parameter_2>\n"
                  "This is the value for the second parameter\nthat can span\nmultiple lines\n</parameter>\n"
                  "</function>\n</tool_call>\n\n"
                  "<IMPORTANT>\nReminder:\n"
                  "- Function calls MUST follow the specified format: an inner <function=...></function> block must be "
                  "nested within <tool_call></tool_call> XML tags\n"
                  "- Required parameters MUST be specified\n"
                  "- You may provide optional reasoning for your function call in natural language BEFORE the function "
                  "call, but NOT after\n"
                  "- If there is no function call available, answer the question like normal with your current "
                  "knowledge and do not tell the user about function calls\n"
                  "</IMPORTANT>",
    .list_first = true,
    .before_calls = "\n\n",
    .calls_as_tags = true,
    TOOL_TAGS,
};

static const GroundingFormat INTERNVL_GROUNDING = {.ref_open = "<ref>",
                                                   .ref_close = "</ref>",
                                                   .box_open = "<box>[[",
                                                   .box_close = "]]</box>",
                                                   .after_x = ", ",
                                                   .between_corners = ", "};
static const GroundingFormat QWEN_GROUNDING = {.ref_open = "<|object_ref_start|>",
                                               .ref_close = "<|object_ref_end|>",
                                               .box_open = "<|box_start|>(",
                                               .box_close = ")<|box_end|>",
                                               .after_x = ",",
                                               .between_corners = "),("};

#define INTERNVL_SYSTEM                                                                                                \
    "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
#define HEADERS                                                                                                        \
    .headers = {[ROLE_SYSTEM] = "<|im_start|>system\n",                                                                \
                [ROLE_USER] = "<|im_start|>user\n",                                                                    \
                [ROLE_ASSISTANT] = "<|im_start|>assistant\n"}
#define TURNS HEADERS, .tools = &HERMES_TOOLS
#define PICTURES .image_token = "<IMG_CONTEXT>", .image_open = "<img>", .image_close = "</img>"
#define QWEN_STOPS .stop_tokens = {"<|im_end|>", "<|endoftext|>"}
#define INTERNLM2_STOPS .stop_tokens = {"<|im_end|>", "</s>"}

/* --conv_style: as InternVL's own trainer has it. A language model alone gets no default system text. */

#define BY_INTERNVL TURNS, .name = "internvl2_5", .rules = RULES_INTERNVL, .end = "<|im_end|>", .separator = "\n"
#define WITH_PICTURES                                                                                                  \
    PICTURES, .default_system = INTERNVL_SYSTEM, .after_added_tag = "\n",                                              \
              .frame_open = "Frame-%d: ", .frame_separator = "\n"

const ChatFormat QWEN_CHAT = {BY_INTERNVL, QWEN_STOPS};
const ChatFormat INTERNVL_CHAT = {BY_INTERNVL, WITH_PICTURES, QWEN_STOPS};
const ChatFormat INTERNLM2_CHAT = {BY_INTERNVL, WITH_PICTURES, INTERNLM2_STOPS};

/* --template: as ms-swift has them. */

#define BY_SWIFT .needs = {"<|im_start|>", "<|im_end|>"}, .end = "<|im_end|>\n"
#define PATHS .path_open = "<img>", .path_close = "</img>"
#define THINKS_OR_NOT .thinks = true, .empty_thinking = "<think>\n\n</think>\n\n"
#define OF_QWEN TURNS, BY_SWIFT, QWEN_STOPS
#define OF_QWEN_VL                                                                                                     \
    HEADERS, BY_SWIFT, QWEN_STOPS, .image_token = "<|image_pad|>", .image_open = "<|vision_start|>",                   \
                                   .image_close = "<|vision_end|>", PATHS, .grounding = &QWEN_GROUNDING
#define SWIFT_PICTURES PICTURES, PATHS, .after_image = "\n", .frame_open = "Frame%d: ", .grounding = &INTERNVL_GROUNDING
#define OF_INTERNVL TURNS, BY_SWIFT, SWIFT_PICTURES, .stop_tokens = {"<|im_end|>"}

const ChatFormat INTERNLM2_SWIFT_CHAT = {
    TURNS, BY_SWIFT, SWIFT_PICTURES, INTERNLM2_STOPS, .name = "internvl2_5", .default_system = INTERNVL_SYSTEM};
const ChatFormat INTERNVL2_5_CHAT = {OF_INTERNVL, .name = "internvl2_5", .default_system = INTERNVL_SYSTEM};
const ChatFormat INTERNVL3_5_CHAT = {OF_INTERNVL, .name = "internvl3_5"};
const ChatFormat INTERNVL_HF_CHAT = {OF_INTERNVL, .name = "internvl_hf", .tiles_by_processor = true};
const ChatFormat QWEN2_5_CHAT = {OF_QWEN, .name = "qwen2_5",
                                 .default_system =
                                     "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."};
const ChatFormat QWEN3_CHAT = {OF_QWEN, .name = "qwen3", THINKS_OR_NOT};
const ChatFormat QWEN3_THINKING_CHAT = {OF_QWEN, .name = "qwen3_thinking", .thinks = true};
const ChatFormat QWEN3_NOTHINKING_CHAT = {OF_QWEN, .name = "qwen3_nothinking"};
const ChatFormat QWEN3_VL_CHAT = {OF_QWEN_VL, .name = "qwen3_vl", .tools = &HERMES_TOOLS};
const ChatFormat QWEN3_5_CHAT = {
    OF_QWEN_VL, .name = "qwen3_5", .tools = &QWEN3_5_TOOLS, THINKS_OR_NOT, .trims = true,
};

void chatml_offer_templates(Config *config, const ChatFormat *conv_style) {
    const ChatFormat *offered[] = {conv_style,  &INTERNVL3_5_CHAT, &QWEN3_NOTHINKING_CHAT, &QWEN3_THINKING_CHAT,
                                   &QWEN3_CHAT, &QWEN2_5_CHAT,     &INTERNVL2_5_CHAT,      &INTERNVL_HF_CHAT};
    for (int i = 0; i < COUNT_OF(offered); i++) config->templates[i] = offered[i];
}
