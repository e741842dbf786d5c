//! Iterates over several layouts of one shape together, in logical order.

use crate::{Layout, shape::PerAxis};

#[derive(Clone, Copy, Debug)]
struct Axis<const N: usize> {
    len: usize,
    strides: [isize; N],
    index: usize,
}

/// Splits `N` layouts of one shape into the longest segments that are evenly strided in all of
/// them. Yields each segment's offsets, in elements from each layout's first logical element.
#[derive(Clone, Debug)]
pub struct StridedSegments<const N: usize> {
    /// The number of elements per segment.
    pub len: usize,
    /// The stride within a segment, for each layout.
    pub strides: [isize; N],
    /// The axes outside a segment, innermost first.
    outer: PerAxis<Axis<N>>,
    next: Option<[isize; N]>,
}

impl<const N: usize> StridedSegments<N> {
    /// Creates the iterator, using the shape of the first layout.
    #[inline]
    pub fn new(layouts: [&Layout; N]) -> Self {
        let mut inner = Axis { len: 1, strides: [1; N], index: 0 };
        let mut outer = PerAxis::new();
        for (axis, &len) in layouts[0].shape().iter().enumerate().rev().filter(|(_, n)| **n > 1) {
            let strides = layouts.map(|layout| layout.strides()[axis]);
            let last = outer.last_mut().unwrap_or(&mut inner);
            if last.len == 1 {
                (last.len, last.strides) = (len, strides);
            } else if last.strides.map(|stride| stride.wrapping_mul(last.len as isize)) == strides {
                last.len *= len;
            } else {
                outer.push(Axis { len, strides, index: 0 });
            }
        }
        let next = (!layouts[0].is_empty()).then_some([0; N]);
        Self { len: inner.len, strides: inner.strides, outer, next }
    }
}

impl<const N: usize> Iterator for StridedSegments<N> {
    type Item = [isize; N];

    #[inline]
    fn next(&mut self) -> Option<[isize; N]> {
        let current = self.next.take()?;
        let mut starts = current;
        for axis in &mut self.outer {
            let wraps = axis.index + 1 == axis.len;
            let index_delta = if wraps { -(axis.index as isize) } else { 1 };
            axis.index = axis.index.wrapping_add_signed(index_delta);
            starts = std::array::from_fn(|i| starts[i] + index_delta * axis.strides[i]);
            if !wraps {
                self.next = Some(starts);
                break;
            }
        }
        Some(current)
    }
}
