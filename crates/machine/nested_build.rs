//! Builds a freestanding program of the workspace, for a crate that embeds it.
//!
//! That takes a Cargo run of its own: the program needs other code generation flags, and must not
//! get the `std` features that the VMM turns on in the crates that they share.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "x86_64-unknown-linux-gnu";

/// Builds the `binary` of `package` with `feature` turned on, and sets `EBB_EMBEDDED` to its path.
/// `inputs` are its source folders, relative to the workspace, in which a change causes a rebuild.
pub fn build(package: &str, feature: &str, binary: &str, inputs: &[&str]) {
    let variable = |name| PathBuf::from(env::var_os(name).expect("Cargo sets this"));
    let out_dir = variable("OUT_DIR");
    // `OUT_DIR` is TARGET/PROFILE/build/CRATE/out. The program is the same for every profile, so
    // all of them share one build in TARGET/embedded.
    let target_dir = out_dir.ancestors().nth(4).expect("a folder of Cargo's").join("embedded");
    let status = Command::new(variable("CARGO"))
        .args(["build", "--locked", "--package", package, "--features", feature, "--profile=guest"])
        .args(["--target", TARGET, "--target-dir"])
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Crelocation-model=static")
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("Cargo can be run");
    assert!(status.success(), "{package} failed to build");

    let embedded = out_dir.join(binary);
    fs::copy(target_dir.join(TARGET).join("guest").join(binary), &embedded)
        .expect("the program can be copied");
    println!("cargo::rustc-env=EBB_EMBEDDED={}", embedded.display());
    for input in inputs.iter().chain(&["Cargo.toml", "Cargo.lock"]) {
        println!("cargo::rerun-if-changed=../../{input}");
    }
}
