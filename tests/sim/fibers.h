/* Runs a CUDA kernel on the host, each of its threads a fiber. This is what the stand-in runtime sees of it.
 * The .cu files are built with `g++ -std=c++17 -x c++ -include tests/sim/device.h`, which turns a launch into a call
 * of queue_launch. */
#pragma once
#include <cuda_runtime_api.h>
#include <functional>

struct Launch {
    const void *kernel; /* the address that cudaFuncSetAttribute was given */
    dim3 blocks, threads;
    size_t shared_bytes;
    std::function<void()> body; /* the kernel, bound to a copy of its arguments; each thread calls it */
};

/* In the stand-in runtime: refuses what the real one refuses, and else puts run_launch on the stream's queue. */
cudaError_t queue_launch(Launch launch, cudaStream_t stream);

/* Runs every block to its end, in an order shuffled by LOCKSTEP_SIM_SEED. One host thread at a time may call it.
 * A broken rule (a divergent shuffle, a misaligned access) prints its cause and aborts. */
void run_launch(const Launch &launch);
