//! Loading a model's weights from a checkpoint.

mod checkpoint;
mod naming;

use std::collections::BTreeSet;

use tensor_core::{DType, Init, QuantizedTensor, Shape, Tensor};
use tensor_graph::pretrained::config::{WeightInfo, WeightRole};
use tensor_graph::pretrained::{Head, Model};
use tensor_graph::{Param, ParamKind, Params};
use tensor_ops::TensorOps;

pub(super) use self::checkpoint::{Checkpoint, WEIGHT_FILES};
pub(super) use self::naming::{NameResolver, Renames, StoredWeight, apply_renames, strip_module};
use super::Storage;
use crate::archive::Value;
use crate::error::{Error, ErrorKind, Result, with_tensor_context};
use crate::model::Mismatch;

/// How a model's weights differ from the tensors of its checkpoint.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct WeightLayout {
    /// Whether the checkpoint is a GGUF file that stores Gemma's gains with their offset of 1.
    pub(super) has_offset_gains: bool,
    /// The head width, if the rows of each query and key head have adjacent RoPE pairs.
    pub(super) interleaved_head_dim: Option<usize>,
    /// Whether GPT-2's matrices are `[outputs, inputs]` in the model, unlike in transformers.
    pub(super) has_transposed_gpt2_matrices: bool,
}

impl WeightLayout {
    /// Returns whether `name` is a matrix that transformers stores transposed.
    pub(super) fn is_transposed(&self, weight: &WeightInfo) -> bool {
        self.has_transposed_gpt2_matrices
            && weight.layer_name().is_some_and(|name| name.contains(".c_"))
    }

    /// Reorders the rows of `tensor`, which correspond to the outputs of `layer`, between the
    /// model's order and transformers'.
    pub(super) fn reorder_rows(
        &self,
        layer: &str,
        tensor: Tensor,
        is_for_export: bool,
    ) -> Result<Tensor> {
        let is_rotated = layer.ends_with(".q_proj") || layer.ends_with(".k_proj");
        let Some(head_dim) = self.interleaved_head_dim.filter(|_| is_rotated) else {
            return Ok(tensor);
        };
        let [outer, inner] = if is_for_export { [head_dim / 2, 2] } else { [2, head_dim / 2] };
        let rows = tensor.shape()[0];
        let grouped =
            tensor.contiguous()?.reshape([rows / head_dim, outer, inner, tensor.len() / rows])?;
        Ok(grouped.transpose(1, 2)?.contiguous()?.reshape(tensor.shape())?)
    }
}

pub(super) struct WeightLoader<'a> {
    pub(super) checkpoint: &'a Checkpoint,
    pub(super) resolver: NameResolver<'a>,
    pub(super) layout: WeightLayout,
    pub(super) is_gguf: bool,
    pub(super) storage: Storage,
    pub(super) resident_limit: Option<usize>,
    /// The standard deviation of a new head's weights, if the head may be new.
    pub(super) new_head_std: Option<f64>,
}

/// The names of the weights that were initialized, and of the tensors that were not used.
#[derive(Clone, Debug)]
pub(super) struct LoadReport {
    pub(super) initialized: Vec<String>,
    pub(super) unused: Vec<String>,
}

impl<'a> WeightLoader<'a> {
    /// Adds the weights of `model` to `params`, after checking all names and shapes.
    pub(super) fn load_weights(
        &self,
        model: &mut Model,
        params: &mut Params,
    ) -> Result<LoadReport> {
        if self.has_separate_head(model)? {
            model.untie_head();
        }
        let mut unused = BTreeSet::from_iter(self.checkpoint.names());
        let (mut mismatch, mut sources) = (Mismatch::default(), Vec::new());
        for weight in model.weights() {
            let stored = self.find_weight(model, weight);
            stored.iter().flat_map(StoredWeight::names).for_each(|name| _ = unused.remove(name));
            if weight.tied_to.is_some() {
                continue;
            }
            let expected = self.get_expected_shape(weight);
            let shape = stored.as_ref().map(|stored| self.get_shape(stored)).transpose()?;
            // Older checkpoints have no batch counts, which only PyTorch's averaging reads.
            let is_optional = weight.is_in_head && self.new_head_std.is_some()
                || weight.param.dtype() == DType::I64;
            match shape {
                Some(shape) if shape == expected => sources.push((weight, stored)),
                _ if is_optional => sources.push((weight, None)),
                Some(shape) => {
                    let shapes = format!("shape {shape}, expected {expected}");
                    mismatch.misshapen.push((self.resolver.get_usual_name(weight.name()), shapes));
                }
                None => mismatch.missing.push(self.resolver.get_usual_name(weight.name())),
            }
        }
        if !mismatch.is_empty() {
            return Err(ErrorKind::Mismatch(mismatch).into());
        }

        let mut initialized = Vec::new();
        for (weight, stored) in sources {
            // A classifier is small, and adapters are trained together with it.
            let is_classifier = weight.is_in_head && model.head() != Head::LanguageModel;
            with_tensor_context(weight.name(), || match &stored {
                Some(stored) => self.load_weight(params, weight, stored, is_classifier),
                None => self.initialize_weight(params, weight),
            })?;
            if stored.is_none() && weight.is_in_head {
                initialized.push(weight.name().to_owned());
            }
        }
        Ok(LoadReport { initialized, unused: unused.into_iter().map(String::from).collect() })
    }

    /// Finds `weight`. An embedding table may be stored only as the head that is tied to it.
    fn find_weight(&self, model: &Model, weight: &WeightInfo) -> Option<StoredWeight<'a>> {
        self.resolver.find_weight(weight.name()).or_else(|| {
            let is_alias = |other: &&WeightInfo| other.tied_to.as_deref() == Some(weight.name());
            self.resolver.find_weight(model.weights().iter().find(is_alias)?.name())
        })
    }

    /// Returns whether the checkpoint has a head that differs from the table that it is tied to.
    fn has_separate_head(&self, model: &Model) -> Result<bool> {
        let find_pair = |head: &WeightInfo| {
            let table = self.resolver.find_weight(head.tied_to.as_ref()?)?;
            Some([self.resolver.find_weight(head.name())?, table])
        };
        let Some([head, table]) = model.weights().iter().find_map(find_pair) else {
            return Ok(false);
        };
        let [head, table] = [head, table]
            .map(|x| Result::<_>::Ok(self.read_value(&x)?.to_storage_tensor()?.contiguous()?));
        Ok(head?.as_bytes()? != table?.as_bytes()?)
    }

    /// Returns whether the checkpoint stores the transpose of `weight`.
    fn needs_transpose(&self, weight: &WeightInfo) -> bool {
        !self.is_gguf && self.layout.is_transposed(weight)
    }

    fn get_expected_shape(&self, weight: &WeightInfo) -> Shape {
        let shape = weight.param.shape();
        if self.needs_transpose(weight) {
            shape.iter().rev().copied().collect()
        } else {
            shape.clone()
        }
    }

    fn get_shape(&self, stored: &StoredWeight<'_>) -> Result<Shape> {
        let shape = self.checkpoint.get_shape(stored.names()[0])?.iter().copied();
        Ok(match stored {
            StoredWeight::Whole(_) => shape.collect(),
            StoredWeight::PerExpert(names) => [names.len()].into_iter().chain(shape).collect(),
            StoredWeight::Half(..) => shape
                .enumerate()
                .map(|(axis, len)| if axis == 1 { len.div_ceil(2) } else { len })
                .collect(),
        })
    }

    fn read_value(&self, stored: &StoredWeight<'_>) -> Result<Value> {
        let read_dense =
            |name: &&str| self.checkpoint.read_value(name)?.require_dense(name).cloned();
        Ok(match stored {
            StoredWeight::Whole(name) => self.checkpoint.read_value(name)?,
            StoredWeight::PerExpert(names) => {
                tensor_ops::stack(&names.iter().map(read_dense).collect::<Result<Vec<_>>>()?, 0)?
                    .into()
            }
            StoredWeight::Half(name, index) => {
                let merged = read_dense(name)?;
                let len = merged.shape()[1].div_ceil(2);
                merged.narrow(1, index * len, len)?.contiguous()?.into()
            }
        })
    }

    fn load_weight(
        &self,
        params: &mut Params,
        weight: &WeightInfo,
        stored: &StoredWeight<'_>,
        is_classifier: bool,
    ) -> Result<Param> {
        let (name, dtype) = (weight.name(), weight.param.dtype());
        let is_large = !is_classifier
            && matches!(
                weight.role,
                WeightRole::Linear | WeightRole::TransposedLinear | WeightRole::Table
            );
        if let Some(limit) = self.resident_limit.filter(|_| is_large) {
            let StoredWeight::Whole(stored_name) = stored else {
                return Err(Error::unsupported(
                    "cannot stay file-backed, as the checkpoint splits or merges it; use a GGUF file",
                ));
            };
            if let Some(tensor) = self.checkpoint.open_file_backed(stored_name, limit)? {
                return Ok(params.insert_encoded(name, dtype, tensor)?);
            }
        }

        let storage = if is_large { self.storage } else { Storage::Trainable };
        let tensor = match self.read_value(stored)? {
            Value::Quantized(tensor) if storage != Storage::Trainable => {
                return Ok(params.insert_quantized(name, tensor)?);
            }
            Value::Dense(tensor) if self.needs_transpose(weight) => tensor.t(),
            Value::Dense(tensor) => tensor,
            quantized => quantized.to_f32()?,
        };
        if dtype.is_float() && !tensor.dtype().is_float() {
            return Err(Error::invalid(format!("must have a float dtype, got {}", tensor.dtype())));
        }
        Ok(match storage {
            // Rows that are not whole blocks keep their dtype.
            Storage::Quantized(scheme) if scheme.byte_count(tensor.shape()).is_ok() => {
                params.insert_quantized(name, QuantizedTensor::quantize(&tensor, scheme)?)?
            }
            Storage::Quantized(_) | Storage::AsStored
                if weight.role != WeightRole::TransposedLinear =>
            {
                params.insert_as_stored(name, &tensor)?
            }
            _ => {
                let mut tensor = tensor.cast(dtype)?;
                if self.layout.has_offset_gains && weight.role == WeightRole::Gain {
                    tensor = tensor.sub(1.0)?;
                }
                let kind = match weight.role {
                    WeightRole::State => ParamKind::State,
                    _ if self.storage == Storage::Trainable => ParamKind::Trainable,
                    _ => ParamKind::Frozen,
                };
                params.insert(name, tensor, kind)?
            }
        })
    }

    fn initialize_weight(&self, params: &mut Params, weight: &WeightInfo) -> Result<Param> {
        let (name, dtype, shape) = (weight.name(), weight.param.dtype(), weight.param.shape());
        Ok(match weight.role {
            WeightRole::State => {
                params.insert(name, Tensor::zeros(dtype, shape)?, ParamKind::State)
            }
            WeightRole::Gain => params.add(name, dtype, shape, Init::Ones),
            WeightRole::Bias => params.add(name, dtype, shape, Init::Zeros),
            _ => {
                let std = self.new_head_std.unwrap_or_default();
                params.add(name, dtype, shape, Init::Normal { mean: 0.0, std })
            }
        }?)
    }
}
