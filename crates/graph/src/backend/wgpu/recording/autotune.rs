//! Times the tile sizes of a large GEMM. They give bit-identical results.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::dispatch::{Dispatch, Dispatcher, Part};
use crate::Result;
use crate::backend::wgpu::executor::LoadedPlan;
use crate::backend::wgpu::gpu::{Gpu, lock};
use crate::backend::wgpu::shader::{ShaderSource, stores_to_operand};

/// Each candidate runs until it has taken this long, which hides the latency of a submission.
const MIN_MEASUREMENT_TIME: Duration = Duration::from_millis(2);

/// The index of the fastest candidate. The key is the first candidate's shader, and the bit length
/// of each of its sizes.
pub(in crate::backend::wgpu) type TuningCache =
    Mutex<FxHashMap<(Arc<ShaderSource>, Vec<u32>), usize>>;

/// Returns `part` with its kernel or with one of that kernel's alternatives.
pub(super) fn select_fastest_kernel<'a>(loaded: &LoadedPlan, part: Part<'a>) -> Result<Part<'a>> {
    if part.kernel.alternatives.is_empty() {
        return Ok(part);
    }
    let (gpu, candidates) =
        (&loaded.gpu, Vec::from_iter([part.kernel].into_iter().chain(&part.kernel.alternatives)));
    let mut dispatcher = Dispatcher::new(gpu, &loaded.shaders);
    dispatcher.add_kernels(vec![part.clone()])?;
    let sizes = part.kernel.arguments.iter().map(|size| size.leading_zeros());
    let key = (dispatcher.dispatches[0].shader.source.clone(), sizes.collect());
    if let Some(&index) = lock(&gpu.tuning).get(&key) {
        return Ok(Part { kernel: candidates[index], ..part });
    }

    // The inputs may be stale, which does not affect the time. The outputs may be parameters.
    let (mut dispatcher, mut trial) = (Dispatcher::new(gpu, &loaded.shaders), part.clone());
    trial.is_guarded = false;
    for (index, operand) in trial.operands.iter_mut().enumerate() {
        if stores_to_operand(&part.kernel.body, index) {
            let scratch = dispatcher.allocate_scratch(operand.extent.len())?;
            operand.address = scratch.start.add_offset(operand.extent.start.unsigned_abs());
        }
    }
    for &kernel in &candidates {
        dispatcher.add_kernels(vec![Part { kernel, ..trial.clone() }])?;
    }
    let dispatches = dispatcher.create_dispatches()?;
    let times = dispatches.iter().map(|dispatch| measure_dispatch(gpu, dispatch));
    let times = times.collect::<Result<Vec<_>>>()?;
    let fastest = (0..times.len()).min_by_key(|&index| times[index]).unwrap_or(0);
    lock(&gpu.tuning).insert(key, fastest);
    Ok(Part { kernel: candidates[fastest], ..part })
}

fn measure_dispatch(gpu: &Gpu, dispatch: &Dispatch) -> Result<Duration> {
    let time_repetitions = |count: u32| {
        let mut encoder = gpu.create_encoder();
        let mut pass = encoder.begin_compute_pass(&Default::default());
        (0..count).for_each(|_| dispatch.encode(&mut pass));
        drop(pass);
        let start = Instant::now();
        gpu.wait_for_submission(gpu.submit_commands(encoder)?).map(|()| start.elapsed())
    };
    // The first run initializes memory, and some drivers compile only then.
    time_repetitions(1)?;
    let mut count = 1;
    loop {
        let time = time_repetitions(count)?;
        if time >= MIN_MEASUREMENT_TIME {
            return Ok(time / count);
        }
        count *= 4;
    }
}
