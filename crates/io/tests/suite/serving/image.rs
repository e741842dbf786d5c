//! Image decoding and preprocessing.

use serde_json::{Value, json};
use tensor_core::{DType, Tensor};
use tensor_io::pretrained::{ImageProcessor, read_image};

use super::{EXPECTED, Result, copy_model_with, get_fixture_path, load_expected_tensor};
use crate::assert_error_contains;

fn load_processor(config: &Value) -> Result<ImageProcessor> {
    Ok(ImageProcessor::load(&copy_model_with("bert", "preprocessor_config.json", config)?)?)
}

#[test]
fn decoding_matches_pillow() -> Result {
    // JPEG decoders round the inverse DCT and the color conversion differently.
    for (name, tolerance) in [("rgba.png", 0.0), ("gray.png", 0.0), ("rotated.jpg", 3.0)] {
        let (actual, expected) = (read_image(get_fixture_path(name))?, load_expected_tensor(name)?);
        assert_eq!((actual.dtype(), actual.shape()), (DType::U8, expected.shape()));
        let expected = expected.cast(DType::F32)?;
        assert!(actual.cast(DType::F32)?.all_close(&expected, 0.0, tolerance), "{name}");
    }
    Ok(())
}

#[test]
fn preprocessing_matches_transformers() -> Result {
    let image = read_image(get_fixture_path("rgba.png"))?;
    for (index, config) in EXPECTED["image_processors"].as_array().unwrap().iter().enumerate() {
        let processor = load_processor(config)?;
        let expected = load_expected_tensor(&format!("pixel_values_{index}"))?;
        assert_eq!(processor.output_size().unwrap(), expected.shape()[1..]);
        assert!(processor.preprocess(&image)?.all_close(&expected, 1e-5, 1e-5), "{config}");
    }
    Ok(())
}

#[test]
fn invalid_images_and_settings_are_named() -> Result {
    let directory = tempfile::tempdir()?;
    for name in ["rgba.png", "rotated.jpg"] {
        let (bytes, path) = (std::fs::read(get_fixture_path(name))?, directory.path().join(name));
        for len in [0, 20, bytes.len() / 2, bytes.len() - 40] {
            std::fs::write(&path, &bytes[..len])?;
            assert_error_contains(read_image(&path), &format!("{name}: "));
        }
    }
    for (key, value) in [
        ("resample", json!(1)),
        ("size", json!({"shortest_edge": 8, "longest_edge": 9})),
        ("size", json!(0)),
        ("image_std", json!([1, 0, 1])),
        ("do_pad", json!(true)),
        ("image_processor_type", json!("DetrImageProcessor")),
    ] {
        let mut config = EXPECTED["image_processors"][0].clone();
        config[key] = value;
        assert_error_contains(
            load_processor(&config),
            &format!("preprocessor_config.json: `{key}`"),
        );
    }
    let processor = load_processor(&EXPECTED["image_processors"][0])?;
    assert_error_contains(
        processor.preprocess(&Tensor::zeros(DType::U8, [4, 4, 3])?),
        "[3, height",
    );
    Ok(())
}
