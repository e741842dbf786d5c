//! Loop axes of pending fusion groups: a union-find that also records axes split by reshapes.

use smallvec::SmallVec;

pub(super) type Axis = usize;
pub(super) type AxisList = SmallVec<Axis, 6>;

#[derive(Clone, Copy)]
enum AxisLink {
    /// An independent loop, not yet unified or split.
    Leaf,
    Same(Axis),
    /// An outer and an inner axis.
    Split(Axis, Axis),
}

#[derive(Default)]
pub(super) struct AxisTable {
    dims: Vec<usize>,
    links: Vec<AxisLink>,
    /// The linked axes in order, so that a failed unification can be rolled back.
    undo_log: Vec<Axis>,
}

impl AxisTable {
    pub(super) fn add_axis(&mut self, size: usize) -> Axis {
        self.dims.push(size);
        self.links.push(AxisLink::Leaf);
        self.dims.len() - 1
    }

    pub(super) fn add_axes(&mut self, shape: &[usize]) -> AxisList {
        shape.iter().map(|&size| self.add_axis(size)).collect()
    }

    pub(super) fn axis_size(&self, axis: Axis) -> usize {
        self.dims[axis]
    }

    pub(super) fn element_count(&self, axes: &[Axis]) -> usize {
        axes.iter().map(|&axis| self.dims[axis]).product()
    }

    /// Returns the loops that `axes` resolve to, outermost first, without those of size 1.
    pub(super) fn leaf_axes(&self, axes: &[Axis]) -> AxisList {
        let mut pending = axes.iter().rev().copied().collect();
        std::iter::from_fn(|| self.pop_leaf_axis(&mut pending)).collect()
    }

    fn pop_leaf_axis(&self, pending: &mut AxisList) -> Option<Axis> {
        loop {
            let axis = pending.pop()?;
            match self.links[axis] {
                AxisLink::Leaf if self.dims[axis] > 1 => return Some(axis),
                AxisLink::Leaf => {}
                AxisLink::Same(other) => pending.push(other),
                AxisLink::Split(outer, inner) => pending.extend([inner, outer]),
            }
        }
    }

    /// Returns whether no loop occurs twice in `axes`.
    pub(super) fn are_axes_distinct(&self, axes: &[Axis]) -> bool {
        let leaf_axes = self.leaf_axes(axes);
        (0..leaf_axes.len()).all(|index| !leaf_axes[..index].contains(&leaf_axes[index]))
    }

    /// Makes `a` and `b` iterate in lockstep, splitting axes as needed. Returns whether it
    /// succeeded.
    pub(super) fn unify_axes(&mut self, a: &[Axis], b: &[Axis]) -> bool {
        let mut pending: [AxisList; 2] = [a, b].map(|axes| axes.iter().rev().copied().collect());
        loop {
            let (a, b) = match [0, 1].map(|side| self.pop_leaf_axis(&mut pending[side])) {
                [Some(a), Some(b)] => (a, b),
                remaining => return remaining == [None, None],
            };
            let (side, long, short) =
                if self.dims[a] >= self.dims[b] { (0, a, b) } else { (1, b, a) };
            if !self.dims[long].is_multiple_of(self.dims[short]) {
                return false;
            }
            self.links[long] = match self.dims[long] / self.dims[short] {
                _ if a == b => continue,
                1 => AxisLink::Same(short),
                inner_size => {
                    let inner = self.add_axis(inner_size);
                    pending[side].push(inner);
                    AxisLink::Split(short, inner)
                }
            };
            self.undo_log.push(long);
        }
    }

    /// Runs `change`, and rolls back its links if it returns false.
    pub(super) fn run_with_rollback(&mut self, change: impl FnOnce(&mut Self) -> bool) -> bool {
        let undo_log_len = self.undo_log.len();
        let succeeded = change(self);
        if !succeeded {
            self.undo_log.drain(undo_log_len..).for_each(|axis| self.links[axis] = AxisLink::Leaf);
        }
        succeeded
    }
}
