//! Dumps and verifies the result of each compiler pass.

use std::fmt::{self, Display};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs, process};

use tensor_core::Shape;

use super::lower::IoLayouts;
use crate::ir::{IrGraph, verify_graph};
use crate::plan::{AllocatedPlan, Kernel, UnallocatedPlan, verify_addresses, verify_instructions};
use crate::{Dims, Error, Result};

static DUMP_DIRECTORY: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| env::var_os("TENSOR_DUMP").filter(|path| !path.is_empty()).map(PathBuf::from));
static DUMP_COUNT: AtomicUsize = AtomicUsize::new(0);

/// The result of a pass.
pub(super) trait Stage: Display {
    /// Checks the invariants that later passes and the executor rely on.
    fn verify(&self) -> Result<()>;
}

/// Dumps `result` if `TENSOR_DUMP` is set and, in debug builds, verifies it.
pub(super) fn dump_and_verify_stage(pass_name: &str, result: &impl Stage) -> Result<()> {
    dump_stage(pass_name, result)?;
    if !cfg!(debug_assertions) {
        return Ok(());
    }
    result.verify().map_err(|error| {
        Error::Invalid(format!("internal compiler error after pass `{pass_name}`: {error}"))
    })
}

/// Writes `result` to a new file in the directory that `TENSOR_DUMP` names, if it is set.
pub(super) fn dump_stage(pass_name: &str, result: &dyn Display) -> Result<()> {
    let Some(directory) = &*DUMP_DIRECTORY else { return Ok(()) };
    let index = DUMP_COUNT.fetch_add(1, Ordering::Relaxed);
    let path = directory.join(format!("{}-{index:05}-{pass_name}.txt", process::id()));
    fs::create_dir_all(directory).and_then(|()| fs::write(&path, format!("{result}\n"))).map_err(
        |error| Error::Invalid(format!("TENSOR_DUMP: cannot write {}: {error}", path.display())),
    )
}

impl<S: Display> Stage for IrGraph<S>
where
    for<'a> &'a S: Into<Dims>,
{
    fn verify(&self) -> Result<()> {
        verify_graph(self)
    }
}

impl<K: Kernel> Stage for AllocatedPlan<K> {
    fn verify(&self) -> Result<()> {
        verify_addresses(self)
    }
}

/// An unallocated plan, and the graph that it was lowered from.
pub(super) struct PlanStage<'a, K> {
    plan: &'a UnallocatedPlan<K>,
    graph: &'a IrGraph<Shape>,
    io_layouts: Option<&'a IoLayouts<'a>>,
}

impl<'a, K> PlanStage<'a, K> {
    pub(super) fn new(plan: &'a UnallocatedPlan<K>, graph: &'a IrGraph<Shape>) -> Self {
        Self { plan, graph, io_layouts: None }
    }

    /// Also checks the bounds of inputs, arguments and outputs, which may be strided.
    pub(super) fn with_io_layouts(self, io_layouts: &'a IoLayouts<'a>) -> Self {
        Self { io_layouts: Some(io_layouts), ..self }
    }
}

impl<K: Kernel> Display for PlanStage<'_, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = self.plan.format_instructions(&self.graph.nodes);
        lines.iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}

impl<K: Kernel> Stage for PlanStage<'_, K> {
    fn verify(&self) -> Result<()> {
        match self.io_layouts {
            Some(layouts) => verify_instructions(self.plan, Some(&|x| layouts.find_layout(x))),
            None => verify_instructions(self.plan, None),
        }
    }
}
