//! Writes the passes of a thread group over its rows. A pass that fits in registers has no loop, so the
//! builder's CSE keeps its values for the later passes.

use tensor_ops::kernel::{Region, StepKind};

use super::count_preceding_passes;
use super::stages::Partition;
use super::tile::{DeclaredGrid, Evaluator, Tile};
use super::tiling::Tiling;
use crate::backend::gpu::ir::{Builder, Value, Variable, combine, get_identity};
use crate::backend::gpu::kernels::group::{Group, combine_pairwise};
use crate::backend::gpu::kernels::{Grid, KernelRequest};
use crate::ir::ReduceOp;

pub(super) fn write_stage(
    builder: &Builder,
    request: KernelRequest<'_>,
    region: &Region,
    tiling: &Tiling,
    partition: Partition,
) -> Grid {
    let (row_count, tile_count) = (tiling.outer.count_tiles(), tiling.inner.count_tiles());
    let (group_count, splits) = match partition {
        Partition::RowGroups(count) => (count, 1),
        _ => (row_count, partition.count_parts()),
    };
    let step = tiling.group.lanes * tiling.unroll * splits;
    let has_tail = !builder.options.has_static_sizes || !tile_count.is_multiple_of(step);
    let writer = PassWriter {
        evaluator: Evaluator::new(
            builder,
            request,
            region,
            &[&tiling.outer.widths[..], &tiling.inner.widths].concat(),
        ),
        group: Group::new(builder, tiling.group, group_count, splits),
        tiling,
        outer_grid: DeclaredGrid::new(builder, &tiling.outer),
        inner_grid: DeclaredGrid::new(builder, &tiling.inner),
        loop_bounds: (tile_count > step || splits > 1)
            .then(|| [tile_count, step].map(|len| builder.size(len))),
        tail: has_tail.then(|| builder.size(tile_count)),
    };
    match partition {
        Partition::RowGroups(count) => writer.write_row_loop(row_count, count),
        _ => writer.write_row(writer.group.point, writer.group.has_point, &[]),
    }
    writer.group.grid
}

/// The running results of an `Accumulate` step, for each element of each of a lane's tiles.
struct ColumnTotals<'b> {
    step: usize,
    totals: Vec<Vec<Variable<'b>>>,
}

struct PassWriter<'a, 'b> {
    evaluator: Evaluator<'a, 'b>,
    group: Group<'b>,
    tiling: &'a Tiling,
    outer_grid: DeclaredGrid<'a, 'b>,
    inner_grid: DeclaredGrid<'a, 'b>,
    /// The number of inner tiles, and of those that the groups of a row take in one iteration. `None`
    /// if a pass has no loop.
    loop_bounds: Option<[Value<'b>; 2]>,
    /// The number of inner tiles, unless every lane has equally many.
    tail: Option<Value<'b>>,
}

impl<'b> PassWriter<'_, 'b> {
    /// Returns the op and the operand of a reduction step.
    fn match_reduction(&self, step: usize) -> Option<(ReduceOp, usize)> {
        let step = &self.evaluator.region.steps[step];
        match step.kind {
            StepKind::Reduce(op, _) | StepKind::Accumulate { op, .. } => {
                Some((op, step.operands[0].0))
            }
            _ => None,
        }
    }

    fn declare_totals(&self, op: ReduceOp, count: usize) -> Vec<Variable<'b>> {
        let Evaluator { builder, region, .. } = self.evaluator;
        (0..count).map(|_| builder.variable(get_identity(builder, op, region.dtype))).collect()
    }

    /// Returns the tiles of `row` that a lane takes together, from the one at index `first` on.
    fn create_tiles(&self, row: &Tile<'b>, first: Value<'b>) -> Vec<Tile<'b>> {
        let create_tile = |nth: usize| {
            let index = first + nth * self.tiling.group.lanes;
            let is_valid = self.tail.map_or(first.builder.boolean(true), |count| index.less(count));
            row.advance(&self.inner_grid, is_valid.select(index, 0), is_valid)
        };
        (0..self.tiling.unroll).map(create_tile).collect()
    }

    /// Writes a loop in which each of `group_count` groups takes every such row.
    fn write_row_loop(&self, row_count: usize, group_count: usize) {
        let (Evaluator { builder, region, .. }, group) = (&self.evaluator, &self.group);
        let declare = |step: usize| {
            let (op, _) =
                self.match_reduction(step).filter(|_| region.steps[step].kind.is_write())?;
            let totals = (0..self.tiling.unroll)
                .map(|_| self.declare_totals(op, self.tiling.inner.count_tile_elements()));
            Some(ColumnTotals { step, totals: totals.collect() })
        };
        let columns: Vec<_> = (0..region.steps.len()).filter_map(declare).collect();
        let row_count = builder.size(row_count);
        builder.run_for(builder.index(0)..row_count, builder.size(group_count), 1, |first| {
            let has_row = group.has_point & (first + group.point).less(row_count);
            self.write_row(has_row.select(first + group.point, 0), has_row, &columns);
        });
        let mut origin = self.evaluator.create_origin();
        origin.is_valid = group.has_point;
        let offset = group.point * builder.size(region.point_count(self.tiling.inner_axes));
        for ColumnTotals { step, totals } in &columns {
            for (mut tile, totals) in self.create_tiles(&origin, group.lane).into_iter().zip(totals)
            {
                tile.values[region.steps[*step].operands[0].0] =
                    totals.iter().map(|total| total.get()).collect();
                self.evaluator.store(&tile, *step, offset);
            }
        }
    }

    /// Writes all passes over the row at `index`.
    fn write_row(&self, index: Value<'b>, has_row: Value<'b>, columns: &[ColumnTotals<'b>]) {
        let (evaluator, region) = (&self.evaluator, self.evaluator.region);
        let mut row = evaluator.create_origin().advance(&self.outer_grid, index, has_row);
        let (step_axes, preceding) = (region.compute_step_axes(), count_preceding_passes(region));
        let is_inner = |step: usize| {
            step_axes[step].intersects(self.tiling.inner_axes)
                || columns.iter().any(|column| column.step == step)
        };
        let (writes, values): (Vec<_>, Vec<_>) =
            (0..region.steps.len()).partition(|&step| region.steps[step].kind.is_write());
        let (inner_writes, outer_writes): (Vec<_>, Vec<_>) =
            writes.iter().partition(|&&step| is_inner(step));
        let last_passes = inner_writes.iter().map(|&step| preceding[step] + 1);
        let pass_count = last_passes.chain(preceding.iter().copied()).max().unwrap_or(0);

        for finished in 0..=pass_count {
            for &step in
                values.iter().filter(|&&step| preceding[step] == finished && !is_inner(step))
            {
                evaluator.evaluate(&mut row, step);
            }
            let reductions = region.reductions().map(|(step, _)| step);
            let reductions: Vec<_> =
                reductions.filter(|&step| preceding[step] == finished + 1).collect();
            // Only the last pass stores, because an output may alias an input of the earlier ones.
            let writes = if finished + 1 == pass_count { &inner_writes[..] } else { &[] };
            if finished < pass_count {
                self.write_pass(&mut row, &reductions, |tiles| {
                    self.write_stores(tiles, writes, columns)
                });
            }
        }
        self.group.run_in_leader(|| {
            outer_writes.iter().for_each(|&step| evaluator.store(&row, step, self.group.split))
        });
    }

    /// Computes the steps `reductions` into `row`, and then runs `finish` on the same tiles.
    fn write_pass(
        &self,
        row: &mut Tile<'b>,
        reductions: &[usize],
        finish: impl FnOnce(&mut [Tile<'b>]),
    ) {
        let (Self { evaluator, group, tiling, .. }, builder) = (self, self.evaluator.builder);
        // A tile along an outer axis has one result per element.
        let result_count = tiling.outer.count_tile_elements();
        let declare = |&step: &usize| {
            let (op, operand) = self.match_reduction(step)?;
            Some((step, op, operand, self.declare_totals(op, result_count)))
        };
        let reductions: Vec<_> = reductions.iter().filter_map(declare).collect();
        let write_iteration = |first: Value<'b>| {
            let mut tiles = self.create_tiles(row, first);
            for (_, op, operand, totals) in &reductions {
                let identity = get_identity(builder, *op, evaluator.region.dtype);
                let mut terms = vec![Vec::new(); result_count];
                for tile in &mut tiles {
                    let values = evaluator.evaluate(tile, *operand);
                    for (terms, part) in
                        terms.iter_mut().zip(values.chunks(values.len() / result_count))
                    {
                        terms.push(tile.is_valid.select(combine_pairwise(*op, part), identity));
                    }
                }
                for (total, terms) in totals.iter().zip(&terms) {
                    total.set(combine(*op, total.get(), combine_pairwise(*op, terms)));
                }
            }
            finish(&mut tiles);
        };
        let first = group.split * (tiling.group.lanes * tiling.unroll) + group.lane;
        match self.loop_bounds {
            Some([count, step]) => builder.run_for(first..count, step, 1, write_iteration),
            None => write_iteration(first),
        }
        for (step, op, _, totals) in reductions {
            let totals: Vec<_> = totals.iter().map(|total| total.get()).collect();
            row.values[step] =
                group.reduce_each(op, &totals).repeat(tiling.inner.count_tile_elements());
        }
    }

    /// Performs the steps `writes` on `tiles`.
    fn write_stores(&self, tiles: &mut [Tile<'b>], writes: &[usize], columns: &[ColumnTotals<'b>]) {
        let Evaluator { builder, region, .. } = self.evaluator;
        // All loads precede the stores, which may alias them, so that they are in flight together.
        for tile in &mut *tiles {
            writes.iter().for_each(|&step| {
                _ = self.evaluator.evaluate(tile, region.steps[step].operands[0].0)
            });
        }
        for (index, tile) in tiles.iter().enumerate() {
            for &step in writes {
                match self
                    .match_reduction(step)
                    .zip(columns.iter().find(|column| column.step == step))
                {
                    Some(((op, operand), column)) => builder.run_if(tile.is_valid, || {
                        for (total, &value) in
                            column.totals[index].iter().zip(&tile.values[operand])
                        {
                            total.set(combine(op, total.get(), value));
                        }
                    }),
                    None => self.evaluator.store(tile, step, builder.index(0)),
                }
            }
        }
    }
}
