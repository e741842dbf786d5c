//! Conversions to and from the arrays of ndarray 0.17, by `From` and `TryFrom`.
//!
//! Views convert in both directions with their strides, and are never copied. An owned array
//! always moves into a [`Tensor`]. A tensor moves into an array unless its storage is shared,
//! memory-mapped, part of a larger buffer or has gaps; then it is copied. Conversion to ndarray
//! fails if the element type or the rank differs from the tensor's.
//!
//! ```
//! use tensor_core::Tensor;
//! use tensor_core::ndarray_0_17::ndarray::{Array2, ArrayView1, array};
//!
//! let tensor = Tensor::from(array![[1.0_f32, 2.0], [3.0, 4.0]]);
//! let column = ArrayView1::<f32>::try_from(tensor.view().index(1, 0)?)?;
//! assert_eq!(column, array![1.0, 3.0]);
//! let back = Array2::<f32>::try_from(tensor)?;
//! # Ok::<(), tensor_core::Error>(())
//! ```

pub use ndarray;
use ndarray::{
    Array, Array1, ArrayBase, ArrayView, ArrayViewMut, Axis, Dimension, IxDyn, RawData,
    ShapeBuilder, Slice, StrideShape,
};

use crate::{Element, Error, Layout, Result, Tensor, TensorView, TensorViewMut};

/// Returns an array's layout relative to its lowest address.
fn get_array_layout<S: RawData, D: Dimension>(array: &ArrayBase<S, D>) -> Layout {
    let axes = array.shape().iter().zip(array.strides());
    let negative_extents =
        axes.map(|(len, &stride)| len.saturating_sub(1) * stride.min(0).unsigned_abs());
    let offset = if array.is_empty() { 0 } else { negative_extents.sum() };
    Layout::new(array.shape(), array.strides(), offset).expect("ndarray validates its shapes")
}

impl<T: Element, D: Dimension> From<Array<T, D>> for Tensor {
    fn from(array: Array<T, D>) -> Self {
        let layout = get_array_layout(&array);
        let (values, first) = array.into_raw_vec_and_offset();
        Self::from_strided(values, layout.with_offset(first.unwrap_or(0)))
            .expect("an array's layout is within the bounds of its vector")
    }
}

impl<'a, T: Element, D: Dimension> From<ArrayView<'a, T, D>> for TensorView<'a> {
    fn from(array: ArrayView<'a, T, D>) -> Self {
        let layout = get_array_layout(&array);
        let base = array.as_ptr().wrapping_sub(layout.offset());
        // SAFETY: `layout` addresses exactly the array's elements, which are borrowed for `'a`.
        unsafe { Self::from_raw_parts(base.cast(), T::DTYPE, layout) }
    }
}

impl<'a, T: Element, D: Dimension> From<ArrayViewMut<'a, T, D>> for TensorViewMut<'a> {
    fn from(mut array: ArrayViewMut<'a, T, D>) -> Self {
        let layout = get_array_layout(&array);
        let base = array.as_mut_ptr().wrapping_sub(layout.offset());
        // SAFETY: `layout` addresses distinct elements, which are exclusively borrowed for `'a`.
        unsafe { Self::from_raw_parts(base.cast(), T::DTYPE, layout) }
    }
}

/// Flips every axis with a negative stride, as ndarray's raw constructors require.
fn flip_negative_strides(layout: &Layout) -> Result<Layout> {
    find_negative_stride_axes(layout).try_fold(layout.clone(), |layout, axis| layout.flip(axis))
}

fn find_negative_stride_axes(layout: &Layout) -> impl Iterator<Item = usize> {
    (0..layout.rank()).filter(|&axis| layout.strides()[axis] < 0)
}

/// Undoes [`flip_negative_strides`] on `array` to match `layout`, and converts it to dimension `D`.
fn restore_layout<S: RawData, D: Dimension>(
    mut array: ArrayBase<S, IxDyn>,
    layout: &Layout,
) -> Result<ArrayBase<S, D>> {
    find_negative_stride_axes(layout).for_each(|axis| array.invert_axis(Axis(axis)));
    array.into_dimensionality().map_err(|_| {
        let reason = format!("the array type requires rank {}", D::NDIM.unwrap_or_default());
        Error::shape("ndarray", reason, &[layout.shape()])
    })
}

/// Returns the shape, strides and start address of `tensor` after [`flip_negative_strides`].
fn get_raw_parts<T: Element>(tensor: &TensorView) -> Result<(StrideShape<IxDyn>, *const T)> {
    tensor.dtype().require_dtype("ndarray", T::DTYPE)?;
    let (shape, base) = (IxDyn(tensor.shape()), tensor.base_ptr().cast::<T>());
    if tensor.is_empty() {
        return Ok((shape.into(), base));
    }
    let layout = flip_negative_strides(tensor.layout())?;
    let strides: Vec<_> = layout.strides().iter().map(|stride| stride.unsigned_abs()).collect();
    Ok((shape.strides(IxDyn(&strides)), base.wrapping_add(layout.offset())))
}

impl<'a, T: Element, D: Dimension> TryFrom<TensorView<'a>> for ArrayView<'a, T, D> {
    type Error = Error;

    fn try_from(tensor: TensorView<'a>) -> Result<Self> {
        let (shape, start) = get_raw_parts(&tensor)?;
        // SAFETY: the tensor borrows these elements for `'a`.
        restore_layout(unsafe { ArrayView::from_shape_ptr(shape, start) }, tensor.layout())
    }
}

impl<'a, T: Element, D: Dimension> TryFrom<TensorViewMut<'a>> for ArrayViewMut<'a, T, D> {
    type Error = Error;

    fn try_from(tensor: TensorViewMut<'a>) -> Result<Self> {
        let (shape, start) = get_raw_parts::<T>(&tensor.view())?;
        // SAFETY: the elements are distinct, and consuming `tensor` transfers its exclusive access.
        restore_layout(
            unsafe { ArrayViewMut::from_shape_ptr(shape, start.cast_mut()) },
            tensor.layout(),
        )
    }
}

impl<T: Element, D: Dimension> TryFrom<Tensor> for Array<T, D> {
    type Error = Error;

    fn try_from(tensor: Tensor) -> Result<Self> {
        tensor.dtype().require_dtype("ndarray", T::DTYPE)?;
        let (layout, len) = (tensor.layout().clone(), tensor.len());
        let axes = layout.list_axes_in_memory_order();
        let in_memory = flip_negative_strides(&layout)?.permute(&axes)?;
        let moved = match in_memory.is_contiguous() && len > 0 {
            true => tensor.into_allocation::<T>(in_memory.offset() + len),
            false => Err(tensor),
        };
        let (values, in_memory, layout, axes) = match moved {
            Ok(values) => (values, in_memory, layout, axes),
            Err(tensor) => {
                let contiguous = Layout::contiguous(tensor.shape());
                (tensor.to_vec()?, contiguous.clone(), contiguous, (0..tensor.rank()).collect())
            }
        };
        let start = values.len() - len;
        let flat = Array1::from_vec(values).slice_axis_move(Axis(0), Slice::from(start..));
        let array =
            flat.into_shape_with_order(IxDyn(in_memory.shape())).expect("the sizes are equal");
        let mut inverse = vec![0; axes.len()];
        axes.iter().enumerate().for_each(|(index, &axis)| inverse[axis] = index);
        restore_layout(array.permuted_axes(inverse), &layout)
    }
}
