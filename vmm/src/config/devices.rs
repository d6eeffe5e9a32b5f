//! Disks and network interfaces, as flags write them.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disk {
    /// The guest sees this as its serial number.
    pub id: String,
    pub path: PathBuf,
    pub is_read_only: bool,
    pub offers_flush: bool,
}

/// `PATH[,ro]`. Any other comma is a part of the path.
impl FromStr for Disk {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read_only = text.strip_suffix(",ro");
        match read_only.or(text.strip_suffix(",rw")).unwrap_or(text) {
            "" => Err("expected the path of a raw image".into()),
            path => Ok(Self {
                id: String::new(),
                path: path.into(),
                is_read_only: read_only.is_some(),
                offers_flush: true,
            }),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub id: String,
    pub tap: String,
    pub mac: Mac,
    pub mtu: Option<u16>,
}

/// `TAP[,mac=MAC]`.
impl FromStr for Interface {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (tap, mac) = match text.split_once(',') {
            None => (text, Mac::for_tap(text)),
            Some((tap, option)) => {
                (tap, option.strip_prefix("mac=").ok_or("the only option is mac=MAC")?.parse()?)
            }
        };
        Ok(Self { id: tap.into(), tap: tap.into(), mac, mtu: None })
    }
}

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
        let is_pair =
            |pair: &&str| pair.len() == 2 && pair.bytes().all(|digit| digit.is_ascii_hexdigit());
        let bytes = text
            .split([':', '-'])
            .map(|pair| u8::from_str_radix(Some(pair).filter(is_pair)?, 16).ok());
        match bytes.collect::<Option<Vec<_>>>().and_then(|bytes| <[u8; 6]>::try_from(bytes).ok()) {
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
