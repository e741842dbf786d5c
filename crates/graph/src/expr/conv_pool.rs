//! 2-D (`[batch, channels, height, width]`) and 1-D convolution and pooling.

use crate::error::{bail, ensure};
use crate::ir::{Op, UnaryOp, Window};
use crate::{Dim, Dims, Expr, Extent, Result, Sliding, keep, shape};

/// Ops on 2-D inputs `[batch, channels, height, width]` or 1-D inputs `[batch, channels, width]`.
/// Convolution and pooling also accept 3-D inputs `[batch, channels, depth, height, width]`.
impl<'g> Expr<'g> {
    /// Convolves (strictly, correlates) with `weights [out, in / groups, height, width]`.
    #[track_caller]
    #[doc(alias = "conv1d", alias = "conv2d", alias = "conv3d")]
    pub fn conv(self, weights: Self, sliding: Sliding) -> Self {
        if self.has_three_spatial_axes() {
            return self.graph.define("conv", || self.conv_3d(weights, sliding));
        }
        self.define_nchw_op("conv", sliding, |x, sliding| {
            let (w, window) =
                self.prepare_conv_weights(weights, sliding.reject_output_padding()?)?;
            let shape = compute_output_shape(x, &window, sliding).with_dim(1, w.dim(0));
            x.apply_op_with_shape(Op::Conv { window, groups: sliding.groups }, &[w], shape)
        })
    }

    /// Computes the adjoint of [`conv`](Self::conv), with
    /// `weights [in, out / groups, height, width]`.
    #[track_caller]
    #[doc(alias = "conv_transpose1d", alias = "conv_transpose2d", alias = "conv_transpose3d")]
    pub fn conv_transpose(self, weights: Self, sliding: Sliding) -> Self {
        if self.has_three_spatial_axes() {
            let convolve = || self.conv_transpose_3d(weights, sliding);
            return self.graph.define("conv_transpose", convolve);
        }
        self.define_nchw_op("conv_transpose", sliding, |x, sliding| {
            let ((w, window), groups) =
                (self.prepare_conv_weights(weights, sliding)?, sliding.groups);
            let [height, width] =
                [0, 1].map(|axis| sliding.compute_transposed_size(&window, axis, x.dim(axis + 2)));
            let shape = shape![x.dim(0), w.dim(1) * groups, height, width];
            x.apply_op_with_shape(Op::ConvInputGrad { window, groups }, &[w], shape)
        })
    }

    /// Computes the maximum of each window. Its gradient goes to the first maximum.
    #[track_caller]
    #[doc(alias = "max_pool1d", alias = "max_pool2d", alias = "max_pool3d")]
    pub fn max_pool(self, size: impl Into<Extent>, sliding: Sliding) -> Self {
        if self.has_three_spatial_axes() {
            let pool = || self.pool_3d(Self::max_pool, size.into(), sliding);
            return self.graph.define("max_pool", pool);
        }
        self.define_nchw_op("max_pool", sliding, |x, sliding| {
            let size = self.resolve_window_size(size)?;
            let window = sliding.build_pool_window(size)?;
            let pool = |x: Self| {
                x.apply_op_with_shape(
                    Op::MaxPool(window),
                    &[],
                    compute_output_shape(x, &window, sliding),
                )
            };
            match x.match_op(&Op::Unary(UnaryOp::Relu)) {
                // Max pooling commutes with ReLU, which has fewer elements to process after
                // pooling.
                Some([inner]) => Ok(pool(inner)?.relu()),
                None => pool(x),
            }
        })
    }

    /// Computes the mean of each window.
    #[track_caller]
    #[doc(alias = "avg_pool1d", alias = "avg_pool2d", alias = "avg_pool3d")]
    pub fn avg_pool(self, size: impl Into<Extent>, sliding: Sliding) -> Self {
        if self.has_three_spatial_axes() {
            let pool = |x: Self| x.pool_3d(Self::avg_pool, size.into(), sliding);
            return self.graph.define("avg_pool", || self.with_f32_upcast(pool));
        }
        self.define_nchw_op("avg_pool", sliding, |x, sliding| {
            let size = self.resolve_window_size(size)?;
            let window = sliding.build_pool_window(size)?;
            let pooled = compute_output_shape(x, &window, sliding);
            let sums =
                |x: Self, window| Ok::<_, crate::Error>(x.im2col(window, &pooled)?.sum([2, 3]));
            let unpadded = sliding.before == [0; 2] && sliding.after == [0; 2];
            x.with_f32_upcast(|x| {
                if !sliding.ceil && (unpadded || sliding.count_padding) {
                    return Ok(sums(x, window)? / (Dim::from(size[0]) * size[1]));
                }
                let (mut counted, mut count_window) = (shape![1, 1, x.dim(2), x.dim(3)], window);
                for axis in (0..2).filter(|_| sliding.count_padding) {
                    counted[axis + 2] =
                        counted[axis + 2] + sliding.before[axis] + sliding.after[axis];
                    count_window.pad_before[axis] = 0;
                }
                Ok(sums(x, window)? / sums(x.graph.ones(x.dtype()?, counted), count_window)?)
            })
        })
    }

    /// Computes the mean over the spatial axes, which are kept with size 1.
    #[track_caller]
    pub fn global_avg_pool(self) -> Self {
        self.mean(keep(2..))
    }

    /// Computes the maximum over the spatial axes, which are kept with size 1.
    #[track_caller]
    pub fn global_max_pool(self) -> Self {
        self.max(keep(2..))
    }

    /// Extracts each window as a column (im2col), giving `[batch, channels * taps, windows]`.
    #[track_caller]
    #[doc(alias = "im2col")]
    pub fn unfold(self, size: impl Into<Extent>, sliding: Sliding) -> Self {
        self.graph.define("unfold", || {
            ensure!(
                !self.has_three_spatial_axes(),
                "`self` must be a 1-D or 2-D input (rank 3 or 4), got shape {}",
                self.shape()?
            );
            let (x, sliding) = self.to_nchw(sliding.reject_groups()?.reject_output_padding()?)?;
            let window = sliding.build_window(self.resolve_window_size(size)?, [1; 2])?;
            let columns = x.im2col(window, &compute_output_shape(x, &window, sliding))?;
            Ok(columns.merge_axes(4).merge_axes(2).merge_axes(1))
        })
    }

    pub(super) fn im2col(self, window: Window, output_shape: &Dims) -> Result<Self> {
        let shape = shape![
            self.dim(0),
            self.dim(1),
            window.size[0],
            window.size[1],
            output_shape[2],
            output_shape[3]
        ];
        self.apply_op_with_shape(Op::Unfold(window), &[], shape)
    }

    fn resolve_window_size(self, size: impl Into<Extent>) -> Result<[usize; 2]> {
        let [height, width] = size.into().height_width();
        Ok([if self.rank()? == 3 { 1 } else { height }, width])
    }

    /// Returns `weights` with rank 4, and their window.
    fn prepare_conv_weights(self, weights: Self, sliding: Sliding) -> Result<(Self, Window)> {
        let (x, w) = (self.shape()?, weights.shape()?);
        ensure!(x.len() == w.len(), "`weights` must have the rank of the input {x}, got shape {w}");
        let weights = weights.to_nchw(sliding)?.0;
        let Some(size) = Dims::from(&weights.shape()?[2..]).fixed() else {
            bail!("`weights` must have a static kernel size, got shape {w}");
        };
        Ok((weights, sliding.build_window([size[0], size[1]], [1; 2])?))
    }

    fn to_nchw(self, sliding: Sliding) -> Result<(Self, Sliding)> {
        match self.rank()? {
            3 => Ok((self.unsqueeze(2), sliding.to_unit_height())),
            4 => Ok((self, sliding)),
            _ => bail!(
                "the input must be [batch, channels, ((depth,) height,) width], got shape {}",
                self.shape()?
            ),
        }
    }

    /// Defines an op on NCHW inputs. A 1-D input is treated as 2-D with height 1.
    #[track_caller]
    fn define_nchw_op(
        self,
        op: &'static str,
        sliding: Sliding,
        build: impl FnOnce(Self, Sliding) -> Result<Self>,
    ) -> Self {
        self.graph.define(op, || {
            let (x, sliding) = self.to_nchw(sliding)?;
            let result = build(x, sliding)?;
            Ok(if self.rank()? == 3 { result.squeeze(2) } else { result })
        })
    }
}

/// Returns the shape of the NCHW input `x` with one spatial element per window.
pub(super) fn compute_output_shape(x: Expr<'_>, window: &Window, sliding: Sliding) -> Dims {
    let [height, width] =
        [0, 1].map(|axis| sliding.compute_output_size(window, axis, x.dim(axis + 2)));
    shape![x.dim(0), x.dim(1), height, width]
}
