//! A source that has been read into a tree and a store, but is not an EROFS image yet.

use std::fs::File;
use std::io::Read;

use anyhow::{Context, bail, ensure};

use crate::accounts::{Accounts, Class};
use crate::blob::Files;
use crate::erofs;
use crate::index::DOCKER_MANIFEST;
use crate::store::Store;
use crate::text::quoted;
use crate::tree::{NodeId, ROOT, Tree};

/// Nearly every root file system has at least one of these folders.
const COMMON_FOLDERS: [&[u8]; 3] = [b"bin", b"etc", b"usr"];
/// Nearly every root file system has at least one of these programs.
const COMMON_PROGRAMS: [&str; 3] = ["bin/sh", "usr/bin/env", "bin/busybox"];
/// `EM_386` and `EM_X86_64`.
const OUR_ELF_MACHINES: [u16; 2] = [3, 62];
/// How deep in an archive an image or a bundle is looked for.
const MAX_WRAPPING_DEPTH: usize = 32;
const MAX_DATABASE_BYTES: u64 = 4 << 20;

pub struct Unpacked {
    pub(crate) tree: Tree,
    pub(crate) store: Store,
}

/// The files in one folder.
struct Within<'a> {
    files: &'a mut Unpacked,
    folder: &'a [u8],
}

impl Files for Within<'_> {
    fn open(&mut self, path: &str) -> anyhow::Result<Option<(Box<dyn Read + '_>, u64)>> {
        let Unpacked { tree, store } = self.files;
        let Some(extent) = tree.file(&[self.folder, path.as_bytes()].join(&b'/')) else {
            return Ok(None);
        };
        Ok(Some((Box::new(store.reader(extent)), extent.bytes)))
    }
}

impl Unpacked {
    /// A view of the files under `folder`. The store must be sealed.
    pub(crate) fn within<'a>(&'a mut self, folder: &'a [u8]) -> impl Files {
        Within { files: self, folder }
    }

    /// The name and the node of a folder's child, if it has exactly one. The `._` files in which
    /// macOS's tar puts metadata do not count.
    fn only_child(&self, folder: NodeId) -> Option<(&[u8], NodeId)> {
        let children = self.tree.nodes[folder].children()?;
        let mut children = children.iter().filter(|(name, _)| !name.starts_with(b"._"));
        let (name, child) = children.next()?;
        children.next().is_none().then_some((name, child.id))
    }

    /// The paths of the root, and of each folder that holds all the files, as after `tar -c
    /// PATH/FOLDER`.
    pub(crate) fn wrapping_folders(&self) -> Vec<Vec<u8>> {
        let folders = std::iter::successors(Some((Vec::new(), ROOT)), |(path, id)| {
            let (name, id) = self.only_child(*id)?;
            self.tree.nodes[id].children().map(|_| ([path, name].join(&b'/'), id))
        });
        folders.map(|(path, _)| path).take(MAX_WRAPPING_DEPTH).collect()
    }

    pub(crate) fn looks_like_a_root(&self, folder: NodeId) -> bool {
        let children = self.tree.nodes[folder].children();
        children.is_some_and(|names| COMMON_FOLDERS.iter().any(|&name| names.contains_key(name)))
    }

    /// Refuses files that are evidently not a root file system for x86-64. A root file system does
    /// not state its architecture, so the ELF headers of its common programs are checked.
    pub(crate) fn check_root(&mut self) -> anyhow::Result<()> {
        let children = self.tree.nodes[ROOT].children();
        ensure!(children.is_some_and(|children| !children.is_empty()), "it holds no files");
        if !self.looks_like_a_root(ROOT) {
            for folder in self.wrapping_folders() {
                let mut files = self.within(&folder);
                // An application's folder may have an unrelated `manifest.json`, so below the top
                // the `repositories` file of `docker save` must be there too.
                ensure!(
                    !(files.has(DOCKER_MANIFEST)
                        && (folder.is_empty() || files.has("repositories"))),
                    "its {DOCKER_MANIFEST} is damaged, or is not that of `docker save`; save it again, or have skopeo copy it to oci-archive:FILE"
                );
                if let Some(name) = folder.strip_prefix(b"/").filter(|_| files.has("bin/sh")) {
                    bail!(
                        "its root file system is inside the folder {}; pack that with `tar -C FOLDER -c .`, or give the folder itself",
                        quoted(name)
                    );
                }
            }
        }
        for program in COMMON_PROGRAMS {
            let mut head = [0; 20];
            if let Some((mut file, _)) = self.within(b"").open(program)?
                && file.read_exact(&mut head).is_ok()
                && head.starts_with(b"\x7fELF")
            {
                ensure!(
                    OUR_ELF_MACHINES.contains(&u16::from_le_bytes([head[18], head[19]])),
                    "its /{program} is built for another architecture, and ebb runs x86-64; get the image for amd64"
                );
            }
        }
        Ok(())
    }

    /// The contents of the image's `/etc/passwd` or `/etc/group`, or nothing if the file is
    /// missing.
    pub(crate) fn database(&mut self, class: Class) -> anyhow::Result<Vec<u8>> {
        let path = class.database();
        let mut text = Vec::new();
        if let Some((mut file, bytes)) = self.within(b"").open(path)? {
            ensure!(bytes <= MAX_DATABASE_BYTES, "its {path} is larger than 4 MiB");
            file.read_to_end(&mut text)?;
        }
        Ok(text)
    }

    fn listed_accounts(&mut self) -> anyhow::Result<Accounts> {
        let mut accounts = Accounts::default();
        for class in [Class::User, Class::Group] {
            accounts.add_database(class, &self.database(class)?);
        }
        Ok(accounts)
    }

    /// Turns the ACLs into extended attributes.
    ///
    /// A name is looked up first among the owners in the tar headers, which show the ID that it had
    /// where the archive was made, and then in the image's own accounts. An entry with an unknown
    /// name cannot be left out, because it may be one that denies access.
    fn resolve_acls(&mut self) -> anyhow::Result<()> {
        let mut listed = None;
        for id in self.tree.live_nodes() {
            for acl in std::mem::take(&mut self.tree.nodes[id].attributes.acls) {
                let value = acl.to_binary(|class, name| {
                    if let Some(id) = self.tree.owners.get(class, name) {
                        return Ok(id);
                    }
                    let listed = match &mut listed {
                        Some(listed) => listed,
                        unread => unread.insert(self.listed_accounts()?),
                    };
                    listed.get(class, name).with_context(|| {
                        format!(
                            "an ACL in it names the {} {}, and its {} has no single number for that name; make the archive with `tar --acls --xattrs` or with bsdtar, which record the numbers",
                            class.noun(),
                            quoted(name),
                            class.database()
                        )
                    })
                })?;
                let name = acl.acl_type.xattr_name().into();
                self.tree.nodes[id].attributes.extended.push((name, value));
            }
        }
        Ok(())
    }

    /// Finishes the EROFS image, and returns its unnamed file. Its UUID is taken from `key`.
    pub fn into_image(mut self, key: &[u8]) -> anyhow::Result<File> {
        self.resolve_acls()?;
        erofs::finish(self.tree, &mut self.store, key)?;
        Ok(self.store.file)
    }
}
