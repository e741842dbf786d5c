use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice::from_mut;

use tensor_core::{DType, Tensor};

use super::{for_each_case, iter_indices, round_to_eighths, run_at_all_thread_counts, to_f64_vec};
use crate::gemm::{GemmOutput, KOffsets, MatmulKernel, Panels, multiply_windows};
use crate::prepared::run_on_tensors;
use crate::simd::{FloatFma, IsaToken, Real};
use crate::strided_view::{StridedView, StridedViewMut};

#[test]
fn matmul_with_epilogue_matches_reference() {
    for_each_case(160, |case| {
        let mut size = [0; 3].map(|_| case.choose(&[1, 2, 5, 7, 16, 33, 70]));
        size[case.rng.below(3)] = case.choose(&[0, 9, 130, 300, 1100]);
        let ([m, k, n], batch) = (size, case.choose(&[&[][..], &[], &[], &[2]]));
        let shape = |rows, cols| [batch, &[rows, cols]].concat();
        let (mut a, mut b, mut out) = (
            case.random_permuted_tensor(&shape(m, k)),
            case.random_permuted_tensor(&shape(k, n)),
            case.random_row_padded_tensor(&shape(m, n)),
        );
        let bias_rows = case.choose(&[1, m]);
        let bias = case.random_bool().then(|| {
            case.random_row_padded_tensor(&[bias_rows, n]).broadcast_to(shape(m, n)).unwrap()
        });
        let (relu, may_round) = (case.random_bool(), case.random_bool());
        [&mut a, &mut b].into_iter().filter(|_| may_round).for_each(round_to_eighths);

        let (left, right, bias_values) =
            (to_f64_vec(&a), to_f64_vec(&b), bias.as_ref().map(to_f64_vec));
        let element = |(flat, [item, i, j]): (usize, [usize; 3])| {
            let dot: f64 =
                (0..k).map(|p| left[(item * m + i) * k + p] * right[(item * k + p) * n + j]).sum();
            let sum = dot + bias_values.as_ref().map_or(0.0, |bias_values| bias_values[flat]);
            if relu { sum.max(0.0) } else { sum }
        };
        let expected: Vec<_> =
            iter_indices([batch.iter().product(), m, n]).enumerate().map(element).collect();

        let kernel = MatmulKernel::new(case.dtype, a.layout(), b.layout(), out.layout())
            .with_bf16_rounding(may_round);
        let mut kernel = kernel.with_epilogue(bias.as_ref().map(Tensor::layout), relu);
        if let Some(pack) = case.random_bool().then(|| kernel.prepack_rhs()).flatten() {
            let mut packed = case.random_contiguous_tensor(&[pack.len()]);
            run_at_all_thread_counts(&pack, &[&b], from_mut(&mut packed));
            b = packed;
        }
        run_at_all_thread_counts(
            &kernel,
            &[&a, &b].into_iter().chain(&bias).collect::<Vec<_>>(),
            from_mut(&mut out),
        );
        case.assert_close("matmul", &out, &expected);
    });
}

#[test]
#[should_panic = "the kernel was prepared for"]
fn kernel_panics_on_mismatched_operand_layout() {
    let [mut small, large] = [2, 3].map(|len| Tensor::zeros(DType::F32, [len, len]).unwrap());
    let kernel = MatmulKernel::new(DType::F32, large.layout(), large.layout(), large.layout());
    run_on_tensors(&kernel, &[large.view(), large.view()], &mut [small.view_mut().unwrap()]);
}

#[test]
fn microkernel_panics_on_undersized_operands() {
    type Portable = <f32 as Real>::Portable;
    // m = 2, k = 3 with stride 2, and n = 9: a full panel and one more vector.
    let is_accepted = |pixel_count: usize, window_count: usize, [depth, cols]: [usize; 2]| {
        let (pixels, right, mut out) = (vec![0.0; pixel_count], vec![0.0; depth * cols], [0.0; 18]);
        let right = Panels::<Portable>::from_strided(
            StridedView::from(&right[..]).unflatten(0, [depth, cols]),
        );
        let target = GemmOutput::new(StridedViewMut::from(&mut out[..]).unflatten(0, [2, 9]));
        let k_offsets = KOffsets { starts: &[1], len: 3, step: 2 };
        let multiply = || {
            multiply_windows(
                IsaToken::new(),
                FloatFma,
                &pixels,
                0..window_count,
                k_offsets,
                &right,
                target,
            )
        };
        catch_unwind(AssertUnwindSafe(multiply)).is_ok()
    };
    assert!(is_accepted(7, 2, [3, 12]));
    assert!(!is_accepted(6, 2, [3, 12]) && !is_accepted(7, 1, [3, 12]));
    assert!([[2, 12], [3, 11], [3, 8], [3, 4]].iter().all(|&right| !is_accepted(7, 2, right)));
}
