//! The host's side of `ebb cp`.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use ebb_control::init::{Channel, UNEXPECTED_REPLY};
use ebb_init::tree::{self, Item, Keep, Reader, Writer, name_of};
use ebb_init::{Input, Reply, Request};

const DISCONNECTED: &str = "the guest has ended or hung up before the copy was complete";

fn explain(error: tree::Error) -> anyhow::Error {
    anyhow!(error.message(|number| io::Error::from(number).to_string()))
}

/// `call` sends a request to the init. Returns how many special files were left out.
pub async fn to_guest(
    call: impl AsyncFnOnce(Request) -> anyhow::Result<Channel>,
    source: &Path,
    destination: &[u8],
) -> anyhow::Result<u64> {
    let source = source.as_os_str().as_bytes();
    let mut reader = Reader::new(source);
    // A source that cannot be read is reported before anything is done in the guest.
    let mut next = reader.next_item().map_err(explain)?;
    let name = name_of(source).map(Into::into);
    let Channel { mut replies, mut inputs } =
        call(Request::CopyIn { destination: destination.into(), name }).await?;
    let mut skipped = 0;
    let send = async {
        while let Some(item) = next {
            skipped += u64::from(item == Item::Skipped);
            // If the guest has hung up, its last reply says why.
            if inputs.send(&Input::Item(item)).await.is_err() {
                break;
            }
            next = reader.next_item().map_err(explain)?;
        }
        Ok(())
    };
    let confirm = async {
        ensure!(replies.next().await?.context(DISCONNECTED)? == Reply::Done, UNEXPECTED_REPLY);
        Ok(())
    };
    tokio::try_join!(send, confirm)?;
    Ok(skipped)
}

/// Like [`to_guest`], in the other direction.
pub async fn from_guest(
    call: impl AsyncFnOnce(Request) -> anyhow::Result<Channel>,
    source: &[u8],
    destination: &Path,
) -> anyhow::Result<u64> {
    if let Some(link) = destination.ancestors().find(|path| may_be_from_guest(path)) {
        bail!(
            "{link:?} is a symbolic link, which an earlier copy from a guest may have made; if you trust it, give the path that it leads to"
        );
    }
    ebb_control::survive_file_size_limit();
    let mut writer =
        Writer::new(destination.as_os_str().as_bytes(), name_of(source), Keep::Nothing)
            .map_err(explain)?;
    let mut channel = call(Request::CopyOut(source.into())).await?;
    loop {
        let Reply::Item(item) = channel.replies.next().await?.context(DISCONNECTED)? else {
            bail!(UNEXPECTED_REPLY)
        };
        if writer.write(item).map_err(explain)? {
            return Ok(writer.skipped());
        }
    }
}

/// Whether a path ends in a symbolic link that belongs to this user, as those from a guest do.
fn may_be_from_guest(path: &Path) -> bool {
    // This drops a slash or a dot at the end, which would follow the link.
    let found = path.components().collect::<PathBuf>().symlink_metadata();
    found
        .is_ok_and(|found| found.is_symlink() && found.uid() == rustix::process::geteuid().as_raw())
}
