//! Regions that are large enough for vector accesses, in layouts that do and do not allow them.

use tensor_graph::prelude::*;

use super::GraphFixture;

#[test]
fn elementwise_regions_handle_every_alignment() {
    for dtype in [F32, BF16, F64] {
        let fixture = GraphFixture::new();
        let [x, y] = [(); 2].map(|()| fixture.add_random_input(dtype, &[260, 144]));
        let (row, indices) = (
            fixture.add_random_input(dtype, &[128]),
            fixture.add_uniform_input(I64, &[260], [0.0, 260.0]),
        );
        let [aligned, shifted] = [16, 3].map(|start| x.narrow(1, start, 128));
        fixture.assert_matches_interpreter(&[
            aligned * row + shifted,
            aligned.pad(1, 8, 8, Padding::Constant(0.0)) + y,
            aligned.pad(1, 5, 11, Padding::Constant(0.0)) + y,
            x.take(0, indices) - y.flip(1),
            x.greater(y),
        ]);
    }
}

#[test]
fn transposing_regions_cover_partial_tiles() {
    for (dtype, shape) in [(F32, [3, 132, 100]), (F16, [2, 136, 124]), (F32, [1, 201, 171])] {
        let fixture = GraphFixture::new();
        let x = fixture.add_random_input(dtype, &shape);
        let y = fixture.add_random_input(dtype, &[shape[0], shape[2], shape[1]]);
        fixture.assert_matches_interpreter(&[x.t() + y, x.t()]);
    }
}

#[test]
fn rows_are_reduced_in_registers_and_in_loops() {
    for (dtype, shape) in
        [(BF16, [50, 776]), (F32, [700, 48]), (F32, [70, 4100]), (BF16, [3, 40_000])]
    {
        let fixture = GraphFixture::new();
        let x = fixture.add_random_input(dtype, &shape);
        let centered = x.cast(F32) - x.cast(F32).max(keep(1));
        fixture.assert_matches_interpreter(&[x.softmax(1), centered.exp().sum(0), x.argmax(1)]);
    }
}

#[test]
fn long_cumulative_reductions_match() {
    let fixture = GraphFixture::new();
    let (x, counts) = (
        fixture.add_uniform_input(F32, &[3, 2500], [0.999, 1.001]),
        fixture.add_random_input(I32, &[1100, 2]),
    );
    fixture.assert_matches_interpreter(&[
        x.cumsum(1),
        x.cumprod(1),
        x.cummax(1),
        counts.cumsum(0),
        counts.cummin(0),
    ]);
}

#[test]
fn rows_and_columns_of_a_large_matrix_are_reduced_together() {
    let fixture = GraphFixture::new();
    let x = fixture.add_uniform_input(F32, &[5403, 784], [0.0, 1.0]);
    let centered = x - x.mean(keep(1));
    fixture.assert_matches_interpreter(&[x.sum(0), centered, centered.square().max(0)]);
}

#[test]
fn region_stores_a_column_and_its_broadcast_product() {
    let fixture = GraphFixture::new();
    let scale = fixture.add_random_input(F32, &[64, 1]).exp();
    fixture.assert_matches_interpreter(&[scale, fixture.add_random_input(F32, &[64, 64]) * scale]);
}
