//! Linear and embedding layers.

use tensor_core::Init;

use super::layer_config::{ExistingParams, create_fan_in_uniform_init};
use super::{Layer, Spec};
use crate::params::Role;
use crate::{Expr, Param, Params, Result};

/// `x * weightᵀ + bias` along the last axis, with `weight [outputs, inputs]`.
#[derive(Clone, Debug)]
#[doc(alias = "Dense")]
pub struct Linear {
    pub(super) name: String,
    pub(super) weight: Param,
    pub(super) bias: Option<Param>,
}

impl Linear {
    /// Adds `weight` and `bias`.
    ///
    /// # Errors
    /// If a name already exists, or initialization fails.
    pub fn new(
        params: &mut Params,
        spec: impl Into<Spec>,
        inputs: usize,
        outputs: usize,
    ) -> Result<Self> {
        let (names, inits) = (["weight", "bias"], [create_fan_in_uniform_init(inputs); 2]);
        Self::with_param_names(params, &spec.into(), names, [outputs, inputs], inits)
    }

    /// Creates the layer from an existing `NAME.weight` and optional `NAME.bias`, as after loading.
    ///
    /// # Errors
    /// If the weight is missing or is not a matrix, or the bias shape does not match it.
    pub fn from_params(params: &Params, name: &str) -> Result<Self> {
        let existing = ExistingParams { params, name };
        let shape = existing.get_with_rank("weight", 2)?.shape().clone();
        Self::from_existing(existing, ["weight", "bias"], [shape[0], shape[1]])
    }

    /// Creates a projection from the existing weight, of `shape`, and optional bias in `names`.
    pub(super) fn from_existing(
        existing: ExistingParams<'_>,
        names: [&str; 2],
        shape: [usize; 2],
    ) -> Result<Self> {
        let weight = existing.get_with_shape(names[0], &shape)?;
        Ok(Self {
            name: existing.name.into(),
            weight,
            bias: existing.find_bias(names[1], shape[0])?,
        })
    }

    /// Creates a projection for another layer, which supplies the names and default initializers.
    pub(super) fn with_param_names(
        params: &mut Params,
        spec: &Spec,
        names: [&str; 2],
        shape: [usize; 2],
        inits: [Init; 2],
    ) -> Result<Self> {
        let weight = spec.add_weight(params, names[0], shape, inits[0])?;
        let bias = spec.add_bias(params, names[1], [shape[0]], inits[1])?;
        Ok(Self { name: spec.name.clone(), weight, bias })
    }

    /// Returns the parameters as nodes in the graph of `x`.
    pub(super) fn to_affine<'g>(&self, x: Expr<'g>) -> Affine<'g> {
        let bias = self.bias.as_ref().map(|bias| x.graph.parameter(bias));
        Affine { weight: x.graph.parameter(&self.weight), bias }
    }
}

impl Layer for Linear {
    fn forward<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        x.graph.build_layer("linear", &self.name, || Ok(self.to_affine(x).forward(x)))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Affine<'g> {
    pub(super) weight: Expr<'g>,
    pub(super) bias: Option<Expr<'g>>,
}

impl<'g> Affine<'g> {
    pub(super) fn forward(self, x: Expr<'g>) -> Expr<'g> {
        let projected = x.matmul(self.weight.t());
        self.bias.map_or(projected, |bias| projected + bias)
    }
}

/// Replaces each integer with its row of `weight [count, width]`.
#[derive(Clone, Debug)]
pub struct Embedding {
    name: String,
    weight: Param,
}

impl Embedding {
    /// Adds `weight`.
    ///
    /// # Errors
    /// If the name already exists, or initialization fails.
    pub fn new(
        params: &mut Params,
        spec: impl Into<Spec>,
        count: usize,
        width: usize,
    ) -> Result<Self> {
        let (spec, init) = (spec.into(), Init::Normal { mean: 0.0, std: 1.0 });
        let weight = spec.add_weight(params, "weight", [count, width], init)?;
        params.set_role(weight.name(), Role::EmbeddingTable)?;
        Ok(Self { name: spec.name, weight })
    }

    /// Creates the layer from an existing `NAME.weight`, and marks that as an embedding table.
    ///
    /// # Errors
    /// If the weight is missing or is not a matrix.
    pub fn from_params(params: &mut Params, name: &str) -> Result<Self> {
        let weight = ExistingParams { params, name }.get_with_rank("weight", 2)?;
        params.set_role(weight.name(), Role::EmbeddingTable)?;
        Ok(Self { name: name.into(), weight })
    }
}

impl Layer for Embedding {
    fn forward<'g>(&self, tokens: Expr<'g>) -> Expr<'g> {
        let g = tokens.graph;
        g.build_layer("embedding", &self.name, || Ok(g.parameter(&self.weight).take(0, tokens)))
    }
}
