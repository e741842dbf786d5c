//! A sliding window along one axis, implemented by gathering. It covers the cases that the conv and
//! pool primitives do not support on import, and that ONNX does not support on export.

use tensor_core::DType::I64;
use tensor_graph::ir::Window;
use tensor_graph::{Dim, Expr, Graph, Result, keep};

#[derive(Clone, Copy)]
pub(super) struct WindowAxis {
    pub(super) size: usize,
    pub(super) stride: usize,
    pub(super) dilation: usize,
    /// The padding before the first element.
    pub(super) pad_before: Dim,
    /// The output size.
    pub(super) count: Dim,
}

impl WindowAxis {
    /// Returns a window of size 1 and stride 1, with `count` outputs.
    pub(super) fn identity(count: Dim) -> Self {
        Self { size: 1, stride: 1, dilation: 1, pad_before: 0.into(), count }
    }

    /// Returns the height and width axes of `window`, sized by the last two dims of `output_shape`.
    pub(super) fn from_window(window: &Window, output_shape: &[Dim]) -> [Self; 2] {
        [0, 1].map(|axis| Self {
            size: window.size[axis],
            stride: window.stride[axis],
            dilation: window.dilation[axis],
            pad_before: window.pad_before[axis].into(),
            count: output_shape[output_shape.len() - 2 + axis],
        })
    }

    /// Returns the number of elements that one window spans.
    pub(super) fn receptive_field(self) -> Dim {
        (Dim::from(self.size) - 1) * self.dilation + 1
    }

    /// Returns the number of elements that `count` consecutive windows span.
    pub(super) fn compute_covered_size(self, count: Dim) -> Dim {
        (count - 1) * self.stride + self.receptive_field()
    }

    /// Returns the input index of each window tap, `[size, count]`. It may be out of bounds.
    pub(super) fn tap_indices(self, g: &Graph) -> Expr<'_> {
        g.arange(I64, self.count) * Dim::from(self.stride) + self.tap_offsets(g)
    }

    /// Returns `x` with `axis` replaced by `[size, count]`, and zeros for the padding.
    pub(super) fn gather_taps(self, x: Expr<'_>, axis: usize) -> Result<Expr<'_>> {
        take_or_zero(x, axis, self.tap_indices(x.graph()))
    }

    /// Like [`gather_taps`](Self::gather_taps), for the adjoint: `x` has one element per window.
    pub(super) fn gather_transposed_taps(self, x: Expr<'_>, axis: usize) -> Result<Expr<'_>> {
        let (g, stride) = (x.graph(), Dim::from(self.stride));
        let start = g.arange(I64, self.count) - self.tap_offsets(g);
        take_or_zero(x, axis, (start % stride).equal(0).select(start / stride, -1))
    }

    /// Like [`gather_taps`](Self::gather_taps), but padding replicates the window's first in-bounds
    /// tap. That changes neither the maximum nor the argmax element.
    pub(super) fn gather_taps_with_edge_padding(self, x: Expr<'_>, axis: usize) -> Expr<'_> {
        let (indices, len) = (self.tap_indices(x.graph()), x.dim(axis));
        let in_bounds = is_in_bounds(indices, len);
        x.take(axis, in_bounds.select(indices, in_bounds.select(indices, len - 1).min(keep(0))))
    }

    fn tap_offsets(self, g: &Graph) -> Expr<'_> {
        (g.arange(I64, self.size) * Dim::from(self.dilation) - self.pad_before).unsqueeze(1)
    }
}

pub(super) fn is_in_bounds(indices: Expr<'_>, len: Dim) -> Expr<'_> {
    indices.greater_equal(0) & indices.less(len)
}

fn take_or_zero<'g>(x: Expr<'g>, axis: usize, indices: Expr<'g>) -> Result<Expr<'g>> {
    let in_bounds = is_in_bounds(indices, x.dim(axis));
    Ok(in_bounds.align_to_axis(x, axis).select(x.take(axis, in_bounds.select(indices, 0)), 0))
}
