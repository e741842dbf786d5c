//! Convolution and pooling of `[N, C, H, W]` tensors, computed channels-last.

mod convolution;
mod depthwise;
mod filters;
mod max_pool;
mod staging;
mod weight_grad;
mod window;
mod winograd;

use tensor_core::{DType, Error, Layout, Result, Tensor, TensorView, TensorViewMut};

pub use convolution::Convolution;
pub use filters::PackFilters;
pub use max_pool::{MaxPool, MaxPoolMode};
pub use weight_grad::WeightGrad;
pub use window::Window;

use self::staging::Staging;
use crate::kernel::cast;
use crate::prepared::MemoryFormat::{Any, ChannelsLast, Filters};
use crate::prepared::{prepare_and_run, run_on_tensors, select_compute_dtype};
use crate::simd::has_bf16_dot;

/// The faster algorithms that a convolution may use, although they round differently.
#[derive(Clone, Copy, Debug, Default)]
pub struct ConvOptions {
    /// Whether it may use Winograd's algorithm.
    pub allows_winograd: bool,
    /// Whether it may round `f32` operands to bf16, on a CPU with bf16 dot products.
    pub allows_bf16: bool,
}

/// With fewer channels in a group, rounding the operands costs more than it saves.
const MIN_BF16_CHANNELS: usize = 16;

/// How a convolution is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Algorithm {
    Direct,
    /// Direct, on pairs of bf16 values.
    Bf16,
    Winograd,
    /// All channels are staged together, as one group.
    Depthwise,
}

impl Algorithm {
    /// Returns the algorithm that the filter shape implies, and the number of groups to stage.
    fn select_for_filters(filters: &Layout, groups: usize) -> (Self, usize) {
        let is_depthwise = groups > 1 && filters.shape()[..2] == [groups, 1];
        if is_depthwise { (Self::Depthwise, 1) } else { (Self::Direct, groups) }
    }

    /// Switches to bf16, if that is allowed and profitable with `outputs` channels in each group.
    fn select_bf16_if_profitable(self, dtype: DType, outputs: usize, options: ConvOptions) -> Self {
        let is_profitable = self == Self::Direct && outputs >= MIN_BF16_CHANNELS;
        if options.allows_bf16 && is_profitable && has_bf16_dot(dtype) { Self::Bf16 } else { self }
    }

    /// Switches to Winograd and its staging, if that is allowed and profitable.
    fn select_winograd_if_profitable(
        self,
        direct: Staging,
        outputs: usize,
        options: ConvOptions,
    ) -> (Self, Staging) {
        let tiled = winograd::plan_winograd_staging(&direct, outputs)
            .filter(|_| options.allows_winograd && self == Self::Direct);
        tiled.map_or((self, direct), |tiled| (Self::Winograd, tiled))
    }
}

/// Returns the shape of a rank-4 `layout`.
fn to_4d_shape(layout: &Layout) -> [usize; 4] {
    std::array::from_fn(|axis| layout.shape()[axis])
}

/// Permutes `[N, C, H, W]` to the iteration order `[N, H, W, C]`.
const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

/// Checks that the size, stride and dilation of `window` are positive.
fn check_window(op: &'static str, window: &Window, shapes: &[&[usize]]) -> Result<()> {
    if window.is_valid() {
        return Ok(());
    }
    let (name, value) = if window.size.contains(&0) {
        ("size", window.size)
    } else if window.stride.contains(&0) {
        ("stride", window.stride)
    } else {
        ("dilation", window.dilation)
    };
    Err(Error::shape(op, format!("`window.{name}` {value:?} must be positive"), shapes))
}

/// Validates the input, filters and output in `tensors`, and returns the compute dtype.
fn validate_conv_operands(
    op: &'static str,
    window: &Window,
    groups: usize,
    tensors: [&TensorView<'_>; 3],
) -> Result<DType> {
    let shapes = tensors.map(|tensor| &tensor.shape()[..]);
    let is_valid = matches!(shapes, [&[n, c, _, _], &[filters, depth, kh, kw], &[batch, outputs, _, _]]
        if groups > 0 && n == batch && Some(c) == depth.checked_mul(groups) && filters == outputs
            && filters % groups == 0 && [kh, kw] == window.size);
    check_window(op, window, &shapes)?;
    if !is_valid {
        let reason = format!(
            "the input, filter and output shapes must be [N, C, H, W], [F, C / groups, KH, KW] \
             and [N, F, OH, OW] for `groups` = {groups} and window size {:?}",
            window.size
        );
        return Err(Error::shape(op, reason, &shapes));
    }
    tensors.iter().try_for_each(|tensor| tensor.dtype().require_dtype(op, tensors[0].dtype()))?;
    select_compute_dtype(op, tensors[0].dtype())
}

type PrepareConvolution =
    fn(DType, &Window, usize, ConvOptions, [&Layout; 3]) -> (PackFilters, Convolution);

fn run_convolution(
    prepare: PrepareConvolution,
    dtype: DType,
    window: &Window,
    groups: usize,
    options: ConvOptions,
    [x, w]: [&TensorView<'_>; 2],
    out: &mut TensorViewMut<'_>,
) -> Result<()> {
    let upcast = (w.dtype() != dtype).then(|| cast(w, dtype)).transpose()?;
    let w = upcast.as_ref().map_or(w.view(), Tensor::view);
    let (pack, _) = prepare(dtype, window, groups, options, [x.layout(), w.layout(), out.layout()]);
    let mut packed = Tensor::zeros(dtype, [pack.len()])?;
    run_on_tensors(&pack, &[w.view()], &mut [packed.view_mut()?]);
    prepare_and_run(dtype, &[(x, Any), (&packed.view(), Any)], (out, ChannelsLast), |layouts| {
        prepare(dtype, window, groups, options, [layouts[0], w.layout(), layouts[2]]).1
    })
}

/// Cross-correlates `x` with filters `w` of shape `[outputs, C / groups, KH, KW]`.
///
/// # Errors
/// If the shapes are incompatible, or the dtypes differ or are not floats.
pub fn conv(
    window: &Window,
    groups: usize,
    options: ConvOptions,
    x: &TensorView<'_>,
    w: &TensorView<'_>,
    out: &mut TensorViewMut<'_>,
) -> Result<()> {
    let dtype = validate_conv_operands("conv", window, groups, [x, w, &out.view()])?;
    run_convolution(Convolution::new_forward, dtype, window, groups, options, [x, w], out)
}

/// Computes the gradient of [`conv`] with respect to `x`, which is the transposed convolution.
///
/// # Errors
/// As for `conv`.
pub fn conv_input_grad(
    window: &Window,
    groups: usize,
    options: ConvOptions,
    dy: &TensorView<'_>,
    w: &TensorView<'_>,
    out: &mut TensorViewMut<'_>,
) -> Result<()> {
    let dtype = validate_conv_operands("conv_input_grad", window, groups, [&out.view(), w, dy])?;
    run_convolution(Convolution::new_input_grad, dtype, window, groups, options, [dy, w], out)
}

/// Computes the gradient of [`conv`] with respect to `w`.
///
/// # Errors
/// As for `conv`.
pub fn conv_weight_grad(
    window: &Window,
    groups: usize,
    options: ConvOptions,
    x: &TensorView<'_>,
    dy: &TensorView<'_>,
    out: &mut TensorViewMut<'_>,
) -> Result<()> {
    let dtype = validate_conv_operands("conv_weight_grad", window, groups, [x, &out.view(), dy])?;
    prepare_and_run(dtype, &[(x, Any), (dy, ChannelsLast)], (out, Filters), |layouts| {
        WeightGrad::new(dtype, window, groups, options, [layouts[0], layouts[1], layouts[2]])
    })
}

/// Computes the maximum of each window, ignoring padding. NaN propagates.
///
/// # Errors
/// If the shapes or the dtypes are incompatible.
pub fn max_pool(window: &Window, x: &TensorView<'_>, out: &mut TensorViewMut<'_>) -> Result<()> {
    run_max_pool(MaxPoolMode::Maximum, window, &[x], out)
}

/// Zeroes `out`, then adds each element of `dy` at the first maximum of its window in `x`.
///
/// # Errors
/// As for `max_pool`.
pub fn max_pool_scatter(
    window: &Window,
    x: &TensorView<'_>,
    dy: &TensorView<'_>,
    out: &mut TensorViewMut<'_>,
) -> Result<()> {
    run_max_pool(MaxPoolMode::Scatter, window, &[x, dy], out)
}

/// Gathers the element of `t` at the first maximum of each window in `x`.
///
/// # Errors
/// As for `max_pool`.
pub fn max_pool_gather(
    window: &Window,
    x: &TensorView<'_>,
    t: &TensorView<'_>,
    out: &mut TensorViewMut<'_>,
) -> Result<()> {
    run_max_pool(MaxPoolMode::Gather, window, &[x, t], out)
}

fn run_max_pool(
    mode: MaxPoolMode,
    window: &Window,
    inputs: &[&TensorView<'_>],
    out: &mut TensorViewMut<'_>,
) -> Result<()> {
    let (x, second) = (inputs[0], inputs[inputs.len() - 1]);
    let (image_shape, pooled) = if mode == MaxPoolMode::Scatter {
        (out.shape(), second.shape())
    } else {
        (second.shape(), out.shape())
    };
    check_window("max_pool", window, &[x.shape()])?;
    if x.rank() != 4
        || image_shape != x.shape()
        || pooled.rank() != 4
        || pooled[..2] != x.shape()[..2]
    {
        return Err(Error::shape(
            "max_pool",
            "the operands must be NCHW with equal N and C",
            &[x.shape(), image_shape, pooled],
        ));
    }
    second.dtype().require_dtype("max_pool", x.dtype())?;
    out.dtype().require_dtype("max_pool", x.dtype())?;
    let dtype = match x.dtype() {
        small_integer if small_integer.is_integer() && small_integer.size() <= 4 => DType::F64,
        other => select_compute_dtype("max_pool", other)?,
    };
    let ordered = [(x, ChannelsLast), (second, ChannelsLast)];
    prepare_and_run(dtype, &ordered[..inputs.len()], (out, ChannelsLast), |layouts| {
        MaxPool::new(dtype, mode, window, layouts)
    })
}
