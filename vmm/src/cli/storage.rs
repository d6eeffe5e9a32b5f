//! `--disk` and `--pmem`, whose order on the command line chooses the root.

use std::path::PathBuf;

use clap::{ArgMatches, Args, Command, Error, FromArgMatches};
use ebb_machine::{Disk, PmemImage, Root};

#[derive(Args)]
struct Flags {
    /// Add a raw disk image, as /dev/vda, then /dev/vdb and so on. The first --disk or --pmem is
    /// the root, unless the kernel's command line names one
    #[arg(long, value_name = "PATH[,ro][,direct][,nodiscard]")]
    disk: Vec<Disk>,

    /// Add a read-only image that the guest maps instead of caching, as /dev/pmem0, then /dev/pmem1
    /// and so on. Guests share its pages, so each can tell which pages the others use
    #[arg(long, value_name = "PATH")]
    pmem: Vec<PathBuf>,
}

/// The guest's disks and pmem images, and which of them is the root. `Args` is implemented by hand
/// because the derived code loses the order between two different flags.
pub struct Storage {
    pub disks: Vec<Disk>,
    pub pmem: Vec<PmemImage>,
    pub root: Option<Root>,
}

impl FromArgMatches for Storage {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        let Flags { disk, pmem } = Flags::from_arg_matches(matches)?;
        let root = [("disk", Root::Disk { partuuid: None }), ("pmem", Root::Pmem)]
            .into_iter()
            .filter_map(|(flag, root)| Some((matches.index_of(flag)?, root)))
            .min_by_key(|&(position, _)| position)
            .map(|(_, root)| root);
        let disks =
            (0..).zip(disk).map(|(index, disk)| Disk { id: format!("disk{index}"), ..disk });
        let pmem =
            (0..).zip(pmem).map(|(index, path)| PmemImage { id: format!("pmem{index}"), path });
        Ok(Self { disks: disks.collect(), pmem: pmem.collect(), root })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl Args for Storage {
    fn augment_args(command: Command) -> Command {
        Flags::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Flags::augment_args_for_update(command)
    }
}
