// Loads, stores and rounds the floating-point elements of the emulated libraries.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

namespace emulator {

// The values of cudaDataType_t.
enum Type { F32 = 0, F64 = 1, F16 = 2, Bf16 = 14 };

inline float round_mantissa(float x, int dropped_bits) {
    const uint32_t bits = std::bit_cast<uint32_t>(x), unit = 1u << dropped_bits;
    return x != x ? x : std::bit_cast<float>((bits + unit / 2 - 1 + (bits / unit & 1)) & -unit);
}

// The libraries may pass f32 operands to tensor cores unrounded, as cuBLASLt does on an H100.
inline float truncate_to_tf32(float x) { return x != x ? x : std::bit_cast<float>(std::bit_cast<uint32_t>(x) >> 13 << 13); }

inline size_t get_element_bytes(int type) { return type == F64 ? 8 : type == F32 ? 4 : 2; }

inline double load_element(int type, const void* data, size_t i) {
    if (type == Bf16) return std::bit_cast<float>(uint32_t{static_cast<const uint16_t*>(data)[i]} << 16);
    if (type == F16) return static_cast<const _Float16*>(data)[i];
    return type == F64 ? static_cast<const double*>(data)[i] : static_cast<const float*>(data)[i];
}

inline void store_element(int type, void* data, size_t i, double x) {
    if (type == Bf16) static_cast<uint16_t*>(data)[i] = std::bit_cast<uint32_t>(round_mantissa(x, 16)) >> 16;
    if (type == F16) static_cast<_Float16*>(data)[i] = x;
    if (type == F32) static_cast<float*>(data)[i] = x;
    if (type == F64) static_cast<double*>(data)[i] = x;
}

}  // namespace emulator
