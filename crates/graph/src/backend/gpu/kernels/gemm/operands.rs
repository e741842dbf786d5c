//! Expresses a matmul, a grouped one, or any of the three convolution ops, as a batch of GEMMs.
//!
//! Each group of a convolution is one GEMM. Its images are `[N, H, W, C]`, and its filters
//! `[outputs, H, W, inputs]`.

use std::ops::Range;

use crate::backend::gpu::ir::{Array, KernelOptions, Type, Value};
use crate::backend::gpu::kernels::pooling::{
    Located, locate_pixel, locate_window, reserve_window_indices,
};
use crate::backend::gpu::kernels::tensor::{
    Point, Tensor, find_aligned_width, find_row_width, unflatten,
};
use crate::ir::{Op, Window};
use crate::plan::BufferView;

/// The shape of a batch of `[rows, k]` by `[k, columns]` matmuls.
#[derive(Clone, Copy)]
pub(super) struct GemmShape {
    pub(super) batches: usize,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) k: usize,
    /// Whether each operand is contiguous along k.
    pub(super) is_k_contiguous: [bool; 2],
    pub(super) is_convolution: bool,
}

/// Returns the window and the groups of a convolution op, and the indices of its input image, filters
/// and output image among its operands and result.
fn match_convolution(op: &Op) -> Option<(Window, usize, [usize; 3])> {
    match *op {
        Op::Conv { window, groups } => Some((window, groups, [0, 1, 2])),
        Op::ConvInputGrad { window, groups } => Some((window, groups, [2, 1, 0])),
        Op::ConvWeightGrad { window, groups } => Some((window, groups, [0, 2, 1])),
        _ => None,
    }
}

impl GemmShape {
    pub(super) fn new(op: &Op, [a, b]: [&BufferView; 2], out: &[usize]) -> Self {
        let is_convolution = match_convolution(op).is_some();
        let Some((_, groups, roles)) = match_convolution(op) else {
            if *op == Op::GroupedMatMulWeightGrad {
                let (k, is_k_contiguous) = (a.layout.shape()[0], [false; 2]);
                return Self {
                    batches: out[0],
                    rows: out[1],
                    columns: out[2],
                    k,
                    is_k_contiguous,
                    is_convolution,
                };
            } else if *op == Op::GroupedMatMul {
                // One more batch zeroes the rows after the last group.
                let (batches, k) = (b.layout.shape()[0] + 1, a.layout.shape()[1]);
                let is_k_contiguous = [a, b].map(|x| x.layout.strides()[1] == 1);
                return Self {
                    batches,
                    rows: out[0],
                    columns: out[1],
                    k,
                    is_k_contiguous,
                    is_convolution,
                };
            }
            let rank = out.len();
            return Self {
                batches: out[..rank - 2].iter().product(),
                rows: out[rank - 2],
                columns: out[rank - 1],
                k: a.layout.shape()[rank - 1],
                is_k_contiguous: [
                    a.layout.strides()[rank - 1] == 1,
                    b.layout.strides()[rank - 2] == 1,
                ],
                is_convolution,
            };
        };
        let [x, w, y] =
            roles.map(|index| [&a.layout.shape()[..], &b.layout.shape()[..], out][index]);
        let count_pixels = |image: &[usize]| image[..3].iter().product();
        let (outputs, taps, inputs) = (w[0] / groups, w[1] * w[2], w[3]);
        let ([rows, columns, k], is_k_contiguous) = match op {
            Op::Conv { .. } => ([count_pixels(y), outputs, taps * inputs], [true, true]),
            Op::ConvInputGrad { .. } => ([count_pixels(x), inputs, taps * outputs], [true, false]),
            _ => ([outputs, taps * inputs, count_pixels(y)], [false, false]),
        };
        Self { batches: groups, rows, columns, k, is_k_contiguous, is_convolution }
    }
}

/// Returns the index of the operand of `op` that is the left (0) or the right (1) matrix.
fn get_operand_index(op: &Op, side: usize) -> usize {
    if matches!(op, Op::ConvWeightGrad { .. }) { 1 - side } else { side }
}

/// Returns the width of the vectors that can load matrix `side` of an ungrouped `op`: along k if it
/// is contiguous along that, and otherwise along its other axis.
pub(super) fn find_vector_width(
    options: KernelOptions,
    (op, shape): (&Op, GemmShape),
    side: usize,
    operands: [&BufferView; 2],
) -> usize {
    let view = operands[get_operand_index(op, side)];
    let (dims, strides) = (view.layout.shape(), view.layout.strides());
    if let Some((_, groups, roles)) = match_convolution(op) {
        let channels = if roles[1] == side { dims[3] } else { dims[3] / groups };
        return find_row_width(options, view).min(1 << channels.trailing_zeros());
    }
    let axis = dims.rank() - if shape.is_k_contiguous[side] == (side == 0) { 1 } else { 2 };
    let others = (0..dims.rank()).filter(|&other| other != axis && dims[other] > 1);
    let offsets = others.map(|other| strides[other]).chain([dims[axis] as isize]);
    if strides[axis] == 1 { find_aligned_width(options, view, offsets) } else { 1 }
}

/// The batch index, the row and the column of a matrix element.
pub(super) type Element<'b> = [Value<'b>; 3];

/// The two operands of `op`, and a tensor with its result's shape.
pub(super) struct GemmOperands<'a, 'b> {
    pub(super) op: &'a Op,
    pub(super) tensors: [Tensor<'b>; 3],
    /// For a grouped matmul, the first row of each batch, and the end of the last.
    pub(super) group_starts: Option<&'a Tensor<'b>>,
}

impl<'b> GemmOperands<'_, 'b> {
    /// Loads an element of the left (0) or the right (1) matrix, or zero if `predicate` is false. Half
    /// precision is upcast.
    pub(super) fn load(
        &self,
        side: usize,
        element: Element<'b>,
        predicate: Value<'b>,
    ) -> Value<'b> {
        let (array, offset, exists) = self.compute_address(side, element);
        offset.builder.load_vector(array, offset, 1, predicate & exists)[0].upcast()
    }

    /// Returns the array and the offset of `element`, and whether it exists and is not padding.
    pub(super) fn compute_address(
        &self,
        side: usize,
        element: Element<'b>,
    ) -> (Array, Value<'b>, Value<'b>) {
        let tensor = &self.tensors[get_operand_index(self.op, side)];
        let (point, exists) = self.locate_operand(side, element);
        (tensor.array, tensor.compute_offset(&point), exists)
    }

    fn locate_operand(&self, side: usize, element: Element<'b>) -> Located<'b> {
        let [group, row, column] = element;
        let inside = |point| (point, group.builder.boolean(true));
        if let Some(rows) = self.load_group_rows(group) {
            let has_weights = || group.less(self.tensors[1].dims[0]);
            return match (self.op, side) {
                (Op::GroupedMatMul, 1) => (element.to_vec(), has_weights()),
                (Op::GroupedMatMul, _) => (vec![rows.start + row, column], has_weights()),
                (_, 0) => inside(vec![rows.start + column, row]),
                _ => inside(vec![rows.start + row, column]),
            };
        }
        let Some(conv) = self.as_convolution(group) else {
            return inside(self.locate_in_matmul(element));
        };
        let Convolution { x, w, y, .. } = conv;
        // The input gradient's k is a linear index over the taps and the output channels.
        let split_k = |k| unflatten(k, &[w.dims[1], w.dims[2], conv.outputs]);
        match (self.op, side) {
            (Op::Conv { .. }, 0) | (Op::ConvWeightGrad { .. }, 1) => {
                let tap = unflatten(column, &w.dims[1..]);
                let position = conv.locate_in_image(y, row, tap[2], conv.inputs);
                locate_pixel(&conv.window, x, &position, [tap[0], tap[1]])
            }
            (Op::Conv { .. }, _) => inside(conv.locate_in_filters(column, row)),
            (Op::ConvWeightGrad { .. }, _) => {
                inside(conv.locate_in_image(y, column, row, conv.outputs))
            }
            (_, 0) => {
                let tap = split_k(column);
                let pixel = conv.locate_in_image(x, row, tap[2], conv.outputs);
                locate_window(&conv.window, y, &pixel, [tap[0], tap[1]])
            }
            _ => {
                let tap = split_k(row);
                inside(vec![group * conv.outputs + tap[2], tap[0], tap[1], column])
            }
        }
    }

    /// Returns the point of the result that `element` of the GEMM's result is.
    pub(super) fn locate_result(&self, element: Element<'b>) -> Point<'b> {
        let [group, row, column] = element;
        match (self.as_convolution(group), self.op) {
            (None, Op::GroupedMatMul) if let Some(rows) = self.load_group_rows(group) => {
                vec![rows.start + row, column]
            }
            (None, _) => self.locate_in_matmul(element),
            (Some(conv), Op::Conv { .. }) => {
                conv.locate_in_image(conv.y, row, column, conv.outputs)
            }
            (Some(conv), Op::ConvInputGrad { .. }) => {
                conv.locate_in_image(conv.x, row, column, conv.inputs)
            }
            (Some(conv), _) => conv.locate_in_filters(row, column),
        }
    }

    /// Returns the rows of a grouped matmul's operand that belong to `group`.
    pub(super) fn load_group_rows(&self, group: Value<'b>) -> Option<Range<Value<'b>>> {
        let load = |starts: &Tensor<'b>, index| starts.load(&[index]).convert(Type::Index);
        self.group_starts.map(|starts| load(starts, group)..load(starts, group + 1))
    }

    fn locate_in_matmul(&self, [batch, row, column]: Element<'b>) -> Point<'b> {
        let dims = &self.tensors[2].dims;
        [unflatten(batch, &dims[..dims.len() - 2]), vec![row, column]].concat()
    }

    fn as_convolution(&self, group: Value<'b>) -> Option<Convolution<'_, 'b>> {
        let (window, groups, roles) = match_convolution(self.op)?;
        let [x, w, y] = roles.map(|index| &self.tensors[index]);
        reserve_window_indices(x.builder, &window);
        Some(Convolution { window, group, x, w, y, inputs: w.dims[3], outputs: w.dims[0] / groups })
    }
}

/// One group of a convolution.
#[derive(Clone, Copy)]
struct Convolution<'a, 'b> {
    window: Window,
    group: Value<'b>,
    x: &'a Tensor<'b>,
    w: &'a Tensor<'b>,
    y: &'a Tensor<'b>,
    /// The channel counts of the group.
    inputs: Value<'b>,
    outputs: Value<'b>,
}

impl<'b> Convolution<'_, 'b> {
    /// Locates `channel` of the group's `channel_count`, at the linear index `pixel` of `image`.
    fn locate_in_image(
        &self,
        image: &Tensor<'b>,
        pixel: Value<'b>,
        channel: Value<'b>,
        channel_count: Value<'b>,
    ) -> Point<'b> {
        [unflatten(pixel, &image.dims[..3]), vec![self.group * channel_count + channel]].concat()
    }

    /// Locates `weight`, a linear index over the taps and input channels, in the group's filter `output`.
    fn locate_in_filters(&self, output: Value<'b>, weight: Value<'b>) -> Point<'b> {
        [vec![self.group * self.outputs + output], unflatten(weight, &self.w.dims[1..])].concat()
    }
}
