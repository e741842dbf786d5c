//! Wrappers for NVIDIA's libraries, which are loaded on first use.

mod autotune;
mod blas;
mod cudnn;
mod fft;
mod kernel_cache;
mod library;
mod linalg;
mod memory;
mod module;
mod nccl;
mod stream;
mod support_kernels;
mod transfer;

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};

pub(super) use self::blas::{Addend, CublasLtMatmul, MatrixLayout};
pub(super) use self::cudnn::{ConvPass, CudnnConv};
pub(super) use self::fft::CufftTransform;
pub(super) use self::linalg::LinalgCall;
pub(super) use self::memory::{Address, DeviceMemory, PinnedMemory};
pub(super) use self::module::{Kernel, Module};
pub(super) use self::nccl::{Communicator, NcclAllReduce};
pub(super) use self::stream::{Event, Graph, GraphNode, LaunchOptions, Stream};
use self::transfer::UploadRing;
pub(super) use self::transfer::copy_in_parallel;
use crate::{Error, Result};

/// The alignment in bytes of the operands of cuDNN and cuFFT.
pub(super) const OPERAND_ALIGNMENT: usize = 16;
/// CUDA 12.3 added the calls that set the dependencies of a stream capture.
const MIN_DRIVER_VERSION: c_int = 12_030;
/// The oldest compute capability that NVRTC 13 supports.
const MIN_CAPABILITY: c_int = 75;
const MIN_CAPABILITY_FOR_BF16: c_int = 80;

/// A GPU context, which stays open after its first use.
#[derive(Debug)]
pub(crate) struct Gpu {
    pub(super) index: usize,
    pub(super) properties: GpuProperties,
    context: sys::CUcontext,
    upload_ring: Mutex<UploadRing>,
}

#[derive(Debug)]
pub(super) struct GpuProperties {
    device: sys::CUdevice,
    /// The newest CUDA version that the driver supports, such as 12030 for 12.3.
    driver_version: c_int,
    /// The compute capability, such as 90 for `sm_90`.
    capability: c_int,
}

// SAFETY: any thread may use a context.
unsafe impl Send for Gpu {}
// SAFETY: several threads may use a context concurrently.
unsafe impl Sync for Gpu {}

impl GpuProperties {
    /// Queries GPU `index` without creating a context.
    pub(super) fn query(index: usize) -> Result<Self> {
        // cudarc panics on a call into a missing library, so its presence is checked first.
        // SAFETY: each call writes one out-parameter, and runs after the calls that it depends on.
        unsafe {
            ensure_or_device_error(sys::is_culib_present(), || {
                "no NVIDIA driver was found: install one, or use the CPU".into()
            })?;
            let version = call_with_out_param(|out| sys::cuDriverGetVersion(out))?;
            ensure_or_device_error(version >= MIN_DRIVER_VERSION, || {
                format!(
                    "the NVIDIA driver is for CUDA {}.{}: install one for 12.3 or later",
                    version / 1000,
                    version % 1000 / 10
                )
            })?;
            let count = match sys::cuInit(0) {
                CUresult::CUDA_ERROR_NO_DEVICE => 0,
                status => check_cuda_status(status)
                    .and_then(|()| call_with_out_param(|out| sys::cuDeviceGetCount(out)))?,
            };
            ensure_or_device_error(index < count as usize, || {
                format!(
                    "there is no GPU {index}, the device count is {count}: check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
                )
            })?;
            let device = call_with_out_param(|out| sys::cuDeviceGet(out, index as c_int))?;
            let attribute =
                |name| call_with_out_param(|out| sys::cuDeviceGetAttribute(out, name, device));
            let major =
                attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            let minor =
                attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            let capability = 10 * major + minor;
            ensure_or_device_error(capability >= MIN_CAPABILITY, || {
                format!(
                    "GPU {index} has compute capability {major}.{minor}: use one with 7.5 or more, or the CPU"
                )
            })?;
            Ok(Self { device, driver_version: version, capability })
        }
    }

    pub(super) fn has_bf16_tensor_cores(&self) -> bool {
        self.capability >= MIN_CAPABILITY_FOR_BF16
    }

    /// Returns whether TF32 is many times faster than f32, as on data-center GPUs.
    pub(super) fn has_fast_tf32(&self) -> bool {
        matches!(self.capability, 80 | 90 | 100..110)
    }

    /// Returns whether it supports programmatic dependent launch.
    fn has_dependent_launch(&self) -> bool {
        self.capability >= 90
    }

    /// Returns whether it has the warpgroup matmul instructions, which later architectures dropped.
    pub(super) fn has_wgmma(&self) -> bool {
        self.capability == 90
    }
}

/// Returns the number of visible GPUs, or `None` if there is none.
pub(super) fn query_gpu_count() -> Option<usize> {
    GpuProperties::query(0).ok()?;
    // SAFETY: the driver is initialized, and the call writes one integer.
    unsafe { call_with_out_param(|out| sys::cuDeviceGetCount(out)) }
        .ok()
        .map(|count| count as usize)
}

impl Gpu {
    /// Returns GPU `index`, and makes its context current.
    pub(super) fn get_or_open(index: usize) -> Result<&'static Self> {
        static OPEN: PerGpu<Gpu> = PerGpu::new();
        let gpu = OPEN.get_or_create(index, || Self::open(index))?;
        gpu.make_current().map(|()| gpu)
    }

    fn open(index: usize) -> Result<Self> {
        let properties = GpuProperties::query(index)?;
        // SAFETY: the call initializes one handle on success.
        let context = unsafe {
            call_with_out_param(|out| sys::cuDevicePrimaryCtxRetain(out, properties.device))
        }?;
        Ok(Self { index, properties, context, upload_ring: Mutex::default() })
    }

    /// Returns the model's name, such as "NVIDIA H100 80GB HBM3".
    fn query_name(&self) -> Result<String> {
        let mut name = [0_u8; 256];
        // SAFETY: the call writes at most `name.len()` bytes.
        check_cuda_status(unsafe {
            sys::cuDeviceGetName(
                name.as_mut_ptr().cast(),
                name.len() as c_int,
                self.properties.device,
            )
        })?;
        Ok(String::from_utf8_lossy(&name).trim_end_matches('\0').into())
    }

    /// Makes this GPU's context current on the calling thread.
    pub(super) fn make_current(&self) -> Result<()> {
        // SAFETY: the context is never released.
        check_cuda_status(unsafe { sys::cuCtxSetCurrent(self.context) })
    }

    /// Calls `destroy` in this GPU's context, and restores the caller's context, which may be that of
    /// another GPU. A failure means that the GPU is lost, which the next run reports.
    fn release_in_gpu_context<Status>(&self, destroy: impl FnOnce() -> Status) {
        // SAFETY: the context is never released, and it is popped only after it was pushed.
        unsafe {
            if sys::cuCtxPushCurrent_v2(self.context) == CUresult::CUDA_SUCCESS {
                destroy();
                _ = call_with_out_param(|out| sys::cuCtxPopCurrent_v2(out));
            }
        }
    }
}

/// One value for each GPU. It is never dropped, because destroying a library's handle synchronizes
/// the device, which invalidates a stream capture on any other thread.
struct PerGpu<T: 'static>(Mutex<Vec<(usize, &'static T)>>);

impl<T> PerGpu<T> {
    const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    fn get_or_create(
        &self,
        gpu_index: usize,
        create: impl FnOnce() -> Result<T>,
    ) -> Result<&'static T> {
        let mut values = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match values.iter().find(|(index, _)| *index == gpu_index) {
            Some(&(_, value)) => Ok(value),
            None => Ok(values.push_mut((gpu_index, Box::leak(Box::new(create()?)))).1),
        }
    }
}

fn ensure_or_device_error(condition: bool, message: impl FnOnce() -> String) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::Device(message())) }
}

fn check_cuda_status(status: CUresult) -> Result<()> {
    ensure_or_device_error(status == CUresult::CUDA_SUCCESS, || match status {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            format!("the GPU is out of memory: {OUT_OF_MEMORY_HINT}")
        }
        _ => format!("the NVIDIA driver failed with {status:?}"),
    })
}

const OUT_OF_MEMORY_HINT: &str =
    "use a smaller batch, set `arena_budget`, or stop other processes that use the GPU";

/// Runs `call`, and returns the value that it writes to its out-parameter.
///
/// # Safety
/// `call` must initialize the out-parameter when it succeeds.
unsafe fn call_with_out_param<T>(call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    // SAFETY: the caller guarantees that a successful `call` initializes `value`.
    check_cuda_status(call(value.as_mut_ptr())).map(|()| unsafe { value.assume_init() })
}
