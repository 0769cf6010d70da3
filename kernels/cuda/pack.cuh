/* How a thread reads and writes memory: a pack of neighbouring elements at a time, in 16-byte accesses where the
 * address allows, with arithmetic in fp32. */
#pragma once
#include "kernels/cuda/launch.h"
#include "kernels/cuda/ptx.cuh"

namespace gpu {

struct bf16 {
    uint16_t bits;
};

/* The instance of a kernel for an element type, or for two. */
#define TYPED(kernel, type) ((type) == TYPE_BF16 ? kernel<bf16> : kernel<float>)
#define TYPED_TWICE(kernel, first, second)                                                                             \
    ((first) == TYPE_BF16 ? ((second) == TYPE_BF16 ? kernel<bf16, bf16> : kernel<bf16, float>)                         \
                          : ((second) == TYPE_BF16 ? kernel<float, bf16> : kernel<float, float>))

constexpr int PACK = 8;
constexpr int THREADS = 256;      /* in a block, unless a kernel has a reason for another number */
constexpr int MANY_BLOCKS = 1056; /* fills a large GPU. It is fixed, so that no sum's order depends on the device */
constexpr float LOG2_E = 1.44269504088896341f;

inline __device__ float exponential(float x) { return power_of_2(x * LOG2_E); }
inline __device__ float sigmoid(float x) { return __fdividef(1, 1 + exponential(-x)); }

/* bf16 stays packed until it is used, so that a thread can issue its next load without waiting for this one. */
template <typename T, int N = PACK> struct Pack;

template <int N> struct alignas(16) Pack<float, N> {
    float words[N];
    __device__ float operator[](int i) const { return words[i]; }
    __device__ float &operator[](int i) { return words[i]; }
    __device__ float element(int i) const { return words[i]; }
    __device__ void insert(int i, float element) { words[i] = element; }
    static __device__ Pack rounded(Pack values) { return values; }
};

template <int N> struct alignas(2 * N) Pack<bf16, N> {
    uint32_t words[N / 2];
    __device__ float operator[](int i) const {
        return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    }
    __device__ bf16 element(int i) const { return {(uint16_t)(words[i / 2] >> i % 2 * 16)}; }
    __device__ void insert(int i, bf16 element) { words[i / 2] |= (uint32_t)element.bits << i % 2 * 16; }
    static __device__ Pack rounded(Pack values) { return values; }
    static __device__ Pack rounded(Pack<float, N> values) {
        Pack pack;
        UNROLL for (int i = 0; i < N / 2; i++) pack.words[i] = round_pair(values[2 * i], values[2 * i + 1]);
        return pack;
    }
};

using Floats = Pack<float>;

template <typename T, int N> __device__ void operator+=(Pack<float, N> &total, Pack<T, N> more) {
    Pack<float, N> sum = total; /* whole, in case it lies in memory */
    UNROLL for (int i = 0; i < N; i++) sum[i] += more[i];
    total = sum;
}

/* Elements index .. index + N - 1 of an array of T. Those from `count` on are not read, and are zero. */
template <typename T, int N = PACK> __device__ Pack<T, N> load(const void *array, int64_t index, int count) {
    const T *from = (const T *)array + index;
    if (count >= N && (uintptr_t)from % alignof(Pack<T, N>) == 0) return *(const Pack<T, N> *)from;
    Pack<T, N> pack = {};
    UNROLL for (int i = 0; i < N; i++) {
        if (i < count) pack.insert(i, from[i]);
    }
    return pack;
}

template <typename T, typename From, int N>
__device__ void store(void *array, int64_t index, int count, Pack<From, N> values) {
    T *to = (T *)array + index;
    Pack<T, N> pack = Pack<T, N>::rounded(values);
    if (count >= N && (uintptr_t)to % alignof(Pack<T, N>) == 0) {
        uint32_t words[sizeof pack / 4];
        memcpy(words, &pack, sizeof pack);
        if constexpr (sizeof pack < 16) *(Pack<T, N> *)to = pack;
        UNROLL for (int i = 0; i < (int)sizeof pack / 16; i++) store_chunk((uint4 *)to + i, words + 4 * i);
        return;
    }
    UNROLL for (int i = 0; i < N; i++) {
        if (i < count) to[i] = pack.element(i);
    }
}

template <typename T> __device__ float load_one(const void *array, int64_t index) {
    return load<T>(array, index, 1)[0];
}
template <typename T> __device__ void store_one(void *array, int64_t index, float value) {
    store<T>(array, index, 1, Floats{{value}});
}

inline __device__ int64_t thread_in_grid() { return (int64_t)blockIdx.x * blockDim.x + threadIdx.x; }
inline __device__ int lane_in_warp() { return threadIdx.x % WARP; }
inline __device__ int warp_in_block() { return threadIdx.x / WARP; }
inline __device__ int at_most(int64_t count, int limit) { return count < limit ? (int)count : limit; }

inline Grid thread_each(int64_t count) { return {dim3(ceil_div(count, THREADS)), THREADS}; }

/* A thread's pack of a (rows, width) array. Its count is 0 past the last row. */
struct Spot {
    int64_t row, column, index;
    int count;
};

inline Grid pack_each(int64_t rows, int64_t width) { return thread_each(rows * ceil_div(width, PACK)); }

inline __device__ Spot own_pack(int64_t rows, int64_t width) {
    uint64_t packs = (width + PACK - 1) / PACK;
    int64_t row = thread_in_grid() / packs, column = (thread_in_grid() - row * packs) * PACK;
    return {row, column, row * width + column, row < rows ? at_most(width - column, PACK) : 0};
}

/* Routes by value, for a kernel's arguments. With none, every pointer in it is NULL. */
inline Routes routes_or_none(const Routes *routes) { return routes ? *routes : Routes{}; }

/* False for a row of the window that holds no pair. */
inline __device__ bool row_in_use(const Routes &routes, int64_t row) {
    return !routes.offsets || routes.first + row < routes.offsets[routes.experts];
}

inline __device__ int pair_in(const Routes &routes, int64_t row) { return routes.pair_at[routes.first + row]; }

} // namespace gpu
