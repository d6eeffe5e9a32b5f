//! The command line: the subcommands are here, and the larger sets of flags are in submodules.
//!
//! The doc comments on clap's types are the text of `--help` and of the manual pages.

mod docker_order;
mod env_file;
mod firecracker;
mod host;
mod job;
mod network;
mod run;
mod shim;
mod storage;
mod usage;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{CommandFactory, Parser, Subcommand};
use ebb_api::Name;
use ebb_units::Size;

pub use self::firecracker::FirecrackerArgs;
pub use self::host::{HostArgs, ManageArgs};
pub use self::job::{CommandFlags, ExecArgs, ImageCommand};
pub use self::run::{MAKE_TEMPLATE, RunArgs};
pub use self::usage::UsageError;

const ENVIRONMENT: &str = "\
Each guest's socket is in $EBB_RUNTIME_DIR, or else in /run/ebb for root and in \
$XDG_RUNTIME_DIR/ebb for other users. Images are cached in $EBB_CACHE_DIR, or else in \
~/.cache/ebb, up to the size in $EBB_CACHE_LIMIT. \
$EBB_KERNEL is the kernel for --image. RUST_LOG filters the log, which goes to \
standard error.

The package's systemd units take their flags from /etc/default/ebb-host and /etc/ebb/NAME.conf. \
The manual is in /usr/share/doc/ebb.";

const EXIT_STATUS: &str = "\
With --image, a command, or a clone of a job, the exit status is the command's, or 125 if ebb has \
failed, 126 if the command cannot be run, and 127 if it is not found. It is 124 after --timeout.

Otherwise it is 0 when the guest powers off or reboots, 2 for bad usage, 3 when the guest panics, \
128 + N after signal N, and 1 for any other failure.";

/// Runs virtual machines that give their free memory back to the host.
#[derive(Parser)]
#[command(name = "ebb", version, after_long_help = ENVIRONMENT)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

/// The process's arguments. If the program has Firecracker's name or the shim's, that is replaced
/// with `ebb` and the subcommand for it.
pub fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let name = arguments.first().and_then(|path| Path::new(path).file_name()).unwrap_or_default();
    if name.to_string_lossy().contains("firecracker") {
        arguments.splice(..1, ["ebb".into(), "firecracker".into()]);
    } else if name == ebb_shim::PROGRAM_NAME {
        return shim::as_subcommand(&arguments[1..]);
    }
    arguments
}

/// Returns the arguments in the form that [`Cli`] parses, if they are in Docker's order.
pub fn accept_docker_order(arguments: Vec<OsString>) -> Vec<OsString> {
    docker_order::rewrite(Cli::command(), arguments)
}

#[derive(Subcommand)]
pub enum Command {
    /// Chart the host memory that two guests use, one with free page reporting and one without
    Demo,
    /// Run a command in a container image, or boot a guest with its console on standard input and
    /// output
    #[command(after_long_help = EXIT_STATUS, override_usage = "ebb run [OPTIONS] [-- <COMMAND>...]\n       ebb run [OPTIONS] <IMAGE> [COMMAND]...")]
    Run(Box<RunArgs>),
    #[command(name = MAKE_TEMPLATE, hide = true)]
    MakeTemplate,
    #[command(name = shim::POD_VMM, hide = true)]
    PodVmm {
        /// The guest's name, which is here for those who read a list of processes
        name: Name,
    },
    /// Run a command in a guest of `ebb run --image`, or in a clone of one
    Exec(ExecArgs),
    /// Copy a file or a folder into or out of a guest of `ebb run --image`, as `cp -r` does
    Cp {
        /// NAME:PATH in a guest, or a PATH of the host; one that has a colon starts with / or .
        source: OsString,
        /// Like SOURCE, on the other side
        destination: OsString,
    },
    /// Print a guest's log, which for a detached guest has its command's output and errors
    Logs {
        /// The guest's name; a detached guest's log can still be read after it has ended
        name: Name,
        /// Keep printing new output until the guest ends
        #[arg(long, short)]
        follow: bool,
        /// Start with the last N lines
        #[arg(long, short = 'n', value_name = "N")]
        tail: Option<usize>,
    },
    /// Wait for guests to end, print the exit status of each, and exit with the first that is not 0
    Wait {
        /// The guests' names, as `ebb ls --all` shows them
        #[arg(required = true, value_name = "NAME")]
        names: Vec<Name>,
    },
    /// Manage the cache of converted container images
    #[command(subcommand)]
    Image(ImageCommand),
    /// Stand in for Firecracker, with its flags and its API; ebb also does this when its program
    /// name contains "firecracker"
    Firecracker(Box<FirecrackerArgs>),
    /// Run the service that keeps this host's guests within a memory budget, with headroom for
    /// their next jobs
    Host(HostArgs),
    /// Make this host a Kubernetes node for pods that are guests: install ebb as a shim, and add
    /// that to containerd's runtimes
    InstallShim(shim::InstallShimArgs),
    #[command(name = shim::SHIM, hide = true)]
    Shim(shim::ShimArgs),
    #[command(name = shim::SHIM_INFO, hide = true)]
    ShimInfo,
    /// List the running guests
    Ls {
        /// Also list the guests that have ended, and why
        #[arg(long, short)]
        all: bool,
        /// Print only the names
        #[arg(long, short, conflicts_with = "json")]
        quiet: bool,
        /// Print JSON, with amounts in bytes
        #[arg(long)]
        json: bool,
    },
    /// Watch the guests' memory, and what `ebb host` does about it
    Top,
    /// Check that this host and its managed guests have what ebb needs, and say how to fix what is
    /// missing
    Doctor {
        #[command(flatten)]
        managed: ManageArgs,
        /// The kernel or Debian package to check for --image [default: $EBB_KERNEL, or the host's]
        #[arg(long, value_name = "FILE")]
        kernel: Option<PathBuf>,
    },
    /// Set how much of a guest's memory its balloon holds
    Balloon {
        /// The guest's name, as `ebb ls` shows it
        name: Name,
        /// The balloon's target size, such as 512M; 0 gives the guest all its memory back
        size: Size,
    },
    /// Give a guest's page cache and free memory back to the host, without shrinking the guest
    Trim {
        /// The guest's name, as `ebb ls` shows it
        name: Name,
        /// Trim with the balloon, even if the guest runs ebb's init
        #[arg(long)]
        balloon: bool,
    },
    /// Trim a guest whose job is done, and move the rest of its memory to swap; it keeps running
    Park {
        /// The guest's name, as `ebb ls` shows it
        name: Name,
    },
    /// Swap a guest's memory back in before its next job, and have `ebb host` count it as busy for
    /// a while
    Wake {
        /// The guest's name, as `ebb ls` shows it
        name: Name,
    },
    /// Pause a guest, save the memory that it uses, its devices and its writable disks, and resume
    /// it
    Snapshot {
        /// The guest's name, as `ebb ls` shows it
        name: Name,
        /// The folder to save to; a snapshot that is already there is replaced
        folder: PathBuf,
        /// Trim the guest first, which leaves out its page cache and the free memory that it has
        /// not reported
        #[arg(long)]
        trim: bool,
    },
    /// Show what `ebb host` has decided about a guest, with the figures that led to it
    Why {
        /// The guest's name, as `ebb ls` shows it
        name: Name,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Resume a paused guest
    Resume {
        /// The guest's name, as `ebb ls` shows it
        name: Name,
    },
    /// Shut guests down, and force off any that does not end. A job gets its stop signal, and any
    /// other guest its power button and then Ctrl-Alt-Del
    Stop {
        /// The guests' names, as `ebb ls` shows them
        #[arg(required = true, value_name = "NAME")]
        names: Vec<Name>,
        /// How long a job gets before it is killed, or another guest before it is forced off; 0
        /// forces either off at once [default: 10s for a job, and otherwise 30s]
        #[arg(long, short, value_name = "TIME", value_parser = ebb_units::parse_time)]
        timeout: Option<Duration>,
    },
    /// Write the built-in guest's ELF image to standard output, to run it under another VMM
    GuestImage,
    /// Write a shell's completions to standard output
    Completions {
        /// The shell to write completions for
        shell: clap_complete::Shell,
    },
    /// Write the manual pages to a folder
    #[command(hide = true)]
    ManPages {
        /// The folder to write them to
        folder: PathBuf,
    },
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_and_a_command_may_come_in_dockers_order() {
        for (given, meant) in [
            (
                "run -it --name debian debian ls -m --",
                "run -it --name debian --image debian -- ls -m --",
            ),
            ("run debian", "run --image debian"),
            ("run debian -- make", "run --image debian -- make"),
            ("run --image=debian make -j2", "run --image=debian -- make -j2"),
            ("run --restore saved make", "run --restore saved -- make"),
            ("exec -u root box ls -t", "exec -u root box -- ls -t"),
            ("exec box -u root -- ls", "exec box -u root -- ls"),
            ("run --mistake debian make", "run --mistake debian make"),
            ("stop a b", "stop a b"),
        ] {
            let words = |text: &str| format!("ebb {text}").split(' ').map(OsString::from).collect();
            assert_eq!(accept_docker_order(words(given)), words(meant));
        }
    }
}
