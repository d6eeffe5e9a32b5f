//! Builds the built-in guest, which is embedded in the binary.
//!
//! It takes a Cargo run of its own: the guest needs other code generation flags, and must not get the
//! `std` features that the VMM turns on in the crates that they share.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() {
    let variable = |name| PathBuf::from(env::var_os(name).expect("Cargo sets this"));
    let target_dir = variable("OUT_DIR").join("guest");
    let status = Command::new(variable("CARGO"))
        .args(["build", "--locked", "--package=ebb-guest", "--features=kernel", "--profile=guest"])
        .args(["--target", TARGET, "--target-dir"])
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Crelocation-model=static")
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("Cargo can be run");
    assert!(status.success(), "the built-in guest failed to build");

    println!(
        "cargo::rustc-env=EBB_GUEST={}",
        target_dir.join(TARGET).join("guest/kernel").display()
    );
    for input in ["crates/guest", "crates/units", "guest-driver/src", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed=../../{input}");
    }
}
