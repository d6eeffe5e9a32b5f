//! Choosing the one image of a source that is for this machine, and reading its layers and its
//! settings.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{bail, ensure};
use serde::{Deserialize, Serialize};

use crate::blob::{Blob, Files};
use crate::digest::Digest;
use crate::index::{self, Found, Parts};
use crate::platform::{Architecture, Platform};

/// An error names no more platforms than this.
const MAX_NAMED_PLATFORMS: usize = 16;

/// An image's defaults for the command that runs in it. Any field may be null.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Settings {
    /// `NAME=VALUE` pairs.
    pub env: Option<Vec<String>>,
    /// `USER[:GROUP]`.
    pub user: Option<String>,
    /// The working directory.
    pub working_dir: Option<String>,
    /// The words that go before the command.
    pub entrypoint: Option<Vec<String>>,
    /// The command, unless the user gives one.
    pub cmd: Option<Vec<String>>,
    /// The signal that asks the command to end, by name or number.
    pub stop_signal: Option<String>,
    /// The keys are the folders that are to be volumes, and the values mean nothing.
    pub volumes: Option<BTreeMap<String, serde_json::Value>>,
}

#[derive(Deserialize)]
struct Config {
    os: Option<String>,
    architecture: Option<String>,
    variant: Option<String>,
    config: Option<Settings>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<String>>,
}

pub struct Layer {
    pub blob: Blob,
    /// The digest of the layer after decompression.
    pub diff_id: Digest,
}

pub struct Manifest {
    pub settings: Settings,
    /// The layers, lowest first.
    pub layers: Vec<Layer>,
}

/// The order of preference among images. The lowest rank is the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_referrer: bool,
    architecture: Architecture,
}

struct Candidate {
    rank: Rank,
    parts: Parts,
    settings: Settings,
    diff_ids: Vec<String>,
    /// Whether another image has the same rank.
    is_tied: bool,
}

/// The best image so far, and why others were passed over.
#[derive(Default)]
struct Choice {
    best: Option<Candidate>,
    foreign: BTreeSet<String>,
    absent: Option<Blob>,
}

impl Choice {
    fn consider(&mut self, files: &mut impl Files, found: Found) -> anyhow::Result<()> {
        match found {
            Found::Image(parts) => return self.consider_image(files, parts),
            Found::Foreign(platform) if self.foreign.len() < MAX_NAMED_PLATFORMS => {
                self.foreign.insert(platform.name());
            }
            Found::Foreign(_) => {}
            Found::Absent(blob) => _ = self.absent.get_or_insert(blob),
        }
        Ok(())
    }

    /// `docker save` lists every platform of an image, and has the config and the layers only of
    /// those that were pulled.
    fn consider_image(&mut self, files: &mut impl Files, parts: Parts) -> anyhow::Result<()> {
        if !files.has(&parts.config.path) {
            return self.consider(files, Found::Absent(parts.config));
        }
        let Config { os, architecture, variant, config, rootfs } = parts.config.json(files)?;
        let platform = Platform { os, architecture, variant };
        let Some(architecture) = platform.runnable_architecture() else {
            return self.consider(files, Found::Foreign(platform));
        };
        if let Some(first) = parts.layers.first()
            && !parts.layers.iter().any(|layer| files.has(&layer.path))
        {
            return self.consider(files, Found::Absent(first.clone()));
        }
        // A config often lacks the variant that the index states.
        let architecture = architecture.max(parts.listed_architecture.unwrap_or(architecture));
        let rank = Rank { is_referrer: parts.is_referrer, architecture };
        match &mut self.best {
            Some(best) if best.rank < rank => {}
            // One image may be listed twice, with its layers compressed in two ways.
            Some(best) if best.rank == rank => {
                best.is_tied |= best.parts.config.path != parts.config.path;
            }
            best => {
                let settings = config.unwrap_or_default();
                let diff_ids = rootfs.diff_ids.unwrap_or_default();
                *best = Some(Candidate { rank, parts, settings, diff_ids, is_tied: false });
            }
        }
        Ok(())
    }

    fn into_manifest(self) -> anyhow::Result<Manifest> {
        let Some(Candidate { parts, settings, diff_ids, is_tied, .. }) = self.best else {
            if let Some(blob) = self.absent {
                bail!("it lacks {}; save the image again, for linux/amd64", blob.name());
            }
            ensure!(!self.foreign.is_empty(), "it holds no image");
            bail!(
                "it is built for {:?}, and ebb runs linux/amd64; get the image for that architecture",
                Vec::from_iter(self.foreign).join(" and ")
            );
        };
        ensure!(
            !is_tied,
            "it holds more than one image; save just the one to run, as `skopeo copy oci:FOLDER:TAG oci-archive:FILE` does"
        );
        ensure!(
            diff_ids.len() == parts.layers.len(),
            "its manifest and its config disagree about its layers"
        );
        let layers = (parts.layers.into_iter().zip(diff_ids))
            .map(|(blob, diff_id)| Ok(Layer { blob, diff_id: Digest::parse(&diff_id)? }));
        Ok(Manifest { settings, layers: layers.collect::<anyhow::Result<_>>()? })
    }
}

/// Reads the manifest of the best image for a guest. Returns `None` if the files are not a
/// container image.
pub fn read(files: &mut impl Files) -> anyhow::Result<Option<Manifest>> {
    let mut choice = Choice::default();
    let is_image = index::walk(files, &mut |files, found| choice.consider(files, found))?;
    is_image.then(|| choice.into_manifest()).transpose()
}
