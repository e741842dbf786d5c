//! The single allocation that holds all of a runner's temporaries.

use self::system::{Block, allocate_block};
use crate::Result;

#[derive(Debug, Default)]
pub(super) struct Arena {
    block: Option<Block>,
    bytes: usize,
}

impl Arena {
    /// Returns a cache-line-aligned pointer to at least `bytes` bytes. The arena never shrinks.
    pub(super) fn reserve(&mut self, bytes: usize) -> Result<*mut u8> {
        if bytes > self.bytes {
            *self = Self::default();
            *self = Self { block: Some(allocate_block(bytes)?), bytes };
        }
        self.block.as_mut().map_or(Ok(std::ptr::null_mut()), system::start_address)
    }
}

#[cfg(any(unix, windows))]
mod system {
    use std::sync::Mutex;

    use memmap2::MmapMut;
    use tensor_ops::kernel::parallel_for;

    use crate::Result;

    const HUGE_PAGE: usize = 2 << 20;

    /// A memory map, and the arena's offset in it.
    pub(super) type Block = (MmapMut, usize);

    pub(super) fn start_address((map, start_address): &mut Block) -> Result<*mut u8> {
        Ok(map[*start_address..].as_mut_ptr())
    }

    /// Uses huge pages for large arenas, which avoids most TLB misses in strided kernels.
    pub(super) fn allocate_block(bytes: usize) -> Result<Block> {
        let slack = if bytes < HUGE_PAGE { 0 } else { 2 * HUGE_PAGE };
        let mut map = MmapMut::map_anon(bytes.saturating_add(slack))
            .map_err(|_| tensor_core::Error::out_of_memory(bytes))?;
        #[cfg(target_os = "linux")]
        if slack > 0 {
            // This is only a hint, so a failure is ignored.
            _ = map.advise(memmap2::Advice::HugePage);
        }
        // The OS zeroes each page on first write. The threads of a kernel would all block on the
        // same page fault, so prefault the pages in parallel.
        let start = if slack > 0 { map.as_ptr().align_offset(HUGE_PAGE) } else { 0 };
        let pages = Mutex::new(map[start..start + bytes].chunks_mut(HUGE_PAGE));
        parallel_for(bytes / HUGE_PAGE, |_| {
            let page = pages.lock().ok().and_then(|mut pages| pages.next());
            page.into_iter().for_each(|page| *std::hint::black_box(&mut page[0]) = 0);
        });
        Ok((map, start))
    }
}

/// WebAssembly has no `mmap`.
#[cfg(not(any(unix, windows)))]
mod system {
    pub(super) use tensor_core::Tensor as Block;

    use crate::Result;

    pub(super) fn start_address(block: &mut Block) -> Result<*mut u8> {
        Ok(block.view_mut()?.as_mut_ptr())
    }

    pub(super) fn allocate_block(bytes: usize) -> Result<Block> {
        Ok(Block::zeros(tensor_core::DType::U8, [bytes])?)
    }
}
