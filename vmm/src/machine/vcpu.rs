//! The vCPU threads.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Context;
use ebb_memory::{Backing, GuestRam};
use kvm_bindings::KVM_INTERNAL_ERROR_EMULATION;
use kvm_ioctls::{VcpuExit, VcpuFd};
use parking_lot::{Condvar, Mutex};
use tokio::sync::SetOnce;
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};

use super::Exit;
use super::bus::Bus;
use super::exit::Event;
use super::pool_wait::{self, SpinDetector};

/// A signal that comes just before a thread enters the guest is lost, so it is sent again this often.
const KICK_PERIOD: Duration = Duration::from_millis(1);

struct Shared {
    bus: Arc<Bus>,
    /// Keeps RAM mapped for as long as a vCPU can run.
    ram: Arc<GuestRam>,
    gate: Mutex<Gate>,
    gate_changed: Condvar,
    exit: SetOnce<Exit>,
}

#[derive(Default)]
struct Gate {
    is_open: bool,
    /// Threads that are past the gate.
    inside: usize,
}

/// A guest's vCPUs. They start paused.
pub struct Vcpus {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

impl Vcpus {
    pub fn spawn(vcpus: Vec<VcpuFd>, bus: Arc<Bus>, ram: Arc<GuestRam>) -> anyhow::Result<Self> {
        // The signal's only purpose is to interrupt `KVM_RUN`.
        extern "C" fn ignore(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
        register_signal_handler(SIGRTMIN(), ignore)?;

        let shared = Arc::new(Shared {
            bus,
            ram,
            gate: Mutex::default(),
            gate_changed: Condvar::new(),
            exit: SetOnce::new(),
        });
        let threads = vcpus.into_iter().enumerate().map(|(id, vcpu)| {
            let shared = Arc::clone(&shared);
            thread::Builder::new().name(format!("vcpu{id}")).spawn(move || shared.run(id, vcpu))
        });
        let threads = threads.collect::<Result<_, _>>().context("cannot start a vCPU's thread")?;
        Ok(Self { shared, threads })
    }

    pub fn resume(&self) {
        self.shared.gate.lock().is_open = true;
        self.shared.gate_changed.notify_all();
    }

    /// Returns once no vCPU is running.
    pub fn pause(&self) {
        let mut gate = self.shared.gate.lock();
        gate.is_open = false;
        while gate.inside > 0 {
            // This fails only for a thread that has ended.
            for thread in &self.threads {
                let _ = thread.kill(SIGRTMIN());
            }
            self.shared.gate_changed.wait_for(&mut gate, KICK_PERIOD);
        }
    }

    pub fn is_running(&self) -> bool {
        self.shared.gate.lock().is_open
    }

    /// Says how the guest has ended, unless something else has said so first.
    pub fn end(&self, exit: Exit) {
        let _ = self.shared.exit.set(exit);
    }

    pub async fn exited(&self) -> Exit {
        self.shared.exit.wait().await.clone()
    }
}

impl Shared {
    fn run(&self, id: usize, mut vcpu: VcpuFd) {
        let mut spins =
            self.uses_hugetlb().then(|| SpinDetector::start(&vcpu, SIGRTMIN())).flatten();
        while !self.exit.initialized() {
            let mut gate = self.gate.lock();
            self.gate_changed.wait_while(&mut gate, |gate| !gate.is_open);
            gate.inside += 1;
            drop(gate);

            while self.gate.lock().is_open && !self.exit.initialized() {
                if let Some(exit) = self.step(id, &mut vcpu, spins.as_mut()) {
                    // The first vCPU to end the guest says how it ended.
                    let _ = self.exit.set(exit);
                }
            }
            // Linux would take the pause for a lock-up. A guest without kvmclock makes this fail.
            let _ = vcpu.kvmclock_ctrl();
            self.gate.lock().inside -= 1;
            self.gate_changed.notify_all();
        }
    }

    fn step(&self, id: usize, vcpu: &mut VcpuFd, spins: Option<&mut SpinDetector>) -> Option<Exit> {
        let failed = |reason| Some(Exit::Failed(reason));
        match vcpu.run() {
            Ok(VcpuExit::IoIn(port, data)) => self.bus.read_port(port, data),
            Ok(VcpuExit::IoOut(port, data)) => {
                return self.bus.write_port(port, data).map(|event| self.bus.exit_for(event));
            }
            Ok(VcpuExit::MmioRead(address, data)) => self.bus.read_memory(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => self.bus.write_memory(address, data),
            Ok(VcpuExit::Shutdown) => return Some(self.bus.exit_for(Event::TripleFault)),
            Ok(VcpuExit::InternalError) => return failed(explain_internal_error(vcpu)),
            Ok(VcpuExit::Intr) => {}
            Err(error) if error.errno() == libc::EINTR => {
                if spins.is_some_and(SpinDetector::is_spinning) {
                    return self.out_of_pages();
                }
            }
            // A secondary vCPU gets this each time that it is woken before the guest has started it.
            Err(error) if error.errno() == libc::EAGAIN && id > 0 => thread::sleep(KICK_PERIOD),
            // KVM starts a thread of its own in this process when the guest first runs.
            Err(error) if error.errno() == libc::EAGAIN => {
                return failed(format!(
                    "KVM cannot start its worker thread: {error}; {}",
                    super::TASK_LIMIT_REMEDY
                ));
            }
            Ok(VcpuExit::MemoryFault { .. }) => return self.out_of_pages(),
            Err(error) if error.errno() == libc::EFAULT => return self.out_of_pages(),
            Ok(other) => {
                return failed(format!(
                    "KVM stopped the guest for a reason that ebb does not handle: {other:?}"
                ));
            }
            Err(error) => {
                return failed(format!(
                    "KVM cannot run the guest: {error}; the host's kernel log may say why"
                ));
            }
        }
        None
    }

    fn uses_hugetlb(&self) -> bool {
        self.ram.options().backing == Backing::Hugetlb
    }

    fn out_of_pages(&self) -> Option<Exit> {
        if !self.uses_hugetlb() {
            return Some(Exit::Failed(
                "the host cannot supply a page of guest RAM; its kernel log may say why".into(),
            ));
        }
        pool_wait::warn_once();
        thread::sleep(pool_wait::RETRY_PERIOD);
        None
    }
}

fn explain_internal_error(vcpu: &mut VcpuFd) -> String {
    // SAFETY: the exit reason says that this member of the union is the valid one.
    let kind = unsafe { vcpu.get_kvm_run().__bindgen_anon_1.internal.suberror };
    let address = vcpu.get_regs().map_or(0, |registers| registers.rip);
    if kind != KVM_INTERNAL_ERROR_EMULATION {
        format!(
            "KVM hit internal error {kind} with the guest at {address:#x}; the host's kernel log may say why"
        )
    } else if super::kvm::has_hardware_support() {
        format!(
            "KVM cannot emulate the guest's instruction at {address:#x}: most likely the guest jumped outside \
             its RAM or used a vector instruction on a device; check the kernel and its --memory"
        )
    } else {
        format!(
            "KVM cannot emulate the guest's instruction at {address:#x}: {}",
            super::NO_HARDWARE_SUPPORT
        )
    }
}
