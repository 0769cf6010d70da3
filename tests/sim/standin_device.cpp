/* The stand-in CUDA runtime's device: its description, its memory, and the faults and counts that tests ask for. */
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <sanitizer/asan_interface.h>
#include <string>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/cuda/launch.h"
#include "tests/sim/standins.h"

extern "C" {
#include "base/progress.h"
}

namespace {

const size_t DEVICE_BYTES = sim::setting("LOCKSTEP_SIM_MEMORY", (791ll << 30) / 10);
const int DEVICES = (int)sim::setting("LOCKSTEP_SIM_GPUS", 64);
constexpr size_t CONTEXT_BYTES = 520 << 20, HOST_BYTES = 2ull << 40;

/* A block lies at the end of a mapping of its own, against a page that cannot be touched. */
struct Block {
    size_t bytes;
    bool pinned;
    char *mapping;
    size_t mapped_bytes; /* without that page */
};

/* Never destroyed, since exit handlers may still use them. */
auto &blocks = *new std::map<const char *, Block>;
auto &counts = *new std::map<std::string, long>;
size_t device_bytes_used = CONTEXT_BYTES;
int device;

size_t round_up(size_t n, size_t multiple) { return (n + multiple - 1) / multiple * multiple; }

/* From the host. Not a stream's workspaces: hiding their pages at each poll would take longer than the kernels. */
bool hidden(size_t bytes, bool pinned) { return !pinned && bytes != LIBRARY_BYTES && bytes != PARTIAL_BYTES; }

cudaError_t allocate(void **result, size_t bytes, bool pinned) {
    *result = nullptr;
    if (bytes == 0) return cudaSuccess;
    if (bytes > (pinned ? HOST_BYTES : DEVICE_BYTES - device_bytes_used)) return cudaErrorMemoryAllocation;
    if (int64_t rate = sim::setting("LOCKSTEP_SIM_PINNING", 0); rate && pinned) sleep_seconds((double)bytes / rate);
    size_t page = getpagesize(), mapped_bytes = round_up(bytes, page);
    char *mapping =
        (char *)mmap(nullptr, mapped_bytes + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED || mprotect(mapping, mapped_bytes, PROT_READ | PROT_WRITE))
        return cudaErrorMemoryAllocation;
    char *start = mapping + mapped_bytes - round_up(bytes, 256);
    madvise(mapping, mapped_bytes, MADV_HUGEPAGE); /* or page faults take most of a short run's time */
    if (!sim::dry && bytes != LIBRARY_BYTES)
        memset(mapping, 0xff, mapped_bytes); /* NaN in both float types, and -1 as an index */
    ASAN_POISON_MEMORY_REGION(mapping, mapped_bytes);
    ASAN_UNPOISON_MEMORY_REGION(start, bytes);
    if (hidden(bytes, pinned)) mprotect(mapping, mapped_bytes, PROT_NONE);
    if (!pinned) device_bytes_used += bytes;
    blocks[start] = {bytes, pinned, mapping, mapped_bytes};
    *result = start;
    return cudaSuccess;
}

cudaError_t release(void *start, bool pinned) {
    if (!start) return cudaSuccess;
    auto found = blocks.find((char *)start);
    if (found == blocks.end() || found->second.pinned != pinned) return cudaErrorInvalidValue;
    cudaError_t status = cudaDeviceSynchronize(); /* as the real ones do */
    Block block = found->second;
    blocks.erase(found);
    if (!pinned) device_bytes_used -= block.bytes;
    ASAN_UNPOISON_MEMORY_REGION(block.mapping, block.mapped_bytes);
    munmap(block.mapping, block.mapped_bytes + getpagesize());
    return status;
}

void print_counts() {
    std::string line = "simulator: gpu " + std::to_string(device) + ":";
    for (const auto &[what, n] : counts) line += " " + what + "=" + std::to_string(n);
    fprintf(stderr, "%s\n", line.c_str());
}

} // namespace

bool sim::reachable(const void *address, size_t bytes) {
    auto after = blocks.upper_bound((const char *)address);
    if (after == blocks.begin()) return false;
    const auto &[start, block] = *--after;
    size_t offset = (const char *)address - start;
    return offset <= block.bytes && bytes <= block.bytes - offset;
}

void sim::expose_device_memory(bool exposed) {
    for (const auto &[start, block] : blocks)
        if (hidden(block.bytes, block.pinned))
            mprotect(block.mapping, block.mapped_bytes, exposed ? PROT_READ | PROT_WRITE : PROT_NONE);
}

bool sim::charge(size_t bytes) {
    if (bytes > DEVICE_BYTES - device_bytes_used) return false;
    device_bytes_used += bytes;
    return true;
}

bool sim::fault_due(const char *kind) {
    static long chances;
    const char *fault = getenv("LOCKSTEP_SIM_FAULT");
    size_t length = strlen(kind);
    if (!fault || strncmp(fault, kind, length) != 0 || fault[length] != ':') return false;
    char *rest;
    long nth = strtol(fault + length + 1, &rest, 10);
    return ++chances == nth && (*rest != ':' || strtol(rest + 1, nullptr, 10) == device);
}

void sim::count(const char *what, int64_t amount) {
    if (counts.empty() && getenv("LOCKSTEP_SIM_COUNTS")) atexit(print_counts);
    counts[what] += amount;
}

void sim::refuse(const char *format, ...) {
    char message[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    fprintf(stderr, "simulator: gpu %d: %s\n", device, message);
    abort();
}

cudaError_t cudaMalloc(void **block, size_t bytes) { return allocate(block, bytes, false); }
cudaError_t cudaHostAlloc(void **block, size_t bytes, unsigned) { return allocate(block, bytes, true); }
cudaError_t cudaFree(void *block) { return release(block, false); }
cudaError_t cudaFreeHost(void *block) { return release(block, true); }

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    *available = DEVICE_BYTES - device_bytes_used;
    *total = DEVICE_BYTES;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = DEVICES;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int chosen) {
    if (chosen < 0 || chosen >= DEVICES) return cudaErrorInvalidDevice;
    device = chosen;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int chosen) {
    *properties = {};
    snprintf(properties->name, sizeof properties->name, "simulator (not a GPU)");
    properties->major = (int)sim::setting("LOCKSTEP_SIM_MAJOR", 9);
    properties->multiProcessorCount = sim::SMS;
    properties->totalGlobalMem = DEVICE_BYTES;
    return chosen >= 0 && chosen < DEVICES ? cudaSuccess : cudaErrorInvalidDevice;
}

const char *cudaGetErrorString(cudaError_t status) {
    switch (status) {
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    default: return "another error";
    }
}
