//! Run-time detection and selection of the SIMD instruction set.

use std::cell::Cell;
use std::sync::LazyLock;

use crate::environment::Environment;
use crate::threads::ScopeGuard;

/// A SIMD instruction set. [`includes`](Self::includes) orders them only partially.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SimdIsa {
    /// Plain Rust, which the compiler vectorizes for the target's baseline.
    Portable,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 F, DQ, BW and VL.
    Avx512,
    /// NEON, which every aarch64 CPU supports.
    Neon,
    /// WebAssembly SIMD, in a build with the target feature `simd128`.
    Simd128,
}

thread_local! {
    static ISA_OVERRIDE: Cell<Option<SimdIsa>> = const { Cell::new(None) };
}

static BEST_ISA: LazyLock<SimdIsa> =
    LazyLock::new(|| Environment::get().simd_isa.unwrap_or_else(detect_simd_isa));

/// Returns the widest ISA of the CPU, regardless of `TENSOR_SIMD`.
pub(crate) fn detect_simd_isa() -> SimdIsa {
    #[cfg(target_arch = "x86_64")]
    {
        use std::is_x86_feature_detected as has;
        if has!("avx2") && has!("fma") && has!("f16c") {
            let has_avx512 =
                has!("avx512f") && has!("avx512dq") && has!("avx512bw") && has!("avx512vl");
            return if has_avx512 { SimdIsa::Avx512 } else { SimdIsa::Avx2 };
        }
    }
    cfg_select! {
        target_arch = "aarch64" => SimdIsa::Neon,
        all(target_arch = "wasm32", target_feature = "simd128") => SimdIsa::Simd128,
        _ => SimdIsa::Portable,
    }
}

impl SimdIsa {
    /// Returns the ISA for kernels that this thread prepares, which the CPU always supports. Kernels
    /// read it once and pass it to their tasks.
    pub fn current() -> Self {
        ISA_OVERRIDE.get().filter(|simd_isa| simd_isa.is_available()).unwrap_or(*BEST_ISA)
    }

    /// Returns every ISA that is usable in this process.
    pub fn available() -> impl Iterator<Item = Self> {
        let all = [Self::Portable, Self::Avx2, Self::Avx512, Self::Neon, Self::Simd128];
        all.into_iter().filter(|simd_isa| simd_isa.is_available())
    }

    /// Returns whether a CPU that supports `self` also supports `other`.
    #[inline]
    pub fn includes(self, other: Self) -> bool {
        self == other || matches!((self, other), (_, Self::Portable) | (Self::Avx512, Self::Avx2))
    }

    #[inline]
    pub(super) fn is_available(self) -> bool {
        BEST_ISA.includes(self)
    }

    /// Runs `body` with this ISA selected for the current thread's kernels, if the CPU supports it.
    pub fn with_override<R>(self, body: impl FnOnce() -> R) -> R {
        let previous = ISA_OVERRIDE.replace(Some(self));
        let _restore = ScopeGuard(|| ISA_OVERRIDE.set(previous));
        body()
    }
}
