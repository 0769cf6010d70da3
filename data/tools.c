#include "data/tools.h"

/* A table gives each schema the keys of all the others, as nulls. ms-swift removes them, except from literal values.
 * `of_names` says that the keys are names of the user's, and not keywords. */
static void remove_nulls(json_t *schema, bool of_names) {
    static const char maps[] = "properties patternProperties $defs definitions dependentSchemas dependencies";
    for (size_t i = 0; i < json_array_size(schema); i++) remove_nulls(json_array_get(schema, i), false);
    const char *key;
    json_t *value;
    void *next;
    json_object_foreach_safe(schema, next, key, value) {
        if (!of_names && (is_one_of(key, "default const") || starts_with(key, "x-"))) continue;
        if (json_is_null(value))
            json_object_del(schema, key);
        else if (of_names || !is_one_of(key, "enum examples"))
            remove_nulls(value, !of_names && is_one_of(key, maps));
    }
}

static void write_schema(ChatRules rules, const json_t *schema, Text *text) {
    bool has_type = rules == RULES_SWIFT && json_member(schema, "type");
    bool bare = !json_member(schema, "function") && !has_type;
    if (bare) text_append_string(text, "{\"type\": \"function\", \"function\": ");
    append_value(rules, text, schema);
    if (bare) text_append_string(text, "}");
    text_append_string(text, "\n");
}

void tools_write_list(const ChatFormat *chat, const json_t *tools, Text *text, JsonLiberties *liberties) {
    text_append_string(text, chat->tools->list_open);
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *given = json_array_get(tools, i);
        Error stays_text;
        json_t *parsed = chat->rules == RULES_SWIFT ? unquoted(chat->rules, given, liberties, &stays_text) : NULL;
        remove_nulls(parsed, false);
        write_schema(chat->rules, parsed ? parsed : given, text);
        json_decref(parsed);
    }
    text_append_string(text, chat->tools->list_close);
}

static void write_as_json(ChatRules rules, json_t *name, json_t *arguments, Text *text) {
    json_t *call = json_pack("{sOsO}", "name", name, "arguments", arguments);
    append_value(rules, text, call);
    json_decref(call);
}

static bool write_as_tags(ChatRules rules, const json_t *name, json_t *arguments, Text *text, Error *err) {
    const char *key;
    json_t *value;
    text_printf(text, "<function=%s>\n", json_string_value(name));
    json_object_foreach(arguments, key, value) {
        text_printf(text, "<parameter=%s>\n", key);
        append_value(rules, text, value);
        text_append_string(text, "\n</parameter>\n");
    }
    text_append_string(text, "</function>");
    return json_is_object(arguments) || is_empty(arguments) ||
           fail(err, "the \"arguments\" of a tool call must be an object, or its JSON text");
}

static bool write_call(const ChatFormat *chat, json_t *call, Text *text, JsonLiberties *liberties, Error *err) {
    if (json_member(call, "function")) call = json_member(call, "function");
    json_t *name = json_member(call, "name"), *given = any_member(call, "arguments parameters");
    if (!json_is_string(name)) return fail(err, "a tool call needs a \"name\"");
    json_t *arguments = is_empty(given) ? json_object() : unquoted(chat->rules, given, liberties, err);
    if (!arguments) arguments = json_incref(given); /* text that is not JSON stays a string */
    if (text->size > 0 && text->data[text->size - 1] != '\n') text_append_string(text, "\n");
    text_append_string(text, chat->tools->call_open);
    bool ok = true;
    if (chat->tools->calls_as_tags)
        ok = write_as_tags(chat->rules, name, arguments, text, err);
    else
        write_as_json(chat->rules, name, arguments, text);
    text_append_string(text, chat->tools->call_close);
    json_decref(arguments);
    return ok;
}

bool tools_write_calls(const ChatFormat *chat, json_t *given, Text *text, JsonLiberties *liberties, Error *err) {
    json_t *calls = unquoted(chat->rules, given, liberties, err);
    if (given && !calls) return fail_within(err, "its tool call");
    bool ok = json_array_size(calls) > 0 || write_call(chat, calls, text, liberties, err);
    for (size_t i = 0; ok && i < json_array_size(calls); i++)
        ok = write_call(chat, json_array_get(calls, i), text, liberties, err);
    json_decref(calls);
    return ok;
}

static const char *call_answered(const json_t *messages, size_t at) {
    return json_member_string(json_array_get(messages, at), "tool_call_id", NULL);
}

static void order_run(json_t *messages, size_t first, const json_t *calls) {
    json_t *by_id = json_object(), *ordered = json_array();
    size_t count = 0;
    for (; call_answered(messages, first + count); count++)
        json_object_set(by_id, call_answered(messages, first + count), json_array_get(messages, first + count));
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const char *id = json_member_string(json_array_get(calls, i), "id", "");
        json_array_append(ordered, json_object_get(by_id, id));
        json_object_del(by_id, id);
    }
    bool one_to_one = json_array_size(ordered) == count && json_array_size(calls) == count;
    for (size_t i = 0; one_to_one && i < count; i++) json_array_set(messages, first + i, json_array_get(ordered, i));
    json_decref(ordered);
    json_decref(by_id);
}

void tools_order_responses(json_t *messages) {
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *calls = json_member(json_array_get(messages, i), "tool_calls");
        if (json_array_size(calls) > 1 && !call_answered(messages, i)) order_run(messages, i + 1, calls);
    }
}
