//! `ebb ls`.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use ebb_api::{Charge, Client, Name, Overview, RuntimeDir, ServiceState, Status};
use ebb_control::socket::remove_if_stale;
use ebb_units::Size;
use serde_json::json;
use tokio::time::timeout;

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
}

pub async fn run(as_json: bool) -> anyhow::Result<()> {
    let listing = gather().await?;
    let mut output = std::io::BufWriter::new(std::io::stdout().lock());
    if as_json {
        write_json(&mut output, &listing)?;
    } else {
        write_table(&mut output, &listing)?;
    }
    Ok(output.flush()?)
}

async fn gather() -> anyhow::Result<Listing> {
    let survey = Survey::new(RuntimeDir::open()?);
    let overview = timeout(SERVICE_TIMEOUT, Client::overview(survey.runtime())).await;
    let host = match overview.unwrap_or(ServiceState::Silent) {
        ServiceState::Running(host) => host,
        ServiceState::NotRunning => Overview::default(),
        ServiceState::Silent => {
            tracing::warn!("`ebb host` does not answer, so guests of other VMMs are left out");
            Overview::default()
        }
    };
    let mut from_service = survey::from_service(&host);
    let names = survey.runtime().names()?;
    // An ebb guest that has no socket has ended since the service's last poll.
    from_service.retain(|name, guest| guest.managed || names.binary_search(name).is_ok());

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
    Ok(Listing { guests, charges })
}

fn write_json(output: &mut impl Write, listing: &Listing) -> std::io::Result<()> {
    let Listing { guests, charges } = listing;
    let list = guests.iter().map(|(name, status)| match status {
        Some(status) => {
            ebb_control::json::without_nulls(&Listed { status, charge: charges.get(name) })
        }
        None => json!({ "name": name.to_string(), "state": "Unreachable" }),
    });
    writeln!(output, "{:#}", json!(list.collect::<Vec<_>>()))
}

fn write_table(output: &mut impl Write, listing: &Listing) -> std::io::Result<()> {
    let Listing { guests, charges } = listing;
    let mut rows = vec![HEADINGS.map(String::from).to_vec()];
    rows.extend(guests.iter().map(|(name, status)| row(name, status.as_ref(), charges.get(name))));
    let mut widths = [0; HEADINGS.len()];
    for row in &rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }
    for row in &rows {
        // The name and the state are aligned to the left, and the other columns to the right.
        let cells =
            row.iter().zip(widths).enumerate().map(|(column, (cell, width))| match column {
                0 | 1 => format!("{cell:<width$}"),
                _ => format!("{cell:>width$}"),
            });
        writeln!(output, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(())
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
        crate::display::age(status.uptime_seconds),
        size(status.swapped_bytes),
        size(charge.map(|charge| charge.charged_bytes)),
        status.vmm().into(),
    ]
}
