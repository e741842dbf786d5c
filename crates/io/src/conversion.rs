//! Lossless conversion of values to a dtype that a format supports.

use tensor_core::{DType, Element, Tensor, c128};

use crate::archive::Value;
use crate::error::{Error, Result};
use crate::format::Format;

impl Format {
    /// Returns `value` in a form that the format [can hold](Self::can_hold), with every element
    /// unchanged: a quantized or bf16 tensor becomes f32, a bool or unsigned one becomes the next
    /// larger signed dtype, and c128 becomes c64.
    ///
    /// # Errors
    /// If the format has no such dtype, or an element is not exactly representable in it.
    pub fn convert_losslessly(self, value: &Value) -> Result<Value> {
        if self.can_hold(value) {
            return Ok(value.clone());
        }
        let tensor = match value {
            Value::Dense(tensor) => tensor.clone(),
            Value::Quantized(tensor) => tensor.dequantize()?,
        };
        match get_fallback_dtype(tensor.dtype()) {
            dtype if self.supports_dtype(dtype) => Ok(cast_exactly(&tensor, dtype)?.into()),
            _ => Err(Error::unsupported(format!(
                "format {self:?} cannot hold {}; save as a checkpoint instead",
                tensor.dtype()
            ))),
        }
    }
}

/// Returns the dtype to store instead of `dtype` in a format that does not support it.
pub(crate) fn get_fallback_dtype(dtype: DType) -> DType {
    match dtype {
        DType::BF16 => DType::F32,
        DType::Bool => DType::I8,
        DType::U8 => DType::I16,
        DType::U16 => DType::I32,
        DType::U32 | DType::U64 => DType::I64,
        DType::C128 => DType::C64,
        other => other,
    }
}

/// Casts `tensor` to `dtype`, which must be at least as wide, or c64. Returns an error that names
/// the first element that the cast would change.
pub(crate) fn cast_exactly(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    fn find_inexact_element<T: Element>(
        tensor: &Tensor,
        is_exact: impl Fn(T) -> bool,
    ) -> Result<Option<(usize, String)>> {
        let inexact = tensor.iter::<T>()?.enumerate().find(|&(_, element)| !is_exact(element));
        Ok(inexact.map(|(index, element)| (index, element.to_string())))
    }
    let fits_f32 = |x: f64| f64::from(x as f32) == x || x.is_nan();
    let inexact = match (tensor.dtype(), dtype) {
        (DType::U64, DType::I64) => {
            find_inexact_element(tensor, |x: u64| i64::try_from(x).is_ok())?
        }
        (DType::U64, DType::F64) => {
            find_inexact_element(tensor, |x: u64| is_exact_in_f64(x.into()))?
        }
        (DType::I64, DType::F64) => {
            find_inexact_element(tensor, |x: i64| is_exact_in_f64(x.into()))?
        }
        (DType::C128, DType::C64) => {
            find_inexact_element(tensor, |z: c128| fits_f32(z.re) && fits_f32(z.im))?
        }
        _ => None,
    };
    match inexact {
        None => Ok(tensor.cast(dtype)?),
        Some((index, element)) => Err(Error::unsupported(format!(
            "element {index} is the {} value {element}, which {dtype} cannot represent exactly",
            tensor.dtype()
        ))),
    }
}

/// Returns whether f64 represents `integer` exactly.
pub(crate) fn is_exact_in_f64(integer: i128) -> bool {
    integer as f64 as i128 == integer
}
