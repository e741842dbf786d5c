//! CUDA plans, which can be built without a GPU.

use std::sync::Arc;

use tensor_graph::prelude::*;

use crate::derivatives::Cube;
use crate::models::{MODEL_NAMES, build_training_fixture};

fn format_cuda_plan(program: &Program) -> String {
    program.on(Device::cuda(0)).unwrap().plan(&[]).unwrap().to_string()
}

#[test]
fn dense_layer_uses_at_most_four_launches() {
    for widths in [&[16, 32, 32, 4][..], &[784, 256, 128, 10], &[40, 50, 60, 70, 80, 9]] {
        let (g, mut params) = (Graph::new(), Params::new());
        let mut x = g.input("x", F32, [128, widths[0]]);
        for (i, pair) in widths.windows(2).enumerate() {
            let layer = Linear::new(&mut params, &*format!("fc{i}"), pair[0], pair[1]).unwrap();
            x = layer.forward(if i > 0 { x.relu() } else { x });
        }
        let loss = x.cross_entropy(g.input("y", I64, [128]));
        let update = Adam::new(1e-3).minimize(loss, &mut params).unwrap();
        let plan = format_cuda_plan(&g.program([loss]).with(update).compile().unwrap());
        let launches = plan.matches(". kernel of ").count();
        assert!(launches <= 4 * (widths.len() - 1) + 1, "{plan}");
        assert!(plan.contains(&format!("\n{launches} launches, which move ")), "{plan}");
    }
}

#[test]
fn each_model_is_captured_as_one_cuda_graph() {
    for name in MODEL_NAMES {
        let plan =
            format_cuda_plan(&build_training_fixture(name, Adam::new(0.01), true).unwrap().program);
        assert!(plan.contains("all in one graph"), "{name}:\n{plan}");
    }
}

#[test]
fn plan_text_shows_cublaslt_calls_host_fallbacks_and_bytes() {
    let g = Graph::new();
    let x = g.input("x", F64, [512, 512]);
    let plan = format_cuda_plan(&g.program([x.matmul(x)]).compile().unwrap());
    assert!(plan.contains(&format!("0. cuBLASLt, {} bytes", 6 << 20)), "{plan}");
    let plan = format_cuda_plan(
        &g.program([g.custom(Arc::new(Cube), [x.cos()]).sin()]).compile().unwrap(),
    );
    assert!(plan.contains("1. on the host") && plan.contains("host synchronizations: 1"), "{plan}");
}

#[test]
fn launches_of_a_small_recurrence_do_not_depend_on_its_length() -> tensor_graph::Result<()> {
    let count_launches = |length: usize| {
        let g = Graph::new();
        let (weights, rows) = (g.input("w", F32, [64, 128]), g.input("x", F32, [length, 32, 64]));
        let (last, ()) = g.scan_typed(g.zeros(F32, [32, 64])).over(rows).run(|state, row| {
            let gates = state.matmul(weights);
            Ok(((gates.narrow(1, 0, 64) + row).tanh() * gates.narrow(1, 64, 64).sigmoid(), ()))
        })?;
        let plan = format_cuda_plan(&g.program([last]).compile()?);
        let summary = plan.lines().find(|line| line.contains(" launches, which move "));
        tensor_graph::Result::<_>::Ok(
            summary.and_then(|line| line.split(' ').next()?.parse::<usize>().ok()),
        )
    };
    for length in [20, 5000] {
        assert!(matches!(count_launches(length)?, Some(1..=4)), "length {length}");
    }
    Ok(())
}
