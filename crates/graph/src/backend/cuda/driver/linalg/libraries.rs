//! The handles of cuBLAS and cuSOLVER, and their f64 routines on column-major matrices.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::{Mutex, PoisonError};

use cudarc::cusolver::sys::{
    cublasDiagType_t as Diagonal, cublasFillMode_t as FillMode, cublasOperation_t as Operation,
    cublasSideMode_t as Side, cusolverEigMode_t as EigenMode,
};
use cudarc::driver::sys::CUstream;

use crate::Result;
use crate::backend::cuda::driver::library::declare_library;
use crate::backend::cuda::driver::{Address, Gpu, PerGpu, Stream, ensure_or_device_error};

/// Each release adds status codes, so they are not an enum.
type Status = c_int;
type RawHandle = *mut c_void;
type Int = c_int;

/// The size that NVIDIA recommends for Hopper GPUs, and the largest.
pub(super) const CUBLAS_WORKSPACE_BYTES: usize = 32 << 20;

declare_library!(Cublas("cublas") -> Status {
    cublasCreate_v2(*mut RawHandle);
    cublasSetStream_v2(RawHandle, CUstream);
    cublasSetWorkspace_v2(RawHandle, Address, usize);
    cublasDgetrfBatched(RawHandle, Int, Address, Int, Address, Address, Int);
    cublasDtrsm_v2(
        RawHandle, Side, FillMode, Operation, Diagonal, Int, Int, *const f64, Address, Int, Address, Int,
    );
    cublasDtrsmBatched(
        RawHandle, Side, FillMode, Operation, Diagonal, Int, Int, *const f64, Address, Int, Address, Int,
        Int,
    );
});

declare_library!(Cusolver("cusolver") -> Status {
    cusolverDnCreate(*mut RawHandle);
    cusolverDnSetStream(RawHandle, CUstream);
    cusolverDnDpotrfBatched(RawHandle, FillMode, Int, Address, Int, Address, Int);
    cusolverDnDpotrf_bufferSize(RawHandle, FillMode, Int, Address, Int, *mut Int);
    cusolverDnDpotrf(RawHandle, FillMode, Int, Address, Int, Address, Int, Address);
    cusolverDnDgetrf_bufferSize(RawHandle, Int, Int, Address, Int, *mut Int);
    cusolverDnDgetrf(RawHandle, Int, Int, Address, Int, Address, Address, Address);
    cusolverDnDgeqrf_bufferSize(RawHandle, Int, Int, Address, Int, *mut Int);
    cusolverDnDgeqrf(RawHandle, Int, Int, Address, Int, Address, Address, Int, Address);
    cusolverDnDorgqr_bufferSize(RawHandle, Int, Int, Int, Address, Int, Address, *mut Int);
    cusolverDnDorgqr(RawHandle, Int, Int, Int, Address, Int, Address, Address, Int, Address);
    cusolverDnDsyevd_bufferSize(RawHandle, EigenMode, FillMode, Int, Address, Int, Address, *mut Int);
    cusolverDnDsyevd(RawHandle, EigenMode, FillMode, Int, Address, Int, Address, Address, Int, Address);
    cusolverDnDgesvd_bufferSize(RawHandle, Int, Int, *mut Int);
    cusolverDnDgesvd(
        RawHandle, c_char, c_char, Int, Int, Address, Int, Address, Address, Int, Address, Int, Address,
        Int, Address, Address,
    );
});

/// The one handle of a library for a GPU.
#[derive(Debug)]
pub(super) struct Handle<Library: 'static> {
    library: &'static Library,
    /// A handle stores the stream and the workspace of its next call.
    raw: Mutex<RawHandle>,
}

// SAFETY: any thread may use the handle while it holds the lock.
unsafe impl<Library: Sync> Send for Handle<Library> {}
// SAFETY: any thread may use the handle while it holds the lock.
unsafe impl<Library: Sync> Sync for Handle<Library> {}

/// A routine of cuBLAS. In a batch, the address of a matrix is that of a list of addresses.
pub(super) enum BlasRoutine {
    BatchedLu {
        size: usize,
        a: Address,
        swaps: Address,
        info: Address,
        batch_len: usize,
    },
    /// Overwrites the row-major `b` with the solution for a triangle of the row-major `a`.
    SolveTriangular {
        triangle: Triangle,
        size: usize,
        rhs_columns: usize,
        a: Address,
        b: Address,
        batch_len: Option<usize>,
    },
}

#[derive(Clone, Copy, Default)]
pub(super) struct Triangle {
    pub(super) is_lower: bool,
    pub(super) has_unit_diagonal: bool,
    pub(super) is_transposed: bool,
}

impl Handle<Cublas> {
    /// Returns the handle of `gpu`, whose context must be current.
    pub(super) fn get_or_create(gpu: &Gpu) -> Result<&'static Self> {
        static HANDLES: PerGpu<Handle<Cublas>> = PerGpu::new();
        HANDLES.get_or_create(gpu.index, || {
            let library = Cublas::get_or_load(gpu.properties.driver_version)?;
            let mut raw = ptr::null_mut();
            // SAFETY: the call writes one handle.
            check_status("cuBLAS", unsafe { (library.cublasCreate_v2)(&mut raw) })?;
            Ok(Self { library, raw: Mutex::new(raw) })
        })
    }

    /// # Safety
    /// The addresses in `routine` must be valid, and `workspace` have [`CUBLAS_WORKSPACE_BYTES`].
    #[rustfmt::skip]
    pub(super) unsafe fn launch(&self, stream: &Stream, routine: BlasRoutine, workspace: Address) -> Result<()> {
        let (library, guard) = (self.library, self.raw.lock().unwrap_or_else(PoisonError::into_inner));
        let (raw, check) = (*guard, |status| check_status("cuBLAS", status));
        // SAFETY: the caller guarantees valid addresses, and the lock is held.
        unsafe {
            check((library.cublasSetStream_v2)(raw, stream.1))?;
            check((library.cublasSetWorkspace_v2)(raw, workspace, CUBLAS_WORKSPACE_BYTES))?;
            check(match routine {
                BlasRoutine::BatchedLu { size, a, swaps, info, batch_len } => {
                    let n = size as Int;
                    (library.cublasDgetrfBatched)(raw, n, a, n, swaps, info, batch_len as Int)
                }
                BlasRoutine::SolveTriangular { triangle, size, rhs_columns, a, b, batch_len } => {
                    // cuBLAS is column-major, so it solves `xᵀ aᵀ = bᵀ`.
                    let (side, fill, operation, diagonal) = triangle.describe_transposed_problem();
                    let (m, n) = (rhs_columns as Int, size as Int);
                    match batch_len {
                        None => (library.cublasDtrsm_v2)(
                            raw, side, fill, operation, diagonal, m, n, &1.0, a, n, b, m,
                        ),
                        Some(len) => (library.cublasDtrsmBatched)(
                            raw, side, fill, operation, diagonal, m, n, &1.0, a, n, b, m, len as Int,
                        ),
                    }
                }
            })
        }
    }
}

impl Triangle {
    fn describe_transposed_problem(self) -> (Side, FillMode, Operation, Diagonal) {
        use {Diagonal::*, FillMode::*, Operation::*};
        (
            Side::CUBLAS_SIDE_RIGHT,
            if self.is_lower { CUBLAS_FILL_MODE_UPPER } else { CUBLAS_FILL_MODE_LOWER },
            if self.is_transposed { CUBLAS_OP_T } else { CUBLAS_OP_N },
            if self.has_unit_diagonal { CUBLAS_DIAG_UNIT } else { CUBLAS_DIAG_NON_UNIT },
        )
    }
}

/// A routine of cuSOLVER. It overwrites its matrix as in LAPACK.
#[derive(Clone, Copy, Debug)]
pub(super) enum SolverRoutine {
    /// The address of the matrix is that of a list of addresses.
    BatchedCholesky {
        batch_len: usize,
    },
    Cholesky,
    Lu {
        swaps: Address,
    },
    Qr {
        scales: Address,
    },
    /// Multiplies the Householder reflectors that `Qr` has stored.
    GenerateQ {
        scales: Address,
    },
    Eigh {
        values: Address,
    },
    Svd {
        values: Address,
        u: Address,
        vt: Address,
    },
}

/// The operands that all of cuSOLVER's routines have. `rows` is at least `columns`.
pub(super) struct SolverOperands {
    pub(super) matrix: Address,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) info: Address,
    pub(super) workspace: Address,
    pub(super) workspace_bytes: usize,
}

impl Handle<Cusolver> {
    /// Returns the handle of `gpu`, whose context must be current.
    pub(super) fn get_or_create(gpu: &Gpu) -> Result<&'static Self> {
        static HANDLES: PerGpu<Handle<Cusolver>> = PerGpu::new();
        HANDLES.get_or_create(gpu.index, || {
            let library = Cusolver::get_or_load(gpu.properties.driver_version)?;
            let mut raw = ptr::null_mut();
            // SAFETY: the call writes one handle.
            check_status("cuSOLVER", unsafe { (library.cusolverDnCreate)(&mut raw) })?;
            Ok(Self { library, raw: Mutex::new(raw) })
        })
    }

    /// # Safety
    /// The addresses in `routine` and `operands` must be valid.
    #[rustfmt::skip]
    pub(super) unsafe fn launch(&self, stream: &Stream, routine: SolverRoutine, operands: &SolverOperands) -> Result<()> {
        use SolverRoutine::*;
        let (library, guard) = (self.library, self.raw.lock().unwrap_or_else(PoisonError::into_inner));
        let (raw, check) = (*guard, |status| check_status("cuSOLVER", status));
        let &SolverOperands { matrix: a, info, workspace, .. } = operands;
        let (m, n, mut len) = (operands.rows as Int, operands.columns as Int, 0);
        let (lower, vectors) = (FillMode::CUBLAS_FILL_MODE_LOWER, EigenMode::CUSOLVER_EIG_MODE_VECTOR);
        const THIN: c_char = b'S' as c_char;
        // SAFETY: the caller guarantees valid addresses, the lock is held, and the workspace's size
        // is checked.
        unsafe {
            check((library.cusolverDnSetStream)(raw, stream.1))?;
            check(match routine {
                BatchedCholesky { .. } => 0,
                Cholesky => (library.cusolverDnDpotrf_bufferSize)(raw, lower, n, a, m, &mut len),
                Lu { .. } => (library.cusolverDnDgetrf_bufferSize)(raw, m, n, a, m, &mut len),
                Qr { .. } => (library.cusolverDnDgeqrf_bufferSize)(raw, m, n, a, m, &mut len),
                GenerateQ { scales } => (library.cusolverDnDorgqr_bufferSize)(raw, m, n, n, a, m, scales, &mut len),
                Eigh { values } => (library.cusolverDnDsyevd_bufferSize)(raw, vectors, lower, n, a, m, values, &mut len),
                Svd { .. } => (library.cusolverDnDgesvd_bufferSize)(raw, m, n, &mut len),
            })?;
            ensure_or_device_error(len as usize <= operands.workspace_bytes / size_of::<f64>(), || {
                format!("cuSOLVER needs an unexpected workspace of {len} elements for a {m} x {n} matrix")
            })?;
            check(match routine {
                BatchedCholesky { batch_len } => (library.cusolverDnDpotrfBatched)(raw, lower, n, a, m, info, batch_len as Int),
                Cholesky => (library.cusolverDnDpotrf)(raw, lower, n, a, m, workspace, len, info),
                Lu { swaps } => (library.cusolverDnDgetrf)(raw, m, n, a, m, workspace, swaps, info),
                Qr { scales } => (library.cusolverDnDgeqrf)(raw, m, n, a, m, scales, workspace, len, info),
                GenerateQ { scales } => (library.cusolverDnDorgqr)(raw, m, n, n, a, m, scales, workspace, len, info),
                Eigh { values } => (library.cusolverDnDsyevd)(raw, vectors, lower, n, a, m, values, workspace, len, info),
                Svd { values, u, vt } => (library.cusolverDnDgesvd)(
                    raw, THIN, THIN, m, n, a, m, values, u, m, vt, n, workspace, len, 0, info,
                ),
            })
        }
    }
}

fn check_status(library: &str, status: Status) -> Result<()> {
    ensure_or_device_error(status == 0, || format!("{library} failed with status {status}"))
}
