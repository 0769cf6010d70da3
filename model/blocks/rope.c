/* Frequencies and angles are rounded to fp32, as in transformers. */
#include "model/blocks/rope.h"

#include <math.h>

static float llama3_frequency(const RopeConfig *rope, float frequency) {
    double periods = (double)rope->original_positions * frequency / (2 * M_PI);
    double kept =
        fmin(fmax((periods - rope->low_freq_factor) / (rope->high_freq_factor - rope->low_freq_factor), 0), 1);
    return (float)(frequency * (kept + (1 - kept) / rope->factor));
}

static float frequency_of(const Rope *rope, int64_t pair) {
    const RopeConfig *c = rope->config;
    int64_t width = c->axes == ROPE_BY_HALVES ? rope->width / 2 : rope->width;
    float frequency = 1.0f / powf((float)c->theta, (float)(2 * pair % width) / (float)width);
    if (c->scaling == ROPE_LINEAR) return frequency / (float)c->factor;
    return c->scaling == ROPE_LLAMA3 ? llama3_frequency(c, frequency) : frequency;
}

static Axis axis_of(const Rope *rope, int64_t pair) {
    const RopeConfig *c = rope->config;
    if (c->axes == ROPE_BY_HALVES) return pair < rope->width / 4 ? AXIS_Y : AXIS_X;
    return c->axes == ROPE_INTERLEAVED && pair / AXES < c->sections[pair % AXES] ? pair % AXES : AXIS_TIME;
}

static int64_t table_size(const Rope *rope) { return rope->positions * rope->width; }
static int64_t size_of_all(const Rope *rope) {
    return (rope->config->axes == ROPE_ONE_AXIS ? 1 : AXES) * table_size(rope);
}

Rope rope_lay_out(const RopeConfig *config, int64_t width, int64_t positions, int64_t rows, Allocator saved) {
    Rope rope = {.config = config, .width = width, .positions = positions};
    rope.tables = TAKE(saved, float, size_of_all(&rope));
    if (config->axes != ROPE_ONE_AXIS) rope.of_rows = TAKE(saved, float, (rows * width));
    return rope;
}

void rope_upload_table(const Pass *p, const Rope *rope) {
    float *tables = NEW(float, size_of_all(rope));
    for (int64_t pair = 0; pair < rope->width / 2; pair++) {
        float frequency = frequency_of(rope, pair), *table = tables + axis_of(rope, pair) * table_size(rope);
        for (int64_t position = 0; position < rope->positions; position++) {
            table[position * rope->width + pair] = cosf((float)position * frequency);
            table[position * rope->width + rope->width / 2 + pair] = sinf((float)position * frequency);
        }
    }
    upload(p, rope->tables, tables, size_of_all(rope) * sizeof *tables);
}

void rope_take_pack(const Pass *p, const Rope *rope, Coordinates coordinates, int64_t rows) {
    if (!rope->of_rows) return;
    MoveRowsArgs sum = {
        .out_type = TYPE_F32, .in_type = TYPE_F32, .out = rope->of_rows, .count = rows, .width = rope->width};
    for (Axis axis = 0; axis < AXES; axis++) {
        if (!coordinates.along[axis]) continue;
        sum.in = rope->tables + axis * table_size(rope);
        sum.from = coordinates.along[axis];
        RUN(p, move_rows, &sum);
        sum.accumulate = true;
    }
}
