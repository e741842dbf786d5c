//! Quantized and file-backed parameters.

use std::sync::Arc;

use tensor_core::{DType, EncodedTensor, QuantizedTensor, Scheme, Tensor};

use super::{Param, ParamKind, Params};
use crate::error::ensure;
use crate::{Error, Result};

/// Quantized parameters. Each is frozen, and a graph sees its dequantized floats, so layers and
/// programs use it like any other parameter, and gradients flow through the ops that read it.
impl Params {
    /// Quantizes and freezes a parameter.
    ///
    /// # Errors
    /// If `name` is not found, and as for [`QuantizedTensor::quantize`].
    pub fn quantize(&mut self, name: &str, scheme: Scheme) -> Result<()> {
        let quantized = QuantizedTensor::quantize(&self.value(name)?, scheme);
        let to_error =
            |error| Error::invalid_parameter(name, format!("cannot be quantized: {error}"));
        self.set_encoded(name, quantized.map_err(to_error)?.into())
    }

    /// Adds a frozen f32 parameter that is stored quantized.
    ///
    /// # Errors
    /// If `name` already exists.
    pub fn insert_quantized(&mut self, name: &str, value: QuantizedTensor) -> Result<Param> {
        self.insert_encoded(name, DType::F32, value.into())
    }

    /// Adds a frozen f32 parameter that keeps the storage of `value`, such as the f16 or bf16 data
    /// of a memory-mapped file. Matmuls and gathers read it without a copy, like a quantized one.
    ///
    /// # Errors
    /// If `name` already exists, or `value` does not have a float dtype.
    pub fn insert_as_stored(&mut self, name: &str, value: &Tensor) -> Result<Param> {
        ensure!(
            value.dtype().is_float(),
            "parameter `{name}` must have a float dtype, got {}",
            value.dtype()
        );
        self.insert_encoded(name, DType::F32, EncodedTensor::from_tensor(value)?)
    }

    /// Returns the value of a parameter without copying it, if it is quantized.
    pub fn quantized(&self, name: &str) -> Option<QuantizedTensor> {
        self.find_slot(name)?.encoded.as_ref()?.quantized()
    }

    /// Adds a frozen parameter of a float dtype.
    #[doc(hidden)]
    pub fn insert_encoded(
        &mut self,
        name: &str,
        dtype: DType,
        value: EncodedTensor,
    ) -> Result<Param> {
        let param = Param::new(name, dtype, value.shape());
        ensure!(
            dtype.is_float(),
            "encoded parameter `{name}` must have a float dtype, got {dtype}"
        );
        self.insert(name, Tensor::zeros(DType::U8, [0])?, ParamKind::Frozen)?;
        self.store_encoded(param.clone(), value)?;
        Ok(param)
    }

    /// Replaces the value of a float parameter, which keeps its dtype, and freezes it.
    #[doc(hidden)]
    pub fn set_encoded(&mut self, name: &str, value: EncodedTensor) -> Result<()> {
        let (param, dtype) = (self.param(name)?.clone(), value.encoding().dtype());
        let converts = param.dtype.is_float() && dtype.is_float();
        param.check_type(if converts { param.dtype } else { dtype }, value.shape())?;
        self.store_encoded(param, value)
    }

    fn store_encoded(&mut self, param: Param, value: EncodedTensor) -> Result<()> {
        let slot_index = self.slot_index(param.name())?;
        let slot = &mut self.slots[slot_index];
        slot.set_value(value.bytes().clone());
        (slot.param, slot.kind, slot.gradient) = (param, ParamKind::Frozen, None);
        slot.encoded = Some(Arc::new(value));
        self.revision = super::Revision::default();
        Ok(())
    }

    /// Returns the slot index of a parameter that is stored as an unencoded tensor.
    pub(super) fn unencoded_slot_index(&self, name: &str) -> Result<usize> {
        let slot_index = self.slot_index(name)?;
        let reason =
            "is quantized or file-backed; `set` it to its decoded `value` before modifying it";
        match self.slots[slot_index].encoded {
            None => Ok(slot_index),
            Some(_) => Err(Error::invalid_parameter(name, reason)),
        }
    }
}
