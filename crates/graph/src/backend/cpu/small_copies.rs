//! Copies that are too small to justify a fused region, such as those that fill a stencil's halo.

use crate::plan::BufferView;

/// A larger copy may benefit from multiple threads.
const MAX_BYTES: usize = 32 << 10;
/// With more, shorter segments, a transposing copy is faster.
const MAX_SEGMENTS: usize = 64;

/// A copy of evenly strided byte segments.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StridedMemcpy {
    count: usize,
    bytes: usize,
    /// The byte stride between segments, in the source and in the destination.
    strides: [isize; 2],
}

impl StridedMemcpy {
    /// Returns the copy between two tensors of the same shape, if it is small and evenly strided.
    pub(super) fn from_locations(from: &BufferView, to: &BufferView) -> Option<Self> {
        let size = from.dtype.size();
        let mut memcpy = Self { count: 1, bytes: size, strides: [0; 2] };
        for (axis, &len) in to.layout.shape().iter().enumerate().rev().filter(|(_, len)| **len != 1)
        {
            let strides = [from, to].map(|tensor| tensor.layout.strides()[axis] * size as isize);
            match memcpy.count {
                1 if strides == [memcpy.bytes as isize; 2] => memcpy.bytes *= len,
                1 => (memcpy.count, memcpy.strides) = (len, strides),
                count if strides == memcpy.strides.map(|stride| stride * count as isize) => {
                    memcpy.count *= len
                }
                _ => return None,
            }
        }
        (memcpy.count <= MAX_SEGMENTS && memcpy.count * memcpy.bytes <= MAX_BYTES).then_some(memcpy)
    }

    /// # Safety
    /// `from` and `to` must point to the first elements of the two tensors, which must not overlap.
    pub(super) unsafe fn copy_bytes(&self, from: *const u8, to: *mut u8) {
        let copy_segments = |bytes: usize| {
            for segment in 0..self.count as isize {
                // SAFETY: the segments lie within the tensors, which the caller guarantees are
                // disjoint.
                unsafe {
                    to.offset(segment * self.strides[1])
                        .copy_from_nonoverlapping(from.offset(segment * self.strides[0]), bytes)
                };
            }
        };
        // A constant size lets the compiler inline the `memcpy`.
        match self.bytes {
            4 => copy_segments(4),
            8 => copy_segments(8),
            16 => copy_segments(16),
            bytes => copy_segments(bytes),
        }
    }
}
