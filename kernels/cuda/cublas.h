/* What the runtime and the cuBLASLt products need of each other. */
#pragma once
#include "kernels/cuda/launch.h"

namespace gpu {

bool open_cublas(bool experts_by_library, Error *err);
/* Keeps the first failure, as check does. */
void keep_failure(const char *what, const char *cause);

} // namespace gpu
