//! Upcasts f16 and bf16 computations to f32, so that each result is rounded only once.

use smallvec::SmallVec;
use tensor_core::DType::{self, F32};

use crate::ir::{NodeId, Op, Type};
use crate::{Expr, Graph, Result};

impl Graph {
    /// Rebuilds a valid half-precision node in f32 if its op has intermediate values.
    pub(super) fn upcast_half_op(
        &self,
        op: &Op,
        ids: &[NodeId],
        ty: &Type,
    ) -> Result<Option<Expr<'_>>> {
        let has_intermediates =
            op.is_composite() || matches!(op, Op::Linalg(_) | Op::Fourier { .. });
        if !has_intermediates || op.has_multiple_results() || !ty.dtype.is_half() {
            return Ok(None);
        }
        let mut operands: SmallVec<_, 6> = ids.iter().map(|&id| self.expr(id)).collect();
        // The kernel upcasts the KV cache as it reads it.
        let is_cache = |index| matches!((op, index), (Op::CachedAttention { .. }, 3 | 4));
        for (_, x) in operands.iter_mut().enumerate().filter(|&(index, _)| !is_cache(index)) {
            *x = x.upcast_half();
        }
        let upcast = self.add_op(op.clone(), &operands, Some(Type::new(F32, &ty.shape)))?;
        Ok(Some(upcast.cast(ty.dtype)))
    }
}

impl Expr<'_> {
    /// Runs `build` in f32 and casts back if `self` is f16 or bf16, whose sums would overflow.
    #[doc(hidden)]
    pub fn with_f32_upcast(self, build: impl FnOnce(Self) -> Result<Self>) -> Result<Self> {
        match self.require_float_dtype()? {
            half if half.is_half() => Ok(build(self.cast(F32))?.cast(half)),
            _ => build(self),
        }
    }

    /// Casts f16 and bf16 to f32, and returns other dtypes unchanged.
    pub(crate) fn upcast_half(self) -> Self {
        if self.dtype().is_ok_and(DType::is_half) { self.cast(F32) } else { self }
    }
}

/// Returns the machine epsilon of the precision in which `dtype` is computed: f64 or f32.
pub(crate) fn get_epsilon(dtype: DType) -> f64 {
    if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() }
}
