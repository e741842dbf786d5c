//! Constructors of tensors, and of views over borrowed memory.

use std::sync::Arc;

use memmap2::Mmap;

use super::{Tensor, TensorView, TensorViewMut};
use crate::{DType, Element, Error, Layout, Result, Scalar, Shape, Shared};

/// Returns the contiguous layout of `shape`, which must have exactly `count` elements.
fn try_build_contiguous_layout(op: &'static str, count: usize, shape: Shape) -> Result<Layout> {
    if shape.element_count()? != count {
        let reason = format!("{count} values require a `shape` with {count} elements");
        return Err(Error::shape(op, reason, &[&shape]));
    }
    Ok(Layout::contiguous(shape))
}

fn check_layout_bounds(layout: &Layout, count: usize) -> Result<()> {
    layout.shape().element_count()?;
    if layout.fits_in_capacity(count) {
        return Ok(());
    }
    Err(Error::invalid("from_strided", format!("{layout:?} is out of bounds for {count} values")))
}

/// Checks that `bytes` are valid values of `dtype`. Only bools have invalid bit patterns.
fn validate_bool_bytes(dtype: DType, bytes: &[u8]) -> Result<()> {
    if dtype == DType::Bool
        && let Some(index) = bytes.iter().position(|&byte| byte > 1)
    {
        let reason = format!("a bool must be 0 or 1, but element {index} is {}", bytes[index]);
        return Err(Error::invalid("from_bytes", reason));
    }
    Ok(())
}

impl Tensor {
    fn allocate(dtype: DType, shape: Shape, zeroed: bool) -> Result<Self> {
        let data = Shared::allocate(dtype, shape.byte_count(dtype)?, zeroed)?;
        Ok(Self { data, dtype, layout: Layout::contiguous(shape) })
    }

    /// Creates a contiguous tensor whose values are unspecified, for the caller to overwrite.
    ///
    /// # Errors
    /// Fails if the size overflows or cannot be allocated.
    #[doc(hidden)]
    pub fn for_overwrite(dtype: DType, shape: impl Into<Shape>) -> Result<Self> {
        Self::allocate(dtype, shape.into(), false)
    }

    /// Creates a tensor of zeros. Like all allocations of this crate, it is aligned to 64 bytes.
    ///
    /// # Errors
    /// Fails if the size overflows or cannot be allocated.
    pub fn zeros(dtype: DType, shape: impl Into<Shape>) -> Result<Self> {
        Self::allocate(dtype, shape.into(), true)
    }

    /// Creates tensors of zeros that share one allocation and can each be written in place.
    pub(crate) fn zeros_in_shared_buffer(specs: &[(DType, &Shape)]) -> Result<Vec<Self>> {
        let sizes = specs.iter().map(|(dtype, shape)| shape.byte_count(*dtype));
        let buffers = Shared::allocate_subranges(&sizes.collect::<Result<Vec<_>>>()?)?;
        let tensor =
            |(data, &(dtype, shape))| Self { data, dtype, layout: Layout::contiguous(shape) };
        Ok(buffers.into_iter().zip(specs).map(tensor).collect())
    }

    /// Creates a tensor of ones.
    ///
    /// # Errors
    /// Fails if the size overflows or cannot be allocated.
    pub fn ones(dtype: DType, shape: impl Into<Shape>) -> Result<Self> {
        Self::full(dtype, shape, 1)
    }

    /// Creates the `len` × `len` identity matrix.
    ///
    /// # Errors
    /// Fails if the size overflows or cannot be allocated.
    #[doc(alias = "identity")]
    pub fn eye(dtype: DType, len: usize) -> Result<Self> {
        let mut matrix = Self::zeros(dtype, [len, len])?;
        (0..len).try_for_each(|index| matrix.set([index, index], 1))?;
        Ok(matrix)
    }

    /// Creates a tensor filled with `value`.
    ///
    /// # Errors
    /// Fails if the size overflows or cannot be allocated, or
    /// [`TensorViewMut::fill`](crate::TensorViewMut::fill) rejects `value`.
    pub fn full(dtype: DType, shape: impl Into<Shape>, value: impl Into<Scalar>) -> Result<Self> {
        let mut tensor = Self::for_overwrite(dtype, shape)?;
        tensor.view_mut()?.fill(value)?;
        Ok(tensor)
    }

    /// Creates a tensor of rank 0 with the dtype of `value`.
    pub fn scalar(value: impl Into<Scalar>) -> Self {
        let value = value.into();
        // Little-endian, so the first bytes of the words are the element.
        let data = Shared::from_vec(value.to_words().into());
        Self { data, dtype: value.dtype(), layout: Layout::contiguous([]) }
    }

    /// Takes ownership of a vector of elements in row-major order, without a copy.
    ///
    /// # Errors
    /// Fails if the element count of `shape` differs from `values.len()`.
    pub fn from_vec<T: Element>(values: Vec<T>, shape: impl Into<Shape>) -> Result<Self> {
        let layout = try_build_contiguous_layout("from_vec", values.len(), shape.into())?;
        Self::from_strided(values, layout)
    }

    /// Takes ownership of a vector in any layout, such as [`Layout::column_major`], without a copy.
    ///
    /// # Errors
    /// Fails if `layout` is out of bounds for `values`.
    #[doc(alias = "as_strided")]
    pub fn from_strided<T: Element>(values: Vec<T>, layout: Layout) -> Result<Self> {
        check_layout_bounds(&layout, values.len())?;
        Ok(Self { data: Shared::from_vec(values), dtype: T::DTYPE, layout })
    }

    /// Copies elements in row-major order.
    ///
    /// # Errors
    /// Fails if the element count of `shape` differs from `values.len()`, or allocation fails.
    pub fn from_slice<T: Element>(values: &[T], shape: impl Into<Shape>) -> Result<Self> {
        TensorView::from_slice(values, shape)?.to_tensor()
    }

    /// Creates a tensor by calling `element` with each flat row-major index: 0, 1, 2 and so on.
    ///
    /// # Errors
    /// Fails if the size overflows or cannot be allocated.
    pub fn from_fn<T: Element>(
        shape: impl Into<Shape>,
        mut element: impl FnMut(usize) -> T,
    ) -> Result<Self> {
        let mut tensor = Self::zeros(T::DTYPE, shape)?;
        tensor.as_slice_mut()?.iter_mut().enumerate().for_each(|(i, slot)| *slot = element(i));
        Ok(tensor)
    }

    /// Copies little-endian elements in row-major order. `bytes` need not be aligned.
    ///
    /// # Errors
    /// Fails if the byte size of `shape` differs from `bytes.len()`, a bool is neither 0 nor 1, or
    /// the copy cannot be allocated.
    #[doc(alias = "frombuffer")]
    pub fn from_bytes(dtype: DType, shape: impl Into<Shape>, bytes: &[u8]) -> Result<Self> {
        let shape = shape.into();
        if shape.byte_count(dtype)? != bytes.len() {
            let reason = format!(
                "`bytes` has {} bytes of {dtype}, but must have {} for `shape`",
                bytes.len(),
                shape.byte_count(dtype)?
            );
            return Err(Error::shape("from_bytes", reason, &[&shape]));
        }
        Self::from_bytes_with(dtype, shape, |target| {
            target.copy_from_slice(bytes);
            Ok(())
        })
    }

    /// Creates a tensor whose little-endian bytes are written directly by `fill`, for example from
    /// a file. The bytes are zeroed first.
    ///
    /// # Errors
    /// Fails if the size overflows or cannot be allocated, `fill` fails, or a bool is neither 0 nor
    /// 1.
    pub fn from_bytes_with<E: From<Error>>(
        dtype: DType,
        shape: impl Into<Shape>,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<Self, E> {
        let tensor = Self::zeros(dtype, shape)?;
        let (start, size) = (tensor.as_ptr().cast_mut(), tensor.len() * dtype.size());
        // SAFETY: the tensor is new, zeroed and contiguous, and is dropped unread if it is invalid.
        let bytes = unsafe { std::slice::from_raw_parts_mut(start, size) };
        fill(bytes)?;
        validate_bool_bytes(dtype, bytes)?;
        Ok(tensor)
    }

    /// Returns a zero-copy view of this contiguous tensor's elements with `layout`.
    ///
    /// # Errors
    /// Fails if this tensor is not contiguous, or `layout` is out of bounds.
    #[doc(hidden)]
    pub fn view_with_layout(&self, layout: &Layout) -> Result<Self> {
        self.require_contiguous("viewed_as")?;
        check_layout_bounds(layout, self.len())?;
        let offset = if layout.is_empty() { 0 } else { self.layout.offset() + layout.offset() };
        Ok(Self { layout: layout.clone().with_offset(offset), ..self.clone() })
    }

    /// Creates the tensor at `offset` in `map`. The range must be in bounds and aligned.
    pub(crate) fn from_mmap(
        map: &Arc<Mmap>,
        offset: usize,
        dtype: DType,
        shape: Shape,
    ) -> Result<Self> {
        validate_bool_bytes(dtype, &map[offset..][..shape.byte_count(dtype)?])?;
        Ok(Self { data: Shared::from_map(map, offset), dtype, layout: Layout::contiguous(shape) })
    }
}

impl<'a> TensorView<'a> {
    /// Views the caller's elements, in row-major order, without a copy.
    ///
    /// # Errors
    /// Fails if the element count of `shape` differs from `values.len()`.
    pub fn from_slice<T: Element>(values: &'a [T], shape: impl Into<Shape>) -> Result<Self> {
        Self::from_strided(
            values,
            try_build_contiguous_layout("from_slice", values.len(), shape.into())?,
        )
    }

    /// Views the caller's elements in any layout, without a copy.
    ///
    /// # Errors
    /// Fails if `layout` is out of bounds for `values`.
    pub fn from_strided<T: Element>(values: &'a [T], layout: Layout) -> Result<Self> {
        check_layout_bounds(&layout, values.len())?;
        // SAFETY: `layout` is within the bounds of `values`, which is borrowed for `'a`.
        Ok(unsafe { Self::from_raw_parts(values.as_ptr().cast(), T::DTYPE, layout) })
    }
}

impl<'a> TensorViewMut<'a> {
    /// Views the caller's elements, in row-major order, without a copy.
    ///
    /// # Errors
    /// Fails if the element count of `shape` differs from `values.len()`.
    pub fn from_slice<T: Element>(values: &'a mut [T], shape: impl Into<Shape>) -> Result<Self> {
        let layout = try_build_contiguous_layout("from_slice", values.len(), shape.into())?;
        Self::from_strided(values, layout)
    }

    /// Views the caller's elements in any layout, without a copy.
    ///
    /// # Errors
    /// Fails if `layout` is out of bounds for `values`, or [may overlap](Layout::may_overlap)
    /// itself.
    pub fn from_strided<T: Element>(values: &'a mut [T], layout: Layout) -> Result<Self> {
        check_layout_bounds(&layout, values.len())?;
        if layout.may_overlap() {
            return Err(Error::invalid(
                "from_strided",
                format!(
                    "{layout:?} may overlap itself; a mutable view must address each element once"
                ),
            ));
        }
        // SAFETY: `layout` addresses distinct elements of `values`, which is borrowed for `'a`.
        Ok(unsafe { Self::from_raw_parts(values.as_mut_ptr().cast(), T::DTYPE, layout) })
    }
}
