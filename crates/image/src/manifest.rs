//! Finding the layers and the settings in an OCI image layout, or in the output of `docker save`.

use std::collections::BTreeSet;
use std::io::Read;

use anyhow::{Context, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const DOCKER_MANIFEST: &str = "manifest.json";
/// The file that marks an OCI image layout.
pub const OCI_MARKER: &str = "oci-layout";
const OCI_INDEX: &str = "index.json";
const MAX_JSON_BYTES: u64 = 4 << 20;
/// An index may list indexes, and a hostile one itself.
const MAX_INDEXES: usize = 64;
const MAX_LAYERS: usize = 512;

/// The files of an archive or a folder.
pub trait Files {
    /// A file's contents and its size.
    fn open(&mut self, path: &str) -> anyhow::Result<(Box<dyn Read + '_>, u64)>;

    fn json<T: DeserializeOwned>(&mut self, path: &str) -> anyhow::Result<T> {
        let (file, bytes) = self.open(path)?;
        ensure!(bytes <= MAX_JSON_BYTES, "its {path:?} is larger than 4 MiB");
        let text = std::io::read_to_string(file.take(MAX_JSON_BYTES));
        let text = text.with_context(|| format!("cannot read its {path:?}"))?;
        serde_json::from_str(&text).with_context(|| format!("its {path:?} is not valid"))
    }
}

/// What an image says of the command to run in it. Any field may be null.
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
}

#[derive(Deserialize)]
struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
}

impl Platform {
    fn is_ours(&self) -> bool {
        ["linux", ""].contains(&&*self.os) && ["amd64", "386", ""].contains(&&*self.architecture)
    }

    fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }
}

#[derive(Deserialize)]
struct Config {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Settings>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: String,
    platform: Option<Platform>,
}

impl Descriptor {
    fn path(&self) -> anyhow::Result<String> {
        let parts = self.digest.split_once(':').filter(|&(algorithm, hash)| {
            ["sha256", "sha512"].contains(&algorithm)
                && hex::decode(hash).is_ok_and(|bytes| !bytes.is_empty())
        });
        let (algorithm, hash) =
            parts.with_context(|| format!("{:?} is not a digest", self.digest))?;
        Ok(format!("blobs/{algorithm}/{hash}"))
    }
}

/// An index has only the first field, and a manifest only the others.
#[derive(Deserialize)]
struct IndexOrManifest {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

/// The paths of one image's parts, as Docker's manifest has them.
#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "PascalCase")]
struct Parts {
    config: String,
    layers: Vec<String>,
}

/// The one image of an archive that is for this machine.
pub struct Manifest {
    pub settings: Settings,
    /// The path of each layer from the lowest, and the digest of its uncompressed bytes.
    pub layers: Vec<(String, String)>,
}

/// `None` if the files are no container image, and so are a root file system themselves.
pub fn read(files: &mut impl Files) -> anyhow::Result<Option<Manifest>> {
    let mut others = BTreeSet::new();
    let candidates = match files.json::<BTreeSet<Parts>>(DOCKER_MANIFEST) {
        Ok(images) => images,
        Err(_) if files.open(OCI_MARKER).is_ok() => oci_images(files, &mut others)?,
        Err(_) => return Ok(None),
    };
    let mut ours = Vec::new();
    for parts in candidates {
        let config: Config = files.json(&parts.config)?;
        if config.platform.is_ours() {
            ours.push((parts, config));
        } else {
            others.insert(config.platform.name());
        }
        ensure!(
            ours.len() <= 1,
            "it holds more than one image; save just the one to run, as `skopeo copy oci:FOLDER:TAG oci-archive:FILE` does"
        );
    }
    let Some((parts, config)) = ours.pop() else {
        ensure!(!others.is_empty(), "it holds no image");
        bail!(
            "it is built for {:?}, and ebb runs linux/amd64; get the image for that architecture",
            Vec::from_iter(others).join(" and ")
        );
    };
    let digests = config.rootfs.diff_ids.unwrap_or_default();
    ensure!(
        digests.len() == parts.layers.len(),
        "its manifest and its config disagree about its layers"
    );
    ensure!(digests.len() <= MAX_LAYERS, "it has more than {MAX_LAYERS} layers");
    Ok(Some(Manifest {
        settings: config.config.unwrap_or_default(),
        layers: parts.layers.into_iter().zip(digests).collect(),
    }))
}

/// The platforms that an index lists, and that are not ours, go to `others`.
fn oci_images(
    files: &mut impl Files,
    others: &mut BTreeSet<String>,
) -> anyhow::Result<BTreeSet<Parts>> {
    let (mut pending, mut images) = (BTreeSet::from([OCI_INDEX.to_owned()]), BTreeSet::new());
    for _ in 0..MAX_INDEXES {
        let Some(path) = pending.pop_first() else { return Ok(images) };
        let found: IndexOrManifest = files.json(&path)?;
        for descriptor in found.manifests.into_iter().flatten() {
            match descriptor.platform.as_ref().filter(|platform| !platform.is_ours()) {
                Some(platform) => others.insert(platform.name()),
                None => pending.insert(descriptor.path()?),
            };
        }
        if let Some(config) = found.config {
            let layers = found
                .layers
                .iter()
                .flatten()
                .map(Descriptor::path)
                .collect::<anyhow::Result<_>>()?;
            images.insert(Parts { config: config.path()?, layers });
        }
    }
    bail!("it has more than {MAX_INDEXES} indexes and manifests; save just the one image to run")
}
