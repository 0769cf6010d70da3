#include "model/blocks/head.h"

#include "model/blocks/inspect.h"
#include "model/blocks/projection.h"

static Param declare_own_weight(Parameters *table) {
    const TextConfig *c = &table->config->text;
    Scope s = declare_buffer(table, (BufferSpec){.name = "head",
                                                 .module = root_module(table, c->head_root),
                                                 .part = PART_TEXT,
                                                 .pool = 1,
                                                 .trained = table->options.train_text});
    TensorSpec weight = {.name = "weight", .shape = SHAPE(c->vocabulary, c->width), .decays = true};
    if (c->tied) weight.copy_of = tensor_of(table, table->token_table)->name;
    return declare_tensor(&s, weight);
}

Head head_declare(Parameters *table, Param token_table) {
    const TextConfig *c = &table->config->text;
    Scope s = declare_buffer(table, (BufferSpec){.name = "final_norm",
                                                 .module = submodule(root_module(table, c->root), c->names->final_norm),
                                                 .part = PART_TEXT,
                                                 .trained = table->options.train_text});
    Head head = {.norm = norm_declare(s, c->norm, c->width, c->epsilon)};
    table->token_table = token_table;
    table->tied = c->tied && !table->options.untie_head;
    head.lm_head = (Projection){.weight = table->tied ? token_table : declare_own_weight(table),
                                .in = c->width,
                                .out = c->vocabulary,
                                .y_stride = round_up(c->vocabulary, 8)}; /* a GPU's fast products need whole 16 bytes */
    return head;
}

void head_lay_out(Head *h, const ModelOptions *o, Allocator scratch) {
    h->chunk_rows = max64(min64(o->chunk_rows / 8, o->capacity.rows), 1);
    h->picked = take(scratch, h->chunk_rows * h->lm_head.in);
    h->normed = take(scratch, h->chunk_rows * h->lm_head.in);
    h->d_normed = take(scratch, h->chunk_rows * h->lm_head.in);
    h->logits = take(scratch, h->chunk_rows * h->lm_head.y_stride);
}

/* These three take the labels from `first` on. */

static void chunk_forward(const Pass *p, const Head *h, int64_t first, Rows rows, const void *x) {
    move_rows(p, (MoveRowsArgs){.out = h->picked,
                                .in = x,
                                .from = p->input->label_rows + first,
                                .count = rows.count,
                                .width = h->lm_head.in});
    norm_forward(p, &h->norm, rows.count, h->normed, h->picked);
    project(p, &h->lm_head, rows, h->logits, h->normed, OVERWRITE);
    for (int64_t row = 0; row < rows.count; row++)
        inspect(p, "logits", row_at(p, h->logits, row, h->lm_head.y_stride), h->lm_head.out);
}

/* With `weighed` it leaves the logits' gradient in their place. */
static void chunk_loss(const Pass *p, const Head *h, int64_t first, Rows rows, bool weighed) {
    RUN(p, cross_entropy,
        &(CrossEntropyArgs){.type = p->type,
                            .losses = p->output->losses + first,
                            .predictions = p->pack->training ? NULL : p->output->predictions + first,
                            .logits = h->logits,
                            .labels = p->input->labels + first,
                            .weights = weighed ? p->input->label_weights + first : NULL,
                            .rows = rows.count,
                            .vocabulary = h->lm_head.out,
                            .stride = h->lm_head.y_stride});
}

static void chunk_backward(const Pass *p, const Head *h, int64_t first, Rows rows, void *d_x) {
    project_backward(p, &h->lm_head, rows, h->d_normed, h->logits, h->normed, OVERWRITE);
    norm_backward(p, &h->norm, rows.count, h->d_normed, h->d_normed, h->picked, OVERWRITE);
    move_rows(p, (MoveRowsArgs){.out = d_x,
                                .to = p->input->label_rows + first,
                                .in = h->d_normed,
                                .count = rows.count,
                                .width = h->lm_head.in});
}

static Rows chunk_from(const Pass *p, const Head *h, int64_t first) {
    return (Rows){.count = min64(h->chunk_rows, p->pack->own_labels.end - first)};
}

/* It goes from the last chunk to the first, whose logits are then still there. */
void head_forward(const Pass *p, const Head *h, const void *x) {
    Range labels = p->pack->own_labels;
    for (int64_t chunk = ceil_div(range_size(labels), h->chunk_rows) - 1; chunk >= 0; chunk--) {
        int64_t first = labels.first + chunk * h->chunk_rows;
        chunk_forward(p, h, first, chunk_from(p, h, first), x);
        chunk_loss(p, h, first, chunk_from(p, h, first), false);
    }
}

void head_forward_and_backward(const Pass *p, const Head *h, void *d_x, const void *x, bool follows_forward) {
    Range labels = p->pack->own_labels;
    zero_elements(p, d_x, p->pack->rows * h->lm_head.in);
    for (int64_t first = labels.first; first < labels.end; first += h->chunk_rows) {
        Rows rows = chunk_from(p, h, first);
        if (first > labels.first || !follows_forward) chunk_forward(p, h, first, rows, x);
        chunk_loss(p, h, first, rows, true);
        chunk_backward(p, h, first, rows, d_x);
    }
}
