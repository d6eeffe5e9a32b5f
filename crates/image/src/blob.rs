//! Reading the blobs of a container image, and checking their stated sizes and digests.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};
use serde::de::DeserializeOwned;

use crate::digest::{Digest, VerifyingReader};
use crate::text::quoted;

const MAX_JSON_BYTES: u64 = 4 << 20;

/// The files of an archive or a folder.
pub trait Files {
    /// Returns a reader of the file and its size, or `None` if there is no such file.
    fn open(&mut self, path: &str) -> anyhow::Result<Option<(Box<dyn Read + '_>, u64)>>;

    /// Whether the file exists. An unreadable file counts as existing, so that the caller goes on
    /// to read it and reports the real error.
    fn has(&mut self, path: &str) -> bool {
        !matches!(self.open(path), Ok(None))
    }
}

/// A folder of the host, by its canonical path. A path that leads out of the folder is treated as
/// missing.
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

/// A file of an image, with the digest and the size that the image states for it, if any.
#[derive(Clone)]
pub struct Blob {
    pub path: String,
    pub digest: Option<Digest>,
    pub bytes: Option<u64>,
}

impl Blob {
    /// A blob with no stated digest or size.
    pub fn at(path: &str) -> Self {
        Self { path: path.into(), digest: None, bytes: None }
    }

    /// The blob's path, quoted for a message.
    pub fn name(&self) -> String {
        quoted(self.path.as_bytes())
    }

    /// Opens the blob and checks its size. Returns a reader and the size. The caller checks the
    /// digest.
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

    /// Parses the blob as JSON, after checking its size and its digest.
    pub fn json<T: DeserializeOwned>(&self, files: &mut impl Files) -> anyhow::Result<T> {
        let what = format!("its {}", self.name());
        let (file, bytes) = self.open(files)?;
        ensure!(bytes <= MAX_JSON_BYTES, "{what} is larger than 4 MiB");
        let mut input = VerifyingReader::new(file.take(MAX_JSON_BYTES), self.digest.as_ref());
        let mut text = Vec::new();
        input.read_to_end(&mut text).with_context(|| format!("cannot read {what}"))?;
        input.finish(&what)?;
        serde_json::from_slice(&text).with_context(|| format!("{what} is not valid"))
    }
}
