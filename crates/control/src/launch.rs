//! Taking a VM from its configuration to a running, confined process that serves its API.

use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebb_api::{Ending, RuntimeDir};
use ebb_cgroup::Placed;
use ebb_machine::devices::{WhenFull, attach_tap};
use ebb_machine::{Backends, BootFiles, Machine, Source, TASK_LIMIT_REMEDY};
use ebb_memory::Backing;
use ebb_network::Network;
use ebb_share::Volumes;
use ebb_snapshot::folder::DiskCopies;
use ebb_units::Size;

use crate::clone::{self, Overrides, PreparedClone};
use crate::confine::{FatalSignalHandler, Reach, Threads};
use crate::guest_log::{GuestLog, OutputStream};
use crate::placement::enter_cgroup;
use crate::record::{self, Recorder};
use crate::registration::Registration;
use crate::socket::{Access, SocketClaim};
use crate::{Config, Origin, Vm, confine, routes, server, template};

/// How the process around a VM is set up.
pub struct LaunchOptions {
    /// Where the API socket goes, if not in the runtime folder.
    pub api_socket: Option<PathBuf>,
    /// A TCP address to serve metrics on.
    pub metrics_address: Option<String>,
    /// The cgroup under which the VM's own cgroup is created.
    pub cgroup_parent: Option<PathBuf>,
    /// Whether the guest's record and log are removed when it ends.
    pub leaves_no_record: bool,
    /// Whether to apply Landlock and seccomp.
    pub is_confined: bool,
    /// Ends the process after a forbidden system call or an unexpected `SIGBUS`.
    pub on_fatal_signal: FatalSignalHandler,
}

/// Where a guest's console output goes.
#[derive(Clone, Copy, PartialEq)]
pub enum ConsoleOutput {
    /// To standard output.
    Stdout,
    /// To this stream of a [`GuestLog`].
    Log(OutputStream),
}

/// What the guest's `resolv.conf` needs for the user-mode network.
#[derive(Clone)]
pub struct Resolver {
    /// The name servers, as the guest reaches them.
    pub nameservers: Vec<IpAddr>,
    /// Further lines of the file.
    pub options: String,
}

/// A VM whose configuration is checked and whose boot files or snapshot are open.
pub struct NotStarted {
    config: Config,
    source: Source,
    disk_copies: DiskCopies,
}

/// A booted VM with its sockets and its cgroup, which are removed on drop.
pub struct Instance {
    /// The VM, which is shared with the API's tasks.
    pub vm: Arc<Vm>,
    /// This is set if the guest has the user-mode network.
    pub resolver: Option<Resolver>,
    log: Option<Arc<GuestLog>>,
    /// This is dropped before the claims, since its files belong to whoever holds the name.
    recorder: Option<Recorder>,
    uses_seccomp: bool,
    on_fatal_signal: FatalSignalHandler,
    _cgroup: Placed,
    _registration: Option<Registration>,
    _claims: Vec<SocketClaim>,
}

impl NotStarted {
    /// Opens the kernel and the initrd. If one is a pipe, this blocks until its writer has
    /// finished.
    pub fn new(config: Config) -> anyhow::Result<Self> {
        survive_file_size_limit();
        let source = Source::Boot(BootFiles::open(&config.machine.boot)?);
        Ok(Self { config, source, disk_copies: DiskCopies::default() })
    }

    /// Opens the folder of a snapshot, and copies its writable disks.
    pub fn from_snapshot(folder: &Path, overrides: Overrides) -> anyhow::Result<Self> {
        survive_file_size_limit();
        let PreparedClone { config, saved, disk_copies } = clone::open_folder(folder, &overrides)?;
        Ok(Self { config, source: Source::Snapshot(Box::new(saved)), disk_copies })
    }

    /// Makes a clone of a template, which must have been saved from the [`Shape`](template::Shape)
    /// of `config`, with the same kernel and images.
    pub fn from_template(config: Config, template: File) -> anyhow::Result<Self> {
        let saved = template::open(template, &config)?;
        let config = Config { origin: Origin::Template(saved.state.devices.len()), ..config };
        let source = Source::Snapshot(Box::new(saved));
        Ok(Self { config, source, disk_copies: DiskCopies::default() })
    }

    /// The configuration that the VM will be booted with.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Claims the VM's name, and boots its machine up to the first instruction. Call this before
    /// the process has other threads, since Landlock restricts only the calling thread and threads
    /// started later.
    pub async fn boot(
        self,
        options: LaunchOptions,
        console_output: ConsoleOutput,
    ) -> anyhow::Result<Instance> {
        let Self { mut config, mut source, disk_copies } = self;
        let runtime = RuntimeDir::open()?;
        let listen =
            |vsock: &ebb_machine::Vsock| SocketClaim::at(&vsock.path, "--vsock", Access::Private);
        // Only a guest of ebb's init may have a vsock device without a socket. For any other,
        // `SocketClaim::at` reports the empty path.
        let vsock =
            config.machine.vsock.as_ref().filter(|vsock| vsock.has_socket() || !config.has_init());
        let vsock = vsock.map(listen).transpose()?;
        record::prune(&runtime);
        let claim = SocketClaim::new(&runtime, &config.name, options.api_socket.as_deref())?;
        let recorder = Recorder::start(&runtime, &config.name, options.leaves_no_record)?;
        let (log, console): (_, Box<dyn io::Write + Send>) = match console_output {
            ConsoleOutput::Stdout => (None, Box::new(io::stdout())),
            ConsoleOutput::Log(stream) => {
                let log = GuestLog::create(&runtime.log(&config.name))?;
                (Some(Arc::clone(&log)), log.writer(stream))
            }
        };
        let metrics = options.metrics_address.as_deref().map(server::bind_metrics).transpose()?;
        let (cgroup, obstacle) =
            enter_cgroup(options.cgroup_parent.as_deref(), &config.name, config.has_init())?;
        config.cgroup_obstacle = obstacle;
        let registration = Registration::new(runtime.path(), &config.name);
        let taps = config.machine.taps().map(|tap| attach_tap(tap, config.pod.is_some()));
        let taps = taps.collect::<anyhow::Result<_>>()?;
        let user_network = config
            .machine
            .has_user_network()
            .then(|| Network::open(&config.user_network))
            .transpose()?;
        let resolver = user_network.as_ref().map(|network| Resolver {
            nameservers: network.nameservers(),
            options: network.resolver_options(),
        });
        let volumes = &config.machine.volumes;
        let volumes = (!volumes.is_empty()).then(|| Volumes::open(volumes)).transpose()?;
        let lock_waits = volumes.as_ref().map(Volumes::lock_waits);
        // From here on, a failure leaves the copies in place, since Landlock would forbid removing
        // them.
        disk_copies.keep();
        if options.is_confined {
            confine::restrict_files(&config, Some(&runtime), cgroup.own.as_ref(), Threads::All)?;
        }

        start_blocking_thread().await?;
        let backends = Backends {
            console,
            taps,
            user_network,
            volumes,
            vsock: Some(
                vsock.as_ref().map(SocketClaim::vsock_host).transpose()?.unwrap_or_default(),
            ),
            when_full: WhenFull::Wait,
            ..Backends::default()
        };
        let named_text = match &mut source {
            Source::Snapshot(saved) if config.has_init() => saved.state.kernel_text.take(),
            _ => None,
        };
        let machine =
            Machine::new(&config.machine, backends, source).map_err(explain_task_limit)?;
        machine.code_lock.lock_named_text(named_text.unwrap_or_default());
        let reach = if options.is_confined { Reach::OwnFiles } else { Reach::Anywhere };
        let vm = Vm::new(config, machine, None, reach);
        if let Some(waits) = lock_waits {
            tokio::spawn(Arc::clone(&vm).interrupt_lock_waits(waits));
        }
        let router = routes::api(Arc::clone(&vm));
        registration.iter().try_for_each(|socket| socket.serve(router.clone()))?;
        server::serve_unix(claim.listener()?, router)?;
        if let Some(listener) = metrics {
            server::serve_tcp(listener, routes::metrics_only(Arc::clone(&vm)))?;
        }
        let claims = [claim].into_iter().chain(vsock).collect();
        let mut instance = Instance::new(
            vm,
            options.is_confined,
            options.on_fatal_signal,
            cgroup,
            registration,
            claims,
        );
        instance.resolver = resolver;
        instance.log = log;
        instance.recorder = Some(recorder);
        Ok(instance)
    }
}

impl Instance {
    pub(crate) fn new(
        vm: Arc<Vm>,
        uses_seccomp: bool,
        on_fatal_signal: FatalSignalHandler,
        cgroup: Placed,
        registration: Option<Registration>,
        claims: Vec<SocketClaim>,
    ) -> Self {
        let memory = Size(vm.config.machine.memory.size);
        let cpus = vm.config.machine.cpus;
        let plural = if cpus == 1 { "" } else { "s" };
        tracing::info!("starting {} with {memory} and {cpus} vCPU{plural}", vm.config.name);
        let wants_lock = vm.config.machine.locks_code && !vm.config.has_init();
        if wants_lock && vm.machine.code_lock.text().is_none() && ebb_memory::has_swap() {
            tracing::info!(
                "a bzImage moves to a random place, so its code may be swapped out; add nokaslr to --cmdline, or boot its vmlinux"
            );
        }
        Self {
            vm,
            resolver: None,
            log: None,
            recorder: None,
            uses_seccomp,
            on_fatal_signal,
            _cgroup: cgroup,
            _registration: registration,
            _claims: claims,
        }
    }

    /// The log that `ebb logs` reads, if the console goes to one.
    pub fn log(&self) -> Option<&Arc<GuestLog>> {
        self.log.as_ref()
    }

    /// Removes the VM's sockets and cgroup, and leaves a record of how it has ended. Call this only
    /// as the process is about to exit with `status`. `keeps_log` leaves the log beside the record.
    pub fn conclude(mut self, status: u8, reason: &str, keeps_log: bool) {
        if let Some(recorder) = self.recorder.take() {
            recorder.finish(status, reason, keeps_log);
        }
    }

    /// Runs `prepare`, which is the last chance to do what seccomp forbids, and then starts the
    /// guest.
    pub fn start<T>(&self, prepare: impl FnOnce(&Arc<Vm>) -> io::Result<T>) -> anyhow::Result<T> {
        let prepared = self.confine(prepare)?;
        self.vm.machine.resume();
        Ok(prepared)
    }

    /// Like [`Self::start`], but leaves the guest paused.
    pub(crate) fn confine<T>(
        &self,
        prepare: impl FnOnce(&Arc<Vm>) -> io::Result<T>,
    ) -> anyhow::Result<T> {
        let prepared = prepare(&self.vm).map_err(|error| explain_task_limit(error.into()))?;
        if self.vm.config.machine.memory.backing == Backing::Hugetlb {
            ebb_machine::retry_bus_errors(&self.vm.machine.ram, self.on_fatal_signal)?;
        }
        if self.uses_seccomp {
            confine::restrict_system_calls(&self.vm.config, self.on_fatal_signal)?;
        }
        Ok(prepared)
    }

    /// Waits for the guest to end, lets the devices complete their requests, and tells the clients
    /// that are watching. This can block for as long as a device is stuck in host I/O.
    pub async fn finish(&self) -> Ending {
        let exit = self.vm.machine.exited().await;
        Arc::clone(&self.vm).change_run_state(Machine::shut_down).await;
        self.vm.flush_metrics();
        self.vm.announce_ending(exit).await
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // Restore the operator's `memory.low` and `memory.high`. This fails only if the cgroup was
        // removed, or we lost write access to it.
        let _ = self.vm.change_settings(|settings| settings.leases.protect(0, Duration::ZERO));
        let _ = self.vm.change_settings(|settings| settings.leases.limit(0, Duration::ZERO));
    }
}

/// Ignores `SIGXFSZ`, so that a write past `ulimit -f` fails with an error and does not end the
/// process.
pub fn survive_file_size_limit() {
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

/// Starts tokio's first blocking thread, which is then kept. tokio panics if it needs such a
/// thread, has none, and cannot start one. So a probe thread first checks that the task limit
/// leaves room.
pub(crate) async fn start_blocking_thread() -> anyhow::Result<()> {
    let probe = std::thread::Builder::new().spawn(rustix::thread::gettid);
    let probe = probe.map_err(|error| explain_task_limit(error.into()))?;
    let task =
        PathBuf::from(format!("/proc/self/task/{}", probe.join().expect("gettid does not panic")));
    // A thread counts against the task limit until the kernel releases it, shortly after the join.
    let started = Instant::now();
    while task.exists() && started.elapsed() < Duration::from_secs(1) {
        std::thread::yield_now();
    }
    Ok(tokio::task::spawn_blocking(|| ()).await?)
}

/// Adds a remedy to an `EAGAIN`, which during a guest's setup means that a thread could not be
/// started. Other errors are returned as they are.
pub(crate) fn explain_task_limit(error: anyhow::Error) -> anyhow::Error {
    match error.root_cause().downcast_ref::<io::Error>() {
        Some(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
            anyhow::anyhow!("cannot start a thread: {cause}; {TASK_LIMIT_REMEDY}")
        }
        _ => error,
    }
}
