//! Fuzz targets for the code that parses untrusted input. Each target takes any bytes, and panics
//! if it finds a bug.
//!
//! `cargo test` runs each target on reproducible random input, and `fuzz/run` runs it under
//! libFuzzer.

mod archive;
mod balloon;
mod devices;
mod driver;
mod files;
mod frames;
mod fuse;
mod mmds;
#[cfg(test)]
mod requests;
#[cfg(test)]
mod seeded;
mod setup;
mod vsock;

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use arbitrary::{Arbitrary, Unstructured};
use rustix::fs::{MemfdFlags, memfd_create};

pub use crate::archive::archive;
pub use crate::balloon::balloon;
pub use crate::devices::devices;
pub use crate::files::{cgroup, json, kernel, snapshot};
pub use crate::frames::frames;
pub use crate::fuse::fuse;
pub use crate::mmds::mmds;
pub use crate::setup::setup;
pub use crate::vsock::vsock;

/// Creates a memfd with these contents, and a path that is valid while the file is open.
fn file_of(contents: &[u8]) -> (File, PathBuf) {
    let mut file = File::from(memfd_create("input", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(contents).unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd()).into();
    (file, path)
}

/// Decodes the input as one setup value followed by steps, until the input runs out.
fn script<'a, Setup: Arbitrary<'a>, Step: Arbitrary<'a>>(
    input: &'a [u8],
) -> Option<(Setup, Vec<Step>)> {
    const MAX_STEPS: usize = 200;
    let mut input = Unstructured::new(input);
    let setup = input.arbitrary().ok()?;
    let steps = std::iter::from_fn(|| (!input.is_empty()).then(|| input.arbitrary().ok())?);
    Some((setup, steps.take(MAX_STEPS).collect()))
}
