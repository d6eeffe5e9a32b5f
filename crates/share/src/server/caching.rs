//! Dropping what the server has read or written from the host's page cache.

use std::num::NonZeroU64;
use std::ops::Range;
use std::time::Instant;

use rustix::fs::{Advice, OFlags, fadvise};
use rustix::io::Result;

use super::Server;
use crate::limits::MAX_CACHED_FILES;
use crate::nodes::NodeId;
use crate::page_cache::{Pass, Use};

/// The most files that are dropped between two batches of requests.
const FILES_PER_BATCH: usize = 32;

impl Server {
    /// Drops the files that are due from the host's page cache.
    pub fn drop_cached_files(&mut self, now: Instant) {
        for _ in 0..FILES_PER_BATCH {
            let Some(pass) = self.cached.take_due(now) else { break };
            self.run_pass(pass);
        }
    }

    pub(super) fn note_cached(&mut self, node: NodeId, bytes: Range<u64>, how: Use) {
        if self.cached.add(node, bytes, how, self.now) {
            // The node is needed to find the file, even if the guest forgets it meanwhile.
            self.nodes.hold(node);
        }
        if self.cached.len() > MAX_CACHED_FILES
            && let Some(pass) = self.cached.take_oldest()
        {
            self.run_pass(pass);
        }
    }

    fn run_pass(&mut self, pass: Pass) {
        // A file that cannot be opened any more is left to the host's own reclaim.
        let _ = self.drop_pages(pass.node, pass.bytes);
        if pass.is_last {
            self.nodes.release(pass.node);
        }
    }

    fn drop_pages(&mut self, node: NodeId, bytes: Range<u64>) -> Result<()> {
        let length = NonZeroU64::new(bytes.end - bytes.start);
        let advise = |fd| fadvise(fd, bytes.start, length, Advice::DontNeed);
        match self.handles.descriptor(node).map(advise) {
            Some(Ok(())) => Ok(()),
            _ => advise(self.nodes.find(node)?.open(OFlags::RDONLY)?.into()),
        }
    }
}
