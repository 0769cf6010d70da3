/* The weights of the labels of preference pairs. A warp takes a pair. */
#include "kernels/cuda/reduce.cuh"
#include "kernels/pair_loss.h"

namespace gpu {

__global__ void pair_weights_kernel(PairWeightsArgs a) {
    const int32_t *first = a.first_label + PAIR * blockIdx.x;
    PairScore score;
    UNROLL for (int i = 0; i < PAIR; i++) {
        double sum = 0;
        for (int label = first[i] + lane_in_warp(); label < first[i + 1]; label += WARP) sum -= a.losses[label];
        score.log_p[i] = over_lanes(sum);
        score.reference[i] = a.references[PAIR * blockIdx.x + i];
        score.labels[i] = first[i + 1] - first[i];
    }
    PairOutcome outcome = pair_loss(&a.loss, score);
    UNROLL for (int i = 0; i < PAIR; i++) {
        for (int label = first[i] + lane_in_warp(); label < first[i + 1]; label += WARP)
            a.weights[label] = (float)-outcome.d_log_p[i];
    }
}

void pair_weights(const PairWeightsArgs *a, Stream *stream) {
    launch("pair_weights", pair_weights_kernel, {dim3(a->pairs), WARP}, stream, *a);
}

} // namespace gpu
