//! Linear algebra on tiny matrices. It computes in `f64`, like the kernels for large ones.

use tensor_core::DType::{F64, I64};
use tensor_ops::kernel::{AugmentedMatrix, ElementArithmetic};

use super::builder::CodeBuilder;
use super::code::Value;
use super::elements::ScalarTensor;
use super::fault::FaultKind;
use crate::ir::BinaryOp::{Add, And, Mul, Or, Sub};
use crate::ir::{CompareOp, LinalgOp, UnaryOp};

impl CodeBuilder {
    /// Builds `op`, and returns the `len` elements of its result.
    pub(super) fn build_linalg(
        &mut self,
        op: LinalgOp,
        operands: &[ScalarTensor],
        len: usize,
    ) -> Vec<Value> {
        if operands.iter().any(|x| x.layout.is_empty()) {
            return vec![self.constant(operands[0].dtype, u8::from(op == LinalgOp::Det)); len];
        }
        let [size, rhs_width] =
            [&operands[0], &operands[operands.len() - 1]].map(|x| x.shape()[x.shape().rank() - 1]);
        let width = if op.has_rhs() { size + rhs_width } else { size };
        let values: Vec<_> =
            operands.iter().map(|x| self.map_elements([x], |w, [x]| w.cast(x, F64))).collect();
        if op == LinalgOp::Qr {
            let height = operands[0].shape()[operands[0].shape().rank() - 2];
            let matrices = values[0].chunks(height * size);
            let results: Vec<_> = matrices.flat_map(|matrix| self.build_qr(matrix, size)).collect();
            return results.into_iter().map(|x| self.cast(x, operands[0].dtype)).collect();
        }
        let augmented_row = |(index, row): (usize, &[Value])| {
            let rhs = values.get(1).map_or(&[][..], |b| &b[index * rhs_width..][..rhs_width]);
            [row, rhs].concat()
        };
        let mut rows: Vec<_> = values[0].chunks(size).enumerate().flat_map(augmented_row).collect();
        let mut results = Vec::new();
        for (index, elements) in rows.chunks_mut(size * width).enumerate() {
            let matrix = AugmentedMatrix { arithmetic: &mut *self, elements, size, width };
            results.extend(build_matrix_op(op, matrix, index));
        }
        results.into_iter().map(|x| self.cast(x, operands[0].dtype)).collect()
    }

    /// Returns whether any of `pivots` is zero.
    fn test_for_zero_pivot(&mut self, pivots: &[Value]) -> Value {
        let zero = self.constant(F64, 0);
        let tests: Vec<_> = pivots.iter().map(|&x| self.compare(CompareOp::Eq, x, zero)).collect();
        self.reduce_as_balanced_tree(Or, &tests).expect("the matrix has a row")
    }

    fn build_det(&mut self, pivots: &[Value], sign: Value) -> Value {
        let (is_singular, zero) = (self.test_for_zero_pivot(pivots), self.constant(F64, 0));
        let product = self.reduce_as_balanced_tree(Mul, &[&[sign], pivots].concat());
        self.select(is_singular, zero, product.expect("the matrix has a row"))
    }

    fn build_log_det(&mut self, pivots: &[Value]) -> Value {
        let (is_singular, mut sum) = (self.test_for_zero_pivot(pivots), self.constant(F64, 0));
        for &pivot in pivots {
            let magnitude = self.unary(UnaryOp::Abs, pivot);
            let log = self.unary(UnaryOp::Log, magnitude);
            sum = self.binary(Add, sum, log);
        }
        let negative_infinity = self.constant(F64, f64::NEG_INFINITY);
        self.select(is_singular, negative_infinity, sum)
    }

    /// Fails the run unless each of `roots`, a Cholesky factor's diagonal, is positive and finite.
    fn emit_definiteness_check(&mut self, roots: &[Value], batch_index: Value) {
        let [zero, infinity] = [0.0, f64::INFINITY].map(|number| self.constant(F64, number));
        for &root in roots {
            let is_positive = self.compare(CompareOp::Gt, root, zero);
            let is_finite = self.compare(CompareOp::Lt, root, infinity);
            let is_valid = self.binary(And, is_positive, is_finite);
            let failed = self.unary(UnaryOp::Not, is_valid);
            self.emit_failure_check(failed, FaultKind::NotPositiveDefinite, batch_index);
        }
    }
}

/// Builds `op` for the matrix at `index` of the batch, and returns the elements of its result.
fn build_matrix_op(
    op: LinalgOp,
    mut matrix: AugmentedMatrix<'_, CodeBuilder>,
    index: usize,
) -> Vec<Value> {
    let batch_index = matrix.arithmetic.constant(I64, index);
    match op {
        LinalgOp::Cholesky => {
            matrix.factorize_cholesky();
            let roots: Vec<_> = matrix.diagonal().collect();
            matrix.arithmetic.emit_definiteness_check(&roots, batch_index);
            return matrix.elements.to_vec();
        }
        LinalgOp::Solve | LinalgOp::Det | LinalgOp::LogDet => {
            // CSE deduplicates repeated eliminations of one matrix.
            let sign = matrix.eliminate_with_pivoting();
            let pivots: Vec<_> = matrix.diagonal().collect();
            let builder = &mut *matrix.arithmetic;
            match op {
                LinalgOp::Det => return vec![builder.build_det(&pivots, sign)],
                LinalgOp::LogDet => return vec![builder.build_log_det(&pivots)],
                _ => {
                    let is_singular = builder.test_for_zero_pivot(&pivots);
                    builder.emit_failure_check(is_singular, FaultKind::Singular, batch_index);
                }
            }
        }
        LinalgOp::SolveLower | LinalgOp::SolveUpper => {}
        _ => unreachable!("only direct methods become scalar code"),
    }
    matrix.solve_triangular(op == LinalgOp::SolveLower);
    matrix.elements.chunks(matrix.width).flat_map(|row| &row[matrix.size..]).copied().collect()
}

impl ElementArithmetic for CodeBuilder {
    type Value = Value;
    type Condition = Value;

    fn create_constant(&mut self, value: f64) -> Value {
        self.constant(F64, value)
    }

    fn negate(&mut self, x: Value) -> Value {
        self.unary(UnaryOp::Neg, x)
    }

    fn sqrt(&mut self, x: Value) -> Value {
        self.unary(UnaryOp::Sqrt, x)
    }

    /// CSE shares the reciprocal among all divisions by one pivot.
    fn divide(&mut self, x: Value, divisor: Value) -> Value {
        let reciprocal = self.unary(UnaryOp::Recip, divisor);
        self.binary(Mul, x, reciprocal)
    }

    fn multiply_subtract(&mut self, x: Value, a: Value, b: Value) -> Value {
        let product = self.binary(Mul, a, b);
        self.binary(Sub, x, product)
    }

    fn has_larger_magnitude(&mut self, a: Value, b: Value) -> Value {
        let [a, b] = [a, b].map(|x| self.unary(UnaryOp::Abs, x));
        self.compare(CompareOp::Gt, a, b)
    }

    fn select_value(&mut self, condition: Value, [a, b]: [Value; 2]) -> Value {
        self.select(condition, a, b)
    }
}
