#include "model/blocks/embedding.h"

#include <math.h>

Embedding embedding_declare(Parameters *table) {
    const TextConfig *c = &table->config->text;
    Scope s = declare_buffer(table, (BufferSpec){.name = "tokens",
                                                 .module = submodule(root_module(table, c->root), c->names->embedding),
                                                 .part = PART_TEXT,
                                                 .pool = 1,
                                                 .trained = table->options.train_text});
    TensorSpec weight = {.name = "weight", .shape = SHAPE(c->vocabulary, c->width), .decays = true};
    return (Embedding){.table = declare_tensor(&s, weight), .width = c->width, .is_scaled = c->scaled_embedding};
}

void embedding_lay_out(Embedding *e, const ModelOptions *o, Allocator saved) {
    if (e->is_scaled) e->scales = TAKE(saved, float, o->capacity.rows);
}

/* The factor is rounded to the compute type, as it is where the model is served. */
void embedding_upload_tables(const Pass *p, const Embedding *e) {
    float scale = sqrtf((float)e->width);
    if (p->type == TYPE_BF16) scale = bf16_to_float(float_to_bf16(scale));
    if (e->is_scaled) upload_constant(p, e->scales, p->options->capacity.rows, scale);
}

void embedding_forward(const Pass *p, const Embedding *e, void *y) {
    move_rows(p, (MoveRowsArgs){.out = y,
                                .in = weight_of(p, e->table),
                                .from = p->input->tokens + p->pack->first_row,
                                .count = p->pack->rows,
                                .width = e->width,
                                .weights = e->scales});
}

void embedding_backward(const Pass *p, const Embedding *e, const void *d_y) {
    move_rows(p, (MoveRowsArgs){.out_type = TYPE_F32,
                                .out = gradient_of(p, e->table),
                                .to = p->input->lookup_tokens,
                                .in = d_y,
                                .from = p->input->lookup_rows,
                                .count = p->pack->n_lookups,
                                .width = e->width,
                                .weights = e->scales,
                                .accumulate = true});
}
