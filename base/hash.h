/* 64-bit XXH3, for fingerprints and checksums. It detects accidents, not forgery. */
#pragma once
#include <stdint.h>
#include <string.h>
#include <xxhash.h>

/* Each call folds more into `hash`; start from 0. */
static inline uint64_t hash_bytes(uint64_t hash, const void *bytes, int64_t size) {
    return XXH3_64bits_withSeed(bytes, size, hash);
}
static inline uint64_t hash_string(uint64_t hash, const char *string) {
    return hash_bytes(hash, string, strlen(string));
}
static inline uint64_t hash_number(uint64_t hash, int64_t number) { return hash_bytes(hash, &number, sizeof number); }
