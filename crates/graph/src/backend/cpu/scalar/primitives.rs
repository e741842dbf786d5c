//! Expands each primitive into scalar operations.

use tensor_core::DType::{Bool, F64, I64};
use tensor_core::{Layout, Scalar, Shape, with_element};

use super::builder::CodeBuilder;
use super::code::Value;
use super::elements::{ScalarTensor, iter_element_offsets};
use super::fault::FaultKind;
use crate::error::bail;
use crate::ir::{BinaryOp, CompareOp, Node, Op, ReduceOp};
use crate::{Result, ScatterMode};

impl CodeBuilder {
    pub(super) fn build_primitive(
        &mut self,
        node: &Node<Shape>,
        operands: &[ScalarTensor],
    ) -> Result<ScalarTensor> {
        let (dtype, shape) = (node.dtype, &node.shape);
        self.ignores_zero_sign =
            node.origin.is_gradient() || matches!(node.op, Op::MatMul | Op::Linalg(_));
        let layout = match (&node.op, operands) {
            (Op::Reshape, [x]) => return self.reshape(x, shape),
            (_, [_, x, _]) if is_redundant_select(node) => return Ok(x.clone()),
            (Op::Permute(axes), [x]) => x.layout.permute(axes)?,
            (Op::Broadcast, [x]) => x.layout.broadcast_to(shape)?,
            (&Op::Flip { axis }, [x]) => x.layout.flip(axis)?,
            (&Op::Slice { axis, start, step }, [x]) => {
                x.layout.slice(axis, start.as_concrete(), shape[axis], step)?
            }
            _ => {
                return Ok(ScalarTensor::new(dtype, shape, self.compute_elements(node, operands)?));
            }
        };
        Ok(operands[0].with_layout(layout))
    }

    /// Returns the elements of a non-view `node`, in row-major order.
    fn compute_elements(
        &mut self,
        node: &Node<Shape>,
        operands: &[ScalarTensor],
    ) -> Result<Vec<Value>> {
        let (dtype, out) = (node.dtype, &Layout::contiguous(&node.shape));
        Ok(match (&node.op, operands) {
            (Op::Literal(number), []) => vec![self.constant(dtype, number.0)],
            (Op::Iota, []) => (0..out.len()).map(|i| self.constant(dtype, i)).collect(),
            (Op::Constant(tensor), []) => with_element!(dtype, T => {
                tensor.iter::<T>()?.map(|x| self.constant(dtype, Scalar::from(x))).collect()
            }),

            (&Op::Unary(op), [x]) => self.map_elements([x], |w, [x]| w.unary(op, x)),
            (&Op::Binary(op), [a, b]) => {
                self.map_elements([a, b], |w, [a, b]| w.build_checked_binary_op(op, a, b))
            }
            (&Op::Compare(op), [a, b]) => {
                self.map_elements([a, b], |w, [a, b]| w.compare(op, a, b))
            }
            (Op::Select, [c, a, b]) => {
                self.map_elements([c, a, b], |w, [c, a, b]| w.select(c, a, b))
            }
            (Op::Cast, [x]) => self.map_elements([x], |w, [x]| w.cast(x, dtype)),

            (Op::Reduce { op, axes }, [x]) => {
                let (op, identity) = get_reduction_op_and_identity(*op);
                let identity =
                    self.constant(dtype, if dtype == Bool { identity.max(0.0) } else { identity });
                let values = self.load_elements(x);
                let slices = split_into_reduction_slices(&values, x.shape(), axes)?;
                let reduce = |slice: &Vec<_>| match self.reduce_as_balanced_tree(op, slice) {
                    // A sum starts at +0, as in the vector kernel.
                    Some(sum) if op == BinaryOp::Add && slice.len() > 1 => {
                        self.binary(op, sum, identity)
                    }
                    result => result.unwrap_or(identity),
                };
                slices.iter().map(reduce).collect()
            }
            (&Op::ArgReduce { op, axis }, [x]) => {
                let values = self.load_elements(x);
                split_into_reduction_slices(&values, x.shape(), &[axis])?
                    .iter()
                    .map(|slice| self.build_arg_reduce(op, slice))
                    .collect()
            }
            (&Op::CumulativeReduce { op: ReduceOp::Sum, axis }, [x]) => {
                // Floats accumulate in `f64`, as in the vector kernel.
                let accumulator_dtype = if dtype.is_float() { F64 } else { dtype };
                let mut sums = self.map_elements([x], |w, [x]| w.cast(x, accumulator_dtype));
                for slice in
                    split_into_reduction_slices(&iter_element_offsets(out), x.shape(), &[axis])?
                {
                    for pair in slice.windows(2) {
                        sums[pair[1]] = self.binary(BinaryOp::Add, sums[pair[0]], sums[pair[1]]);
                    }
                }
                sums.into_iter().map(|sum| self.cast(sum, dtype)).collect()
            }

            (&Op::Pad { axis, start, step }, [x]) => {
                let mut elements = vec![self.constant(dtype, 0); out.len()];
                self.write_elements(
                    x,
                    &out.slice(axis, start.as_concrete(), x.shape()[axis], step)?,
                    &mut elements,
                );
                elements
            }
            (&Op::Concat { axis }, parts) => {
                let (mut elements, mut start) = (vec![self.constant(dtype, 0); out.len()], 0);
                for part in parts {
                    self.write_elements(
                        part,
                        &out.slice(axis, start, part.shape()[axis], 1)?,
                        &mut elements,
                    );
                    start += part.shape()[axis];
                }
                elements
            }

            (&Op::Take { axis } | &Op::Gather { axis }, [x, indices]) => {
                let indices =
                    self.check_and_broadcast_indices(indices, x.shape()[axis], axis, &node.shape)?;
                self.gather(x, axis, &indices)?
            }
            (&Op::IndexAdd { axis }, [values, indices]) => {
                let indices = self.check_and_broadcast_indices(
                    indices,
                    node.shape[axis],
                    axis,
                    values.shape(),
                )?;
                let zeros = self.zeros(dtype, &node.shape)?;
                self.scatter(&zeros, axis, [&indices, values], ScatterMode::Add)?
            }
            (&Op::Scatter { axis, mode }, [base, indices, values]) => {
                let indices = self.check_and_broadcast_indices(
                    indices,
                    node.shape[axis],
                    axis,
                    values.shape(),
                )?;
                self.scatter(base, axis, [&indices, values], mode)?
            }

            (&Op::SearchSorted { is_right }, [sequences, values]) => {
                self.search_sorted(sequences, values, is_right)?
            }

            (Op::MatMul, [a, b]) => self.matmul(a, b)?,
            (&Op::Linalg(op), _) => self.build_linalg(op, operands, out.len()),
            (op, _) => bail!("{} has no scalar form", op.name()),
        })
    }

    pub(super) fn map_elements<const N: usize>(
        &mut self,
        operands: [&ScalarTensor; N],
        mut apply: impl FnMut(&mut Self, [Value; N]) -> Value,
    ) -> Vec<Value> {
        let values = operands.map(|x| self.load_elements(x));
        (0..values[0].len()).map(|index| apply(self, values.each_ref().map(|x| x[index]))).collect()
    }

    /// Reduces `values` as a balanced tree, for instruction-level parallelism.
    pub(super) fn reduce_as_balanced_tree(
        &mut self,
        op: BinaryOp,
        values: &[Value],
    ) -> Option<Value> {
        if values.len() <= 1 {
            return values.first().copied();
        }
        let (left, right) = values.split_at(values.len() / 2);
        let (left, right) =
            (self.reduce_as_balanced_tree(op, left)?, self.reduce_as_balanced_tree(op, right)?);
        Some(self.binary(op, left, right))
    }

    fn build_checked_binary_op(&mut self, op: BinaryOp, a: Value, b: Value) -> Value {
        let failure_condition = match op {
            _ if self.dtype(b).is_float() => None,
            BinaryOp::Div | BinaryOp::Rem | BinaryOp::Mod => {
                Some((CompareOp::Eq, FaultKind::DivisionByZero(op.name())))
            }
            BinaryOp::Pow => Some((CompareOp::Lt, FaultKind::NegativeExponent)),
            _ => None,
        };
        if let Some((comparison, kind)) = failure_condition {
            let zero = self.constant(self.dtype(b), 0);
            let failed = self.compare(comparison, b, zero);
            let exponent = (op == BinaryOp::Pow).then(|| self.cast(b, I64));
            self.emit_failure_check(failed, kind, exponent);
        }
        self.binary(op, a, b)
    }

    /// Returns the index of the first minimum or maximum, or of the first NaN.
    fn build_arg_reduce(&mut self, op: ReduceOp, slice: &[Value]) -> Value {
        let no_better = if op == ReduceOp::Max { CompareOp::Le } else { CompareOp::Ge };
        let (mut best, mut best_index) = (slice[0], self.constant(I64, 0));
        for (candidate, &value) in slice.iter().enumerate().skip(1) {
            let loses = self.compare(no_better, value, best);
            let is_nan = self.compare(CompareOp::Ne, best, best);
            let (stays, candidate) =
                (self.binary(BinaryOp::Or, loses, is_nan), self.constant(I64, candidate));
            (best, best_index) =
                (self.select(stays, best, value), self.select(stays, best_index, candidate));
        }
        best_index
    }

    fn write_elements(&mut self, x: &ScalarTensor, layout: &Layout, elements: &mut [Value]) {
        iter_element_offsets(layout)
            .into_iter()
            .zip(self.load_elements(x))
            .for_each(|(index, value)| elements[index] = value);
    }

    fn matmul(&mut self, a: &ScalarTensor, b: &ScalarTensor) -> Result<Vec<Value>> {
        let last = a.shape().rank() - 1;
        let (left, right) = (self.load_elements(a), self.load_elements(b));
        let (rows, columns) = (
            split_into_reduction_slices(&left, a.shape(), &[last])?,
            split_into_reduction_slices(&right, b.shape(), &[last - 1])?,
        );
        let (height, width) = (a.shape()[last - 1], b.shape()[last]);
        let (zero, mut sums) = (self.constant(a.dtype, 0), Vec::new());
        for (index, row) in rows.iter().enumerate() {
            for column in &columns[index / height * width..][..width] {
                let pairs = row.iter().zip(column);
                let products: Vec<_> =
                    pairs.map(|(&a, &b)| self.binary(BinaryOp::Mul, a, b)).collect();
                sums.push(self.reduce_as_balanced_tree(BinaryOp::Add, &products).unwrap_or(zero));
            }
        }
        Ok(sums)
    }
}

/// Returns whether `node` selects between a value and itself, and so aliases that value.
pub(super) fn is_redundant_select<S>(node: &Node<S>) -> bool {
    node.op == Op::Select && node.operands[1] == node.operands[2]
}

/// Returns the binary op of a reduction and its identity. Casting the identity saturates.
fn get_reduction_op_and_identity(op: ReduceOp) -> (BinaryOp, f64) {
    match op {
        ReduceOp::Sum => (BinaryOp::Add, 0.0),
        ReduceOp::Prod => (BinaryOp::Mul, 1.0),
        ReduceOp::Min => (BinaryOp::Min, f64::INFINITY),
        ReduceOp::Max => (BinaryOp::Max, f64::NEG_INFINITY),
    }
}

/// Splits row-major `values` into slices along `axes`, one per index of the other axes.
fn split_into_reduction_slices<T: Copy>(
    values: &[T],
    shape: &Shape,
    axes: &[usize],
) -> Result<Vec<Vec<T>>> {
    let mut order: Vec<_> = (0..shape.rank()).filter(|axis| !axes.contains(axis)).collect();
    let [count, len] =
        [&order[..], axes].map(|axes| axes.iter().map(|&axis| shape[axis]).product());
    order.extend(axes);
    let elements = iter_element_offsets(&Layout::contiguous(shape).permute(&order)?);
    let slice_index = |slice_index: usize| {
        elements[slice_index * len..][..len].iter().map(|&index| values[index]).collect()
    };
    Ok((0..count).map(slice_index).collect())
}
