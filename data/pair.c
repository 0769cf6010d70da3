#include "data/pair.h"

#include "data/record.h"
#include "data/values.h"

#define PAIR_KEYS "chosen rejected rejected_response rejected_messages rejected_images rejected_videos"

const char *pair_key(const json_t *record) {
    if (!is_empty(json_member(record, "rejected_messages"))) return "rejected_messages";
    if (!is_empty(json_member(record, "rejected_response"))) return "rejected_response";
    return !is_empty(json_member(record, "chosen")) && !is_empty(json_member(record, "rejected")) ? "rejected" : NULL;
}

static void remove_keys(json_t *object, const char *keys) {
    const char *key;
    json_t *value;
    void *next;
    json_object_foreach_safe(object, next, key, value) {
        if (is_one_of(key, keys)) json_object_del(object, key);
    }
}

static bool is_turn_of(const json_t *turn, const char *speakers) {
    const char *name = json_string_value(any_member(turn, "from role"));
    return name ? is_one_of(name, speakers) : any_member(turn, speakers) != NULL;
}

static json_t *last_of(const json_t *list) { return json_array_get(list, json_array_size(list) - 1); }
static void remove_last(json_t *list) { json_array_remove(list, json_array_size(list) - 1); }

/* An answer is a text, a turn, or a list of turns. */
static json_t *as_turns(json_t *answer) {
    if (any_member(json_array_get(answer, 0), "from role")) return json_incref(answer);
    if (any_member(answer, "from role")) return json_pack("[O]", answer);
    return json_pack("[{ss sO}]", "role", "assistant", "content", answer);
}

static void replace_conversation(json_t *record, json_t *turns) {
    json_incref(turns);
    remove_keys(record, CONVERSATION_KEYS " " QUERY_KEYS " instruction history");
    json_object_set_new(record, "messages", turns);
}

/* ms-swift's record is the chosen conversation, and says how the rejected one differs. */
static json_t *make_rejected(json_t *record) {
    if (json_member(record, "rejected_images")) {
        remove_keys(record, "image");
        json_object_set(record, "images", json_member(record, "rejected_images"));
    }
    if (json_member(record, "rejected_videos")) {
        remove_keys(record, "video");
        json_object_set(record, "videos", json_member(record, "rejected_videos"));
    }
    json_t *whole = json_member(record, "rejected_messages"), *turns = any_member(record, CONVERSATION_KEYS);
    if (!is_empty(whole)) {
        replace_conversation(record, whole);
        return json_array();
    }
    json_t *response = any_member(record, "rejected_response rejected");
    if (!response) return json_array(); /* only the pictures differ */
    while (json_array_size(turns) > 0 && !is_turn_of(last_of(turns), USER_NAMES)) remove_last(turns);
    remove_keys(last_of(turns), ASSISTANT_NAMES); /* ShareGPT's turn holds a question and its answer */
    remove_keys(record, RESPONSE_KEYS);
    return as_turns(response);
}

/* The others have a prompt and two answers, or two whole conversations. */
static json_t *take_answer(json_t *record, json_t *answer, Fault *fault) {
    remove_keys(record, RESPONSE_KEYS);
    if (is_turn_of(json_array_get(answer, 0), USER_NAMES " system developer")) {
        replace_conversation(record, answer);
        return json_array();
    }
    json_t *turns = any_member(record, CONVERSATION_KEYS), *prompt = json_member(record, "prompt");
    while (any_member(last_of(turns), "from role") && is_turn_of(last_of(turns), ASSISTANT_NAMES)) remove_last(turns);
    if (!turns && any_member(json_array_get(prompt, 0), "from role")) replace_conversation(record, prompt);
    if (any_member(record, CONVERSATION_KEYS " " QUERY_KEYS " instruction")) return as_turns(answer);
    fault->cause = CAUSE_FORM;
    error_set(&fault->why, "it has \"chosen\" and \"rejected\" but no question; put that under \"prompt\", or give "
                           "both as lists of turns");
    return NULL;
}

json_t *pair_take(json_t *record, Preferred which, Fault *fault) {
    json_t *chosen = json_member(record, "chosen"), *turns = NULL;
    json_t *rejected = any_member(record, chosen ? "rejected rejected_response"
                                                 : "rejected rejected_response "
                                                   "rejected_messages rejected_images");
    if (!rejected) {
        fault->cause = CAUSE_NO_PAIR;
        error_set(&fault->why, "it has %s", chosen ? "\"chosen\" but no \"rejected\"" : "no rejected answer");
    } else if (json_is_boolean(chosen) || json_is_boolean(rejected)) {
        fault->cause = CAUSE_NO_PAIR;
        error_set(&fault->why, "it has true or false in place of a chosen or a rejected answer");
    } else if (chosen) {
        turns = take_answer(record, which == CHOSEN ? chosen : rejected, fault);
    } else {
        turns = which == CHOSEN ? json_array() : make_rejected(record);
    }
    remove_keys(record, PAIR_KEYS);
    return turns;
}
