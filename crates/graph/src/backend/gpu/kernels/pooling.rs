//! Sliding-window kernels: max pooling and col2im. Tensors are channels-last: `[N, H, W, C]`.

use super::tensor::{Point, Tensor, unflatten};
use super::{GeneratedKernel, KernelRequest};
use crate::backend::gpu::ir::{Builder, Type, Value, combine, get_identity};
use crate::ir::{ReduceOp, Window};
use crate::optimize::fuse::compute_dtype;

/// Loops over at most this many taps of an axis are unrolled.
const MAX_UNROLLED_TAPS: usize = 3;

/// A point, and whether it is inside its tensor.
pub(super) type Located<'b> = (Point<'b>, Value<'b>);

/// Declares the indices that `window` can give beyond an image.
pub(super) fn reserve_window_indices(builder: &Builder, window: &Window) {
    for axis in 0..2 {
        let span = window.size[axis].saturating_mul(window.dilation[axis]);
        builder.reserve_index(span.max(window.stride[axis]).max(window.pad_before[axis]));
    }
}

/// Returns the pixel of `image` that `tap` of the window at `position` reads.
pub(super) fn locate_pixel<'b>(
    window: &Window,
    image: &Tensor<'b>,
    position: &[Value<'b>],
    tap: [Value<'b>; 2],
) -> Located<'b> {
    let (mut pixel, mut is_inside) = (position.to_vec(), image.builder.boolean(true));
    for axis in 0..2 {
        let index = position[1 + axis] * window.stride[axis] + tap[axis] * window.dilation[axis]
            - window.pad_before[axis];
        is_inside = is_inside & index.is_within(image.dims[1 + axis]);
        pixel[1 + axis] = is_inside.select(index, 0);
    }
    (pixel, is_inside)
}

/// Returns the position in `windows` of the window whose `tap` reads `pixel`.
pub(super) fn locate_window<'b>(
    window: &Window,
    windows: &Tensor<'b>,
    pixel: &[Value<'b>],
    tap: [Value<'b>; 2],
) -> Located<'b> {
    let (mut position, mut is_inside) = (pixel.to_vec(), windows.builder.boolean(true));
    for axis in 0..2 {
        let start = pixel[1 + axis] + window.pad_before[axis] - tap[axis] * window.dilation[axis];
        let index = start.max(0) / window.stride[axis];
        is_inside = is_inside
            & (index * window.stride[axis]).equal(start)
            & index.less(windows.dims[1 + axis]);
        position[1 + axis] = is_inside.select(index, 0);
    }
    (position, is_inside)
}

fn for_each_tap<'b>(builder: &'b Builder, window: &Window, visit: impl FnOnce([Value<'b>; 2])) {
    reserve_window_indices(builder, window);
    let [rows, columns] = window.size.map(|len| builder.index(0)..builder.index(len));
    builder.run_for(rows, 1, MAX_UNROLLED_TAPS, |row| {
        builder.run_for(columns, 1, MAX_UNROLLED_TAPS, |column| visit([row, column]));
    });
}

/// The first maximum or NaN in a window.
struct Maximum<'b> {
    value: Value<'b>,
    /// The row-major index of its pixel in the image, or -1 if the window is all padding.
    index: Value<'b>,
}

/// Returns the maxima of `count` channels of the window at `position`.
fn find_first_maxima<'b>(
    window: &Window,
    x: &Tensor<'b>,
    position: &[Value<'b>],
    count: usize,
) -> Vec<Maximum<'b>> {
    let (builder, dtype) = (x.builder, compute_dtype(x.dtype()).unwrap_or(x.dtype()));
    let initial = [get_identity(builder, ReduceOp::Max, dtype), builder.integer(Type::Index, -1)];
    let maxima: Vec<_> = (0..count).map(|_| initial.map(|x| builder.variable(x))).collect();
    for_each_tap(builder, window, |tap| {
        let (pixel, is_inside) = locate_pixel(window, x, position, tap);
        for ([maximum, index], value) in maxima.iter().zip(x.load_row(&pixel, count, is_inside)) {
            let old = maximum.get();
            let is_better =
                is_inside & (index.get().less(0) | (!old.is_nan() & !old.greater_equal(value)));
            maximum.set(is_better.select(value, old));
            index.set(is_better.select(pixel[1] * x.dims[2] + pixel[2], index.get()));
        }
    });
    maxima.iter().map(|[value, index]| Maximum { value: value.get(), index: index.get() }).collect()
}

/// Sums the `count` values of `terms` over the windows that contain `pixel`. It gets a window's position,
/// and the tap.
fn sum_over_windows<'b>(
    window: &Window,
    windows: &Tensor<'b>,
    (pixel, count): (&[Value<'b>], usize),
    terms: impl FnOnce(Point<'b>, [Value<'b>; 2]) -> Vec<Value<'b>>,
) -> Vec<Value<'b>> {
    let builder = windows.builder;
    let zero = builder.integer(compute_dtype(windows.dtype()).unwrap_or(windows.dtype()), 0);
    let sums: Vec<_> = (0..count).map(|_| builder.variable(zero)).collect();
    for_each_tap(builder, window, |tap| {
        let (position, is_inside) = locate_window(window, windows, pixel, tap);
        builder.run_if(is_inside, || {
            for (sum, term) in sums.iter().zip(terms(position, tap)) {
                sum.set(combine(ReduceOp::Sum, sum.get(), term));
            }
        });
    });
    sums.iter().map(|sum| sum.get()).collect()
}

pub(crate) fn generate_max_pool(request: KernelRequest<'_>, window: &Window) -> GeneratedKernel {
    request.generate_chunked_fill(|tensors, position, count| {
        find_first_maxima(window, &tensors[0], position, count).iter().map(|x| x.value).collect()
    })
}

pub(crate) fn generate_max_pool_gather(
    request: KernelRequest<'_>,
    window: &Window,
) -> GeneratedKernel {
    request.generate_fill(|tensors, position| {
        let index = find_first_maxima(window, &tensors[0], position, 1)[0].index;
        let pixel = unflatten(index.max(0), &tensors[0].dims[1..3]);
        tensors[1].load_if(&[position[0], pixel[0], pixel[1], position[3]], index.greater_equal(0))
    })
}

/// Generates a kernel that stores the [`Maximum::index`] of each window.
pub(crate) fn generate_max_pool_indices(
    request: KernelRequest<'_>,
    window: &Window,
) -> GeneratedKernel {
    request.generate_chunked_fill(|tensors, position, count| {
        find_first_maxima(window, &tensors[0], position, count).iter().map(|x| x.index).collect()
    })
}

/// Generates the gradient of max pooling. Its inputs are those indices, and the output's gradient.
pub(crate) fn generate_max_pool_scatter(
    request: KernelRequest<'_>,
    window: &Window,
) -> GeneratedKernel {
    request.generate_chunked_fill(|tensors, pixel, count| {
        let index = (pixel[1] * tensors[2].dims[2] + pixel[2]).convert(tensors[0].dtype());
        sum_over_windows(window, &tensors[1], (pixel, count), |position, _| {
            let [indices, gradients] =
                [0, 1].map(|x| tensors[x].load_row(&position, count, index.builder.boolean(true)));
            indices.iter().zip(gradients).map(|(x, term)| x.equal(index).select(term, 0)).collect()
        })
    })
}

/// Generates col2im. Its input is `[N, H, W, C, window height, window width]`.
pub(crate) fn generate_fold(request: KernelRequest<'_>, window: &Window) -> GeneratedKernel {
    request.generate_fill(|tensors, pixel| {
        sum_over_windows(window, &tensors[0], (pixel, 1), |position, tap| {
            vec![tensors[0].load(&[&position[..], &tap].concat()).upcast()]
        })[0]
    })
}
