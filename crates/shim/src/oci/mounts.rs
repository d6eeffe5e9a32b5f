//! A container's mounts, and the options of any mount.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use ebb_init::pod::Source;
use ebb_jobs::pod::Access;
use rustix::mount::{MountFlags, MountPropagationFlags as Propagation};
use serde::Deserialize;

use super::unsupported;

/// The file systems that need nothing of the host.
const OWN_KINDS: [&str; 6] = ["proc", "sysfs", "tmpfs", "devpts", "mqueue", "cgroup2"];
/// Each flag, with the option that sets it and the one that clears it.
const FLAGS: [(MountFlags, &str, &str); 11] = [
    (MountFlags::RDONLY, "ro", "rw"),
    // A volume is one mount in the guest, so there it is always read-only throughout.
    (MountFlags::RDONLY, "rro", "rrw"),
    (MountFlags::NOSUID, "nosuid", "suid"),
    (MountFlags::NODEV, "nodev", "dev"),
    (MountFlags::NOEXEC, "noexec", "exec"),
    (MountFlags::NOATIME, "noatime", "atime"),
    (MountFlags::NODIRATIME, "nodiratime", "diratime"),
    (MountFlags::RELATIME, "relatime", "norelatime"),
    (MountFlags::STRICTATIME, "strictatime", "nostrictatime"),
    (MountFlags::NOSYMFOLLOW, "nosymfollow", "symfollow"),
    (MountFlags::SYNCHRONOUS, "sync", "async"),
];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Mount {
    pub destination: String,
    r#type: String,
    source: PathBuf,
    options: Vec<String>,
}

/// The options of a mount, sorted by how the kernel takes them.
pub struct Options<'a> {
    pub flags: MountFlags,
    pub propagation: Propagation,
    /// For a bind mount, whether that is recursive.
    pub bind: Option<bool>,
    /// Those for the file system itself.
    pub others: Vec<&'a str>,
}

/// What a mount shows.
pub enum Origin {
    Guest(Source),
    Host(PathBuf, Access),
}

impl<'a> Options<'a> {
    pub fn parse(kind: &str, options: &'a [String]) -> Self {
        let mut parsed = Self {
            flags: MountFlags::empty(),
            propagation: Propagation::empty(),
            bind: (kind == "bind").then_some(false),
            others: Vec::new(),
        };
        for option in options.iter().map(String::as_str) {
            if let Some(&(flag, on, _)) =
                FLAGS.iter().find(|(_, on, off)| [on, off].contains(&&option))
            {
                parsed.flags.set(flag, option == on);
            } else if let Some(propagation) = propagation(option) {
                parsed.propagation = propagation;
            } else if ["bind", "rbind"].contains(&option) {
                parsed.bind = Some(option == "rbind");
            } else if option != "defaults" {
                parsed.others.push(option);
            }
        }
        parsed
    }
}

fn propagation(option: &str) -> Option<Propagation> {
    let (name, scope) = option
        .strip_prefix('r')
        .map_or((option, Propagation::empty()), |name| (name, Propagation::REC));
    let kind = match name {
        "private" => Propagation::PRIVATE,
        "slave" => Propagation::DOWNSTREAM,
        "shared" => Propagation::SHARED,
        "unbindable" => Propagation::UNBINDABLE,
        _ => return None,
    };
    Some(kind | scope)
}

/// The flags for a `rootfsPropagation`.
pub fn root_propagation(name: &str) -> anyhow::Result<u32> {
    let known = if name.is_empty() { Some(Propagation::empty()) } else { propagation(name) };
    Ok(known.with_context(|| format!("{name:?} is not a kind of mount propagation"))?.bits())
}

impl Mount {
    /// The folder of the host that is bound to `/dev/shm`, if this is that mount.
    pub fn shared_memory(&self) -> Option<PathBuf> {
        (self.destination == "/dev/shm" && self.r#type == "bind")
            .then(|| self.source.canonicalize().ok())?
    }

    /// Returns what the mount shows, and its options in the guest. A relative source is in the bundle.
    pub fn translate(&self) -> anyhow::Result<(Origin, Options<'_>)> {
        let Self { destination, r#type: kind, source, .. } = self;
        ensure!(!destination.is_empty(), "a mount of the container has no destination");
        let options = Options::parse(kind, &self.options);
        let refuse =
            |what: &str, reason| Err(unsupported(format!("{what} at {destination:?}"), reason));
        let Some(is_recursive) = options.bind else {
            let kind = if kind == "cgroup" { "cgroup2" } else { kind };
            if !OWN_KINDS.contains(&kind) {
                return refuse(
                    &format!("a mount of type {kind:?}"),
                    "mount it on the host, and bind that",
                );
            }
            let source = Source::New { kind: kind.into(), options: options.others.join(",") };
            return Ok((Origin::Guest(source), options));
        };
        if Path::new(destination) == "/dev" {
            return refuse("a volume", "no device of the host is passed to a guest");
        }
        if options.propagation.contains(Propagation::SHARED) {
            return refuse(
                "Bidirectional mount propagation",
                "a guest's mounts cannot reach its host",
            );
        }
        if let Some(option) = options.others.first() {
            return refuse(
                &format!("the option {option:?} of the volume"),
                "virtio-fs has no such option",
            );
        }
        let access = Access {
            is_read_only: options.flags.contains(MountFlags::RDONLY),
            is_recursive,
            follows_mounts: options.propagation.contains(Propagation::DOWNSTREAM),
        };
        Ok((Origin::Host(source.clone(), access), options))
    }
}
