//! Batching rules for loops and branches.
//!
//! If trip counts differ across the batch, the loop runs while any element is active. An inactive
//! element keeps its carries, and computes on the values of an active one. It therefore can neither
//! fail nor produce a NaN, which a zero gradient would not cancel.

use tensor_core::DType::I64;

use super::batch::{Batcher, MappedValue, collect_exprs};
use crate::expr::LoopControl;
use crate::ir::{Body, LoopKind};
use crate::{Expr, Padding, Result, Scan, keep};

impl<'g> Batcher<'g> {
    /// Returns the outputs of a loop that has at least one batched operand.
    pub(super) fn vectorize_loop(
        self,
        body: &Body,
        operands: &[MappedValue<'g>],
    ) -> Result<Vec<MappedValue<'g>>> {
        let mut is_batched: Vec<_> = operands.iter().map(|x| x.is_batched).collect();
        let output_is_batched = body.propagate_marks_to_fixpoint(&mut is_batched, &|_| true);
        let (carries, sequence_end) = (body.carry_count, body.carry_count + body.sequence_count);
        let batch_if = |x: MappedValue<'g>, is_batched: bool| {
            if is_batched { self.ensure_batched(x) } else { x.expr }
        };
        // In sequences and stacked results, axis 0 is the iteration and axis 1 is the batch.
        let swap = |x: Expr<'g>, is_batched: bool| if is_batched { x.transpose(0, 1) } else { x };

        let initial: Vec<_> = (0..carries).map(|i| batch_if(operands[i], is_batched[i])).collect();
        let sequences = (carries..sequence_end).map(|i| swap(operands[i].expr, is_batched[i]));
        let scan = self.graph.create_scan_like_body(
            body,
            &initial,
            sequences.collect(),
            &collect_exprs(operands),
        );
        let arguments = |carried: &[Expr<'g>], rows: &[Expr<'g>]| -> Vec<_> {
            let values = carried.iter().chain(&rows[..body.sequence_count]).zip(&is_batched);
            let values = values.map(|(&expr, &is_batched)| MappedValue { expr, is_batched });
            values.chain(operands[carries + body.sequence_count..].iter().copied()).collect()
        };

        let (finals, stacked) = match body
            .control_operand_index(operands.len())
            .filter(|&i| is_batched[i])
        {
            None => {
                let builder = scan.begin_body()?;
                let outputs = self.vectorize_graph(
                    &body.graph,
                    &arguments(&builder.carry_arguments, &builder.row_arguments),
                )?;
                let outputs: Vec<_> =
                    outputs.iter().zip(&output_is_batched).map(|(&x, &v)| batch_if(x, v)).collect();
                builder.finish(&outputs[..carries], &outputs[carries..])?
            }
            Some(condition) if body.kind == LoopKind::While => {
                let builder = scan.begin_while(initial[condition].any(0))?;
                let is_active = builder.carry_arguments()[condition];
                let outputs = self.build_masked_iteration(
                    is_active,
                    body,
                    &arguments(builder.carry_arguments(), builder.row_arguments()),
                )?;
                builder.finish(
                    outputs[condition].any(0),
                    &outputs[..carries],
                    &outputs[carries..],
                )?
            }
            Some(counts) => {
                let counts = operands[counts].expr;
                let builder = self
                    .append_iteration_index(scan, body)
                    .with_control(LoopControl::Counted(counts.max(0)))
                    .begin_body()?;
                let is_active = builder.row_arguments[body.sequence_count].less(counts);
                let outputs = self.build_masked_iteration(
                    is_active,
                    body,
                    &arguments(&builder.carry_arguments, &builder.row_arguments),
                )?;
                builder.finish(&outputs[..carries], &outputs[carries..])?
            }
        };
        let stacked =
            stacked.into_iter().zip(&output_is_batched[carries..]).map(|(x, &v)| swap(x, v));
        let outputs = finals.into_iter().chain(stacked).zip(&output_is_batched);
        Ok(outputs.map(|(expr, &is_batched)| MappedValue { expr, is_batched }).collect())
    }

    /// Appends the iteration index as the last sequence.
    fn append_iteration_index(self, mut scan: Scan<'g>, body: &Body) -> Scan<'g> {
        scan.sequences.push(self.graph.arange(I64, body.length));
        scan
    }

    /// Builds an iteration that updates only the elements where `is_active`. At least one is
    /// active.
    fn build_masked_iteration(
        self,
        is_active: Expr<'g>,
        body: &Body,
        arguments: &[MappedValue<'g>],
    ) -> Result<Vec<Expr<'g>>> {
        // An empty batch runs no iteration, but `argmax` would reject its shape.
        let may_be_empty = self.batch_size.fixed().is_none_or(|size| size == 0);
        let padded = is_active.pad(0, 0, usize::from(may_be_empty), Padding::Constant(0.0));
        let first_active = if may_be_empty { padded } else { is_active }.argmax(keep(0));
        let substitute_inactive = |&x: &MappedValue<'g>| {
            if !x.is_batched {
                return x;
            }
            let substitute = x.expr.stop_gradient().take(0, first_active);
            MappedValue::batched(is_active.align_to_axis(x.expr, 0).select(x.expr, substitute))
        };
        let outputs = self.vectorize_graph(
            &body.graph,
            &arguments.iter().map(substitute_inactive).collect::<Vec<_>>(),
        )?;
        let keep = |(index, output): (usize, Expr<'g>)| {
            let inactive_value =
                if index < body.carry_count { arguments[index].expr } else { output.zeros_like() };
            is_active.align_to_axis(output, 0).select(output, inactive_value)
        };
        Ok(self.ensure_all_batched(&outputs).into_iter().enumerate().map(keep).collect())
    }
}
