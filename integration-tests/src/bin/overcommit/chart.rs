//! Plots the guests' memory over time, for the first run of each mode.

use std::path::Path;

use clap::ValueEnum;
use plotters::prelude::*;

use crate::harness::Case;
use crate::measurement::{Mode, Run, Sample};

const COLOURS: [RGBColor; 3] = [RGBColor(213, 94, 0), RGBColor(86, 180, 233), RGBColor(0, 90, 60)];

type Panel = (&'static str, fn(&Sample) -> f64);

pub fn draw(case: &Case, runs: &[&Run], path: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let first = |(&mode, colour)| Some((runs.iter().find(|run| run.mode == mode)?, colour));
    let runs: Vec<_> = Mode::value_variants().iter().zip(COLOURS).filter_map(first).collect();
    let most = |read: fn(&Sample) -> f64| {
        runs.iter().flat_map(|(run, _)| &run.timeline).map(read).fold(1.0, f64::max)
    };

    let area = SVGBackend::new(path, (780, 500)).into_drawing_area();
    area.fill(&WHITE)?;
    let area = area.titled(&case.title, ("sans-serif", 19))?;
    let panels: [Panel; 2] = [
        ("MiB in memory", |sample| sample.resident_mib),
        ("MiB in swap", |sample| sample.swapped_mib),
    ];
    for (index, (area, (label, read))) in area.split_evenly((2, 1)).iter().zip(panels).enumerate() {
        let top = most(read).max(case.limit_mib as f64) * 1.08;
        let mut chart = ChartBuilder::on(area)
            .margin(12)
            .x_label_area_size(34)
            .y_label_area_size(58)
            .build_cartesian_2d(0.0..most(|sample| sample.seconds), 0.0..top)?;
        let whole = |value: &f64| format!("{value:.0}");
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.08))
            .y_labels(6)
            .x_desc(if index == 0 { "" } else { "seconds" })
            .y_desc(label)
            .x_label_formatter(&whole)
            .y_label_formatter(&whole)
            .label_style(("sans-serif", 14))
            .draw()?;
        for &(run, colour) in &runs {
            let points = run.timeline.iter().map(|sample| (sample.seconds, read(sample)));
            let style = colour.stroke_width(2);
            chart
                .draw_series(LineSeries::new(points, style))?
                .label(run.mode.title())
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
        }
        if index == 1 {
            let mut legend = chart.configure_series_labels();
            legend.position(SeriesLabelPosition::MiddleRight).background_style(WHITE.mix(0.85));
            legend.label_font(("sans-serif", 15)).draw()?;
        }
    }
    Ok(area.present()?)
}
