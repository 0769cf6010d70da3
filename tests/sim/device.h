/* CUDA's language for g++. Included ahead of every .cu file in the simulated build. */
#pragma once
#include <cuda_runtime.h>

#include "tests/sim/fibers.h"

template <typename... Parameters, typename... Arguments>
cudaError_t capture_launch(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...), Arguments... arguments) {
    auto body = [=] { kernel(arguments...); };
    return queue_launch({(const void *)kernel, config->gridDim, config->blockDim, config->dynamicSmemBytes, body},
                        config->stream);
}
#define cudaLaunchKernelEx capture_launch
