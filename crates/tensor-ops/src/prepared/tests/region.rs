use tensor_core::{DType, Tensor};

use super::{
    TestCase, assert_thread_count_invariant, flatten_index, for_each_case, iter_indices, to_f64_vec,
};
use crate::op::{BinaryOp, CompareOp, ReduceOp, UnaryOp};
use crate::prepared::PreparedKernel;
use crate::region::{Access, AffineMap, ElementwiseOp, PreparedRegion, Region, Value};

type Dims = [usize; 4];

/// Shapes that exercise each axis as the vector axis, multiple tiles, and multiple passes.
const SHAPES: [Dims; 8] = [
    [2, 3, 2, 5],
    [3, 2, 7, 37],
    [2, 2, 2, 2100],
    [2, 8, 300, 3],
    [2, 400, 4, 4],
    [70, 2, 2, 64],
    [2, 2, 2100, 2],
    [5, 13, 17, 9],
];

/// A region value, its expected element at each point, and the axes along which it varies.
#[derive(Clone)]
struct ReferenceValue {
    value: Value,
    elements: Vec<f64>,
    varies: [bool; 4],
}

struct RegionWithReference {
    region: Region,
    dims: Dims,
    references: Vec<ReferenceValue>,
}

/// Runs `kernel` at several thread counts, and asserts bit-identical results.
#[expect(unsafe_code, reason = "a region takes raw pointers")]
pub(super) fn run_region(kernel: &PreparedRegion, inputs: &[&Tensor], outputs: &[&Tensor]) {
    let addresses: Vec<_> =
        inputs.iter().chain(outputs).map(|tensor| tensor.as_ptr().cast_mut()).collect();
    assert_thread_count_invariant(|| {
        // SAFETY: each test prepares `kernel` for these tensors, and no output is aliased.
        unsafe { kernel.run(&addresses) };
        outputs.iter().flat_map(|output| to_f64_vec(output)).collect()
    });
}

pub(super) fn make_tensor_access(operand: usize, tensor: &Tensor) -> Access {
    let axes = tensor.shape().iter().zip(tensor.strides());
    let strides = axes.map(|(&len, &stride)| if len > 1 { stride } else { 0 });
    Access::new(operand, tensor.dtype(), AffineMap::new(0, strides))
}

fn axis_map(axis: usize, start: isize, stride: isize) -> AffineMap {
    AffineMap::new(start, (0..4).map(|other| if other == axis { stride } else { 0 }))
}

impl RegionWithReference {
    fn apply<const N: usize>(
        &mut self,
        elementwise_op: ElementwiseOp,
        operands: [usize; N],
        reference: fn([f64; N]) -> f64,
    ) -> usize {
        let operands = operands.map(|i| &self.references[i]);
        let value = self.region.apply(elementwise_op, &operands.map(|x| x.value));
        let elements = (0..operands[0].elements.len())
            .map(|index| reference(operands.map(|x| x.elements[index])))
            .collect();
        let varies = std::array::from_fn(|axis| operands.iter().any(|x| x.varies[axis]));
        self.references.push(ReferenceValue { value, elements, varies });
        self.references.len() - 1
    }

    /// Adds a sum or a maximum along random axes. Returns the divisor that makes a sum a mean.
    fn reduce(&mut self, case: &mut TestCase, x: usize) -> usize {
        let (x, reduced, is_sum) =
            (self.references[x].clone(), [(); 4].map(|()| case.random_bool()), case.random_bool());
        let result_of = |index: Dims| {
            flatten_index(self.dims, std::array::from_fn(|a| if reduced[a] { 0 } else { index[a] }))
        };
        let mut results = vec![if is_sum { 0.0 } else { f64::NEG_INFINITY }; x.elements.len()];
        for (index, &element) in iter_indices(self.dims).zip(&x.elements) {
            let result = &mut results[result_of(index)];
            *result = if is_sum { *result + element } else { result.max(element) };
        }
        let axes = (0..4).filter(|&axis| reduced[axis]);
        let count: usize =
            if is_sum { axes.clone().map(|axis| self.dims[axis]).product() } else { 1 };
        let op = if is_sum { ReduceOp::Sum } else { ReduceOp::Max };
        let reference = ReferenceValue {
            value: self.region.reduce(op, x.value, axes.collect()),
            elements: iter_indices(self.dims).map(|index| results[result_of(index)]).collect(),
            varies: std::array::from_fn(|axis| x.varies[axis] && !reduced[axis]),
        };
        self.references.push(reference);
        count
    }

    fn literal(&mut self, number: f64) -> usize {
        let elements = vec![number; self.dims.iter().product()];
        self.references.push(ReferenceValue {
            value: self.region.literal(number),
            elements,
            varies: [false; 4],
        });
        self.references.len() - 1
    }

    fn add_random_step(&mut self, case: &mut TestCase, inputs: usize) {
        use BinaryOp::{Add, Div, Mul, Sub};
        use ElementwiseOp::{Binary, Compare, Select, Unary};
        let (a, last) = (case.rng.below(self.references.len()), self.references.len() - 1);
        let (a, b) = case.choose(&[(a, last), (last, a)]);
        _ = match case.rng.below(10) {
            0 => self.apply(Binary(Add), [a, b], |[a, b]| a + b),
            1 => self.apply(Binary(Sub), [a, b], |[a, b]| a - b),
            2 => self.apply(Binary(Mul), [a, b], |[a, b]| a * b),
            3 => self.apply(Unary(UnaryOp::Tanh), [a], |[a]| a.tanh()),
            4 => {
                // Only inputs are compared, since the reference rounds other values differently.
                let compared = [0; 2].map(|_| case.rng.below(inputs));
                let when = self.apply(Compare(CompareOp::Gt), compared, |[a, b]| f64::from(a > b));
                self.apply(Select, [when, a, b], |[when, a, b]| if when == 1.0 { a } else { b })
            }
            5 => {
                let summands =
                    [[a, b], [b, last]].map(|pair| self.apply(Binary(Mul), pair, |[a, b]| a * b));
                self.apply(Binary(Add), summands, |[a, b]| a + b)
            }
            6 => {
                let size = self.apply(Unary(UnaryOp::Square), [a], |[a]| a * a);
                let (root, quarter) =
                    (self.apply(Unary(UnaryOp::Sqrt), [size], |[a]| a.sqrt()), self.literal(0.25));
                let divisor = self.apply(Binary(Add), [root, quarter], |[a, b]| a + b);
                self.apply(Binary(Div), [b, divisor], |[a, b]| a / b)
            }
            _ => {
                let count = self.reduce(case, a);
                let (sum, count) = (self.references.len() - 1, self.literal(count as f64));
                let mean = self.apply(Binary(Div), [sum, count], |[a, b]| a / b);
                self.references[sum] = self.references[mean].clone();
                self.references[count] = self.references[mean].clone();
                self.apply(Binary(Sub), [b, mean], |[a, b]| a - b)
            }
        };
    }
}

#[test]
fn fused_regions_match_unfused_reference() {
    for_each_case(80, |case| {
        let (dims, is_contiguous) = (case.choose(&SHAPES), case.random_bool());
        let tensor = |case: &mut TestCase, shape: &[usize]| match is_contiguous {
            true => case.random_contiguous_tensor(shape),
            false if case.random_bool() => case.random_row_padded_tensor(shape),
            false => case.random_permuted_tensor(shape),
        };
        let inputs: [Tensor; 3] = std::array::from_fn(|i| {
            let stored = dims.map(|len| if i == 0 { len } else { case.choose(&[1, len]) });
            tensor(case, &stored)
        });
        let mut builder = RegionWithReference {
            region: Region::new(case.dtype, dims),
            dims,
            references: Vec::new(),
        };
        for (operand, x) in inputs.iter().enumerate() {
            let (value, elements) = (
                builder.region.load(make_tensor_access(operand, x)),
                to_f64_vec(&x.broadcast_to(dims).unwrap()),
            );
            builder.references.push(ReferenceValue {
                value,
                elements,
                varies: std::array::from_fn(|axis| x.shape()[axis] > 1),
            });
        }
        (0..case.choose(&[1, 3, 7])).for_each(|_| builder.add_random_step(case, inputs.len()));

        let (mut outputs, mut expected) = (Vec::new(), Vec::new());
        for mut chosen in [builder.references.len() - 1, case.rng.below(builder.references.len())] {
            let mut element_count = 1;
            if case.rng.below(3) == 0 {
                (element_count, chosen) =
                    (builder.reduce(case, chosen), builder.references.len() - 1);
            }
            let reference = &builder.references[chosen];
            let out = tensor(
                case,
                &std::array::from_fn::<_, 4, _>(|a| if reference.varies[a] { dims[a] } else { 1 }),
            );
            builder
                .region
                .store(reference.value, make_tensor_access(inputs.len() + outputs.len(), &out));
            expected.push((reference.elements.clone(), element_count as f64));
            outputs.push(out);
        }
        run_region(
            &PreparedRegion::new(builder.region),
            &inputs.each_ref(),
            &outputs.iter().collect::<Vec<_>>(),
        );
        for (out, (sums, element_count)) in outputs.iter().zip(expected) {
            let actual = to_f64_vec(&out.broadcast_to(dims).unwrap())
                .iter()
                .map(|sum| sum / element_count)
                .collect();
            let means: Vec<_> = sums.iter().map(|sum| sum / element_count).collect();
            case.assert_close("region", &Tensor::from_vec(actual, dims).unwrap(), &means);
        }
    });
}

#[test]
fn padded_and_indexed_loads_and_scatters_match_reference() {
    for_each_case(40, |case| {
        let (dims, padded) = (case.choose(&SHAPES), case.rng.below(4));
        let gathered = (padded + 1 + case.rng.below(3)) % 4;
        let (start, step) = case.choose(&[(-2, 1), (1, 1), (-3, 2), (dims[padded] as isize, -1)]);
        let rows: Vec<_> =
            (0..dims[gathered]).map(|_| case.rng.below(dims[gathered]) as i64).collect();
        let source = |mut index: Dims| {
            index[gathered] = rows[index[gathered]] as usize;
            index[padded] = usize::try_from(start + step * index[padded] as isize).ok()?;
            (index[padded] < dims[padded]).then(|| flatten_index(dims, index))
        };
        let indirect_access = |operand: usize, x: &Tensor| {
            let mut element =
                AffineMap::new(start * x.strides()[padded], x.strides().iter().copied());
            element.strides[padded] *= step;
            element.strides[gathered] = 0;
            Access::new(operand, x.dtype(), element)
                .with_bound(axis_map(padded, start, step), dims[padded])
                .with_lookup(1, axis_map(gathered, 0, 1), x.strides()[gathered], dims[gathered])
        };
        let x = case
            .random_permuted_tensor(&dims)
            .cast(case.choose(&[case.dtype, DType::BF16]))
            .unwrap();
        let (loaded, sums) =
            (case.random_permuted_tensor(&dims), case.random_permuted_tensor(&dims));
        let mut region = Region::new(case.dtype, dims);
        let value = region.load(indirect_access(0, &x));
        region.store(value, make_tensor_access(2, &loaded));
        let all = (0..4).collect();
        region.scatter(
            value,
            indirect_access(3, &sums),
            sums.len(),
            [all, [gathered].into_iter().collect()],
        );
        let rows_tensor = Tensor::from_vec(rows.clone(), [rows.len()]).unwrap();
        run_region(&PreparedRegion::new(region), &[&x, &rows_tensor], &[&loaded, &sums]);

        let (elements, mut expected_sums) = (to_f64_vec(&x), vec![0.0; x.len()]);
        let expected: Vec<_> = iter_indices(dims)
            .map(|index| source(index).map_or(0.0, |index| elements[index]))
            .collect();
        iter_indices(dims)
            .filter_map(source)
            .for_each(|index| expected_sums[index] += elements[index]);
        case.assert_close("load", &loaded, &expected);
        case.assert_close("scatter", &sums, &expected_sums);
    });
}

#[test]
fn long_sum_has_bounded_rounding_error() {
    let (len, x, sum) = (
        1 << 22,
        Tensor::full(DType::F32, [], 0.1).unwrap(),
        Tensor::zeros(DType::F32, []).unwrap(),
    );
    let mut region = Region::new(DType::F32, [len]);
    let term = region.load(Access::new(0, DType::F32, AffineMap::new(0, [0])));
    let total = region.reduce(ReduceOp::Sum, term, [0].into_iter().collect());
    region.store(total, Access::new(1, DType::F32, AffineMap::new(0, [0])));
    run_region(&PreparedRegion::new(region), &[&x], &[&sum]);
    assert!((to_f64_vec(&sum)[0] / (0.1 * len as f64) - 1.0).abs() < 1e-5);
}
