//! Using a cache whose entries were stored by version 1 of the conversion.

use std::fs;
use std::path::PathBuf;

use ebb_integration_tests::process::output_of;
use ebb_integration_tests::product::{cache_dir, ebb};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::archives::Item::File;
use super::archives::{saved, tar};
use super::layouts::name_in;
use super::pull::{Registry, pull};
use super::{add, cache_files};

/// A key or a stamp of version 1, which is the hash of the version number and then the source.
fn old_hash(source: &[u8]) -> String {
    hex::encode(Sha256::digest([b"1", source].concat()))
}

/// Writes an entry in the format of version 1, with an image whose name is `old`. Returns the
/// image's path.
fn add_old_entry(key: &str, source: &str) -> PathBuf {
    let elsewhere = tempfile::tempdir().unwrap();
    let archive = saved(&tar(&[("name", File(b"old"))]));
    let image =
        output_of(ebb("image add").arg(archive.path()).env("EBB_CACHE_DIR", elsewhere.path()));
    let path = cache_dir().join(format!("{key}.erofs"));
    fs::create_dir_all(cache_dir()).unwrap();
    fs::copy(image.trim_end(), &path).unwrap();
    let settings =
        json!({ "Env": null, "User": null, "WorkingDir": null, "Entrypoint": null, "Cmd": null });
    let record = json!({ "source": source, "settings": settings });
    fs::write(path.with_extension("json"), record.to_string()).unwrap();
    path
}

#[test]
fn a_local_source_is_converted_again_and_its_old_entry_is_listed_and_pruned() {
    let archive = tar(&[("name", File(b"new"))]);
    let old = add_old_entry(&old_hash(&archive), "earlier.tar");
    assert_eq!(name_in(&add(saved(&archive).path())), "new");
    assert!(old.exists() && output_of(&mut ebb("image ls")).contains("earlier.tar"));
    assert!(output_of(&mut ebb("image prune")).contains("earlier.tar"));
    assert_eq!(cache_files(), [""; 0]);
}

#[test]
fn a_pulled_image_is_used_offline_until_pull_always_converts_it_again() {
    for end in [":1", ""] {
        let registry = Registry::start();
        let reference = registry.reference(end);
        let key = old_hash(format!(" registry {}", registry.digest()).as_bytes());
        let old = add_old_entry(&key, &reference);
        let stamp = old_hash(format!(" registry {reference}").as_bytes());
        std::os::unix::fs::symlink(key, cache_dir().join(format!("{stamp}.stamp"))).unwrap();

        assert_eq!(pull("", &reference), old);
        assert_eq!(pull("", &registry.reference(&format!("@{}", registry.digest()))), old);
        assert_eq!(registry.connections(), 0);

        let new = pull("--pull always", &reference);
        assert_eq!(name_in(&new), "first");
        assert_eq!(pull("", &reference), new);
        output_of(&mut ebb("image prune"));
        assert_eq!(cache_files(), [""; 0]);
    }
}
