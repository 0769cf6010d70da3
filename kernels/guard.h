/* Plans a GPU's fast kernels for a job's shapes, and tries them against the portable ones there and on edge cases,
 * before they are trusted with training. It takes device memory of its own, and gives it back. */
#pragma once
#include "kernels/kernels.h"

typedef enum {
    GUARD_PASSED,
    GUARD_REFUSED,  /* by the library */
    GUARD_DIFFERED, /* after either of these, the portable kernels can take over */
    GUARD_BROKE,    /* the device has failed, or has no room */
} GuardVerdict;

typedef struct {
    const Backend *gpu;
    FastKind kind;
    GuardVerdict verdict; /* once it is not GUARD_PASSED, `why` gives the cause, and nothing more is tried */
    Error why;
    double flops, portable_seconds, fast_seconds; /* of the largest trial so far */
} Guard;

/* Each takes the sizes of the largest call, whose tensors are NULL. */
void guard_experts(Guard *guard, LinearArgs largest, Routes routes);
void guard_attention(Guard *guard, AttentionArgs largest);
