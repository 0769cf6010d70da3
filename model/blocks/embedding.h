/* The token table: y = table[token], which the config may multiply by √H. */
#pragma once
#include "model/blocks/ops.h"

typedef struct {
    Param table; /* (vocabulary, H) */
    int64_t width;
    bool is_scaled;
    float *scales; /* (T) constant: that factor, or NULL */
} Embedding;

Embedding embedding_declare(Parameters *parameters);
void embedding_lay_out(Embedding *embedding, const ModelOptions *options, Allocator saved);
void embedding_upload_tables(const Pass *p, const Embedding *embedding);

void embedding_forward(const Pass *p, const Embedding *embedding, void *y);
/* The rows of pictures and of the pad token are left out. */
void embedding_backward(const Pass *p, const Embedding *embedding, const void *d_y);
