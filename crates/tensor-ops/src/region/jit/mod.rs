//! Compilation of chains of cheap elementwise steps to x86-64 machine code.
//!
//! Interpreted, each step loads its operands from the cache and stores its result. A chain is one
//! loop that keeps the results in vector registers, and streams all of its tensors at once. It
//! executes the same floating-point operations, so a chain that cannot be compiled is interpreted,
//! with the same results.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod chains;
mod loop_body;
mod schedule;

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use memmap2::{Mmap, MmapMut};
use rustc_hash::{FxBuildHasher, FxHashMap};

use self::chains::{Slots, find_chains};
use self::loop_body::LoopBody;
pub(super) use self::schedule::schedule_steps;
use super::run::TilePtr;
use super::{AxisSet, Region};
use crate::simd::SimdIsa;

/// The cache evicts its unused code at multiples of this many entries, of about one page each.
const EVICTION_INTERVAL: usize = 1024;

cfg_select! {
    target_arch = "x86_64" => {
        /// Takes the tile of each slot, the number of rows, and the bytes in each row.
        pub(super) type ChainFn = unsafe extern "sysv64" fn(*const TilePtr, usize, usize);
        use self::avx2::assemble_loop;
    }
    _ => {
        pub(super) type ChainFn = unsafe extern "C" fn(*const TilePtr, usize, usize);

        fn assemble_loop(_: &LoopBody) -> Option<(Vec<u8>, usize)> {
            None
        }
    }
}

/// Executable memory with a [`ChainFn`].
#[derive(Debug)]
pub(super) struct MachineCode {
    memory: Mmap,
    entry_offset: usize,
}

impl MachineCode {
    /// Returns `None` if `body` needs too many registers, or the system forbids executable memory.
    fn compile(body: &LoopBody) -> Option<Self> {
        let (bytes, entry_offset) = assemble_loop(body)?;
        let mut memory = MmapMut::map_anon(bytes.len()).ok()?;
        memory.copy_from_slice(&bytes);
        Some(Self { memory: memory.make_exec().ok()?, entry_offset })
    }

    #[inline]
    pub(super) fn entry_point(&self) -> *const u8 {
        self.memory.as_ptr().wrapping_add(self.entry_offset)
    }
}

pub(super) struct CompiledChain {
    pub(super) steps: Range<usize>,
    pub(super) slots: Slots,
    pub(super) code: Arc<MachineCode>,
}

/// Returns the fewest steps that gain from compilation, or `None` if `simd_isa` has no compiler.
fn get_min_chain_len(simd_isa: SimdIsa) -> Option<usize> {
    match simd_isa {
        SimdIsa::Avx2 => Some(2),
        // The interpreter's vectors are twice as wide as those of the code.
        SimdIsa::Avx512 => Some(3),
        _ => None,
    }
}

/// Compiles the chains of `region` that gain from it, in the order of their steps.
pub(super) fn compile_chains(
    region: &Region,
    step_axes: &[AxisSet],
    vector_axis: usize,
    simd_isa: SimdIsa,
) -> Vec<CompiledChain> {
    let Some(min_step_count) = get_min_chain_len(simd_isa) else { return Vec::new() };
    let compile_chain = |(steps, slots): (Range<usize>, Slots)| {
        let has_columns = |value: usize| step_axes[value].contains(vector_axis);
        let is_broadcast = |value| has_columns(steps.start) && !has_columns(value);
        let body = LoopBody::new(region, steps.clone(), &slots, is_broadcast);
        Some(CompiledChain { steps, slots, code: get_or_compile_code(body)? })
    };
    let chains = find_chains(&region.steps, step_axes).into_iter();
    chains.filter(|(steps, _)| steps.len() >= min_step_count).filter_map(compile_chain).collect()
}

/// Returns the code of `body`, which depends on no size, so that all layers and plans share it.
fn get_or_compile_code(body: LoopBody) -> Option<Arc<MachineCode>> {
    static CACHE: Mutex<FxHashMap<LoopBody, Arc<MachineCode>>> =
        Mutex::new(FxHashMap::with_hasher(FxBuildHasher));
    let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(code) = cache.get(&body) {
        return Some(Arc::clone(code));
    }
    let code = Arc::new(MachineCode::compile(&body)?);
    cache.insert(body, Arc::clone(&code));
    if cache.len().is_multiple_of(EVICTION_INTERVAL) {
        cache.retain(|_, code| Arc::strong_count(code) > 1);
    }
    Some(code)
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use tensor_core::DType;

    use super::*;
    use crate::op::{BinaryOp, ReduceOp, UnaryOp};
    use crate::region::{Access, ElementwiseOp, PreparedRegion};

    #[test]
    fn loads_and_reductions_do_not_split_a_chain() {
        let mut region = Region::new(DType::F32, [100]);
        let (all_axes, divide) = (region.all_axes(), ElementwiseOp::Binary(BinaryOp::Div));
        let map = region.contiguous_map(all_axes);
        let mut quotient = region.load(Access::new(0, DType::F32, map.clone()));
        for operand in 1..4 {
            let divisor = region.load(Access::new(operand, DType::F32, map.clone()));
            quotient = region.apply(divide, &[quotient, divisor]);
            region.reduce(ReduceOp::Sum, quotient, all_axes);
        }
        let step_axes = region.compute_step_axes();
        let step_axes = schedule_steps(&mut region.steps, step_axes, SimdIsa::Avx2);
        let chains = compile_chains(&region, &step_axes, 0, SimdIsa::Avx2);
        assert_eq!(chains.iter().map(|chain| chain.steps.len()).collect::<Vec<_>>(), [3]);
    }

    #[test]
    fn scheduling_keeps_an_update_in_place() {
        let mut region = Region::new(DType::F32, [100]);
        let map = region.contiguous_map(region.all_axes());
        let access = |operand| Access::new(operand, DType::F32, map.clone());
        let (weight, gradient) = (region.load(access(0)), region.load(access(1)));
        let step = region.apply(ElementwiseOp::Binary(BinaryOp::Div), &[gradient, weight]);
        let exponential = region.apply(ElementwiseOp::Unary(UnaryOp::Exp), &[weight]);
        region.store(exponential, access(2));
        let updated = region.apply(ElementwiseOp::Binary(BinaryOp::Sub), &[weight, step]);
        region.store(updated, access(3));
        assert!(PreparedRegion::new(region).can_update_in_place(3, 0));
    }
}
