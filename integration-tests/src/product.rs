//! The `ebb` binary, as users build it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::environment::{checkout, is_in_lab};
use crate::process::{Running, output_of};

/// The variable that makes every guest of `--image` boot. Lab hosts inherit it.
pub const COLD: &str = "EBB_COLD";

/// Whether the tests have been started with [`COLD`].
pub fn boots_cold() -> bool {
    std::env::var_os(COLD).is_some_and(|value| value == "1")
}

/// Makes a command run in the checkout, without the variables that Cargo sets for a test. Those
/// would make a nested Cargo rebuild the crates that read them.
pub fn outside_cargo(command: &mut Command) -> &mut Command {
    let variables = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in variables
        .filter(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        command.env_remove(name);
    }
    command.current_dir(checkout())
}

/// The output of `cargo metadata` for the workspace.
pub fn cargo_metadata() -> serde_json::Value {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([
        "metadata",
        "--locked",
        "--format-version=1",
        "--filter-platform=x86_64-unknown-linux-gnu",
    ]);
    serde_json::from_str(&output_of(outside_cargo(&mut cargo))).unwrap()
}

/// `$EBB_TEST_BINARY`, or the release binary, brought up to date on first use.
pub fn binary() -> &'static Path {
    static BINARY: LazyLock<PathBuf> = LazyLock::new(|| {
        if is_in_lab() {
            return "/bin/ebb".into();
        }
        if let Some(path) = std::env::var_os("EBB_TEST_BINARY") {
            return path.into();
        }
        let mut cargo = Command::new(env!("CARGO"));
        let messages = output_of(outside_cargo(&mut cargo).args([
            "build",
            "--locked",
            "--release",
            "--message-format=json",
        ]));
        let path = messages
            .lines()
            .filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
        path.filter_map(|message| message["executable"].as_str().map(PathBuf::from))
            .next_back()
            .expect("Cargo names the binary")
    });
    &BINARY
}

/// `$EBB_TEST_STATIC_BINARY`, or the static binary that goes into the package, brought up to date.
pub fn static_binary() -> PathBuf {
    std::env::var_os("EBB_TEST_STATIC_BINARY").map(PathBuf::from).unwrap_or_else(|| {
        let mut script = Command::new(checkout().join("packaging/build-static"));
        output_of(outside_cargo(&mut script)).trim_end().into()
    })
}

/// The binary of an earlier release, which `integration-tests/setup` has built from that commit.
pub fn released_binary(commit: &str) -> PathBuf {
    checkout().join("target/lab/releases").join(commit)
}

/// A runtime folder of the calling thread's own, so that a test sees only its own guests.
pub fn runtime_dir() -> PathBuf {
    thread_local! {
        static FOLDER: tempfile::TempDir = tempfile::tempdir().unwrap();
    }
    FOLDER.with(|folder| folder.path().to_owned())
}

/// `$EBB_TEST_CACHE_DIR`, or an image cache of the calling thread's own. In the lab host it is on
/// the root disk, since `/tmp` is in RAM.
pub fn cache_dir() -> PathBuf {
    if let Some(path) = std::env::var_os("EBB_TEST_CACHE_DIR") {
        return path.into();
    }
    if is_in_lab() { "/cache".into() } else { runtime_dir().join("cache") }
}

/// Returns a command that runs `ebb` with these space-separated arguments, and with this thread's
/// runtime folder and image cache.
pub fn ebb(arguments: &str) -> Command {
    ebb_from(binary(), arguments)
}

/// Like [`ebb`], with another binary.
pub fn ebb_from(binary: &Path, arguments: &str) -> Command {
    let mut command = Command::new(binary);
    command
        .args(arguments.split_whitespace())
        .env_remove("RUST_LOG")
        .env_remove("EBB_KERNEL")
        .env("EBB_RUNTIME_DIR", runtime_dir())
        .env("EBB_CACHE_DIR", cache_dir());
    command
}

/// Starts `ebb run` with these space-separated arguments.
pub fn run(arguments: &str) -> Running {
    Running::start(ebb("run").args(arguments.split_whitespace()))
}

/// The built-in guest's image, in a file.
pub fn guest_image() -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    output_of(ebb("guest-image").stdout(file.reopen().unwrap()));
    file
}
