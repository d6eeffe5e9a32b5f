//! The scenarios. Guests advance only when cued, so a scenario does the same work on any machine.

use std::thread::sleep;
use std::time::Duration;

use clap::ValueEnum;
use ebb_integration_tests::linux;
use ebb_integration_tests::process::Running;

use crate::Args;
use crate::harness::{Case, Harness};
use crate::measurement::Mode;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Scenario {
    /// Debian guests take turns at a real job, under ebb and its peers, in less and less memory
    Fleet,
    /// Guests that fill and free in turn, with four times the memory that there is
    Bursts,
    /// The same at full size, which needs no cgroup or swap: 32 guests of 2 GiB in 8 GiB
    Runners,
    /// A hot set, one that has gone cold, and a use-once stream
    Workingset,
    /// Skewed access beside a sleeping guest
    Zipf,
    /// Every guest wants its memory at once, which is twice what there is
    Stampede,
    /// Stock Linux guests with page cache and Redis
    Linux,
}

fn case(
    name: &str,
    what: String,
    limit_mib: u64,
    workload: impl Fn(&Harness) + Sync + 'static,
) -> Case {
    let title = format!("{name}: {what}, in {limit_mib} MiB");
    Case { name: name.into(), title, limit_mib, workload: Box::new(workload) }
}

impl Scenario {
    /// The default number of runs. Guests in `Workingset` and `Zipf` free nothing, so runs without
    /// reporting would only repeat those with it.
    pub fn rounds(self, mode: Mode) -> u32 {
        if matches!(self, Self::Workingset | Self::Zipf) && mode != Mode::NoReporting {
            5
        } else {
            1
        }
    }

    pub fn modes(self) -> &'static [Mode] {
        match self {
            // This scenario has no limit and no swap, so guests without reporting would use up the
            // machine's memory.
            Self::Runners => &[Mode::Reporting, Mode::Service],
            _ => Mode::value_variants(),
        }
    }

    pub fn cases(self, args: &Args) -> Vec<Case> {
        let is_short = args.short;
        let shrink = if args.full_size { 1 } else { 2 };
        let pick = |short: u64, full: u64| if is_short { short } else { full };
        match self {
            // `fleet` compares VMMs and not modes, so it has cells of its own in place of cases.
            Self::Fleet => Vec::new(),
            Self::Bursts => vec![bursts(
                "bursts",
                Bursts {
                    guests: pick(4, 8),
                    memory_mib: pick(160, 256),
                    fill_mib: pick(64, 224),
                    // Two bursts fit, since a guest may start before the last one has reported its
                    // memory.
                    limit_mib: pick(160, 512),
                    turns: pick(1, 2),
                },
            )],
            Self::Runners => vec![bursts(
                "runners",
                Bursts {
                    guests: pick(4, 32),
                    memory_mib: pick(256, 2048),
                    fill_mib: pick(128, 1024),
                    limit_mib: pick(320, 8192),
                    turns: pick(1, 3),
                },
            )],
            Self::Workingset => vec![workingset(pick(4, shrink), pick(1, 2))],
            Self::Zipf if is_short => vec![zipf(0.7, 8, 2)],
            Self::Zipf => [0.1, 0.7, 1.3].map(|alpha| zipf(alpha, shrink, 4)).into(),
            Self::Stampede => vec![stampede(pick(32, 128))],
            Self::Linux => {
                vec![stock_linux(pick(1, 2), pick(64, 200), pick(256, 512), pick(3, 60))]
            }
        }
    }
}

/// Cues the guest's next phase, and waits for it to print the expected text.
fn cue(guest: &mut Running, expected: &str) {
    guest.send("\n");
    guest.expect(expected);
}

/// The size of a scenario in which guests take turns to fill and free their memory.
struct Bursts {
    guests: u64,
    memory_mib: u64,
    fill_mib: u64,
    limit_mib: u64,
    /// How many times each guest fills its memory.
    turns: u64,
}

fn bursts(name: &str, size: Bursts) -> Case {
    let Bursts { guests, memory_mib, fill_mib, limit_mib, turns } = size;
    let what = format!("{guests} guests of {memory_mib} MiB fill {fill_mib} MiB in turn");
    case(name, what, limit_mib, move |harness| {
        let workload = format!("burst,size={fill_mib}M,rounds={turns}");
        let mut guests: Vec<_> = (0..guests)
            .map(|n| harness.start(&format!("runner-{n}"), memory_mib, &workload))
            .collect();
        for _ in 0..turns {
            for guest in &mut guests {
                cue(guest, "filled");
                harness.check_limit();
                sleep(Duration::from_secs(1));
                cue(guest, "every page intact");
            }
        }
        guests.iter_mut().for_each(|guest| guest.send("\n"));
        guests.into_iter().for_each(|guest| drop(guest.succeed()));
    })
}

fn stampede(fill: u64) -> Case {
    case("stampede", format!("4 guests fill {fill} MiB each at once"), 2 * fill, move |harness| {
        let workload = format!("burst,size={fill}M,rounds=2");
        let mut guests =
            [0, 1, 2, 3].map(|n| harness.start(&format!("herd-{n}"), fill + 32, &workload));
        for expected in ["filled", "every page intact", "filled", "every page intact", "done"] {
            guests.iter_mut().for_each(|guest| guest.send("\n"));
            guests.iter_mut().for_each(|guest| drop(guest.expect(expected)));
            sleep(Duration::from_secs(1));
        }
        guests.into_iter().for_each(|guest| drop(guest.succeed()));
    })
}

/// Starts a guest, and waits until it has filled `size` MiB. It then waits for a cue to access that
/// memory.
fn start_filled(harness: &Harness, name: &str, size: u64, workload: &str) -> Running {
    let mut guest = harness.start(name, size + 32, &format!("{workload},size={size}M,pause=0"));
    guest.expect("filled");
    guest
}

/// Makes finished guests verify every page. The swap-ins that this causes are not counted.
fn verify_pages(harness: &Harness, guests: impl IntoIterator<Item = Running>) {
    harness.end_counting();
    for mut guest in guests {
        cue(&mut guest, "every page intact");
        guest.succeed();
    }
}

/// Repeats the experiment that was published with Linux 5.9's working set detection for anonymous
/// memory, with every size divided by `shrink`.
fn workingset(shrink: u64, laps: u64) -> Case {
    let [cold, stride, hot, limit] = [512, 128, 96, 280].map(|mib| mib / shrink);
    let what = format!("{hot} MiB hot, {hot} MiB that was, and a stream through {cold} MiB");
    case("workingset", what, limit, move |harness| {
        let strides = laps * cold / stride;
        let mut stream =
            start_filled(harness, "stream", cold, &format!("stream,stride={stride}M,laps={laps}"));
        let mut old = start_filled(harness, "was-hot", hot, "stream,laps=2");
        cue(&mut old, "visited");
        let mut new =
            start_filled(harness, "hot", hot, &format!("stream,stride={hot}M,laps={strides}"));
        harness.begin_counting();
        for _ in 0..strides {
            cue(&mut stream, "visited");
            cue(&mut new, "visited");
        }
        verify_pages(harness, [new, old, stream]);
    })
}

fn zipf(alpha: f64, shrink: u64, laps: u64) -> Case {
    let [busy, asleep, limit] = [384, 192, 320].map(|mib| mib / shrink);
    let what = format!("skewed access to {busy} MiB, beside {asleep} MiB asleep");
    case(&format!("zipf-{alpha}"), what, limit, move |harness| {
        let mut sleeper = start_filled(harness, "asleep", asleep, "stream,laps=1");
        cue(&mut sleeper, "visited");
        let mut busy =
            start_filled(harness, "zipf", busy, &format!("zipf,alpha={alpha},laps={laps}"));
        cue(&mut busy, "visited");
        verify_pages(harness, [busy, sleeper]);
    })
}

/// Each guest in turn loads Redis, reads its disk and runs a job that frees its memory again.
fn stock_linux(guests: u64, cache: u64, limit: u64, idle_seconds: u64) -> Case {
    let what = format!("{guests} of 512 MiB with Redis and {cache} MiB of page cache");
    case("linux", what, limit, move |harness| {
        let start = |n| {
            let disk = tempfile::NamedTempFile::new().unwrap();
            disk.as_file().set_len(cache << 20).unwrap();
            let flags = format!(
                "{} --disk {},ro",
                harness.flags(&format!("linux-{n}")),
                disk.path().display()
            );
            let mut guest = linux::boot_with(
                linux::root_with_redis,
                &flags,
                "nokaslr sysctl.vm.percpu_pagelist_high_fraction=256",
            );
            // A block device's page cache is kept only while the device is open.
            let digest = guest.run(
                "redis-server --save '' --enable-debug-command yes --daemonize yes >/dev/null
                 sleep 9999 </dev/vda >/dev/null 2>&1 &
                 until redis-cli ping >/dev/null 2>&1; do sleep 1; done
                 redis-cli debug populate 4000 key 4096 >/dev/null
                 cat /dev/vda >/dev/null
                 dd if=/dev/zero of=/tmp/job bs=1M count=96; rm /tmp/job
                 redis-cli debug digest",
            );
            assert!(digest.trim().len() == 40 && !digest.starts_with("00000000"), "{digest}");
            sleep(Duration::from_secs(idle_seconds));
            (guest, digest)
        };
        for (mut guest, digest) in (0..guests).map(start).collect::<Vec<_>>() {
            assert_eq!(guest.run("redis-cli debug digest"), digest, "Redis's data has changed");
            assert_eq!(guest.run("grep oom_kill /proc/vmstat"), "oom_kill 0\n");
        }
    })
}
