#include "model/blocks/projection.h"

LoraScratch lora_lay_out(const Parameters *table, const int64_t rows[PARTS], int64_t expert_rows, Allocator scratch) {
    int64_t dropped = 0, low_rank = 0;
    for (const Projection *w = table->adapted; w < table->adapted + table->n_adapted; w++) {
        int64_t most =
            table->buffers[buffer_of(table, w->weight)].experts ? expert_rows : rows[part_of(table, w->weight)];
        dropped = max64(dropped, most * w->in);
        low_rank = max64(low_rank, most * lora_of(table, w->weight).rank);
    }
    LoraScratch lora;
    lora.dropped = take(scratch, has_dropout(table) ? dropped : 0);
    lora.low_rank = take(scratch, low_rank);
    return lora;
}

/* The arguments that a product's forward and backward share. */
static LinearArgs product_with(const Pass *p, Param weight, Rows rows, int64_t in, int64_t out) {
    return (LinearArgs){.type = p->type,
                        .weight = weight_of(p, weight),
                        .d_weight = gradient_of(p, weight),
                        .rows = rows.count,
                        .in = in,
                        .out = out,
                        .scale = 1,
                        .routes = rows.routes,
                        .expert_stride = expert_stride(p->parameters, weight)};
}

/* An adapter's two products, with A and with B, and the dropout before them if the rows have keys. */
typedef struct {
    DropoutArgs dropout;
    LinearArgs a, b;
} LowRank;

/* Runs the dropout and the product with A. They are cheap, so backward runs them again and nothing is saved. */
static LowRank adapter_begin(const Pass *p, const Projection *w, const Adapter *adapter, Rows rows, const void *x) {
    LoraSize lora = lora_of(p->parameters, adapter->a);
    LowRank low = {
        .dropout = {.type = p->type,
                    .out = p->lora.dropped,
                    .x = x,
                    .keys = rows.keys,
                    .salt = adapter->a,
                    .rows = rows.count,
                    .width = w->in,
                    .rate = (float)p->parameters->options.lora.dropout,
                    .routes = rows.routes},
        .a = product_with(p, adapter->a, rows, w->in, lora.rank),
        .b = product_with(p, adapter->b, rows, lora.rank, adapter->out),
    };
    low.a.x = rows.keys ? p->lora.dropped : x;
    low.a.y = p->lora.low_rank;
    low.b.x = p->lora.low_rank;
    low.b.y_stride = w->out;
    low.b.scale = (float)lora.scale;
    if (rows.keys) RUN(p, dropout, &low.dropout);
    RUN(p, linear, &low.a);
    return low;
}

/* Adds to y. */
static void adapter_forward(const Pass *p, const Projection *w, const Adapter *adapter, Rows rows, void *y,
                            const void *x) {
    LowRank low = adapter_begin(p, w, adapter, rows, x);
    low.b.y = element_at(y, adapter->first, p->type);
    low.b.accumulate = true;
    RUN(p, linear, &low.b);
}

/* Adds to d_x. In the scratch, each product's input is replaced by its gradient, after its last use. */
static void adapter_backward(const Pass *p, const Projection *w, const Adapter *adapter, Rows rows, void *d_x,
                             const void *d_y, const void *x) {
    LowRank low = adapter_begin(p, w, adapter, rows, x);
    low.b.d_y = element_at(d_y, adapter->first, p->type);
    low.b.d_x = p->lora.low_rank;
    RUN(p, linear_weight_grad, &low.b);
    RUN(p, linear_input_grad, &low.b);

    low.a.d_y = p->lora.low_rank;
    low.a.d_x = rows.keys ? p->lora.dropped : d_x;
    low.a.accumulate = !rows.keys;
    RUN(p, linear_weight_grad, &low.a);
    RUN(p, linear_input_grad, &low.a);
    if (!rows.keys) return;

    low.dropout.x = p->lora.dropped;
    low.dropout.out = d_x;
    low.dropout.accumulate = true;
    RUN(p, dropout, &low.dropout);
}

/* With a transposed weight the two sides change places, and so do the product and its input's gradient. */
static LinearArgs mirrored(LinearArgs a) {
    LinearArgs mirror = a;
    mirror.x = a.d_y;
    mirror.d_y = a.x;
    mirror.y = a.d_x;
    mirror.d_x = a.y;
    mirror.in = a.out;
    mirror.out = a.in;
    mirror.x_stride = a.y_stride;
    mirror.y_stride = a.x_stride;
    return mirror;
}

void project(const Pass *p, const Projection *w, Rows rows, void *y, const void *x, WriteMode mode) {
    LinearArgs base = product_with(p, w->weight, rows, w->in, w->out);
    base.x = x;
    base.y = y;
    base.y_stride = w->y_stride;
    base.bias = weight_of(p, w->bias);
    base.accumulate = mode == ACCUMULATE;
    if (w->transposed) {
        base = mirrored(base);
        RUN(p, linear_input_grad, &base);
    } else {
        RUN(p, linear, &base);
    }
    for (int i = 0; i < w->n_adapters; i++) adapter_forward(p, w, &w->adapters[i], rows, y, x);
}

void project_backward(const Pass *p, const Projection *w, Rows rows, void *d_x, const void *d_y, const void *x,
                      WriteMode mode) {
    float *d_bias = gradient_of(p, w->bias);
    if (d_bias)
        RUN(p, column_sums,
            &(ColumnSumsArgs){.type = p->type, .out = d_bias, .x = d_y, .rows = rows.count, .width = w->out});
    LinearArgs base = product_with(p, w->weight, rows, w->in, w->out);
    base.x = x;
    base.d_x = d_x;
    base.d_y = d_y;
    base.y_stride = w->y_stride;
    base.accumulate = mode == ACCUMULATE;
    if (w->transposed) base = mirrored(base);
    if (base.d_weight) RUN(p, linear_weight_grad, &base);
    if (d_x && !w->transposed) RUN(p, linear_input_grad, &base);
    if (d_x && w->transposed) RUN(p, linear, &base);
    for (int i = 0; i < w->n_adapters; i++) adapter_backward(p, w, &w->adapters[i], rows, d_x, d_y, x);
}
