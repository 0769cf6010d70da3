/* JSON files, on top of Jansson. */
#pragma once
#include <jansson.h>

#include "base/error.h"

/* Reads a file that holds one object, in any encoding that file_read_text takes. Release with json_decref(). */
json_t *json_read_object(const char *path, Error *err);
/* Writes indented JSON, whole or not at all. */
bool json_write(const char *path, const json_t *value, Error *err);

/* The member, or NULL if the object is NULL or the member is absent or null. */
json_t *json_member(const json_t *object, const char *key);
/* The member if it is a string, else `otherwise`. */
const char *json_member_string(const json_t *object, const char *key, const char *otherwise);
