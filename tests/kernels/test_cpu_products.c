/* The CPU's methods of multiplying. */
#include "tests/support/support.h"

#include <math.h>
#include <omp.h>
#include <sys/mman.h>

#include "base/random.h"
#include "kernels/cpu/product.h"
#include "kernels/cpu/small_product.h"

#define TEST(name) static void name(__attribute__((unused)) void **state)

enum { ROOM_BYTES = 1 << 20, GAP = 3 };

/* Small whole numbers, whose products and sums are exact. NaN lies between the rows, and after the last comes a page
 * that cannot be touched. Each of `room`'s values has its own memory. */
static Matrix fenced_matrix(int room, Type type, int64_t rows, int64_t columns) {
    static char *ends[3];
    if (!ends[room]) {
        char *block = mmap(NULL, 2 * ROOM_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        assert_int_equal(mprotect(block, ROOM_BYTES, PROT_READ | PROT_WRITE), 0);
        ends[room] = block + ROOM_BYTES;
    }
    int64_t stride = columns + GAP, count = rows * stride - GAP;
    void *data = ends[room] - count * type_bytes(type);
    for (int64_t i = 0; i < count; i++)
        store_element(data, i, type, i % stride < columns ? floorf(9 * random_uniform(room, i)) - 4 : NAN);
    return (Matrix){.type = type, .data = data, .rows = rows, .columns = columns, .stride = stride};
}

static float element_of(Matrix m, bool transposed, int64_t row, int64_t column) {
    return load_element(m.data, transposed ? column * m.stride + row : row * m.stride + column, m.type);
}

static void check_product(Multiply *method, Type type, Form form, const int64_t shape[3], bool accumulate) {
    int64_t rows = shape[0], columns = shape[1], depth = shape[2], mark = scratch_mark();
    Matrix a = form == AT_B ? fenced_matrix(0, type, depth, rows) : fenced_matrix(0, type, rows, depth);
    Matrix b = form == A_BT ? fenced_matrix(1, type, columns, depth) : fenced_matrix(1, type, depth, columns);
    Matrix c = fenced_matrix(2, TYPE_F32, rows, columns), before = copied_matrix(c);
    for (int64_t r = 0; r < rows && !accumulate; r++) row_of(c, r)[columns - 1] = NAN;
    method(c, form, a, b, 0.5f, accumulate);
    for (int64_t r = 0; r < rows; r++) {
        for (int64_t column = 0; column < columns; column++) {
            float wanted = accumulate ? row_of(before, r)[column] : 0;
            for (int64_t k = 0; k < depth; k++)
                wanted += element_of(a, form == AT_B, r, k) * element_of(b, form == A_BT, k, column) / 2;
            assert_true(row_of(c, r)[column] == wanted);
        }
        for (int i = 0; i < GAP && r < rows - 1; i++) assert_true(isnan(row_of(c, r)[columns + i]));
    }
    scratch_release(mark);
}

static void check_method(Multiply *method, Type type) {
    static const int64_t shapes[][3] = {{1, 1, 1}, {6, 16, 16}, {7, 17, 15}, {33, 80, 129}, {13, 131, 400}, {70, 5, 3}};
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        for (Form form = A_B; form <= AT_B; form++) {
            check_product(method, type, form, shapes[i], false);
            check_product(method, type, form, shapes[i], true);
        }
    }
}

TEST(every_method_is_exact_and_stays_within_its_matrices) {
    for (Type type = TYPE_F32; type <= TYPE_BF16; type++) {
        check_method(multiply, type);
        check_method(blas_multiply, type);
        check_method(packed_multiply, type);
    }
}

TEST(so_is_onednn_with_or_without_the_bf16_instructions) {
    if (!onednn_can_multiply()) skip();
    check_method(onednn_multiply, TYPE_BF16);
}

typedef struct {
    Multiply *method;
    Matrix c, x;
} Square;

static void square(const void *arguments, __attribute__((unused)) int64_t index) {
    const Square *s = arguments;
    s->method(s->c, AT_B, s->x, s->x, 1, false);
}

/* A lone task runs outside a team of threads, where a library would start its own and split the long sum. */
static void check_threads(Multiply *method) {
    enum { WIDTH = 16, DEPTH = 4096 };
    static uint16_t x[DEPTH * WIDTH];
    for (int i = 0; i < COUNT_OF(x); i++) x[i] = float_to_bf16(random_uniform(1, i));
    Matrix factor = {.type = TYPE_BF16, .data = x, .rows = DEPTH, .columns = WIDTH, .stride = WIDTH};
    Matrix results[] = {zero_matrix(WIDTH, WIDTH), zero_matrix(WIDTH, WIDTH)};
    for (int pass = 0; pass < 2; pass++) {
        omp_set_num_threads(pass ? 8 : 1);
        parallel_for(square, &(Square){method, results[pass], factor}, 1, 1);
    }
    assert_true(row_of(results[0], 0)[0] > 1000);
    assert_memory_equal(results[0].data, results[1].data, WIDTH * WIDTH * sizeof(float));
}

TEST(a_library_takes_no_threads_of_its_own) {
    check_threads(blas_multiply);
    if (onednn_can_multiply()) check_threads(onednn_multiply);
}

static Matrix random_matrix(int64_t rows, int64_t columns) {
    Matrix m = scratch_matrix(rows, columns);
    for (int64_t i = 0; i < rows * m.stride; i++) row_of(m, 0)[i] = random_uniform(rows + columns, i) - 0.5f;
    return m;
}

TEST(small_products_have_the_same_bits_in_any_instructions) {
    for (int64_t columns = 1; columns <= 8 * STRIP; columns += 7) {
        Matrix a = random_matrix(1 + columns % PANEL_ROWS, 37), b = random_matrix(37, columns);
        Matrix c = random_matrix(a.rows, columns);
        Panel portable = {.c = random_matrix(a.rows, columns), .b = b, .step = 1, .scale = 1, .accumulate = true};
        for (int r = 0; r < PANEL_ROWS; r++) portable.left[r] = row_of(a, min64(r, a.rows - 1));
        multiply_panel(&portable);
        small_product(c, A_B, a, b, 1, true);
        assert_memory_equal(c.data, portable.c.data, c.rows * c.stride * sizeof(float));
    }
}

TEST(transposes_have_the_same_bits_in_any_instructions) {
    for (int64_t rows = 1; rows <= 3 * STRIP; rows += 5) {
        Matrix m = fenced_matrix(0, rows % 2 ? TYPE_F32 : TYPE_BF16, rows, 50 - rows);
        Matrix portable = random_matrix(m.columns, m.rows);
        transpose(portable, m);
        assert_true(row_of(portable, m.columns - 1)[0] == element_of(m, false, 0, m.columns - 1));
        assert_memory_equal(transposed_matrix(m).data, portable.data, portable.rows * portable.stride * sizeof(float));
    }
}

int main(void) {
    products_open();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_method_is_exact_and_stays_within_its_matrices),
        cmocka_unit_test(so_is_onednn_with_or_without_the_bf16_instructions),
        cmocka_unit_test(a_library_takes_no_threads_of_its_own),
        cmocka_unit_test(small_products_have_the_same_bits_in_any_instructions),
        cmocka_unit_test(transposes_have_the_same_bits_in_any_instructions),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
