//! Passes operands to kernels as small ndarray views, on several threads if they are large.
//! All pointer arithmetic of the generic kernels is here, so they are safe code.

#![expect(unsafe_code, reason = "makes views of parts of tensors")]

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use ndarray::{
    ArrayBase, ArrayView2, ArrayViewMut2, Axis, Ix2, RawData, ShapeBuilder, StrideShape,
};
use smallvec::SmallVec;
use tensor_core::{DType, Error, Layout, Position, Result, TensorView, TensorViewMut};

use super::partition::{COLUMNS, LAYERS, Partition, PartitionPlan, ROWS, are_shapes_compatible};
use crate::threads::parallel_for;

/// Evaluates `$body` with `$bits` bound to the unsigned integer type as wide as the dtype.
macro_rules! with_bits {
    ($dtype:expr, $bits:ident => $body:expr) => {
        tensor_core::with_element!(
            @match $crate::kernel::block::same_width_unsigned_dtype($dtype), $bits, $body,
            U8 u8, U16 u16, U32 u32, U64 u64)
    };
}
pub(super) use with_bits;

pub(super) fn same_width_unsigned_dtype(dtype: DType) -> DType {
    [DType::U8, DType::U16, DType::U32, DType::U64][dtype.size().ilog2() as usize]
}

/// A non-empty strided view of an operand, with the axes `[LAYERS, ROWS, COLUMNS]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Block<'a> {
    start: *const u8,
    dtype: DType,
    dims: [usize; 3],
    strides: [isize; 3],
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: a block only reads plain data that is borrowed for its lifetime.
unsafe impl Sync for Block<'_> {}

/// A block of the output. Bools are accessed as bytes, and kernels write only 0 and 1 to them.
#[derive(Debug)]
pub(super) struct BlockMut<'a>(Block<'a>);

impl<'a> Block<'a> {
    #[inline]
    pub(super) fn len(&self, axis: usize) -> usize {
        self.dims[axis]
    }

    #[inline]
    pub(super) fn stride(&self, axis: usize) -> isize {
        self.strides[axis]
    }

    pub(super) fn dtype(&self) -> DType {
        self.dtype
    }

    /// Returns whether column-major traversal has better locality than row-major traversal.
    #[inline]
    pub(super) fn prefers_column_major_traversal(&self) -> bool {
        self.dims[COLUMNS] == 1 || self.strides[ROWS].abs() < self.strides[COLUMNS].abs()
    }

    /// Slices `axis` to `range`, clamped to its size.
    #[inline]
    pub(super) fn slice(mut self, axis: usize, range: Range<usize>) -> Self {
        let end = range.end.min(self.dims[axis]);
        assert!(range.start < end, "`range` {range:?} must not be empty on axis {axis}");
        let offset = range.start as isize * self.strides[axis] * self.dtype.size() as isize;
        self.start = self.start.wrapping_offset(offset);
        self.dims[axis] = end - range.start;
        self
    }

    /// Returns whether this block is the memory that `out` writes, as in an in-place operation.
    pub(super) fn aliases_output(&self, out: &BlockMut) -> bool {
        self.start == out.0.start
    }

    /// Returns the bytes of the first layer, if it is contiguous.
    #[inline]
    pub(super) fn as_bytes(&self) -> Option<&'a [u8]> {
        // SAFETY: the first layer is contiguous and `size` bytes long, and is borrowed for `'a`.
        self.contiguous_byte_len()
            .map(|size| unsafe { std::slice::from_raw_parts(self.start, size) })
    }

    #[inline]
    pub(super) fn contiguous_byte_len(&self) -> Option<usize> {
        let [_, rows, columns] = self.dims;
        let is_contiguous = (columns == 1 || self.strides[COLUMNS] == 1)
            && (rows == 1 || self.strides[ROWS] == columns as isize);
        is_contiguous.then(|| rows * columns * self.dtype.size())
    }

    /// Views the first layer as a matrix of any `Pod` type with the size of the elements.
    #[inline]
    pub(super) fn as_matrix<T: Pod>(&self) -> ArrayView2<'a, T> {
        // SAFETY: the view addresses this block's elements, which are borrowed for `'a`.
        self.build_ndarray_view(|shape, lowest| unsafe {
            ArrayView2::from_shape_ptr(shape, lowest)
        })
    }

    #[inline]
    fn build_ndarray_view<T: Pod, S: RawData<Elem = T>>(
        &self,
        view: impl FnOnce(StrideShape<Ix2>, *mut T) -> ArrayBase<S, Ix2>,
    ) -> ArrayBase<S, Ix2> {
        assert!(size_of::<T>() == self.dtype.size() && self.start.cast::<T>().is_aligned());
        let [_, rows, columns] = self.dims;
        let [_, row_stride, column_stride] = self.strides;
        // ndarray requires the lowest address and positive strides, so invert axes afterwards.
        let lowest =
            row_stride.min(0) * (rows - 1) as isize + column_stride.min(0) * (columns - 1) as isize;
        let shape =
            (rows, columns).strides((row_stride.unsigned_abs(), column_stride.unsigned_abs()));
        let mut matrix = view(shape, self.start.cast::<T>().wrapping_offset(lowest).cast_mut());
        for (axis, stride) in [row_stride, column_stride].into_iter().enumerate() {
            if stride < 0 {
                matrix.invert_axis(Axis(axis));
            }
        }
        matrix
    }

    /// Views the first layer as a tensor.
    pub(super) fn view(&self) -> TensorView<'a> {
        let (base, layout) = self.base_and_layout();
        // SAFETY: `layout` addresses this block's elements, which are borrowed for `'a`.
        unsafe { TensorView::from_raw_parts(base, self.dtype, layout) }
    }

    fn base_and_layout(&self) -> (*const u8, Layout) {
        let negative_extent =
            |axis: usize| self.strides[axis].min(0).unsigned_abs() * (self.dims[axis] - 1);
        let offset = negative_extent(ROWS) + negative_extent(COLUMNS);
        let layout = Layout::new(&self.dims[ROWS..], &self.strides[ROWS..], offset);
        let layout = layout.expect("a block is no larger than its tensor");
        (self.start.wrapping_sub(offset * self.dtype.size()), layout)
    }
}

impl<'a> BlockMut<'a> {
    /// Creates a contiguous block in `scratch`, with the dtype, rows and columns of `template`.
    /// Bool elements are arbitrary bytes, and must be written before they are read.
    pub(super) fn from_scratch(scratch: &'a mut [u64], template: &Block) -> Self {
        let [_, rows, columns] = template.dims;
        assert!(rows * columns * template.dtype.size() <= size_of_val(scratch));
        let (dims, strides) = ([1, rows, columns], [0, columns as isize, 1]);
        let start = scratch.as_mut_ptr().cast_const().cast();
        Self(Block { start, dtype: template.dtype, dims, strides, borrow: PhantomData })
    }

    #[inline]
    pub(super) fn as_block(&self) -> Block<'_> {
        self.0
    }

    /// Slices the rows and the columns, like [`Block::slice`].
    #[inline]
    pub(super) fn slice(&mut self, rows: Range<usize>, columns: Range<usize>) -> BlockMut<'_> {
        BlockMut(self.0.slice(ROWS, rows).slice(COLUMNS, columns))
    }

    /// Returns the bytes of the first layer, if it is contiguous.
    #[inline]
    pub(super) fn as_bytes_mut(&mut self) -> Option<&mut [u8]> {
        let size = self.0.contiguous_byte_len()?;
        // SAFETY: the first layer is contiguous and `size` bytes long, and is borrowed exclusively.
        Some(unsafe { std::slice::from_raw_parts_mut(self.0.start.cast_mut(), size) })
    }

    /// Views the first layer as a mutable matrix, like [`Block::as_matrix`].
    #[inline]
    pub(super) fn as_matrix_mut<T: Pod>(&mut self) -> ArrayViewMut2<'_, T> {
        // SAFETY: the elements are distinct, and this block has exclusive access to them.
        self.0.build_ndarray_view(|shape, lowest| unsafe {
            ArrayViewMut2::from_shape_ptr(shape, lowest)
        })
    }

    /// Views the first layer as a mutable tensor.
    pub(super) fn view(&mut self) -> TensorViewMut<'_> {
        let (base, layout) = self.0.base_and_layout();
        // SAFETY: the elements are distinct, and this block has exclusive access to them.
        unsafe { TensorViewMut::from_raw_parts(base.cast_mut(), self.0.dtype, layout) }
    }

    /// Overwrites this block with `source`, which has the same shape, casting if necessary.
    pub(super) fn assign(&mut self, source: &Block) {
        self.view().assign(source.view()).expect("the blocks have the same shape");
    }
}

/// Checks that the operand shapes are compatible with `partition`.
#[inline]
pub(super) fn check_shapes(
    op: &'static str,
    partition: Partition,
    layouts: &[&Layout],
) -> Result<()> {
    if let Partition::AlongAxis(axis) | Partition::Gather(axis) = partition {
        axis.axis(op, layouts[0].rank())?;
    }
    if are_shapes_compatible(partition, layouts) {
        Ok(())
    } else {
        Err(make_shape_mismatch_error(op, layouts))
    }
}

#[cold]
fn make_shape_mismatch_error(op: &'static str, layouts: &[&Layout]) -> Error {
    let shapes: Vec<_> = layouts.iter().map(|layout| &layout.shape()[..]).collect();
    Error::shape(op, "the operand and output shapes must match", &shapes)
}

/// Calls `body` with matching blocks of the inputs and the output, until the output is covered.
/// Nothing is called if an operand is empty.
pub(super) fn for_each_block<const N: usize>(
    op: &'static str,
    partition: Partition,
    inputs: [&TensorView; N],
    out: &mut TensorViewMut,
    body: &(dyn Fn([Block; N], BlockMut) + Sync),
) -> Result<()> {
    let mut layouts: SmallVec<_, 4> = inputs.iter().map(|input| input.layout()).collect();
    layouts.push(out.layout());
    check_shapes(op, partition, &layouts)?;
    if layouts.iter().any(|layout| layout.is_empty()) {
        return Ok(());
    }
    let plan = PartitionPlan::new(partition, &layouts)
        .ok_or_else(|| make_shape_mismatch_error(op, &layouts))?;

    let first_block = |operand: usize, start, dtype| {
        let mut dims = plan.block.map(|axis| axis.len);
        match partition {
            Partition::AlongAxis(axis) | Partition::Gather(axis) => {
                dims[ROWS] = layouts[operand].shape()[axis]
            }
            Partition::Reduction if operand > 0 => (dims[LAYERS], dims[ROWS]) = (1, 1),
            _ => {}
        }
        let strides = plan.block.map(|axis| axis.strides[operand]);
        Block { start, dtype, dims, strides, borrow: PhantomData }
    };
    let inputs: [Block; N] =
        std::array::from_fn(|i| first_block(i, inputs[i].as_ptr(), inputs[i].dtype()));
    let out: Block = first_block(N, out.as_ptr(), out.dtype());

    let (split_axis, chunk_len) = plan.split;
    parallel_for(plan.task_count, |task| {
        for chunk in plan.task_chunk_range(task) {
            let (offsets, from) = plan.locate_chunk(chunk);
            let slice_chunk = |operand: usize, mut block: Block<'static>| {
                let offset = offsets[operand] * block.dtype.size() as isize;
                block.start = block.start.wrapping_offset(offset);
                let is_unsplit =
                    operand == 0 && split_axis == ROWS && partition != Partition::Elementwise;
                if is_unsplit { block } else { block.slice(split_axis, from..from + chunk_len) }
            };
            // The plan's output chunks are disjoint, and each belongs to one task.
            body(std::array::from_fn(|i| slice_chunk(i, inputs[i])), BlockMut(slice_chunk(N, out)));
        }
    });
    Ok(())
}

/// Views the elements `[.., i, i]` of a tensor of rank 2 or higher.
pub(crate) fn main_diagonal<'a>(x: &TensorView<'a>) -> Result<TensorView<'a>> {
    let (mut shape, mut strides) = (x.shape().to_vec(), x.strides().to_vec());
    let last = x.rank() - 2;
    shape[last] = shape[last].min(shape.remove(last + 1));
    strides[last] = strides[last].wrapping_add(strides.remove(last + 1));
    let layout = Layout::new(shape, &strides, x.layout().offset())?;
    // SAFETY: each element of the diagonal is an element of `x`.
    Ok(unsafe { TensorView::from_raw_parts(x.base_ptr(), x.dtype(), layout) })
}
