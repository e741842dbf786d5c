//! Custom (user-defined) ops.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use tensor_core::{TensorView, TensorViewMut};

use crate::error::{bail, ensure};
use crate::ir::{BitwiseEq, CustomKernel, Op, Type};
use crate::{Error, Expr, Graph, Result};

/// An op with a user-defined kernel.
///
/// For one result, implement [`result_type`](Self::result_type) and [`run`](Self::run), and add it
/// to a graph with [`Graph::custom`]. For several, see [`Graph::custom_multiple`].
///
/// The result must depend only on the operands: equal calls are deduplicated, and unused ones are
/// eliminated. To compose existing ops, use [`Graph::define`] instead.
///
/// ```
/// use std::sync::Arc;
/// use tensor_graph::{Result, prelude::*};
///
/// /// `x + sin(x)²`
/// #[derive(Debug)]
/// struct Snake;
///
/// impl CustomOp for Snake {
///     fn name(&self) -> &str {
///         "snake"
///     }
///
///     fn result_type(&self, operands: &[Type]) -> Result<Type> {
///         match operands {
///             [x] if x.dtype.is_float() => Ok(x.clone()),
///             _ => Err(tensor_graph::Error::other("expected one float operand")),
///         }
///     }
///
///     // Casting to f64 lets one kernel handle every float dtype and layout.
///     fn run(&self, operands: &[TensorView<'_>], out: &mut TensorViewMut<'_>) -> Result<()> {
///         Ok(out.assign(&operands[0].cast(F64)?.map(|x: f64| x + x.sin().powi(2))?)?)
///     }
///
///     fn gradient<'g>(&self, x: &[Expr<'g>], _: Expr<'g>, dy: Expr<'g>, _: usize) -> Result<Expr<'g>> {
///         Ok(dy * (1.0 + (2.0 * x[0]).sin()))
///     }
/// }
///
/// let point = Tensor::from_vec(vec![0.3, -1.2], [2])?;
/// GradientCheck::new().order(2).run(&[point], |x| x[0].graph().custom(Arc::new(Snake), x))?;
/// # Ok::<(), tensor_graph::Error>(())
/// ```
pub trait CustomOp: fmt::Debug + Send + Sync {
    /// Returns the op's name in errors, IR dumps and files.
    fn name(&self) -> &str;

    /// Returns a string that distinguishes this op from others with the same name. Loading a stored
    /// program requires an op that returns the same string. The default is the `Debug` output;
    /// override it if that is long or unstable.
    fn settings(&self) -> String {
        format!("{self:?}")
    }

    /// Only the op of `World::mean` overrides this.
    #[doc(hidden)]
    fn as_all_reduce(&self) -> Option<crate::ir::AllReduceMean> {
        None
    }

    /// Validates `operands` and returns the result type. It is called again after symbolic
    /// dimensions are replaced with concrete values.
    ///
    /// # Errors
    /// If `operands` are invalid for this op.
    fn result_type(&self, operands: &[Type]) -> Result<Type> {
        let _ = operands;
        bail!("the op does not implement `result_type`; implement it, or use `custom_multiple`")
    }

    /// Writes every element of `out`, which is contiguous. The operands may have any strides.
    ///
    /// # Errors
    /// If the values of `operands` are invalid for this op.
    fn run(&self, operands: &[TensorView<'_>], out: &mut TensorViewMut<'_>) -> Result<()> {
        let _ = (operands, out);
        bail!("the op does not implement `run`, which an op with one result requires")
    }

    /// Returns the gradient with respect to operand `index`, given the `gradient` with respect to
    /// `result`. Verify it with [`GradientCheck`](crate::GradientCheck).
    ///
    /// # Errors
    /// If the op has no gradient, which is the default.
    fn gradient<'g>(
        &self,
        operands: &[Expr<'g>],
        result: Expr<'g>,
        gradient: Expr<'g>,
        index: usize,
    ) -> Result<Expr<'g>> {
        let _ = (operands, result, gradient);
        Err(create_no_gradient_error(self.name(), "gradient", index))
    }

    /// Like [`result_type`](Self::result_type), for an op with multiple results.
    ///
    /// # Errors
    /// If `operands` are invalid for this op.
    fn result_types(&self, operands: &[Type]) -> Result<Vec<Type>> {
        let _ = operands;
        bail!("the op does not implement `result_types`; implement it, or use `custom`")
    }

    /// Like [`run`](Self::run), for an op with multiple results.
    ///
    /// # Errors
    /// If the values of `operands` are invalid for this op.
    fn run_multiple(
        &self,
        operands: &[TensorView<'_>],
        results: &mut [TensorViewMut<'_>],
    ) -> Result<()> {
        let _ = (operands, results);
        bail!("the op does not implement `run_multiple`, which multiple results require")
    }

    /// Like [`gradient`](Self::gradient), given the `gradients` of multiple `results`. Those of
    /// unused results and of integers are zeros.
    ///
    /// # Errors
    /// If the op has no gradient, which is the default.
    fn gradient_multiple<'g>(
        &self,
        operands: &[Expr<'g>],
        results: &[Expr<'g>],
        gradients: &[Expr<'g>],
        index: usize,
    ) -> Result<Expr<'g>> {
        let _ = (operands, results, gradients);
        Err(create_no_gradient_error(self.name(), "gradient_multiple", index))
    }
}

pub(super) fn create_no_gradient_error(name: &str, method: &str, index: usize) -> Error {
    Error::Invalid(format!(
        "`{name}` has no gradient with respect to operand {index}; implement its `{method}` \
         method, or apply `stop_gradient` to that operand"
    ))
}

impl Graph {
    /// Applies a custom op to `operands`.
    #[track_caller]
    pub fn custom<'g>(
        &'g self,
        op: Arc<dyn CustomOp>,
        operands: impl AsRef<[Expr<'g>]>,
    ) -> Expr<'g> {
        self.define("custom", || {
            self.add_op(Op::Custom(wrap_custom_op(op, false)), operands.as_ref(), None)
        })
    }

    /// Applies a custom op with multiple results to `operands`. The op implements
    /// [`result_types`](CustomOp::result_types), [`run_multiple`](CustomOp::run_multiple) and,
    /// optionally, [`gradient_multiple`](CustomOp::gradient_multiple).
    ///
    /// ```
    /// use std::sync::Arc;
    /// use tensor_graph::{Result, prelude::*};
    ///
    /// /// The maximum of a vector, and its index.
    /// #[derive(Debug)]
    /// struct Peak;
    ///
    /// impl CustomOp for Peak {
    ///     fn name(&self) -> &str {
    ///         "peak"
    ///     }
    ///
    ///     fn result_types(&self, x: &[Type]) -> Result<Vec<Type>> {
    ///         Ok(vec![Type::new(x[0].dtype, shape![]), Type::new(I64, shape![])])
    ///     }
    ///
    ///     fn run_multiple(&self, x: &[TensorView<'_>], y: &mut [TensorViewMut<'_>]) -> Result<()> {
    ///         y[0].assign(&x[0].max(0)?)?;
    ///         Ok(y[1].assign(&x[0].argmax(0)?)?)
    ///     }
    /// }
    ///
    /// let g = Graph::new();
    /// let peak = g.custom_multiple(Arc::new(Peak), [g.arange(F32, 4).sin()])?;
    /// assert_eq!(peak[1].value()?.item::<i64>()?, 2);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the op rejects `operands`, or one of them is poisoned.
    #[track_caller]
    pub fn custom_multiple<'g>(
        &'g self,
        op: Arc<dyn CustomOp>,
        operands: impl AsRef<[Expr<'g>]>,
    ) -> Result<Vec<Expr<'g>>> {
        let op = Op::Custom(wrap_custom_op(op, true));
        self.try_define("custom", || self.add_results(op, operands.as_ref()))
    }
}

/// Adapts a [`CustomOp`] to the [`CustomKernel`] that a node stores.
#[derive(Debug)]
struct CustomOpAdapter {
    op: Arc<dyn CustomOp>,
    has_multiple_results: bool,
}

impl CustomKernel for CustomOpAdapter {
    fn name(&self) -> &str {
        self.op.name()
    }

    fn identity(&self) -> usize {
        Arc::as_ptr(&self.op).addr()
    }

    fn as_all_reduce(&self) -> Option<crate::ir::AllReduceMean> {
        self.op.as_all_reduce()
    }

    fn has_multiple_results(&self) -> bool {
        self.has_multiple_results
    }

    fn result_types(&self, operands: &[Type]) -> Result<Vec<Type>> {
        if !self.has_multiple_results {
            return Ok(vec![self.op.result_type(operands)?]);
        }
        let types = self.op.result_types(operands)?;
        ensure!(!types.is_empty(), "`result_types` must return at least one type, got none");
        Ok(types)
    }

    fn run(&self, operands: &[TensorView<'_>], results: &mut [TensorViewMut<'_>]) -> Result<()> {
        match results {
            [out] if !self.has_multiple_results => self.op.run(operands, out),
            _ => self.op.run_multiple(operands, results),
        }
    }
}

/// Wraps a custom op as the payload of [`Op::Custom`].
pub fn wrap_custom_op(
    op: Arc<dyn CustomOp>,
    has_multiple_results: bool,
) -> BitwiseEq<Arc<dyn CustomKernel>> {
    BitwiseEq(Arc::new(CustomOpAdapter { op, has_multiple_results }))
}

/// Returns the custom op that was passed to [`wrap_custom_op`].
pub fn unwrap_custom_op(kernel: &BitwiseEq<Arc<dyn CustomKernel>>) -> &Arc<dyn CustomOp> {
    let adapter: &dyn Any = &*kernel.0;
    &adapter.downcast_ref::<CustomOpAdapter>().expect("`kernel` must come from `wrap_custom_op`").op
}
