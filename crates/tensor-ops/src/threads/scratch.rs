//! Thread-local scratch memory, reused between kernels so that steady-state runs do not allocate.

use std::cell::Cell;

use bytemuck::Pod;

use crate::simd::VECTOR_BYTES;

/// Enough for most kernels. Untouched pages use no physical memory.
const INITIAL_BLOCK_BYTES: usize = 4 << 20;
const CACHED_BLOCK_COUNT: usize = 5;

thread_local! {
    /// One block per nesting level: the sums of all batch chunks, one chunk's arena, a matmul's
    /// partial sums, and its two packed operands.
    static BLOCKS: [Cell<Vec<u8>>; CACHED_BLOCK_COUNT] = const { [const { Cell::new(Vec::new()) }; CACHED_BLOCK_COUNT] };
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Allocates this thread's blocks before its first task.
pub(super) fn preallocate_scratch_blocks() {
    [0; CACHED_BLOCK_COUNT].map(ScratchGuard::new).into_iter().rev().for_each(drop);
}

/// Calls `body` with `count` scratch elements, 64-byte aligned, whose values are unspecified.
#[inline(always)]
pub(crate) fn with_scratch_slice<T: Pod, R>(count: usize, body: impl FnOnce(&mut [T]) -> R) -> R {
    let bytes = count * size_of::<T>();
    body(bytemuck::cast_slice_mut(&mut ScratchGuard::new(bytes).as_aligned_bytes()[..bytes]))
}

/// Splits the first `count` elements off `scratch`.
#[inline]
pub(crate) fn split_off_scratch<'a, T>(scratch: &mut &'a mut [T], count: usize) -> &'a mut [T] {
    let available = scratch.len();
    scratch
        .split_off_mut(..count)
        .unwrap_or_else(move || panic!("`count` must be at most {available}, got {count}"))
}

/// Calls `body` with 64-byte aligned scratch for `count` elements. Later users read it as numbers,
/// so `body` must not write uninitialized bytes, such as struct padding.
#[inline(always)]
pub fn with_scratch_ptr<T, R>(count: usize, body: impl FnOnce(*mut T) -> R) -> R {
    body(ScratchGuard::new(count * size_of::<T>()).as_aligned_bytes().as_mut_ptr().cast())
}

struct ScratchGuard {
    depth: usize,
    block: Vec<u8>,
}

impl ScratchGuard {
    #[inline(never)]
    fn new(bytes: usize) -> Self {
        let depth = DEPTH.replace(DEPTH.get() + 1);
        let mut block = BLOCKS.with(|blocks| blocks.get(depth).map(Cell::take)).unwrap_or_default();
        // Manual alignment keeps the allocation on `calloc`, which need not touch fresh pages.
        let needed = bytes.max(INITIAL_BLOCK_BYTES).saturating_add(VECTOR_BYTES);
        if block.len() < needed {
            block = vec![0; needed.max(2 * block.len())];
        }
        Self { depth, block }
    }

    #[inline]
    fn as_aligned_bytes(&mut self) -> &mut [u8] {
        let skipped = self.block.as_ptr().addr().wrapping_neg() % VECTOR_BYTES;
        &mut self.block[skipped..]
    }
}

impl Drop for ScratchGuard {
    #[inline(never)]
    fn drop(&mut self) {
        DEPTH.set(self.depth);
        BLOCKS.with(|blocks| {
            blocks.get(self.depth).map(|slot| slot.set(std::mem::take(&mut self.block)))
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Kernels receive scratch as `&mut [f32]`, which would be unsound over uninitialized memory.
    #[test]
    fn new_and_grown_scratch_is_zero_initialized() {
        let check_scratch = || {
            for count in [100, INITIAL_BLOCK_BYTES] {
                with_scratch_slice(count, |scratch: &mut [u32]| {
                    assert!(scratch.iter().all(|&x| x == 0));
                    scratch.fill(7);
                });
            }
        };
        std::thread::spawn(check_scratch).join().unwrap();
    }
}
