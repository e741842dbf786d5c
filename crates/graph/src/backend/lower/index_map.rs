//! Index maps that resolve an operand through views, padding, windows and gathers to the underlying
//! buffer, so that a fused region reads it without a copy.

use smallvec::SmallVec;
use tensor_core::Layout;
use tensor_ops::kernel::{Access, AffineMap};

use super::{Backend, Lowering};
use crate::Result;
use crate::ir::{NodeId, Op, Window};
use crate::plan::BufferView;

/// One component of the mixed-radix decomposition of an element's row-major index.
#[derive(Clone)]
struct IndexTerm {
    len: usize,
    map: AffineMap,
    /// The coefficient of the gathered index.
    index_stride: isize,
}

impl IndexTerm {
    fn zero(len: usize, loops: usize) -> Self {
        Self { len, map: AffineMap::new(0, (0..loops).map(|_| 0)), index_stride: 0 }
    }

    /// Returns `self + factor * other`.
    fn add_scaled(mut self, factor: isize, other: &Self) -> Self {
        self.map.start += factor * other.map.start;
        self.map
            .strides
            .iter_mut()
            .zip(&other.map.strides)
            .for_each(|(own_stride, stride)| *own_stride += factor * stride);
        Self { index_stride: self.index_stride + factor * other.index_stride, ..self }
    }
}

type IndexTerms = SmallVec<IndexTerm, 2>;

/// Maps each point of a loop nest to an element of a tensor.
#[derive(Clone)]
pub(super) struct IndexMap<'a> {
    /// The trip count of each loop.
    dims: &'a [usize],
    /// Each tensor axis corresponds to consecutive terms. No term has size 1.
    terms: Vec<IndexTerm>,
    bounds: Vec<(AffineMap, usize)>,
    /// The gather indices, the map into them, and their exclusive upper bound.
    indices: Option<(BufferView, AffineMap, usize)>,
}

impl<'a> IndexMap<'a> {
    /// Creates the map for a tensor that is traversed by the loops `axes`.
    pub(super) fn new(dims: &'a [usize], axes: impl IntoIterator<Item = usize>) -> Self {
        let term = |axis: usize| IndexTerm {
            map: AffineMap::new(0, (0..dims.len()).map(|other| isize::from(other == axis))),
            ..IndexTerm::zero(dims[axis], 0)
        };
        Self {
            dims,
            terms: axes.into_iter().map(term).collect(),
            bounds: Vec::new(),
            indices: None,
        }
    }

    /// Returns the shape that a layout must be reshaped to for this map.
    pub(super) fn shape(&self) -> SmallVec<usize, 6> {
        self.terms.iter().map(|term| term.len).collect()
    }

    /// Returns the terms of each axis of `shape`, or `None` if a term spans two axes.
    fn group_terms_by_axis(&self, shape: &[usize]) -> Option<SmallVec<IndexTerms, 4>> {
        let mut terms = self.terms.iter();
        let take_axis_terms = |&len: &usize| {
            let (mut axis_terms, mut count) = (IndexTerms::new(), 1);
            while count < len {
                axis_terms.push(terms.next()?.clone());
                count *= axis_terms[axis_terms.len() - 1].len;
            }
            (count == len).then_some(axis_terms)
        };
        shape.iter().map(take_axis_terms).collect()
    }

    /// Returns the index `start + Σ factor * terms` into an axis of size `len`.
    fn sum_scaled_index_terms(
        &self,
        len: usize,
        start: isize,
        terms_by_axis: &[(isize, &[IndexTerm])],
    ) -> IndexTerm {
        let mut sum = IndexTerm::zero(len, self.dims.len());
        sum.map.start = start;
        for &(mut factor, axis_terms) in terms_by_axis {
            for term in axis_terms.iter().rev() {
                sum = sum.add_scaled(factor, term);
                factor *= term.len as isize;
            }
        }
        sum
    }

    /// Adds a bounds check if `term` can leave its axis. Out-of-range elements are padding.
    fn add_bounds_check(&mut self, term: IndexTerm) -> IndexTerm {
        let extents = term
            .map
            .strides
            .iter()
            .zip(self.dims)
            .map(|(stride, &len)| stride * (len as isize - 1));
        let (low, high) =
            extents.fold((0, 0), |(low, high), extent| (low + extent.min(0), high + extent.max(0)));
        if term.map.start + low < 0 || term.map.start + high >= term.len as isize {
            self.bounds.push((term.map.clone(), term.len));
        }
        term
    }

    fn compute_window_indices(
        &mut self,
        window: Window,
        terms_by_axis: &[IndexTerms],
        image: &[usize],
    ) -> [IndexTerm; 2] {
        [0, 1].map(|axis| {
            let [taps, windows] =
                [(window.dilation, 2), (window.stride, 4)].map(|(step, first_axis)| {
                    (step[axis] as isize, &terms_by_axis[first_axis + axis][..])
                });
            self.add_bounds_check(self.sum_scaled_index_terms(
                image[2 + axis],
                -(window.pad_before[axis] as isize),
                &[taps, windows],
            ))
        })
    }

    /// Returns the element offset within `layout`, which must have this map's shape.
    fn compute_offsets(&self, layout: &Layout) -> IndexTerm {
        let terms = self.terms.iter().zip(layout.strides());
        terms.fold(IndexTerm::zero(0, self.dims.len()), |sum, (term, &stride)| {
            sum.add_scaled(stride, term)
        })
    }

    /// Builds the access to `tensor`, which must have this map's shape. `operand` returns the
    /// operand index of the gather indices.
    pub(super) fn into_access(
        self,
        tensor: &BufferView,
        operand_index: usize,
        operand: impl FnOnce(BufferView) -> usize,
    ) -> Access {
        let IndexTerm { map, index_stride, .. } = self.compute_offsets(&tensor.layout);
        let access = Access::new(operand_index, tensor.dtype, map);
        let access =
            self.bounds.into_iter().fold(access, |access, (map, len)| access.with_bound(map, len));
        match self.indices {
            Some((indices, element, len)) => {
                access.with_lookup(operand(indices), element, index_stride, len)
            }
            None => access,
        }
    }
}

impl<B: Backend> Lowering<'_, B> {
    /// Resolves `index_map` through `node` to a buffer. The result has the map's shape.
    pub(super) fn resolve_index_map(
        &mut self,
        mut node: NodeId,
        index_map: &mut IndexMap<'_>,
    ) -> Result<BufferView> {
        while self.nodes[node].op.is_view() || self.is_deferred(node) {
            let (view, operand) = (&self.nodes[node], self.nodes[node].operands[0]);
            if !self.apply_node_indexing(
                node,
                [&view.shape, &self.nodes[operand].shape],
                index_map,
            )? {
                break;
            }
            node = operand;
        }
        let elements = self.resolve_view_in_any_shape(node)?;
        self.reshape_or_copy(node, elements, &index_map.shape())
    }

    /// Rewrites a map into shape `from` as a map into shape `to`, by applying the indexing of a
    /// data-movement `node`, or the adjoint of a scatter. Returns whether that is possible.
    pub(super) fn apply_node_indexing(
        &mut self,
        node: NodeId,
        [from, to]: [&[usize]; 2],
        index_map: &mut IndexMap<'_>,
    ) -> Result<bool> {
        let node = &self.nodes[node];
        if node.op == Op::Reshape {
            return Ok(index_map.group_terms_by_axis(to).is_some());
        }
        let mut terms_by_axis =
            index_map.group_terms_by_axis(from).expect("`index_map` matches the shape `from`");
        let can_add_bounds = |bounds: usize| {
            index_map.indices.is_none() && index_map.bounds.len() + bounds <= Access::MAX_BOUNDS
        };
        let (axis, term) = match node.op {
            Op::Permute(ref axes) => {
                let unpermuted = terms_by_axis.clone();
                axes.iter()
                    .zip(unpermuted)
                    .for_each(|(&axis, axis_terms)| terms_by_axis[axis] = axis_terms);
                (0, None)
            }
            Op::Broadcast => {
                terms_by_axis
                    .iter_mut()
                    .zip(to)
                    .filter(|&(_, &len)| len == 1)
                    .for_each(|(axis_terms, _)| axis_terms.clear());
                (0, None)
            }
            Op::Slice { axis, start, step } => (
                axis,
                Some(index_map.sum_scaled_index_terms(
                    to[axis],
                    start.as_concrete() as isize,
                    &[(step as isize, &terms_by_axis[axis])],
                )),
            ),
            Op::Flip { axis } => (
                axis,
                Some(index_map.sum_scaled_index_terms(
                    to[axis],
                    to[axis] as isize - 1,
                    &[(-1, &terms_by_axis[axis])],
                )),
            ),
            Op::Pad { axis, start, .. } if can_add_bounds(1) => (
                axis,
                Some(index_map.add_bounds_check(index_map.sum_scaled_index_terms(
                    to[axis],
                    -(start.as_concrete() as isize),
                    &[(1, &terms_by_axis[axis])],
                ))),
            ),
            Op::Unfold(window) | Op::Fold(window) if can_add_bounds(2) => {
                let pixel = index_map.compute_window_indices(window, &terms_by_axis, to);
                terms_by_axis.truncate(2);
                terms_by_axis.push(pixel.into_iter().collect());
                (0, None)
            }
            Op::Take { axis }
            | Op::IndexAdd { axis }
            | Op::Gather { axis }
            | Op::Scatter { axis, .. }
                if can_add_bounds(0) =>
            {
                let has_1d_indices = matches!(node.op, Op::Take { .. } | Op::IndexAdd { .. });
                let terms = if has_1d_indices {
                    terms_by_axis[axis].to_vec()
                } else {
                    index_map.terms.clone()
                };
                let mut indices_map = IndexMap { terms, ..IndexMap::new(index_map.dims, []) };
                let indices = self.resolve_index_map(node.operands[1], &mut indices_map)?;
                let element = indices_map.compute_offsets(&indices.layout).map;
                index_map.indices = Some((indices, element, to[axis]));
                (
                    axis,
                    Some(IndexTerm {
                        index_stride: 1,
                        ..IndexTerm::zero(to[axis], index_map.dims.len())
                    }),
                )
            }
            _ => return Ok(false),
        };
        if let Some(term) = term {
            terms_by_axis[axis] = std::iter::once(term).collect();
        }
        index_map.terms = terms_by_axis.into_iter().flatten().filter(|term| term.len > 1).collect();
        Ok(true)
    }
}
