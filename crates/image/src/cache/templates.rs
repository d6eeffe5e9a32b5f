//! The cache's templates. This module stores them, and knows nothing of what is in one.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use ebb_files::Checksum;
use sha2::{Digest, Sha256};

use super::{Cache, Image, Purpose, Record};
use crate::progress::Progress;

/// How long a template is used. Its clones all have their kernel at the same addresses, so this
/// bounds the time for which one job's knowledge of those applies to others.
pub const TEMPLATE_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);

/// What tells one template from another.
pub struct TemplateKey<'a> {
    /// The root image.
    pub image: &'a Image,
    /// The disk with the kernel's modules.
    pub modules: Option<&'a Image>,
    /// Everything else that the template depends on.
    pub machine: &'a [u8],
    /// The machine, in words for the listing.
    pub description: &'a str,
}

impl TemplateKey<'_> {
    fn id(&self) -> String {
        let mut hash = Sha256::new_with_prefix("template");
        for image in [self.image].into_iter().chain(self.modules) {
            hash.update(&image.id);
            hash.update(image.checksum.map(Checksum::to_bytes).unwrap_or_default());
        }
        hash.update(rustix::process::geteuid().as_raw().to_le_bytes());
        hex::encode(hash.chain_update(self.machine).finalize())
    }
}

/// Passes on a cancellation, but shows no step. To the user, a template is a part of the boot.
struct Silent<'a>(&'a dyn Progress);

impl Progress for Silent<'_> {
    fn begin(&self, _: &str, _: u64) {}

    fn advance(&self, _: u64) -> io::Result<()> {
        self.0.advance(0)
    }
}

/// Whether a template that was made at this time must not be used any more.
pub(super) fn is_expired(made: SystemTime) -> bool {
    made.elapsed().unwrap_or_else(|ahead| ahead.duration()) >= TEMPLATE_LIFETIME
}

impl Cache {
    /// Returns the template for `key`, which stays in the cache while the file is open. If it is
    /// missing, damaged or expired, `make` writes it to an empty file. If several processes want the
    /// same new template, one makes it and the others wait. They fail too if that one does.
    pub fn get_or_add_template(
        &self,
        key: &TemplateKey<'_>,
        progress: &dyn Progress,
        make: impl FnOnce(&File) -> anyhow::Result<()>,
    ) -> anyhow::Result<File> {
        let id = key.id();
        if let Some(template) = self.get_template(&id) {
            return Ok(template);
        }
        let progress = &Silent(progress);
        let _no_pruning = self.block_pruning(progress)?;
        let lock =
            self.lock_conversion(&id, progress).context("another job has failed to make it")?;
        if let Some(template) = self.get_template(&id) {
            return Ok(template);
        }
        let file = self.unnamed_file()?;
        make(&file).inspect_err(|_| {
            // See `lock_conversion` for the meaning of the lock file's length.
            let is_cancelled = progress.advance(0).is_err();
            let _ = lock.file().set_len(u64::from(!is_cancelled));
        })?;
        let checksum = Checksum::of_file(&file, |_| progress.advance(0))?;
        let record = Record {
            source: key.description.into(),
            purpose: Purpose::Template,
            image: Some(key.image.id.clone()),
            settings: serde_json::Value::Null,
            checksums: None,
        };
        // The file is not synced, since no template is used after the host has restarted.
        self.add(&id, record, file, checksum)?;
        let template = self.get_template(&id).context("it was unusable as soon as it was made")?;
        self.evict();
        Ok(template)
    }

    fn get_template(&self, id: &str) -> Option<File> {
        let (record, file) = self.open_entry(id)?;
        let metadata = file.metadata().ok()?;
        let is_private =
            metadata.uid() == rustix::process::geteuid().as_raw() && metadata.mode() & 0o077 == 0;
        let is_current = !is_expired(metadata.modified().ok()?);
        (is_private && is_current && record.checksums.is_some()).then_some(file)
    }
}
