//! Adding LoRA adapters to a model's linear layers, and merging them.

use std::collections::BTreeMap;

use tensor_core::{Init, Tensor};
use tensor_ops::TensorOps;

use super::Model;
use super::config::{AdapterConfig, WeightInfo, WeightRole};
use crate::error::{bail, ensure};
use crate::{Param, ParamKind, Params, Result};

impl Model {
    /// Returns the adapters, by layer name.
    #[doc(hidden)]
    pub fn adapters(&self) -> &BTreeMap<String, AdapterConfig> {
        &self.adapters
    }

    /// Adds an adapter to the linear layer `layer`, and returns its matrices `A` and `B`. `B` is 0,
    /// so the layer's output is unchanged.
    ///
    /// # Errors
    /// If there is no such layer, it already has an adapter, or `config` is invalid.
    #[doc(hidden)]
    pub fn add_adapter(
        &mut self,
        params: &mut Params,
        layer: &str,
        config: AdapterConfig,
    ) -> Result<[Param; 2]> {
        let AdapterConfig { rank, scale, dropout } = config;
        ensure!(rank > 0, "adapter of `{layer}`: `rank` must be at least 1, got 0");
        ensure!(scale.is_finite(), "adapter of `{layer}`: `alpha` must be finite, got {scale}");
        ensure!(
            (0.0..=1.0).contains(&dropout),
            "adapter of `{layer}`: `dropout` must be from 0 to 1, got {dropout}"
        );
        ensure!(
            !self.adapters.contains_key(layer),
            "layer `{layer}` already has an adapter; merge it before adding another"
        );
        let (_, shape) = self.find_linear_layer(layer)?;
        let bound = (shape[1] as f64).sqrt().recip();
        let matrices = config.describe_params(layer, shape);
        let inits = [Init::Uniform { low: -bound, high: bound }, Init::Zeros];
        for (matrix, init) in matrices.iter().zip(inits) {
            params.add(matrix.name(), matrix.dtype(), matrix.shape(), init)?;
        }
        self.adapters.insert(layer.into(), config);
        Ok(matrices)
    }

    /// Adds each adapter to its layer's matrix, which becomes f32, and removes the adapters and
    /// their optimizer state. An adapted head that is tied to the embedding gets its own matrix.
    ///
    /// # Errors
    /// If a weight is not in `params`. On error, the model and `params` are unchanged.
    #[doc(hidden)]
    pub fn merge_adapters(&mut self, params: &mut Params) -> Result<()> {
        let (mut merged, mut unties_head, mut removed) = (params.clone(), false, Vec::new());
        for (layer, config) in &self.adapters {
            let (weight, shape) = self.find_linear_layer(layer)?;
            let [down, up] = config.describe_params(layer, shape);
            let update =
                params.value(up.name())?.mul(config.scale)?.matmul(params.value(down.name())?)?;
            let update = if weight.role == WeightRole::Linear { update } else { update.t() };
            let base = params.value(weight.tied_to.as_deref().unwrap_or(weight.name()))?;
            let sum: Tensor = base.add(update)?;
            match weight.tied_to {
                Some(_) => drop(merged.insert(weight.name(), sum, ParamKind::Frozen)?),
                None => merged.set(weight.name(), sum)?,
            }
            unties_head |= weight.tied_to.is_some();
            removed.extend([down.name, up.name]);
        }
        merged.retain(|param, _| {
            let owner = params.optimizer_state_owner(param.name()).unwrap_or(param.name());
            removed.iter().all(|name| **name != *owner)
        });
        *params = merged;
        self.adapters.clear();
        if unties_head {
            self.untie_head();
        }
        Ok(())
    }

    /// Returns the matrix of the linear layer `layer`, and the layer's `[outputs, inputs]`.
    fn find_linear_layer(&self, layer: &str) -> Result<(&WeightInfo, [usize; 2])> {
        let Some(weight) = self.weights.iter().find(|x| x.layer_name() == Some(layer)) else {
            bail!("the model has no linear layer `{layer}`, which an adapter needs")
        };
        let [rows, columns] = [0, 1].map(|axis| weight.param.shape()[axis]);
        let is_transposed = weight.role == WeightRole::TransposedLinear;
        Ok((weight, if is_transposed { [columns, rows] } else { [rows, columns] }))
    }
}
