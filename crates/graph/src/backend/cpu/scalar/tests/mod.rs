//! Compares scalar code with the reference interpreter, and its executors with each other.

mod in_place;
mod random;

use std::sync::Arc;

use tensor_core::DType::{self, F16, F32, F64, I32, I64};
use tensor_core::{Rng, Shape, Tensor};

use super::operator::DTYPES;
use super::*;
use crate::interpret::interpret_graph;
use crate::ir::{BinaryOp, Body, CompareOp, LoopKind, Op, UnaryOp};
use crate::transform::specialize_dims;
use crate::{Expr, Graph, Params, ScatterMode};

type ExecutorFactory = fn(&ScalarCode) -> Box<dyn ScalarExecutor>;

/// A graph, with a value for each of its inputs.
struct TestCase<'g> {
    graph: &'g Graph,
    inputs: Vec<Tensor>,
    rng: Rng,
}

impl<'g> TestCase<'g> {
    fn new(graph: &'g Graph, seed: u64) -> Self {
        Self { graph, inputs: Vec::new(), rng: Rng::seeded(seed) }
    }

    fn add_input(&mut self, dtype: DType, shape: &[usize], values: &[f64]) -> Expr<'g> {
        let mut tensor = self.create_strided_tensor(dtype, shape);
        let values = Tensor::from_slice(values, shape).unwrap().cast(dtype).unwrap();
        tensor.view_mut().unwrap().assign(&values).unwrap();
        self.inputs.push(tensor);
        self.graph.input(&(self.inputs.len() - 1).to_string(), dtype, shape)
    }

    /// Returns a tensor of ones whose axes may be transposed, flipped or strided.
    fn create_strided_tensor(&mut self, dtype: DType, shape: &[usize]) -> Tensor {
        let (gaps, reversed) = (1 + self.rng.below(2), self.rng.below(2) == 0);
        let mut padded_shape: Shape = shape.iter().map(|len| len * gaps).collect();
        padded_shape[..if reversed { shape.len() } else { 0 }].reverse();
        let ones = Tensor::from_fn(padded_shape, |_| 1).unwrap().cast(dtype).unwrap();
        let tensor = if reversed { ones.reverse_axes() } else { ones };
        let step = |rng: &mut Rng| [1, -1][rng.below(2)] * gaps as isize;
        (0..shape.len())
            .fold(tensor, |x, axis| x.slice_step(axis, .., step(&mut self.rng)).unwrap())
    }

    /// Returns the IR graph with concrete shapes, and with its inputs converted to arguments.
    fn build_ir_graph(&self, outputs: &[Expr<'g>]) -> IrGraph<Shape> {
        let mut ir_graph = self.graph.export(outputs, &[]).unwrap();
        // This removes the stacked carries that only a gradient would read.
        crate::optimize::eliminate_dead_code(&mut ir_graph);
        let mut ir_graph = specialize_dims(&ir_graph, &[], true).unwrap();
        for node in &mut ir_graph.nodes {
            if let Op::Input(name) = &node.op {
                node.op = Op::Argument(name.parse().unwrap());
            }
        }
        ir_graph
    }

    /// Asserts that each executor matches the interpreter's outputs or error, and returns its
    /// status.
    #[track_caller]
    fn check_against_interpreter(&mut self, outputs: &[Expr<'g>]) -> Result<()> {
        let ir_graph = self.build_ir_graph(outputs);
        let mut reference = ir_graph.clone();
        for node in &mut reference.nodes {
            if let Op::Argument(index) = node.op {
                node.op = Op::Parameter(index.to_string().into());
            }
        }
        let mut params = Params::new();
        for (index, x) in self.inputs.iter().enumerate() {
            params.insert(&index.to_string(), x.clone(), crate::ParamKind::Frozen).unwrap();
        }
        let expected = interpret_graph(
            &reference,
            &params,
            Params::new().random_key(),
            |_| unreachable!(),
            |_| Ok(()),
        );

        let executors: [ExecutorFactory; _] = [
            |code| Box::new(Vm::new(code)),
            #[cfg(feature = "jit")]
            |code| Box::new(native::JitExecutor::new(code).unwrap()),
        ];
        let results =
            executors.map(|create_executor| self.run_with_executor(&ir_graph, create_executor));
        for actual in &results {
            match (actual, &expected, &results[0]) {
                (Ok(actual), Ok(expected), Ok(first)) => {
                    let is_f32 = |node: &crate::ir::Node<Shape>| node.dtype == F32;
                    let tolerance = if ir_graph.nodes.iter().any(is_f32) { 1e-4 } else { 1e-11 };
                    for (index, ((actual, expected), first)) in
                        actual.iter().zip(expected).zip(first).enumerate()
                    {
                        let op = &ir_graph.nodes[ir_graph.outputs[index]].op;
                        assert!(
                            is_close_to(actual, expected, tolerance),
                            "{op:?}: expected {expected}, got {actual}"
                        );
                        assert_eq!(to_canonical_bits(actual), to_canonical_bits(first), "{op:?}");
                    }
                }
                (Err(actual), Err(expected), _) => {
                    assert_eq!(actual.to_string(), expected.to_string())
                }
                _ => panic!("expected {expected:?}, got {actual:?}"),
            }
        }
        expected.map(drop)
    }

    fn run_with_executor(
        &mut self,
        ir_graph: &IrGraph<Shape>,
        create_executor: ExecutorFactory,
    ) -> Result<Vec<Tensor>> {
        let nodes = ir_graph.outputs.iter().map(|&id| &ir_graph.nodes[id]);
        let outputs: Vec<_> =
            nodes.map(|node| self.create_strided_tensor(node.dtype, &node.shape)).collect();
        let layouts =
            |tensors: &[Tensor]| tensors.iter().map(|x| x.layout().clone()).collect::<Vec<_>>();
        let (code, faults) = translate::translate_to_scalar_code(
            ir_graph,
            &layouts(&self.inputs),
            &layouts(&outputs),
        )?;
        let kernel = ScalarKernel { executor: create_executor(&code), faults, operation_count: 0 };
        let operands = self.inputs.iter().chain(&outputs);
        let addresses: Vec<_> = operands.map(|x| x.as_ptr().cast_mut()).collect();
        // SAFETY: the kernel was compiled for these layouts, and the outputs are not aliased.
        let result = unsafe { kernel.run(&addresses) };
        assert!(result.is_ok() || kernel.can_fail());
        result.map(|()| outputs).map_err(|(node_stack, error)| match error {
            crate::Error::Run { .. } => error,
            _ => crate::interpret::build_node_error_with_sources(
                node_stack[1..].iter().copied(),
                node_stack[0],
                &error,
            ),
        })
    }

    /// Rebuilds the scan that produces `output` as a loop of `kind`. A counted loop needs `count`.
    fn with_loop_kind(
        &self,
        output: Expr<'g>,
        kind: LoopKind,
        count: Option<Expr<'g>>,
    ) -> Vec<Expr<'g>> {
        let g = self.graph;
        let scan = g.node(output.id().unwrap()).operands[0];
        let scan = g.node(scan).clone();
        let Op::Scan(body) = &scan.op else {
            panic!("`output` must come from a scan, got {:?}", scan.op)
        };
        let operands: Vec<_> = scan.operands.iter().map(|&id| g.expr(id)).chain(count).collect();
        g.add_scan(Arc::new(Body { kind, ..Body::clone(body) }), &operands).unwrap()
    }
}

fn to_f64_vec(x: &Tensor) -> Vec<f64> {
    x.cast(F64).unwrap().to_vec().unwrap()
}

/// Returns the bit pattern of each element, with `None` for any NaN.
fn to_canonical_bits(x: &Tensor) -> Vec<Option<u64>> {
    to_f64_vec(x).iter().map(|x| (!x.is_nan()).then(|| x.to_bits())).collect()
}

fn is_close_to(actual: &Tensor, expected: &Tensor, tolerance: f64) -> bool {
    if !expected.dtype().is_float() {
        return actual == expected;
    }
    to_f64_vec(actual).into_iter().zip(to_f64_vec(expected)).all(|(a, b)| {
        let is_close = b.is_finite() && (a - b).abs() <= tolerance * b.abs().max(1.0);
        a == b || (a.is_nan() && b.is_nan()) || is_close
    })
}

#[track_caller]
fn assert_fails(result: Result<()>, expected_message: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected_message), "{message}");
}

const EDGE_VALUES: [f64; 12] =
    [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0, 1.0, -1.0, 0.3, 2.5, -7.5, 3e9, -1e19];

#[test]
fn elementwise_ops_match_interpreter_on_edge_values() -> Result<()> {
    for dtype in DTYPES {
        let g = &Graph::new();
        let mut case = TestCase::new(g, 0);
        let x = case.add_input(dtype, &[12], &EDGE_VALUES);
        let unary = UnaryOp::ALL.iter().filter(|op| op.supports(dtype));
        let mut outputs =
            unary.map(|&op| x.apply_op(Op::Unary(op), &[])).collect::<Result<Vec<_>>>()?;
        outputs.extend(DTYPES.map(|to| x.cast(to)));
        case.check_against_interpreter(&outputs)?;

        let [a, b] = [x.unsqueeze(1), x].map(|x| x.broadcast_to([12, 12]));
        for &op in BinaryOp::ALL.iter().filter(|op| op.supports(dtype)) {
            let b = match op {
                _ if dtype.is_float() => b,
                BinaryOp::Div | BinaryOp::Rem | BinaryOp::Mod => b.equal(0).select(b + 3, b),
                BinaryOp::Pow => b.relu(),
                _ => b,
            };
            case.check_against_interpreter(&[a.apply_op(Op::Binary(op), &[b])?])?;
        }
        for &op in CompareOp::ALL {
            case.check_against_interpreter(&[a.apply_op(Op::Compare(op), &[b])?])?;
        }
    }
    Ok(())
}

#[test]
fn constant_folding_preserves_nan() -> Result<()> {
    let g = &Graph::new();
    let mut case = TestCase::new(g, 0);
    let x = case.add_input(F64, &[12], &EDGE_VALUES);
    let c = g.constant(&Tensor::from_slice(&[0.0, 1.0, -1.0, f64::NAN], [4, 1])?);
    let min_max_outputs =
        [x.max(0), x.min(0), x.argmax(0), x.flip(0).argmin(0), x.slice(0, 1..).argmin(0)];
    case.check_against_interpreter(&[
        x * c,
        x / c,
        c / x,
        x + c,
        c - x,
        x.pow(c),
        x * c - x.flip(0) * c,
        c.exp(),
    ])?;
    case.check_against_interpreter(&min_max_outputs)
}

#[test]
fn empty_and_large_tensors_match_interpreter() -> Result<()> {
    let g = &Graph::new();
    let mut case = TestCase::new(g, 0);
    for dtype in DTYPES {
        let empty = case.add_input(dtype, &[2, 0], &[]);
        let long = case.add_input(dtype, &[70, 3], &EDGE_VALUES.repeat(18)[..210]);
        let broadcast = long.index(0, 2).maximum(long.index(0, 3)).broadcast_to([40, 3]);
        case.check_against_interpreter(&[
            empty,
            empty.max(1),
            empty.min(1),
            long,
            long.t().flatten(0),
            broadcast,
            broadcast.t(),
        ])?;
    }
    let empty = case.add_input(F64, &[2, 0], &[]);
    case.check_against_interpreter(&[
        empty.sum(1),
        empty.prod(1),
        empty.matmul(empty.t()),
        empty.t().matmul(empty),
    ])
}

#[test]
fn invalid_values_return_interpreter_errors() {
    let g = &Graph::new();
    let mut case = TestCase::new(g, 0);
    let x = case.add_input(F64, &[3], &[1.0, 2.0, 3.0]);
    let [high, low] = [3.0, -1.0].map(|bad| case.add_input(I64, &[3], &[1.0, bad, 9.0]));
    assert_fails(
        case.check_against_interpreter(&[x.take(0, high)]),
        "index 3 is out of range for length 3",
    );
    assert_fails(
        case.check_against_interpreter(&[x.exp().gather(0, low)]),
        "index -1 is out of range",
    );
    assert_fails(
        case.check_against_interpreter(&[x.scatter(0, low, x, ScatterMode::Add)]),
        "index -1",
    );
    assert_fails(case.check_against_interpreter(&[x.slice(0, ..0).take(0, high)]), "length 0");
    assert_fails(case.check_against_interpreter(&[high / (low + 1)]), "division by zero");
    assert_fails(
        case.check_against_interpreter(&[high.cast(I32).pow(low.cast(I32))]),
        "cannot be negative, got -1",
    );
}

#[test]
fn skipped_iteration_does_not_fail() -> Result<()> {
    let g = &Graph::new();
    let mut case = TestCase::new(g, 0);
    let (x, out_of_range) =
        (case.add_input(F64, &[3], &[1.0, 2.0, 3.0]), case.add_input(I64, &[], &[1e15]));
    let rows = out_of_range.broadcast_to([4]);
    let (last, _) =
        g.scan([x.sum(0)]).over([rows]).run(|s, row| ([s[0] + x.take(0, row[0])], []))?;
    let [empty, one] = [0.0, 1.0].map(|n| case.add_input(I64, &[], &[n]));
    case.check_against_interpreter(&case.with_loop_kind(last[0], LoopKind::Counted, Some(empty)))?;
    assert_fails(
        case.check_against_interpreter(&case.with_loop_kind(last[0], LoopKind::Counted, Some(one))),
        "out of range",
    );
    Ok(())
}

#[test]
fn while_loop_stops_on_condition_or_fails_at_iteration_limit() -> Result<()> {
    let g = &Graph::new();
    let mut case = TestCase::new(g, 0);
    let start = case.add_input(I64, &[], &[27.0]);
    // From 27, the Collatz sequence takes 111 steps.
    for bound in [0, 110, 111, 200] {
        let (last, _) = g.scan([start.not_equal(1), start]).length(bound).run(|s, _| {
            let next = (s[1] % 2).equal(0).select(s[1] / 2, 3 * s[1] + 1);
            ([next.not_equal(1), next], [])
        })?;
        let result =
            case.check_against_interpreter(&case.with_loop_kind(last[0], LoopKind::While, None));
        if bound < 111 {
            assert_fails(result, &format!("limit of {bound} iterations"))
        } else {
            result?
        }
    }
    Ok(())
}

#[test]
#[cfg(feature = "linalg")]
fn linalg_matches_interpreter_and_reports_invalid_matrix_index() -> Result<()> {
    for seed in 0..20 {
        let g = &Graph::new();
        let mut case = TestCase::new(g, seed);
        let (dtype, size) = ([F64, F32][seed as usize % 2], 1 + seed as usize % 5);
        let [a, b] = [size, 2].map(|width| case.add_random_input(dtype, &[2, size, width]));
        // The large elements are off the diagonal, which forces row swaps.
        let a = a + 9.0 * g.eye(dtype, size).flip(0);
        case.check_against_interpreter(&[
            a.solve(b),
            a.log_abs_det(),
            a.matmul(a.t()).tril(0).cholesky(),
        ])?;
    }
    let g = &Graph::new();
    let mut case = TestCase::new(g, 0);
    let a = case.add_input(F64, &[3, 2, 2], &[2., 1., 1., 2., 1., 2., 2., 4., 0., 0., 0., 1.]);
    case.check_against_interpreter(&[a.log_abs_det()])?;
    assert_fails(case.check_against_interpreter(&[a.solve(a)]), "matrix 1 is singular");
    assert_fails(
        case.check_against_interpreter(&[a.cholesky()]),
        "matrix 1 is not positive definite",
    );
    Ok(())
}

#[test]
fn scalar_kernel_requires_small_tensors_and_supported_ops() -> Result<()> {
    let try_compile = |dtype, len: usize, step: for<'g> fn(Expr<'g>) -> Expr<'g>| {
        let g = &Graph::new();
        let mut case = TestCase::new(g, 0);
        let x = case.add_input(dtype, &[len], &vec![0.5; len]);
        let (last, _) = g.scan([x]).length(1_000_000).run(|s, _| ([step(s[0])], [])).unwrap();
        let (ir_graph, layouts) = (case.build_ir_graph(&last), [Layout::contiguous([len])]);
        CostEstimate::from_graph(&ir_graph, 1.0)
            .filter(|estimate| estimate.is_scalar_code_faster_than(estimate.vector_ns))
            .map(|estimate| ScalarKernel::new(&ir_graph, &layouts, &layouts, &estimate).unwrap())
    };
    // One multiply and one add per element, and two operations for the loop counter.
    let executor = if cfg!(feature = "jit") { "compiled" } else { "interpreted" };
    let kernel = try_compile(F64, 3, |x| x * x + x.flip(0)).unwrap();
    assert_eq!(kernel.to_string(), format!("8 scalar operations, {executor}"));
    assert!(!kernel.can_fail());
    assert!(try_compile(F64, 3000, |x| x * x + x).is_none());
    assert!(try_compile(F16, 3, |x| x * x + x).is_none());
    assert!(try_compile(F64, 3, |x| x.gather(0, x.argsort(0))).is_none());
    Ok(())
}

#[test]
fn integer_division_matches_interpreter_at_the_limits() -> Result<()> {
    let g = &Graph::new();
    let mut case = TestCase::new(g, 0);
    let a = case.add_input(I64, &[6, 1], &[-1e19, -7.0, -6.0, 0.0, 7.0, 1e19]);
    let b = case.add_input(I64, &[6], &[-1e19, -3.0, -1.0, 1.0, 3.0, 1e19]);
    case.check_against_interpreter(&[a / b, a % b, a.modulo(b)])
}
