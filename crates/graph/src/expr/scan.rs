//! Loops with carried state.

use std::sync::Arc;

use super::closure::Tracer;
use crate::error::{bail, ensure};
use crate::ir::{BitwiseEq, Body, LoopKind, Op};
use crate::{Dim, Expr, Graph, Result};

/// A loop that carries state over the rows of sequences. See [`Graph::scan`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Scan<'g> {
    pub(super) graph: &'g Graph,
    pub(super) carries: Vec<Expr<'g>>,
    pub(crate) sequences: Vec<Expr<'g>>,
    length: Option<Dim>,
    reverse: bool,
    control: LoopControl<'g>,
}

/// The [`LoopKind`] of a loop under construction, with the trip count of a counted loop.
#[derive(Clone, Copy, Debug)]
pub(crate) enum LoopControl<'g> {
    Scan,
    While,
    Counted(Expr<'g>),
}

impl Graph {
    /// Starts a loop with the initial state `carries`. Its trip count may be symbolic, and it can
    /// be differentiated to any order.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// let g = Graph::new();
    /// let xs = g.input("xs", F32, shape!["time", 3]);
    /// let (last, averages) = g.scan([g.zeros(F32, [3])]).over([xs]).run(|state, row| {
    ///     let average = 0.9 * state[0] + 0.1 * row[0];
    ///     ([average], [average])
    /// })?;
    /// assert_eq!(last[0].shape()?, shape![3]);
    /// assert_eq!(averages[0].shape()?, shape!["time", 3]);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    pub fn scan<'g>(&'g self, carries: impl AsRef<[Expr<'g>]>) -> Scan<'g> {
        let carries = carries.as_ref().into();
        let (sequences, control) = (Vec::new(), LoopControl::Scan);
        Scan { graph: self, carries, sequences, length: None, reverse: false, control }
    }

    /// Starts a loop with the same trip count, direction and control as `body` has on `operands`.
    pub(crate) fn create_scan_like_body<'g>(
        &'g self,
        body: &Body,
        carries: &[Expr<'g>],
        sequences: Vec<Expr<'g>>,
        operands: &[Expr<'g>],
    ) -> Scan<'g> {
        let control = match body.kind {
            LoopKind::Scan => LoopControl::Scan,
            LoopKind::While => LoopControl::While,
            LoopKind::Counted => LoopControl::Counted(operands[operands.len() - 1]),
        };
        self.scan(carries)
            .over(sequences)
            .length(body.length)
            .reverse(body.reverse)
            .with_control(control)
    }

    /// Adds a scan node for `body` and `operands`, and returns all its outputs.
    ///
    /// # Errors
    /// If `body` does not match the types of `operands`.
    pub(crate) fn add_scan<'g>(
        &'g self,
        body: Arc<Body>,
        operands: &[Expr<'g>],
    ) -> Result<Vec<Expr<'g>>> {
        let scan = self.add_op(Op::Scan(BitwiseEq(body.clone())), operands, None)?;
        let has_complex_output =
            body.graph.roots().any(|root| body.graph.nodes[root].dtype.is_complex());
        if has_complex_output || operands.iter().any(|x| x.is_complex()) {
            return self.decompose_complex_scan(&body, operands);
        }
        scan.read_results()
    }
}

impl<'g> Scan<'g> {
    /// Sets the sequences. Each iteration receives one row (slice of axis 0) of each.
    pub fn over(self, sequences: impl AsRef<[Expr<'g>]>) -> Self {
        Self { sequences: sequences.as_ref().into(), ..self }
    }

    /// Sets the trip count, which is required if there are no sequences.
    pub fn length(self, length: impl Into<Dim>) -> Self {
        Self { length: Some(length.into()), ..self }
    }

    /// Sets whether to iterate from the last row to the first. Results stay in row order.
    pub fn reverse(self, reverse: bool) -> Self {
        Self { reverse, ..self }
    }

    /// Builds the loop. `step` is traced once with the carries and the rows, and returns the next
    /// carries and the iteration's results. It may use any expression of the graph. Random nodes
    /// created in it are resampled in each iteration.
    ///
    /// Returns the final carries, and each result stacked along a new axis 0.
    ///
    /// # Errors
    /// If the sequences differ in length, `step` changes the type of a carry, or an expression is
    /// poisoned.
    #[track_caller]
    pub fn run<C: AsRef<[Expr<'g>]>, R: AsRef<[Expr<'g>]>>(
        self,
        step: impl FnOnce(&[Expr<'g>], &[Expr<'g>]) -> (C, R),
    ) -> Result<(Vec<Expr<'g>>, Vec<Expr<'g>>)> {
        self.try_run(|carries, rows| Ok(step(carries, rows)))
    }

    /// Builds the loop like [`run`](Self::run), for a fallible `step`.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// // Ten steps of gradient descent.
    /// let g = Graph::new();
    /// let (last, _) = g.scan([g.ones(F64, [2])]).length(10).try_run(|x, _| {
    ///     let gradient = x[0].square().sum(..).grad(x[0])?;
    ///     Ok(([x[0] - 0.25 * gradient], []))
    /// })?;
    /// assert_eq!(last[0].value()?.to_vec::<f64>()?, [1.0 / 1024.0; 2]);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`run`](Self::run), or if `step` fails.
    #[track_caller]
    pub fn try_run<C: AsRef<[Expr<'g>]>, R: AsRef<[Expr<'g>]>>(
        self,
        step: impl FnOnce(&[Expr<'g>], &[Expr<'g>]) -> Result<(C, R)>,
    ) -> Result<(Vec<Expr<'g>>, Vec<Expr<'g>>)> {
        let (g, caller_scope) = (self.graph, self.graph.current_scope());
        g.try_define("scan", || {
            let builder = self.begin_body()?;
            let (next, results) = g.invoke_callback(&caller_scope, || {
                step(&builder.carry_arguments, &builder.row_arguments)
            })?;
            builder.finish(next.as_ref(), results.as_ref())
        })
    }

    pub(crate) fn with_control(self, control: LoopControl<'g>) -> Self {
        Self { control, ..self }
    }

    /// Starts tracing the body, and creates its placeholders.
    pub(crate) fn begin_body(self) -> Result<ScanBuilder<'g>> {
        let tracer = match self.control {
            LoopControl::Scan => Tracer::new(self.graph),
            LoopControl::While | LoopControl::Counted(_) => {
                Tracer::new_without_hoisting(self.graph)
            }
        };
        let carried =
            self.carries.iter().map(|x| tracer.add_placeholder(x.ty()?)).collect::<Result<_>>()?;
        let rows =
            self.sequences.iter().map(|&x| tracer.add_row_placeholder(x)).collect::<Result<_>>()?;
        let Some(length) = self.length.or(self.sequences.first().map(|x| x.dim(0))) else {
            bail!("the trip count is unknown; pass a sequence to `over`, or set `length`");
        };
        ensure!(
            !length.is_undefined() && !length.is_negative(),
            "`length` must be non-negative, got {length}"
        );
        Ok(ScanBuilder {
            scan: self,
            length,
            tracer,
            carry_arguments: carried,
            row_arguments: rows,
        })
    }
}

/// A loop whose body is being traced.
pub(crate) struct ScanBuilder<'g> {
    scan: Scan<'g>,
    length: Dim,
    tracer: Tracer<'g>,
    pub(crate) carry_arguments: Vec<Expr<'g>>,
    pub(crate) row_arguments: Vec<Expr<'g>>,
}

impl<'g> ScanBuilder<'g> {
    /// Adds a carry, and returns its placeholder.
    pub(crate) fn add_carry(&mut self, initial: Expr<'g>) -> Result<Expr<'g>> {
        let carried = self.tracer.add_placeholder(initial.ty()?)?;
        self.scan.carries.push(initial);
        self.carry_arguments.push(carried);
        Ok(carried)
    }

    /// Returns the value from outside the body that `next` is a partial update of, or is equal to,
    /// unless a carry already represents it.
    pub(crate) fn find_outer_value_being_updated(&self, next: Expr<'g>) -> Option<Expr<'g>> {
        let is_unused = |value: &Expr<'g>| !self.carry_arguments.iter().any(|x| x.is(*value));
        self.tracer.find_outer_value_being_updated(next).filter(is_unused)
    }

    /// Adds a carry from which the body reads `value`, which it would otherwise capture. The carry
    /// must equal `value` whenever the body runs.
    pub(crate) fn add_carry_replacing_capture(&mut self, initial: Expr<'g>, value: Expr<'g>) {
        self.scan.carries.push(initial);
        self.carry_arguments.push(value);
    }

    /// Returns the final carries and the stacked results.
    pub(crate) fn finish(
        self,
        next: &[Expr<'g>],
        results: &[Expr<'g>],
    ) -> Result<(Vec<Expr<'g>>, Vec<Expr<'g>>)> {
        let Self { scan, length, tracer, carry_arguments: carried, row_arguments: rows } = self;
        let Scan { graph: g, carries, mut sequences, reverse, control, .. } = scan;
        let count = carries.len();
        ensure!(next.len() == count, "`step` must return {count} carries, got {}", next.len());
        let (kind, counts) = match control {
            LoopControl::Scan => (LoopKind::Scan, None),
            LoopControl::While => (LoopKind::While, None),
            LoopControl::Counted(count) => (LoopKind::Counted, Some(count)),
        };
        let is_bounded = kind != LoopKind::While || length != Body::UNBOUNDED.into();

        // Each iteration's incoming carries are stacked too, as residuals for the backward pass.
        let residuals = carried.iter().filter(|&&x| is_bounded && !results.iter().any(|y| y.is(x)));
        let outputs: Vec<_> = next.iter().chain(results).chain(residuals).copied().collect();
        let closure = tracer.finish(&[&carried[..], &rows].concat(), &outputs)?;
        ensure!(
            is_bounded || closure.random_nodes.is_empty(),
            "random sampling in a while loop requires an iteration limit; set `at_most`"
        );
        // Random values are sampled for all iterations at once, and passed in as sequences.
        sequences.extend(closure.batch_random_nodes(length)?);
        let operands = [&carries[..], &sequences, &closure.captured, counts.as_slice()].concat();
        let step = closure.ir_graph;
        let body = Body {
            graph: step,
            carry_count: count,
            sequence_count: sequences.len(),
            length,
            reverse,
            kind,
        };

        let mut finals = g.add_scan(Arc::new(body), &operands)?;
        let mut stacked = finals.split_off(count);
        stacked.truncate(results.len());
        for (stacked, result) in stacked.iter_mut().zip(results).filter(|_| kind == LoopKind::Scan)
        {
            if let Some(index) = rows.iter().position(|row| row.is(*result)) {
                *stacked = sequences[index];
            }
        }
        Ok((finals, stacked))
    }
}
