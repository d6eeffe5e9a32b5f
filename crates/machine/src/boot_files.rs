//! Opening the kernel and the initrd, which may be pipes, and unpacking a compressed kernel.

use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use ebb_files::{Compression, DecoderLimits, MemberDecoder};
use ebb_units::Size;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::config::Boot;

/// The most bytes that are read from a pipe or unpacked. A vmlinux with debug information is about
/// half this size.
const MAX_COPY: Size = Size::mib(2048);
/// These are higher than the limits for a container image: an xz dictionary may have any size, and
/// a zstd window may be as large as the unpacked kernel may be.
const DECODER_LIMITS: DecoderLimits =
    DecoderLimits { xz_memory_kib: u32::MAX, zstd_window_bytes: MAX_COPY.0 };

/// The files that a guest boots from. The built-in guest has none.
#[derive(Default)]
pub struct BootFiles {
    pub(crate) kernel: Option<File>,
    pub(crate) initrd: Option<File>,
}

impl BootFiles {
    /// Opens the files that `boot` names. If one is a pipe, this blocks until its writer has closed
    /// it.
    pub fn open(boot: &Boot) -> anyhow::Result<Self> {
        let Boot::Kernel { kernel: path, initrd, .. } = boot else { return Ok(Self::default()) };
        let kernel = open(path, "kernel")?;
        let initrd = initrd.as_deref().map(|path| open(path, "initrd")).transpose()?;
        let kernel = decompress(kernel).with_context(|| format!("cannot boot {path:?}"))?;
        Ok(Self { kernel: Some(kernel), initrd })
    }
}

/// Opens a regular file, or copies a pipe into a memfd, because the loader has to seek.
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

/// Unpacks a compressed kernel into a memfd. Any other file is returned as it is.
///
/// The file may have several members, as parallel compressors write it. Whatever follows the last
/// is ignored, because a kernel build appends the unpacked size.
fn decompress(file: File) -> anyhow::Result<File> {
    if compression_at(&file, 0).is_none() {
        return Ok(file);
    }
    let mut input = BufReader::new(&file);
    let mut output = memory_file()?;
    while let Some(compression) = compression_at(&file, input.stream_position()?) {
        let member = MemberDecoder::new(compression, &mut input, DECODER_LIMITS);
        append(&mut output, member).map_err(|error| {
            anyhow!("cannot unpack it as {}: {error}; fetch or build it again", compression.name())
        })?;
    }
    Ok(output)
}

/// The format of the member that starts at `offset`, if one does. No member is shorter than 8
/// bytes, so the 4 bytes of an appended size are never taken for one.
fn compression_at(file: &File, offset: u64) -> Option<Compression> {
    let mut head = [0; 8];
    file.read_exact_at(&mut head, offset).ok()?;
    Compression::detect(&head)
}

fn memory_file() -> std::io::Result<File> {
    Ok(memfd_create("ebb-boot-file", MemfdFlags::CLOEXEC)?.into())
}

/// Copies `input` to the end of `output`, and fails if `output` would exceed [`MAX_COPY`].
fn append(output: &mut File, input: impl Read) -> anyhow::Result<()> {
    let room = MAX_COPY.0 - output.stream_position()?;
    ensure!(
        std::io::copy(&mut input.take(room + 1), output)? <= room,
        "it is over the limit of {MAX_COPY}"
    );
    Ok(())
}
