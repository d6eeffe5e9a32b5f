//! Unpacking an archive or a folder into the root file system that it stands for.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use ebb_files::decompressed;
use ebb_units::Size;

use crate::accounts::Class;
use crate::blob::{Files, HostFolder};
use crate::bundle::Bundle;
use crate::cache::Cache;
use crate::digest::VerifyingReader;
use crate::entries::Role;
use crate::manifest::{self, Layer, Settings};
use crate::progress::{Progress, ProgressReader};
use crate::store::Store;
use crate::tree::Tree;
use crate::unpacked::Unpacked;
use crate::{folder, layer};

pub struct Converter<'a> {
    pub cache: &'a Cache,
    /// The most that a source may unpack to.
    pub limit: Size,
    pub progress: &'a dyn Progress,
}

impl Converter<'_> {
    pub fn empty(&self) -> anyhow::Result<Unpacked> {
        Ok(Unpacked {
            tree: Tree::default(),
            store: Store::new(self.cache.unnamed_file()?, self.limit),
        })
    }

    /// Converts an archive. It is unpacked first, because only its files show whether it is a
    /// container image, a runtime bundle or a root file system.
    pub fn archive(&self, file: &File) -> anyhow::Result<(Unpacked, Settings)> {
        self.progress.begin("unpacking", file.metadata()?.len());
        let mut files = self.empty()?;
        let input = decompressed(ProgressReader(file, self.progress))?;
        layer::add(&mut files.tree, &mut files.store, input, Role::Archive)?;
        self.find_root(files, |_, id| id)
    }

    /// Converts a folder. `entries` are from [`folder::list`], and are not needed if the folder is
    /// a container image.
    pub fn folder(
        &self,
        root: &Path,
        entries: &[(PathBuf, Metadata)],
    ) -> anyhow::Result<(Unpacked, Settings)> {
        if let Some(image) = self.image(&mut HostFolder(&root.canonicalize()?))? {
            return Ok(image);
        }
        let files = self.files(entries)?;
        // What belongs to the folder's owner belongs to root in the image, so that an ordinary user
        // can make one.
        let owner = root.metadata()?;
        self.find_root(files, |class, id| match class {
            Class::User if id == owner.uid() => 0,
            Class::Group if id == owner.gid() => 0,
            _ => id,
        })
    }

    /// Reads the `entries` of a folder as they are.
    pub fn files(&self, entries: &[(PathBuf, Metadata)]) -> anyhow::Result<Unpacked> {
        let bytes = entries
            .iter()
            .filter(|(_, metadata)| metadata.is_file())
            .map(|(_, metadata)| metadata.len());
        self.progress.begin("converting", bytes.sum());
        let mut files = self.empty()?;
        folder::add(&mut files.tree, &mut files.store, entries, self.progress)?;
        Ok(files)
    }

    /// Finds out whether `files` are a container image, a runtime bundle or a root file system, and
    /// returns the root file system with its settings. `map_id` translates an owner to its ID in
    /// the guest, unless the source has a mapping of its own.
    fn find_root(
        &self,
        mut files: Unpacked,
        map_id: impl Fn(Class, u32) -> u32,
    ) -> anyhow::Result<(Unpacked, Settings)> {
        files.store.seal()?;
        for folder in files.wrapping_folders() {
            if let Some(image) = self.image(&mut files.within(&folder))? {
                return Ok(image);
            }
            if let Some(bundle) = Bundle::read(&mut files, &folder)? {
                let settings = bundle.enter(&mut files, map_id)?;
                return files.check_root().map(|()| (files, settings));
            }
        }
        files.tree.map_ids(map_id);
        files.check_root().map(|()| (files, Settings::default()))
    }

    /// Applies the layers of a container image, lowest first. Returns `None` if `files` are not a
    /// container image.
    fn image(&self, files: &mut impl Files) -> anyhow::Result<Option<(Unpacked, Settings)>> {
        let Some(manifest) = manifest::read(files)? else { return Ok(None) };
        let mut root = self.empty()?;
        for (number, Layer { blob, diff_id }) in (1..).zip(&manifest.layers) {
            let name = format!("layer {number}");
            let (file, bytes) = blob.open(files)?;
            self.progress.begin(&format!("converting {name} of {}", manifest.layers.len()), bytes);
            root.tree.layer = number;
            let mut stored =
                VerifyingReader::new(ProgressReader(file, self.progress), blob.digest.as_ref());
            let mut add = || {
                let mut tar = VerifyingReader::new(decompressed(&mut stored)?, Some(diff_id));
                layer::add(&mut root.tree, &mut root.store, &mut tar, Role::Layer)?;
                tar.finish("its uncompressed data")
            };
            let outcome = add();
            // A wrong digest is reported first, since it is the cause of whatever else has gone
            // wrong.
            stored.finish(&name)?;
            outcome.with_context(|| format!("in {name}"))?;
        }
        root.store.seal()?;
        Ok(Some((root, manifest.settings)))
    }
}
