//! The two guests of `ebb demo`, on KVM or on threads of this process.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail};
use ebb_balloon::OfferedFeatures;
use ebb_guest::{Pages, Platform, System};
use ebb_guest_driver::metadata_bytes;
use ebb_machine::{Boot, BootFiles, Exit, Machine, MachineConfig, Workload};
use ebb_memory::{Advice, GuestRam, Options};
use ebb_units::Size;

/// The size of each guest.
pub const MEMORY: Size = Size::mib(1024);
const WORKLOAD: &str = "burst,size=768M,hold=1.5s,idle=3s,rounds=3";
/// About how long the workload takes.
pub const DURATION: Duration = Duration::from_secs(15);

/// A future that runs guests until they have ended.
type Completion = Pin<Box<dyn Future<Output = anyhow::Result<()>>>>;

struct Guest {
    ram: Arc<GuestRam>,
    finished: Completion,
}

/// The guest with reporting, and the one without.
pub struct Pair {
    rams: [Arc<GuestRam>; 2],
    /// Awaiting this runs both guests to completion.
    pub finished: Completion,
}

/// The demo uses `dontneed`. Under `auto`, bursts this close together would be freed lazily, and so
/// would still count as resident.
const OPTIONS: Options = Options {
    size: MEMORY.0,
    advice: Advice::DontNeed,
    backing: ebb_memory::Backing::Thp,
    fault_around: 0,
};

impl Pair {
    fn start(
        start: impl Fn(Workload, OfferedFeatures) -> anyhow::Result<Guest>,
    ) -> anyhow::Result<Self> {
        let workload: Workload = WORKLOAD.parse().map_err(anyhow::Error::msg)?;
        let start = |reporting| {
            start(workload.clone(), OfferedFeatures { reporting, ..OfferedFeatures::default() })
        };
        let with = start(true)?;
        let without = start(false)?;
        let finished =
            Box::pin(async { tokio::try_join!(with.finished, without.finished).map(drop) });
        Ok(Self { rams: [with.ram, without.ram], finished })
    }

    /// Boots both guests on KVM.
    pub fn on_kvm() -> anyhow::Result<Self> {
        Self::start(|workload, balloon| {
            let config =
                MachineConfig { balloon, ..MachineConfig::plain(Boot::BuiltIn(workload), OPTIONS) };
            let machine = Machine::build(&config, Default::default())?.boot(BootFiles::default())?;
            Ok(Guest {
                ram: Arc::clone(&machine.ram),
                finished: Box::pin(async move {
                    machine.resume();
                    match machine.exited().await {
                        Exit::PowerOff | Exit::Reboot | Exit::SilentReset => Ok(()),
                        Exit::Panic => bail!(
                            "a guest failed; `ebb run --memory 1G --workload {WORKLOAD}` shows why"
                        ),
                        Exit::Failed(reason) => bail!(reason),
                    }
                }),
            })
        })
    }

    /// Runs the same driver and device on threads of this process, for a host without KVM.
    pub fn in_process() -> anyhow::Result<Self> {
        Self::start(|workload, offer| {
            let machine = Arc::new(
                ebb_loopback::Machine::new(OPTIONS, offer).map_err(|error| anyhow!(error))?,
            );
            Ok(Guest {
                ram: Arc::clone(&machine.ram),
                finished: Box::pin(async move {
                    tokio::task::spawn_blocking(move || run_on_thread(&machine, &workload)).await?
                }),
            })
        })
    }

    /// The host memory behind the guest with reporting, and behind the one without.
    pub fn resident(&self) -> std::io::Result<[Size; 2]> {
        let resident = |ram: &GuestRam| ram.residency().map(|residency| Size(residency.resident));
        Ok([resident(&self.rams[0])?, resident(&self.rams[1])?])
    }
}

fn run_on_thread(machine: &ebb_loopback::Machine, workload: &Workload) -> anyhow::Result<()> {
    let mut metadata = vec![0; metadata_bytes(machine.frames())];
    let pages = Pages::new(workload.spec.settings(0));
    pages.add_region(machine.frames(), &mut metadata)?;
    let platform = Thread { machine, started: Instant::now() };
    let device = Some(machine.transport());
    // SAFETY: the machine's frames are mapped at its direct map, and only this system uses them.
    let mut system = unsafe {
        System::new(platform, &pages, machine.direct_map(), device, workload.spec.config())
    };
    Ok(system.run(&workload.spec)?)
}

/// The platform of a guest that runs on a thread of this process.
struct Thread<'a> {
    machine: &'a ebb_loopback::Machine,
    started: Instant,
}

impl Platform for Thread<'_> {
    type Hal = ebb_loopback::Hal;
    type Transport = ebb_loopback::Transport;

    fn now(&self) -> Duration {
        self.started.elapsed()
    }

    fn wait_for_interrupt(&self, deadline: Option<Duration>) {
        self.machine.wait(deadline.map(|deadline| self.started + deadline));
    }

    /// Always `true`: the device's status is cheap to read in-process, so the driver may check it
    /// every time.
    fn take_interrupt(&self) -> bool {
        true
    }

    fn print(&self, line: fmt::Arguments<'_>) {
        tracing::debug!("{line}");
    }
}
