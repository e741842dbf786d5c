//! Formats a plan's launches as human-readable text.

use std::fmt;

use super::{LaunchKind, Schedule};
use crate::backend::gpu::GpuPlan;
use crate::backend::gpu::kernel::{
    AllocatedPlan, Instruction, Kernel, LibraryCall, select_generated_kernel,
};
use crate::backend::gpu::kernels::count_view_bytes;
use crate::plan::PlanSummary;

impl<C: LibraryCall, F: fmt::Display> GpuPlan<C, F> {
    /// Writes the launches and their totals. The names are the backend's terms for a loop that is not
    /// unrolled, and for work that it enqueues together.
    pub(crate) fn write_summary(
        &self,
        f: &mut fmt::Formatter<'_>,
        [loop_name, batch_name]: [&str; 2],
    ) -> fmt::Result {
        let Self { schedule, allocated, .. } = self;
        schedule.write_launches(f, allocated, loop_name, "")?;
        let outside =
            schedule.launches.iter().filter(|launch| !launch.kind.is_capturable()).count();
        write!(
            f,
            "{} launches, which move {} bytes; ",
            schedule.launch_count(allocated),
            count_plan_traffic_bytes(allocated)
        )?;
        let kernels =
            allocated.instructions.iter().filter_map(|x| select_generated_kernel(allocated, x));
        match kernels.map(|kernel| kernel.traffic_bytes_per_cached_token).sum() {
            0_usize => {}
            bytes => write!(f, "{bytes} more for each token in the KV cache; ")?,
        }
        match outside {
            0 => writeln!(f, "all in one {batch_name}"),
            _ => writeln!(f, "host synchronizations: {outside}"),
        }
    }
}

impl<F: fmt::Display> Schedule<F> {
    fn write_launches<C: LibraryCall>(
        &self,
        f: &mut fmt::Formatter<'_>,
        allocated: &AllocatedPlan<C>,
        loop_name: &str,
        indent: &str,
    ) -> fmt::Result {
        let lines = allocated.format_instructions();
        for (number, launch) in self.launches.iter().enumerate() {
            let description = match &launch.kind {
                LaunchKind::Kernel(function) => function.to_string(),
                LaunchKind::Native(native) => native.name.into(),
                LaunchKind::Loop { in_graph: true, .. } => match launch.as_loop(allocated).step {
                    None => "unrolled loop".into(),
                    Some(_) => loop_name.into(),
                },
                LaunchKind::Loop { in_graph: false, .. } => "host-controlled loop".into(),
                LaunchKind::Host => "on the host".into(),
                LaunchKind::Download => "download of the outputs".into(),
            };
            let bytes = launch.instructions.iter().map(|&index| {
                count_instruction_traffic_bytes(allocated, &allocated.instructions[index])
            });
            let bytes = bytes.fold(0, usize::saturating_add);
            writeln!(
                f,
                "{indent}{number}. {description}, {bytes} bytes, after {:?}",
                launch.dependencies
            )?;
            for &index in &launch.instructions {
                writeln!(f, "{indent}    {}", lines[index].heading)?;
            }
            if let LaunchKind::Loop { body, .. } = &launch.kind {
                body.write_launches(
                    f,
                    &launch.as_loop(allocated).body,
                    loop_name,
                    &format!("{indent}    "),
                )?;
            }
        }
        Ok(())
    }
}

fn count_plan_traffic_bytes<C: LibraryCall>(allocated: &AllocatedPlan<C>) -> usize {
    allocated
        .instructions
        .iter()
        .map(|instruction| count_instruction_traffic_bytes(allocated, instruction))
        .fold(0, usize::saturating_add)
}

/// Returns the bytes that `instruction` reads and writes, counting each element once.
fn count_instruction_traffic_bytes<C: LibraryCall>(
    allocated: &AllocatedPlan<C>,
    instruction: &Instruction<C>,
) -> usize {
    let operand_bytes = instruction.operands.iter().map(|view| count_view_bytes(view, usize::MAX));
    match &instruction.kernel {
        Kernel::Loop(loop_kernel) => count_plan_traffic_bytes(&loop_kernel.body)
            .saturating_mul(loop_kernel.control.trip_count),
        Kernel::Native(call) => call.count_traffic_bytes(&operand_bytes.collect::<Vec<_>>()),
        _ if let Some(kernel) = select_generated_kernel(allocated, instruction) => {
            kernel.traffic_bytes
        }
        _ => operand_bytes.fold(0, usize::saturating_add),
    }
}
