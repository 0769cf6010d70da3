/* What the CUDA shared object offers to C: to the program that loads it, and to the NCCL transport. */
#pragma once
#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "kernels/kernels.h"

/* Opens this process's GPU for the calling thread. A later call gives the same table, with the new options.
 * `cudnn_loader` gives a CudnnEntry, or says why there is none. It is called only if a job asks for cuDNN. */
const Backend *cuda_open(const CudaOptions *options, const void *(*cudnn_loader)(Error *), Error *err);
const Backend *cuda_opened(void);
cudaStream_t cuda_stream_handle(const Stream *stream);

#ifdef __cplusplus
}
#endif
