//! Human-readable formatting of IR nodes and graphs.

use std::fmt;
use std::sync::Arc;

use tensor_core::{Scalar, Tensor};

use super::{
    AttentionConfig, AxisList, BinaryOp, Body, Causality, CompareOp, CustomKernel, Distribution,
};
use super::{BitwiseEq, Fourier, IrGraph, LinalgOp, LoopKind, Node, Op, ReduceOp, UnaryOp, Window};
use crate::{Dim, ScatterMode};

/// Formats the attributes of `op`, or returns `None` if none is printed.
pub(crate) fn format_attributes(op: &Op) -> Option<String> {
    let fields: Vec<_> = op.format_each_attribute().into_iter().flatten().collect();
    (!fields.is_empty()).then(|| fields.join(", "))
}

/// An op attribute that can be printed.
pub(super) trait FormatAttribute {
    /// Formats the attribute named `field`, or returns `None` if it is uninformative.
    fn format_attribute(&self, field: &str) -> Option<String>;
}

macro_rules! impl_format_attribute {
    (|$value:ident, $field:ident| $($($type:ty),+ => $text:expr;)*) => {$($(
        impl FormatAttribute for $type {
            #[allow(unused_variables, reason = "few types need both")]
            fn format_attribute(&self, $field: &str) -> Option<String> {
                let $value = self;
                $text
            }
        }
    )+)*};
}

impl_format_attribute! {
    |value, field|
    // The op's name already includes these.
    UnaryOp, BinaryOp, CompareOp, ReduceOp, LinalgOp, BitwiseEq<Arc<dyn CustomKernel>> => None;
    // Constant data, VJP rules and random stream ids are omitted.
    BitwiseEq<Arc<Tensor>>, BitwiseEq<Arc<IrGraph>>, u64 => None;
    Arc<str>, ScatterMode, Fourier => Some(format!("{value:?}"));
    bool => value.then(|| field.into());
    BitwiseEq<f64> => Some(format!("{field} {}", value.0));
    Option<BitwiseEq<f64>> => value.as_ref()?.format_attribute(field);
    AttentionConfig => {
        let fields = [
            (value.causality == Causality::FromStart).format_attribute("causal"),
            (value.causality == Causality::FromEnd).format_attribute("causal_from_end"),
            value.window.format_attribute("window"),
            value.scale.format_attribute("scale"),
            value.soft_cap.format_attribute("soft_cap"),
            value.dropout.format_attribute("dropout"),
        ];
        Some(fields.into_iter().flatten().collect::<Vec<_>>().join(", "))
    };
    BitwiseEq<Scalar> => Some(value.0.to_string());
    Dim => Some(if field == "start" { format!("from {value}") } else { value.to_string() });
    usize => match (field, value) {
        ("step", 1) | ("window", 0) => None,
        ("index", _) => Some(value.to_string()),
        _ => Some(format!("{field} {value}")),
    };
    AxisList => Some(match value[..] {
        [axis] => format!("axis {axis}"),
        _ => format!("axes {value:?}"),
    });
    Distribution => Some(match value {
        Distribution::Bernoulli(p) => format!("Bernoulli {}", p.0),
        _ => format!("{value:?}"),
    });
    Window => {
        let Window { size, stride, dilation, pad_before: pad } = value;
        Some(format!("size {size:?}, stride {stride:?}, dilation {dilation:?}, padding {pad:?}"))
    };
    BitwiseEq<Arc<Body>> => {
        let (length, order) = (value.length, if value.reverse { ", reverse" } else { "" });
        Some(match value.kind {
            LoopKind::Scan => format!("{length} steps{order}"),
            LoopKind::While if value.is_unbounded() => "while".into(),
            LoopKind::While => format!("while, at most {length} steps"),
            LoopKind::Counted if length == Dim::ONE => "branch".into(),
            LoopKind::Counted => format!("counted, at most {length} steps{order}"),
        })
    };
}

impl<S: fmt::Display> fmt::Display for Node<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<_> = self
            .operands
            .iter()
            .map(|id| format!("%{id}"))
            .chain(format_attributes(&self.op))
            .collect();
        write!(f, "{}({}): {}{}", self.op.name(), parts.join(", "), self.dtype, self.shape)
    }
}

impl<S: fmt::Display> fmt::Display for IrGraph<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (id, node) in self.nodes.iter().enumerate() {
            writeln!(f, "%{id} = {node}")?;
            if let Op::Scan(body) = &node.op {
                body.graph.to_string().lines().try_for_each(|line| writeln!(f, "    {line}"))?;
            }
        }
        self.assignments.iter().try_for_each(|(name, id)| writeln!(f, "{name:?} <- %{id}"))?;
        let outputs: Vec<_> = self.outputs.iter().map(|id| format!("%{id}")).collect();
        write!(f, "return {}", outputs.join(", "))
    }
}
