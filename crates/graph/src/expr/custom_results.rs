//! The deprecated trait for custom ops with multiple results, as an adapter to [`CustomOp`].

#![expect(deprecated, reason = "this module implements the deprecated items")]

use std::fmt;
use std::sync::Arc;

use tensor_core::{DType, Tensor, TensorView, TensorViewMut};

use super::custom::create_no_gradient_error;
use crate::error::{bail, ensure};
use crate::{CustomOp, Dim, Expr, Graph, Result, Type};

/// A [`CustomOp`] with multiple outputs. Add it with [`Graph::custom_results`].
#[deprecated = "implement `CustomOp`, and add it with `Graph::custom_multiple`"]
pub trait CustomResults: fmt::Debug + Send + Sync + 'static {
    /// Returns the op's name. See [`CustomOp::name`].
    fn name(&self) -> &str;

    /// Returns the op's configuration string. See [`CustomOp::settings`].
    fn settings(&self) -> String {
        format!("{self:?}")
    }

    /// Validates `operands` and returns the type of each result.
    ///
    /// # Errors
    /// If `operands` are invalid for this op.
    fn result_types(&self, operands: &[Type]) -> Result<Vec<Type>>;

    /// Computes the results.
    ///
    /// # Errors
    /// If the values of `operands` are invalid for this op.
    fn run(&self, operands: &[TensorView<'_>]) -> Result<Vec<Tensor>>;

    /// Returns the gradient with respect to operand `index`, given the `gradients` of the
    /// `results`.
    ///
    /// # Errors
    /// If the op has no gradient, which is the default.
    fn gradient<'g>(
        &self,
        operands: &[Expr<'g>],
        results: &[Expr<'g>],
        gradients: &[Expr<'g>],
        index: usize,
    ) -> Result<Expr<'g>> {
        let _ = (operands, results, gradients);
        Err(create_no_gradient_error(self.name(), "gradient", index))
    }
}

impl dyn CustomResults {
    /// Returns this op as a [`CustomOp`]. Loading a stored program requires it.
    pub fn joined(self: Arc<Self>) -> Arc<dyn CustomOp> {
        Arc::new(CustomResultsAdapter(self))
    }
}

impl Graph {
    /// Applies a multi-output custom op to `operands`.
    ///
    /// # Errors
    /// If the op rejects `operands`, or one of them is poisoned.
    #[deprecated = "use `custom_multiple`"]
    #[track_caller]
    pub fn custom_results<'g>(
        &'g self,
        op: Arc<dyn CustomResults>,
        operands: impl AsRef<[Expr<'g>]>,
    ) -> Result<Vec<Expr<'g>>> {
        self.custom_multiple(op.joined(), operands)
    }
}

/// Programs that release 0.1 stored read one result of this op: a vector that packs all of them.
#[derive(Debug)]
struct CustomResultsAdapter(Arc<dyn CustomResults>);

impl CustomResultsAdapter {
    fn compute_checked_results(&self, operands: &[TensorView<'_>]) -> Result<Vec<Tensor>> {
        let types: Vec<_> = operands.iter().map(|x| Type::new(x.dtype(), x.shape())).collect();
        let (types, results) = (self.0.result_types(&types)?, self.0.run(operands)?);
        ensure!(
            types.len() == results.len(),
            "`run` returned {} results, expected {}",
            results.len(),
            types.len()
        );
        for (index, (expected, result)) in types.iter().zip(&results).enumerate() {
            let actual = Type::new(result.dtype(), result.shape());
            ensure!(actual == *expected, "result {index} must be {expected}, got {actual}");
        }
        Ok(results)
    }
}

impl CustomOp for CustomResultsAdapter {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn settings(&self) -> String {
        self.0.settings()
    }

    fn result_type(&self, operands: &[Type]) -> Result<Type> {
        let types = self.0.result_types(operands)?;
        let dtype = match &types[..] {
            [] => bail!("`result_types` must return at least one type, got none"),
            [first, rest @ ..] if rest.iter().all(|ty| ty.dtype == first.dtype) => first.dtype,
            _ if types.iter().any(|ty| ty.dtype.is_complex()) => DType::C128,
            _ => DType::F64,
        };
        Ok(Type::new(dtype, [types.iter().fold(Dim::from(0), |len, ty| len + ty.shape.count())]))
    }

    fn run(&self, operands: &[TensorView<'_>], out: &mut TensorViewMut<'_>) -> Result<()> {
        let mut start = 0;
        for (index, result) in self.compute_checked_results(operands)?.into_iter().enumerate() {
            let actual = Type::new(result.dtype(), result.shape());
            let mut part = out.reborrow().reshape_at(start, result.shape())?;
            part.assign(&result)?;
            let is_lossless =
                !actual.dtype.is_integer() || part.view().cast(actual.dtype)? == result;
            ensure!(
                is_lossless,
                "result {index} of type {actual} has an integer that f64 cannot represent \
                 exactly; expected magnitudes of at most 2^53"
            );
            start += result.len();
        }
        Ok(())
    }

    fn result_types(&self, operands: &[Type]) -> Result<Vec<Type>> {
        self.0.result_types(operands)
    }

    fn run_multiple(
        &self,
        operands: &[TensorView<'_>],
        results: &mut [TensorViewMut<'_>],
    ) -> Result<()> {
        let mut pairs = results.iter_mut().zip(self.compute_checked_results(operands)?);
        Ok(pairs.try_for_each(|(out, result)| out.assign(&result))?)
    }

    fn gradient_multiple<'g>(
        &self,
        operands: &[Expr<'g>],
        results: &[Expr<'g>],
        gradients: &[Expr<'g>],
        index: usize,
    ) -> Result<Expr<'g>> {
        self.0.gradient(operands, results, gradients, index)
    }
}
