// One function for each PTX instruction of the tensor-core kernels. The emulator's `ptx.h` has the
// same functions. Shared memory is addressed by byte offsets into the block's dynamic shared memory.
// `IsBf16` selects bf16 or f16 elements, which are packed in pairs with the first in the low half.

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#ifndef __CUDACC__
#include "ptx.h"
#else

// The swizzle of wgmma repeats every 1,024 bytes.
extern __shared__ __align__(1024) char shared_memory[];

DEVICE u32 get_shared_address(u32 offset) { return u32(__cvta_generic_to_shared(shared_memory)) + offset; }
template <class T> DEVICE T& get_shared(u32 offset) { return *reinterpret_cast<T*>(shared_memory + offset); }

DEVICE void synchronize_warp() { __syncwarp(); }
DEVICE u32 broadcast_first_lane(u32 x) { return __shfl_sync(~0u, x, 0); }
DEVICE bool is_true_in_any_lane(bool condition) { return __any_sync(~0u, condition); }

// Rounds to nearest even.
template <bool IsBf16> DEVICE u32 pack_pair(float low, float high) {
    u32 pair;
    if constexpr (IsBf16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <bool IsBf16> DEVICE float widen_element(u16 bits) {
    float x = __uint_as_float(u32(bits) << 16);
    if constexpr (!IsBf16) asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

// 2^x within 2 ulp. Subnormal results are flushed to 0.
DEVICE float approximate_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// 1 / x within 1 ulp.
DEVICE float approximate_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// C[16, 8] += A[16, 16] B[16, 8]. With g = lane / 4 and t = lane % 4 * 2, a lane holds:
//   a[i] = A[g + i % 2 * 8][t + i / 2 * 8 + {0, 1}]
//   b<i> = B[t + i * 8 + {0, 1}][g]
//   c[i] = C[g + i / 2 * 8][t + i % 2]
template <bool IsBf16> DEVICE void multiply_accumulate(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(types)                                                                     \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 "                \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"     \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (IsBf16) MMA("bf16.bf16");
    else MMA("f16.f16");
}

// Loads four 8 x 8 matrices M0..M3. Lane 8 i + r passes the `row_offset` of row r of Mi, and a lane
// receives fragment[i] = Mi[g][t + {0, 1}], or Mi[t + {0, 1}][g] if `IsTransposed`.
template <bool IsTransposed> DEVICE void load_matrices(u32 (&fragment)[4], u32 row_offset) {
#define LDMATRIX(modifier)                                                                      \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])   \
                 : "r"(get_shared_address(row_offset))                                          \
                 : "memory")
    if constexpr (IsTransposed) LDMATRIX(".trans");
    else LDMATRIX("");
}

// Starts an aligned 16-byte copy. Unless `is_valid`, it writes zeros and does not read `source`.
DEVICE void copy_async(u32 offset, const void* source, bool is_valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(get_shared_address(offset)), "l"(source), "r"(is_valid ? 16 : 0)
                 : "memory");
}

// Makes a group, possibly empty, of this thread's uncommitted copies.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest `PendingCount` groups. Other threads need a barrier too.
template <int PendingCount> DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PendingCount) : "memory");
}

// The rest needs sm_90a. A warpgroup is four consecutive warps, which call these together.

// Orders this thread's writes to shared memory before reads by wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Orders register accesses before wgmma.
DEVICE void fence_warpgroup() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_warpgroup() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PendingCount> DEVICE void wait_for_warpgroup() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PendingCount) : "memory");
}

// Keeps the compiler from moving accesses to `x` across the neighboring instructions.
DEVICE void pin_register(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin_register(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

#define FRAGMENT(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define WGMMA(types, operands, ...)                                                                        \
    asm volatile("{ .reg .pred accumulates; setp.ne.b32 accumulates, %32, 0;"                              \
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32." types                                       \
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
                 "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " operands "; }"       \
                 : FRAGMENT(0), FRAGMENT(1), FRAGMENT(2), FRAGMENT(3), FRAGMENT(4), FRAGMENT(5),           \
                   FRAGMENT(6), FRAGMENT(7)                                                                \
                 : "r"(u32(accumulates)), __VA_ARGS__)

// Starts C[64, 64] = A[64, 16] B[16, 64], plus C if it `accumulates`. Each warp holds 16 rows of A and
// of C, as for `multiply_accumulate`, with 8 columns in each c[n]. `b` is a matrix descriptor whose
// rows in memory are the columns of B, or its rows if `IsTransposed`.
template <bool IsBf16, bool IsTransposed>
DEVICE void start_warpgroup_multiply(float (*c)[4], const u32 (&a)[4], u64 b, bool accumulates) {
#define WGMMA_FROM_REGISTERS(types)                                                                           \
    WGMMA(types, "{%33, %34, %35, %36}, %37, accumulates, 1, 1, %38", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), \
          "l"(b), "n"(int(IsTransposed)))
    if constexpr (IsBf16) WGMMA_FROM_REGISTERS("bf16.bf16");
    else WGMMA_FROM_REGISTERS("f16.f16");
}

// The same, with A in shared memory too.
template <bool IsBf16> DEVICE void start_warpgroup_multiply(float (*c)[4], u64 a, u64 b, bool accumulates) {
    if constexpr (IsBf16) WGMMA("bf16.bf16", "%33, %34, accumulates, 1, 1, 0, 0", "l"(a), "l"(b));
    else WGMMA("f16.f16", "%33, %34, accumulates, 1, 1, 0, 0", "l"(a), "l"(b));
}

#endif
