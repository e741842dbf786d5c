//! Multi-process jobs. Each test re-executes this test binary under `mpirun`.

use std::process::Command;

use tensor_graph::prelude::*;
use tensor_graph::{Result, World};

use crate::support::{
    assert_close, assert_error_contains, make_vector, max_relative_error, test_tensor, to_f64_vec,
};

/// Set in each rank, to the number of CPUs available to the test that launched the job.
const IN_JOB: &str = "TENSOR_TEST_IN_JOB";

fn run_on_three_ranks(body: impl FnOnce(World) -> Result<()>) {
    run_on_ranks(3, &[], body);
}

/// Re-executes the calling test on `rank_count` ranks, each of which runs `body`.
fn run_on_ranks(
    rank_count: usize,
    mpirun_options: &[&str],
    body: impl FnOnce(World) -> Result<()>,
) {
    const DONE: &str = "this rank is done";
    if std::env::var_os(IN_JOB).is_some() {
        body(World::join().unwrap()).unwrap();
        return println!("{DONE}");
    }
    let job = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../.ci/mpirun"))
        .args(["--timeout", "300", "-n", &rank_count.to_string()])
        .args(mpirun_options)
        .arg(std::env::current_exe().unwrap())
        .args([
            "--exact",
            std::thread::current().name().unwrap(),
            "--nocapture",
            "--include-ignored",
        ])
        .env(IN_JOB, std::thread::available_parallelism().unwrap().to_string())
        .env_remove("TENSOR_THREADS")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[job.stdout, job.stderr].concat()).into_owned();
    assert!(job.status.success() && text.matches(DONE).count() == rank_count, "{text}");
}

/// A classifier of four features into three classes.
struct Trainer {
    params: Params,
    runner: Runner,
}

impl Trainer {
    fn new(world: Option<&World>, model: &Sequential, params: Params) -> Result<Self> {
        let (program, params) = Self::compile_step(world, model, params)?;
        Ok(Self { params, runner: program.runner() })
    }

    fn compile_step(
        world: Option<&World>,
        model: &Sequential,
        mut params: Params,
    ) -> Result<(Program, Params)> {
        let g = Graph::new();
        g.set_mode(Mode::Train);
        let (x, y) = (g.input("x", F64, shape!["batch", 4]), g.input("y", I64, shape!["batch"]));
        let loss = model.forward(x.cast(F32)).cross_entropy(y);
        let (loss, gradients) = match world {
            Some(world) => world.loss_and_gradients(loss, x.dim(0), &params)?,
            None => (loss, Gradients::of(loss, &params)?),
        };
        let update = Sgd::new(0.1).momentum(0.9).apply(gradients.clip_norm(0.5), &mut params)?;
        Ok((g.program([loss]).with(update).compile()?, params))
    }

    /// Runs one training step on `rows` of a batch whose labels start at `first_label`.
    fn train_on_rows(&mut self, rows: std::ops::Range<usize>, first_label: i64) -> Result<Tensor> {
        let x = test_tensor(&[16, 4], self.params.steps() as usize).narrow(
            0,
            rows.start,
            rows.len(),
        )?;
        let labels: Vec<_> = rows.map(|row| first_label + row as i64 % 3).collect();
        let y = Tensor::from_slice(&labels, [labels.len()])?;
        Ok(self.runner.step(&mut self.params, [("x", &x), ("y", &y)])?.remove(0))
    }
}

/// Builds two layers. The second has f64 weights, so it needs a separate all-reduce bucket.
fn build_mixed_dtype_model(seed: u64) -> Result<(Sequential, Params)> {
    let mut params = Params::seeded(seed);
    let model = Sequential::new()
        .then(Linear::new(&mut params, "first", 4, 8)?)
        .map(|x| x.tanh().cast(F64))
        .then(Linear::new(&mut params, Spec::new("second").dtype(F64), 8, 3)?);
    Ok((model, params))
}

#[test]
fn uneven_and_empty_shards_match_single_process_training() {
    run_on_three_ranks(|world| {
        let (model, params) = build_mixed_dtype_model(0)?;
        let mut single_process = Trainer::new(None, &model, params)?;
        let mut sharded =
            Trainer::new(Some(&world), &model, build_mixed_dtype_model(world.rank() as u64)?.1)?;
        assert_error_contains(
            world.check_equal(&sharded.params),
            &["`first.bias` differs", "0 and 1"],
        );
        assert_error_contains(sharded.train_on_rows(0..1, 0), &["World::broadcast"]);
        world.broadcast(&mut sharded.params)?;
        for batch in [9, 16, 2, 1, 5] {
            let (loss, expected) = (
                sharded.train_on_rows(world.shard(batch), 0)?,
                single_process.train_on_rows(0..batch, 0)?,
            );
            assert!(
                max_relative_error(&loss, &expected) < 1e-6,
                "batch size {batch}: expected {expected}, got {loss}"
            );
            world.check_equal(&sharded.params)?;
        }
        for ((name, actual), (_, expected)) in sharded
            .params
            .values()
            .unwrap()
            .iter()
            .zip(single_process.params.values().unwrap().iter())
        {
            assert!(max_relative_error(actual, expected) < 1e-6, "{name}");
        }
        assert_error_contains(sharded.train_on_rows(0..0, 0), &["got 0 on every rank"]);
        Ok(())
    });
}

#[test]
fn all_reduce_spans_buckets_and_ranks_sample_independent_masks() {
    run_on_three_ranks(|world| {
        let (g, mut params) = (Graph::new(), Params::new());
        let (rank, long) = (g.input("rank", F32, shape![]), g.arange(F32, 700_000));
        let values = [
            long * rank,
            g.full(F16, [2], rank.cast(F16)),
            long + rank,
            g.bernoulli(F32, [999], 0.5),
        ];
        let program = g.program(world.mean(values, rank + 1.0)?).compile()?;
        assert_eq!(program.plan(&[])?.to_string().matches("all_reduce").count(), 2);
        world.broadcast(&mut params)?;
        let means =
            program.runner().run(&params, [("rank", &Tensor::scalar(world.rank() as f32))])?;

        let mean_rank = (0.0 * 1.0 + 1.0 * 2.0 + 2.0 * 3.0) / 6.0;
        let last = |mean: &Tensor| mean.narrow(0, 699_999, 1).unwrap();
        assert_close(&last(&means[0]), &[699_999.0 * mean_rank], 1e-6);
        assert_close(&means[1], &[mean_rank; 2], 1e-3);
        assert_close(&last(&means[2]), &[699_999.0 + mean_rank], 1e-6);
        // With weights 1, 2 and 3, only independent masks produce every multiple of 1/6.
        let sixths: Vec<_> =
            to_f64_vec(&means[3]).iter().map(|mean| (mean * 6.0).round()).collect();
        assert!((0..=6).all(|sixth| sixths.contains(&f64::from(sixth))));

        assert_error_contains(
            world.mean([g.input("x", F32, shape!["batch"])], 1.0),
            &["every rank"],
        );
        assert_error_contains(
            world.mean([long], g.constant(&make_vector(&[1.0, 2.0]))),
            &["mean over ranks"],
        );
        Ok(())
    });
}

#[test]
fn batch_norm_running_mean_uses_global_batch() {
    run_on_three_ranks(|world| {
        let mut params = Params::new();
        let model = Sequential::new()
            .then(BatchNorm::new(&mut params, "norm", 4)?)
            .then(Dropout::new(0.5))
            .then(Linear::new(&mut params, "head", 4, 3)?);
        let mut sharded = Trainer::new(Some(&world), &model, params)?;
        world.broadcast(&mut sharded.params)?;
        sharded.train_on_rows(world.shard(16), 0)?;
        world.check_equal(&sharded.params)?;
        let x = to_f64_vec(&test_tensor(&[16, 4], 0));
        let expected =
            [0, 1, 2, 3].map(|index| 0.1 * x[index..].iter().step_by(4).sum::<f64>() / 16.0);
        assert_close(&sharded.params.value("norm.running_mean").unwrap(), &expected, 1e-6);
        Ok(())
    });
}

#[test]
fn mismatched_or_exited_ranks_fail_and_leave_params_unchanged() {
    run_on_three_ranks(|world| {
        let (model, params) = build_mixed_dtype_model(0)?;
        let mut sharded = Trainer::new(Some(&world), &model, params)?;
        let mut mismatched = sharded.params.clone();
        mismatched.add("extra", F32, [world.rank()], Init::Zeros)?;
        assert_error_contains(
            world.broadcast(&mut mismatched),
            &["broadcast", "different tensors"],
        );

        world.broadcast(&mut sharded.params)?;
        let before = sharded.params.clone();
        match world.rank() {
            1 => assert_error_contains(sharded.train_on_rows(0..1, 77), &["77"]),
            _ => assert_error_contains(sharded.train_on_rows(0..1, 0), &["rank 1 has left"]),
        }
        assert!(sharded.params.values().unwrap() == before.values().unwrap());

        drop(world);
        assert_error_contains(sharded.train_on_rows(0..1, 0), &["dropped"]);
        assert_error_contains(World::join(), &["only once"]);
        Ok(())
    });
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs two GPUs"]
fn ranks_with_own_gpus_train_and_fail_together() {
    run_on_ranks(2, &[], |world| {
        let (model, params) = build_mixed_dtype_model(0)?;
        let mut single_process = Trainer::new(None, &model, params.clone())?;
        let (program, params) = Trainer::compile_step(Some(&world), &model, params)?;
        let program = program.on(Device::cuda(world.local_rank()))?;
        let plan = program.plan(&[("batch", 4)])?.to_string();
        assert!(
            plan.matches(". NCCL, ").count() == 2 && plan.contains("all in one graph"),
            "{plan}"
        );
        let mut sharded = Trainer { params, runner: program.runner() };
        assert_error_contains(sharded.train_on_rows(0..4, 0), &["World::broadcast"]);
        world.broadcast(&mut sharded.params)?;
        // Only rank 0 has a new shard size in the third step, and rank 1 has no rows in the fourth.
        for batch in [8, 8, 9, 1, 8] {
            let loss = sharded.train_on_rows(world.shard(batch), 0)?;
            let expected = single_process.train_on_rows(0..batch, 0)?;
            assert!(max_relative_error(&loss, &expected) < 1e-6, "expected {expected}, got {loss}");
        }

        let before = sharded.params.clone();
        match world.rank() {
            1 => assert_error_contains(sharded.train_on_rows(0..4, 77), &["out of range"]),
            _ => assert_error_contains(sharded.train_on_rows(0..4, 0), &["rank 1 has failed"]),
        }
        assert!(sharded.params.values()? == before.values()?);
        sharded.train_on_rows(world.shard(8), 0)?;
        world.check_equal(&sharded.params)?;

        // On rank 1, an op that runs on the host fails before the all-reduce is launched.
        let g = Graph::new();
        let inner = world.mean([g.input("x", F32, [2])], 1.0)?[0];
        let checked =
            g.custom(std::sync::Arc::new(RejectNegative), [g.input("y", F32, [2]) + inner]);
        let program =
            g.program(world.mean([checked], 1.0)?).device(Device::cuda(world.local_rank()));
        let [x, y] =
            [0.0, -(world.rank() as f32)].map(|x| Tensor::from_slice(&[x; 2], [2]).unwrap());
        let result = program.compile()?.runner().run(&Params::new(), [("x", &x), ("y", &y)]);
        assert_error_contains(result, &[["rank 1 has failed", "negative"][world.rank()]]);

        if world.rank() == 0 {
            assert_error_contains(sharded.train_on_rows(0..4, 0), &["rank 1 has left"]);
        }
        Ok(())
    });
}

/// The identity, which fails for a negative element.
#[cfg(feature = "cuda")]
#[derive(Debug)]
struct RejectNegative;

#[cfg(feature = "cuda")]
impl tensor_graph::CustomOp for RejectNegative {
    fn name(&self) -> &str {
        "require_sign"
    }

    fn result_type(&self, operands: &[tensor_graph::Type]) -> Result<tensor_graph::Type> {
        Ok(operands[0].clone())
    }

    fn run(
        &self,
        operands: &[tensor_core::TensorView<'_>],
        out: &mut tensor_core::TensorViewMut<'_>,
    ) -> Result<()> {
        let values = operands[0].to_vec::<f32>()?;
        out.as_slice_mut()?.copy_from_slice(&values);
        match values.iter().any(|&x| x < 0.0) {
            true => Err(tensor_graph::Error::Invalid("an element is negative".into())),
            false => Ok(()),
        }
    }
}

fn assert_equal_share_of_cpus(world: World) -> Result<()> {
    let cpu_count: usize = std::env::var(IN_JOB).unwrap().parse().unwrap();
    assert_eq!(tensor_ops::threads(), (cpu_count / world.size()).max(1));
    Ok(())
}

#[test]
fn single_rank_uses_all_cpus_despite_default_core_binding() {
    run_on_ranks(1, &[], assert_equal_share_of_cpus);
}

#[test]
fn unbound_ranks_divide_cpus_of_their_host() {
    run_on_ranks(3, &["--bind-to", "none"], assert_equal_share_of_cpus);
}

#[test]
fn explicit_cpu_binding_is_kept() {
    run_on_ranks(1, &["--bind-to", "hwthread"], |_world| {
        assert_eq!(tensor_ops::threads(), 1);
        Ok(())
    });
}

#[test]
fn two_ranks_with_default_binding_divide_cpus_of_their_host() {
    run_on_ranks(2, &[], assert_equal_share_of_cpus);
}
