//! Drop-behind: while the host is short of memory, what the guest writes to its disks displaces its
//! coldest page cache. The guest then reuses those pages, instead of taking new ones from the host.

use alloc::string::{String, ToString};

use ebb_init::{DROP_BEHIND_BYTES, Input, Reply};
use rustix::event::PollFd;

use crate::connection::Connection;
use crate::io::{read_text, write_file};
use crate::procfs;

/// The threshold of background writeback. Writing to one of these files sets the other to 0.
const THRESHOLD_BYTES: &str = "/proc/sys/vm/dirty_background_bytes";
const THRESHOLD_RATIO: &str = "/proc/sys/vm/dirty_background_ratio";
const RECLAIM: &str = "/sys/fs/cgroup/memory.reclaim";

/// Drop-behind, for as long as this lives. If the job or its kernel leaves out a file that this
/// uses, the guest only keeps more cache, so errors are ignored.
pub struct DropBehind {
    connection: Connection,
    /// The file that has held the threshold before, and its value.
    usual_threshold: (&'static str, String),
    /// The size that the page cache was to have after the last report of writes.
    cache_bytes: u64,
}

impl DropBehind {
    pub fn start(mut connection: Connection) -> Self {
        let file =
            if read_text(THRESHOLD_BYTES) == "0\n" { THRESHOLD_RATIO } else { THRESHOLD_BYTES };
        let usual_threshold = (file, read_text(file));
        // Only clean pages can be dropped, so they must be written early.
        let _ = write_file(THRESHOLD_BYTES, DROP_BEHIND_BYTES.to_string().as_bytes());
        connection.send(&Reply::Done);
        connection.flush();
        Self { connection, usual_threshold, cache_bytes: cache_bytes() }
    }

    /// What to poll for before the next [`Self::serve`].
    pub fn interest(&self) -> Option<PollFd<'_>> {
        self.connection.interest()
    }

    /// Acts on what the host has sent, without waiting. Returns `None` once the host has hung up.
    pub fn serve(mut self) -> Option<Self> {
        self.connection.transfer();
        while let Some(Input::Written(written)) = self.connection.next_input() {
            // Writes that replace cached data, or bypass the cache, have not made it grow.
            let size = cache_bytes();
            let excess = size.saturating_sub(self.cache_bytes).min(written);
            let _ = write_file(RECLAIM, excess.to_string().as_bytes());
            self.cache_bytes = size - excess;
        }
        self.connection.is_open().then_some(self)
    }
}

impl Drop for DropBehind {
    fn drop(&mut self) {
        // A threshold that the job has set in the meantime stays.
        if read_text(THRESHOLD_BYTES).trim_end().parse() == Ok(DROP_BEHIND_BYTES) {
            let (file, value) = &self.usual_threshold;
            let _ = write_file(file, value.as_bytes());
        }
    }
}

fn cache_bytes() -> u64 {
    let kib = |line: &str| {
        let amount = line.strip_prefix("Active(file):").or(line.strip_prefix("Inactive(file):"))?;
        amount.trim_end_matches("kB").trim().parse::<u64>().ok()
    };
    procfs::text("meminfo").lines().filter_map(kib).sum::<u64>() << 10
}
