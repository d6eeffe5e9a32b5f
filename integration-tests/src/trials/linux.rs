//! Stock Linux under `ebb host --reclaim-idle`.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use ebb_reclaim::Action;
use procfs::process::{MMPermissions, Process, VmFlags};
use rustix::process::Signal;
use serde_json::json;

use crate::api::Api;
use crate::lab::{Shell, host};
use crate::process::{output_of, shell};
use crate::product::ebb;
use crate::report::Figures;
use crate::service::{Cgroup, RECLAIM_IDLE, Service};
use crate::{MIB, eventually, linux, number_after};

/// A script that writes 160 MiB of small files to tmpfs, and keeps one in twenty. That leaves
/// hardly a whole free block to report, and no page cache.
pub const FRAGMENT: &str = "mkdir /small; mount -t tmpfs tmpfs /small; cd /small
    seq 10000 | awk '{ printf \"%16384s\", 1 >$1; close($1) }'; seq 10000 | awk 'NR % 20' | xargs rm";

/// A guest of 1 GiB, with a disk.
pub struct Guest {
    shell: Shell,
    api: Api,
    cgroup: Cgroup,
    /// The size in bytes of the file that fills the guest's page cache.
    file: u64,
}

impl Guest {
    /// Boots the guest without KASLR, with extra `flags` for `ebb run`.
    pub fn boot(parent: &Path, name: &str, flags: &str) -> Self {
        shell(&format!("truncate -s 512M /tmp/{name}"));
        let flags = format!(
            "--name {name} --memory 1G --disk /tmp/{name} --cgroup {} {flags}",
            parent.display()
        );
        let shell = linux::boot(&flags, "nokaslr sysctl.vm.percpu_pagelist_high_fraction=256");
        Self { shell, api: Api::of(name), cgroup: Cgroup::of(parent, name), file: 0 }
    }

    /// Fills the guest's page cache with a file of `mib` MiB.
    pub fn fill_cache(&mut self, mib: u64) {
        self.shell.run(&format!(
            "mke2fs -b 4096 /dev/vda; mkdir /data; mount -t ext4 /dev/vda /data
             dd if=/dev/zero of=/data/file bs=1M count={mib} oflag=direct; cat /data/file >/dev/null"
        ));
        self.file = mib * MIB;
    }

    fn meminfo(&mut self, name: &str) -> u64 {
        number_after::<u64>(
            &format!("\n{}", self.shell.run("cat /proc/meminfo")),
            &format!("\n{name}:"),
        ) << 10
    }

    fn percent_of_file(&self, bytes: u64) -> f64 {
        bytes as f64 / self.file as f64 * 100.0
    }

    /// The guest rereads its file in a loop, for `watch` longer than it takes an idle guest to be
    /// trimmed.
    pub fn reread(&mut self, watch: Duration) -> Figures {
        let cache = self.meminfo("Cached");
        let reads = self.api.status("/disk_read_bytes");
        self.shell.run(
            "touch /run/go; (while [ -e /run/go ]; do cat /data/file; done) >/dev/null 2>&1 &",
        );
        let service = Service::start(RECLAIM_IDLE);
        sleep(Duration::from_secs(35) + watch);
        self.shell.run("rm /run/go; cat /data/file >/dev/null");
        let mut figures = Figures::default();
        let lost = cache.saturating_sub(self.meminfo("Cached"));
        figures.set("rereading: cache kept, %", 100.0 - self.percent_of_file(lost));
        figures.set_mib(
            "rereading: read from disk again, MiB",
            self.api.status("/disk_read_bytes") - reads,
        );
        figures.set("rereading: trims", service.count(Action::Trim));
        eprintln!("{}", service.process.log());
        service.process.signal(Signal::TERM);
        assert_eq!(service.process.wait().status, Some(143));
        assert_eq!(
            (self.api.status("/balloon/target_bytes"), self.cgroup.amount("memory.low")),
            (0, 0)
        );
        figures
    }

    /// Kills the service while it holds both the balloon and the `memory.low` lease, and times
    /// their expiry. The guest must have a `--min-memory`.
    pub fn outlive_service(&mut self) -> Figures {
        let total = self.meminfo("MemTotal");
        let service = Service::start(RECLAIM_IDLE);
        let balloon = || self.api.status("/balloon/actual_bytes");
        service.wait_until("the balloon to inflate", || {
            balloon() > 256 * MIB && self.cgroup.amount("memory.low") > 0
        });
        drop(service);
        let killed = Instant::now();
        assert_eq!(self.meminfo("MemTotal"), total, "the balloon has changed the guest's size");
        let left = || (self.api.status("/balloon/actual_bytes"), self.cgroup.amount("memory.low"));
        eventually("the leases to expire", left, |&left| left == (0, 0));
        let mut figures = Figures::default();
        figures.set("kill -9: seconds until released", killed.elapsed().as_secs_f64());
        let limits = ["memory.min", "memory.high", "memory.max", "memory.swap.max"];
        assert_eq!(limits.map(|file| self.cgroup.read(file)), ["0", "max", "max", "max"]);
        figures
    }

    /// The guest stays idle until `watch` after the service has finished a trim.
    pub fn idle(&mut self, watch: Duration) -> Figures {
        self.shell.run("cat /data/file >/dev/null");
        let footprint = |guest: &Self| guest.shell.vmm.resident() + guest.shell.vmm.swapped();
        let cache = self.meminfo("Cached");
        let held = footprint(self);
        let service = Service::start(RECLAIM_IDLE);
        let started = Instant::now();
        service.wait_until("a trim to finish", || service.has_trimmed());
        let mut figures = Figures::default();
        figures.set("idle: seconds to trim", started.elapsed().as_secs_f64());
        figures.set("idle: back-offs on the way", service.count(Action::BackOff));
        service.wait_until("the release", || self.api.status("/balloon/actual_bytes") == 0);
        sleep(Duration::from_secs(3));
        eprintln!("{}", service.process.log());
        let dropped = cache.saturating_sub(self.meminfo("Cached"));
        figures.set("idle: cache given up, %", self.percent_of_file(dropped));
        let returned = || self.percent_of_file(held.saturating_sub(footprint(self)));
        figures.set("idle: back with the host at once, %", returned());
        sleep(watch);
        figures.set("idle: back with the host, %", returned());
        figures
            .set("idle: OOM kills", number_after(&self.shell.run("cat /proc/vmstat"), "oom_kill "));
        figures
    }

    /// Evicts everything evictable, and counts the pages of kernel text that the guest then
    /// refaults.
    pub fn text_faults(&mut self) -> usize {
        let line = self.shell.run("grep 'Kernel code' /proc/iomem");
        let range = line.split_whitespace().next().and_then(|range| range.split_once('-')).unwrap();
        let [first, last] = <[&str; 2]>::from(range)
            .map(|address| u64::from_str_radix(address, 16).unwrap() / 4096);
        let base = self.shell.vmm.guest_ram()[0].address.0 / 4096;
        let map = File::open(format!("/proc/{}/pagemap", self.shell.vmm.pid())).unwrap();
        let swapped = || {
            let mut entries = vec![0; usize::try_from(last + 1 - first).unwrap() * 8];
            map.read_exact_at(&mut entries, (base + first) * 8).unwrap();
            // Bit 62 of a pagemap entry is set if the page is in swap.
            entries.as_chunks::<8>().0.iter().filter(|entry| entry[7] & 0x40 != 0).count()
        };
        self.api.change("PATCH", "/vm", json!({ "state": "Paused" }));
        self.cgroup.evict_all();
        let evicted = swapped();
        let has_evicted = self.shell.vmm.swapped() > 8 * MIB;
        assert!(has_evicted, "nothing was evicted:\n{}", self.cgroup.read("memory.stat"));
        self.api.change("PATCH", "/vm", json!({ "state": "Resumed" }));
        self.shell
            .run("ls -R /sys/devices/system >/dev/null; dd if=/dev/vda of=/dev/null count=64; ps");
        evicted - swapped()
    }

    /// Whether all the VMM's own code is locked.
    pub fn has_locked_vmm(&self) -> bool {
        let mappings = self.shell.vmm.mappings().into_iter();
        let code: Vec<_> = mappings
            .filter(|map| map.inode != 0 && map.perms.contains(MMPermissions::EXECUTE))
            .collect();
        !code.is_empty() && code.iter().all(|map| map.extension.vm_flags.contains(VmFlags::LO))
    }
}

/// A guest that has been trimmed, with its resident sizes in bytes.
struct Trimmed {
    guest: Guest,
    figures: Figures,
    when_fresh: u64,
    after_trim: u64,
}

/// Trims a fragmented guest and one with 400 MiB of cache, and then watches them while khugepaged
/// scans without pause.
pub fn after_a_trim(parent: &Path, watch: Duration) -> Vec<Figures> {
    let trimmed = |name, fill: fn(&mut Guest)| {
        let mut guest = Guest::boot(parent, name, "");
        let mut figures = Figures::default();
        sleep(Duration::from_secs(8));
        let fresh = guest.shell.vmm.resident();
        figures.set_mib("fresh, MiB", fresh);
        fill(&mut guest);
        figures.set_mib("before the trim, MiB", guest.shell.vmm.resident());
        output_of(&mut ebb(&format!("trim {name}")));
        let left = guest.shell.vmm.resident();
        figures.set_mib("after it, MiB", left);
        Trimmed { guest, figures, when_fresh: fresh, after_trim: left }
    };
    let guests = [
        trimmed("fragmented", |guest| _ = guest.shell.run(FRAGMENT)),
        trimmed("cached", |guest| guest.fill_cache(400)),
    ];
    let started = Instant::now();
    while started.elapsed() < watch {
        host::run_khugepaged();
    }
    let finish = |Trimmed { guest, mut figures, when_fresh, after_trim }| {
        let now = guest.shell.vmm.resident();
        figures.set_mib("growth since, MiB", now.saturating_sub(after_trim));
        figures.set_mib("over a fresh guest in the end, MiB", now.saturating_sub(when_fresh));
        figures
    };
    guests.map(finish).into()
}

/// The host's counters that can show a guest's wait for swap.
struct FaultCounters {
    stall_seconds: f64,
    cgroup_major_faults: u64,
    process_major_faults: u64,
}

/// Measures what the host's counters show while a guest reads its memory back from swap on a slow
/// disk.
pub fn faults_on_a_disk(parent: &Path) -> Figures {
    const LATENCY: Duration = Duration::from_millis(10);
    host::add_disk_swap(LATENCY);
    let mut guest = Guest::boot(parent, "swapped", "");
    guest.shell.run("dd if=/dev/zero of=/tmp/data bs=1M count=32; cat /tmp/data >/dev/null");
    guest.cgroup.evict_all();
    let process = Process::new(guest.shell.vmm.pid()).unwrap();
    let read = |cgroup: &Cgroup| FaultCounters {
        stall_seconds: cgroup.stall(),
        cgroup_major_faults: cgroup.stat("pgmajfault"),
        process_major_faults: process.stat().unwrap().majflt,
    };
    let before = read(&guest.cgroup);
    let started = Instant::now();
    guest.shell.run("cat /tmp/data >/dev/null");
    let after = read(&guest.cgroup);
    let mut figures = Figures::default();
    figures.set("the guest took, s", started.elapsed().as_secs_f64());
    figures.set("its cgroup's PSI, s", after.stall_seconds - before.stall_seconds);
    let cgroup_faults = (after.cgroup_major_faults - before.cgroup_major_faults) as f64;
    let process_faults = (after.process_major_faults - before.process_major_faults) as f64;
    figures.set("its cgroup's major faults", cgroup_faults);
    figures.set("its process's major faults", process_faults);
    figures.set("the cgroup's, times the disk's latency, s", cgroup_faults * LATENCY.as_secs_f64());
    figures
}
