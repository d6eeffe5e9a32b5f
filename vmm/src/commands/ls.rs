//! `ebb ls`.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

use ebb_api::{Charge, Client, Name, Overview, RuntimeDir, ServiceState, Status};
use ebb_control::record::{self, Record};
use ebb_control::socket::remove_if_stale;
use ebb_units::Size;
use serde_json::json;
use tokio::time::timeout;

use crate::display::{age, printable};
use crate::survey::{self, Survey};

const SERVICE_TIMEOUT: Duration = Duration::from_secs(3);
/// With at most this many guests of other VMMs, each is asked for its current status, on a
/// connection of its own to `ebb host`. With more, the service's last poll is used.
const FEW_MANAGED: usize = 16;

const HEADINGS: [&str; 13] = [
    "NAME",
    "STATE",
    "PID",
    "CPUS",
    "MEMORY",
    "RESIDENT",
    "LAZY",
    "BALLOON",
    "AVAILABLE",
    "UP",
    "SWAPPED",
    "CHARGED",
    "VMM",
];
const ENDED_HEADINGS: [&str; 5] = ["NAME", "STATUS", "ENDED", "RAN", "REASON"];

/// A guest's entry in the output of `--json`.
#[derive(serde::Serialize)]
struct Listed<'a> {
    #[serde(flatten)]
    status: &'a Status,
    #[serde(flatten)]
    charge: Option<&'a Charge>,
}

/// The guests to list.
struct Listing {
    /// The status is `None` for a guest that is unreachable.
    guests: BTreeMap<Name, Option<Status>>,
    charges: BTreeMap<Name, Charge>,
    /// The guests that have ended, with the latest first.
    ended: Vec<(Name, Record)>,
}

pub async fn run(includes_ended: bool, is_quiet: bool, as_json: bool) -> anyhow::Result<()> {
    let mut listing = gather().await?;
    if includes_ended {
        listing.ended = record::ended(&RuntimeDir::open()?)?;
        listing
            .ended
            .retain(|(name, record)| !record.is_temporary && !listing.guests.contains_key(name));
    }
    let mut output = std::io::BufWriter::new(std::io::stdout().lock());
    if is_quiet {
        for name in listing.guests.keys().chain(listing.ended.iter().map(|(name, _)| name)) {
            writeln!(output, "{name}")?;
        }
    } else if as_json {
        write_json(&mut output, &listing)?;
    } else {
        write_tables(&mut output, &listing)?;
        output.flush()?;
        note_missing_cgroups(&listing);
    }
    Ok(output.flush()?)
}

/// Says why guests have no cgroup, once for each reason.
fn note_missing_cgroups(listing: &Listing) {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for (name, status) in &listing.guests {
        if let Some(reason) = status.as_ref().and_then(|status| status.cgroup_obstacle.as_ref()) {
            by_reason.entry(reason).or_default().push(name.to_string());
        }
    }
    for (reason, names) in by_reason {
        let _ = writeln!(
            std::io::stderr(),
            "ebb: no cgroup, and so no offloading, for {}: {}",
            names.join(", "),
            printable(reason)
        );
    }
}

async fn gather() -> anyhow::Result<Listing> {
    let survey = Survey::new(RuntimeDir::open()?);
    let overview = timeout(SERVICE_TIMEOUT, Client::overview(survey.runtime())).await;
    let host = match overview.unwrap_or(ServiceState::Silent) {
        ServiceState::Running(host) => host,
        ServiceState::NotRunning => Overview::default(),
        ServiceState::Silent => {
            tracing::warn!(
                "`ebb host` does not answer, so only the guests in the runtime folder are listed"
            );
            Overview::default()
        }
    };
    let mut from_service = survey::from_service(&host);
    let names = survey.runtime().names()?;
    // An ebb guest that has no socket has ended since the service's last poll.
    from_service.retain(|name, guest| guest.is_elsewhere() || names.binary_search(name).is_ok());

    // Requests run concurrently, so that unresponsive guests time out together.
    let requests: Vec<_> = names
        .into_iter()
        .filter(|name| !from_service.contains_key(name))
        .map(|name| (name.clone(), tokio::spawn(survey.status(name))))
        .collect();
    let managed = from_service.iter().filter(|(_, guest)| guest.managed).map(|(name, _)| name);
    let managed_requests = if managed.clone().count() <= FEW_MANAGED {
        let ask = |name: &Name| (name.clone(), tokio::spawn(survey.managed_status(name.clone())));
        managed.map(ask).collect()
    } else {
        Vec::new()
    };

    let mut guests = BTreeMap::new();
    for (name, request) in requests {
        match request.await? {
            Ok(status) => {
                guests.insert(name, Some(status));
            }
            Err(error) if error.is_gone() => remove_if_stale(survey.runtime(), &name),
            Err(error) => {
                tracing::warn!("{error}");
                guests.insert(name, None);
            }
        }
    }
    let statuses = guests.iter().filter_map(|(name, status)| Some((name, status.as_ref()?)));
    let (mut charges, _) = survey.charges(statuses);
    for (name, guest) in from_service {
        charges.insert(name.clone(), guest.charge);
        guests.insert(name, guest.status.clone());
    }
    for (name, request) in managed_requests {
        guests.insert(name, request.await?);
    }
    Ok(Listing { guests, charges, ended: Vec::new() })
}

fn write_json(output: &mut impl Write, listing: &Listing) -> std::io::Result<()> {
    let Listing { guests, charges, ended } = listing;
    let list = guests.iter().map(|(name, status)| match status {
        Some(status) => {
            ebb_control::json::without_nulls(&Listed { status, charge: charges.get(name) })
        }
        None => json!({ "name": name.to_string(), "state": "Unreachable" }),
    });
    let ended = ended.iter().map(|(name, record)| {
        let mut entry = ebb_control::json::without_nulls(record);
        entry["name"] = name.to_string().into();
        entry["state"] = "Ended".into();
        entry
    });
    writeln!(output, "{:#}", json!(list.chain(ended).collect::<Vec<_>>()))
}

fn write_tables(output: &mut impl Write, listing: &Listing) -> std::io::Result<()> {
    let Listing { guests, charges, ended } = listing;
    let rows = guests.iter().map(|(name, status)| row(name, status.as_ref(), charges.get(name)));
    write_table(output, &HEADINGS, rows)?;
    if !ended.is_empty() {
        writeln!(output)?;
        write_table(
            output,
            &ENDED_HEADINGS,
            ended.iter().map(|(name, record)| ended_row(name, record)),
        )?;
    }
    Ok(())
}

fn write_table(
    output: &mut impl Write,
    headings: &[&str],
    rows: impl Iterator<Item = Vec<String>>,
) -> std::io::Result<()> {
    let first_row = headings.iter().map(ToString::to_string).collect();
    let rows: Vec<_> = [first_row].into_iter().chain(rows).collect();
    let mut widths = vec![0; headings.len()];
    for row in &rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }
    for row in &rows {
        // Text is aligned to the left, and figures to the right.
        let cells =
            row.iter().zip(&widths).zip(headings).map(|((cell, width), heading)| match *heading {
                "NAME" | "STATE" | "REASON" => format!("{cell:<width$}"),
                _ => format!("{cell:>width$}"),
            });
        writeln!(output, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(())
}

fn ended_row(name: &Name, record: &Record) -> Vec<String> {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let ended = record.ended_unix_seconds;
    vec![
        name.to_string(),
        record.exit_status.to_string(),
        ended.map_or("-".into(), |ended| format!("{} ago", age(now.saturating_sub(ended)))),
        ended.map_or("-".into(), |ended| age(ended.saturating_sub(record.started_unix_seconds))),
        printable(record.reason.lines().next().unwrap_or_default()),
    ]
}

fn row(name: &Name, status: Option<&Status>, charge: Option<&Charge>) -> Vec<String> {
    let Some(status) = status else { return vec![name.to_string(), "unreachable".into()] };
    let size = |bytes: Option<u64>| bytes.map_or("-".into(), |bytes| Size(bytes).to_string());
    vec![
        name.to_string(),
        crate::display::state(status).into(),
        status.pid.to_string(),
        status.cpus.to_string(),
        size(Some(status.memory_bytes)),
        size(status.resident_bytes),
        size(status.lazy_free_bytes),
        size(Some(status.balloon.actual_bytes)),
        size(status.statistics.and_then(|statistics| statistics.available_bytes)),
        age(status.uptime_seconds),
        size(status.swapped_bytes),
        size(charge.map(|charge| charge.charged_bytes)),
        status.vmm().into(),
    ]
}
