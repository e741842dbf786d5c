// Lets g++ compile CUDA C for the CPU. Like NVRTC it has no standard headers, which also keeps it quick.
#pragma once

#include "launch.h"

#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static
#define memcpy __builtin_memcpy
#define __syncthreads() emulator::barrier(__LINE__)

namespace emulator {

template <auto Function, unsigned... Indices, class... Parameters>
Kernel describe(void (*)(Parameters...)) {
    if constexpr (sizeof...(Indices) < sizeof...(Parameters)) {
        return describe<Function, __integer_pack(unsigned{sizeof...(Parameters)})...>(Function);
    } else {
        static constexpr unsigned long bytes[] = {sizeof(Parameters)..., 0};
        return {bytes, [](void* const* arguments) { Function(*static_cast<Parameters*>(arguments[Indices])...); }};
    }
}

// Synchronizes the warp, and returns the `value` of each lane. A lane can be only one call ahead of
// another, so two buffers suffice.
template <class T> const T* gather_warp(const T& value) {
    static T values[2][1024];
    static bool parities[1024];
    T* const buffer = values[parities[threadIdx.x] ^= true];
    buffer[threadIdx.x] = value;
    shuffle(~0u, 0, 0);
    return buffer + threadIdx.x / 32 * 32;
}

struct PendingCopy {
    void* destination;
    const void* source;
    int bytes, group;
};
struct CopyQueue {
    PendingCopy copies[128];
    int copy_count, group_count;
};
inline CopyQueue copy_queues[256];

// Emulates `cp.async`. It writes NaN at once and the data at the wait, which exposes missing synchronization.
inline void copy_async(void* destination, const void* source, int bytes, bool is_valid) {
    CopyQueue& queue = copy_queues[threadIdx.x];
    if (!is_valid) source = nullptr;
    const auto address_bits = reinterpret_cast<unsigned long>(source) | reinterpret_cast<unsigned long>(destination);
    if (address_bits % bytes != 0 || queue.copy_count == 128) __builtin_trap();
    __builtin_memset(destination, 0xff, bytes);
    queue.copies[queue.copy_count++] = {destination, source, bytes, queue.group_count};
}

inline void commit_copies() { ++copy_queues[threadIdx.x].group_count; }

inline void wait_for_copies(int pending_group_count) {
    CopyQueue& queue = copy_queues[threadIdx.x];
    int pending_count = 0;
    for (int i = 0; i < queue.copy_count; ++i) {
        const PendingCopy copy = queue.copies[i];
        if (copy.group >= queue.group_count - pending_group_count) queue.copies[pending_count++] = copy;
        else if (copy.source) __builtin_memcpy(copy.destination, copy.source, copy.bytes);
        else __builtin_memset(copy.destination, 0, copy.bytes);
    }
    queue.copy_count = pending_count;
}

// Emulates `mma.m16n8k8` for TF32. `operands.at` has four elements of A, two of B and four of C.
template <class Sums, class Operands> Sums multiply_tf32_fragments(const Operands& operands) {
    const Operands* lanes = gather_warp(operands);
    const auto to_tf32 = [](float x) -> double { return __builtin_bit_cast(float, __builtin_bit_cast(unsigned, x) >> 13 << 13); };
    Sums sums;
    for (int index = 0; index < 4; ++index) {
        const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + index % 2;
        double sum = operands.at[6 + index];
        for (int k = 0; k < 8; ++k)
            sum += to_tf32(lanes[row * 4 + k % 4].at[index / 2 + k / 4 * 2]) * to_tf32(lanes[column * 4 + k % 4].at[4 + k / 4]);
        sums.at[index] = sum;
    }
    return sums;
}

}  // namespace emulator

template <class T> T __shfl_xor_sync(unsigned mask, T x, int bits) {
    unsigned long long word = 0;
    __builtin_memcpy(&word, &x, sizeof x);
    word = emulator::shuffle(mask, word, bits);
    __builtin_memcpy(&x, &word, sizeof x);
    return x;
}

// Threads yield only at barriers and shuffles, so this is atomic.
inline unsigned long long atomicCAS(unsigned long long* address, unsigned long long expected, unsigned long long value) {
    const unsigned long long old = *address;
    return *address = old == expected ? value : old, old;
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }

// Each function has an f32 and an f64 overload.
#define MATH(name) \
    template <class... Rest> float name(float x, Rest... rest) { return __builtin_##name##f(x, rest...); } \
    template <class... Rest> double name(double x, Rest... rest) { return __builtin_##name(x, rest...); }
MATH(fabs) MATH(ceil) MATH(floor) MATH(rint) MATH(sqrt) MATH(cbrt) MATH(copysign) MATH(fmod) MATH(fma) MATH(pow)
MATH(exp) MATH(expm1) MATH(log) MATH(log2) MATH(log10) MATH(log1p) MATH(erf) MATH(erfc)
MATH(sin) MATH(cos) MATH(tan) MATH(asin) MATH(acos) MATH(atan) MATH(atan2) MATH(hypot) MATH(lgamma)
MATH(sinh) MATH(cosh) MATH(tanh) MATH(asinh) MATH(acosh) MATH(atanh)
#undef MATH
