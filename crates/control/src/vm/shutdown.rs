//! Ending a guest without losing what it has written.
//!
//! An orderly shutdown asks ebb's init to power off, or else presses the power button and later
//! Ctrl-Alt-Del. If that takes too long, the guest is forced off. Even then a guest with persistent
//! disks first gets to flush them, through ebb's init or through SysRq.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ebb_init::{Feature, Request};
use ebb_machine::arch::Keys;
use ebb_machine::{Boot, Exit, Machine};
use tokio::time::{sleep, timeout};

use super::Vm;

pub(crate) const STOPPED_BY_FORCE: &str = "the guest was stopped by force";
const FLUSH_INCOMPLETE: &str =
    "the guest has not finished writing out its disks, so they may lack its last writes";

/// How often the power button or Ctrl-Alt-Del is pressed again, since a guest that is still booting
/// misses a press.
pub const PRESS_PERIOD: Duration = Duration::from_secs(2);
/// How long a guest without ebb's init gets to shut down after a signal.
const BUTTON_TIMEOUT: Duration = Duration::from_secs(30);
/// The time for a shutdown is divided into this many phases. The first has only the power button,
/// and the second ends early once the disks are quiet. Ctrl-Alt-Del is pressed too after that.
const PHASES: u32 = 3;
/// The disks count as quiet once the guest has written nothing for this long.
const QUIET_TIME: Duration = Duration::from_secs(1);
/// The init has stalled once it has written nothing for this long. It first gives its processes 10
/// s to end.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a guest that keeps writing gets after each SysRq key.
const SYSRQ_TIMEOUT: Duration = Duration::from_secs(15);
/// A sync that has anything to write starts writing within this time.
const SYNC_START_TIME: Duration = Duration::from_millis(500);
/// The longest wait for an init that keeps writing, since a hostile guest can write for ever.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(300);

/// How far the shutdown of a VM has got.
#[derive(Default)]
pub(crate) struct ShutdownState {
    is_asked_to_stop: AtomicBool,
    /// Why ebb is ending the guest by force.
    force_reason: OnceLock<&'static str>,
    /// Whether the guest has been forced off, and is writing out its disks first.
    is_flushing: AtomicBool,
    /// Whether a key press is waiting for the guest to write out its cache.
    is_syncing: AtomicBool,
}

impl ShutdownState {
    pub fn is_flushing(&self) -> bool {
        self.is_flushing.load(Relaxed)
    }

    pub fn force_reason(&self) -> Option<&'static str> {
        self.force_reason.get().copied()
    }
}

impl Vm {
    /// Whether the guest has been asked to shut down.
    pub fn is_stopping(&self) -> bool {
        self.shutdown.is_asked_to_stop.load(Relaxed)
    }

    fn written_bytes(&self) -> u64 {
        self.machine.io.disk_totals.written.load(Relaxed)
    }

    /// Asks the init to end the job and power off, and returns without waiting for that. `grace` is
    /// how long the job gets, if not the init's default.
    pub(crate) async fn ask_init_to_shut_down(self: &Arc<Self>, grace: Option<Duration>) {
        self.resume_if_paused().await;
        if !self.shutdown.is_asked_to_stop.swap(true, Relaxed) {
            let grace = grace.filter(|_| self.init_has(Feature::StopGrace));
            let request = grace.map_or(Request::ShutDown, Request::Stop);
            let vm = Arc::clone(self);
            tokio::spawn(async move { vm.call_init(&request).await.is_ok() });
        }
    }

    async fn resume_if_paused(self: &Arc<Self>) {
        // Resuming waits for every device, and a disk of a running guest may be in a long sync.
        if !self.machine.is_running() {
            Arc::clone(self).change_run_state(Machine::resume).await;
        }
    }

    /// Whether the guest needs an orderly shutdown, because ending it at once could lose writes to
    /// a persistent disk or a volume.
    pub fn needs_shutdown(&self) -> bool {
        let is_kernel = matches!(self.config.machine.boot, Boot::Kernel { .. });
        // Orchestrators expect Firecracker to end at once.
        is_kernel && self.config.has_persistent_storage() && self.config.firecracker_id.is_none()
    }

    /// Starts to end the guest: with [`Self::shut_down`] if it [needs that](Self::needs_shutdown),
    /// and otherwise at once.
    pub fn end(self: &Arc<Self>, reason: &'static str) {
        if self.needs_shutdown() { self.shut_down(reason) } else { self.force_off(reason) }
    }

    /// Starts an orderly shutdown, which ends by force if it takes too long. `reason` is why ebb is
    /// ending the guest.
    pub fn shut_down(self: &Arc<Self>, reason: &'static str) {
        let vm = Arc::clone(self);
        tokio::spawn(async move {
            let try_until_timeout = async {
                if vm.config.has_init() {
                    vm.ask_init_to_shut_down(None).await;
                    vm.wait_for_stall(|| false).await;
                } else {
                    let _ = timeout(BUTTON_TIMEOUT, vm.press_buttons()).await;
                }
            };
            tokio::select! {
                _ = vm.machine.exited() => {}
                () = try_until_timeout => vm.force_off(reason),
            }
        });
    }

    /// Presses the power button repeatedly, and later Ctrl-Alt-Del too. This never returns.
    async fn press_buttons(self: &Arc<Self>) {
        let power_button = async {
            loop {
                self.press_power_button().await;
                sleep(PRESS_PERIOD).await;
            }
        };
        let written = || async { Some(self.written_bytes()) };
        let press = || async { self.press_ctrl_alt_del() };
        tokio::join!(power_button, fall_back_to_ctrl_alt_del(BUTTON_TIMEOUT, written, press));
    }

    /// Presses the power button, or Ctrl-Alt-Del in a guest that has none. A paused guest is
    /// resumed.
    pub(crate) async fn press_power_button(self: &Arc<Self>) {
        self.resume_if_paused().await;
        self.shutdown.is_asked_to_stop.store(true, Relaxed);
        match self.machine.has_power_button() {
            true => self.machine.press_power_button(),
            false => self.press_once_synced(Machine::press_power_button),
        }
    }

    /// Presses Ctrl-Alt-Del. During a shutdown, the press waits for the guest to sync its disks, and
    /// ebb's init needs none. At any other time the client wants just these keys, so they are
    /// pressed at once.
    pub(crate) fn press_ctrl_alt_del(self: &Arc<Self>) {
        let press = |machine: &Machine| machine.press(Keys::CtrlAltDel);
        if !self.is_stopping() {
            press(&self.machine);
        } else if !self.config.has_init() {
            self.press_once_synced(press);
        }
    }

    /// Calls `press` once the guest has no dirty data to lose.
    ///
    /// Linux resets at once on Ctrl-Alt-Del unless its init handles those keys, and the host cannot
    /// tell whether it does. So the guest is synced twice with SysRq, and `press` follows only if
    /// the second sync writes nothing. A guest that keeps writing is left to [`Self::force_off`],
    /// which flushes its disks.
    fn press_once_synced(self: &Arc<Self>, press: fn(&Machine)) {
        if self.config.has_init() || !self.needs_shutdown() {
            return press(&self.machine);
        }
        if self.shutdown.is_syncing.swap(true, Relaxed) {
            return;
        }
        let vm = Arc::clone(self);
        tokio::spawn(async move {
            vm.press_sysrq(Keys::SysRqSync).await;
            let before = vm.written_bytes();
            vm.machine.press(Keys::SysRqSync);
            sleep(SYNC_START_TIME).await;
            // A guest that is paused, or whose disk is full, writes nothing even if it has dirty
            // data.
            let is_blocked =
                !vm.machine.is_running() || vm.machine.io.disk_health.waiting().is_some();
            if vm.written_bytes() == before && !is_blocked && vm.shutdown.force_reason().is_none() {
                press(&vm.machine);
                // Keep `is_syncing` set for a while, so that no new sync starts while the guest
                // resets. Such a sync would get I/O errors.
                sleep(PRESS_PERIOD).await;
            }
            vm.shutdown.is_syncing.store(false, Relaxed);
        });
    }

    /// Presses a SysRq key, and waits for its work to finish. Linux does not acknowledge SysRq, so
    /// the work is taken to be done once the disks are quiet.
    async fn press_sysrq(&self, keys: Keys) {
        self.machine.press(keys);
        sleep(QUIET_TIME).await;
        let written = || async { Some(self.written_bytes()) };
        let _ = timeout(SYSRQ_TIMEOUT, wait_for_quiet_disks(written)).await;
    }

    /// Ends the guest without waiting for its processes. A guest that [needs a
    /// shutdown](Self::needs_shutdown) still gets to write out its disks.
    pub fn force_off(self: &Arc<Self>, reason: &'static str) {
        if self.shutdown.force_reason.set(reason).is_err() {
            return;
        }
        if !self.needs_shutdown() {
            return self.machine.end(Exit::Failed(reason.into()));
        }
        self.shutdown.is_flushing.store(true, Relaxed);
        let vm = Arc::clone(self);
        tokio::spawn(async move {
            vm.resume_if_paused().await;
            if vm.config.has_init() {
                vm.flush_by_init().await;
            } else {
                vm.press_sysrq(Keys::SysRqSync).await;
                vm.press_sysrq(Keys::SysRqUnmount).await;
                vm.machine.end(Exit::Failed(reason.into()));
            }
            vm.shutdown.is_flushing.store(false, Relaxed);
        });
    }

    /// Ends a guest of ebb's init in good order, but gives its processes no time.
    pub async fn kill_and_flush(self: &Arc<Self>) {
        self.shutdown.is_asked_to_stop.store(true, Relaxed);
        self.resume_if_paused().await;
        self.flush_by_init().await;
    }

    /// Has the init kill every process and unmount the disks, and waits for that. An init from an
    /// old snapshot that lacks [`Feature::Kill`] is asked to shut down instead.
    async fn flush_by_init(&self) {
        self.machine.io.disk_health.give_up();
        let request = async {
            let can_kill = self.init_has(Feature::Kill);
            let _ =
                self.call_init(if can_kill { &Request::Kill } else { &Request::ShutDown }).await;
            std::future::pending().await
        };
        tokio::select! {
            () = request => {}
            () = self.wait_for_flush() => {}
        }
    }

    /// Waits for an init that is shutting down, and ends the guest if the init stalls. There is no
    /// timeout while a disk is waiting for room on the host, unless the disk is told to give up.
    pub async fn wait_for_flush(&self) {
        let is_waiting_for_room = || self.machine.io.disk_health.waiting().is_some();
        tokio::select! {
            _ = self.machine.exited() => {}
            () = self.wait_for_stall(is_waiting_for_room) => {
                self.machine.end(Exit::Failed(FLUSH_INCOMPLETE.into()));
            }
        }
    }

    /// Returns once the guest has written nothing for [`STALL_TIMEOUT`], or after [`FLUSH_TIMEOUT`]
    /// in all. Both timeouts restart while the guest is being saved, and while `is_blocked` says
    /// that the host keeps it from writing.
    async fn wait_for_stall(&self, is_blocked: impl Fn() -> bool) {
        let mut started = Instant::now();
        let mut last_write = started;
        while last_write.elapsed() < STALL_TIMEOUT && started.elapsed() < FLUSH_TIMEOUT {
            let before = self.written_bytes();
            sleep(QUIET_TIME).await;
            if is_blocked() || *self.is_saving.borrow() {
                started = Instant::now();
                last_write = started;
            } else if self.written_bytes() != before {
                last_write = Instant::now();
            }
        }
    }
}

/// Presses Ctrl-Alt-Del repeatedly, once the power button alone has had a third of `limit`. This
/// never returns.
///
/// The keys are needed because Firecracker's kernels have no driver for the power button. They come
/// second because a guest whose init does not handle them resets at once. `written` returns the
/// bytes that the guest has written to its disks. A guest that is writing may be shutting down
/// already, so it gets up to another third of `limit`.
pub async fn fall_back_to_ctrl_alt_del<W, P>(
    limit: Duration,
    written: impl Fn() -> W,
    press: impl Fn() -> P,
) where
    W: Future<Output = Option<u64>>,
    P: Future<Output = ()>,
{
    sleep(limit / PHASES).await;
    let _ = timeout(limit / PHASES, wait_for_quiet_disks(written)).await;
    loop {
        press().await;
        sleep(PRESS_PERIOD).await;
    }
}

/// Returns once `written` has not changed for [`QUIET_TIME`], or is unknown.
async fn wait_for_quiet_disks<W: Future<Output = Option<u64>>>(written: impl Fn() -> W) {
    let mut before = written().await;
    while before.is_some() {
        sleep(QUIET_TIME).await;
        let now = written().await;
        if now == before {
            return;
        }
        before = now;
    }
}
