//! Conventions for the order of axes: image formats, and row- or column-major memory.

use crate::{Data, Error, Layout, Result, Shape, Tensor, TensorBase};

/// The axis order of a 4-D batch of images.
///
/// ```
/// use tensor_core::{DType, ImageFormat, Tensor};
///
/// let photos = Tensor::zeros(DType::U8, [8, 480, 640, 3])?;
/// assert_eq!(ImageFormat::Nhwc.channels(photos.shape())?, 3);
/// let planes = photos.permute(&ImageFormat::Nhwc.axes_to(ImageFormat::Nchw))?;
/// assert_eq!(*planes.shape(), [8, 3, 480, 640]);
/// # Ok::<(), tensor_core::Error>(())
/// ```
#[doc(alias = "data_format", alias = "memory_format")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ImageFormat {
    /// Batch, channel, height, width.
    Nchw,
    /// Batch, height, width, channel.
    Nhwc,
}

macro_rules! image_axes {
    ($($name:ident $meaning:literal $role:literal),*) => {$(
        #[doc = concat!("Returns the ", $meaning, " of a shape in this format.")]
        ///
        /// # Errors
        /// Fails unless `shape` has rank 4.
        pub fn $name(self, shape: &[usize]) -> Result<usize> {
            match shape.len() {
                4 => Ok(shape[self.nchw_axes()[$role]]),
                _ => Err(Error::shape(stringify!($name), "`shape` must have rank 4", &[shape])),
            }
        }
    )*};
}

impl ImageFormat {
    /// Returns the indices of the batch, channel, height and width axes.
    const fn nchw_axes(self) -> [usize; 4] {
        match self {
            Self::Nchw => [0, 1, 2, 3],
            Self::Nhwc => [0, 3, 1, 2],
        }
    }

    image_axes!(batch "number of images" 0, channels "number of channels" 1, height "height" 2, width "width" 3);

    /// Returns the shape with these dimensions in this format.
    pub fn shape(self, batch: usize, channels: usize, height: usize, width: usize) -> Shape {
        Self::Nchw.axes_to(self).map(|axis| [batch, channels, height, width][axis]).into()
    }

    /// Returns the permutation that turns a tensor in this format into one in `target`.
    pub fn axes_to(self, target: Self) -> [usize; 4] {
        let mut axes = [0; 4];
        for (to, from) in target.nchw_axes().into_iter().zip(self.nchw_axes()) {
            axes[to] = from;
        }
        axes
    }
}

/// The memory order: which axis is innermost. It never changes a tensor's logical values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Order {
    /// The last axis is innermost, as in C.
    RowMajor,
    /// The first axis is innermost, as in Fortran.
    ColumnMajor,
}

impl Layout {
    /// Creates a contiguous column-major layout at offset 0.
    pub fn column_major(shape: impl Into<Shape>) -> Self {
        let mut reversed = shape.into();
        reversed.reverse();
        Self::contiguous(reversed).reverse_axes()
    }
}

impl<D: Data> TensorBase<D> {
    /// Returns whether the elements are contiguous in `order`.
    pub fn is_in_order(&self, order: Order) -> bool {
        match order {
            Order::RowMajor => self.is_contiguous(),
            Order::ColumnMajor => self.layout().reverse_axes().is_contiguous(),
        }
    }
}

impl Tensor {
    /// Returns this tensor if it is contiguous in `order`, and otherwise a copy in that order.
    ///
    /// # Errors
    /// Fails if the copy cannot be allocated.
    #[doc(alias = "asfortranarray")]
    pub fn to_order(&self, order: Order) -> Result<Self> {
        match order {
            Order::RowMajor => self.contiguous(),
            Order::ColumnMajor => Ok(self.reverse_axes().contiguous()?.reverse_axes()),
        }
    }

    /// Converts a batch of images to a contiguous tensor in the format `to`. For a zero-copy
    /// permutation, see [`ImageFormat::axes_to`].
    ///
    /// # Errors
    /// Fails if the rank is not 4, or the copy cannot be allocated.
    pub fn to_format(&self, from: ImageFormat, to: ImageFormat) -> Result<Self> {
        self.permute(from.axes_to(to))?.contiguous()
    }
}
