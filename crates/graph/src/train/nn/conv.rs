//! Convolution layers.

use super::layer_config::{ExistingParams, create_fan_in_uniform_init};
use super::{Layer, Spec};
use crate::error::ensure;
use crate::{Expr, Extent, Param, Params, Result, Sliding};

/// A 1-D convolution of `[batch, channels, width]`.
pub type Conv1d = Conv<1>;

/// A 2-D convolution of `[batch, channels, height, width]`.
pub type Conv2d = Conv<2>;

/// A 3-D convolution of `[batch, channels, depth, height, width]`.
pub type Conv3d = Conv<3>;

/// A convolution along one, two or three axes, and a bias for each channel.
#[derive(Clone, Debug)]
pub struct Conv<const AXES: usize> {
    name: String,
    weight: Param,
    bias: Option<Param>,
    sliding: Sliding,
    transposed: bool,
}

impl<const AXES: usize> Conv<AXES> {
    /// Adds `weight [outputs, inputs / groups, ..size]` and `bias`.
    ///
    /// # Errors
    /// If the groups do not divide the channels, a name already exists, or initialization fails.
    pub fn new(
        params: &mut Params,
        spec: impl Into<Spec>,
        inputs: usize,
        outputs: usize,
        size: impl Into<Extent>,
        sliding: Sliding,
    ) -> Result<Self> {
        Self::create_with_params(
            params,
            spec.into(),
            [outputs, inputs],
            size.into(),
            sliding,
            false,
        )
    }

    /// Creates a [transposed](Expr::conv_transpose) convolution, with
    /// `weight [inputs, outputs / groups, ..size]`.
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    #[doc(alias = "ConvTranspose1d", alias = "ConvTranspose2d", alias = "ConvTranspose3d")]
    pub fn transposed(
        params: &mut Params,
        spec: impl Into<Spec>,
        inputs: usize,
        outputs: usize,
        size: impl Into<Extent>,
        sliding: Sliding,
    ) -> Result<Self> {
        Self::create_with_params(params, spec.into(), [inputs, outputs], size.into(), sliding, true)
    }

    /// Creates the layer from an existing `NAME.weight` and optional `NAME.bias`.
    ///
    /// # Errors
    /// If the weight is missing or has the wrong rank, or the bias shape does not match it.
    pub fn from_params(params: &Params, name: &str, sliding: Sliding) -> Result<Self> {
        Self::from_existing(ExistingParams { params, name }, sliding, false)
    }

    /// Creates a [transposed](Self::transposed) convolution from existing parameters.
    ///
    /// # Errors
    /// As for [`from_params`](Self::from_params).
    pub fn transposed_from_params(params: &Params, name: &str, sliding: Sliding) -> Result<Self> {
        Self::from_existing(ExistingParams { params, name }, sliding, true)
    }

    fn from_existing(
        existing: ExistingParams<'_>,
        sliding: Sliding,
        transposed: bool,
    ) -> Result<Self> {
        let weight = existing.get_with_rank("weight", AXES + 2)?;
        let shape = weight.shape();
        let outputs = if transposed { shape[1].saturating_mul(sliding.groups) } else { shape[0] };
        let bias = existing.find_bias("bias", outputs)?;
        Ok(Self { name: existing.name.into(), weight, bias, sliding, transposed })
    }

    fn create_with_params(
        params: &mut Params,
        spec: Spec,
        channels: [usize; 2],
        size: Extent,
        sliding: Sliding,
        transposed: bool,
    ) -> Result<Self> {
        const { assert!(matches!(AXES, 1..=3), "`AXES` must be 1, 2 or 3") };
        let groups = sliding.groups;
        let divides = groups > 0 && channels.iter().all(|count| count % groups == 0);
        ensure!(
            divides,
            "convolution `{}`: `groups` must divide the channel counts {channels:?}, got {groups}",
            spec.name
        );
        let shape =
            [vec![channels[0], channels[1] / groups], size.get_trailing_window_sizes(AXES)?]
                .concat();
        let init = create_fan_in_uniform_init(
            shape[1..].iter().fold(1, |fan, &len| len.saturating_mul(fan)),
        );
        let weight = spec.add_weight(params, "weight", shape, init)?;
        let bias = spec.add_bias(params, "bias", [channels[usize::from(transposed)]], init)?;
        Ok(Self { name: spec.name, weight, bias, sliding, transposed })
    }
}

impl<const AXES: usize> Layer for Conv<AXES> {
    fn forward<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        let g = x.graph;
        g.build_layer("conv", &self.name, || {
            let convolve = if self.transposed { Expr::conv_transpose } else { Expr::conv };
            let y = convolve(x, g.parameter(&self.weight), self.sliding);
            Ok(self.bias.as_ref().map_or(y, |bias| y + g.parameter(bias).align_to_axis(y, 1)))
        })
    }
}
