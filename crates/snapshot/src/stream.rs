//! A snapshot on a connection, which is how a VMM sends one to `ebb snapshot`.
//!
//! The VMM pauses the guest, and sends frames of an offset, a length and that many bytes. The frames
//! are parts of the memory file, until one has the special offset of the state file or of a failure.
//! The client then copies the disks. Meanwhile it sends a byte every second, which the VMM echoes.
//! The VMM resumes the guest when the client hangs up or falls silent.

use std::io;
use std::time::Duration;

use anyhow::{bail, ensure};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::runtime::Handle;
use tokio::time::timeout;

use crate::Snapshot;
use crate::format::MAX_STATE_BYTES;

/// The offsets that mark a frame as the state file, and as an error message.
const STATE: u64 = u64::MAX;
const FAILURE: u64 = u64::MAX - 1;
/// A client that stalls for this long no longer keeps the guest paused.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const HEARTBEAT_PERIOD: Duration = Duration::from_secs(1);

/// Sends the snapshot of a paused guest, and returns once the guest may run again. `take` passes the
/// parts of the memory file to its argument, and returns the state. Call this on one of tokio's
/// blocking threads.
pub fn send(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    take: impl FnOnce(&mut dyn FnMut(u64, &[u8]) -> io::Result<()>) -> anyhow::Result<Snapshot>,
) {
    let runtime = Handle::current();
    let mut has_stalled = false;
    let mut write = |offset: u64, bytes: &[u8]| {
        if has_stalled {
            return Err(io::ErrorKind::TimedOut.into());
        }
        let frame = async {
            stream
                .write_all([offset, bytes.len() as u64].map(u64::to_le_bytes).as_flattened())
                .await?;
            stream.write_all(bytes).await
        };
        runtime
            .block_on(async { timeout(STALL_TIMEOUT, frame).await })
            .inspect_err(|_| has_stalled = true)?
    };
    let outcome = match take(&mut write).and_then(|snapshot| snapshot.encode()) {
        Ok(state) => write(STATE, &state),
        Err(error) => write(FAILURE, format!("{error:#}").as_bytes()),
    };
    let echo = async {
        while let Ok(Ok(byte)) = timeout(STALL_TIMEOUT, stream.read_u8()).await {
            timeout(STALL_TIMEOUT, stream.write_u8(byte)).await??;
        }
        io::Result::Ok(())
    };
    // An error means that the client has gone.
    let _ = outcome.and_then(|()| runtime.block_on(echo));
}

/// Passes each part of the memory file to `write`, and returns the state.
pub(crate) async fn receive(
    stream: &mut (impl AsyncRead + Unpin),
    mut write: impl FnMut(u64, &[u8]) -> anyhow::Result<()>,
) -> anyhow::Result<Snapshot> {
    let mut bytes = Vec::new();
    loop {
        let offset = stream.read_u64_le().await.map_err(cut_off)?;
        let length = stream.read_u64_le().await.map_err(cut_off)?;
        ensure!(length <= MAX_STATE_BYTES, "the VMM has sent a frame of {length} bytes");
        bytes.resize(length.try_into()?, 0);
        stream.read_exact(&mut bytes).await.map_err(cut_off)?;
        match offset {
            STATE => return Snapshot::decode(&bytes),
            FAILURE => bail!("{}", String::from_utf8_lossy(&bytes).replace(char::is_control, " ")),
            _ => write(offset, &bytes)?,
        }
    }
}

/// Waits for `work`. This succeeds only if the guest has stayed paused until that was finished.
pub(crate) async fn keep_paused<T>(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    work: impl Future<Output = T>,
) -> anyhow::Result<T> {
    let mut work = std::pin::pin!(work);
    loop {
        let outcome = timeout(HEARTBEAT_PERIOD, &mut work).await;
        heartbeat(stream).await?;
        if let Ok(outcome) = outcome {
            return Ok(outcome);
        }
    }
}

async fn heartbeat(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> anyhow::Result<()> {
    stream.write_u8(0).await.map_err(cut_off)?;
    stream.read_u8().await.map(drop).map_err(cut_off)
}

fn cut_off(error: io::Error) -> anyhow::Error {
    anyhow::anyhow!("its VMM has stopped, or has given up waiting for this command ({error})")
}
