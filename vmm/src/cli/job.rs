//! The flags that describe an image and a command in it.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{
    BoolishValueParser, OsStringValueParser, PossibleValuesParser, TypedValueParser,
};
use clap::{Args, Subcommand};
use ebb_api::Name;
use ebb_image::{MAX_SCRATCH, MIN_SCRATCH, Pull};
use ebb_init::Context;
use ebb_jobs::VolumeSpec;
use ebb_units::Size;

use super::env_file;
use super::usage::UsageError;

#[derive(Args)]
#[command(next_help_heading = "Images")]
pub struct ImageFlags {
    /// Run a container image: a folder, a tar file of one, an OCI or `docker save` archive, a
    /// registry's NAME:TAG, or an ID from `ebb image ls`
    #[arg(long, value_name = "SOURCE", conflicts_with_all = ["restore", "initrd", "workload", "config_file"])]
    pub image: Option<OsString>,

    /// The folder with the kernel's modules [default: /lib/modules/RELEASE]
    #[arg(long, value_name = "FOLDER", requires = "image")]
    pub modules: Option<PathBuf>,

    /// Run PROGRAM instead of the image's entry point and default command; an empty value means no
    /// entry point
    #[arg(long, value_name = "PROGRAM", requires = "image")]
    pub entrypoint: Option<OsString>,

    /// Boot a kernel for this guest alone, instead of cloning a template that other jobs share;
    /// EBB_COLD=1 does the same
    #[arg(long, requires = "image")]
    cold: bool,

    /// Run the command as an ordinary process, with one of ebb's as PID 1
    #[arg(long, requires = "image")]
    pub init: bool,

    /// Share a folder or a file of the host with the guest; may be repeated. GUEST alone is a folder
    /// of the scratch disk
    #[arg(long, short, value_name = "[HOST:]GUEST[:ro]", requires = "image", value_parser = OsStringValueParser::new().try_map(|text| VolumeSpec::parse(&text)))]
    pub volume: Vec<VolumeSpec>,

    /// The size of the sparse scratch disk that holds the guest's writes
    #[arg(long, value_name = "SIZE", default_value = "32G", requires = "image", value_parser = parse_scratch)]
    pub scratch: Size,

    /// When to ask a registry for the image
    #[arg(long, value_name = "WHEN", default_value = "missing", requires = "image", value_parser = pull_parser())]
    pub pull: Pull,

    #[command(flatten)]
    pub limit: ImageLimit,
}

impl ImageFlags {
    /// Whether the flag or the environment asks for a boot.
    pub fn is_cold(&self) -> Result<bool, UsageError> {
        let value = std::env::var_os("EBB_COLD").filter(|value| !value.is_empty());
        let parse = |value: OsString| {
            BoolishValueParser::new().parse_ref(&clap::Command::new("ebb"), None, &value)
        };
        let is_set = value.map_or(Ok(false), parse);
        Ok(self.cold
            || is_set.map_err(|_| UsageError("EBB_COLD is not valid; set it to 1 or 0".into()))?)
    }
}

#[derive(Subcommand)]
pub enum ImageCommand {
    /// Convert an image into the cache before a guest needs it, and print the path of the result
    Add {
        /// The image, in any form that `ebb run --image` accepts
        source: OsString,
        /// When to ask a registry for the image
        #[arg(long, value_name = "WHEN", default_value = "missing", value_parser = pull_parser())]
        pull: Pull,
        #[command(flatten)]
        limit: ImageLimit,
    },
    /// List the images and the templates in the cache
    Ls {
        /// Print JSON, with sizes in bytes
        #[arg(long)]
        json: bool,
    },
    /// Remove images from the cache, with their templates
    Rm {
        /// An image's ID or source, as `ebb image ls` shows them
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
    /// Remove the images and the templates that no guest is running from
    Prune {
        /// Keep the images that were used within this time, such as 48h
        #[arg(long, value_name = "TIME", default_value = "0s", value_parser = ebb_units::parse_time)]
        keep: Duration,
    },
}

fn pull_parser() -> impl TypedValueParser<Value = Pull> {
    PossibleValuesParser::new(["missing", "always", "never"]).map(|word| match &*word {
        "always" => Pull::Always,
        "never" => Pull::Never,
        _ => Pull::Missing,
    })
}

#[derive(Args)]
pub struct ImageLimit {
    /// Refuse an image that unpacks to more than this
    #[arg(long, value_name = "SIZE", default_value = "16G")]
    pub image_limit: Size,
}

fn parse_scratch(text: &str) -> Result<Size, String> {
    let size = text.parse::<Size>().map_err(|error| error.to_string())?;
    if (MIN_SCRATCH..=MAX_SCRATCH).contains(&size) {
        Ok(size)
    } else {
        Err(format!("give a size from {MIN_SCRATCH} to {MAX_SCRATCH}"))
    }
}

#[derive(Args)]
pub struct CommandFlags {
    /// Set an environment variable; NAME alone passes on the value that it has in ebb's environment
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = OsStringValueParser::new().try_map(parse_variable))]
    env: Vec<OsString>,

    /// Read variables from a file, with one NAME=VALUE or NAME on each line and no quoting; --env
    /// overrides them
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,

    /// The user to run the command as, by name or number [default: the image's user, or root]
    #[arg(long, short, value_name = "USER[:GROUP]")]
    user: Option<String>,

    /// The command's working directory [default: the image's, or /]
    #[arg(long, short, value_name = "FOLDER")]
    workdir: Option<PathBuf>,

    /// Keep the command's standard input open, and give it no terminal unless --tty is given too
    #[arg(long, short)]
    pub interactive: bool,

    /// Give the command a terminal [default: if standard input and output are terminals]
    #[arg(long, short)]
    pub tty: bool,

    /// The program to run in the guest, and its arguments; no shell is involved
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

fn parse_variable(text: OsString) -> Result<OsString, &'static str> {
    match text.as_bytes() {
        [] | [b'=', ..] => Err("a variable needs a name"),
        _ => Ok(text),
    }
}

impl CommandFlags {
    /// Whether the flags set the command's environment, user or working directory.
    pub fn has_context(&self) -> bool {
        let has_variables = !self.env.is_empty() || !self.env_file.is_empty();
        has_variables || self.user.is_some() || self.workdir.is_some()
    }

    /// The command's environment, user and working directory. A `NAME` without a value is left out
    /// if this process has no such variable. Call this once, since an `--env-file` may be a pipe.
    pub fn context(&self) -> anyhow::Result<Context> {
        let pair = |text: &OsString| match text.as_bytes().contains(&b'=') {
            true => Some(text.as_bytes().into()),
            false => Some([text.as_bytes(), std::env::var_os(text)?.as_bytes()].join(&b'=')),
        };
        let files = self.env_file.iter().map(|path| env_file::read(path));
        let from_files = files.collect::<anyhow::Result<Vec<_>>>()?.concat();
        Ok(Context {
            environment: from_files.iter().chain(&self.env).filter_map(pair).collect(),
            user: self.user.clone().unwrap_or_default(),
            directory: self.workdir.clone().unwrap_or_default().into_os_string().into_vec(),
        })
    }

    pub fn arguments(&self) -> Vec<Vec<u8>> {
        self.command.iter().map(|word| word.as_bytes().into()).collect()
    }
}

#[derive(Args)]
pub struct ExecArgs {
    /// The guest's name, as `ebb ls` shows it
    pub name: Name,

    /// Start the command in the background, with /dev/null as its streams
    #[arg(long, short, conflicts_with = "timeout")]
    pub detach: bool,

    /// Do not read standard input; the command's own ends at once
    #[arg(long, short, conflicts_with = "interactive")]
    pub no_stdin: bool,

    /// Send the command SIGTERM after this time and SIGKILL 10 s later, and exit with status 124
    #[arg(long, value_name = "TIME", value_parser = parse_timeout)]
    pub timeout: Option<Duration>,

    #[command(flatten)]
    pub command: CommandFlags,
}

pub(super) fn parse_timeout(text: &str) -> Result<Duration, String> {
    let time = ebb_units::parse_time(text).map_err(|error| error.to_string())?;
    if time.is_zero() { Err("give a time above 0, or leave the flag out".into()) } else { Ok(time) }
}
