//! Nested collections of expressions, such as the carries of a typed loop.

use crate::error::ensure;
use crate::{Expr, Result};

/// An expression, or a tuple, array, `Vec` or `Option` of such trees: the analog of a JAX pytree.
/// [Typed loops](crate::Graph::scan_typed) and solvers take and return values of any such type.
///
/// Implement it to use a struct of your own:
///
/// ```
/// use tensor_graph::prelude::*;
///
/// #[derive(Clone)]
/// struct Particle<'g> {
///     position: Expr<'g>,
///     velocity: Expr<'g>,
/// }
///
/// impl<'g> ExprTree<'g> for Particle<'g> {
///     fn map_leaves(self, function: &mut dyn FnMut(Expr<'g>) -> Expr<'g>) -> Self {
///         Self { position: function(self.position), velocity: function(self.velocity) }
///     }
/// }
/// ```
#[doc(alias = "pytree")]
pub trait ExprTree<'g>: Clone {
    /// Replaces each expression with the result of `function`, always in the same order.
    #[must_use]
    fn map_leaves(self, function: &mut dyn FnMut(Expr<'g>) -> Expr<'g>) -> Self;

    /// Returns the expressions, in the order of [`map_leaves`](Self::map_leaves).
    fn to_leaves(&self) -> Vec<Expr<'g>> {
        let mut leaves = Vec::new();
        _ = self.clone().map_leaves(&mut |leaf| *leaves.push_mut(leaf));
        leaves
    }

    /// Appends the length of each `Vec` and `Option` in the tree, in preorder. Branches and loop
    /// iterations must agree on them. Override it if a struct has such fields.
    fn collect_lengths(&self, _lengths: &mut Vec<usize>) {}
}

/// Checks that the leaves of `actual` correspond to those of `expected`. `names` describe the two.
pub(crate) fn check_same_structure<'g, T: ExprTree<'g>>(
    [expected, actual]: [&T; 2],
    names: [&str; 2],
) -> Result<()> {
    let [expected, actual] = [expected, actual].map(|tree| {
        let mut lengths = Vec::new();
        tree.collect_lengths(&mut lengths);
        lengths
    });
    ensure!(
        expected == actual,
        "each `Vec` and `Option` must have the same length in {} and {}, got {expected:?} and {actual:?}",
        names[0],
        names[1]
    );
    Ok(())
}

fn collect_sequence_lengths<'g>(trees: &[impl ExprTree<'g>], lengths: &mut Vec<usize>) {
    lengths.push(trees.len());
    trees.iter().for_each(|tree| tree.collect_lengths(lengths));
}

/// Returns a tree with the structure of `template`, and one of `leaves` for each of its own.
pub(crate) fn replace_leaves<'g, T: ExprTree<'g>>(template: &T, leaves: &[Expr<'g>]) -> T {
    let mut leaves = leaves.iter().copied();
    template.clone().map_leaves(&mut |old| leaves.next().unwrap_or(old))
}

impl<'g> ExprTree<'g> for Expr<'g> {
    fn map_leaves(self, function: &mut dyn FnMut(Expr<'g>) -> Expr<'g>) -> Self {
        function(self)
    }
}

impl<'g> ExprTree<'g> for () {
    fn map_leaves(self, _: &mut dyn FnMut(Expr<'g>) -> Expr<'g>) -> Self {}
}

impl<'g, T: ExprTree<'g>, const N: usize> ExprTree<'g> for [T; N] {
    fn map_leaves(self, function: &mut dyn FnMut(Expr<'g>) -> Expr<'g>) -> Self {
        self.map(|tree| tree.map_leaves(function))
    }

    fn collect_lengths(&self, lengths: &mut Vec<usize>) {
        self.iter().for_each(|tree| tree.collect_lengths(lengths));
    }
}

impl<'g, T: ExprTree<'g>> ExprTree<'g> for Vec<T> {
    fn map_leaves(self, function: &mut dyn FnMut(Expr<'g>) -> Expr<'g>) -> Self {
        self.into_iter().map(|tree| tree.map_leaves(function)).collect()
    }

    fn collect_lengths(&self, lengths: &mut Vec<usize>) {
        collect_sequence_lengths(self, lengths);
    }
}

impl<'g, T: ExprTree<'g>> ExprTree<'g> for Option<T> {
    fn map_leaves(self, function: &mut dyn FnMut(Expr<'g>) -> Expr<'g>) -> Self {
        self.map(|tree| tree.map_leaves(function))
    }

    fn collect_lengths(&self, lengths: &mut Vec<usize>) {
        collect_sequence_lengths(self.as_slice(), lengths);
    }
}

/// Implements the trait for the tuple of all the type parameters, and for each shorter one.
macro_rules! impl_for_tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        #[expect(non_snake_case, reason = "each field is named after its type parameter")]
        impl<'g, $first: ExprTree<'g>, $($rest: ExprTree<'g>),*> ExprTree<'g> for ($first, $($rest),*) {
            fn map_leaves(self, function: &mut dyn FnMut(Expr<'g>) -> Expr<'g>) -> Self {
                let ($first, $($rest),*) = self;
                ($first.map_leaves(function), $($rest.map_leaves(function)),*)
            }

            fn collect_lengths(&self, lengths: &mut Vec<usize>) {
                let ($first, $($rest),*) = self;
                $first.collect_lengths(lengths);
                $($rest.collect_lengths(lengths);)*
            }
        }
        impl_for_tuples!($($rest)*);
    };
}
impl_for_tuples!(A B C D E F G H);
