use tempfile::NamedTempFile;
use tensor_core::{DType, FileTensor, MappedFile, QuantizedTensor, Result, Scheme};

use crate::assert_error;

fn create_temp_file(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

fn map_file(file: &NamedTempFile) -> MappedFile {
    // SAFETY: no test modifies a file after creating it.
    unsafe { MappedFile::open(file) }.unwrap()
}

#[test]
fn mapped_tensors_share_mmap_and_outlive_file_handle() -> Result<()> {
    let file = create_temp_file(&[1, 0, 2, 0, 3, 0, 4, 0]);
    let map = map_file(&file);
    let [first, second] = [0, 4].map(|offset| map.tensor(offset, DType::U16, [2]).unwrap());
    assert_eq!(
        [first.as_ptr(), second.as_ptr()],
        [0, 4].map(|offset| map.as_bytes()[offset..].as_ptr())
    );
    drop((map, first));
    assert_eq!(second.to_vec::<u16>()?, [3, 4]);
    Ok(())
}

#[test]
fn floats_load_from_unaligned_offset() -> Result<()> {
    let file = create_temp_file(&[&[9][..], &1.5_f32.to_le_bytes()].concat());
    assert_eq!(map_file(&file).tensor(1, DType::F32, [1])?.as_slice::<f32>()?, [1.5]);
    Ok(())
}

#[test]
fn mapped_quantized_tensor_is_zero_copy() -> Result<()> {
    // A scale of 2, then codes of 3.
    let file = create_temp_file(&[&[9, 0, 0x40][..], &[3; 32]].concat());
    let map = map_file(&file);
    let weights = QuantizedTensor::new(Scheme::Q8_0, [32], map.tensor(1, DType::U8, [34])?)?;
    assert_eq!(weights.as_bytes().as_ptr(), map.as_bytes()[1..].as_ptr());
    assert_eq!(weights.dequantize()?.to_vec::<f32>()?, [6.0; 32]);
    Ok(())
}

#[test]
fn writes_to_file_tensor_do_not_modify_file() -> Result<()> {
    let file = create_temp_file(&[1, 2, 3]);
    let mut stored = FileTensor::new(file.path(), 1, DType::U8, [2]);
    assert!(stored.tensor().is_none());
    // SAFETY: nothing writes to the file.
    unsafe { stored.activate() }?.set([0], 7)?;
    assert_eq!(stored.deactivate().unwrap().to_vec::<u8>()?, [7, 3]);
    assert!(stored.tensor().is_none());
    // SAFETY: nothing writes to the file.
    assert_eq!(unsafe { stored.activate() }?.to_vec::<u8>()?, [2, 3]);
    Ok(())
}

#[test]
fn invalid_files_return_errors() -> Result<()> {
    let (file, empty) = (create_temp_file(&[0, 1, 2]), create_temp_file(&[]));
    let name = file.path().display();
    let short = format!("{name}: u16 (2) requires 4 bytes at offset 0, but the file has 3");
    assert_error(map_file(&file).tensor(0, DType::U16, [2]), &short);
    assert_error(map_file(&file).tensor(usize::MAX, DType::U8, [2]), "but the file has 3");
    assert_error(map_file(&file).tensor(0, DType::Bool, [3]), "element 2 is 2");
    assert_eq!(map_file(&empty).tensor(0, DType::F64, [0])?.as_slice::<f64>()?, [0.0; 0]);
    // SAFETY: the file does not exist, so nothing is mapped.
    assert_error(unsafe { MappedFile::open(file.path().join("missing")) }, "missing: ");
    Ok(())
}
