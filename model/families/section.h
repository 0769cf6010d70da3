/* Reads one object of a config file, with types and limits. Reading goes on after a fault, with harmless values, and
 * the first fault is kept, so a family's file needs no error handling. */
#pragma once
#include "base/json.h"
#include "base/text.h"

enum { REQUIRED = -1, MAX_WIDTH = 1 << 20 };

typedef struct {
    const char *folder;
    json_t *files; /* each one that has been read, by name */
    bool failed;
    Error *err;
} ConfigReader;

typedef struct {
    ConfigReader *reader;
    const char *file;
    Str prefix;           /* "text_config." */
    const json_t *object; /* NULL reads as an empty object */
} Section;

Section section_of_file(ConfigReader *reader, const char *file);
Section optional_file(ConfigReader *reader, const char *file);
Section subsection(Section s, const char *key);
Section optional_subsection(Section s, const char *key);

/* The first key if the section has it, else the second: layouts, and transformers 4 and 5, differ. */
const char *either(Section s, const char *key, const char *other);
bool has_key(Section s, const char *key);

/* `otherwise` is for a key that is absent or null. A size is at least 1, and may be REQUIRED. */
int64_t read_size(Section s, const char *key, int64_t otherwise, int64_t most);
double read_real(Section s, const char *key, double otherwise);
bool read_flag(Section s, const char *key, bool otherwise);
int64_t read_token(Section s, const char *key, int64_t otherwise, int64_t vocabulary); /* but null gives -1: none */
void read_colour(Section s, const char *key, float otherwise, float rgb[3]); /* three numbers, or one for all */
/* A list of at most so many whole numbers, 0 or more. Returns how many. An absent key leaves the first `usual`. */
int64_t read_numbers(Section s, const char *key, int64_t *numbers, int64_t usual, int64_t most);
const char *read_word(Section s, const char *key, const char *otherwise);
bool is_word(Section s, const char *key, const char *otherwise, const char *word);

/* Refusals, which name the key and its value. The `only` ones accept an absent key. */
void require(Section s, bool holds, const char *key, const char *why);
void only_word(Section s, const char *key, const char *word);
void only_flag(Section s, const char *key, bool value);
void only_number(Section s, const char *key, double value);
