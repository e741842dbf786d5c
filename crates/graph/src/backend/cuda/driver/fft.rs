//! Batched one-dimensional Fourier transforms with cuFFT.

use std::ffi::c_int;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use cudarc::cufft::sys::cufftType::{self as TransformType, *};
use cudarc::driver::sys::CUstream;
use tensor_core::DType;

use super::library::declare_library;
use super::{Address, Gpu, OUT_OF_MEMORY_HINT, Stream, ensure_or_device_error};
use crate::Result;
use crate::backend::cuda::native::{LoadedCall, NativeCall};
use crate::ir::Fourier;

/// Each release adds status codes, so they are not an enum.
type Status = c_int;
type RawPlan = c_int;

declare_library!(Cufft("cufft") -> Status {
    cufftCreate(*mut RawPlan);
    cufftSetAutoAllocation(RawPlan, c_int);
    cufftMakePlanMany64(
        RawPlan, c_int, *mut i64, *mut i64, i64, i64, *mut i64, i64, i64, TransformType, i64,
        *mut usize,
    );
    cufftSetStream(RawPlan, CUstream);
    cufftSetWorkArea(RawPlan, Address);
    cufftXtExec(RawPlan, Address, Address, c_int);
    cufftDestroy(RawPlan);
});

/// Transforms contiguous lines, whose complex elements are interleaved.
///
/// The operands are the input, the output and a workspace. [`Fourier::ToReal`] overwrites its input,
/// so a fourth operand holds a copy of it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CufftTransform {
    pub(crate) kind: Fourier,
    /// f32 or f64.
    pub(crate) dtype: DType,
    pub(crate) len: usize,
    pub(crate) line_count: usize,
}

impl CufftTransform {
    /// Returns an upper bound of cuFFT's work area, which it reports only on a GPU.
    pub(crate) fn compute_workspace_bytes(&self) -> usize {
        const MIN_BYTES: usize = 1 << 20;
        // Lengths with other prime factors may use Bluestein's algorithm, for which NVIDIA documents
        // up to 8 complex elements for each point.
        let remove_factor = |mut len: usize, factor| {
            while len.is_multiple_of(factor) {
                len /= factor;
            }
            len
        };
        let is_smooth = [2, 3, 5, 7].into_iter().fold(self.len, remove_factor) == 1;
        let bytes_per_point = 2 * self.dtype.size() * if is_smooth { 2 } else { 8 };
        (self.len * self.line_count).saturating_mul(bytes_per_point).saturating_add(MIN_BYTES)
    }
}

impl NativeCall for CufftTransform {
    fn name(&self) -> &'static str {
        "cuFFT"
    }

    fn count_traffic_bytes(&self, operand_bytes: &[usize]) -> usize {
        operand_bytes[..2].iter().sum()
    }

    fn can_overwrite(&self, output: usize, input: usize) -> bool {
        [output, input] == [3, 0]
    }

    fn load(&self, gpu: &'static Gpu) -> Result<Box<dyn LoadedCall>> {
        let transform_type = match (self.kind, self.dtype) {
            (Fourier::OfReal, DType::F64) => CUFFT_D2Z,
            (Fourier::OfReal, _) => CUFFT_R2C,
            (Fourier::ToReal, DType::F64) => CUFFT_Z2D,
            (Fourier::ToReal, _) => CUFFT_C2R,
            (_, DType::F64) => CUFFT_Z2Z,
            _ => CUFFT_C2C,
        };
        let (library, mut raw) = (Cufft::get_or_load(gpu.properties.driver_version)?, 0);
        // SAFETY: the call writes one handle.
        check_cufft_status(unsafe { (library.cufftCreate)(&mut raw) })?;
        let plan = Plan { transform: *self, gpu, library, raw: Mutex::new(raw) };
        let (mut len, mut workspace_bytes, dense) = (self.len as i64, 0, ptr::null_mut());
        // SAFETY: `len` has one element for each dimension, and null selects the dense layout.
        #[rustfmt::skip]
        unsafe {
            check_cufft_status((library.cufftSetAutoAllocation)(raw, 0))?;
            check_cufft_status((library.cufftMakePlanMany64)(
                raw, 1, &mut len, dense, 1, 0, dense, 1, 0, transform_type, self.line_count as i64,
                &mut workspace_bytes,
            ))?;
        };
        ensure_or_device_error(workspace_bytes <= self.compute_workspace_bytes(), || {
            format!("cuFFT needs an unexpected workspace of {workspace_bytes} bytes for {self:?}")
        })?;
        Ok(Box::new(plan))
    }
}

#[derive(Debug)]
struct Plan {
    transform: CufftTransform,
    gpu: &'static Gpu,
    library: &'static Cufft,
    /// A plan stores the stream and the workspace of its next launch.
    raw: Mutex<RawPlan>,
}

impl LoadedCall for Plan {
    unsafe fn launch(&self, stream: &Stream, operands: &[Address]) -> Result<()> {
        let (CufftTransform { kind, dtype, len, line_count }, library) =
            (self.transform, self.library);
        let input = *operands.get(3).unwrap_or(&operands[0]);
        if input != operands[0] {
            stream.copy_async(operands[0], input, line_count * (len / 2 + 1) * 2 * dtype.size())?;
        }
        let exponent_sign = if matches!(kind, Fourier::Forward | Fourier::OfReal) { -1 } else { 1 };
        let raw = self.raw.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller guarantees valid `operands`, and the lock is held.
        unsafe {
            check_cufft_status((library.cufftSetStream)(*raw, stream.1))?;
            check_cufft_status((library.cufftSetWorkArea)(*raw, operands[2]))?;
            check_cufft_status((library.cufftXtExec)(*raw, input, operands[1], exponent_sign))
        }
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        let raw = *self.raw.get_mut().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: `self` owns the plan, and every runner that launches it keeps it alive.
        self.gpu.release_in_gpu_context(|| unsafe { (self.library.cufftDestroy)(raw) });
    }
}

fn check_cufft_status(status: Status) -> Result<()> {
    const ALLOCATION_FAILED: Status = 2;
    ensure_or_device_error(status == 0, || match status {
        ALLOCATION_FAILED => format!("cuFFT is out of memory: {OUT_OF_MEMORY_HINT}"),
        _ => format!("cuFFT failed with status {status}"),
    })
}
