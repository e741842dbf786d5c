//! Convolution and pooling primitives that ONNX does not have, or has only with static padding.

use tensor_graph::ir::{Node, Op, Window};
use tensor_graph::{Dim, Dims, Expr, Result, Type, keep, shape};

use super::decompose::pad_to_size;
use crate::onnx::window_axis::WindowAxis;

/// Returns the static `pads` with which `window` maps `input_shape` to `output_shape`, if any.
pub(super) fn find_static_padding(
    window: &Window,
    input_shape: &[Dim],
    output_shape: &[Dim],
) -> Option<[usize; 4]> {
    let [top, left] = window.pad_before;
    let [bottom, right] = [0, 1].map(|axis| {
        let window_axis = WindowAxis::from_window(window, output_shape)[axis];
        let slack = input_shape[axis + 2] + window_axis.pad_before - window_axis.receptive_field();
        // ONNX Runtime requires pooling padding to be smaller than the window.
        let matches_output =
            |&after: &usize| (slack + after) / window_axis.stride + 1 == window_axis.count;
        (0..window_axis.size)
            .find(matches_output)
            .filter(|_| window.pad_before[axis] < window_axis.size)
    });
    Some([top, left, bottom?, right?])
}

/// Implements [`decompose_op`](super::decompose::decompose_op) for convolution and pooling.
pub(super) fn decompose_window_op<'g>(
    node: &Node,
    operands: &[Expr<'g>],
) -> Result<Option<Expr<'g>>> {
    let shape = &node.shape;
    Ok(Some(match (&node.op, operands) {
        (Op::Conv { window, .. } | Op::MaxPool(window), [x, ..])
            if find_static_padding(window, &x.shape()?, shape).is_some() =>
        {
            return Ok(None);
        }
        (&Op::Conv { window, groups }, &[x, w]) => {
            let op = Op::Conv { window: remove_padding(window), groups };
            x.graph().add_node(op, &[pad_to_window_extent(x, &window, shape, 0.0), w], node.ty())?
        }
        (&Op::MaxPool(window), &[x]) => {
            let x = pad_to_window_extent(x, &window, shape, f64::NEG_INFINITY);
            x.graph().add_node(Op::MaxPool(remove_padding(window)), &[x], node.ty())?
        }
        (&Op::ConvInputGrad { window, groups }, &[dy, _]) => {
            // Compute the full extent that the windows cover, then crop it to the output shape.
            let window_axes = WindowAxis::from_window(&window, &dy.shape()?);
            let covered = shape.splice(
                2..4,
                &window_axes.map(|window_axis| window_axis.compute_covered_size(window_axis.count)),
            );
            if window.pad_before == [0; 2] && covered == *shape {
                return Ok(None);
            }
            let op = Op::ConvInputGrad { window: remove_padding(window), groups };
            let uncropped = dy.graph().add_node(op, operands, Type::new(node.dtype, covered))?;
            (2..4).zip(window_axes).fold(
                uncropped,
                |x, (axis, WindowAxis { pad_before: before, .. })| {
                    pad_to_size(x, axis, 0.into(), before + shape[axis], 0.0).narrow(
                        axis,
                        before,
                        shape[axis],
                    )
                },
            )
        }
        (Op::ConvWeightGrad { window, groups }, &[x, dy]) => {
            let (batch, window_count) = (dy.dim(0), dy.dim(2) * dy.dim(3));
            let taps = Dims::from(&shape[1..]).count();
            let columns = unfold_windows(x, window, &dy.shape()?)?.reshape(shape![
                batch,
                *groups,
                taps,
                window_count
            ]);
            let dy = dy.reshape(shape![batch, *groups, shape[0] / *groups, window_count]);
            dy.matmul(columns.t()).sum(0).reshape(shape)
        }
        (Op::Unfold(window), &[x]) => unfold_windows(x, window, shape)?,
        (Op::Fold(window), &[columns]) => {
            apply_adjoint(node, columns, |x| unfold_windows(x, window, &columns.shape()?))?
        }
        (Op::MaxPoolGather(window), &[x, values]) => {
            gather_at_window_maxima(x, values, window, shape)
        }
        (Op::MaxPoolScatter(window), &[x, dy]) => apply_adjoint(node, dy, |values| {
            Ok(gather_at_window_maxima(x, values, window, &dy.shape()?))
        })?,
        _ => return Ok(None),
    }))
}

fn remove_padding(window: Window) -> Window {
    Window { pad_before: [0; 2], ..window }
}

/// Pads or crops `x` to exactly the extent that the windows cover.
fn pad_to_window_extent<'g>(
    x: Expr<'g>,
    window: &Window,
    output_shape: &[Dim],
    fill: f64,
) -> Expr<'g> {
    let window_axes = (2..4).zip(WindowAxis::from_window(window, output_shape));
    window_axes.fold(x, |x, (axis, window_axis)| {
        pad_to_size(
            x,
            axis,
            window_axis.pad_before,
            window_axis.compute_covered_size(window_axis.count),
            fill,
        )
    })
}

/// Returns `[N,C,kh,kw,oh,ow]`, where `oh` and `ow` are the last two dims of `output_shape`.
fn unfold_windows<'g>(x: Expr<'g>, window: &Window, output_shape: &[Dim]) -> Result<Expr<'g>> {
    let [height, width] = WindowAxis::from_window(window, output_shape);
    Ok(height.gather_taps(width.gather_taps(x, 3)?, 2)?.transpose(3, 4))
}

/// Gathers `values` at the first maximum of each window of `x`.
fn gather_at_window_maxima<'g>(
    x: Expr<'g>,
    values: Expr<'g>,
    window: &Window,
    output_shape: &[Dim],
) -> Expr<'g> {
    let [height, width] = WindowAxis::from_window(window, output_shape);
    let taps = |x| {
        height
            .gather_taps_with_edge_padding(width.gather_taps_with_edge_padding(x, 3), 2)
            .transpose(3, 4)
            .merge_axes(2)
    };
    taps(values).gather(2, taps(x).argmax(keep(2))).squeeze(2)
}

/// Applies the adjoint of `linear`, a map from tensors of the node's type, to `y`.
fn apply_adjoint<'g>(
    node: &Node,
    y: Expr<'g>,
    linear: impl FnOnce(Expr<'g>) -> Result<Expr<'g>>,
) -> Result<Expr<'g>> {
    let x = y.graph().zeros(node.dtype, &node.shape).variable();
    Ok(y.graph().vjp([linear(x)?], [x], [y])?[0])
}
