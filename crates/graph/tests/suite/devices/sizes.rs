//! Ops at sizes on both sides of each device's kernel selection thresholds.

use tensor_graph::prelude::*;
use tensor_graph::{Precision, ScatterMode};

use super::{GraphFixture, get_test_device};
use crate::support::max_relative_error;

#[test]
fn matmul_matches_interpreter_across_shapes_and_dtypes() {
    let t = GraphFixture::new();
    let mut outputs = Vec::new();
    for (dtype, [batch, rows, inner_dim, columns]) in [
        (F32, [1, 70, 3, 50]),
        (F64, [40, 3, 19, 5]),
        (F32, [9, 1, 700, 5]),
        (F32, [1, 37, 45, 21]),
        (F64, [3, 17, 16, 33]),
        (F32, [1, 9, 5000, 7]),
        (F32, [1, 530, 21, 510]),
        (F64, [1, 17000, 9, 16]),
        (F32, [1, 30, 17, 9000]),
        (I32, [2, 20, 30, 20]),
        (I8, [1, 520, 9, 520]),
        (BF16, [1, 9, 3000, 7]),
        (F16, [2, 18, 20, 5]),
    ] {
        let (a, b) = (
            t.add_random_input(dtype, &[batch, rows, inner_dim]),
            t.add_random_input(dtype, &[batch, columns, inner_dim]).t(),
        );
        outputs.push((a.matmul(b) + t.add_random_input(dtype, &[columns])).relu());
        outputs
            .push(b.t().matmul(a.flip(1).t()) + t.add_random_input(dtype, &[batch, columns, rows]));
    }
    t.assert_matches_interpreter(&outputs);
}

#[test]
fn large_matmul_of_strided_views_matches_interpreter() {
    let t = GraphFixture::new();
    let (a, b) = (t.add_random_input(F32, &[330, 331]), t.add_random_input(F32, &[330, 330]));
    let heads = t.add_random_input(F64, &[2, 130, 2, 512]).transpose(1, 2);
    let stack = t.add_random_input(F32, &[3, 110, 330]);
    t.assert_matches_interpreter(&[
        (a.slice(1, 1..).matmul(b.t()) + b.index(0, 0)).relu(),
        a.t().matmul(b.flip(0)),
        heads.matmul(heads.t()),
        stack.matmul(b.unsqueeze(0).broadcast_to([3, 330, 330])),
        a.t().cast(BF16).matmul(b.cast(BF16)),
    ]);
}

#[test]
fn precision_option_bounds_large_matmul_error() {
    let t = GraphFixture::new();
    let (a, b) = (t.add_random_input(F32, &[330, 330]), t.add_random_input(F32, &[330, 330]));
    let outputs = [a.tanh().t().matmul(b), a.tanh()];
    let exact = t.run_program(t.g.program(outputs).optimize(false)).unwrap();
    for (precision, bits) in [(Precision::Exact, 18), (Precision::Tf32, 10), (Precision::Bf16, 7)] {
        let actual = t
            .run_program(t.g.program(outputs).device(get_test_device().precision(precision)))
            .unwrap();
        let (error, bound) = (max_relative_error(&actual[0], &exact[0]), 0.5_f64.powi(bits));
        assert!(error < bound, "the error {error} with {precision:?} exceeds {bound}");
        let rounds = super::is_cuda_test_device() && precision != Precision::Exact;
        assert!(!rounds || error > bound / 32.0, "{precision:?} was not used");
        assert!(
            max_relative_error(&actual[1], &exact[1]) < 1e-6,
            "only matmul operands may be rounded"
        );
    }
}

#[test]
fn conv_and_pool_gradients_match_interpreter() {
    let t = GraphFixture::new();
    let mut outputs = Vec::new();
    for (image, filters, conv_options) in [
        ([2, 3, 9, 8], [5, 3, 3, 2], Sliding::new().stride([2, 1]).padding(1)),
        ([2, 6, 11, 11], [4, 3, 3, 3], Sliding::new().groups(2).dilation(2)),
        ([3, 12, 15, 15], [12, 1, 3, 3], Sliding::new().groups(12).stride(2).padding(1)),
        ([4, 20, 7, 7], [24, 20, 1, 1], Sliding::new()),
        ([9, 17, 30, 30], [33, 17, 3, 3], Sliding::new().padding(1)),
    ] {
        let (x, w) = (t.add_random_input(F32, &image), t.add_random_input(F32, &filters));
        let y = x.conv(w, conv_options);
        let loss = (y * t.add_random_input(F32, &y.shape().unwrap().fixed().unwrap())).sum(..);
        outputs.extend([y.relu(), loss.grad(x).unwrap(), loss.grad(w).unwrap()]);
    }
    // Small integers tie often, and the first maximum must be selected.
    let x = t.add_uniform_input(I32, &[2, 5, 9, 10], [0.0, 4.0]).cast(F32).variable();
    let overlapping = Sliding::new().stride(2).padding(1);
    for y in [x.max_pool(3, overlapping), x.avg_pool(3, overlapping)] {
        outputs.extend([y, y.square().sum(..).grad(x).unwrap()]);
    }
    t.assert_matches_interpreter(&outputs);
}

#[test]
fn reductions_match_interpreter_on_long_and_short_axes() {
    let t = GraphFixture::new();
    let mut outputs = Vec::new();
    for shape in [[3, 70001], [70001, 3], [130, 300], [5, 7], [600, 40]] {
        let x = t.add_random_input(F32, &shape);
        let centred = x - x.mean(keep(0));
        let mixed = (centred.softmax(1) * x).sum(0) + centred.square().max(0);
        outputs.extend([
            x.abs().sum(..),
            x.min(1),
            mixed,
            x.log_softmax(0),
            x.argmax(0),
            x.argmin(1),
        ]);
        let integers = (x * 50.0).cast(I16);
        outputs.extend([
            integers.sum(0),
            integers.max(1),
            integers.argmax(1),
            integers.cumsum(1),
            x.cumsum(0),
        ]);
    }
    t.assert_matches_interpreter(&outputs);
}

#[test]
fn sorts_are_stable_at_any_length() {
    let t = GraphFixture::new();
    let mut outputs = Vec::new();
    for (dtype, shape) in [(F32, [3, 5]), (I8, [2, 65]), (F64, [2, 4500]), (U16, [600, 3])] {
        let x = t.add_random_input(dtype, &shape);
        let x = if dtype.is_float() { (x * 9.0).round().sqrt() } else { x };
        outputs.extend([x.argsort(1), x.argsort_descending(0), x.argsort_descending(1)]);
    }
    t.assert_matches_interpreter(&outputs);
}

#[test]
fn scatter_matches_interpreter_across_update_counts() {
    let t = GraphFixture::new();
    let mut outputs = Vec::new();
    for [rows, update_count, width] in
        [[7, 5, 3], [6, 400, 9], [300, 5000, 8], [5, 9000, 21], [3, 40000, 2]]
    {
        let (table, row_indices) = (
            t.add_random_input(F32, &[rows, width]),
            t.add_uniform_input(I64, &[update_count], [0.0, rows as f64]),
        );
        let values = t.add_random_input(F32, &[update_count, width]);
        outputs.push((table.take(0, row_indices) * values).sum(..).grad(table).unwrap());
        let (targets, weights) = (
            t.add_uniform_input(I64, &[update_count], [0.0, rows as f64]),
            t.add_random_input(F32, &[update_count, 1]),
        );
        let targets = targets.flip(0).unsqueeze(1).broadcast_to([update_count, width]);
        let messages = table.take(0, row_indices) * weights;
        outputs.push(t.g.zeros(F32, [rows, width]).scatter(0, targets, messages, ScatterMode::Add));
        let element_indices = t.add_uniform_input(I64, &[update_count, width], [0.0, rows as f64]);
        for mode in [ScatterMode::Add, ScatterMode::Replace] {
            outputs.push(table.t().scatter(1, element_indices.t(), values.t(), mode));
            outputs.push((table * 9.0).cast(I32).scatter(
                0,
                element_indices,
                (values * 9.0).cast(I32),
                mode,
            ));
        }
        outputs.push(element_indices.take(0, row_indices.minimum(update_count - 1)));
    }
    t.assert_matches_interpreter(&outputs);
}

#[test]
fn scatters_of_gathers_match_interpreter_with_skewed_indices() {
    let (t, [rows, update_count]) = (GraphFixture::new(), [700, 3001]);
    let (table, skewed) = (
        t.add_random_input(F32, &[rows, 8]),
        t.add_uniform_input(F32, &[update_count], [0.0, 1.0]).pow(12.0),
    );
    let (targets, sources) = (
        (skewed * rows as f64).cast(I64).minimum(rows - 1),
        t.add_uniform_input(I64, &[update_count], [0.0, rows as f64]),
    );
    let scatter = |base, mode| {
        let targets = targets.unsqueeze(1).broadcast_to([update_count, 8]);
        Expr::scatter(base, 0, targets, base.take(0, sources), mode)
    };
    let sums = scatter(table, ScatterMode::Add);
    let gradient = sums.square().mean(..).grad(table).unwrap();
    let large = t.add_random_input(F32, &[5 * rows, 8]).exp();
    t.assert_matches_interpreter(&[
        sums,
        gradient,
        scatter(table.sin(), ScatterMode::Max),
        scatter(table.cos(), ScatterMode::Replace),
        scatter(large, ScatterMode::Add),
    ]);
}

#[test]
fn scatter_keeps_its_base_when_both_are_concatenated() {
    let fixture = GraphFixture::new();
    let base = fixture.add_random_input(F32, &[20]).exp();
    let indices = fixture.add_uniform_input(I64, &[3], [0.0, 20.0]);
    let updated =
        base.scatter(0, indices, fixture.add_random_input(F32, &[3]), ScatterMode::Replace);
    fixture.assert_matches_interpreter(&[fixture.g.concat([base, updated], 0)]);
}

#[test]
fn cumulative_reductions_of_long_lines_match_interpreter() {
    let t = GraphFixture::new();
    let (x, counts) = (t.add_random_input(F32, &[3, 20_011]), t.add_random_input(I32, &[9001, 2]));
    t.assert_matches_interpreter(&[x.cumsum(1), x.cummax(1), counts.cumsum(0)]);
}
