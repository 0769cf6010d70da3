#include "data/thinking.h"

#include <stdlib.h>

#include "data/tokenizer/normalizer.h"

static const char OPEN[] = "<think>", CLOSE[] = "</think>";

/* Python's str.isspace() also takes ASCII's four separators. */
static int64_t space_size(const char *at) {
    return *at >= 0x1c && *at <= 0x1f ? 1 : white_space_size(at, strnlen(at, 4));
}

static const char *after_space(const char *at) {
    while (space_size(at) > 0) at += space_size(at);
    return at;
}

bool starts_thinking(const Text *answer) { return starts_with(answer->data, OPEN); }

int64_t empty_thinking_size(const Text *answer) {
    const char *close = starts_thinking(answer) ? after_space(answer->data + strlen(OPEN)) : answer->data;
    return starts_with(close, CLOSE) ? after_space(close + strlen(CLOSE)) - answer->data : 0;
}

static const char *after_last_block(const char *answer) {
    for (const char *at = strstr(answer, CLOSE); at; at = strstr(answer, CLOSE)) answer = at + strlen(CLOSE);
    return answer;
}

bool says_more_than_thinking(const Text *answer) {
    return after_space(after_last_block(answer->data)) < answer->data + answer->size;
}

static void remove_bytes(Text *text, int64_t first, const char *end) {
    int64_t kept = text->data + text->size - end;
    memmove(text->data + first, end, kept + 1);
    text->size = first + kept;
}

void trim_start(Text *text, int64_t first) { remove_bytes(text, first, after_space(text->data + first)); }

void trim_end(Text *text, int64_t first) {
    const char *end = text->data + first, *limit = text->data + text->size;
    for (const char *at = after_space(end); at < limit; at = after_space(end)) end = at + 1;
    remove_bytes(text, end - text->data, limit);
}

void pad_thinking(Text *answer) {
    const char *close = strstr(answer->data, CLOSE), *thought = answer->data;
    if (!close || !strstr(answer->data, OPEN)) return;
    for (const char *at = strstr(thought, OPEN); at && at < close; at = strstr(thought, OPEN))
        thought = at + strlen(OPEN);
    const char *rest = close + strlen(CLOSE);
    rest += strspn(rest, "\n");
    Text padded = {0};
    text_printf(&padded, "%s\n", OPEN);
    int64_t first = padded.size;
    text_append(&padded, thought, close - thought);
    trim_start(&padded, first);
    trim_end(&padded, first);
    text_printf(&padded, "\n%s\n\n", CLOSE);
    text_append(&padded, rest, answer->data + answer->size - rest);
    free(answer->data);
    *answer = padded;
}

void remove_thinking(Text *answer) {
    remove_bytes(answer, 0, after_space(after_last_block(answer->data)));
    trim_end(answer, 0);
}
