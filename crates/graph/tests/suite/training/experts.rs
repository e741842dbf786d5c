//! Grouped matmuls, and the mixture of experts.

use tensor_core::Scheme;
use tensor_graph::Result;
use tensor_graph::nn::{MixtureOfExperts, Routing, load_balancing_loss};
use tensor_graph::prelude::*;

use super::{check_against_pytorch, load_fixtures, make_i64_constant};
use crate::support::{
    assert_close, assert_error_contains, max_relative_error, test_tensor, to_f64_vec,
};

#[test]
fn mixture_of_experts_matches_pytorch() -> Result<()> {
    for (name, shape) in [("experts", [2, 3, 4]), ("experts_unnormalized", [1, 1, 4])] {
        let mut params = Params::new();
        let layer = MixtureOfExperts::new(&mut params, Spec::new("").dtype(F64), 4, 3, 5, 2)?
            .renormalize(name == "experts");
        check_against_pytorch(name, params, &shape, |x| layer.forward(x));
    }
    Ok(())
}

#[test]
fn load_balancing_loss_matches_transformers() -> Result<()> {
    let g = Graph::new();
    let logits = [0, 1].map(|phase| g.constant(&test_tensor(&[2, 3, 5], phase)) * 3.0);
    let routings = logits.map(|logits| Routing::top_k(logits, 2, true));
    let mask = make_i64_constant(logits[0], &[1, 1, 0, 1, 0, 0], [2, 3]);
    let losses =
        [load_balancing_loss(&routings, None)?, load_balancing_loss(&routings, Some(mask))?];
    let expected = to_f64_vec(&load_fixtures("load_balancing")[""]);
    assert_close(&g.stack(losses, 0).value()?, &expected, 1e-6);
    assert_error_contains(load_balancing_loss(&[], None), &["`routings`"]);
    Ok(())
}

/// Group sizes for the GEMV, the GEMM and the concurrent paths. The last 2 of 64 rows are unused.
const GROUP_SIZES: [i64; 7] = [1, 0, 40, 3, 6, 5, 7];

/// Multiplies by `weights [groups, n, k]` with one masked matmul per group.
fn multiply_with_masks<'g>(x: Expr<'g>, weights: Expr<'g>) -> Expr<'g> {
    let (rows, mut start) = (x.graph().arange(I64, 64).unsqueeze(1), 0);
    let terms = GROUP_SIZES.iter().zip(0..).map(|(size, group)| {
        start += size;
        let is_in_group = rows.greater_equal(start - size) & rows.less(start);
        is_in_group.select(x.matmul(weights.index(0, group).t()), 0.0)
    });
    terms.reduce(|sum, term| sum + term).unwrap()
}

#[test]
fn grouped_matmul_reads_each_weight_format() -> Result<()> {
    type Store = fn(&mut Params, &Tensor) -> Result<Param>;
    let formats: [(DType, f64, Store); 5] = [
        (F32, 1e-5, |params, w| params.insert("w", w.clone(), ParamKind::Trainable)),
        (BF16, 2e-2, |params, w| params.insert("w", w.cast(BF16)?, ParamKind::Trainable)),
        (F16, 4e-3, |params, w| params.insert("w", w.cast(F16)?, ParamKind::Trainable)),
        (F32, 1e-5, |params, w| params.insert_as_stored("w", &w.cast(BF16)?)),
        (F32, 1e-5, |params, w| {
            params.insert_quantized("w", tensor_core::QuantizedTensor::quantize(w, Scheme::Q4_0)?)
        }),
    ];
    let sizes = Tensor::from_slice(&GROUP_SIZES, [7])?;
    for (dtype, tolerance, store) in formats {
        let (mut params, g) = (Params::new(), Graph::new());
        let w = g.parameter(&store(&mut params, &test_tensor(&[7, 40, 64], 1).cast(F32)?)?);
        let x = g.constant(&test_tensor(&[64, 64], 0).cast(dtype)?).variable();
        let grouped = x.grouped_matmul(w.t(), g.input("sizes", I64, [7])).cast(F64);
        let dy = g.constant(&test_tensor(&[64, 40], 2));
        let [actual, expected] =
            [grouped, multiply_with_masks(x.cast(F64), w.cast(F64))].map(|y| {
                let mut outputs = (y * dy).sum(..).grads([x, w])?;
                outputs.extend([y, g.input("sizes", I64, [7])]);
                g.program(outputs).compile()?.runner().run(&params, [("sizes", &sizes)])
            });
        for (actual, expected) in actual?.iter().zip(&expected?) {
            let error = max_relative_error(actual, expected);
            assert!(error <= tolerance, "{dtype} {}: error {error}", actual.shape());
        }
    }
    Ok(())
}

#[test]
fn grouped_matmul_ignores_weights_of_empty_groups() -> Result<()> {
    let g = Graph::new();
    let weights = g.constant(&Tensor::from_vec(vec![f64::NAN, 2.0], [2, 1, 1])?);
    let y = g.ones(F64, [3, 1]).grouped_matmul(weights, make_i64_constant(weights, &[0, 2], [2]));
    assert_close(&y.value()?, &[2.0, 2.0, 0.0], 0.0);
    Ok(())
}

#[test]
fn invalid_group_sizes_and_expert_counts_are_rejected() -> Result<()> {
    let g = Graph::new();
    let (x, weights) = (g.ones(F32, [4, 2]), g.ones(F32, [2, 2, 3]));
    let y = x.grouped_matmul(weights, g.input("sizes", I32, [2]));
    let mut runner = g.program([y]).compile()?.runner();
    for (sizes, fragment) in
        [([3, 2], "got 2"), ([0, -1], "got -1"), ([1, i32::MAX], "got 2147483647")]
    {
        let result = runner.run(&Params::new(), [("sizes", &Tensor::from_slice(&sizes, [2])?)]);
        assert_error_contains(result, &["`group_sizes", fragment]);
    }
    assert_error_contains(x.grouped_matmul(weights, g.ones(I64, [3])).shape(), &["`group_sizes`"]);
    assert_error_contains(x.grouped_matmul(x, g.ones(I64, [2])).shape(), &["[groups, k, n]"]);

    let mut params = Params::new();
    assert_error_contains(
        MixtureOfExperts::new(&mut params, "a", 4, 3, 2, 3),
        &["`top_k`", "got 3"],
    );
    let layer = MixtureOfExperts::new(&mut params, "a", 4, 3, 2, 1)?;
    assert_error_contains(layer.forward(x).shape(), &["must have size 4"]);
    Ok(())
}
