//! Reading a stream that may be compressed with gzip, xz or zstd.

use std::io::{self, BufRead, BufReader, Read};

use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

const BUFFER_BYTES: usize = 256 << 10;
/// `xz -9` needs a quarter of this. ruzstd has a limit of its own.
const MAX_XZ_MEMORY_KIB: u32 = 256 << 10;

pub fn decompressed<'a>(input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut input = BufReader::with_capacity(BUFFER_BYTES, input);
    Ok(match input.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            Box::new(lzma_rust2::XzReader::new_mem_limit(input, true, MAX_XZ_MEMORY_KIB))
        }
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(Zstd(input, FrameDecoder::new()))
        }
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
            return Err(io::Error::other("it is compressed with bzip2; use gzip, xz or zstd"));
        }
        _ => Box::new(input),
    })
}

/// ruzstd's own reader ends after one frame, and a layer may have one for each file.
struct Zstd<R>(R, FrameDecoder);

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(input, frame) = self;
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
            if input.fill_buf()?.is_empty() {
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
