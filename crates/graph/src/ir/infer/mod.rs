//! Type inference: validates the operands of each primitive and computes its result type.
//!
//! A check that depends on a symbolic dimension passes here, and is repeated after specialization.

#[deny(clippy::wildcard_enum_match_arm)]
mod dtype;
mod results;
mod scan;
#[deny(clippy::wildcard_enum_match_arm)]
mod shape;

use std::ops::Index;

use smallvec::SmallVec;

use super::{Node, NodeId, Op, Type};
use crate::error::{bail, ensure};
use crate::{Dims, Error, Result};

/// Validates the `operands`, which index `nodes`, and returns the result type. `declared` supplies
/// what they do not determine.
pub(crate) fn infer_node_type(
    op: &Op,
    operands: &[NodeId],
    nodes: &(impl Index<NodeId, Output = Node> + ?Sized),
    declared: Option<&Type>,
) -> Result<Type> {
    let operands: SmallVec<&Node, 5> = operands.iter().map(|&id| &nodes[id]).collect();
    let (&Op::Output(index), [producer]) = (op, &operands[..]) else {
        return infer_type(op, &operands, declared);
    };
    let ty = match &producer.op {
        // A loop may have thousands of results.
        Op::Scan(body) if let Some(ty) = body.output_type(index) => Some(ty),
        _ => producer.infer_result_types(nodes)?.into_iter().nth(index),
    };
    let context = InferenceContext { op, operands: &operands, declared };
    let ty = ty.filter(|ty| declared.is_none_or(|declared| declared == ty));
    let ty = ty.ok_or_else(|| context.create_type_mismatch_error())?;
    validate_shape(&ty.shape).map(|()| ty)
}

/// Like [`infer_node_type`], for any `op` except `Output`, whose operand does not have its type.
pub(crate) fn infer_type(op: &Op, operands: &[&Node], declared: Option<&Type>) -> Result<Type> {
    if let Some(producer) = operands.iter().find(|x| x.op.has_multiple_results()) {
        bail!(
            "invalid operand of {}: `{}` has multiple results, expected one of its `output` nodes",
            op.name(),
            producer.op.name()
        );
    }
    let context = InferenceContext { op, operands, declared };
    let ty = Type { dtype: context.infer_dtype()?, shape: context.infer_shape()? };
    context.require_condition(declared.is_none_or(|declared| *declared == ty))?;
    if declared.is_some() || !matches!(op, Op::Unary(_) | Op::Binary(_)) {
        validate_shape(&ty.shape)?;
    }
    Ok(ty)
}

/// The primitive whose type is being inferred, with its operands.
struct InferenceContext<'a> {
    op: &'a Op,
    operands: &'a [&'a Node],
    declared: Option<&'a Type>,
}

impl<'a> InferenceContext<'a> {
    /// Builds a generic error that lists the operand types and the declared result type.
    #[cold]
    fn create_type_mismatch_error(&self) -> Error {
        let types: Vec<_> = self.operands.iter().map(|x| x.ty().to_string()).collect();
        let result = self.declared.map(|ty| format!(" with result type {ty}")).unwrap_or_default();
        Error::Invalid(format!(
            "{} does not accept operands [{}]{result}",
            self.op.name(),
            types.join(", ")
        ))
    }

    fn require_condition(&self, condition: bool) -> Result<()> {
        if condition { Ok(()) } else { Err(self.create_type_mismatch_error()) }
    }

    /// Returns the declared result type, for an op whose operands do not determine it.
    fn require_declared_type(&self) -> Result<&'a Type> {
        self.declared.ok_or_else(|| self.create_type_mismatch_error())
    }

    /// Returns the type of the first result of attention, its gradient or a custom op.
    fn infer_first_result_type(&self) -> Result<Type> {
        let types: Vec<_> = self.operands.iter().map(|x| x.ty()).collect();
        let results = match self.op {
            Op::Custom(op) => op.result_types(&types).map_err(|e| e.with_op_name(op.name()))?,
            op => op.infer_result_types(&types)?,
        };
        results.into_iter().next().ok_or_else(|| self.create_type_mismatch_error())
    }
}

pub(crate) fn validate_shape(shape: &Dims) -> Result<()> {
    // Empty axes count as 1, because strides are products of the other sizes.
    let mut count = Some(1_i64);
    for dim in shape.iter() {
        ensure!(
            !dim.is_undefined(),
            "shape {shape} has an undefined dimension: a size overflows or divides by zero"
        );
        ensure!(
            !dim.is_negative(),
            "shape {shape} has a negative dimension, expected sizes of at least 0"
        );
        count = count.and_then(|count| count.checked_mul(dim.fixed().unwrap_or(1).max(1)));
    }
    ensure!(
        count.is_some_and(|count| count < 1 << 59),
        "shape {shape} has too many elements; the limit is 2^59 - 1"
    );
    Ok(())
}
