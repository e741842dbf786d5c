//! How a region addresses the elements of a tensor.

use smallvec::SmallVec;
use tensor_core::DType;

use super::AxisSet;

/// An affine function of the loop indices.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AffineMap {
    /// The value when all indices are 0.
    pub start: isize,
    /// One stride per axis of the region.
    pub strides: SmallVec<isize, 4>,
}

impl AffineMap {
    /// Creates the map `start + Σ index * stride`.
    pub fn new(start: isize, strides: impl IntoIterator<Item = isize>) -> Self {
        Self { start, strides: strides.into_iter().collect() }
    }

    /// Returns the axes with a nonzero stride.
    pub fn axes(&self) -> AxisSet {
        (0..self.strides.len()).filter(|&axis| self.strides[axis] != 0).collect()
    }
}

/// Marks the points where `coordinate` is outside `0..len` as padding.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PaddingBound {
    pub coordinate: AffineMap,
    pub len: usize,
}

/// An indirect offset: `stride` times an `i64` index from `operand`, which is less than `len`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Lookup {
    pub operand: usize,
    pub element: AffineMap,
    pub stride: isize,
    pub len: usize,
}

/// Maps each point of a region to an element of an operand.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    pub operand: usize,
    pub dtype: DType,
    /// The offset from the operand's pointer, in elements.
    pub element: AffineMap,
    pub bounds: Vec<PaddingBound>,
    pub lookup: Option<Box<Lookup>>,
}

impl Access {
    /// The maximum number of padded axes.
    pub const MAX_BOUNDS: usize = 3;

    /// Creates an affine access. `operand` indexes the pointers that the kernel is run with.
    pub fn new(operand: usize, dtype: DType, element: AffineMap) -> Self {
        Self { operand, dtype, element, bounds: Vec::new(), lookup: None }
    }

    /// Makes loads return zero, and scatters skip, where `coordinate` is outside `0..len`.
    #[must_use]
    pub fn with_bound(mut self, coordinate: AffineMap, len: usize) -> Self {
        assert!(
            self.bounds.len() < Self::MAX_BOUNDS,
            "an access may have at most {} bounds",
            Self::MAX_BOUNDS
        );
        self.bounds.push(PaddingBound { coordinate, len });
        self
    }

    /// Adds an offset of `stride` times an `i64` index from the operand `indices`. The caller of
    /// the kernel must have checked that each index is less than `len`.
    #[must_use]
    pub fn with_lookup(
        self,
        indices: usize,
        element: AffineMap,
        stride: isize,
        len: usize,
    ) -> Self {
        Self { lookup: Some(Box::new(Lookup { operand: indices, element, stride, len })), ..self }
    }

    /// Returns whether the access has neither bounds nor a lookup.
    pub fn is_affine(&self) -> bool {
        self.bounds.is_empty() && self.lookup.is_none()
    }

    pub(super) fn maps(&self) -> impl Iterator<Item = &AffineMap> {
        let indices = self.lookup.iter().map(|lookup| &lookup.element);
        let bounds = self.bounds.iter().map(|bound| &bound.coordinate);
        std::iter::once(&self.element).chain(indices).chain(bounds)
    }

    pub(super) fn affine_maps_mut(&mut self) -> impl Iterator<Item = &mut AffineMap> {
        let indices = self.lookup.iter_mut().map(|lookup| &mut lookup.element);
        let bounds = self.bounds.iter_mut().map(|bound| &mut bound.coordinate);
        std::iter::once(&mut self.element).chain(indices).chain(bounds)
    }

    /// Returns the axes along which the accessed element varies.
    pub fn axes(&self) -> AxisSet {
        self.maps().fold(AxisSet::EMPTY, |axes, map| axes | map.axes())
    }
}
