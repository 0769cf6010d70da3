#include "model/blocks/ops.h"

#include <stdlib.h>

#include "base/progress.h"

const void *weight_of(const Pass *p, Param param) {
    if (!param) return NULL;
    ParamArray array = p->parameters->arrays[param];
    return element_at(p->weights[array.buffer], array.offset, p->type);
}

float *gradient_of(const Pass *p, Param param) {
    if (!param) return NULL;
    ParamArray array = p->parameters->arrays[param];
    return p->gradients[array.buffer] ? p->gradients[array.buffer] + array.offset : NULL;
}

void move_rows(const Pass *p, MoveRowsArgs move) {
    move.in_type = p->type;
    if (!move.out_type) move.out_type = p->type;
    RUN(p, move_rows, &move);
}

void copy_elements(const Pass *p, void *to, const void *from, int64_t count) {
    if (to != from) RUN(p, copy, to, from, count * type_bytes(p->type));
}

void zero_elements(const Pass *p, void *array, int64_t count) { RUN(p, fill, array, 0, count * type_bytes(p->type)); }

/* A failure of the device stays set, and whoever runs the stages reports it. */
void add_branch(const Pass *p, void *y, const void *branch, int64_t rows, int64_t width) {
    RUN(p, residual,
        &(ResidualArgs){.type = p->type, .sum = y, .x = y, .branch = branch, .rows = rows, .width = width});
}

void wait_for_stream(const Pass *p) {
    Error err;
    bool drained = false;
    while (p->backend->poll(p->stream, &drained, &err) && !drained) sleep_seconds(1e-5);
}

void upload(const Pass *p, void *to, void *table, int64_t bytes) {
    RUN(p, copy, to, table, bytes);
    wait_for_stream(p);
    free(table);
}

void upload_constant(const Pass *p, float *to, int64_t count, float value) {
    float *table = NEW(float, count);
    for (int64_t i = 0; i < count; i++) table[i] = value;
    upload(p, to, table, count * sizeof *table);
}
