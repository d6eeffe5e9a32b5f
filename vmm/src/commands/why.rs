//! `ebb why`: what `ebb host` has decided about a guest, and on what figures.

use std::io::Write;

use anyhow::bail;
use ebb_api::{Client, ClientError, RuntimeDir};

use crate::display::{age, printable};

pub async fn run(client: &Client, as_json: bool) -> anyhow::Result<()> {
    let (runtime, name) = (RuntimeDir::open()?, client.name());
    client.pid()?;
    let explanation = match Client::explanation(&runtime, name).await {
        Ok(explanation) => explanation,
        Err(error) if error.is_gone() => {
            bail!("`ebb host` is not running, so nothing decides about {name}; start it")
        }
        Err(ClientError::Refused(_, why)) => bail!("{}", printable(&why)),
        Err(error) => bail!("cannot ask `ebb host`: {error}"),
    };
    let mut output = std::io::stdout().lock();
    if as_json {
        return Ok(writeln!(output, "{:#}", ebb_control::json::without_nulls(&explanation))?);
    }
    writeln!(output, "{name} is {}. At its last poll:", printable(&explanation.activity))?;
    for check in &explanation.checks {
        writeln!(output, "  {}", printable(&check.text))?;
    }
    let heading = match (explanation.decisions.is_empty(), explanation.dry_run) {
        (true, _) => "Nothing has been decided yet.",
        (false, true) => "Decisions, none of them carried out (--dry-run), oldest first:",
        (false, false) => "Decisions, oldest first:",
    };
    writeln!(output, "\n{heading}")?;
    for decision in &explanation.decisions {
        let series = if decision.count > 1 {
            format!("; the last of {}", decision.count)
        } else {
            String::new()
        };
        writeln!(
            output,
            "  {:>3} ago  {}{series}",
            age(decision.age_seconds),
            printable(&decision.text)
        )?;
    }
    Ok(())
}
