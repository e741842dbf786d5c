//! Plots each school's measurement and the posterior interval of its effect.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use tensor_graph::prelude::Tensor;

use crate::{MEASURED, SCHOOLS};

const POSTERIOR: RGBColor = RGBColor(30, 100, 200);
const DATA: RGBColor = RGBColor(210, 80, 30);

/// Writes the plot. `quantiles` has a lower, a middle and an upper quantile for each school.
pub(crate) fn save_plot(path: &Path, quantiles: &Tensor) -> Result<()> {
    let canvas = SVGBackend::new(path, (720, 420)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption("measurements (red) and 90% of the posterior (blue)", ("sans-serif", 20))
        .margin(14)
        .set_left_and_bottom_label_area_size(50)
        .build_cartesian_2d(0..SCHOOLS + 1, -10.0..30.0)?;
    let mut mesh = chart.configure_mesh();
    mesh.disable_mesh().label_style(("sans-serif", 16)).x_desc("school").y_desc("effect").draw()?;

    let quantiles = quantiles.to_vec::<f64>()?;
    for ((band, measured), school) in quantiles.chunks(3).zip(MEASURED).zip(1..) {
        let interval = [(school, band[0]), (school, band[2])];
        chart.draw_series(LineSeries::new(interval, POSTERIOR.stroke_width(2)))?;
        let points = [(band[1], POSTERIOR), (measured, DATA)];
        chart.draw_series(points.map(|(y, color)| Circle::new((school, y), 4, color.filled())))?;
    }
    Ok(canvas.present()?)
}
