//! `ebb logs`.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, bail};
use ebb_api::{Client, RuntimeDir, socket};
use ebb_control::console_log;

use super::progress::POLL_PERIOD;

pub async fn run(client: &Client, follows: bool) -> anyhow::Result<()> {
    let name = client.name();
    let runtime = RuntimeDir::open()?;
    let path = runtime.log(name);
    let file = match File::open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            // If no such guest is running, this request fails with the better message.
            client.status().await?;
            bail!(
                "{name} has no log, since its console is the standard output of its VMM; start it with --detach to get one"
            );
        }
        file => file.with_context(|| format!("cannot read {path:?}"))?,
    };
    // A guest's escape sequences must not act on the terminal of whoever reads its log.
    let mut output: Box<dyn Write> = match io::stdout() {
        output if output.is_terminal() => Box::new(anstream::StripStream::new(output)),
        output => Box::new(output),
    };
    let mut position = 0;
    loop {
        // An unlinked log belongs to a guest that has ended, even if a new guest has its name.
        let is_running =
            socket::is_bound(&runtime.socket(name)) == Ok(true) && file.metadata()?.nlink() > 0;
        if follows && !is_running {
            // The VMM writes its last messages after it has closed its socket.
            tokio::time::sleep(POLL_PERIOD).await;
        }
        let before = position;
        let bytes = console_log::read(&file, &mut position)
            .with_context(|| format!("cannot read {path:?}"))?;
        if let lost @ 1.. = position.saturating_sub(before + bytes.len() as u64) {
            tracing::warn!("{lost} earlier bytes are no longer in the log");
        }
        output.write_all(&bytes).and_then(|()| output.flush())?;
        if !follows || !is_running {
            return Ok(());
        }
        tokio::time::sleep(POLL_PERIOD).await;
    }
}
