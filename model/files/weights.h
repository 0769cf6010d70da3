/* Between files and buffers. Everything works on a range of one buffer, so nobody needs room for a whole model. */
#pragma once
#include "model/parameters.h"

/* Where values come from: for each tensor, the first of these that has it. */
typedef struct {
    TensorFiles state;   /* a checkpoint's masters or moments */
    TensorFiles adapter; /* a peft adapter */
    TensorFiles model;
    uint64_t seed; /* for a tensor that none has: new adapters, and `lockstep init` */
} WeightSource;

void weight_source_close_files(WeightSource *source); /* a later read opens them again */
void weight_source_close(WeightSource *source);

/* Fills `out` with a range of a buffer. The gaps between tensors are zero. */
bool weights_read(const Parameters *parameters, WeightSource *source, int buffer, Range range, Type type, void *out,
                  Error *err);
/* Adds scale * B A, from source->adapter, to the adapted weights in a range of a buffer. */
bool weights_merge(const Parameters *parameters, WeightSource *source, int buffer, Range range, float *values,
                   Error *err);

typedef enum {
    FILE_OF_MODEL,         /* or of its optimiser's state */
    FILE_OF_ADAPTER,       /* with peft's names, and a tied table once more as the head, since peft loads each */
    FILE_OF_ADAPTER_STATE, /* with peft's names */
} FileKind;

int copies_in_file(const Parameters *parameters, int buffer, FileKind kind);

/* Tensors of the input model that a file takes over as they are. */
typedef struct {
    const TensorFiles *from;
    Range tensors;
} Copied;

bool in_draft_head(const Config *config, const StoredTensor *tensor);
Copied draft_head_in(const Config *config, const TensorFiles *model);

/* A safetensors file of whole buffers, which may be written in any order. */
typedef struct {
    File file;
    FileKind kind;
    Type type;
    int64_t *offsets; /* in the file, of each of the table's tensors */
} WeightFile;

bool weight_file_create(WeightFile *file, const Parameters *parameters, const char *path, const int *buffers,
                        int n_buffers, Copied copied, FileKind kind, Type type, Error *err);
/* `values` is a range of one of its buffers, in the file's type. */
bool weight_file_write(WeightFile *file, const Parameters *parameters, int buffer, Range range, const void *values,
                       Error *err);
bool weight_file_finish(WeightFile *file, Error *err); /* syncs and closes */
