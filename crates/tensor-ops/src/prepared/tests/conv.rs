use tensor_core::{Result, Tensor, TensorViewMut};

use super::{
    TestCase, assert_thread_count_invariant, flatten_index, for_each_case, iter_indices,
    round_to_eighths, to_f64_vec,
};
use crate::conv::*;
use crate::simd::has_bf16_dot;

const WINOGRAD: ConvOptions = ConvOptions { allows_winograd: true, allows_bf16: false };

/// Returns a random window, an input shape, and the output height and width.
fn generate_conv_geometry(
    case: &mut TestCase,
    channels: usize,
) -> (Window, [usize; 4], [usize; 2]) {
    let mut pair = |choices: &[usize]| [0; 2].map(|_| case.choose(choices));
    let (size, image) = (pair(&[1, 2, 3, 3]), pair(&[1, 4, 8, 11]));
    let mut window = Window {
        size,
        stride: pair(&[1, 1, 2, 3]),
        dilation: pair(&[1, 1, 2]),
        pad_before: pair(&[0, 1, 2]),
    };
    match case.rng.below(4) {
        0 => window = Window { size: [2, 2], stride: [2, 2], dilation: [1, 1], pad_before: [0, 0] },
        1 => window = Window { size: [3, 3], stride: [1, 1], dilation: [1, 1], ..window },
        _ => {}
    }
    let grid = [0, 1].map(|axis| {
        let padded = image[axis] + window.pad_before[axis] + case.choose(&[0, 0, 1]);
        padded.saturating_sub(window.span(axis, 1)) / window.stride[axis] + 1
    });
    (window, [case.choose(&[1, 3]), channels, image[0], image[1]], grid)
}

fn check_kernel_output(
    case: &mut TestCase,
    label: &str,
    shape: [usize; 4],
    expected: &[f64],
    kernel: impl Fn(&mut TensorViewMut<'_>) -> Result<()>,
) {
    let mut out = case.random_permuted_tensor(&shape);
    assert_thread_count_invariant(|| {
        kernel(&mut out.view_mut().unwrap()).unwrap();
        to_f64_vec(&out)
    });
    case.assert_close(label, &out, expected);
}

#[test]
fn convolution_and_gradients_match_reference() {
    for_each_case(48, |case| {
        let groups = case.choose(&[1, 1, 1, 2, 18, 70]);
        let [inputs, outputs] =
            [0; 2].map(|_| if groups > 2 { 1 } else { case.choose(&[1, 3, 16, 21]) });
        let (mut window, mut x_shape, [mut height, mut width]) =
            generate_conv_geometry(case, groups * inputs);
        if inputs.min(outputs) >= 16 {
            // Large enough for Winograd, with unit stride and dilation.
            window = Window { size: [3, 3], stride: [1, 1], dilation: [1, 1], ..window };
            x_shape[2..].copy_from_slice(&[case.choose(&[13, 14]), case.choose(&[12, 13])]);
            [height, width] =
                [0, 1].map(|axis| x_shape[axis + 2] + 2 * window.pad_before[axis] - 2);
        }
        check_convolution(case, (window, WINOGRAD), [groups, outputs], x_shape, [height, width]);
    });
}

#[test]
fn bf16_convolution_and_gradients_match_reference() {
    for_each_case(24, |case| {
        let (groups, channels) =
            (case.choose(&[1, 1, 2]), [0; 2].map(|_| case.choose(&[16, 18, 21])));
        let (window, x_shape, grid) = generate_conv_geometry(case, groups * channels[0]);
        let options = ConvOptions { allows_bf16: true, ..WINOGRAD };
        check_convolution(case, (window, options), [groups, channels[1]], x_shape, grid);
    });
}

#[test]
fn bf16_convolution_rounds_only_with_bf16_dot_products() {
    for_each_case(1, |case| {
        let window = Window { size: [1, 1], stride: [1, 1], dilation: [1, 1], pad_before: [0, 0] };
        let (value, options) = (1.0 + 1.0 / 1024.0, ConvOptions { allows_bf16: true, ..WINOGRAD });
        let x = Tensor::from_vec(vec![value as f32; 256], [16, 16, 1, 1]).unwrap();
        let x = &x.view();
        let expected = [16.0 * if has_bf16_dot(case.dtype) { 1.0 } else { value * value }; 256];
        for kernel in [conv, conv_input_grad, conv_weight_grad] {
            check_kernel_output(case, "result", [16, 16, 1, 1], &expected, |out| {
                kernel(&window, 1, options, x, x, out)
            });
        }
    });
}

#[test]
fn unpadded_channels_last_input_is_convolved_without_staging() {
    for_each_case(6, |case| {
        let (size, [channels, outputs, side]) = (case.choose(&[1, 2]), [5, 3, 6]);
        let window =
            Window { size: [size; 2], stride: [1; 2], dilation: [1; 2], pad_before: [0; 2] };
        let x = case
            .random_contiguous_tensor(&[2, side, side, channels])
            .permute([0, 3, 1, 2])
            .unwrap();
        let w = case.random_contiguous_tensor(&[outputs, channels, size, size]);
        let (xs, ws, shape) =
            (to_f64_vec(&x), to_f64_vec(&w), [2, outputs, side + 1 - size, side + 1 - size]);
        let compute_element = |[n, o, row, col]: [usize; 4]| {
            let term = |[c, i, j]: [usize; 3]| {
                xs[flatten_index([2, channels, side, side], [n, c, row + i, col + j])]
                    * ws[flatten_index([outputs, channels, size, size], [o, c, i, j])]
            };
            iter_indices([channels, size, size]).map(term).sum()
        };
        let expected: Vec<f64> = iter_indices(shape).map(compute_element).collect();
        check_kernel_output(case, "y", shape, &expected, |out| {
            conv(&window, 1, WINOGRAD, &x.view(), &w.view(), out)
        });
    });
}

#[test]
fn segmented_1d_convolution_matches_reference() {
    for_each_case(12, |case| {
        let (groups, inputs, outputs) = case.choose(&[(1, 20, 9), (2, 9, 12), (24, 1, 1)]);
        let [size, stride, dilation, pad] =
            [&[1, 2, 5][..], &[1, 2, 3, 4], &[1, 3], &[0, 4]].map(|choices| case.choose(choices));
        let window = Window {
            size: [1, size],
            stride: [1, stride],
            dilation: [1, dilation],
            pad_before: [0, pad],
        };
        let len = 2000 + case.rng.below(8);
        let windows = (len + 2 * pad - window.span(1, 1)) / stride + 1;
        check_convolution(
            case,
            (window, WINOGRAD),
            [groups, outputs],
            [1, groups * inputs, 1, len],
            [1, windows],
        );
    });
}

/// Checks a convolution and both gradients, with `outputs` channels per group.
fn check_convolution(
    case: &mut TestCase,
    (window, options): (Window, ConvOptions),
    [groups, outputs]: [usize; 2],
    x_shape: [usize; 4],
    [height, width]: [usize; 2],
) {
    let inputs = x_shape[1] / groups;
    let w_shape = [groups * outputs, inputs, window.size[0], window.size[1]];
    let y_shape = [x_shape[0], groups * outputs, height, width];
    let mut tensors = [x_shape, w_shape, y_shape].map(|shape| case.random_permuted_tensor(&shape));
    tensors.iter_mut().filter(|_| options.allows_bf16).for_each(round_to_eighths);
    let [x, w, dy] = &tensors;
    let [xs, ws, dys] = tensors.each_ref().map(to_f64_vec);
    let [mut dx, mut dw, mut y] = tensors.each_ref().map(|tensor| vec![0.0; tensor.len()]);
    for (y_index, [n, o, row, col]) in iter_indices(y_shape).enumerate() {
        for [c, i, j] in iter_indices([inputs, window.size[0], window.size[1]]) {
            if let Some((row, col)) =
                window.source(0, row, i, x_shape[2]).zip(window.source(1, col, j, x_shape[3]))
            {
                let (x_index, w_index) = (
                    flatten_index(x_shape, [n, o / outputs * inputs + c, row, col]),
                    flatten_index(w_shape, [o, c, i, j]),
                );
                y[y_index] += xs[x_index] * ws[w_index];
                dx[x_index] += dys[y_index] * ws[w_index];
                dw[w_index] += dys[y_index] * xs[x_index];
            }
        }
    }
    let (x, w, dy) = (&x.view(), &w.view(), &dy.view());
    check_kernel_output(case, "y", y_shape, &y, |out| conv(&window, groups, options, x, w, out));
    check_kernel_output(case, "dx", x_shape, &dx, |out| {
        conv_input_grad(&window, groups, options, dy, w, out)
    });
    check_kernel_output(case, "dw", w_shape, &dw, |out| {
        conv_weight_grad(&window, groups, options, x, dy, out)
    });
}

#[test]
fn max_pool_scatter_and_gather_select_first_maximum() {
    for_each_case(60, |case| {
        let channels = case.choose(&[1, 5, 16, 35]);
        let (window, x_shape, [height, width]) = generate_conv_geometry(case, channels);
        let y_shape = [x_shape[0], channels, height, width];
        let (t, dy) =
            (case.random_permuted_tensor(&x_shape), case.random_permuted_tensor(&y_shape));
        // Few distinct values, so that ties are common.
        let xs: Vec<_> = (0..t.len()).map(|_| case.rng.below(4) as f64 - 5.0).collect();
        let x = Tensor::from_slice(&xs, x_shape).unwrap().cast(case.dtype).unwrap();
        let (ts, dys, mut dx) = (to_f64_vec(&t), to_f64_vec(&dy), vec![0.0; t.len()]);
        let (mut y, mut picked) = (Vec::new(), Vec::new());
        for (y_index, [n, c, row, col]) in iter_indices(y_shape).enumerate() {
            let taps = iter_indices(window.size).filter_map(|[i, j]| {
                Some(flatten_index(
                    x_shape,
                    [
                        n,
                        c,
                        window.source(0, row, i, x_shape[2])?,
                        window.source(1, col, j, x_shape[3])?,
                    ],
                ))
            });
            let best = taps.reduce(|best, tap| if xs[tap] > xs[best] { tap } else { best });
            y.push(best.map_or(f64::NEG_INFINITY, |best| xs[best]));
            picked.push(best.map_or(0.0, |best| ts[best]));
            best.into_iter().for_each(|best| dx[best] += dys[y_index]);
        }
        let (x, t, dy) = (&x.view(), &t.view(), &dy.view());
        check_kernel_output(case, "y", y_shape, &y, |out| max_pool(&window, x, out));
        check_kernel_output(case, "dx", x_shape, &dx, |out| max_pool_scatter(&window, x, dy, out));
        check_kernel_output(case, "picked", y_shape, &picked, |out| {
            max_pool_gather(&window, x, t, out)
        });
    });
}

#[test]
fn max_pool_propagates_nan_from_any_tap() {
    let window = Window { size: [1, 3], stride: [1, 3], dilation: [1, 1], pad_before: [0, 0] };
    let nan = f32::NAN;
    let x =
        Tensor::from_vec(vec![nan, 1.0, 2.0, 1.0, nan, 2.0, 2.0, 1.0, nan], [1, 1, 1, 9]).unwrap();
    let mut out = Tensor::zeros(x.dtype(), [1, 1, 1, 3]).unwrap();
    max_pool(&window, &x.view(), &mut out.view_mut().unwrap()).unwrap();
    assert!(to_f64_vec(&out).iter().all(|y| y.is_nan()));
}

#[test]
fn empty_axes_produce_reduction_identity() {
    let window = Window { size: [3, 3], stride: [1, 1], dilation: [1, 1], pad_before: [1, 1] };
    for_each_case(2, |case| {
        for (empty, groups) in (0..7).flat_map(|empty| [(empty, 1), (empty, 8)]) {
            let mut dims = [2, 8 / groups, 8, 4, 4, 4, 4];
            dims[empty] = 0;
            let [images, inputs, outputs, height, width, rows, cols] = dims;
            let shapes @ [x_shape, w_shape, y_shape] = [
                [images, groups * inputs, height, width],
                [outputs, inputs, 3, 3],
                [images, outputs, rows, cols],
            ];
            let tensors = shapes.map(|shape| case.random_permuted_tensor(&shape));
            let [x, w, dy] = &tensors.each_ref().map(Tensor::view);
            let [dx, dw, y] = tensors.each_ref().map(|tensor| vec![0.0; tensor.len()]);
            check_kernel_output(case, "y", y_shape, &y, |out| {
                conv(&window, groups, WINOGRAD, x, w, out)
            });
            check_kernel_output(case, "dx", x_shape, &dx, |out| {
                conv_input_grad(&window, groups, WINOGRAD, dy, w, out)
            });
            check_kernel_output(case, "dw", w_shape, &dw, |out| {
                conv_weight_grad(&window, groups, WINOGRAD, x, dy, out)
            });
            if groups * inputs == outputs {
                let lowest = vec![f64::NEG_INFINITY; y.len()];
                check_kernel_output(case, "max", y_shape, &lowest, |out| max_pool(&window, x, out));
                check_kernel_output(case, "dx", x_shape, &dx, |out| {
                    max_pool_scatter(&window, x, dy, out)
                });
                check_kernel_output(case, "picked", y_shape, &y, |out| {
                    max_pool_gather(&window, x, x, out)
                });
            }
        }
    });
}
