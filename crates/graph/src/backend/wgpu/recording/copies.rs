//! Copies as kernels. Unlike a buffer copy, they can stay within a buffer, and follow a loop's row.

use tensor_core::DType::{I32, U8, U32};

use super::dispatch::{Dispatcher, Operand, Part};
use crate::Result;
use crate::backend::gpu::ir::{Array, Builder, KernelOptions, Memory, Type};
use crate::backend::gpu::kernels::{BLOCK_SIZE, GeneratedKernel, Grid, KernelRequest};
use crate::backend::wgpu::memory::Address;

/// The state of a loop is two i32: its current row, and its remaining iterations.
pub(super) const STATE_BYTES: usize = 8;

/// A copy from an address, or from zeros, to another. Either can advance with the row of a loop.
pub(super) struct RowCopy {
    pub(super) source: Option<Address>,
    pub(super) destination: Address,
    pub(super) bytes: usize,
    pub(super) row_strides: [isize; 2],
    /// The address of the loop's state, and its trip count, unless both strides are 0.
    pub(super) rows: Option<(Address, usize)>,
}

impl RowCopy {
    pub(super) fn new([source, destination]: [Address; 2], bytes: usize) -> Self {
        Self { source: Some(source), destination, bytes, row_strides: [0; 2], rows: None }
    }

    /// Returns its kernel, whose operands are the destination, the source and the state.
    fn generate_kernel(&self) -> (GeneratedKernel, Vec<Operand>) {
        let addresses = [&self.destination, self.source.as_ref().unwrap_or(&self.destination)];
        let strides = [self.row_strides[1], self.row_strides[0]];
        let alignments = [
            addresses[0].offset,
            addresses[1].offset,
            self.bytes,
            (strides[0] | strides[1]) as usize,
        ];
        let dtype = if alignments.iter().all(|bytes| bytes.is_multiple_of(4)) { U32 } else { U8 };
        let last_row = self.rows.as_ref().map_or(0, |(_, count)| count - 1) as isize;
        let len = self.bytes / dtype.size();
        let kernel = generate_kernel(len.div_ceil(BLOCK_SIZE), |builder| {
            let row = match self.rows {
                Some(_) => builder.load(get_array(2, I32), builder.index(0)).convert(Type::Index),
                None => builder.index(0),
            };
            let index = builder.block() * BLOCK_SIZE + builder.thread();
            let [to, from] = strides.map(|stride| {
                builder.reserve_index((stride * last_row).unsigned_abs() / dtype.size());
                index + row * builder.offset(stride / dtype.size() as isize)
            });
            builder.run_if(index.less(builder.size(len)), || {
                let value = self.source.as_ref().map(|_| builder.load(get_array(1, dtype), from));
                builder.store(
                    get_array(0, dtype),
                    to,
                    &[value.unwrap_or(builder.integer(dtype, 0))],
                );
            });
        });
        let locate = |(address, stride): (&Address, isize)| {
            let span = stride * last_row;
            Operand {
                address: address.clone(),
                extent: span.min(0)..span.max(0) + self.bytes as isize,
            }
        };
        let state =
            self.rows.iter().map(|(state, _)| Operand::from_bytes(state.clone(), STATE_BYTES));
        (kernel, addresses.into_iter().zip(strides).map(locate).chain(state).collect())
    }
}

pub(super) fn get_array(operand: usize, dtype: tensor_core::DType) -> Array {
    Array { memory: Memory::Operand(operand), dtype }
}

/// Generates a kernel that takes its sizes as arguments, so that all loops share a few shaders.
pub(super) fn generate_kernel(blocks: usize, write: impl FnOnce(&Builder)) -> GeneratedKernel {
    KernelRequest { options: KernelOptions::PORTABLE, inputs: &[], outputs: &[] }.generate(
        |builder| {
            write(builder);
            Grid { blocks, block_size: BLOCK_SIZE }
        },
    )
}

/// Adds independent `copies`. With the status as their `guard`, they can be skipped.
pub(super) fn add_copies(
    dispatcher: &mut Dispatcher<'_>,
    copies: &[RowCopy],
    guard: Option<&Address>,
) -> Result<()> {
    let is_needed =
        |copy: &&RowCopy| copy.rows.is_some() || copy.source.as_ref() != Some(&copy.destination);
    let kernels: Vec<_> = copies.iter().filter(is_needed).map(RowCopy::generate_kernel).collect();
    let parts = kernels.iter().map(|(kernel, operands)| Part {
        kernel,
        is_planned: false,
        operands: operands.clone(),
        status: guard.cloned(),
        key: None,
        is_guarded: guard.is_some(),
        check: 0,
    });
    dispatcher.add_kernels(parts.collect())
}
