//! Compares randomly nested loops, conditionals and `vmap`s with a reference that Rust's `for`,
//! `while` and `if` unroll in an eager graph.

use tensor_graph::Result;
use tensor_graph::prelude::*;

use super::run_interpreted_and_compiled;
use crate::support::{assert_each_seed_passes, max_relative_error, test_tensor};

/// A function of a vector `x` of 3 elements, which also reads a 3 by 3 matrix `w`.
#[derive(Debug)]
enum ControlTree {
    Leaf(usize),
    Sequence(Box<ControlTree>, Box<ControlTree>),
    Scan { reverse: bool, body: Box<ControlTree> },
    While(Box<ControlTree>),
    Cond(Box<ControlTree>, Box<ControlTree>),
    Vmap { axis: isize, block: usize, body: Box<ControlTree> },
}

/// A linear congruential generator, so that a seed always produces the same tree.
struct Lcg(u64);

impl Lcg {
    fn next_below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % limit
    }

    fn generate_tree(&mut self, depth: usize) -> Box<ControlTree> {
        let Some(depth) = depth.checked_sub(1) else {
            return ControlTree::Leaf(self.next_below(4)).into();
        };
        Box::new(match self.next_below(6) {
            0 => ControlTree::Sequence(self.generate_tree(depth), self.generate_tree(depth)),
            1 => ControlTree::Scan {
                reverse: self.next_below(2) == 0,
                body: self.generate_tree(depth),
            },
            2 => ControlTree::While(self.generate_tree(depth)),
            3 => ControlTree::Cond(self.generate_tree(depth), self.generate_tree(depth)),
            _ => {
                let (axis, block) = (self.next_below(2) as isize, 2 + self.next_below(3));
                ControlTree::Vmap { axis, block, body: self.generate_tree(depth) }
            }
        })
    }
}

#[derive(Clone, Copy)]
struct TreeBuilder<'g> {
    w: Expr<'g>,
    should_unroll: bool,
}

impl<'g> TreeBuilder<'g> {
    fn build_tree(self, tree: &ControlTree, x: Expr<'g>) -> Result<Expr<'g>> {
        let w = self.w;
        match tree {
            ControlTree::Leaf(0) => Ok((w.matmul(x) + 0.1).tanh()),
            ControlTree::Leaf(1) => Ok((x.matmul(w) * x.flip(0) + x).sin()),
            ControlTree::Leaf(2) => Ok(w.take(0, x.argmax(0)) * x.cos()),
            ControlTree::Leaf(_) => Ok(w.sum(0).sin()),
            ControlTree::Sequence(first, second) => {
                self.build_tree(second, self.build_tree(first, x)? + 0.5 * x)
            }
            ControlTree::Scan { reverse, body } => self.build_scan(*reverse, body, x),
            ControlTree::While(body) => self.build_while_loop(body, x),
            ControlTree::Cond(on_true, on_false) => self.build_cond(on_true, on_false, x),
            ControlTree::Vmap { axis, block, body } => self.build_vmap(*axis, *block, body, x),
        }
    }

    fn build_scan(self, reverse: bool, body: &ControlTree, mut x: Expr<'g>) -> Result<Expr<'g>> {
        let (g, rows) = (x.graph(), self.w.slice(0, 1..) * x);
        let step =
            |x: Expr<'g>, row: Expr<'g>| Ok(([self.build_tree(body, x + row)?], [x.dot(row)]));
        if !self.should_unroll {
            let (last, all) =
                g.scan([x]).over([rows]).reverse(reverse).try_run(|x, row| step(x[0], row[0]))?;
            return Ok(last[0] + all[0].index(0, 0) * all[0].index(0, 1).cos());
        }
        let mut all = [x; 2];
        for row in if reverse { [1, 0] } else { [0, 1] } {
            ([x], [all[row]]) = step(x, rows.index(0, row))?;
        }
        Ok(x + all[0] * all[1].cos())
    }

    /// Runs at most 2 iterations. A third would take the square root of a negative number.
    fn build_while_loop(self, body: &ControlTree, x: Expr<'g>) -> Result<Expr<'g>> {
        let mut state = [x, 0.5 + 1.4 * (5.0 * x.sum(0)).sin()];
        let condition = |state: &[Expr<'g>]| state[1].greater(0.0);
        let step = |state: &[Expr<'g>]| {
            Ok([self.build_tree(body, state[0])? * state[1].sqrt(), state[1] - 1.0])
        };
        if !self.should_unroll {
            return Ok(x.graph().while_loop(state).at_most(3).run(condition, step)?[0]);
        }
        while condition(&state).value()?.item()? {
            state = step(&state)?;
        }
        Ok(state[0])
    }

    /// Each branch evaluates to NaN for the inputs that select the other.
    fn build_cond(
        self,
        on_true: &ControlTree,
        on_false: &ControlTree,
        x: Expr<'g>,
    ) -> Result<Expr<'g>> {
        let side = (7.0 * x.index(0, 1) + 0.3).sin();
        let on_true = || Ok([self.build_tree(on_true, x)? * side.sqrt()]);
        let on_false = || Ok([self.build_tree(on_false, x)? - (-side).sqrt()]);
        Ok(match self.should_unroll {
            false => x.graph().cond(side.greater(0.0), on_true, on_false)?[0],
            true if side.greater(0.0).value()?.item()? => on_true()?[0],
            true => on_false()?[0],
        })
    }

    fn build_vmap(
        self,
        axis: isize,
        block: usize,
        body: &ControlTree,
        x: Expr<'g>,
    ) -> Result<Expr<'g>> {
        let (g, batch) = (x.graph(), self.w + x);
        let results = if self.should_unroll {
            let items = (0..3).map(|item| self.build_tree(body, batch.index(axis, item)));
            g.stack(items.collect::<Result<Vec<_>>>()?, axis)
        } else {
            let vmap = g.vmap([batch]).axes([axis]).result_axes([axis]).block(block);
            vmap.run(|item| Ok([self.build_tree(body, item[0])?]))?[0]
        };
        Ok((results * self.w).sum(0))
    }

    /// Returns the value, first derivatives in both modes, and second ones in all four combinations.
    fn build_value_and_derivatives(self, tree: &ControlTree, x: Expr<'g>) -> Result<Vec<Expr<'g>>> {
        let (g, xs) = (x.graph(), [x, self.w]);
        let tangents = [g.constant(&test_tensor(&[3], 5)), g.constant(&test_tensor(&[3, 3], 6))];
        let y = self.build_tree(tree, x)?;
        let (reverse, forward) = (y.sin().sum(..).grads_or_zeros(xs)?, g.jvp([y], xs, tangents)?);
        let mut outputs = [&[y], &reverse[..], &forward].concat();
        for first in [reverse[0] + reverse[1], forward[0]] {
            outputs.extend(first.sin().sum(..).grads_or_zeros(xs)?);
            outputs.extend(g.jvp([first], xs, tangents)?);
        }
        Ok(outputs)
    }
}

#[test]
fn nested_control_flow_matches_unrolled_reference_up_to_second_order() {
    assert_each_seed_passes(40, |seed| {
        let tree = Lcg(seed as u64 * 7919 + 1).generate_tree(if seed % 4 == 0 { 3 } else { 2 });
        let (x, w) = (test_tensor(&[3], seed), test_tensor(&[3, 3], seed + 1));
        let run_eagerly = |should_unroll| -> Result<Vec<Tensor>> {
            let g = Graph::eager(&Params::new());
            let [x, w] = [&x, &w].map(|value| g.constant(value).variable());
            TreeBuilder { w, should_unroll }
                .build_value_and_derivatives(&tree, x)?
                .into_iter()
                .map(Expr::value)
                .collect()
        };
        let g = Graph::new();
        let builder = TreeBuilder { w: g.input("w", F64, [3, 3]), should_unroll: false };
        let mut all = run_interpreted_and_compiled(
            &builder.build_value_and_derivatives(&tree, g.input("x", F64, [3]))?,
            &[("x", &x), ("w", &w)],
        );
        all.extend((seed % 4 == 1).then(|| run_eagerly(false)));

        let expected = run_eagerly(true)?;
        assert!(expected.iter().all(|x| x.iter::<f64>().unwrap().all(f64::is_finite)), "{seed}");
        for (mode, actual) in all.into_iter().enumerate() {
            for (index, (actual, expected)) in actual?.iter().zip(&expected).enumerate() {
                let is_near = max_relative_error(actual, expected) < 1e-9;
                assert!(
                    is_near,
                    "seed {seed}, mode {mode}, output {index}: expected {expected}, got {actual} in {tree:?}"
                );
            }
        }
        Ok(())
    });
}
