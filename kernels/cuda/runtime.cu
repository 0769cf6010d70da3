/* Opens a GPU and fills the back end's table: memory, streams, events and failures. */
#include "kernels/cuda/runtime.h"

#include <linux/mempolicy.h>
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "kernels/cuda/cublas.h"
#include "kernels/cuda/cudnn/calls.h"

static Backend table;
static Error failure; /* the first, or empty: after a fault on the device every call fails, and says less */

void gpu::keep_failure(const char *what, const char *cause) {
    if (!failure.text[0]) error_set(&failure, "%s: %s: %s", table.name, what, cause);
}

bool gpu::check(cudaError_t status, const char *what) {
    if (status != cudaSuccess) keep_failure(what, cudaGetErrorString(status));
    return status == cudaSuccess;
}

using gpu::check;

static bool is_hopper;
static unsigned fast_kernels;
static Error *refusal;
static const void *(*load_cudnn)(Error *err);

static int64_t fast_version(FastKind kind, Error *why) {
    if (!is_hopper) return fail(why, "%s is not of the Hopper architecture", table.name);
    return kind == FAST_EXPERTS ? gpu::grouped_cublas_version(why) : gpu::open_cudnn(load_cudnn, why);
}

static void use_fast_kernels(unsigned set, Error *to_set) {
    fast_kernels = set;
    refusal = to_set;
}

bool gpu::uses_fast(FastKind kind) { return fast_kernels & 1u << kind; }

void gpu::keep_refusal(const char *what, const char *cause) {
    if (refusal)
        error_set(refusal, "%s: %s", what, cause);
    else
        keep_failure(what, cause);
}

static int64_t free_bytes() {
    size_t available = 0, total = 0;
    check(cudaMemGetInfo(&available, &total), "asking for the free memory");
    return (int64_t)available;
}

static int numa_node; /* of the GPU; negative if the host has none */

static int numa_node_of(const cudaDeviceProp &gpu) {
    char path[96];
    snprintf(path, sizeof path, "/sys/bus/pci/devices/%04x:%02x:%02x.0/numa_node", gpu.pciDomainID, gpu.pciBusID,
             gpu.pciDeviceID);
    FILE *file = fopen(path, "r");
    int node = -1;
    if (file && fscanf(file, "%d", &node) != 1) node = -1;
    if (file) fclose(file);
    return node;
}

/* On the GPU's own NUMA node, so that offloaded state does not cross between sockets. A policy of the user's stands. */
static cudaError_t pin(void **block, size_t bytes) {
    int policy = -1;
    unsigned long nodes = numa_node >= 0 && numa_node < 63 ? 1ul << numa_node : 0;
    if (nodes) syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0);
    if (policy == MPOL_DEFAULT) syscall(SYS_set_mempolicy, MPOL_PREFERRED, &nodes, 64);
    cudaError_t status = cudaHostAlloc(block, bytes, cudaHostAllocMapped);
    if (policy == MPOL_DEFAULT) syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0);
    return status;
}

static void *allocate(Space space, int64_t bytes) {
    void *block = nullptr;
    size_t size = max64(bytes, 1);
    cudaError_t status = space == SPACE_DEVICE ? cudaMalloc(&block, size) : pin(&block, size);
    if (status != cudaErrorMemoryAllocation) return check(status, "allocating") ? block : nullptr;
    cudaGetLastError(); /* having no room is the caller's to report; NCCL would take it for a failure of its own */
    return nullptr;
}

static void release(Space space, void *block) {
    if (block) check(space == SPACE_DEVICE ? cudaFree(block) : cudaFreeHost(block), "releasing memory");
}

static void copy(void *to, const void *from, int64_t bytes, Stream *stream) {
    if (bytes > 0 && to != from) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream->handle), "copy");
}

static void fill(void *to, int byte, int64_t bytes, Stream *stream) {
    if (bytes > 0) check(cudaMemsetAsync(to, byte, bytes, stream->handle), "fill");
}

static Stream *stream_create(bool urgent) {
    Stream *stream = new Stream();
    check(cudaStreamCreateWithPriority(&stream->handle, cudaStreamNonBlocking, urgent ? -1 : 0), "creating a stream");
    check(cudaMalloc(&stream->library_space, LIBRARY_BYTES), "allocating a stream's workspace");
    check(cudaMalloc(&stream->partials, PARTIAL_BYTES), "allocating a stream's workspace");
    return stream;
}

static void stream_destroy(Stream *stream) {
    if (!stream) return;
    release(SPACE_DEVICE, stream->partials);
    release(SPACE_DEVICE, stream->library_space);
    check(cudaStreamDestroy(stream->handle), "destroying a stream");
    delete stream;
}

static Event *event_create() {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    return (Event *)event;
}

static void event_destroy(Event *event) {
    if (event) check(cudaEventDestroy((cudaEvent_t)event), "destroying an event");
}

static void event_record(Event *event, Stream *stream) {
    check(cudaEventRecord((cudaEvent_t)event, stream->handle), "recording an event");
}

static void event_wait(Event *event, Stream *stream) {
    check(cudaStreamWaitEvent(stream->handle, (cudaEvent_t)event, 0), "waiting for an event");
}

static bool event_passed(Event *event) {
    cudaError_t status = cudaEventQuery((cudaEvent_t)event);
    if (status != cudaErrorNotReady) check(status, "a queued operation failed (--debug names it)");
    return status != cudaErrorNotReady;
}

static __global__ void store_mark(volatile int64_t *place, int64_t value) { *place = value; }

static void mark(volatile int64_t *place, int64_t value, Stream *stream) {
    gpu::launch("mark", store_mark, {dim3(1), 1}, stream, place, value);
}

static bool poll_stream(Stream *stream, bool *drained, Error *err) {
    cudaError_t status = cudaStreamQuery(stream->handle);
    if (status != cudaErrorNotReady) check(status, "a queued operation failed (--debug names it)");
    *drained = status == cudaSuccess;
    return !failure.text[0] || fail(err, "%s", failure.text);
}

static void range(const char *name) {
    if (name)
        nvtxRangePushA(name);
    else
        nvtxRangePop();
}

/* Dense bf16 with fp32 sums, from NVIDIA's data sheets. The first match counts. */
static double peak_flops(const char *name) {
    static const struct {
        const char *part;
        double teraflops;
    } known[] = {
        {"MIG", 0},    {"H100 PCIe", 756}, {"H800 PCIe", 756},   {"H100 NVL", 835}, {"H200 NVL", 835},
        {"H100", 989}, {"H200", 989},      {"H800", 989},        {"GB200", 2500},   {"B200", 2250},
        {"L40S", 362}, {"A800-", 312},     {"NVIDIA A100", 312}, {"RTX 4090", 165},
    };
    for (const auto &entry : known)
        if (strstr(name, entry.part)) return entry.teraflops * 1e12;
    return 0;
}

static bool choose_device(const CudaOptions *options, int *device, Error *err) {
    int count = 0;
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaErrorInsufficientDriver)
        return fail(err,
                    "the NVIDIA driver is older than this build's CUDA %d; update it, or build with the "
                    "CUDA version that nvidia-smi shows",
                    CUDART_VERSION / 1000);
    if (status != cudaSuccess) return fail(err, "cannot list the GPUs: %s", cudaGetErrorString(status));
    table.visible_gpus = count;
    /* A scheduler may show each rank only its own GPU. If that one is shared after all, NCCL says so. */
    *device = count == 1 ? 0 : options->local_rank;
    if (count == 1 || options->local_ranks <= count) return true;
    return fail(err, "%d ranks share a host with %d GPUs; start one rank for each GPU", options->local_ranks, count);
}

static bool open_device(int device, const CudaOptions *options, Error *err) {
    cudaDeviceProp properties;
    cudaFuncAttributes kernel;
    cudaError_t status = cudaGetDeviceProperties(&properties, device);
    if (status == cudaSuccess && properties.major < 8)
        return fail(err, "%s has compute capability %d.%d; lockstep needs 8.0 (Ampere) or newer", properties.name,
                    properties.major, properties.minor);
    if (status == cudaSuccess) status = cudaSetDevice(device);
    if (status == cudaSuccess) status = cudaFuncGetAttributes(&kernel, (const void *)store_mark); /* does it load? */
    if (status != cudaSuccess) return fail(err, "cannot open GPU %d: %s", device, cudaGetErrorString(status));
    snprintf(table.name, sizeof table.name, "%.127s", properties.name);
    table.memory_bytes = (int64_t)properties.totalGlobalMem;
    numa_node = numa_node_of(properties);
    table.peak_flops = peak_flops(properties.name);
    int sms = options->spare_sms ? (int)max64(properties.multiProcessorCount - options->spare_sms, 1) : 0;
    is_hopper = properties.major == 9;
    return gpu::open_cublas(options->experts_by_library, sms, err);
}

const Backend *cuda_open(const CudaOptions *options, const void *(*cudnn_loader)(Error *), Error *err) {
    int device;
    if (!choose_device(options, &device, err) || !open_device(device, options, err)) return nullptr;
    table.on_gpu = true;
    load_cudnn = cudnn_loader;
    table.fast = {fast_version, gpu::plan_grouped_cublas, gpu::plan_cudnn, use_fast_kernels};
    table.free_bytes = free_bytes;
    table.allocate = allocate;
    table.release = release;
    table.copy = copy;
    table.fill = fill;
    table.stream_create = stream_create;
    table.stream_destroy = stream_destroy;
    table.event_create = event_create;
    table.event_destroy = event_destroy;
    table.event_record = event_record;
    table.event_wait = event_wait;
    table.event_passed = event_passed;
    table.mark = mark;
    table.poll = poll_stream;
    table.range = range;
#define SET_KERNEL(name, Arguments) table.name = gpu::name;
    KERNELS(SET_KERNEL)
    return &table;
}

const Backend *cuda_opened() { return &table; }
cudaStream_t cuda_stream_handle(const Stream *stream) { return stream->handle; }
