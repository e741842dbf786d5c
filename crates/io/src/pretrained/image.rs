//! Decodes images, and preprocesses them as transformers' image processors do.

use std::io::Cursor;
use std::path::Path;

use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader};
use serde::Deserialize;
use tensor_core::{DType, Tensor};
use tensor_graph::{Interpolation, TensorFormulas};

use super::Source;
use super::settings::Settings;
use crate::error::with_file_context;
use crate::{Error, Result};

/// Pillow's numbers of resampling filters.
const BILINEAR: u8 = 2;
const BICUBIC: u8 = 3;
/// From this size on, ConvNeXt's processor resizes to a square instead of cropping.
const CONVNEXT_MIN_UNCROPPED_SIZE: usize = 384;
const MAX_EDGE: usize = 1 << 14;

/// Reads a JPEG or PNG file as [`decode_image`] does.
///
/// # Errors
/// If the file cannot be read, and as for [`decode_image`].
pub fn read_image(path: impl AsRef<Path>) -> Result<Tensor> {
    with_file_context(path.as_ref(), || decode_image(&std::fs::read(&path)?))
}

/// Decodes a JPEG or PNG image to RGB, as u8 `[3, height, width]`. It applies the EXIF
/// orientation, and discards an alpha channel.
///
/// # Errors
/// If `bytes` are truncated, corrupt or in another format, or decode to more than 512 MiB.
pub fn decode_image(bytes: &[u8]) -> Result<Tensor> {
    let format = image::guess_format(bytes).ok();
    let Some(format @ (ImageFormat::Jpeg | ImageFormat::Png)) = format else {
        let actual = format.map_or("an unknown format".into(), |format| format!("{format:?}"));
        return Err(Error::unsupported(format!("expected a JPEG or PNG image, got {actual}")));
    };
    // The decoder would fill the missing rows with gray.
    if format == ImageFormat::Jpeg && !has_jpeg_end_marker(bytes) {
        return Err(Error::truncated());
    }
    let decode = || {
        let mut decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder()?;
        image::Limits::default().reserve(decoder.total_bytes())?;
        let orientation = decoder.orientation()?;
        let mut image = DynamicImage::from_decoder(decoder)?;
        image.apply_orientation(orientation);
        Ok::<_, ImageError>(image.into_rgb8())
    };
    let image = decode().map_err(|error| Error::invalid(format!("invalid image: {error}")))?;
    let shape = [image.height() as usize, image.width() as usize, 3];
    Ok(Tensor::from_vec(image.into_raw(), shape)?.permute([2, 0, 1])?)
}

/// Walks the markers, so that the end marker of an embedded thumbnail does not count.
fn has_jpeg_end_marker(mut bytes: &[u8]) -> bool {
    loop {
        let skipped_len = match *bytes {
            [0xff, 0xd9, ..] => return true,
            // These segments store their length. Restart markers and stuffed bytes have none.
            [0xff, 0xc0..=0xcf | 0xda..=0xfe, high, low, ..] => {
                2 + usize::from(u16::from_be_bytes([high, low]))
            }
            _ => 1,
        };
        let Some(rest) = bytes.get(skipped_len..) else { return false };
        bytes = rest;
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(untagged, deny_unknown_fields)]
#[serde(expecting = "expected a number, `height` and `width`, or `shortest_edge`")]
enum Size {
    Edge(usize),
    Pair([usize; 2]),
    Exact { height: usize, width: usize },
    ShortestEdge { shortest_edge: usize },
}

#[derive(Clone, Copy, Debug)]
enum Resize {
    Exact([usize; 2]),
    /// Keeps the aspect ratio.
    ShortestEdge(usize),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number, or 3 numbers")]
enum ChannelValues {
    Shared(f32),
    Each([f32; 3]),
}

/// The Python classes, which differ in their defaults.
#[derive(Clone, Copy, PartialEq)]
enum Family {
    Vit,
    ConvNext,
    /// Also that of DINOv2.
    Bit,
}

/// Resizes, crops and normalizes images as a model's `preprocessor_config.json` specifies.
///
/// ```no_run
/// use tensor_io::pretrained::{ImageProcessor, read_image};
///
/// let processor = ImageProcessor::load("microsoft/resnet-50")?;
/// let pixel_values = processor.preprocess(&read_image("cat.jpg")?)?;
/// assert_eq!(pixel_values.shape()[..], [3, 224, 224]);
/// # Ok::<(), tensor_io::Error>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "AutoImageProcessor")]
pub struct ImageProcessor {
    resize: Option<Resize>,
    interpolation: Interpolation,
    crop_size: Option<[usize; 2]>,
    rescale_factor: f32,
    mean: [f32; 3],
    standard_deviation: [f32; 3],
}

impl ImageProcessor {
    /// Loads the image processor of a Hub name or a directory.
    ///
    /// # Errors
    /// As for [`Source::open`] and [`load_from`](Self::load_from).
    #[doc(alias = "from_pretrained")]
    pub fn load(name: impl AsRef<Path>) -> Result<Self> {
        Self::load_from(&Source::open(&name)?)
    }

    /// Loads the image processor of a ViT, DINOv2 or ResNet model.
    ///
    /// # Errors
    /// If the configuration is missing or invalid, or has a setting that is not implemented.
    pub fn load_from(source: &Source) -> Result<Self> {
        let settings = Settings::read_preprocessor(source, "image_processor")?;
        let family = identify_family(source, &settings)?;
        let is_enabled = |key, default| Result::<_>::Ok(settings.get(key)?.unwrap_or(default));
        if is_enabled("do_pad", false)? {
            return settings.reject("do_pad", "must be false");
        }
        let default_filter = if family == Family::Vit { BILINEAR } else { BICUBIC };
        let interpolation = match settings.get("resample")?.unwrap_or(default_filter) {
            BILINEAR => Interpolation::linear(),
            BICUBIC => Interpolation::cubic(),
            _ => return settings.reject("resample", "must be 2 (bilinear) or 3 (bicubic)"),
        };
        let (mut resize, mut crop_size) = (None, None);
        if is_enabled("do_resize", true)? {
            let default_edge = if family == Family::ConvNext { 384 } else { 224 };
            resize = Some(read_size(&settings, "size", default_edge, family == Family::Vit)?);
        }
        if is_enabled("do_center_crop", family == Family::Bit)? {
            let Resize::Exact(size) = read_size(&settings, "crop_size", 224, true)? else {
                return settings.reject("crop_size", "must have `height` and `width`");
            };
            crop_size = Some(size);
        }
        if let (Family::ConvNext, Some(Resize::ShortestEdge(edge))) = (family, resize) {
            let fraction = settings.get("crop_pct")?.unwrap_or(0.875);
            if !(0.1..=1.0).contains(&fraction) {
                return settings.reject("crop_pct", "must be from 0.1 to 1");
            }
            crop_size.get_or_insert([edge; 2]);
            resize = Some(match edge < CONVNEXT_MIN_UNCROPPED_SIZE {
                true => Resize::ShortestEdge((edge as f64 / fraction) as usize),
                false => Resize::Exact([edge; 2]),
            });
        }
        let rescale_factor = match is_enabled("do_rescale", true)? {
            true => settings.get("rescale_factor")?.unwrap_or(1.0 / 255.0),
            false => 1.0,
        };
        let [mean, standard_deviation] = match is_enabled("do_normalize", true)? {
            true => read_statistics(&settings, family)?,
            false => [[0.0; 3], [1.0; 3]],
        };
        let interpolation = interpolation.antialias(true);
        Ok(Self { resize, interpolation, crop_size, rescale_factor, mean, standard_deviation })
    }

    /// Returns the height and width of every preprocessed image, unless they depend on the input.
    pub fn output_size(&self) -> Option<[usize; 2]> {
        match self.resize {
            Some(Resize::Exact(size)) => self.crop_size.or(Some(size)),
            _ => self.crop_size,
        }
    }

    /// Converts a u8 `[3, height, width]` image to a model's f32 `pixel_values`, without the batch
    /// axis. It is [`resize`](Self::resize), then [`normalize`](Self::normalize).
    ///
    /// # Errors
    /// As for [`resize`](Self::resize).
    pub fn preprocess(&self, image: &Tensor) -> Result<Tensor> {
        self.normalize(&self.resize(image)?)
    }

    /// Resizes a u8 `[3, height, width]` image, and crops its center.
    ///
    /// # Errors
    /// If `image` is empty or has another dtype or shape, or allocation fails.
    pub fn resize(&self, image: &Tensor) -> Result<Tensor> {
        let (DType::U8, &[3, height @ (1..), width @ (1..)]) = (image.dtype(), &image.shape()[..])
        else {
            return Err(Error::invalid(format!(
                "`image` must be u8 [3, height, width] and not empty, got {} {}",
                image.dtype(),
                image.shape()
            )));
        };
        let size = match self.resize {
            None => [height, width],
            Some(Resize::Exact(size)) => size,
            Some(Resize::ShortestEdge(edge)) => {
                [height, width].map(|x| x * edge / height.min(width))
            }
        };
        let resized = image.resize(size, self.interpolation)?;
        let Some(crop_size) = self.crop_size else { return Ok(resized) };
        // An image that is smaller than the crop is padded with zeros.
        let mut cropped = Tensor::zeros(DType::U8, [3, crop_size[0], crop_size[1]])?;
        let (mut from, mut to) = (resized.view(), cropped.view_mut()?);
        for (axis, (len, crop_len)) in (1..3_usize).zip(size.into_iter().zip(crop_size)) {
            let kept_len = len.min(crop_len);
            from = from.narrow(axis, (len - kept_len) / 2, kept_len)?;
            to = to.narrow(axis, (crop_len - kept_len).div_ceil(2), kept_len)?;
        }
        to.assign(from)?;
        Ok(cropped)
    }

    /// Rescales and normalizes `[.., 3, height, width]` values from 0 to 255, as f32.
    ///
    /// # Errors
    /// If `image` has another shape, or allocation fails.
    pub fn normalize(&self, image: &Tensor) -> Result<Tensor> {
        let &[.., 3, height, width] = &image.shape()[..] else {
            let shape = image.shape();
            return Err(Error::invalid(format!("`image` must be [3, height, width], got {shape}")));
        };
        let mut values = image.contiguous()?.cast(DType::F32)?.to_tensor()?;
        let planes = values.as_slice_mut::<f32>()?.chunks_mut((height * width).max(1));
        for (plane, channel) in planes.zip((0..3).cycle()) {
            let (mean, deviation) = (self.mean[channel], self.standard_deviation[channel]);
            plane.iter_mut().for_each(|x| *x = (*x * self.rescale_factor - mean) / deviation);
        }
        Ok(values)
    }
}

fn identify_family(source: &Source, settings: &Settings) -> Result<Family> {
    let config = Settings::read_or_empty(source, "config.json")?;
    let keys = [
        (settings, "image_processor_type"),
        (settings, "feature_extractor_type"),
        (&config, "model_type"),
    ];
    for (file, key) in keys {
        let Some(name) = file.get::<String>(key)?.map(|name| name.to_lowercase()) else { continue };
        let prefix = name.split("imageprocessor").flat_map(|x| x.split("featureextractor")).next();
        return match prefix.unwrap_or_default() {
            "vit" => Ok(Family::Vit),
            "convnext" | "resnet" => Ok(Family::ConvNext),
            "bit" | "clip" | "dinov2" => Ok(Family::Bit),
            _ => file.reject(key, "must name the image processor of ViT, ConvNeXt, BiT or CLIP"),
        };
    }
    settings.reject("image_processor_type", "must name an image processor")
}

/// `is_square` determines whether a single number is both edges, or the shortest.
fn read_size(settings: &Settings, key: &str, default: usize, is_square: bool) -> Result<Resize> {
    let resize = match settings.get(key)?.unwrap_or(Size::Edge(default)) {
        Size::Edge(edge) if is_square => Resize::Exact([edge; 2]),
        Size::Edge(edge) | Size::ShortestEdge { shortest_edge: edge } => Resize::ShortestEdge(edge),
        Size::Pair([height, width]) | Size::Exact { height, width } => {
            Resize::Exact([height, width])
        }
    };
    match resize {
        Resize::Exact([1..=MAX_EDGE, 1..=MAX_EDGE]) | Resize::ShortestEdge(1..=MAX_EDGE) => {
            Ok(resize)
        }
        _ => settings.reject(key, format_args!("must be from 1 to {MAX_EDGE}")),
    }
}

/// Returns the mean and the standard deviation of each channel.
fn read_statistics(settings: &Settings, family: Family) -> Result<[[f32; 3]; 2]> {
    let [mean, deviation] = match family {
        Family::Bit => {
            [[0.481_454_66, 0.457_827_5, 0.408_210_73], [0.268_629_54, 0.261_302_6, 0.275_777_1]]
        }
        Family::Vit | Family::ConvNext => [[0.5; 3]; 2],
    };
    let read = |key, default| {
        Result::<_>::Ok(match settings.get(key)? {
            None => default,
            Some(ChannelValues::Shared(value)) => [value; 3],
            Some(ChannelValues::Each(values)) => values,
        })
    };
    let (mean, deviation) = (read("image_mean", mean)?, read("image_std", deviation)?);
    if deviation.contains(&0.0) {
        return settings.reject("image_std", "must not contain 0");
    }
    Ok([mean, deviation])
}
