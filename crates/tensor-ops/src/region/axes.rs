//! Axis sets, and the reordering and merging of a region's axes by memory layout.

use std::cmp::Reverse;
use std::ops::{BitAnd, BitOr, Sub};

use super::Region;
use super::builder::PerAxis;

/// A bit set of a region's axes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct AxisSet(u64);

impl AxisSet {
    /// No tensor has this many axes of size greater than 1.
    pub(super) const CAPACITY: usize = 64;
    /// The empty set.
    pub const EMPTY: Self = Self(0);

    pub fn from_axis(axis: usize) -> Self {
        Self(1 << axis)
    }

    pub fn contains(self, axis: usize) -> bool {
        self.0 >> axis & 1 == 1
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn intersects(self, other: Self) -> bool {
        !(self & other).is_empty()
    }

    /// Returns the axes in ascending order.
    pub fn iter(mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || {
            let axis = (self.0 != 0).then(|| self.0.trailing_zeros() as usize);
            self.0 &= self.0.wrapping_sub(1);
            axis
        })
    }
}

impl FromIterator<usize> for AxisSet {
    fn from_iter<I: IntoIterator<Item = usize>>(axes: I) -> Self {
        axes.into_iter().fold(Self::EMPTY, |set, axis| set | Self::from_axis(axis))
    }
}

impl BitOr for AxisSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for AxisSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for AxisSet {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl Region {
    /// Removes unused axes, sorts the others from outermost to innermost in memory, and merges
    /// adjacent axes across which every access is linear.
    pub fn simplify_axes(&mut self) {
        let mut used =
            self.accesses.iter().fold(AxisSet::EMPTY, |axes, access| axes | access.axes());
        self.steps
            .iter_mut()
            .flat_map(|step| step.kind.axis_sets())
            .for_each(|set| used = used | *set);
        let mut order: PerAxis<_> = used.iter().collect();
        if order.len() > 1 {
            let ranks = self.compute_stride_ranks();
            order.sort_by_key(|&axis| Reverse(ranks[axis]));
        }
        let mut kept = PerAxis::<(usize, usize)>::new();
        for axis in order {
            match kept.last_mut() {
                Some((outer, len)) if self.can_merge_axes(*outer, axis) => {
                    (*outer, *len) = (axis, *len * self.dims[axis])
                }
                _ => kept.push((axis, self.dims[axis])),
            }
        }
        self.dims = kept.iter().map(|&(_, len)| len).collect();
        for map in self.accesses.iter_mut().flat_map(|access| access.affine_maps_mut()) {
            map.strides = kept.iter().map(|&(axis, _)| map.strides[axis]).collect();
        }
        for set in self.steps.iter_mut().flat_map(|step| step.kind.axis_sets()) {
            *set = (0..kept.len()).filter(|&new| set.contains(kept[new].0)).collect();
        }
    }

    /// Returns a sort key per axis, larger for outer axes: the mean log2 of its strides, weighted
    /// by tensor size.
    fn compute_stride_ranks(&self) -> PerAxis<u32> {
        let mut sums: PerAxis<_> = self.dims.iter().map(|_| (0.0, 0.0)).collect();
        for access in &self.accesses {
            let weight = self.point_count(access.axes()) as f32;
            for axis in access.axes().iter() {
                let lookup_stride = access
                    .lookup
                    .as_ref()
                    .map_or(0, |lookup| lookup.stride * lookup.element.strides[axis]);
                let stride =
                    access.element.strides[axis].unsigned_abs() + lookup_stride.unsigned_abs();
                sums[axis].0 += weight * stride.max(1).ilog2() as f32;
                sums[axis].1 += weight;
            }
        }
        let rank = |&(sum, weight): &(f32, f32)| {
            if weight > 0.0 { (16.0 * sum / weight) as u32 } else { u32::MAX }
        };
        sums.iter().map(rank).collect()
    }

    /// Returns whether every access and step treats `outer` and `inner` as one axis.
    fn can_merge_axes(&self, outer: usize, inner: usize) -> bool {
        self.accesses.iter().all(|access| self.is_linear_across_axes(access, outer, inner))
            && self.steps.iter().all(|step| {
                let mut kind = step.kind;
                kind.axis_sets().all(|set| set.contains(outer) == set.contains(inner))
            })
    }

    /// Returns whether the stride of `access` along `outer` equals its whole extent along `inner`.
    pub(super) fn is_linear_across_axes(
        &self,
        access: &super::Access,
        outer: usize,
        inner: usize,
    ) -> bool {
        access
            .maps()
            .all(|map| map.strides[outer] == map.strides[inner] * self.dims[inner] as isize)
    }
}
