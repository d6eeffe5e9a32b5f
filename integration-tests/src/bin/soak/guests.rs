//! The guests of the soak test, and the checks of their health and their data.

use std::path::Path;
use std::time::{Duration, Instant};

use ebb_integration_tests::lab::Shell;
use ebb_integration_tests::process::Running;
use ebb_integration_tests::product::run;
use ebb_integration_tests::{TIMEOUT, eventually, linux};
use fastrand::Rng;
use rustix::process::Signal;

const DIGEST: &str = "cat /dev/vda /tmp/data | md5sum; grep oom_kill /proc/vmstat";

enum Kind {
    /// The built-in guest, which checks its own pages and ends by itself.
    BuiltIn(Running),
    /// A Linux guest that holds random data in tmpfs and in its page cache. `digest` is what
    /// [`DIGEST`] must print there.
    Linux { shell: Shell, digest: String, _disk: tempfile::NamedTempFile },
}

pub struct Guest {
    kind: Kind,
    pub name: String,
    pub memory_mib: u64,
    flags: String,
    started: Instant,
    descriptors: usize,
}

impl Guest {
    pub fn start(name: &str, cgroup: &str, is_linux: bool, random: &mut Rng) -> Self {
        let memory_mib = if is_linux { 384 } else { random.u64(96..=256) };
        let mut pick = |choices: &[&'static str]| choices[random.usize(..choices.len())];
        let memory = pick(&[
            "--advice auto",
            "--advice dontneed",
            "--advice free",
            "--backing small",
            "--backing small --fault-around 64",
            "--backing memfd",
            "--no-reporting",
        ]);
        let policy = pick(&["", "--weight 3", "--min-memory 48M"]);
        let workload = pick(&[
            "burst,hold=1s,idle=1s,rounds=5",
            "burst,hold=20s,idle=0,rounds=1",
            "churn,time=8s",
            "fragment,hold=2s,idle=10s",
            "hotcold,pause=20ms,time=25s",
            "zipf,pause=20ms,time=15s",
        ]);
        let mut flags =
            format!("--name {name} --cgroup {cgroup} --memory {memory_mib}M {memory} {policy}");
        let kind = if is_linux {
            let disk = tempfile::NamedTempFile::new().unwrap();
            disk.as_file().set_len(64 << 20).unwrap();
            let mut shell =
                linux::boot(&format!("{flags} --disk {}", disk.path().display()), "nokaslr");
            let digest = shell.run(&format!(
                "head -c 1048576 /dev/urandom >/tmp/seed; sleep 9999 </dev/vda >/dev/null 2>&1 &
                 for n in $(seq 32); do echo $n; cat /tmp/seed; done >/tmp/data; cat /tmp/data >/dev/vda; sync; {DIGEST}"
            ));
            Kind::Linux { shell, digest, _disk: disk }
        } else {
            flags += &format!(" --workload {workload}");
            let mut guest = run(&flags);
            guest.expect("to allocate");
            Kind::BuiltIn(guest)
        };
        let mut guest = Self {
            kind,
            name: name.into(),
            memory_mib,
            flags,
            started: Instant::now(),
            descriptors: 0,
        };
        guest.descriptors = guest.vmm().descriptors();
        guest
    }

    /// Replaces the guest with a clone of the snapshot in `folder`, under the same name.
    pub fn restore(&mut self, folder: &Path, cgroup: &str) {
        self.vmm().signal(Signal::TERM);
        eventually("the end", || self.vmm().has_ended(), |&has_ended| has_ended);
        let flags = format!(
            "--name {} --cgroup {cgroup} --ephemeral --restore {}",
            self.name,
            folder.display()
        );
        *self.vmm() = run(&flags);
        self.vmm().expect_log("starting");
        self.flags += " (restored)";
        self.started = Instant::now();
        self.descriptors = self.vmm().descriptors();
    }

    pub fn vmm(&mut self) -> &mut Running {
        match &mut self.kind {
            Kind::BuiltIn(vmm) => vmm,
            Kind::Linux { shell, .. } => &mut shell.vmm,
        }
    }

    pub fn is_linux(&self) -> bool {
        matches!(self.kind, Kind::Linux { .. })
    }

    /// Checks that the guest has not hung, and that its VMM has not leaked file descriptors.
    pub fn check_health(&mut self) {
        let flags = self.flags.clone();
        let descriptors = self.vmm().descriptors();
        // Allow a margin for short-lived descriptors and requests in progress.
        assert!(
            descriptors <= self.descriptors + 8,
            "{descriptors} descriptors are open in: {flags}"
        );
        assert!(
            self.is_linux() || self.started.elapsed() < TIMEOUT + Duration::from_secs(60),
            "this hangs: {flags}"
        );
    }

    /// Makes a Linux guest read all its data, and checks the digest.
    pub fn check_data(&mut self) {
        if let Kind::Linux { shell, digest, .. } = &mut self.kind {
            assert_eq!(shell.run(DIGEST), *digest, "{}", self.flags);
        }
    }

    /// Waits for the guest to verify every page and exit successfully.
    pub fn finish(mut self) {
        self.check_data();
        match self.kind {
            Kind::BuiltIn(vmm) => {
                // A clone does not print the last line if its snapshot was taken after that line.
                let is_clone = self.flags.ends_with("(restored)");
                assert!(vmm.succeed().contains("guest: done") || is_clone, "{}", self.flags)
            }
            Kind::Linux { mut shell, .. } => {
                shell.begin("poweroff -f");
                shell.vmm.succeed();
            }
        }
    }
}
