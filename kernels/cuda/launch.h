/* What joins the two halves of the CUDA back end: the kernels' entry points, a stream, and the one way to launch. */
#pragma once
#include <cuda_runtime.h>

extern "C" {
#include "kernels/kernels.h"
}

enum {
    LIBRARY_BYTES = 32 << 20,                          /* cuBLASLt's workspace */
    PARTIAL_BYTES = CUDA_STREAM_BYTES - LIBRARY_BYTES, /* sums that one launch leaves for the next to finish */
};

/* Both workspaces are device memory, aligned to 256 bytes. They hold nothing between two calls of the table. */
struct Stream {
    cudaStream_t handle;
    void *library_space; /* (LIBRARY_BYTES) */
    void *partials;      /* (PARTIAL_BYTES) */
};

namespace gpu {

/* The three linear kernels are cuBLASLt's; the rest are in the .cu files. */
#define DECLARE_KERNEL(name, Arguments) void name(const Arguments *arguments, Stream *stream);
KERNELS(DECLARE_KERNEL)
/* The linear kernels when `routes` is set. */
DECLARE_KERNEL(grouped_linear, LinearArgs)
DECLARE_KERNEL(grouped_input_grad, LinearArgs)
DECLARE_KERNEL(grouped_weight_grad, LinearArgs)
#undef DECLARE_KERNEL

/* Keeps the first failure, which the back end's poll reports. True on success. */
bool check(cudaError_t status, const char *what);
void keep_failure(const char *what, const char *cause);

bool uses_fast(FastKind kind);
/* A library would not run a fast kernel. That is a failure, except in the guard's trial. */
void keep_refusal(const char *what, const char *cause);

struct Grid {
    dim3 blocks;
    int threads;
    int shared_bytes = 0;
};

/* Queues a kernel with a copy of its arguments. An empty grid is no work. */
template <typename... Parameters, typename... Arguments>
void launch(const char *name, void (*kernel)(Parameters...), Grid grid, Stream *stream, Arguments... arguments) {
    if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
    if (grid.shared_bytes > 48 << 10)
        check(
            cudaFuncSetAttribute((const void *)kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes),
            name);
    cudaLaunchConfig_t config = {};
    config.gridDim = grid.blocks;
    config.blockDim = dim3(grid.threads);
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = stream->handle;
    check(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

} // namespace gpu
