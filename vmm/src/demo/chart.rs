//! The demo's live chart.

use std::io::{self, Stdout};

use ebb_units::Size;
use ratatui::Terminal;
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::execute;
use ratatui::crossterm::terminal::{EnterAlternateScreen, LeaveAlternateScreen};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Color, Style};
use ratatui::symbols::Marker;
use ratatui::text::{Line, Text};
use ratatui::widgets::{self, Axis, Dataset, GraphType};

use super::{DURATION, MEMORY, Sample};

/// One line of the chart.
struct Series {
    name: &'static str,
    colour: Color,
    value: fn(&Sample) -> Size,
}

/// A later series is drawn on top of an earlier one.
const SERIES: [Series; 2] = [
    Series { name: "without", colour: Color::Yellow, value: |sample| sample.without },
    Series { name: "with reporting", colour: Color::Cyan, value: |sample| sample.with_reporting },
];

/// Owns the terminal's alternate screen until it is dropped. Raw mode stays off, so Ctrl-C works.
pub struct Chart {
    terminal: Terminal<CrosstermBackend<Stdout>>,
    title: String,
}

impl Chart {
    pub fn open(title: String) -> io::Result<Self> {
        let chart = Self { terminal: Terminal::new(CrosstermBackend::new(io::stdout()))?, title };
        execute!(io::stdout(), EnterAlternateScreen)?;
        Ok(chart)
    }

    pub fn draw(&mut self, samples: &[Sample]) -> io::Result<()> {
        let Some(last) = samples.last() else { return Ok(()) };
        let points = SERIES.map(|Series { value, .. }| {
            samples
                .iter()
                .map(|sample| (sample.time.as_secs_f64(), value(sample).0 as f64))
                .collect::<Vec<_>>()
        });
        let datasets = SERIES.iter().zip(&points).map(|(series, points)| {
            Dataset::default()
                .marker(Marker::Braille)
                .graph_type(GraphType::Line)
                .style(series.colour)
                .data(points)
        });
        let seconds = last.time.max(DURATION).as_secs_f64().ceil();
        let sizes = [0, MEMORY.0 / 2, MEMORY.0].map(|bytes| Size(bytes).to_string());
        let chart = widgets::Chart::new(datasets.collect())
            .x_axis(
                Axis::default().bounds([0.0, seconds]).labels(["0".into(), format!("{seconds} s")]),
            )
            .y_axis(Axis::default().bounds([0.0, MEMORY.0 as f64]).labels(sizes));
        let legend = SERIES.iter().rev().map(|Series { name, colour, value }| {
            Line::styled(
                format!("━ {name:15}{:>8} of host memory", value(last).to_string()),
                *colour,
            )
        });
        let legend = Text::from_iter(legend);

        self.terminal.draw(|frame| {
            let rows = [Constraint::Length(1), Constraint::Length(3), Constraint::Fill(1)];
            let [top, middle, rest] = Layout::vertical(rows).areas(frame.area());
            frame.render_widget(Line::styled(&self.title, Style::new().bold()), top);
            frame.render_widget(legend, middle);
            frame.render_widget(chart, rest);
        })?;
        Ok(())
    }
}

impl Drop for Chart {
    fn drop(&mut self) {
        // The terminal may be gone.
        let _ = execute!(io::stdout(), LeaveAlternateScreen);
    }
}
