//! The QR decomposition of a tiny matrix, by Householder reflections with the signs of the kernel
//! for large ones.

use tensor_core::DType::F64;

use super::builder::CodeBuilder;
use super::code::Value;
use crate::ir::BinaryOp::{Add, Div, Max, Mul, Sub};
use crate::ir::{CompareOp, UnaryOp};

/// The reflection `I - weight v vᵀ` of the last `vector.len()` rows.
struct Reflection {
    vector: Vec<Value>,
    weight: Value,
}

impl CodeBuilder {
    /// Returns the packed result of `LinalgOp::Qr` for the row-major f64 `elements` of a matrix
    /// with `width` columns and at least as many rows.
    pub(super) fn build_qr(&mut self, elements: &[Value], width: usize) -> Vec<Value> {
        let (height, [zero, one]) = (elements.len() / width, [0, 1].map(|x| self.constant(F64, x)));
        let get_column = |j: usize| elements[j..].iter().copied().step_by(width).collect();
        let mut r: Vec<Vec<Value>> = (0..width).map(get_column).collect();
        let mut reflections = Vec::new();
        for k in 0..width.min(height - 1) {
            let (reflection, diagonal) = self.build_reflection(&r[k][k..]);
            r[k][k] = diagonal;
            r[k][k + 1..].fill(zero);
            r[k + 1..].iter_mut().for_each(|column| self.apply_reflection(&reflection, column));
            reflections.push(reflection);
        }
        let mut q = vec![vec![zero; height]; width];
        for (j, column) in q.iter_mut().enumerate() {
            column[j] = one;
            // Later reflections leave this unit vector unchanged.
            for reflection in reflections.iter().take(j + 1).rev() {
                self.apply_reflection(reflection, column);
            }
        }
        let q_rows = (0..height).flat_map(|i| q.iter().map(move |column| column[i]));
        q_rows.chain(r.iter().flat_map(|column| column[..width].iter().copied())).collect()
    }

    /// Returns the reflection that zeroes all of `x` but its first element, and that element.
    fn build_reflection(&mut self, x: &[Value]) -> (Reflection, Value) {
        let [zero, one] = [0, 1].map(|number| self.constant(F64, number));
        let magnitudes: Vec<_> = x.iter().map(|&x| self.unary(UnaryOp::Abs, x)).collect();
        let tail_max = self.reduce_as_balanced_tree(Max, &magnitudes[1..]).unwrap_or(zero);
        let is_reduced = self.compare(CompareOp::Eq, tail_max, zero);
        // Scaling prevents overflow and underflow of the squares.
        let largest = self.binary(Max, magnitudes[0], tail_max);
        let scale = self.select(is_reduced, one, largest);
        let mut vector: Vec<_> = x.iter().map(|&x| self.binary(Div, x, scale)).collect();

        let square = self.build_dot(&vector, &vector);
        let norm = self.unary(UnaryOp::Sqrt, square);
        let (is_negative, negated) =
            (self.compare(CompareOp::Lt, x[0], zero), self.unary(UnaryOp::Neg, norm));
        let image = self.select(is_negative, norm, negated);
        let head = self.binary(Sub, vector[0], image);
        vector[0] = self.select(is_reduced, zero, head);
        let product = self.binary(Mul, image, head);
        let minus_one = self.constant(F64, -1);
        let (weight, diagonal) =
            (self.binary(Div, minus_one, product), self.binary(Mul, image, scale));
        let weight = self.select(is_reduced, zero, weight);
        (Reflection { vector, weight }, self.select(is_reduced, x[0], diagonal))
    }

    fn apply_reflection(
        &mut self,
        Reflection { vector, weight }: &Reflection,
        column: &mut [Value],
    ) {
        let start = column.len() - vector.len();
        let projection = self.build_dot(vector, &column[start..]);
        let factor = self.binary(Mul, projection, *weight);
        for (element, &direction) in column[start..].iter_mut().zip(vector) {
            let change = self.binary(Mul, factor, direction);
            *element = self.binary(Sub, *element, change);
        }
    }

    fn build_dot(&mut self, a: &[Value], b: &[Value]) -> Value {
        let products: Vec<_> = a.iter().zip(b).map(|(&a, &b)| self.binary(Mul, a, b)).collect();
        self.reduce_as_balanced_tree(Add, &products).expect("a reflection has two rows")
    }
}
