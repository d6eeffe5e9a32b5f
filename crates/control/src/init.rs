//! The host's side of a connection to ebb's init. The guest controls every reply, so none is
//! trusted.

use std::io;
use std::time::Duration;

use anyhow::ensure;
use ebb_init::{
    CANNOT_RUN, CHUNK_BYTES, Input, MAX_MESSAGE_BYTES, MAX_REQUEST_BYTES, NOT_FOUND, OWN_FAILURE,
    PORT, Reply, Request, decode, encode,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

/// An init that is not ready closes the connection, and the host connects again after this time.
const RETRY_PERIOD: Duration = Duration::from_millis(20);
/// Text from the init is cut to this length.
const MAX_MESSAGE_CHARS: usize = 2000;
/// The error for a message that is not expected.
pub const UNEXPECTED_REPLY: &str = "the guest does not answer as ebb's init does";

/// The error for a request that the init could not carry out.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct RequestFailed {
    /// The status with which `ebb` should exit.
    pub status: u8,
    message: String,
}

/// A connection whose request has been accepted.
pub struct Channel {
    /// The messages from the init.
    pub replies: Replies,
    /// The messages to the init.
    pub inputs: Inputs,
}

/// The receiving half of a [`Channel`].
pub struct Replies {
    socket: OwnedReadHalf,
    /// Bytes that have been read but not yet decoded.
    received: Vec<u8>,
}

/// The sending half of a [`Channel`].
pub struct Inputs(OwnedWriteHalf);

/// Makes a guest's text safe for a terminal, by removing control characters and limiting its
/// length.
pub(crate) fn printable(text: &str) -> String {
    text.chars().filter(|c| !c.is_control()).take(MAX_MESSAGE_CHARS).collect()
}

impl Replies {
    /// Returns the next reply, or `None` once the init has closed the connection. A
    /// [`Reply::Failed`] becomes the error [`RequestFailed`].
    pub async fn next(&mut self) -> anyhow::Result<Option<Reply>> {
        let Self { socket, received } = self;
        loop {
            match decode(received, MAX_MESSAGE_BYTES)
                .map_err(|_| anyhow::anyhow!(UNEXPECTED_REPLY))?
            {
                Some(Reply::Failed { status, message }) => anyhow::bail!(RequestFailed {
                    status: if [CANNOT_RUN, NOT_FOUND].contains(&status) {
                        status
                    } else {
                        OWN_FAILURE
                    },
                    message: printable(&message),
                }),
                Some(Reply::OutOfMemory(line)) => {
                    return Ok(Some(Reply::OutOfMemory(printable(&line))));
                }
                Some(reply) => return Ok(Some(reply)),
                None => received.reserve(CHUNK_BYTES),
            }
            if socket.read_buf(received).await.unwrap_or(0) == 0 {
                return Ok(None);
            }
        }
    }
}

impl Channel {
    /// Returns the socket, and the bytes that have been read from it beyond the last reply.
    pub fn into_stream(self) -> anyhow::Result<(UnixStream, Vec<u8>)> {
        Ok((self.replies.socket.reunite(self.inputs.0)?, self.replies.received))
    }
}

impl Inputs {
    /// Sends a message. This waits for as long as the guest does not read.
    pub async fn send(&mut self, input: &Input) -> io::Result<()> {
        self.0.write_all(&encode(input)).await
    }
}

/// Sends a request, and tries again until the init accepts or refuses it. There is no timeout.
/// `connect` opens a new connection to the guest's vsock device.
pub async fn call<F>(connect: impl Fn() -> F, request: &Request) -> anyhow::Result<Channel>
where
    F: Future<Output = anyhow::Result<UnixStream>>,
{
    let request = encode(request);
    ensure!(
        request.len() <= MAX_REQUEST_BYTES,
        "the command and its environment are longer than Linux allows"
    );
    let first_bytes = [format!("CONNECT {PORT}\n").as_bytes(), &request].concat();
    loop {
        let (mut reader, mut writer) = connect().await?.into_split();
        if writer.write_all(&first_bytes).await.is_ok() {
            // Skip the vsock device's reply to `CONNECT`, which is one short line.
            while reader.read_u8().await.is_ok_and(|byte| byte != b'\n') {}
            let mut replies = Replies { socket: reader, received: Vec::new() };
            if let Some(reply) = replies.next().await? {
                ensure!(reply == Reply::Done, UNEXPECTED_REPLY);
                return Ok(Channel { replies, inputs: Inputs(writer) });
            }
        }
        tokio::time::sleep(RETRY_PERIOD).await;
    }
}
