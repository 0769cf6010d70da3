/* The safetensors format: an 8-byte length, a JSON header, then the tensors' bytes. */
#pragma once
#include "base/file.h"
#include "base/json.h"
#include "base/number.h"

enum { MAX_DIMENSIONS = 5, SAFETENSORS_HEADER_LIMIT = 100 << 20 };

typedef struct {
    int dimensions;
    int64_t size[MAX_DIMENSIONS];
} Shape;

int64_t shape_elements(Shape shape);
bool shapes_equal(Shape a, Shape b);
Str shape_text(Shape shape);

typedef enum { STORED_F32, STORED_BF16, STORED_F16 } StoredType;

typedef struct {
    char *name;
    Shape shape;
    StoredType type;
    int file;
    int64_t offset; /* of its first byte in that file */
} StoredTensor;

/* The tensors of one file or several. Starts as {0}. */
typedef struct {
    char **paths;
    int n_files;
    StoredTensor *tensors; /* sorted by name */
    int64_t count;
    File open; /* the file last read */
} TensorFiles;

/* Adds one file, having checked all of its header against its size. */
bool tensor_files_add(TensorFiles *files, const char *path, Error *err);
/* Adds folder/STEM.safetensors, or the shards that folder/STEM.safetensors.index.json names. */
bool tensor_files_add_folder(TensorFiles *files, const char *folder, const char *stem, Error *err);
void tensor_files_close(TensorFiles *files);

const StoredTensor *tensor_find(const TensorFiles *files, const char *name);
int64_t tensor_bytes(const StoredTensor *tensor);
bool tensor_copy(const TensorFiles *files, const StoredTensor *tensor, const File *to, int64_t offset, Error *err);
/* Reads elements first .. first + count - 1 as `type`. */
bool tensor_read(TensorFiles *files, const StoredTensor *tensor, int64_t first, int64_t count, Type type, void *out,
                 Error *err);

/* A header being written. Starts as {0}. */
typedef struct {
    json_t *entries;
    int64_t data_bytes;
} TensorHeader;

/* Each returns where the tensor's bytes go, counted from the end of the header. */
int64_t tensor_header_add(TensorHeader *header, const char *name, Shape shape, Type type);
int64_t tensor_header_add_copy(TensorHeader *header, const StoredTensor *tensor);
/* Appends the bytes that begin the file, and releases the header. */
void tensor_header_finish(TensorHeader *header, Text *appended);
