//! The destination of a result: a new tensor, the first operand, or a caller-provided output.

use tensor_core::{DType, Error, Result, Tensor, TensorView, TensorViewMut};

use super::TensorOps;
use crate::kernel::{check_environment, copy};

/// A destination for a result: a [`Tensor`] or a [`TensorViewMut`].
pub trait Writable: private::Sealed {}

mod private {
    use super::{Result, TensorViewMut};

    pub trait Sealed {
        #[doc(hidden)]
        fn writable_view(&mut self) -> Result<TensorViewMut<'_>>;
    }
}

impl Writable for Tensor {}
impl Writable for TensorViewMut<'_> {}

impl private::Sealed for Tensor {
    fn writable_view(&mut self) -> Result<TensorViewMut<'_>> {
        self.view_mut()
    }
}

impl private::Sealed for TensorViewMut<'_> {
    fn writable_view(&mut self) -> Result<TensorViewMut<'_>> {
        Ok(self.reborrow())
    }
}

/// An operand paired with a destination. It has the methods of [`TensorOps`] that return one
/// tensor, and is created by [`TensorOps::in_place`] or [`TensorOps::write_to`].
///
/// The destination must have the result's dtype and shape, in any layout.
///
/// ```
/// use tensor_core::{DType, Tensor};
/// use tensor_ops::TensorOps;
///
/// let mut x = Tensor::from_vec(vec![1.0_f32, 2.0], [2])?;
/// let mut out = Tensor::ones(DType::F32, [2])?;
/// x.in_place().add(1)?;
/// x.write_to(&mut out).scaled(1.0, 0.5).mul(&x)?; // out = x * x + 0.5 * out
/// assert_eq!(out.to_vec::<f32>()?, [4.5, 9.5]);
/// # Ok::<(), tensor_core::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "nothing is computed until an operation is called"]
pub struct Writer<'a> {
    /// `None` if the output is also the operand.
    operand: Option<TensorView<'a>>,
    out: Result<TensorViewMut<'a>>,
    alpha: f64,
    beta: f64,
}

impl<'a> Writer<'a> {
    pub(super) fn new(operand: Option<TensorView<'a>>, out: &'a mut impl Writable) -> Self {
        Self { operand, out: out.writable_view(), alpha: 1.0, beta: 0.0 }
    }

    /// Writes `alpha * result + beta * out`. If `beta` is 0, the old contents of `out` are ignored.
    pub fn scaled(self, alpha: f64, beta: f64) -> Self {
        Self { alpha, beta, ..self }
    }

    #[expect(unsafe_code, reason = "an in-place operation reads its destination")]
    pub(super) fn run_op(self, op: &'static str, body: impl OpBody) -> Result<()> {
        check_environment()?;
        let Self { operand, out, alpha, beta } = self;
        let (in_place, destination) = (operand.is_none(), out?);
        // SAFETY: while `body` runs, only `Output::write_elementwise` can write an in-place
        // destination, and its kernels read each tile before they write it.
        let operand = operand.unwrap_or_else(|| unsafe {
            let layout = destination.layout().clone();
            TensorView::from_raw_parts(destination.base_ptr(), destination.dtype(), layout)
        });
        let mut output =
            Output { op, destination: Some(destination), in_place, alpha, beta, temporary: None };
        body(&operand, &mut output)?;
        output.flush_temporary_to_destination()
    }
}

/// The body of an operation on a first operand. It writes its result to the output exactly once.
pub(super) trait OpBody: FnOnce(&TensorView, &mut Output) -> Result<()> {}

impl<F: FnOnce(&TensorView, &mut Output) -> Result<()>> OpBody for F {}

/// Receives the result of one operation.
pub(super) struct Output<'a> {
    /// The operation's name, for errors.
    pub(super) op: &'static str,
    destination: Option<TensorViewMut<'a>>,
    in_place: bool,
    alpha: f64,
    beta: f64,
    /// The result, if it could not be written directly to `destination`.
    temporary: Option<Tensor>,
}

impl Output<'_> {
    /// Runs an operation whose result is a new tensor.
    pub(super) fn run_to_new_tensor(
        op: &'static str,
        x: &TensorView,
        body: impl OpBody,
    ) -> Result<Tensor> {
        check_environment()?;
        let mut output = Output {
            op,
            destination: None,
            in_place: false,
            alpha: 1.0,
            beta: 0.0,
            temporary: None,
        };
        body(x, &mut output)?;
        Ok(output.temporary.expect("every operation gives a result"))
    }

    /// Writes `alpha * temporary + beta * destination` to the destination, if there is a temporary.
    fn flush_temporary_to_destination(self) -> Result<()> {
        let (Some(result), Some(mut out)) = (self.temporary, self.destination) else {
            return Ok(());
        };
        check_output_type(self.op, result.dtype(), result.shape(), &out)?;
        if self.beta != 0.0 {
            out.mul(self.beta)?.write_to(&mut out).add_scaled(self.alpha, result)
        } else if self.alpha != 1.0 {
            result.write_to(&mut out).mul(self.alpha)
        } else {
            copy(&result.view(), &mut out)
        }
    }

    /// Stores a result that is already computed.
    pub(super) fn store_result(&mut self, result: Tensor) -> Result<()> {
        self.temporary = Some(result);
        Ok(())
    }

    /// Runs `kernel` to write the whole result.
    pub(super) fn write_with_kernel(
        &mut self,
        dtype: DType,
        shape: &[usize],
        kernel: impl FnOnce(&mut TensorViewMut) -> Result<()>,
    ) -> Result<()> {
        self.run_kernel(!self.in_place && self.beta == 0.0, dtype, shape, kernel)
    }

    /// Runs an elementwise `kernel` to write the result. The output may be the operand, so `kernel`
    /// must not hold a slice of that. Regions use raw pointers, and `map_tiles` copies each tile.
    pub(super) fn write_elementwise(
        &mut self,
        dtype: DType,
        shape: &[usize],
        kernel: impl FnOnce(&mut TensorViewMut) -> Result<()>,
    ) -> Result<()> {
        self.run_kernel(self.beta == 0.0, dtype, shape, kernel)
    }

    /// Runs a `kernel` that adds `beta * out` itself to write the result.
    pub(super) fn write_with_accumulating_kernel(
        &mut self,
        dtype: DType,
        shape: &[usize],
        kernel: impl FnOnce(f64, &mut TensorViewMut) -> Result<()>,
    ) -> Result<()> {
        let can_write_directly = !self.in_place && self.alpha == 1.0;
        let beta = if can_write_directly { self.beta } else { 0.0 };
        self.run_kernel(can_write_directly, dtype, shape, |out| kernel(beta, out))
    }

    fn run_kernel(
        &mut self,
        can_write_directly: bool,
        dtype: DType,
        shape: &[usize],
        kernel: impl FnOnce(&mut TensorViewMut) -> Result<()>,
    ) -> Result<()> {
        kernel(&mut self.select_destination_or_temporary(can_write_directly, dtype, shape)?)
    }

    /// Returns the destination if a kernel can write it, and otherwise a new temporary.
    fn select_destination_or_temporary(
        &mut self,
        can_write_directly: bool,
        dtype: DType,
        shape: &[usize],
    ) -> Result<TensorViewMut<'_>> {
        match &mut self.destination {
            Some(out) if can_write_directly && self.alpha == 1.0 => {
                check_output_type(self.op, dtype, shape, out)?;
                Ok(out.reborrow())
            }
            _ => self.temporary.insert(Tensor::for_overwrite(dtype, shape)?).view_mut(),
        }
    }
}

fn check_output_type(
    op: &'static str,
    dtype: DType,
    shape: &[usize],
    out: &TensorViewMut,
) -> Result<()> {
    out.dtype().require_dtype(op, dtype)?;
    if out.shape() == shape {
        return Ok(());
    }
    Err(Error::shape(
        op,
        "the result and the output must have the same shape",
        &[shape, out.shape()],
    ))
}
