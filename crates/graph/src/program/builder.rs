//! Selects a program's outputs and compile options.

use std::sync::Arc;

use tensor_core::Tensor;
use tensor_ops::kernel::check_environment;

use super::{DebugOptions, Program, ProgramInner, Signature, Stages, Traced};
use crate::error::ensure;
use crate::{Device, Expr, Graph, Result, Update};

/// The outputs and options of a [`Program`]. See [`Graph::program`].
#[derive(Debug)]
#[must_use]
pub struct ProgramBuilder<'g> {
    graph: &'g Graph,
    outputs: Vec<Expr<'g>>,
    watched: Vec<Expr<'g>>,
    update: Update<'g>,
    optimize: bool,
    device: Option<Device>,
    fast_convolutions: bool,
    arena_budget: Option<usize>,
    debugging: DebugOptions,
}

impl Graph {
    /// Starts a program that returns the values of `outputs`, which may be any nodes.
    pub fn program<'g>(&'g self, outputs: impl AsRef<[Expr<'g>]>) -> ProgramBuilder<'g> {
        ProgramBuilder {
            graph: self,
            outputs: outputs.as_ref().into(),
            watched: Vec::new(),
            update: Update::new(),
            optimize: true,
            device: None,
            fast_convolutions: true,
            arena_budget: None,
            debugging: DebugOptions::default(),
        }
    }
}

impl<'g> ProgramBuilder<'g> {
    /// Adds assignments, which each [`step`](crate::Runner::step) applies.
    pub fn with(self, update: Update<'g>) -> Self {
        Self { update: self.update.and(update), ..self }
    }

    /// Selects the device. The default is the device named by the environment variable
    /// `TENSOR_DEVICE`, or else the CPU.
    ///
    /// Inputs and outputs are host tensors or [`DeviceTensor`](crate::DeviceTensor)s. Parameters are
    /// uploaded to a GPU when a run needs them, and downloaded when the host reads them. An
    /// unoptimized program runs on the CPU.
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Sets whether to fuse ops and plan memory (default: true). If false, the reference
    /// interpreter runs one primitive at a time.
    pub fn optimize(self, optimize: bool) -> Self {
        Self { optimize, ..self }
    }

    /// Sets whether 3 x 3 convolutions may use Winograd's algorithm (default: true). It needs less
    /// than half the multiplications, but its rounding error scales with the largest pixel of a
    /// window times the largest tap of a filter. An unoptimized program never uses it.
    #[doc(alias = "winograd")]
    pub fn fast_convolutions(self, fast_convolutions: bool) -> Self {
        Self { fast_convolutions, ..self }
    }

    /// Limits each runner's arena to `bytes`, by recomputing values in the backward pass. Results
    /// are bit-identical, and a step does at most one extra forward pass.
    ///
    /// A loop that exceeds the budget stores only the carries of every `k`th iteration. It is then
    /// compiled as shorter loops, in which a running sum over a batch may round differently. A
    /// while loop needs two extra forward passes.
    ///
    /// If no plan meets the budget, [`Program::plan`] and runs fail with
    /// [`Error::Budget`](crate::Error::Budget), which holds the minimum feasible budget.
    #[doc(alias = "checkpoint", alias = "remat")]
    pub fn arena_budget(self, bytes: usize) -> Self {
        Self { arena_budget: Some(bytes), ..self }
    }

    /// Makes a run fail at the first node that produces a NaN or an infinity, and report that node.
    /// Non-finite constants, such as a mask's, are allowed. This disables optimization.
    #[doc(alias = "detect_anomaly", alias = "debug_nans")]
    pub fn stop_at_non_finite(mut self) -> Self {
        self.debugging.stop_at_non_finite = true;
        self
    }

    /// Calls `watcher` with the value of `expr` on each run. This disables optimization.
    pub fn watch(
        mut self,
        expr: Expr<'g>,
        watcher: impl Fn(&Tensor) + Send + Sync + 'static,
    ) -> Self {
        self.watched.push(expr);
        self.debugging.watchers.push(Arc::new(watcher));
        self
    }

    /// Calls `tracer` after each primitive of each run. This disables optimization.
    pub fn trace(mut self, tracer: impl Fn(&Traced<'_>) + Send + Sync + 'static) -> Self {
        self.debugging.tracer = Some(Arc::new(tracer));
        self
    }

    /// Creates the program. A plan is compiled for each set of dimension values on its first use.
    ///
    /// # Errors
    /// If an expression is poisoned, an assignment is invalid, no input determines a symbolic
    /// dimension, an unoptimized program has a budget, the device's Cargo feature is disabled, or
    /// an environment variable is invalid.
    #[doc(alias = "jit")]
    pub fn compile(self) -> Result<Program> {
        check_environment()?;
        let device = self.device.map_or_else(Device::from_environment, Ok)?.check_supported()?;
        let Self { graph, outputs, watched, update, optimize, arena_budget, debugging, .. } = self;
        let named = graph.collect_names_with_indices(&outputs);
        let assignments = update.resolve_assignments(&outputs)?;
        let ir_graph = graph.export(&[outputs, watched].concat(), &assignments)?;
        let mut signature = Signature::new(graph, &ir_graph)?;
        signature.outputs = named;
        let optimize = optimize && !debugging.is_enabled();
        ensure!(
            optimize || arena_budget.is_none(),
            "`arena_budget` requires an optimized program; `optimize(false)`, `watch`, `trace` \
             and `stop_at_non_finite` disable optimization"
        );
        let stages =
            Stages::split_into_stages(&ir_graph, &signature, |graph, outputs, update, is_last| {
                let (watched, device, debugging) =
                    (Vec::new(), Some(device), debugging.for_stage(is_last));
                ProgramBuilder {
                    graph,
                    outputs,
                    watched,
                    update,
                    optimize,
                    device,
                    fast_convolutions: self.fast_convolutions,
                    arena_budget,
                    debugging,
                }
                .compile()
            })?;
        Ok(Program(Arc::new(ProgramInner {
            stages,
            ir_graph,
            signature,
            optimize,
            device,
            fast_convolutions: self.fast_convolutions,
            arena_budget,
            debugging,
            plans: Default::default(),
        })))
    }
}
