//! Tells weights from buffers. ONNX stores both as initializers, so this infers the difference from
//! how an initializer is used, from its values and from its name.

use tensor_core::DType::F32;
use tensor_core::Tensor;
use tensor_graph::ParamKind;

use super::dataflow::{Dataflow, InputPattern, MAIN_NAMESPACE, ValueSet};
use super::function::FunctionTable;
use crate::error::Result;
use crate::onnx::proto::{Graph, ValueInfo};
use crate::onnx::tensors::dtype_from_code;

const ALL_INPUTS: usize = usize::MAX;

/// Inputs that configure an operator, and are never weights.
const FIXED_INPUTS: &[InputPattern] = &[
    ("Clip Dropout OneHot Pad Pow Resize STFT Upsample", 1..ALL_INPUTS),
    ("Equal Greater GreaterOrEqual Less LessOrEqual MelWeightMatrix Range", 0..ALL_INPUTS),
    ("GroupQueryAttention", 7..9),
    ("NegativeLogLikelihoodLoss NonMaxSuppression SoftmaxCrossEntropyLoss", 2..ALL_INPUTS),
    ("RotaryEmbedding", 1..4),
    // Quantization scales and zero points.
    ("DequantizeLinear QuantizeLinear", 1..3),
    ("DynamicQuantizeMatMul MatMulIntegerToFloat MatMulNBits", 2..4),
    ("QAttention", 3..5),
    (
        "QEmbedLayerNormalization QGemm QLinearAdd QLinearConcat QLinearConv \
         QLinearGlobalAveragePool QLinearLeakyRelu QLinearMatMul QLinearMul QLinearSigmoid \
         QLinearSoftmax",
        0..ALL_INPUTS,
    ),
];

/// Inputs that are combined elementwise with activations or attention scores.
const ELEMENTWISE_INPUTS: &[InputPattern] = &[
    ("Add Max Min Mul Sub Sum Where", 0..ALL_INPUTS),
    ("Attention MultiHeadAttention", 3..6),
    ("GroupQueryAttention", 10..11),
];

/// The conventional names of buffers, as suffixes of the initializer's name.
const BUFFER_NAMES: [&str; 13] = [
    "alibi",
    "cos_cache",
    "cos_cached",
    "eps",
    "epsilon",
    "inv_freq",
    "mask",
    "moving_mean",
    "moving_variance",
    "running_mean",
    "running_var",
    "sin_cache",
    "sin_cached",
];

/// An additive mask hides an element with a value of at most -1e4, which rounds to this in bf16.
const MAX_MASK_PENALTY: f32 = -9984.0;

const MAX_EPSILON: f32 = 1e-2;

/// The values of a model, grouped by how they are used.
pub(super) struct ParamClassifier<'a> {
    statistics: ValueSet<'a>,
    /// Frozen regardless of their elements.
    fixed: ValueSet<'a>,
    /// Frozen if their elements are small and positive.
    epsilon_candidates: ValueSet<'a>,
    /// Frozen if their elements are those of an additive mask or a sinusoidal table.
    elementwise_operands: ValueSet<'a>,
    /// Frozen if their elements are zeros and ones.
    binary_mask_candidates: ValueSet<'a>,
}

impl<'a> ParamClassifier<'a> {
    pub(super) fn new(graph: &'a Graph, functions: &'a FunctionTable) -> Self {
        let flow = Dataflow::new(graph, functions);
        let find_addends = |consumers: &[InputPattern]| {
            let sums = flow.trace_input_sources(consumers);
            flow.trace_input_sources_if(&[("Add Max Sum", 0..ALL_INPUTS)], |y, _| sums.contains(y))
        };
        let mut fixed = flow.trace_input_sources(FIXED_INPUTS);
        // The variance and the epsilon of a decomposed normalization.
        fixed.extend(find_addends(&[("Sqrt", 0..1)]));
        fixed.extend(find_standardization_constants(&flow));
        fixed.extend(find_positional_frequencies(&flow, graph));
        Self {
            statistics: flow.trace_input_sources(&[("BatchNormalization", 3..5)]),
            fixed,
            epsilon_candidates: find_addends(&[("Log Pow Reciprocal", 0..1), ("Div", 1..2)]),
            elementwise_operands: flow.trace_input_sources(ELEMENTWISE_INPUTS),
            binary_mask_candidates: flow
                .trace_input_sources(&[("Mul Not Sub Where", 0..ALL_INPUTS)]),
        }
    }

    /// Returns the kind of the float initializer `name`.
    pub(super) fn infer_kind(&self, name: &str, value: &Tensor) -> Result<ParamKind> {
        let key = (MAIN_NAMESPACE, name);
        if self.statistics.contains(&key) {
            return Ok(ParamKind::State);
        }
        let matches = |candidates: &ValueSet<'_>, test: fn(&Tensor) -> Result<bool>| {
            Result::<_>::Ok(
                candidates.contains(&key) && !value.is_empty() && test(&value.cast(F32)?)?,
            )
        };
        // Exporters store the constants of formulas as scalars.
        let is_buffer = value.rank() == 0
            || self.fixed.contains(&key)
            || has_buffer_name(name)
            || matches(&self.epsilon_candidates, is_epsilon)?
            || matches(&self.elementwise_operands, is_additive_mask)?
            || matches(&self.elementwise_operands, is_sinusoidal_table)?
            || matches(&self.binary_mask_candidates, is_binary_mask)?;
        Ok(if is_buffer { ParamKind::Frozen } else { ParamKind::Trainable })
    }
}

/// Returns `mean` and `std` of each `(x - mean) / std`.
fn find_standardization_constants<'a>(flow: &Dataflow<'a>) -> ValueSet<'a> {
    let (numerators, differences) =
        (flow.trace_input_sources(&[("Div", 0..1)]), flow.trace_output_copies("Sub", Vec::new()));
    let mut constants =
        flow.trace_input_sources_if(&[("Sub", 1..2)], |y, _| numerators.contains(y));
    constants.extend(flow.trace_input_sources_if(&[("Div", 1..2)], |_, inputs| {
        inputs.first().is_some_and(|numerator| differences.contains(numerator))
    }));
    constants
}

/// Returns the factors of the angles of positional encodings. Such an angle is a multiple of an
/// integer position, or has both its sine and its cosine taken, unlike in a periodic activation.
fn find_positional_frequencies<'a>(flow: &Dataflow<'a>, graph: &'a Graph) -> ValueSet<'a> {
    let is_integer = |input: &&ValueInfo| {
        let ty = input.ty.as_ref().and_then(|ty| ty.tensor.as_ref());
        ty.is_some_and(|ty| dtype_from_code(ty.elem_type).is_ok_and(|dtype| dtype.is_integer()))
    };
    let inputs = graph.input.iter().filter(is_integer).map(|input| (MAIN_NAMESPACE, &*input.name));
    let positions = flow.trace_output_copies("Range", inputs.collect());
    let angles = ["Sin", "Cos"].map(|operator| flow.trace_input_sources(&[(operator, 0..1)]));
    flow.trace_input_sources_if(&[("Div Einsum MatMul Mul", 0..ALL_INPUTS)], |y, inputs| {
        match angles.iter().filter(|angles| angles.contains(y)).count() {
            0 => false,
            1 => inputs.iter().any(|input| positions.contains(input)),
            _ => true,
        }
    })
}

fn has_buffer_name(name: &str) -> bool {
    let mut prefixes = BUFFER_NAMES.iter().filter_map(|suffix| name.strip_suffix(suffix));
    prefixes.any(|prefix| !prefix.ends_with(char::is_alphanumeric))
}

fn is_epsilon(value: &Tensor) -> Result<bool> {
    let first = value.iter::<f32>()?.next().filter(|&x| x > 0.0 && x <= MAX_EPSILON);
    Ok(value.iter::<f32>()?.all(|x| Some(x) == first))
}

fn is_additive_mask(value: &Tensor) -> Result<bool> {
    let is_penalty = |x: f32| x <= MAX_MASK_PENALTY;
    Ok(value.iter::<f32>()?.all(|x| x == 0.0 || is_penalty(x))
        && value.iter::<f32>()?.any(is_penalty))
}

/// A tensor of only zeros or only ones is a newly initialized weight.
fn is_binary_mask(value: &Tensor) -> Result<bool> {
    Ok(value.iter::<f32>()?.all(|x| x == 0.0 || x == 1.0)
        && value.iter::<f32>()?.any(|x| x == 0.0)
        && value.iter::<f32>()?.any(|x| x == 1.0))
}

/// Returns whether the first column starts with the sines or the cosines of 0, 1 and 2.
fn is_sinusoidal_table(value: &Tensor) -> Result<bool> {
    // The rounding error of bf16.
    const TOLERANCE: f32 = 1.0 / 256.0;
    let width = value.shape().last().copied().unwrap_or(1);
    let column: Vec<_> = value.iter::<f32>()?.step_by(width).take(3).collect();
    let starts_with = |function: fn(f32) -> f32| {
        column.iter().zip([0.0, 1.0, 2.0]).all(|(x, angle)| (x - function(angle)).abs() < TOLERANCE)
    };
    Ok(column.len() == 3 && (starts_with(f32::sin) || starts_with(f32::cos)))
}
