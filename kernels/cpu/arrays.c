/* Sums, moves and the optimiser: kernels on arrays of any length, which they take a block at a time. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vector.h"

static int64_t block_length(int64_t count, int64_t first) { return min64(BLOCK, count - first); }

/* Returns sum + term, where NULL stands for no term yet. A lone term is not copied. */
static const float *plus(const float *sum, const float *term, float *room, int64_t n) {
    if (!sum) return term;
    EACH(i, n) room[i] = sum[i] + term[i];
    return room;
}

/* Terms are `count` rows of `in`: those that `rows` lists, or else consecutive ones from first_row. */
typedef struct {
    Type type;
    const void *in;
    const int32_t *rows;
    const float *weights; /* indexed as `rows` is, or NULL */
    int64_t first_row, count, stride;
} Terms;

/* Elements column .. column + n - 1 of term i. They are put in `room` unless `in` has them as they are. */
static const float *load_term(Terms t, int64_t i, int64_t column, int64_t n, float *room) {
    int64_t row = t.rows ? t.rows[t.first_row + i] : t.first_row + i;
    const void *term = element_at(t.in, row * t.stride + column, t.type);
    const float *values = t.type == TYPE_F32 ? term : widen(room, term, n);
    if (!t.weights) return values;
    float weight = t.weights[t.first_row + i];
    EACH(c, n) room[c] = weight * values[c];
    return room;
}

/* out[0 .. n) = (accumulate ? itself : 0) + each term's elements from `column` on, in order. */
WIDE static void add_terms(Type type, void *out, bool accumulate, Terms t, int64_t column, int64_t n) {
    int64_t mark = scratch_mark();
    float *room = scratch(n), *spare = scratch(n);
    const float *sum = accumulate ? load(type, out, 0, n) : NULL;
    for (int64_t i = 0; i < t.count; i++) {
        const float *term = load_term(t, i, column, n, sum ? spare : room);
        bool is_result = i == t.count - 1 && type == TYPE_F32;
        sum = plus(sum, term, is_result ? out : room, n);
    }
    store(type, out, 0, sum ? sum : scratch_filled(n, 0), n);
    scratch_release(mark);
}

static void sum_block(const void *arguments, int64_t block) {
    const SumArgs *a = arguments;
    int64_t first = block * BLOCK;
    Terms terms = {.type = a->in_type, .in = a->in, .count = a->parts, .stride = stride_or(a->stride, a->count)};
    add_terms(a->out_type, element_at(a->out, first, a->out_type), a->accumulate, terms, first,
              block_length(a->count, first));
}

KERNEL(sum, SumArgs) { parallel_for(sum_block, a, ceil_div(a->count, BLOCK), BLOCK); }

WIDE static void take_block(const void *arguments, int64_t task) {
    const TakePartsArgs *a = arguments;
    int64_t blocks = ceil_div(a->count, BLOCK), part = task / blocks, first = task % blocks * BLOCK;
    int64_t n = block_length(a->count, first);
    float *in = a->in + part * stride_or(a->stride, a->count) + first;
    store(a->type, a->out, part * a->count + first, in, n);
    set_to(in, 0, n);
}

KERNEL(take_parts, TakePartsArgs) { parallel_for(take_block, a, a->parts * ceil_div(a->count, BLOCK), BLOCK); }

/* The first of a run of equal targets does the whole run. */
static void move_row(const void *arguments, int64_t i) {
    const MoveRowsArgs *a = arguments;
    if (a->to && i > 0 && a->to[i] == a->to[i - 1]) return;
    Terms terms = {.type = a->in_type,
                   .in = a->in,
                   .rows = a->from,
                   .weights = a->weights,
                   .first_row = i,
                   .count = 1,
                   .stride = stride_or(a->in_stride, a->width)};
    while (a->to && i + terms.count < a->count && a->to[i + terms.count] == a->to[i]) terms.count++;
    int64_t target = (a->to ? a->to[i] : i) * stride_or(a->out_stride, a->width);
    for (int64_t c = 0; c < a->width; c += BLOCK)
        add_terms(a->out_type, element_at(a->out, target + c, a->out_type), a->accumulate, terms, c,
                  block_length(a->width, c));
}

KERNEL(move_rows, MoveRowsArgs) { parallel_for(move_row, a, a->count, a->width); }

WIDE static void add_row(const void *arguments, int64_t row, float *sums) {
    const ColumnSumsArgs *a = arguments;
    add_to(sums, load(a->type, a->x, row * a->stride, a->width), a->width);
}

KERNEL(column_sums, ColumnSumsArgs) {
    if (!a->out) return;
    for (int64_t c = 0; c < a->width; c += BLOCK) {
        ColumnSumsArgs part = {.type = a->type,
                               .out = a->out + c,
                               .x = element_at(a->x, c, a->type),
                               .rows = a->rows,
                               .width = block_length(a->width, c),
                               .stride = stride_or(a->stride, a->width)};
        parallel_sum(add_row, &part, part.rows, part.width, part.width, part.out, NULL);
    }
}

enum { SQUARE_PARTS = 256 };

typedef struct {
    const SumSquaresArgs *a;
    int64_t part_length;
    double *sums; /* (SQUARE_PARTS) */
} Squares;

WIDE static void square_part(const void *arguments, int64_t part) {
    const Squares *s = arguments;
    int64_t end = min64(s->a->count, (part + 1) * s->part_length), mark = scratch_mark();
    double lanes[2 * LANES] = {0}, sum = 0;
    for (int64_t first = part * s->part_length; first < end; first += BLOCK) {
        int64_t n = block_length(end, first), i = 0;
        const float *x = load(s->a->type, s->a->x, first, n);
        for (; i + 2 * LANES <= n; i += 2 * LANES) EACH(l, 2 * LANES) lanes[l] = fma(x[i + l], x[i + l], lanes[l]);
        for (; i < n; i++) sum = fma(x[i], x[i], sum);
        scratch_release(mark);
    }
    for (int l = 0; l < 2 * LANES; l++) sum += lanes[l];
    s->sums[part] = sum;
}

KERNEL(sum_squares, SumSquaresArgs) {
    double sums[SQUARE_PARTS] = {0}, sum = 0;
    Squares s = {a, round_up(a->count / SQUARE_PARTS + 1, BLOCK), sums};
    parallel_for(square_part, &s, ceil_div(a->count, s.part_length), s.part_length);
    for (int part = 0; part < SQUARE_PARTS; part++) sum += sums[part];
    *a->out += sum;
}

typedef struct {
    const PatchesArgs *a;
    float values[3][256]; /* of each byte in each channel */
} Palette;

static void cut_patch(const void *arguments, int64_t index) {
    const Palette *palette = arguments;
    const PatchesArgs *a = palette->a;
    int64_t p = a->patch, grid = a->size / p, n = 3 * a->frames * p * p;
    int64_t top = index / grid / grid * a->size + index / grid % grid * p, left = index % grid * p;
    float *out = stage(a->type, a->out, index * n, n);
    for (int64_t plane = 0; plane < 3 * a->frames; plane++)
        for (int64_t y = 0; y < p; y++) {
            int64_t channel = plane / a->frames;
            const uint8_t *line = a->pixels + ((top + y) * a->size + left) * 3 + channel;
            for (int64_t x = 0; x < p; x++) out[(plane * p + y) * p + x] = palette->values[channel][line[3 * x]];
        }
    store(a->type, a->out, index * n, out, n);
}

KERNEL(patches, PatchesArgs) {
    if (!a->tiles || !a->size) return;
    Palette palette = {.a = a};
    for (int c = 0; c < 3; c++)
        for (int byte = 0; byte < 256; byte++) palette.values[c][byte] = ((float)byte / 255 - a->mean[c]) / a->std[c];
    int64_t grid = a->size / a->patch;
    parallel_for(cut_patch, &palette, a->tiles * grid * grid, 3 * a->frames * a->patch * a->patch);
}

WIDE static void adamw_block(const void *arguments, int64_t block) {
    const AdamWArgs *a = arguments;
    int64_t first = block * BLOCK, n = block_length(a->count, first);
    float *master = a->master + first, *m = a->m + first, *v = a->v + first, *gradient = a->gradient + first;
    float beta1 = (float)a->beta1, rest1 = (float)(1 - a->beta1);
    float beta2 = (float)a->beta2, rest2 = (float)(1 - a->beta2);
    float kept = (float)(1 - (double)a->rate * a->decay), step = a->rate / a->correction1;
    float unbias = (float)(1 / sqrt((double)a->correction2)), scale = a->gradient_scale, epsilon = a->epsilon;
    EACH(i, n) {
        float g = gradient[i] * scale;
        float mean = fmaf(beta1, m[i], rest1 * g);
        float square = fmaf(beta2, v[i], rest2 * g * g);
        master[i] = fmaf(master[i], kept, -step * (mean / fmaf(sqrtf(square), unbias, epsilon)));
        m[i] = mean;
        v[i] = square;
        gradient[i] = 0;
    }
    if (a->copy) store(a->type, a->copy, first, master, n);
}

KERNEL(adamw, AdamWArgs) { parallel_for(adamw_block, a, ceil_div(a->count, BLOCK), 4 * BLOCK); }
