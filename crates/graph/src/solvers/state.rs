//! Converts the leaves of a user's tree to and from the real values that solvers compute with.

use tensor_core::DType::{self, F32, F64};

use crate::error::{bail, ensure};
use crate::expr::{format_value_types, split_complex_values};
use crate::{Dim, Expr, Graph, Result};

/// A state with at most this many real elements is split into scalars. Under `vmap` each is then a
/// contiguous vector, and a whole step of a solver is elementwise.
const MAX_SPLIT_ELEMENTS: i64 = 8;

/// The types of a state's leaves.
pub(super) struct StateLayout<'g> {
    pub(super) graph: &'g Graph,
    /// The dtype of the real parts of every leaf.
    pub(super) dtype: DType,
    /// The number of real elements.
    pub(super) element_count: Dim,
    leaves: Vec<Expr<'g>>,
    /// The real leaves, and the real and imaginary parts of the complex ones.
    parts: Vec<Expr<'g>>,
}

impl<'g> StateLayout<'g> {
    /// `name` is the name of the state in errors.
    pub(super) fn new(leaves: Vec<Expr<'g>>, name: &str) -> Result<Self> {
        let Some(first) = leaves.first() else {
            bail!("{name} must contain an expression, got none")
        };
        let (graph, dtype, parts) =
            (first.graph, first.dtype()?.real(), split_complex_values(&leaves));
        let mut element_count = Dim::from(0);
        for part in &parts {
            ensure!(
                matches!(dtype, F32 | F64) && part.dtype()? == dtype,
                "{name} must be all f32 and c64, or all f64 and c128, got [{}]",
                format_value_types(&leaves)?
            );
            element_count = element_count + part.shape()?.count();
        }
        Ok(Self { graph, dtype, element_count, leaves, parts })
    }

    /// Checks that `leaves`, the result of the closure `name`, have the types of the state.
    pub(super) fn check_result_types(&self, leaves: &[Expr<'g>], name: &str) -> Result<()> {
        let (expected, actual) = (format_value_types(&self.leaves)?, format_value_types(leaves)?);
        ensure!(
            expected == actual,
            "{name} must return [{expected}], as the state is, got [{actual}]"
        );
        Ok(())
    }

    /// Concatenates all real elements of `leaves`.
    pub(super) fn pack_vector(&self, leaves: &[Expr<'g>]) -> Expr<'g> {
        concat_flattened(&split_complex_values(leaves))
    }

    /// Inverts [`Self::pack_vector`].
    pub(super) fn unpack_vector(&self, vector: Expr<'g>) -> Result<Vec<Expr<'g>>> {
        Ok(self.join_complex(split_vector_like(vector, &self.parts)?))
    }

    /// Splits `leaves` into real tensors, which are scalars if the state is small.
    pub(super) fn pack_components(&self, leaves: &[Expr<'g>]) -> Vec<Expr<'g>> {
        let split_elements = |part: Expr<'g>| {
            let elements = part.flatten(0);
            (0..elements.dim(0).fixed().unwrap_or(0)).map(move |index| elements.index(0, index))
        };
        let parts = split_complex_values(leaves);
        if self.is_split() { parts.into_iter().flat_map(split_elements).collect() } else { parts }
    }

    /// Inverts [`Self::pack_components`].
    pub(super) fn unpack_components(&self, mut components: &[Expr<'g>]) -> Result<Vec<Expr<'g>>> {
        if !self.is_split() {
            return Ok(self.join_complex(components.to_vec()));
        }
        let mut parts = Vec::new();
        for part in &self.parts {
            let shape = part.shape()?;
            let (elements, rest) = components.split_at(shape.count().as_concrete());
            parts.push(match elements {
                [] => part.zeros_like(),
                _ => self.graph.stack(elements, 0).reshape(shape),
            });
            components = rest;
        }
        Ok(self.join_complex(parts))
    }

    fn is_split(&self) -> bool {
        self.element_count.fixed().is_some_and(|count| (1..=MAX_SPLIT_ELEMENTS).contains(&count))
    }

    fn join_complex(&self, parts: Vec<Expr<'g>>) -> Vec<Expr<'g>> {
        let mut parts = parts.into_iter();
        let join = |leaf: &Expr<'g>| {
            let first = parts.next()?;
            if leaf.is_complex() { Some(first.complex(parts.next()?)) } else { Some(first) }
        };
        self.leaves.iter().filter_map(join).collect()
    }
}

/// Flattens and concatenates the non-empty list `values`.
pub(super) fn concat_flattened<'g>(values: &[Expr<'g>]) -> Expr<'g> {
    values[0].graph.concat(values.iter().map(|x| x.flatten(0)).collect::<Vec<_>>(), 0)
}

/// Inverts [`concat_flattened`] for values with the shapes of `templates`.
pub(super) fn split_vector_like<'g>(
    vector: Expr<'g>,
    templates: &[Expr<'g>],
) -> Result<Vec<Expr<'g>>> {
    let mut start = Dim::from(0);
    let take_next = |template: &Expr<'g>| {
        let shape = template.shape()?;
        let elements = vector.narrow(0, start, shape.count());
        start = start + shape.count();
        Ok(elements.reshape(shape))
    };
    templates.iter().map(take_next).collect()
}
