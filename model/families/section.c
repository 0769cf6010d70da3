#include "model/families/section.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/number.h"

Section section_of_file(ConfigReader *reader, const char *file) {
    Section s = {.reader = reader, .file = file, .object = json_member(reader->files, file)};
    if (reader->failed || s.object) return s;
    json_t *object = json_read_object(path_join(reader->folder, file).text, reader->err);
    if (object) json_object_set_new(reader->files, file, object);
    reader->failed = !object;
    s.object = object;
    return s;
}

Section optional_file(ConfigReader *reader, const char *file) {
    if (folder_has(reader->folder, file)) return section_of_file(reader, file);
    return (Section){.reader = reader, .file = file};
}

Section optional_subsection(Section s, const char *key) {
    const json_t *member = json_member(s.object, key);
    require(s, !member || json_is_object(member), key, "it must be an object");
    return (Section){.reader = s.reader, .file = s.file, .prefix = strf("%s%s.", s.prefix.text, key), .object = member};
}

Section subsection(Section s, const char *key) {
    require(s, has_key(s, key), key, "it must be an object");
    return optional_subsection(s, key);
}

bool has_key(Section s, const char *key) { return json_member(s.object, key) != NULL; }

const char *either(Section s, const char *key, const char *other) {
    return !has_key(s, key) && has_key(s, other) ? other : key;
}

int64_t read_size(Section s, const char *key, int64_t otherwise, int64_t most) {
    const json_t *member = json_member(s.object, key);
    if (!member && otherwise != REQUIRED) return otherwise;
    if (json_array_size(member) == 2 && json_equal(json_array_get(member, 0), json_array_get(member, 1)))
        member = json_array_get(member, 0); /* the side of a square */
    double value = json_number_value(member);
    bool is_size = value >= 1 && value <= (double)most && value == (double)(int64_t)value;
    require(s, is_size, key, strf("it must be a whole number from 1 to %ld", most).text);
    return is_size ? (int64_t)value : 1;
}

double read_real(Section s, const char *key, double otherwise) {
    const json_t *member = json_member(s.object, key);
    if (!member) return otherwise;
    require(s, json_is_number(member) && json_number_value(member) >= 0, key, "it must be a number, 0 or more");
    return json_number_value(member);
}

bool read_flag(Section s, const char *key, bool otherwise) {
    const json_t *member = json_member(s.object, key);
    if (!member) return otherwise;
    require(s, json_is_boolean(member), key, "it must be true or false");
    return json_is_true(member);
}

/* A negative id counts from the table's end, as in PyTorch. */
int64_t read_token(Section s, const char *key, int64_t otherwise, int64_t vocabulary) {
    const json_t *member = json_member(s.object, key);
    if (!member) return json_object_get(s.object, key) ? -1 : otherwise;
    json_int_t id = json_integer_value(member);
    require(s, json_is_integer(member) && id >= -vocabulary && id < vocabulary, key,
            "it must be a token's id, below vocab_size");
    return id < 0 ? id + vocabulary : id;
}

void read_colour(Section s, const char *key, float otherwise, float rgb[3]) {
    const json_t *member = json_member(s.object, key);
    for (int i = 0; i < 3; i++) {
        const json_t *value = json_array_size(member) == 3 ? json_array_get(member, i) : member;
        require(s, !member || json_is_number(value), key, "it must be three numbers, for red, green and blue");
        rgb[i] = member ? (float)json_number_value(value) : otherwise;
    }
}

int64_t read_numbers(Section s, const char *key, int64_t *numbers, int64_t usual, int64_t most) {
    const json_t *list = json_member(s.object, key);
    if (!list) return usual;
    int64_t count = min64(json_array_size(list), most);
    bool ok = json_is_array(list) && count == (int64_t)json_array_size(list);
    for (int64_t i = 0; i < count; i++) {
        numbers[i] = json_integer_value(json_array_get(list, i));
        ok &= json_is_integer(json_array_get(list, i)) && numbers[i] >= 0;
    }
    require(s, ok, key, strf("it must be a list of at most %ld whole numbers, 0 or more", most).text);
    return ok ? count : 0;
}

const char *read_word(Section s, const char *key, const char *otherwise) {
    return has_key(s, key) ? json_member_string(s.object, key, "") : otherwise;
}

bool is_word(Section s, const char *key, const char *otherwise, const char *word) {
    return strcmp(read_word(s, key, otherwise), word) == 0;
}

void require(Section s, bool holds, const char *key, const char *why) {
    if (holds || s.reader->failed) return;
    char *value = json_dumps(json_member(s.object, key), JSON_ENCODE_ANY);
    error_set(s.reader->err, "%s: %s%s is %s; %s", path_join(s.reader->folder, s.file).text, s.prefix.text, key,
              value ? escaped(value).text : "missing", why);
    s.reader->failed = true;
    free(value);
}

void only_word(Section s, const char *key, const char *word) {
    require(s, is_word(s, key, word, word), key, strf("lockstep supports only \"%s\"", word).text);
}

void only_flag(Section s, const char *key, bool value) {
    require(s, read_flag(s, key, value) == value, key,
            strf("lockstep supports only %s", value ? "true" : "false").text);
}

void only_number(Section s, const char *key, double value) {
    require(s, read_real(s, key, value) == value, key, strf("lockstep supports only %g", value).text);
}
