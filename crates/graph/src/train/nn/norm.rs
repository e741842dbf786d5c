//! Normalization layers.

use tensor_core::{DType, Init, Tensor};

use super::layer_config::ExistingParams;
use super::{Layer, Spec, check_axis_size};
use crate::error::ensure;
use crate::expr::BatchStatistics;
use crate::{Dim, Expr, Param, ParamKind, Params, Result, Update, shape};

/// The state of a [`BatchNorm`].
const STATISTICS: [&str; 3] = ["running_mean", "running_var", "num_batches_tracked"];

/// The fields that all normalization layers share.
#[derive(Clone, Debug)]
struct Norm {
    name: String,
    weight: Param,
    bias: Option<Param>,
    eps: f64,
}

impl Norm {
    fn new(params: &mut Params, spec: &Spec, width: usize) -> Result<Self> {
        let weight = spec.add_weight(params, "weight", [width], Init::Ones)?;
        let bias = spec.add_bias(params, "bias", [width], Init::Zeros)?;
        Ok(Self { name: spec.name.clone(), weight, bias, eps: 1e-5 })
    }

    fn from_params(params: &Params, name: &str) -> Result<Self> {
        let existing = ExistingParams { params, name };
        let weight = existing.get_with_rank("weight", 1)?;
        let bias = existing.find_bias("bias", weight.shape()[0])?;
        Ok(Self { name: name.into(), weight, bias, eps: 1e-5 })
    }

    /// Calls `scaled` with the weight broadcast along `axis` (1 or -1), and adds the bias.
    #[track_caller]
    fn forward_with_scale<'g>(
        &self,
        op: &'static str,
        x: Expr<'g>,
        axis: isize,
        scaled: impl FnOnce(Expr<'g>) -> Result<Expr<'g>>,
    ) -> Expr<'g> {
        let g = x.graph;
        g.build_layer(op, &self.name, || {
            ensure!(self.eps >= 0.0, "`eps` must be non-negative, got {}", self.eps);
            check_axis_size(x, axis, self.weight.shape()[0])?;
            let along =
                |p| if axis == 1 { g.parameter(p).align_to_axis(x, 1) } else { g.parameter(p) };
            let (weight, bias) = (along(&self.weight), self.bias.as_ref().map(along));
            let scaled = scaled(weight)?;
            Ok(bias.map_or(scaled, |bias| scaled + bias))
        })
    }

    /// Scales and shifts the result of `standardize`.
    #[track_caller]
    fn forward<'g>(
        &self,
        op: &'static str,
        x: Expr<'g>,
        axis: isize,
        standardize: impl FnOnce(Expr<'g>) -> Result<Expr<'g>>,
    ) -> Expr<'g> {
        self.forward_with_scale(op, x, axis, |weight| Ok(x.with_f32_upcast(standardize)? * weight))
    }
}

macro_rules! impl_eps_setter {
    ($($layer:ident),*) => {$(
        impl $layer {
            /// Sets the constant that is added under the square root.
            #[must_use]
            pub fn eps(mut self, eps: f64) -> Self {
                self.norm.eps = eps;
                self
            }
        }
    )*};
}
impl_eps_setter!(LayerNorm, RmsNorm, GroupNorm, BatchNorm);

/// Normalizes along the last axis. The default `eps` is 1e-5.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    norm: Norm,
}

impl LayerNorm {
    /// Adds `weight` and `bias`.
    ///
    /// # Errors
    /// If a name already exists, or initialization fails.
    pub fn new(params: &mut Params, spec: impl Into<Spec>, width: usize) -> Result<Self> {
        Ok(Self { norm: Norm::new(params, &spec.into(), width)? })
    }

    /// Creates the layer from an existing `NAME.weight` and optional `NAME.bias`.
    ///
    /// # Errors
    /// If the weight is missing or is not a vector, or the bias shape does not match it.
    pub fn from_params(params: &Params, name: &str) -> Result<Self> {
        Ok(Self { norm: Norm::from_params(params, name)? })
    }
}

impl Layer for LayerNorm {
    fn forward<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        self.norm.forward("layer_norm", x, -1, |x| Ok(x.standardize(self.norm.eps)))
    }
}

/// Divides by the root mean square along the last axis. `eps` is the machine epsilon of f64 for
/// f64 parameters, and of f32 for others.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    norm: Norm,
}

impl RmsNorm {
    /// Adds `weight`.
    ///
    /// # Errors
    /// If the name already exists, or initialization fails.
    pub fn new(params: &mut Params, spec: impl Into<Spec>, width: usize) -> Result<Self> {
        Ok(Self::with_machine_eps(Norm::new(params, &spec.into().bias(false), width)?))
    }

    /// Creates the layer from an existing `NAME.weight` and optional `NAME.bias`.
    ///
    /// # Errors
    /// If the weight is missing or is not a vector, or the bias shape does not match it.
    pub fn from_params(params: &Params, name: &str) -> Result<Self> {
        Norm::from_params(params, name).map(Self::with_machine_eps)
    }

    fn with_machine_eps(norm: Norm) -> Self {
        let eps = crate::expr::get_epsilon(norm.weight.dtype());
        Self { norm }.eps(eps)
    }
}

impl Layer for RmsNorm {
    fn forward<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        let scaled = |x: Expr<'g>| Ok(x.divide_by_rms(&[x.rank()? - 1], self.norm.eps)[0]);
        self.norm.forward("rms_norm", x, -1, scaled)
    }
}

/// Normalizes each channel group in each sample of `[batch, channels, ..]`. `eps` defaults to 1e-5.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    norm: Norm,
    groups: usize,
}

impl GroupNorm {
    /// Adds `weight` and `bias`.
    ///
    /// # Errors
    /// If `groups` does not divide `channels`, a name already exists, or initialization fails.
    pub fn new(
        params: &mut Params,
        spec: impl Into<Spec>,
        groups: usize,
        channels: usize,
    ) -> Result<Self> {
        let spec = spec.into();
        Self::check_groups(&spec.name, groups, channels)?;
        Ok(Self { norm: Norm::new(params, &spec, channels)?, groups })
    }

    /// Creates the layer from an existing `NAME.weight` and optional `NAME.bias`.
    ///
    /// # Errors
    /// As for [`LayerNorm::from_params`], or if `groups` does not divide the channels.
    pub fn from_params(params: &Params, name: &str, groups: usize) -> Result<Self> {
        let norm = Norm::from_params(params, name)?;
        Self::check_groups(name, groups, norm.weight.shape()[0])?;
        Ok(Self { norm, groups })
    }

    fn check_groups(name: &str, groups: usize, channels: usize) -> Result<()> {
        ensure!(
            groups > 0 && channels.is_multiple_of(groups),
            "group norm `{name}`: `groups` must divide `channels`, got {groups} groups and \
             {channels} channels"
        );
        Ok(())
    }
}

impl Layer for GroupNorm {
    fn forward<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        self.norm.forward("group_norm", x, 1, |x| {
            let grouped = x.reshape(shape![x.dim(0), self.groups, -1]);
            Ok(grouped.standardize(self.norm.eps).reshape(x.shape()?))
        })
    }
}

/// Normalizes each channel of `[batch, channels, ..]`, according to the graph's
/// [`Mode`](super::Mode). The default `eps` is 1e-5.
///
/// In training it records [state updates](crate::Graph::assign) of its running statistics, which an
/// optimizer applies if its step depends on this layer. Training needs more than one value for each
/// channel.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    norm: Norm,
    mean: Param,
    variance: Param,
    batches: Param,
    momentum: f64,
}

impl BatchNorm {
    /// Adds `weight` and `bias`, and the state `running_mean`, `running_var` and
    /// `num_batches_tracked`. For f16 and bf16, the statistics are stored in f32.
    ///
    /// # Errors
    /// If a name already exists, or initialization fails.
    pub fn new(params: &mut Params, spec: impl Into<Spec>, channels: usize) -> Result<Self> {
        let spec = spec.into();
        let norm = Norm::new(params, &spec, channels)?;
        let dtype = if spec.dtype.is_half() { DType::F32 } else { spec.dtype };
        let (mean, variance) =
            (Tensor::zeros(dtype, [channels])?, Tensor::ones(dtype, [channels])?);
        Self::with_statistics(params, norm, [mean, variance, Tensor::scalar(0_i64)])
    }

    /// Creates the layer from the existing parameters that [`new`](Self::new) lists, and turns the
    /// statistics into state, in f32 for f16 and bf16. A missing `num_batches_tracked` is added.
    ///
    /// # Errors
    /// If another parameter than the bias is missing, or a shape does not match the weight's.
    pub fn from_params(params: &mut Params, name: &str) -> Result<Self> {
        let (norm, existing) = (Norm::from_params(params, name)?, ExistingParams { params, name });
        let dtype = if norm.weight.dtype().is_half() { DType::F32 } else { norm.weight.dtype() };
        let load = |part, shape: &[usize], dtype| -> Result<_> {
            Ok(params.value(existing.get_with_shape(part, shape)?.name())?.cast(dtype)?)
        };
        let [mean, variance] =
            [0, 1].map(|index| load(STATISTICS[index], norm.weight.shape(), dtype));
        let batches = match existing.contains(STATISTICS[2]) {
            true => load(STATISTICS[2], &[], DType::I64)?,
            false => Tensor::scalar(0_i64),
        };
        let values = [mean?, variance?, batches];
        let names = STATISTICS.map(|part| Spec::new(name).part(part).name);
        params.retain(|param, _| !names.iter().any(|name| name == param.name()));
        Self::with_statistics(params, norm, values)
    }

    /// Adds the state [`STATISTICS`] with `values`.
    fn with_statistics(params: &mut Params, norm: Norm, values: [Tensor; 3]) -> Result<Self> {
        let [mean, variance, batches] = [0, 1, 2].map(|index| {
            let name = Spec::new(&norm.name).part(STATISTICS[index]).name;
            params.insert(&name, values[index].clone(), ParamKind::State)
        });
        Ok(Self { norm, mean: mean?, variance: variance?, batches: batches?, momentum: 0.1 })
    }

    /// Creates the layer from its weight, bias, mean, variance and batch count.
    #[cfg(feature = "pretrained")]
    pub(crate) fn from_handles(name: String, params: [Param; 5]) -> Self {
        let [weight, bias, mean, variance, batches] = params;
        let norm = Norm { name, weight, bias: Some(bias), eps: 1e-5 };
        Self { norm, mean, variance, batches, momentum: 0.1 }
    }

    /// Sets the weight of each batch in the running statistics (default: 0.1).
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Returns the batch's statistics, and the updates of the running statistics.
    fn compute_batch_statistics<'g>(
        &self,
        x: Expr<'g>,
    ) -> Result<(BatchStatistics<'g>, Update<'g>)> {
        let (g, share) = (x.graph, self.momentum);
        ensure!((0.0..=1.0).contains(&share), "`momentum` must be from 0 to 1, got {share}");
        let axes: Vec<_> = (0..x.rank()?).filter(|&axis| axis != 1).collect();
        let count = axes.iter().fold(Dim::ONE, |count, &axis| count * x.dim(axis));
        // The unbiased variance of one value would permanently corrupt the running variance.
        // Reading `count - 1` from a bounds-checked range rejects it even for a symbolic batch
        // size.
        let range = || g.arange(DType::I64, count).slice(0, 1..).index(0, count - 2);
        let degrees_of_freedom =
            g.group("needs more than one value for each channel", range).cast(x.dtype()?);
        degrees_of_freedom.id()?;
        let statistics = x.compute_batch_statistics(&axes, self.norm.eps);

        let unbiased = statistics.variance * (g.scalar(x.dtype()?, count) / degrees_of_freedom);
        let mut update = Update::new();
        for (param, value) in [(&self.mean, statistics.mean), (&self.variance, unbiased)] {
            let running = g.parameter(param);
            let next = match share {
                0.0 => g.assigned(running),
                1.0 => value.flatten(0),
                _ => g.assigned(running) * (1.0 - share) + value.flatten(0) * share,
            };
            update = update.assign(running, next);
        }
        let batches = g.parameter(&self.batches);
        Ok((statistics, update.assign(batches, g.assigned(batches) + 1)))
    }
}

impl Layer for BatchNorm {
    fn forward<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        self.norm.forward_with_scale("batch_norm", x, 1, |weight| {
            let (weight_dtype, input_dtype) = (weight.dtype()?, x.dtype()?);
            ensure!(
                weight_dtype == input_dtype,
                "input dtype {input_dtype} and weight dtype {weight_dtype} differ; cast one"
            );
            x.with_f32_upcast(|x| {
                let dtype = x.dtype()?;
                let running = |param| x.graph.parameter(param).cast(dtype).align_to_axis(x, 1);
                // One combined scale per channel reduces the per-element work in both passes.
                if !x.graph.is_training()? {
                    let inverse_std = (running(&self.variance) + self.norm.eps).rsqrt();
                    return Ok((x - running(&self.mean)) * (inverse_std * weight.cast(dtype)));
                }
                let (statistics, update) = self.compute_batch_statistics(x)?;
                let scale = statistics.inverse_std * weight.cast(dtype);
                // Layers with the same input share `statistics`; only `scale` identifies this one.
                for (statistic, next) in update.iter() {
                    x.graph.record_state_update(statistic, next, Some(scale));
                }
                Ok(statistics.shifted * scale - statistics.offset * scale)
            })
        })
    }
}
