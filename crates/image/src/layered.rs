//! Images for the guest of a pod, whose layers a container engine has unpacked already.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::Context;
use ebb_units::Size;

use crate::cache::{Cache, Hash, Image, Purpose};
use crate::convert::Converter;
use crate::errors::CacheWriteError;
use crate::folder;
use crate::manifest::Settings;
use crate::progress::NoProgress;
use crate::source::CONVERSION_VERSION;
use crate::unpacked::Unpacked;

/// The most that a pmem device can hold.
const LIMIT: Size = Size::mib(1 << 20);

impl Cache {
    /// Returns the image of `layers`, which are folders that never change. If the cache lacks it,
    /// `mount` returns a folder in which they are merged. `name` is for the cache's listing.
    pub fn layered_image(
        &self,
        name: &str,
        layers: &[PathBuf],
        mount: impl FnOnce() -> anyhow::Result<OwnedFd>,
    ) -> anyhow::Result<Image> {
        let examine = |path: &PathBuf| {
            let found =
                path.metadata().with_context(|| format!("cannot read the layer {path:?}"))?;
            anyhow::Ok((path.clone(), found))
        };
        let layers: Vec<_> = layers.iter().map(examine).collect::<anyhow::Result<_>>()?;
        self.get_or_unpack(name, &key_of(&layers), |converter| {
            let merged = mount()?;
            let root = PathBuf::from(format!("{}/", ebb_files::path_of_open(&merged).display()));
            converter.files(&folder::list(&root, &self.path().metadata()?)?)
        })
    }

    /// Returns the image with no files, from which the guest of a pod boots.
    pub fn empty_image(&self) -> anyhow::Result<Image> {
        self.get_or_unpack("the root of a pod's guest", &key_of(&[]), |converter| converter.empty())
    }

    fn get_or_unpack(
        &self,
        name: &str,
        key: &Hash,
        unpack: impl FnOnce(&Converter<'_>) -> anyhow::Result<Unpacked>,
    ) -> anyhow::Result<Image> {
        let convert = || {
            let files = unpack(&Converter { cache: self, limit: LIMIT, progress: &NoProgress })?;
            files.store.seal()?;
            Ok((files, Settings::default()))
        };
        let outcome = self.block_pruning(&NoProgress).and_then(|_no_pruning| {
            self.get_or_add(key, name, Purpose::Root, &NoProgress, convert)
        });
        outcome.map_err(|error| match error.downcast_ref() {
            Some(CacheWriteError(cause)) => self.write_error(cause),
            None => error,
        })
    }
}

fn key_of(layers: &[(PathBuf, std::fs::Metadata)]) -> Hash {
    folder::stamp(&format!("{CONVERSION_VERSION} layers"), layers)
}
