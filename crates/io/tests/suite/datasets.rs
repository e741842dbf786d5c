//! Datasets that read files.

use std::fs;

use tensor_core::{DType, Tensor};
use tensor_graph::data::{DataLoader, Dataset};
use tensor_io::datasets::{JsonLines, TokenFile};

use crate::assert_error_contains;

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

#[derive(Debug, PartialEq, serde::Deserialize)]
struct Record {
    text: String,
}

#[test]
fn json_lines_accepts_line_endings_and_byte_order_marks() -> Result {
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("data.jsonl");
    let text = "{\"text\": \"é\\n\"}\r\n\r\n{\"id\": 1, \"text\": \"007\"}";
    let marked = format!("\u{feff}{text}\n\n");
    let utf16: Vec<_> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), marked.as_bytes(), &utf16] {
        fs::write(&path, bytes)?;
        let records = JsonLines::<Record>::open(&path)?;
        let texts: Vec<_> = records.items().map(|record| record.unwrap().text).collect();
        assert_eq!(texts, ["é\n", "007"]);
    }
    for (text, expected) in [
        (
            "{\"text\": \"a\"}\n\n{\"txt\": \"b\"}\n",
            "data.jsonl: invalid record: missing field `text` at line 3",
        ),
        ("{\"text\": \"a\"}\n{\"text\": \"b", "at line 2"),
        ("[{\"text\": \"a\"}]", "got an array"),
    ] {
        fs::write(&path, text)?;
        assert_error_contains(JsonLines::<Record>::open(&path), expected);
    }
    Ok(())
}

#[test]
fn token_file_gives_shifted_windows() -> Result {
    let directory = tempfile::tempdir()?;
    let [raw, npy] = ["tokens.bin", "tokens.npy"].map(|name| directory.path().join(name));
    let tokens = Tensor::from_vec(vec![10_u16, 11, 12, 13, 50_000, 15], [6])?;
    fs::write(&raw, tokens.as_bytes()?)?;
    tensor_io::save_tensor(&npy, &tokens)?;
    // SAFETY: the files are not modified.
    let open = |path, dtype, length| unsafe { TokenFile::open(path, dtype, length) };
    for path in [&raw, &npy] {
        let batch = DataLoader::new(open(path, DType::U16, 2)?, 8)?.epoch(0).next().unwrap()?;
        assert_eq!(batch.get("input_ids").unwrap().to_vec::<i64>()?, [10, 11, 12, 13]);
        assert_eq!(batch.get("targets").unwrap().to_vec::<i64>()?, [11, 12, 13, 50_000]);
    }
    assert_error_contains(open(&raw, DType::U16, 6), "`sequence_length`");
    assert_error_contains(open(&raw, DType::I64, 1), "got 12");
    assert_error_contains(open(&npy, DType::I16, 1), "got u16");
    Ok(())
}

#[cfg(feature = "pretrained-local")]
#[test]
fn image_directory_lists_classes_and_rejects_unsupported_images() -> Result {
    use tensor_io::datasets::ImageDirectory;

    let directory = tempfile::tempdir()?;
    let (root, source) = (directory.path(), crate::fixture_path("serving/gray.png"));
    assert_error_contains(ImageDirectory::open(root), "one subdirectory of images for each class");
    for name in ["dog/old/a.PNG", "dog/._a.png", "dog/notes.txt", "cat/b.png", ".cache/c.png"] {
        fs::create_dir_all(root.join(name).parent().unwrap())?;
        fs::copy(&source, root.join(name))?;
    }
    let images = ImageDirectory::open(root)?;
    assert_eq!(images.classes(), ["cat", "dog"]);
    let items = images.items().collect::<tensor_graph::Result<Vec<_>>>()?;
    assert_eq!(items.iter().map(|item| item.label).collect::<Vec<_>>(), [0, 1]);
    assert_eq!(items[1].image, tensor_io::pretrained::read_image(&source)?);

    fs::write(root.join("cat/b.png"), "corrupt")?;
    assert_error_contains(images.items().next().unwrap(), "b.png");
    fs::write(root.join("cat/d.webp"), "")?;
    assert_error_contains(ImageDirectory::open(root), "d.webp: expected a JPEG or PNG image");
    Ok(())
}
