//! Listing the cache's images and templates, and removing them.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use ebb_files::TEMPORARY_SUFFIX;

use super::templates::is_expired;
use super::{Cache, Hash, Image, Purpose, wait_for};
use crate::progress::Progress;

/// An image or a template in the cache's listing.
pub struct Entry {
    /// The entry's key, in hexadecimal.
    pub id: String,
    /// The source that the image was first converted from, as the user wrote it. A template has
    /// a description of its machine here.
    pub source: String,
    /// The ID of the image, if this is a template.
    pub image: Option<String>,
    /// The disk space that it takes, without its holes.
    pub bytes: u64,
    /// When a guest was last started from it.
    pub last_used: SystemTime,
    /// Whether a guest that was started from it is running.
    pub is_in_use: bool,
    pub(super) is_expired: bool,
    pub(super) purpose: Purpose,
}

impl Cache {
    /// Lists the hash and the extension of each file in the folder whose name is a hash.
    pub(super) fn files(&self) -> anyhow::Result<Vec<(String, String)>> {
        let entries = fs::read_dir(&self.0)
            .with_context(|| format!("cannot list the image cache {:?}", self.0))?;
        let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let parts = names.filter_map(|name| {
            name.split_once('.').map(|(id, extension)| (id.to_owned(), extension.to_owned()))
        });
        Ok(parts.filter(|(id, _)| hex::decode_to_slice(id, &mut Hash::default()).is_ok()).collect())
    }

    /// Lists the images and the templates, the most recently used first.
    pub fn list(&self) -> anyhow::Result<Vec<Entry>> {
        Ok(without_modules(self.entries()?))
    }

    /// Finds the one of `found` whose ID starts with `text`, or whose source is `text`.
    fn find(mut found: Vec<Entry>, text: &str) -> anyhow::Result<Entry> {
        found
            .retain(|entry| !text.is_empty() && entry.id.starts_with(text) || entry.source == text);
        ensure!(found.len() < 2, "{} images match {text:?}; give one's whole ID", found.len());
        found
            .pop()
            .with_context(|| format!("there is no image {text:?}; `ebb image ls` lists them"))
    }

    pub(crate) fn by_id(&self, id: &str) -> anyhow::Result<Image> {
        // A whole ID needs no listing, which reads every record.
        if let Some(image) = self.get(id) {
            return Ok(image);
        }
        let entry = Self::find(self.list()?, id)?;
        ensure!(entry.image.is_none(), "that is the ID of a template; give that of its image");
        let damaged = || format!("it is damaged; convert it again from {:?}", entry.source);
        self.get(&entry.id).with_context(damaged)
    }

    /// Removes the image with this ID, or from this source, with its templates, or a template
    /// alone. It is an error if a guest is running from it.
    pub fn remove(&self, text: &str, progress: &dyn Progress) -> anyhow::Result<Entry> {
        let _lock = self.lock_for_removal(progress)?;
        let entry = Self::find(self.list()?, text)?;
        let mut templates = self.list()?;
        templates.retain(|template| template.image.as_ref() == Some(&entry.id));
        ensure!(!entry.is_in_use, "a guest is running from the image {text:?}; stop it first");
        self.remove_unless(|id, extension| match extension {
            "stamp" => self.file(id, extension).read_link().is_ok_and(|key| key != *entry.id),
            _ => id != entry.id && templates.iter().all(|template| id != template.id),
        })?;
        Ok(entry)
    }

    /// Keeps conversions out until the returned file is closed.
    fn lock_for_removal(&self, progress: &dyn Progress) -> anyhow::Result<File> {
        let folder = File::open(&self.0)?;
        wait_for(|| folder.try_lock(), "waiting for a conversion", progress).map(|()| folder)
    }

    /// Removes each file for whose hash and extension `is_kept` returns `false`.
    fn remove_unless(&self, is_kept: impl Fn(&str, &str) -> bool) -> anyhow::Result<()> {
        for (id, extension) in self.files()?.iter().filter(|(id, kind)| !is_kept(id, kind)) {
            let path = self.file(id, extension);
            let outcome = if extension == "pull" {
                fs::remove_dir_all(&path)
            } else {
                fs::remove_file(&path)
            };
            outcome.with_context(|| format!("cannot remove {path:?}"))?;
        }
        Ok(())
    }

    /// Every entry, the most recently used first.
    pub(super) fn entries(&self) -> anyhow::Result<Vec<Entry>> {
        let entry = |id: String| {
            let (record, record_file) = self.record(&id)?;
            let data = File::open(self.file(&id, record.purpose.extension())).ok()?;
            let metadata = data.metadata().ok()?;
            let last_used = record_file.metadata().ok()?.modified().ok()?;
            Some(Entry {
                id,
                source: record.source,
                image: record.image,
                bytes: metadata.blocks() * 512,
                is_expired: record.purpose == Purpose::Template
                    && is_expired(metadata.modified().ok()?),
                last_used,
                is_in_use: data.try_lock().is_err(),
                purpose: record.purpose,
            })
        };
        let ids = self.files()?.into_iter().filter(|(_, extension)| extension == "json");
        let mut entries: Vec<_> = ids.filter_map(|(id, _)| entry(id)).collect();
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.last_used));
        Ok(entries)
    }

    /// Removes the images, templates and kernels that no guest uses or has used within `age`, and whatever
    /// killed processes have left behind. Returns the images and templates that were removed.
    pub fn prune(&self, age: Duration, progress: &dyn Progress) -> anyhow::Result<Vec<Entry>> {
        let _lock = self.lock_for_removal(progress)?;
        let is_recent = |used: SystemTime| used.elapsed().unwrap_or_default() < age;
        let is_wanted =
            |entry: &Entry| entry.is_in_use || is_recent(entry.last_used) && !entry.is_expired;
        let (kept, removed): (Vec<_>, _) = self.entries()?.into_iter().partition(is_wanted);
        let is_kept = |id: &Path| kept.iter().any(|entry| *id == *entry.id);
        self.remove_unless(|id, extension| {
            let path = self.file(id, extension);
            match extension {
                "erofs" | "template" | "json" => is_kept(id.as_ref()),
                "stamp" => path.read_link().is_ok_and(|key| is_kept(&key)),
                "kernel" => path.metadata().and_then(|found| found.modified()).is_ok_and(is_recent),
                // No conversion is running, so a killed process has left these.
                "lock" | "pull" => false,
                other => !other.ends_with(TEMPORARY_SUFFIX),
            }
        })?;
        Ok(without_modules(removed))
    }
}

fn without_modules(mut entries: Vec<Entry>) -> Vec<Entry> {
    entries.retain(|entry| entry.purpose != Purpose::Modules);
    entries
}
