//! Plots the samples and the posterior mean, with a band of two standard deviations.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use tensor_graph::prelude::{Tensor, TensorOps};

use crate::WIDTH;

const PREDICTION: RGBColor = RGBColor(30, 100, 200);

pub(crate) fn save_plot(
    path: &Path,
    [x, y]: [&Tensor; 2],
    [grid, mean, deviation]: [&Tensor; 3],
) -> Result<()> {
    let canvas = SVGBackend::new(path, (840, 420)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .margin(14)
        .set_left_and_bottom_label_area_size(50)
        .build_cartesian_2d(0.0..1.25 * WIDTH, -2.5..2.5)?;
    chart.configure_mesh().disable_mesh().label_style(("sans-serif", 16)).draw()?;

    let (upper, lower) = (mean.add_scaled(2.0, deviation)?, mean.add_scaled(-2.0, deviation)?);
    let band = [zip_points(grid, &upper)?, zip_points(&grid.flip(0)?, &lower.flip(0)?)?].concat();
    chart.draw_series([Polygon::new(band, PREDICTION.mix(0.2))])?;
    chart.draw_series(LineSeries::new(zip_points(grid, mean)?, PREDICTION.stroke_width(2)))?;
    chart.draw_series(zip_points(x, y)?.into_iter().map(|point| Circle::new(point, 3, BLACK)))?;
    Ok(canvas.present()?)
}

fn zip_points(x: &Tensor, y: &Tensor) -> Result<Vec<(f64, f64)>> {
    Ok(x.iter()?.zip(y.iter()?).collect())
}
