//! Opening the kernel and the initrd, which may be pipes, and unpacking a compressed kernel.

use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use ebb_units::Size;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::config::Boot;

/// The most that is read from a pipe or unpacked. A vmlinux with debug information is about half this.
const MAX_COPY: Size = Size::mib(2048);

/// The files that a guest boots from. The built-in guest has none.
#[derive(Default)]
pub struct BootFiles {
    pub(crate) kernel: Option<File>,
    pub(crate) initrd: Option<File>,
}

impl BootFiles {
    /// This blocks until the writer of a pipe has closed it.
    pub fn open(boot: &Boot) -> anyhow::Result<Self> {
        let Boot::Kernel { kernel: path, initrd, .. } = boot else { return Ok(Self::default()) };
        let kernel = open(path, "kernel")?;
        let initrd = initrd.as_deref().map(|path| open(path, "initrd")).transpose()?;
        let kernel = decompress(kernel).with_context(|| format!("cannot boot {path:?}"))?;
        Ok(Self { kernel: Some(kernel), initrd })
    }
}

fn open(path: &Path, what: &str) -> anyhow::Result<File> {
    let file = File::open(path).map_err(|error| {
        anyhow!("cannot open the {what} {path:?}: {error}; check the path and its permissions")
    })?;
    let kind = file.metadata()?.file_type();
    if kind.is_fifo() {
        let mut copy = memory_file()?;
        append(&mut copy, file).with_context(|| format!("cannot read the {what} {path:?}"))?;
        ensure!(
            copy.stream_position()? > 0,
            "the {what} {path:?} is an empty pipe; check the command that writes to it"
        );
        copy.rewind()?;
        return Ok(copy);
    }
    ensure!(
        kind.is_file(),
        "the {what} {path:?} is not a regular file or a pipe; give the file itself"
    );
    Ok(file)
}

/// A compressed file may have several members, as parallel compressors write it. Whatever follows the last is
/// ignored: a kernel build appends the unpacked size.
fn decompress(file: File) -> anyhow::Result<File> {
    let mut input = BufReader::new(&file);
    let mut output = memory_file()?;
    loop {
        let mut magic = [0; 8];
        // A file that is too short for any of these is refused by the loader.
        let _ = file.read_exact_at(&mut magic, input.stream_position()?);
        let (format, outcome) = match magic {
            [0x1f, 0x8b, ..] => {
                ("gzip", append(&mut output, flate2::bufread::GzDecoder::new(&mut input)))
            }
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
                ("xz", append(&mut output, lzma_rust2::XzReader::new(&mut input, false)))
            }
            [0x28, 0xb5, 0x2f, 0xfd, ..] => ("zstd", append_zstd(&mut output, &mut input)),
            // A skippable frame of zstd's.
            [0x50..=0x5f, 0x2a, 0x4d, 0x18, length @ ..] => {
                ("zstd", Ok(input.seek_relative(8 + i64::from(u32::from_le_bytes(length)))?))
            }
            _ if input.stream_position()? == 0 => return Ok(file),
            _ => return Ok(output),
        };
        outcome.map_err(|error| {
            anyhow!("cannot unpack it as {format}: {error}; fetch or build it again")
        })?;
    }
}

fn append_zstd(output: &mut File, input: impl Read) -> anyhow::Result<()> {
    let mut decoder =
        ruzstd::decoding::StreamingDecoder::new_with_max_window_size(input, MAX_COPY.0)?;
    append(output, &mut decoder)?;
    let frame = decoder.into_frame_decoder();
    let stated = frame.get_checksum_from_data();
    ensure!(stated.is_none() || stated == frame.get_calculated_checksum(), "its checksum is wrong");
    Ok(())
}

fn memory_file() -> std::io::Result<File> {
    Ok(memfd_create("ebb-boot-file", MemfdFlags::CLOEXEC)?.into())
}

fn append(output: &mut File, input: impl Read) -> anyhow::Result<()> {
    let room = MAX_COPY.0 - output.stream_position()?;
    ensure!(
        std::io::copy(&mut input.take(room + 1), output)? <= room,
        "it is over the limit of {MAX_COPY}"
    );
    Ok(())
}
