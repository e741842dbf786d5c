//! Complex numbers. Complex ops are decomposed into real ops during graph construction, so
//! autodiff, `vmap`, the compiler and the backends see complex values only at a program's inputs
//! and outputs.

mod arithmetic;
mod expand;
mod linalg;
mod loops;

#[cfg(feature = "solvers")]
pub(crate) use loops::split_complex_values;

use crate::ir::Op;
use crate::{Expr, Operand};

/// Complex numbers, of the dtypes `C64` and `C128`.
///
/// They support arithmetic, powers and roots, `exp`, `log`, the trigonometric and hyperbolic
/// functions, sums, matmul and all data movement ops. As in PyTorch, the gradient of a real loss
/// `L` with respect to `x + iy` is `dL/dx + i dL/dy`.
impl<'g> Expr<'g> {
    /// Builds complex numbers from the real parts `self` and the imaginary parts `imag` (f32 or
    /// f64).
    #[track_caller]
    pub fn complex(self, imag: impl Operand<'g>) -> Self {
        let g = self.graph;
        g.define("complex", || {
            self.apply_op_with_broadcasting(
                Op::Complex,
                g.operand_to_expr(imag, self.require_float_dtype()?)?,
            )
        })
    }

    /// Returns the real parts, or `self` if it is not complex.
    #[track_caller]
    pub fn real(self) -> Self {
        let part = || self.apply_op(Op::ComplexPart { imaginary: false }, &[]);
        if self.is_complex() { self.graph.define("real", part) } else { self }
    }

    /// Returns the imaginary parts, or zeros if `self` is not complex.
    #[track_caller]
    pub fn imag(self) -> Self {
        let part = || self.apply_op(Op::ComplexPart { imaginary: true }, &[]);
        if self.is_complex() { self.graph.define("imag", part) } else { self.zeros_like() }
    }

    /// Returns the complex conjugate, or `self` if it is not complex.
    #[track_caller]
    pub fn conj(self) -> Self {
        if self.is_complex() { self.real().complex(-self.imag()) } else { self }
    }

    /// Computes the angle of complex numbers or floats, from -π to π. Its gradient at 0 is 0.
    #[track_caller]
    pub fn angle(self) -> Self {
        self.graph.define("angle", || Ok(self.imag().atan2(self.real())))
    }

    pub(crate) fn is_complex(self) -> bool {
        self.dtype().is_ok_and(tensor_core::DType::is_complex)
    }
}
