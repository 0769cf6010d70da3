/* Real cuBLASLt takes the description of each grouped product. Choosing an algorithm, and running it, need a GPU. */
#include "kernels/cuda/cublas_grouped.cu"

#include <stdio.h>

int main() {
    using namespace gpu;
    static Batch batch; /* stands for device memory, which a description does not read */
    LinearArgs l = {.type = TYPE_BF16, .rows = 2048, .in = 2048, .out = 1536, .scale = 1};
    Error why = {""};
    int64_t version = grouped_cublas_version(&why);
    int failed = 0;
    for (Direction direction : {FORWARD, INPUT_GRAD, WEIGHT_GRAD}) {
        GroupedCall call(product_of(l, direction), &batch, 128);
        bool ok = version && !call.status;
        printf("%s cuBLASLt %s, direction %d: %s %s\n", ok ? "ok    " : "FAILED", library_version(version).text,
               direction, cublasLtGetStatusString(call.status), why.text);
        failed += !ok;
    }
    return failed;
}
