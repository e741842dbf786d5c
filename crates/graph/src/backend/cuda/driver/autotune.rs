//! Selects the fastest of a library's algorithms by timing them, and caches the choice on disk.
//!
//! An algorithm is eligible only if it reproduces the results of the library's first choice bit for
//! bit on random operands. So timing noise and the cache's state never affect a program's results.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use tensor_core::DType;

use super::kernel_cache::KernelCache;
use super::support_kernels::SupportKernels;
use super::{Address, DeviceMemory, Gpu, Stream};
use crate::Result;
use crate::backend::cuda::native::LoadedCall;

/// A smaller problem takes about as long as its launch, with any algorithm.
const MIN_TUNED_MULTIPLY_ADDS: usize = 1 << 27;
pub(super) const MAX_CANDIDATES: usize = 6;
/// No further candidate is tried after this time, which bounds the duration of a cold start.
const TUNING_TIMEOUT: Duration = Duration::from_millis(60);
/// A short call is repeated for about this long, so that synchronization does not dominate its time.
const MEASUREMENT_TIME: Duration = Duration::from_micros(500);
const MAX_REPEAT_COUNT: u32 = 32;
/// A half-precision output hides most differences in summation order, so many are compared.
const MIN_COMPARED_ELEMENTS: usize = 1 << 20;
const MAX_TRIAL_COUNT: usize = 16;
/// The thread count of the kernels in `kernels/autotune.cu`.
const THREAD_COUNT: usize = 1 << 15;

pub(super) struct Problem {
    /// Identifies the call and the library's version.
    pub(super) description: String,
    pub(super) multiply_adds: usize,
    /// The dtype and the element count of each input, and then of the output.
    pub(super) operands: Vec<(DType, usize)>,
    /// The workspace is the last operand of a launch.
    pub(super) workspace_bytes: usize,
}

/// Returns the fastest eligible algorithm, or `None` if there is none. `load` returns the one with
/// an index below `algorithm_count`, in the library's order of preference, if it is supported.
pub(super) fn select_algorithm<C: LoadedCall>(
    gpu: &'static Gpu,
    problem: &Problem,
    algorithm_count: usize,
    load: impl Fn(usize) -> Option<C>,
) -> Result<Option<C>> {
    static TUNING: Mutex<()> = Mutex::new(());
    let mut candidates = (0..algorithm_count).filter_map(|index| Some((index, load(index)?)));
    if problem.multiply_adds < MIN_TUNED_MULTIPLY_ADDS {
        return Ok(candidates.next().map(|(_, call)| call));
    }
    let key = format!("algorithm of {} on {}", problem.description, gpu.query_name()?).into_bytes();
    let cache = KernelCache::from_environment();
    let entry = cache.as_ref().and_then(|cache| cache.load_entry(&key));
    let index = entry.and_then(|entry| Some(usize::from_le_bytes(entry.try_into().ok()?)));
    if let Some(call) = index.filter(|&index| index < algorithm_count).and_then(&load) {
        return Ok(Some(call));
    }
    let Some(mut best) = candidates.next() else { return Ok(None) };
    let _guard = TUNING.lock().unwrap_or_else(PoisonError::into_inner);
    // Without enough free memory for the operands, the first choice stays.
    let Ok(buffers) = allocate_operands(gpu, problem) else { return Ok(Some(best.1)) };
    let benchmark = Benchmark::new(gpu, problem, &buffers)?;
    let expected = benchmark.compute_checksums(&best.1)?;
    let (start, mut best_time) = (Instant::now(), benchmark.measure_time(&best.1)?);
    for (index, call) in candidates.take(MAX_CANDIDATES - 1) {
        // A library may reject an algorithm only when it is launched.
        if let Ok(time) = benchmark.measure_time(&call)
            && time < best_time
            && benchmark.compute_checksums(&call)? == expected
        {
            (best, best_time) = ((index, call), time);
        }
        if start.elapsed() > TUNING_TIMEOUT {
            break;
        }
    }
    // A failed cache write only makes the next process tune again.
    _ = cache.map(|cache| cache.store_entry(&key, &best.0.to_le_bytes()));
    Ok(Some(best.1))
}

/// Allocates the operands of a launch, and then the checksums.
fn allocate_operands(gpu: &'static Gpu, problem: &Problem) -> Result<Vec<DeviceMemory>> {
    let sizes = problem.operands.iter().map(|(dtype, len)| len * dtype.size());
    sizes
        .chain([problem.workspace_bytes, THREAD_COUNT * size_of::<u32>()])
        .map(|bytes| DeviceMemory::new(gpu, bytes.next_multiple_of(size_of::<u32>())))
        .collect()
}

/// Runs the candidates for one problem on random operands.
struct Benchmark<'a> {
    problem: &'a Problem,
    stream: Stream,
    kernels: &'static SupportKernels,
    operands: Vec<Address>,
    checksums: &'a DeviceMemory,
}

impl<'a> Benchmark<'a> {
    fn new(gpu: &'static Gpu, problem: &'a Problem, buffers: &'a [DeviceMemory]) -> Result<Self> {
        let (checksums, operands) = buffers.split_last().expect("the checksums are allocated");
        Ok(Self {
            problem,
            stream: Stream::new(gpu)?,
            kernels: SupportKernels::get_or_load(gpu, include_str!("../kernels/autotune.cu"))?,
            operands: operands.iter().map(|buffer| buffer.start).collect(),
            checksums,
        })
    }

    /// Returns checksums of the outputs of `call` for a fixed sequence of random operands.
    fn compute_checksums(&self, call: &impl LoadedCall) -> Result<Vec<u8>> {
        let Self { problem, stream, operands, checksums, kernels } = self;
        let count_words = |index: usize| {
            let (dtype, len) = problem.operands[index];
            (len * dtype.size()).div_ceil(size_of::<u32>()) as u64
        };
        let output = problem.operands.len() - 1;
        let trial_count = MIN_COMPARED_ELEMENTS.div_ceil(problem.operands[output].1);
        stream.zero_async(checksums.start, checksums.bytes)?;
        for trial in 0..trial_count.min(MAX_TRIAL_COUNT) {
            // SAFETY: the arguments match the kernels' parameters, and the sizes are those of the
            // buffers, which were allocated for `call`.
            unsafe {
                for (index, &(dtype, _)) in problem.operands.iter().enumerate() {
                    let [random_bits, set_bits] = get_random_word_masks(dtype);
                    let seed = (trial * operands.len() + index) as u64;
                    let arguments =
                        [operands[index], count_words(index), seed, random_bits, set_bits];
                    kernels.launch(stream, "fill_random", THREAD_COUNT, &arguments)?;
                }
                call.launch(stream, operands)?;
                let arguments = [operands[output], count_words(output), checksums.start];
                kernels.launch(stream, "update_checksums", THREAD_COUNT, &arguments)?;
            }
        }
        let mut bytes = vec![0; checksums.bytes];
        stream.download(checksums.start, &mut bytes).map(|()| bytes)
    }

    fn measure_time(&self, call: &impl LoadedCall) -> Result<Duration> {
        let time_launches = |count: u32| {
            let graph = self.stream.capture_graph(|| {
                // SAFETY: the operands were allocated for `call`.
                (0..count).try_for_each(|_| unsafe { call.launch(&self.stream, &self.operands) })
            })?;
            let time_graph = || {
                let start = Instant::now();
                // SAFETY: the operands and `call` outlive the synchronization.
                unsafe { graph.launch(&self.stream) }?;
                self.stream.synchronize().map(|()| start.elapsed() / count)
            };
            // The first launch of a graph also uploads it.
            Result::<_>::Ok(time_graph()?.min(time_graph()?))
        };
        let time = time_launches(1)?;
        match (MEASUREMENT_TIME.div_duration_f32(time) as u32).min(MAX_REPEAT_COUNT) {
            0 | 1 => Ok(time),
            count => time_launches(count),
        }
    }
}

/// Returns the random bits and the set bits of a 32-bit word of `dtype` values. The values are below
/// 2 in magnitude, and their exponents vary enough that every summation order rounds differently.
fn get_random_word_masks(dtype: DType) -> [u64; 2] {
    match dtype {
        DType::F16 => [0x9fff_9fff, 0x2000_2000],
        DType::BF16 => [0x87ff_87ff, 0x3800_3800],
        DType::F32 => [0x87ff_ffff, 0x3800_0000],
        _ => [0x80ff_ffff, 0x3f00_0000],
    }
}
