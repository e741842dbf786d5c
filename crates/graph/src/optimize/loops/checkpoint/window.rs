//! The iteration range of one segment.

use tensor_core::DType::I64;

use crate::optimize::loops::open::OpenLoop;
use crate::{Dim, Expr, Result};

/// A segmented loop consists of full segments and the remaining iterations.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum WindowKind {
    FullSegments,
    Remainder,
}

/// The iterations being built: one segment within the outer loop, or the remainder.
pub(super) struct SegmentWindow<'g> {
    pub(super) kind: WindowKind,
    pub(super) open: OpenLoop<'g>,
    /// The trip count of the original loop.
    pub(super) length: Dim,
    /// The length of a full segment.
    pub(super) size: usize,
}

impl<'g> SegmentWindow<'g> {
    /// Returns the total number of iterations in the full segments.
    fn count_full_segment_iterations(&self) -> Dim {
        self.open.length * self.size
    }

    pub(super) fn iteration_count(&self) -> Dim {
        if self.kind == WindowKind::Remainder {
            self.length - self.count_full_segment_iterations()
        } else {
            self.size.into()
        }
    }

    /// Returns this window's slice of `full_value`, whose time axis is `axis`.
    pub(super) fn slice_time_axis(
        &mut self,
        full_value: Expr<'g>,
        axis: usize,
    ) -> Result<Expr<'g>> {
        let rows_per_iteration = full_value.dim(axis) / self.length;
        if self.kind == WindowKind::Remainder {
            return Ok(full_value.narrow(
                axis,
                self.count_full_segment_iterations() * rows_per_iteration,
                self.iteration_count() * rows_per_iteration,
            ));
        }
        let split_shape = full_value
            .shape()?
            .splice(axis..axis + 1, &[self.open.length, rows_per_iteration * self.size]);
        self.select_segment_value(
            full_value
                .narrow(axis, 0, self.count_full_segment_iterations() * rows_per_iteration)
                .reshape(split_shape)
                .move_axis(axis, 0),
        )
    }

    /// Returns this window's row of `x`, which is stacked for the full segments.
    pub(super) fn select_segment_value(&mut self, x: Expr<'g>) -> Result<Expr<'g>> {
        if self.kind == WindowKind::Remainder { Ok(x) } else { self.open.bind_sequence(x) }
    }

    pub(super) fn first_iteration_index(&mut self) -> Result<Expr<'g>> {
        let g = self.open.graph;
        match self.kind {
            WindowKind::FullSegments => {
                self.select_segment_value(g.arange(I64, self.open.length) * self.size as i64)
            }
            WindowKind::Remainder => Ok(g.scalar(I64, self.count_full_segment_iterations())),
        }
    }
}
