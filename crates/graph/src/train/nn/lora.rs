//! Low-rank adaptation.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tensor_core::{Init, Tensor};

use super::layer_config::{ExistingParams, create_fan_in_uniform_init};
use super::linear::Affine;
use super::{Dropout, Layer, Linear, Spec};
use crate::error::ensure;
use crate::params::Role;
use crate::{Expr, Graph, Param, ParamKind, Params, Result};

/// A frozen [`Linear`] with a trainable correction of low rank: `base(x) + alpha / rank * B A x`.
/// The base weight may be quantized or file-backed.
///
/// ```
/// use tensor_graph::prelude::*;
///
/// let mut params = Params::new();
/// let base = Linear::new(&mut params, "query", 64, 64)?;
/// let adapted = Lora::new(&mut params, base, 4)?.alpha(8.0);
/// // After training:
/// let adapter = params.model_part(|name| name.contains(".lora_"));
/// assert_eq!(adapter.len(), 2);
/// let merged: Linear = adapted.merge(&mut params)?;
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Lora {
    base: Linear,
    down: Param,
    up: Param,
    alpha: f64,
    dropout: Dropout,
    /// Whether a graph with this layer also reads the base weight outside it.
    is_weight_shared: Arc<AtomicBool>,
}

impl Lora {
    /// Freezes the parameters of `base`, and adds `lora_A.weight [rank, inputs]` and
    /// `lora_B.weight [outputs, rank]` under its name. `lora_B` is initialized to 0, so the layer
    /// initially equals `base`.
    ///
    /// # Errors
    /// If `rank` is 0, `base` is not in `params`, a name already exists, or initialization fails.
    pub fn new(params: &mut Params, base: Linear, rank: usize) -> Result<Self> {
        ensure!(rank > 0, "adapter of `{}`: `rank` must be at least 1, got 0", base.name);
        params.find_and_validate_slot(&base.weight, false)?;
        let (outputs, inputs) = (base.weight.shape()[0], base.weight.shape()[1]);
        let spec = Spec::new(&base.name).dtype(base.weight.dtype());
        spec.add_weight(
            params,
            "lora_A.weight",
            [rank, inputs],
            create_fan_in_uniform_init(inputs),
        )?;
        spec.add_weight(params, "lora_B.weight", [outputs, rank], Init::Zeros)?;
        Self::from_params(params, base)
    }

    /// Like [`new`](Self::new), with the existing `lora_A.weight` and `lora_B.weight`. Files do not
    /// store [`alpha`](Self::alpha), so set it as in training.
    ///
    /// # Errors
    /// If one of them or `base` is missing, or their shapes do not match.
    pub fn from_params(params: &mut Params, base: Linear) -> Result<Self> {
        let existing = ExistingParams { params, name: &base.name };
        let rank = existing.get_with_rank("lora_A.weight", 2)?.shape()[0];
        ensure!(rank > 0, "adapter of `{}`: the rank must be at least 1, got 0", base.name);
        let down = existing.get_with_shape("lora_A.weight", &[rank, base.weight.shape()[1]])?;
        let up = existing.get_with_shape("lora_B.weight", &[base.weight.shape()[0], rank])?;
        for frozen in base.bias.iter().chain([&base.weight]) {
            params.set_kind(frozen.name(), ParamKind::Frozen)?;
        }
        let (alpha, dropout) = (rank as f64, Dropout::new(0.0));
        Ok(Self { base, down, up, alpha, dropout, is_weight_shared: Arc::default() })
    }

    /// Sets `alpha`. The correction is scaled by `alpha / rank`, which is 1 by default.
    #[must_use]
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Applies [`Dropout`] with probability `p` to the input of the correction.
    #[must_use]
    pub fn dropout(self, p: f64) -> Self {
        Self { dropout: Dropout::new(p), ..self }
    }

    /// Adds the correction to the base weight, and removes the adapter and its optimizer state. The
    /// weight stays frozen. A quantized weight becomes floats, and can be quantized again.
    ///
    /// A tied weight is left unchanged, and the result is a new layer named `NAME.merged`. A weight
    /// is tied if it is an [`Embedding`](super::Embedding)'s, or if a graph that applies this layer
    /// has another use of it.
    ///
    /// # Errors
    /// If one of the layer's parameters is not in `params`. On error, `params` is unchanged.
    pub fn merge(self, params: &mut Params) -> Result<Linear> {
        let g = Graph::eager(params);
        let [weight, down, up] = [&self.base.weight, &self.down, &self.up].map(|x| g.parameter(x));
        let merged = weight.with_f32_upcast(|weight| {
            Ok(weight + up.upcast_half().matmul(down.upcast_half()) * self.scale())
        })?;
        let is_tied = self.is_weight_shared.load(Ordering::Relaxed)
            || params.role(self.base.weight.name()) == Role::EmbeddingTable;
        let layer = if is_tied {
            self.insert_untied_layer(params, merged.value()?)?
        } else {
            params.set(self.base.weight.name(), merged.value()?)?;
            self.base.clone()
        };
        let is_adapter = |name: &str| name == self.down.name() || name == self.up.name();
        let before = params.clone();
        params.retain(|param, _| {
            !is_adapter(before.optimizer_state_owner(param.name()).unwrap_or(param.name()))
        });
        Ok(layer)
    }

    /// Adds the layer `NAME.merged`, with `weight` and the base layer's bias.
    fn insert_untied_layer(&self, params: &mut Params, weight: Tensor) -> Result<Linear> {
        let (spec, mut extended) = (Spec::new(&self.base.name).part("merged"), params.clone());
        extended.insert(&spec.part("weight").name, weight, ParamKind::Frozen)?;
        if let Some(bias) = &self.base.bias {
            extended.insert(
                &spec.part("bias").name,
                params.read_type_checked_param(bias)?,
                ParamKind::Frozen,
            )?;
        }
        *params = extended;
        Linear::from_params(params, &spec.name)
    }

    fn scale(&self) -> f64 {
        self.alpha / self.down.shape()[0] as f64
    }
}

impl Layer for Lora {
    fn forward<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        let g = x.graph;
        g.build_layer("lora", &self.base.name, || {
            let low = self.dropout.forward(x).matmul(g.parameter(&self.down).t()) * self.scale();
            let base = Affine {
                weight: g.declare_tracked_parameter(&self.base.weight, &self.is_weight_shared),
                bias: self.base.bias.as_ref().map(|bias| g.parameter(bias)),
            };
            Ok(base.forward(x) + low.matmul(g.parameter(&self.up).t()))
        })
    }
}
