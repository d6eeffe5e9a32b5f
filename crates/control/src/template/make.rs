//! Booting a guest, letting it settle, and saving it as a template.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use ebb_init::{Reply, Request};
use ebb_machine::arch::{CpuFeature, VcpuState};
use ebb_machine::{Backends, BootFiles, Machine, Source};
use ebb_units::Size;
use rustix::fs::{MemfdFlags, memfd_create};
use strum::VariantArray;

use super::{Recipe, Shape};
use crate::confine::{self, FatalSignalHandler, Reach, Threads};
use crate::init::UNEXPECTED_REPLY;
use crate::launch::start_blocking_thread;
use crate::{Config, ConfigBuilder, Vm};

/// The size of the disk that keeps the place of the scratch disk. No scratch disk is this small.
const PLACEHOLDER: Size = Size::mib(1);
/// A little more than Linux waits between two passes of free page reporting.
const REPORTING_PERIOD: Duration = Duration::from_millis(2100);
/// Linux needs 16 passes to cover its free lists.
const MAX_PASSES: u32 = 40;
/// The guest has settled when this many periods in a row have brought no report.
const QUIET_PASSES: u32 = 2;
/// How often a guest is checked for having nothing left to do, and for how long at most.
const IDLE_POLL_PERIOD: Duration = Duration::from_millis(2);
const MAX_IDLE_POLLS: u32 = 1000;

/// Writes a template to `output`. This confines the process, which can do nothing else afterwards,
/// so call it before the process has other threads.
pub async fn make(
    recipe: Recipe,
    output: &File,
    on_fatal_signal: FatalSignalHandler,
) -> anyhow::Result<()> {
    crate::survive_file_size_limit();
    let placeholder = File::from(memfd_create("ebb-scratch", MemfdFlags::CLOEXEC)?);
    placeholder.set_len(PLACEHOLDER.0)?;
    let config = configure(recipe, &placeholder)?;
    let files = BootFiles::open(&config.machine.boot)?;
    confine::restrict_files(&config, None, None, Threads::All)?;
    start_blocking_thread().await?;
    let backends = Backends { vsock: Some(Default::default()), ..Backends::default() };
    let machine = Machine::new(&config.machine, backends, Source::Boot(files))?;
    let vm = Vm::new(config, machine, None, Reach::OwnFiles);
    confine::restrict_system_calls(&vm.config, on_fatal_signal)?;
    vm.machine.resume();

    tokio::select! {
        outcome = prepare(&vm) => outcome?,
        _ = vm.machine.exited() => bail!("its guest has ended while it was booting"),
    }
    settle(&vm.machine)?;
    let state =
        vm.machine.save(&vm.config.machine, |offset, bytes| output.write_all_at(bytes, offset))?;
    Ok(output.write_all_at(&serde_json::to_vec(&state)?, vm.config.machine.memory.size)?)
}

fn configure(recipe: Recipe, placeholder: &File) -> anyhow::Result<Config> {
    let Shape { memory_bytes, cpus, cpu_features, has_reporting, command_line } = recipe.shape;
    let features =
        CpuFeature::VARIANTS.iter().filter(|one| cpu_features.contains(&one.to_string()));
    let mut builder = ConfigBuilder {
        kernel: Some(recipe.kernel),
        initrd: Some(recipe.initramfs),
        memory: Some(Size(memory_bytes)),
        cpus: Some(cpus),
        cpu_features: features.copied().collect(),
        reporting: Some(has_reporting),
        locks_code: Some(false),
        ..ConfigBuilder::default()
    };
    builder.set_image(recipe.image, ebb_files::path_of_open(placeholder), recipe.modules);
    builder.command_line = Some(command_line);
    let mut config = builder.build()?;
    config.machine.lists_empty_slots = true;
    Ok(config)
}

/// Waits for the guest to boot, and tells its init what it is for.
async fn prepare(vm: &Arc<Vm>) -> anyhow::Result<()> {
    let mut channel = vm.call_init(&Request::BecomeTemplate).await?;
    let Some(Reply::KernelText(text)) = channel.replies.next().await? else {
        bail!(UNEXPECTED_REPLY);
    };
    vm.machine.code_lock.lock_named_text(text);
    Ok(())
}

/// Lets the guest report all of its free memory, and leaves it paused.
///
/// Otherwise each clone would do that, and so write to a record of the kernel's for every few MiB of
/// its RAM. Linux spreads the reports over half a minute, and the guest's clocks skip those waits.
fn settle(machine: &Machine) -> anyhow::Result<()> {
    let mut quiet_passes = 0;
    // A guest that never rests, as with `idle=poll`, is saved as it is.
    if !run_until_idle(machine)? {
        return Ok(());
    }
    for _ in 0..MAX_PASSES {
        let before = machine.balloon.discards().reported();
        machine.skip_time(REPORTING_PERIOD).context("cannot move its guest's clocks")?;
        run_until_idle(machine)?;
        let is_quiet = machine.balloon.discards().reported() == before;
        quiet_passes = if is_quiet { quiet_passes + 1 } else { 0 };
        if quiet_passes == QUIET_PASSES {
            break;
        }
    }
    Ok(())
}

/// Runs the guest until it is waiting neither for a CPU nor for the balloon, and leaves it paused.
/// Returns `false` if that has not come about.
fn run_until_idle(machine: &Machine) -> anyhow::Result<bool> {
    for _ in 0..MAX_IDLE_POLLS {
        let before = machine.balloon.discards().reported();
        machine.resume();
        std::thread::sleep(IDLE_POLL_PERIOD);
        machine.pause();
        let is_reporting = machine.balloon.discards().reported() != before;
        if !is_reporting && machine.vcpu_states()?.iter().all(VcpuState::is_idle) {
            return Ok(true);
        }
    }
    Ok(false)
}
