//! Loops whose batch is partitioned across threads, each of which runs all iterations.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use crate::support::{run_and_cross_check, test_tensor};

/// Odd, so that the partitions differ in size.
const BATCH_SIZE: usize = 101;

type LoopBuilder = for<'g> fn(Expr<'g>, Expr<'g>) -> Result<Expr<'g>>;

/// Checks `build` and its gradients on states `[BATCH_SIZE, 12]` and weights `[12, 12]`. Returns
/// the plan as text.
fn check_and_format_plan(build: LoopBuilder) -> Result<String> {
    let g = Graph::new();
    let (states, weights) =
        (g.input("states", F64, [BATCH_SIZE, 12]), g.input("weights", F64, [12, 12]));
    let y = build(states, weights)?;
    let outputs = [vec![y], y.sin().sum(..).grads([states, weights])?].concat();
    run_and_cross_check(
        &outputs,
        &[
            ("states", &test_tensor(&[BATCH_SIZE, 12], 0)),
            ("weights", &test_tensor(&[12, 12], 1).mul(0.3)?),
        ],
    );
    Ok(g.program(outputs).device(Device::CPU).compile()?.plan(&[])?.to_string())
}

#[test]
fn loop_with_independent_batch_elements_is_partitioned() -> Result<()> {
    let builds: [LoopBuilder; 3] = [
        |x, w| {
            Ok(x.graph()
                .scan([x])
                .length(21)
                .run(|s, _| ([s[0].matmul(w).tanh()], [s[0].cos()]))?
                .1[0])
        },
        // A counter that every partition needs, and a sum over the whole batch.
        |x, w| {
            let (g, zero) = (x.graph(), x.graph().scalar(F64, 0.0));
            let (last, _) =
                g.scan([x, zero, zero + 3.0]).length(20).reverse(true).run(|s, _| {
                    (
                        [
                            (s[0] * w.index(0, 0) + s[1]).sin(),
                            s[1] + 0.1,
                            s[2] + s[0].square().sum(..),
                        ],
                        [],
                    )
                })?;
            Ok(last[0] + 1e-3 * last[2] + last[1])
        },
        |x, w| {
            let g = x.graph();
            let (last, _) = g.scan([x]).length(9).try_run(|s, _| {
                let inner = g
                    .scan([s[0]])
                    .length(11)
                    .run(|t, _| ([(t[0] * w.index(0, 1) + s[0]).sin()], []))?;
                Ok(([inner.0[0].softmax(1)], []))
            })?;
            Ok(last[0])
        },
    ];
    for build in builds {
        let plan = check_and_format_plan(build)?;
        assert!(plan.contains("_of_2_shares"), "{plan}");
    }
    Ok(())
}

#[test]
fn loop_with_interacting_batch_elements_is_not_partitioned() -> Result<()> {
    let builds: [LoopBuilder; 3] = [
        |x, w| {
            Ok(x.graph()
                .scan([x])
                .length(20)
                .run(|s, _| ([(s[0] - s[0].mean(0)).matmul(w).tanh()], []))?
                .0[0])
        },
        |x, w| {
            Ok(x.graph()
                .scan([x])
                .length(20)
                .run(|s, _| ([(s[0].flip(0) + s[0]).matmul(w).tanh()], []))?
                .0[0])
        },
        // The running sum feeds back into the batch elements.
        |x, w| {
            let (last, _) = x
                .graph()
                .scan([x, w.sum(..)])
                .length(20)
                .run(|s, _| ([(s[0].matmul(w) + s[1]).tanh(), s[1] + s[0].mean(..)], []))?;
            Ok(last[0])
        },
    ];
    for build in builds {
        let plan = check_and_format_plan(build)?;
        assert!(!plan.contains("_shares"), "{plan}");
    }
    Ok(())
}
