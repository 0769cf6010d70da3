/* Jansson is strict. Where it refuses a record whose meaning is plain, the text is mended and parsed again. */
#include <ctype.h>
#include <stdlib.h>

#include "base/number.h"
#include "data/record.h"

enum { MAX_VALUES = 1 << 20 }; /* a parsed value takes a hundred bytes, however short its text */

/* Copies the string that starts at text[0], escaping raw tabs. Returns its length. */
static int64_t copy_string(const char *text, int64_t size, Text *out) {
    int64_t at = 1, copied = 0;
    for (; at < size && text[at] != '"'; at += 1 + (text[at] == '\\')) {
        if (text[at] != '\t') continue;
        text_append(out, text + copied, at - copied);
        text_append(out, "\\t", 2);
        copied = at + 1;
    }
    at = min64(at + 1, size);
    text_append(out, text + copied, at - copied);
    return at;
}

/* Copies a number or a word: NaN, which pandas writes for a missing value, as null; a huge integer as a string. */
static int64_t copy_word(const char *text, int64_t size, Text *out) {
    int64_t length = 0, digits = 0;
    for (; length < size && (isalnum((uint8_t)text[length]) || memchr("+-.", text[length], 3)); length++)
        digits += isdigit((uint8_t)text[length]) != 0;
    bool missing = length == 3 && memcmp(text, "NaN", 3) == 0;
    bool quoted = (digits > 18 && length - digits == (text[0] == '-')) || memmem(text, length, "Infinity", 8);
    text_printf(out, quoted ? "\"%.*s\"" : "%.*s", missing ? 4 : (int)length, missing ? "null" : text);
    return length;
}

static bool is_trailing_comma(const char *text, int64_t size) {
    int64_t at = 1;
    while (at < size && isspace((uint8_t)text[at])) at++;
    return text[0] == ',' && (at == size || text[at] == '}' || text[at] == ']');
}

/* Returns a bound on the number of values. */
static int64_t mend(const char *text, int64_t size, Text *out) {
    int64_t values = 0;
    for (int64_t at = 0; at < size && values <= MAX_VALUES;) {
        values += text[at] == ',' || text[at] == '[' || text[at] == '{';
        if (text[at] == '"')
            at += copy_string(text + at, size - at, out);
        else if (isalnum((uint8_t)text[at]) || text[at] == '-')
            at += copy_word(text + at, size - at, out);
        else
            text_append(out, text + at, !is_trailing_comma(text + at, size - at)), at++;
    }
    return values;
}

json_t *parse_loose_json(const char *utf8, int64_t size, Error *err) {
    enum { FLAGS = JSON_ALLOW_NUL | JSON_DECODE_ANY };
    json_error_t why;
    json_t *value = size <= MAX_VALUES ? json_loadb(utf8, size, FLAGS, &why) : NULL;
    if (value) return value;
    Text mended = {0};
    if (mend(utf8, size, &mended) > MAX_VALUES)
        error_set(err, "the record is over the limit of %d JSON values; give each conversation its own", MAX_VALUES);
    else if (!(value = json_loadb(mended.data, mended.size, FLAGS, &why)))
        error_set(err, "not valid JSON: %s%s", escaped(why.text).text,
                  json_error_code(&why) == json_error_invalid_utf8 ? "; save the file as UTF-8" : "");
    free(mended.data);
    return value;
}
