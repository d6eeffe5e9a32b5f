//! `ebb demo`: two guests do the same work, and only one reports its free pages.

mod chart;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Context;
use ebb_demo::{DURATION, MEMORY, Pair};
use ebb_units::Size;

use self::chart::Chart;
use crate::signals::Termination;

/// The demo's time limit. On a slow host it ends early with the samples so far.
const LIMIT: Duration = Duration::from_secs(27);
const SAMPLE_PERIOD: Duration = Duration::from_millis(100);
/// Without a chart, one line is printed for this many samples.
const SAMPLES_PER_LINE: usize = 5;

/// The host memory behind each guest, by the kernel's count.
#[derive(Clone, Copy)]
struct Sample {
    time: Duration,
    with_reporting: Size,
    without: Size,
}

pub async fn run() -> anyhow::Result<ExitCode> {
    let mut termination = Termination::new()?;
    let mut output = io::stdout();
    let (mut pair, place) = match Pair::on_kvm() {
        Ok(pair) => (pair, "on KVM"),
        Err(reason) => {
            writeln!(output, "KVM is not usable: {reason:#}.")?;
            (
                Pair::in_process()?,
                "in this process, without KVM (the same driver and device, over real memory)",
            )
        }
    };
    let title = format!("Two {MEMORY} guests fill and free memory {place}");
    writeln!(output, "{title}.")?;

    let is_screen =
        output.is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    let mut chart = is_screen.then(|| Chart::open(title)).transpose()?;
    let started = Instant::now();
    let mut samples = Vec::new();
    let mut ticks = tokio::time::interval(SAMPLE_PERIOD);
    while started.elapsed() < LIMIT {
        tokio::select! {
            status = termination.received() => return Ok(status),
            outcome = &mut pair.finished => {
                outcome?;
                break;
            }
            _ = ticks.tick() => {}
        }
        let [with_reporting, without] = pair.resident()?;
        let sample = Sample { time: started.elapsed(), with_reporting, without };
        samples.push(sample);
        match &mut chart {
            Some(chart) => chart.draw(&samples)?,
            None if samples.len() % SAMPLES_PER_LINE == 0 => writeln!(output, "{}", line(sample))?,
            None => {}
        }
    }
    drop(chart);
    summarise(&mut output, &samples)?;
    Ok(ExitCode::SUCCESS)
}

fn line(sample: Sample) -> String {
    let seconds = sample.time.as_secs_f64();
    let with = sample.with_reporting.0 >> 20;
    let without = sample.without.0 >> 20;
    format!("{seconds:5.1} s   with reporting {with:4} MiB   without {without:4} MiB")
}

fn summarise(output: &mut impl Write, samples: &[Sample]) -> anyhow::Result<()> {
    let last = samples.last().context("the guests ended before they could be measured")?;
    let mean = |read: fn(&Sample) -> Size| {
        Size(samples.iter().map(|sample| read(sample).0).sum::<u64>() / samples.len() as u64)
    };
    let mean_with = mean(|sample| sample.with_reporting);
    let mean_without = mean(|sample| sample.without);
    let rows = [
        ("with reporting", mean_with, last.with_reporting),
        ("without", mean_without, last.without),
    ];
    writeln!(output, "\n{:16}{:>12}{:>12}", "Host memory", "on average", "at the end")?;
    for (name, mean, last) in rows {
        writeln!(output, "{name:16}{:>12}{:>12}", mean.to_string(), last.to_string())?;
    }
    let saved = |with: Size, without: Size| {
        let saved = without.0.saturating_sub(with.0);
        format!("{} ({}%)", Size(saved), saved * 100 / without.0.max(1))
    };
    let on_average = saved(mean_with, mean_without);
    let at_end = saved(last.with_reporting, last.without);
    Ok(writeln!(output, "\nReporting saved {on_average} on average, and {at_end} at the end.")?)
}
