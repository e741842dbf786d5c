//! The work of a plan is linear in the size of its program.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{run_and_cross_check, test_tensor, to_f64_vec};

#[test]
fn gradient_of_stacked_steps_does_not_recompute_the_stack() -> Result<()> {
    let g = Graph::new();
    let (x, w) = (g.input("x", F64, [8, 64]), g.input("w", F64, [64, 64]));
    let states = std::iter::successors(Some(x), |state| Some((state.matmul(w) + x).tanh()));
    let stack = g.stack(states.take(40).collect::<Vec<_>>(), 0);
    let gradient = stack.square().sum(..).grad(w)?;
    let weights = test_tensor(&[64, 64], 1).mul(0.05)?;
    run_and_cross_check(&[gradient], &[("x", &test_tensor(&[8, 64], 0)), ("w", &weights)]);

    let plan = g.program([gradient]).device(Device::CPU).compile()?.plan(&[])?;
    let reads_stack = |line: &&str| ["(40,8,64)", "(20480)"].iter().any(|x| line.contains(x));
    assert!(plan.to_string().lines().filter(reads_stack).count() <= 45, "{plan}");
    Ok(())
}

#[test]
fn many_inputs_are_bound_in_any_order() -> Result<()> {
    let g = Graph::new();
    let inputs: Vec<_> =
        (0..300).map(|i| (format!("x{i}"), Tensor::scalar(f64::from(i)))).collect();
    let all: Vec<_> = inputs.iter().map(|(name, _)| g.input(name, F64, shape![])).collect();
    let mut runner = g.program([g.stack(all, 0)]).compile()?.runner();
    for stride in [1, 7] {
        let given = (0..300).map(|i| &inputs[i * stride % 300]).map(|(name, x)| (name, x));
        let expected: Vec<_> = (0..300).map(f64::from).collect();
        assert_eq!(to_f64_vec(&runner.run(&Params::new(), given)?[0]), expected);
    }
    Ok(())
}
