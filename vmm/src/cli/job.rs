//! The flags that describe an image, a command in it, and its network.

use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand};
use ebb_image::{MAX_SCRATCH, MIN_SCRATCH, Pull};
use ebb_init::Context;
use ebb_jobs::Network;
use ebb_units::Size;

#[derive(Args)]
#[command(next_help_heading = "Images")]
pub struct ImageFlags {
    /// Run a container image: a folder, a tar file of one, an OCI or `docker save` archive, or a
    /// registry's NAME:TAG
    #[arg(long, value_name = "SOURCE", conflicts_with_all = ["restore", "initrd", "workload", "config_file"])]
    pub image: Option<OsString>,

    /// The folder with the kernel's modules [default: /lib/modules/RELEASE]
    #[arg(long, value_name = "FOLDER", requires = "image")]
    pub modules: Option<PathBuf>,

    /// Run PROGRAM instead of the image's entry point and default command; an empty value means no
    /// entry point
    #[arg(long, value_name = "PROGRAM", requires = "image")]
    pub entrypoint: Option<OsString>,

    /// The size of the sparse scratch disk that holds the guest's writes
    #[arg(long, value_name = "SIZE", default_value = "32G", requires = "image", value_parser = parse_scratch)]
    pub scratch: Size,

    /// When to ask a registry for the image
    #[arg(long, value_name = "WHEN", default_value = "missing", requires = "image", value_parser = pull_parser())]
    pub pull: Pull,

    #[command(flatten)]
    pub limit: ImageLimit,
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
    /// List the images in the cache
    Ls {
        /// Print JSON, with sizes in bytes
        #[arg(long)]
        json: bool,
    },
    /// Remove the images that no guest is running from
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

    /// The user to run the command as, by name or number [default: the image's user, or root]
    #[arg(long, short, value_name = "USER[:GROUP]")]
    user: Option<String>,

    /// The command's working directory [default: the image's, or /]
    #[arg(long, short, value_name = "FOLDER")]
    workdir: Option<PathBuf>,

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
    /// Whether any of `--env`, `--user` and `--workdir` was given.
    pub fn has_context(&self) -> bool {
        !self.env.is_empty() || self.user.is_some() || self.workdir.is_some()
    }

    /// The command's environment, user and working directory. `--env NAME` is left out if this
    /// process has no such variable.
    pub fn context(&self) -> Context {
        let pair = |text: &OsString| match text.as_bytes().contains(&b'=') {
            true => Some(text.as_bytes().into()),
            false => Some([text.as_bytes(), std::env::var_os(text)?.as_bytes()].join(&b'=')),
        };
        Context {
            environment: self.env.iter().filter_map(pair).collect(),
            user: self.user.clone().unwrap_or_default(),
            directory: self.workdir.clone().unwrap_or_default().into_os_string().into_vec(),
        }
    }

    pub fn arguments(&self) -> Vec<Vec<u8>> {
        self.command.iter().map(|word| word.as_bytes().into()).collect()
    }
}

#[derive(Args)]
pub struct NetworkFlags {
    /// The IPv4 address of the first --net; repeat it for the following ones
    #[arg(long, value_name = "ADDRESS/PREFIX", value_parser = parse_address)]
    pub ip: Vec<(Ipv4Addr, u8)>,

    /// The gateway for the default route
    #[arg(long, value_name = "ADDRESS", requires = "ip")]
    pub gateway: Option<Ipv4Addr>,

    /// A name server for /etc/resolv.conf
    #[arg(long, value_name = "ADDRESS")]
    pub dns: Vec<IpAddr>,
}

impl NetworkFlags {
    pub fn network(&self) -> Network {
        Network { addresses: self.ip.clone(), gateway: self.gateway, nameservers: self.dns.clone() }
    }
}

fn parse_address(text: &str) -> Result<(Ipv4Addr, u8), &'static str> {
    let parse = || {
        let (address, prefix) = text.split_once('/')?;
        let prefix = prefix.parse().ok().filter(|&bits| bits <= 32)?;
        Some((address.parse().ok()?, prefix))
    };
    parse().ok_or("expected an IPv4 address and its prefix length, such as 192.168.100.2/24")
}
