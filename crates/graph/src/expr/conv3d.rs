//! 3-D convolution and pooling on `[batch, channels, depth, height, width]`, lowered to 2-D ops.

use super::conv_pool::compute_output_shape;
use crate::error::{bail, ensure};
use crate::ir::{Op, Window};
use crate::{Expr, Extent, Result, Sliding, shape};

impl Expr<'_> {
    pub(super) fn has_three_spatial_axes(self) -> bool {
        self.rank().is_ok_and(|rank| rank == 5)
    }

    /// Lowers to a 2-D convolution: depth taps become channels, and depth windows join the batch.
    pub(super) fn conv_3d(self, weights: Self, sliding: Sliding) -> Result<Self> {
        let depth_options = sliding.to_depth_options()?.reject_output_padding()?;
        let (window, rows) = (self.build_depth_window(weights, depth_options)?, self.merge_axes(3));
        let taps = rows.im2col(window, &compute_output_shape(rows, &window, depth_options))?;
        let (batch, depth) = (self.dim(0), taps.dim(4));
        let channels = self.dim(1) * window.size[0];
        let slices = taps.reshape(shape![batch, channels, depth, self.dim(3), self.dim(4)]);
        let images = slices.transpose(1, 2).merge_axes(0).conv(weights.merge_axes(1), sliding);
        Ok(images.reshape(images.shape()?.splice(0..1, &[batch, depth])).transpose(1, 2))
    }

    /// Applies the adjoint of each stage of [`conv_3d`](Self::conv_3d), in reverse order.
    pub(super) fn conv_transpose_3d(self, weights: Self, sliding: Sliding) -> Result<Self> {
        let depth_options = sliding.to_depth_options()?;
        let window = self.build_depth_window(weights, depth_options)?;
        let images =
            self.transpose(1, 2).merge_axes(0).conv_transpose(weights.merge_axes(1), sliding);
        let (batch, depth, plane) = (self.dim(0), self.dim(2), images.shape()?.splice(0..2, &[]));
        let (channels, area) = (weights.dim(1) * sliding.groups, plane.count());
        let taps = images.reshape(shape![batch, depth, channels, window.size[0], 1, area]);
        let rows =
            shape![batch, channels, depth_options.compute_transposed_size(&window, 0, depth), area];
        let summed =
            taps.move_axis(1, 4).apply_op_with_shape(Op::Fold(window), &[], rows.clone())?;
        Ok(summed.reshape(rows.splice(3..4, &plane)))
    }

    /// Pools each depth slice and then along the depth, which preserves the first maximum on ties.
    pub(super) fn pool_3d(
        self,
        pool: fn(Self, [usize; 2], Sliding) -> Self,
        size: Extent,
        sliding: Sliding,
    ) -> Result<Self> {
        let (depth, size) = (size.get_trailing_window_sizes(3)?[0], size.height_width());
        let slices = pool(self.merge_axes(1), size, sliding);
        let plane = slices.shape()?.splice(0..2, &[]);
        let rows = slices.reshape(self.shape()?.splice(3..5, &[plane.count()]));
        let pooled = pool(rows, [depth, 1], sliding.to_depth_options()?);
        Ok(pooled.reshape(pooled.shape()?.splice(3..4, &plane)))
    }

    fn build_depth_window(self, weights: Self, depth_options: Sliding) -> Result<Window> {
        let (x, w) = (self.shape()?, weights.shape()?);
        ensure!(x.len() == w.len(), "`weights` must have the rank of the input {x}, got shape {w}");
        let Some(taps) = w[2].fixed() else {
            bail!("`weights` must have a static kernel size, got shape {w}");
        };
        depth_options.build_window([taps as usize, 1], [1; 2])
    }
}
