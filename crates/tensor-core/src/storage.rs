//! Tensor storage: shared, borrowed or mutably borrowed.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{alloc, marker::PhantomData, mem::ManuallyDrop, sync::Arc};

use memmap2::Mmap;

use crate::{DType, Element, Error, Result};

/// The size of a cache line and of the widest vector register, in bytes.
const ALIGNMENT: usize = 64;

/// Memory whose address is stable for the lifetime of this value.
#[derive(Debug)]
pub(crate) struct Buffer {
    base: *mut u8,
    owner: Owner,
    content_id: ContentId,
}

/// Identifies the contents of a buffer. It is 0 until it is read, and again after each write.
#[derive(Debug, Default)]
pub struct ContentId(AtomicU64);

impl ContentId {
    pub(crate) fn get_or_assign(&self) -> Option<NonZeroU64> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let assign = |id| (id == 0).then(|| NEXT.fetch_add(1, Ordering::Relaxed));
        _ = self.0.try_update(Ordering::Relaxed, Ordering::Relaxed, assign);
        NonZeroU64::new(self.0.load(Ordering::Relaxed))
    }
}

#[derive(Debug)]
enum Owner {
    /// Has the allocation layout of a `Vec` of the elements, so it converts to and from one.
    Heap { start: *mut u8, layout: alloc::Layout },
    /// A range of a larger buffer that no other subrange overlaps.
    Subrange { _parent: Shared },
    /// A read-only memory-mapped file.
    Mapped { _map: Arc<Mmap> },
}

// SAFETY: a buffer owns plain data, which is written only through an unshared handle.
unsafe impl Send for Buffer {}
// SAFETY: a shared buffer is only read.
unsafe impl Sync for Buffer {}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Owner::Heap { start, layout } = self.owner
            && layout.size() > 0
        {
            // SAFETY: the global allocator returned `start` for `layout`, and this is its only
            // owner.
            unsafe { alloc::dealloc(start, layout) }
        }
    }
}

/// The storage of a [`Tensor`](crate::Tensor): shared among clones, and copied on write.
#[derive(Clone, Debug)]
pub struct Shared(Arc<Buffer>);

/// Initializes `len` bytes at `start` to unspecified values, so that references to them are valid.
///
/// # Safety
/// `start` must be valid for `len` writes.
#[inline]
pub(crate) unsafe fn initialize_bytes(start: *mut u8, len: usize) {
    const HAS_ASM: bool =
        cfg!(all(any(target_arch = "x86_64", target_arch = "aarch64"), not(miri)));
    // All ones is a NaN, so tests detect a kernel that skips an element or reads its output.
    if cfg!(debug_assertions) || !HAS_ASM {
        // SAFETY: the caller guarantees that `start` is valid for `len` writes.
        unsafe { start.write_bytes(u8::MAX, len) };
    }
    // The compiler must assume that this block writes arbitrary bytes through `start`, as it does
    // for a `read` system call. A `memset` would add a serial pass to each memory-bound kernel.
    #[cfg(all(any(target_arch = "x86_64", target_arch = "aarch64"), not(miri)))]
    // SAFETY: the block has no instructions.
    unsafe {
        std::arch::asm!("/* {0} */", in(reg) start, options(nostack, preserves_flags));
    }
}

impl Shared {
    fn new(base: *mut u8, owner: Owner) -> Self {
        Self(Arc::new(Buffer { base, owner, content_id: ContentId::default() }))
    }

    /// Allocates `bytes` bytes for elements of `dtype`, aligned to [`ALIGNMENT`]. The elements are
    /// valid, and their values are unspecified unless `zeroed` is true.
    pub(crate) fn allocate(dtype: DType, bytes: usize, zeroed: bool) -> Result<Self> {
        // Only bools have invalid bit patterns.
        let zeroed = zeroed || dtype == DType::Bool;
        // Manual alignment keeps `alloc_zeroed` on `calloc`, which commits pages lazily.
        let out_of_memory = || Error::OutOfMemory { bytes };
        let layout = alloc::Layout::from_size_align(bytes.saturating_add(ALIGNMENT), dtype.size())
            .map_err(|_| out_of_memory())?;
        // SAFETY: `layout` has a nonzero size.
        let start =
            unsafe { if zeroed { alloc::alloc_zeroed(layout) } else { alloc::alloc(layout) } };
        if start.is_null() {
            return Err(out_of_memory());
        }
        let padding = start.addr().wrapping_neg() % ALIGNMENT;
        // SAFETY: `padding` is less than the `ALIGNMENT` extra bytes that were allocated.
        let base = unsafe {
            if !zeroed {
                initialize_bytes(start, padding + bytes);
            }
            start.add(padding)
        };
        Ok(Self::new(base, Owner::Heap { start, layout }))
    }

    /// Allocates zeroed subranges of one buffer, with `sizes` in bytes, aligned to [`ALIGNMENT`].
    pub(crate) fn allocate_subranges(sizes: &[usize]) -> Result<Vec<Self>> {
        let padded_sizes = || sizes.iter().map(|size| size.next_multiple_of(ALIGNMENT));
        let parent =
            Self::allocate(DType::U8, padded_sizes().fold(0, usize::saturating_add), true)?;
        let mut next = parent.0.base;
        let subrange = |padded_size| {
            let base = next;
            next = base.wrapping_add(padded_size);
            Self::new(base, Owner::Subrange { _parent: parent.clone() })
        };
        Ok(padded_sizes().map(subrange).collect())
    }

    /// Converts the allocation to a vector that ends `len` elements after the base, if it is
    /// unshared and has the alignment of a `Vec<T>`.
    ///
    /// # Safety
    /// The first `len` elements are initialized values of `T`.
    pub(crate) unsafe fn into_vec<T: Element>(mut self, len: usize) -> Result<Vec<T>, Self> {
        match Arc::get_mut(&mut self.0) {
            Some(Buffer { base, owner: Owner::Heap { start, layout }, .. })
                if layout.align() == align_of::<T>() =>
            {
                let padding = (base.addr() - start.addr()) / size_of::<T>();
                let capacity =
                    std::mem::replace(layout, alloc::Layout::new::<()>()).size() / size_of::<T>();
                // SAFETY: the allocation has the layout of this vector, and its padding is valid.
                // The buffer's layout now has size 0, so its `Drop` frees nothing.
                Ok(unsafe { Vec::from_raw_parts(start.cast(), padding + len, capacity) })
            }
            _ => Err(self),
        }
    }

    /// Takes ownership of a vector's allocation.
    pub(crate) fn from_vec<T: Element>(values: Vec<T>) -> Self {
        let mut values = ManuallyDrop::new(values);
        let layout =
            alloc::Layout::array::<T>(values.capacity()).expect("the vector has this layout");
        let start = values.as_mut_ptr().cast();
        Self::new(start, Owner::Heap { start, layout })
    }

    /// Shares the bytes of `map`, starting at `offset`.
    pub(crate) fn from_map(map: &Arc<Mmap>, offset: usize) -> Self {
        let base = map[offset..].as_ptr().cast_mut();
        Self::new(base, Owner::Mapped { _map: Arc::clone(map) })
    }

    /// Returns whether the storage is unshared and not memory-mapped, and so may be written. Every
    /// write must follow this call, which resets the content ID.
    #[inline]
    pub(crate) fn try_begin_write(&mut self) -> bool {
        let Some(buffer) = Arc::get_mut(&mut self.0) else { return false };
        buffer.content_id = ContentId::default();
        !matches!(buffer.owner, Owner::Mapped { .. })
    }
}

/// The storage of a [`TensorView`](crate::TensorView), equivalent to a `&'a [T]`.
#[derive(Clone, Copy, Debug)]
pub struct Borrowed<'a>(pub(crate) *const u8, pub(crate) Option<&'a ContentId>);

/// The storage of a [`TensorViewMut`](crate::TensorViewMut), equivalent to a `&'a mut [T]`.
#[derive(Debug)]
pub struct BorrowedMut<'a>(pub(crate) *mut u8, pub(crate) PhantomData<&'a mut [u8]>);

// SAFETY: `Borrowed` is equivalent to a shared slice of plain data, which is `Send`.
unsafe impl Send for Borrowed<'_> {}
// SAFETY: `Borrowed` is equivalent to a shared slice of plain data, which is `Sync`.
unsafe impl Sync for Borrowed<'_> {}
// SAFETY: `BorrowedMut` is equivalent to an exclusive slice of plain data, which is `Send`.
unsafe impl Send for BorrowedMut<'_> {}
// SAFETY: a shared reference to a `BorrowedMut` permits only reads.
unsafe impl Sync for BorrowedMut<'_> {}

mod sealed {
    pub trait Sealed {
        /// Returns the base address that layout offsets are relative to.
        #[doc(hidden)]
        fn base(&self) -> *const u8;

        /// Returns the ID of the tensor storage that is read, if there is one.
        #[doc(hidden)]
        #[inline]
        fn content_id(&self) -> Option<&super::ContentId> {
            None
        }
    }
}

/// A kind of tensor storage: [`Shared`], [`Borrowed`] or [`BorrowedMut`].
#[doc(alias = "Storage")]
pub trait Data: sealed::Sealed + Send + Sync {}

impl Data for Shared {}
impl Data for Borrowed<'_> {}
impl Data for BorrowedMut<'_> {}

impl sealed::Sealed for Shared {
    #[inline]
    fn base(&self) -> *const u8 {
        self.0.base
    }

    #[inline]
    fn content_id(&self) -> Option<&ContentId> {
        Some(&self.0.content_id)
    }
}

impl sealed::Sealed for Borrowed<'_> {
    #[inline]
    fn content_id(&self) -> Option<&ContentId> {
        self.1
    }

    #[inline]
    fn base(&self) -> *const u8 {
        self.0
    }
}

impl sealed::Sealed for BorrowedMut<'_> {
    #[inline]
    fn base(&self) -> *const u8 {
        self.0
    }
}

/// Returns an empty vector with capacity `len`, or an error where `Vec` would abort.
pub(crate) fn try_vec_with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    let bytes = len.saturating_mul(size_of::<T>());
    items.try_reserve_exact(len).map_err(|_| Error::OutOfMemory { bytes })?;
    Ok(items)
}
