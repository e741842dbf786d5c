//! Strided tensors in a kernel, and the coordinates of their elements.

use tensor_core::DType;

use super::{BLOCK_SIZE, Grid, KernelRequest};
use crate::backend::gpu::ir::{Array, Builder, KernelOptions, Memory, Value};
use crate::plan::BufferView;

/// One index for each axis.
pub(super) type Point<'b> = Vec<Value<'b>>;

/// An operand of a kernel. An axis of size 1 has stride 0, so it broadcasts.
#[derive(Clone)]
pub(super) struct Tensor<'b> {
    pub(super) builder: &'b Builder,
    pub(super) array: Array,
    pub(super) dims: Point<'b>,
    pub(super) strides: Point<'b>,
    /// See [`find_row_width`].
    pub(super) row_width: usize,
}

impl KernelRequest<'_> {
    pub(super) fn declare_tensors<'b>(&self, builder: &'b Builder) -> Vec<Tensor<'b>> {
        let declare = |(index, view): (usize, &BufferView)| {
            let BufferView { dtype, layout, .. } = view;
            let axes = || layout.shape().iter().zip(layout.strides());
            let extents = axes().map(|(&len, stride)| len.saturating_mul(stride.unsigned_abs()));
            builder.reserve_index(extents.fold(0, usize::saturating_add).max(layout.len()));
            let stride = |(&len, &stride)| builder.stride(if len > 1 { stride } else { 0 });
            Tensor {
                builder,
                array: Array { memory: Memory::Operand(index), dtype: *dtype },
                dims: declare_dims(builder, layout.shape()),
                strides: axes().map(stride).collect(),
                row_width: find_row_width(self.options, view),
            }
        };
        self.operands().enumerate().map(declare).collect()
    }
}

impl<'b> Tensor<'b> {
    pub(super) fn dtype(&self) -> DType {
        self.array.dtype
    }

    pub(super) fn operand_index(&self) -> usize {
        match self.array.memory {
            Memory::Operand(index) => index,
            Memory::Shared(_) => unreachable!("a tensor is an operand"),
        }
    }

    pub(super) fn compute_offset(&self, point: &[Value<'b>]) -> Value<'b> {
        let terms = point.iter().zip(&self.strides).map(|(&index, &stride)| index * stride);
        terms.fold(self.builder.index(0), |sum, term| sum + term)
    }

    pub(super) fn load(&self, point: &[Value<'b>]) -> Value<'b> {
        self.load_if(point, self.builder.boolean(true))
    }

    /// Loads an element, or zero if `predicate` is false.
    pub(super) fn load_if(&self, point: &[Value<'b>], predicate: Value<'b>) -> Value<'b> {
        self.builder.load_vector(self.array, self.compute_offset(point), 1, predicate)[0]
    }

    /// Loads `count` elements along the last axis from `point` on. `count` must be a power of two
    /// that divides the last index.
    pub(super) fn load_row(
        &self,
        point: &[Value<'b>],
        count: usize,
        predicate: Value<'b>,
    ) -> Vec<Value<'b>> {
        let width = self.row_width;
        let (start, stride) = (self.compute_offset(point), self.strides[point.len() - 1]);
        let load = |index| {
            let offset = start + stride * index;
            self.builder.load_vector(self.array, offset, width.min(count), predicate)
        };
        (0..count).step_by(width).flat_map(load).map(Value::upcast).collect()
    }

    pub(super) fn store(&self, point: &[Value<'b>], value: Value<'b>) {
        self.builder.store(self.array, self.compute_offset(point), &[value]);
    }

    /// The inverse of [`load_row`](Self::load_row).
    pub(super) fn store_row(&self, point: &[Value<'b>], values: &[Value<'b>]) {
        let (start, stride) = (self.compute_offset(point), self.strides[point.len() - 1]);
        for (index, values) in values.chunks(self.row_width).enumerate() {
            self.builder.store(self.array, start + stride * (index * self.row_width), values);
        }
    }
}

/// Returns the largest power of two that divides each of `offsets`, and that many elements of which
/// one access of `view` can take.
pub(super) fn find_aligned_width(
    options: KernelOptions,
    view: &BufferView,
    offsets: impl IntoIterator<Item = isize>,
) -> usize {
    let max_width = (options.vector_bytes / view.dtype.size()).max(1);
    let bits = offsets.into_iter().fold(max_width | view.layout.offset(), |a, b| a | b as usize);
    1 << bits.trailing_zeros()
}

/// Returns the width of the vectors that can load each row of `view`, along its last axis.
pub(super) fn find_row_width(options: KernelOptions, view: &BufferView) -> usize {
    let (shape, strides) = (view.layout.shape(), view.layout.strides());
    let Some(last) = shape.rank().checked_sub(1) else { return 1 };
    let outer = (0..last).filter(|&axis| shape[axis] > 1).map(|axis| strides[axis]);
    let width = find_aligned_width(options, view, outer.chain([shape[last] as isize]));
    if strides[last] == 1 { width } else { 1 }
}

pub(super) fn declare_dims<'b>(builder: &'b Builder, shape: &[usize]) -> Point<'b> {
    shape.iter().map(|&len| builder.size(len)).collect()
}

/// Returns the point with the row-major `index` among those of `dims`.
pub(super) fn unflatten<'b>(mut index: Value<'b>, dims: &[Value<'b>]) -> Point<'b> {
    let mut point = vec![index; dims.len()];
    for axis in (0..dims.len()).rev() {
        point[axis] = if axis == 0 { index } else { index % dims[axis] };
        index = if axis == 0 { index } else { index / dims[axis] };
    }
    point
}

pub(super) fn replace_index<'b>(point: &[Value<'b>], axis: usize, index: Value<'b>) -> Point<'b> {
    let mut point = point.to_vec();
    point[axis] = index;
    point
}

/// Returns `point`, whose last index counts chunks of `len` elements, in elements.
pub(super) fn scale_last_index<'b>(point: &[Value<'b>], len: usize) -> Point<'b> {
    replace_index(point, point.len() - 1, point[point.len() - 1] * len)
}

/// Returns the index of the thread among those of all blocks.
pub(super) fn get_global_thread(builder: &Builder) -> Value<'_> {
    builder.block() * BLOCK_SIZE + builder.thread()
}

/// Runs `visit` on each point of `shape`, with one thread for each.
pub(super) fn for_each_point<'b>(
    builder: &'b Builder,
    shape: &[usize],
    visit: impl FnOnce(&[Value<'b>]),
) -> Grid {
    let (count, thread) = (shape.iter().product(), get_global_thread(builder));
    builder.run_if(builder.check_tail(thread, count, BLOCK_SIZE), || {
        visit(&unflatten(thread, &declare_dims(builder, shape)));
    });
    Grid::from_blocks(count.div_ceil(BLOCK_SIZE))
}
