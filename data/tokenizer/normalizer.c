#include "data/tokenizer/normalizer.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/memory.h"
#include "base/number.h"
#include "base/text.h"

bool is_replacement(const json_t *step, const char *from, const char *to) {
    return strcmp(json_member_string(step, "type", ""), "Replace") == 0 &&
           strcmp(json_member_string(json_member(step, "pattern"), "String", ""), from) == 0 &&
           strcmp(json_member_string(step, "content", ""), to) == 0;
}

bool normalizer_read(Normalizer *normalizer, const json_t *declared, Error *err) {
    if (!declared) return true;
    const char *type = json_member_string(declared, "type", "with no type");
    if (strcmp(type, "Sequence") == 0) {
        const json_t *steps = json_member(declared, "normalizers");
        for (size_t i = 0; i < json_array_size(steps); i++)
            if (!normalizer_read(normalizer, json_array_get(steps, i), err)) return false;
        return true;
    }
    if (strcmp(type, "NFC") == 0)
        normalizer->nfc = true;
    else if (is_replacement(declared, " ", SPACE_MARK))
        normalizer->marks_spaces = true;
    else
        return fail(err, "the normalizer %s is not implemented; only NFC is, and a Replace of \" \" by \"%s\"",
                    escaped(type).text, SPACE_MARK);
    return true;
}

static int by_value(const void *a, const void *b) {
    int64_t x = *(const int64_t *)a, y = *(const int64_t *)b;
    return (x > y) - (x < y);
}

static int64_t combining_class(int32_t c) { return utf8proc_get_property(c)->combining_class; }

/* Orders each run of combining marks by class. utf8proc would, but in quadratic time. */
static void sort_marks(int32_t *points, int64_t count) {
    for (int64_t first = 0, end; first < count; first = end + 1) {
        end = first;
        while (end < count && combining_class(points[end])) end++;
        if (end - first < 2) continue;
        int64_t *keys = NEW(int64_t, end - first); /* class, position, code point */
        for (int64_t i = first; i < end; i++) keys[i - first] = combining_class(points[i]) << 54 | i << 21 | points[i];
        qsort(keys, end - first, sizeof *keys, by_value);
        for (int64_t i = first; i < end; i++) points[i] = keys[i - first] & 0x1fffff;
        free(keys);
    }
}

/* Turns decomposed code points into NFC, in place. Returns their new count. */
static int64_t compose(int32_t *points, int64_t count) {
    enum { OLD_HANGUL_VOWEL = 0x11a7, STAND_IN = 0xd800 }; /* utf8proc 2.8 would drop this one after a syllable */
    sort_marks(points, count);
    for (int64_t i = 0; i < count; i++)
        if (points[i] == OLD_HANGUL_VOWEL) points[i] = STAND_IN;
    count = utf8proc_normalize_utf32(points, count, UTF8PROC_STABLE | UTF8PROC_COMPOSE);
    for (int64_t i = 0; i < count; i++)
        if (points[i] == STAND_IN) points[i] = OLD_HANGUL_VOWEL;
    return count;
}

char *normalize(const Normalizer *normalizer, const char *text, int64_t *size) {
    enum { LONGEST_DECOMPOSITION = 4, REPLACEMENT_CHARACTER = 0xfffd };
    int32_t *points = NULL;
    int64_t count = 0;
    for (int64_t at = 0; at < *size;) {
        int32_t parts[LONGEST_DECOMPOSITION];
        int64_t length = utf8proc_iterate((const uint8_t *)text + at, *size - at, &parts[0]), n = 1;
        if (length <= 0) parts[0] = REPLACEMENT_CHARACTER;
        if (normalizer->marks_spaces && parts[0] == ' ') parts[0] = SPACE_MARK_POINT;
        if (normalizer->nfc) n = utf8proc_decompose_char(parts[0], parts, COUNT_OF(parts), UTF8PROC_DECOMPOSE, NULL);
        for (int64_t i = 0; i < n; i++) APPEND(points, count, parts[i]);
        at += max64(length, 1);
    }
    points = make_room(points, count, sizeof *points); /* for the terminator that utf8proc writes */
    if (normalizer->nfc) count = compose(points, count);
    *size = utf8proc_reencode(points, count, UTF8PROC_STABLE);
    return (char *)points;
}

int64_t white_space_size(const char *text, int64_t size) {
    int32_t c;
    int64_t bytes = utf8proc_iterate((const uint8_t *)text, size, &c);
    if (bytes <= 0) return 0;
    utf8proc_category_t kind = utf8proc_category(c);
    bool separates = kind == UTF8PROC_CATEGORY_ZS || kind == UTF8PROC_CATEGORY_ZL || kind == UTF8PROC_CATEGORY_ZP;
    return separates || (c >= '\t' && c <= '\r') || c == 0x85 ? bytes : 0;
}
