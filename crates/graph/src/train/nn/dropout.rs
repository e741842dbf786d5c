//! Dropout.

use super::Layer;
use crate::Expr;
use crate::error::ensure;

/// In [training](super::Mode), zeroes elements at random and scales up the others to keep the mean.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    p: f64,
}

impl Dropout {
    /// Zeroes each element with probability `p`.
    pub fn new(p: f64) -> Self {
        Self { p }
    }
}

impl Layer for Dropout {
    fn forward<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        let (g, p) = (x.graph, self.p);
        g.define("dropout", || {
            ensure!((0.0..=1.0).contains(&p), "probability `p` must be from 0 to 1, got {p}");
            if p == 0.0 || !g.is_training()? {
                return Ok(x);
            }
            let scale = if p < 1.0 { (1.0 - p).recip() } else { 0.0 };
            let is_kept = g.bernoulli(x.require_float_dtype()?, x.shape()?, 1.0 - p).greater(0.0);
            Ok(is_kept.select(x * scale, 0.0))
        })
    }
}
