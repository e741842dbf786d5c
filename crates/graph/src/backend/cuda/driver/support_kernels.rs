//! The small hand-written kernels that accompany library calls.

use std::sync::{Mutex, PoisonError};

use super::{Gpu, LaunchOptions, Module, Stream};
use crate::Result;
use crate::backend::gpu::kernels::Grid;

/// Must match `kernels/native.cu`.
const BLOCK_SIZE: usize = 256;

/// A module that stays loaded. The first parameter of each of its kernels is the thread count.
#[derive(Debug)]
pub(super) struct SupportKernels {
    gpu_index: usize,
    source: &'static str,
    module: Module,
}

impl SupportKernels {
    /// Returns the kernels of `source`, which can use the definitions in `kernels/prelude.cu` and
    /// `kernels/native.cu`.
    pub(super) fn get_or_load(gpu: &'static Gpu, source: &'static str) -> Result<&'static Self> {
        static LOADED: Mutex<Vec<&'static SupportKernels>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(kernels) =
            loaded.iter().find(|x| (x.gpu_index, x.source) == (gpu.index, source))
        {
            return Ok(kernels);
        }
        let module = Module::new(
            gpu,
            &[include_str!("../kernels/prelude.cu"), include_str!("../kernels/native.cu"), source]
                .concat(),
        )?;
        Ok(loaded.push_mut(Box::leak(Box::new(Self { gpu_index: gpu.index, source, module }))))
    }

    /// # Safety
    /// `arguments` must match the other parameters of the kernel, whose accesses must stay in bounds.
    pub(super) unsafe fn launch(
        &self,
        stream: &Stream,
        name: &str,
        thread_count: usize,
        arguments: &[u64],
    ) -> Result<()> {
        let (kernel, block_count) =
            (self.module.get_kernel(name)?, thread_count.div_ceil(BLOCK_SIZE));
        let mut arguments = [&[thread_count as u64], arguments].concat();
        // SAFETY: the caller guarantees that `arguments` match the kernel.
        unsafe {
            stream.launch(
                kernel,
                Grid { blocks: block_count, block_size: BLOCK_SIZE },
                LaunchOptions::default(),
                &mut arguments,
            )
        }
    }
}
