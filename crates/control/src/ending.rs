//! Ending a guest without losing what it has written, and saying how it has ended.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ebb_api::{Ending, EndingKind};
use ebb_init::Request;
use ebb_machine::arch::Keys;
use ebb_machine::{Boot, Exit, Machine};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::Vm;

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
/// A hostile guest can write for ever.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(300);
/// Each client that waits for the ending holds a descriptor.
const MAX_WATCHERS: usize = 256;
const ANNOUNCE_TIMEOUT: Duration = Duration::from_secs(1);

/// How far the ending of a VM has got.
#[derive(Default)]
pub(crate) struct EndingState {
    is_asked_to_stop: AtomicBool,
    /// Why ebb is ending the guest by force.
    forced_because: OnceLock<&'static str>,
    is_flushing: AtomicBool,
    /// Whether a key press is waiting for the guest to write out its cache.
    is_syncing: AtomicBool,
    announced: watch::Sender<Option<Ending>>,
}

impl EndingState {
    pub fn is_flushing(&self) -> bool {
        self.is_flushing.load(Relaxed)
    }
}

/// A client's place among those that are told of the ending. It has none if there are too many.
pub(crate) struct Watcher(Option<watch::Receiver<Option<Ending>>>);

impl Watcher {
    /// Writes the ending as JSON once there is one, unless the client hangs up first.
    pub async fn tell(self, mut client: impl AsyncRead + AsyncWrite + Unpin) {
        let Some(mut announced) = self.0 else { return };
        let json = tokio::select! {
            Ok(ending) = announced.wait_for(Option::is_some) => serde_json::to_vec(&*ending),
            _ = client.read_u8() => return,
        };
        let _ = client.write_all(&json.unwrap_or_default()).await;
    }
}

impl Vm {
    /// Whether its init has been asked to shut down.
    pub fn is_stopping(&self) -> bool {
        self.ending.is_asked_to_stop.load(Relaxed)
    }

    /// Asks the init to end every process and power off, and returns without waiting for that.
    pub(crate) async fn ask_init_to_shut_down(self: &Arc<Self>) {
        self.resume_if_paused().await;
        if !self.ending.is_asked_to_stop.swap(true, Relaxed) {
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
            if vm.config.has_init {
                vm.ask_init_to_shut_down().await;
                vm.wait_while_it_writes(|| false).await;
            } else {
                let _ = timeout(BUTTON_TIMEOUT, vm.press_buttons()).await;
            }
            vm.force_off(reason);
        });
    }

    async fn press_buttons(self: &Arc<Self>) {
        let power_button = async {
            loop {
                self.press_power_button().await;
                sleep(PRESS_PERIOD).await;
            }
        };
        let written = || async { Some(self.machine.disk_totals.written.load(Relaxed)) };
        let press = || async { self.machine.press(Keys::CtrlAltDel) };
        tokio::join!(power_button, fall_back_to_ctrl_alt_del(BUTTON_TIMEOUT, written, press));
    }

    /// Presses the power button, or Ctrl-Alt-Del in a guest that has none. A paused guest is resumed.
    ///
    /// Ctrl-Alt-Del also follows if the button has no effect, and Linux resets at once unless its init handles those
    /// keys. So each press has the guest write out its cache too.
    pub(crate) async fn press_power_button(self: &Arc<Self>) {
        self.resume_if_paused().await;
        if !self.needs_shutdown() {
            self.machine.press_power_button();
        } else if self.machine.has_power_button() {
            self.machine.press_power_button();
            self.machine.press(Keys::SysRqSync);
        } else if !self.ending.is_syncing.swap(true, Relaxed) {
            let vm = Arc::clone(self);
            tokio::spawn(async move {
                vm.press_and_wait(Keys::SysRqSync).await;
                if vm.machine.is_running() && vm.ending.forced_because.get().is_none() {
                    vm.machine.press_power_button();
                }
                vm.ending.is_syncing.store(false, Relaxed);
            });
        }
    }

    /// Linux does not reply to SysRq, so it is taken to have finished once its disks are quiet.
    async fn press_and_wait(&self, keys: Keys) {
        self.machine.press(keys);
        sleep(QUIET_TIME).await;
        let written = || async { Some(self.machine.disk_totals.written.load(Relaxed)) };
        let _ = timeout(SYSRQ_TIMEOUT, wait_for_quiet_disks(written)).await;
    }

    /// Ends the guest without waiting for its programs. It still gets to write out any disks that outlive it.
    pub fn force_off(self: &Arc<Self>, reason: &'static str) {
        if self.ending.forced_because.set(reason).is_err() {
            return;
        }
        if !self.needs_shutdown() {
            return self.machine.end(Exit::Failed(reason.into()));
        }
        self.ending.is_flushing.store(true, Relaxed);
        let vm = Arc::clone(self);
        tokio::spawn(async move {
            vm.resume_if_paused().await;
            if vm.config.has_init {
                vm.flush_by_init().await;
            } else {
                vm.press_and_wait(Keys::SysRqSync).await;
                vm.press_and_wait(Keys::SysRqUnmount).await;
                vm.machine.end(Exit::Failed(reason.into()));
            }
            vm.ending.is_flushing.store(false, Relaxed);
        });
    }

    async fn flush_by_init(&self) {
        self.machine.disk_health.give_up();
        let request = async {
            // The init in a snapshot of the first release knows only the second request.
            if self.call_init(&Request::Kill).await.is_err() {
                let _ = self.call_init(&Request::ShutDown).await;
            }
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
        self.wait_while_it_writes(|| self.machine.disk_health.waiting().is_some()).await;
        self.machine.end(Exit::Failed(UNWRITTEN.into()));
    }

    /// Returns when the guest has ended, has stalled, or has run out of time. The time starts again while the guest
    /// is being saved, and while it `is_held_up`.
    async fn wait_while_it_writes(&self, is_held_up: impl Fn() -> bool) {
        let written = || self.machine.disk_totals.written.load(Relaxed);
        let run_out_of_time = async {
            let mut started = Instant::now();
            let mut last_write = started;
            while last_write.elapsed() < STALL_TIMEOUT && started.elapsed() < FLUSH_TIMEOUT {
                let before = written();
                sleep(QUIET_TIME).await;
                if is_held_up() || *self.is_saving.borrow() {
                    started = Instant::now();
                    last_write = started;
                } else if written() != before {
                    last_write = Instant::now();
                }
            }
        };
        tokio::select! {
            _ = self.machine.exited() => {}
            () = run_out_of_time => {}
        }
    }

    pub(crate) fn watch_ending(&self) -> Watcher {
        let announced = &self.ending.announced;
        Watcher((announced.receiver_count() < MAX_WATCHERS).then(|| announced.subscribe()))
    }

    /// Call this once the devices have stopped, since they can still fail until then.
    pub(crate) async fn announce_ending(&self, exit: Exit) -> Ending {
        let ending = self.explain(exit);
        self.ending.announced.send_replace(Some(ending.clone()));
        let _ = timeout(ANNOUNCE_TIMEOUT, self.ending.announced.closed()).await;
        ending
    }

    fn explain(&self, exit: Exit) -> Ending {
        let ending = |kind, message: &str| Ending { kind, message: message.into() };
        let health = &self.machine.disk_health;
        // A guest with its own init system has had the I/O error, and has logs to report it in.
        let lost_writes = health.waiting().or(health.failure().filter(|_| self.config.has_init));
        let forced_because = self.ending.forced_because.get().copied();
        match (exit, self.machine.console().panic_line(), lost_writes) {
            // Without `panic=1`, Linux hangs after a panic until it is ended by force.
            (Exit::Panic | Exit::Failed(_), Some(line), _) => {
                ending(EndingKind::Panicked, &format!("the guest crashed with a panic: {line}"))
            }
            (Exit::Panic, None, _) => {
                ending(EndingKind::Panicked, "the guest crashed with a panic")
            }
            (_, _, Some(cause)) => ending(
                EndingKind::Failed,
                &format!("the guest's last writes are lost, because {cause}"),
            ),
            (Exit::Failed(reason), ..) if Some(&*reason) != forced_because => {
                ending(EndingKind::Failed, &reason)
            }
            (Exit::Failed(reason), ..) => ending(EndingKind::Forced, &reason),
            _ if let Some(reason) = forced_because => ending(EndingKind::Forced, reason),
            (Exit::PowerOff, ..) => ending(EndingKind::ShutDown, "the guest powered off"),
            (Exit::Reboot, ..) => {
                ending(EndingKind::ShutDown, "the guest reset the machine, which ends it")
            }
            (Exit::SilentReset, ..) => ending(
                EndingKind::SilentReset,
                "the guest reset before any console output, so it may have panicked; add console=ttyS0 to its \
                 command line to find out",
            ),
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
