//! The arguments of the containerd shim, and of its installation.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use ebb_shim::{Action, Installation, Invocation};

/// The hidden subcommand that stands for the shim's program name.
pub const SHIM: &str = "containerd-shim";
/// The one that stands for that name with `-info`.
pub const SHIM_INFO: &str = "containerd-shim-info";
/// The hidden subcommand with which the shim starts a VMM.
pub const POD_VMM: &str = "pod-vmm";

/// Returns ebb's whole command line for the arguments that containerd has given the shim.
pub fn as_subcommand(arguments: &[OsString]) -> Vec<OsString> {
    if arguments == ["-info"] {
        return vec!["ebb".into(), SHIM_INFO.into()];
    }
    let flags = arguments.iter().cloned().map(with_two_dashes);
    ["ebb".into(), SHIM.into()].into_iter().chain(flags).collect()
}

/// containerd's shims are usually written in Go, and so it gives them long flags with one dash.
fn with_two_dashes(word: OsString) -> OsString {
    match word.as_encoded_bytes() {
        [b'-', b'a'..=b'z', _, ..] => [OsString::from("-"), word].into_iter().collect(),
        _ => word,
    }
}

#[derive(Args)]
pub struct ShimArgs {
    #[arg(long)]
    namespace: String,
    #[arg(long)]
    id: String,
    #[arg(long)]
    address: String,
    #[arg(long, default_value = ".")]
    bundle: PathBuf,
    /// Events go over ttrpc instead
    #[arg(long)]
    publish_binary: Option<OsString>,
    /// RUST_LOG in containerd's environment filters the log instead
    #[arg(long)]
    debug: bool,
    action: Option<ShimAction>,
}

#[derive(Clone, ValueEnum)]
enum ShimAction {
    Start,
    Delete,
}

impl From<ShimArgs> for Invocation {
    fn from(ShimArgs { namespace, id, address, bundle, action, .. }: ShimArgs) -> Self {
        let action = match action {
            Some(ShimAction::Start) => Action::Start,
            Some(ShimAction::Delete) => Action::Delete,
            None => Action::Serve,
        };
        Self { action, namespace, id, address, bundle, vmm_arguments: vec![POD_VMM.into()] }
    }
}

#[derive(Args)]
pub struct InstallShimArgs {
    /// A kernel's Debian package for the guests of pods [default: the node's own kernel]
    #[arg(long, value_name = "PACKAGE.deb")]
    kernel: Option<PathBuf>,
    /// containerd's configuration file
    #[arg(long, value_name = "FILE", default_value = "/etc/containerd/config.toml")]
    config: PathBuf,
    /// containerd's systemd unit, which is restarted if that file has had to change
    #[arg(long, value_name = "UNIT", default_value = "containerd")]
    unit: String,
}

impl From<InstallShimArgs> for Installation {
    fn from(InstallShimArgs { kernel, config, unit }: InstallShimArgs) -> Self {
        Self { kernel, config, unit }
    }
}
