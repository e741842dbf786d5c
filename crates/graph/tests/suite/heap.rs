//! Long runs do not grow the heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use tensor_graph::Result;
use tensor_graph::prelude::*;

thread_local! {
    /// Thread-local, because other tests run concurrently.
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
}

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

// SAFETY: each request is forwarded unchanged to `System`.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.set(LIVE_BYTES.get() + layout.size() as isize);
        // SAFETY: the caller guarantees that `layout` has a nonzero size.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get() - layout.size() as isize);
        // SAFETY: the caller guarantees that `alloc` returned `pointer` for this `layout`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn heap_usage_is_constant_over_steps_and_bounded_over_batch_sizes() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let w = g.parameter(&params.add("w", F32, [2, 2], Init::Ones)?);
    let loss = g.input("x", F32, shape!["n", 2]).matmul(w).tanh().mean(..);
    let update = Update::new().assign(w, w - loss.grad(w)?);
    let mut runner = g.program([loss]).with(update).device(Device::CPU).compile()?.runner();
    let mut live_after = |batches: &mut dyn Iterator<Item = usize>| -> Result<isize> {
        for batch in batches {
            runner.step(&mut params, [("x", &Tensor::ones(F32, [batch, 2])?)])?;
        }
        Ok(LIVE_BYTES.get())
    };
    let warm = live_after(&mut [4; 2].into_iter())?;
    assert_eq!(live_after(&mut std::iter::repeat_n(4, 100_000))?, warm);

    // A program caches about 32 MiB of plans, and these would need twice that.
    let grown = live_after(&mut (1..4000).rev())? - warm;
    assert!(grown < 48 << 20, "the heap grew by {grown} bytes");
    Ok(())
}
