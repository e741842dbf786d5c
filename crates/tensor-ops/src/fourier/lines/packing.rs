//! Copies the 1-D lines of a strided tensor to and from contiguous rows of interleaved floats.

use std::array::from_fn;

use tensor_core::Layout;

/// Lines that are adjacent in memory are copied as a group, so that cache lines are fully used.
pub(super) const LINES_PER_GROUP: usize = 8;

/// Memory layout of a transform's input or output. Each axis is a `(size, stride)` pair.
pub(super) struct LineLayout {
    /// The real/imag axis: size 1 for real data, 2 for complex data.
    components: (usize, isize),
    pub(super) transform_axis: (usize, isize),
    batch_axes: Vec<(usize, isize)>,
}

impl LineLayout {
    pub(super) fn new(layout: &Layout, is_complex: bool, axis: usize) -> Self {
        let mut batch_axes: Vec<_> =
            layout.shape().iter().copied().zip(layout.strides().iter().copied()).collect();
        let components = if is_complex { batch_axes.remove(0) } else { (1, 0) };
        Self { components, transform_axis: batch_axes.remove(axis), batch_axes }
    }

    pub(super) fn floats_per_line(&self) -> usize {
        self.components.0 * self.transform_axis.0
    }

    fn compute_line_offset(&self, mut line: usize) -> isize {
        let step = |&(len, stride): &(usize, isize)| {
            let index = line % len;
            line /= len;
            index as isize * stride
        };
        self.batch_axes.iter().rev().map(step).sum()
    }

    /// Copies `count` lines from `first` on, whose packed rows are `pitch` apart. Each common layout
    /// has a loop with constant strides, which the compiler vectorizes.
    ///
    /// # Safety
    /// The pointers of `transfer` must be valid for those lines.
    pub(super) unsafe fn copy_lines<T: Copy, const IS_PACKING: bool>(
        &self,
        transfer: Transfer<T, IS_PACKING>,
        [first, count, pitch]: [usize; 3],
    ) {
        const PAIRS: usize = 2 * LINES_PER_GROUP;
        let starts: [_; LINES_PER_GROUP] =
            from_fn(|line| if line < count { self.compute_line_offset(first + line) } else { 0 });
        let ((components, imaginary), (len, stride)) = (self.components, self.transform_axis);
        let line_spacing = Some(starts[1] - starts[0]).filter(|&spacing| {
            count == LINES_PER_GROUP && starts.array_windows().all(|[a, b]| b - a == spacing)
        });
        // Float `nth` of a block of complex numbers, whose strides in the tensor and packed are given.
        let locate = |nth: usize, [imaginary, stride]: [isize; 2], packed_stride: usize| {
            let (number, component) = (nth / 2, nth % 2);
            (
                number as isize * stride + component as isize * imaginary,
                number * packed_stride + component,
            )
        };
        let at = |line: usize, index: usize| {
            transfer
                .advance(starts[line] + index as isize * stride, line * pitch + index * components)
        };
        // SAFETY: each block is within the lines.
        unsafe {
            match (components, imaginary, stride, line_spacing) {
                (1, _, 1, _) | (2, 1, 2, _) => {
                    (0..count).for_each(|line| at(line, 0).copy_run(self.floats_per_line()));
                }
                (1, ..) => (0..len).for_each(|index| {
                    (0..count).for_each(|line| at(line, index).copy_run(1));
                }),
                (_, _, 1, _) if len >= LINES_PER_GROUP => (0..count).for_each(|line| {
                    // The last block overlaps the one before.
                    for index in (0..len).step_by(LINES_PER_GROUP) {
                        at(line, index.min(len - LINES_PER_GROUP))
                            .copy_block::<PAIRS>(|nth| locate(nth, [imaginary, 1], 2));
                    }
                }),
                (_, _, _, Some(1)) => (0..len).for_each(|index| {
                    at(0, index).copy_block::<PAIRS>(|nth| locate(nth, [imaginary, 1], pitch));
                }),
                (_, 1, _, Some(2)) => (0..len).for_each(|index| {
                    at(0, index).copy_block::<PAIRS>(|nth| locate(nth, [1, 2], pitch));
                }),
                _ => (0..len).for_each(|index| {
                    for line in 0..count {
                        at(line, index).copy_block::<2>(|nth| locate(nth, [imaginary, 0], 0));
                    }
                }),
            }
        }
    }
}

/// Corresponding addresses in a tensor and in its packed lines.
#[derive(Clone, Copy)]
pub(super) struct Transfer<T, const IS_PACKING: bool> {
    pub(super) tensor: *mut T,
    pub(super) packed: *mut T,
}

impl<T: Copy, const IS_PACKING: bool> Transfer<T, IS_PACKING> {
    #[inline(always)]
    fn advance(self, tensor_offset: isize, packed_offset: usize) -> Self {
        let tensor = self.tensor.wrapping_offset(tensor_offset);
        Self { tensor, packed: self.packed.wrapping_add(packed_offset) }
    }

    #[inline(always)]
    fn get_source_and_destination(self) -> (*mut T, *mut T) {
        if IS_PACKING { (self.tensor, self.packed) } else { (self.packed, self.tensor) }
    }

    /// # Safety
    /// Both addresses must have `len` floats.
    #[inline(always)]
    unsafe fn copy_run(self, len: usize) {
        let (source, destination) = self.get_source_and_destination();
        // SAFETY: the caller guarantees the floats, and scratch memory is disjoint from tensors.
        unsafe { destination.copy_from_nonoverlapping(source, len) }
    }

    /// Reads `N` floats and then writes them, so that the compiler can merge adjacent accesses.
    ///
    /// # Safety
    /// `locate` must return valid offsets from both addresses.
    #[inline(always)]
    unsafe fn copy_block<const N: usize>(self, locate: impl Fn(usize) -> (isize, usize)) {
        let pointers = |nth| {
            let (tensor_offset, packed_offset) = locate(nth);
            self.advance(tensor_offset, packed_offset).get_source_and_destination()
        };
        // SAFETY: the caller guarantees valid offsets.
        unsafe {
            let mut values = [pointers(0).0.read(); N];
            for (nth, value) in values.iter_mut().enumerate() {
                *value = pointers(nth).0.read();
            }
            for (nth, &value) in values.iter().enumerate() {
                pointers(nth).1.write(value);
            }
        }
    }
}
