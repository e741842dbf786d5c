//! Tensor operations. This file declares them, and the submodules implement them.

mod arrange;
mod axes;
mod complex;
mod declare;
mod elementwise;
mod fourier;
pub(crate) mod matmul;
mod operand;
mod output;
mod reduce;
mod selection;

use tensor_core::{DType, Data, Element, Position, Result, Tensor, TensorBase, TensorView};

pub use arrange::{Padding, concat, stack};
pub use axes::{Axes, keep};
use declare::declare_ops;
pub use matmul::einsum;
pub(crate) use operand::CowTensor;
pub use operand::Operand;
use operand::Sealed;
use output::Output;
pub use output::{Writable, Writer};
use private::Viewable;

use crate::kernel::{self, BinaryOp, CompareOp, ReduceOp, ScatterMode, UnaryOp};

mod private {
    pub trait Viewable {
        #[doc(hidden)]
        fn as_view(&self) -> super::TensorView<'_>;
    }
}

impl<D: Data> Viewable for TensorBase<D> {
    fn as_view(&self) -> TensorView<'_> {
        self.view()
    }
}

impl<D: Data> TensorOps for TensorBase<D> {}

declare_ops! {
    /// Arithmetic on tensors and views of any layout.
    ///
    /// Each method returns a new tensor. Call it on [`in_place`](Self::in_place) or
    /// [`write_to`](Self::write_to) to reuse memory instead. Elementwise operands broadcast as in
    /// NumPy, and must have one dtype: see [`Operand`] for plain numbers. Integers wrap.
    pub trait TensorOps {
        /// Makes the next operation overwrite this tensor: `x.in_place().relu()`.
        ///
        /// To modify a part of `x`, start from `slice_mut` or `index_mut`. `slice` and `index`
        /// return copy-on-write tensors, so writing to them does not change `x`.
        fn in_place(&mut self) -> Writer<'_> where Self: Writable {
            Writer::new(None, self)
        }

        /// Makes the next operation write to `out`: `a.write_to(&mut c).matmul(&b)`.
        #[doc(alias = "out")]
        fn write_to<'a>(&'a self, out: &'a mut impl Writable) -> Writer<'a> {
            Writer::new(Some(self.as_view()), out)
        }

        /// Returns whether no element is NaN or infinite.
        ///
        /// # Errors
        /// Fails if allocation fails.
        fn all_finite(&self) -> Result<bool> {
            self.is_finite()?.all(..)?.item()
        }

        /// Returns the `k` largest elements along `axis` in descending order, and their `i64`
        /// indices.
        ///
        /// # Errors
        /// Fails if `axis` does not exist or is shorter than `k`, or allocation fails.
        #[doc(alias = "topk")]
        fn top_k(&self, axis: impl Position, k: usize) -> Result<(Tensor, Tensor)> {
            reduce::top_k(&self.as_view(), axis.to_i64(), k)
        }

        /// Splits `axis` into copies of the given `sizes`. For a zero-copy part, use `narrow`.
        ///
        /// # Errors
        /// Fails if `axis` does not exist, `sizes` do not sum to its size, or allocation fails.
        fn split(&self, axis: impl Position, sizes: &[usize]) -> Result<Vec<Tensor>> {
            arrange::split(&self.as_view(), axis.to_i64(), sizes)
        }

        /// Returns the coordinates of the elements that are not zero, in row-major order, as `i64`
        /// of shape `[count, rank]`.
        ///
        /// # Errors
        /// Fails if allocation fails.
        #[doc(alias = "argwhere")]
        fn nonzero(&self) -> Result<Tensor> {
            selection::nonzero(&self.as_view())
        }

        /// Selects the elements where `mask` is true, like NumPy's `x[mask]`. One axis replaces the
        /// axes of `mask`.
        ///
        /// # Errors
        /// Fails if `mask` is not a bool tensor that matches the leading axes, or allocation fails.
        fn masked_select(&self, mask: impl Operand) -> Result<Tensor> {
            selection::masked_select(&self.as_view(), &mask.to_operand_value().into_cow().view())
        }

        /// Returns the distinct elements, sorted. All NaNs count as one, which is last.
        ///
        /// # Errors
        /// Fails if allocation fails.
        fn unique(&self) -> Result<Tensor> {
            selection::compute_unique(&self.as_view()).map(|[values, ..]| values)
        }

        /// Returns the result of [`unique`](Self::unique), and the count of each distinct element.
        ///
        /// # Errors
        /// Fails if allocation fails.
        fn unique_counts(&self) -> Result<(Tensor, Tensor)> {
            selection::compute_unique(&self.as_view()).map(|[values, _, counts]| (values, counts))
        }

        /// Returns the result of [`unique`](Self::unique), and each element's index into it.
        ///
        /// # Errors
        /// Fails if allocation fails.
        fn unique_inverse(&self) -> Result<(Tensor, Tensor)> {
            selection::compute_unique(&self.as_view()).map(|[values, inverse, _]| (values, inverse))
        }

        /// Multiplies this tensor by each matrix in `weights`.
        ///
        /// # Errors
        /// Fails like [`matmul`](Self::matmul).
        fn matmul_each(&self, weights: &[impl Operand]) -> Result<Vec<Tensor>> {
            weights.iter().map(|weights| self.matmul(weights)).collect()
        }
    }

    unary {
        neg Neg "`-x`."
        abs Abs "The magnitude, which for complex numbers is real."
        sign Sign "-1, 0 or 1."
        square Square "`x * x`."
        relu Relu "`max(x, 0)`. NaN propagates."
        ceil Ceil "Rounds up."
        floor Floor "Rounds down."
        round Round "Rounds to the nearest integer, and ties to the even one."
        not Not "Logical negation of bools, and bitwise of integers."
        recip Recip "`1 / x`."
        sqrt Sqrt "The square root."
        rsqrt Rsqrt "`1 / sqrt(x)`."
        cbrt Cbrt "The cube root."
        exp Exp "The exponential."
        expm1 Expm1 "`exp(x) - 1`, accurate near 0."
        log Log "The natural logarithm."
        log2 Log2 "The logarithm to base 2."
        log10 Log10 "The logarithm to base 10."
        log1p Log1p "`log(1 + x)`, accurate near 0."
        sin Sin "The sine."
        cos Cos "The cosine."
        tan Tan "The tangent."
        asin Asin "The inverse sine."
        acos Acos "The inverse cosine."
        atan Atan "The inverse tangent."
        sinh Sinh "The hyperbolic sine."
        cosh Cosh "The hyperbolic cosine."
        tanh Tanh "The hyperbolic tangent."
        asinh Asinh "The inverse hyperbolic sine."
        acosh Acosh "The inverse hyperbolic cosine."
        atanh Atanh "The inverse hyperbolic tangent."
        sigmoid Sigmoid "`1 / (1 + exp(-x))`."
        softplus Softplus "`log(1 + exp(x))`, without overflow."
        erf Erf "The error function."
        gelu Gelu "`x` times the standard normal CDF of `x`."
        gelu_tanh GeluTanh "The approximation of [`gelu`](Self::gelu) by `tanh`."
        lgamma Lgamma "The logarithm of the gamma function's magnitude."
        erfc Erfc "`1 - erf(x)`, accurate for large `x`."
        erfcx Erfcx "`exp(x * x) * erfc(x)`, without overflow for large `x`."
        erfinv Erfinv "The inverse of the error function."
        log_ndtr LogNdtr "The logarithm of the standard normal CDF, without underflow."
    }

    binary {
        add Add "`x + other`."
        sub Sub "`x - other`."
        mul Mul "`x * other`."
        div Div "`x / other`. Integers round towards zero, and dividing one by zero is an error."
        rem Rem "The remainder with the sign of `x`, as Rust's `%`."
        modulo Mod "The remainder with the sign of `other`, as Python's `%`."
        pow Pow "Raises to a power, which for integers must not be negative."
        minimum Min "The elementwise minimum. NaN propagates."
        maximum Max "The elementwise maximum. NaN propagates."
        atan2 Atan2 "The angle of the point `(other, x)`, from -π to π."
        hypot Hypot "`sqrt(x * x + other * other)`, without overflow."
        gammainc GammaP "The regularised lower incomplete gamma function `P(x, other)`."
        gammaincc GammaQ "The regularised upper incomplete gamma function `Q(x, other)`."
        gammaincinv GammaQuantile "The quantile at probability `other` of the gamma distribution with shape `x`."
        and And "Logical \"and\" of bools, and bitwise of integers."
        or Or "Logical \"or\" of bools, and bitwise of integers."
        xor Xor "Logical \"exclusive or\" of bools, and bitwise of integers."
    }

    compare {
        equal Eq "`x == other`, as bools."
        not_equal Ne "`x != other`, as bools."
        less Lt "`x < other`, as bools."
        less_equal Le "`x <= other`, as bools."
        greater Gt "`x > other`, as bools."
        greater_equal Ge "`x >= other`, as bools."
    }

    others {
        /// Returns a contiguous copy in `dtype`, like `cast`, using several threads if it is large.
        fn copy_as(dtype: DType) =
            |x, out| out.write_with_kernel(dtype, x.shape(), |out| kernel::copy(x, out));
        /// Computes `x * x * x`.
        fn cube() = |x, out| elementwise::cube(x, out);
        /// Computes `x + alpha * other`. In place, this is BLAS's `axpy`.
        #[doc(alias = "axpy")]
        fn add_scaled(alpha: f64, other: impl Operand) =
            |x, out| elementwise::add_scaled(x, alpha, other.to_operand_value(), out);
        /// Computes `min(max(x, low), high)`. NaN propagates.
        #[doc(alias = "clip")]
        fn clamp(low: impl Operand, high: impl Operand) =
            |x, out| elementwise::clamp(x, low.to_operand_value(), high.to_operand_value(), out);
        /// Selects `on_true` where this bool tensor is true, and `on_false` elsewhere. Two literals
        /// take the dtype of the first, unless only the second is a float.
        #[doc(alias = "where")]
        fn select(on_true: impl Operand, on_false: impl Operand) = |x, out| {
            elementwise::select(x, on_true.to_operand_value(), on_false.to_operand_value(), out)
        };
        /// Returns whether each element is NaN.
        #[doc(alias = "isnan")]
        fn is_nan() =
            |x, out| elementwise::apply_compare(CompareOp::Ne, x, x.to_operand_value(), out);
        /// Returns whether each element is neither NaN nor infinite.
        #[doc(alias = "isfinite")]
        fn is_finite() = |x, out| elementwise::is_finite(x, out);
        /// Creates complex numbers from these f32 or f64 real parts and the imaginary parts `imag`.
        fn complex(imag: impl Operand) =
            |x, out| complex::from_real_imag(x, imag.to_operand_value(), out);
        /// Returns the complex conjugate. Real values are unchanged.
        fn conj() = |x, out| complex::conj(x, out);
        /// Returns the angle of complex numbers or floats, from -π to π.
        fn angle() = |x, out| complex::angle(x, out);
        /// Calls `f` on each element, in logical order and on this thread.
        fn map<T: Element, U: Element>(f: impl FnMut(T) -> U) =
            |x, out| elementwise::map_elements(x, f, out);

        /// Returns the sum. It is pairwise, and uses `f32` for `f16` and `bf16`. Bools and integers
        /// are [promoted](DType::sum_dtype) to 64 bits.
        fn sum(axes: impl Into<Axes>) =
            |x, out| reduce::reduce(ReduceOp::Sum, x, &axes.into(), out);
        /// Returns the product, in the dtype of a [`sum`](Self::sum).
        fn prod(axes: impl Into<Axes>) =
            |x, out| reduce::reduce(ReduceOp::Prod, x, &axes.into(), out);
        /// Returns the minimum. NaN propagates. The axes must not be empty.
        #[doc(alias = "amin")]
        fn min(axes: impl Into<Axes>) =
            |x, out| reduce::reduce(ReduceOp::Min, x, &axes.into(), out);
        /// Returns the maximum. NaN propagates. The axes must not be empty.
        #[doc(alias = "amax")]
        fn max(axes: impl Into<Axes>) =
            |x, out| reduce::reduce(ReduceOp::Max, x, &axes.into(), out);
        /// Returns the largest magnitude. The axes must not be empty.
        fn max_abs(axes: impl Into<Axes>) = |x, out| reduce::max_abs(x, &axes.into(), out);
        /// Returns whether all elements are true or nonzero.
        fn all(axes: impl Into<Axes>) =
            |x, out| reduce::reduce_bools(ReduceOp::Min, x, &axes.into(), out);
        /// Returns whether any element is true or nonzero.
        fn any(axes: impl Into<Axes>) =
            |x, out| reduce::reduce_bools(ReduceOp::Max, x, &axes.into(), out);
        /// Returns the mean of floats.
        fn mean(axes: impl Into<Axes>) = |x, out| reduce::mean(x, &axes.into(), out);
        /// Returns the variance with the divisor `count - correction`. `correction` (NumPy's
        /// `ddof`) is 0 for a population, and 1 for a sample.
        fn var(axes: impl Into<Axes>, correction: usize) =
            |x, out| reduce::var(x, &axes.into(), correction, out);
        /// Returns the standard deviation: the square root of [`var`](Self::var).
        fn std(axes: impl Into<Axes>, correction: usize) =
            |x, out| reduce::std(x, &axes.into(), correction, out);
        /// Returns the `p`-norm, for a positive `p` or infinity, even where the powers would
        /// overflow.
        fn norm(p: f64, axes: impl Into<Axes>) = |x, out| reduce::norm(x, p, &axes.into(), out);
        /// Divides by `max(norm, eps)`, with the `p`-norm along `axis`.
        fn normalize(p: f64, axis: impl Position, eps: f64) =
            |x, out| reduce::normalize(x, p, axis.to_i64(), eps, out);
        /// Computes `log(sum(exp(x)))` without overflow.
        fn logsumexp(axes: impl Into<Axes>) = |x, out| reduce::logsumexp(x, &axes.into(), out);
        /// Returns the `i64` index of the first minimum or NaN. Several axes are flattened
        /// row-major.
        fn argmin(axes: impl Into<Axes>) =
            |x, out| reduce::arg_reduce(ReduceOp::Min, x, &axes.into(), out);
        /// Returns the `i64` index of the first maximum or NaN. Several axes are flattened
        /// row-major.
        fn argmax(axes: impl Into<Axes>) =
            |x, out| reduce::arg_reduce(ReduceOp::Max, x, &axes.into(), out);
        /// Returns the cumulative sum along `axis`, in the dtype of a [`sum`](Self::sum).
        fn cumsum(axis: impl Position) =
            |x, out| reduce::cumulative_reduce(ReduceOp::Sum, x, axis.to_i64(), out);
        /// Returns the cumulative product along `axis`, in the dtype of a [`sum`](Self::sum).
        fn cumprod(axis: impl Position) =
            |x, out| reduce::cumulative_reduce(ReduceOp::Prod, x, axis.to_i64(), out);
        /// Returns the cumulative minimum along `axis`. NaN propagates.
        fn cummin(axis: impl Position) =
            |x, out| reduce::cumulative_reduce(ReduceOp::Min, x, axis.to_i64(), out);
        /// Returns the cumulative maximum along `axis`. NaN propagates.
        fn cummax(axis: impl Position) =
            |x, out| reduce::cumulative_reduce(ReduceOp::Max, x, axis.to_i64(), out);
        /// Computes `exp(x) / sum(exp(x))` along `axis`, without overflow.
        fn softmax(axis: impl Position) = |x, out| reduce::softmax(x, axis.to_i64(), out);
        /// Returns the logarithm of [`softmax`](Self::softmax), without overflow or underflow.
        fn log_softmax(axis: impl Position) = |x, out| reduce::log_softmax(x, axis.to_i64(), out);
        /// Sorts `axis` in ascending order, with NaN last.
        fn sort(axis: impl Position) = |x, out| reduce::sort(x, axis.to_i64(), false, out);
        /// Sorts `axis` in descending order, with NaN first.
        fn sort_descending(axis: impl Position) =
            |x, out| reduce::sort(x, axis.to_i64(), true, out);
        /// Returns the `i64` indices that sort `axis` in ascending order. The sort is stable.
        fn argsort(axis: impl Position) = |x, out| reduce::argsort(x, axis.to_i64(), false, out);
        /// Returns the `i64` indices that sort `axis` in descending order. The sort is stable.
        fn argsort_descending(axis: impl Position) =
            |x, out| reduce::argsort(x, axis.to_i64(), true, out);

        /// Multiplies matrices over the last two axes, and broadcasts the others. A vector is a row
        /// on the left and a column on the right. Transposed views are not copied.
        #[doc(alias = "mm", alias = "bmm", alias = "gemm")]
        fn matmul(other: impl Operand) = |x, out| matmul::matmul(x, other.to_operand_value(), out);
        /// Returns the inner product of two vectors, in the dtype of a [`sum`](Self::sum).
        fn dot(other: impl Operand) = |x, out| matmul::dot(x, other.to_operand_value(), out);
        /// Returns the outer product. Its shape is the concatenation of both shapes.
        fn outer(other: impl Operand) = |x, out| matmul::outer(x, other.to_operand_value(), out);
        /// Contracts `axes` with `other_axes`. This tensor's free axes come first in the result.
        fn tensordot<P: Position>(other: impl Operand, axes: &[P], other_axes: &[P]) =
            |x, out| matmul::tensordot(x, other.to_operand_value(), [axes, other_axes], out);
        /// Returns the elements `[i, i + offset]` of the last two axes.
        fn diagonal(offset: isize) = |x, out| matmul::diagonal(x, offset, out);
        /// Returns the sum of the diagonal of the last two axes.
        fn trace() = |x, out| matmul::trace(x, out);

        /// Computes the discrete Fourier transform over `axes`, of any sizes. The input is f32, f64
        /// or complex, and the result is complex. Requires the feature `fft`.
        #[doc(alias = "fftn")]
        fn fft(axes: impl Into<Axes>) = |x, out| fourier::complex_fft(x, &axes.into(), false, out);
        /// Computes the inverse of [`fft`](Self::fft), normalized by the sizes of `axes`.
        fn ifft(axes: impl Into<Axes>) = |x, out| fourier::complex_fft(x, &axes.into(), true, out);
        /// Computes [`fft`](Self::fft) of floats, without the negative frequencies of the last axis
        /// in `axes`.
        fn rfft(axes: impl Into<Axes>) = |x, out| fourier::real_fft(x, &axes.into(), out);
        /// Computes the inverse of [`rfft`](Self::rfft). `len` is the original size of the last
        /// axis in `axes`.
        fn irfft(axes: impl Into<Axes>, len: usize) =
            |x, out| fourier::inverse_real_fft(x, &axes.into(), len, out);

        /// Repeats each element along an axis: `a a b b`.
        #[doc(alias = "repeat_interleave")]
        fn repeat(axis: impl Position, times: usize) =
            |x, out| arrange::repeat(x, axis.to_i64(), times, false, out);
        /// Repeats a whole axis: `a b a b`.
        fn tile(axis: impl Position, times: usize) =
            |x, out| arrange::repeat(x, axis.to_i64(), times, true, out);
        /// Pads `axis` with `before` elements at the start and `after` elements at the end.
        fn pad(axis: impl Position, before: usize, after: usize, padding: Padding) =
            |x, out| arrange::pad(x, axis.to_i64(), [before, after], padding, out);
        /// Selects `indices` along `axis`, which the axes of `indices` replace. Indices have any
        /// integer dtype, and a negative or out-of-range index is an error.
        #[doc(alias = "index_select")]
        fn take(axis: impl Position, indices: impl Operand) =
            |x, out| arrange::take(x, axis.to_i64(), indices.to_operand_value(), out);
        /// Selects one element per index: along axis 1, `out[i][j] = x[i][indices[i][j]]`. The
        /// ranks must be equal, and `indices` may be smaller along the other axes.
        #[doc(alias = "take_along_axis", alias = "take_along_dim")]
        fn gather(axis: impl Position, indices: impl Operand) =
            |x, out| arrange::gather(x, axis.to_i64(), indices.to_operand_value(), out);
        /// Writes `values`, broadcast to the shape of `indices`, where [`gather`](Self::gather)
        /// would read, and keeps the other elements.
        #[doc(alias = "put_along_axis", alias = "scatter_add", alias = "scatter_reduce")]
        fn scatter(axis: impl Position, indices: impl Operand, values: impl Operand, mode: ScatterMode) =
            |x, out| {
                let operands = [indices.to_operand_value(), values.to_operand_value()];
                arrange::scatter(x, axis.to_i64(), operands, mode, out)
            };
        /// Appends an axis of size `classes`, with 1 at each of these indices and 0 elsewhere.
        fn one_hot(dtype: DType, classes: usize) =
            |x, out| arrange::one_hot(x, dtype, classes, out);
    }
}
