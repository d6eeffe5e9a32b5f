//! The files of a container image, read with the checks that the image states for them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};
use serde::de::DeserializeOwned;

use crate::digest::{Digest, Verifier};
use crate::text::quoted;

const MAX_JSON_BYTES: u64 = 4 << 20;

/// The files of an archive or a folder.
pub trait Files {
    /// A file's contents and its size, or `None` if there is no such file.
    fn open(&mut self, path: &str) -> anyhow::Result<Option<(Box<dyn Read + '_>, u64)>>;

    /// A file that cannot be read counts, so that reading it gives the cause.
    fn has(&mut self, path: &str) -> bool {
        !matches!(self.open(path), Ok(None))
    }
}

/// A folder of the host, by its canonical path. No path may lead out of it.
pub struct HostFolder<'a>(pub &'a Path);

impl Files for HostFolder<'_> {
    fn open(&mut self, path: &str) -> anyhow::Result<Option<(Box<dyn Read + '_>, u64)>> {
        let found = self.0.join(path).canonicalize().ok();
        let Some(found) = found.filter(|found| found.starts_with(self.0) && found.is_file()) else {
            return Ok(None);
        };
        let file = File::open(found).with_context(|| format!("cannot read its {path:?}"))?;
        let bytes = file.metadata()?.len();
        Ok(Some((Box::new(file), bytes)))
    }
}

/// A file, and what the image states about it.
#[derive(Clone)]
pub struct Blob {
    pub path: String,
    pub digest: Option<Digest>,
    pub bytes: Option<u64>,
}

impl Blob {
    /// A file of which nothing is stated.
    pub fn at(path: &str) -> Self {
        Self { path: path.into(), digest: None, bytes: None }
    }

    /// Its path, for a message.
    pub fn name(&self) -> String {
        quoted(self.path.as_bytes())
    }

    /// Checks its size, and returns that with its contents. The caller checks the digest.
    pub fn open<'a>(&self, files: &'a mut impl Files) -> anyhow::Result<(Box<dyn Read + 'a>, u64)> {
        let (file, bytes) =
            files.open(&self.path)?.with_context(|| format!("it lacks {}", self.name()))?;
        let stated = self.bytes.unwrap_or(bytes);
        ensure!(
            bytes == stated,
            "its {} has {bytes} bytes, and the image states a size of {stated}; fetch or save it again",
            self.name()
        );
        Ok((file, bytes))
    }

    pub fn json<T: DeserializeOwned>(&self, files: &mut impl Files) -> anyhow::Result<T> {
        let what = format!("its {}", self.name());
        let (file, bytes) = self.open(files)?;
        ensure!(bytes <= MAX_JSON_BYTES, "{what} is larger than 4 MiB");
        let mut input = Verifier::new(file.take(MAX_JSON_BYTES), self.digest.as_ref());
        let mut text = Vec::new();
        input.read_to_end(&mut text).with_context(|| format!("cannot read {what}"))?;
        input.finish(&what)?;
        serde_json::from_slice(&text).with_context(|| format!("{what} is not valid"))
    }
}
