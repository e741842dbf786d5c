//! A steady-state training step allocates only its outputs. The counter covers every thread, so
//! this test runs in a separate process.

#[path = "suite/models.rs"]
mod models;

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tensor_graph::Result;
use tensor_graph::prelude::*;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

// SAFETY: each request is forwarded unchanged to `System`.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller guarantees that `layout` has a nonzero size.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller guarantees that `alloc` returned `pointer` for this `layout`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn count_allocations<T>(work: impl FnOnce() -> T) -> usize {
    let before = ALLOCATIONS.load(Relaxed);
    black_box(work());
    ALLOCATIONS.load(Relaxed) - before
}

#[test]
fn steady_state_step_allocates_only_its_outputs() -> Result<()> {
    for name in models::MODEL_NAMES {
        let mut training = models::build_training_fixture(name, Adam::new(0.01), true)?;
        let mut runner = training.program.runner();
        (0..3).try_for_each(|_| training.run_train_step(&mut runner).map(drop))?;
        // Takes the minimum of three runs, because a new worker thread may still be starting.
        let min_count = |count: &mut dyn FnMut() -> usize| (0..3).map(|_| count()).min();
        let returned = min_count(&mut || count_allocations(|| vec![Tensor::zeros(F32, [])]));
        assert_eq!(
            min_count(&mut || count_allocations(|| training.run_train_step(&mut runner).unwrap())),
            returned,
            "{name}"
        );
    }
    Ok(())
}
