//! Emits ONNX nodes for each primitive that [`decompose_op`](super::decompose::decompose_op) keeps.

use tensor_core::DType::{self, Bool};
use tensor_core::Tensor;
use tensor_graph::ir::{
    BinaryOp, CompareOp, Distribution, LinalgOp, Node, Op, ReduceOp, UnaryOp, Window,
};
use tensor_graph::{Dim, Expr, Result, ScatterMode};

use super::conv_pool::find_static_padding;
use super::writer::{GraphWriter, make_int_attribute, make_ints_attribute, make_string_attribute};
use crate::onnx::proto::Attribute;
use crate::onnx::tensors::dtype_to_code;

impl GraphWriter<'_> {
    /// Emits `x`, given the value names of its operands. Only a scan returns several values.
    #[deny(clippy::wildcard_enum_match_arm)]
    pub(super) fn emit_node(
        &mut self,
        x: Expr<'_>,
        inputs: &[String],
        arguments: &[String],
    ) -> Result<Vec<String>> {
        let Node { op, dtype, shape, origin, .. } = x.to_node()?;
        let input_shape =
            x.operands().first().map(|first| first.shape()).transpose()?.unwrap_or_default();
        let axis_attribute = |axis: usize| make_int_attribute("axis", axis);
        let value = match op {
            Op::Input(name) | Op::Parameter(name) => name.to_string(),
            Op::Argument(index) => arguments[index].clone(),
            Op::Constant(value) => self.emit_constant(&value)?,
            Op::Literal(value) => self.emit_constant(&Tensor::scalar(value.0))?,
            Op::Size(len) => self.emit_dim_scalar(len).map(|len| self.emit_cast(len, dtype))?,
            Op::Iota => self.emit_iota(shape[0]).map(|indices| self.emit_cast(indices, dtype))?,
            Op::Random { distribution, .. } => {
                let template = self.emit_with_dim_inputs("ConstantOfShape", &[], &[&shape], [])?;
                let op = if distribution == Distribution::Normal {
                    "RandomNormalLike"
                } else {
                    "RandomUniformLike"
                };
                self.emit_op(
                    op,
                    &[template],
                    [make_int_attribute("dtype", dtype_to_code(dtype) as usize)],
                )
            }

            Op::Unary(op) if op.special_function().is_some() => {
                bail!(
                    "`{}` has no ONNX equivalent for {dtype}; replace it with other ops, \
                     or compute it outside the exported program",
                    op.name()
                )
            }
            Op::Binary(op) if op.special_function().is_some() => {
                bail!(
                    "`{}` has no ONNX equivalent for {dtype}; replace it with other ops, \
                     or compute it outside the exported program",
                    op.name()
                )
            }
            Op::Unary(UnaryOp::GeluTanh) => {
                self.emit_op("Gelu", inputs, [make_string_attribute("approximate", "tanh")])
            }
            Op::Unary(UnaryOp::Recip) => self.emit_op("Reciprocal", inputs, []),
            Op::Unary(op @ UnaryOp::Not) => {
                self.emit_op(&get_logical_op_name(op.name(), dtype), inputs, [])
            }
            Op::Unary(op) => self.emit_op(&capitalize(op.name()), inputs, []),
            Op::Binary(BinaryOp::Rem) => {
                self.emit_op("Mod", inputs, [make_int_attribute("fmod", 1)])
            }
            Op::Binary(op @ (BinaryOp::And | BinaryOp::Or | BinaryOp::Xor)) => {
                self.emit_op(&get_logical_op_name(op.name(), dtype), inputs, [])
            }
            Op::Binary(op) => self.emit_op(&capitalize(&op.name()[..3]), inputs, []),
            Op::Compare(CompareOp::Lt) => self.emit_op("Less", inputs, []),
            Op::Compare(CompareOp::Le) => self.emit_op("LessOrEqual", inputs, []),
            Op::Compare(CompareOp::Gt) => self.emit_op("Greater", inputs, []),
            Op::Compare(CompareOp::Ge) => self.emit_op("GreaterOrEqual", inputs, []),
            Op::Compare(CompareOp::Eq) => self.emit_op("Equal", inputs, []),
            Op::Select => self.emit_op("Where", inputs, []),
            Op::Cast => self.emit_cast(inputs[0].clone(), dtype),
            Op::StopGradient | Op::Variable => inputs[0].clone(),

            Op::Reduce { op, axes } => {
                let axes: Vec<Dim> = axes.iter().map(|&axis| axis.into()).collect();
                self.emit_with_dim_inputs(
                    &format!("Reduce{}", capitalize(op.name())),
                    inputs,
                    &[&axes],
                    [],
                )?
            }
            Op::ArgReduce { op: ReduceOp::Min, axis } => {
                self.emit_op("ArgMin", inputs, [axis_attribute(axis)])
            }
            Op::ArgReduce { axis, .. } => self.emit_op("ArgMax", inputs, [axis_attribute(axis)]),
            Op::CumulativeReduce { op: ReduceOp::Sum, axis } => {
                self.emit_dim_scalar(axis.into())
                    .map(|axis| self.emit_op("CumSum", &[&inputs[0], &axis], []))?
            }
            Op::ArgSort { axis, descending } => {
                let (count, outputs) = (
                    self.emit_dim_vector(&[shape[axis]])?,
                    [self.generate_value_name(), self.generate_value_name()],
                );
                self.push_node(
                    "TopK",
                    &[&inputs[0], &count],
                    &outputs,
                    vec![axis_attribute(axis), make_int_attribute("largest", descending.into())],
                );
                outputs[1].clone()
            }

            Op::Reshape => self.emit_with_dim_inputs(
                "Reshape",
                inputs,
                &[&shape],
                [make_int_attribute("allowzero", 1)],
            )?,
            Op::Permute(axes) => {
                self.emit_op("Transpose", inputs, [make_ints_attribute("perm", &axes)])
            }
            Op::Broadcast => self.emit_with_dim_inputs("Expand", inputs, &[&shape], [])?,
            Op::Slice { axis, start, step } => self.emit_slice(
                inputs,
                [start, start + shape[axis] * step, axis.into(), step.into()],
            )?,
            Op::Flip { axis } => self.emit_flip(inputs, axis)?,
            Op::Pad { axis, start, .. } => {
                let mut pads = vec![Dim::from(0); 2 * shape.len()];
                (pads[axis], pads[shape.len() + axis]) =
                    (start, shape[axis] - input_shape[axis] - start);
                self.emit_with_dim_inputs("Pad", inputs, &[&pads], [])?
            }
            Op::Concat { axis } => self.emit_op("Concat", inputs, [axis_attribute(axis)]),
            Op::Take { axis } => self.emit_op("Gather", inputs, [axis_attribute(axis)]),
            Op::Gather { axis } => self.emit_op("GatherElements", inputs, [axis_attribute(axis)]),
            Op::Scatter { axis, mode } => {
                let reduction = match mode {
                    ScatterMode::Replace => "none",
                    ScatterMode::Add => "add",
                    ScatterMode::Max => "max",
                    other => bail!(
                        "scatter mode {other:?} has no ONNX equivalent; use Replace, Add or Max"
                    ),
                };
                self.emit_op(
                    "ScatterElements",
                    inputs,
                    [axis_attribute(axis), make_string_attribute("reduction", reduction)],
                )
            }

            Op::MatMul => self.emit_op("MatMul", inputs, []),
            Op::Linalg(LinalgOp::Det) => self.emit_op("Det", inputs, []),
            Op::IntegerMatMul => self.emit_op("MatMulInteger", &inputs[..2], []),
            Op::Softmax { axis } => self.emit_op("Softmax", inputs, [axis_attribute(axis)]),
            Op::LogSoftmax { axis } => self.emit_op("LogSoftmax", inputs, [axis_attribute(axis)]),
            Op::Conv { window, groups } => self.emit_op(
                "Conv",
                inputs,
                build_window_attributes(&window, &input_shape, &shape, Some(groups))?,
            ),
            Op::ConvInputGrad { window, groups } => self.emit_op(
                "ConvTranspose",
                inputs,
                build_window_attributes(&window, &shape, &input_shape, Some(groups))?,
            ),
            Op::MaxPool(window) => self.emit_op(
                "MaxPool",
                inputs,
                build_window_attributes(&window, &input_shape, &shape, None)?,
            ),
            Op::Fourier { .. } => {
                let pairs =
                    self.emit_op("Transpose", inputs, [make_ints_attribute("perm", &[1, 2, 0])]);
                let transformed = self.emit_op("DFT", &[pairs], []);
                self.emit_op("Transpose", &[transformed], [make_ints_attribute("perm", &[2, 0, 1])])
            }
            Op::Complex | Op::ComplexPart { .. } => {
                bail!(
                    "{origin}: export complex inputs, outputs and weights as real/imag components"
                )
            }
            Op::Scan(body) => return self.emit_loop(x, &body, inputs),
            Op::Output(index) => inputs[index].clone(),
            Op::BindDim(name) => {
                let vector = self.emit_with_dim_inputs("Unsqueeze", inputs, &[&[0.into()]], [])?;
                self.dim_values.insert(Dim::from(&*name), vector);
                inputs[0].clone()
            }

            // `decompose_op` replaces these whenever ONNX can express them.
            op @ (Op::Compare(CompareOp::Ne)
            | Op::IndexAdd { .. }
            | Op::GroupedMatMul
            | Op::GroupedMatMulWeightGrad
            | Op::ConvWeightGrad { .. }
            | Op::MaxPoolScatter(_)
            | Op::MaxPoolGather(_)
            | Op::Unfold(_)
            | Op::Fold(_)
            | Op::Normalize { .. }
            | Op::Norm { .. }
            | Op::SearchSorted { .. }
            | Op::Attention(_)
            | Op::CachedAttention { .. }
            | Op::AttentionGrad(_)
            | Op::CumulativeReduce { .. }
            | Op::CustomVjp(_)
            | Op::LinearSolve { .. }
            | Op::SparseSolve { .. }
            | Op::ConjugateGradients { .. }
            | Op::Linalg(_)
            | Op::BitCast
            | Op::Custom(_)) => bail!(
                "`{}` has no ONNX equivalent for {dtype}; replace it with other ops, \
                 or compute it outside the exported program",
                op.name()
            ),
        };
        Ok(vec![value])
    }

    pub(super) fn emit_cast(&mut self, value: String, dtype: DType) -> String {
        self.emit_op("Cast", &[value], [make_int_attribute("to", dtype_to_code(dtype) as usize)])
    }

    pub(super) fn emit_iota(&mut self, len: Dim) -> Result<String> {
        let bounds = [
            self.emit_dim_scalar(0.into())?,
            self.emit_dim_scalar(len)?,
            self.emit_dim_scalar(1.into())?,
        ];
        Ok(self.emit_op("Range", &bounds, []))
    }

    pub(super) fn emit_flip(&mut self, inputs: &[String], axis: usize) -> Result<String> {
        self.emit_slice(inputs, [-1, i64::MIN, axis as i64, -1].map(Dim::from))
    }

    fn emit_slice(
        &mut self,
        inputs: &[String],
        [start, end, axis, step]: [Dim; 4],
    ) -> Result<String> {
        self.emit_with_dim_inputs("Slice", inputs, &[&[start], &[end], &[axis], &[step]], [])
    }

    /// Emits a node whose trailing inputs are vectors of dims.
    fn emit_with_dim_inputs(
        &mut self,
        op: &str,
        inputs: &[String],
        vectors: &[&[Dim]],
        attributes: impl Into<Vec<Attribute>>,
    ) -> Result<String> {
        let vectors =
            vectors.iter().map(|dims| self.emit_dim_vector(dims)).collect::<Result<Vec<_>>>()?;
        Ok(self.emit_op(op, &[inputs, &vectors].concat(), attributes))
    }
}

/// Converts a primitive's name to its ONNX spelling, which usually differs only in case.
pub(super) fn capitalize(name: &str) -> String {
    name[..1].to_uppercase() + &name[1..]
}

fn get_logical_op_name(name: &str, dtype: DType) -> String {
    format!("{}{}", if dtype == Bool { "" } else { "Bitwise" }, capitalize(name))
}

/// Returns the attributes of a `window` that maps `input_shape` to `output_shape`.
fn build_window_attributes(
    window: &Window,
    input_shape: &[Dim],
    output_shape: &[Dim],
    groups: Option<usize>,
) -> Result<Vec<Attribute>> {
    let Some(pads) = find_static_padding(window, input_shape, output_shape) else {
        bail!(
            "no static padding maps shape {input_shape:?} to {output_shape:?}, \
             which ONNX requires; declare static spatial dims"
        )
    };
    let lists =
        [("kernel_shape", window.size), ("strides", window.stride), ("dilations", window.dilation)];
    let lists = lists.into_iter().map(|(name, values)| make_ints_attribute(name, &values));
    Ok(lists
        .chain([make_ints_attribute("pads", &pads)])
        .chain(groups.map(|groups| make_int_attribute("group", groups)))
        .collect())
}
