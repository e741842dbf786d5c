//! Plots the observed counts, and the solutions for the initial and the fitted rates.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use tensor_graph::prelude::Tensor;

use crate::{DURATION, INITIAL_POPULATIONS};

const SPECIES: [(&str, RGBColor); 2] =
    [("prey", RGBColor(30, 100, 200)), ("predators", RGBColor(210, 80, 30))];

/// Writes one panel per experiment. The tensors are logarithms, as `[experiment, time, species]`.
pub(crate) fn save_plot(
    path: &Path,
    counts: &Tensor,
    initial: &Tensor,
    fitted: &Tensor,
) -> Result<()> {
    let canvas = SVGBackend::new(path, (1260, 420)).into_drawing_area();
    canvas.fill(&WHITE)?;
    for (experiment, panel) in
        canvas.split_evenly((1, INITIAL_POPULATIONS.len())).iter().enumerate()
    {
        let mut chart = ChartBuilder::on(panel)
            .caption(format!("experiment {}", experiment + 1), ("sans-serif", 22))
            .margin(14)
            .set_left_and_bottom_label_area_size(50)
            .build_cartesian_2d(0.0..DURATION, 0.0..20.0)?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_mesh().x_labels(5).y_labels(5).label_style(("sans-serif", 16));
        mesh.x_desc("time").y_desc("population").draw()?;

        for (species, (name, color)) in SPECIES.into_iter().enumerate() {
            let points = |logs: &Tensor| -> Result<Vec<(f64, f64)>> {
                let logs = logs.index(0, experiment)?.index(1, species)?.to_vec::<f64>()?;
                let times = (1..).map(|i| f64::from(i) * DURATION / logs.len() as f64);
                Ok(times.zip(logs.iter().map(|log| log.exp())).collect())
            };
            let lines = [
                ("first guess", initial, color.mix(0.25).stroke_width(1)),
                ("fit", fitted, color.stroke_width(2)),
            ];
            for (role, logs, style) in lines {
                chart
                    .draw_series(LineSeries::new(points(logs)?, style))?
                    .label(format!("{name}, {role}"))
                    .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
            }
            chart.draw_series(
                points(counts)?.into_iter().map(|point| Circle::new(point, 3, color)),
            )?;
        }
        if experiment == 0 {
            let mut legend = chart.configure_series_labels();
            legend
                .position(SeriesLabelPosition::UpperRight)
                .label_font(("sans-serif", 16))
                .draw()?;
        }
    }
    Ok(canvas.present()?)
}
