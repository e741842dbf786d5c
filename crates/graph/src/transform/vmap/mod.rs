//! `vmap`: vectorizes a function of one batch element over a whole batch.
//!
//! The function is traced once on placeholders. The nodes that depend on them are then rebuilt with
//! a leading batch axis. All other nodes are unchanged, and computed once.

mod batch;
mod loops;
mod matmul;
mod rules;

use tensor_core::DType::I64;

pub(crate) use batch::{Batcher, MappedValue};

use crate::error::{bail, ensure};
use crate::expr::{Closure, Tracer};
use crate::{Dim, Expr, Graph, Result};

/// A builder that maps a function over a batch axis. See [`Graph::vmap`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Vmap<'g> {
    graph: &'g Graph,
    batches: Vec<Expr<'g>>,
    axes: Option<Vec<isize>>,
    result_axes: Option<Vec<isize>>,
    length: Option<Dim>,
    block: Option<Dim>,
}

impl Graph {
    /// Starts mapping a function over the elements of `batches`. The results equal those of a loop
    /// over the elements, but each op processes the whole batch at once.
    ///
    /// The function may contain any op, loops, branches, derivatives and nested `vmap`s.
    /// Expressions that it captures are shared by all batch elements.
    ///
    /// ```
    /// use tensor_graph::prelude::*;
    ///
    /// // Per-sample gradients.
    /// let g = Graph::new();
    /// let w = g.input("w", F32, [3]);
    /// let (xs, ys) = (g.input("xs", F32, shape!["n", 3]), g.input("ys", F32, shape!["n"]));
    /// let each = g.vmap([xs, ys]).run(|item| (item[0].dot(w) - item[1]).square().grads([w]))?;
    /// assert_eq!(each[0].shape()?, shape!["n", 3]);
    /// # Ok::<(), tensor_graph::Error>(())
    /// ```
    pub fn vmap<'g>(&'g self, batches: impl AsRef<[Expr<'g>]>) -> Vmap<'g> {
        let batches = batches.as_ref().into();
        Vmap { graph: self, batches, axes: None, result_axes: None, length: None, block: None }
    }
}

impl<'g> Vmap<'g> {
    /// Sets the batch axis of each input. The default is 0.
    #[doc(alias = "in_axes", alias = "in_dims")]
    pub fn axes(self, axes: impl AsRef<[isize]>) -> Self {
        Self { axes: Some(axes.as_ref().into()), ..self }
    }

    /// Sets the batch axis of each result. The default is 0.
    #[doc(alias = "out_axes", alias = "out_dims")]
    pub fn result_axes(self, axes: impl AsRef<[isize]>) -> Self {
        Self { result_axes: Some(axes.as_ref().into()), ..self }
    }

    /// Sets the batch size. It is required if there are no inputs, as when only sampling.
    pub fn length(self, length: impl Into<Dim>) -> Self {
        Self { length: Some(length.into()), ..self }
    }

    /// Processes at most `block_size` elements at once, in a loop, to save memory. It does not
    /// change random samples.
    #[doc(alias = "chunk_size")]
    pub fn block(self, block_size: impl Into<Dim>) -> Self {
        Self { block: Some(block_size.into()), ..self }
    }

    /// Builds the batched results. `function` is traced once, with one element of each batch.
    /// Random nodes created in it are sampled independently for each element.
    ///
    /// # Errors
    /// If the batch sizes differ, the axes are invalid, the block size is below 1, `function` fails
    /// or assigns to a parameter, or an expression is poisoned.
    #[track_caller]
    pub fn run<R: AsRef<[Expr<'g>]>>(
        self,
        function: impl FnOnce(&[Expr<'g>]) -> Result<R>,
    ) -> Result<Vec<Expr<'g>>> {
        let (g, caller_scope) = (self.graph, self.graph.current_scope());
        g.try_define("vmap", || {
            let mut batches =
                move_batch_axes(self.batches, self.axes, "batches", |x, a| x.move_axis(a, 0))?;
            let tracer = Tracer::new(g);
            let items = batches
                .iter()
                .map(|&x| tracer.add_row_placeholder(x))
                .collect::<Result<Vec<_>>>()?;
            let Some(len) = self.length.or(batches.first().map(|x| x.dim(0))) else {
                bail!("the batch size is unknown; pass a batch, or set `length`");
            };
            ensure!(
                !len.is_undefined() && !len.is_negative(),
                "`length` must be non-negative, got {len}"
            );
            for (index, x) in batches.iter().enumerate() {
                ensure!(x.dim(0) == len, "batch {index} must have size {len}, got {}", x.dim(0));
            }

            let results = g.invoke_callback(&caller_scope, || function(&items))?;
            let closure = tracer.finish(&items, results.as_ref())?;
            batches.extend(closure.batch_random_nodes(len)?);
            let batch = Batcher { graph: g, batch_size: len };
            let results = match self.block {
                Some(max_block_size) if len.min(max_block_size) != len => {
                    batch.vectorize_in_blocks(max_block_size, &closure, &batches)?
                }
                _ => batch.vectorize_closure(&closure, &batches)?,
            };
            move_batch_axes(results, self.result_axes, "results", |x, axis| x.move_axis(0, axis))
        })
    }
}

/// Applies `movement` to each of `values` with its entry of `axes`, which defaults to 0.
fn move_batch_axes<'g>(
    values: Vec<Expr<'g>>,
    axes: Option<Vec<isize>>,
    role: &str,
    movement: impl Fn(Expr<'g>, isize) -> Expr<'g>,
) -> Result<Vec<Expr<'g>>> {
    let axes = axes.unwrap_or_else(|| vec![0; values.len()]);
    ensure!(
        axes.len() == values.len(),
        "got {} axes for {} {role}, expected one each",
        axes.len(),
        values.len()
    );
    let values = values.into_iter().zip(axes).map(|(x, axis)| movement(x, axis));
    values.map(|x| x.id().map(|_| x)).collect()
}

impl<'g> Batcher<'g> {
    fn vectorize_closure(
        self,
        closure: &Closure<'g>,
        batches: &[Expr<'g>],
    ) -> Result<Vec<Expr<'g>>> {
        let batched = batches.iter().map(|&x| MappedValue::batched(x));
        let arguments: Vec<_> =
            batched.chain(closure.captured.iter().map(|&x| MappedValue::unbatched(x))).collect();
        Ok(self
            .vectorize_graph(&closure.ir_graph, &arguments)?
            .into_iter()
            .map(|x| self.ensure_batched(x))
            .collect())
    }

    /// Scans over blocks of equal size. The last block is padded with copies of the last element,
    /// so the padding fails only if that element does.
    fn vectorize_in_blocks(
        self,
        max_block_size: Dim,
        closure: &Closure<'g>,
        batches: &[Expr<'g>],
    ) -> Result<Vec<Expr<'g>>> {
        let Self { graph: g, batch_size: len } = self;
        ensure!(
            !max_block_size.is_undefined() && !(max_block_size - 1).is_negative(),
            "`block` must be at least 1, got {max_block_size}"
        );
        let blocks = len.div_ceil(max_block_size);
        let size = len.div_ceil(blocks.max(1));
        let split = |x: &Expr<'g>| {
            let items = g.arange(I64, blocks * size).minimum(len - 1);
            let padded = if blocks * size == len { *x } else { x.take(0, items) };
            Ok(padded.reshape(x.shape()?.splice(0..1, &[blocks, size])))
        };
        let sequences = batches.iter().map(split).collect::<Result<Vec<_>>>()?;
        let builder = g.scan([]).over(sequences).length(blocks).begin_body()?;
        let results =
            Self { batch_size: size, ..self }.vectorize_closure(closure, &builder.row_arguments)?;
        let (_, stacked) = builder.finish(&[], &results)?;
        Ok(stacked.into_iter().map(|x| x.merge_axes(0).narrow(0, 0, len)).collect())
    }
}
