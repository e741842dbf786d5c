//! Decomposes linear algebra ops, which ONNX does not provide, into scans over the columns.

use tensor_core::DType::I64;
use tensor_graph::ir::LinalgOp;
use tensor_graph::{Expr, Result};

use crate::onnx::elimination::eliminate_column;

pub(super) fn decompose_linalg<'g>(
    op: LinalgOp,
    operands: &[Expr<'g>],
) -> Result<Option<Expr<'g>>> {
    let a = match op {
        LinalgOp::Solve | LinalgOp::LogDet | LinalgOp::Cholesky => operands[0],
        LinalgOp::SolveLower => operands[0].tril(0),
        LinalgOp::SolveUpper => operands[0].triu(0),
        _ => return Ok(None),
    };
    let (g, size) = (a.graph(), a.dim(-1));
    let indices = g.arange(I64, size);
    let step = if op == LinalgOp::Cholesky { factor_cholesky_column } else { eliminate_column };
    let scan = g.scan([g.concat([&[a], &operands[1..]].concat(), -1)]).over([indices.unsqueeze(1)]);
    let (last, stacked) = scan.run(|matrix, current| {
        let [next, result] = step(matrix[0], indices.unsqueeze(1), current[0]);
        ([next], [result.squeeze(-1)])
    })?;
    let solution = || last[0].narrow(-1, size, operands[1].dim(-1));
    Ok(Some(match op {
        LinalgOp::Solve => add_runtime_assertion(stacked[0].equal(0.0), solution())?,
        LinalgOp::LogDet => stacked[0].abs().log().sum([0, -1]),
        LinalgOp::Cholesky => {
            add_runtime_assertion(stacked[0].is_nan(), stacked[0].move_axis(0, -1))?
        }
        _ => solution(),
    }))
}

/// Returns `x`. If any of `is_invalid` is true, the run fails with an out-of-range index instead.
fn add_runtime_assertion<'g>(is_invalid: Expr<'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let factors = x.graph().arange(x.dtype()?, 2);
    Ok(x * factors.take(0, is_invalid.any(..).cast(I64) + 1))
}

/// Returns the Schur complement, and column `current` of the Cholesky factor.
fn factor_cholesky_column<'g>(
    matrix: Expr<'g>,
    rows: Expr<'g>,
    current: Expr<'g>,
) -> [Expr<'g>; 2] {
    let column = matrix.take(-1, current);
    let column = rows.greater_equal(current).select(column / column.take(-2, current).sqrt(), 0.0);
    [matrix - column * column.t(), column]
}
