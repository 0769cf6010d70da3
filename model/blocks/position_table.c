#include "model/blocks/position_table.h"

Param position_table_declare(Parameters *table) {
    const VisionConfig *c = &table->config->vision;
    Scope s = declare_buffer(table, (BufferSpec){.name = "positions",
                                                 .module = submodule(tower_module(table), c->names->position_table),
                                                 .part = PART_TOWER,
                                                 .trained = table->options.train_patches});
    int64_t entries = c->position_table_side * c->position_table_side;
    return declare_tensor(&s, (TensorSpec){.name = "weight", .shape = SHAPE(entries, c->width), .decays = true});
}

static MoveRowsArgs addition_of(const Pass *p, WeightedRows rows, void *out, const void *in) {
    return (MoveRowsArgs){.out = out,
                          .in = in,
                          .to = rows.to,
                          .from = rows.from,
                          .weights = rows.weights,
                          .count = p->pack->new_tiles * p->parameters->tile.rows * CORNERS,
                          .width = p->parameters->config->vision.width,
                          .accumulate = true};
}

void position_table_forward(const Pass *p, Param table, void *y) {
    move_rows(p, addition_of(p, p->input->views.interpolation, y, weight_of(p, table)));
}

void position_table_backward(const Pass *p, Param table, const void *d_y) {
    MoveRowsArgs addition = addition_of(p, p->input->views.reverse, gradient_of(p, table), d_y);
    addition.out_type = TYPE_F32;
    move_rows(p, addition);
}
