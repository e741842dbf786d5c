//! Branchless Gaussian elimination, substitution and Cholesky factorization of tiny matrices.
//!
//! The control flow depends only on the size, so the same code runs on SIMD lanes and emits scalar
//! code. Callers detect failures from the [diagonal](AugmentedMatrix::diagonal) afterwards.

/// The operations on the elements of an [`AugmentedMatrix`].
#[allow(missing_docs, reason = "each is the operation of its name")]
pub trait ElementArithmetic {
    type Value: Copy;
    type Condition: Copy;

    fn create_constant(&mut self, value: f64) -> Self::Value;
    fn negate(&mut self, x: Self::Value) -> Self::Value;
    fn sqrt(&mut self, x: Self::Value) -> Self::Value;
    fn divide(&mut self, x: Self::Value, divisor: Self::Value) -> Self::Value;
    /// Computes `x - a * b`.
    fn multiply_subtract(&mut self, x: Self::Value, a: Self::Value, b: Self::Value) -> Self::Value;
    fn has_larger_magnitude(&mut self, a: Self::Value, b: Self::Value) -> Self::Condition;
    fn select_value(&mut self, condition: Self::Condition, values: [Self::Value; 2])
    -> Self::Value;
}

/// A row-major square matrix, with its right-hand sides as extra columns.
#[derive(Debug)]
pub struct AugmentedMatrix<'a, A: ElementArithmetic> {
    /// Computes, or emits, each operation.
    pub arithmetic: &'a mut A,
    /// `size` rows of `width` elements.
    pub elements: &'a mut [A::Value],
    /// The number of rows.
    pub size: usize,
    /// The number of columns, including the right-hand sides.
    pub width: usize,
}

impl<A: ElementArithmetic> AugmentedMatrix<'_, A> {
    /// Returns the diagonal.
    pub fn diagonal(&self) -> impl Iterator<Item = A::Value> + Clone {
        self.elements.iter().step_by(self.width + 1).take(self.size).copied()
    }

    /// Reduces to upper triangular form with partial pivoting, and returns the sign of the row
    /// permutation. The matrix is singular if its diagonal then has a zero.
    #[inline(always)]
    pub fn eliminate_with_pivoting(&mut self) -> A::Value {
        let (arithmetic, width) = (&mut *self.arithmetic, self.width);
        let mut sign = arithmetic.create_constant(1.0);
        for k in 0..self.size {
            let (pivot, below) = self.elements[k * width + k..].split_at_mut(width - k);
            for i in 0..self.size - k - 1 {
                let row = &mut below[i * width + k..][..width - k];
                let swaps = arithmetic.has_larger_magnitude(row[0], pivot[0]);
                let negated = arithmetic.negate(sign);
                sign = arithmetic.select_value(swaps, [negated, sign]);
                for (a, b) in pivot.iter_mut().zip(row) {
                    let upper = arithmetic.select_value(swaps, [*b, *a]);
                    (*a, *b) = (upper, arithmetic.select_value(swaps, [*a, *b]));
                }
            }
            for i in 0..self.size - k - 1 {
                let row = &mut below[i * width + k..][..width - k];
                let factor = arithmetic.divide(row[0], pivot[0]);
                for (x, &above) in row[1..].iter_mut().zip(&pivot[1..]) {
                    *x = arithmetic.multiply_subtract(*x, factor, above);
                }
            }
        }
        sign
    }

    /// Replaces the right-hand sides with the solutions for the lower or the upper triangle.
    #[inline(always)]
    pub fn solve_triangular(&mut self, lower: bool) {
        let (arithmetic, x, size, width) =
            (&mut *self.arithmetic, &mut *self.elements, self.size, self.width);
        for k in (0..size).map(|step| if lower { step } else { size - 1 - step }) {
            for j in size..width {
                let solution = arithmetic.divide(x[k * width + j], x[k * width + k]);
                x[k * width + j] = solution;
                for i in if lower { k + 1..size } else { 0..k } {
                    x[i * width + j] =
                        arithmetic.multiply_subtract(x[i * width + j], x[i * width + k], solution);
                }
            }
        }
    }

    /// Replaces the matrix with its lower Cholesky factor. It was positive definite if the diagonal
    /// is then positive and finite.
    #[inline(always)]
    pub fn factorize_cholesky(&mut self) {
        let (arithmetic, x, size, width) =
            (&mut *self.arithmetic, &mut *self.elements, self.size, self.width);
        for k in 0..size {
            let root = arithmetic.sqrt(x[k * width + k]);
            x[k * width + k] = root;
            x[k * width..][k + 1..size].fill(arithmetic.create_constant(0.0));
            for i in k + 1..size {
                let factor = arithmetic.divide(x[i * width + k], root);
                x[i * width + k] = factor;
                for j in k + 1..=i {
                    x[i * width + j] =
                        arithmetic.multiply_subtract(x[i * width + j], factor, x[j * width + k]);
                }
            }
        }
    }
}
