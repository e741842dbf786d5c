use tensor_core::{DType, Result, Tensor};

use crate::arange_tensor;

#[test]
fn small_tensors_print_in_full() -> Result<()> {
    let floats = |values: &[f32]| Tensor::from_slice(values, [values.len()]);
    let cases = [
        (Tensor::scalar(2.5), "2.5"),
        (arange_tensor([2, 0]), "[]"),
        (arange_tensor([2]).cast(DType::Bool)?, "[false  true]"),
        (arange_tensor([2, 6]).t().slice(0, 3..)?, "[[ 3  9]\n [ 4 10]\n [ 5 11]]"),
        (arange_tensor([2, 2, 1]), "[[[0]\n  [1]]\n\n [[2]\n  [3]]]"),
        (floats(&[1.0, -20.0])?, "[  1.0 -20.0]"),
        (floats(&[0.1, 0.25, f32::NAN])?, "[0.10 0.25  NaN]"),
        (floats(&[1.0 / 3.0, f32::NEG_INFINITY])?, "[0.3333   -inf]"),
        (floats(&[1.5e-7, 0.0, 2.0])?, "[1.5e-7  0.0e0  2.0e0]"),
    ];
    for (tensor, text) in cases {
        assert_eq!(tensor.to_string(), text);
    }
    assert_eq!(format!("{:.3}", floats(&[0.5])?), "[0.500]");
    assert_eq!(format!("{:?}", arange_tensor([3])), "i32 (3) [0 1 2]");
    Ok(())
}

#[test]
fn large_tensors_are_elided() -> Result<()> {
    assert_eq!(arange_tensor([1001]).to_string(), "[   0    1    2 ...  998  999 1000]");
    let lines = [
        "[[   0    1    2 ...  197  198  199]",
        " [ 200  201  202 ...  397  398  399]",
        " [ 400  401  402 ...  597  598  599]",
        " ...",
        " [ 800  801  802 ...  997  998  999]",
        " [1000 1001 1002 ... 1197 1198 1199]",
        " [1200 1201 1202 ... 1397 1398 1399]]",
    ];
    assert_eq!(arange_tensor([7, 200]).to_string(), lines.join("\n"));
    assert_eq!(Tensor::scalar(1).broadcast_to([1 << 30])?.to_string(), "[1 1 1 ... 1 1 1]");
    Ok(())
}

#[test]
fn alternate_format_prints_all_elements_with_line_wrapping() {
    let text = format!("{:#}", arange_tensor([1001]));
    let numbers =
        text.trim_matches(['[', ']']).split_whitespace().map(|n| n.parse::<i32>().unwrap());
    assert!(numbers.eq(0..1001));
    assert!(text.lines().all(|line| line.len() <= 80));
}
