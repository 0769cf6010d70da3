/* Sums, moves, patches and AdamW. */
#include "base/memory.h"
#include "tests/kernels/harness.h"

static void check_sum(SumArgs a) {
    a.in_type = tested_type();
    Tensor *in = input(a.in_type, a.parts, a.count, a.stride);
    Tensor *out = input_or_output(a.accumulate, a.out_type, 1, a.count, 0);
    a.in = in->device;
    a.out = out->device;
    RUN(sum, &a);
    for (int64_t i = 0; i < a.count; i++) {
        float sum = a.accumulate ? (float)out->in[i] : 0; /* the order is part of the contract, so the bits are too */
        for (int64_t part = 0; part < a.parts; part++) sum += (float)in->in[part * (a.stride ? a.stride : a.count) + i];
        out->want[i] = a.out_type == TYPE_F32 ? sum : bf16_to_float(float_to_bf16(sum));
        if (!poisoned()) assert_true(out->got[i] == out->want[i]);
    }
    verify();
}

KERNEL_TEST(sum) {
    static const SumArgs shapes[] = {
        {.out_type = TYPE_F32, .count = 37, .parts = 3, .stride = 41, .accumulate = true},
        {.out_type = TYPE_BF16, .count = 4099, .parts = 1},
        {.out_type = TYPE_F32, .count = 40000, .parts = 1},
        {.out_type = TYPE_F32, .count = 1024, .parts = 4},
        {.out_type = TYPE_BF16, .count = 9000, .parts = 5, .stride = 9008, .accumulate = true},
        {.out_type = TYPE_BF16, .count = 1, .parts = 2},
        {.out_type = TYPE_F32, .count = 9, .parts = 0},
        {.out_type = TYPE_F32, .count = 0, .parts = 2},
    };
    CHECK_SHAPES(check_sum, shapes);
}

static void check_take_parts(TakePartsArgs a) {
    a.type = tested_type();
    Tensor *in = input(TYPE_F32, a.parts, a.count, a.stride), *out = output(a.type, a.parts * a.count);
    a.in = in->device;
    a.out = out->device;
    RUN(take_parts, &a);
    for (int64_t part = 0; part < a.parts; part++) {
        for (int64_t i = 0; i < a.count; i++) {
            int64_t from = part * (a.stride ? a.stride : a.count) + i;
            out->want[part * a.count + i] = in->in[from];
            in->want[from] = 0;
        }
    }
    verify();
}

KERNEL_TEST(take_parts) {
    static const TakePartsArgs shapes[] = {
        {.count = 37, .parts = 3, .stride = 41},
        {.count = 9000, .parts = 2, .stride = 18000},
        {.count = 8, .parts = 8},
        {.count = 0, .parts = 2},
    };
    CHECK_SHAPES(check_take_parts, shapes);
}

static void check_column_sums(ColumnSumsArgs a) {
    a.type = tested_type();
    Tensor *x = input(a.type, a.rows, a.width, a.stride), *out = input(TYPE_F32, 1, a.width, 0);
    a.x = x->device;
    a.out = out->device;
    RUN(column_sums, &a);
    for (int64_t r = 0; r < a.rows; r++)
        for (int64_t c = 0; c < a.width; c++) out->want[c] += x->in[r * (a.stride ? a.stride : a.width) + c];
    verify();
}

KERNEL_TEST(column_sums) {
    static const ColumnSumsArgs shapes[] = {
        {.rows = 5, .width = 33, .stride = 35},
        {.rows = 700, .width = 136},
        {.rows = 3, .width = 9001},
        {.rows = 1, .width = 1},
        {.rows = 0, .width = 8},
        {.rows = 4, .width = 0},
    };
    CHECK_SHAPES(check_column_sums, shapes);
}

typedef struct {
    int64_t count;
    double size;
} SquaresShape;

static void check_sum_squares(SquaresShape s) {
    double want = s.size * s.size;
    Tensor *x = input(tested_type(), 1, s.count, 0), *out = bytes(&want, sizeof want);
    multiply_input(x, s.size, 0);
    RUN(sum_squares, (&(SumSquaresArgs){x->type, out->device, x->device, s.count}));
    for (int64_t i = 0; i < s.count; i++) want += x->in[i] * x->in[i];
    double got = *(const double *)result_bytes(out);
    assert_true(isnan(want) ? !isfinite(got) : fabs(got - want) <= 1e-6 * want);
    verify();
}

KERNEL_TEST(sum_squares) {
    static const SquaresShape shapes[] = {{37, 1}, {70001, 1}, {300, 1e30}, {300, 1e-30}, {1, 1}, {0, 1}};
    CHECK_SHAPES(check_sum_squares, shapes);
}

typedef struct {
    Type out_type;
    int64_t count, width, out_stride, in_stride;
    bool to, from, weighted, accumulate;
} MoveShape;

static void check_move_rows(MoveShape s) {
    int32_t *to = NEW(int32_t, 2 * s.count), *from = to + s.count, rows = 2 * s.count + 1;
    for (int32_t i = 0, target = rows - 1; i < s.count; i++) {
        to[i] = s.to ? target : i;
        from[i] = s.from ? below(rows) : i;
        target -= below(3); /* falling, with repeats and gaps */
    }
    int64_t in_stride = max64(s.in_stride, s.width), out_stride = max64(s.out_stride, s.width);
    Tensor *in = input(tested_type(), rows, s.width, s.in_stride);
    Tensor *out = input(s.out_type, rows, s.width, s.out_stride);
    MoveRowsArgs a = {.out_type = s.out_type,
                      .in_type = in->type,
                      .out = out->device,
                      .in = in->device,
                      .to = NULL,
                      .from = NULL,
                      .count = s.count,
                      .width = s.width,
                      .out_stride = s.out_stride,
                      .in_stride = s.in_stride,
                      .accumulate = s.accumulate};
    if (s.to) a.to = bytes(to, 4 * s.count)->device;
    if (s.from) a.from = bytes(from, 4 * s.count)->device;
    Tensor *weights = s.weighted ? input(TYPE_F32, 1, s.count, 0) : NULL;
    if (weights) a.weights = weights->device;
    RUN(move_rows, &a);
    for (int64_t i = 0; i < s.count; i++)
        for (int64_t c = 0; c < s.width; c++) {
            double *want = &out->want[to[i] * out_stride + c];
            double term = (weights ? weights->in[i] : 1) * in->in[from[i] * in_stride + c];
            *want = (s.accumulate || (i > 0 && to[i] == to[i - 1]) ? *want : 0) + term;
        }
    free(to);
    verify();
}

KERNEL_TEST(move_rows) {
    static const MoveShape shapes[] = {
        {.out_type = TYPE_F32, .count = 19, .width = 13, .to = true, .from = true, .accumulate = true},
        {.out_type = TYPE_BF16, .count = 150, .width = 264, .from = true},
        {.out_type = TYPE_BF16, .count = 40, .width = 64, .to = true},
        {.out_type = TYPE_BF16, .count = 40, .width = 7, .to = true, .from = true, .accumulate = true},
        {.out_type = TYPE_F32, .count = 3, .width = 4101, .accumulate = true},
        {.out_type = TYPE_BF16, .count = 61, .width = 72, .to = true, .from = true, .weighted = true},
        {.out_type = TYPE_F32, .count = 23, .width = 13, .to = true, .weighted = true, .accumulate = true},
        {.out_type = TYPE_BF16, .count = 33, .width = 64, .out_stride = 200, .in_stride = 72},
        {.out_type = TYPE_BF16, .count = 21, .width = 2, .out_stride = 7, .to = true, .accumulate = true},
        {.out_type = TYPE_F32, .count = 21, .width = 11, .in_stride = 13, .from = true},
        {.out_type = TYPE_F32, .count = 1, .width = 9, .weighted = true},
        {.out_type = TYPE_F32, .count = 1, .width = 1, .to = true, .from = true},
        {.out_type = TYPE_F32, .count = 0, .width = 8, .to = true, .from = true},
    };
    CHECK_SHAPES(check_move_rows, shapes);
}

static void check_patches(PatchesArgs a) {
    int64_t count = a.tiles * a.size * a.size * 3, p = a.patch, grid = a.size / p;
    uint8_t *pixels = NEW(uint8_t, count);
    for (int64_t i = 0; i < count; i++) pixels[i] = below(256);
    a.frames = max64(a.frames, 1);
    Tensor *out = output(tested_type(), a.tiles * grid * grid * 3 * a.frames * p * p);
    a.type = out->type;
    a.out = out->device;
    a.pixels = bytes(pixels, count)->device;
    for (int c = 0; c < 3; c++) {
        a.mean[c] = 0.485f - 0.03f * (float)c;
        a.std[c] = 0.229f - 0.002f * (float)c;
    }
    RUN(patches, &a);
    for (int64_t i = 0; i < count; i++) {
        int64_t c = i % 3, x = i / 3 % a.size, y = i / 3 / a.size % a.size, tile = i / 3 / a.size / a.size;
        if (x >= grid * p || y >= grid * p) continue;
        int64_t plane = (((tile * grid + y / p) * grid + x / p) * 3 + c) * a.frames;
        float value = ((float)pixels[i] / 255 - a.mean[c]) / a.std[c];
        for (int64_t frame = 0; frame < a.frames; frame++) {
            int64_t at = ((plane + frame) * p + y % p) * p + x % p;
            out->want[at] = a.type == TYPE_F32 ? value : bf16_to_float(float_to_bf16(value));
            assert_true(out->got[at] == out->want[at]);
        }
    }
    free(pixels);
    verify();
}

KERNEL_TEST(patches) {
    static const PatchesArgs shapes[] = {
        {.tiles = 2, .size = 9, .patch = 3},
        {.tiles = 4, .size = 56, .patch = 14},
        {.tiles = 3, .size = 48, .patch = 14},
        {.tiles = 2, .size = 5, .patch = 14},
        {.tiles = 1, .size = 1, .patch = 1},
        {.tiles = 0, .size = 28, .patch = 14},
        {.tiles = 3, .size = 32, .patch = 16, .frames = 2},
    };
    CHECK_SHAPES(check_patches, shapes);
}

static void check_adamw(AdamWArgs a) {
    Tensor *master = input(TYPE_F32, 1, a.count, 0), *m = input(TYPE_F32, 1, a.count, 0);
    Tensor *v = input(TYPE_F32, 1, a.count, 0), *gradient = input(TYPE_F32, 1, a.count, 0);
    Tensor *copy = output(tested_type(), a.count);
    double size = a.gradient_scale; /* small gradients bring epsilon into play */
    multiply_input(m, size, 0);
    multiply_input(v, size * size / 2, size * size);
    for (int64_t i = 1; i < a.count; i += 2) { /* as at the first step */
        set(m, i, 0);
        set(v, i, 0);
    }
    master->slack = 2e-7;
    m->slack = 2e-7 * size;
    v->slack = 0;
    a.type = copy->type;
    a.master = master->device;
    a.m = m->device;
    a.v = v->device;
    a.gradient = gradient->device;
    a.copy = a.count % 2 ? copy->device : NULL;
    a.rate = 0.125f;
    a.epsilon = 1e-8f;
    a.beta1 = 0.9;
    a.beta2 = 0.999;
    a.correction1 = 0.271f;
    a.correction2 = 0.003f;
    RUN(adamw, &a);
    for (int64_t i = 0; i < a.count; i++) {
        double g = gradient->in[i] * a.gradient_scale;
        m->want[i] = a.beta1 * m->in[i] + (1 - a.beta1) * g;
        v->want[i] = a.beta2 * v->in[i] + (1 - a.beta2) * g * g;
        master->want[i] = master->in[i] * (1 - (double)a.rate * a.decay) -
                          a.rate * (m->want[i] / a.correction1) / (sqrt(v->want[i] / a.correction2) + a.epsilon);
        gradient->want[i] = 0;
        if (a.copy) copy->want[i] = master->want[i];
    }
    gradient->slack = 0;
    verify();
}

KERNEL_TEST(adamw) {
    static const AdamWArgs shapes[] = {
        {.count = 37, .decay = 0.1f, .gradient_scale = 0.5f},
        {.count = 20001, .decay = 0, .gradient_scale = 1e-9f},
        {.count = 1024, .decay = 0.5f, .gradient_scale = 1},
        {.count = 70001, .decay = 0.1f, .gradient_scale = 1, .pinned = true}, /* a thread takes several packs */
        {.count = 1, .gradient_scale = 1},
        {.count = 0},
    };
    CHECK_SHAPES(check_adamw, shapes);
}
