//! What the init is to do once the guest is up.

use std::ffi::OsStr;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use anyhow::Context as _;
use ebb_control::Resolver;
use ebb_image::Settings;
use ebb_init::{Context, Run};

use crate::stop_signal;
use crate::volumes::{self, VolumeSpec};

/// The name by which a guest on the user-mode network knows the host.
const HOST_NAME: &str = "host.ebb.internal";

/// The guest's set-up and its main command.
#[derive(Default)]
pub struct Job {
    /// What each command in the guest starts from. A clone has `None`, and keeps what it was saved with.
    pub defaults: Option<Context>,
    /// The command with which the guest ends. Without one, the guest runs until it is stopped.
    pub command: Option<Run>,
    /// The signal that asks the command to end, if that is not `SIGTERM` or what a clone was saved with.
    pub stop_signal: Option<i32>,
    /// What the init mounts over the image. A clone has its mounts already.
    pub volumes: Vec<ebb_init::Volume>,
    /// The guest's addresses and name servers.
    pub network: Network,
    /// If this is set, the guest is that of a pod, and has this network instead.
    pub pod: Option<ebb_init::pod::network::Network>,
    /// Whether a full disk on the host makes the guest wait for space. Otherwise it ends the job,
    /// which is better for a job that somebody is waiting for.
    pub waits_for_disk_space: bool,
    /// See [`PreparedVm::template_error`](crate::PreparedVm::template_error).
    pub template_error: Option<anyhow::Error>,
}

/// The settings of the guest's network.
#[derive(Clone, Default)]
pub struct Network {
    /// The address and prefix length of each interface.
    pub addresses: Vec<(Ipv4Addr, u8)>,
    /// The default route.
    pub gateway: Option<Ipv4Addr>,
    /// The servers for `/etc/resolv.conf`.
    pub nameservers: Vec<IpAddr>,
    /// Further lines for that file.
    pub resolver_options: String,
    /// Further entries for `/etc/hosts`.
    pub hosts: Vec<(Ipv4Addr, String)>,
}

impl Network {
    /// The settings of a guest on the user-mode network.
    pub fn user(resolver: Resolver) -> Self {
        Self {
            addresses: vec![(ebb_network::GUEST, ebb_network::PREFIX)],
            gateway: Some(ebb_network::GATEWAY),
            nameservers: resolver.nameservers,
            resolver_options: resolver.options,
            hosts: vec![(ebb_network::GATEWAY, HOST_NAME.into())],
        }
    }
}

impl Job {
    /// Joins what the user has given with the image's settings, as `docker run` does.
    ///
    /// `arguments` replace the image's default command. `entrypoint` replaces both that and the
    /// image's entry point, and an empty one means none.
    pub fn of_image(
        settings: &Settings,
        entrypoint: Option<&OsStr>,
        arguments: Vec<Vec<u8>>,
        context: Context,
        volumes: &[VolumeSpec],
    ) -> anyhow::Result<Self> {
        let (mut words, default_arguments) = match entrypoint {
            Some(program) => (vec![program.as_bytes().to_vec()], Vec::new()),
            None => (byte_strings(&settings.entrypoint), byte_strings(&settings.cmd)),
        };
        if words == [b""] {
            words.clear();
        }
        words.extend(if arguments.is_empty() { default_arguments } else { arguments });

        let user = Some(context.user).filter(|user| !user.is_empty());
        let directory = Path::new("/")
            .join(settings.working_dir.as_deref().unwrap_or_default())
            .join(OsStr::from_bytes(&context.directory));
        let defaults = Context {
            environment: [byte_strings(&settings.env), context.environment].concat(),
            user: user.or(settings.user.clone()).unwrap_or_default(),
            directory: directory.into_os_string().into_vec(),
        };
        let stop_signal =
            settings.stop_signal.as_deref().filter(|text| !text.is_empty()).map(|text| {
                stop_signal::parse(text)
                    .with_context(|| format!("the image's StopSignal, {text:?}, is not a signal"))
            });
        Ok(Self {
            defaults: Some(defaults),
            command: main_command(words, Context::default()),
            stop_signal: stop_signal.transpose()?,
            volumes: volumes::mounts(volumes, settings.volumes.iter().flat_map(|map| map.keys())),
            ..Self::default()
        })
    }

    /// The job of a clone. If it has `arguments`, they run with `context` on top of the saved defaults.
    pub fn of_clone(arguments: Vec<Vec<u8>>, context: Context) -> Self {
        Self { command: main_command(arguments, context), ..Self::default() }
    }
}

fn main_command(arguments: Vec<Vec<u8>>, context: Context) -> Option<Run> {
    (!arguments.is_empty()).then(|| Run { arguments, context, is_main: true, ..Run::default() })
}

fn byte_strings(list: &Option<Vec<String>>) -> Vec<Vec<u8>> {
    list.iter().flatten().map(|text| text.as_bytes().to_vec()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command_of(entrypoint: Option<&str>, arguments: &[&str]) -> Option<String> {
        let settings = Settings {
            entrypoint: Some(vec!["entry".into()]),
            cmd: Some(vec!["default".into()]),
            ..Settings::default()
        };
        let arguments = arguments.iter().map(|word| word.as_bytes().to_vec()).collect();
        let job = Job::of_image(
            &settings,
            entrypoint.map(OsStr::new),
            arguments,
            Context::default(),
            &[],
        );
        job.unwrap().command.map(|run| String::from_utf8(run.arguments.join(&b' ')).unwrap())
    }

    #[test]
    fn the_command_is_chosen_as_docker_chooses_it() {
        assert_eq!(command_of(None, &[]).unwrap(), "entry default");
        assert_eq!(command_of(None, &["given"]).unwrap(), "entry given");
        assert_eq!(command_of(Some("other"), &[]).unwrap(), "other");
        assert_eq!(command_of(Some(""), &["given"]).unwrap(), "given");
        assert_eq!(command_of(Some(""), &[]), None);
    }
}
