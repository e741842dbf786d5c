//! The rhs of a matmul, as column panels that the microkernel loads as whole vectors.

use std::ops::Range;

use crate::prepared::split_range_into_chunks;
use crate::simd::{IsaToken, Vector};
use crate::strided_view::{Matrix, MatrixMut, StridedView, StridedViewMut};

/// A panel takes little of each row this wide, so packing one panel at a time would miss the TLB and
/// the cache on every row. All panels are then packed together, [`ROWS_PER_BLOCK`] rows at a time.
const MIN_WIDE_ROW_BYTES: usize = 2048;
const ROWS_PER_BLOCK: usize = 16;

/// Returns the number of columns in a full panel.
pub(crate) const fn panel_width<V: Vector>() -> usize {
    V::TILE_VECTORS * V::LANES
}

/// Returns the number of elements in a packed `depth` by `cols` matrix.
pub(crate) fn packed_len<V: Vector>(depth: usize, cols: usize) -> usize {
    depth * cols.next_multiple_of(V::LANES)
}

/// A matrix whose rows are contiguous, and whose row length is a multiple of the vector width.
#[derive(Clone, Copy)]
pub(crate) struct Panels<'a, V: Vector> {
    /// Indexed by panel, row and column.
    full: StridedView<'a, V::Elem, 3>,
    /// The remaining columns, which do not fill a panel.
    last: Matrix<'a, V::Elem>,
}

impl<'a, V: Vector> Panels<'a, V> {
    /// Views `matrix` as panels, without a copy.
    #[inline(always)]
    pub(crate) fn from_strided(matrix: Matrix<'a, V::Elem>) -> Self {
        let (cols, width) = (matrix.shape()[1], panel_width::<V>());
        let full = matrix.unflatten(1, [cols / width, width]).permuted([1, 0, 2]);
        Self { full, last: matrix.slice_axis(1, cols - cols % width..cols) }
    }

    /// Views consecutive contiguous panels, as written by [`pack_panels`].
    #[inline(always)]
    pub(crate) fn from_packed(
        elements: StridedView<'a, V::Elem, 1>,
        [depth, cols]: [usize; 2],
    ) -> Self {
        let (padded, width) = (cols.next_multiple_of(V::LANES), panel_width::<V>());
        let (count, tail_cols) = (padded / width, padded % width);
        let full = elements.unflatten(0, [count, depth * width]).unflatten(1, [depth, width]);
        let last = elements.slice_axis(0, count * depth * width..depth * padded);
        Self { full, last: last.unflatten(0, [depth, tail_cols]) }
    }

    /// Packs `source` into `scratch`.
    #[inline]
    pub(crate) fn pack_into(
        isa: IsaToken<V>,
        source: Matrix<'_, V::Elem>,
        scratch: &'a mut [V::Elem],
    ) -> Self {
        pack_panels(isa, source, (&mut *scratch).into());
        Self::from_packed((&*scratch).into(), *source.shape())
    }

    /// Returns `rows` of the panels, starting with the panel whose first column is `col`.
    #[inline(always)]
    pub(crate) fn slice_from_column(&self, rows: Range<usize>, col: usize) -> Self {
        let panels = col / panel_width::<V>()..self.full.shape()[0];
        let full = self.full.slice_axis(0, panels).slice_axis(1, rows.clone());
        Self { full, last: self.last.slice_axis(0, rows) }
    }

    /// Returns the stride between full panels, in elements.
    #[inline(always)]
    pub(super) fn panel_stride(&self) -> isize {
        self.full.strides()[0]
    }

    #[inline(always)]
    pub(crate) fn panel(&self, index: usize) -> Matrix<'a, V::Elem> {
        if index == self.full.shape()[0] { self.last } else { self.full.index_axis(0, index) }
    }
}

/// Writes the panels of `source` to the first [`packed_len`] entries of `elements`.
pub(super) fn pack_panels<V: Vector>(
    isa: IsaToken<V>,
    source: Matrix<'_, V::Elem>,
    mut elements: StridedViewMut<'_, V::Elem, 1>,
) {
    let &[depth, cols] = source.shape();
    let is_wide = cols > panel_width::<V>()
        && source.strides()[1] == 1
        && source.strides()[0].unsigned_abs() * size_of::<V::Elem>() >= MIN_WIDE_ROW_BYTES;
    for rows in split_range_into_chunks(0..depth, if is_wide { ROWS_PER_BLOCK } else { depth }) {
        for panel in split_range_into_chunks(0..cols, panel_width::<V>()) {
            let to = packed_panel_mut::<V>(elements.reborrow(), depth, panel.clone());
            fill_panel(isa, source.submatrix(rows.clone(), panel), to.slice_axis(0, rows.clone()));
        }
    }
}

/// Returns the panel for `cols` within the packed `elements`, including its padding.
#[inline(always)]
pub(crate) fn packed_panel_mut<V: Vector>(
    elements: StridedViewMut<'_, V::Elem, 1>,
    depth: usize,
    cols: Range<usize>,
) -> MatrixMut<'_, V::Elem> {
    let (start, width) = (cols.start * depth, cols.len().next_multiple_of(V::LANES));
    elements.slice_axis(0, start..start + depth * width).unflatten(0, [depth, width])
}

/// Copies the columns of one panel, and zero-pads each row to a multiple of the vector width.
#[inline(never)]
pub(crate) fn fill_panel<V: Vector>(
    isa: IsaToken<V>,
    from: Matrix<'_, V::Elem>,
    to: MatrixMut<'_, V::Elem>,
) {
    match from.strides() {
        [_, 1] => isa.with_target_features(
            #[inline(always)]
            move || copy_rows(isa, from, to),
        ),
        [1, _] => isa.with_target_features(
            #[inline(always)]
            move || copy_transposed(isa, from, to),
        ),
        _ => copy_elements(from, to),
    }
}

#[inline(always)]
fn copy_rows<V: Vector>(isa: IsaToken<V>, from: Matrix<'_, V::Elem>, to: MatrixMut<'_, V::Elem>) {
    let &[rows, cols] = from.shape();
    let mut to = to.slice_axis(0, 0..rows);
    if cols == panel_width::<V>() {
        for row in 0..rows {
            for col in (0..V::TILE_VECTORS).map(|vector| vector * V::LANES) {
                to.store([row, col], from.load(isa, [row, col]));
            }
        }
        return;
    }
    for lanes in split_range_into_chunks(0..cols, V::LANES) {
        for row in 0..rows {
            to.store(
                [row, lanes.start],
                from.load_partial_lanes(isa, [row, lanes.start], lanes.len()),
            );
        }
    }
}

/// Copies a matrix with contiguous columns, transposing square blocks in registers.
#[inline(always)]
pub(crate) fn copy_transposed<V: Vector>(
    isa: IsaToken<V>,
    from: Matrix<'_, V::Elem>,
    mut to: MatrixMut<'_, V::Elem>,
) {
    #[inline(always)]
    fn transpose_block<V: Vector>(
        isa: IsaToken<V>,
        from: Matrix<'_, V::Elem>,
        mut to: MatrixMut<'_, V::Elem>,
        [rows, cols]: [usize; 2],
    ) {
        let mut vectors = [isa.splat_f64(0.0); 16];
        for (col, vector) in vectors[..V::LANES].iter_mut().enumerate() {
            if col < cols {
                *vector = from.transposed().load_partial_lanes(isa, [col, 0], rows);
            }
        }
        V::transpose(&mut vectors);
        for (row, &vector) in vectors[..V::LANES].iter().enumerate() {
            if row < rows {
                to.store([row, 0], vector);
            }
        }
    }

    for cols in split_range_into_chunks(0..from.shape()[1], V::LANES) {
        for rows in split_range_into_chunks(0..from.shape()[0], V::LANES) {
            let size = [rows.end - rows.start, cols.end - cols.start];
            let to = to.reborrow().submatrix(rows.clone(), cols.start..cols.start + V::LANES);
            let from = from.submatrix(rows, cols.clone());
            // A constant size keeps the block in registers.
            if size[0] == V::LANES && size[1] == V::LANES {
                transpose_block(isa, from, to, [V::LANES; 2]);
            } else {
                transpose_block(isa, from, to, size);
            }
        }
    }
}

fn copy_elements<T: Copy + Default>(from: Matrix<'_, T>, mut to: MatrixMut<'_, T>) {
    let &[rows, cols] = from.shape();
    for row in 0..rows {
        for col in 0..to.shape()[1] {
            to.set([row, col], if col < cols { from.get([row, col]) } else { T::default() });
        }
    }
}
