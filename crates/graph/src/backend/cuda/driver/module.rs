//! Compiles CUDA C with NVRTC, caches the result on disk, and loads it.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int};
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use cudarc::driver::sys as driver;
use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};

use super::kernel_cache::KernelCache;
use super::library::declare_library;
use super::{Gpu, GpuProperties, call_with_out_param, check_cuda_status, ensure_or_device_error};
use crate::{Error, Result};

type StringArray = *const *const c_char;

declare_library!(Nvrtc("nvrtc") -> nvrtcResult {
    nvrtcVersion(*mut c_int, *mut c_int);
    nvrtcCreateProgram(*mut nvrtcProgram, *const c_char, *const c_char, c_int, StringArray, StringArray);
    nvrtcCompileProgram(nvrtcProgram, c_int, StringArray);
    nvrtcGetProgramLogSize(nvrtcProgram, *mut usize);
    nvrtcGetProgramLog(nvrtcProgram, *mut c_char);
    nvrtcGetCUBINSize(nvrtcProgram, *mut usize);
    nvrtcGetCUBIN(nvrtcProgram, *mut c_char);
    nvrtcDestroyProgram(*mut nvrtcProgram);
});

#[derive(Debug)]
pub(crate) struct Module(&'static Gpu, driver::CUmodule);

/// A kernel handle, valid for the lifetime of its module.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel(pub(super) driver::CUfunction);

// SAFETY: module handles are thread-safe.
unsafe impl Send for Module {}
// SAFETY: module handles are thread-safe.
unsafe impl Sync for Module {}
// SAFETY: kernel handles are thread-safe.
unsafe impl Send for Kernel {}
// SAFETY: kernel handles are thread-safe.
unsafe impl Sync for Kernel {}

impl Module {
    /// Returns the module of `source`, which is shared while any plan holds it.
    pub(crate) fn get_or_load(gpu: &'static Gpu, source: &str) -> Result<Arc<Self>> {
        static LOADED: Mutex<BTreeMap<(usize, String), Weak<Module>>> = Mutex::new(BTreeMap::new());
        let lock = || LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (gpu.index, source.to_owned());
        if let Some(module) = lock().get(&key).and_then(Weak::upgrade) {
            return Ok(module);
        }
        let module = Arc::new(Self::new(gpu, source)?);
        let mut loaded = lock();
        loaded.retain(|_, module| module.strong_count() > 0);
        loaded.insert(key, Arc::downgrade(&module));
        Ok(module)
    }

    pub(crate) fn new(gpu: &'static Gpu, source: &str) -> Result<Self> {
        let image = load_or_compile_cubin(source, &gpu.properties)?;
        gpu.make_current()?;
        // SAFETY: `image` is a complete cubin from NVRTC.
        Ok(Self(gpu, unsafe {
            call_with_out_param(|out| driver::cuModuleLoadData(out, image.as_ptr().cast()))
        }?))
    }

    pub(crate) fn get_kernel(&self, name: &str) -> Result<Kernel> {
        let name = CString::new(name).map_err(Error::other)?;
        // SAFETY: the call initializes one handle on success.
        unsafe {
            call_with_out_param(|out| driver::cuModuleGetFunction(out, self.1, name.as_ptr()))
        }
        .map(Kernel)
    }
}

impl Kernel {
    /// Allows launches with `bytes` of dynamic shared memory, which may exceed the default 48 KiB.
    pub(crate) fn reserve_shared_memory(self, bytes: usize) -> Result<()> {
        let attribute =
            driver::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the handle is valid, and the driver checks the value.
        check_cuda_status(unsafe { driver::cuFuncSetAttribute(self.0, attribute, bytes as c_int) })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: `self` owns the module, and every runner that launches from it keeps it alive.
        self.0.release_in_gpu_context(|| unsafe { driver::cuModuleUnload(self.1) });
    }
}

fn load_or_compile_cubin(source: &str, gpu: &GpuProperties) -> Result<Vec<u8>> {
    let nvrtc = Nvrtc::get_or_load(gpu.driver_version)?;
    let suffix = if gpu.has_wgmma() { "a" } else { "" };
    let architecture = format!("--gpu-architecture=sm_{}{suffix}", gpu.capability);
    let options =
        [&architecture, "--std=c++20", "--fmad=false", "--device-as-default-execution-space"];
    let key = format!("{:?} {options:?}\n{source}", nvrtc.query_version()?).into_bytes();
    let cache = KernelCache::from_environment();
    if let Some(cubin) = cache.as_ref().and_then(|cache| cache.load_entry(&key)) {
        return Ok(cubin);
    }
    let cubin = nvrtc.compile_cubin(source, &options)?;
    // A failed cache write only makes the next process recompile.
    _ = cache.map(|cache| cache.store_entry(&key, &cubin));
    Ok(cubin)
}

fn check_nvrtc_status(status: nvrtcResult) -> Result<()> {
    ensure_or_device_error(status == nvrtcResult::NVRTC_SUCCESS, || {
        format!("NVRTC failed with {status:?}")
    })
}

impl Nvrtc {
    fn query_version(&self) -> Result<[c_int; 2]> {
        let [mut major, mut minor] = [0; 2];
        // SAFETY: the call writes two integers.
        check_nvrtc_status(unsafe { (self.nvrtcVersion)(&mut major, &mut minor) })?;
        Ok([major, minor])
    }

    /// Compiles to machine code, because an older driver would reject PTX from a newer NVRTC.
    fn compile_cubin(&self, source: &str, options: &[&str]) -> Result<Vec<u8>> {
        let to_c_string = |text: &str| CString::new(text).map_err(Error::other);
        let source = to_c_string(source)?;
        let options = options.iter().copied().map(to_c_string).collect::<Result<Vec<_>>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (mut program, name, headers) = (ptr::null_mut(), ptr::null(), ptr::null());
        // SAFETY: the strings outlive the calls, each output buffer has the size that NVRTC reports,
        // and the program is destroyed once, after its last use.
        unsafe {
            let status =
                (self.nvrtcCreateProgram)(&mut program, source.as_ptr(), name, 0, headers, headers);
            check_nvrtc_status(status)?;
            let status =
                (self.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr());
            let (get_size, get_output) = match status {
                nvrtcResult::NVRTC_SUCCESS => (self.nvrtcGetCUBINSize, self.nvrtcGetCUBIN),
                _ => (self.nvrtcGetProgramLogSize, self.nvrtcGetProgramLog),
            };
            let mut size = 0;
            let output = check_nvrtc_status(get_size(program, &mut size)).and_then(|()| {
                let mut output = vec![0_u8; size];
                check_nvrtc_status(get_output(program, output.as_mut_ptr().cast())).map(|()| output)
            });
            let output =
                check_nvrtc_status((self.nvrtcDestroyProgram)(&mut program)).and(output)?;
            ensure_or_device_error(status == nvrtcResult::NVRTC_SUCCESS, || {
                let log = String::from_utf8_lossy(&output);
                let log = log.trim_end_matches('\0');
                format!(
                    "NVRTC failed to compile a kernel; if it is older than the GPU, update it: {log}"
                )
            })?;
            Ok(output)
        }
    }
}
