//! Tensor initializers.

use rand_distr::{Beta, Binomial, Distribution, Gamma, Poisson};

use crate::{DType, Element, Error, Result, Rng, Shape, Tensor, with_element};

/// An initializer, which generates a new tensor's elements in row-major order.
///
/// The scaled initializers take weights laid out as in PyTorch: `[outputs, inputs]` for a dense
/// layer and `[outputs, inputs, ..window]` for a convolution, where both fans count the window.
/// Each has mean 0 and the stated standard deviation, in its normal and its uniform form.
///
/// ```
/// use tensor_core::{DType, Init, Rng};
///
/// let mut rng = Rng::seeded(7);
/// let filters = Init::HeNormal { gain: 1.0 }.tensor(DType::F32, [16, 3, 5, 5], &mut rng)?;
/// # Ok::<(), tensor_core::Error>(())
/// ```
#[doc(alias = "initializer")]
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Init {
    /// All zeros.
    Zeros,
    /// All ones.
    Ones,
    /// A constant value.
    Constant(f64),
    /// `start`, `start + step`, `start + 2 * step` and so on.
    Range { start: f64, step: f64 },
    /// Normal, with this mean and standard deviation. Floats only.
    Normal { mean: f64, std: f64 },
    /// Uniform on `[low, high)`. Floats only.
    Uniform { low: f64, high: f64 },
    /// 1 with probability `p`, and 0 otherwise.
    Bernoulli { p: f64 },
    /// The number of successes in `trials` trials, each with probability `p`.
    Binomial { trials: u32, p: f64 },
    /// `gain * sqrt(1 / fan_in)`.
    LecunNormal { gain: f64 },
    /// `gain * sqrt(1 / fan_in)`.
    LecunUniform { gain: f64 },
    /// `gain * sqrt(2 / (fan_in + fan_out))`.
    #[doc(alias = "glorot_normal")]
    XavierNormal { gain: f64 },
    /// `gain * sqrt(2 / (fan_in + fan_out))`.
    #[doc(alias = "glorot_uniform")]
    XavierUniform { gain: f64 },
    /// `gain * sqrt(2 / fan_in)`. Use a gain of 1 for ReLU.
    #[doc(alias = "kaiming_normal")]
    HeNormal { gain: f64 },
    /// `gain * sqrt(2 / fan_in)`. Use a gain of 1 for ReLU.
    #[doc(alias = "kaiming_uniform")]
    HeUniform { gain: f64 },
    /// Gamma, with this shape and scale. Floats only.
    Gamma { shape: f64, scale: f64 },
    /// Beta, with shape parameters `a` and `b`. Floats only.
    Beta { a: f64, b: f64 },
    /// Poisson, with mean `rate`.
    Poisson { rate: f64 },
}

impl Init {
    /// Creates a tensor. Values are sampled as f64 and cast, so dtypes differ only by rounding.
    ///
    /// # Errors
    /// Fails if a parameter is outside its distribution's domain, the distribution needs floats,
    /// the dtype cannot hold a constant, a scaled initializer gets fewer than two axes, or the
    /// tensor cannot be allocated.
    pub fn tensor(self, dtype: DType, shape: impl Into<Shape>, rng: &mut Rng) -> Result<Tensor> {
        self.create_tensor(dtype, shape.into(), rng)
    }

    /// Not generic, so that callers do not each compile the distributions.
    fn create_tensor(self, dtype: DType, shape: Shape, rng: &mut Rng) -> Result<Tensor> {
        let invalid_parameter = |requirement: &str| {
            Error::invalid("init", format!("expected {requirement}, got {self:?}"))
        };
        let require = |is_valid: bool, requirement| {
            if is_valid { Ok(()) } else { Err(invalid_parameter(requirement)) }
        };
        let normal = |std| Self::Normal { mean: 0.0, std };
        let uniform =
            |std: f64| Self::Uniform { low: -std * 3_f64.sqrt(), high: std * 3_f64.sqrt() };
        let scaled = |gain: f64, variance: fn(f64, f64) -> f64| {
            require(gain.is_finite() && gain >= 0.0, "a finite, non-negative `gain`")?;
            compute_fan_in_and_out(&shape)
                .map(|(fan_in, fan_out)| gain * variance(fan_in, fan_out).sqrt())
        };
        let lecun = |gain| scaled(gain, |fan_in, _| 1.0 / fan_in);
        let xavier = |gain| scaled(gain, |fan_in, fan_out| 2.0 / (fan_in + fan_out));
        let he = |gain| scaled(gain, |fan_in, _| 2.0 / fan_in);
        let base_init = match self {
            Self::Zeros => return Tensor::zeros(dtype, shape),
            Self::Ones => return Tensor::ones(dtype, shape),
            Self::Constant(value) => return Tensor::full(dtype, shape, value),
            Self::Range { start, step } => {
                return tensor_from_samples(dtype, shape, &mut |i| start + step * i as f64);
            }
            Self::Normal { .. } | Self::Uniform { .. } if dtype.is_complex() => {
                let mut complex = Tensor::zeros(dtype, &shape)?;
                let mut parts = complex.view_mut()?.into_real_imag("init")?;
                parts.assign(&self.tensor(dtype.real(), parts.shape(), rng)?)?;
                return Ok(complex);
            }
            Self::Normal { .. } | Self::Uniform { .. } | Self::Gamma { .. } | Self::Beta { .. }
                if !dtype.is_float() =>
            {
                return Err(Error::UnsupportedDType { op: "a continuous distribution", dtype });
            }
            Self::Normal { mean, std } => {
                require((mean + std).is_finite(), "a finite `mean` and `std`")?;
                require(std >= 0.0, "std >= 0")?;
                return tensor_from_samples(dtype, shape, &mut |_| mean + std * rng.normal());
            }
            Self::Uniform { low, high } => {
                require((high - low).is_finite(), "a finite range from `low` to `high`")?;
                require(low <= high, "low <= high")?;
                // Rounding to `dtype` must not produce the exclusive upper bound.
                let is_below_high =
                    with_element!(dtype, T => is_below::<T> as fn(f64, f64) -> bool);
                return tensor_from_samples(dtype, shape, &mut |_| {
                    let value = low + (high - low) * rng.uniform();
                    if is_below_high(value, high) { value } else { low }
                });
            }
            Self::Bernoulli { p } => {
                require((0.0..=1.0).contains(&p), "p from 0 to 1")?;
                return tensor_from_samples(dtype, shape, &mut |_| f64::from(rng.uniform() < p));
            }
            Self::Binomial { trials, p } => {
                let binomial = Binomial::new(trials.into(), p)
                    .map_err(|_| invalid_parameter("p from 0 to 1"))?;
                return tensor_from_samples(dtype, shape, &mut |_| {
                    binomial.sample(&mut rng.0) as f64
                });
            }
            Self::Gamma { shape: a, scale } => {
                let gamma = Gamma::new(a, scale)
                    .map_err(|_| invalid_parameter("a positive shape and scale"))?;
                return tensor_from_samples(dtype, shape, &mut |_| gamma.sample(&mut rng.0));
            }
            Self::Beta { a, b } => {
                require((a + b).is_finite(), "finite shape parameters `a` and `b`")?;
                let beta = Beta::new(a, b)
                    .map_err(|_| invalid_parameter("positive shape parameters `a` and `b`"))?;
                return tensor_from_samples(dtype, shape, &mut |_| beta.sample(&mut rng.0));
            }
            Self::Poisson { rate: 0.0 } => Self::Zeros,
            Self::Poisson { rate } => {
                let poisson =
                    Poisson::new(rate).map_err(|_| invalid_parameter("a rate from 0 to 1e19"))?;
                return tensor_from_samples(dtype, shape, &mut |_| poisson.sample(&mut rng.0));
            }
            Self::LecunNormal { gain } => normal(lecun(gain)?),
            Self::LecunUniform { gain } => uniform(lecun(gain)?),
            Self::XavierNormal { gain } => normal(xavier(gain)?),
            Self::XavierUniform { gain } => uniform(xavier(gain)?),
            Self::HeNormal { gain } => normal(he(gain)?),
            Self::HeUniform { gain } => uniform(he(gain)?),
        };
        base_init.tensor(dtype, shape, rng)
    }
}

fn is_below<T: Element>(value: f64, bound: f64) -> bool {
    T::from_scalar(value.into()) < T::from_scalar(bound.into())
}

/// Returns `(fan_in, fan_out)` for weights of `shape`.
fn compute_fan_in_and_out(shape: &Shape) -> Result<(f64, f64)> {
    let [outputs, inputs, window @ ..] = &shape[..] else {
        let reason = "a scaled initialiser requires a shape [outputs, inputs, ..]";
        return Err(Error::shape("init", reason, &[shape]));
    };
    let fan = |channels| window.iter().chain([channels]).map(|&len| len.max(1) as f64).product();
    Ok((fan(inputs), fan(outputs)))
}

fn tensor_from_samples(
    dtype: DType,
    shape: Shape,
    value: &mut dyn FnMut(usize) -> f64,
) -> Result<Tensor> {
    let mut tensor = Tensor::zeros(dtype, shape)?;
    let mut view = tensor.view_mut()?;
    with_element!(dtype, T => for (index, slot) in view.as_slice_mut()?.iter_mut().enumerate() {
        *slot = T::from_scalar(value(index).into());
    });
    Ok(tensor)
}
