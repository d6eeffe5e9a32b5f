//! Container images: their conversion, the cache, and the guests that run them.

pub mod archives;
mod bad_input;
mod cache;
mod conversion;
mod detach;
mod endings;
mod headers;
mod indexes;
mod jobs;
mod kernel;
mod layouts;
mod listing;
mod pull;
pub mod registry;
mod templates;
mod tools;
mod upgrade;

use std::path::{Path, PathBuf};
use std::process::Command;

use ebb_integration_tests::lab::program;
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::{cache_dir, ebb};

use crate::user::{NO_MITIGATIONS, outcome};

/// Converts an image, and returns the path of the result.
#[track_caller]
fn add(source: &Path) -> PathBuf {
    Running::start(ebb("image add").arg(source)).succeed().trim_end().into()
}

/// Checks an image with erofs-utils, which also unpacks it.
#[track_caller]
fn unpack(image: &Path) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let target = format!("--extract={}/root", folder.path().display());
    output_of(Command::new(program("fsck.erofs")).args([&target, "--preserve-perms"]).arg(image));
    folder
}

/// The extensions of the files in the cache, sorted.
fn cache_files() -> Vec<String> {
    let paths =
        std::fs::read_dir(cache_dir()).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut kinds: Vec<_> =
        paths.map(|path| path.extension().unwrap().to_str().unwrap().to_owned()).collect();
    kinds.sort();
    kinds
}
