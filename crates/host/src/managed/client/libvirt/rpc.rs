//! libvirt's RPC protocol: XDR messages on a Unix socket. Speaking it here means that ebb needs no
//! libvirt library.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::super::{MAX_REPLY_BYTES, connect, quoted};

const PROGRAM: u32 = 0x2000_8086;
const VERSION: u32 = 1;
/// A message starts with its length, and then the program, version, procedure, type, serial and
/// status.
const HEADER_BYTES: u32 = 28;
const TYPE_REPLY: u32 = 1;
const AUTH_POLKIT: u32 = 2;

/// The remote procedures that ebb calls. Their numbers are part of libvirt's stable wire format.
#[derive(Clone, Copy, Debug)]
pub(super) enum Procedure {
    ConnectOpen = 1,
    ConnectClose = 2,
    DomainGetXmlDesc = 14,
    DomainGetInfo = 16,
    DomainBlockStats = 64,
    AuthList = 66,
    AuthPolkit = 70,
    DomainMemoryStats = 159,
    DomainGetJobInfo = 163,
    DomainSetMemoryFlags = 204,
    ConnectListAllDomains = 273,
    DomainSetMemoryStatsPeriod = 308,
}

/// Encodes a call's arguments as XDR.
#[derive(Default)]
pub(super) struct Encoder(Vec<u8>);

impl Encoder {
    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn u32(self, value: u32) -> Self {
        self.bytes(&value.to_be_bytes())
    }

    pub fn u64(self, value: u64) -> Self {
        self.bytes(&value.to_be_bytes())
    }

    pub fn string(self, text: &str) -> Self {
        self.u32(text.len().try_into().unwrap_or(u32::MAX)).bytes(text.as_bytes())
    }
}

/// Decodes a reply from XDR, one value after another.
pub(super) struct Decoder(std::vec::IntoIter<u8>);

impl Decoder {
    fn take(&mut self, length: usize) -> anyhow::Result<Vec<u8>> {
        ensure!(length <= self.0.len(), "libvirt's reply is cut short");
        let mut bytes: Vec<_> = self.0.by_ref().take(length.next_multiple_of(4)).collect();
        bytes.truncate(length);
        Ok(bytes)
    }

    pub fn bytes<const N: usize>(&mut self) -> anyhow::Result<[u8; N]> {
        Ok(self.take(N)?.as_slice().try_into()?)
    }

    pub fn u32(&mut self) -> anyhow::Result<u32> {
        self.bytes().map(u32::from_be_bytes)
    }

    pub fn u64(&mut self) -> anyhow::Result<u64> {
        self.bytes().map(u64::from_be_bytes)
    }

    pub fn string(&mut self) -> anyhow::Result<String> {
        let length = self.u32()? as usize;
        Ok(String::from_utf8_lossy(&self.take(length)?).into_owned())
    }

    pub fn list<T>(
        &mut self,
        item: impl Fn(&mut Self) -> anyhow::Result<T>,
    ) -> anyhow::Result<Vec<T>> {
        (0..self.u32()?).map(|_| item(self)).collect()
    }
}

pub(super) struct Connection {
    stream: UnixStream,
    serial: u32,
}

impl Connection {
    /// Runs `calls` on a new connection to the driver at `uri`.
    pub async fn with<T>(
        socket: &Path,
        uri: &str,
        calls: impl AsyncFnOnce(&mut Self) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let mut connection = Self { stream: connect(socket)?, serial: 0 };
        let methods =
            connection.call(Procedure::AuthList, Encoder::default()).await?.list(Decoder::u32)?;
        if methods.contains(&AUTH_POLKIT) {
            connection.call(Procedure::AuthPolkit, Encoder::default()).await?;
        }
        connection
            .call(Procedure::ConnectOpen, Encoder::default().u32(1).string(uri).u32(0))
            .await?;
        let outcome = calls(&mut connection).await;
        // The daemon logs an error if a connection ends without this call. A failure here makes no
        // difference to the calls before it.
        let _ = connection.call(Procedure::ConnectClose, Encoder::default()).await;
        outcome
    }

    /// Makes one call, and returns its reply.
    pub async fn call(
        &mut self,
        procedure: Procedure,
        arguments: Encoder,
    ) -> anyhow::Result<Decoder> {
        self.serial += 1;
        let length = HEADER_BYTES + u32::try_from(arguments.0.len())?;
        let header = [length, PROGRAM, VERSION, procedure as u32, 0, self.serial, 0];
        let message = header.into_iter().fold(Encoder::default(), Encoder::u32).bytes(&arguments.0);
        self.stream.write_all(&message.0).await?;

        let length =
            self.stream.read_u32().await.context("libvirt has closed the connection")? as usize;
        ensure!(
            (HEADER_BYTES as usize..=MAX_REPLY_BYTES).contains(&length),
            "it does not speak libvirt's protocol"
        );
        let mut body = vec![0; length - 4];
        self.stream.read_exact(&mut body).await.context("libvirt has closed the connection")?;
        let mut reply = Decoder(body.into_iter());
        for expected in [PROGRAM, VERSION, procedure as u32, TYPE_REPLY, self.serial] {
            ensure!(reply.u32()? == expected, "it does not speak libvirt's protocol");
        }
        if reply.u32()? != 0 {
            // An error starts with its code, its origin, and whether it has a message.
            let [.., has_message] = reply.bytes::<12>()?;
            let message = if has_message == 0 { String::new() } else { reply.string()? };
            bail!("libvirt refuses {procedure:?}: {}", quoted(&message));
        }
        Ok(reply)
    }
}
