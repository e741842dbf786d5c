//! The elements of a shape tensor, each of which is static or data-dependent.

use tensor_core::DType::I64;
use tensor_graph::ir::{BinaryOp, Family, Node, Op};
use tensor_graph::{Dim, Expr, Graph, Result, Type, shape};

use super::const_eval::ConstEvaluator;
use super::context::require_some;

/// The maximum number of ops through which an element is traced. Each may triple the work.
const MAX_TRACE_DEPTH: usize = 6;

/// The maximum length of a shape, or of a list of bounds or pads.
const MAX_SHAPE_ELEMENTS: i64 = 1024;

#[derive(Clone, Copy)]
pub(super) enum ShapeElement<'g> {
    /// Depends only on constants and shapes.
    Static(Dim),
    /// An i64 scalar that is known only at run time.
    Dynamic(Expr<'g>),
}

impl<'g> ShapeElement<'g> {
    /// Converts a single-element tensor, rounding towards zero.
    pub(super) fn from_scalar(x: Expr<'g>, evaluator: &ConstEvaluator<'_>) -> Result<Self> {
        let x = x.reshape(shape![]).cast(I64);
        _ = x.id()?;
        evaluator
            .evaluate_with_params(x)
            .map_or(Ok(Self::Dynamic(x)), |value| Ok(Self::Static(value.to_dims()?[0])))
    }

    /// Converts each element of `x`.
    pub(super) fn from_tensor(x: Expr<'g>, evaluator: &ConstEvaluator<'_>) -> Result<Vec<Self>> {
        if let Some(value) = evaluator.evaluate_with_params(x) {
            return Ok(value.to_dims()?.into_iter().map(Self::Static).collect());
        }
        let count = x.shape()?.count().fixed().filter(|&count| count <= MAX_SHAPE_ELEMENTS);
        let count = require_some(
            count,
            format_args!("at most {MAX_SHAPE_ELEMENTS} integers of static shape, got {}", x.ty()?),
        )?;
        (0..count)
            .map(|index| Self::from_scalar(extract_element(x, index, MAX_TRACE_DEPTH)?, evaluator))
            .collect()
    }

    pub(super) fn as_static(self) -> Option<Dim> {
        if let Self::Static(len) = self { Some(len) } else { None }
    }

    pub(super) fn as_constant(self) -> Option<i64> {
        self.as_static()?.fixed()
    }

    pub(super) fn to_expr(self, g: &'g Graph) -> Expr<'g> {
        match self {
            Self::Static(len) => g.scalar(I64, len),
            Self::Dynamic(x) => x,
        }
    }

    /// Converts to a dim. A negative dynamic value fails at run time.
    pub(super) fn to_dim(self) -> Result<Dim> {
        match self {
            Self::Static(len) => Ok(len),
            Self::Dynamic(x) => x.to_dim(),
        }
    }

    /// Converts to a difference of dims, which may be negative.
    pub(super) fn to_signed_dim(self) -> Result<Dim> {
        match self {
            Self::Static(len) => Ok(len),
            Self::Dynamic(x) => Ok(x.maximum(0).to_dim()? - (-x).maximum(0).to_dim()?),
        }
    }
}

/// Returns the element of `x` at a row-major `index`, with as few dependencies as possible. Static
/// elements of a partly dynamic shape thus stay static, and a value in two shapes is one dim.
fn extract_element(x: Expr<'_>, mut index: i64, depth: usize) -> Result<Expr<'_>> {
    let (Node { op, dtype, shape, .. }, operands) = (x.to_node()?, x.operands());
    let count = |x: Expr<'_>| x.shape().ok()?.count().fixed();
    if depth > 0 && operands.iter().all(|&x| count(x).is_some()) {
        match op {
            Op::Reshape => return extract_element(operands[0], index, depth),
            Op::Broadcast if count(operands[0]) == Some(1) => {
                return extract_element(operands[0], 0, depth - 1);
            }
            Op::Concat { axis: 0 } => {
                for part in operands {
                    match count(part).unwrap_or(0) {
                        len if index < len => return extract_element(part, index, depth - 1),
                        len => index -= len,
                    }
                }
            }
            _ if op.family() == Family::Elementwise && !dtype.is_float() && !shape.is_empty() => {
                let elements = operands.iter().map(|&x| extract_element(x, index, depth - 1));
                let elements = elements.collect::<Result<Vec<_>>>()?;
                return x.graph().add_node(op, &elements, Type::new(dtype, shape![]));
            }
            _ => {}
        }
    }
    Ok(x.flatten(0).index(0, index))
}

/// Returns `end - start` if it is provably data-independent, as for `2 * i` and `2 * (i + 1)`.
pub(super) fn compute_static_difference(
    start: Expr<'_>,
    end: Expr<'_>,
    evaluator: &ConstEvaluator<'_>,
) -> Option<Dim> {
    let difference = to_polynomial(end, evaluator, MAX_TRACE_DEPTH)?
        - to_polynomial(start, evaluator, MAX_TRACE_DEPTH)?;
    difference
        .names()
        .iter()
        .all(|name| !name.starts_with(OPAQUE_SYMBOL_PREFIX))
        .then_some(difference)
}

/// The prefix of the symbol that represents an opaque node in [`to_polynomial`].
const OPAQUE_SYMBOL_PREFIX: char = '\0';

/// Converts an integer scalar to a polynomial over the nodes that are not add, sub or mul.
fn to_polynomial(x: Expr<'_>, evaluator: &ConstEvaluator<'_>, depth: usize) -> Option<Dim> {
    if let Some(value) = evaluator.evaluate_with_params(x) {
        return value.to_dims().ok()?.pop();
    }
    let match_binary = |op| {
        let operands: [_; 2] = x.match_op(&Op::Binary(op)).filter(|_| depth > 0)?;
        to_polynomial(operands[0], evaluator, depth - 1).zip(to_polynomial(
            operands[1],
            evaluator,
            depth - 1,
        ))
    };
    (match_binary(BinaryOp::Add).map(|(a, b)| a + b))
        .or_else(|| match_binary(BinaryOp::Sub).map(|(a, b)| a - b))
        .or_else(|| match_binary(BinaryOp::Mul).map(|(a, b)| a * b))
        .or_else(|| Some(Dim::from(&*format!("{OPAQUE_SYMBOL_PREFIX}{}", x.id().ok()?))))
}
