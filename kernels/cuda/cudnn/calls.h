/* Attention through cuDNN, for the rest of the back end. */
#pragma once
#include "kernels/cuda/launch.h"

namespace gpu {

int64_t open_cudnn(const void *(*load)(Error *), Error *why); /* gives its version, or 0 */
bool plan_cudnn(FastKind kind, const AttentionArgs *largest, Error *why);
/* False, having done nothing, if that kind is not in use or no plan takes the call. */
bool run_cudnn(FastKind kind, const AttentionArgs *a, Stream *stream);

} // namespace gpu
