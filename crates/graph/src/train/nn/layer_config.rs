//! Layer configuration: name, dtype and initializers.

use tensor_core::{DType, Init, Shape};

use crate::error::ensure;
use crate::{Param, Params, Result};

/// A layer's name, and the options of its parameters. A string converts to the default options.
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias = "LayerConfig")]
pub struct Spec {
    pub(super) name: String,
    pub(super) dtype: DType,
    bias: bool,
    init: Option<Init>,
}

impl Spec {
    /// Configures f32 parameters named `name.weight`, `name.bias` and so on, initialized as in
    /// PyTorch.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), dtype: DType::F32, bias: true, init: None }
    }

    /// Sets the dtype of the parameters.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Sets whether a layer that supports biases has them (default: true).
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// Sets the initializer of the weights. Biases are then initialized to 0.
    pub fn init(self, init: Init) -> Self {
        Self { init: Some(init), ..self }
    }

    /// Returns the same options for a sublayer named `name.part`.
    pub fn part(&self, part: &str) -> Self {
        let dot = if self.name.is_empty() { "" } else { "." };
        Self { name: format!("{}{dot}{part}", self.name), ..*self }
    }

    /// Adds the weight `name.part`, for a custom layer. It is initialized with `default`, unless
    /// [`init`](Self::init) was set.
    ///
    /// # Errors
    /// As for [`Params::add`].
    pub fn add_weight(
        &self,
        params: &mut Params,
        part: &str,
        shape: impl Into<Shape>,
        default: Init,
    ) -> Result<Param> {
        params.add(&self.part(part).name, self.dtype, shape, self.init.unwrap_or(default))
    }

    /// Adds the bias `name.part`, unless biases are disabled.
    ///
    /// # Errors
    /// As for [`Params::add`].
    pub fn add_bias(
        &self,
        params: &mut Params,
        part: &str,
        shape: impl Into<Shape>,
        default: Init,
    ) -> Result<Option<Param>> {
        let init = self.init.map_or(default, |_| Init::Zeros);
        self.bias.then(|| params.add(&self.part(part).name, self.dtype, shape, init)).transpose()
    }
}

/// Looks up the existing parameters of the layer `name`, and checks their shapes.
#[derive(Clone, Copy)]
pub(super) struct ExistingParams<'a> {
    pub(super) params: &'a Params,
    pub(super) name: &'a str,
}

impl ExistingParams<'_> {
    pub(super) fn contains(self, part: &str) -> bool {
        self.params.contains(&Spec::new(self.name).part(part).name)
    }

    /// Returns the parameter `name.part`, which must have rank `rank`.
    pub(super) fn get_with_rank(self, part: &str, rank: usize) -> Result<Param> {
        let param = self.params.param(&Spec::new(self.name).part(part).name)?;
        let (name, shape) = (param.name(), param.shape());
        ensure!(
            shape.rank() == rank,
            "parameter `{name}` must have rank {rank}, got shape {shape}"
        );
        Ok(param.clone())
    }

    /// Returns the parameter `name.part`, which must have the shape `expected`.
    pub(super) fn get_with_shape(self, part: &str, expected: &[usize]) -> Result<Param> {
        let param = self.get_with_rank(part, expected.len())?;
        let (name, shape, expected) = (param.name(), param.shape(), Shape::from(expected));
        ensure!(*shape == expected, "parameter `{name}` must have shape {expected}, got {shape}");
        Ok(param)
    }

    /// Returns the vector `name.part` of `len` elements, if it exists.
    pub(super) fn find_bias(self, part: &str, len: usize) -> Result<Option<Param>> {
        self.contains(part).then(|| self.get_with_shape(part, &[len])).transpose()
    }
}

impl From<&str> for Spec {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

impl From<String> for Spec {
    fn from(name: String) -> Self {
        Self::new(name)
    }
}

/// Returns PyTorch's default for most weights and biases: uniform within `1 / sqrt(fan_in)` of 0.
pub(super) fn create_fan_in_uniform_init(fan_in: usize) -> Init {
    let bound = (fan_in.max(1) as f64).sqrt().recip();
    Init::Uniform { low: -bound, high: bound }
}
