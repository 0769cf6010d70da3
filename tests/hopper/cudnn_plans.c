/* Real cuDNN builds attention's plans for an H100 that is only described. That shows that it takes our graphs, and that
 * the memory plan holds their workspaces. It shows nothing of their results. */
#include <math.h>
#include <stdio.h>

#include "kernels/cuda/cudnn/entry.h"

static const char h100[] =
    "{\"deviceName\": \"H100\", \"deviceVer\": 900, \"driverVer\": 13000, \"cudaDeviceId\": 0, \"pciDeviceId\": 0,"
    " \"isTccDriver\": 0, \"supportCoopLaunch\": 1, \"multiProcessorCount\": 132, \"smCountOrigin\": 0,"
    " \"smClockRateKHz\": 1980000, \"memClockRateKHz\": 2619000, \"memoryBusWidth\": 5120,"
    " \"totalGlobalMem\": 85029158912, \"l2CacheSize\": 52428800, \"warpSize\": 32, \"maxCtasPerSM\": 32,"
    " \"maxThreadsPerSM\": 2048, \"maxThreadsPerBlock\": 1024, \"maxRegistersPerSM\": 65536, \"regsPerBlock\": 65536,"
    " \"maxSharedMemoryPerBlock\": 49152, \"maxSharedMemoryPerBlockOptin\": 232448,"
    " \"reservedSharedMemoryPerBlock\": 1024, \"oversizedSharedMemoryPerBlock\": 0,"
    " \"maxBlockSize\": [1024, 1024, 64], \"maxGridSize\": [2147483647, 65535, 65535]}";

typedef struct {
    const char *name;
    int64_t rows, longest, heads, kv_heads, head_dim;
    bool causal;
} Shape;

static const Shape shapes[] = {
    {"InternVL3.5-30B-A3B", 32768, 32768, 32, 4, 128, true},
    {"its tower", 16400, 1025, 16, 16, 64, false},
    {"Qwen3.6-35B-A3B on one of 8 ranks", 40960, 40960, 2, 1, 256, true},
    {"its tower", 16384, 16384, 16, 16, 72, false},
    {"Gemma 3 4B", 16384, 16384, 8, 4, 256, true},
    {"SmolLM2-135M", 1001, 333, 9, 3, 64, true},
};

static bool fits(const Shape *s, bool backward) {
    AttentionArgs a = {.rows = s->rows,
                       .sequences = CUDNN_SEQUENCES,
                       .longest = s->longest,
                       .heads = s->heads,
                       .kv_heads = s->kv_heads,
                       .head_dim = s->head_dim,
                       .qk_stride = (s->heads + s->kv_heads) * s->head_dim,
                       .v_stride = (s->heads + 2 * s->kv_heads) * s->head_dim,
                       .scale = 1 / sqrtf((float)s->head_dim),
                       .causal = s->causal};
    a.workspace_bytes = cudnn_workspace_bytes(&a);
    int64_t needed = 0, room = cudnn_room(&a, backward);
    Error why = {""};
    bool ok = cudnn_entry.plan(&a, backward, h100, &needed, &why) && needed <= room;
    printf("%s %s, %s: %.1f of %.1f MiB %s\n", ok ? "ok    " : "FAILED", s->name, backward ? "backward" : "forward",
           (double)needed / (1 << 20), (double)room / (1 << 20), why.text);
    return ok;
}

int main(void) {
    int tally[2] = {0};
    for (const Shape *s = shapes; s < shapes + COUNT_OF(shapes); s++) {
        tally[fits(s, false)]++;
        if (s->head_dim % 16 == 0) tally[fits(s, true)]++;
    }
    printf("%d passed, %d failed\n", tally[true], tally[false]);
    return tally[false] > 0;
}
