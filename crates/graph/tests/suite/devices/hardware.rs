//! Tests that need a particular GPU configuration. `cargo xtask cuda` emulates each of them.

use tensor_graph::prelude::*;

use super::GraphFixture;
use crate::support::max_relative_error;

#[test]
#[ignore = "needs two GPUs"]
fn parameters_move_between_gpus() -> tensor_graph::Result<()> {
    let (g, mut params) = (Graph::new(), Params::new());
    let counter = g.parameter(&params.add("counter", F32, [3], Init::Zeros)?);
    let update = Update::new().assign(counter, counter + 1.0);
    let program = g.program([]).with(update).compile()?;
    let mut runners =
        [program.on(Device::cuda(0))?.runner(), program.on(Device::cuda(1))?.runner()];
    for step in 0..4 {
        runners[step % 2].step(&mut params, NO_INPUTS)?;
    }
    assert_eq!(params.value("counter")?.to_vec::<f32>()?, [4.0; 3]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU of compute capability 7.5"]
fn bf16_matmuls_run_without_bf16_tensor_cores() -> tensor_graph::Result<()> {
    let t = GraphFixture::new();
    let [x, x_bf16] = [F32, BF16].map(|dtype| t.add_random_input(dtype, &[330, 330]));
    let program = || t.g.program([x.matmul(x), x_bf16.matmul(x_bf16)]);
    let actual = t.run_program(program().device(Device::cuda(0).precision(Precision::Bf16)))?;
    let expected = t.run_program(program().optimize(false))?;
    assert!(max_relative_error(&actual[0], &expected[0]) <= 2e-5);
    assert!(max_relative_error(&actual[1], &expected[1]) <= 1e-2);
    Ok(())
}
