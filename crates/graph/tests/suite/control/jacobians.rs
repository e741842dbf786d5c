//! Graph structure and memory use of Jacobians.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{assert_close, make_vector, run_and_cross_check, test_tensor, to_f64_vec};

#[test]
fn jacobian_avoids_identity_matmul_in_both_modes() -> Result<()> {
    for (rows, columns) in [(2, 3), (3, 2)] {
        let g = Graph::new();
        let (w, x) = (g.input("w", F64, [rows, columns]), g.input("x", F64, [columns]));
        let jacobian = w.matmul(x.sin()).exp().jacobian(x)?;
        // The only remaining matmul is that of the forward pass.
        assert_eq!(g.program([jacobian]).compile()?.to_string().matches("matmul").count(), 1);

        let (w, x) = (test_tensor(&[rows, columns], 0), test_tensor(&[columns], 1));
        let (weights, point) = (to_f64_vec(&w), to_f64_vec(&x));
        let row = |row: &[f64]| {
            let y = row.iter().zip(&point).map(|(w, x)| w * x.sin()).sum::<f64>().exp();
            row.iter().zip(&point).map(|(w, x)| y * w * x.cos()).collect::<Vec<_>>()
        };
        let expected: Vec<_> = weights.chunks(columns).flat_map(row).collect();
        assert_close(
            &run_and_cross_check(&[jacobian], &[("w", &w), ("x", &x)])[0],
            &expected,
            1e-12,
        );
    }
    Ok(())
}

#[test]
fn large_jacobian_is_computed_in_blocks() -> Result<()> {
    // Each of its 64 rows needs 32 MiB of temporaries.
    let g = Graph::new();
    let (x, grid) = (g.input("x", F64, [64]), g.input("grid", F64, [1 << 16]));
    let outer = x.outer(grid).sin();
    let jacobian = outer.matmul(grid).jacobian(x)?;
    let arena = g.program([jacobian]).compile()?.plan(&[])?.arena_bytes();
    assert!(arena < 512 << 20, "{arena}");
    Ok(())
}

#[test]
fn higher_order_jacobians_support_symbolic_dims() -> Result<()> {
    let g = Graph::new();
    let x = g.input("x", F64, shape!["n"]);
    let mut derivative = x.sum(0).exp();
    for _ in 0..4 {
        derivative = derivative.jacobian(x)?;
    }
    for point in [&[][..], &[0.5], &[0.5, 0.25, -0.25]] {
        let expected = vec![0.5_f64.exp(); point.len().pow(4)];
        assert_close(
            &run_and_cross_check(&[derivative], &[("x", &make_vector(point))])[0],
            &expected,
            1e-12,
        );
    }
    Ok(())
}
