//! Serving the API before the boot, and booting when the client asks.
//!
//! Landlock cannot be undone, and a boot that fails must be open to another try with other files. So the
//! machine is built on a thread that confines only itself and the threads that it starts. The API's threads
//! are confined once that has succeeded.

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
use crate::confine::{self, Threads};
use crate::launch::{Instance, explain_task_limit, start_blocking_thread, survive_file_size_limit};
use crate::routes::{self, Stage, StartRequest};
use crate::socket::{Access, Claim};
use crate::{Config, Die, Vm, server};

/// This leaves room in a name for a suffix.
const MAX_STEM_BYTES: usize = 40;

/// A VM that waits to be started.
pub struct Launcher {
    stage: Arc<Stage>,
    starts: mpsc::Receiver<StartRequest>,
    socket: Option<Claim>,
}

/// A machine that is ready to run.
struct Built {
    config: Config,
    machine: Machine,
    /// Its entry in the runtime folder.
    listing: Option<(RuntimeDir, Claim)>,
    /// The socket of a clone's vsock device.
    vsock: Option<Claim>,
}

impl Launcher {
    /// The ID of a VM that was given none.
    pub const DEFAULT_ID: &str = "anonymous-instance";

    /// Starts to serve the API on `socket`, if there is one. Every request is refused once `is_ending` is set.
    pub fn new(
        setup: Setup,
        socket: Option<&Path>,
        is_ending: Arc<AtomicBool>,
    ) -> anyhow::Result<Self> {
        survive_file_size_limit();
        let (sender, starts) = mpsc::channel(1);
        let setup = Mutex::new(Some(setup));
        let stage = Arc::new(Stage { setup, starts: sender, booted: OnceLock::new(), is_ending });
        let socket =
            socket.map(|path| Claim::at(path, "--api-sock", Access::ByUmask)).transpose()?;
        if let Some(socket) = &socket {
            server::serve_unix(socket.listener()?, Arc::clone(&stage).router())?;
        }
        Ok(Self { stage, starts, socket })
    }

    /// Starts the guest: now if `at_once`, and otherwise at the first `InstanceStart` or load that succeeds.
    ///
    /// `prepare` is as for [`Instance::start`], and is told whether the console is on standard output.
    pub async fn start<T>(
        mut self,
        at_once: bool,
        uses_seccomp: bool,
        die: Die,
        prepare: impl FnOnce(&Arc<Vm>, bool) -> io::Result<T>,
    ) -> anyhow::Result<(Instance, T)> {
        let (Built { config, machine, listing, vsock }, setup, request, _lock) = loop {
            let request = if at_once { None } else { self.starts.recv().await };
            let mut lock = self.stage.setup.lock().await;
            let setup = lock.take().context("the guest has started already")?;
            let snapshot = request.as_ref().and_then(|request| request.snapshot.as_ref());
            match (build(&setup, snapshot), request) {
                (Ok(built), request) => break (built, setup, request, lock),
                (Err(error), None) => return Err(error),
                (Err(error), Some(request)) => {
                    *lock = Some(setup);
                    tracing::error!("cannot start the guest: {error:#}");
                    drop(request.reply.send(Err(error.into())));
                }
            }
        };

        if !uses_seccomp {
            // The Go SDK passes this flag unless its user has asked for seccomp.
            tracing::warn!("--no-seccomp has turned off the filter on the VMM's system calls");
        }
        let (runtime, entry) = listing.unzip();
        confine::restrict_files(&config.machine, runtime.as_ref(), None, Threads::Api)?;
        start_blocking_thread().await?;
        let uses_stdio = setup.uses_stdio();
        let vm = Vm::new(config, machine, setup.metrics, true);
        let router = self.stage.booted.get_or_init(|| routes::api(Arc::clone(&vm)));
        if let Some(entry) = &entry {
            server::serve_unix(entry.listener()?, router.clone())?;
        }
        let claims = [entry, self.socket, setup.vsock, vsock].into_iter().flatten().collect();
        let instance = Instance::new(vm, uses_seccomp, die, None, claims);
        let prepared = instance.confine(|vm| prepare(vm, uses_stdio))?;
        let snapshot = request.as_ref().and_then(|request| request.snapshot.as_ref());
        if snapshot.is_none_or(|snapshot| snapshot.resume_vm == Some(true)) {
            instance.vm.machine.resume();
        }
        // The client may have hung up.
        drop(request.map(|request| request.reply.send(Ok(()))));
        Ok((instance, prepared))
    }
}

fn build(setup: &Setup, snapshot: Option<&LoadSnapshot>) -> anyhow::Result<Built> {
    let mut config = setup.config()?;
    let (backends, source, vsock) = if let Some(request) = snapshot {
        ensure!(
            !setup.has_machine(),
            "a snapshot cannot be loaded once the machine has been configured; start a new VMM, and set only its logger, metrics and serial"
        );
        let (clone, saved) = load::open(request)?;
        config = Config { firecracker_id: config.firecracker_id, ..clone };
        let taps =
            config.machine.interfaces.iter().map(|interface| attach_tap(&interface.tap, true));
        let listen = |vsock: &Vsock| Claim::at(&vsock.path, "vsock_override", Access::ByUmask);
        let vsock = config.machine.vsock.as_ref().map(listen).transpose()?;
        let backends = Backends {
            console: setup.console()?,
            taps: taps.collect::<anyhow::Result<_>>()?,
            vsock: vsock.as_ref().map(Claim::vsock_host).transpose()?,
            when_full: WhenFull::Fail,
        };
        (backends, Source::Snapshot(Box::new(saved)), vsock)
    } else {
        ensure!(
            matches!(&config.machine.boot, Boot::Kernel { kernel, .. } if kernel != Path::new("")),
            "the guest has no kernel; give it a boot-source"
        );
        (setup.backends()?, Source::Boot(BootFiles::open(&config.machine.boot)?), None)
    };
    let listing = list(&mut config);
    let build = || {
        confine::restrict_files(&config.machine, None, None, Threads::Machine)?;
        Machine::new(&config.machine, backends, source)
    };
    let machine = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, build)?;
        thread.join().expect("a panic ends the process")
    });
    let machine = machine.map_err(explain_task_limit)?;
    let listing = listing.inspect_err(|error| tracing::warn!("{error:#}")).ok();
    Ok(Built { config, machine, listing, vsock })
}

/// Gives the VM a name that is free, and a socket in the runtime folder, where ebb's commands look for it.
/// The client's own socket will not do, since a client may move or remove it.
fn list(config: &mut Config) -> anyhow::Result<(RuntimeDir, Claim)> {
    ensure!(
        Path::new("/proc/self").exists(),
        "there is no /proc, as under the jailer: reporting and the balloon work, but `ebb ls` and `ebb host` \
         do not find this guest, and its VMM cannot measure its memory or fetch it from swap"
    );
    let id = config
        .firecracker_id
        .as_deref()
        .filter(|&id| id != Launcher::DEFAULT_ID)
        .unwrap_or_default();
    let stem: String = id.trim_start_matches('-').chars().take(MAX_STEM_BYTES).collect();
    let stem = stem.parse().unwrap_or_else(|_| Name::generate());
    let mut claim = || {
        let runtime = RuntimeDir::open()?;
        for number in 1.. {
            config.name = match number {
                1 => stem.clone(),
                _ => format!("{stem}-{number}").parse().map_err(anyhow::Error::msg)?,
            };
            if let Some(claim) = Claim::if_free(&runtime, &config.name)? {
                return Ok((runtime, claim));
            }
        }
        anyhow::bail!("every name is taken")
    };
    claim().context("`ebb ls` and `ebb host` will not find this guest")
}
