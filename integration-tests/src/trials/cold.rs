//! Built-in guests that hold more than they use.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use ebb_reclaim::{Action, SETTLE_TIME};

use crate::MIB;
use crate::process::Running;
use crate::product::run;
use crate::report::Figures;
use crate::service::{Cgroup, Service};

/// Starts a guest, waits until it has filled its memory, and cues it to start accessing that
/// memory.
fn start(parent: &Path, name: &str, flags: &str) -> Running {
    let mut guest =
        run(&format!("--name {name} --cgroup {} {flags},pause=5ms,cue=on", parent.display()));
    guest.expect("filled");
    guest.send("\n");
    guest
}

/// Cues the guest through its remaining `phases`, and checks that it finds every page intact.
fn finish(mut guest: Running, phases: usize) {
    guest.send(&"\n".repeat(phases + 1));
    assert!(guest.succeed().contains("every page intact"));
}

/// A guest with `size` MiB, whose hot set is `hot` MiB at first and `then` MiB later.
pub struct HotCold {
    guest: Running,
    cgroup: Cgroup,
    service: Service,
    hot: u64,
    /// The cgroup's memory use, excluding the workload's own memory.
    base: u64,
    phases: usize,
}

impl HotCold {
    /// Starts the guest, and then the service with a budget that has room for a little more than
    /// the first hot set.
    pub fn start(parent: &Path, size: u64, hot: u64, then: u64) -> Self {
        let workload = format!("hotcold,size={size}M,hot={hot}M,then={then}M");
        let guest = start(parent, "hot", &format!("--memory 512M --workload {workload}"));
        let cgroup = Cgroup::of(parent, "hot");
        let base = cgroup.amount("memory.current") - size * MIB;
        let service = Service::start(&format!("--budget {}M", base / MIB + hot * 21 / 16));
        Self { guest, cgroup, service, hot: hot * MIB, base, phases: 2 }
    }

    /// Waits until the service takes no more and the guest has its hot set, and then watches for a
    /// while.
    pub fn settle(&mut self, watch: Duration) -> Figures {
        let started = Instant::now();
        let mut figures = Figures::default();
        let is_settled = || {
            let before = self.cgroup.stat("workingset_refault_anon");
            let steps = self.service.count(Action::Offload);
            // Offloads for headroom come `SETTLE_TIME` apart, and each may evict hot pages, so wait
            // for longer than that.
            sleep(SETTLE_TIME + Duration::from_secs(2));
            self.cgroup.amount("memory.swap.current") > 0
                && self.service.count(Action::Offload) == steps
                && self.cgroup.stat("workingset_refault_anon") < before + 16
                && self.service.sum("ebb_host_headroom_bytes", "") > 0.0
        };
        self.service.wait_until("the hot set to be found", is_settled);
        figures.set("seconds to settle", started.elapsed().as_secs_f64());
        let before = self.cgroup.stat("workingset_refault_anon");
        figures.set_mib("refaulted until then, MiB", before * 4096);
        sleep(watch);

        let refaulted = (self.cgroup.stat("workingset_refault_anon") - before) * 4096;
        let held = self.cgroup.amount("memory.current");
        figures.set_mib("held, MiB", held);
        figures.set_mib("base, MiB", self.base);
        figures.set(
            "estimated working set, MiB",
            self.service.sum("ebb_guest_working_set_bytes", "") / MIB as f64,
        );
        figures
            .set("held less base, over the hot set", (held - self.base) as f64 / self.hot as f64);
        let minutes = watch.as_secs_f64() / 60.0;
        figures.set(
            "refaults, % of the hot set a minute",
            refaulted as f64 / self.hot as f64 * 100.0 / minutes,
        );
        figures
    }

    /// Lets the hot set grow beyond the budget, and watches for a while.
    pub fn grow(&mut self, watch: Duration) -> Figures {
        let responses =
            || self.service.count(Action::BackOff) + self.service.count(Action::Protect);
        // The service reports harm to a guest at most once in 10 s. Wait for that long, so that an
        // earlier report cannot delay the one that is timed.
        sleep(Duration::from_secs(10));
        let before = responses();
        self.guest.send("\n");
        self.guest.expect("visited");
        self.phases -= 1;
        let started = Instant::now();
        let mut figures = Figures::default();
        self.service.wait_until("a back-off", || responses() > before);
        figures.set("seconds until the back-off", started.elapsed().as_secs_f64());
        let share = || {
            sleep(watch / 20);
            self.service.sum("ebb_host_charged_bytes", "")
                / self.service.sum("ebb_host_budget_bytes", "")
        };
        figures.set(
            "charge over the budget, on average",
            (0..20).map(|_| share()).sum::<f64>() / 20.0,
        );
        figures.set_mib("protected, MiB", self.cgroup.amount("memory.low"));
        figures
    }

    /// Makes the guest verify every page.
    pub fn finish(self) {
        eprintln!("{}", self.service.process.log());
        finish(self.guest, self.phases);
    }
}

/// The budget in [`weights`], in MiB.
pub const BUDGET: u64 = 256;

/// Measures how the service divides a budget between two guests with the same `workload` and
/// weights of 1 and 3. Each has a minimum of `minimum` MiB.
pub fn weights(parent: &Path, workload: &str, minimum: u64, watch: Duration) -> Figures {
    let guests = [1, 3].map(|weight| {
        let flags = format!(
            "--memory 512M --weight {weight} --min-memory {minimum}M --workload {workload}"
        );
        start(parent, &format!("weight-{weight}"), &flags)
    });
    let service = Service::start(&format!("--budget {BUDGET}M"));
    let held = || guests.each_ref().map(Running::resident_data);
    service.wait_until("the budget to be met", || held().iter().sum::<u64>() <= BUDGET * MIB);
    // How soon the shares move apart depends on how much of the CPU the service gets.
    service.wait_until(
        "the weights to tell",
        || matches!(held(), [light, heavy] if heavy > 2 * light),
    );
    sleep(watch);

    let started = Instant::now();
    let mut samples = Vec::new();
    while started.elapsed() < watch {
        samples.push(held());
        sleep(Duration::from_millis(230));
    }
    let mean =
        |guest: usize| samples.iter().map(|held| held[guest]).sum::<u64>() / samples.len() as u64;
    let mut figures = Figures::default();
    figures.set_mib("weight 1, MiB", mean(0));
    figures.set_mib("weight 3, MiB", mean(1));
    figures.set("their ratio", mean(1) as f64 / mean(0) as f64);
    figures.set_mib(
        "both at most, MiB",
        samples.iter().map(|[one, other]| one + other).max().unwrap(),
    );
    figures.set_mib("either at least, MiB", samples.iter().flatten().copied().min().unwrap());
    eprintln!("{}", service.process.log());
    drop(service);
    guests.into_iter().for_each(|guest| finish(guest, 1));
    figures
}
