//! The values that names in an ONNX graph refer to.

use tensor_graph::{Expr, Result};

/// Sequences and optionals exist only at import time. A non-empty optional is represented by its
/// element.
#[derive(Clone, Debug)]
pub(super) enum OnnxValue<'g> {
    Tensor(Expr<'g>),
    Sequence(Vec<Expr<'g>>),
    /// An omitted input, or an empty optional.
    Absent,
}

impl<'g> OnnxValue<'g> {
    pub(super) fn require_tensor(&self) -> Result<Expr<'g>> {
        match self {
            Self::Tensor(x) => Ok(*x),
            Self::Sequence(_) => bail!("an output of `body` must be a tensor, got a sequence"),
            Self::Absent => bail!("an output of `body` must be a tensor, got an empty optional"),
        }
    }

    /// Returns all the tensors in the value.
    pub(super) fn as_tensors(&self) -> &[Expr<'g>] {
        match self {
            Self::Tensor(x) => std::slice::from_ref(x),
            Self::Sequence(items) => items,
            Self::Absent => &[],
        }
    }
}

pub(super) fn wrap_tensors_as_values<'g>(tensors: &[Expr<'g>]) -> Vec<OnnxValue<'g>> {
    tensors.iter().copied().map(OnnxValue::Tensor).collect()
}

pub(super) fn require_tensors<'g>(values: &[OnnxValue<'g>]) -> Result<Vec<Expr<'g>>> {
    let mut tensors = Vec::with_capacity(values.len());
    for (index, value) in values.iter().enumerate() {
        let actual = match value {
            OnnxValue::Tensor(x) => {
                tensors.push(*x);
                continue;
            }
            OnnxValue::Sequence(_) => "a sequence",
            OnnxValue::Absent => "an empty optional",
        };
        bail!("expected a tensor, got {actual} at index {index} of {} values", values.len());
    }
    Ok(tensors)
}
