//! Long chains of exactly rounded ops, which x86-64 compiles, against scalar arithmetic.

use tensor_core::{DType, Tensor};

use super::region::{make_tensor_access, run_region};
use super::{TestCase, for_each_case, to_f64_vec};
use crate::op::{BinaryOp, CompareOp, UnaryOp};
use crate::region::ElementwiseOp::{self, Binary, Compare, Select, Unary};
use crate::region::{PreparedRegion, Region, Value};

const SPECIAL_VALUES: [f64; 8] = [0.0, -0.0, 1.0, -2.5, 0.5, 1e-40, f64::INFINITY, f64::NAN];

type Reference = fn(f64, f64, f64) -> f64;

const NUMERIC_OPS: [(ElementwiseOp, Reference); 16] = [
    (Binary(BinaryOp::Add), |a, b, _| a + b),
    (Binary(BinaryOp::Sub), |a, b, _| a - b),
    (Binary(BinaryOp::Mul), |a, b, _| a * b),
    (Binary(BinaryOp::Div), |a, b, _| a / b),
    (Binary(BinaryOp::Min), |a, b, _| if a < b || a.is_nan() { a } else { b }),
    (Binary(BinaryOp::Max), |a, b, _| if a > b || a.is_nan() { a } else { b }),
    (Unary(UnaryOp::Neg), |a, _, _| -a),
    (Unary(UnaryOp::Abs), |a, _, _| a.abs()),
    (Unary(UnaryOp::Relu), |a, _, _| if a < 0.0 { 0.0 } else { a }),
    (Unary(UnaryOp::Recip), |a, _, _| a.recip()),
    (Unary(UnaryOp::Sqrt), |a, _, _| a.sqrt()),
    (Unary(UnaryOp::Floor), |a, _, _| a.floor()),
    (Unary(UnaryOp::Ceil), |a, _, _| a.ceil()),
    (Unary(UnaryOp::Round), |a, _, _| a.round_ties_even()),
    (Unary(UnaryOp::Sign), |a, _, _| if a == 0.0 { a } else { a.signum() }),
    // It is not chainable, so it makes the scheduler move steps.
    (Binary(BinaryOp::Rem), |a, b, _| a % b),
];
const COMPARISONS: [(ElementwiseOp, Reference); 6] = [
    (Compare(CompareOp::Eq), |a, b, _| f64::from(a == b)),
    (Compare(CompareOp::Ne), |a, b, _| f64::from(a != b)),
    (Compare(CompareOp::Lt), |a, b, _| f64::from(a < b)),
    (Compare(CompareOp::Le), |a, b, _| f64::from(a <= b)),
    (Compare(CompareOp::Gt), |a, b, _| f64::from(a > b)),
    (Compare(CompareOp::Ge), |a, b, _| f64::from(a >= b)),
];
const LOGICAL_OPS: [(ElementwiseOp, Reference); 4] = [
    (Unary(UnaryOp::Not), |a, _, _| f64::from(a == 0.0)),
    (Binary(BinaryOp::And), |a, b, _| f64::from(a == 1.0 && b == 1.0)),
    (Binary(BinaryOp::Or), |a, b, _| f64::from(a == 1.0 || b == 1.0)),
    (Binary(BinaryOp::Xor), |a, b, _| f64::from(a != b)),
];

/// A region, and the expected elements of each of its values.
struct RegionWithElements {
    region: Region,
    elements: Vec<(Value, Vec<f64>)>,
}

impl RegionWithElements {
    /// Applies `op` to as many of `operands` as it takes, and returns the index of the result.
    fn apply(
        &mut self,
        (op, reference): (ElementwiseOp, Reference),
        operands: [usize; 3],
    ) -> usize {
        let operands = operands.map(|index| &self.elements[index]);
        let arity = match op {
            Unary(_) => 1,
            Binary(_) | Compare(_) => 2,
            Select => 3,
        };
        let value = self.region.apply(op, &operands.map(|(value, _)| *value)[..arity]);
        let [a, b, c] = operands.map(|(_, elements)| elements);
        // For these ops, rounding an f64 result to f32 gives the correctly rounded result.
        let compute = |index: usize| match reference(a[index], b[index], c[index]) {
            exact if self.region.dtype == DType::F32 => f64::from(exact as f32),
            exact => exact,
        };
        self.elements.push((value, (0..a.len()).map(compute).collect()));
        self.elements.len() - 1
    }

    fn add_random_step(&mut self, case: &mut TestCase) {
        let operands = [(); 3].map(|()| case.rng.below(self.elements.len()));
        let [a, b, c] = operands;
        if case.rng.below(4) > 0 {
            let op_count = case.choose(&[3, NUMERIC_OPS.len()]);
            self.apply(case.choose(&NUMERIC_OPS[..op_count]), operands);
            return;
        }
        let mut condition = self.apply(case.choose(&COMPARISONS), operands);
        if case.random_bool() {
            let other = self.apply(case.choose(&COMPARISONS), [c, a, b]);
            condition = self.apply(case.choose(&LOGICAL_OPS), [condition, other, other]);
        }
        self.apply((Select, |when, a, b| if when == 1.0 { a } else { b }), [condition, b, c]);
    }
}

fn create_input(case: &mut TestCase, shape: [usize; 3]) -> Tensor {
    let mut tensor = case.random_row_padded_tensor(&shape);
    let replace = |x| if case.rng.below(6) == 0 { case.choose(&SPECIAL_VALUES) } else { 3.0 * x };
    let values = to_f64_vec(&tensor).into_iter().map(replace).collect();
    tensor.view_mut().unwrap().assign(&Tensor::from_vec(values, shape).unwrap()).unwrap();
    tensor
}

#[test]
fn chains_of_cheap_ops_are_exactly_rounded() {
    for_each_case(120, |case| {
        let dims = [case.choose(&[2, 3]), case.choose(&[2, 5, 70]), 2 + case.rng.below(40)];
        let mut builder =
            RegionWithElements { region: Region::new(case.dtype, dims), elements: Vec::new() };
        let mut inputs = Vec::new();
        for operand in 0..case.choose(&[2, 6, 20]) {
            let shape = dims.map(|len| if case.rng.below(4) == 0 { 1 } else { len });
            let input = create_input(case, shape);
            let value = builder.region.load(make_tensor_access(operand, &input));
            builder.elements.push((value, to_f64_vec(&input.broadcast_to(dims).unwrap())));
            inputs.push(input);
        }
        for literal in [-0.0, 1.5] {
            let elements = vec![literal; dims.iter().product()];
            builder.elements.push((builder.region.literal(literal), elements));
        }
        let mut outputs = Vec::new();
        let store_interval = case.choose(&[1, 4, 12]);
        for step in 1..=case.choose(&[12, 48]) {
            builder.add_random_step(case);
            if step % store_interval == 0 {
                let (value, expected) = builder.elements.last().unwrap().clone();
                let output = case.random_row_padded_tensor(&dims);
                let access = make_tensor_access(inputs.len() + outputs.len(), &output);
                builder.region.store(value, access);
                outputs.push((output, expected));
            }
        }
        run_region(
            &PreparedRegion::new(builder.region),
            &inputs.iter().collect::<Vec<_>>(),
            &outputs.iter().map(|(output, _)| output).collect::<Vec<_>>(),
        );
        for (output, expected) in outputs {
            for (actual, expected) in to_f64_vec(&output).into_iter().zip(expected) {
                let is_equal =
                    actual.to_bits() == expected.to_bits() || actual.is_nan() && expected.is_nan();
                assert!(is_equal, "got {actual}, expected {expected} ({})", case.name);
            }
        }
    });
}
