//! `ebb top`: a live table of the guests. It asks their VMMs and the service, and needs no
//! Prometheus.

mod model;
mod view;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use ebb_api::RuntimeDir;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use self::model::Model;
use crate::signals::Termination;

const PERIOD: Duration = Duration::from_secs(1);
/// The refresh period grows by [`PERIOD`] for every this many guests.
const GUESTS_PER_PERIOD: usize = 300;
/// How long a frame waits for replies.
const FRAME_WAIT: Duration = Duration::from_millis(300);
/// The table's width when the output is not a terminal.
const PLAIN_WIDTH: u16 = 132;

/// Owns the terminal, and restores it on drop.
struct Screen(ratatui::DefaultTerminal);

impl Drop for Screen {
    fn drop(&mut self) {
        // The terminal may be gone.
        let _ = ratatui::try_restore();
    }
}

pub async fn run() -> anyhow::Result<ExitCode> {
    let mut termination = Termination::new()?;
    let mut model = Model::new(RuntimeDir::open()?);
    if !io::stdout().is_terminal() {
        // There is only this one frame, so each request is given until its own timeout.
        tokio::select! {
            outcome = model.refresh(crate::FOR_EVER) => outcome?,
            status = termination.received() => return Ok(status),
        }
        write!(io::stdout(), "{}", view::as_text(&model, PLAIN_WIDTH))?;
        return Ok(ExitCode::SUCCESS);
    }

    model.refresh(FRAME_WAIT).await?;
    let mut screen = Screen(ratatui::try_init()?);
    let (sender, mut events) = mpsc::channel(16);
    std::thread::spawn(move || {
        while event::read().is_ok_and(|event| sender.blocking_send(event).is_ok()) {}
    });
    let next_refresh = |model: &Model| {
        let periods = u32::try_from(1 + model.guests.len() / GUESTS_PER_PERIOD).unwrap_or(1);
        Instant::now() + PERIOD * periods
    };
    let mut due = next_refresh(&model);
    let mut first_row = 0usize;
    let mut page = 0;
    loop {
        screen.0.draw(|frame| {
            page = view::rows_that_fit(frame.area());
            first_row = first_row.min(model.guests.len().saturating_sub(page));
            view::draw(&model, first_row, frame.area(), frame.buffer_mut());
        })?;
        tokio::select! {
            () = sleep_until(due) => {
                due = next_refresh(&model);
                model.refresh(FRAME_WAIT).await?;
            }
            status = termination.received() => return Ok(status),
            event = events.recv() => {
                let Some(event) = event else { return Ok(ExitCode::SUCCESS) };
                let Event::Key(key) = event else { continue };
                first_row = match key.code {
                    KeyCode::Char('q') | KeyCode::Esc => return Ok(ExitCode::SUCCESS),
                    // In raw mode Ctrl-C is a key, so this is the exit status for `SIGINT`.
                    KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => {
                        return Ok(ExitCode::from(130));
                    }
                    KeyCode::Up | KeyCode::Char('k') => first_row.saturating_sub(1),
                    KeyCode::Down | KeyCode::Char('j') => first_row + 1,
                    KeyCode::PageUp => first_row.saturating_sub(page),
                    KeyCode::PageDown | KeyCode::Char(' ') => first_row + page,
                    _ => first_row,
                };
            }
        }
    }
}
