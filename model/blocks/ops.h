/* What every block is written with.
 *
 * A block is a struct and plain functions on it. `declare` enters its parameters in the table, `lay_out` gives it its
 * arrays for one pack, and `forward` and `backward` queue kernels. Its arrays are of two kinds: saved ones last from
 * forward to backward, and scratch lies in memory that other stages use too.
 *
 * T is the rows of text and H their width; C is the tower's width. Activations are in the compute type. A parameter's
 * gradient is added to, and an activation's is overwritten unless a comment says otherwise. */
#pragma once
#include "kernels/kernels.h"
#include "model/declare.h"
#include "model/pack.h"

/* Laying out */

typedef struct {
    Arena *arena;
    Purpose purpose;
    Type type;
} Allocator;

/* `take` counts elements of the compute type. */
#define TAKE(from, type, count) ((type *)arena_take((from).arena, (from).purpose, (count) * sizeof(type)))
static inline void *take(Allocator from, int64_t count) { return TAKE(from, char, type_bytes(from.type) * count); }

/* Running */

typedef struct {
    void *dropped;  /* an adapter's input, after dropout */
    void *low_rank; /* its product with A */
} LoraScratch;

/* One stage's run on one pack. */
typedef struct {
    const Backend *backend;
    Stream *stream;
    Type type;
    const ModelOptions *options;

    const Parameters *parameters;
    const void *const *weights; /* by buffer; set for those that the stage reads */
    float *const *gradients;    /* by buffer; set for those that it adds to */
    LoraScratch lora;

    const HostPack *pack;     /* for its counts */
    const PackInput *input;   /* on the device */
    const PackOutput *output; /* likewise */

    struct Inspector *inspector; /* NULL outside debug mode */
} Pass;

#define RUN(p, kernel, ...) (p)->backend->kernel(__VA_ARGS__, (p)->stream)

typedef enum { OVERWRITE, ACCUMULATE } WriteMode;

/* Rows that pass through a block together. */
typedef struct {
    int64_t count;
    int64_t first;        /* their place in the block's saved arrays */
    const uint64_t *keys; /* for dropout; NULL if there is none */
    const Routes *routes; /* for experts */
} Rows;

static inline void *row_at(const Pass *p, const void *array, int64_t row, int64_t width) {
    return element_at(array, row * width, p->type);
}

/* Dropout's keys from this row on, or NULL if the pass has no dropout. */
static inline const uint64_t *keys_from(const Pass *p, const uint64_t *keys, int64_t row) {
    return keys && p->pack->has_draws ? keys + row : NULL;
}

const void *weight_of(const Pass *p, Param param); /* NULL for no parameter */
float *gradient_of(const Pass *p, Param param);    /* NULL also if it is frozen */

void move_rows(const Pass *p, MoveRowsArgs move); /* a type that is not set is the compute type */
void copy_elements(const Pass *p, void *to, const void *from, int64_t count);
void zero_elements(const Pass *p, void *array, int64_t count);
void add_branch(const Pass *p, void *y, const void *branch, int64_t rows, int64_t width); /* y += branch */

/* These make the host wait, so a step never calls them outside debug mode. `upload` frees the table. */
void wait_for_stream(const Pass *p);
void upload(const Pass *p, void *to, void *table, int64_t bytes);
void upload_constant(const Pass *p, float *to, int64_t count, float value);
