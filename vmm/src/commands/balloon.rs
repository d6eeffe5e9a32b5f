//! `ebb balloon`.

use std::io::Write;

use ebb_api::Client;
use ebb_units::Size;

use super::progress::{cannot_move, reword_if_stopped, wait_for_balloon};

pub async fn run(client: &Client, size: Size) -> anyhow::Result<()> {
    let mib = size.0.div_ceil(Size::mib(1).0);
    client.set_balloon(mib.try_into().unwrap_or(u32::MAX)).await?;
    let status = wait_for_balloon(client, "resizing")
        .await
        .map_err(|error| reword_if_stopped(error.into(), "resized"))?;
    let name = client.name();
    let balloon = status.balloon;
    let holds = Size(balloon.actual_bytes);
    let target = Size(balloon.target_bytes);
    let whole = Size(status.memory_bytes);
    let left = Size(whole.0.saturating_sub(holds.0));

    let mut output = std::io::stdout();
    writeln!(
        output,
        "{name}: the balloon holds {holds}, which leaves the guest {left} of {whole}"
    )?;
    if balloon.target_bytes > balloon.operator_bytes {
        writeln!(output, "A lease keeps the target at {target} for now.")?;
    }
    if holds != target {
        let reason = cannot_move(&status).unwrap_or("the guest has stopped short of it");
        writeln!(output, "The target of {target} stands, but {reason}.")?;
    }
    Ok(())
}
