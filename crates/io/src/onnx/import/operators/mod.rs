//! The supported operators: a table in each family's file, and one lowering for each.

mod attention;
mod control;
mod conv_pool;
mod dynamic_shape;
mod elementwise;
mod generator;
mod index;
mod linear_attention;
mod loop_op;
mod loss;
mod matmul;
mod microsoft;
mod movement;
mod normalize;
mod pack;
mod quantize;
mod recurrent;
mod reduce;
mod resize;
mod roi_grid_sample;
mod sequence;
mod signal;
mod slice;

use tensor_graph::{Expr, Result};

use super::context::NodeContext;
use super::support::{MICROSOFT_DOMAIN, is_standard_domain};
use super::value::{OnnxValue, wrap_tensors_as_values};
use crate::onnx::proto::Node;

const FAMILIES: &[&[Operator]] = &[
    attention::OPERATORS,
    control::OPERATORS,
    elementwise::OPERATORS,
    index::OPERATORS,
    generator::OPERATORS,
    linear_attention::OPERATORS,
    loss::OPERATORS,
    movement::OPERATORS,
    normalize::OPERATORS,
    matmul::OPERATORS,
    pack::OPERATORS,
    quantize::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    roi_grid_sample::OPERATORS,
    loop_op::OPERATORS,
    resize::OPERATORS,
    dynamic_shape::OPERATORS,
    sequence::OPERATORS,
    signal::OPERATORS,
    slice::OPERATORS,
    conv_pool::OPERATORS,
];

pub(super) struct Operator {
    name: &'static str,
    /// The supported attributes of all opsets, each as `name`, or as `name=a|b` if only some values
    /// are supported.
    pub(super) attributes: &'static str,
    lowering: Lowering,
}

enum Lowering {
    Single(SingleOutputFn),
    Multiple(MultiOutputFn),
    Generic(GenericFn),
}

type SingleOutputFn = for<'g> fn(&NodeContext<'_, 'g>) -> Result<Expr<'g>>;
type MultiOutputFn = for<'g> fn(&NodeContext<'_, 'g>) -> Result<Vec<Expr<'g>>>;
type GenericFn = for<'g> fn(&NodeContext<'_, 'g>) -> Result<Vec<OnnxValue<'g>>>;

/// Declares an operator with one output.
const fn declare_single_output_op(
    name: &'static str,
    attributes: &'static str,
    lowering: SingleOutputFn,
) -> Operator {
    Operator { name, attributes, lowering: Lowering::Single(lowering) }
}

/// Declares an operator with several outputs.
const fn declare_multi_output_op(
    name: &'static str,
    attributes: &'static str,
    lowering: MultiOutputFn,
) -> Operator {
    Operator { name, attributes, lowering: Lowering::Multiple(lowering) }
}

/// Declares an operator whose inputs or outputs may be sequences or optionals.
const fn declare_generic_value_op(
    name: &'static str,
    attributes: &'static str,
    lowering: GenericFn,
) -> Operator {
    Operator { name, attributes, lowering: Lowering::Generic(lowering) }
}

pub(super) fn find_operator(node: &Node) -> Option<&'static Operator> {
    let families = match &*node.domain {
        MICROSOFT_DOMAIN => microsoft::FAMILIES,
        domain => is_standard_domain(domain).then_some(FAMILIES)?,
    };
    families.iter().copied().flatten().find(|operator| operator.name == node.op_type)
}

impl Operator {
    pub(super) fn lower_node<'g>(&self, ctx: &NodeContext<'_, 'g>) -> Result<Vec<OnnxValue<'g>>> {
        let outputs = match self.lowering {
            Lowering::Generic(lower) => lower(ctx)?,
            _ if ctx.has_sequence_input() => {
                let is_sequence = |x: &OnnxValue<'_>| matches!(x, OnnxValue::Sequence(_));
                let index = ctx.input_values().iter().position(is_sequence).unwrap_or_default();
                let name = ctx.node.input.get(index).map_or("", |name| name.as_str());
                bail!("expected tensor inputs, got a sequence as input {index} (`{name:.80}`)")
            }
            Lowering::Single(lower) => wrap_tensors_as_values(&[lower(ctx)?]),
            Lowering::Multiple(lower) => wrap_tensors_as_values(&lower(ctx)?),
        };
        match ctx.find_unused_input() {
            Some(index) => bail!("input {index} is not supported; expected it to be omitted"),
            None => Ok(outputs),
        }
    }
}
