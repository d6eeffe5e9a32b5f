//! Running a guest that is not a job: attaching its console, and waiting for it to end.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ebb_control::{Instance, Vm};
use ebb_machine::{Boot, Exit};

use crate::ending::{self, Conclusion, ENDED_BY_SIGNAL, ENDED_BY_TIMEOUT};
use crate::signals::Termination;
use crate::terminal::{self, Newlines, RawMode};

/// Waits for the guest to end, for a signal or for the timeout, and returns the exit status.
pub async fn supervise(
    instance: &Instance,
    raw_mode: Option<RawMode>,
    mut termination: Termination,
    timeout: Option<Duration>,
    panic_status: u8,
) -> anyhow::Result<Conclusion> {
    let mut signal = None;
    let mut has_timed_out = false;
    tokio::select! {
        _ = instance.vm.machine.exited() => {}
        number = termination.next() => {
            signal = Some(number);
            end(&instance.vm, ENDED_BY_SIGNAL);
        }
        () = ending::expiry(timeout) => {
            has_timed_out = true;
            end(&instance.vm, ENDED_BY_TIMEOUT);
        }
    }
    let ending = ending::wait(instance, &mut termination).await?;
    drop(raw_mode);
    if has_timed_out && let Some(conclusion) = ending::after_timeout(&ending) {
        return Ok(conclusion);
    }
    ending::report(&ending, signal, panic_status)
}

fn end(vm: &Arc<Vm>, reason: &'static str) {
    if vm.needs_shutdown() {
        tracing::info!("shutting the guest down, so that its disks lose nothing");
    }
    vm.end(reason);
}

/// Connects standard input to the guest's serial console. If that puts the terminal in raw mode,
/// the returned guard restores it.
pub fn attach_console(vm: &Arc<Vm>) -> std::io::Result<Option<RawMode>> {
    // The built-in guest has no use for Ctrl-C, so that stays a signal.
    let is_interactive = matches!(vm.config.machine.boot, Boot::Kernel { .. });
    let raw_mode = if is_interactive { RawMode::enter(Newlines::Translated)? } else { None };
    if raw_mode.is_some() {
        tracing::info!("{}", terminal::HOW_TO_QUIT);
    }
    let console = Arc::clone(vm.machine.console());
    let vm = Arc::clone(vm);
    let runtime = tokio::runtime::Handle::current();
    let has_quit = AtomicBool::new(false);
    // The first quit ends the guest in an orderly way, and a second ends it at once.
    let quit = move || {
        const REASON: &str = "the guest was ended from its console";
        let _entered = runtime.enter();
        match has_quit.swap(true, Relaxed) {
            false => end(&vm, REASON),
            true => vm.machine.end(Exit::Failed(REASON.into())),
        }
    };
    terminal::forward_input(console, raw_mode.is_some(), quit)?;
    Ok(raw_mode)
}
