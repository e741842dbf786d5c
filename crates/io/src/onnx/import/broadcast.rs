//! Broadcasting and equality constraints for dims that cannot be proven equal symbolically.
//!
//! `min(n, 512)` and `n` are equal in every successful run. A reshape expresses that constraint; it
//! is checked once the symbols are bound, and then eliminated.

use std::cmp::{Reverse, max_by_key};

use tensor_graph::{Dim, Dims, Expr, Result};

/// Of two dims such as `min(n, 1)` and `n - 1`, the one that is larger at this size is kept.
const PROBE_DIM_SIZE: i64 = 1 << 12;

/// Returns a dim that is 1 if `a < b`, and 0 otherwise.
pub(super) fn build_less_than_indicator(a: Dim, b: impl Into<Dim>) -> Dim {
    (b.into() - a).max(0).min(1)
}

/// Returns a dim that is 1 if `a == b`, and 0 otherwise.
pub(super) fn build_equality_indicator(a: Dim, b: Dim) -> Dim {
    Dim::ONE - build_less_than_indicator(a, b) - build_less_than_indicator(b, a)
}

/// Returns `x`, constrained to have size `len` along `axis`.
pub(super) fn constrain_dim(x: Expr<'_>, axis: usize, len: Dim) -> Result<Expr<'_>> {
    let shape = x.shape_and_axis(axis)?.0;
    ensure!(
        !shape[axis].is_provably_unequal(len),
        "axis {axis} must have size {len}, got shape {shape}; the input of that shape must match \
         the node's other inputs and attributes"
    );
    Ok(x.reshape(shape.with_dim(axis, len)))
}

/// Returns `x`, constrained to have `shape`.
pub(super) fn constrain_shape<'g>(x: Expr<'g>, shape: &[Dim]) -> Result<Expr<'g>> {
    ensure!(
        x.rank()? == shape.len(),
        "expected shape {}, got {}; the input of that shape must have rank {}",
        Dims::from(shape),
        x.shape()?,
        shape.len()
    );
    shape.iter().enumerate().try_fold(x, |x, (axis, &len)| constrain_dim(x, axis, len))
}

/// Returns the operands with their symbolic dims unified, so that they broadcast together.
pub(super) fn align_for_broadcast<const N: usize>(
    mut operands: [Expr<'_>; N],
) -> Result<[Expr<'_>; N]> {
    let shape = operands
        .iter()
        .try_fold(Dims::default(), |shape, x| broadcast_shapes(&shape, &x.shape()?))?;
    for x in &mut operands {
        *x = broadcast_symbolic_axes(*x, &shape)?;
    }
    Ok(operands)
}

/// Returns the shape that `a` and `b` broadcast to.
pub(super) fn broadcast_shapes(a: &[Dim], b: &[Dim]) -> Result<Dims> {
    let (longer, shorter) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = Dims::from(longer);
    for (len, &other) in shape.iter_mut().rev().zip(shorter.iter().rev()) {
        let Some(common) = broadcast_dims(*len, other) else {
            bail!(
                "shapes {} and {} do not broadcast: sizes must be equal or 1, aligned from the \
                 last axis",
                Dims::from(a),
                Dims::from(b)
            );
        };
        *len = common;
    }
    Ok(shape)
}

fn broadcast_dims(a: Dim, b: Dim) -> Option<Dim> {
    let includes = |a: Dim, b: Dim| b.names().iter().all(|name| a.names().contains(name));
    Some(match (a.fixed(), b.fixed()) {
        _ if a == b => a,
        (Some(1), _) => b,
        (_, Some(1)) => a,
        (Some(_), Some(_)) => return None,
        (Some(_), None) => a,
        (None, Some(_)) => b,
        // Keeping one of the two stops dim expressions from growing with each layer.
        (None, None) => match (includes(a, b), includes(b, a)) {
            (true, true) => max_by_key(a, b, |len| {
                (len.evaluate(&|_| Some(PROBE_DIM_SIZE)), Reverse(len.to_string().len()))
            }),
            (true, false) => a,
            (false, true) => b,
            // 0 and 1 broadcast to 0.
            (false, false) => a.max(b) * a.min(b).min(1),
        },
    })
}

/// Gives each axis of `x` that is not statically 1 its size in `shape`, aligned from the end. A
/// symbolic dim that is 1 at run time is broadcast.
pub(super) fn broadcast_symbolic_axes<'g>(mut x: Expr<'g>, shape: &[Dim]) -> Result<Expr<'g>> {
    for ((axis, &len), &target) in x.shape()?.iter().enumerate().rev().zip(shape.iter().rev()) {
        if len != target && len != Dim::ONE {
            x = constrain_dim(
                x.tile(axis, build_equality_indicator(len, Dim::ONE) * (target - 1) + 1),
                axis,
                target,
            )?;
        }
    }
    Ok(x)
}
