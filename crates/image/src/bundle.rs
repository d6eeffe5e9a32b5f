//! An OCI runtime bundle, as `umoci unpack` makes it: a `config.json` beside a root file system.

use anyhow::{Context, ensure};
use serde::Deserialize;

use crate::accounts::{Class, primary_group};
use crate::attributes::Attributes;
use crate::blob::Blob;
use crate::manifest::Settings;
use crate::text::quoted;
use crate::tree::NodeId;
use crate::unpacked::Unpacked;

const CONFIG: &str = "config.json";
/// Without privilege, umoci cannot give a file to its owner, and records the owner in this extended
/// attribute.
const ROOTLESS_OWNER: &[u8] = b"user.rootlesscontainers";
/// Linux's limit on the ID mappings of a user namespace.
const MAX_MAPPINGS: usize = 340;

/// The field that tells a bundle's config from any other file of that name.
#[derive(Deserialize)]
struct Marker {
    #[serde(rename = "ociVersion")]
    _version: String,
}

#[derive(Deserialize)]
struct Config {
    root: Root,
    process: Option<Process>,
    linux: Option<Linux>,
}

#[derive(Deserialize)]
struct Root {
    path: String,
}

#[derive(Deserialize)]
struct Process {
    user: Option<User>,
    args: Option<Vec<String>>,
    env: Option<Vec<String>>,
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct User {
    uid: u32,
    gid: u32,
    additional_gids: Option<Vec<u32>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Linux {
    uid_mappings: Option<Vec<Mapping>>,
    gid_mappings: Option<Vec<Mapping>>,
}

impl Linux {
    fn mappings(&self, class: Class) -> &[Mapping] {
        let mappings = if class == Class::User { &self.uid_mappings } else { &self.gid_mappings };
        mappings.as_deref().unwrap_or_default()
    }
}

#[derive(Deserialize)]
struct Mapping {
    #[serde(rename = "containerID")]
    container_id: u32,
    #[serde(rename = "hostID")]
    host_id: u32,
    size: u32,
}

impl Mapping {
    fn to_container(&self, id: u32) -> Option<u32> {
        let offset = id.checked_sub(self.host_id).filter(|&offset| offset < self.size)?;
        self.container_id.checked_add(offset).filter(|&id| id != u32::MAX)
    }
}

pub struct Bundle {
    root: NodeId,
    process: Option<Process>,
    linux: Linux,
}

impl Bundle {
    /// Reads the bundle in `folder`. Returns `None` if the folder is not a bundle.
    pub fn read(files: &mut Unpacked, folder: &[u8]) -> anyhow::Result<Option<Self>> {
        let blob = Blob::at(CONFIG);
        let is_root = files.tree.find_folder(folder).is_some_and(|id| files.looks_like_a_root(id));
        if is_root || blob.json::<Marker>(&mut files.within(folder)).is_err() {
            return Ok(None);
        }
        let Config { root, process, linux } = blob.json(&mut files.within(folder))?;
        let linux = linux.unwrap_or_default();
        ensure!(
            linux.mappings(Class::User).len().max(linux.mappings(Class::Group).len())
                <= MAX_MAPPINGS,
            "its {CONFIG} has more ID mappings than Linux allows"
        );
        // An absolute path is where the bundle was on the machine that made it.
        let path = match root.path.rsplit_once('/') {
            Some((_, name)) if root.path.starts_with('/') && !name.is_empty() => name,
            _ => &root.path,
        };
        let found = files.tree.find_folder(&[folder, path.as_bytes()].join(&b'/'));
        let root = found.with_context(|| {
            format!(
                "it is a runtime bundle that lacks its root file system, {}",
                quoted(root.path.as_bytes())
            )
        })?;
        Ok(Some(Self { root, process, linux }))
    }

    /// Makes the bundle's root file system the root of `files`, gives its files the owners that a
    /// container would see, and returns the bundle's settings. `map_id` translates the IDs that the
    /// bundle does not map.
    pub fn enter(
        self,
        files: &mut Unpacked,
        map_id: impl Fn(Class, u32) -> u32,
    ) -> anyhow::Result<Settings> {
        files.tree.change_root(self.root);
        files.tree.map_ids(|class, id| {
            let mut mappings = self.linux.mappings(class).iter();
            mappings
                .find_map(|mapping| mapping.to_container(id))
                .unwrap_or_else(|| map_id(class, id))
        });
        for node in &mut files.tree.nodes {
            restore_owner(&mut node.attributes)
                .context("a file's user.rootlesscontainers attribute is damaged")?;
        }
        let Some(Process { user, args, env, cwd }) = self.process else {
            return Ok(Settings::default());
        };
        let User { uid, gid, additional_gids } = user.unwrap_or_default();
        // If the settings name no group, the guest's init gives the user all the groups that the
        // image lists for it. That is how a bundle's supplementary groups are passed on.
        let has_listed_groups = additional_gids.is_some_and(|gids| !gids.is_empty())
            && primary_group(&files.database(Class::User)?, uid) == Some(gid);
        let user = if has_listed_groups { uid.to_string() } else { format!("{uid}:{gid}") };
        Ok(Settings { env, user: Some(user), working_dir: cwd, cmd: args, ..Settings::default() })
    }
}

/// Applies and removes the [`ROOTLESS_OWNER`] attribute. Its value is a protobuf message, with the
/// uid as field 1 and the gid as field 2. Returns `None` if the message is damaged.
fn restore_owner(attributes: &mut Attributes) -> Option<()> {
    let Some(index) = attributes.extended.iter().position(|(name, _)| name == ROOTLESS_OWNER)
    else {
        return Some(());
    };
    let (_, message) = attributes.extended.remove(index);
    let mut rest = &message[..];
    while let Some(key) = rest.split_off_first() {
        let length = rest.iter().take(5).position(|&byte| byte < 0x80)? + 1;
        let varint = rest.split_off(..length)?.iter().rev();
        let id = varint.fold(0, |id, &byte| id << 7 | u64::from(byte & 0x7f));
        match (key, u32::try_from(id).ok()?) {
            // This value leaves the owner as it is.
            (_, u32::MAX) => {}
            (0x08, uid) => attributes.uid = uid,
            (0x10, gid) => attributes.gid = gid,
            _ => return None,
        }
    }
    Some(())
}
