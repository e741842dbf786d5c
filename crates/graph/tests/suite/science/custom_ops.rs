//! Custom ops, custom VJPs and their errors.

use std::sync::Arc;

use tensor_graph::prelude::*;
use tensor_graph::{Error, Result};

use crate::support::{assert_error_contains, make_vector};

#[test]
fn custom_vjp_must_cover_all_dependencies() {
    let g = Graph::new();
    let [x, w] = ["x", "w"].map(|name| g.input(name, F64, [2]));
    let y = g.with_gradient([x], |x| Ok(x[0] * w), |_, _, dy| Ok([dy * w])).sum(..);
    assert!(y.grad(x).unwrap().is(w));
    assert_error_contains(y.grad(w), &["with_gradient", "not in `operands`"]);
    let mismatched = g.with_gradient([x], |x| Ok(x[0]), |_, _, dy| Ok([dy.sum(..)]));
    assert_error_contains(mismatched.shape(), &["gradient of operand 0 must be f64(2), got f64()"]);
}

#[derive(Debug)]
struct ParseOp;

impl CustomOp for ParseOp {
    fn name(&self) -> &str {
        "parse"
    }

    fn result_type(&self, operands: &[Type]) -> Result<Type> {
        Ok(operands[0].clone())
    }

    fn run(&self, x: &[TensorView<'_>], out: &mut TensorViewMut<'_>) -> Result<()> {
        Ok(out.fill(x[0].to_scalar()?.to_string().parse::<u8>().map_err(Error::other)?)?)
    }
}

#[test]
fn custom_op_error_propagates_from_run() -> Result<()> {
    let g = Graph::new();
    let (last, _) = g
        .scan([g.input("x", F64, [1])])
        .length(99)
        .run(|x, _| ([g.custom(Arc::new(ParseOp), x) * 2.0], []))?;
    for optimize in [true, false] {
        let program = g.program(&last).optimize(optimize).compile()?;
        let error =
            program.runner().run(&Params::new(), [("x", &make_vector(&[1.0]))]).unwrap_err();
        let source = error.downcast_ref::<std::num::ParseIntError>().unwrap();
        assert_eq!(*source.kind(), std::num::IntErrorKind::PosOverflow);
        assert!(error.to_string().contains("`parse`: number too large"), "{error}");
    }
    Ok(())
}

/// Returns the maximum of a vector, its index, and the squares of the vector.
#[derive(Debug)]
struct Peak;

impl CustomOp for Peak {
    fn name(&self) -> &str {
        "peak"
    }

    fn result_types(&self, x: &[Type]) -> Result<Vec<Type>> {
        Ok(vec![Type::new(x[0].dtype, shape![]), Type::new(I64, [1]), x[0].clone()])
    }

    fn run_multiple(&self, x: &[TensorView<'_>], y: &mut [TensorViewMut<'_>]) -> Result<()> {
        y[0].assign(&x[0].max(..)?)?;
        y[1].assign(&x[0].argmax(keep(0))?)?;
        Ok(y[2].assign(&x[0].square()?)?)
    }

    fn gradient_multiple<'g>(
        &self,
        x: &[Expr<'g>],
        y: &[Expr<'g>],
        dy: &[Expr<'g>],
        _: usize,
    ) -> Result<Expr<'g>> {
        Ok((2.0 * x[0] * dy[2]).scatter(0, y[1], dy[0], ScatterMode::Add))
    }
}

#[test]
fn custom_op_supports_multiple_results_of_different_dtypes() -> Result<()> {
    let rows = crate::support::make_tensor(&[1.0, 7.0, 2.0, 5.0, 3.0, 4.0], [2, 3]);
    let modes = crate::support::run_in_all_modes(&[&rows], |x| {
        let g = x[0].graph();
        let mapped = g.vmap(x).run(|row| g.custom_multiple(Arc::new(Peak), row))?;
        let only_index = g.custom_multiple(Arc::new(Peak), [x[0].index(0, 0)])?[1];
        Ok(vec![
            mapped[0],
            mapped[1],
            only_index,
            (mapped[0].sum(..) + mapped[2].sum(..)).grad(x[0])?,
        ])
    })?;
    let expected: [&[f64]; 4] =
        [&[7.0, 5.0], &[1.0, 0.0], &[1.0], &[2.0, 15.0, 4.0, 11.0, 6.0, 8.0]];
    for (actual, expected) in modes.iter().flat_map(|results| results.iter().zip(expected)) {
        assert_eq!(crate::support::to_f64_vec(actual), expected);
    }
    let g = Graph::new();
    let single = g.custom(Arc::new(Peak), [g.ones(F32, [2])]);
    assert_error_contains(single.value(), &["`peak`", "does not implement `result_type`"]);
    GradientCheck::new().order(2).run(&[make_vector(&[1.0, 3.0, 2.0])], |x| {
        let y = x[0].graph().custom_multiple(Arc::new(Peak), x).unwrap();
        y[0].sin() * y[2]
    })
}

/// Returns the maximum of a vector and its index, through the deprecated trait.
#[derive(Debug)]
struct DeprecatedPeak;

#[expect(deprecated, reason = "programs of release 0.1 implement it")]
impl CustomResults for DeprecatedPeak {
    fn name(&self) -> &str {
        "peak"
    }

    fn result_types(&self, operands: &[Type]) -> Result<Vec<Type>> {
        Ok(vec![Type::new(operands[0].dtype, shape![]), Type::new(I64, [1])])
    }

    fn run(&self, x: &[TensorView<'_>]) -> Result<Vec<Tensor>> {
        Ok(vec![x[0].max(..)?, x[0].argmax(keep(0))?])
    }

    fn gradient<'g>(
        &self,
        x: &[Expr<'g>],
        y: &[Expr<'g>],
        dy: &[Expr<'g>],
        _: usize,
    ) -> Result<Expr<'g>> {
        Ok(x[0].zeros_like().scatter(0, y[1], dy[0], ScatterMode::Add))
    }
}

#[test]
#[expect(deprecated, reason = "programs of release 0.1 call these")]
fn deprecated_trait_for_multiple_results_still_works() -> Result<()> {
    let (g, point) = (Graph::new(), make_vector(&[1.0, 7.0, 2.0]));
    let y = g.custom_results(Arc::new(DeprecatedPeak), [g.constant(&point.cast(F32)?)])?;
    assert_eq!((y[0].value()?.item::<f32>()?, y[1].value()?.item::<i64>()?), (7.0, 1));
    // This is the node that such a program stored.
    let packed =
        g.custom(<dyn CustomResults>::joined(Arc::new(DeprecatedPeak)), [g.constant(&point)]);
    assert_eq!(packed.value()?.to_vec::<f64>()?, [7.0, 1.0]);
    let matrices = g.custom_results(Arc::new(DeprecatedPeak), [g.ones(F64, [2, 2])])?;
    assert_error_contains(matrices[0].value(), &["`peak`: result 1 must be i64(1), got i64(1,2)"]);
    GradientCheck::new().order(2).run(&[point], |x| {
        x[0].graph().custom_results(Arc::new(DeprecatedPeak), x).unwrap()[0].sin()
    })
}
