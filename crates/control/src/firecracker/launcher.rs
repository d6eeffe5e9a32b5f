//! Serving the API before the boot, and booting when the client asks.
//!
//! Landlock cannot be undone, but after a failed boot the client must be able to try again with
//! other files. So the machine is built on a thread that confines only itself and the threads that
//! it starts. The API's threads are confined once the build has succeeded.

use std::io;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, ensure};
use ebb_api::firecracker::LoadSnapshot;
use ebb_api::{Name, RuntimeDir};
use ebb_machine::devices::{WhenFull, attach_tap};
use ebb_machine::{Backends, Boot, BootFiles, Machine, Source, Vsock};
use tokio::sync::{Mutex, mpsc};

use super::{Setup, load};
use crate::confine::{self, Reach, Threads};
use crate::launch::{Instance, explain_task_limit, start_blocking_thread, survive_file_size_limit};
use crate::placement::enter_cgroup;
use crate::registration::Registration;
use crate::routes::{self, PreBootApi, StartRequest};
use crate::socket::{Access, SocketClaim};
use crate::{Config, FatalSignalHandler, Vm, server};

/// How much of `--id` goes into the VM's name. The limit leaves room for a suffix such as `-2`.
const MAX_STEM_CHARS: usize = 40;

/// Serves Firecracker's pre-boot API, and starts the VM when a client asks.
pub struct Launcher {
    api: Arc<PreBootApi>,
    starts: mpsc::Receiver<StartRequest>,
    socket: Option<SocketClaim>,
}

/// A machine that is ready to run.
struct BuiltMachine {
    config: Config,
    machine: Machine,
    /// The VM's socket in the runtime folder, or `None` if it could not be made there.
    entry: Option<(RuntimeDir, SocketClaim)>,
    /// The socket of a clone's vsock device.
    vsock: Option<SocketClaim>,
}

impl Launcher {
    /// The ID of a VM that was given none.
    pub const DEFAULT_ID: &str = "anonymous-instance";

    /// Starts to serve the API on `socket`, if there is one. Every request is refused once
    /// `is_ending` is set.
    pub fn new(
        setup: Setup,
        socket: Option<&Path>,
        is_ending: Arc<AtomicBool>,
    ) -> anyhow::Result<Self> {
        survive_file_size_limit();
        let (sender, starts) = mpsc::channel(1);
        let metadata = setup.metadata.clone();
        let setup = Mutex::new(Some(setup));
        let api = Arc::new(PreBootApi {
            setup,
            metadata,
            starts: sender,
            booted: OnceLock::new(),
            is_ending,
        });
        let socket =
            socket.map(|path| SocketClaim::at(path, "--api-sock", Access::ByUmask)).transpose()?;
        if let Some(socket) = &socket {
            server::serve_unix(socket.listener()?, Arc::clone(&api).router())?;
        }
        Ok(Self { api, starts, socket })
    }

    /// Starts the guest: immediately if `at_once` is set, and otherwise at the first
    /// `InstanceStart` or snapshot load that succeeds.
    ///
    /// `prepare` is as for [`Instance::start`]. Its second argument is whether the console is on
    /// standard input and output.
    pub async fn start<T>(
        mut self,
        at_once: bool,
        uses_seccomp: bool,
        on_fatal_signal: FatalSignalHandler,
        prepare: impl FnOnce(&Arc<Vm>, bool) -> io::Result<T>,
    ) -> anyhow::Result<(Instance, T)> {
        // A chroot such as Firecracker's jailer makes has no `/proc`.
        let is_jailed = !Path::new("/proc/self").exists();
        // This comes before the client asks, so that the boot does not wait for systemd.
        let (cgroup, obstacle) = if is_jailed {
            Default::default()
        } else {
            enter_cgroup(None, &Name::generate(), false)?
        };
        // The lock is held until this function returns, so requests wait until the boot is over.
        let mut locked_setup;
        let mut request;
        let (built, setup) = loop {
            request = if at_once { None } else { self.starts.recv().await };
            locked_setup = self.api.setup.lock().await;
            let setup = locked_setup.take().context("the guest has started already")?;
            let snapshot = request.as_ref().and_then(|request| request.snapshot.as_ref());
            let error = match build(&setup, snapshot, is_jailed) {
                Ok(built) => break (built, setup),
                Err(error) => error,
            };
            let Some(failed) = request else { return Err(error) };
            *locked_setup = Some(setup);
            tracing::error!("cannot start the guest: {error:#}");
            drop(failed.reply.send(Err(error.into())));
            drop(locked_setup);
        };
        let BuiltMachine { mut config, machine, entry, vsock } = built;
        config.cgroup_obstacle = obstacle;
        let snapshot = request.as_ref().and_then(|request| request.snapshot.as_ref());

        if !uses_seccomp {
            // The Go SDK passes this flag unless its user has asked for seccomp.
            tracing::warn!("--no-seccomp has turned off the filter on the VMM's system calls");
        }
        if is_jailed {
            tracing::info!(
                "there is no /proc, as under the jailer, so only root's `ebb host` finds and measures this guest"
            );
        }
        let (runtime, entry) = entry.unzip();
        let folder = runtime.as_ref().map_or(Path::new("."), RuntimeDir::path);
        let registration = Registration::new(folder, &config.name);
        let sockets =
            [&self.socket, &setup.vsock, &vsock].into_iter().flatten().map(SocketClaim::path);
        let loaded = snapshot.map(load::files).unwrap_or_default();
        let reach = Reach::of_client(&config.machine, &loaded, &Vec::from_iter(sockets), is_jailed);
        confine::restrict_files(
            &config,
            runtime.as_ref(),
            cgroup.own.as_ref(),
            Threads::Api(&reach),
        )?;
        start_blocking_thread().await?;
        let uses_stdio = setup.uses_stdio();
        let vm = Vm::new(config, machine, setup.metrics, reach);
        let router = self.api.booted.get_or_init(|| routes::api(Arc::clone(&vm)));
        if let Some(entry) = &entry {
            server::serve_unix(entry.listener()?, router.clone())?;
        }
        registration.iter().try_for_each(|socket| socket.serve(router.clone()))?;
        let claims = [entry, self.socket, setup.vsock, vsock].into_iter().flatten().collect();
        let instance =
            Instance::new(vm, uses_seccomp, on_fatal_signal, cgroup, registration, claims);
        let prepared = instance.confine(|vm| prepare(vm, uses_stdio))?;
        if snapshot.is_none_or(|snapshot| snapshot.resume_vm == Some(true)) {
            instance.vm.machine.resume();
        }
        if let Some(request) = request {
            // This fails if the client has hung up.
            let _ = request.reply.send(Ok(()));
        }
        Ok((instance, prepared))
    }
}

/// Builds the machine from the settings, or from `snapshot` if that is given.
fn build(
    setup: &Setup,
    snapshot: Option<&LoadSnapshot>,
    is_jailed: bool,
) -> anyhow::Result<BuiltMachine> {
    let mut config = setup.config()?;
    let mut vsock = None;
    let (backends, source) = if let Some(request) = snapshot {
        ensure!(
            !setup.is_machine_configured(),
            "a snapshot cannot be loaded once the machine has been configured; start a new VMM, and set only its logger, metrics and serial"
        );
        let (clone, saved) = load::open(request)?;
        config = Config { firecracker_id: config.firecracker_id, ..clone };
        let taps = config.machine.taps().map(|tap| attach_tap(tap, true));
        let listen =
            |vsock: &Vsock| SocketClaim::at(&vsock.path, "vsock_override", Access::ByUmask);
        vsock = config.machine.vsock.as_ref().map(listen).transpose()?;
        let backends = Backends {
            console: setup.console()?,
            taps: taps.collect::<anyhow::Result<_>>()?,
            vsock: vsock.as_ref().map(SocketClaim::vsock_host).transpose()?,
            metadata: setup.metadata.clone(),
            when_full: WhenFull::Fail,
            ..Backends::default()
        };
        (backends, Source::Snapshot(Box::new(saved)))
    } else {
        ensure!(
            matches!(&config.machine.boot, Boot::Kernel { kernel, .. } if kernel != Path::new("")),
            "the guest has no kernel; give it a boot-source"
        );
        (setup.backends()?, Source::Boot(BootFiles::open(&config.machine.boot)?))
    };
    config.name = name_for(&config);
    let entry = (!is_jailed).then(|| claim_name(&mut config));
    let confine_and_build = || {
        confine::restrict_files(&config, None, None, Threads::Machine)?;
        Machine::new(&config.machine, backends, source)
    };
    let machine = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, confine_and_build)?;
        thread.join().expect("a panic ends the process")
    });
    let machine = machine.map_err(explain_task_limit)?;
    let warn = |error: &_| tracing::warn!("`ebb ls` will not find this guest: {error:#}");
    let entry = entry.and_then(|entry| entry.inspect_err(warn).ok());
    Ok(BuiltMachine { config, machine, entry, vsock })
}

/// The VM's name, unless that is taken.
fn name_for(config: &Config) -> Name {
    let id = config
        .firecracker_id
        .as_deref()
        .filter(|&id| id != Launcher::DEFAULT_ID)
        .unwrap_or_default();
    let stem: String = id.trim_start_matches('-').chars().take(MAX_STEM_CHARS).collect();
    stem.parse().unwrap_or_else(|_| Name::generate())
}

/// Makes the VM's name unused, and gives it a socket in the runtime folder, where ebb's commands look
/// for it. A link to `--api-sock` would not do, since the client may move or remove that socket.
fn claim_name(config: &mut Config) -> anyhow::Result<(RuntimeDir, SocketClaim)> {
    let stem = config.name.clone();
    let runtime = RuntimeDir::open()?;
    for number in 2.. {
        if let Some(claim) = SocketClaim::if_free(&runtime, &config.name)? {
            return Ok((runtime, claim));
        }
        config.name = format!("{stem}-{number}").parse().map_err(anyhow::Error::msg)?;
    }
    anyhow::bail!("every name is taken")
}
