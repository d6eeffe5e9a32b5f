//! The limits that keep the server's memory and descriptors bounded, whatever a guest does.

/// The most data in one read or write.
pub const MAX_TRANSFER_BYTES: usize = 512 << 10;
/// The largest request or reply.
pub const MAX_MESSAGE_BYTES: usize = MAX_TRANSFER_BYTES + 4096;
/// The most descriptors for open files, open folders and lock owners together. A VMM never spends
/// more than a quarter of its `RLIMIT_NOFILE` on them. One more fails with `ENFILE`.
pub const MAX_OPEN_FILES: usize = 16_384;
/// The most files whose place the server knows. Beyond that it forgets the least recently used.
/// A request for one of those fails with `ESTALE`, upon which Linux looks the file up again.
pub const MAX_NODES: usize = 100_000;
/// The most levels below a volume's root. A deeper path fails with `ENAMETOOLONG`.
pub const MAX_DEPTH: usize = 1024;
/// The most files that the server holds on to because the guest has unlinked them and still refers
/// to them. Files that the guest has open do not depend on this.
pub const MAX_UNLINKED: usize = 128;
/// The most files whose owner is remembered in memory. One more fails with `EDQUOT`.
pub const MAX_OWNERS: usize = 200_000;
/// The most locked byte ranges. One more fails with `ENOLCK`.
pub const MAX_LOCKED_RANGES: usize = 4096;
/// The most requests that wait for a lock. Each keeps an entry of the virtqueue, which must have
/// room left for the request that unlocks. One more fails with `ENOLCK`.
pub const MAX_LOCK_WAITS: usize = 192;
/// The most files that wait to be dropped from the host's page cache. One more drops the oldest at
/// once.
pub const MAX_CACHED_FILES: usize = 16_384;
