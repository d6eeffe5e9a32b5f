//! Draws a section as a bar chart on a logarithmic scale.

use std::path::Path;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use ebb_integration_tests::report::{Section, rounded};

const COLOURS: [RGBColor; 4] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(204, 121, 167),
    RGBColor(130, 130, 130),
];

pub fn draw(section: &Section, path: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let rows = section.rows();
    let columns = section.columns();
    // Each row is its label and then a bar for each column that has a figure.
    let lines = rows.iter().flat_map(|row| {
        let bars = columns
            .iter()
            .zip(COLOURS)
            .filter_map(|(column, colour)| Some((section.figure(row, column)?, colour)));
        [(row, None)].into_iter().chain(bars.map(move |bar| (row, Some(bar))))
    });
    let lines: Vec<_> = lines.collect();
    let count = u32::try_from(lines.len())?;

    let area = SVGBackend::new(path, (780, 90 + 19 * count)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(format!("{} (shorter is better)", section.title), ("sans-serif", 20))
        .margin(14)
        .margin_right(34)
        .x_label_area_size(24)
        .build_cartesian_2d((1.0..100_000.0).log_scale(), -f64::from(count)..0.0)?;
    let mut mesh = chart.configure_mesh();
    mesh.disable_y_mesh()
        .max_light_lines(0)
        .x_label_style(("sans-serif", 14))
        .x_label_formatter(&|x| format!("{x:.0}"))
        .draw()?;

    for (line, (row, bar)) in (0..count).zip(lines) {
        let top = -f64::from(line);
        let font = |style| {
            ("sans-serif", 15, style)
                .into_font()
                .color(&BLACK)
                .pos(Pos::new(HPos::Left, VPos::Center))
        };
        let Some((figure, colour)) = bar else {
            chart.draw_series([Text::new(
                (*row).to_owned(),
                (1.0, top - 0.6),
                font(FontStyle::Bold),
            )])?;
            continue;
        };
        let end = figure.median.max(1.0);
        let label = format!("{} {}", figure.column, rounded(figure.median));
        chart
            .draw_series([Rectangle::new([(1.0, top - 0.1), (end, top - 0.9)], colour.filled())])?;
        chart.draw_series([Text::new(label, (end * 1.08, top - 0.5), font(FontStyle::Normal))])?;
    }
    Ok(area.present()?)
}
