//! Sliding-window geometry.

/// A window that slides over height and width. Trailing padding is implied by the output shape, so
/// one type covers asymmetric padding and both floor and ceil rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// Number of taps along each axis.
    pub size: [usize; 2],
    /// Distance between adjacent windows.
    pub stride: [usize; 2],
    /// Distance between adjacent taps.
    pub dilation: [usize; 2],
    /// Leading padding along each axis.
    pub pad_before: [usize; 2],
}

impl Window {
    pub(super) fn is_valid(&self) -> bool {
        ![self.size, self.stride, self.dilation].as_flattened().contains(&0)
    }

    /// Returns the extent of `outputs` adjacent windows along `axis`, including padding.
    pub(crate) fn span(&self, axis: usize, outputs: usize) -> usize {
        (outputs.max(1) - 1) * self.stride[axis] + (self.size[axis] - 1) * self.dilation[axis] + 1
    }

    /// Returns the input index that `tap` of window `output` reads, or `None` if it is padding.
    #[inline]
    pub fn source(&self, axis: usize, output: usize, tap: usize, len: usize) -> Option<usize> {
        let padded = output * self.stride[axis] + tap * self.dilation[axis];
        padded.checked_sub(self.pad_before[axis]).filter(|&index| index < len)
    }
}
