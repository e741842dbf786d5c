//! Conversion of a kernel's operand pointers to views that safe code can use.

#![expect(unsafe_code, reason = "converts operand pointers to views")]

use std::fmt::Debug;
use std::marker::PhantomData;

use smallvec::SmallVec;
use tensor_core::{DType, Element, Layout, TensorView, TensorViewMut};

use super::{Bias, Kernel, Signature};
use crate::attention::{Attention, CachedAttention};
use crate::conv::{Convolution, MaxPool, PackFilters, WeightGrad};
use crate::gemm::{IntegerMatmulKernel, LhsMatrix, MatmulKernel, PackInt8Rhs, PackRhs};
use crate::quantized::LowPrecisionMatmulKernel;
use crate::simd::{Real, with_isa};
use crate::strided_view::{BatchedView, BatchedViewMut, StridedView};

/// An `f32` or `f64` kernel that is specialized for its shapes, strides and instruction set.
pub trait PreparedKernel: Debug + Send + Sync {
    /// Runs on pointers to each operand's first element, in the order that the kernel documents.
    /// Outputs may hold any bytes: a kernel writes each element before it reads it.
    ///
    /// # Safety
    /// Each pointer must address initialized memory of its prepared dtype and layout. Access to an output must be
    /// exclusive, and it must not overlap another operand unless the kernel allows that.
    unsafe fn run(&self, operands: &[*mut u8]);
}

/// A blanket impl would be recompiled in each crate that uses a kernel, at that crate's
/// optimization level.
macro_rules! impl_prepared_kernel {
    ($($kernel:ty),*) => {$(
        impl PreparedKernel for $kernel {
            #[inline(never)]
            unsafe fn run(&self, addresses: &[*mut u8]) {
                // SAFETY: the caller guarantees that `addresses` are valid for the signature.
                unsafe { dispatch_kernel(self, self.signature(), addresses) }
            }
        }
    )*};
}

impl_prepared_kernel!(
    Attention,
    CachedAttention,
    Convolution,
    MaxPool,
    PackRhs,
    PackFilters,
    MatmulKernel,
    WeightGrad
);
impl_prepared_kernel!(LowPrecisionMatmulKernel<'_>);

/// # Safety
/// `ptr` must be valid for `layout` with elements of `T`, and not be written during `'a`.
unsafe fn view_from_raw<'a, T, const N: usize>(
    ptr: *mut u8,
    layout: &'a Layout,
) -> StridedView<'a, T, N> {
    // SAFETY: the caller guarantees that `ptr` is valid for `layout` and immutable during `'a`.
    unsafe {
        BatchedView::from_raw_parts(ptr.cast(), layout.shape(), layout.strides()).first_item()
    }
}

impl PreparedKernel for PackInt8Rhs {
    unsafe fn run(&self, operands: &[*mut u8]) {
        // SAFETY: the caller guarantees that `operands` are valid for the prepared layouts.
        unsafe {
            operands[1].write_bytes(0, self.packed_bytes());
            let packed = std::slice::from_raw_parts_mut(operands[1], self.packed_bytes());
            self.pack(view_from_raw(operands[0], &self.layout), packed);
        }
    }
}

impl PreparedKernel for IntegerMatmulKernel {
    unsafe fn run(&self, operands: &[*mut u8]) {
        let [a, a_zero, b_zero, out] = &self.layouts;
        // SAFETY: the caller guarantees that `operands` are valid for the prepared dtypes and
        // layouts.
        unsafe {
            let left = match self.left {
                DType::U8 => LhsMatrix::Unsigned(view_from_raw(operands[0], a)),
                DType::I8 => LhsMatrix::Signed(view_from_raw(operands[0], a)),
                _ => LhsMatrix::Floats(view_from_raw(operands[0], a)),
            };
            self.compute(
                left,
                std::slice::from_raw_parts(operands[1], self.right.packed_bytes()),
                [view_from_raw(operands[2], a_zero), view_from_raw(operands[3], b_zero)],
                BatchedViewMut::from_raw_parts(operands[4].cast(), out.shape(), out.strides()),
            );
        }
    }
}

/// Runs `kernel` on tensors, which must have the dtypes and layouts that it was prepared for.
pub(crate) fn run_on_tensors(
    kernel: &impl Kernel,
    inputs: &[TensorView<'_>],
    outputs: &mut [TensorViewMut<'_>],
) {
    let signature = kernel.signature();
    assert_eq!((inputs.len(), outputs.len()), (signature.input_count, signature.output_count()));
    let mut addresses = SmallVec::<*mut u8, 8>::new();
    let mut push_operand = |address, dtype, layout: &Layout| {
        let expected = &signature.layouts[addresses.len()];
        let has_same_layout =
            layout.shape() == expected.shape() && layout.strides() == expected.strides();
        assert!(
            dtype == signature.operand_dtype(addresses.len()) && has_same_layout,
            "operand {} is {dtype} with {layout:?}, but the kernel was prepared for {} with {expected:?}",
            addresses.len(),
            signature.operand_dtype(addresses.len())
        );
        addresses.push(address);
    };
    for input in inputs {
        push_operand(input.as_ptr().cast_mut(), input.dtype(), input.layout());
    }
    for output in outputs {
        push_operand(output.as_mut_ptr(), output.dtype(), output.layout());
    }
    // SAFETY: the dtypes and layouts were checked, and the outputs are borrowed exclusively.
    unsafe { kernel.run(&addresses) };
}

/// # Safety
/// `addresses` must meet the requirements of [`PreparedKernel::run`].
unsafe fn dispatch_kernel(kernel: &impl Kernel, signature: &Signature, addresses: &[*mut u8]) {
    assert_eq!(addresses.len(), signature.layouts.len());
    assert!(matches!(signature.dtype, DType::F32 | DType::F64));
    with_isa!(signature.simd_isa, if signature.dtype == DType::F64, isa => {
        kernel.compute(isa, Operands { signature, addresses, borrow: PhantomData });
    });
}

/// The operands of one run. Each pointer is valid for its layout, with elements of type `T`.
pub(crate) struct Operands<'a, T> {
    signature: &'a Signature,
    addresses: &'a [*mut u8],
    borrow: PhantomData<&'a mut T>,
}

impl<'a, T: Element> Operands<'a, T> {
    /// Casts to the element type `U`, which must match the signature's dtype.
    pub(crate) fn cast<U: Real>(self) -> Operands<'a, U> {
        assert_eq!(self.signature.dtype, U::DTYPE);
        Operands { signature: self.signature, addresses: self.addresses, borrow: PhantomData }
    }

    /// Returns input `index`, which must not be the bias.
    #[inline]
    pub(crate) fn input(&self, index: usize) -> BatchedView<'a, T> {
        self.view_input_as(index)
    }

    /// Returns input `index`, whose dtype may be overridden and must match `U`.
    #[inline]
    pub(crate) fn view_input_as<U: Element>(&self, index: usize) -> BatchedView<'a, U> {
        assert!(index < self.signature.input_count - usize::from(self.signature.has_bias));
        assert!(self.signature.operand_dtype(index) == U::DTYPE);
        // SAFETY: the dtype was checked, and only the bias may alias an output.
        unsafe { self.view_operand_unchecked(index) }
    }

    #[inline]
    pub(crate) fn bias(&self) -> Bias<BatchedView<'a, T>> {
        let output = self.signature.input_count;
        if !self.signature.has_bias {
            Bias::None
        } else if self.addresses[output - 1] == self.addresses[output] {
            Bias::Output
        } else {
            // SAFETY: a bias that is not the output itself does not overlap it.
            Bias::Tensor(unsafe { self.view_operand_unchecked(output - 1) })
        }
    }

    #[inline]
    pub(crate) fn into_outputs<const K: usize>(self) -> [BatchedViewMut<'a, T>; K] {
        assert_eq!(K, self.signature.output_count());
        std::array::from_fn(|output| {
            let index = self.signature.input_count + output;
            let (ptr, layout) = (self.addresses[index], &self.signature.layouts[index]);
            // SAFETY: access to an output is exclusive, and this method consumes `self`.
            unsafe { BatchedViewMut::from_raw_parts(ptr.cast(), layout.shape(), layout.strides()) }
        })
    }

    /// # Safety
    /// Operand `index` must have elements of `U`, and must not alias an output.
    #[inline]
    unsafe fn view_operand_unchecked<U>(&self, index: usize) -> BatchedView<'a, U> {
        let (ptr, layout) = (self.addresses[index], &self.signature.layouts[index]);
        // SAFETY: the pointer is valid for the layout, and is not written during `'a`.
        unsafe { BatchedView::from_raw_parts(ptr.cast(), layout.shape(), layout.strides()) }
    }
}
