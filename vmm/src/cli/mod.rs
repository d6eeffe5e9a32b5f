//! The command line: the subcommands are here, and the larger sets of flags are in submodules.
//!
//! The doc comments on clap's types are the text of `--help` and of the manual pages.

mod firecracker;
mod host;
mod job;
mod run;
mod storage;
mod usage;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand};
use ebb_api::Name;
use ebb_units::Size;

pub use self::firecracker::FirecrackerArgs;
pub use self::host::{HostArgs, ManageArgs};
pub use self::job::{CommandFlags, ImageCommand};
pub use self::run::RunArgs;
pub use self::usage::UsageError;

const ENVIRONMENT: &str = "\
Each guest's socket is in $EBB_RUNTIME_DIR, or else in /run/ebb for root and in \
$XDG_RUNTIME_DIR/ebb for other users. Images are cached in $EBB_CACHE_DIR, or else in \
~/.cache/ebb. $EBB_KERNEL is the kernel for --image. RUST_LOG filters the log, which goes to \
standard error.

The package's systemd units take their flags from /etc/default/ebb-host and /etc/ebb/NAME.conf. \
The manual is in /usr/share/doc/ebb.";

const EXIT_STATUS: &str = "\
With --image, a command, or a clone of a job, the exit status is the command's, or 125 if ebb has \
failed, 126 if the command cannot be run, and 127 if it is not found.

Otherwise it is 0 when the guest powers off or reboots, 2 for bad usage, 3 when the guest panics, \
128 + N after signal N, and 1 for any other failure.";

/// Runs virtual machines that give their free memory back to the host.
#[derive(Parser)]
#[command(name = "ebb", version, after_long_help = ENVIRONMENT)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Chart the host memory that two guests use, one with free page reporting and one without
    Demo,
    /// Run a command in a container image, or boot a guest with its console on standard input and
    /// output
    #[command(after_long_help = EXIT_STATUS)]
    Run(Box<RunArgs>),
    /// Run a command in a guest of `ebb run --image`, or in a clone of one
    Exec {
        /// The guest's name, as `ebb ls` shows it
        name: Name,
        #[command(flatten)]
        command: CommandFlags,
    },
    /// Print the end of a guest's console log, which for a detached guest includes its command's
    /// output
    Logs {
        /// The guest's name; a detached guest's log can still be read after it has ended
        name: Name,
        /// Keep printing new output until the guest ends
        #[arg(long, short)]
        follow: bool,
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
    /// List the running guests
    Ls {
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
    /// Shut a guest down with its power button and then Ctrl-Alt-Del, and force it off if that
    /// fails
    Stop {
        /// The guest's name, as `ebb ls` shows it
        name: Name,
        /// How long to wait before forcing the guest off; 0 forces it off at once
        #[arg(long, value_name = "TIME", default_value = "30s", value_parser = ebb_units::parse_time)]
        timeout: Duration,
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
