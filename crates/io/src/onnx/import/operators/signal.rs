//! Window functions and Fourier transforms.

use std::f64::consts::TAU;

use tensor_core::DType::{F32, F64, I64};
use tensor_graph::{Dim, Expr, Padding, Result, shape};

use super::control::lower_with_dynamic_axis;
use super::{NodeContext, Operator, declare_single_output_op};
use crate::onnx::import::shape_element::ShapeElement;

const WINDOW_ATTRIBUTES: &str = "output_datatype periodic";

pub(super) const OPERATORS: &[Operator] = &[
    declare_single_output_op("BlackmanWindow", WINDOW_ATTRIBUTES, |ctx| {
        lower_cosine_window(ctx, [0.42, 0.5, 0.08])
    }),
    declare_single_output_op("DFT", "axis inverse onesided", lower_dft),
    declare_single_output_op("HammingWindow", "alpha beta output_datatype periodic", |ctx| {
        let [alpha, beta] =
            if ctx.opset() < 29 { [25.0 / 46.0, 21.0 / 46.0] } else { [0.54, 0.46] };
        let (alpha, beta) = (
            ctx.get_float_attribute_or("alpha", alpha)?,
            ctx.get_float_attribute_or("beta", beta)?,
        );
        lower_cosine_window(ctx, [alpha, beta, 0.0])
    }),
    declare_single_output_op("HannWindow", WINDOW_ATTRIBUTES, |ctx| {
        lower_cosine_window(ctx, [0.5, 0.5, 0.0])
    }),
    declare_single_output_op("MelWeightMatrix", "output_datatype", lower_mel_weight_matrix),
    declare_single_output_op("STFT", "onesided", lower_stft),
];

fn cast_to_output_dtype<'g>(ctx: &NodeContext<'_, 'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    Ok(x.cast(ctx.get_dtype_attribute("output_datatype")?.unwrap_or(F32)))
}

/// Lowers a cosine-sum window with the given coefficients.
fn lower_cosine_window<'g>(
    ctx: &NodeContext<'_, 'g>,
    [constant, first, second]: [f64; 3],
) -> Result<Expr<'g>> {
    let len = ctx.read_input_as_dim(0)?;
    let period = if ctx.get_int_attribute_or("periodic", 1)? != 0 { len } else { len - 1 };
    let angle = ctx.graph().arange(F64, len) * TAU / period;
    cast_to_output_dtype(ctx, constant - first * angle.cos() + second * (2.0 * angle).cos())
}

/// Builds a triangular filter for each band, between the centre bins of the adjacent bands.
fn lower_mel_weight_matrix<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (g, bands, len) = (ctx.graph(), ctx.read_input_as_dim(0)?, ctx.read_input_as_dim(1)?);
    let scalar_input = |index| ctx.input(index).map(|x| x.reshape(shape![]).cast(F64));
    let [low, high] = [scalar_input(3)?, scalar_input(4)?].map(|hertz| (hertz / 700.0).log1p());
    let hertz = (low + g.arange(F64, bands + 2) * ((high - low) / (bands + 2))).expm1() * 700.0;
    let edges = (hertz * (len + 1) / scalar_input(2)?).floor();
    let [left, centre, right] = [0, 1, 2].map(|first| edges.narrow(0, first, bands));
    let bin = g.arange(F64, len / 2 + Dim::ONE).unsqueeze(1);
    let slope = |edge: Expr<'g>| 1.0 - (bin - centre).abs() / (edge - centre).abs().maximum(1.0);
    cast_to_output_dtype(ctx, bin.less(centre).select(slope(left), slope(right)).relu())
}

/// Removes the last axis, which holds a real component and optionally an imaginary one.
fn to_complex(x: Expr<'_>) -> Expr<'_> {
    match x.dim(-1).fixed() {
        Some(1) => x.squeeze(-1),
        _ => {
            let [real, imaginary] = x.chunks(-1).map(|part| part.squeeze(-1));
            real.complex(imaginary)
        }
    }
}

/// Returns the FFT along `axis`, as real/imag pairs.
fn compute_spectrum(x: Expr<'_>, axis: usize, is_one_sided: bool) -> Result<Expr<'_>> {
    let bins = if is_one_sided { x.dim(axis) / 2 + 1 } else { x.dim(axis) };
    let uses_rfft = is_one_sided && !x.dtype()?.is_complex();
    Ok(to_real_pairs(if uses_rfft { x.rfft(axis) } else { x.fft(axis).narrow(axis, 0, bins) }))
}

fn to_real_pairs(z: Expr<'_>) -> Expr<'_> {
    z.graph().stack([z.real(), z.imag()], -1)
}

fn lower_dft<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (is_inverse, is_one_sided, rank) = (
        ctx.get_bool_attribute("inverse")?,
        ctx.get_bool_attribute("onesided")?,
        ctx.first_input()?.rank()?,
    );
    let length = ctx.optional_input(1).map(|_| ctx.read_input_as_dim(1)).transpose()?;
    let default_axis = ShapeElement::Static(
        ctx.get_int_attribute_or("axis", if ctx.opset() < 20 { 1 } else { -2 })?.into(),
    );
    // A negative axis also counts the real/imag axis.
    let axis = ctx
        .optional_input(2)
        .map_or(Ok(default_axis), |axis| ctx.to_shape_element(axis))?
        .to_expr(ctx.graph());
    let axis = ctx.to_shape_element(axis.less(0).select(axis + Dim::from(rank), axis))?;
    ctx.first_input()?.with_f32_upcast(|x| {
        let x = to_complex(x);
        lower_with_dynamic_axis(ctx, axis, x.rank()?, |axis| {
            let resize_axis = |len: Dim| {
                let kept = len.min(x.dim(axis));
                x.narrow(axis, 0, kept).pad(axis, 0, len - kept, Padding::Constant(0.0))
            };
            if is_inverse && is_one_sided {
                let len = length.unwrap_or((x.dim(axis) * 2 - 2).max(1));
                return Ok(resize_axis(len / 2 + 1).irfft(axis, len).unsqueeze(-1));
            }
            let x = resize_axis(length.unwrap_or(x.dim(axis)));
            if is_inverse {
                Ok(to_real_pairs(x.ifft(axis)))
            } else {
                compute_spectrum(x, axis, is_one_sided)
            }
        })
    })
}

fn lower_stft<'g>(ctx: &NodeContext<'_, 'g>) -> Result<Expr<'g>> {
    let (g, hop, window) = (ctx.graph(), ctx.read_input_as_dim(1)?, ctx.optional_input(2));
    let frame_length = ctx.optional_input(3).map(|_| ctx.read_input_as_dim(3)).transpose()?;
    let len =
        window.map(|window| window.dim(0)).or(frame_length).unwrap_or(ctx.first_input()?.dim(1));
    // In f32 a constant frame can give a bin of exactly 0, and vocoders divide by it for the phase.
    let x = ctx.first_input()?.cast(F64);
    // ONNX Runtime also takes a real signal without the last axis.
    let x = if x.rank()? == 2 { x } else { to_complex(x) };
    let starts = g.arange(I64, (x.dim(1) - len) / hop + 1) * hop;
    let frames = x.take(1, starts.unsqueeze(1) + g.arange(I64, len));
    let frames = frames * window.unwrap_or(g.scalar(F32, 1)).cast(x.dtype()?);
    Ok(compute_spectrum(frames, 2, ctx.get_int_attribute_or("onesided", 1)? != 0)?
        .cast(ctx.first_input()?.dtype()?))
}
