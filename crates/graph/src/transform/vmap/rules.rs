//! The batching rule of each primitive, for nodes with at least one batched operand.

use super::batch::{Batcher, MappedValue, move_axis_or_reshape};
use super::matmul;
use crate::error::bail;
use crate::ir::{Node, Op, Type};
use crate::{Expr, Result, ScatterMode};

impl<'g> Batcher<'g> {
    /// Builds `node` with a leading batch axis. Most ops only need their axis attributes
    /// incremented.
    #[deny(clippy::wildcard_enum_match_arm)]
    pub(super) fn vectorize_node(
        self,
        node: &Node,
        operands: &[MappedValue<'g>],
    ) -> Result<Expr<'g>> {
        let (mut op, ty) = (node.op.clone(), self.batched_type(node));
        match &mut op {
            Op::Unary(_)
            | Op::Binary(_)
            | Op::Compare(_)
            | Op::Select
            | Op::Cast
            | Op::Complex
            | Op::ComplexPart { .. }
            | Op::BitCast
            | Op::StopGradient
            | Op::Variable
            | Op::Reshape
            | Op::Broadcast
            | Op::Normalize { .. } => {}

            Op::ArgReduce { axis, .. }
            | Op::CumulativeReduce { axis, .. }
            | Op::ArgSort { axis, .. }
            | Op::Slice { axis, .. }
            | Op::Flip { axis }
            | Op::Pad { axis, .. }
            | Op::Concat { axis }
            | Op::Gather { axis }
            | Op::Scatter { axis, .. }
            | Op::Softmax { axis }
            | Op::LogSoftmax { axis } => *axis += 1,
            Op::Reduce { axes, .. } | Op::Norm { axes, .. } => {
                axes.iter_mut().for_each(|axis| *axis += 1)
            }
            Op::Permute(axes) => {
                *axes = [0].into_iter().chain(axes.iter().map(|a| a + 1)).collect()
            }

            Op::Take { axis } => return self.vectorize_take(*axis, operands[0], operands[1], ty),
            Op::IndexAdd { axis } => {
                return self.vectorize_index_add(*axis, operands[0], operands[1], ty);
            }

            Op::Fourier { kind, axis } => {
                // The real/imag axis of a complex side stays before the batch axis.
                let swapped =
                    |x: Expr<'g>, has_parts| if has_parts { x.transpose(0, 1) } else { x };
                let ([reads, writes], x) = (kind.complex_operand_and_result(), operands[0].expr);
                let len =
                    if writes { x.dim(*axis + 1 + usize::from(reads)) } else { node.shape[*axis] };
                return Ok(swapped(
                    swapped(x, reads).apply_fourier(*kind, *axis + 1, len)?,
                    writes,
                ));
            }

            Op::CustomVjp(rule) => {
                let (explicit, captured) = operands.split_at(1 + rule.outputs.len());
                let explicit = self.ensure_all_batched(explicit);
                return self.graph.attach_custom_vjp(explicit[0], &explicit[1..], |xs, y, dy| {
                    let batched = [&[dy, y], xs].concat().into_iter().map(MappedValue::batched);
                    let arguments: Vec<_> = batched.chain(captured.iter().copied()).collect();
                    Ok(self.ensure_all_batched(&self.vectorize_graph(rule, &arguments)?))
                });
            }

            Op::LinearSolve { rule, is_adjoint } => {
                let vectors = [0, 1].map(|index| self.ensure_batched(operands[index]));
                return self.graph.attach_linear_solve(vectors, *is_adjoint, |v| {
                    let arguments = [&[MappedValue::batched(v)], &operands[2..]].concat();
                    Ok(self.ensure_all_batched(&self.vectorize_graph(rule, &arguments)?))
                });
            }

            Op::MatMul if !operands[1].is_batched => {
                return matmul::matmul_unbatched_rhs(operands[0].expr, operands[1].expr);
            }
            Op::MatMul if !operands[0].is_batched => {
                return matmul::matmul_unbatched_lhs(operands[0].expr, operands[1].expr);
            }
            Op::GroupedMatMul if !operands[1].is_batched && !operands[2].is_batched => {
                let [x, weights, group_sizes] = [0, 1, 2].map(|index| operands[index].expr);
                // Interleaving the batch elements keeps the rows sorted by group.
                let rows = x.transpose(0, 1).merge_axes(0);
                let products = rows.grouped_matmul(weights, group_sizes * self.batch_size);
                let shape = [node.shape[0], self.batch_size, node.shape[1]];
                return Ok(products.reshape(shape).transpose(0, 1));
            }
            Op::Linalg(op) if op.has_rhs() && !operands[0].is_batched => {
                return matmul::solve_unbatched_matrix(*op, operands[0].expr, operands[1].expr);
            }
            Op::MatMul | Op::Linalg(_) => {}

            Op::Conv { .. } | Op::ConvInputGrad { .. } if !operands[1].is_batched => {
                return self.vectorize_by_merging_batch(
                    node,
                    &[operands[0].expr],
                    &[operands[1].expr],
                );
            }
            Op::SearchSorted { .. } if !operands[0].is_batched => {
                let [rows, width] = [node.shape[0], node.shape[1]];
                let values = move_axis_or_reshape(operands[1].expr, 0, 1)?.merge_axes(1);
                let counts = operands[0].expr.apply_op(op, &[values])?;
                return move_axis_or_reshape(counts.reshape([rows, self.batch_size, width]), 1, 0);
            }
            Op::SearchSorted { .. }
            | Op::MaxPool(_)
            | Op::MaxPoolScatter(_)
            | Op::MaxPoolGather(_)
            | Op::Unfold(_)
            | Op::Fold(_)
            | Op::CachedAttention { .. } => {
                return self.vectorize_by_merging_batch(
                    node,
                    &self.ensure_all_batched(operands),
                    &[],
                );
            }

            Op::Conv { .. }
            | Op::ConvInputGrad { .. }
            | Op::ConvWeightGrad { .. }
            | Op::ConjugateGradients { .. }
            | Op::SparseSolve { .. }
            | Op::GroupedMatMul
            | Op::GroupedMatMulWeightGrad
            | Op::IntegerMatMul
            | Op::Custom(_) => return Ok(self.vectorize_with_scan(node, operands)?[0]),

            // These have no operands, or have multiple results, or read one.
            Op::Input(_)
            | Op::Parameter(_)
            | Op::Constant(_)
            | Op::Literal(_)
            | Op::Size(_)
            | Op::Iota
            | Op::Random { .. }
            | Op::Argument(_)
            | Op::BindDim(_)
            | Op::Scan(_)
            | Op::Attention(_)
            | Op::AttentionGrad(_)
            | Op::Output(_) => bail!("{} has no batching rule", node.op.name()),
        }
        self.graph.add_op(op, &self.ensure_all_batched(operands), Some(ty))
    }

    /// Builds the results of a `node` that has multiple.
    pub(super) fn vectorize_results(
        self,
        node: &Node,
        operands: &[MappedValue<'g>],
    ) -> Result<Vec<MappedValue<'g>>> {
        let results = match &node.op {
            Op::Scan(body) => return self.vectorize_loop(body, operands),
            // Axis 0 of each operand and result is a batch axis, which merges with the new one.
            op @ (Op::Attention(_) | Op::AttentionGrad(_)) => {
                let merged = self.ensure_all_batched(operands).into_iter().map(|x| x.merge_axes(0));
                let batch_dims = [self.batch_size, node.shape[0]];
                let results = self.graph.add_results(op.clone(), &merged.collect::<Vec<_>>())?;
                let split_batch = |x: Expr<'g>| Ok(x.reshape(x.shape()?.splice(0..1, &batch_dims)));
                results.into_iter().map(split_batch).collect::<Result<_>>()?
            }
            _ => self.vectorize_with_scan(node, operands)?,
        };
        Ok(results.into_iter().map(MappedValue::batched).collect())
    }

    /// Returns the type of `node` with a leading batch axis.
    fn batched_type(self, node: &Node) -> Type {
        Type::new(node.dtype, node.shape.splice(0..0, &[self.batch_size]))
    }

    fn vectorize_take(
        self,
        axis: usize,
        x: MappedValue<'g>,
        indices: MappedValue<'g>,
        ty: Type,
    ) -> Result<Expr<'g>> {
        if !indices.is_batched {
            return Ok(x.expr.take(axis + 1, indices.expr));
        } else if x.is_batched {
            return Ok(x.expr.gather(axis + 1, broadcast_indices(indices.expr, axis + 1, &ty)));
        }
        let (x, all) = (x.expr, indices.expr.flatten(0));
        let is_identity = all.match_op::<0>(&Op::Iota).is_some() && all.dim(0) == x.dim(axis);
        let taken = if is_identity { x } else { x.take(axis, all) };
        move_axis_or_reshape(
            taken.reshape(x.shape()?.splice(axis..axis + 1, &indices.expr.shape()?)),
            axis,
            0,
        )
    }

    fn vectorize_index_add(
        self,
        axis: usize,
        values: MappedValue<'g>,
        indices: MappedValue<'g>,
        ty: Type,
    ) -> Result<Expr<'g>> {
        let (g, values, axis) = (self.graph, self.ensure_batched(values), axis + 1);
        if !indices.is_batched {
            return g.add_op(Op::IndexAdd { axis }, &[values, indices.expr], Some(ty));
        }
        let indices = broadcast_indices(indices.expr, axis, &values.ty()?);
        Ok(g.zeros(ty.dtype, ty.shape).scatter(axis, indices, values, ScatterMode::Add))
    }

    /// Batches an op that has its own batch on axis 0, by merging the two batch axes.
    fn vectorize_by_merging_batch(
        self,
        node: &Node,
        batches: &[Expr<'g>],
        unbatched: &[Expr<'g>],
    ) -> Result<Expr<'g>> {
        let batches = batches.iter().map(|x| x.merge_axes(0));
        let operands: Vec<_> = batches.chain(unbatched.iter().copied()).collect();
        let ty = Type::new(node.dtype, node.shape.with_dim(0, self.batch_size * node.shape[0]));
        Ok(self
            .graph
            .add_op(node.op.clone(), &operands, Some(ty))?
            .reshape(self.batched_type(node).shape))
    }

    /// Batches an op without batch support, by scanning over the batch elements.
    fn vectorize_with_scan(
        self,
        node: &Node,
        operands: &[MappedValue<'g>],
    ) -> Result<Vec<Expr<'g>>> {
        let batches: Vec<_> = operands.iter().filter(|x| x.is_batched).map(|x| x.expr).collect();
        let builder = self.graph.scan([]).over(batches).begin_body()?;
        let mut rows = builder.row_arguments.iter().copied();
        let item = |x: &MappedValue<'g>| if x.is_batched { rows.next() } else { Some(x.expr) };
        let item: Vec<_> = operands.iter().filter_map(item).collect();
        let result = self.graph.add_op(node.op.clone(), &item, Some(node.ty()))?;
        let results =
            if node.op.has_multiple_results() { result.read_results()? } else { vec![result] };
        Ok(builder.finish(&[], &results)?.1)
    }
}

/// Broadcasts each batch element's index vector along `axis` to the shape of `ty`.
fn broadcast_indices<'g>(indices: Expr<'g>, axis: usize, ty: &Type) -> Expr<'g> {
    let length = |dim_index: usize| {
        if dim_index == 0 || dim_index == axis { ty.shape[dim_index] } else { 1.into() }
    };
    indices.reshape((0..ty.shape.len()).map(length).collect::<Vec<_>>()).broadcast_to(&ty.shape)
}
