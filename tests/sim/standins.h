/* What the stand-ins for the CUDA runtime, cuBLASLt, cuDNN and NCCL share. They replace those libraries at link time.
 *
 * LOCKSTEP_SIM_ORDER   who runs first when several can: the host (h), the compute stream (c) and the transfer one (t),
 *                      such as "htc". Without it LOCKSTEP_SIM_SEED picks one of the six, and without that it is "hct".
 * LOCKSTEP_SIM_FAULT   "kind:n" or "kind:n:gpu" spoils the nth chance, from 1, on every GPU or on one. The kinds are
 *                      lost_wait, hung_kernel, bad_kernel, hung_start, hung_nccl, nccl_error and wrong_bytes; and for
 *                      the fast kernels, refused_plan, large_workspace, refused_call and wrong_result.
 * LOCKSTEP_SIM_COUNTS  if set, each process prints at exit what it asked of the device.
 * LOCKSTEP_SIM_DRY     if set, every call is checked and counted but none is run, so a job can have its real size.
 * LOCKSTEP_SIM_MEMORY  the device's bytes, of which the context and NCCL take what the real ones do. It is an H100's.
 * LOCKSTEP_SIM_MAJOR   its compute capability. It is 9, a Hopper.
 * LOCKSTEP_SIM_CUBLAS  the version of cuBLASLt, 131100, and LOCKSTEP_SIM_CUDNN that of cuDNN, 92900 or 0 for none.
 * LOCKSTEP_SIM_GPUS    how many each process sees. With 1, NCCL fails as it does when Slurm hides the others.
 * LOCKSTEP_SIM_PINNING the bytes of host memory that can be pinned in a second. Without it that takes no time. */
#pragma once
#include <cstdlib>
#include <cuda_runtime_api.h>
#include <functional>

extern "C" {
#include "base/error.h"
}

namespace sim {

constexpr int SMS = 132;

enum class Outcome {
    done,
    busy,    /* under way; lower priorities still wait, so that the order does not depend on the other ranks' speed */
    blocked, /* others may run */
};

/* Adds work to a stream. It is called, once it is first in its queue, until it is done. */
void enqueue(cudaStream_t stream, std::function<Outcome()> work);
/* Whether the bytes lie within one allocation, of device or of pinned memory. */
bool reachable(const void *address, size_t bytes);
/* Device memory can be touched only while queued work runs, so a host that reads it crashes, as it would on a GPU. */
void expose_device_memory(bool exposed);

/* Takes device memory for a library's own use, for good. False if there is no room. */
bool charge(size_t bytes);

inline int64_t setting(const char *name, int64_t usual) {
    const char *value = getenv(name);
    return value ? strtoll(value, nullptr, 10) : usual;
}

bool fault_due(const char *kind);
void count(const char *what, int64_t amount = 1);
inline const bool dry = getenv("LOCKSTEP_SIM_DRY");
/* For misuse that the real library would not report, but would answer with a hang or with wrong numbers. */
[[noreturn]] PRINTF_LIKE(1) void refuse(const char *format, ...);

} // namespace sim
