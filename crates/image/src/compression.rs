//! Reading a stream that may be compressed with gzip, xz or zstd.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::GzDecoder;
use lzma_rust2::XzReader;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

const BUFFER_BYTES: usize = 256 << 10;
/// `xz -9` needs a quarter of this. ruzstd has a limit of its own.
const MAX_XZ_MEMORY_KIB: u32 = 256 << 10;
/// The limit on the zeros in a stream that are outside its compressed parts.
const MAX_PADDING_BYTES: usize = 64 << 20;

pub fn decompressed<'a>(input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut input = BufReader::with_capacity(BUFFER_BYTES, input);
    let unsupported =
        |name| Err(io::Error::other(format!("it is compressed with {name}; use gzip, xz or zstd")));
    Ok(match input.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(Members::new(input, GzDecoder::new, GzDecoder::into_inner)),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Box::new(Members::new(
            input,
            |input| XzReader::new_mem_limit(input, false, MAX_XZ_MEMORY_KIB),
            XzReader::into_inner,
        )),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(Zstd { input, frame: FrameDecoder::new(), padding: Padding::default() })
        }
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => return unsupported("bzip2"),
        [b'L', b'Z', b'I', b'P', 1, ..] => return unsupported("lzip"),
        [0x04, 0x22, 0x4d, 0x18, ..] => return unsupported("lz4"),
        [0x89, b'L', b'Z', b'O', ..] => return unsupported("lzop"),
        [0x1f, 0x9d, ..] => return unsupported("compress"),
        _ => Box::new(input),
    })
}

/// Counts the zeros after compressed data. bsdtar pads what it writes to a pipe, and so does `dd conv=sync`.
#[derive(Default)]
struct Padding(usize);

impl Padding {
    /// Skips zeros, and returns whether anything follows them.
    fn skip(&mut self, input: &mut impl BufRead) -> io::Result<bool> {
        loop {
            let buffered = input.fill_buf()?;
            let zeros = buffered.iter().take_while(|&&byte| byte == 0).count();
            if zeros == 0 {
                return Ok(!buffered.is_empty());
            }
            input.consume(zeros);
            self.0 += zeros;
            if self.0 > MAX_PADDING_BYTES {
                return Err(io::Error::other("it is padded with over 64 MiB of zeros"));
            }
        }
    }
}

/// The members of a gzip file, or the streams of an xz file, as one stream.
struct Members<R, D> {
    /// `None` at the end.
    decoder: Option<D>,
    start: fn(R) -> D,
    into_input: fn(D) -> R,
    padding: Padding,
}

impl<R, D> Members<R, D> {
    fn new(input: R, start: fn(R) -> D, into_input: fn(D) -> R) -> Self {
        Self { decoder: Some(start(input)), start, into_input, padding: Padding::default() }
    }
}

impl<R: BufRead, D: Read> Read for Members<R, D> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(decoder) = &mut self.decoder {
            let count = decoder.read(buffer)?;
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }
            if let Some(mut input) = self.decoder.take().map(self.into_input)
                && self.padding.skip(&mut input)?
            {
                self.decoder = Some((self.start)(input));
            }
        }
        Ok(0)
    }
}

/// ruzstd's own reader ends after one frame, and a layer may have one for each file.
struct Zstd<R> {
    input: R,
    frame: FrameDecoder,
    padding: Padding,
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self { input, frame, padding } = self;
        while frame.can_collect() == 0 {
            if !frame.is_finished() {
                frame
                    .decode_blocks(&mut *input, BlockDecodingStrategy::UptoBlocks(1))
                    .map_err(io::Error::other)?;
                continue;
            }
            if frame
                .get_checksum_from_data()
                .is_some_and(|stated| Some(stated) != frame.get_calculated_checksum())
            {
                return Err(io::Error::other("its zstd checksum is wrong"));
            }
            if !padding.skip(input)? {
                return Ok(0);
            }
            match frame.reset(&mut *input) {
                Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                    length,
                    ..
                })) => {
                    io::copy(&mut input.take(length.into()), &mut io::sink())?;
                }
                outcome => outcome.map_err(io::Error::other)?,
            }
        }
        frame.read(buffer)
    }
}
