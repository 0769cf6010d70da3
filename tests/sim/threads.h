/* A simulated thread, as the instructions see it. */
#pragma once
#include <cuda_runtime_api.h>
#include <stdint.h>

#include "tests/sim/bugs.h"

namespace sim {

/* As a default argument, the place of the call. */
struct Here : Site {
    Here(const char *file = __builtin_FILE(), int line = __builtin_LINE()) : Site{file, line} {}
};

struct Running {
    uint3 thread, block;
    dim3 threads, blocks;
    char *shared;
    size_t shared_bytes;
};
extern Running running;

/* What one lane gives to an instruction of the whole warp. */
struct Operands {
    void *result;
    const void *a, *b;
};
using Instruction = void (*)(const Operands *lanes, Site site);

/* Waits for the warp's 32 lanes. The last to come runs the instruction for all. */
void meet_warp(Instruction instruction, void *result, const void *a, const void *b, Site site);
/* Waits for all of the block's threads. */
void meet_block(Site site);
/* Drops the running thread's unfinished copies. */
void forget_copies();
/* True if this bug is planted here. */
bool planted(Bug bug, Site site);
[[noreturn]] void refuse(Site site, const char *why);

} // namespace sim
