//! Taking a VM from its configuration to a running, confined process that serves its API.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebb_api::RuntimeDir;
use ebb_cgroup::Own;
use ebb_machine::{BootFiles, Machine, TASK_LIMIT_REMEDY};
use ebb_memory::Backing;
use ebb_units::Size;

use crate::socket::Claim;
use crate::{Config, Vm, confine, routes, server};

/// How the process around a VM is set up.
pub struct LaunchOptions {
    /// Where the API socket goes, if not in the runtime folder.
    pub api_socket: Option<PathBuf>,
    /// A TCP address to serve metrics on.
    pub metrics_address: Option<String>,
    /// The cgroup under which the VM gets one of its own.
    pub cgroup_parent: Option<PathBuf>,
    /// Whether to apply Landlock and seccomp.
    pub is_confined: bool,
    /// Ends the process on a fatal signal that this crate handles first. It must be async-signal-safe.
    pub die: extern "C" fn(libc::c_int),
}

/// A VM whose configuration is checked and whose boot files are open. It holds nothing that needs cleanup.
pub struct NotStarted {
    config: Config,
    files: BootFiles,
}

/// A booted VM with its socket and its cgroup, both of which are removed on drop.
pub struct Instance {
    /// What the API acts on.
    pub vm: Arc<Vm>,
    options: LaunchOptions,
    _cgroup: Option<Own>,
    _claim: Claim,
}

impl NotStarted {
    /// Opens the kernel and the initrd. If one is a pipe, this blocks until its writer has finished.
    pub fn new(config: Config) -> anyhow::Result<Self> {
        // A write past `ulimit -f` is then an I/O error, and does not end the process.
        // SAFETY: ignoring a signal runs no code.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        Ok(Self { files: BootFiles::open(&config.machine.boot)?, config })
    }

    /// Claims the VM's name, and boots its machine up to the first instruction. Call this before
    /// the process has other threads, since Landlock restricts only the calling thread and threads
    /// started later.
    pub async fn boot(
        self,
        options: LaunchOptions,
        console_output: Box<dyn Write + Send>,
    ) -> anyhow::Result<Instance> {
        let (Self { config, files }, runtime) = (self, RuntimeDir::open()?);
        let claim = Claim::new(&runtime, &config.name, options.api_socket.as_deref())?;
        let metrics = options.metrics_address.as_deref().map(server::bind_metrics).transpose()?;
        // Enter the cgroup before mapping RAM, because a page stays charged to the cgroup that
        // first touched it.
        let enter = |parent| Own::enter(parent, &config.name.to_string());
        let cgroup = options.cgroup_parent.as_deref().map(enter).transpose()?;
        if options.is_confined {
            confine::restrict_files(&config.machine, &runtime, cgroup.as_ref())?;
        }

        start_blocking_thread().await.map_err(explain_task_limit)?;
        let machine =
            Machine::build(&config.machine, console_output).and_then(|machine| machine.boot(files));
        let machine = machine.map_err(explain_task_limit)?;
        let (memory, cpus) = (Size(config.machine.memory.size), config.machine.cpus);
        tracing::info!(
            "starting {} with {memory} and {cpus} vCPU{}",
            config.name,
            if cpus == 1 { "" } else { "s" }
        );

        let vm = Vm::new(config, machine);
        server::serve_unix(claim.listener()?, routes::api(Arc::clone(&vm)))?;
        if let Some(listener) = metrics {
            server::serve_tcp(listener, routes::metrics_only(Arc::clone(&vm)))?;
        }
        Ok(Instance { vm, options, _cgroup: cgroup, _claim: claim })
    }
}

impl Instance {
    /// Runs `prepare`, which is the last chance to do what seccomp forbids, and then starts the guest.
    pub fn start<T>(&self, prepare: impl FnOnce(&Arc<Vm>) -> io::Result<T>) -> anyhow::Result<T> {
        let prepared = prepare(&self.vm).map_err(|error| explain_task_limit(error.into()))?;
        if self.vm.config.machine.memory.backing == Backing::Hugetlb {
            ebb_machine::retry_bus_errors(&self.vm.machine.ram, self.options.die)?;
        }
        if self.options.is_confined {
            confine::restrict_system_calls(self.options.die)?;
        }
        self.vm.machine.resume();
        Ok(prepared)
    }

    /// Stops the guest, and lets the devices complete their requests. This can block for as long as
    /// a device is stuck in host I/O.
    pub async fn shut_down(&self) {
        Arc::clone(&self.vm).transition(Machine::shut_down).await;
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.vm.change(|settings| settings.protection.end());
    }
}

/// tokio panics if it needs a blocking thread, has none, and cannot start one. So one is started now, and kept.
async fn start_blocking_thread() -> anyhow::Result<()> {
    let probe = std::thread::Builder::new().spawn(rustix::thread::gettid)?;
    let task =
        PathBuf::from(format!("/proc/self/task/{}", probe.join().expect("gettid does not panic")));
    // A thread counts against the task limit until the kernel releases it, shortly after the join.
    let started = Instant::now();
    while task.exists() && started.elapsed() < Duration::from_secs(1) {
        std::thread::yield_now();
    }
    Ok(tokio::task::spawn_blocking(|| ()).await?)
}

/// While a guest is set up, `EAGAIN` means that a thread could not be started.
fn explain_task_limit(error: anyhow::Error) -> anyhow::Error {
    match error.root_cause().downcast_ref::<io::Error>() {
        Some(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
            anyhow::anyhow!("cannot start a thread: {cause}; {TASK_LIMIT_REMEDY}")
        }
        _ => error,
    }
}
