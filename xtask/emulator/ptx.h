// Emulates the functions of the attention kernels' `ptx.cu`, after the PTX ISA manual. That file
// documents them, and includes this one. An invalid access traps.
#pragma once

#define __device__

namespace emulator {

// The most that a block can have on compute capability 9.0.
alignas(1024) inline char shared_memory[227 << 10];

inline char* get_shared_pointer(u32 offset, u32 bytes) {
    if (offset % (bytes & -bytes) != 0 || u64(offset) + bytes > dynamic_shared_bytes) __builtin_trap();
    return shared_memory + offset;
}

}  // namespace emulator

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define logf __builtin_logf

inline u32 get_shared_address(u32 offset) { return offset; }
template <class T> T& get_shared(u32 offset) { return *reinterpret_cast<T*>(emulator::get_shared_pointer(offset, sizeof(T))); }

inline void synchronize_warp() { emulator::shuffle(~0u, 0, 0); }
inline u32 broadcast_first_lane(u32 x) { return emulator::gather_warp(x)[0]; }
inline bool is_true_in_any_lane(bool condition) {
    const bool* conditions = emulator::gather_warp(condition);
    for (int lane = 0; lane < 32; ++lane) condition |= conditions[lane];
    return condition;
}

template <bool IsBf16> float widen_element(u16 bits) {
    if (IsBf16) return __uint_as_float(u32(bits) << 16);
    const u32 sign = u32(bits & 0x8000) << 16, magnitude = u32(bits & 0x7fff) << 13;
    return (bits & 0x7c00) == 0x7c00 ? __uint_as_float(sign | magnitude | 0x7f800000) : __uint_as_float(sign | magnitude) * 0x1p112f;
}

template <bool IsBf16> u32 pack_pair(float low, float high) {
    const auto round_element = [](float x) -> u32 {
        const u32 bits = __float_as_uint(x), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
        if (x != x) return 0x7fff;
        if (IsBf16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        if (fabs(x) < 0x1p-14f) return sign | u32(rint(fabs(x) * 0x1p24f));
        return sign | min((magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13, 0x7c00);
    };
    return round_element(low) | round_element(high) << 16;
}

inline float approximate_exp2(float x) { return x < -126.0f ? 0.0f : __builtin_exp2f(x); }
inline float approximate_reciprocal(float x) { return 1 / x; }

namespace emulator {

// A lane's two rows of a 16 x 16 left operand.
template <bool IsBf16> struct LeftRows {
    float rows[2][16];

    LeftRows(auto get_bits) {
        for (int i = 0; i < 32; ++i) rows[i / 16][i % 16] = widen_element<IsBf16>(get_bits(threadIdx.x % 32 / 4 + i / 16 * 8, i % 16));
    }

    // Adds the products with 8 columns, whose elements are get_bits(k, column), to the fragment `c`.
    void accumulate(float (&c)[4], auto get_bits) const {
        for (int i = 0; i < 2; ++i) {
            for (int k = 0; k < 16; ++k) {
                const float b = widen_element<IsBf16>(get_bits(k, threadIdx.x % 4 * 2 + i));
                c[i] += rows[0][k] * b, c[2 + i] += rows[1][k] * b;
            }
        }
    }
};

struct Fragments {
    u32 a[4], b[2];
};

template <bool IsBf16> LeftRows<IsBf16> unpack_left_rows(const Fragments* lanes) {
    return {[&](int row, int k) -> u16 { return lanes[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2] >> k % 2 * 16; }};
}

// Reads element `column` of `row` of the matrix that a wgmma `descriptor` with 128-byte swizzle describes.
inline u16 read_matrix_element(u64 descriptor, u32 row, u32 column) {
    if (descriptor >> 62 != 1) __builtin_trap();
    const u32 start = (descriptor & 0x3fff) * 16, group_stride = (descriptor >> 32 & 0x3fff) * 16;
    const u32 address = start + row / 8 * group_stride + row % 8 * 128 + column * 2;
    return get_shared<u16>(address ^ (address >> 7 & 7) << 4);
}

template <bool IsBf16, bool IsTransposed> void multiply_matrix(float (*c)[4], const LeftRows<IsBf16>& a, u64 b, bool accumulates) {
    for (int n = 0; n < 8; ++n) {
        if (!accumulates) c[n][0] = c[n][1] = c[n][2] = c[n][3] = 0;
        a.accumulate(c[n], [&](int k, int column) {
            return IsTransposed ? read_matrix_element(b, k, 8 * n + column) : read_matrix_element(b, 8 * n + column, k);
        });
    }
}

}  // namespace emulator

template <bool IsBf16> void multiply_accumulate(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const auto* lanes = emulator::gather_warp(emulator::Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}});
    emulator::unpack_left_rows<IsBf16>(lanes).accumulate(
        c, [&](int k, int column) -> u16 { return lanes[column * 4 + k % 8 / 2].b[k / 8] >> k % 2 * 16; });
}

template <bool IsTransposed> void load_matrices(u32 (&fragment)[4], u32 row_offset) {
    const u32* offsets = emulator::gather_warp(row_offset);
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4 * 2;
    for (int i = 0; i < 4; ++i) {
        const auto read = [&](int row, int column) -> u32 { return get_shared<u16[8]>(offsets[8 * i + row])[column]; };
        fragment[i] = IsTransposed ? read(t, g) | read(t + 1, g) << 16 : read(g, t) | read(g, t + 1) << 16;
    }
}

inline void copy_async(u32 offset, const void* source, bool is_valid) {
    emulator::copy_async(emulator::get_shared_pointer(offset, 16), source, 16, is_valid);
}
inline void commit_copies() { emulator::commit_copies(); }
template <int PendingCount> void wait_for_copies() { emulator::wait_for_copies(PendingCount); }

// wgmma completes at once here, so its fences and waits are not checked.
inline void fence_async_proxy() {}
inline void fence_warpgroup() {}
inline void commit_warpgroup() {}
template <int> void wait_for_warpgroup() {}
void pin_register(auto&) {}

template <bool IsBf16, bool IsTransposed> void start_warpgroup_multiply(float (*c)[4], const u32 (&a)[4], u64 b, bool accumulates) {
    const auto* lanes = emulator::gather_warp(emulator::Fragments{{a[0], a[1], a[2], a[3]}, {}});
    emulator::multiply_matrix<IsBf16, IsTransposed>(c, emulator::unpack_left_rows<IsBf16>(lanes), b, accumulates);
}

template <bool IsBf16> void start_warpgroup_multiply(float (*c)[4], u64 a, u64 b, bool accumulates) {
    const auto get_bits = [&](int row, int k) { return emulator::read_matrix_element(a, threadIdx.x % 128 / 32 * 16 + row, k); };
    emulator::multiply_matrix<IsBf16, false>(c, {get_bits}, b, accumulates);
}
