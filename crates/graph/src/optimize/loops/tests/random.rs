//! Randomly generated loops, including nested ones, with their first and second derivatives.
//!
//! Set `LOOP_SEEDS=1000..5000` to override the default seed range.

use std::cell::RefCell;

use tensor_core::Rng;

use super::finite_differences::check_gradients;
use super::{SIGNED_ZEROS_PREFIX, check_matches_reference_with_bucket};
use crate::Result;
use crate::prelude::*;

/// `[actual rows, rows of the shape bucket, width]`. The cases are empty, tiny, small enough for
/// matmuls to move out of loops, and large enough for sums to be split.
const SIZES: [[usize; 3]; 7] =
    [[0, 0, 9], [2, 2, 0], [1, 1, 3], [1, 1, 9], [3, 3, 9], [3, 3, 9], [2, 1 << 14, 9]];

struct ProgramGenerator<'g> {
    graph: &'g Graph,
    rng: Rng,
    /// The shape of every value.
    shape: [Dim; 2],
    /// The float inputs, with respect to which derivatives are taken.
    inputs: Vec<(String, Expr<'g>)>,
    /// Further values to compare with the reference.
    outputs: Vec<Expr<'g>>,
    /// Whether the inputs are mostly zeros, and all ops must preserve the sign of zero.
    tests_signed_zeros: bool,
}

impl<'g> ProgramGenerator<'g> {
    /// Picks a value with a bias towards recent ones, which creates dependency chains.
    fn pick_value(&mut self, values: &[Expr<'g>]) -> Expr<'g> {
        values[self.rng.below(values.len()).max(self.rng.below(values.len()))]
    }

    fn add_input(&mut self, name: &str, shape: impl Into<Dims>) -> Expr<'g> {
        let name =
            format!("{}{name}", if self.tests_signed_zeros { SIGNED_ZEROS_PREFIX } else { "" });
        let x = self.graph.input(&name, F64, shape);
        let is_new = self.inputs.iter().all(|(existing, _)| *existing != name);
        self.inputs.extend(is_new.then_some((name, x)));
        x
    }

    fn random_weights(&mut self) -> Expr<'g> {
        let name = ["u", "w"][self.rng.below(2)];
        let weights = self.add_input(name, [self.shape[1]; 2]);
        0.3 * if self.rng.below(2) == 0 { weights } else { weights.t() }
    }

    fn random_value(
        &mut self,
        values: &[Expr<'g>],
        indices: Expr<'g>,
        depth: usize,
    ) -> Result<Expr<'g>> {
        let (a, b, width) = (self.pick_value(values), self.pick_value(values), self.shape[1]);
        Ok(match self.rng.below(15) {
            0..10 if self.tests_signed_zeros => self.random_exact_value(a, b),
            0 => a * b,
            1 => 0.5 * (a - b),
            2 => a.tanh(),
            3 => (a + b).sin(),
            4 | 5 => a.matmul(self.random_weights()),
            6 => (a.matmul(self.random_weights()) + self.add_input("bias", [width])).sigmoid(),
            7 => a * self.add_input("table", [40.into(), width]).take(0, indices),
            8 => a.softmax(1),
            9 => a * self.graph.arange(F64, width).cos(),
            10 if depth < 2 => self.random_cond(values, indices, depth + 1)?,
            11 if depth < 2 => self.random_while_loop(values, indices, depth + 1)?,
            _ if depth < 2 => self.random_scan(values, depth + 1)?,
            _ if self.tests_signed_zeros => self.random_exact_value(a, b),
            _ => a - b.mean(keep(1)),
        })
    }

    /// Applies an op that maps small integers to small integers, and defines the sign of zero.
    fn random_exact_value(&mut self, a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
        let zero = [0.0, -0.0][self.rng.below(2)];
        match self.rng.below(8) {
            0 => a * self.bound_value(b),
            1 => self.bound_value(a - b),
            2 => a + zero,
            3 => a * zero,
            4 => a.full_like(zero),
            5 => {
                let column = self.bound_value(a).pad(1, 0, 1, Padding::Constant(0.0));
                column.narrow(1, 0, 1) * self.add_input("bias", [self.shape[1]])
            }
            6 => a * self.bound_value(b.sum(keep(1))),
            _ => -a,
        }
    }

    fn bound_value(&self, x: Expr<'g>) -> Expr<'g> {
        if self.tests_signed_zeros { x.clamp(-1.0, 1.0) } else { x.tanh() }
    }

    /// Combines the final carries and the stacked results of a loop, so that most are read.
    fn combine_results(&mut self, last: &[Expr<'g>], stacked: &[Expr<'g>]) -> Expr<'g> {
        let mut terms = Vec::new();
        for &x in last {
            let has_weights = !self.tests_signed_zeros && self.rng.below(2) == 0;
            terms.push(if has_weights { x.matmul(self.random_weights()) } else { x });
        }
        terms.extend(stacked.iter().map(|&rows| match self.rng.below(2) {
            _ if self.tests_signed_zeros => rows.clamp(-1.0, 1.0).prod(0),
            0 => rows.sin().sum(0),
            _ => rows.sum(0),
        }));
        self.rng.shuffle(&mut terms);
        terms.truncate(1 + self.rng.below(4));
        let combine = |a, b| if self.tests_signed_zeros { a * b } else { a + 0.3 * b };
        let total = terms.into_iter().reduce(combine).expect("a loop has at least one result");
        self.bound_value(total)
    }

    fn random_sequence(&mut self, length: Dim, values: &[Expr<'g>]) -> Expr<'g> {
        let [rows, width] = self.shape;
        let x = self.add_input(&format!("x{length}"), shape![length, rows, width]);
        match self.rng.below(4) {
            0 if !self.tests_signed_zeros => x.matmul(self.random_weights()),
            1 => x * self.pick_value(values),
            2 => self.pick_value(values).broadcast_to(shape![length, rows, width]),
            _ => x,
        }
    }

    /// Returns the next carries and two per-iteration results.
    fn random_loop_body(
        &mut self,
        mut values: Vec<Expr<'g>>,
        carries: &[Expr<'g>],
        indices: Expr<'g>,
        depth: usize,
    ) -> Result<(Vec<Expr<'g>>, [Expr<'g>; 2])> {
        // The values before the carries do not depend on them, so they can leave the loop.
        for _ in 0..self.rng.below(3) {
            values.push(self.random_value(&values, indices, depth)?);
        }
        let independent = values[values.len() - 1];
        values.extend(carries.iter().skip(self.rng.below(2)));
        for _ in 0..self.rng.below(4) {
            values.push(self.random_value(&values, indices, depth)?);
        }
        let next = carries.iter().map(|&carry| match self.rng.below(7) {
            0 => carry,
            1 if !self.tests_signed_zeros => carry + 0.2 * self.pick_value(&values),
            1 | 2 => carry + self.pick_value(&values),
            3 | 4 => self.bound_value(carry + independent),
            _ => self.pick_value(&values),
        });
        Ok((next.collect(), [(); 2].map(|()| self.pick_value(&values))))
    }

    /// Builds a conditional whose untaken branch would fail if it were executed.
    fn random_cond(
        &mut self,
        values: &[Expr<'g>],
        indices: Expr<'g>,
        depth: usize,
    ) -> Result<Expr<'g>> {
        let is_first = get_first_index(indices).less(1);
        let (g, generator) = (self.graph, RefCell::new(self));
        let side = |is_taken: Expr<'g>| -> Result<_> {
            let indices = is_taken.select(indices, 1000);
            Ok(generator.borrow_mut().random_loop_body(values.to_vec(), &[], indices, depth)?.1)
        };
        let results = g.cond(is_first, || side(is_first), || side(!is_first))?;
        Ok(generator.into_inner().combine_results(&results, &[]))
    }

    /// Builds a while loop of 0, 3 or 6 iterations. Any further iteration would fail.
    fn random_while_loop(
        &mut self,
        values: &[Expr<'g>],
        indices: Expr<'g>,
        depth: usize,
    ) -> Result<Expr<'g>> {
        let (g, steps) = (self.graph, get_first_index(indices) * 3);
        let first = [g.scalar(I64, 0), self.pick_value(values), self.pick_value(values)];
        let should_continue = |carries: &[Expr<'g>]| carries[0].less(steps);
        let last =
            g.while_loop(first).at_most(6 + self.rng.below(3)).run(should_continue, |carries| {
                let indices = should_continue(carries).select(indices, 1000);
                let (next, _) =
                    self.random_loop_body(values.to_vec(), &carries[1..], indices, depth)?;
                Ok([carries[0] + 1, next[0], next[1]])
            })?;
        Ok(self.combine_results(&last[1..], &[]))
    }

    /// Builds a scan that captures `values`, and returns a value derived from it.
    fn random_scan(&mut self, values: &[Expr<'g>], depth: usize) -> Result<Expr<'g>> {
        let lengths =
            [Dim::from("n"), 5.into(), 1.into(), 3.into(), "n".into(), 8.into(), 0.into()];
        let is_short = depth > 0 && self.rng.below(4) > 0;
        let (g, length) = (self.graph, lengths[self.rng.below(if is_short { 4 } else { 7 })]);
        let indices = g.input(&format!("i{length}"), I64, shape![length, self.shape[0]]);
        let mut sequence = self.random_sequence(length, values);
        let (mut last, mut stacked) = (Vec::new(), Vec::new());
        // An optional second loop iterates over the results of the first.
        for _ in 0..=self.rng.below(3) / 2 {
            let first: Vec<_> = (0..self.rng.below(4)).map(|_| self.pick_value(values)).collect();
            let scan = g.scan(first).over([sequence, indices]).reverse(self.rng.below(3) == 0);
            let (carries, results) = scan.try_run(|carries, rows| {
                self.random_loop_body([values, &rows[..1]].concat(), carries, rows[1], depth)
            })?;
            sequence = results[0];
            last.extend(carries);
            stacked.extend(results);
        }
        if depth == 0 {
            self.outputs.extend(last.iter().chain(&stacked).filter(|_| self.tests_signed_zeros));
        }
        Ok(self.combine_results(&last, &stacked))
    }
}

/// Returns the first of `indices`, or 1 if there is none.
fn get_first_index(indices: Expr<'_>) -> Expr<'_> {
    indices.graph().concat([indices, indices.graph().ones(I64, [1])], 0).index(0, 0)
}

fn check_seed(seed: u64, tests_signed_zeros: bool) -> Result<()> {
    let (g, [rows, bucket_rows, width]) = (&Graph::new(), SIZES[seed as usize % SIZES.len()]);
    let (shape, mut rng) = ([Dim::from("m"), width.into()], Rng::seeded(seed));
    let steps = ("n", [0, 1, 4, 5, 7, 9][rng.below(6)]);
    let dim_values = &[steps, ("m", rows)];
    let (inputs, outputs) = Default::default();
    let mut generator =
        ProgramGenerator { graph: g, rng, shape, inputs, outputs, tests_signed_zeros };
    let start = [generator.add_input("a", shape), generator.add_input("b", shape)];
    let indices = g.input("i", I64, [shape[0]]) + 1;
    let result = match seed % 5 {
        0 => generator.random_while_loop(&start, indices.minimum(2), 0)?,
        _ => generator.random_scan(&start, 0)?,
    };
    let ProgramGenerator { inputs, mut outputs, .. } = generator;
    outputs.push(result);
    if tests_signed_zeros {
        // The reciprocal makes the sign of a zero visible.
        outputs.iter_mut().for_each(|x| *x = x.recip().clamp(-2.0, 2.0));
    } else {
        let variables: Vec<_> = inputs.iter().map(|&(_, x)| x).collect();
        let mut loss = result.square().sum(..);
        for _ in 0..seed % 3 {
            let gradients = loss.grads_or_zeros(&variables)?;
            check_gradients(loss, &inputs, &gradients, dim_values)?;
            loss = gradients.iter().fold(loss, |sum, x| sum + x.sin().sum(..));
            outputs.extend(gradients);
        }
    }
    check_matches_reference_with_bucket(&outputs, dim_values, &[steps, ("m", bucket_rows)])
}

fn assert_seeds_pass(default_seeds: &str, tests_signed_zeros: bool) {
    let seed_range = std::env::var("LOOP_SEEDS").unwrap_or(default_seeds.into());
    let (first, end) = seed_range.split_once("..").unwrap();
    let is_failure = |&seed: &u64| {
        let result = std::panic::catch_unwind(|| check_seed(seed, tests_signed_zeros));
        !result.is_ok_and(|x| x.inspect_err(|error| eprintln!("seed {seed}: {error}")).is_ok())
    };
    let failed: Vec<_> =
        (first.parse().unwrap()..end.parse().unwrap()).filter(is_failure).collect();
    assert!(failed.is_empty(), "failed seeds: {failed:?}");
}

#[test]
fn random_loops_and_derivatives_match_reference() {
    assert_seeds_pass("160..200", false);
}

#[test]
fn random_loops_preserve_signed_zeros() {
    assert_seeds_pass("0..60", true);
}
