//! Expands gathers, scatters and searches into scalar operations.

use tensor_core::DType::I64;
use tensor_core::{Layout, Shape};

use super::builder::CodeBuilder;
use super::code::Value;
use super::elements::{ScalarTensor, iter_element_offsets};
use crate::ir::{BinaryOp, CompareOp, Node, Op, UnaryOp};
use crate::{Result, ScatterMode};

impl CodeBuilder {
    /// Checks that the indices `x` are in `0..len`, and broadcasts rank-1 indices along `axis` of
    /// `shape`.
    pub(super) fn check_and_broadcast_indices(
        &mut self,
        x: &ScalarTensor,
        len: usize,
        axis: usize,
        shape: &Shape,
    ) -> Result<ScalarTensor> {
        let safe = self.map_elements([x], |w, [index]| w.check_index(index, len));
        let dim_of = |other| if other == axis { shape[axis] } else { 1 };
        let index_shape = if x.shape() == shape {
            shape.clone()
        } else {
            (0..shape.rank()).map(dim_of).collect()
        };
        Ok(ScalarTensor::new(I64, &index_shape, safe)
            .with_layout(Layout::contiguous(index_shape).broadcast_to(shape)?))
    }

    pub(super) fn gather(
        &mut self,
        x: &ScalarTensor,
        axis: usize,
        indices: &ScalarTensor,
    ) -> Result<Vec<Value>> {
        let elements = self.load_elements(indices);
        if x.layout.is_empty() {
            return Ok(vec![self.constant(x.dtype, 0); elements.len()]);
        }
        let is_constant = elements.iter().all(|&index| self.constant_bits(index).is_some());
        let x = if is_constant { x.clone() } else { self.spill_for_dynamic_indexing(x, axis) };
        let sources = self.locate_indexed_elements(&x, axis, indices)?;
        Ok(sources.iter().map(|x| self.load_element(x, x.layout.offset())).collect())
    }

    /// Returns, for each of `indices`, a view of `x` that starts at the element that it selects.
    fn locate_indexed_elements(
        &mut self,
        x: &ScalarTensor,
        axis: usize,
        indices: &ScalarTensor,
    ) -> Result<Vec<ScalarTensor>> {
        let starts =
            iter_element_offsets(&x.layout.slice(axis, 0, 1, 1)?.broadcast_to(indices.shape())?);
        let pairs = starts.into_iter().zip(self.load_elements(indices));
        let locate = |(start, index)| {
            let line = x.with_layout(x.layout.clone().with_offset(start));
            self.advance_along_axis(&line, axis, index)
        };
        Ok(pairs.map(locate).collect())
    }

    /// Applies a `Scatter` node to the memory of its base, and returns the updated tensor.
    pub(super) fn scatter_in_place(
        &mut self,
        node: &Node<Shape>,
        operands: &[ScalarTensor],
    ) -> Result<ScalarTensor> {
        let (&Op::Scatter { axis, mode }, [base, indices, values]) = (&node.op, operands) else {
            unreachable!("`node` must be a scatter, got {}", node.op.name())
        };
        self.ignores_zero_sign = node.origin.is_gradient();
        let indices =
            self.check_and_broadcast_indices(indices, node.shape[axis], axis, values.shape())?;
        let destinations = self.locate_indexed_elements(base, axis, &indices)?;
        for (destination, value) in destinations.iter().zip(self.load_elements(values)) {
            // Indices may repeat, so each element is loaded after the preceding store.
            let current = self.observe_stores(destination);
            let old = self.load_element(&current, current.layout.offset());
            let new = self.combine_scattered_value(mode, old, value);
            self.store_element(destination, destination.layout.offset(), new);
        }
        Ok(self.observe_stores(base))
    }

    fn combine_scattered_value(&mut self, mode: ScatterMode, old: Value, value: Value) -> Value {
        match mode {
            ScatterMode::Max => self.binary(BinaryOp::Max, old, value),
            ScatterMode::Add => self.binary(BinaryOp::Add, old, value),
            _ => value,
        }
    }

    /// Unrolls a branchless binary search for each of `values` in its row of `sequences`.
    pub(super) fn search_sorted(
        &mut self,
        sequences: &ScalarTensor,
        values: &ScalarTensor,
        is_right: bool,
    ) -> Result<Vec<Value>> {
        let (sequences, mut counts) = (self.spill_for_dynamic_indexing(sequences, 1), Vec::new());
        for (index, value) in self.load_elements(values).into_iter().enumerate() {
            let row = sequences.with_layout(sequences.layout.index(0, index / values.shape()[1])?);
            // The result is in `count..=count + len`.
            let (mut count, mut len) = (self.constant(I64, 0), row.layout.len());
            while len > 0 {
                let stride = len.div_ceil(2);
                let start = self.advance_along_axis(&row, 0, count);
                let element = start.layout.index(0, stride - 1)?.offset();
                let element = self.load_element(&start, element);
                let stride_value = self.constant(I64, stride);
                let advanced = self.binary(BinaryOp::Add, count, stride_value);
                let (pair, [if_less, otherwise]) = match is_right {
                    true => ([value, element], [count, advanced]),
                    false => ([element, value], [advanced, count]),
                };
                let is_less = self.compare_with_nan_last(pair);
                (count, len) = (self.select(is_less, if_less, otherwise), len - stride);
            }
            counts.push(count);
        }
        Ok(counts)
    }

    /// Returns whether `a` sorts before `b`, where NaN is largest.
    fn compare_with_nan_last(&mut self, [a, b]: [Value; 2]) -> Value {
        let is_not_less = self.compare(CompareOp::Ge, a, b);
        let is_nan = self.compare(CompareOp::Ne, a, a);
        let is_not_before = self.binary(BinaryOp::Or, is_not_less, is_nan);
        self.unary(UnaryOp::Not, is_not_before)
    }

    /// Scatters with one select for each element that an index can refer to.
    pub(super) fn scatter(
        &mut self,
        base: &ScalarTensor,
        axis: usize,
        [indices, values]: [&ScalarTensor; 2],
        mode: ScatterMode,
    ) -> Result<Vec<Value>> {
        let (mut elements, out) = (self.load_elements(base), Layout::contiguous(base.shape()));
        if elements.is_empty() {
            return Ok(elements);
        }
        let starts = iter_element_offsets(&out.slice(axis, 0, 1, 1)?.broadcast_to(values.shape())?);
        for ((start, index), value) in
            starts.into_iter().zip(self.load_elements(indices)).zip(self.load_elements(values))
        {
            let constant_range =
                self.constant_bits(index).map(|index| index as usize..index as usize + 1);
            for candidate in constant_range.unwrap_or(0..base.shape()[axis]) {
                let old = &mut elements[start + candidate * out.strides()[axis] as usize];
                let new = self.combine_scattered_value(mode, *old, value);
                let candidate = self.constant(I64, candidate);
                let is_match = self.compare(CompareOp::Eq, index, candidate);
                *old = self.select(is_match, new, *old);
            }
        }
        Ok(elements)
    }
}
