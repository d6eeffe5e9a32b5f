//! What each subcommand does.

pub mod run;

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use anyhow::Context;

use crate::cli::UsageError;

pub fn guest_image() -> anyhow::Result<ExitCode> {
    let mut output = std::io::stdout();
    if output.is_terminal() {
        anyhow::bail!(UsageError("the image is binary; redirect it to a file".into()));
    }
    let written = output.write_all(crate::machine::BUILT_IN_GUEST).and_then(|()| output.flush());
    written.context("cannot write the image")?;
    Ok(ExitCode::SUCCESS)
}
