//! Choosing an image from an index, and checking the digests and sizes that lead to its files.

use serde_json::{Value, json};

use super::add;
use super::archives::Item::File;
use super::archives::{docker_archive, saved, tar};
use super::bad_input::assert_archive_refused;
use super::layouts::{CONFIG, Layout, MANIFEST, digest_in, name_in, path_of};

#[track_caller]
fn chosen(archive: &[u8]) -> String {
    name_in(&add(saved(archive).path()))
}

/// The entry of `docker save`'s own manifest for an image.
fn docker_entry(layout: &Layout, image: &Value) -> Value {
    let manifest = layout.read(image);
    let [config, layer] = [&manifest["config"], &manifest["layers"][0]].map(digest_in).map(path_of);
    json!({ "Config": config, "Layers": [layer] })
}

#[test]
fn plain_amd64_is_chosen_over_its_variants_and_386_in_any_order() {
    for (platforms, expected) in [
        (&["386", "amd64", "arm64"][..], "amd64"),
        (&["amd64", "386"], "amd64"),
        (&["amd64/v2", "amd64/v3", "amd64"], "amd64"),
        (&["amd64/v3", "386", "amd64/v2"], "amd64/v2"),
        (&["arm64", "386"], "386"),
    ] {
        let mut layout = Layout::default();
        let images: Vec<_> = platforms.iter().map(|name| layout.image(name, name)).collect();
        let index = layout.index(&images);
        assert_eq!(chosen(&layout.archive(&[index], &[])), expected, "{platforms:?}");
    }
}

#[test]
fn two_images_for_one_platform_are_refused() {
    let mut layout = Layout::default();
    let images = ["one", "two"].map(|name| layout.image("amd64", name));
    assert_archive_refused(&layout.archive(&images, &[]), "more than one image");
}

#[test]
fn the_platforms_that_docker_did_not_save_are_skipped() {
    // Docker fetches an image's manifest, config and layers in that order, and may have saved any
    // prefix of them for the other platforms.
    for parts_saved in 0..3 {
        let mut layout = Layout::default();
        let images = ["386", "amd64/v2", "arm64", "amd64"].map(|name| layout.image(name, name));
        let entries = json!(images.each_ref().map(|image| docker_entry(&layout, image)));
        for image in &images[..3] {
            let manifest = layout.read(image);
            for absent in &[image, &manifest["config"], &manifest["layers"][0]][parts_saved..] {
                layout.blobs.remove(digest_in(absent));
            }
        }
        let index = [layout.index(&images)];
        for more in [&[][..], &[("manifest.json", &entries)]] {
            assert_eq!(chosen(&layout.archive(&index, more)), "amd64", "{parts_saved}");
        }
        layout.blobs.remove(digest_in(&images[3]));
        assert_archive_refused(&layout.archive(&index, &[]), "it lacks \"blobs/sha256/");
    }
}

#[test]
fn dockers_own_manifest_corrects_a_missing_or_misordered_layout() {
    let mut layout = Layout::default();
    let [lower, upper] =
        ["lower", "upper"].map(|name| layout.blob("", &tar(&[("name", File(name.as_bytes()))])));
    let config = layout
        .json(CONFIG, &json!({ "rootfs": { "diff_ids": [lower["digest"], upper["digest"]] } }));
    let reversed = layout.json(MANIFEST, &json!({ "config": config, "layers": [upper, lower] }));
    let [config, lower, upper] = [&config, &lower, &upper].map(digest_in).map(path_of);
    let entries = json!([{ "Config": config, "Layers": [lower, upper] }]);
    for listed in [&[][..], &[reversed]] {
        assert_eq!(chosen(&layout.archive(listed, &[("manifest.json", &entries)])), "upper");
    }
}

#[test]
fn referrers_attestations_and_signatures_are_not_taken_for_images() {
    let mut layout = Layout::default();
    let image = layout.image("amd64", "the image");
    let empty = layout.blob("application/vnd.oci.empty.v1+json", b"{}");
    let statement = layout.blob("application/vnd.in-toto+json", b"{\"a\":1}");
    let bill = json!({ "artifactType": "application/spdx+json", "config": empty, "layers": [empty], "subject": image });
    let referrer = layout.json(MANIFEST, &bill);
    let config = layout.json(
        CONFIG,
        &json!({ "os": "", "architecture": "", "rootfs": { "diff_ids": [statement["digest"]] } }),
    );
    let signature = layout.manifest(config, statement);
    let mut attestation = signature.clone();
    attestation["platform"] = json!({ "os": "unknown", "architecture": "unknown" });
    let other = layout.blob("text/plain", b"not JSON");
    let index = layout.index(&[attestation, image]);
    let artifacts = [referrer, signature, other];
    assert_eq!(chosen(&layout.archive(&[&artifacts[..], &[index]].concat(), &[])), "the image");
    assert_archive_refused(&layout.archive(&artifacts, &[]), "it holds no image");
}

/// An image in an index, and the descriptors of its index, manifest, config and layer.
fn indexed_image(uses_sha512: bool) -> (Layout, [Value; 4]) {
    let mut layout = Layout { uses_sha512, ..Layout::default() };
    let image = layout.image("amd64", "whole");
    let manifest = layout.read(&image);
    let index = layout.index(std::slice::from_ref(&image));
    (layout, [index, image, manifest["config"].clone(), manifest["layers"][0].clone()])
}

/// Changes a blob so that it keeps its size and stays valid. This alters the time in a gzip header,
/// or a letter of the JSON that ebb ignores.
fn alter(blob: &mut [u8]) {
    let letter = [&b"schemaVersion"[..], b"layers"]
        .iter()
        .find_map(|word| blob.windows(word.len()).position(|window| window == *word));
    blob[letter.unwrap_or(4)] ^= 0x20;
}

#[test]
fn every_blob_is_checked_against_its_digest() {
    for uses_sha512 in [false, true] {
        let (layout, parts) = indexed_image(uses_sha512);
        assert_eq!(chosen(&layout.archive(&parts[..1], &[])), "whole");
        for part in &parts {
            let mut altered = layout.clone();
            alter(altered.blobs.get_mut(digest_in(part)).unwrap());
            let cause =
                format!("does not have the digest that the image states, {}", digest_in(part));
            assert_archive_refused(&altered.archive(&parts[..1], &[]), &cause);
        }
    }
}

#[test]
fn every_blob_is_checked_against_its_size() {
    let (mut layout, [index, image, config, layer]) = indexed_image(false);
    let longer = |descriptor: &Value| {
        let mut descriptor = descriptor.clone();
        descriptor["size"] = (descriptor["size"].as_u64().unwrap() + 1).into();
        descriptor
    };
    for top in [
        longer(&index),
        layout.index(&[longer(&image)]),
        layout.manifest(longer(&config), layer.clone()),
        layout.manifest(config, longer(&layer)),
    ] {
        assert_archive_refused(&layout.archive(&[top], &[]), "states a size of");
    }
}

#[test]
fn a_diff_id_is_checked_whatever_its_algorithm() {
    let layers = [tar(&[("name", File(b""))])];
    for (diff_id, cause) in [
        (format!("sha512:{}", "0".repeat(128)), "does not have the digest"),
        (format!("sha256:{}", "0".repeat(64)), "does not have the digest"),
        (format!("md5:{}", "0".repeat(32)), "not a digest"),
    ] {
        let archive =
            docker_archive(&layers, |config| config["rootfs"]["diff_ids"][0] = diff_id.into());
        assert_archive_refused(&archive, cause);
    }
}

#[test]
fn the_config_of_docker_save_is_checked_against_its_name() {
    let (layout, [_, _, config, layer]) = indexed_image(false);
    let name = format!("{}.json", digest_in(&config).trim_start_matches("sha256:"));
    let manifest = json!([{ "Config": name, "Layers": ["layer"] }]).to_string();
    let archive = |config: &[u8]| {
        let layer = &layout.blobs[digest_in(&layer)];
        tar(&[
            ("manifest.json", File(manifest.as_bytes())),
            (&name, File(config)),
            ("layer", File(layer)),
        ])
    };
    let mut text = layout.blobs[digest_in(&config)].clone();
    assert_eq!(chosen(&archive(&text)), "whole");
    alter(&mut text);
    assert_archive_refused(&archive(&text), "does not have the digest");
}
