//! Ending a guest without losing what it has written.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ebb_init::{Feature, Request};
use ebb_machine::arch::Keys;
use ebb_machine::{Boot, Exit, Machine};
use tokio::time::{sleep, timeout};

use super::Vm;

pub(crate) const STOPPED_BY_FORCE: &str = "the guest was stopped by force";
const UNWRITTEN: &str =
    "the guest has not finished writing out its disks, so they may lack its last writes";

/// A button is pressed again after this, because a guest that is still booting misses it.
pub const PRESS_PERIOD: Duration = Duration::from_secs(2);
/// How long a guest without ebb's init gets to shut down after a signal.
const BUTTON_TIMEOUT: Duration = Duration::from_secs(30);
/// The power button alone is tried for this fraction of the time. After that, Ctrl-Alt-Del is sent too.
const BUTTON_SHARE: u32 = 3;
/// The disks count as quiet once the guest has written nothing for this long.
const QUIET_TIME: Duration = Duration::from_secs(1);
/// The init has stalled once it has written nothing for this long. It first gives its processes 10 s to end.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a guest that keeps writing gets after each SysRq key.
const SYSRQ_TIMEOUT: Duration = Duration::from_secs(15);
/// A sync that has anything to write has started on it within this time.
const SYNC_START_TIME: Duration = Duration::from_millis(500);
/// A hostile guest can write for ever.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(300);

/// How far the shutdown of a VM has got.
#[derive(Default)]
pub(crate) struct ShutdownState {
    is_asked_to_stop: AtomicBool,
    /// Why ebb is ending the guest by force.
    forced_because: OnceLock<&'static str>,
    is_flushing: AtomicBool,
    /// Whether a key press is waiting for the guest to write out its cache.
    is_syncing: AtomicBool,
}

impl ShutdownState {
    pub fn is_flushing(&self) -> bool {
        self.is_flushing.load(Relaxed)
    }

    pub fn forced_because(&self) -> Option<&'static str> {
        self.forced_because.get().copied()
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

    /// Asks the init to end every process and power off, and returns without waiting for that.
    pub(crate) async fn ask_init_to_shut_down(self: &Arc<Self>) {
        self.resume_if_paused().await;
        if !self.shutdown.is_asked_to_stop.swap(true, Relaxed) {
            let vm = Arc::clone(self);
            tokio::spawn(async move { vm.call_init(&Request::ShutDown).await.is_ok() });
        }
    }

    async fn resume_if_paused(self: &Arc<Self>) {
        // Resuming waits for every device, and a disk of a running guest may be in a long sync.
        if !self.machine.is_running() {
            Arc::clone(self).transition(Machine::resume).await;
        }
    }

    /// Whether ending the guest at once could lose writes that it can be asked to save.
    pub fn needs_shutdown(&self) -> bool {
        let is_kernel = matches!(self.config.machine.boot, Boot::Kernel { .. });
        // Orchestrators expect Firecracker to end at once.
        is_kernel && self.config.has_lasting_disks() && self.config.firecracker_id.is_none()
    }

    /// Starts to end the guest: by [`Self::shut_down`] if it needs that, and otherwise at once.
    pub fn end(self: &Arc<Self>, reason: &'static str) {
        if self.needs_shutdown() { self.shut_down(reason) } else { self.force_off(reason) }
    }

    /// Starts an orderly shutdown, which ends by force if it takes too long. `reason` is why ebb is ending the guest.
    pub fn shut_down(self: &Arc<Self>, reason: &'static str) {
        let vm = Arc::clone(self);
        tokio::spawn(async move {
            let run_out_of_time = async {
                if vm.config.has_init() {
                    vm.ask_init_to_shut_down().await;
                    vm.wait_for_stall(|| false).await;
                } else {
                    let _ = timeout(BUTTON_TIMEOUT, vm.press_buttons()).await;
                }
            };
            tokio::select! {
                _ = vm.machine.exited() => {}
                () = run_out_of_time => vm.force_off(reason),
            }
        });
    }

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

    /// Presses the power button, or Ctrl-Alt-Del in a guest that has none. A paused guest is resumed.
    pub(crate) async fn press_power_button(self: &Arc<Self>) {
        self.resume_if_paused().await;
        self.shutdown.is_asked_to_stop.store(true, Relaxed);
        match self.machine.has_power_button() {
            true => self.machine.press_power_button(),
            false => self.press_if_nothing_is_unwritten(Machine::press_power_button),
        }
    }

    /// A client that has not asked for a stop means these very keys, and gets them at once.
    pub(crate) fn press_ctrl_alt_del(self: &Arc<Self>) {
        let press = |machine: &Machine| machine.press(Keys::CtrlAltDel);
        if self.is_stopping() {
            self.press_if_nothing_is_unwritten(press)
        } else {
            press(&self.machine)
        }
    }

    /// Linux resets at once on Ctrl-Alt-Del unless its init handles those keys, and nothing tells which it will be. So
    /// the guest is synced twice, and `press` follows only if the second sync has found nothing to write. A guest that
    /// keeps writing is left for [`Self::force_off`], which loses nothing.
    fn press_if_nothing_is_unwritten(self: &Arc<Self>, press: fn(&Machine)) {
        if self.config.has_init() || !self.needs_shutdown() {
            return press(&self.machine);
        }
        if self.shutdown.is_syncing.swap(true, Relaxed) {
            return;
        }
        let vm = Arc::clone(self);
        tokio::spawn(async move {
            vm.press_and_wait(Keys::SysRqSync).await;
            let before = vm.written_bytes();
            vm.machine.press(Keys::SysRqSync);
            sleep(SYNC_START_TIME).await;
            let is_held_up =
                !vm.machine.is_running() || vm.machine.io.disk_health.waiting().is_some();
            if vm.written_bytes() == before && !is_held_up && vm.shutdown.forced_because().is_none()
            {
                press(&vm.machine);
                // A sync that met the reset would get I/O errors.
                sleep(PRESS_PERIOD).await;
            }
            vm.shutdown.is_syncing.store(false, Relaxed);
        });
    }

    /// Linux does not reply to SysRq, so it is taken to have finished once its disks are quiet.
    async fn press_and_wait(&self, keys: Keys) {
        self.machine.press(keys);
        sleep(QUIET_TIME).await;
        let written = || async { Some(self.written_bytes()) };
        let _ = timeout(SYSRQ_TIMEOUT, wait_for_quiet_disks(written)).await;
    }

    /// Ends the guest without waiting for its programs. It still gets to write out any disks that outlive it.
    pub fn force_off(self: &Arc<Self>, reason: &'static str) {
        if self.shutdown.forced_because.set(reason).is_err() {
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
                vm.press_and_wait(Keys::SysRqSync).await;
                vm.press_and_wait(Keys::SysRqUnmount).await;
                vm.machine.end(Exit::Failed(reason.into()));
            }
            vm.shutdown.is_flushing.store(false, Relaxed);
        });
    }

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

    /// Waits for an init that is shutting down, and ends the guest if it does not finish. A disk that is waiting for
    /// room gets as long as that takes, unless it is told to give up.
    pub async fn wait_for_flush(&self) {
        let is_waiting_for_room = || self.machine.io.disk_health.waiting().is_some();
        tokio::select! {
            _ = self.machine.exited() => {}
            () = self.wait_for_stall(is_waiting_for_room) => {
                self.machine.end(Exit::Failed(UNWRITTEN.into()));
            }
        }
    }

    /// Returns when the guest has stopped writing, or has run out of time. The time starts again while the guest is
    /// being saved, and while it `is_held_up`.
    async fn wait_for_stall(&self, is_held_up: impl Fn() -> bool) {
        let mut started = Instant::now();
        let mut last_write = started;
        while last_write.elapsed() < STALL_TIMEOUT && started.elapsed() < FLUSH_TIMEOUT {
            let before = self.written_bytes();
            sleep(QUIET_TIME).await;
            if is_held_up() || *self.is_saving.borrow() {
                started = Instant::now();
                last_write = started;
            } else if self.written_bytes() != before {
                last_write = Instant::now();
            }
        }
    }
}

/// Presses Ctrl-Alt-Del over and over, once the power button has had its share of `limit`. This never returns.
///
/// Firecracker's kernels have no driver for the button. The keys come second because a guest whose init does not
/// handle them resets at once. `written` gives the bytes written to the disks: a guest that is writing may be shutting
/// down already, and gets some more time.
pub async fn fall_back_to_ctrl_alt_del<W, P>(
    limit: Duration,
    written: impl Fn() -> W,
    press: impl Fn() -> P,
) where
    W: Future<Output = Option<u64>>,
    P: Future<Output = ()>,
{
    sleep(limit / BUTTON_SHARE).await;
    let _ = timeout(limit / BUTTON_SHARE, wait_for_quiet_disks(written)).await;
    loop {
        press().await;
        sleep(PRESS_PERIOD).await;
    }
}

async fn wait_for_quiet_disks<W: Future<Output = Option<u64>>>(written: impl Fn() -> W) {
    let mut before = written().await;
    while before.is_some() {
        sleep(QUIET_TIME).await;
        let now = written().await;
        if std::mem::replace(&mut before, now) == now {
            return;
        }
    }
}
