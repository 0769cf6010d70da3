/* Element types and small arithmetic. */
#pragma once
#include <stdint.h>
#include <string.h>

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* Zero is no type, so that a forgotten field shows. */
typedef enum { TYPE_F32 = 1, TYPE_BF16, TYPE_BYTE } Type;

static inline int64_t type_bytes(Type type) { return type == TYPE_F32 ? 4 : type == TYPE_BF16 ? 2 : 1; }

/* The address of an element. Nothing is read, so the array may be on a device. NULL stays NULL. */
static inline void *element_at(const void *array, int64_t index, Type type) {
    return array ? (char *)array + index * type_bytes(type) : NULL;
}

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

static inline float bf16_to_float(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Rounds to nearest even. A NaN stays a NaN. */
static inline uint16_t float_to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint32_t rounded = bits + 0x7fff + ((bits >> 16) & 1);
    return (uint16_t)(((bits & 0x7fffffff) > 0x7f800000 ? bits | 0x400000 : rounded) >> 16);
}

/* For arrays of fp32 or bf16 in host memory. */
static inline float load_element(const void *array, int64_t index, Type type) {
    return type == TYPE_F32 ? ((const float *)array)[index] : bf16_to_float(((const uint16_t *)array)[index]);
}

static inline void store_element(void *array, int64_t index, Type type, float value) {
    if (type == TYPE_F32)
        ((float *)array)[index] = value;
    else
        ((uint16_t *)array)[index] = float_to_bf16(value);
}

/* Elements first .. end - 1. */
typedef struct {
    int64_t first, end;
} Range;

static inline int64_t range_size(Range range) { return max64(range.end - range.first, 0); }
static inline Range range_overlap(Range a, Range b) {
    Range both = {max64(a.first, b.first), min64(a.end, b.end)};
    return both;
}
