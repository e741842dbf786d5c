//! Plots the network's solution and the exact solution.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::exact::X_POINT_COUNT;

/// The time indices that the paper plots.
const TIME_INDICES: [usize; 3] = [25, 50, 75];

/// Writes one panel per time. `predicted` and `exact` have one value per point of `grid`.
pub(crate) fn save_plot(
    path: &Path,
    grid: &[[f64; 2]],
    predicted: &[f64],
    exact: &[f64],
) -> Result<()> {
    let canvas = SVGBackend::new(path, (1140, 400)).into_drawing_area();
    canvas.fill(&WHITE)?;
    for (panel, time) in canvas.split_evenly((1, TIME_INDICES.len())).iter().zip(TIME_INDICES) {
        let row = time * X_POINT_COUNT..(time + 1) * X_POINT_COUNT;
        let mut chart = ChartBuilder::on(panel)
            .caption(format!("t = {}", grid[row.start][1]), ("sans-serif", 22))
            .margin(14)
            .set_left_and_bottom_label_area_size(50)
            .build_cartesian_2d(-1.0..1.0, -1.1..1.1)?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_mesh()
            .x_labels(5)
            .y_labels(5)
            .label_style(("sans-serif", 16))
            .x_desc("x")
            .y_desc("u")
            .draw()?;

        let (thick, thin) = (RGBColor(150, 190, 240).stroke_width(6), RED.stroke_width(1));
        for (label, values, style) in [("exact", exact, thick), ("network", predicted, thin)] {
            chart
                .draw_series(LineSeries::new(row.clone().map(|i| (grid[i][0], values[i])), style))?
                .label(label)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperRight)
            .label_font(("sans-serif", 16))
            .draw()?;
    }
    Ok(canvas.present()?)
}
