/* What the runtime and the two files of cuBLASLt's products need of each other. */
#pragma once
#include <cublasLt.h>

#include "kernels/cuda/launch.h"

namespace gpu {

extern cublasLtHandle_t cublas;

constexpr int SOUND_CUBLAS =
    130800; /* the first version without two faults on Hopper, each described where it is avoided */

/* Its products are planned for `sms` of the multiprocessors, or with 0 for all. */
bool open_cublas(bool experts_by_library, int sms, Error *err);

struct Operand {
    const void *data;
    Type type;
    int64_t rows, columns, stride; /* row-major, as stored */
    int64_t expert_stride = 0;     /* if each expert has a matrix of its own; otherwise they divide the rows */
    bool transposed = false;       /* before it is multiplied */
};

/* out = scale * left right + (accumulate ? out : 0) + bias */
struct Product {
    Operand out, left, right;
    float scale;
    bool accumulate;
    const void *bias = nullptr; /* (out.columns) */

    int64_t depth() const { return left.transposed ? left.rows : left.columns; }
};

enum Direction { FORWARD, INPUT_GRAD, WEIGHT_GRAD, DIRECTIONS };

Product product_of(const LinearArgs &l, Direction direction);

inline cudaDataType library_type(Type type) { return type == TYPE_F32 ? CUDA_R_32F : CUDA_R_16BF; }

/* A product in the library's terms, but for its matrices. After a refusal, `status` keeps it and the later steps do
 * nothing. The library is column-major, so it sees each of our matrices transposed, and `right` is its A. */
struct LibraryCall {
    cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
    cublasLtMatmulDescOpaque_t operation = {};
    cublasLtMatmulPreference_t preference = nullptr; /* the library's own, which may be larger than our headers' */

    explicit LibraryCall(const Product &p);
    LibraryCall(const LibraryCall &) = delete;
    ~LibraryCall();

    template <typename Value> void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
        if (!status) status = cublasLtMatmulDescSetAttribute(&operation, attribute, &value, sizeof value);
    }
    template <typename Value> void prefer(int attribute, Value value) {
        auto known = (cublasLtMatmulPreferenceAttributes_t)attribute;
        if (!status) status = cublasLtMatmulPreferenceSetAttribute(preference, known, &value, sizeof value);
    }
    void promise_alignments(uint32_t a, uint32_t b, uint32_t d);
    /* The algorithm follows from the shapes and alignments, never from a timing. */
    cublasLtMatmulAlgo_t choose(cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t d);
};

/* The experts' products through the grouped interface. The last gives false, having done nothing, for a product that
 * has no plan. */
int64_t grouped_cublas_version(Error *why);
bool plan_grouped_cublas(const LinearArgs *largest, Error *why);
bool run_grouped_cublas(const LinearArgs &l, Direction direction, Stream *stream);

} // namespace gpu
