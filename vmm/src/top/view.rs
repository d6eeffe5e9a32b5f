//! Draws the table. Columns are hidden in a fixed order as the terminal narrows.

use ebb_api::{Name, ServiceState};
use ebb_units::Size;
use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Rect};
use ratatui::style::{Color, Style};
use ratatui::text::Line;
use ratatui::widgets::{Row, Table, Widget};

use super::model::{Guest, HISTORY, History, Model};

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const HEADER_LINES: u16 = 3;
/// The name column grows beyond this only after every other column has its minimum width.
const SHORT_NAME: usize = 14;
const SHORTEST_SPARKLINE: usize = 4;
/// The minimum scale of a refault sparkline, in pages per second, so that a low rate looks low.
const LEAST_REFAULT_SCALE: u64 = 512;

#[derive(Clone, Copy, PartialEq)]
enum Column {
    Name,
    Size,
    Charged,
    Resident,
    WorkingSet,
    Swapped,
    Balloon,
    Refaults,
    Activity,
    Decision,
    /// The history of the preceding column.
    Sparkline(Series),
}

#[derive(Clone, Copy, PartialEq)]
enum Series {
    Charged,
    WorkingSet,
    Refaults,
}

struct ColumnSpec {
    column: Column,
    heading: &'static str,
    /// The column with the highest rank is hidden first. Columns of rank 0 are always shown.
    rank: u8,
}

const MAX_RANK: u8 = 11;

/// The columns in display order.
const COLUMNS: [ColumnSpec; 13] = [
    ColumnSpec { column: Column::Name, heading: "NAME", rank: 0 },
    ColumnSpec { column: Column::Size, heading: "SIZE", rank: 8 },
    ColumnSpec { column: Column::Charged, heading: "CHARGED", rank: 0 },
    ColumnSpec { column: Column::Sparkline(Series::Charged), heading: "", rank: 1 },
    ColumnSpec { column: Column::WorkingSet, heading: "WORKING", rank: 2 },
    ColumnSpec { column: Column::Sparkline(Series::WorkingSet), heading: "", rank: 7 },
    ColumnSpec { column: Column::Refaults, heading: "REFAULT/S", rank: 3 },
    ColumnSpec { column: Column::Sparkline(Series::Refaults), heading: "", rank: 6 },
    ColumnSpec { column: Column::Resident, heading: "RESIDENT", rank: 11 },
    ColumnSpec { column: Column::Swapped, heading: "SWAPPED", rank: 5 },
    ColumnSpec { column: Column::Balloon, heading: "BALLOON", rank: 9 },
    ColumnSpec { column: Column::Activity, heading: "STATE", rank: 10 },
    ColumnSpec { column: Column::Decision, heading: "LAST DECISION", rank: 4 },
];

/// A column that fits the terminal, with the width that it has been given.
struct VisibleColumn {
    column: Column,
    heading: &'static str,
    width: usize,
}

impl Column {
    /// The column's minimum width. Fixed widths keep the table from shifting as values change.
    fn min_width(self, longest_name: usize) -> usize {
        match self {
            Self::Name => longest_name.clamp(4, SHORT_NAME),
            Self::Refaults | Self::Activity => 9,
            Self::Decision => 24,
            Self::Sparkline(_) => SHORTEST_SPARKLINE,
            _ => 8,
        }
    }

    fn cell(self, name: &Name, guest: &Guest, width: usize) -> Line<'static> {
        let status = guest.status.as_ref();
        let figure = |text: Option<String>| Line::from(text.unwrap_or("-".into())).right_aligned();
        let size = |bytes: Option<u64>| figure(bytes.map(|bytes| Size(bytes).to_string()));
        match self {
            Self::Name if guest.is_unresponsive => Line::styled(shortened(name, width), Color::Red),
            Self::Name => shortened(name, width).into(),
            Self::Size => size(status.map(|status| status.memory_bytes)),
            Self::Charged if guest.is_unresponsive => {
                figure(Some("silent".into())).style(Color::Red)
            }
            Self::Charged => size(guest.charged.last()),
            Self::Resident => size(status.and_then(|status| status.resident_bytes)),
            Self::WorkingSet => size(guest.working_set.last()),
            Self::Swapped => size(status.and_then(|status| status.swapped_bytes)),
            Self::Balloon => size(status.map(|status| status.balloon.actual_bytes)),
            Self::Refaults => figure(guest.refaults.last().map(|rate| rate.to_string())),
            Self::Activity
                if let Some(state) = status.map(crate::display::state)
                    && state != "running" =>
            {
                state.into()
            }
            Self::Activity => guest
                .overview
                .as_ref()
                .map_or("-".into(), |overview| words(&overview.activity).into()),
            Self::Decision => decision(guest),
            Self::Sparkline(series) => {
                let size = status.map_or(0, |status| status.memory_bytes);
                let (history, scale, colour) = match series {
                    Series::Charged => (&guest.charged, size, Color::Cyan),
                    Series::WorkingSet => (&guest.working_set, size, Color::Green),
                    Series::Refaults => (&guest.refaults, LEAST_REFAULT_SCALE, Color::Yellow),
                };
                Line::styled(sparkline(history, scale, width), colour)
            }
        }
    }
}

/// Shortens a name to `width` by eliding its middle, since names tend to differ at their ends.
fn shortened(name: &Name, width: usize) -> String {
    let name = name.to_string();
    let fits = |text: &String| Line::from(text.as_str()).width() <= width;
    let letters: Vec<_> = name.chars().collect();
    let shorter = (0..letters.len()).rev().map(|kept| {
        let start = &letters[..kept / 2];
        let end = &letters[letters.len() - kept.div_ceil(2)..];
        start.iter().chain(&['…']).chain(end).collect()
    });
    [name].into_iter().chain(shorter).find(fits).unwrap_or_default()
}

/// Turns a label from the service into words that are safe to print on a terminal.
fn words(label: &str) -> String {
    label.replace(|c: char| !c.is_ascii_alphanumeric(), " ")
}

fn decision(guest: &Guest) -> Line<'static> {
    let Some(last) = guest.overview.as_ref().and_then(|overview| overview.decision.as_ref()) else {
        return "-".into();
    };
    let text = format!(
        "{:>3} {}: {}",
        crate::display::age(last.age_seconds),
        words(&last.action),
        words(&last.reason)
    );
    let is_highlighted = matches!(last.action.as_str(), "back_off" | "protect");
    Line::styled(text, if is_highlighted { Color::Yellow } else { Color::Reset })
}

/// Draws a history with its newest value at the right. A full bar stands for `scale`, or for the
/// largest value if that is more.
fn sparkline(history: &History, scale: u64, width: usize) -> String {
    let values = history.0.iter().skip(history.0.len().saturating_sub(width));
    let largest = values.clone().flatten().copied().max().unwrap_or(0);
    let top = u128::from(largest.max(scale).max(1));
    let bar = |value: u64| {
        // This is `value / top * 7`, rounded to the nearest of the eight bars.
        let level = (u128::from(value) * 14 + top) / (2 * top);
        BARS[usize::try_from(level).unwrap_or(7)]
    };
    format!("{:>width$}", values.map(|value| value.map_or(' ', bar)).collect::<String>())
}

/// Chooses the columns that fit in `width`. Spare room goes first to long names, and then in equal
/// parts to the sparklines.
fn columns(model: &Model, width: usize) -> Vec<VisibleColumn> {
    let names = model.guests.keys().map(|name| Line::from(name.to_string()).width());
    let longest_name = names.max().unwrap_or(0);
    let up_to = |rank| COLUMNS.into_iter().filter(move |spec| spec.rank <= rank);
    // There is one space between each two columns.
    let needed =
        |rank| up_to(rank).map(|spec| spec.column.min_width(longest_name) + 1).sum::<usize>() - 1;
    let rank = (0..=MAX_RANK).rfind(|&rank| needed(rank) <= width).unwrap_or(0);

    let sparklines = up_to(rank).filter(|spec| matches!(spec.column, Column::Sparkline(_))).count();
    let spare = width.saturating_sub(needed(rank));
    let for_name = longest_name.saturating_sub(SHORT_NAME).min(spare);
    let for_sparkline = ((spare - for_name) / sparklines.max(1)).min(HISTORY - SHORTEST_SPARKLINE);
    let with_width = |ColumnSpec { column, heading, .. }| {
        let extra = match column {
            Column::Name => for_name,
            Column::Sparkline(_) => for_sparkline,
            _ => 0,
        };
        VisibleColumn { column, heading, width: column.min_width(longest_name) + extra }
    };
    up_to(rank).map(with_width).collect()
}

/// The two lines above the table: the guests' totals, and the service's budget.
fn summary(model: &Model, shown: std::ops::Range<usize>) -> [String; 2] {
    let measured = model.guests.values().filter(|guest| guest.charged.last().is_some());
    let known: Vec<_> =
        measured.filter_map(|guest| Some(guest.status.as_ref()?.memory_bytes)).collect();
    let size = Size(known.iter().copied().fold(0, u64::saturating_add));
    let charged = Size(model.charged);
    let count = model.guests.len();
    let guests = format!("{count} guest{}", if count == 1 { "" } else { "s" });
    let cost = if known.len() == 1 { "costs" } else { "cost" };
    let guests = match (count, known.len()) {
        (0, _) => "No guest is running".into(),
        (_, 0) => format!("{guests}, with no figures"),
        (_, known) if known == count => format!("{guests} of {size} {cost} {charged}"),
        (_, known) => format!(
            "{guests}: {known} of {size} {cost} {charged}, and {} with no figures",
            count - known
        ),
    };
    let rows = (shown.len() < count)
        .then(|| format!("; rows {}-{}, arrows scroll", shown.start + 1, shown.end));
    let service = match &model.service {
        None => "Waiting for `ebb host` to answer".into(),
        Some(ServiceState::NotRunning) => "`ebb host` is not running".into(),
        Some(ServiceState::Silent) => "`ebb host` does not answer".into(),
        Some(ServiceState::Running(host)) => {
            let dry_run = if host.dry_run { " (dry run)" } else { "" };
            let left = match host.budget_bytes.checked_sub(host.charged_bytes) {
                Some(left) => format!("{} left", Size(left)),
                None => format!("{} over", Size(host.charged_bytes - host.budget_bytes)),
            };
            format!("Budget {}, {left}{dry_run}", Size(host.budget_bytes))
        }
    };
    [guests + &rows.unwrap_or_default(), service]
}

pub fn rows_that_fit(area: Rect) -> usize {
    area.height.saturating_sub(HEADER_LINES).into()
}

pub fn draw(model: &Model, first_row: usize, area: Rect, buffer: &mut Buffer) {
    let shown = first_row..model.guests.len().min(first_row + rows_that_fit(area));
    for (line, area) in summary(model, shown.clone()).into_iter().zip(area.rows()) {
        Line::from(line).render(area, buffer);
    }
    let columns = columns(model, area.width.into());
    let headings = columns.iter().map(|&VisibleColumn { column, heading, .. }| match column {
        Column::Name | Column::Activity | Column::Decision => Line::from(heading),
        _ => Line::from(heading).right_aligned(),
    });
    let rows = model.guests.iter().skip(shown.start).take(shown.len());
    let rows = rows.map(|(name, guest)| {
        Row::new(columns.iter().map(|visible| visible.column.cell(name, guest, visible.width)))
    });
    let widths =
        columns.iter().map(|visible| Constraint::Length(visible.width.try_into().unwrap_or(0)));
    let top = HEADER_LINES - 1;
    let rest = Rect { y: area.y + top, height: area.height.saturating_sub(top), ..area };
    Table::new(rows, widths)
        .header(Row::new(headings).style(Style::new().reversed()))
        .render(rest, buffer);
}

/// Renders one frame as plain text, tall enough for every guest.
pub fn as_text(model: &Model, width: u16) -> String {
    let height = u16::try_from(model.guests.len()).unwrap_or(u16::MAX).saturating_add(HEADER_LINES);
    let mut buffer = Buffer::empty(Rect::new(0, 0, width, height));
    draw(model, 0, buffer.area, &mut buffer);
    let line = |cells: &[ratatui::buffer::Cell]| {
        let mut text = String::new();
        // A wide character covers the cell after it.
        let mut is_covered = false;
        for symbol in cells.iter().map(|cell| cell.symbol()) {
            if !is_covered {
                text += symbol;
            }
            is_covered = Line::from(symbol).width() > 1;
        }
        text.trim_end().to_owned() + "\n"
    };
    buffer.content.chunks(width.into()).map(line).collect()
}
