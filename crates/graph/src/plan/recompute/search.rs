//! Selects the buffers to drop and recompute.

use std::iter::successors;

use super::timeline::{Candidate, DropMask, Timeline, sum_span_bytes_per_index};
use crate::plan::Kernel;

/// One greedy pass visits about this many instructions in total, so the buffers of a long program
/// are tried in groups.
const MAX_PASS_INSTRUCTIONS: usize = 1 << 19;
/// One change can enable another that was rejected earlier in the same pass.
const PASS_COUNT: usize = 2;

pub(super) struct RecomputeSearch<'a, K> {
    timeline: &'a Timeline<'a, K>,
    /// For each instruction before the peak, the bytes from earlier ones that it or later ones
    /// read.
    crossing: Vec<usize>,
    /// For each instruction, the cumulative bytes that are saved for use after the peak.
    saved: Vec<usize>,
}

impl<'a, K: Kernel> RecomputeSearch<'a, K> {
    pub(super) fn new(timeline: &'a Timeline<'a, K>) -> Self {
        let (peak_index, all) = (timeline.peak_index, || timeline.candidates.iter());
        let crossing =
            all().map(|value| (value.first_write + 1..value.last_early_use + 1, value.bytes));
        let saved = all().filter(|value| value.is_read_late);
        let saved = saved.map(|value| (value.first_write..peak_index, value.bytes));
        Self {
            timeline,
            crossing: sum_span_bytes_per_index(peak_index, crossing),
            saved: sum_span_bytes_per_index(peak_index, saved),
        }
    }

    /// Returns the drop mask with the lowest peak memory that the search finds.
    pub(super) fn minimize_peak_memory(&self) -> DropMask {
        let counts = successors(Some(1), |count| Some(count + 1 + count / 4));
        let choices = counts.take_while(|&count| count <= self.timeline.peak_index);
        let best = choices
            .map(|count| self.drop_buffers_by_segments(count))
            .min_by_key(|choice| self.measure_peak_and_mean_square(choice));
        let mut dropped = best.unwrap_or_else(|| self.timeline.create_empty_drop_mask());
        let (mut usage, all) = (
            self.measure_peak_and_mean_square(&dropped),
            Vec::from_iter(&self.timeline.candidates),
        );
        for drops in [true, false].repeat(PASS_COUNT) {
            self.update_drop_mask_greedily(&mut dropped, &all, drops, |trial| {
                let before = usage;
                usage = usage.min(trial);
                usage < before
            });
        }
        dropped
    }

    /// Retains the buffers with the highest cost per byte, while the peak is within `target_bytes`.
    pub(super) fn reduce_recomputation(
        &self,
        min_memory: &DropMask,
        target_bytes: usize,
    ) -> DropMask {
        let mut dropped = min_memory.clone();
        // Ties favor later buffers, since they are read again sooner.
        let mut by_cost = Vec::from_iter(self.timeline.candidates.iter().rev());
        let cost_per_byte = |value: &Candidate| value.recompute_cost / value.bytes as f64;
        by_cost.sort_by(|a, b| cost_per_byte(b).total_cmp(&cost_per_byte(a)));
        for _ in 0..PASS_COUNT {
            self.update_drop_mask_greedily(&mut dropped, &by_cost, false, |(peak, _)| {
                peak <= target_bytes
            });
        }
        dropped
    }

    /// Splits the instructions before the peak into `count` segments that save similar amounts, at
    /// boundaries that few bytes cross. Crossing buffers and the last segment are retained.
    fn drop_buffers_by_segments(&self, count: usize) -> DropMask {
        let segment_bytes = self.saved.last().map_or(0, |total| total / count);
        let position_of = |bytes: usize| self.saved.partition_point(|&saved| saved <= bytes);
        let cut = |index: usize| {
            let ideal = index * segment_bytes;
            let near =
                position_of(ideal - segment_bytes / 2)..position_of(ideal + segment_bytes / 2);
            near.min_by_key(|&position| {
                (self.crossing[position], self.saved[position].abs_diff(ideal))
            })
        };
        let cuts: Vec<_> = (1..count).filter_map(cut).collect();
        let mut dropped = self.timeline.create_empty_drop_mask();
        for value in &self.timeline.candidates {
            let next = cuts.get(cuts.partition_point(|&cut| cut <= value.first_write));
            dropped[value.buffer] = next.is_some_and(|&cut| value.last_early_use < cut);
        }
        dropped
    }

    /// Sets each of `values` to `drops` in turn, and undoes the changes that `accept` rejects.
    fn update_drop_mask_greedily(
        &self,
        dropped: &mut DropMask,
        values: &[&Candidate],
        drops: bool,
        mut accept: impl FnMut((usize, u128)) -> bool,
    ) {
        let mut buffers: Vec<_> = values.iter().map(|value| value.buffer).collect();
        buffers.retain(|&buffer| dropped[buffer] != drops);
        let group =
            (buffers.len() * self.timeline.instruction_count()).div_ceil(MAX_PASS_INSTRUCTIONS);
        for group in buffers.chunks(group.clamp(1, buffers.len().div_ceil(16).max(1))) {
            group.iter().for_each(|&buffer| dropped[buffer] = drops);
            if !accept(self.measure_peak_and_mean_square(dropped)) {
                group.iter().for_each(|&buffer| dropped[buffer] = !drops);
            }
        }
    }

    /// Returns the peak of the live bytes, and their mean square as a tie-breaker.
    fn measure_peak_and_mean_square(&self, dropped: &[bool]) -> (usize, u128) {
        let live = self.timeline.count_live_bytes_per_execution(dropped);
        let squares =
            live.iter().map(|&bytes| (bytes as u128).pow(2)).fold(0, u128::saturating_add);
        (live.iter().copied().max().unwrap_or(0), squares / live.len().max(1) as u128)
    }
}
