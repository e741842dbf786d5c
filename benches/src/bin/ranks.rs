//! Compares the throughput of an MPI job on the cnn workload with that of one process.

use std::process::ExitCode;
use std::thread::sleep;
use std::time::{Duration, Instant};

use benches::{Result, Workload, measure_seconds, median, to_exit_code};
use tensor_graph::World;
use tensor_graph::prelude::*;

const ROUNDS: usize = 5;
/// How long rank 0 runs without the other ranks in each round.
const SINGLE_RANK_TIME: Duration = Duration::from_millis(500);
const DISTRIBUTED_STEPS: usize = 30;

fn main() -> ExitCode {
    to_exit_code(run_comparison())
}

fn run_comparison() -> Result<()> {
    tensor_ops::set_threads(1);
    let world = World::join()?;
    let (mut single, mut distributed, g) =
        (Workload::new_random_cnn()?, Workload::new_random_cnn()?, Graph::new());
    let mut single_runner = single.compile_train_step()?.runner();

    let batch = distributed.batch[0].1.shape()[0];
    let (loss, gradients) =
        world.loss_and_gradients(distributed.build_loss(&g)?, batch as f64, &distributed.params)?;
    let update = Workload::create_optimizer().apply(gradients, &mut distributed.params)?;
    let program = g.program([loss]).with(update).compile()?;
    let mut distributed_runner = program.runner();
    world.broadcast(&mut distributed.params)?;

    let (mut single_times, mut distributed_times) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        // The other ranks sleep, because a rank that blocks in MPI busy-waits on its core.
        let start = Instant::now();
        while world.rank() == 0 && start.elapsed() < SINGLE_RANK_TIME {
            single_times.push(measure_seconds(|| single.run_train_step(&mut single_runner))?);
        }
        sleep(SINGLE_RANK_TIME.saturating_sub(start.elapsed()));
        for _ in 0..DISTRIBUTED_STEPS {
            distributed_times
                .push(measure_seconds(|| distributed.run_train_step(&mut distributed_runner))?);
        }
    }
    world.check_equal(&distributed.params)?;

    if world.rank() == 0 {
        let (ranks, single_seconds, distributed_seconds) =
            (world.size(), median(single_times), median(distributed_times));
        let bytes = program.plan(&[])?.memory(&distributed.params).parameters;
        println!("each rank has {batch} images and {bytes} bytes of gradients");
        println!(
            "a step takes {:.2} ms alone, {:.2} ms on {ranks} ranks",
            single_seconds * 1e3,
            distributed_seconds * 1e3
        );
        println!("throughput ratio {:.2}", ranks as f64 * single_seconds / distributed_seconds);
    }
    Ok(())
}
