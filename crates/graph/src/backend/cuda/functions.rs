//! The `__global__` functions of a plan.

use std::fmt;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::AllocatedPlan;
use super::render::{PRELUDE, RenderedBody, format_parameters};
use crate::backend::gpu::kernel::select_generated_kernel;
use crate::backend::gpu::kernels::Grid;
use crate::backend::gpu::schedule::KernelPart;

/// The name of the function in each module.
pub(crate) const FUNCTION_NAME: &str = "kernel";

/// A function and its launch size. Its arguments are the status, the random key, the operands of its
/// instructions, and `sizes`.
#[derive(Clone, Debug)]
pub(crate) struct Function {
    pub(crate) id: usize,
    /// Identifies the function across plans, in their printed form.
    pub(crate) source_hash: u32,
    pub(crate) grid: Grid,
    pub(crate) sizes: Vec<i64>,
}

impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kernel of {} blocks, code {:08x}", self.grid.blocks, self.source_hash)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Functions {
    /// The id of each function, keyed by its source, so identical layers share one.
    ids: FxHashMap<String, usize>,
}

impl Functions {
    /// Adds a function that horizontally fuses `parts`.
    pub(super) fn add_function(
        &mut self,
        allocated: &AllocatedPlan,
        parts: Vec<KernelPart>,
    ) -> Function {
        let (mut grid, mut sizes) = (Grid { blocks: 0, block_size: 0 }, Vec::new());
        let (mut code, mut operand_count, mut shared_bytes) = (String::new(), 0, 1);
        let mut parts = parts.into_iter().peekable();
        while let Some(KernelPart { instruction, is_guarded, check }) = parts.next() {
            let instruction = &allocated.instructions[instruction];
            let kernel = select_generated_kernel(allocated, instruction);
            let kernel = kernel.expect("only generated kernels can be horizontally fused");
            let body = RenderedBody {
                body: &kernel.body,
                first_operand: operand_count,
                first_argument: sizes.len(),
                check,
            };
            let guard = if is_guarded { "if (status->failed_check) return;\n" } else { "" };
            let branch =
                format!("{{\n{guard}const u32 block = blockIdx.x - {};\n{body}}}", grid.blocks);
            grid = Grid { blocks: grid.blocks + kernel.grid.blocks, ..kernel.grid };
            code += &match parts.peek() {
                Some(_) => format!("if (blockIdx.x < {}) {branch} else ", grid.blocks),
                None => branch,
            };
            sizes.extend(&kernel.arguments);
            operand_count += instruction.operands.len();
            shared_bytes = shared_bytes.max(kernel.body.shared_bytes);
        }
        let parameters = format_parameters(operand_count, sizes.len());
        let source = format!(
            "extern \"C\" __global__ void __launch_bounds__({}) \
             {FUNCTION_NAME}(Status* status, const u32* key{parameters}) {{\n\
             __shared__ __align__(32) char shared[{shared_bytes}];\nwait_for_predecessors();\n{code}\n}}\n",
            grid.block_size
        );
        let (source_hash, next) = (FxBuildHasher.hash_one(&source) as u32, self.ids.len());
        Function { id: *self.ids.entry(source).or_insert(next), source_hash, grid, sizes }
    }

    /// Returns the source of each function's module, in id order. With one function each, modules
    /// compile in parallel, and other plans find them in the cache.
    pub(crate) fn generate_modules(&self) -> Vec<String> {
        let mut sources: Vec<_> = self.ids.iter().collect();
        sources.sort_unstable_by_key(|&(_, &id)| id);
        sources.into_iter().map(|(source, _)| format!("{PRELUDE}{source}")).collect()
    }
}
