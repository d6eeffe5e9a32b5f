//! Decompression of gzip, xz and zstd.
//!
//! A file in any of these formats is a series of parts that are compressed separately. gzip calls
//! them members, xz streams and zstd frames; this module says "member" for all three. Parallel
//! compressors write several, and a zstd layer of a container image may have one for each file.
//!
//! [`decompressed`] reads a whole file. A caller that has its own rule for what may follow a
//! member, as the kernel loader has, uses a [`MemberDecoder`] for each.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::GzDecoder;
use lzma_rust2::XzReader;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

const BUFFER_BYTES: usize = 256 << 10;
/// The limit on the total of the zeros between and after a file's members.
const MAX_PADDING_BYTES: usize = 64 << 20;
/// The limits of [`decompressed`], whose input may be hostile. `xz -9` needs a quarter of this
/// memory, and the window is the largest that the `zstd` program accepts by default.
const UNTRUSTED_LIMITS: DecoderLimits =
    DecoderLimits { xz_memory_kib: 256 << 10, zstd_window_bytes: 128 << 20 };

/// A compression format that ebb can read.
#[derive(Clone, Copy)]
pub enum Compression {
    /// The format of RFC 1952.
    Gzip,
    /// The `.xz` container format.
    Xz,
    /// The format of RFC 8878.
    Zstd,
}

impl Compression {
    /// Recognises a member by the magic number in its first bytes.
    pub fn detect(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            // The second pattern starts a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }

    /// The name of the format, for messages.
    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Xz => "xz",
            Self::Zstd => "zstd",
        }
    }
}

/// Names a format that ebb recognises but cannot read.
fn unsupported_format(head: &[u8]) -> Option<&'static str> {
    match head {
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => Some("bzip2"),
        [b'L', b'Z', b'I', b'P', 1, ..] => Some("lzip"),
        [0x04, 0x22, 0x4d, 0x18, ..] => Some("lz4"),
        [0x89, b'L', b'Z', b'O', ..] => Some("lzop"),
        [0x1f, 0x9d, ..] => Some("compress"),
        _ => None,
    }
}

/// How much memory a member's header may ask the decoder to allocate. gzip's window is fixed.
#[derive(Clone, Copy)]
pub struct DecoderLimits {
    /// The limit on an xz block's dictionary and decoder state. `u32::MAX` means no limit.
    pub xz_memory_kib: u32,
    /// The limit on a zstd frame's window.
    pub zstd_window_bytes: u64,
}

/// Returns a reader of the decompressed bytes of `input`, or of `input` itself if it is not
/// compressed.
///
/// All members must have one format. Zeros may follow each of them, because bsdtar pads what it
/// writes to a pipe, and so does `dd conv=sync`. Any other trailing bytes are an error.
pub fn decompressed<'a>(input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut input = BufReader::with_capacity(BUFFER_BYTES, input);
    let head = input.fill_buf()?;
    if let Some(name) = unsupported_format(head) {
        let message = format!("it is compressed with {name}; use gzip, xz or zstd");
        return Err(io::Error::other(message));
    }
    let Some(compression) = Compression::detect(head) else { return Ok(Box::new(input)) };
    let member = Some(MemberDecoder::new(compression, input, UNTRUSTED_LIMITS));
    Ok(Box::new(Members { compression, member, padding_bytes: 0 }))
}

/// Reads all the members of a file as one stream.
struct Members<R: BufRead> {
    compression: Compression,
    /// The member that is being read, or `None` after the last.
    member: Option<MemberDecoder<R>>,
    /// The zeros that have been skipped so far.
    padding_bytes: usize,
}

impl<R: BufRead> Members<R> {
    /// Skips zeros, and returns whether anything follows them.
    fn skip_padding(&mut self, input: &mut R) -> io::Result<bool> {
        loop {
            let buffered = input.fill_buf()?;
            let zeros = buffered.iter().take_while(|&&byte| byte == 0).count();
            if zeros == 0 {
                return Ok(!buffered.is_empty());
            }
            input.consume(zeros);
            self.padding_bytes += zeros;
            if self.padding_bytes > MAX_PADDING_BYTES {
                return Err(io::Error::other("it is padded with over 64 MiB of zeros"));
            }
        }
    }
}

impl<R: BufRead> Read for Members<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.member {
            let count = member.read(buffer)?;
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }
            if let Some(mut input) = self.member.take().map(MemberDecoder::into_input)
                && self.skip_padding(&mut input)?
            {
                self.member = Some(MemberDecoder::new(self.compression, input, UNTRUSTED_LIMITS));
            }
        }
        Ok(0)
    }
}

/// Decompresses one member and verifies its checksum. It consumes no input past the member's end.
pub struct MemberDecoder<R: BufRead>(Decoder<R>);

enum Decoder<R: BufRead> {
    Gzip(Box<GzDecoder<R>>),
    Xz(Box<XzReader<R>>),
    Zstd(Box<ZstdFrame<R>>),
}

impl<R: BufRead> MemberDecoder<R> {
    /// Starts on the member at the current position of `input`. A bad header fails the first read.
    pub fn new(compression: Compression, input: R, limits: DecoderLimits) -> Self {
        Self(match compression {
            Compression::Gzip => Decoder::Gzip(Box::new(GzDecoder::new(input))),
            Compression::Xz => {
                Decoder::Xz(Box::new(XzReader::new_mem_limit(input, false, limits.xz_memory_kib)))
            }
            Compression::Zstd => {
                Decoder::Zstd(Box::new(ZstdFrame::new(input, limits.zstd_window_bytes)))
            }
        })
    }

    fn into_input(self) -> R {
        match self.0 {
            Decoder::Gzip(decoder) => decoder.into_inner(),
            Decoder::Xz(decoder) => decoder.into_inner(),
            Decoder::Zstd(frame) => frame.input,
        }
    }
}

impl<R: BufRead> Read for MemberDecoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.0 {
            Decoder::Gzip(decoder) => decoder.read(buffer),
            Decoder::Xz(decoder) => decoder.read(buffer),
            Decoder::Zstd(frame) => frame.read(buffer),
        }
    }
}

/// Reads one zstd frame. ruzstd's own reader does not verify the checksum, and fails on a
/// skippable frame.
struct ZstdFrame<R> {
    input: R,
    decoder: FrameDecoder,
    has_read_header: bool,
}

impl<R: Read> ZstdFrame<R> {
    fn new(input: R, max_window_bytes: u64) -> Self {
        let mut decoder = FrameDecoder::new();
        decoder.set_max_window_size(max_window_bytes);
        Self { input, decoder, has_read_header: false }
    }

    /// A skippable frame is consumed whole. The decoder then counts as finished, with no data.
    fn read_header(&mut self) -> io::Result<()> {
        match self.decoder.reset(&mut self.input) {
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => {
                io::copy(&mut (&mut self.input).take(length.into()), &mut io::sink())?;
            }
            outcome => outcome.map_err(io::Error::other)?,
        }
        self.has_read_header = true;
        Ok(())
    }

    /// The checksum is optional, and covers only the data that has been read from the decoder.
    fn verify_checksum(&self) -> io::Result<()> {
        let stated = self.decoder.get_checksum_from_data();
        if stated.is_some() && stated != self.decoder.get_calculated_checksum() {
            return Err(io::Error::other("its zstd checksum is wrong"));
        }
        Ok(())
    }
}

impl<R: Read> Read for ZstdFrame<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.has_read_header {
            self.read_header()?;
        }
        while self.decoder.can_collect() == 0 {
            if self.decoder.is_finished() {
                self.verify_checksum()?;
                return Ok(0);
            }
            self.decoder
                .decode_blocks(&mut self.input, BlockDecodingStrategy::UptoBlocks(1))
                .map_err(io::Error::other)?;
        }
        self.decoder.read(buffer)
    }
}
