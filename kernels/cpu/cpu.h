/* What the CPU kernels share. A kernel is a set of tasks, cut by the shapes alone, so the number of threads changes no
 * bit. Outside products a task computes on fp32: it reaches tensors through load, stage and store, which do nothing for
 * fp32 and convert through the thread's scratch for bf16. */
#pragma once
#include "kernels/kernels.h"

#define DECLARE_KERNEL(name, Arguments) void cpu_##name(const Arguments *a, Stream *stream);
KERNELS(DECLARE_KERNEL)
#undef DECLARE_KERNEL

/* The CPU has no use for a kernel's stream. */
#define KERNEL(name, Arguments) void cpu_##name(const Arguments *a, __attribute__((unused)) Stream *stream)

/* Compiles a function, with all that it calls in its file, for AVX-512 too, and the loader picks. That changes no bit:
 * see vector.h. Other compilers cannot pick by this level. */
#if defined __x86_64__ && __GNUC__ >= 12
#define WIDE __attribute__((target_clones("arch=x86-64-v4", "default"), flatten))
#else
#define WIDE
#endif

/* Threads */

enum { BLOCK = 4096 }; /* elements of a flat array that make one task */

typedef void Task(const void *arguments, int64_t index);
/* Adds its terms to `sums`, which is (2, width). */
typedef void SummingTask(const void *arguments, int64_t index, float *sums);

void parallel_set_threads(int threads);
/* Runs tasks 0 .. count - 1 in any order. `cost` is about how many elements one touches. */
void parallel_for(Task *task, const void *arguments, int64_t count, int64_t cost);
/* The same, and adds the two rows of the tasks' sums to `first` and `second`, in a fixed order. NULL skips one. */
void parallel_sum(SummingTask *task, const void *arguments, int64_t count, int64_t cost, int64_t width, float *first,
                  float *second);

/* Scratch: a stack for each thread. What a task takes is released when it ends. */

float *scratch(int64_t count);
float *scratch_filled(int64_t count, float value);
int64_t scratch_mark(void);
void scratch_release(int64_t mark);

/* Types. `first` and `count` are in elements. */

float *widen(float *to, const uint16_t *from, int64_t count);
void narrow(uint16_t *to, const float *from, int64_t count);

/* For a tensor that is only read, or that is changed and then stored. */
static inline float *load(Type type, const void *array, int64_t first, int64_t count) {
    return type == TYPE_F32 ? (float *)array + first : widen(scratch(count), (const uint16_t *)array + first, count);
}

/* Where to compute values that will be stored. */
static inline float *stage(Type type, void *array, int64_t first, int64_t count) {
    return type == TYPE_F32 ? (float *)array + first : scratch(count);
}

static inline void store(Type type, void *array, int64_t first, const float *values, int64_t count) {
    if (type != TYPE_F32)
        narrow((uint16_t *)array + first, values, count);
    else if ((float *)array + first != values)
        memcpy((float *)array + first, values, count * sizeof(float));
}

static inline int64_t stride_or(int64_t stride, int64_t width) { return stride ? stride : width; }

/* Matrices */

typedef struct {
    Type type;
    const void *data;
    int64_t rows, columns, stride;
} Matrix;

static inline Matrix part_of(Matrix m, int64_t row, int64_t rows, int64_t column, int64_t columns) {
    return (Matrix){.type = m.type,
                    .data = element_at(m.data, row * m.stride + column, m.type),
                    .rows = rows,
                    .columns = columns,
                    .stride = m.stride};
}

static inline float *row_of(Matrix m, int64_t row) { return (float *)m.data + row * m.stride; } /* fp32 only */

enum { STRIP = 16 }; /* a matrix in scratch has room for a whole number of strips of so many columns */

Matrix scratch_matrix(int64_t rows, int64_t columns);
Matrix zero_matrix(int64_t rows, int64_t columns);
Matrix copied_matrix(Matrix m); /* in scratch, padded with zeros */
Matrix load_matrix(Matrix m);
Matrix stage_matrix(Matrix m);
void store_matrix(Matrix to, Matrix values);

/* Products */

typedef enum { A_B, A_BT, AT_B } Form; /* which factor is transposed */

static inline int64_t depth_of(Form form, Matrix a) { return form == AT_B ? a.rows : a.columns; }

/* Cuts a length into equal parts of at most `most`, in whole strips. */
static inline int64_t even_part(int64_t length, int64_t most) {
    return length ? round_up(ceil_div(length, ceil_div(length, most)), STRIP) : most;
}

/* Those that products use. products_open() finds them, and tests then try the others. */
typedef struct {
    bool avx512, bf16;
} Instructions;

extern Instructions instructions;
void products_open(void);

/* c = (accumulate ? c : 0) + scale * a b, on the calling thread. c is fp32, and a and b have one type. */
void multiply(Matrix c, Form form, Matrix a, Matrix b, float scale, bool accumulate);
/* The same for fp32 that is in cache already, and not for A_BT. It works on whole strips of b and c. */
void small_product(Matrix c, Form form, Matrix a, Matrix b, float scale, bool accumulate);
Matrix transposed_matrix(Matrix m); /* in scratch, padded with zeros */

/* A small matrix of either type, laid out once for many products a bᵀ. */
typedef struct {
    Matrix matrix;
    bool pairs; /* each element holds two of bf16, as their instructions want them */
} Transpose;

Transpose transpose_of(Matrix m);
Matrix times_transpose(Matrix a, Transpose b, float scale); /* in scratch; a has the type that b had */

/* Routes */

/* How many of a window's rows hold a pair. With no routes, all do. */
static inline int64_t rows_in_use(const Routes *routes, int64_t rows) {
    return routes ? max64(0, min64(rows, routes->offsets[routes->experts] - routes->first)) : rows;
}

static inline int64_t pair_in_row(const Routes *routes, int64_t row) { return routes->pair_at[routes->first + row]; }
