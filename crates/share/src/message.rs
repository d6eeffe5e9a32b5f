//! Reading a request's arguments, and writing its reply.

use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::protocol::OutHeader;

const MAX_NAME_BYTES: usize = 255;

/// The name of one entry of a folder. It has no slash and is neither `.` nor `..`, so it cannot
/// lead anywhere else.
#[derive(Clone, Copy)]
pub struct Name<'a>(&'a [u8]);

impl<'a> Name<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        if bytes.len() > MAX_NAME_BYTES {
            return Err(Errno::NAMETOOLONG);
        }
        if matches!(bytes, b"" | b"." | b"..") || bytes.contains(&b'/') {
            return Err(Errno::INVAL);
        }
        Ok(Self(bytes))
    }

    pub fn bytes(self) -> &'a [u8] {
        self.0
    }
}

/// The part of a request that has not been read yet. Reading past its end fails with `EINVAL`.
pub struct Arguments<'a>(pub &'a [u8]);

impl<'a> Arguments<'a> {
    pub fn read<T: FromBytes>(&mut self) -> Result<T> {
        let (value, rest) = T::read_from_prefix(self.0).map_err(|_| Errno::INVAL)?;
        self.0 = rest;
        Ok(value)
    }

    /// Reads a string that ends with a zero byte.
    pub fn string(&mut self) -> Result<&'a [u8]> {
        let length = self.0.iter().position(|&byte| byte == 0).ok_or(Errno::INVAL)?;
        let string = &self.0[..length];
        self.0 = &self.0[length + 1..];
        Ok(string)
    }

    pub fn name(&mut self) -> Result<Name<'a>> {
        Name::new(self.string()?)
    }

    /// The next `count` bytes.
    pub fn data(&self, count: u32) -> Result<&'a [u8]> {
        self.0.get(..count as usize).ok_or(Errno::INVAL)
    }
}

/// The body of a reply.
pub struct Reply<'a> {
    buffer: &'a mut [u8],
    length: usize,
}

impl<'a> Reply<'a> {
    pub fn new(buffer: &'a mut [u8]) -> Self {
        Self { buffer, length: 0 }
    }

    pub fn len(&self) -> usize {
        self.length
    }

    pub fn push(&mut self, value: &(impl IntoBytes + Immutable + ?Sized)) -> Result<()> {
        let bytes = value.as_bytes();
        self.spare(bytes.len())?.copy_from_slice(bytes);
        self.advance(bytes.len());
        Ok(())
    }

    /// The next `count` bytes of the buffer, which [`Self::advance`] makes a part of the reply.
    pub fn spare(&mut self, count: usize) -> Result<&mut [u8]> {
        self.buffer[self.length..].get_mut(..count).ok_or(Errno::INVAL)
    }

    pub fn advance(&mut self, count: usize) {
        self.length += count;
    }
}

/// The header of the reply to the request `unique`, for a body of this length or for an error.
pub fn reply_header(unique: u64, body: Result<usize>) -> OutHeader {
    let length = size_of::<OutHeader>() + body.unwrap_or(0);
    let error = body.map_or_else(|error| -error.raw_os_error(), |_| 0);
    OutHeader { len: length.try_into().unwrap_or(u32::MAX), error, unique }
}
