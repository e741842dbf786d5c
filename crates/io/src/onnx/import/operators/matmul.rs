//! Matmul, einsum and determinant operators.

use std::collections::HashMap;

use tensor_core::DType::I64;
use tensor_graph::{Dim, Expr, Result};

use super::elementwise::apply_as_float;
use super::{NodeContext, Operator, declare_single_output_op};
use crate::onnx::elimination::eliminate_column;
use crate::onnx::import::broadcast::{
    align_for_broadcast, broadcast_shapes, broadcast_symbolic_axes, constrain_dim, constrain_shape,
};
use crate::onnx::import::patterns;

pub(super) const OPERATORS: &[Operator] = &[
    declare_single_output_op("Det", "", |ctx| {
        ctx.first_input()?.with_f32_upcast(compute_determinant)
    }),
    declare_single_output_op("Einsum", "equation", lower_einsum),
    declare_single_output_op("Gemm", "alpha beta broadcast transA transB", lower_gemm),
    declare_single_output_op("GroupedMatMul", "transB", lower_grouped_matmul),
    declare_single_output_op("MatMul", "", |ctx| {
        let [a, b] = align_matmul_operands(ctx.first_input()?, ctx.input(1)?)?;
        Ok(patterns::match_attention(a, b, ctx.scope.evaluator).unwrap_or_else(|| a.matmul(b)))
    }),
];

/// Constrains the contraction dims of `a` and `b` to be equal, and aligns their batch dims.
pub(super) fn align_matmul_operands<'g>(a: Expr<'g>, b: Expr<'g>) -> Result<[Expr<'g>; 2]> {
    let ((left, last), right) = (a.shape_and_axis(-1)?, b.shape_and_axis(-1)?.0);
    let row = right.len().saturating_sub(2);
    ensure!(
        !left[last].is_provably_unequal(right[row]),
        "cannot multiply shapes {left} and {right}: expected [.., m, k] and [.., k, n]"
    );
    let inner = if left[last].fixed().is_some() { left[last] } else { right[row] };
    let batch = broadcast_shapes(&left[..last.saturating_sub(1)], &right[..row])?;
    let align = |x: Expr<'g>, axis| {
        let x = constrain_dim(x, axis, inner)?;
        let matrix: &[Dim] = &x.shape()?[x.rank()?.saturating_sub(2)..];
        broadcast_symbolic_axes(x, &[&batch[..], matrix].concat())
    };
    Ok([align(a, last)?, align(b, row)?])
}

fn compute_determinant(matrix: Expr<'_>) -> Result<Expr<'_>> {
    let (g, size) = (matrix.graph(), matrix.dim(-1));
    let matrix = constrain_dim(matrix, matrix.shape_and_axis(-2)?.1, size)?;
    let rows = g.arange(I64, size).unsqueeze(1);
    let (_, pivots) = g.scan([matrix]).over([rows]).run(|matrix, current| {
        let [next, pivot] = eliminate_column(matrix[0], rows, current[0]);
        ([next], [pivot.squeeze(-1).squeeze(-1)])
    })?;
    // The pivots after a zero pivot are NaN.
    Ok(pivots[0].equal(0.0).any(0).select(0.0, pivots[0].prod(0)))
}

fn lower_gemm<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let matrix = |index, transposed| {
        let x = ctx.input(index)?;
        let (rank, allows_any_rank) = (x.rank()?, index == 0 && ctx.opset() >= 29);
        ensure!(
            rank == 2 || allows_any_rank,
            "input {index} must have rank 2, got shape {}",
            x.shape()?
        );
        Ok(if ctx.get_bool_attribute(transposed)? && rank > 1 { x.t() } else { x })
    };
    let scale_by_attribute = |x, name| match ctx.get_float_attribute_or(name, 1.0)? {
        1.0 => Ok(x),
        scale => apply_as_float(x, |x| x * scale),
    };
    let [a, b] = align_matmul_operands(matrix(0, "transA")?, matrix(1, "transB")?)?;
    let matmul = scale_by_attribute(a.matmul(b), "alpha")?;
    match ctx.optional_input(2) {
        Some(c) if ctx.get_float_attribute_or("beta", 1.0)? != 0.0 => {
            align_for_broadcast([matmul, scale_by_attribute(c, "beta")?]).map(|[a, b]| a + b)
        }
        _ => Ok(matmul),
    }
}

/// Multiplies each row of input 0 by the weight matrices that input 2 selects for it.
fn lower_grouped_matmul<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (x, weights, groups) = (ctx.first_input()?, ctx.input(1)?, ctx.input(2)?.cast(I64));
    let ranks = [x.rank()?, weights.rank()?, groups.rank()?];
    ensure!(
        ranks == [2, 3, 2],
        "`input`, `weights` and `group_indices` must have ranks [2, 3, 2], got {ranks:?}"
    );
    let weights = if ctx.get_bool_attribute("transB")? { weights.t() } else { weights };
    let (x, groups) = (constrain_dim(x, 1, weights.dim(1))?, constrain_dim(groups, 0, x.dim(0))?);
    let shape = [x.dim(0), groups.dim(1), weights.dim(2)];
    x.with_f32_upcast(|x| {
        let dtype = x.dtype()?;
        // Gathering copies one matrix per selection, so it is used only for fewer selections than
        // groups.
        let y = if (groups.shape()?.count() - weights.dim(0)).is_negative() {
            x.unsqueeze(1).unsqueeze(1).matmul(weights.take(0, groups).cast(dtype)).squeeze(2)
        } else {
            let all_groups = x.matmul(weights.cast(dtype)).transpose(0, 1);
            all_groups.gather(1, groups.unsqueeze(2).broadcast_to(shape))
        };
        let Some(bias) = ctx.optional_input(3) else { return Ok(y) };
        let bias = constrain_shape(bias, &[weights.dim(0), weights.dim(2)])?;
        Ok(y + bias.take(0, groups).cast(dtype))
    })
}

fn lower_einsum<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (equation, mut operands) =
        (ctx.get_string_attribute_or("equation", "")?.replace(' ', ""), ctx.require_all_inputs()?);
    // The operand index, axis and label of each labelled axis.
    let mut labelled = Vec::new();
    let subscripts = equation.split("->").take(1).flat_map(|inputs| inputs.split(','));
    for (operand, (subscript, x)) in subscripts.zip(&operands).enumerate() {
        let (first, last) = subscript.split_once("...").unwrap_or((subscript, ""));
        let axes = 0..x.rank()?;
        let labels = axes.clone().zip(first.chars()).chain(axes.rev().zip(last.chars().rev()));
        labelled.extend(labels.map(|(axis, label)| (operand, axis, label)));
    }
    let mut dims = HashMap::new();
    for &(operand, axis, label) in &labelled {
        let len = dims.entry(label).or_insert(Dim::ONE);
        *len = broadcast_shapes(&[*len], &[operands[operand].dim(axis)])?[0];
    }
    for (operand, axis, label) in labelled {
        let shape = operands[operand].shape()?.with_dim(axis, dims[&label]);
        operands[operand] = broadcast_symbolic_axes(operands[operand], &shape)?.broadcast_to(shape);
    }
    Ok(ctx.graph().einsum(&equation, operands))
}
