//! `ebb logs`.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;

use anstream::stream::{AsLockedWrite, RawStream};
use anyhow::{Context, bail};
use ebb_api::{Client, RuntimeDir, socket};
use ebb_control::guest_log::{Entry, OutputStream, Reader};
use ebb_control::record::RecordFile;

use super::progress::POLL_PERIOD;

pub async fn run(client: &Client, follows: bool, mut tail: Option<usize>) -> anyhow::Result<()> {
    let name = client.name();
    let runtime = RuntimeDir::open()?;
    let path = runtime.log(name);
    let file = match File::open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            if RecordFile::open(&runtime, name)?.is_some_and(|record| record.has_ended()) {
                bail!("{name} has left no log; only the latest guests of --detach do");
            }
            // If no such guest is running, this request fails with the better message.
            client.status().await?;
            bail!(
                "{name} has no log, since its console is the standard output of its VMM; start it with --detach to get one"
            );
        }
        file => file.with_context(|| format!("cannot read {path:?}"))?,
    };
    let cannot_read = || format!("cannot read {path:?}");
    let mut reader = Reader::new(&file).with_context(cannot_read)?;
    let mut output = harmless(io::stdout());
    let mut errors = harmless(io::stderr());
    loop {
        // An unlinked log belongs to a guest that has ended, even if a new guest has its name.
        let is_running =
            socket::is_bound(&runtime.socket(name)) == Ok(true) && file.metadata()?.nlink() > 0;
        if follows && !is_running {
            // The VMM writes its last messages after it has closed its socket.
            tokio::time::sleep(POLL_PERIOD).await;
        }
        let mut entries = reader.read().with_context(cannot_read)?;
        if let Some(lines) = tail.take() {
            keep_last_lines(&mut entries, lines);
        }
        for entry in entries {
            match entry {
                Entry::Data(stream, bytes) => {
                    let stream =
                        if stream == OutputStream::Output { &mut output } else { &mut errors };
                    stream.write_all(&bytes).and_then(|()| stream.flush())?;
                }
                Entry::Dropped(lost) => {
                    tracing::warn!(
                        "{lost} bytes are missing here, because the log or its folder was full"
                    )
                }
            }
        }
        if !follows || !is_running {
            return Ok(());
        }
        tokio::time::sleep(POLL_PERIOD).await;
    }
}

/// A guest's escape sequences must not act on the terminal of whoever reads its log.
fn harmless(stream: impl RawStream + AsLockedWrite + 'static) -> Box<dyn Write> {
    if stream.is_terminal() {
        Box::new(anstream::StripStream::new(stream))
    } else {
        Box::new(stream)
    }
}

/// Removes all that comes before the last `lines` lines of output and errors together.
fn keep_last_lines(entries: &mut Vec<Entry>, lines: usize) {
    if lines == 0 {
        return entries.clear();
    }
    let data = entries.iter().enumerate().filter_map(|(index, entry)| match entry {
        Entry::Data(OutputStream::Remarks, _) | Entry::Dropped(_) => None,
        Entry::Data(_, bytes) => Some((index, bytes)),
    });
    let bytes =
        data.flat_map(|(index, bytes)| bytes.iter().enumerate().map(move |byte| (index, byte)));
    // The last byte ends a line, even if it is not a newline.
    let mut line_ends =
        bytes.rev().enumerate().filter(|&(back, (_, (_, &byte)))| back == 0 || byte == b'\n');
    if let Some((_, (index, (offset, _)))) = line_ends.nth(lines) {
        entries.drain(..index);
        if let Entry::Data(_, bytes) = &mut entries[0] {
            bytes.drain(..=offset);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_counts_the_lines_of_both_streams_and_an_unfinished_one() {
        let tail = |last: &str, lines| {
            let mut entries = vec![
                Entry::Dropped(5),
                Entry::Data(OutputStream::Output, "a\nb\n".into()),
                Entry::Data(OutputStream::Error, last.into()),
                Entry::Data(OutputStream::Remarks, "!\n".into()),
            ];
            keep_last_lines(&mut entries, lines);
            let text = entries.into_iter().map(|entry| match entry {
                Entry::Data(_, bytes) => String::from_utf8(bytes).unwrap(),
                Entry::Dropped(_) => "?".into(),
            });
            text.collect::<String>()
        };
        assert_eq!(tail("c\n", 0), "");
        assert_eq!(tail("c\n", 1), "c\n!\n");
        assert_eq!(tail("c", 2), "b\nc!\n");
        assert_eq!(tail("c\n", 3), "?a\nb\nc\n!\n");
    }
}
