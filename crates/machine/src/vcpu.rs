//! The vCPU threads. Each owns its vCPU file descriptor, and handles commands between `KVM_RUN`
//! calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, ensure};
use ebb_memory::{Backing, GuestRam};
use kvm_ioctls::{VcpuExit, VcpuFd};
use tokio::sync::SetOnce;
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};

use crate::arch::{self, SharedTsc, StateAccess, VcpuState};
use crate::bus::Bus;
use crate::exit::{Event, Exit};
use crate::hugetlb_wait::{self, SpinDetector};

/// What a user can do when a thread cannot be started.
pub const TASK_LIMIT_REMEDY: &str =
    "raise the limit on tasks: pids.max in its cgroup, TasksMax= in its unit, or ulimit -u";

/// A signal that arrives just before a thread enters `KVM_RUN` does not interrupt it. So the signal
/// is repeated this often until the thread replies.
const SIGNAL_PERIOD: Duration = Duration::from_millis(1);

/// A command for a vCPU's thread. Each one that has a reply carries the channel for it.
enum Command {
    Resume,
    Pause(Sender<()>),
    GetState(Sender<anyhow::Result<VcpuState>>),
    SetState(Box<VcpuState>, Arc<SharedTsc>, Sender<anyhow::Result<()>>),
}

struct Shared {
    bus: Arc<Bus>,
    /// Keeps RAM mapped for as long as a vCPU can run.
    ram: Arc<GuestRam>,
    state_access: StateAccess,
    exit: SetOnce<Exit>,
}

/// A guest's vCPUs. They start paused, and their threads end soon after this is dropped.
pub struct Vcpus {
    shared: Arc<Shared>,
    threads: Vec<(Sender<Command>, JoinHandle<()>)>,
    is_running: AtomicBool,
}

impl Vcpus {
    pub fn spawn(
        fds: Vec<VcpuFd>,
        bus: Arc<Bus>,
        ram: Arc<GuestRam>,
        state_access: StateAccess,
    ) -> anyhow::Result<Self> {
        // The signal's only purpose is to interrupt `KVM_RUN`.
        extern "C" fn ignore(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
        register_signal_handler(SIGRTMIN(), ignore)?;

        let shared = Arc::new(Shared { bus, ram, state_access, exit: SetOnce::new() });
        let threads = fds.into_iter().enumerate().map(|(id, fd)| {
            let (sender, commands) = mpsc::channel();
            let vcpu = Vcpu { id, fd, shared: Arc::clone(&shared), spin_detector: None };
            let thread =
                thread::Builder::new().name(format!("vcpu{id}")).spawn(move || vcpu.run(&commands));
            thread.map(|thread| (sender, thread))
        });
        let threads = threads.collect::<Result<_, _>>().context("cannot start a vCPU's thread")?;
        Ok(Self { shared, threads, is_running: AtomicBool::new(false) })
    }

    pub fn resume(&self) {
        self.is_running.store(true, SeqCst);
        // Sending cannot fail, since a thread keeps its receiver for as long as the sender exists.
        self.threads.iter().for_each(|(sender, _)| drop(sender.send(Command::Resume)));
    }

    /// Returns once no vCPU is running.
    pub fn pause(&self) {
        self.is_running.store(false, SeqCst);
        self.request(|_, reply| Command::Pause(reply));
    }

    pub fn is_running(&self) -> bool {
        self.is_running.load(SeqCst)
    }

    pub fn cpu_time(&self) -> Duration {
        let of_thread = |thread: &JoinHandle<()>| {
            let mut clock = 0;
            let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
            // SAFETY: the thread has not been joined, so its handle is valid. Each call writes only
            // to the one value that it is given.
            unsafe {
                if libc::pthread_getcpuclockid(thread.pthread_handle(), &raw mut clock) == 0 {
                    libc::clock_gettime(clock, &raw mut time);
                }
            }
            Duration::from_nanos((time.tv_sec * 1_000_000_000 + time.tv_nsec).cast_unsigned())
        };
        self.threads.iter().map(|(_, thread)| of_thread(thread)).sum()
    }

    pub fn states(&self) -> anyhow::Result<Vec<VcpuState>> {
        ensure!(!self.is_running(), "the vCPUs must be paused for their state to be read");
        self.request(|_, reply| Command::GetState(reply)).into_iter().collect()
    }

    pub fn set_states(&self, states: &[VcpuState]) -> anyhow::Result<()> {
        ensure!(!self.is_running(), "the vCPUs must be paused for their state to be set");
        let cpus = self.threads.len();
        ensure!(
            states.len() == cpus,
            "there are states for {} vCPUs, and the machine has {cpus}",
            states.len()
        );
        let tsc = Arc::new(SharedTsc::new(states));
        self.request(|id, reply| {
            Command::SetState(Box::new(states[id].clone()), Arc::clone(&tsc), reply)
        })
        .into_iter()
        .collect()
    }

    /// Records how the guest has ended, unless that is recorded already.
    pub fn end(&self, exit: Exit) {
        let _ = self.shared.exit.set(exit);
    }

    pub async fn exited(&self) -> Exit {
        self.shared.exit.wait().await.clone()
    }

    /// Sends a command to every vCPU, interrupts those that are in the guest, and returns their
    /// replies.
    fn request<T>(&self, command: impl Fn(usize, Sender<T>) -> Command) -> Vec<T> {
        let sent = self.threads.iter().enumerate().map(|(id, (sender, thread))| {
            let (reply, replies) = mpsc::channel();
            drop(sender.send(command(id, reply)));
            // This fails only for a thread that has ended.
            let _ = thread.kill(SIGRTMIN());
            (thread, replies)
        });
        let wait = |(thread, replies): (&JoinHandle<()>, Receiver<T>)| loop {
            match replies.recv_timeout(SIGNAL_PERIOD) {
                Ok(reply) => break reply,
                Err(RecvTimeoutError::Timeout) => drop(thread.kill(SIGRTMIN())),
                Err(RecvTimeoutError::Disconnected) => panic!("a vCPU's thread has panicked"),
            }
        };
        // Send to all the vCPUs before waiting for any, so that they act in parallel.
        let sent: Vec<_> = sent.collect();
        sent.into_iter().map(wait).collect()
    }
}

impl Drop for Vcpus {
    fn drop(&mut self) {
        // A thread inside `KVM_RUN` would never notice that its channel has closed.
        if self.is_running() {
            self.pause();
        }
    }
}

struct Vcpu {
    id: usize,
    fd: VcpuFd,
    shared: Arc<Shared>,
    /// Present only if guest RAM is on hugetlb, and the kernel has the statistics that it needs.
    spin_detector: Option<SpinDetector>,
}

impl Vcpu {
    fn run(mut self, commands: &Receiver<Command>) {
        if self.uses_hugetlb() {
            self.spin_detector = SpinDetector::start(&self.fd, SIGRTMIN());
        }
        let mut is_running = false;
        loop {
            let command = if is_running && !self.shared.exit.initialized() {
                commands.try_recv()
            } else {
                commands.recv().map_err(TryRecvError::from)
            };
            // Sending a reply fails only if the receiver has stopped waiting.
            match command {
                Err(TryRecvError::Empty) => {
                    self.run_once();
                }
                Err(TryRecvError::Disconnected) => return,
                Ok(Command::Resume) => is_running = true,
                Ok(Command::Pause(reply)) => {
                    if is_running {
                        is_running = false;
                        self.quiesce();
                    }
                    let _ = reply.send(());
                }
                Ok(Command::GetState(reply)) => {
                    drop(reply.send(self.shared.state_access.get(&self.fd)))
                }
                Ok(Command::SetState(state, tsc, reply)) => {
                    let outcome = self.shared.state_access.set(&self.fd, &state, &tsc);
                    arch::announce_pause(&self.fd);
                    drop(reply.send(outcome));
                }
            }
        }
    }

    /// Completes any MMIO or port access that is in progress, before a pause.
    ///
    /// KVM completes such an access only in the next `KVM_RUN`, and until then the registers are
    /// stale. With `immediate_exit`, KVM completes the access and runs no further instruction.
    fn quiesce(&mut self) {
        self.fd.set_kvm_immediate_exit(1);
        while !self.shared.exit.initialized() && self.run_once() {}
        self.fd.set_kvm_immediate_exit(0);
        arch::announce_pause(&self.fd);
    }

    /// Calls `KVM_RUN` once and handles the exit. Returns whether it was an MMIO or port access.
    fn run_once(&mut self) -> bool {
        let bus = &self.shared.bus;
        let outcome = self.fd.run();
        let is_access = matches!(
            outcome,
            Ok(VcpuExit::IoIn(..)
                | VcpuExit::IoOut(..)
                | VcpuExit::MmioRead(..)
                | VcpuExit::MmioWrite(..))
        );
        let exit = match outcome {
            Ok(VcpuExit::IoIn(port, data)) => {
                bus.ports.read(port, data);
                None
            }
            Ok(VcpuExit::IoOut(port, data)) => {
                bus.ports.write(port, data).map(|event| bus.exit_for(event))
            }
            Ok(VcpuExit::MmioRead(address, data)) => {
                bus.read_mmio(address, data);
                None
            }
            Ok(VcpuExit::MmioWrite(address, data)) => {
                bus.write_mmio(address, data);
                None
            }
            Ok(VcpuExit::Shutdown) => Some(bus.exit_for(Event::TripleFault)),
            Ok(VcpuExit::InternalError) => {
                Some(Exit::Failed(arch::explain_internal_error(&mut self.fd)))
            }
            Ok(VcpuExit::Intr) => None,
            Ok(VcpuExit::MemoryFault { .. }) => self.wait_for_page(),
            Ok(other) => {
                let reason = format!(
                    "KVM stopped the guest for a reason that ebb does not handle: {other:?}"
                );
                Some(Exit::Failed(reason))
            }
            Err(error) => self.handle_error(error),
        };
        if let Some(exit) = exit {
            // If several vCPUs end the guest, the first one's reason stands.
            let _ = self.shared.exit.set(exit);
        }
        is_access
    }

    /// Handles an error from `KVM_RUN`. Returns the guest's exit if the error is fatal.
    fn handle_error(&mut self, error: kvm_ioctls::Error) -> Option<Exit> {
        let reason = match error.errno() {
            libc::EINTR if !self.spin_detector.as_mut().is_some_and(SpinDetector::is_spinning) => {
                return None;
            }
            libc::EINTR | libc::EFAULT => return self.wait_for_page(),
            // A secondary vCPU gets this whenever it is woken before the guest has started it.
            libc::EAGAIN if self.id > 0 => {
                thread::sleep(SIGNAL_PERIOD);
                return None;
            }
            // KVM starts a thread of its own in this process when the guest first runs.
            libc::EAGAIN => {
                format!("KVM cannot start its worker thread: {error}; {TASK_LIMIT_REMEDY}")
            }
            _ => format!("KVM cannot run the guest: {error}; the host's kernel log may say why"),
        };
        Some(Exit::Failed(reason))
    }

    fn uses_hugetlb(&self) -> bool {
        self.shared.ram.options().backing == Backing::Hugetlb
    }

    /// Handles a guest page fault that the host could not serve. With hugetlb this sleeps before
    /// the vCPU tries again. With any other backing the failure ends the guest.
    fn wait_for_page(&self) -> Option<Exit> {
        if !self.uses_hugetlb() {
            return Some(Exit::Failed(
                "the host cannot supply a page of guest RAM; its kernel log may say why".into(),
            ));
        }
        hugetlb_wait::warn_once();
        thread::sleep(hugetlb_wait::RETRY_PERIOD);
        None
    }
}
