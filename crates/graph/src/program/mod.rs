//! Programs: selected outputs of a graph, ready to run.

mod builder;
mod cache;
mod debug;
mod eager;
mod gradient_check;
mod inspect;
mod lru_cache;
mod plan;
mod profile;
mod queue;
mod resize;
mod runner;
mod signature;
mod stages;
mod tensor_ext;

use std::fmt;
use std::sync::Arc;

use tensor_core::Shape;

pub use builder::ProgramBuilder;
use cache::PlanCache;
use debug::DebugOptions;
pub use debug::Traced;
pub use gradient_check::GradientCheck;
pub use inspect::petgraph_0_8;
use plan::PlanKey;
pub use plan::{Memory, Plan};
pub use profile::Profile;
pub use queue::Queue;
#[cfg(feature = "pretrained")]
pub(crate) use queue::SuspendedQueue;
pub use runner::Runner;
pub use signature::NO_INPUTS;
use signature::Signature;
use stages::Stages;
pub use tensor_ext::TensorFormulas;

use crate::error::ensure;
use crate::ir::{IrGraph, Type};
use crate::transform::specialize_dims;
use crate::{Device, Error, Param, Params, Result};

/// Outputs and assignments that are extracted from a graph, and independent of it.
///
/// A program is cheap to clone, and threads may share it: each creates its own [`Runner`].
///
/// ```
/// use tensor_graph::prelude::*;
///
/// let g = Graph::new();
/// let x = g.input("x", F64, shape!["n"]);
/// let y = (x * x).sum(..);
/// let program = g.program([y, y.grad(x)?]).compile()?;
///
/// let x = Tensor::from_vec(vec![1.0, 2.0], [2])?;
/// let out = program.runner().run(&Params::new(), [("x", &x)])?;
/// assert_eq!(out[1].to_vec::<f64>()?, [2.0, 4.0]);
/// # Ok::<(), tensor_graph::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Program(pub(crate) Arc<ProgramInner>);

#[derive(Debug)]
pub(crate) struct ProgramInner {
    pub(crate) ir_graph: IrGraph,
    pub(crate) signature: Signature,
    /// If false, runs go through [`Program::run_interpreter`].
    pub(crate) optimize: bool,
    device: Device,
    pub(crate) fast_convolutions: bool,
    pub(crate) arena_budget: Option<usize>,
    debugging: DebugOptions,
    plans: PlanCache,
    /// The subprograms that run instead, if the program has data-dependent dimensions.
    stages: Option<Stages>,
}

impl Program {
    /// Creates a runner, which executes the program and owns its working memory.
    pub fn runner(&self) -> Runner {
        Runner::new(self.clone())
    }

    /// Returns the device that runs the program. That of an unoptimized program is the CPU.
    pub fn device(&self) -> Device {
        if self.0.optimize { self.0.device } else { Device::CPU }
    }

    /// Returns the same program for another [device](ProgramBuilder::device), as after loading it.
    ///
    /// # Errors
    /// If the Cargo feature for `device` is disabled.
    pub fn on(&self, device: Device) -> Result<Self> {
        let ProgramInner { ir_graph, signature, optimize, arena_budget, .. } = &*self.0;
        let device = device.check_supported()?;
        if !optimize {
            return Ok(self.clone());
        }
        Ok(Self(Arc::new(ProgramInner {
            ir_graph: ir_graph.clone(),
            signature: signature.clone(),
            optimize: true,
            device,
            fast_convolutions: self.0.fast_convolutions,
            arena_budget: *arena_budget,
            debugging: DebugOptions::default(),
            plans: PlanCache::default(),
            stages: self.0.stages.as_ref().map(|stages| stages.with_device(device)).transpose()?,
        })))
    }

    /// Compiles the plan of a step, given a value for each symbolic dimension. The plan has the
    /// instructions and memory requirements, and is cached for runs with the same values. It
    /// assumes that no parameter is quantized or file-backed; see [`plan_for`](Self::plan_for).
    ///
    /// # Errors
    /// If a dimension has no value, an op rejects `dim_values`, the budget cannot be met, or the
    /// program has [data-dependent dimensions](crate::Expr::to_dim), and so no single plan.
    pub fn plan(&self, dim_values: &[(&str, usize)]) -> Result<Plan> {
        self.compile_plan(dim_values, PlanKey::default())
    }

    /// Like [`plan`](Self::plan), for the quantized and file-backed parameters that `params` has.
    ///
    /// # Errors
    /// As for `plan`, and if `params` does not match the program.
    pub fn plan_for(&self, params: &Params, dim_values: &[(&str, usize)]) -> Result<Plan> {
        let (mut slots, mut plan_key) = (Vec::new(), PlanKey::default());
        self.0.signature.resolve_param_slots(params, true, &mut slots)?;
        plan_key.record_encodings(params, &slots);
        self.compile_plan(dim_values, plan_key)
    }

    fn compile_plan(&self, dim_values: &[(&str, usize)], plan_key: PlanKey) -> Result<Plan> {
        ensure!(
            self.0.stages.is_none(),
            "a program with data-dependent dimensions can only be planned during a run"
        );
        let value_of = |name| {
            let given = dim_values.iter().find(|(given, _)| *given == name).map(|&(_, len)| len);
            given.ok_or_else(|| {
                Error::Invalid(format!("dimension `{name}` needs a value in `dim_values`"))
            })
        };
        let dim_values = self.0.signature.dim_names().map(value_of).collect::<Result<Vec<_>>>()?;
        self.0.plans.get_or_compile(self, &PlanKey { dim_values, ..plan_key }, true)
    }

    /// Returns the name and type of each required input.
    pub fn inputs(&self) -> impl Iterator<Item = (&str, &Type)> {
        let needed = self.0.signature.inputs.iter().filter(|input| input.needed);
        needed.map(|input| (&*input.name, &input.ty))
    }

    /// Returns all inputs that a run accepts, required or not.
    #[doc(hidden)]
    pub fn declared_inputs(&self) -> impl Iterator<Item = (&str, &Type)> {
        self.0.signature.inputs.iter().map(|input| (&*input.name, &input.ty))
    }

    /// Returns the parameters that the program reads or assigns to.
    pub fn parameters(&self) -> impl Iterator<Item = &Param> {
        self.0.signature.parameters.iter().map(|(param, _)| param)
    }

    /// Returns the type of each output.
    pub fn outputs(&self) -> impl Iterator<Item = Type> {
        let IrGraph { nodes, outputs, .. } = &self.0.ir_graph;
        outputs[..outputs.len() - self.0.debugging.watchers.len()].iter().map(|&id| nodes[id].ty())
    }

    /// Returns the index of a [named](crate::Expr::named) output in a run's results:
    /// `results[program.output_position("loss")?]`. A stored program keeps these names.
    ///
    /// # Errors
    /// If no output has the name.
    #[doc(alias = "output_index")]
    pub fn output_position(&self, name: &str) -> Result<usize> {
        let found = self
            .named_outputs()
            .find(|(output_name, _)| *output_name == name)
            .map(|(_, position)| position);
        found.ok_or_else(|| {
            let known: Vec<_> =
                self.named_outputs().map(|(output_name, _)| format!("`{output_name}`")).collect();
            Error::Invalid(format!(
                "no output is named `{name}`; the names are [{}]",
                known.join(", ")
            ))
        })
    }

    /// Returns the name and index of each named output.
    pub fn named_outputs(&self) -> impl Iterator<Item = (&str, usize)> {
        self.0.signature.outputs.iter().map(|(name, position)| (&**name, *position))
    }

    /// Returns the unoptimized IR graph, with symbolic dimensions.
    #[doc(hidden)]
    pub fn ir_graph(&self) -> &IrGraph {
        &self.0.ir_graph
    }

    /// Specializes the IR for `dim_values`. Assignments are kept only if `is_step`.
    pub(crate) fn specialize_unoptimized(
        &self,
        dim_values: &[usize],
        is_step: bool,
    ) -> Result<IrGraph<Shape>> {
        let named: Vec<_> = self.0.signature.dim_names().zip(dim_values.iter().copied()).collect();
        specialize_dims(&self.0.ir_graph, &named, is_step)
    }
}

/// Lists the unoptimized nodes, one per line.
impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ir_graph().fmt(f)
    }
}
