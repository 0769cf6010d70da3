/* The final norm, the logits and the cross-entropy loss. Only labelled rows come here, in chunks, and each chunk's
 * backward follows its forward at once, so that the logits never exist whole. */
#pragma once
#include "model/blocks/norm.h"

typedef struct {
    Norm norm;
    Projection lm_head;

    /* Scratch, for one chunk */
    int64_t chunk_rows;
    void *picked, *normed, *d_normed; /* (chunk_rows, H) */
    void *logits;                     /* (chunk_rows, lm_head.y_stride); backward replaces them by their gradient */
} Head;

/* `token_table` is the head's weight too, if the config ties them. */
Head head_declare(Parameters *parameters, Param token_table);
void head_lay_out(Head *head, const ModelOptions *options, Allocator scratch);

/* Both write each label's loss. Outside training the first also writes its prediction. The second needs the labels'
 * weights, and saves a chunk's product if it follows the first with the scratch untouched. */
void head_forward(const Pass *p, const Head *head, const void *x);
void head_forward_and_backward(const Pass *p, const Head *head, void *d_x, const void *x, bool follows_forward);
