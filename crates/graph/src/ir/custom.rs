//! The IR's interface to custom ops.

use std::any::Any;
use std::fmt;

use tensor_core::{TensorView, TensorViewMut};

use super::{AllReduceMean, Type};
use crate::Result;

/// The part of a [`CustomOp`](crate::CustomOp) that does not depend on `Expr`. Higher layers
/// downcast through [`Any`] for the rest.
pub trait CustomKernel: Any + fmt::Debug + Send + Sync {
    /// Returns the op's name in errors, IR dumps and files.
    fn name(&self) -> &str;

    /// Returns the address of the custom op, which is the key for deduplicating equal calls.
    fn identity(&self) -> usize;

    /// Describes the op if it is an all-reduce, which a backend may run without [`Self::run`].
    fn as_all_reduce(&self) -> Option<AllReduceMean>;

    /// Returns whether the node is read through [`Op::Output`](super::Op::Output) nodes.
    fn has_multiple_results(&self) -> bool;

    /// Validates `operands` and returns the type of each result, of which there is at least one.
    ///
    /// # Errors
    /// If `operands` are invalid for this op.
    fn result_types(&self, operands: &[Type]) -> Result<Vec<Type>>;

    /// Computes each result into its element of `results`.
    ///
    /// # Errors
    /// If the values of `operands` are invalid for this op.
    fn run(&self, operands: &[TensorView<'_>], results: &mut [TensorViewMut<'_>]) -> Result<()>;
}
