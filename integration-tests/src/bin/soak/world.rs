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

struct World {
    random: Rng,
    cgroup: String,
    service: Service,
    guests: [Option<Guest>; SLOTS],
    counts: BTreeMap<&'static str, u64>,
}

impl World {
    fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    fn sleep_up_to(&mut self, max_ms: u64) {
        sleep(Duration::from_millis(self.random.u64(..max_ms)));
    }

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
            let status = eventually("the end", || guest.vmm().has_ended(), |&has_ended| has_ended);
            assert!(status && !guest.vmm().log().contains("ERROR"), "{}", guest.vmm().log());
            return self.count("killed");
        }
        let done = self.disturb(&mut guest);
        self.count(done);
        if guest.vmm().has_ended() {
            guest.finish();
            self.count("finished");
        } else {
            self.guests[slot] = Some(guest);
        }
    }

    fn disturb(&mut self, guest: &mut Guest) -> &'static str {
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
                let mib = self.random.u64(..most) * u64::from(self.random.u8(..3) > 0);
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

fn names(folder: &Path) -> Vec<String> {
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect()
}

/// `own` is this process's cgroup. The guests' cgroups are created as its siblings.
pub fn soak(own: &Path, seed: u64, time: Duration, has_linux: bool) -> String {
    let parent = own.parent().unwrap();
    let service = Service::start(BUDGET);
    let descriptors = service.process.descriptors();
    let cgroup = parent.display().to_string();
    let mut world = World {
        random: Rng::with_seed(seed),
        cgroup,
        service,
        guests: Default::default(),
        counts: BTreeMap::new(),
    };
    let started = Instant::now();
    let mut minutes = 0;
    while started.elapsed() < time {
        world.step(has_linux);
        world.sleep_up_to(500);
        // The service is restarted only in the first half, so that a leak in it has time to show.
        if started.elapsed() < time / 2 && world.random.u8(..30) == 0 {
            world.service.process.signal(Signal::KILL);
            eventually("the end", || world.service.process.has_ended(), |&has_ended| has_ended);
            world.service = Service::start(BUDGET);
            world.count("service killed");
        }
        if started.elapsed().as_secs() / 60 > minutes {
            minutes += 1;
            eprintln!("{minutes} min: {:?}", world.counts);
        }
    }
    for guest in std::mem::take(&mut world.guests).into_iter().flatten() {
        guest.finish();
        world.count("finished");
    }

    let left = || {
        let cgroups = names(parent)
            .into_iter()
            .filter(|name| name.starts_with("soak-") && parent.join(name) != own);
        let sockets = names(&runtime_dir()).into_iter().filter(|name| name != "_host.sock");
        let processes = fs::read_to_string(own.join("cgroup.procs")).unwrap().lines().count();
        (cgroups.chain(sockets).collect::<Vec<_>>(), processes, world.service.process.descriptors())
    };
    // This process and the service are all that is left.
    eventually("nothing to be left", left, |(names, processes, open)| {
        names.is_empty() && *processes == 2 && *open <= descriptors
    });
    let resident = world.service.process.resident() >> 20;
    world.service.process.signal(Signal::TERM);
    assert_eq!((world.service.process.wait().status, names(&runtime_dir()).len()), (Some(143), 0));
    format!(
        "{:?}\nThe service ended with {resident} MiB. There was no wrong page, no hang, and no leak.",
        world.counts
    )
}
