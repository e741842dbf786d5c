// The types and helpers of rendered kernels. NVRTC provides no headers.

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct c64 { f32 re, im; };
struct c128 { f64 re, im; };

// Once a check has failed, no kernel writes to a parameter.
struct Status {
    u64 failed_check;
    i64 value;
};

// A vector is moved as whole words, so that it takes one instruction and few registers.
template <int Bytes> struct alignas(Bytes) Words { u32 at[Bytes / 4]; };
template <> struct Words<2> { u16 at[1]; };
template <class T, int Width> struct Vector { T at[Width]; };

template <class To, class From> __forceinline__ To bit_cast(From x) {
    To result;
    memcpy(&result, &x, sizeof x);
    return result;
}

template <int Width, class T> __forceinline__ Vector<T, Width> load(const T* address, bool predicate) {
    using Raw = Words<Width * sizeof(T)>;
    Raw words{};
    if (predicate) words = *reinterpret_cast<const Raw*>(address);
    return bit_cast<Vector<T, Width>>(words);
}

template <int Width, class T> __forceinline__ void store(T* address, Vector<T, Width> vector) {
    using Raw = Words<Width * sizeof(T)>;
    *reinterpret_cast<Raw*>(address) = bit_cast<Raw>(vector);
}

__forceinline__ f32 upcast(bf16 x) { return bit_cast<f32>(u32(x.bits) << 16); }

#if __CUDA_ARCH__ >= 800
__forceinline__ bf16 round_to_bf16(f32 x) {
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return {bits};
}
#else
__forceinline__ bf16 round_to_bf16(f32 x) {
    const u32 bits = bit_cast<u32>(x);
    return {u16(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
#endif

#ifdef __CUDA_ARCH__
__forceinline__ f32 upcast(f16 x) {
    f32 result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
    return result;
}

__forceinline__ f16 round_to_f16(f32 x) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return {bits};
}

__forceinline__ f32 approximate_exp(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.442695041f));
    return x;
}

__forceinline__ f32 approximate_recip(f32 x) {
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
    return x;
}

__forceinline__ Vector<f32, 4> multiply_tf32_fragments(Vector<f32, 10> operands) {
    const auto bits = [&](int index) { return __float_as_uint(operands.at[index]); };
    Vector<f32, 4> sums;
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"
        : "=f"(sums.at[0]), "=f"(sums.at[1]), "=f"(sums.at[2]), "=f"(sums.at[3])
        : "r"(bits(0)), "r"(bits(1)), "r"(bits(2)), "r"(bits(3)), "r"(bits(4)), "r"(bits(5)),
          "f"(operands.at[6]), "f"(operands.at[7]), "f"(operands.at[8]), "f"(operands.at[9]));
    return sums;
}

template <int Width, class T> __forceinline__ void copy_async(T* destination, const T* source, bool predicate) {
    constexpr int bytes = Width * sizeof(T);
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :
                 : "r"(u32(__cvta_generic_to_shared(destination))), "l"(source), "n"(bytes), "r"(predicate ? bytes : 0)
                 : "memory");
}

template <int PendingCount> __forceinline__ void commit_and_wait_for_copies() {
    asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(PendingCount) : "memory");
}
#else
template <int Width, class T> void copy_async(T* destination, const T* source, bool predicate) {
    emulator::copy_async(destination, source, Width * sizeof(T), predicate);
}
template <int PendingCount> void commit_and_wait_for_copies() {
    emulator::commit_copies();
    emulator::wait_for_copies(PendingCount);
}
__forceinline__ f32 approximate_exp(f32 x) { return x < -87.33f ? 0 : exp(x); }
__forceinline__ f32 approximate_recip(f32 x) { return 1 / x; }
__forceinline__ Vector<f32, 4> multiply_tf32_fragments(Vector<f32, 10> operands) {
    return emulator::multiply_tf32_fragments<Vector<f32, 4>>(operands);
}
__forceinline__ f32 upcast(f16 x) { return bit_cast<_Float16>(x); }
__forceinline__ f16 round_to_f16(f32 x) { return bit_cast<f16>(_Float16(x)); }
#endif

// A kernel may start before its predecessors end. It calls this before its first memory access, which
// also lets its successors start.
__forceinline__ void wait_for_predecessors() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
