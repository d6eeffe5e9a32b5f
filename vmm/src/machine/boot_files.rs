//! Opening the kernel and the initrd, which may be pipes, and unpacking a compressed kernel.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use ebb_units::Size;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::config::Boot;

/// The most that is read from a pipe or unpacked. A vmlinux with debug information is about half this.
const MAX_COPY: Size = Size::mib(2048);

/// The files that a guest boots from. The built-in guest has none.
#[derive(Default)]
pub struct BootFiles {
    pub kernel: Option<File>,
    pub initrd: Option<File>,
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
        return copy_to_memory(file).with_context(|| format!("cannot read the {what} {path:?}"));
    }
    ensure!(
        kind.is_file(),
        "the {what} {path:?} is not a regular file or a pipe; give the file itself"
    );
    Ok(file)
}

fn decompress(file: File) -> anyhow::Result<File> {
    let mut magic = [0; 6];
    // A file that is too short for any of these is refused by the loader.
    let _ = file.read_exact_at(&mut magic, 0);
    let input = std::io::BufReader::new(&file);
    let (format, unpacked) = match magic {
        [0x1f, 0x8b, ..] => ("gzip", copy_to_memory(flate2::bufread::MultiGzDecoder::new(input))),
        // A kernel build appends the unpacked size to the next two, so only one stream is read.
        [0xfd, b'7', b'z', b'X', b'Z', 0] => {
            ("xz", copy_to_memory(lzma_rust2::XzReader::new(input, false)))
        }
        [0x28, 0xb5, 0x2f, 0xfd, ..] => ("zstd", unpack_zstd(input)),
        _ => return Ok(file),
    };
    unpacked
        .map_err(|error| anyhow!("cannot unpack it as {format}: {error}; fetch or build it again"))
}

fn unpack_zstd(input: impl Read) -> anyhow::Result<File> {
    let mut decoder =
        ruzstd::decoding::StreamingDecoder::new_with_max_window_size(input, MAX_COPY.0)?;
    let file = copy_to_memory(&mut decoder)?;
    let frame = decoder.into_frame_decoder();
    let stated = frame.get_checksum_from_data();
    ensure!(stated.is_none() || stated == frame.get_calculated_checksum(), "its checksum is wrong");
    Ok(file)
}

fn copy_to_memory(input: impl Read) -> anyhow::Result<File> {
    let mut file = File::from(memfd_create("ebb-boot-file", MemfdFlags::CLOEXEC)?);
    if std::io::copy(&mut input.take(MAX_COPY.0 + 1), &mut file)? > MAX_COPY.0 {
        bail!("it is over the limit of {MAX_COPY}");
    }
    file.rewind()?;
    Ok(file)
}
