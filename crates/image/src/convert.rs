//! From an archive or a folder to an EROFS image.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use ebb_units::Size;
use sha2::{Digest, Sha256};

use crate::compression::decompressed;
use crate::layer::{self, Whiteouts};
use crate::manifest::{self, DOCKER_MANIFEST, Files, Settings};
use crate::store::Store;
use crate::tree::{ROOT, Tree};
use crate::{Cache, erofs, folder};

/// Programs that nearly every root file system has one of.
const COMMON_PROGRAMS: [&str; 3] = ["bin/sh", "usr/bin/env", "bin/busybox"];
/// `EM_386` and `EM_X86_64`.
const OUR_ELF_MACHINES: [u16; 2] = [3, 62];

/// Follows a conversion.
pub trait Progress {
    /// A step starts, which will read `bytes`, or an unknown amount if that is 0.
    fn begin(&self, step: &str, bytes: u64);

    /// The step has read this much more. An error ends the conversion.
    fn advance(&self, bytes: u64) -> io::Result<()>;
}

/// A reader that reports its progress.
pub struct Counted<'a, R>(pub R, pub &'a dyn Progress);

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.advance(count as u64).map(|()| count)
    }
}

/// A reader that hashes what passes through it.
pub struct Hashed<'a, R>(pub R, pub &'a mut Sha256);

impl<R: Read> Read for Hashed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| self.1.update(&buffer[..count]))
    }
}

/// Files that have been read, and are no file system yet.
pub struct Unpacked {
    tree: Tree,
    store: Store,
}

impl Files for Unpacked {
    fn open(&mut self, path: &str) -> anyhow::Result<(Box<dyn Read + '_>, u64)> {
        let extent =
            self.tree.file(path.as_bytes()).with_context(|| format!("it lacks {path:?}"))?;
        Ok((Box::new(self.store.reader(extent)), extent.bytes))
    }
}

/// An OCI image layout in a folder. No path may lead out of that.
struct Layout<'a>(&'a Path);

impl Files for Layout<'_> {
    fn open(&mut self, path: &str) -> anyhow::Result<(Box<dyn Read + '_>, u64)> {
        let found = self
            .0
            .join(path)
            .canonicalize()
            .ok()
            .filter(|found| found.starts_with(self.0) && found.is_file());
        let file = File::open(found.with_context(|| format!("it lacks {path:?}"))?)
            .with_context(|| format!("cannot read its {path:?}"))?;
        let bytes = file.metadata()?.len();
        Ok((Box::new(file), bytes))
    }
}

pub struct Converter<'a> {
    pub cache: &'a Cache,
    pub limit: Size,
    pub progress: &'a dyn Progress,
}

impl Converter<'_> {
    fn empty(&self) -> anyhow::Result<Unpacked> {
        Ok(Unpacked {
            tree: Tree::default(),
            store: Store::new(self.cache.unnamed_file()?, self.limit),
        })
    }

    /// An archive is unpacked before it is known what kind it is, since that shows only in its files.
    pub fn archive(&self, file: &File) -> anyhow::Result<(Unpacked, Settings)> {
        self.progress.begin("unpacking", file.metadata()?.len());
        let mut files = self.empty()?;
        layer::add(
            &mut files.tree,
            &mut files.store,
            decompressed(Counted(file, self.progress))?,
            Whiteouts::Keep,
        )?;
        files.store.seal()?;
        self.image(&mut files)?.map_or_else(|| files.into_root(), Ok)
    }

    /// `entries` are from [`folder::list`].
    pub fn folder(
        &self,
        root: &Path,
        entries: &[(PathBuf, Metadata)],
    ) -> anyhow::Result<(Unpacked, Settings)> {
        if let Some(image) = self.image(&mut Layout(&root.canonicalize()?))? {
            return Ok(image);
        }
        let bytes = entries
            .iter()
            .filter(|(_, metadata)| metadata.is_file())
            .map(|(_, metadata)| metadata.len());
        self.progress.begin("converting", bytes.sum());
        let mut files = self.empty()?;
        folder::add(&mut files.tree, &mut files.store, entries, self.progress)?;
        files.store.seal()?;
        files.into_root()
    }

    /// Applies the layers of a container image, if `files` are one.
    fn image(&self, files: &mut impl Files) -> anyhow::Result<Option<(Unpacked, Settings)>> {
        let Some(manifest) = manifest::read(files)? else { return Ok(None) };
        let (mut root, count) = (self.empty()?, manifest.layers.len());
        for (number, (path, stated)) in (1..).zip(&manifest.layers) {
            let ((blob, bytes), mut hash) = (files.open(path)?, Sha256::new());
            self.progress.begin(&format!("converting layer {number} of {count}"), bytes);
            root.tree.layer = number;
            let input = Hashed(decompressed(Counted(blob, self.progress))?, &mut hash);
            layer::add(&mut root.tree, &mut root.store, input, Whiteouts::Apply)
                .with_context(|| format!("in layer {number}"))?;
            ensure!(
                stated
                    .strip_prefix("sha256:")
                    .is_none_or(|stated| stated == hex::encode(hash.finalize())),
                "layer {number} does not have the digest that the image states; fetch or save it again"
            );
        }
        Ok(Some((root, manifest.settings)))
    }
}

impl Unpacked {
    /// Refuses what is not meant as a root file system. One does not state its architecture, so its programs are asked.
    fn into_root(mut self) -> anyhow::Result<(Self, Settings)> {
        let names: Vec<_> = self.tree.nodes[ROOT]
            .children()
            .into_iter()
            .flat_map(|children| children.keys().cloned())
            .collect();
        ensure!(!names.is_empty(), "it holds no files");
        if !names.iter().any(|name| [&b"bin"[..], b"etc", b"usr"].contains(&&name[..])) {
            ensure!(
                self.open(DOCKER_MANIFEST).is_err(),
                "its {DOCKER_MANIFEST} is damaged, or is not that of `docker save`; save it again, or have skopeo copy it to oci-archive:FILE"
            );
            if let [name] = &names[..]
                && self.tree.file(&[name, &b"/bin/sh"[..]].concat()).is_some()
            {
                let name = String::from_utf8_lossy(name);
                anyhow::bail!(
                    "its root file system is inside the folder {name:?}; pack that with `tar -C FOLDER -c .`, or give the folder itself"
                );
            }
        }
        for program in COMMON_PROGRAMS {
            let mut head = [0; 20];
            if self.open(program).is_ok_and(|(mut file, _)| file.read_exact(&mut head).is_ok())
                && head.starts_with(b"\x7fELF")
            {
                ensure!(
                    OUR_ELF_MACHINES.contains(&u16::from_le_bytes([head[18], head[19]])),
                    "its /{program} is built for another architecture, and ebb runs x86-64; get the image for amd64"
                );
            }
        }
        Ok((self, Settings::default()))
    }

    /// Returns the image, which has no name yet. `key` identifies its source.
    pub fn into_image(mut self, key: &[u8]) -> anyhow::Result<File> {
        erofs::finish(self.tree, &mut self.store, key)?;
        Ok(self.store.file)
    }
}
