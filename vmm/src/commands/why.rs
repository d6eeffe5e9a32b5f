//! `ebb why`: what the host needs, what a guest offers, and what `ebb host` has decided about it.

use std::io::Write;

use anyhow::bail;
use ebb_api::{Client, ClientError, Explanation, Granted, HostNeed, RuntimeDir};
use ebb_units::Size;

use crate::display::{age, printable};

pub async fn run(client: &Client, as_json: bool) -> anyhow::Result<()> {
    let runtime = RuntimeDir::open()?;
    let name = client.name();
    // This fails with a clear message if the guest is not running.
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
    write_need(&mut output, explanation.need)?;
    if let Some(Granted { weight, min_memory_bytes }) = explanation.granted {
        writeln!(
            output,
            "\nThe operator's limits for its user leave {name} a weight of {weight} and a minimum of {}.",
            Size(min_memory_bytes)
        )?;
    }
    write_offers(&mut output, &name.to_string(), &explanation)?;
    let heading = match (explanation.decisions.is_empty(), explanation.dry_run) {
        (true, _) => "Nothing has been decided yet.",
        (false, true) => "Decisions, none of them carried out (--dry-run), oldest first:",
        (false, false) => "Decisions, oldest first:",
    };
    writeln!(output, "\n{heading}")?;
    for decision in &explanation.decisions {
        let repeats = if decision.count > 1 {
            format!("; the last of {}", decision.count)
        } else {
            String::new()
        };
        writeln!(
            output,
            "  {:>3} ago  {}{repeats}",
            age(decision.age_seconds),
            printable(&decision.text)
        )?;
    }
    Ok(())
}

fn write_need(output: &mut impl Write, need: HostNeed) -> std::io::Result<()> {
    let [charged, capacity, headroom] =
        [need.charged_bytes, need.capacity_bytes, need.headroom_bytes].map(Size);
    writeln!(
        output,
        "The guests cost {charged} of {capacity}, and the host wants {headroom} free for the next jobs."
    )?;
    match (need.need_bytes, need.deficit_bytes) {
        (0, _) => writeln!(output, "It needs nothing back."),
        (bytes, 0) => writeln!(output, "It needs {} back, for headroom.", Size(bytes)),
        (bytes, deficit) => {
            writeln!(
                output,
                "It needs {} back, and {} of that to keep the budget.",
                Size(bytes),
                Size(deficit)
            )
        }
    }
}

fn write_offers(
    output: &mut impl Write,
    name: &str,
    explanation: &Explanation,
) -> std::io::Result<()> {
    let activity = printable(&explanation.activity);
    let idle = age(explanation.idle_seconds);
    write!(output, "\n{name} was last active {idle} ago, and its state is {activity}. ")?;
    if explanation.offers.is_empty() {
        return writeln!(output, "It has nothing to offer.");
    }
    writeln!(output, "Its offers, with prices in ms for each MiB:")?;
    writeln!(
        output,
        "  {:<12} {:>9} {:>8} {:>8} {:>12}  TAKEN FOR",
        "ACTION", "SIZE", "PRICE", "CPU", "COMES BACK"
    )?;
    for offer in &explanation.offers {
        writeln!(
            output,
            "  {:<12} {:>9} {:>8.2} {:>8.2} {:>11.0}%  {}",
            printable(&offer.action),
            Size(offer.bytes).to_string(),
            offer.price_ms,
            offer.cpu_ms,
            offer.chance * 100.0,
            if offer.for_headroom { "headroom" } else { "the budget only" }
        )?;
    }
    Ok(())
}
