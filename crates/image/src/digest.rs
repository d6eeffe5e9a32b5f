//! The digests that an image states, and checking a stream against one.

use std::fmt;
use std::io::{self, Read};

use anyhow::{Context, ensure};
use sha2::{Digest as _, Sha256, Sha512};

use crate::text::quoted;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Digest {
    Sha256([u8; 32]),
    Sha512([u8; 64]),
}

impl Digest {
    /// Parses `ALGORITHM:HEX`.
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let digest = match text.split_once(':') {
            Some(("sha256", hash)) => hex::FromHex::from_hex(hash).ok().map(Self::Sha256),
            Some(("sha512", hash)) => hex::FromHex::from_hex(hash).ok().map(Self::Sha512),
            _ => None,
        };
        digest.with_context(|| {
            format!("{} is not a digest of SHA-256 or SHA-512", quoted(text.as_bytes()))
        })
    }

    pub fn algorithm(&self) -> &'static str {
        match self {
            Self::Sha256(_) => "sha256",
            Self::Sha512(_) => "sha512",
        }
    }

    pub fn hex(&self) -> String {
        match self {
            Self::Sha256(hash) => hex::encode(hash),
            Self::Sha512(hash) => hex::encode(hash),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.algorithm(), self.hex())
    }
}

enum Hasher {
    Sha256(Sha256),
    Sha512(Sha512),
}

/// A reader that checks its input against a stated digest. Without a digest, it only passes the
/// input through.
pub struct VerifyingReader<'a, R> {
    input: R,
    check: Option<(&'a Digest, Hasher)>,
}

impl<'a, R: Read> VerifyingReader<'a, R> {
    pub fn new(input: R, stated: Option<&'a Digest>) -> Self {
        let hasher = |digest: &Digest| match digest {
            Digest::Sha256(_) => Hasher::Sha256(Sha256::new()),
            Digest::Sha512(_) => Hasher::Sha512(Sha512::new()),
        };
        Self { input, check: stated.map(|digest| (digest, hasher(digest))) }
    }

    /// Reads the rest of the input, and compares the digests. `what` names the input in the error.
    pub fn finish(mut self, what: &str) -> anyhow::Result<()> {
        if self.check.is_some() {
            io::copy(&mut self, &mut io::sink())?;
        }
        let Some((stated, hasher)) = self.check else { return Ok(()) };
        let found = match hasher {
            Hasher::Sha256(hasher) => Digest::Sha256(hasher.finalize().into()),
            Hasher::Sha512(hasher) => Digest::Sha512(hasher.finalize().into()),
        };
        ensure!(
            found == *stated,
            "{what} does not have the digest that the image states, {stated}; fetch or save it again"
        );
        Ok(())
    }
}

impl<R: Read> Read for VerifyingReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        match &mut self.check {
            Some((_, Hasher::Sha256(hasher))) => hasher.update(&buffer[..count]),
            Some((_, Hasher::Sha512(hasher))) => hasher.update(&buffer[..count]),
            None => {}
        }
        Ok(count)
    }
}
