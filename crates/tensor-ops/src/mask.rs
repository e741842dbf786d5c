//! Multiplicative masks for dropout, zoneout and variable-length sequences.

use tensor_core::{DType, Error, Init, Result, Rng, Shape, Tensor};

use crate::kernel::require_supported_dtype;
use crate::{Operand, TensorOps};

/// Samples bools that are true with probability `p`.
fn sample_bernoulli(op: &'static str, shape: Shape, p: f64, rng: &mut Rng) -> Result<Tensor> {
    if !(0.0..=1.0).contains(&p) {
        return Err(Error::invalid(op, format!("`p` must be in [0, 1], got {p}")));
    }
    Init::Bernoulli { p }.tensor(DType::Bool, shape, rng)
}

/// Creates a mask that is 0 with probability `p`, and `1 / (1 - p)` otherwise, so that
/// multiplying by it preserves the expected value.
///
/// # Errors
/// Fails if `dtype` is not a float, `p` is not a probability, or the mask cannot be allocated.
pub fn dropout(dtype: DType, shape: impl Into<Shape>, p: f64, rng: &mut Rng) -> Result<Tensor> {
    require_supported_dtype(dtype.is_float(), "dropout", dtype)?;
    sample_bernoulli("dropout", shape.into(), p, rng)?
        .select(0, Tensor::full(dtype, [], 1.0 / (1.0 - p))?)
}

/// Creates a mask that is 0 with probability `p` and 1 otherwise, and its complement. They weight
/// a recurrent layer's new state and its previous state.
///
/// # Errors
/// Fails if `p` is not a probability, or the masks cannot be allocated.
pub fn zoneout(
    dtype: DType,
    shape: impl Into<Shape>,
    p: f64,
    rng: &mut Rng,
) -> Result<[Tensor; 2]> {
    let old = sample_bernoulli("zoneout", shape.into(), p, rng)?;
    Ok([old.not()?.cast(dtype)?, old.cast(dtype)?])
}

/// Creates a mask with a new last axis of size `len`: 1 at indices below `lengths`, and 0
/// elsewhere.
///
/// # Errors
/// Fails if `lengths` are not integers from 0 to `len`, or the mask cannot be allocated.
#[doc(alias = "sequence_mask")]
pub fn length(dtype: DType, lengths: impl Operand, len: usize) -> Result<Tensor> {
    compute_length_mask(lengths, len)?.cast(dtype)
}

/// Creates the complement of [`length`]: 1 at the indices after each sequence.
///
/// # Errors
/// Fails like [`length`].
#[doc(alias = "key_padding_mask")]
pub fn padding(dtype: DType, lengths: impl Operand, len: usize) -> Result<Tensor> {
    compute_length_mask(lengths, len)?.not()?.cast(dtype)
}

fn compute_length_mask(lengths: impl Operand, len: usize) -> Result<Tensor> {
    let lengths = lengths.to_operand_value().into_indices("length mask")?;
    let lengths = lengths.view().unsqueeze(-1)?;
    if let Some(invalid) = lengths.iter::<i64>()?.find(|&length| length as u64 > len as u64) {
        return Err(Error::invalid(
            "length mask",
            format!("`lengths` must be in 0..={len}, got {invalid}"),
        ));
    }
    Tensor::from_fn([len], |index| index as i64)?.less(lengths)
}
