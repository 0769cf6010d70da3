/* The format's strings become a table, `form`, and one body follows it as data/template.c does. */
#include "train/output/jinja.h"

#include <stdlib.h>

#include "base/json.h"
#include "base/number.h"

static const char FIRST_LINE[] = "{#- Written by lockstep: this model was trained on conversations in this form. #}\n";
static const char BEFORE_OWN[] = "{%- if tools -%}\n", AFTER_OWN[] = "\n{%- else %}{#- With no tools: #}\n";

static const char MACROS[] =
    "{%- macro parts_of(content) %}\n"
    "    {%- for part in ([{'type': 'text', 'text': content}] if content is string else content or []) %}\n"
    "        {{- part.text if part.type == 'text' else form.video if 'video' in part.type else form.image }}\n"
    "    {%- endfor %}\n"
    "{%- endmacro %}\n"
    "{%- macro text_of(content) %}\n"
    "    {{- parts_of(content) | trim if form.trims else parts_of(content) }}\n"
    "{%- endmacro %}\n"
    "{%- macro turn(role, text) %}\n"
    "    {{- form.headers[role] + ('' if form.image and text.startswith(form.image) else form.space) }}\n"
    "    {{- text + form.end + form.separator }}\n"
    "{%- endmacro %}\n"
    "{%- macro tools_after(text) %}\n"
    "    {{- '' if form.list_first else text + ('\\n\\n' if text or form.by_swift else '') }}\n"
    "    {{- form.list_open }}\n"
    "    {%- for tool in tools %}\n"
    "        {{- (tool if tool.function else {'type': 'function', 'function': tool}) | tojson + '\\n' }}\n"
    "    {%- endfor %}\n"
    "    {{- form.list_close + ('\\n\\n' + text if text and form.list_first else '') }}\n"
    "{%- endmacro %}\n"
    "{%- macro as_json(call) %}\n"
    "    {{- '{\"name\": ' + call.name | tojson + ', \"arguments\": ' }}\n"
    "    {{- (call.arguments if call.arguments is string else call.arguments | tojson) + '}' }}\n"
    "{%- endmacro %}\n"
    "{%- macro as_tags(call) %}\n"
    "    {{- '<function=' + call.name + '>\\n' }}\n"
    "    {%- for key, value in call.arguments | items %}\n"
    "        {{- '<parameter=' + key + '>\\n' + (value if value is string else value | tojson) + '\\n</parameter>\\n' "
    "}}\n"
    "    {%- endfor %}\n"
    "    {{- '</function>' }}\n"
    "{%- endmacro %}\n"
    "{%- macro calls_after(text, calls) %}\n"
    "    {{- text + ('\\n' if calls and text and not form.by_swift and not text.endswith('\\n') else '') }}\n"
    "    {{- form.before_calls if calls and text.split('</think>')[-1] | trim else '' }}\n"
    "    {%- for given in calls %}\n"
    "        {%- set call = given.function or given %}\n"
    "        {{- form.call_open + (as_tags(call) if form.calls_as_tags else as_json(call)) }}\n"
    "        {{- form.call_close + ('' if loop.last else '\\n') }}\n"
    "    {%- endfor %}\n"
    "{%- endmacro %}\n";

static const char CONVERSATION[] =
    "{%- if tools and not form.list_open %}\n"
    "    {{- raise_exception('This chat template has no way to write tools.') }}\n"
    "{%- endif %}\n"
    "{%- set has_system = messages[0].role == 'system' %}\n"
    "{%- set system = text_of(messages[0].content) if has_system else form.system %}\n"
    "{{- form.begin }}\n"
    "{%- if not form.after_system and (tools or system or (has_system and not form.by_swift)) %}\n"
    "    {{- turn('system', tools_after(system) if tools else system) }}\n"
    "{%- endif %}\n"
    "{%- for message in (messages[1:] if has_system else messages) %}\n"
    "    {%- set text = text_of(message.content) %}\n"
    "    {%- if loop.first and form.after_system and (system or has_system) %}\n"
    "        {%- set text = system + form.after_system + text %}\n"
    "    {%- endif %}\n"
    "    {%- if message.role == 'tool' %}\n"
    "        {{- '\\n' if not loop.first and loop.previtem.role == 'tool' else form.headers.user }}\n"
    "        {{- form.response_open + text + form.response_close }}\n"
    "        {{- form.end + form.separator if loop.last or loop.nextitem.role != 'tool' else '' }}\n"
    "    {%- elif message.role == 'assistant' %}\n"
    "        {%- set text = text.strip('\\n') if form.strips_newlines else text %}\n"
    "        {%- if form.trims and '<think>' in text and '</think>' in text %}\n"
    "            {%- set thought, rest = text.split('</think>', 1) %}\n"
    "            {%- set thought = thought.split('<think>')[-1] | trim %}\n"
    "            {%- set text = '<think>\\n' + thought + '\\n</think>\\n\\n' + rest.lstrip('\\n') %}\n"
    "        {%- endif %}\n"
    "        {%- if form.drops_earlier_thinking and not (loop.last and not add_generation_prompt) %}\n"
    "            {%- set text = text.split('</think>')[-1] | trim %}\n"
    "        {%- elif not text.startswith('<think>') %}\n"
    "            {%- set text = form.empty_thinking + text %}\n"
    "        {%- endif %}\n"
    "        {{- turn('assistant', calls_after(text, message.tool_calls or [])) }}\n"
    "    {%- else %}\n"
    "        {{- turn(message.role, text) }}\n"
    "    {%- endif %}\n"
    "{%- endfor %}\n"
    "{%- if add_generation_prompt %}\n"
    "    {{- form.headers.assistant }}\n";

static const char THINKING_SWITCH[] =
    "    {{- form.empty_thinking if enable_thinking is defined and not enable_thinking else '' }}\n";

static const char *or_empty(const char *string) { return string ? string : ""; }

static json_t *tag_of(const ChatFormat *chat, const char *tag) {
    return json_sprintf("%s%s%s", tag, or_empty(chat->after_image), or_empty(chat->after_added_tag));
}

/* JSON without null is Jinja too. */
static void write_form(const DataOptions *o, const Tokenizer *tokenizer, const char *image_tag, Text *text) {
    const ChatFormat *c = o->chat;
    const ToolFormat *tools = c->tools ? c->tools : &(ToolFormat){0};
    const char *strings[][2] = {
        {"begin", template_begin(c, tokenizer)},
        {"space", c->space},
        {"end", c->end},
        {"separator", c->separator},
        {"system", o->system ? o->system : c->default_system},
        {"after_system", c->after_system},
        {"empty_thinking", c->empty_thinking},
        {"list_open", tools->list_open},
        {"list_close", tools->list_close},
        {"before_calls", tools->before_calls},
        {"call_open", tools->call_open},
        {"call_close", tools->call_close},
        {"response_open", tools->response_open},
        {"response_close", tools->response_close},
    };
    json_t *form =
        json_pack("{s{ss ss ss} sb sb sb}", "headers", "system", c->headers[ROLE_SYSTEM], "user", c->headers[ROLE_USER],
                  "assistant", c->headers[ROLE_ASSISTANT], "by_swift", c->rules == RULES_SWIFT, "strips_newlines",
                  c->strips_newlines, "drops_earlier_thinking", c->thinks && o->labelling == LABEL_LAST_ROUND);
    json_object_update_new(form, json_pack("{sb sb sb}", "trims", c->trims, "list_first", tools->list_first,
                                           "calls_as_tags", tools->calls_as_tags));
    for (int i = 0; i < COUNT_OF(strings); i++)
        json_object_set_new(form, strings[i][0], json_string(or_empty(strings[i][1])));
    json_object_set_new(form, "image", image_tag ? tag_of(c, image_tag) : json_string(""));
    json_object_set_new(form, "video", c->frame_open ? tag_of(c, "<video>") : json_string(""));
    char *table = json_dumps(form, JSON_INDENT(4));
    text_printf(text, "{%%- set form = %s %%}\n", table);
    free(table);
    json_decref(form);
}

bool jinja_is_ours(const char *jinja) { return starts_with(jinja, FIRST_LINE); }

/* The model's own template if it knows tools, also from within one of ours. */
static Text template_for_tools(const char *own) {
    if (!own || !strstr(own, "tools")) return (Text){0};
    if (!jinja_is_ours(own)) return text_view(own);
    const char *before = strstr(own, BEFORE_OWN), *after = before ? strstr(before, AFTER_OWN) : NULL;
    if (!after) return (Text){0};
    const char *start = before + strlen(BEFORE_OWN);
    return (Text){.data = (char *)start, .size = after - start};
}

void jinja_write(const DataOptions *options, const Tokenizer *tokenizer, const char *image_tag, const char *own,
                 Text *text) {
    Text for_tools = template_for_tools(options->chat->tools ? NULL : own);
    text_append_string(text, FIRST_LINE);
    if (for_tools.size > 0) text_printf(text, "%s%.*s%s", BEFORE_OWN, (int)for_tools.size, for_tools.data, AFTER_OWN);
    write_form(options, tokenizer, image_tag, text);
    text_printf(text, "%s%s%s{%%- endif %%}", MACROS, CONVERSATION,
                options->chat->empty_thinking ? THINKING_SWITCH : "");
    if (for_tools.size > 0) text_append_string(text, "\n{%- endif %}");
}
