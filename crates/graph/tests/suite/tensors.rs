//! Methods that exist on both `Tensor` and `Expr` have the same semantics.

use tensor_graph::prelude::*;

use crate::support::{max_relative_error, test_tensor};

/// Compares each method on a tensor and on a graph constant. `$y` is a second operand.
macro_rules! assert_tensor_matches_graph {
    (|$y:ident| $($method:ident $arguments:tt)*) => {
        for (dtype, tolerance) in [(F64, 1e-14), (F32, 1e-6), (F16, 2e-3)] {
            let [x, y] = [0, 1].map(|phase| test_tensor(&[2, 3, 3], phase).mul(3).unwrap().cast(dtype).unwrap());
            let g = Graph::new();
            $(
                let by_tensor = { let $y = &y; _ = $y; x.$method $arguments.unwrap() };
                let by_graph = { let $y = g.constant(&y); _ = $y; g.constant(&x).$method $arguments };
                let by_graph = by_graph.value().unwrap();
                let agree = by_graph.dtype() == by_tensor.dtype() && max_relative_error(&by_graph, &by_tensor) <= tolerance;
                assert!(agree, "{} in {dtype}: {by_graph} and {by_tensor}", stringify!($method));
            )*
        }
    };
}

#[test]
fn elementwise_tensor_methods_match_graph() {
    assert_tensor_matches_graph! { |y|
        abs() sign() square() cube() relu() ceil() floor() round() recip() sqrt() rsqrt() cbrt()
        exp() expm1() log() log2() log10() log1p() sin() cos() tan() asin() acos() atan() sinh()
        cosh() tanh() asinh() acosh() atanh() sigmoid() softplus() erf() gelu() gelu_tanh()
        is_nan() is_finite() pow(y) minimum(y) maximum(y) modulo(y) clamp(-1, y) equal(y)
        not_equal(y) less(y) less_equal(y) greater(y) greater_equal(y) cast(I32)
    }
}

#[test]
fn reduction_and_matmul_tensor_methods_match_graph() {
    assert_tensor_matches_graph! { |y|
        sum(1) prod(-1) min(keep(0)) max(..) max_abs(1..) all(0) any(0) mean([0, 2]) var(1, 1)
        std(1, 0) norm(3.0, 2) normalize(2.0, 1, 1e-12) logsumexp(1) argmin(1) argmax([1, 2])
        cumsum(1) softmax(1) log_softmax(2) sort(1) sort_descending(1) argsort(2)
        argsort_descending(2) matmul(y) outer(y) tensordot(y, &[0, 1], &[0, 2]) trace() diagonal(1)
    }
}

#[test]
fn shape_tensor_methods_match_graph() {
    assert_tensor_matches_graph! { |y|
        index(1, -1) slice(2, 1..) slice_step(1, .., -2) narrow(1, 1, 2) permute([2, 0, 1])
        permute_after_batch("1:0") transpose(0, 2) move_axis(0, -1) flip(1) unsqueeze(1)
        merge_axes(0) flatten(1) reshape([9, 2]) reshape_at(4, [2, 5]) broadcast_to([2, 2, 3, 3])
        repeat(1, 2) tile(1, 2) pad(2, 1, 2, Padding::Reflect)
    }
    let (g, x) = (Graph::new(), test_tensor(&[2, 3, 4], 0));
    assert_eq!(g.constant(&x).t().value().unwrap(), x.t());
    let chosen = g.constant(&x).less(0).select(1, 0.5).value().unwrap();
    assert_eq!(chosen, x.less(0).unwrap().select(1, 0.5).unwrap());
}

#[test]
fn u8_resize_kernel_is_bit_identical_to_graph() -> tensor_graph::Result<()> {
    let pixels = test_tensor(&[37, 70, 3], 0).add(1)?.mul(128)?.cast(U8)?;
    let channels_last = pixels.permute([2, 0, 1])?;
    let interpolations = [
        Interpolation::linear().antialias(true),
        Interpolation::cubic().antialias(true),
        Interpolation::cubic().align_corners(true).border(Border::Zeros),
        Interpolation::cubic().coefficient(-40.0),
    ];
    for (image, size) in [
        (channels_last.contiguous()?, [16, 23]),
        (channels_last.clone(), [50, 9]),
        (channels_last.flip(1)?, [37, 1]),
    ] {
        for interpolation in interpolations {
            let expected = Graph::new().constant(&image).resize(size, interpolation).value()?;
            let actual = image.resize(size, interpolation)?;
            assert_eq!(actual.shape(), expected.shape());
            assert_eq!(actual.to_vec::<u8>()?, expected.to_vec::<u8>()?, "{interpolation:?}");
        }
    }
    Ok(())
}
