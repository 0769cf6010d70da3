/* Tensors on a back end, each with its float64 reference. A case makes tensors, calls RUN, computes `want` from `in`
 * with plain loops, and calls verify. Whatever the reference left alone must be unchanged, guard bytes included. */
#pragma once
#include <math.h>

#include "tests/support/support.h"

#include "kernels/kernels.h"

typedef struct {
    void *device;
    Type type;
    int64_t count;
    double *in, *want, *got; /* before the latest RUN, by the reference, and after that RUN; NULL for TYPE_BYTE */
    double slack;            /* the error allowed beyond rounding, as a share of the largest result, or of 1 */
    bool written;            /* TYPE_BYTE only: the case checks it, so verify does not */
    char *block, *before, *after;
} Tensor;

const Backend *backend(void);
bool on_cpu(void); /* which is quick enough for large shapes */

/* A case runs in both types, aligned and not. The first of a list of shapes also runs with a NaN in each input in turn,
 * which must reach every result that it reaches in the reference. */
void begin_variants(int shape);
bool next_variant(void);
Type tested_type(void);
bool poisoned(void);

#define CHECK_SHAPES(check, ...)                                                                                       \
    for (int shape = 0; shape < COUNT_OF(__VA_ARGS__); shape++)                                                        \
        for (begin_variants(shape); next_variant();) check((__VA_ARGS__)[shape])

/* Tensors last until the next variant. Values are random in ±1.7 unless set; gaps and outputs begin as NaN. */
Tensor *input(Type type, int64_t rows, int64_t width, int64_t stride);
Tensor *output(Type type, int64_t count);
Tensor *bytes(const void *values, int64_t size); /* NULL: unspecified */
void set(Tensor *t, int64_t index, double value);
void multiply_input(Tensor *t, double factor, double then_add);
const void *result_bytes(Tensor *t);
double uniform(void); /* in [0, 1) */
int64_t below(int64_t bound);

static inline Tensor *input_or_output(bool read, Type type, int64_t rows, int64_t width, int64_t stride) {
    return read ? input(type, rows, width, stride) : output(type, rows * (stride ? stride : width));
}

Stream *begin_pass(int pass);
void end_pass(int pass, const char *kernel);
#define RUN(kernel, arguments)                                                                                         \
    for (int pass = 0; pass < 2; pass++) {                                                                             \
        backend()->kernel(arguments, begin_pass(pass));                                                                \
        end_pass(pass, #kernel);                                                                                       \
    }

void verify(void);

/* Writes the results of a forward kernel from the `in` of its inputs. */
typedef void Reference(const void *tensors, double *out);
/* Compares a gradient from the latest RUN with a central difference of the reference along a random direction. */
void verify_slope(Reference *forward, const void *tensors, const Tensor *d_out, Tensor *x, const Tensor *d_x,
                  bool added);

/* Random choices among `all_experts`, sorted on the host, for kernels that take a window. */
typedef struct {
    Routes device, host;
    int64_t used; /* rows of the window that hold a pair */
} Window;

typedef struct {
    int64_t tokens, k, all_experts, first_expert, experts, first;
} WindowShape;

Window make_window(WindowShape shape, int64_t rows);
int64_t pair_of(const Window *w, int64_t row);
void blank_rows(Tensor *t, int64_t first_row, int64_t stride); /* NaN from that row on */

// clang-format off
#define KERNEL_TESTS(X) \
    X(sum) X(take_parts) X(column_sums) X(sum_squares) X(move_rows) X(patches) X(adamw) X(linear) X(grouped_linear) \
    X(residual) X(norm) X(rope) X(attention) X(gelu) X(tanh_gelu) X(swiglu) X(dropout) X(cross_entropy) \
    X(predictions) X(route) X(sort_routes) X(permute) X(gate) X(convolution) X(delta_rule) X(pair_weights)
// clang-format on
#define DECLARE_TEST(name) void test_##name(void **state);
KERNEL_TESTS(DECLARE_TEST)
#define KERNEL_TEST(name) void test_##name(__attribute__((unused)) void **state)
