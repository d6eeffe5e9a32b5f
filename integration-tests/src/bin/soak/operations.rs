//! The random operations, and the leak checks. Any failure panics.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use ebb_integration_tests::api::Api;
use ebb_integration_tests::eventually;
use ebb_integration_tests::process::Running;
use ebb_integration_tests::product::{ebb, runtime_dir};
use ebb_integration_tests::service::Service;
use fastrand::Rng;
use rustix::process::Signal;

use crate::guests::Guest;

const SLOTS: usize = 4;
const BUDGET: &str = "--budget 320M";

struct Soak {
    random: Rng,
    cgroup: String,
    service: Service,
    guests: [Option<Guest>; SLOTS],
    counts: BTreeMap<&'static str, u64>,
}

impl Soak {
    fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    fn sleep_up_to(&mut self, max_ms: u64) {
        sleep(Duration::from_millis(self.random.u64(..max_ms)));
    }

    /// Picks a slot, and starts a guest there, kills its guest, or does a random operation on it.
    fn step(&mut self, has_linux: bool) {
        let slot = self.random.usize(..SLOTS);
        let Some(mut guest) = self.guests[slot].take() else {
            // Names are reused, as they are in a pool of runners.
            let name = format!("soak-{slot}");
            self.guests[slot] =
                Some(Guest::start(&name, &self.cgroup, has_linux && slot == 0, &mut self.random));
            return self.count("started");
        };
        guest.check_health();
        // Linux takes long to boot, so it is killed less often.
        if !guest.vmm().has_ended() && self.random.u8(..if guest.is_linux() { 60 } else { 12 }) == 0
        {
            guest.check_data();
            guest.vmm().signal(if self.random.bool() { Signal::KILL } else { Signal::TERM });
            let has_ended =
                eventually("the end", || guest.vmm().has_ended(), |&has_ended| has_ended);
            assert!(has_ended && !guest.vmm().log().contains("ERROR"), "{}", guest.vmm().log());
            return self.count("killed");
        }
        let done = self.random_operation(&mut guest);
        self.count(done);
        if guest.vmm().has_ended() {
            guest.finish();
            self.count("finished");
        } else {
            self.guests[slot] = Some(guest);
        }
    }

    /// Does a random operation on a guest or the service, and returns the name that it is counted
    /// under.
    fn random_operation(&mut self, guest: &mut Guest) -> &'static str {
        let name = guest.name.clone();
        let api = Api::of(&guest.name);
        // The guest may exit while a command is running, and the command must then exit too.
        let command = |guest: &mut Guest, words: String| {
            let ended = Running::start(&mut ebb(&words)).wait();
            if ended.status != Some(0) {
                sleep(Duration::from_secs(2));
                let is_slow = ["stopped giving statistics", "has not answered"]
                    .iter()
                    .any(|why| ended.stderr.contains(why));
                assert!(guest.vmm().has_ended() || is_slow, "{words}: {ended:?}");
            }
        };
        match self.random.u8(..13) {
            0..3 => {
                let most = guest.memory_mib / if guest.is_linux() { 2 } else { 3 };
                let size = self.random.u64(..most);
                // One resize in three empties the balloon.
                let mib = if self.random.u8(..3) == 0 { 0 } else { size };
                command(guest, format!("balloon {name} {mib}M"));
                "resized"
            }
            3..5 => {
                command(guest, format!("trim {name}"));
                "trimmed"
            }
            5..7 => {
                api.send("PATCH", "/vm", r#"{"state": "Paused"}"#);
                self.sleep_up_to(2000);
                api.send("PATCH", "/vm", r#"{"state": "Resumed"}"#);
                "paused"
            }
            7 if !guest.vmm().has_ended() => {
                guest.vmm().signal(Signal::STOP);
                self.sleep_up_to(4000);
                guest.vmm().signal(Signal::CONT);
                "VMM stopped"
            }
            8 if self.random.u8(..4) == 0 => {
                self.service.process.signal(Signal::STOP);
                self.sleep_up_to(12_000);
                self.service.process.signal(Signal::CONT);
                "service stopped"
            }
            11.. => {
                let folder = tempfile::tempdir().unwrap();
                command(guest, format!("snapshot {name} {}", folder.path().display()));
                if guest.vmm().has_ended()
                    || !folder.path().join("state").exists()
                    || self.random.u8(..3) == 0
                {
                    return "saved";
                }
                guest.restore(folder.path(), &self.cgroup);
                "restored"
            }
            _ => {
                guest.check_data();
                self.service.scrape();
                "checked"
            }
        }
    }
}

/// What remains after every guest has ended.
#[derive(Debug)]
struct Leftovers {
    /// The names of guests' cgroups and sockets.
    files: Vec<String>,
    /// The number of processes in this process's cgroup.
    processes: usize,
    service_descriptors: usize,
}

fn names(folder: &Path) -> Vec<String> {
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect()
}

/// Runs the soak test for `time`, and returns a summary. `own` is this process's cgroup, and the
/// guests' cgroups are created as its siblings.
pub fn run(own: &Path, seed: u64, time: Duration, has_linux: bool) -> String {
    let parent = own.parent().unwrap();
    let service = Service::start(BUDGET);
    let descriptors = service.process.descriptors();
    let cgroup = parent.display().to_string();
    let mut soak = Soak {
        random: Rng::with_seed(seed),
        cgroup,
        service,
        guests: Default::default(),
        counts: BTreeMap::new(),
    };
    let started = Instant::now();
    let mut minutes = 0;
    while started.elapsed() < time {
        soak.step(has_linux);
        soak.sleep_up_to(500);
        // The service is restarted only in the first half, so that a leak in it has time to show.
        if started.elapsed() < time / 2 && soak.random.u8(..30) == 0 {
            soak.service.process.signal(Signal::KILL);
            eventually("the end", || soak.service.process.has_ended(), |&has_ended| has_ended);
            soak.service = Service::start(BUDGET);
            soak.count("service killed");
        }
        if started.elapsed().as_secs() / 60 > minutes {
            minutes += 1;
            eprintln!("{minutes} min: {:?}", soak.counts);
        }
    }
    for guest in std::mem::take(&mut soak.guests).into_iter().flatten() {
        guest.finish();
        soak.count("finished");
    }

    // Each name keeps the record of its last guest.
    let runtime_files = || {
        let is_record = |name: &String| name.starts_with("soak-") && name.ends_with(".ebb-record");
        names(&runtime_dir()).into_iter().filter(move |name| !is_record(name))
    };
    let leftovers = || {
        let cgroups = names(parent)
            .into_iter()
            .filter(|name| name.starts_with("soak-") && parent.join(name) != own);
        let sockets = runtime_files().filter(|name| name != "_host.sock");
        let processes = fs::read_to_string(own.join("cgroup.procs")).unwrap().lines().count();
        let files = cgroups.chain(sockets).collect();
        Leftovers { files, processes, service_descriptors: soak.service.process.descriptors() }
    };
    // The two processes that may be left are this one and the service.
    eventually("nothing to be left", leftovers, |left| {
        left.files.is_empty() && left.processes == 2 && left.service_descriptors <= descriptors
    });
    let resident = soak.service.process.resident() >> 20;
    soak.service.process.signal(Signal::TERM);
    assert_eq!((soak.service.process.wait().status, runtime_files().count()), (Some(143), 0));
    format!(
        "{:?}\nThe service ended with {resident} MiB. There was no wrong page, no hang, and no leak.",
        soak.counts
    )
}
