//! Merges a matmul and the elementwise region after it into one [`TiledMatmul`].

use std::sync::Arc;

use tensor_ops::kernel::{PreparedRegion, Region};

use super::Lowering;
use crate::Result;
use crate::backend::byte_count;
use crate::backend::cpu::Kernel;
use crate::backend::cpu::tiled_matmul::{TileOperand, TiledMatmul};
use crate::backend::lower::EpilogueBody;
use crate::ir::{NodeId, Op, UnaryOp};
use crate::plan::BufferView;

/// A smaller result is still in cache when a separate region reads it.
const MIN_RESULT_BYTES: usize = 1 << 20;
/// Each tile reads the whole right operand, so that must stay in cache.
const MAX_RIGHT_OPERAND_BYTES: usize = 1 << 20;
const TARGET_TILE_BYTES: usize = 128 << 10;
/// A tile has a multiple of this many rows, which every microkernel divides evenly.
const TILE_ROW_MULTIPLE: usize = 48;
const MAX_TILE_ROWS: usize = 4 * TILE_ROW_MULTIPLE;
/// Enough tiles for load balancing.
const MIN_TILE_COUNT: usize = 16;

/// Returns the distance in bytes between the rows through which `region` accesses `operand`, if it
/// is the same for all accesses.
fn find_row_bytes(region: &Region, operand: usize) -> Option<isize> {
    let accesses = region.accesses.iter().filter(|access| access.operand == operand);
    let mut distances = accesses.map(|x| x.element.strides[0] * x.dtype.size() as isize);
    let first = distances.next()?;
    distances.all(|other| other == first).then_some(first)
}

fn get_row_bytes(matrix: &BufferView) -> isize {
    matrix.layout.strides()[0] * matrix.dtype.size() as isize
}

impl Lowering<'_, '_> {
    /// Returns the rows of a tile of the last instruction, if it is a matmul that gains from tiling.
    fn choose_matmul_tile_rows(&self) -> Option<usize> {
        let matmul = self.plan.instructions.last()?;
        let (Kernel::Prepared { name: "matmul", .. }, node) =
            (&matmul.kernel, &self.nodes[matmul.nodes[0]])
        else {
            return None;
        };
        if byte_count(node) < MIN_RESULT_BYTES
            || byte_count(&self.nodes[node.operands[1]]) > MAX_RIGHT_OPERAND_BYTES
        {
            return None;
        }
        let rows = node.shape[0];
        let tile_rows = (TARGET_TILE_BYTES / (byte_count(node) / rows))
            .clamp(TILE_ROW_MULTIPLE, MAX_TILE_ROWS)
            .min(rows / MIN_TILE_COUNT);
        Some(tile_rows - tile_rows % TILE_ROW_MULTIPLE).filter(|&tile_rows| tile_rows > 0)
    }

    /// Makes `region` the epilogue of the last instruction if that is profitable, and returns
    /// whether it did.
    pub(super) fn try_lower_as_matmul_epilogue(
        &mut self,
        region: &Region,
        nodes: &[NodeId],
        inputs: &[BufferView],
        outputs: &[BufferView],
    ) -> Result<bool> {
        let Some(tile_rows) = self.choose_matmul_tile_rows() else { return Ok(false) };
        let Some(EpilogueBody { region, result_operand, must_store_result }) =
            self.match_epilogue_body(region, nodes, inputs)
        else {
            return Ok(false);
        };
        let row_bytes = (0..inputs.len() + outputs.len()).map(|x| find_row_bytes(&region, x));
        let Some(row_bytes) = row_bytes.collect::<Option<Vec<_>>>() else { return Ok(false) };

        let matmul = self.plan.instructions.pop().expect("the last instruction is a matmul");
        let (id, last_member) = (matmul.nodes[0], matmul.nodes[matmul.nodes.len() - 1]);
        let (weights, result) = (self.nodes[id].operands[1], matmul.outputs()[0].clone());
        let mut operands = matmul.inputs().to_vec();
        operands[1] = self.resolve_value(weights)?;

        let tile_count = region.dims[0] / tile_rows;
        let last_tile_rows = region.dims[0] - (tile_count - 1) * tile_rows;
        let mut packed = None;
        let mut prepare_kernels = |rows: usize| -> Result<_> {
            let slice_rows = |matrix: &BufferView| matrix.layout.slice(0, 0, rows, 1);
            let bias = operands.get(2).map(slice_rows).transpose()?;
            let layouts = [&slice_rows(&operands[0])?, &operands[1].layout, &slice_rows(&result)?];
            let has_relu = self.nodes[last_member].op == Op::Unary(UnaryOp::Relu);
            let mut kernel =
                self.prepare_matmul(id, layouts).with_epilogue(bias.as_ref(), has_relu);
            packed = self.pack_matmul_weights(weights, &operands[1], &mut kernel)?;
            let mut region = region.clone();
            region.dims[0] = rows;
            Ok((kernel, PreparedRegion::new(region)))
        };
        let kernels = [prepare_kernels(tile_rows)?, prepare_kernels(last_tile_rows)?];

        let bind_rows = |operand, row_bytes| TileOperand::Rows { operand, row_bytes };
        let bind_input =
            |(index, input)| bind_rows(index, if index == 1 { 0 } else { get_row_bytes(input) });
        let mut matmul_operands: Vec<_> = operands.iter().enumerate().map(bind_input).collect();
        if let Some(packed) = packed {
            operands[1] = packed;
        }
        let mut region_operands = Vec::new();
        for (index, operand) in inputs.iter().chain(outputs).enumerate() {
            region_operands.push(bind_rows(operands.len(), row_bytes[index]));
            operands.extend((index != result_operand).then(|| operand.clone()));
        }
        let mut outputs = operands.split_off(operands.len() - outputs.len());
        let mut scratch_bytes = 0;
        region_operands[result_operand] = if must_store_result {
            outputs.push(result);
            bind_rows(operands.len() + outputs.len() - 1, row_bytes[result_operand])
        } else {
            scratch_bytes = last_tile_rows * row_bytes[result_operand].unsigned_abs();
            TileOperand::Scratch
        };
        matmul_operands.push(region_operands[result_operand]);
        let kernel = TiledMatmul {
            tile_rows,
            tile_count,
            kernels,
            matmul_operands,
            region_operands,
            scratch_bytes,
        };
        let nodes = [&matmul.nodes[..], nodes].concat();
        self.emit_instruction(Kernel::TiledMatmul(Arc::new(kernel)), &nodes, operands, &outputs);
        Ok(true)
    }
}
