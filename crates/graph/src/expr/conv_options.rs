//! The options of convolution and pooling.

use crate::error::{bail, ensure};
use crate::ir::Window;
use crate::{Dim, Result};

/// A size per spatial axis: one number for all axes, `[height, width]` or `[depth, height, width]`.
/// An op with fewer axes reads the trailing sizes, and a 3-D op rejects a pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "SpatialSize")]
pub struct Extent {
    /// `None` if the sizes were given as a pair.
    depth: Option<usize>,
    height_width: [usize; 2],
}

impl Extent {
    /// Returns the height and the width.
    pub(crate) fn height_width(self) -> [usize; 2] {
        self.height_width
    }

    /// Returns the window sizes of the last `axis_count` axes.
    pub(crate) fn get_trailing_window_sizes(self, axis_count: usize) -> Result<Vec<usize>> {
        let [height, width] = self.height_width;
        Ok(match axis_count {
            3 => vec![require_depth("size", self.depth)?, height, width],
            _ => self.height_width[2 - axis_count..].to_vec(),
        })
    }
}

fn require_depth(option_name: &str, depth: Option<usize>) -> Result<usize> {
    let Some(depth) = depth else {
        bail!("`{option_name}` of a 3-D op must have 1 or 3 values, got 2");
    };
    Ok(depth)
}

impl From<usize> for Extent {
    fn from(all: usize) -> Self {
        [all; 3].into()
    }
}

impl From<[usize; 2]> for Extent {
    fn from(height_width: [usize; 2]) -> Self {
        Self { depth: None, height_width }
    }
}

impl From<[usize; 3]> for Extent {
    fn from([depth, height, width]: [usize; 3]) -> Self {
        Self { depth: Some(depth), height_width: [height, width] }
    }
}

/// Convolution and pooling options, such as `Sliding::new().stride(2).padding(1)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[doc(alias = "ConvOptions")]
pub struct Sliding {
    pub(super) stride: Option<[usize; 2]>,
    pub(super) dilation: [usize; 2],
    pub(super) before: [usize; 2],
    pub(super) after: [usize; 2],
    pub(super) output_padding: [usize; 2],
    pub(crate) groups: usize,
    pub(super) ceil: bool,
    pub(super) count_padding: bool,
    depth: DepthOptions,
}

/// The options for the depth axis of a 3-D op. Each is `None` if it was given as a pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct DepthOptions {
    /// Read only if [`Sliding::stride`] was called.
    stride: Option<usize>,
    dilation: Option<usize>,
    before: Option<usize>,
    after: Option<usize>,
    output_padding: Option<usize>,
}

impl Default for Sliding {
    fn default() -> Self {
        Self {
            stride: None,
            dilation: [1; 2],
            before: [0; 2],
            after: [0; 2],
            output_padding: [0; 2],
            groups: 1,
            ceil: false,
            count_padding: true,
            depth: DepthOptions {
                stride: None,
                dilation: Some(1),
                before: Some(0),
                after: Some(0),
                output_padding: Some(0),
            },
        }
    }
}

impl Sliding {
    /// Creates options with no padding, no dilation, and one group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the stride. The default is 1 for convolution, and the window size for pooling.
    pub fn stride(mut self, stride: impl Into<Extent>) -> Self {
        let Extent { depth, height_width } = stride.into();
        (self.depth.stride, self.stride) = (depth, Some(height_width));
        self
    }

    /// Sets the dilation, the distance between the taps of a window.
    pub fn dilation(mut self, dilation: impl Into<Extent>) -> Self {
        Extent { depth: self.depth.dilation, height_width: self.dilation } = dilation.into();
        self
    }

    /// Sets the padding at both ends of each axis.
    pub fn padding(self, padding: impl Into<Extent>) -> Self {
        let padding = padding.into();
        self.uneven_padding(padding, padding)
    }

    /// Sets separate padding for the start and the end of each axis.
    pub fn uneven_padding(mut self, before: impl Into<Extent>, after: impl Into<Extent>) -> Self {
        Extent { depth: self.depth.before, height_width: self.before } = before.into();
        Extent { depth: self.depth.after, height_width: self.after } = after.into();
        self
    }

    /// Sets the extra size that a transposed convolution adds at the end of each output axis.
    pub fn output_padding(mut self, output_padding: impl Into<Extent>) -> Self {
        Extent { depth: self.depth.output_padding, height_width: self.output_padding } =
            output_padding.into();
        self
    }

    /// Sets the number of groups into which a convolution divides the channels.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Sets whether the last window may extend past the padding, if it starts within the input.
    #[doc(alias = "ceil_mode")]
    pub fn ceil(self, ceil: bool) -> Self {
        Self { ceil, ..self }
    }

    /// Sets whether average pooling counts the padding in its divisor. The default is true.
    #[doc(alias = "count_include_pad")]
    pub fn count_padding(self, count_padding: bool) -> Self {
        Self { count_padding, ..self }
    }

    /// Converts these options for a 1-D op that runs as a 2-D op of height 1.
    pub(super) fn to_unit_height(mut self) -> Self {
        self.stride = self.stride.map(|[_, width]| [1, width]);
        (self.dilation[0], self.before[0], self.after[0], self.output_padding[0]) = (1, 0, 0, 0);
        self
    }

    /// Returns 2-D options that apply the depth options to the height, and leave the width
    /// unchanged.
    pub(super) fn to_depth_options(self) -> Result<Self> {
        let DepthOptions { stride, dilation, before, after, output_padding } = self.depth;
        let stride = self.stride.map(|_| require_depth("stride", stride)).transpose()?;
        Ok(Self {
            stride: stride.map(|stride| [stride, 1]),
            dilation: [require_depth("dilation", dilation)?, 1],
            before: [require_depth("padding", before)?, 0],
            after: [require_depth("padding", after)?, 0],
            output_padding: [require_depth("output_padding", output_padding)?, 0],
            ..self
        })
    }

    pub(super) fn build_window(
        self,
        size: [usize; 2],
        default_stride: [usize; 2],
    ) -> Result<Window> {
        let stride = self.stride.unwrap_or(default_stride);
        for (name, value) in [("size", size), ("stride", stride), ("dilation", self.dilation)] {
            ensure!(!value.contains(&0), "`{name}` must be positive, got {value:?}");
        }
        ensure!(self.groups > 0, "`groups` must be positive, got 0");
        Ok(Window { size, stride, dilation: self.dilation, pad_before: self.before })
    }

    /// Builds a pooling window. Rejects padding so large that a window could contain no input
    /// element.
    pub(super) fn build_pool_window(self, size: [usize; 2]) -> Result<Window> {
        let window = self.reject_groups()?.reject_output_padding()?.build_window(size, size)?;
        let is_padding_too_large = |axis: usize| {
            (compute_dilated_window_size(&window, axis)
                - 1
                - self.before[axis].max(self.after[axis]))
            .is_negative()
        };
        ensure!(
            !is_padding_too_large(0) && !is_padding_too_large(1),
            "`padding` must be smaller than the window {size:?}, got {:?} before and {:?} after",
            self.before,
            self.after
        );
        Ok(window)
    }

    pub(super) fn reject_groups(self) -> Result<Self> {
        ensure!(
            self.groups == 1,
            "`groups` must be 1 except in a convolution, got {}",
            self.groups
        );
        Ok(self)
    }

    pub(super) fn reject_output_padding(self) -> Result<Self> {
        ensure!(
            self.output_padding == [0; 2],
            "`output_padding` must be 0 except in a transposed convolution, got {:?}",
            self.output_padding
        );
        Ok(self)
    }

    /// Returns the number of windows along `axis` for an input of size `len`.
    pub(super) fn compute_output_size(self, window: &Window, axis: usize, len: Dim) -> Dim {
        let (stride, padded) = (window.stride[axis], len + self.before[axis]);
        let slack = padded + self.after[axis] - compute_dilated_window_size(window, axis);
        if self.ceil {
            (slack.div_ceil(stride) + 1).min(padded.div_ceil(stride))
        } else {
            slack / stride + 1
        }
    }

    /// Returns the output size of a transposed convolution along `axis` for an input of size
    /// `count`.
    pub(super) fn compute_transposed_size(self, window: &Window, axis: usize, count: Dim) -> Dim {
        let padded = (count - 1) * window.stride[axis]
            + compute_dilated_window_size(window, axis)
            + self.output_padding[axis];
        padded - self.before[axis] - self.after[axis]
    }
}

fn compute_dilated_window_size(window: &Window, axis: usize) -> Dim {
    (Dim::from(window.size[axis]) - 1) * window.dilation[axis] + 1
}
