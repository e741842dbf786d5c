//! Extraction of sliding windows from images (im2col), and its adjoint (col2im).
//!
//! Images are `[N, C, H, W]` and windows `[N, C, KH, KW, OH, OW]`. The pixels that one kernel tap
//! reads across all windows are a strided view, so each tap costs one copy or one addition.

use tensor_core::{DType, Error, Result, TensorView, TensorViewMut};

use super::copy::{cast, copy, fill, update_in_wider_dtype};
use crate::TensorOps;
use crate::conv::Window;

/// Copies each window of `x`, with zeros where it covers padding.
pub fn unfold(window: &Window, x: &TensorView, out: &mut TensorViewMut) -> Result<()> {
    out.dtype().require_dtype("unfold", x.dtype())?;
    let taps = compute_tap_ranges("unfold", window, x.shape(), out.shape())?;
    fill(0.into(), out)?;
    for tap in taps {
        copy(&slice_image!(x, tap), &mut slice_windows!(out.reborrow(), tap))?;
    }
    Ok(())
}

/// Computes the adjoint of [`unfold`]: zeroes `out`, then adds each window at its coordinates.
pub fn fold(window: &Window, windows: &TensorView, out: &mut TensorViewMut) -> Result<()> {
    out.dtype().require_dtype("fold", windows.dtype())?;
    let taps = compute_tap_ranges("fold", window, out.shape(), windows.shape())?;
    fill(0.into(), out)?;
    if out.dtype().is_half() {
        let upcast = cast(windows, DType::F32)?;
        return update_in_wider_dtype(DType::F32, out, |out| fold(window, &upcast.view(), out));
    }
    for tap in taps {
        slice_image!(out.reborrow(), tap).in_place().add(slice_windows!(windows, tap))?;
    }
    Ok(())
}

/// The range of windows along one axis in which a kernel tap is inside the image.
#[derive(Clone, Copy)]
struct TapRange {
    tap: usize,
    first_window: usize,
    windows: usize,
    first_pixel: usize,
    stride: usize,
}

impl TapRange {
    fn new(
        window: &Window,
        axis: usize,
        tap: usize,
        pixels: usize,
        windows: usize,
    ) -> Option<Self> {
        let mut inside = (0..windows)
            .filter_map(|index| Some((index, window.source(axis, index, tap, pixels)?)));
        let (first_window, first_pixel) = inside.next()?;
        let (windows, stride) = (1 + inside.count(), window.stride[axis]);
        Some(Self { tap, first_window, windows, first_pixel, stride })
    }

    fn pixel_range(&self) -> std::ops::RangeInclusive<isize> {
        self.first_pixel as isize..=(self.first_pixel + (self.windows - 1) * self.stride) as isize
    }
}

// Macros, because shared and mutable views have these methods in common but no trait for them.
macro_rules! slice_image {
    ($image:expr, $tap:expr) => {{
        let [vertical, horizontal] = $tap;
        $image.slice_step(2, vertical.pixel_range(), vertical.stride as isize)?.slice_step(
            3,
            horizontal.pixel_range(),
            horizontal.stride as isize,
        )?
    }};
}

macro_rules! slice_windows {
    ($windows:expr, $tap:expr) => {{
        let [vertical, horizontal] = $tap;
        let plane = $windows.index(2, vertical.tap)?.index(2, horizontal.tap)?;
        plane.narrow(2, vertical.first_window, vertical.windows)?.narrow(
            3,
            horizontal.first_window,
            horizontal.windows,
        )?
    }};
}
use {slice_image, slice_windows};

/// Returns the vertical and horizontal ranges of every tap that overlaps the image.
fn compute_tap_ranges(
    op: &'static str,
    &window: &Window,
    image: &[usize],
    windows: &[usize],
) -> Result<impl Iterator<Item = [TapRange; 2]> + use<>> {
    let (pixels, counts) = match (image, windows) {
        (&[_, _, height, width], &[_, _, _, _, rows, columns])
            if image[..2] == windows[..2] && windows[2..4] == window.size =>
        {
            ([height, width], [rows, columns])
        }
        _ => {
            let reason = "the image and windows must be [N, C, H, W] and [N, C, KH, KW, OH, OW]";
            return Err(Error::shape(op, reason, &[image, windows]));
        }
    };
    let ranges_along = move |axis: usize| {
        let tap_range = move |tap| TapRange::new(&window, axis, tap, pixels[axis], counts[axis]);
        (0..window.size[axis]).filter_map(tap_range)
    };
    Ok(ranges_along(0)
        .flat_map(move |vertical| ranges_along(1).map(move |horizontal| [vertical, horizontal])))
}
