//! Loops and branches whose values are [trees](ExprTree), which a closure can destructure.

use super::tree::{check_same_structure, replace_leaves};
use crate::error::{bail, ensure};
use crate::{Dim, Expr, ExprTree, Graph, Result, Scan, WhileLoop, shape};

const CARRY_NAMES: [&str; 2] = ["the initial carry", "the next one"];

/// A scan with a carry of type `C` and rows of type `X`. See [`Graph::scan_typed`].
#[derive(Clone, Debug)]
#[must_use]
pub struct TypedScan<'g, C, X = ()> {
    scan: Scan<'g>,
    carry: C,
    sequences: X,
}

/// A while loop with a carry of type `C`. See [`Graph::while_loop_typed`].
#[derive(Clone, Debug)]
#[must_use]
pub struct TypedWhileLoop<'g, C> {
    while_loop: WhileLoop<'g>,
    carry: C,
}

impl Graph {
    /// Starts a [`scan`](Self::scan) whose carry, rows and results keep their Rust types: an
    /// expression, a tuple, an array, or any other [`ExprTree`]. Use `()` for none.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// let g = Graph::new();
    /// let (zero, forces) = (g.scalar(F64, 0.0), g.ones(F64, [3]));
    /// let ((_, velocity), positions) =
    ///     g.scan_typed((zero, zero)).over(forces).run(|(position, velocity), force| {
    ///         Ok(((position + velocity, velocity + force), position))
    ///     })?;
    /// assert_eq!(velocity.value()?.item::<f64>()?, 3.0);
    /// assert_eq!(positions.value()?.to_vec::<f64>()?, [0.0, 0.0, 1.0]);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    pub fn scan_typed<'g, C: ExprTree<'g>>(&'g self, carry: C) -> TypedScan<'g, C> {
        TypedScan { scan: self.scan(carry.to_leaves()), carry, sequences: () }
    }

    /// Starts a [`while_loop`](Self::while_loop) whose carry keeps its Rust type.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// // Euclid's algorithm.
    /// let g = Graph::new();
    /// let start = [g.scalar(I64, 84), g.scalar(I64, 60)];
    /// let [divisor, _] = g.while_loop_typed(start).run(|[_, b]| b.greater(0), |[a, b]| Ok([b, a % b]))?;
    /// assert_eq!(divisor.value()?.item::<i64>()?, 12);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    pub fn while_loop_typed<'g, C: ExprTree<'g>>(&'g self, carry: C) -> TypedWhileLoop<'g, C> {
        TypedWhileLoop { while_loop: self.while_loop(carry.to_leaves()), carry }
    }

    /// Branches like [`cond`](Self::cond), and returns the branches' own Rust type.
    ///
    /// # Errors
    /// As for [`cond`](Self::cond).
    #[track_caller]
    pub fn cond_typed<'g, T: ExprTree<'g>>(
        &'g self,
        condition: Expr<'g>,
        on_true: impl FnOnce() -> Result<T>,
        on_false: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let (mut template, mut other) = (None, None);
        let leaves = self.cond(
            condition,
            || Ok(template.insert(on_true()?).to_leaves()),
            || Ok(other.insert(on_false()?).to_leaves()),
        )?;
        if let Some((template, other)) = template.as_ref().zip(other.as_ref()) {
            self.try_define("cond", || {
                check_same_structure([template, other], ["`on_true`", "`on_false`"])
            })?;
        }
        replace_traced_leaves(template, &leaves)
    }

    /// Returns the results of `branch(index)`. All `branch_count` branches are traced, but only one
    /// runs, as in [`cond`](Self::cond). An `index` outside `0..branch_count` fails the run.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// let g = Graph::new();
    /// let (x, functions) = (g.scalar(F64, 9.0), [Expr::log, Expr::sqrt, Expr::square]);
    /// let y = g.switch(g.scalar(I64, 1), functions.len(), |i| Ok(functions[i](x)))?;
    /// assert_eq!(y.value()?.item::<f64>()?, 3.0);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// If `index` is not a single integer, `branch_count` is 0, or as for [`cond`](Self::cond).
    #[track_caller]
    pub fn switch<'g, T: ExprTree<'g>>(
        &'g self,
        index: Expr<'g>,
        branch_count: usize,
        branch: impl Fn(usize) -> Result<T>,
    ) -> Result<T> {
        let caller_scope = self.current_scope();
        self.try_define("switch", || {
            let ty = index.ty()?;
            let is_single_integer = ty.dtype.is_integer() && ty.shape.count() == Dim::ONE;
            ensure!(is_single_integer, "`index` must be a single integer, got {ty}");
            ensure!(branch_count > 0, "`branch_count` must be at least 1, got 0");
            let index = index.reshape(shape![]).check_index_bounds(branch_count.into());
            // A single branch is duplicated, so that its results depend on the bounds check.
            self.select_branch(index, 0..branch_count.max(2), &|index| {
                self.with_scope(caller_scope.clone(), || branch(index.min(branch_count - 1)))
            })
        })
    }

    /// Builds a binary search for `index` in the non-empty `range`.
    fn select_branch<'g, T: ExprTree<'g>>(
        &'g self,
        index: Expr<'g>,
        range: std::ops::Range<usize>,
        branch: &dyn Fn(usize) -> Result<T>,
    ) -> Result<T> {
        if range.len() == 1 {
            return branch(range.start);
        }
        let middle = range.start.midpoint(range.end);
        self.cond_typed(
            index.less(middle),
            || self.select_branch(index, range.start..middle, branch),
            || self.select_branch(index, middle..range.end, branch),
        )
    }
}

impl<'g, C: ExprTree<'g>, X: ExprTree<'g>> TypedScan<'g, C, X> {
    /// Sets the sequences. Each iteration receives one row (slice of axis 0) of each.
    pub fn over<Y: ExprTree<'g>>(self, sequences: Y) -> TypedScan<'g, C, Y> {
        TypedScan { scan: self.scan.over(sequences.to_leaves()), carry: self.carry, sequences }
    }

    /// Sets the trip count, which is required if there are no sequences.
    pub fn length(self, length: impl Into<Dim>) -> Self {
        Self { scan: self.scan.length(length), ..self }
    }

    /// Sets whether to iterate from the last row to the first. Results stay in row order.
    pub fn reverse(self, reverse: bool) -> Self {
        Self { scan: self.scan.reverse(reverse), ..self }
    }

    /// Builds the loop like [`Scan::try_run`], and returns the final carry and the stacked results.
    ///
    /// # Errors
    /// As for [`Scan::try_run`].
    #[track_caller]
    pub fn run<R: ExprTree<'g>>(self, step: impl FnOnce(C, X) -> Result<(C, R)>) -> Result<(C, R)> {
        let (Self { scan, carry, sequences }, mut template) = (self, None);
        let (finals, stacked) = scan.try_run(|carries, rows| {
            let (next, results) =
                step(replace_leaves(&carry, carries), replace_leaves(&sequences, rows))?;
            check_same_structure([&carry, &next], CARRY_NAMES)?;
            Ok((next.to_leaves(), template.insert(results).to_leaves()))
        })?;
        Ok((replace_leaves(&carry, &finals), replace_traced_leaves(template, &stacked)?))
    }
}

impl<'g, C: ExprTree<'g>> TypedWhileLoop<'g, C> {
    /// Sets the iteration limit, as [`WhileLoop::at_most`] does.
    #[doc(alias = "max_iterations")]
    pub fn at_most(self, max_iterations: impl Into<Dim>) -> Self {
        Self { while_loop: self.while_loop.at_most(max_iterations), ..self }
    }

    /// Builds the loop like [`WhileLoop::run`], and returns the final carry.
    ///
    /// # Errors
    /// As for [`WhileLoop::run`].
    #[track_caller]
    pub fn run(
        self,
        mut condition: impl FnMut(C) -> Expr<'g>,
        step: impl FnOnce(C) -> Result<C>,
    ) -> Result<C> {
        let Self { while_loop, carry } = self;
        let finals = while_loop.run(
            |carries| condition(replace_leaves(&carry, carries)),
            |carries| {
                let next = step(replace_leaves(&carry, carries))?;
                check_same_structure([&carry, &next], CARRY_NAMES)?;
                Ok(next.to_leaves())
            },
        )?;
        Ok(replace_leaves(&carry, &finals))
    }
}

/// Replaces the leaves of the tree that a traced closure returned.
fn replace_traced_leaves<'g, T: ExprTree<'g>>(tree: Option<T>, leaves: &[Expr<'g>]) -> Result<T> {
    let Some(tree) = tree else { bail!("the closure was not traced") };
    Ok(replace_leaves(&tree, leaves))
}
