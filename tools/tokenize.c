/* lockstep tokenize: for each JSON line with a "text" on standard input, a JSON array of its token ids. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "data/scanner.h"
#include "tools/commands.h"

/* False at the end of the input. Past the limit the line is left unread. */
static bool read_line(Text *line) {
    line->size = 0;
    while (line->size <= MAX_RECORD_BYTES) {
        int c = getchar_unlocked();
        if (c == EOF) return line->size > 0;
        if (c == '\n') break;
        *text_extend(line, 1) = (char)c;
    }
    return true;
}

static void print_ids(const Tokenizer *tokenizer, const json_t *text) {
    Tokens tokens = {0};
    tokenizer_encode(tokenizer, json_string_value(text), json_string_length(text), &tokens);
    putchar('[');
    for (int64_t i = 0; i < tokens.count; i++) printf(i ? ", %d" : "%d", tokens.ids[i]);
    puts("]");
    free(tokens.ids);
}

static bool tokenize_line(const Tokenizer *tokenizer, const char *line, int64_t size, Error *err) {
    json_t *record = json_parse_record(line, size, &(JsonLiberties){0}, err);
    if (!record) return false;
    const json_t *text = json_member(record, "text");
    bool has_text = json_is_string(text);
    if (has_text) print_ids(tokenizer, text);
    json_decref(record);
    return has_text || fail(err, "it has no \"text\"; write {\"text\": \"...\"} on each line");
}

int command_tokenize(Options *options) {
    Error err;
    Tokenizer *tokenizer = tokenizer_open(options->model_name_or_path, &err);
    Text line = {0};
    bool ok = tokenizer != NULL;
    for (long long number = 1; ok && read_line(&line); number++) {
        if (line.size == 0) continue;
        int64_t start = starts_with(line.data, "\xef\xbb\xbf") ? 3 : 0;
        start += strspn(line.data + start, " \t\r");
        if (line.size > MAX_RECORD_BYTES)
            ok = fail(&err, "it is over the limit of %s; split it", human_bytes(MAX_RECORD_BYTES).text);
        else if (start < line.size)
            ok = tokenize_line(tokenizer, line.data + start, line.size - start, &err);
        if (!ok) error_prefix(&err, "standard input:%lld", number);
    }
    free(line.data);
    tokenizer_close(tokenizer);
    return ok ? 0 : error_report(&err, EXIT_BAD_INPUT);
}
