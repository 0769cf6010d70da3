/* What the optional shared object around cuDNN offers: attention in bf16 over packed sequences, in cuDNN's own terms.
 */
#pragma once
#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "kernels/kernels.h"

/* Each is (rows, heads or kv_heads, head_dim), but the statistics: (rows, heads), the natural log of a softmax's sum.
 * Forward has those before CUDNN_D_OUT. */
typedef enum {
    CUDNN_Q,
    CUDNN_K,
    CUDNN_V,
    CUDNN_OUT,
    CUDNN_STATISTICS,
    CUDNN_D_OUT,
    CUDNN_D_Q,
    CUDNN_D_K,
    CUDNN_D_V,
    CUDNN_TENSORS,
} CudnnTensor;

static inline int64_t cudnn_heads(const AttentionArgs *a, int tensor) {
    bool of_keys = tensor == CUDNN_K || tensor == CUDNN_V || tensor == CUDNN_D_K || tensor == CUDNN_D_V;
    return of_keys ? a->kv_heads : a->heads;
}

/* The gradients have no gaps between their rows, since cuDNN sizes its scratch by their strides. */
static inline int64_t cudnn_stride(const AttentionArgs *a, int tensor) {
    if (tensor == CUDNN_Q || tensor == CUDNN_K) return a->qk_stride;
    if (tensor == CUDNN_V) return a->v_stride;
    return cudnn_heads(a, tensor) * (tensor == CUDNN_STATISTICS ? 1 : a->head_dim);
}

/* On the device, with each array aligned to 16 bytes. Sequences beyond a call's own are empty. */
typedef struct {
    int32_t lengths[CUDNN_SEQUENCES];
    int64_t offsets[CUDNN_TENSORS][CUDNN_SEQUENCES + 2]; /* the element at which each begins, and the last ends */
} CudnnBatch;

/* Backward's workspace holds the three gradients first. */
static inline int64_t cudnn_gradients_bytes(const AttentionArgs *a) {
    return cudnn_rows(a) * (a->heads + 2 * a->kv_heads) * a->head_dim * type_bytes(TYPE_BF16);
}

enum { CUDNN_FORWARD_BYTES = 8 << 20 };

/* How much workspace cuDNN itself can have. */
static inline int64_t cudnn_room(const AttentionArgs *a, bool backward) {
    return backward ? a->workspace_bytes - cudnn_gradients_bytes(a) : (int64_t)CUDNN_FORWARD_BYTES;
}

typedef struct CudnnPlan CudnnPlan;

typedef struct {
    int64_t (*version)(void);
    /* For calls with up to the rows, sequences and longest sequence of `largest`. A plan lasts as long as the process.
     * `device` is NULL for the current GPU, or cuDNN's JSON description of one that need not be there. */
    CudnnPlan *(*plan)(const AttentionArgs *largest, bool backward, const char *device, int64_t *workspace_bytes,
                       Error *why);
    bool (*run)(const CudnnPlan *plan, void *const tensors[CUDNN_TENSORS], CudnnBatch *batch, void *workspace,
                cudaStream_t stream, Error *why);
} CudnnEntry;

__attribute__((visibility("default"))) extern const CudnnEntry cudnn_entry;

#ifdef __cplusplus
}
#endif
