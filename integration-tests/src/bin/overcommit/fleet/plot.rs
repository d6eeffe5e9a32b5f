//! The jobs' slowdown and the host's CPU time against overcommit, with a line for each column.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::Path;

use clap::ValueEnum;
use ebb_integration_tests::report::Section;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::cell::Column;
use super::results::{CPU, MEAN, Results};

/// The colour of each column, in order. Colour-blind readers can tell them apart.
const COLOURS: [RGBColor; 10] = [
    RGBColor(0, 90, 160),
    RGBColor(86, 180, 233),
    RGBColor(0, 158, 115),
    RGBColor(230, 159, 0),
    RGBColor(213, 94, 0),
    RGBColor(130, 130, 130),
    RGBColor(204, 121, 167),
    RGBColor(51, 34, 136),
    RGBColor(136, 34, 85),
    RGBColor(0, 0, 0),
];
/// The height of the cross that marks a cell with no figure. Both axes are in powers of 2.
const FAILED: f64 = 4.5;

/// The figures of one cell.
#[derive(Clone, Copy)]
struct Point {
    mean_job: f64,
    /// The figure that the panel shows.
    ratio: f64,
}

pub fn draw(results: &Results, table: &Section, path: &Path) -> Result<(), Box<dyn Error>> {
    let area = SVGBackend::new(path, (860, 420)).into_drawing_area();
    area.fill(&WHITE)?;
    let (left, right) = area.split_horizontally(430);
    panel(&left, "Mean job time, over the reference", results, table, MEAN)?;
    panel(&right, "Host CPU for each job, over the reference", results, table, CPU)?;
    Ok(area.present()?)
}

fn panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    caption: &str,
    results: &Results,
    table: &Section,
    figure: &str,
) -> Result<(), Box<dyn Error>> {
    let levels = results.cells.keys().map(|cell| f64::from(cell.overcommit).log2());
    let last = levels.fold(1.0, f64::max).ceil();
    let mut chart = ChartBuilder::on(area)
        .caption(caption, ("sans-serif", 19))
        .margin(12)
        .x_label_area_size(44)
        .y_label_area_size(44)
        .build_cartesian_2d(-0.2..last + 0.4, -0.3..FAILED + 0.3)?;
    let times = |power: &f64| format!("{}×", power.exp2());
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.08))
        .x_labels(7)
        .y_labels(7)
        .x_desc("guests' memory over the host's")
        .x_label_formatter(&times)
        .y_label_formatter(&times)
        .label_style(("sans-serif", 15))
        .draw()?;

    let columns = Column::value_variants().iter().zip(COLOURS.into_iter().cycle());
    for (index, (&column, colour)) in (0..).zip(columns) {
        // A peer may have been run with both page sizes. At each level, keep the run with the
        // faster mean job.
        let mut best = BTreeMap::new();
        for &cell in results.cells.keys().filter(|cell| cell.column == column) {
            let median = |name| table.median(&results.label(cell), name);
            let point = Point { mean_job: median(MEAN), ratio: median(figure) };
            let known = best.entry(cell.overcommit).or_insert(point);
            if point.mean_job < known.mean_job {
                *known = point;
            }
        }
        let points =
            best.iter().map(|(&level, point)| (f64::from(level).log2(), point.ratio.log2()));
        let (points, failed): (Vec<_>, Vec<_>) = points.partition(|(_, y)| y.is_finite());
        // The crosses of one level stand side by side.
        let shift = (f64::from(index) - 2.0) * 0.14;
        let cross = |&(x, _): &_| Cross::new((x + shift, FAILED), 4, colour.stroke_width(2));
        chart.draw_series(failed.iter().map(cross))?;
        if !best.is_empty() {
            let style = colour.filled().stroke_width(2);
            chart
                .draw_series(LineSeries::new(points, style).point_size(3))?
                .label(column.title())
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
        }
    }
    if figure == MEAN {
        chart
            .draw_series(None::<Cross<_, i32>>)?
            .label("stopped or failed")
            .legend(|(x, y)| Cross::new((x + 9, y), 4, BLACK.stroke_width(2)));
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft).background_style(WHITE.mix(0.85));
        legend.label_font(("sans-serif", 15)).draw()?;
    }
    Ok(())
}
