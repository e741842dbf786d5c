//! Branches and scans.

use std::cell::RefCell;

use tensor_core::DType::I64;
use tensor_core::Position;
use tensor_graph::{Dim, Dims, Expr, Padding, Result};

use super::index::wrap_negative_indices;
use super::{NodeContext, Operator, declare_generic_value_op, declare_multi_output_op};
use crate::onnx::import::broadcast::{constrain_dim, constrain_shape};
use crate::onnx::import::context::require_some;
use crate::onnx::import::shape_element::ShapeElement;
use crate::onnx::import::value::{OnnxValue, require_tensors, wrap_tensors_as_values};

pub(super) const OPERATORS: &[Operator] = &[
    declare_generic_value_op("If", "then_branch else_branch", lower_if),
    declare_multi_output_op(
        "Scan",
        "body num_scan_inputs scan_input_axes scan_input_directions \
         scan_output_axes scan_output_directions",
        lower_scan,
    ),
];

/// Lowers `If`. If the condition is constant, only the taken branch is built.
fn lower_if<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<OnnxValue<'g>>> {
    let (condition, taken) = (ctx.first_input()?, ctx.to_shape_element(ctx.first_input()?)?);
    let build = |is_true: bool| {
        ctx.scope.lower_subgraph(
            ctx.get_graph_attribute(if is_true { "then_branch" } else { "else_branch" })?,
            &[],
        )
    };
    if let Some(taken) = taken.as_constant() {
        return build(taken != 0);
    }
    let shapes = RefCell::new(Vec::new());
    let build_branches = |max_shapes: &[Dims]| {
        let padded = |is_true| {
            let mut results = require_tensors(&build(is_true)?)?;
            shapes
                .borrow_mut()
                .push(results.iter().map(|x| x.shape()).collect::<Result<Vec<_>>>()?);
            results
                .iter_mut()
                .zip(max_shapes)
                .for_each(|(x, max_shape)| *x = pad_to_shape(*x, max_shape));
            Ok(results)
        };
        ctx.graph().cond(condition, || padded(true), || padded(false))
    };
    let results = build_branches(&[]);
    let [then_shapes, else_shapes] = match <[_; 2]>::try_from(shapes.take()) {
        Ok([then_shapes, else_shapes])
            if then_shapes != else_shapes
                && then_shapes.iter().map(|x| x.len()).eq(else_shapes.iter().map(|x| x.len())) =>
        {
            [then_shapes, else_shapes]
        }
        _ => return Ok(wrap_tensors_as_values(&results?)),
    };
    // Pad the results of both branches to a common shape, then crop to that of the taken branch.
    let combine_dims = |choose: &dyn Fn(Dim, Dim) -> Dim| -> Vec<Dims> {
        let combine_shapes = |(then_shapes, else_shapes): (&Dims, &Dims)| {
            then_shapes.iter().zip(else_shapes.iter()).map(|(&a, &b)| choose(a, b)).collect()
        };
        then_shapes.iter().zip(&else_shapes).map(combine_shapes).collect()
    };
    let (results, taken) = (build_branches(&combine_dims(&|a, b| a.max(b)))?, taken.to_dim()?);
    let cropped = results.into_iter().zip(combine_dims(&|a, b| b + (a - b) * taken));
    Ok(cropped.map(|(x, shape)| OnnxValue::Tensor(crop_to_shape(x, &shape))).collect())
}

/// Calls `build` with `axis`, resolved against `rank`. If `axis` is data-dependent, every axis is
/// built, and one result is selected at run time.
pub(super) fn lower_with_dynamic_axis<'g>(
    ctx: &NodeContext<'_, 'g>,
    axis: ShapeElement<'g>,
    rank: usize,
    build: impl Fn(usize) -> Result<Expr<'g>>,
) -> Result<Expr<'g>> {
    if let Some(axis) = axis.as_constant() {
        return build(axis.axis("axis", rank)?);
    }
    let (g, candidates) = (ctx.graph(), (0..rank).map(build).collect::<Result<Vec<_>>>()?);
    let axis = wrap_negative_indices(axis.to_expr(g), rank.into());
    let (mut max_shape, mut shape) = (
        require_some(candidates.first(), "an input of rank 1 or more, got a scalar")?.shape()?,
        candidates[0].shape()?,
    );
    for (index, x) in candidates.iter().enumerate() {
        for (dim_index, &len) in x
            .shape()?
            .iter()
            .enumerate()
            .filter(|&(dim_index, &len)| len != candidates[0].dim(dim_index))
        {
            let is_taken = axis.equal(index).cast(I64).to_dim()?;
            (max_shape[dim_index], shape[dim_index]) = (
                max_shape[dim_index].max(len),
                shape[dim_index] + (len - candidates[0].dim(dim_index)) * is_taken,
            );
        }
    }
    let padded: Vec<_> = candidates.into_iter().map(|x| pad_to_shape(x, &max_shape)).collect();
    Ok(crop_to_shape(g.stack(padded, 0).take(0, axis), &shape))
}

/// Crops the end of each axis of `x` to `shape`.
fn crop_to_shape<'g>(x: Expr<'g>, shape: &[Dim]) -> Expr<'g> {
    shape.iter().enumerate().fold(x, |x, (axis, len)| x.narrow(axis, 0, len))
}

/// Zero-pads the end of each axis of `x` to `shape`.
fn pad_to_shape<'g>(x: Expr<'g>, shape: &[Dim]) -> Expr<'g> {
    let pad = |x: Expr<'g>, (axis, &len): (usize, &Dim)| {
        x.pad(axis, 0, len - x.dim(axis), Padding::Constant(0.0))
    };
    shape.iter().enumerate().fold(x, pad)
}

fn lower_scan<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (inputs, body, count) = (
        ctx.require_all_inputs()?,
        ctx.get_graph_attribute("body")?,
        ctx.require_int_attribute("num_scan_inputs")?,
    );
    ensure!(
        (1..=inputs.len() as i64).contains(&count),
        "`num_scan_inputs` must be in 1..={}, got {count}",
        inputs.len()
    );
    let (initial, scan_inputs) = inputs.split_at(inputs.len() - count as usize);
    let setting = |name, index: usize| -> Result<i64> {
        Ok(ctx
            .get_int_list_attribute(name)?
            .and_then(|values| values.get(index).copied())
            .unwrap_or(0))
    };
    let apply_direction = |x: Expr<'g>, name, index| -> Result<Expr<'g>> {
        Ok(if setting(name, index)? != 0 { x.flip(0) } else { x })
    };

    let mut sequences: Vec<Expr<'g>> = Vec::new();
    for (index, x) in scan_inputs.iter().enumerate() {
        let x = x.move_axis(setting("scan_input_axes", index)?, 0);
        let x = constrain_dim(x, 0, sequences.first().unwrap_or(&x).dim(0))?;
        sequences.push(apply_direction(x, "scan_input_directions", index)?);
    }
    let step = |state: &[Expr<'g>], rows: &[Expr<'g>]| {
        let mut outputs = require_tensors(
            &ctx.scope.lower_subgraph(body, &wrap_tensors_as_values(&[state, rows].concat()))?,
        )?;
        ensure!(
            outputs.len() >= state.len(),
            "`body` must return at least {} outputs, got {}",
            state.len(),
            outputs.len()
        );
        let results = outputs.split_off(state.len());
        let next = outputs
            .iter()
            .zip(state)
            .map(|(&next, current)| constrain_shape(next, &current.shape()?));
        Ok((next.collect::<Result<Vec<_>>>()?, results))
    };
    let (mut outputs, stacked) = ctx.graph().scan(initial).over(sequences).try_run(step)?;
    for (index, x) in stacked.into_iter().enumerate() {
        let x = apply_direction(x, "scan_output_directions", index)?;
        outputs.push(x.move_axis(0, setting("scan_output_axes", index)?));
    }
    Ok(outputs)
}
