//! Random graphs. Their values are small integers, so that rounding cannot change a comparison.

use tensor_core::DType::{self, Bool, F32, F64, I32, I64};

use super::TestCase;
use crate::ir::LoopKind;
use crate::{Expr, Graph, Padding, Result, ScatterMode, keep};

const SHAPE: [usize; 2] = [2, 3];

impl<'g> TestCase<'g> {
    pub(super) fn add_random_input(&mut self, dtype: DType, shape: &[usize]) -> Expr<'g> {
        let samples = (0..shape.iter().product()).map(|_: usize| self.rng.below(5) as f64 - 2.0);
        let values: Vec<_> = samples.collect();
        self.add_input(dtype, shape, &values)
    }

    fn choose_random<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.rng.below(items.len())]
    }

    /// Adds `count` values of the shape [`SHAPE`], with loops nested up to `depth`.
    fn add_random_ops(
        &mut self,
        pool: &mut Vec<Expr<'g>>,
        count: usize,
        depth: usize,
    ) -> Result<()> {
        for _ in 0..count {
            let (g, a, b, axis) =
                (self.graph, self.choose_random(pool), self.choose_random(pool), self.rng.below(2));
            let (dtype, len) = (a.dtype()?, SHAPE[axis]);
            let indices = match self.rng.below(3) {
                0 => (g.arange(I64, 6).reshape(SHAPE) / 2).modulo(len),
                _ => b.cast(I64).modulo(len),
            };
            let axis_indices = indices.index(1 - axis, 0);
            let value = match self.rng.below(if depth > 0 { 20 } else { 15 }) {
                0 => a + b,
                1 => a * b - b,
                2 => -a - a * b,
                3 => a.less(b).select(a.abs(), b.maximum(a.sign())),
                4 => a.cast(self.choose_random(&[F32, F64, I32, I64, Bool])).cast(dtype),
                5 => a.t().reshape(SHAPE).flip(axis),
                6 => a.matmul(b.t()).matmul(a),
                7 => (a.sum(keep(axis)) + b.prod(keep(1 - axis))).cast(dtype) + b.min(..),
                8 => a.cumsum(axis).cast(dtype) + b.argmax(axis).unsqueeze(axis).cast(dtype),
                9 => g.concat([a.slice(axis, 1..), b.narrow(axis, 0, 1)], axis),
                10 => a.slice_step(1, .., 2).pad(1, 1, 0, Padding::Constant(0.0)),
                11 => a.take(axis, axis_indices),
                12 => a.gather(axis, indices),
                13 => b.scatter(
                    axis,
                    indices,
                    a,
                    self.choose_random(&[ScatterMode::Add, ScatterMode::Replace]),
                ),
                14 => a.apply_op_with_shape(
                    crate::ir::Op::IndexAdd { axis },
                    &[axis_indices],
                    SHAPE.into(),
                )?,
                _ => {
                    self.build_reduced_loop(pool, depth - 1)?.into_iter().fold(b, |sum, x| sum + x)
                }
            };
            pool.push(value % 7);
        }
        Ok(())
    }

    /// Builds a loop of a random kind over `pool`, and reduces its outputs to [`SHAPE`].
    fn build_reduced_loop(&mut self, pool: &[Expr<'g>], depth: usize) -> Result<Vec<Expr<'g>>> {
        let mut outputs = self.build_random_loop(pool, depth)?;
        outputs.retain(|x| {
            x.dtype().ok() == pool[0].dtype().ok() && x.rank().is_ok_and(|rank| rank > 1)
        });
        outputs.truncate(3);
        let weighted = outputs[2].cumsum(0).sum(0).cast(outputs[2].dtype()?);
        Ok(vec![outputs[0], outputs[1], weighted])
    }

    fn build_random_loop(&mut self, pool: &[Expr<'g>], depth: usize) -> Result<Vec<Expr<'g>>> {
        let (g, trip_count) = (self.graph, self.rng.below(5));
        let kind = self.choose_random(&[LoopKind::Scan, LoopKind::While, LoopKind::Counted]);
        let rows = match self.rng.below(3) {
            0 => self.add_random_input(pool[0].dtype()?, &[trip_count, 2, 3]),
            1 => self.choose_random(pool).broadcast_to([trip_count, 2, 3]),
            _ => g.stack([(); 4].map(|()| self.choose_random(pool)), 0).narrow(0, 0, trip_count),
        };
        let count = self.choose_random(pool).index(0, 0).index(0, 0).cast(I64);
        let remaining = count.minimum(trip_count);
        let scan = g
            .scan([
                remaining.greater(0),
                remaining,
                self.choose_random(pool),
                self.choose_random(pool),
            ])
            .over([rows]);
        let reverse = kind != LoopKind::While && self.rng.below(2) == 0;
        let (last, _) = scan.reverse(reverse).run(|state, row| {
            let mut pool = vec![self.choose_random(pool), state[2], state[3], row[0]];
            self.add_random_ops(&mut pool, 3, depth).unwrap();
            // Carries may be swapped, unchanged, or loop-invariant.
            let next = [self.choose_random(&pool), self.choose_random(&pool[1..3])];
            ([state[1].greater(1), state[1] - 1, next[0], next[1]], [pool[6] + pool[5]])
        })?;
        Ok(self.with_loop_kind(last[0], kind, (kind == LoopKind::Counted).then_some(count)))
    }
}

#[test]
fn random_graphs_with_nested_loops_match_interpreter() -> Result<()> {
    for seed in 0..75 {
        let g = &Graph::new();
        let mut case = TestCase::new(g, seed);
        let dtype = case.choose_random(&[F64, F32, I64, I32]);
        let mut pool =
            vec![case.add_random_input(dtype, &SHAPE), case.add_random_input(dtype, &SHAPE)];
        case.add_random_ops(&mut pool, 4, seed as usize % 3)?;
        // Stacked rows are written directly to one output, read from it, and copied to another.
        let outputs = case.build_random_loop(&pool, 0)?;
        pool.extend([outputs[4], outputs[4].sum(0)].iter().chain(&outputs));
        case.check_against_interpreter(&pool)?;
    }
    Ok(())
}

#[test]
fn nested_scan_gradients_match_interpreter() -> Result<()> {
    let g = &Graph::new();
    let mut case = TestCase::new(g, 0);
    let (w, xs) = (case.add_random_input(F64, &[3, 3]), case.add_random_input(F64, &[90, 4, 3]));
    let (last, _) = g.scan([w.index(0, 0)]).over([xs]).run(|state, rows| {
        let inner = g.scan(state).over(rows).reverse(true);
        (inner.run(|s, x| ([(0.1 * w.matmul(s[0]) + x[0]).sin().softmax(0)], [])).unwrap().0, [])
    })?;
    let loss = last[0].square().sum(..);
    case.check_against_interpreter(&[loss, loss.grad(w)?, loss.grad(xs)?])
}
