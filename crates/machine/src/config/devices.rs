//! The settings of each kind of device, and their text forms in flags.

use std::fmt;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

/// The settings of a token bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TokenBucket {
    /// The number of tokens in a full bucket.
    pub size: NonZeroU64,
    /// Extra tokens, which are spent first and are never refilled.
    pub one_time_burst: u64,
    /// How long the bucket takes to refill from empty.
    pub refill_time: Duration,
}

impl TokenBucket {
    /// Returns `None` if the size or the refill time is 0, which means that there is no limit.
    pub fn new(size: u64, one_time_burst: u64, refill_time: Duration) -> Option<Self> {
        let size = NonZeroU64::new(size).filter(|_| !refill_time.is_zero())?;
        Some(Self { size, one_time_burst, refill_time })
    }
}

/// A limit on a device, or on one direction of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RateLimit {
    /// The bucket for bandwidth, in which a token is a byte.
    pub bytes: Option<TokenBucket>,
    /// The bucket for operations, in which a token is a request or a packet.
    pub requests: Option<TokenBucket>,
}

/// A virtio-vsock device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vsock {
    /// The guest's context ID, which is its vsock address.
    pub cid: u32,
    /// The Unix socket that host programs connect to. The guest's connections go to this path plus
    /// `_PORT`. The path is empty if the device exists only for talking to ebb's init.
    pub path: PathBuf,
}

impl Vsock {
    /// The lowest CID that a guest can have. The lower ones stand for the hypervisor, the loopback
    /// and the host.
    pub const FIRST_CID: u32 = 3;

    /// Whether [`Self::path`] is set.
    pub fn has_socket(&self) -> bool {
        !self.path.as_os_str().is_empty()
    }
}

/// A disk's I/O size hints (`VIRTIO_BLK_F_TOPOLOGY`). The unit is the logical block, and 0 means no
/// hint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Topology {
    /// The size of a physical block, as a power of two.
    pub physical_block_exp: u8,
    /// The offset of the first aligned physical block.
    pub alignment_offset: u8,
    /// The smallest efficient request.
    pub min_io_size: u16,
    /// The best size for sustained I/O.
    pub opt_io_size: u32,
}

/// A virtio-blk device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disk {
    /// The disk's ID, which the guest sees as its serial number.
    pub id: String,
    /// A raw image or a block device.
    pub path: PathBuf,
    /// An image of the same size, which supplies each block that the guest has not written. `path`
    /// then starts out as one hole.
    pub base: Option<PathBuf>,
    /// Whether the disk is read-only.
    pub is_read_only: bool,
    /// Whether I/O bypasses the host's page cache.
    pub is_direct: bool,
    /// Whether the guest can flush its writes to stable storage.
    pub offers_flush: bool,
    /// Whether the guest may free the storage behind the image.
    pub offers_discard: bool,
    /// The logical block size to advertise, if any.
    pub block_size: Option<u32>,
    /// The I/O size hints to advertise, if any.
    pub topology: Option<Topology>,
    /// The rate limit on reads and writes together.
    pub rate_limit: RateLimit,
}

impl Disk {
    /// A writable disk with the default settings.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            id: String::new(),
            path: path.into(),
            base: None,
            is_read_only: false,
            is_direct: false,
            offers_flush: true,
            offers_discard: true,
            block_size: None,
            topology: None,
            rate_limit: RateLimit::default(),
        }
    }

    /// Applies an option, in any of its usual spellings. Returns `false` if there is no such
    /// option.
    fn apply(&mut self, option: &str) -> bool {
        let option = option.replace(['-', '_', ' '], "").to_ascii_lowercase();
        let (name, is_on) = match option.split_once('=') {
            None => (&*option, true),
            Some((name, "on" | "true" | "yes" | "1")) => (name, true),
            Some((name, "off" | "false" | "no" | "0")) => (name, false),
            Some(_) => return false,
        };
        match name {
            "ro" | "readonly" => self.is_read_only |= is_on,
            "rw" | "readwrite" => self.is_read_only |= !is_on,
            "direct" => self.is_direct = is_on,
            "discard" => self.offers_discard = is_on,
            "nodiscard" => self.offers_discard = !is_on,
            _ => return false,
        }
        true
    }
}

/// Parses `PATH[,OPTION]...`. A path may contain commas itself, so options are removed from the end
/// only until the rest names an existing file. A final `,ro` or `,rw` is always an option.
impl FromStr for Disk {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let exists = |path: &str| Path::new(path).symlink_metadata().is_ok();
        let mut disk = Self::new("");
        let mut path = text;
        while let Some((rest, option)) = path.rsplit_once(',') {
            let is_always_option = path == text && ["ro", "rw"].contains(&option);
            if exists(path) && !is_always_option {
                break;
            } else if disk.apply(option) {
                path = rest;
            } else if path.match_indices(',').any(|(end, _)| exists(&path[..end])) {
                return Err(format!(
                    "{option:?} is not an option of a disk; use ro, direct or nodiscard"
                ));
            } else {
                break;
            }
        }
        if path.is_empty() {
            return Err("expected the path of a raw image".into());
        }
        Ok(Self { path: path.into(), ..disk })
    }
}

/// A read-only virtio-pmem device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PmemImage {
    /// The `id` in the API.
    pub id: String,
    /// A raw image.
    pub path: PathBuf,
}

/// A virtio-net device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// The `iface_id` in the API.
    pub id: String,
    /// The name of the host's tap device. It is empty for [`Self::user`].
    pub tap: String,
    /// The guest's MAC address.
    pub mac: Mac,
    /// The MTU to advertise, if any.
    pub mtu: Option<u16>,
    /// The length of the receive queue, if that is to be shorter than usual. A snapshot does not keep it.
    pub receive_buffers: Option<u16>,
    /// The limit on what the guest receives.
    pub rx_limit: RateLimit,
    /// The limit on what the guest sends.
    pub tx_limit: RateLimit,
}

impl Interface {
    const USER_ID: &str = "user-mode";

    /// The interface on the user-mode network. Its guest has that link to itself, so every guest
    /// and clone can have the same MAC address.
    pub fn user() -> Self {
        Self {
            id: Self::USER_ID.into(),
            tap: String::new(),
            mac: Mac([0x02, 0, 10, 0, 2, 15]),
            mtu: Some(ebb_network::MTU),
            receive_buffers: None,
            rx_limit: RateLimit::default(),
            tx_limit: RateLimit::default(),
        }
    }

    /// Whether this is [`Self::user`].
    pub fn is_user(&self) -> bool {
        self.tap.is_empty() && self.id == Self::USER_ID
    }
}

/// The metadata service, and where the guest reaches it.
#[derive(Clone)]
pub struct Mmds {
    /// Its address, and how it answers.
    pub settings: ebb_network::mmds::Settings,
    /// The IDs of the interfaces that it is on.
    pub interfaces: Vec<String>,
}

/// Parses `TAP[,mac=MAC]`.
impl FromStr for Interface {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (tap, mac) = match text.split_once(',') {
            None => (text, Mac::for_tap(text)),
            Some((tap, option)) => {
                (tap, option.strip_prefix("mac=").ok_or("the only option is mac=MAC")?.parse()?)
            }
        };
        Ok(Self {
            id: tap.into(),
            tap: tap.into(),
            mac,
            mtu: None,
            receive_buffers: None,
            rx_limit: RateLimit::default(),
            tx_limit: RateLimit::default(),
        })
    }
}

/// A unicast MAC address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// A locally administered address that is the same on every start, so that the guest keeps its
    /// DHCP lease. It is the FNV-1a hash of the host's name and the tap's.
    pub fn for_tap(tap: &str) -> Self {
        let host = rustix::system::uname();
        let bytes = host.nodename().to_bytes_with_nul().iter().chain(tap.as_bytes());
        let hash = bytes.fold(0xcbf2_9ce4_8422_2325_u64, |hash, &byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
        let [a, b, c, d, e, ..] = hash.to_le_bytes();
        Self([0x02, a, b, c, d, e])
    }
}

impl FromStr for Mac {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse_byte = |pair: &str| {
            let is_hex_pair =
                pair.len() == 2 && pair.bytes().all(|digit| digit.is_ascii_hexdigit());
            if is_hex_pair { u8::from_str_radix(pair, 16).ok() } else { None }
        };
        let bytes: Option<Vec<u8>> = text.split([':', '-']).map(parse_byte).collect();
        match bytes.and_then(|bytes| <[u8; 6]>::try_from(bytes).ok()) {
            Some(bytes) if bytes[0] & 1 == 0 && bytes != [0; 6] => Ok(Self(bytes)),
            Some(_) => Err(format!("{text} is a multicast or empty address; start it with 02")),
            None => Err(format!("{text:?} is not a MAC address such as 02:00:00:00:00:01")),
        }
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}
