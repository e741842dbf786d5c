//! References to state outside a graph: parameters, and the RNG key of a step.

use std::sync::Arc;

use tensor_core::{DType, Shape};

use crate::{Error, Result};

/// The name, dtype and shape by which a graph refers to a tensor of [`Params`](crate::Params).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Param {
    pub(crate) name: Arc<str>,
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
}

impl Param {
    /// Describes a parameter, which the `Params` of each run must hold.
    pub fn new(name: &str, dtype: DType, shape: impl Into<Shape>) -> Self {
        Self { name: name.into(), dtype, shape: shape.into() }
    }

    /// Returns the parameter's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the parameter's dtype.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Returns the parameter's shape.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Checks that a tensor has this parameter's dtype and shape.
    pub(crate) fn check_type(&self, dtype: DType, shape: &Shape) -> Result<()> {
        if dtype == self.dtype && *shape == self.shape {
            return Ok(());
        }
        let reason = format!("must be {}{}, got {dtype}{shape}", self.dtype, self.shape);
        Err(Error::invalid_parameter(&self.name, reason))
    }
}

/// The RNG key that all random nodes of one step, run or eager graph share.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RandomKey {
    pub(crate) seed: u64,
    pub(crate) step: u64,
}
