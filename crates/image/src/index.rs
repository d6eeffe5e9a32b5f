//! Listing the images of an OCI layout, of skopeo's `dir:` format, or of the output of `docker
//! save`.

use std::collections::{BTreeSet, VecDeque};

use anyhow::ensure;
use serde::Deserialize;

use crate::blob::{Blob, Files};
use crate::digest::Digest;
use crate::platform::{Architecture, Platform};

pub const DOCKER_MANIFEST: &str = "manifest.json";
/// The file that marks an OCI image layout.
pub const OCI_MARKER: &str = "oci-layout";
const OCI_INDEX: &str = "index.json";
const DIR_MARKER: &[u8] = b"Directory Transport Version";
const MAX_MANIFESTS: usize = 256;
const MAX_LAYERS: usize = 512;

/// The prefixes of the media types that images are made of. Any other type belongs to an artifact,
/// such as a signature.
const MANIFEST_TYPES: [&str; 3] = [
    "application/vnd.oci.image.manifest.",
    "application/vnd.oci.image.index.",
    "application/vnd.docker.distribution.manifest.",
];
const CONFIG_TYPES: [&str; 2] =
    ["application/vnd.oci.image.config.", "application/vnd.docker.container.image."];
const LAYER_TYPES: [&str; 2] =
    ["application/vnd.oci.image.layer.", "application/vnd.docker.image.rootfs."];

/// Whether a media type starts with one of `starts`. A missing media type is accepted.
fn is_among(media_type: &Option<String>, starts: &[&str]) -> bool {
    let stated = media_type.as_deref().unwrap_or_default();
    stated.is_empty() || starts.iter().any(|start| stated.starts_with(start))
}

/// The blobs that make up one image.
pub struct Parts {
    pub config: Blob,
    /// The layers, lowest first.
    pub layers: Vec<Blob>,
    /// The architecture that the index lists the image under, if there is an index.
    pub listed_architecture: Option<Architecture>,
    /// Whether the manifest has a `subject`, which attaches it to another manifest.
    pub is_referrer: bool,
}

/// What a walk of the manifests comes across.
pub enum Found {
    Image(Parts),
    /// An image for a platform that a guest cannot run.
    Foreign(Platform),
    /// A manifest that is listed and was not saved.
    Absent(Blob),
}

type Visit<'a, F> = &'a mut dyn FnMut(&mut F, Found) -> anyhow::Result<()>;

/// Calls `visit` for each image. Returns false if the files are in none of the formats.
pub fn walk<F: Files>(files: &mut F, visit: Visit<'_, F>) -> anyhow::Result<bool> {
    let mut docker: Vec<DockerImage> = Blob::at(DOCKER_MANIFEST).json(files).unwrap_or_default();
    ensure!(docker.len() <= MAX_MANIFESTS, too_many_manifests());
    docker.iter().try_for_each(|image| check_layer_count(image.layers.len()))?;
    if files.has(OCI_MARKER) && (docker.is_empty() || files.has(OCI_INDEX)) {
        // Docker writes a layout beside its own manifest. The layout states more, but may leave
        // images out.
        walk_manifests(files, Naming::Oci, &mut |files, mut found| {
            if let Found::Image(parts) = &mut found {
                let is_same = |image: &mut DockerImage| image.config == parts.config.path;
                let same: Vec<_> = docker.extract_if(.., is_same).collect();
                if let Some(image) = same.first() {
                    image.order_layers(parts);
                }
            }
            visit(files, found)
        })?;
    } else if docker.is_empty() {
        if !is_dir_format(files) {
            return Ok(false);
        }
        walk_manifests(files, Naming::Dir, visit)?;
    }
    docker.iter().try_for_each(|image| visit(files, Found::Image(image.parts())))?;
    Ok(true)
}

/// skopeo marks its `dir:` format with a file that names the format's version.
fn is_dir_format(files: &mut impl Files) -> bool {
    let Ok(Some((mut file, _))) = files.open("version") else { return false };
    let mut start = [0; DIR_MARKER.len()];
    file.read_exact(&mut start).is_ok() && start == DIR_MARKER
}

fn too_many_manifests() -> String {
    format!(
        "it has more than {MAX_MANIFESTS} indexes and manifests; save just the one image to run"
    )
}

fn check_layer_count(count: usize) -> anyhow::Result<()> {
    ensure!(count <= MAX_LAYERS, "it has more than {MAX_LAYERS} layers");
    Ok(())
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerImage {
    config: String,
    layers: Vec<String>,
}

impl DockerImage {
    /// Puts the layers of `parts` in this entry's order. Docker 25.0.0 lists them in the wrong
    /// order in its OCI layout, and in the right order in `manifest.json`.
    fn order_layers(&self, parts: &mut Parts) {
        let find = |path: &String| parts.layers.iter().find(|layer| layer.path == *path).cloned();
        if let Some(layers) = self.layers.iter().map(find).collect() {
            parts.layers = layers;
        }
    }

    /// This format states digests only as file names: `blobs/ALGORITHM/HEX`, or for a config
    /// `HEX.json` or `sha256:HEX`.
    fn parts(&self) -> Parts {
        let blob = |path: &String| {
            let digest = match (path.strip_prefix("blobs/"), path.strip_suffix(".json")) {
                (Some(rest), _) => rest.replacen('/', ":", 1),
                (None, Some(hash)) => format!("sha256:{hash}"),
                (None, None) => path.clone(),
            };
            Blob { digest: Digest::parse(&digest).ok(), ..Blob::at(path) }
        };
        Parts {
            config: blob(&self.config),
            layers: self.layers.iter().map(blob).collect(),
            listed_architecture: None,
            is_referrer: false,
        }
    }
}

/// How a format names the file that has a digest.
#[derive(Clone, Copy)]
enum Naming {
    Oci,
    Dir,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    media_type: Option<String>,
    artifact_type: Option<String>,
    digest: String,
    size: Option<u64>,
    platform: Option<Platform>,
}

impl Descriptor {
    /// The blob that the descriptor points to. `suffix` ends its file name in skopeo's `dir:`
    /// format.
    fn blob(&self, naming: Naming, suffix: &str) -> anyhow::Result<Blob> {
        let digest = Digest::parse(&self.digest)?;
        let path = match naming {
            Naming::Oci => format!("blobs/{}/{}", digest.algorithm(), digest.hex()),
            Naming::Dir => digest.hex() + suffix,
        };
        Ok(Blob { path, digest: Some(digest), bytes: self.size })
    }

    fn is_artifact(&self) -> bool {
        !is_among(&self.media_type, &MANIFEST_TYPES)
            || !is_among(&self.artifact_type, &CONFIG_TYPES)
            || self.platform.as_ref().is_some_and(Platform::is_unknown)
    }
}

/// An index has `manifests`, and a manifest has `config` and `layers`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct IndexOrManifest {
    schema_version: Option<u32>,
    artifact_type: Option<String>,
    subject: Option<serde::de::IgnoredAny>,
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

impl IndexOrManifest {
    /// Returns the image that a manifest describes, or `None` for an index or an artifact.
    fn parts(
        self,
        naming: Naming,
        listed_architecture: Option<Architecture>,
    ) -> anyhow::Result<Option<Parts>> {
        let layers = self.layers.unwrap_or_default();
        let Some(config) = self.config.filter(|config| {
            is_among(&self.artifact_type, &CONFIG_TYPES)
                && is_among(&config.media_type, &CONFIG_TYPES)
                && layers.iter().all(|layer| is_among(&layer.media_type, &LAYER_TYPES))
        }) else {
            return Ok(None);
        };
        check_layer_count(layers.len())?;
        ensure!(
            !layers
                .iter()
                .flat_map(|layer| &layer.media_type)
                .any(|name| name.ends_with("+encrypted")),
            "its layers are encrypted; copy it with `skopeo copy --decryption-key`"
        );
        Ok(Some(Parts {
            config: config.blob(naming, "")?,
            layers: layers.iter().map(|layer| layer.blob(naming, "")).collect::<Result<_, _>>()?,
            listed_architecture,
            is_referrer: self.subject.is_some(),
        }))
    }
}

fn walk_manifests<F: Files>(
    files: &mut F,
    naming: Naming,
    visit: Visit<'_, F>,
) -> anyhow::Result<()> {
    let top = match naming {
        Naming::Oci => OCI_INDEX,
        Naming::Dir => DOCKER_MANIFEST,
    };
    let mut pending = VecDeque::from([(Blob::at(top), None)]);
    let mut seen = BTreeSet::new();
    while let Some((blob, listed_architecture)) = pending.pop_front() {
        let mut document: IndexOrManifest = blob.json(files)?;
        ensure!(
            document.schema_version != Some(1),
            "its manifest is in Docker's schema 1; have skopeo copy it to oci-archive:FILE"
        );
        for descriptor in document.manifests.take().unwrap_or_default() {
            if descriptor.is_artifact() {
                continue;
            }
            let listed = descriptor.platform.clone().unwrap_or_default();
            if listed.runnable_architecture().is_none() {
                visit(files, Found::Foreign(listed))?;
                continue;
            }
            let blob = descriptor.blob(naming, ".manifest.json")?;
            if seen.insert((blob.digest.clone(), blob.bytes, listed.runnable_architecture())) {
                ensure!(seen.len() <= MAX_MANIFESTS, too_many_manifests());
                if files.has(&blob.path) {
                    pending.push_back((blob, listed.runnable_architecture()));
                } else {
                    visit(files, Found::Absent(blob))?;
                }
            }
        }
        if let Some(parts) = document.parts(naming, listed_architecture)? {
            visit(files, Found::Image(parts))?;
        }
    }
    Ok(())
}
