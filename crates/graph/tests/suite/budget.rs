//! An arena budget reduces the memory of a step, and the results stay bit-identical.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tensor_core::TensorViewMut;
use tensor_graph::prelude::*;
use tensor_graph::{CustomOp, Error, Result, Type};

use crate::support::{assert_error_contains, test_tensor};

const WIDTH: usize = 8;
const CLASSES: usize = 5;

/// A classifier with its parameters and a batch.
struct Classifier {
    model: Sequential,
    params: Params,
    x: Tensor,
    y: Tensor,
}

impl Classifier {
    /// Stacks `depth` blocks on an input of `shape`. Their output must have `WIDTH` features.
    fn new(
        shape: &[usize],
        depth: usize,
        block: impl Fn(&mut Params, &str) -> Result<Sequential>,
    ) -> Result<Self> {
        let (mut params, mut model) = (Params::seeded(3), Sequential::new());
        for index in 0..depth {
            model = model.then(block(&mut params, &index.to_string())?);
        }
        let head = Linear::new(&mut params, "head", WIDTH, CLASSES)?;
        let rows = shape.iter().product::<usize>() / WIDTH;
        let y = Tensor::from_vec((0..rows).map(|row| (row % CLASSES) as i64).collect(), [rows])?;
        let model = model.map(|x| x.reshape(shape![-1, WIDTH])).then(head);
        Ok(Self { model, params, x: test_tensor(shape, 0).cast(F32)?, y })
    }

    fn compile_with_budget(&self, budget: usize) -> Result<(Program, Params)> {
        let (g, mut params) = (Graph::new(), self.params.clone());
        g.set_mode(Mode::Train);
        let logits = self.model.forward(g.input("x", F32, self.x.shape()));
        let loss = logits.cross_entropy(g.input("y", I64, self.y.shape()));
        let gradients = Gradients::of(loss, &params)?.clip_norm(1.0);
        let update = Adam::new(0.01).apply(gradients, &mut params)?;
        Ok((g.program([loss]).with(update).arena_budget(budget).compile()?, params))
    }

    fn plan_arena_bytes(&self, budget: usize) -> Result<usize> {
        Ok(self.compile_with_budget(budget)?.0.plan(&[])?.arena_bytes())
    }

    fn find_min_budget(&self) -> usize {
        match self.plan_arena_bytes(0) {
            Err(Error::Budget { least, .. }) => least,
            other => panic!("expected `Error::Budget` for a budget of 0, got {other:?}"),
        }
    }

    /// Returns the bytes of both losses, followed by those of the parameters and optimizer state.
    fn train_two_steps(&self, budget: usize) -> Result<Vec<Vec<u8>>> {
        let (program, mut params) = self.compile_with_budget(budget)?;
        let (mut runner, mut results) = (program.runner(), Vec::new());
        for _ in 0..2 {
            results.extend(runner.step(&mut params, [("x", &self.x), ("y", &self.y)])?);
        }
        results.extend(params.values().unwrap().iter().map(|(_, value)| value.clone()));
        results.iter().map(|tensor| Ok(tensor.as_bytes()?.to_vec())).collect()
    }

    /// Checks that the minimum budget is at most `max_fraction` of the unbounded arena, and that
    /// it and a larger budget give bit-identical results.
    fn assert_budgets_preserve_results(&self, max_fraction: f64) -> Result<()> {
        let (unbounded, min_budget) = (self.plan_arena_bytes(usize::MAX)?, self.find_min_budget());
        assert!(
            min_budget as f64 <= max_fraction * unbounded as f64,
            "{min_budget} of {unbounded} bytes"
        );
        let expected = self.train_two_steps(usize::MAX)?;
        for budget in [min_budget, min_budget.midpoint(unbounded)] {
            assert!(self.plan_arena_bytes(budget)? <= budget);
            assert!(
                self.train_two_steps(budget)? == expected,
                "results differ with a budget of {budget} bytes"
            );
        }
        Ok(())
    }
}

fn build_dense_block(params: &mut Params, name: &str) -> Result<Sequential> {
    Ok(Sequential::new().then(Linear::new(params, name, WIDTH, WIDTH)?).map(|x| x.tanh()))
}

#[test]
fn transformer_with_dropout_is_bit_identical_in_quarter_of_arena() -> Result<()> {
    let block = |params: &mut Params, name: &str| {
        let scoped = |scoped| format!("{name}.{scoped}");
        let attention = MultiheadAttention::new(params, &*scoped("attention"), WIDTH, 2)?;
        let attend = Sequential::new()
            .then(LayerNorm::new(params, &*scoped("first"), WIDTH)?)
            .then(attention.causal(true).batch_first(true))
            .then(Dropout::new(0.1));
        let feed_forward = Sequential::new()
            .then(LayerNorm::new(params, &*scoped("second"), WIDTH)?)
            .then(Linear::new(params, &*scoped("up"), WIDTH, 4 * WIDTH)?)
            .map(|x| x.gelu_tanh())
            .then(Dropout::new(0.3))
            .then(Linear::new(params, &*scoped("down"), 4 * WIDTH, WIDTH)?);
        Ok(Sequential::new().then(Residual::new(attend)).then(Residual::new(feed_forward)))
    };
    Classifier::new(&[8, 16, WIDTH], 8, block)?.assert_budgets_preserve_results(0.25)
}

#[test]
fn batch_norm_and_concat_are_bit_identical_under_budget() -> Result<()> {
    let block = |params: &mut Params, name: &str| {
        let same = Sliding::new().padding(1);
        Ok(Sequential::new()
            .map(|x| x.graph().concat([x.tanh(), x.sin()], 1))
            .then(Conv2d::new(params, name, 2 * WIDTH, WIDTH, 3, same)?)
            .then(BatchNorm::new(params, &*format!("{name}.norm"), WIDTH)?)
            .map(|x| x.relu()))
    };
    Classifier::new(&[8, WIDTH, 8, 8], 8, block)?.assert_budgets_preserve_results(0.5)
}

#[test]
fn lstm_is_bit_identical_under_budget() -> Result<()> {
    let block = |params: &mut Params, name: &str| {
        Ok(Sequential::new().then(Lstm::new(params, name, WIDTH, WIDTH)?))
    };
    Classifier::new(&[12, 16, WIDTH], 4, block)?.assert_budgets_preserve_results(0.75)
}

#[test]
fn long_lstm_fits_in_quarter_of_arena() -> Result<()> {
    let (g, mut params) = (Graph::new(), Params::seeded(3));
    let x = g.input("x", F32, [100, 256, 64]);
    let loss = Lstm::new(&mut params, "lstm", 64, 64)?.forward(x).square().mean(..);
    let update = Sgd::new(0.1).minimize(loss, &mut params)?;
    let plan =
        |budget| g.program([loss]).with(update.clone()).arena_budget(budget).compile()?.plan(&[]);
    let quarter = plan(usize::MAX)?.arena_bytes() / 4;
    assert!(plan(quarter)?.arena_bytes() <= quarter);
    Ok(())
}

#[test]
fn tied_weights_do_not_raise_min_budget() -> Result<()> {
    let find_min_budget = |weights: usize, rows: usize| {
        let (g, mut params) = (Graph::new(), Params::seeded(3));
        let layers = (0..weights).map(|i| Linear::new(&mut params, &*i.to_string(), 512, 512));
        let layers = layers.collect::<Result<Vec<_>>>()?;
        let x = g.input("x", F32, [rows, 512]);
        let y = layers.iter().cycle().take(24).fold(x, |x, layer| layer.forward(x).tanh());
        let update = Sgd::new(0.1).minimize(y.square().mean(..), &mut params)?;
        match g.program([]).with(update).arena_budget(0).compile()?.plan(&[]) {
            Err(Error::Budget { least, .. }) => Result::<_>::Ok(least),
            other => panic!("expected `Error::Budget` for a budget of 0, got {other:?}"),
        }
    };
    for rows in [4096, 128] {
        let (shared, separate) = (find_min_budget(1, rows)?, find_min_budget(24, rows)?);
        assert!(
            shared <= separate + separate / 8,
            "tied weights need {shared} bytes, separate ones {separate}"
        );
    }
    Ok(())
}

#[test]
fn scan_checkpointing_uses_sqrt_n_memory() -> Result<()> {
    let g = Graph::new();
    let (rate, forces) = (g.input("rate", F64, [2]), g.input("pushes", F64, shape!["steps"]));
    let step = |s: &[_], force: &[_]| ([Expr::sin(rate * s[0] + force[0])], []);
    let gradient = g.scan([rate]).over([forces]).run(step)?.0[0].sum(..).grad(rate)?;
    let compile_with_budget = |budget| g.program([gradient]).arena_budget(budget).compile();
    let million = [("steps", 1_000_000)];
    assert!(compile_with_budget(usize::MAX)?.plan(&million)?.arena_bytes() >= 16_000_000);
    assert!(compile_with_budget(64_000)?.plan(&million)?.arena_bytes() <= 64_000);

    // The trip count is prime, so no checkpoint interval divides it.
    let forces = test_tensor(&[1009], 0);
    let inputs = [("rate", &test_tensor(&[2], 1)), ("pushes", &forces)];
    let run = |budget| compile_with_budget(budget)?.runner().run(&Params::new(), inputs);
    assert_eq!(run(4000)?, run(usize::MAX)?);
    Ok(())
}

#[test]
fn layer_checkpointing_uses_sqrt_depth_memory() -> Result<()> {
    let classifier = Classifier::new(&[8, 128, WIDTH], 64, build_dense_block)?;
    let activation = 1024 * WIDTH * 4;
    assert!(classifier.plan_arena_bytes(usize::MAX)? >= 64 * activation);
    assert!(
        classifier.find_min_budget() <= (2 * 8 + 3) * activation,
        "{}",
        classifier.find_min_budget() / activation
    );
    Ok(())
}

#[test]
fn larger_budget_recomputes_less() -> Result<()> {
    let classifier = Classifier::new(&[256, WIDTH], 16, build_dense_block)?;
    let (unbounded, min_budget) =
        (classifier.plan_arena_bytes(usize::MAX)?, classifier.find_min_budget());
    let length = |budget| {
        Ok(classifier.compile_with_budget(budget)?.0.plan(&[])?.to_string().lines().count())
    };
    let budgets = [min_budget, min_budget.midpoint(unbounded), unbounded, usize::MAX];
    let lengths = budgets.into_iter().map(length).collect::<Result<Vec<_>>>()?;
    assert!(lengths[0] > lengths[1] && lengths[1] > lengths[2], "{lengths:?}");
    assert_eq!(lengths[2], lengths[3]);
    Ok(())
}

/// An identity op that counts its invocations.
#[derive(Debug, Default)]
struct CountingIdentity(AtomicUsize);

impl CustomOp for CountingIdentity {
    fn name(&self) -> &str {
        "counted"
    }

    fn result_type(&self, operands: &[Type]) -> Result<Type> {
        Ok(operands[0].clone())
    }

    fn run(&self, operands: &[TensorView<'_>], out: &mut TensorViewMut<'_>) -> Result<()> {
        self.0.fetch_add(1, Ordering::Relaxed);
        Ok(out.assign(operands[0].view())?)
    }

    fn gradient<'g>(
        &self,
        _: &[Expr<'g>],
        _: Expr<'g>,
        dy: Expr<'g>,
        _: usize,
    ) -> Result<Expr<'g>> {
        Ok(dy)
    }
}

#[test]
fn custom_op_is_never_recomputed() -> Result<()> {
    let op = Arc::new(CountingIdentity::default());
    let classifier = Classifier::new(&[256, WIDTH], 8, |params, name| {
        let op = op.clone();
        Ok(build_dense_block(params, name)?.map(move |x| x.graph().custom(op.clone(), [x.exp()])))
    })?;
    assert!(classifier.find_min_budget() < classifier.plan_arena_bytes(usize::MAX)?);
    classifier.train_two_steps(classifier.find_min_budget())?;
    assert_eq!(op.0.load(Ordering::Relaxed), 2 * 8);
    Ok(())
}

#[test]
fn custom_op_runs_once_per_iteration_of_batched_scan() -> Result<()> {
    let (g, op) = (Graph::new(), Arc::new(CountingIdentity::default()));
    let (last, _) = g
        .scan([g.input("x", F64, [100, 12]), g.scalar(F64, 0.0)])
        .length(20)
        .run(|s, _| ([(s[0] + s[1]).sin(), g.custom(op.clone(), [s[1] + 0.1])], []))?;
    g.program(last)
        .compile()?
        .runner()
        .run(&Params::new(), [("x", &test_tensor(&[100, 12], 0))])?;
    assert_eq!(op.0.load(Ordering::Relaxed), 20);
    Ok(())
}

#[test]
fn scan_gradient_does_not_rerun_custom_op() -> Result<()> {
    let (g, op) = (Graph::new(), Arc::new(CountingIdentity::default()));
    let x = g.input("x", F64, [2]);
    let (last, _) =
        g.scan([x]).length(100).run(|s, _| ([g.custom(op.clone(), [s[0]]).sin()], []))?;
    let gradient = last[0].sum(..).grad(x)?;
    let compile_with_budget = |budget| g.program([gradient]).arena_budget(budget).compile();
    let Err(Error::Budget { least, .. }) = compile_with_budget(0)?.plan(&[]) else {
        panic!("expected `Error::Budget` for a budget of 0")
    };
    compile_with_budget(least)?.runner().run(&Params::new(), [("x", &test_tensor(&[2], 0))])?;
    assert_eq!(op.0.load(Ordering::Relaxed), 100);
    Ok(())
}

#[test]
fn over_budget_or_failed_step_leaves_params_unchanged() -> Result<()> {
    let classifier = Classifier::new(&[256, WIDTH], 8, build_dense_block)?;
    let (min_budget, invalid_labels) =
        (classifier.find_min_budget(), Tensor::full(I64, [256], 99)?);
    for (budget, y, fragment) in [
        (min_budget - 1, &classifier.y, min_budget.to_string()),
        (min_budget, &invalid_labels, "99".into()),
    ] {
        let (program, mut params) = classifier.compile_with_budget(budget)?;
        let before = params.clone();
        assert_error_contains(
            program.runner().step(&mut params, [("x", &classifier.x), ("y", y)]),
            &[&fragment],
        );
        assert!(params.values().unwrap() == before.values().unwrap() && params.steps() == 0);
    }
    Ok(())
}

#[test]
fn interpreter_rejects_arena_budget() {
    let g = Graph::new();
    let program = g.program([g.input("x", F32, [2])]).arena_budget(1 << 30);
    assert_error_contains(program.stop_at_non_finite().compile(), &["budget"]);
}

#[test]
fn memory_report_separates_parameters_from_optimizer_state() -> Result<()> {
    let mut params = Params::new();
    let layer = Linear::new(&mut params, "layer", 30, 20)?;
    let g = Graph::new();
    let loss = layer.forward(g.input("x", F32, shape!["batch", 30])).square().mean(..);
    let update = RmsProp::new(0.1).minimize(loss, &mut params)?;
    let plan = g.program([loss]).with(update).compile()?.plan(&[("batch", 1000)])?;
    let (memory, weights) = (plan.memory(&params), (30 * 20 + 20) * 4);
    assert_eq!([memory.parameters, memory.state], [weights, weights]);
    assert!(memory.arena >= 1000 * 20 * 4 && memory.other >= 1000 * 30 * 4, "{memory}");
    Ok(())
}
