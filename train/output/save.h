/* Writing a model, an adapter, the optimiser's state or gradients as safetensors files. A file has one writer, which
 * collects it piece by piece, so no rank holds more than a piece, and no two ever write one file. */
#pragma once
#include "train/job.h"

typedef struct {
    char *name; /* relative to the set's folder */
    int *buffers, n_buffers;
    Copied copied;
    Field field;
    Type type;
    FileKind kind;
} SavedFile;

/* Starts as {folder, model, options}. */
typedef struct {
    const char *folder;
    const ModelFiles *model;
    const Options *options;
    SavedFile *files;
    int count;
} FileSet;

/* The weights in the compute type: the whole model in the layout that it came in, or its adapter. */
void file_set_add_model(FileSet *set);
void file_set_add_adapter(FileSet *set);
/* One field of the trained buffers in fp32: in numbered files if it is large, unless it is to stay `whole`. */
void file_set_add_trained(FileSet *set, const char *name, Field field, bool whole);
int64_t file_set_bytes(const FileSet *set);
int64_t file_set_largest(const FileSet *set); /* at least the bytes of any one file */
void file_set_free(FileSet *set);

/* Every rank calls this, and writes file i if i % ranks is its own number. All get the same answer. */
bool save_shards(Job *job, const FileSet *set, double scale, Error *err);
/* Likewise, the gradients of the trained tensors times `scale`, as one file. */
bool save_gradients(Job *job, const char *path, double scale, Error *err);
/* The small files that go with the weights: the index, the config and the tokenizer's. */
bool save_companions(const FileSet *set, Error *err);
/* Lines for start-up, on what the saves will hold and who can load them. */
void describe_saves(const ModelFiles *model, const Options *options, Text *appended);
/* Moves a written model into the folder above, and moves aside what is in its way. Its config goes last, so it loads
 * whole or not at all. */
bool publish_model(const char *written, Error *err);

/* One process writes a model folder from its source: random weights, or a merged adapter. Whole or not at all.
 * The model's companions must have been made. */
bool export_model(ModelFiles *model, const Options *options, const char *folder, Error *err);
