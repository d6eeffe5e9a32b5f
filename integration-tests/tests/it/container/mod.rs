//! What those who come from `docker run` expect of a guest and of the commands around it.

mod commands;
mod docker;
mod first_example;

use std::fs;
use std::path::Path;

use ebb_integration_tests::environment::checkout;
use ebb_integration_tests::lab::{self, host};
use ebb_integration_tests::process::shell;
use serde_json::json;

use crate::image::archives::docker_archive;

/// The path of the image that [`make_small_image`] makes.
const SMALL_IMAGE: &str = "/small.tar";

/// Makes an image of BusyBox that uses each setting of an image's config. Its root folder is private,
/// as that of an image from a temporary folder is.
fn make_small_image() {
    host::change(
        "mkdir -m 700 /small; cd /small; mkdir -p bin etc data home/app usr/share
         cp /bin/busybox bin; for name in $(busybox --list | grep -vx busybox); do ln -s busybox bin/$name; done
         printf 'root:x:0:0::/root:/bin/sh\\napp:x:1234:56::/home/app:/bin/sh\\n' >etc/passwd
         printf 'root:x:0:\\napp:x:56:\\nextra:x:78:app\\n' >etc/group
         echo seeded >data/seed; chown -R 1234:56 data home/app; seq 9999 >usr/share/numbers
         tar -cf /layer.tar .",
    );
    let archive = docker_archive(&[fs::read("/layer.tar").unwrap()], |config| {
        config["config"] = json!({
            "Env": ["FROM_IMAGE=a b"],
            "User": "app",
            "WorkingDir": "/home/app",
            "StopSignal": "SIGUSR1",
            "Volumes": { "/data": {}, "/empty": {} },
        });
    });
    fs::write(SMALL_IMAGE, archive).unwrap();
}

/// Gives a lab host an archive at `path`, of packages that the set-up has unpacked, with BusyBox.
/// The archive lacks the documentation, and whatever matches one of `unused`.
fn provide_packages(lab: &mut lab::Lab, name: &str, unused: &str, path: &str) {
    let archive = tempfile::NamedTempFile::new().unwrap();
    let patterns = unused.split(' ').chain(["doc", "man", "locale", "gconv", "perl*"]);
    let excluded: String = patterns.map(|pattern| format!(" --exclude='{pattern}'")).collect();
    shell(&format!(
        "tar -cf '{}' --owner=0 --group=0 {excluded} -C '{}' . -C ../busybox ./bin/busybox",
        archive.path().display(),
        checkout().join("target/lab").join(name).display(),
    ));
    lab.root.add(Path::new(path), fs::read(archive).unwrap());
}
