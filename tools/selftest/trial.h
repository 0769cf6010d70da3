/* One kernel on one back end. Its tensors are drawn from fixed keys, outputs too, so that two back ends start from the
 * same bytes and every tensor can be compared afterwards. */
#pragma once
#include "kernels/kernels.h"

typedef struct {
    const char *name;
    int64_t rows, width, heads, kv_heads, experts, k, expert_width, vocabulary;
    int64_t routed_rows, window; /* a pack's rows, and how many of their pairs go through the experts at once */
    int64_t tiles, tile_size, vision_width, vision_heads;
    int64_t square; /* the side of the product that measures the device's ceiling */
} TrialShape;

typedef enum { HOLDS_F32 = TYPE_F32, HOLDS_BF16 = TYPE_BF16, HOLDS_BYTES = TYPE_BYTE, HOLDS_F64, HOLDS_CHOICES } Holds;

typedef struct {
    Holds holds;
    int64_t count, bytes;
    void *host, *device;
    bool private_units; /* its meaning is the back end's own, so it is not compared */
} TrialTensor;

#define DECLARE_ARGUMENTS(name, Arguments) Arguments name;
typedef struct {
    const Backend *backend;
    Stream *stream;
    const TrialShape *shape;
    Type type;

    union {
        KERNELS(DECLARE_ARGUMENTS)
    } arguments;
    Routes routes;
    ResidualArgs residual;
    double flops, bytes; /* of one product, or of one pass over the main tensor */
    TrialTensor tensors[20];
    int n_tensors;
} Trial;

typedef struct {
    const char *name;
    void (*call)(Trial *trial);
    void (*prepare)(Trial *trial); /* fills in the arguments, and the flops or the bytes */
    double work;                   /* the least that the kernel can do, as a multiple of those */
} Case;

extern const Case SELFTEST_CASES[]; /* ends with a NULL name */
extern const Case COPY_CEILING, PRODUCT_CEILING;

/* Each returns a device pointer. `given` copies `count` elements, and `drawn` takes them evenly from [low, high). */
void *given(Trial *trial, Holds holds, int64_t count, const void *values);
void *drawn(Trial *trial, Holds holds, int64_t count, float low, float high);

bool trial_wait(const Trial *trial, Error *err);
bool trial_fetch(const Trial *trial, Error *err); /* brings every tensor to its `host` */
uint64_t trial_hash(const Trial *trial);
/* Over all tensors, the worst error relative to the tensor's own size, in the largest element and in the norm.
 * It is infinite if any index differs. */
double trial_error(const Trial *got, const Trial *wanted);
void trial_release(Trial *trial);
