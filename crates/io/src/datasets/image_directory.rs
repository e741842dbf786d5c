//! Directories of images, with one subdirectory per class.

use std::fs;
use std::path::{Path, PathBuf};

use tensor_core::{Rng, Tensor};
use tensor_graph::data::{Dataset, check_index};

use crate::error::{Error, Result, with_file_context};
use crate::pretrained::read_image;

const SUPPORTED_EXTENSIONS: [&str; 4] = ["jfif", "jpeg", "jpg", "png"];
/// Images in these formats are an error, because skipping them would silently lose samples.
const UNSUPPORTED_EXTENSIONS: [&str; 9] =
    ["avif", "bmp", "gif", "heic", "pgm", "ppm", "tif", "tiff", "webp"];

/// JPEG and PNG images at any depth under `DIRECTORY/CLASS/`, decoded on demand.
///
/// Classes are numbered in the order of their names. Hidden files, and files that are not images,
/// are skipped.
#[derive(Clone, Debug)]
#[doc(alias = "ImageFolder")]
pub struct ImageDirectory {
    classes: Vec<String>,
    /// The path and the class index of each image.
    images: Vec<(PathBuf, usize)>,
}

/// An item of an [`ImageDirectory`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LabeledImage {
    /// The RGB pixels, as u8 `[3, height, width]`.
    pub image: Tensor,
    /// The index into [`ImageDirectory::classes`].
    pub label: i64,
}

impl ImageDirectory {
    /// Lists the images.
    ///
    /// # Errors
    /// If a directory cannot be read, there is no class, a class has no image, or an image has an
    /// unsupported format.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self> {
        let directory = directory.as_ref();
        let (mut classes, mut images) = (Vec::new(), Vec::new());
        for class in list_visible_entries(directory)?.iter().filter(|entry| entry.is_dir()) {
            let paths = find_images(class)?;
            if paths.is_empty() {
                let reason = "a class directory must contain a JPEG or PNG image, got none";
                return with_file_context(class, || Err(Error::invalid(reason)));
            }
            images.extend(paths.into_iter().map(|path| (path, classes.len())));
            classes.push(class.file_name().unwrap_or_default().to_string_lossy().into_owned());
        }
        if classes.is_empty() {
            let reason = "expected one subdirectory of images for each class, got no subdirectory";
            return with_file_context(directory, || Err(Error::invalid(reason)));
        }
        Ok(Self { classes, images })
    }

    /// Returns the class names, sorted.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }
}

impl Dataset for ImageDirectory {
    type Item = LabeledImage;

    fn len(&self) -> usize {
        self.images.len()
    }

    fn load(&self, index: usize, _: &mut Rng) -> tensor_graph::Result<LabeledImage> {
        check_index(index, self.len())?;
        let (path, class) = &self.images[index];
        Ok(LabeledImage { image: read_image(path)?, label: *class as i64 })
    }
}

/// Returns the sorted entries of `directory`, except hidden ones and the metadata of macOS zips.
fn list_visible_entries(directory: &Path) -> Result<Vec<PathBuf>> {
    with_file_context(directory, || {
        let mut entries = fs::read_dir(directory)?.collect::<Result<Vec<_>, _>>()?;
        entries.retain(|entry| {
            let name = entry.file_name();
            !name.as_encoded_bytes().starts_with(b".") && name != "__MACOSX"
        });
        entries.sort_by_cached_key(fs::DirEntry::file_name);
        Ok(entries.iter().map(fs::DirEntry::path).collect())
    })
}

/// Returns the images at any depth under `directory`, in sorted order.
fn find_images(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut images = Vec::new();
    for entry in list_visible_entries(directory)? {
        let extension = entry.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        if entry.is_dir() {
            let target = entry.canonicalize()?;
            if directory
                .ancestors()
                .any(|parent| parent.canonicalize().is_ok_and(|path| path == target))
            {
                let reason = "the symbolic link points to a directory that contains it";
                return with_file_context(&entry, || Err(Error::invalid(reason)));
            }
            images.extend(find_images(&entry)?);
        } else if SUPPORTED_EXTENSIONS.contains(&&*extension) {
            images.push(entry);
        } else if UNSUPPORTED_EXTENSIONS.contains(&&*extension) {
            let reason =
                format!("expected a JPEG or PNG image, got {extension}; convert or remove it");
            return with_file_context(&entry, || Err(Error::unsupported(reason)));
        }
    }
    Ok(images)
}
