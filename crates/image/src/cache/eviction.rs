//! Keeping the cache within its size limit.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use anyhow::anyhow;
use ebb_files::Lock;
use ebb_units::Size;

use super::Cache;
use super::listing::Entry;

const LIMIT_VARIABLE: &str = "EBB_CACHE_LIMIT";
/// The default limit is this, or a part of the cache's file system if that is less.
const MAX_DEFAULT_LIMIT: Size = Size::mib(20 << 10);
const PARTS_OF_FILE_SYSTEM: u64 = 4;

/// The limit that the user has set, if any.
pub fn chosen_limit() -> anyhow::Result<Option<Size>> {
    let text = std::env::var_os(LIMIT_VARIABLE).filter(|text| !text.is_empty());
    let limit = text.map(|text| text.to_string_lossy().parse::<Size>()).transpose();
    limit.map_err(|error| anyhow!("{LIMIT_VARIABLE} is not valid: {error}"))
}

impl Cache {
    /// The most disk space that the entries take, unless guests are using more.
    pub fn limit(&self) -> anyhow::Result<Size> {
        let default = || {
            let disk = rustix::fs::statvfs(&self.0)?;
            // A file system with no fixed size reports 0.
            let bytes =
                Some(disk.f_blocks.saturating_mul(disk.f_frsize)).filter(|&bytes| bytes > 0);
            Ok(MAX_DEFAULT_LIMIT.min(Size(bytes.unwrap_or(u64::MAX) / PARTS_OF_FILE_SYSTEM)))
        };
        chosen_limit()?.map_or_else(default, Ok)
    }

    /// Removes the expired templates, and then the least recently used entries until the rest are
    /// within the limit. An entry that is in use stays. A failure only leaves the cache larger.
    pub(super) fn evict(&self) {
        let (Ok(limit), Ok(mut entries)) = (self.limit(), self.entries()) else { return };
        entries.retain(|entry| !(entry.is_expired && self.remove_if_unused(entry)));
        // A template is of no use without its image, and is quicker to make, so it goes first.
        let times: HashMap<_, _> =
            entries.iter().map(|one| (one.id.clone(), one.last_used)).collect();
        entries.sort_by_key(|entry| {
            let of_image = entry.image.as_ref().and_then(|id| times.get(id).copied());
            (Reverse(entry.last_used.min(of_image.unwrap_or(entry.last_used))), of_image.is_some())
        });
        let kernels = self.kernel_bytes();
        while entries.iter().map(|entry| entry.bytes).sum::<u64>() + kernels > limit.0 {
            let Some(index) = entries.iter().rposition(|entry| self.remove_if_unused(entry)) else {
                break;
            };
            let id = entries.remove(index).id;
            tracing::debug!("the cache is over its limit of {limit}, and has evicted {id}");
        }
        self.remove_dangling_stamps();
    }

    fn kernel_bytes(&self) -> u64 {
        let files = self.files().unwrap_or_default().into_iter();
        let kernels = files.filter(|(_, extension)| extension == "kernel");
        let found =
            kernels.filter_map(|(id, extension)| self.file(&id, &extension).metadata().ok());
        found.map(|metadata| metadata.blocks() * 512).sum()
    }

    /// Removes an entry, unless a guest is running from it or another process is replacing it.
    fn remove_if_unused(&self, entry: &Entry) -> bool {
        let path = self.file(&entry.id, entry.purpose.extension());
        let remove = || {
            let _no_conversion = Lock::try_take(&self.file(&entry.id, "lock")).ok()?;
            let data = File::open(&path).ok()?;
            data.try_lock().ok()?;
            fs::remove_file(self.file(&entry.id, "json")).and(fs::remove_file(&path)).ok()
        };
        remove().is_some()
    }

    fn remove_dangling_stamps(&self) {
        for (id, extension) in self.files().unwrap_or_default() {
            let path = self.file(&id, &extension);
            let Ok(key) = path.read_link() else { continue };
            if extension == "stamp" && !self.file(&key.to_string_lossy(), "json").exists() {
                let _ = fs::remove_file(path);
            }
        }
    }
}
