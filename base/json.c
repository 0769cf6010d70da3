#include "base/json.h"

#include <stdlib.h>

#include "base/file.h"

enum { JSON_FILE_LIMIT = 256 << 20 };

json_t *json_read_object(const char *path, Error *err) {
    Text text = {0};
    json_t *value = NULL;
    if (file_read_text(path, JSON_FILE_LIMIT, &text, err)) {
        json_error_t why;
        value = json_loadb(text.data, text.size, JSON_ALLOW_NUL, &why);
        if (!value && json_error_code(&why) == json_error_numeric_overflow) /* tokenizer_config.json holds 10^30 */
            value = json_loadb(text.data, text.size, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &why);
        if (!value) error_set(err, "%s:%d: not valid JSON: %s; mend that line", path, why.line, escaped(why.text).text);
    }
    free(text.data);
    if (!value || json_is_object(value)) return value;
    json_decref(value);
    error_set(err, "%s: holds a list; it must hold one JSON object, {...}", path);
    return NULL;
}

bool json_write(const char *path, const json_t *value, Error *err) {
    char *dumped = json_dumps(value, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
    Text text = {0};
    text_printf(&text, "%s\n", dumped);
    bool ok = file_replace(path, text.data, text.size, err);
    free(dumped);
    free(text.data);
    return ok;
}

json_t *json_member(const json_t *object, const char *key) {
    json_t *member = json_object_get(object, key);
    return json_is_null(member) ? NULL : member;
}

const char *json_member_string(const json_t *object, const char *key, const char *otherwise) {
    const char *string = json_string_value(json_object_get(object, key));
    return string ? string : otherwise;
}
