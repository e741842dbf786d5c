//! Image augmentation, as in torchvision. An image is `[.., height, width]`.
//!
//! ```
//! use tensor_graph::data::augment;
//! use tensor_graph::prelude::*;
//!
//! let (image, rng) = (Tensor::zeros(U8, [3, 375, 500])?, &mut Rng::seeded(7));
//! let image = augment::random_resized_crop(&image, [224, 224], 0.08..=1.0, rng)?;
//! let image = augment::random_flip(&image, rng)?;
//! let pixels = augment::normalize(&image, &[0.485, 0.456, 0.406], &[0.229, 0.224, 0.225])?;
//! assert_eq!(pixels.dtype(), F32);
//! # Ok::<(), tensor_graph::Error>(())
//! ```

use std::ops::RangeInclusive;

use tensor_core::DType::{F32, U8};
use tensor_core::{Rng, Tensor};
use tensor_ops::{Padding, TensorOps};

use crate::error::{bail, ensure};
use crate::{Interpolation, Result, TensorFormulas};

/// The aspect ratio of a random resized crop is between this and its reciprocal.
const MAX_ASPECT_RATIO: f64 = 4.0 / 3.0;
/// The number of random sizes that are tried before a crop falls back to the center.
const MAX_CROP_ATTEMPTS: usize = 10;

/// Mirrors `image` horizontally with probability 0.5.
///
/// # Errors
/// If `image` is empty, or has fewer than two axes.
#[doc(alias = "RandomHorizontalFlip")]
pub fn random_flip(image: &Tensor, rng: &mut Rng) -> Result<Tensor> {
    get_image_size(image)?;
    Ok(if rng.below(2) == 1 { image.flip(-1)? } else { image.clone() })
}

/// Pads each side with `padding` zeros, and crops `[height, width]` at a random offset.
///
/// # Errors
/// If `size` exceeds the padded image, or allocation fails.
#[doc(alias = "RandomCrop")]
pub fn random_crop(
    image: &Tensor,
    size: [usize; 2],
    padding: usize,
    rng: &mut Rng,
) -> Result<Tensor> {
    get_image_size(image)?;
    let pad = |x: &Tensor, axis: isize| x.pad(axis, padding, padding, Padding::Constant(0.0));
    let padded = if padding == 0 { image.clone() } else { pad(&pad(image, -2)?, -1)? };
    crop_image(&padded, size, |slack| rng.below(slack + 1))
}

/// Crops `[height, width]` at the center.
///
/// # Errors
/// If `size` exceeds the image.
#[doc(alias = "CenterCrop")]
pub fn center_crop(image: &Tensor, size: [usize; 2]) -> Result<Tensor> {
    crop_image(image, size, |slack| (slack as f64 / 2.0).round_ties_even() as usize)
}

/// Crops a random fraction in `scale` of the area, with an aspect ratio from 3/4 to 4/3, and
/// resizes it to `[height, width]` with antialiased bilinear interpolation.
///
/// # Errors
/// If `scale` is not within `0..=1`, `image` is empty or neither u8 nor float, or allocation fails.
#[doc(alias = "RandomResizedCrop")]
pub fn random_resized_crop(
    image: &Tensor,
    size: [usize; 2],
    scale: RangeInclusive<f64>,
    rng: &mut Rng,
) -> Result<Tensor> {
    let (min_scale, max_scale) = (*scale.start(), *scale.end());
    ensure!(
        0.0 <= min_scale && min_scale <= max_scale && max_scale <= 1.0,
        "`scale` must be a range within 0..=1, got {scale:?}"
    );
    let [height, width] = get_image_size(image)?.map(|len| len as f64);
    let sample_size = |_| {
        let area = height * width * (min_scale + (max_scale - min_scale) * rng.uniform());
        let ratio = MAX_ASPECT_RATIO.powf(2.0 * rng.uniform() - 1.0);
        let size = [area / ratio, area * ratio].map(|square| square.sqrt().round());
        ((1.0..=height).contains(&size[0]) && (1.0..=width).contains(&size[1])).then_some(size)
    };
    let cropped = match (0..MAX_CROP_ATTEMPTS).find_map(sample_size) {
        Some(size) => random_crop(image, size.map(|len| len as usize), 0, rng)?,
        None => {
            let size = [height.min(width * MAX_ASPECT_RATIO), width.min(height * MAX_ASPECT_RATIO)];
            center_crop(image, size.map(|len| len.round() as usize))?
        }
    };
    cropped.resize(size, Interpolation::linear().antialias(true))
}

/// Computes `(image - mean) / std` in f32, for each channel of `[.., channels, height, width]`. A
/// u8 image is first scaled to `0..=1`.
///
/// # Errors
/// If `mean` and `std` do not have one value per channel, `std` is not positive, or `image` is
/// neither u8 nor float.
#[doc(alias = "ToTensor")]
pub fn normalize(image: &Tensor, mean: &[f64], std: &[f64]) -> Result<Tensor> {
    let (dtype, shape) = (image.dtype(), image.shape());
    ensure!(dtype == U8 || dtype.is_float(), "`image` must be u8 or float, got {dtype}");
    ensure!(
        shape.iter().rev().nth(2) == Some(&mean.len()) && std.len() == mean.len(),
        "`mean` and `std` must have one value per channel of `image` {shape}, which is \
         [.., channels, height, width], got {mean:?} and {std:?}"
    );
    ensure!(std.iter().all(|&std| std > 0.0), "`std` must be positive, got {std:?}");
    let max_value = if dtype == U8 { 255.0 } else { 1.0 };
    let to_channels =
        |values: &[f64]| Tensor::from_fn([values.len(), 1, 1], |i| (values[i] * max_value) as f32);
    let mut result = image.copy_as(F32)?;
    result.in_place().sub(to_channels(mean)?)?;
    result.in_place().div(to_channels(std)?)?;
    Ok(result)
}

fn get_image_size(image: &Tensor) -> Result<[usize; 2]> {
    match image.shape().last_chunk() {
        Some(&size) if !image.is_empty() => Ok(size),
        _ => {
            bail!("`image` must have a non-empty shape [.., height, width], got {}", image.shape())
        }
    }
}

/// Returns a view of `size`. `choose_offset` receives the largest valid offset of each axis.
fn crop_image(
    image: &Tensor,
    size @ [height, width]: [usize; 2],
    choose_offset: impl FnMut(usize) -> usize,
) -> Result<Tensor> {
    let available = get_image_size(image)?;
    ensure!(
        height <= available[0] && width <= available[1],
        "crop `size` must be at most the image's {available:?}, got {size:?}"
    );
    let [top, left] = [available[0] - height, available[1] - width].map(choose_offset);
    Ok(image.narrow(-2, top, height)?.narrow(-1, left, width)?)
}
