//! Compares the value of each op with PyTorch, and its derivatives with finite differences.

mod cases;

use std::collections::{BTreeSet, HashMap};

use tensor_graph::ir::{BinaryOp, CompareOp, IrGraph, Op, ReduceOp, UnaryOp};
use tensor_graph::prelude::*;
use tensor_graph::{GradientCheck, Result};

use self::cases::{CASES, OpCase};
use crate::support::{
    check_in_parallel, make_tensor, max_relative_error, run_and_cross_check, test_tensor,
};

impl OpCase {
    fn generate_inputs(&self) -> Vec<Tensor> {
        self.shapes.iter().zip(0..).map(|(shape, phase)| test_tensor(shape, phase)).collect()
    }

    /// Builds the value and two derivatives for inputs `0`, `1`, …, whose sizes `dim` maps to dims.
    fn build_value_and_derivatives<'g>(
        &self,
        g: &'g Graph,
        dim: fn(usize) -> Dim,
    ) -> Result<Vec<Expr<'g>>> {
        let input = |(shape, i): (&&[usize], usize)| {
            g.input(&i.to_string(), F64, shape.iter().map(|&len| dim(len)).collect::<Dims>())
        };
        let xs: Vec<_> = self.shapes.iter().zip(0..).map(input).collect();
        let mut outputs = vec![(self.formula)(&xs)];
        for _ in 0..2 {
            let total = outputs.iter().fold(g.scalar(F64, 0.0), |total, y| total + y.sin().sum(..));
            outputs.extend(total.grads_or_zeros(&xs)?);
        }
        Ok(outputs)
    }

    fn run_outputs(&self, outputs: &[Expr<'_>]) -> Vec<Tensor> {
        let point = self.generate_inputs();
        run_and_cross_check(outputs, &["0", "1", "2"].into_iter().zip(&point).collect::<Vec<_>>())
    }
}

fn for_each_case(check: impl Fn(&OpCase) + Sync) {
    let results = check_in_parallel(CASES.iter(), check).into_iter();
    let failed: Vec<_> =
        results.filter(|(_, result)| result.is_none()).map(|(case, _)| case.name).collect();
    assert!(failed.is_empty(), "failed cases: {failed:?}");
}

#[test]
fn op_values_match_pytorch() {
    let parse = |line: &'static str| {
        let mut fields = line.split(' ');
        let (name, shape) = (fields.next().unwrap(), fields.next().unwrap());
        let values: Vec<f64> = fields.map(|value| value.parse().unwrap()).collect();
        (name, make_tensor(&values, shape.parse::<Shape>().unwrap()))
    };
    let expected: HashMap<_, _> =
        include_str!("../../fixtures/ops.txt").lines().map(parse).collect();
    for_each_case(|case| {
        let (g, eager) = (Graph::new(), Graph::eager(&Params::new()));
        let constants: Vec<_> = case.generate_inputs().iter().map(|x| eager.constant(x)).collect();
        let compiled =
            case.run_outputs(&case.build_value_and_derivatives(&g, Dim::from).unwrap()).remove(0);
        for actual in [compiled, (case.formula)(&constants).value().unwrap()] {
            let expected = &expected[case.name];
            assert!(
                max_relative_error(&actual, expected) < 1e-11,
                "{}: expected {expected}, got {actual}",
                case.name
            );
        }
    });
}

#[test]
fn first_and_second_derivatives_match_finite_differences() {
    for_each_case(|case| {
        GradientCheck::new().order(2).run(&case.generate_inputs(), case.formula).unwrap()
    });
}

#[test]
fn symbolic_dims_match_concrete_dims() {
    /// These cases involve a constant or a window, which requires concrete dimensions.
    const FIXED: &[&str] = &[
        "random",
        "broadcast_to",
        "gather",
        "scatter",
        "scatter_add",
        "scatter_nd",
        "one_hot",
        "diagonal",
        "conv",
        "conv_groups",
        "conv_1d",
        "conv_transpose",
        "conv_3d",
        "conv_transpose_3d",
        "grid_nearest",
        "grid_linear",
        "grid_cubic",
        "grid_3d",
        "affine_grid",
        "attention_shared",
        "attention_window",
        "complex_moves",
        "cross",
        "segments",
        "segment_softmax",
        "scatter_max",
        "sparse",
        "sparse_solve",
        "tridiagonal",
        "gmres",
        "diag",
        "conjugate_gradients",
        "solve",
        "inverse",
        "log_abs_det",
        "cholesky",
    ];
    let symbolic = |len: usize| if len == 1 { len.into() } else { Dim::from(&*format!("n{len}")) };
    for_each_case(|case| {
        if !FIXED.contains(&case.name) {
            let results = |dim| {
                case.run_outputs(&case.build_value_and_derivatives(&Graph::new(), dim).unwrap())
            };
            for (symbolic, fixed) in results(symbolic).iter().zip(&results(Dim::from)) {
                assert!(
                    max_relative_error(symbolic, fixed) < 1e-11,
                    "{}: expected {fixed}, got {symbolic}",
                    case.name
                );
            }
        }
    });
}

#[test]
fn forward_mode_matches_finite_differences() {
    const STEP: f64 = 1e-6;
    for_each_case(|case| {
        let g = Graph::eager(&Params::new());
        let xs: Vec<_> = case.generate_inputs().iter().map(|x| g.constant(x).variable()).collect();
        let tangents: Vec<_> =
            case.shapes.iter().map(|shape| g.constant(&test_tensor(shape, 7))).collect();
        let evaluate_at = |step: f64| {
            (case.formula)(
                &xs.iter().zip(&tangents).map(|(&x, &v)| x + step * v).collect::<Vec<_>>(),
            )
        };
        let actual = g.jvp([(case.formula)(&xs)], &xs, &tangents).unwrap()[0].value().unwrap();
        let expected = ((evaluate_at(STEP) - evaluate_at(-STEP)) / (2.0 * STEP)).value().unwrap();
        assert!(
            max_relative_error(&actual, &expected) < 1e-6,
            "{}: expected {expected}, got {actual}",
            case.name
        );
    });
}

/// Returns the value and gradients for each batch element, and the gradient of their total. Only
/// the operands whose indices are in `batched` have a batch axis.
fn run_batched_case(case: &OpCase, batched: &[usize], use_vmap: bool) -> Result<Vec<Tensor>> {
    const BATCH_SIZE: usize = 3;
    let g = Graph::new();
    let point: Vec<_> = (case.shapes.iter().zip(0..))
        .map(|(shape, i)| {
            test_tensor(&[&[BATCH_SIZE][..usize::from(batched.contains(&i))], shape].concat(), i)
        })
        .collect();
    let inputs: Vec<_> = ["0", "1", "2"].into_iter().zip(&point).collect();
    let xs: Vec<_> = inputs.iter().map(|(name, x)| g.input(name, F64, x.shape())).collect();
    let batches: Vec<_> = batched.iter().map(|&i| xs[i]).collect();
    let function = |items: &[_]| {
        let mut operands = xs.clone();
        batched.iter().zip(items).for_each(|(&i, &item)| operands[i] = item);
        let y = (case.formula)(&operands);
        Ok([vec![y], y.sin().sum(..).grads_or_zeros(&operands)?].concat())
    };
    let mut outputs = if use_vmap {
        g.vmap(&batches).run(function)?
    } else {
        let item =
            |i| function(&batches.iter().map(|x| x.index(0, i).variable()).collect::<Vec<_>>());
        let each = (0..BATCH_SIZE).map(item).collect::<Result<Vec<_>>>()?;
        let stacked = |output| g.stack(each.iter().map(|all| all[output]).collect::<Vec<_>>(), 0);
        (0..=xs.len()).map(stacked).collect()
    };
    let total = outputs.iter().fold(g.scalar(F64, 0.0), |total, y| total + y.sin().sum(..));
    outputs.extend(total.grads_or_zeros(&xs)?);
    g.program(outputs).optimize(use_vmap).compile()?.runner().run(&Params::new(), inputs)
}

#[test]
fn vmap_matches_loop_over_batch() {
    for_each_case(|case| {
        let all: Vec<_> = (0..case.shapes.len()).collect();
        let each_alone = all.chunks(1).filter(|_| all.len() > 1);
        for batched in each_alone.chain([&all[..]]) {
            let [mapped, looped] =
                [true, false].map(|use_vmap| run_batched_case(case, batched, use_vmap).unwrap());
            for (actual, expected) in mapped.iter().zip(&looped) {
                assert!(
                    max_relative_error(actual, expected) < 1e-10,
                    "{batched:?}: expected {expected}, got {actual}"
                );
            }
        }
    });
}

#[test]
fn every_primitive_has_test_case() {
    fn collect_op_names(ir_graph: &IrGraph, seen: &mut BTreeSet<String>) {
        for node in &ir_graph.nodes {
            seen.extend([node.op.stored_name().into(), node.op.name().into()]);
            if let Op::Scan(body) = &node.op {
                collect_op_names(&body.graph, seen);
            }
        }
    }
    // `parameter` behaves like `input`, and `size` needs a symbolic dimension. The others have
    // non-float results, and are tested in `dynamic_shape` and `quantized`.
    let mut seen: BTreeSet<_> =
        ["parameter", "size", "measure", "bit_cast", "integer_matmul"].map(String::from).into();
    if !cfg!(feature = "linalg") {
        seen.extend(["linalg", "sparse_solve"].map(String::from));
    }
    if !cfg!(feature = "solvers") {
        seen.insert("linear_solve".into());
    }
    if !cfg!(feature = "fft") {
        seen.insert("fourier".into());
    }
    // This reads parameters, so `attention` and `language` test it.
    seen.insert("cached_attention".into());
    // These have no second derivative, so `science` tests them.
    seen.extend(["gammainc_slope", "poisson_quantile"].map(String::from));
    for case in CASES {
        let g = Graph::new();
        collect_op_names(
            &g.export(&case.build_value_and_derivatives(&g, Dim::from).unwrap(), &[]).unwrap(),
            &mut seen,
        );
    }

    let mut all = Op::STORED_NAMES.to_vec();
    all.extend(
        UnaryOp::ALL.iter().map(|op| op.name()).chain(BinaryOp::ALL.iter().map(|op| op.name())),
    );
    all.extend(
        CompareOp::ALL.iter().map(|op| op.name()).chain(ReduceOp::ALL.iter().map(|op| op.name())),
    );
    all.retain(|name| !seen.contains(*name));
    assert!(all.is_empty(), "no case uses {all:?}");
}
