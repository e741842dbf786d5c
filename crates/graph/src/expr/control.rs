//! Data-dependent control flow: while loops and conditionals.

use tensor_core::DType::{Bool, I64};

use super::scan::{LoopControl, ScanBuilder};
use crate::error::ensure;
use crate::ir::Body;
use crate::{Dim, Expr, Graph, Result, Scan, shape};

/// A loop that repeats while a condition is true. See [`Graph::while_loop`].
#[derive(Clone, Debug)]
#[must_use]
pub struct WhileLoop<'g>(Scan<'g>);

impl Graph {
    /// Starts a loop with the initial state `carries` that repeats while a condition is true.
    ///
    /// Forward mode ([`jvp`](Self::jvp)) supports any while loop. Reverse mode requires an
    /// [iteration limit](WhileLoop::at_most).
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// // Heron's square root, and its derivative.
    /// let g = Graph::new();
    /// let a = g.scalar(F64, 9.0).variable();
    /// let root = g.while_loop([a]).at_most(50).run(
    ///     |x| (x[0].square() - a).abs().greater(1e-12),
    ///     |x| Ok([0.5 * (x[0] + a / x[0])]),
    /// )?[0];
    /// assert!((root.value()?.item::<f64>()? - 3.0).abs() < 1e-12);
    /// assert!((root.grad(a)?.value()?.item::<f64>()? - 1.0 / 6.0).abs() < 1e-9);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    pub fn while_loop<'g>(&'g self, carries: impl AsRef<[Expr<'g>]>) -> WhileLoop<'g> {
        WhileLoop(self.scan(carries).length(Body::UNBOUNDED))
    }

    /// Returns the results of `on_true` if `condition` is true, and otherwise those of `on_false`.
    ///
    /// Both branches are traced, but only one runs. Unlike with [`select`](Expr::select), the
    /// branch that is not taken cannot fail or produce a NaN, in derivatives either.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// let g = Graph::new();
    /// let x = g.scalar(F64, 0.0).variable();
    /// let sinc = g.cond(x.equal(0.0), || Ok([x.full_like(1.0)]), || Ok([x.sin() / x]))?[0];
    /// assert_eq!(sinc.grad(x)?.value()?.item::<f64>()?, 0.0);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// If `condition` is not a single bool, the branches' results differ in number or type, a
    /// branch fails or assigns to a parameter, or an expression is poisoned.
    #[track_caller]
    pub fn cond<'g, Y: AsRef<[Expr<'g>]>, N: AsRef<[Expr<'g>]>>(
        &'g self,
        condition: Expr<'g>,
        on_true: impl FnOnce() -> Result<Y>,
        on_false: impl FnOnce() -> Result<N>,
    ) -> Result<Vec<Expr<'g>>> {
        let caller_scope = self.current_scope();
        self.try_define("cond", || {
            // Each branch is a loop of zero or one iterations that overwrites the results if it
            // runs.
            let branch = |is_taken: Expr<'g>| {
                self.scan([])
                    .length(1)
                    .with_control(LoopControl::Counted(is_taken.cast(I64)))
                    .begin_body()
            };
            let condition = to_scalar_condition(condition)?;

            let mut first = branch(condition)?;
            let true_values = self.invoke_callback(&caller_scope, on_true)?;
            // A value that a branch partially updates becomes its carry, and is updated in place.
            let mut updated_values = Vec::new();
            for &result in true_values.as_ref() {
                let updated =
                    first.find_outer_value_being_updated(result).filter(|value| !value.is(result));
                match updated {
                    Some(value) => first.add_carry_replacing_capture(value, value),
                    None => _ = first.add_carry(self.zeros(result.dtype()?, result.shape()?))?,
                }
                updated_values.push(updated);
            }
            let (true_results, _) = first.finish(true_values.as_ref(), &[])?;

            let mut second = branch(!condition)?;
            let results = self.invoke_callback(&caller_scope, on_false)?;
            let (true_types, false_types) =
                (format_value_types(&true_results)?, format_value_types(results.as_ref())?);
            ensure!(
                true_types == false_types,
                "both branches must return the same types, got [{true_types}] and [{false_types}]"
            );
            for (index, &result) in results.as_ref().iter().enumerate() {
                match second.find_outer_value_being_updated(result) {
                    Some(value) if updated_values[index].is_some_and(|x| x.is(value)) => {
                        second.add_carry_replacing_capture(true_results[index], value)
                    }
                    Some(value) if true_values.as_ref()[index].is(value) => {
                        second.add_carry_replacing_capture(value, value)
                    }
                    _ => _ = second.add_carry(true_results[index])?,
                }
            }
            Ok(second.finish(results.as_ref(), &[])?.0)
        })
    }
}

impl<'g> WhileLoop<'g> {
    /// Sets the iteration limit. A run fails if the condition is still true after `max_iterations`.
    ///
    /// Gradients and random sampling require a limit, and use memory proportional to it.
    #[doc(alias = "max_iterations")]
    pub fn at_most(self, max_iterations: impl Into<Dim>) -> Self {
        Self(self.0.length(max_iterations))
    }

    /// Builds the loop, and returns the final carries.
    ///
    /// `condition` maps the carries to a single bool, and is tested before each iteration. `step`
    /// returns the next carries. Both may use any expression of the graph. Nodes created in `step`
    /// run only if the loop iterates.
    ///
    /// # Errors
    /// If `condition` does not return a single bool; if `step` fails, changes the type of a carry,
    /// assigns to a parameter, or samples random numbers without an iteration limit; or if an
    /// expression is poisoned.
    #[track_caller]
    pub fn run<C: AsRef<[Expr<'g>]>>(
        self,
        mut condition: impl FnMut(&[Expr<'g>]) -> Expr<'g>,
        step: impl FnOnce(&[Expr<'g>]) -> Result<C>,
    ) -> Result<Vec<Expr<'g>>> {
        let (g, caller_scope) = (self.0.graph, self.0.graph.current_scope());
        g.try_define("while_loop", || {
            let mut build_condition = |x: &[_]| {
                to_scalar_condition(g.invoke_callback(&caller_scope, || Ok(condition(x)))?)
            };
            let initial_condition = build_condition(&self.0.carries)?;
            let builder = self.0.begin_while(initial_condition)?;
            let next = g.invoke_callback(&caller_scope, || step(builder.carry_arguments()))?;
            let (before, after) = (
                format_value_types(builder.carry_arguments())?,
                format_value_types(next.as_ref())?,
            );
            ensure!(
                before == after,
                "`step` must return the carry types [{before}], got [{after}]"
            );
            let should_continue = build_condition(next.as_ref())?;
            Ok(builder.finish(should_continue, next.as_ref(), &[])?.0)
        })
    }
}

impl<'g> Scan<'g> {
    /// Starts tracing the body of a while loop, with `condition` as the initial condition.
    pub(crate) fn begin_while(mut self, condition: Expr<'g>) -> Result<WhileBuilder<'g>> {
        self.carries.splice(0..0, [condition, self.graph.scalar(I64, 0)]);
        self.with_control(LoopControl::While).begin_body().map(WhileBuilder)
    }
}

/// A while loop whose body is being traced. Its condition and [counter](Body::COUNTER_CARRY)
/// precede the caller's carries.
pub(crate) struct WhileBuilder<'g>(ScanBuilder<'g>);

impl<'g> WhileBuilder<'g> {
    pub(crate) fn carry_arguments(&self) -> &[Expr<'g>] {
        &self.0.carry_arguments[Body::COUNTER_CARRY + 1..]
    }

    pub(crate) fn row_arguments(&self) -> &[Expr<'g>] {
        &self.0.row_arguments
    }

    /// Returns the final carries and the stacked results.
    pub(crate) fn finish(
        self,
        should_continue: Expr<'g>,
        next: &[Expr<'g>],
        results: &[Expr<'g>],
    ) -> Result<(Vec<Expr<'g>>, Vec<Expr<'g>>)> {
        let next =
            [&[should_continue, self.0.carry_arguments[Body::COUNTER_CARRY] + 1], next].concat();
        let (mut finals, stacked) = self.0.finish(&next, results)?;
        Ok((finals.split_off(Body::COUNTER_CARRY + 1), stacked))
    }
}

/// Checks that `condition` is a single bool, and reshapes it to rank 0.
fn to_scalar_condition(condition: Expr<'_>) -> Result<Expr<'_>> {
    let ty = condition.ty()?;
    let is_single = ty.dtype == Bool && ty.shape.count() == Dim::ONE;
    ensure!(is_single, "`condition` must be a single bool, got {ty}");
    Ok(condition.reshape(shape![]))
}

pub(crate) fn format_value_types(values: &[Expr<'_>]) -> Result<String> {
    let types = values.iter().map(|x| Ok(x.ty()?.to_string())).collect::<Result<Vec<_>>>()?;
    Ok(types.join(", "))
}
