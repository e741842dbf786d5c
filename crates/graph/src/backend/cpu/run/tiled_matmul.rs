//! Executes a matmul and its epilogue, one tile of rows in each task.

use smallvec::SmallVec;
use tensor_ops::kernel::{PreparedKernel, parallel_for, with_scratch_ptr};

use super::nested_plan::OperandAddresses;
use crate::backend::cpu::tiled_matmul::{TileOperand, TiledMatmul};

impl TiledMatmul {
    /// # Safety
    /// `addresses` must be the instruction's operand addresses, with exclusive access to its outputs.
    pub(super) unsafe fn run(&self, addresses: &[*mut u8]) {
        let addresses = OperandAddresses(addresses);
        parallel_for(self.tile_count, |tile| {
            let (matmul, region) = &self.kernels[usize::from(tile + 1 == self.tile_count)];
            with_scratch_ptr(self.scratch_bytes, |scratch: *mut u8| {
                let resolve = |operand: &TileOperand| match *operand {
                    TileOperand::Rows { operand, row_bytes } => addresses
                        .address(operand)
                        .wrapping_offset((tile * self.tile_rows) as isize * row_bytes),
                    TileOperand::Scratch => scratch,
                };
                let [matmul_addresses, region_addresses] =
                    [&self.matmul_operands, &self.region_operands]
                        .map(|operands| operands.iter().map(resolve).collect::<SmallVec<_, 16>>());
                // SAFETY: the caller guarantees valid `addresses`. The kernels were prepared for
                // this tile's rows, which no other task writes, and `scratch` holds one tile.
                unsafe {
                    matmul.run(&matmul_addresses);
                    region.run(&region_addresses);
                }
            });
        });
    }
}
