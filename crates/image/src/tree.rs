//! An image's folders and the metadata of its files. A path is resolved within the tree, as under
//! `chroot`.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use ebb_units::Size;

use crate::accounts::{Accounts, Class};
use crate::acl::AclType;
use crate::attributes::Attributes;
use crate::store::Extent;

/// An index into [`Tree::nodes`].
pub type NodeId = usize;
pub const ROOT: NodeId = 0;

/// The limit on the tree's own memory. It allows about a million files.
const MAX_METADATA: Size = Size::mib(320);
/// An estimate of the memory that a name and its node take, apart from the name's text.
const NODE_BYTES: usize = 256;
/// Each entry adds this many steps to the budget for path lookups and whiteouts, where a step looks
/// at one name. Without a budget, long symbolic links could make a small archive slow to convert.
const STEPS_PER_ENTRY: usize = 64;
const INITIAL_STEPS: usize = 1 << 22;
/// This limit and the next two are Linux's.
const MAX_NAME_BYTES: usize = 255;
const MAX_PATH_BYTES: usize = 4095;
const MAX_LINKS_FOLLOWED: u32 = 40;

#[derive(Clone, Copy)]
pub struct Child {
    pub id: NodeId,
    /// The last layer that named this child, or anything in it. Whiteouts remove only the children
    /// of lower layers.
    layer: u32,
}

pub enum Kind {
    Folder(BTreeMap<Vec<u8>, Child>),
    File(Extent),
    Symlink(Vec<u8>),
    /// A device or a FIFO. `format` has its `S_IFMT` bits.
    Special {
        format: u32,
        major: u32,
        minor: u32,
    },
}

pub struct Node {
    pub kind: Kind,
    pub attributes: Attributes,
}

impl Node {
    /// A folder that has no entry in the archive, but is in the path of one.
    fn implied_folder() -> Self {
        Self {
            kind: Kind::Folder(BTreeMap::new()),
            attributes: Attributes { mode: 0o755, ..Attributes::default() },
        }
    }

    pub fn is_folder(&self) -> bool {
        matches!(self.kind, Kind::Folder(_))
    }

    pub fn children(&self) -> Option<&BTreeMap<Vec<u8>, Child>> {
        if let Kind::Folder(children) = &self.kind { Some(children) } else { None }
    }
}

pub struct Tree {
    /// Nodes that have been replaced or deleted stay here, but cannot be reached from the root.
    pub nodes: Vec<Node>,
    /// The layer that is being added.
    pub layer: u32,
    /// The names and IDs of the owners in the tar headers, for resolving the names in ACLs.
    pub owners: Accounts,
    metadata_bytes: usize,
    steps_left: usize,
}

/// How a path is followed.
#[derive(Clone, Copy, PartialEq)]
enum Walk {
    Find,
    /// Missing folders are created, and existing ones are marked as part of the current layer.
    Create,
    /// Like `Create`, but the walk finds nothing if it meets a symbolic link.
    CreateWithoutLinks,
}

impl Default for Tree {
    fn default() -> Self {
        Self {
            nodes: vec![Node::implied_folder()],
            layer: 0,
            owners: Accounts::default(),
            metadata_bytes: 0,
            steps_left: INITIAL_STEPS,
        }
    }
}

/// The components of a path, without empty ones and `.`.
fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

/// Checks an entry's path, and splits it into its folder and its name. Returns `None` for the root.
pub fn split(path: &[u8]) -> anyhow::Result<Option<(Vec<u8>, &[u8])>> {
    ensure!(path.len() <= MAX_PATH_BYTES, "its path is longer than {MAX_PATH_BYTES} bytes");
    ensure!(
        names(path).all(|name| name != b".."),
        "its path has `..` in it, which could lead out of the image"
    );
    let mut names: Vec<_> = names(path).collect();
    Ok(names.pop().map(|name| (names.join(&b'/'), name)))
}

impl Tree {
    fn children_mut(&mut self, folder: NodeId) -> &mut BTreeMap<Vec<u8>, Child> {
        let Kind::Folder(children) = &mut self.nodes[folder].kind else {
            unreachable!("callers pass a folder")
        };
        children
    }

    /// Counts an entry and `bytes` more against the limit on metadata, and adds the entry's share
    /// to the budget of steps. Nothing is refunded if the entry is later replaced.
    pub fn charge(&mut self, bytes: usize) -> anyhow::Result<()> {
        self.metadata_bytes += NODE_BYTES + bytes;
        self.steps_left += STEPS_PER_ENTRY;
        ensure!(
            self.metadata_bytes as u64 <= MAX_METADATA.0,
            "the image has over {MAX_METADATA} of metadata, which is the limit and allows about a million files"
        );
        Ok(())
    }

    fn take_steps(&mut self, count: usize) -> anyhow::Result<()> {
        let left = self.steps_left.checked_sub(count);
        self.steps_left = left.context("the image's links or whiteouts take too long to follow")?;
        Ok(())
    }

    /// Enters the node `id` in `folder` under `name`, replacing any child of that name.
    fn put(&mut self, folder: NodeId, name: &[u8], id: NodeId) -> anyhow::Result<NodeId> {
        ensure!(
            name.len() <= MAX_NAME_BYTES && !name.contains(&0),
            "a name in it is longer than {MAX_NAME_BYTES} bytes, or has a NUL byte"
        );
        self.charge(name.len())?;
        let layer = self.layer;
        self.children_mut(folder).insert(name.into(), Child { id, layer });
        Ok(id)
    }

    fn push(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    /// Resolves a path from the root. Symbolic links are followed, in the last component too, and
    /// `..` stops at the root.
    fn walk(&mut self, path: &[u8], walk: Walk) -> anyhow::Result<Option<NodeId>> {
        let creates = walk != Walk::Find;
        let mut pending: Vec<Vec<u8>> = names(path).rev().map(Vec::from).collect();
        let mut ancestors = Vec::new();
        let mut current = ROOT;
        let mut links = 0;
        let layer = self.layer;
        while let Some(name) = pending.pop() {
            self.take_steps(1)?;
            if name == b".." {
                current = ancestors.pop().unwrap_or(ROOT);
                continue;
            }
            let Kind::Folder(children) = &mut self.nodes[current].kind else { return Ok(None) };
            let id = match children.get_mut(&name) {
                Some(child) => {
                    if creates {
                        child.layer = layer;
                    }
                    child.id
                }
                None if creates => {
                    let folder = self.push(Node::implied_folder());
                    self.put(current, &name, folder)?
                }
                None => return Ok(None),
            };
            let Kind::Symlink(target) = &self.nodes[id].kind else {
                ancestors.push(current);
                current = id;
                continue;
            };
            if walk == Walk::CreateWithoutLinks {
                return Ok(None);
            }
            links += 1;
            ensure!(links <= MAX_LINKS_FOLLOWED, "its path leads through a loop of symbolic links");
            if target.starts_with(b"/") {
                ancestors.clear();
                current = ROOT;
            }
            pending.extend(names(target).rev().map(Vec::from));
            self.take_steps(target.len() / 32)?;
        }
        Ok(Some(current))
    }

    /// The data of the regular file that `path` leads to.
    pub fn file(&mut self, path: &[u8]) -> Option<Extent> {
        let id = self.walk(path, Walk::Find).ok()??;
        if let Kind::File(extent) = self.nodes[id].kind { Some(extent) } else { None }
    }

    /// The folder that `path` leads to, if there is one.
    pub fn find_folder(&mut self, path: &[u8]) -> Option<NodeId> {
        self.walk(path, Walk::Find).ok()?.filter(|&id| self.nodes[id].is_folder())
    }

    /// Makes a folder the root, and leaves out all that is not in it.
    pub fn change_root(&mut self, folder: NodeId) {
        self.nodes.swap(ROOT, folder);
    }

    /// The nodes that can be reached from the root. A file with hard links is listed once for each
    /// name.
    pub fn live_nodes(&self) -> Vec<NodeId> {
        let mut live = vec![ROOT];
        let mut next = 0;
        while let Some(&id) = live.get(next) {
            live.extend(self.nodes[id].children().into_iter().flatten().map(|(_, child)| child.id));
            next += 1;
        }
        live
    }

    /// Renumbers the owners, and the users and groups in ACLs.
    pub fn map_ids(&mut self, map: impl Fn(Class, u32) -> u32) {
        self.nodes.iter_mut().for_each(|node| node.attributes.map_ids(&map));
        self.owners.map_ids(&map);
    }

    /// The folder that `path` leads to. It is made if it is missing.
    fn folder(&mut self, path: &[u8]) -> anyhow::Result<NodeId> {
        let id = self.walk(path, Walk::Create)?.filter(|&id| self.nodes[id].is_folder());
        id.context("its path leads through a file that is not a folder")
    }

    fn child(&self, folder: NodeId, name: &[u8]) -> Option<Child> {
        self.nodes[folder].children()?.get(name).copied()
    }

    /// Adds a node at `path`, replacing whatever is there. If a folder replaces a folder, the
    /// contents stay and only the attributes change.
    pub fn add(&mut self, path: &[u8], mut node: Node) -> anyhow::Result<()> {
        // Linux gives a default ACL only to a folder, and no permissions to a symbolic link.
        if !node.is_folder() {
            node.attributes.acls.retain(|acl| acl.acl_type == AclType::Access);
        }
        if let Kind::Symlink(target) = &node.kind {
            ensure!(
                (1..=MAX_PATH_BYTES).contains(&target.len()) && !target.contains(&0),
                "it is a symbolic link whose target is empty, is too long or has a NUL byte"
            );
            self.metadata_bytes += target.len();
            node.attributes.mode = 0o777;
            node.attributes.acls = Vec::new();
        }
        self.metadata_bytes += node.attributes.bytes();
        let Some((folder, name)) = split(path)? else {
            ensure!(node.is_folder(), "it would replace the root with a file");
            self.nodes[ROOT].attributes = node.attributes;
            return self.charge(0);
        };
        let folder = self.folder(&folder)?;
        let id = match self.child(folder, name) {
            Some(Child { id, .. }) if node.is_folder() && self.nodes[id].is_folder() => {
                self.nodes[id].attributes = node.attributes;
                id
            }
            _ => self.push(node),
        };
        self.put(folder, name, id).map(drop)
    }

    /// Adds a hard link to a file that is in the tree already.
    pub fn link(&mut self, path: &[u8], target: &[u8]) -> anyhow::Result<()> {
        let quoted = String::from_utf8_lossy(target);
        let found =
            match split(target).with_context(|| format!("it is a hard link to {quoted:?}"))? {
                Some((folder, name)) => {
                    self.walk(&folder, Walk::Find)?.and_then(|folder| self.child(folder, name))
                }
                None => None,
            };
        let found = found.filter(|child| !self.nodes[child.id].is_folder());
        let (Some(found), Some((folder, name))) = (found, split(path)?) else {
            bail!("it is a hard link to {quoted:?}, which is no file of the image");
        };
        let folder = self.folder(&folder)?;
        self.put(folder, name, found.id).map(drop)
    }

    /// Removes what lower layers have put at `name` in `folder`. With `None`, which stands for an
    /// opaque whiteout, it removes all that they have put in `folder`.
    pub fn apply_whiteout(&mut self, folder: &[u8], name: Option<&[u8]>) -> anyhow::Result<()> {
        // When a file or a link replaces a folder, umoci still writes whiteouts for the folder's
        // contents. Those must not be applied through the link.
        let Some(folder) = self.walk(folder, Walk::CreateWithoutLinks)? else { return Ok(()) };
        let layer = self.layer;
        // These are the folders from which the contents of lower layers have to be removed.
        let mut pending = Vec::new();
        match name {
            None => pending.push(folder),
            Some(name) => match self.child(folder, name) {
                None => {}
                // A whiteout does not hide what its own layer has added.
                Some(child) if child.layer == layer => pending.push(child.id),
                Some(_) => _ = self.children_mut(folder).remove(name),
            },
        }
        while let Some(id) = pending.pop() {
            self.take_steps(1)?;
            if let Kind::Folder(children) = &mut self.nodes[id].kind {
                children.retain(|_, child| child.layer == layer);
                pending.extend(children.values().map(|child| child.id));
            }
        }
        self.charge(0)
    }
}
