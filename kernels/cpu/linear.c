/* The three products of a linear layer, plain or grouped by expert. Each task is one tile of a result. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vector.h"

typedef struct {
    Matrix c, a, b; /* c = a b, with the form's transposition */
} Product;

typedef struct {
    const LinearArgs *linear;
    Form form;
    int64_t groups;
    int64_t tile_rows, tile_columns;     /* at most */
    int64_t first_tile[MAX_EXPERTS + 1]; /* of each group */
} Tiling;

/* A group is an expert's rows within the window, or all rows. */
static Range rows_of_group(const LinearArgs *l, int64_t group) {
    if (!l->routes) return (Range){0, l->rows};
    int64_t first = l->routes->offsets[group] - l->routes->first,
            end = l->routes->offsets[group + 1] - l->routes->first;
    return (Range){min64(l->rows, max64(0, first)), min64(l->rows, max64(0, end))};
}

static Matrix rows_of(Type type, const void *array, Range rows, int64_t columns, int64_t stride) {
    Matrix whole = {.type = type, .data = array, .stride = stride_or(stride, columns)};
    return part_of(whole, rows.first, range_size(rows), 0, columns);
}

static Matrix weight_of(const LinearArgs *l, Type type, const void *array, int64_t group) {
    return rows_of(type, element_at(array, group * l->expert_stride, type), (Range){0, l->out}, l->in, 0);
}

/* The form says which of the three it is: forward, the input's gradient, or the weight's. */
static Product product_of(const LinearArgs *l, Form form, int64_t group) {
    Range rows = rows_of_group(l, group);
    Matrix x = rows_of(l->type, l->x, rows, l->in, l->x_stride);
    Matrix d_y = rows_of(l->type, l->d_y, rows, l->out, l->y_stride);
    Matrix weight = weight_of(l, l->type, l->weight, group);
    if (form == A_BT) return (Product){.c = rows_of(l->type, l->y, rows, l->out, l->y_stride), .a = x, .b = weight};
    if (form == A_B) return (Product){.c = rows_of(l->type, l->d_x, rows, l->in, l->x_stride), .a = d_y, .b = weight};
    Matrix d_weight = weight_of(l, TYPE_F32, l->d_weight, group);
    if (range_size(rows) == 0) d_weight.rows = 0; /* nothing to add, so no tile */
    return (Product){.c = d_weight, .a = d_y, .b = x};
}

static int64_t count_tiles(Tiling *t) {
    for (int64_t group = 0; group < t->groups; group++) {
        Matrix c = product_of(t->linear, t->form, group).c;
        t->first_tile[group + 1] =
            t->first_tile[group] + ceil_div(c.rows, even_part(c.rows, t->tile_rows)) *
                                       ceil_div(c.columns, even_part(c.columns, t->tile_columns));
    }
    return t->first_tile[t->groups];
}

/* The factors are packed anew for each tile, so large tiles are faster. Smaller ones are taken until there are
 * enough to share among threads. */
static int64_t choose_tiles(Tiling *t) {
    static const struct {
        int64_t rows, columns, enough;
    } sizes[] = {{1024, 1024, 64}, {512, 512, 8}, {256, 512, 8}, {256, 256, 4}, {128, 256, 4}, {128, 128, 0}};
    for (int i = 0;; i++) {
        t->tile_rows = sizes[i].rows;
        t->tile_columns = sizes[i].columns;
        int64_t tiles = count_tiles(t);
        if (tiles >= sizes[i].enough) return tiles;
    }
}

/* Narrows a product to the tile with this index, and says at which column of the result that starts. */
static Product tile_of(const Tiling *t, int64_t index, int64_t *first_column) {
    int64_t group = 0;
    while (t->first_tile[group + 1] <= index) group++;
    Product p = product_of(t->linear, t->form, group);
    int64_t rows = even_part(p.c.rows, t->tile_rows), columns = even_part(p.c.columns, t->tile_columns);
    int64_t down = ceil_div(p.c.rows, rows), tile = index - t->first_tile[group], depth = depth_of(t->form, p.a);
    int64_t row = tile % down * rows, column = tile / down * columns;
    *first_column = column;
    rows = min64(rows, p.c.rows - row);
    columns = min64(columns, p.c.columns - column);
    return (Product){part_of(p.c, row, rows, column, columns),
                     t->form == AT_B ? part_of(p.a, 0, depth, row, rows) : part_of(p.a, row, rows, 0, depth),
                     t->form == A_BT ? part_of(p.b, column, columns, 0, depth)
                                     : part_of(p.b, 0, depth, column, columns)};
}

static void compute_tile(const void *arguments, int64_t index) {
    const Tiling *t = arguments;
    const LinearArgs *l = t->linear;
    int64_t column;
    Product p = tile_of(t, index, &column);
    bool accumulate = l->accumulate || t->form == AT_B;
    Matrix c = accumulate ? load_matrix(p.c) : stage_matrix(p.c);
    multiply(c, t->form, p.a, p.b, l->scale, accumulate);
    if (t->form == A_BT && l->bias) {
        const float *bias = load(l->type, l->bias, column, c.columns);
        for (int64_t r = 0; r < c.rows; r++) add_to(row_of(c, r), bias, c.columns);
    }
    store_matrix(p.c, c);
}

static void compute_product(const LinearArgs *l, Form form) {
    Tiling t = {.linear = l, .form = form, .groups = l->routes ? l->routes->experts : 1};
    int64_t tiles = choose_tiles(&t), multiplications_per_element = 16; /* that take as long as touching one */
    if (tiles) parallel_for(compute_tile, &t, tiles, l->rows * l->in * l->out / tiles / multiplications_per_element);
}

KERNEL(linear, LinearArgs) { compute_product(a, A_BT); }
KERNEL(linear_input_grad, LinearArgs) { compute_product(a, A_B); }

KERNEL(linear_weight_grad, LinearArgs) {
    if (a->d_weight) compute_product(a, AT_B);
}
