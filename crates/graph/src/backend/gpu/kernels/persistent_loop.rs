//! A kernel in which each block runs all iterations of a loop, for one shard of its batch.
//!
//! The block calls the kernels of the body in turn. The carries and the temporaries stay in shared
//! memory, and a barrier takes the place of each launch.

use std::sync::Arc;

use tensor_core::DType::U8;

use super::{GeneratedKernel, Grid, KernelRequest};
use crate::backend::gpu::ir::{Array, Builder, Memory, Value};

/// An operand of the loop's kernel.
#[derive(Clone, Copy)]
pub(crate) enum LoopOperand {
    Input(usize),
    Output(usize),
}

/// Where an operand of a call starts. Offsets and strides are in bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Location {
    /// `None` for the loop's state in shared memory.
    pub(crate) operand: Option<LoopOperand>,
    pub(crate) start: isize,
    pub(crate) shard_stride: isize,
    pub(crate) row_stride: isize,
    /// Added on odd iterations.
    pub(crate) swap_offset: isize,
}

impl Location {
    pub(crate) fn from_operand(operand: LoopOperand) -> Self {
        Self { operand: Some(operand), ..Self::default() }
    }

    pub(crate) fn add_offset(self, bytes: isize) -> Self {
        Self { start: self.start + bytes, ..self }
    }
}

pub(crate) struct KernelCall {
    pub(crate) kernel: Arc<GeneratedKernel>,
    pub(crate) operands: Vec<Location>,
}

pub(crate) struct PersistentLoop {
    pub(crate) shard_count: usize,
    pub(crate) trip_count: usize,
    pub(crate) reverse: bool,
    /// The size of the carries and the temporaries.
    pub(crate) state_bytes: usize,
    pub(crate) prologue: Vec<KernelCall>,
    pub(crate) body: Vec<KernelCall>,
    pub(crate) epilogue: Vec<KernelCall>,
}

impl PersistentLoop {
    pub(crate) fn generate(&self, request: KernelRequest<'_>) -> GeneratedKernel {
        let kernel = request.generate(|builder| {
            let calls = self.prologue.iter().chain(&self.body).chain(&self.epilogue);
            let scratch_bytes = calls.map(|call| call.kernel.body.shared_bytes).max().unwrap_or(0);
            // Rounding lets more sizes share a kernel.
            let [_, state] =
                builder.shared_arrays(U8, [scratch_bytes, self.state_bytes.next_power_of_two()]);
            let (zero, trip_count) = (builder.index(0), builder.size(self.trip_count));
            let write_calls = |calls: &[KernelCall], iteration| {
                let row = if self.reverse { trip_count - 1 - iteration } else { iteration };
                for call in calls {
                    let locate = |location: &Location| {
                        let memory = match location.operand {
                            None => state.memory,
                            Some(LoopOperand::Input(index)) => Memory::Operand(index),
                            Some(LoopOperand::Output(index)) => {
                                Memory::Operand(request.inputs.len() + index)
                            }
                        };
                        (
                            Array { memory, dtype: U8 },
                            self.compute_offset(location, [row, iteration]),
                        )
                    };
                    let operands: Vec<_> = call.operands.iter().map(locate).collect();
                    write_call(builder, &call.kernel, &operands);
                }
            };
            write_calls(&self.prologue, zero);
            builder.run_for(zero..trip_count, 1, 1, |iteration| write_calls(&self.body, iteration));
            write_calls(&self.epilogue, trip_count);
            Grid::from_blocks(self.shard_count)
        });
        GeneratedKernel { is_long_running: true, ..kernel }
    }

    fn compute_offset<'b>(
        &self,
        location: &Location,
        [row, iteration]: [Value<'b>; 2],
    ) -> Value<'b> {
        let (builder, Location { start, shard_stride, row_stride, swap_offset, .. }) =
            (row.builder, *location);
        let terms = [
            (builder.index(1), start, 1),
            (builder.block(), shard_stride, self.shard_count),
            (row, row_stride, self.trip_count),
            (iteration % 2, swap_offset, 1),
        ];
        terms.into_iter().fold(builder.index(0), |sum, (index, stride, count)| {
            builder.reserve_index(stride.unsigned_abs().saturating_mul(count));
            sum + index * builder.stride(stride)
        })
    }
}

/// Runs all blocks of `kernel`, and then waits for them.
fn write_call<'b>(builder: &'b Builder, kernel: &GeneratedKernel, operands: &[(Array, Value<'b>)]) {
    builder.run_for(builder.index(0)..builder.size(kernel.grid.blocks), 1, 1, |block| {
        builder.call_kernel((&kernel.body, &kernel.arguments), block, operands);
        if kernel.body.shared_bytes > 0 {
            builder.barrier();
        }
    });
    builder.barrier();
}
