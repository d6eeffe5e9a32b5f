//! `ebb cp`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use anyhow::{bail, ensure};
use ebb_api::{Client, Name};
use ebb_jobs::Exec;

use crate::cli::UsageError;
use crate::signals::{Interrupted, Termination};

/// Splits `NAME:PATH`. Returns `None` for a path of the host.
fn in_guest(argument: &OsStr) -> anyhow::Result<Option<(Name, &[u8])>> {
    let bytes = argument.as_bytes();
    let usage = |problem: &str| UsageError(format!("cannot copy {argument:?}: {problem}"));
    ensure!(!bytes.is_empty(), usage("a path cannot be empty"));
    ensure!(bytes != b"-", usage("for a stream, run tar with `ebb exec`"));
    let mut parts = bytes.splitn(2, |&byte| byte == b':');
    let (Some(name), Some(path)) = (parts.next(), parts.next()) else { return Ok(None) };
    if name.starts_with(b".") || name.contains(&b'/') {
        return Ok(None);
    }
    ensure!(!path.is_empty(), usage("add a path after the guest's name"));
    let name = String::from_utf8_lossy(name).parse().map_err(|error: String| usage(&error))?;
    Ok(Some((name, path)))
}

/// `find` returns the client of a guest.
pub async fn run(
    find: impl AsyncFnOnce(Name) -> anyhow::Result<Client>,
    source: &OsStr,
    destination: &OsStr,
) -> anyhow::Result<()> {
    let copy = async {
        match (in_guest(source)?, in_guest(destination)?) {
            (Some((name, path)), None) => {
                Exec::connect(&find(name).await?).await?.copy_out(path, destination.as_ref()).await
            }
            (None, Some((name, path))) => {
                Exec::connect(&find(name).await?).await?.copy_in(source.as_ref(), path).await
            }
            _ => bail!(UsageError(
                "give one path as NAME:PATH in a guest, and the other on the host; start a host's path with ./ if it has a colon".into()
            )),
        }
    };
    // The signals are handled so that an unfinished file is removed.
    let mut termination = Termination::new()?;
    let skipped = tokio::select! {
        skipped = copy => skipped?,
        signal = termination.next() => bail!(Interrupted { signal, message: "the copy was interrupted" }),
    };
    if skipped > 0 {
        tracing::warn!("devices, sockets and FIFOs are not copied, and there were {skipped}");
    }
    Ok(())
}
