//! Reduction sinking: replaces sums over iterations with one large op after the loop.
//!
//! A weight gradient becomes one matmul with a large `k`. An embedding gradient becomes one
//! `TakeAdd` of all gathered rows, instead of adding a full table in each iteration.

use rustc_hash::FxHashMap;
use tensor_core::DType;

use super::cost::{are_nodes_tiny, compute_max_hoisted_bytes};
use super::open::{Carry, LoopOutput, OpenLoop, collect_stacked_values};
use crate::ir::{AxisList, BinaryOp, LoopKind, NodeId, Op, ReduceOp, Type};
use crate::optimize::graph_utils::is_upcast;
use crate::optimize::{CostModel, ShapeBucket};
use crate::{Dim, Dims, Expr, Result};

const ADD: Op = Op::Binary(BinaryOp::Add);

/// The op that computes a term's sum over all iterations from stacked operands.
enum SunkOp<'g> {
    /// Holds the transposed lhs, and the rhs.
    Matmul([Expr<'g>; 2]),
    /// Holds the updates and their indices.
    TakeAdd([Expr<'g>; 2], usize, Dims),
    /// Holds the operand, and the axes that are summed.
    Sum([Expr<'g>; 1], AxisList),
}

/// A term of a sum over iterations.
struct SunkTerm<'g> {
    op: SunkOp<'g>,
    /// The views that the body applies to the result of `op`, innermost last.
    views: Vec<Expr<'g>>,
    /// The accumulator's dtype, which may be wider than that of `op`.
    dtype: DType,
}

/// The requested outputs of a loop, and the terms that were removed from its accumulators.
pub(super) struct SunkReductions<'g> {
    reads: Vec<LoopOutput<'g>>,
    terms: Vec<(Carry<'g>, SunkTerm<'g>)>,
}

impl<'g> SunkReductions<'g> {
    /// Removes from accumulator carries the terms that are cheaper to sum after the loop.
    pub(super) fn extract_from_loop(
        open_loop: &mut OpenLoop<'g>,
        reads: Vec<LoopOutput<'g>>,
        bucket: &ShapeBucket,
        cost: &CostModel,
    ) -> Result<Self> {
        let (rows, mut already_stacked) =
            (bucket.dim_size(open_loop.length), collect_stacked_values(&reads));
        let mut reductions = Self { reads, terms: Vec::new() };
        if open_loop.steps == LoopKind::While || rows < 2 {
            return Ok(reductions);
        }
        let (step, accumulators) = (
            open_loop.collect_body_nodes(&already_stacked)?,
            find_accumulators(open_loop, &already_stacked)?,
        );
        let is_tiny = are_nodes_tiny(open_loop.graph, &step, bucket, cost);
        let varies = |x: Expr<'g>| x.id().is_ok_and(|id| step.binary_search(&id).is_ok());
        already_stacked.extend(
            open_loop
                .sequences
                .iter()
                .filter(|_| open_loop.steps == LoopKind::Scan)
                .map(|row| row.inner),
        );
        // A counted loop may execute far fewer iterations than it has rows, but the sunk op would
        // process every row. That is profitable only for an embedding table.
        let is_sinkable = |term: &SunkTerm<'g>| {
            open_loop.steps == LoopKind::Scan || matches!(term.op, SunkOp::TakeAdd(..))
        };
        let mut remaining: Vec<_> = accumulators.iter().map(|(_, terms)| terms.clone()).collect();
        // The first pass decides what to stack. The second sinks terms that need no extra memory.
        for may_stack in [!is_tiny, false] {
            for ((carry, _), terms) in accumulators.iter().zip(&mut remaining) {
                terms.retain(|&x| {
                    let (term_bytes, term) =
                        (bucket.expr_bytes(x), SunkTerm::match_sinkable_term(x, &already_stacked));
                    let Some(term) =
                        term.filter(is_sinkable).filter(|_| term_bytes > 0 && varies(x))
                    else {
                        return true;
                    };
                    if !preserves_zero_sign(open_loop.carries[*carry].initial, x) {
                        return true;
                    }
                    // In the loop, each iteration reads and writes the whole accumulator.
                    let byte_limit =
                        term_bytes.saturating_mul(2).min(compute_max_hoisted_bytes(cost) / rows);
                    let byte_limit = if may_stack && !matches!(term.op, SunkOp::Sum(..)) {
                        byte_limit
                    } else {
                        0
                    };
                    let stays_in_loop =
                        term.op.count_extra_stacked_bytes(&already_stacked, bucket) > byte_limit;
                    if !stays_in_loop {
                        already_stacked.extend(term.op.per_iteration_operands());
                        reductions.terms.push((open_loop.carries[*carry], term));
                    }
                    stays_in_loop
                });
            }
        }
        for ((carry, terms), remaining) in accumulators.iter().zip(remaining) {
            let carry = &mut open_loop.carries[*carry];
            if remaining.len() < terms.len() {
                carry.next = remaining.into_iter().fold(carry.current, |sum, term| sum + term);
            }
        }
        Ok(reductions)
    }

    /// Returns the outputs that the rewritten loop must produce.
    pub(super) fn required_outputs(&self, open_loop: &OpenLoop<'g>) -> Vec<LoopOutput<'g>> {
        // An accumulator with no remaining terms needs no carry.
        let unchanged =
            open_loop.carries.iter().filter(|x| x.next.is(x.current) && !self.terms.is_empty());
        let original = self.reads.iter().map(|&read| {
            unchanged
                .clone()
                .find(|x| read.is_final_value_of(x))
                .map_or(read, |x| LoopOutput::Outer(x.initial))
        });
        let rows = self.terms.iter().flat_map(|(_, term)| term.op.per_iteration_operands());
        original.chain(rows.map(|&x| LoopOutput::Stacked(x))).collect()
    }

    /// Computes the original outputs from the values of [`Self::required_outputs`].
    pub(super) fn add_sunk_terms(self, mut outputs: Vec<Expr<'g>>) -> Result<Vec<Expr<'g>>> {
        let mut stacks = outputs.split_off(self.reads.len()).into_iter();
        for (carry, term) in &self.terms {
            let total = term.sum_over_iterations(&Vec::from_iter(
                stacks.by_ref().take(term.op.per_iteration_operands().len()),
            ))?;
            let sums = outputs
                .iter_mut()
                .zip(&self.reads)
                .filter(|(_, read)| read.is_final_value_of(carry));
            sums.for_each(|(sum, _)| *sum = sum.add_skipping_zero(total));
        }
        Ok(outputs)
    }
}

/// Returns whether sinking `term` keeps the sign of a zero total, where that sign is specified.
/// Adding only -0 to an `initial` of -0 gives -0, but a sunk sum of zeros is +0.
fn preserves_zero_sign(initial: Expr<'_>, term: Expr<'_>) -> bool {
    let is_unspecified = term.to_node().is_ok_and(|node| {
        node.origin.is_gradient()
            || !node.dtype.is_float()
            || matches!(node.op, Op::MatMul | Op::IndexAdd { .. } | Op::Reduce { .. })
    });
    is_unspecified || initial.as_splat_f64().is_some_and(|x| x.to_bits() != (-0.0_f64).to_bits())
}

/// Returns the index of each carry that the body only adds to, with the terms that it adds.
pub(super) fn find_accumulators<'g>(
    open_loop: &OpenLoop<'g>,
    results: &[Expr<'g>],
) -> Result<Vec<(usize, Vec<Expr<'g>>)>> {
    let (g, mut readers) = (open_loop.graph, FxHashMap::<NodeId, u32>::default());
    let roots = open_loop.carries.iter().map(|carry| &carry.next).chain(results);
    let mut read = roots.map(|root| root.id()).collect::<Result<Vec<_>>>()?;
    open_loop.collect_body_nodes(results)?.iter().for_each(|&id| read.extend(&g.node(id).operands));
    read.into_iter().for_each(|id| *readers.entry(id).or_default() += 1);
    let is_read_once = |x: Expr<'g>| x.id().is_ok_and(|id| readers.get(&id) == Some(&1));

    let terms_of = |carry: &Carry<'g>| {
        let (mut terms, mut pending) = (Vec::new(), vec![carry.next]);
        while let Some(x) = pending.pop() {
            match x.match_op(&ADD).filter(|_| is_read_once(x)) {
                Some([a, b]) => pending.extend([b, a]),
                None => terms.push(x),
            }
        }
        let carry_index = terms.iter().position(|term| term.is(carry.current))?;
        is_read_once(terms.remove(carry_index)).then_some(terms)
    };
    Ok(open_loop
        .carries
        .iter()
        .enumerate()
        .filter_map(|(index, carry)| Some((index, terms_of(carry)?)))
        .collect())
}

impl<'g> SunkTerm<'g> {
    /// Matches `x` against the sinkable ops. Values in `already_stacked` are stacked anyway.
    fn match_sinkable_term(mut x: Expr<'g>, already_stacked: &[Expr<'g>]) -> Option<Self> {
        let (mut views, dtype) = (Vec::new(), x.dtype().ok()?);
        loop {
            let node = x.to_node().ok()?;
            let operand = |index: usize| x.graph.expr(node.operands[index]);
            let op = match node.op {
                _ if already_stacked.iter().any(|other| other.is(x)) => {
                    SunkOp::Sum([x], AxisList::new())
                }
                Op::Cast if is_upcast(operand(0).dtype().ok()?, node.dtype) => {
                    x = operand(0);
                    continue;
                }
                Op::Reshape | Op::Permute(_) => {
                    views.push(std::mem::replace(&mut x, operand(0)));
                    continue;
                }
                Op::MatMul if node.shape.len() == 2 => SunkOp::Matmul([operand(0).t(), operand(1)]),
                Op::Binary(BinaryOp::Mul) => match_outer_product(operand(0), operand(1))?,
                Op::IndexAdd { axis } => {
                    SunkOp::TakeAdd([operand(0), operand(1)], axis, node.shape)
                }
                Op::Reduce { op: ReduceOp::Sum, ref axes } => {
                    SunkOp::Sum([operand(0)], axes.clone())
                }
                _ => return None,
            };
            return Some(Self { op, views, dtype });
        }
    }

    /// Returns the sum over all iterations, given the stacked operands of `op`.
    fn sum_over_iterations(&self, stacks: &[Expr<'g>]) -> Result<Expr<'g>> {
        let upcast = || stacks[0].cast(self.dtype);
        let total = match &self.op {
            // An f32 matmul accumulates in blocks, so it is no less accurate than the loop.
            SunkOp::Matmul(_) => {
                let [left, right] = [0, 1].map(|index| stacks[index].upcast_half().merge_axes(0));
                left.t().matmul(right).cast(self.dtype)
            }
            SunkOp::TakeAdd(_, axis, shape) => {
                let (values, op) = (upcast().move_axis(0, *axis), Op::IndexAdd { axis: *axis });
                values.merge_axes(*axis).apply_op_with_shape(
                    op,
                    &[stacks[1].flatten(0)],
                    shape.clone(),
                )?
            }
            SunkOp::Sum(_, axes) => {
                let axes = std::iter::once(0).chain(axes.iter().map(|axis| axis + 1));
                upcast().apply_reduce(ReduceOp::Sum, &axes.collect())?.squeeze(0)
            }
        };
        self.views.iter().rev().try_fold(total, |total, view| {
            let view = view.to_node()?;
            total.graph.add_op(view.op.clone(), &[total], Some(Type::new(self.dtype, view.shape)))
        })
    }
}

impl<'g> SunkOp<'g> {
    fn per_iteration_operands(&self) -> &[Expr<'g>] {
        match self {
            Self::Matmul(rows) | Self::TakeAdd(rows, ..) => rows,
            Self::Sum(rows, _) => rows,
        }
    }

    /// Returns the bytes that each iteration must stack in addition to `already_stacked`.
    fn count_extra_stacked_bytes(
        &self,
        already_stacked: &[Expr<'g>],
        bucket: &ShapeBucket,
    ) -> usize {
        let new = self
            .per_iteration_operands()
            .iter()
            .filter(|row| !already_stacked.iter().any(|other| other.is(**row)));
        new.fold(0, |bytes, &row| bytes.saturating_add(bucket.expr_bytes(row)))
    }
}

/// Matches a broadcast column times a broadcast row.
fn match_outer_product<'g>(a: Expr<'g>, b: Expr<'g>) -> Option<SunkOp<'g>> {
    let ([column], [row]) = (a.match_op(&Op::Broadcast)?, b.match_op(&Op::Broadcast)?);
    let is_outer_product = a.rank().ok()? == 2
        && column.shape().ok()?[..] == [a.dim(0), Dim::ONE]
        && row.shape().ok()?[..] == [Dim::ONE, a.dim(1)];
    is_outer_product.then(|| SunkOp::Matmul([column.t(), row]))
}
