//! `ebb ls`.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use ebb_api::{Charge, Client, Name, Overview, RuntimeDir, ServiceState, Status};
use ebb_units::Size;
use serde_json::json;
use tokio::time::timeout;

use crate::survey::{self, Survey};
use ebb_control::socket::remove_if_stale;

const SERVICE_TIMEOUT: Duration = Duration::from_secs(3);
/// Up to this many guests of other VMMs are asked anew, each on a connection to `ebb host`.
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

#[derive(serde::Serialize)]
struct Listed<'a> {
    #[serde(flatten)]
    status: &'a Status,
    #[serde(flatten)]
    charge: Option<&'a Charge>,
}

pub async fn run(as_json: bool) -> anyhow::Result<()> {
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
    let mut known = survey::from_service(&host);
    let names = survey.runtime().names()?;
    known.retain(|name, guest| guest.managed || names.binary_search(name).is_ok());

    // Requests run concurrently, so that unresponsive guests time out together.
    let ask = |name: Name| (name.clone(), tokio::spawn(survey.status(name)));
    let requests: Vec<_> =
        names.into_iter().filter(|name| !known.contains_key(name)).map(ask).collect();
    let managed: Vec<_> =
        known.iter().filter(|(_, guest)| guest.managed).map(|(name, _)| name).collect();
    let ask = |&name: &&Name| (name.clone(), tokio::spawn(survey.managed_status(name.clone())));
    let managed: Vec<_> =
        managed.iter().filter(|_| managed.len() <= FEW_MANAGED).map(ask).collect();
    let mut guests = BTreeMap::new();
    for (name, request) in requests {
        match request.await? {
            Err(error) if error.is_gone() => remove_if_stale(survey.runtime(), &name),
            outcome => {
                _ = guests.insert(name, outcome.inspect_err(|error| tracing::warn!("{error}")).ok())
            }
        }
    }
    let (mut charges, _) =
        survey.charges(guests.iter().filter_map(|(name, status)| Some((name, status.as_ref()?))));
    for (name, guest) in known {
        charges.extend(guest.charge.map(|charge| (name.clone(), charge)));
        guests.insert(name, guest.status.clone());
    }
    for (name, request) in managed {
        guests.insert(name, request.await?);
    }

    let mut output = std::io::BufWriter::new(std::io::stdout().lock());
    if as_json {
        let list = guests.iter().map(|(name, status)| match status {
            Some(status) => {
                ebb_control::json::without_nulls(&Listed { status, charge: charges.get(name) })
            }
            None => json!({ "name": name.to_string(), "state": "Unreachable" }),
        });
        writeln!(output, "{:#}", json!(list.collect::<Vec<_>>()))?;
        return Ok(output.flush()?);
    }
    let rows = guests.iter().map(|(name, status)| row(name, status.as_ref(), charges.get(name)));
    let rows: Vec<_> = [HEADINGS.map(String::from).to_vec()].into_iter().chain(rows).collect();
    let width = |column| {
        rows.iter()
            .filter_map(|row: &Vec<String>| row.get(column))
            .map(|cell: &String| cell.chars().count())
            .max()
    };
    let widths: Vec<_> = (0..HEADINGS.len()).map(|column| width(column).unwrap_or(0)).collect();
    for row in &rows {
        let cells =
            row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| match column {
                0 | 1 => format!("{cell:<width$}"),
                _ => format!("{cell:>width$}"),
            });
        writeln!(output, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(output.flush()?)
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
