//! A matmul with any elementwise epilogue. Each task multiplies a tile of rows, and runs a region
//! on the tile while it is in cache.

use tensor_ops::kernel::{MatmulKernel, PreparedRegion};

/// Where a tile's kernel finds one of its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TileOperand {
    /// In an operand of the instruction, whose rows are `row_bytes` apart.
    Rows { operand: usize, row_bytes: isize },
    /// In the task's scratch memory.
    Scratch,
}

#[derive(Debug)]
pub(crate) struct TiledMatmul {
    pub(super) tile_rows: usize,
    pub(super) tile_count: usize,
    /// The kernels of all tiles but the last, and of the last, which includes the remaining rows.
    pub(super) kernels: [(MatmulKernel, PreparedRegion); 2],
    pub(super) matmul_operands: Vec<TileOperand>,
    pub(super) region_operands: Vec<TileOperand>,
    pub(super) scratch_bytes: usize,
}

impl TiledMatmul {
    /// Returns whether the instruction's operand `output` can alias its operand `input`.
    pub(super) fn can_overwrite(&self, output: usize, input: usize) -> bool {
        let find_region_operand = |index: usize| {
            let is_match = |x: &TileOperand| matches!(*x, TileOperand::Rows { operand, .. } if operand == index);
            self.region_operands.iter().position(is_match)
        };
        // The matmul writes its result before the region reads its inputs.
        let matmul_result = self.matmul_operands[self.matmul_operands.len() - 1];
        find_region_operand(output).zip(find_region_operand(input)).is_some_and(
            |(output, input)| {
                self.region_operands[output] != matmul_result
                    && self
                        .kernels
                        .iter()
                        .all(|(_, region)| region.can_update_in_place(output, input))
            },
        )
    }
}
