//! Launches the kernel in `loop_step.cu`, which documents the fields of its arguments.

use std::sync::Arc;

use crate::Result;
use crate::backend::cuda::driver::{Address, Gpu, Kernel, LaunchOptions, Module, Stream};
use crate::backend::gpu::kernels::Grid;
use crate::backend::gpu::loops::LoopCopy;

const THREADS: usize = 256;
const MAX_COPIES: usize = 16;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct RowCopy {
    source: Address,
    destination: Address,
    source_stride: i64,
    destination_stride: i64,
    bytes: u64,
    block_count: u64,
}

/// The first fields of the kernel's `StepArguments`. An address of 0 is null.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct StepControl {
    pub(super) counters: Address,
    pub(super) counter_count: u64,
    pub(super) is_first: u64,
    pub(super) trip_count: u64,
    pub(super) reverse: u64,
    pub(super) count: Address,
    pub(super) condition: Address,
    pub(super) failed_check: Address,
    pub(super) check: u64,
    pub(super) is_running: Address,
    pub(super) has_handle: u64,
    pub(super) handle: u64,
}

impl StepControl {
    /// Returns the control of a launch that only copies.
    pub(super) fn for_plain_copies() -> Self {
        Self { is_first: true.into(), ..Self::default() }
    }
}

#[repr(C)]
struct StepArguments {
    control: StepControl,
    copy_count: u64,
    copies: [RowCopy; MAX_COPIES],
}

#[derive(Debug)]
pub(super) struct LoopStepKernel {
    kernel: Kernel,
    _module: Arc<Module>,
}

impl LoopStepKernel {
    pub(super) fn load(gpu: &'static Gpu) -> Result<Self> {
        let module = Module::get_or_load(gpu, include_str!("loop_step.cu"))?;
        Ok(Self { kernel: module.get_kernel("step_loop")?, _module: module })
    }

    /// Enqueues `copies`, none of which may write what another reads, and the evaluation of the
    /// loop's condition.
    ///
    /// # Safety
    /// `operands` must be the operand addresses of the loop that `copies` and `control` belong to.
    pub(super) unsafe fn launch(
        &self,
        stream: &Stream,
        mut control: StepControl,
        copies: &[LoopCopy],
        operands: &[Address],
    ) -> Result<()> {
        let has_condition = control.is_running != 0;
        let no_copies = (copies.is_empty() && has_condition).then_some(copies);
        for chunk in copies.chunks(MAX_COPIES).chain(no_copies) {
            let mut arguments = StepArguments {
                control,
                copy_count: chunk.len() as u64,
                copies: Default::default(),
            };
            for (resolved, copy) in arguments.copies.iter_mut().zip(chunk) {
                let [source, destination] = [copy.source, copy.destination].map(|binding| {
                    operands[binding.operand].wrapping_add_signed(binding.start as i64)
                });
                *resolved = RowCopy {
                    source,
                    destination,
                    source_stride: copy.source.row_stride as i64,
                    destination_stride: copy.destination.row_stride as i64,
                    bytes: copy.bytes as u64,
                    block_count: copy.block_count() as u64,
                };
            }
            let blocks = chunk.iter().map(LoopCopy::block_count).sum::<usize>().max(1);
            // SAFETY: the struct matches the kernel's, and the caller guarantees valid addresses.
            unsafe {
                let (grid, pointer) = (
                    Grid { blocks, block_size: THREADS },
                    std::ptr::from_mut(&mut arguments).cast(),
                );
                stream.launch_with_pointers(
                    self.kernel,
                    grid,
                    LaunchOptions::default(),
                    &mut [pointer],
                )
            }?;
            // The first launch has evaluated the condition, and zeroed all counters if necessary.
            let counters = control.counters + (blocks * size_of::<u64>()) as Address;
            control = StepControl { counters, counter_count: 0, is_running: 0, ..control };
        }
        Ok(())
    }
}
