//! Kernels that are prepared once for given layouts and then run many times.

mod kernel;
mod run;

use smallvec::SmallVec;
use tensor_core::{DType, Error, Layout, Result, Shape, Tensor, TensorView, TensorViewMut};

use crate::simd::{IsaToken, Vector};
use crate::strided_view::Matrix;

pub(crate) use kernel::{Bias, Kernel, Signature};
pub use run::PreparedKernel;
pub(crate) use run::{Operands, run_on_tensors};

/// Returns the dtype in which `op` computes on floats of `dtype`.
pub(crate) fn select_compute_dtype(op: &'static str, dtype: DType) -> Result<DType> {
    match dtype {
        DType::F64 => Ok(DType::F64),
        _ if dtype.is_float() => Ok(DType::F32),
        _ => Err(Error::UnsupportedDType { op, dtype }),
    }
}

/// A layout that a kernel requires of an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MemoryFormat {
    /// Any strides.
    Any,
    /// The last axis has unit stride.
    ContiguousRows,
    /// `[N, C, H, W]` with unit channel stride, and a uniform stride between pixels.
    ChannelsLast,
    /// `[outputs, inputs, H, W]`, stored contiguously as `[H, W, inputs, outputs]`.
    Filters,
}

impl MemoryFormat {
    /// Returns whether `layout` satisfies this format without a copy.
    pub fn accepts_layout(self, layout: &Layout) -> bool {
        let (shape, strides) = (layout.shape(), layout.strides());
        let has_unit_stride = |axis: usize| shape[axis] == 1 || strides[axis] == 1;
        match self {
            Self::Any => true,
            Self::ContiguousRows => shape.is_empty() || has_unit_stride(shape.len() - 1),
            Self::ChannelsLast => {
                let has_uniform_pixel_stride =
                    shape[2..].contains(&1) || strides[2] == strides[3] * shape[3] as isize;
                has_unit_stride(1) && has_uniform_pixel_stride
            }
            Self::Filters => {
                layout.permute(&[2, 3, 1, 0]).is_ok_and(|stored| stored.is_contiguous())
            }
        }
    }

    /// Returns the layout of `shape` that is contiguous in this format.
    pub fn contiguous_layout(self, shape: &[usize]) -> Layout {
        let (stored, axes) = self.storage_shape_and_axes(shape);
        Layout::contiguous(stored).permute(&axes).expect("`axes` must be a permutation")
    }

    fn allocate_zeros(self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let (stored, axes) = self.storage_shape_and_axes(shape);
        Tensor::zeros(dtype, stored)?.permute(&axes)
    }

    /// Returns the shape in memory, and the permutation that converts it to `shape`.
    fn storage_shape_and_axes(self, shape: &[usize]) -> (Shape, SmallVec<usize, 6>) {
        match (self, shape) {
            (Self::ChannelsLast, &[n, c, h, w]) => {
                ([n, h, w, c].into(), SmallVec::from([0, 3, 1, 2]))
            }
            (Self::Filters, &[o, c, h, w]) => ([h, w, c, o].into(), SmallVec::from([3, 2, 0, 1])),
            _ => (shape.into(), (0..shape.len()).collect()),
        }
    }
}

/// Prepares a kernel and runs it once, copying any tensor whose dtype or format it does not accept.
/// `prepare` receives the layouts of the inputs, followed by that of the output.
pub(crate) fn prepare_and_run<K: Kernel>(
    dtype: DType,
    inputs: &[(&TensorView<'_>, MemoryFormat)],
    (out, out_format): (&mut TensorViewMut<'_>, MemoryFormat),
    prepare: impl FnOnce(&[&Layout]) -> K,
) -> Result<()> {
    let allocate_if_incompatible = |actual: DType, layout: &Layout, format: MemoryFormat| {
        let usable = actual == dtype && format.accepts_layout(layout);
        (!usable).then(|| format.allocate_zeros(dtype, layout.shape())).transpose()
    };
    let mut copies = SmallVec::<Option<Tensor>, 3>::new();
    for &(input, format) in inputs {
        let mut copy = allocate_if_incompatible(input.dtype(), input.layout(), format)?;
        if let Some(copy) = &mut copy {
            copy.view_mut()?.assign(input)?;
        }
        copies.push(copy);
    }
    let inputs = inputs.iter().zip(&copies);
    let inputs = inputs.map(|((input, _), copy)| copy.as_ref().map_or(input.view(), Tensor::view));
    let inputs: SmallVec<_, 3> = inputs.collect();

    let run = |out: &mut TensorViewMut<'_>| {
        let layouts = inputs.iter().map(TensorView::layout).chain([out.layout()]);
        let kernel = prepare(&layouts.collect::<SmallVec<_, 4>>());
        run_on_tensors(&kernel, &inputs, std::slice::from_mut(out));
    };
    let Some(mut result) = allocate_if_incompatible(out.dtype(), out.layout(), out_format)? else {
        run(out);
        return Ok(());
    };
    run(&mut result.view_mut()?);
    out.assign(&result)
}

/// Returns partition `index` of `0..len`, split into `parts` nearly equal ranges.
#[inline]
pub fn partition_range(len: usize, parts: usize, index: usize) -> std::ops::Range<usize> {
    len * index / parts..len * (index + 1) / parts
}

/// Splits `range` into consecutive chunks of at most `size`.
#[inline]
pub(crate) fn split_range_into_chunks(
    range: std::ops::Range<usize>,
    size: usize,
) -> impl Iterator<Item = std::ops::Range<usize>> {
    let mut start = range.start;
    std::iter::from_fn(move || {
        let chunk = start..range.end.min(start + size);
        start = chunk.end;
        (!chunk.is_empty()).then_some(chunk)
    })
}

/// Calls `body` with the start and lane count of each vector in `len` elements. `body` is compiled
/// once for full vectors, which need no masks, and once for the tail.
#[inline(always)]
pub(crate) fn for_each_vector<V: Vector>(len: usize, mut body: impl FnMut(usize, usize)) {
    let mut start = 0;
    // This matches the form of a view's bounds check, so the compiler can remove that check.
    while V::LANES <= len && start <= len - V::LANES {
        body(start, V::LANES);
        start += V::LANES;
    }
    if start < len {
        body(start, len - start);
    }
}

/// Returns whether `matrix`, whose rows must be contiguous, has an infinity or a NaN.
pub(crate) fn contains_non_finite<V: Vector>(
    isa: IsaToken<V>,
    matrix: Matrix<'_, V::Elem>,
) -> bool {
    isa.with_target_features(
        #[inline(always)]
        || {
            // Zero times an element is NaN exactly if the element is not finite.
            let zero = isa.splat_f64(0.0);
            let mut total = zero;
            for row in (0..matrix.shape()[0]).map(|row| matrix.row(row)) {
                let mut row_total = zero;
                for_each_vector::<V>(
                    row.len(),
                    #[inline(always)]
                    |offset, lanes| {
                        let elements = isa.load_partial(&row[offset..offset + lanes]);
                        row_total = elements.mul_add(zero, row_total);
                    },
                );
                total = total + row_total;
            }
            V::any(total.ne(zero))
        },
    )
}

#[cfg(test)]
mod tests;
