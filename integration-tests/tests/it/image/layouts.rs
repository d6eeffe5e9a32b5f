//! Building OCI images blob by blob, including ones that the installed tools cannot write.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use sha2::{Digest, Sha256, Sha512};

use super::archives::Item::File;
use super::archives::tar;
use super::unpack;

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
pub const LAYER: &str = "application/vnd.oci.image.layer.v1.tar+gzip";

/// An OCI image layout in memory. The methods that add a blob return its descriptor.
#[derive(Clone, Default)]
pub struct Layout {
    /// The contents of each blob, by its digest.
    pub blobs: BTreeMap<String, Vec<u8>>,
    pub uses_sha512: bool,
}

pub fn digest_in(descriptor: &Value) -> &str {
    descriptor["digest"].as_str().unwrap()
}

/// Reads the name that [`Layout::image`] stored in an image, from its converted file.
#[track_caller]
pub fn name_in(image: &Path) -> String {
    std::fs::read_to_string(unpack(image).path().join("root/name")).unwrap()
}

/// Compresses `data`, which must fit in a pipe's buffer.
fn gzip(data: &[u8]) -> Vec<u8> {
    let mut gzip =
        Command::new("gzip").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    gzip.stdin.take().unwrap().write_all(data).unwrap();
    gzip.wait_with_output().unwrap().stdout
}

impl Layout {
    pub fn digest(&self, bytes: &[u8]) -> String {
        match self.uses_sha512 {
            true => format!("sha512:{}", hex::encode(Sha512::digest(bytes))),
            false => format!("sha256:{}", hex::encode(Sha256::digest(bytes))),
        }
    }

    pub fn blob(&mut self, media_type: &str, bytes: &[u8]) -> Value {
        let digest = self.digest(bytes);
        self.blobs.insert(digest.clone(), bytes.into());
        json!({ "mediaType": media_type, "digest": digest, "size": bytes.len() })
    }

    pub fn json(&mut self, media_type: &str, document: &Value) -> Value {
        self.blob(media_type, document.to_string().as_bytes())
    }

    /// The document that a descriptor points to.
    pub fn read(&self, descriptor: &Value) -> Value {
        serde_json::from_slice(&self.blobs[digest_in(descriptor)]).unwrap()
    }

    pub fn manifest(&mut self, config: Value, layer: Value) -> Value {
        let manifest = json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [layer] });
        self.json(MANIFEST, &manifest)
    }

    /// An image for `ARCHITECTURE[/VARIANT]`, whose one file holds `name`. As is usual, its config
    /// has no variant.
    pub fn image(&mut self, platform: &str, name: &str) -> Value {
        let (architecture, variant) = platform.split_once('/').unwrap_or((platform, ""));
        let files = tar(&[("name", File(name.as_bytes()))]);
        let rootfs = json!({ "type": "layers", "diff_ids": [self.digest(&files)] });
        let config = self.json(
            CONFIG,
            &json!({ "os": "linux", "architecture": architecture, "rootfs": rootfs }),
        );
        let layer = self.blob(LAYER, &gzip(&files));
        let mut descriptor = self.manifest(config, layer);
        descriptor["platform"] =
            json!({ "os": "linux", "architecture": architecture, "variant": variant });
        descriptor
    }

    pub fn index(&mut self, manifests: &[Value]) -> Value {
        self.json(INDEX, &json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": manifests }))
    }

    /// An OCI archive whose `index.json` lists `manifests`, and which has `more` files beside that.
    pub fn archive(&self, manifests: &[Value], more: &[(&str, &Value)]) -> Vec<u8> {
        let index = json!({ "schemaVersion": 2, "manifests": manifests });
        let marker = json!({ "imageLayoutVersion": "1.0.0" });
        let documents = [&[("index.json", &index), ("oci-layout", &marker)], more].concat();
        let documents =
            documents.iter().map(|(path, text)| (path.to_string(), text.to_string().into()));
        let blobs = self.blobs.iter().map(|(digest, bytes)| (path_of(digest), bytes.clone()));
        let mut archive = tar::Builder::new(Vec::new());
        for (path, bytes) in blobs.chain(documents) {
            let mut header =
                super::archives::header("", tar::EntryType::Regular, bytes.len() as u64, "");
            archive.append_data(&mut header, path, &bytes[..]).unwrap();
        }
        archive.into_inner().unwrap()
    }
}

pub fn path_of(digest: &str) -> String {
    format!("blobs/{}", digest.replace(':', "/"))
}
