//! Everything that describes a guest, checked and with its defaults filled in.

mod name;

use std::path::PathBuf;
use std::str::FromStr;

use ebb_balloon::Offer;
use ebb_guest::Spec;
use ebb_memory::Options;
use ebb_units::Size;

pub use self::name::Name;
use crate::cli::{RunArgs, UsageError};

const DEFAULT_MEMORY: Size = Size::mib(512);
const DEFAULT_COMMAND_LINE: &str = "console=ttyS0 reboot=k panic=1";

pub struct Config {
    pub name: Name,
    pub boot: Boot,
    pub memory: Options,
    pub cpus: u8,
    pub balloon: Offer,
}

pub enum Boot {
    BuiltIn(Workload),
    Kernel { kernel: PathBuf, initrd: Option<PathBuf>, command_line: String },
}

/// A workload of the built-in guest.
#[derive(Clone)]
pub struct Workload {
    /// As the guest will read it: one word.
    pub text: String,
    pub spec: Spec,
}

impl FromStr for Workload {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let spec = Spec::parse(text).map_err(|error| error.to_string())?;
        Ok(Self { text: text.split_whitespace().collect(), spec })
    }
}

impl Config {
    /// A guest with one vCPU, and no device but the balloon.
    pub fn plain(boot: Boot, memory: Options) -> Self {
        Self { name: Name::generate(), boot, memory, cpus: 1, balloon: Offer::default() }
    }

    pub fn new(args: RunArgs) -> Result<Self, UsageError> {
        let boot = match args.kernel {
            Some(kernel) => {
                let command_line = args.cmdline.unwrap_or_else(|| DEFAULT_COMMAND_LINE.into());
                Boot::Kernel { kernel, initrd: args.initrd, command_line }
            }
            None if args.initrd.is_some() || args.cmdline.is_some() => {
                return Err(UsageError(
                    "--initrd and --cmdline are for a kernel; add --kernel".into(),
                ));
            }
            None => Boot::BuiltIn(
                args.workload.map_or_else(|| "burst".parse(), Ok).map_err(UsageError)?,
            ),
        };
        let size = args.memory.unwrap_or(DEFAULT_MEMORY).0;
        let config = Self {
            name: args.name.unwrap_or_else(Name::generate),
            boot,
            memory: Options {
                size: size.checked_next_multiple_of(Size::mib(1).0).unwrap_or(size),
                backing: args.backing.unwrap_or_default(),
                advice: args.advice,
                fault_around: args.fault_around,
            },
            cpus: args.cpus.unwrap_or(1),
            balloon: Offer { reporting: !args.no_reporting, ..Offer::default() },
        };
        config.check()?;
        Ok(config)
    }

    fn check(&self) -> Result<(), UsageError> {
        self.memory.check().map_err(|error| UsageError(error.to_string()))?;
        if let Boot::BuiltIn(workload) = &self.boot {
            let (has, needs) = (Size(self.memory.size), workload.spec.memory_needed());
            if has < needs {
                return Err(UsageError(format!(
                    "{has} of memory is too little for the workload; use --memory {}M or more, or a smaller size",
                    needs.0.div_ceil(Size::mib(1).0),
                )));
            }
        }
        Ok(())
    }
}
