//! Exports with a separate data file.

use std::fs;
use std::path::Path;

use tensor_graph::prelude::*;

use super::{assert_fails, compile_model, run_model};
use crate::onnx::{Export, Model};

/// The length of each tensor, which is over a page but not a multiple of one.
const LEN: usize = 1500;

/// Saves a model that adds the constant `0..LEN` to a weight that is filled with `weight`.
fn save_model(path: &Path, weight: f32, is_external: bool) -> crate::Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let values = Tensor::from_vec(vec![weight; LEN], [LEN])?;
    let w = g.parameter(&params.insert("w", values, ParamKind::Trainable)?);
    let y = w + g.constant(&Tensor::from_fn([LEN], |index| index as f32)?);
    Export::new(&g.program([y]).compile()?, &params).external_data(is_external).save(path)
}

#[track_caller]
fn assert_saved_weight(path: &Path, weight: f32) {
    let model = Model::load(path).unwrap();
    let actual = run_model(&model, &compile_model(&model).unwrap(), &[]).unwrap();
    assert_eq!(actual, [Tensor::from_fn([LEN], |index| weight + index as f32).unwrap()]);
}

fn count_files(directory: &Path) -> usize {
    fs::read_dir(directory).unwrap().count()
}

#[test]
fn save_replaces_model_and_its_data_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.onnx");
    for (weight, is_external, file_count) in [(1.0, true, 2), (2.0, true, 2), (3.0, false, 1)] {
        save_model(&path, weight, is_external).unwrap();
        assert_saved_weight(&path, weight);
        assert_eq!(count_files(directory.path()), file_count);
        assert_eq!(fs::read(&path).unwrap().len() < LEN, is_external);
    }
}

#[test]
fn save_keeps_data_file_of_renamed_model() {
    let directory = tempfile::tempdir().unwrap();
    let [path, best] = ["model.onnx", "best.onnx"].map(|name| directory.path().join(name));
    save_model(&path, 1.0, true).unwrap();
    fs::rename(&path, &best).unwrap();
    for weight in [2.0, 3.0] {
        save_model(&path, weight, true).unwrap();
    }
    assert_saved_weight(&best, 1.0);
    assert_saved_weight(&path, 3.0);
}

#[test]
fn failed_save_removes_its_data_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.onnx");
    fs::create_dir(&path).unwrap();
    assert_fails(save_model(&path, 1.0, true), "not a regular file");
    assert_eq!(count_files(directory.path()), 1);
}

#[test]
fn loaded_model_outlives_its_data_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("model.onnx");
    save_model(&path, 1.0, true).unwrap();
    let model = Model::load(&path).unwrap();
    save_model(&path, 2.0, true).unwrap();
    let actual = run_model(&model, &compile_model(&model).unwrap(), &[]).unwrap();
    assert_eq!(actual, [Tensor::from_fn([LEN], |index| 1.0 + index as f32).unwrap()]);
}

#[cfg(unix)]
#[test]
fn save_through_symlink_writes_data_next_to_target() {
    let [directory, target_directory] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let link = directory.path().join("latest.onnx");
    let target = target_directory.path().join("model.onnx");
    std::os::unix::fs::symlink(&target, &link).unwrap();
    for weight in [1.0, 2.0] {
        save_model(&link, weight, true).unwrap();
        assert_saved_weight(&target, weight);
        assert_saved_weight(&link, weight);
    }
    assert_eq!(count_files(target_directory.path()), 2);
}
