//! Locates and loads the part of a GEMM that one block computes.

use super::algorithms::GemmBlock;
use super::operands::{Element, GemmShape};
use crate::backend::gpu::ir::{Array, Value};
use crate::backend::gpu::kernels::tensor::{declare_dims, unflatten};
use crate::ir::Op;

/// One block's tile of the result, and its range of k.
pub(super) struct BlockTile<'a, 'b> {
    pub(super) block: &'a GemmBlock<'a, 'b>,
    split: Value<'b>,
    batch: Value<'b>,
    pub(super) k_extent: Value<'b>,
    /// The first row, column and k, each with its exclusive limit unless the tiles divide that.
    ranges: [(Value<'b>, Option<Value<'b>>); 3],
}

const K_AXIS: usize = 2;

impl<'a, 'b> BlockTile<'a, 'b> {
    pub(super) fn new(block: &'a GemmBlock<'a, 'b>, [tile_m, tile_n]: [usize; 2]) -> Self {
        let GemmBlock { builder, plan, .. } = *block;
        let GemmShape { batches, rows, columns, k, .. } = plan.shape;
        let dims =
            declare_dims(builder, &[1, batches, rows.div_ceil(tile_m), columns.div_ceil(tile_n)]);
        let [split, batch, row, column] = unflatten(builder.block(), &dims)[..] else {
            unreachable!()
        };
        let mut k_extent = builder.size(plan.k_per_split);
        let declare_limit = |len: usize, step| {
            (!builder.options.has_static_sizes || !len.is_multiple_of(step))
                .then(|| builder.size(len))
        };
        let mut ranges = [
            (row * tile_m, declare_limit(rows, tile_m)),
            (column * tile_n, declare_limit(columns, tile_n)),
            (split * k_extent, declare_limit(k, plan.k_per_split)),
        ];
        if let Some(group) = block.operands.load_group_rows(batch) {
            let len = group.end - group.start;
            if *plan.op == Op::GroupedMatMul {
                // The grid has blocks for the case that one group has all rows.
                (ranges[0].1, k_extent) = (Some(len), ranges[0].0.less(len).select(k_extent, 0));
            } else {
                (ranges[K_AXIS].1, k_extent) = (Some(len), len);
            }
        }
        Self { block, split, batch, k_extent, ranges }
    }

    /// Returns the index at `offset` in the tile along `axis`, and whether it is in range.
    fn locate(&self, axis: usize, offset: Value<'b>) -> (Value<'b>, Value<'b>) {
        let (start, limit) = self.ranges[axis];
        (
            start + offset,
            limit.map_or(self.block.builder.boolean(true), |limit| (start + offset).less(limit)),
        )
    }

    /// Returns element `k` of a row of the left operand (side 0) or of a column of the right one, and
    /// whether it is in range.
    fn locate_element(&self, side: usize, [line, k]: [Value<'b>; 2]) -> (Element<'b>, Value<'b>) {
        let [(line, has_line), (k, has_k)] = [self.locate(side, line), self.locate(K_AXIS, k)];
        (if side == 0 { [self.batch, line, k] } else { [self.batch, k, line] }, has_line & has_k)
    }

    pub(super) fn load(&self, side: usize, line: Value<'b>, k: Value<'b>) -> Value<'b> {
        let (element, is_in_range) = self.locate_element(side, [line, k]);
        self.block.operands.load(side, element, is_in_range)
    }

    /// Starts a copy of the operand's vector at `[line, k]`, or of zeros unless `predicate` holds.
    pub(super) fn copy_to_shared(
        &self,
        side: usize,
        [line, k]: [Value<'b>; 2],
        destination: (Array, Value<'b>),
        predicate: Value<'b>,
    ) {
        let GemmBlock { builder, plan, operands, .. } = *self.block;
        let (element, is_in_range) = self.locate_element(side, [line, k]);
        let (array, offset, exists) = operands.compute_address(side, element);
        let predicate = predicate & is_in_range & exists;
        builder.copy_to_shared((array, offset), destination, plan.vector_widths[side], predicate);
    }

    pub(super) fn store(&self, row: Value<'b>, column: Value<'b>, sum: Value<'b>) {
        let [(row, has_row), (column, has_column)] = [self.locate(0, row), self.locate(1, column)];
        let store = || (self.block.store)(self.split, [self.batch, row, column], sum);
        self.block.builder.run_if(has_row & has_column, store);
    }

    /// Like [`store`](Self::store) for each row, column and sum, but the epilogue's loads overlap.
    pub(super) fn store_batch(&self, results: &[[Value<'b>; 3]]) {
        let locate = |&[row, column, _]: &[Value<'b>; 3]| {
            let [(row, has_row), (column, has_column)] =
                [self.locate(0, row), self.locate(1, column)];
            // The loads for an element out of range read the first row or column instead.
            let element = [self.batch, has_row.select(row, 0), has_column.select(column, 0)];
            (element, has_row & has_column)
        };
        let (elements, predicates): (Vec<_>, Vec<_>) = results.iter().map(locate).unzip();
        self.block.builder.batch_stores(&predicates, |index| {
            (self.block.store)(self.split, elements[index], results[index][2]);
        });
    }
}
