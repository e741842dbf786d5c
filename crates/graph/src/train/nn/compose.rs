//! Container layers.

use std::fmt;
use std::sync::Arc;

use super::Layer;
use crate::Expr;
use crate::error::ensure;

/// A chain of layers and functions, each applied to the result of the previous one.
#[derive(Clone, Default)]
#[must_use]
pub struct Sequential {
    layers: Vec<Arc<dyn Layer + Send + Sync>>,
}

impl Sequential {
    /// Creates an empty chain, which is the identity.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a layer.
    pub fn then(mut self, layer: impl Layer + Send + Sync + 'static) -> Self {
        self.layers.push(Arc::new(layer));
        self
    }

    /// Appends a function: `.map(|x| x.relu())`.
    pub fn map(self, function: impl Fn(Expr<'_>) -> Expr<'_> + Send + Sync + 'static) -> Self {
        self.then(FunctionLayer(function))
    }
}

impl Layer for Sequential {
    fn forward<'g>(&self, mut x: Expr<'g>) -> Expr<'g> {
        // Not `fold`: errors would report the closure's location instead of the caller's.
        for layer in &self.layers {
            x = layer.forward(x);
        }
        x
    }
}

impl fmt::Debug for Sequential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sequential").field("layers", &self.layers.len()).finish()
    }
}

struct FunctionLayer<F>(F);

impl<F: Fn(Expr<'_>) -> Expr<'_>> Layer for FunctionLayer<F> {
    fn forward<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        (self.0)(x)
    }
}

/// `x + layer(x)`, for a layer that preserves the shape.
#[derive(Clone, Debug)]
pub struct Residual<L>(L);

impl<L: Layer> Residual<L> {
    /// Adds a skip connection around `layer`.
    pub fn new(layer: L) -> Self {
        Self(layer)
    }
}

impl<L: Layer> Layer for Residual<L> {
    fn forward<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        let branch = self.0.forward(x);
        x.graph.define("residual", || {
            let (before, after) = (x.shape()?, branch.shape()?);
            ensure!(
                before == after,
                "the layer must preserve the input shape {before}, got {after}"
            );
            Ok(x + branch)
        })
    }
}
