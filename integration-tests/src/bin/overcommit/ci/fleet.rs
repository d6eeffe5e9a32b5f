//! Guests of one setup on one image, each in a cgroup, and the kernel's figures for them.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use ebb_cgroup::parse;
use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::{Kernel, Shell, host};
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::ebb;
use ebb_integration_tests::service::Cgroup;
use ebb_integration_tests::{TIMEOUT, debian, eventually, linux, number_after, page_cache, place};
use rustix::fs::{SeekFrom, major, minor, seek};
use serde_json::json;

use super::setup::{Parts, SCRATCH, SOCKET, Setup};

/// A job that takes longer has hung. Alone in the lab host it takes a quarter of a minute.
const JOB_TIMEOUT: Duration = Duration::from_secs(5 * TIMEOUT.as_secs());

/// What the guests cost together, by the kernel's figures.
pub struct Meter {
    pub cgroup: Cgroup,
    image: PathBuf,
    initial_pool: u64,
}

impl Meter {
    /// The RAM that zram has taken since the start. zswap is charged to the cgroups.
    pub fn pool(&self) -> u64 {
        host::zram_bytes().saturating_sub(self.initial_pool)
    }

    /// The cgroups and the pool.
    pub fn total(&self) -> u64 {
        self.cgroup.amount("memory.current") + self.pool()
    }

    /// The host's page cache of the image.
    pub fn image(&self) -> u64 {
        page_cache::cached(&self.image)
    }

    /// All that the host has read from the block device that holds the image, or `None` if there is no such device.
    /// A process's own count would include its reads from swap.
    pub fn disk_reads(&self) -> Option<u64> {
        let device = self.image.metadata().ok()?.dev();
        let stat =
            fs::read_to_string(format!("/sys/dev/block/{}:{}/stat", major(device), minor(device)))
                .ok()?;
        Some(stat.split_ascii_whitespace().nth(2)?.parse::<u64>().ok()? * 512)
    }

    pub fn major_faults(&self) -> u64 {
        self.cgroup.stat("pgmajfault")
    }

    pub fn oom_kills(&self) -> u64 {
        parse::keyed(&self.cgroup.read("memory.events"), "oom_kill").unwrap()
    }
}

pub struct Guest {
    name: String,
    shell: Shell,
    job: &'static str,
    pub cgroup: Cgroup,
}

impl Guest {
    pub fn begin_job(&mut self) {
        self.shell.begin(self.job);
    }

    #[track_caller]
    pub fn finish_job(&mut self) {
        let ended = self.shell.finish(JOB_TIMEOUT);
        assert!(
            ended.status == Some(0) && ended.stdout.contains("passed"),
            "the job failed: {ended:?}"
        );
    }

    /// Runs `ebb park` or `ebb wake` on it.
    pub fn tell(&self, command: &str) {
        eprint!("{}", output_of(&mut ebb(&format!("{command} {}", self.name))));
    }

    /// Makes it come back from swap one fault at a time.
    pub fn forbid_fetching(&self) {
        let limit = json!({ "bytes": 0, "on_refault": false, "ttl_ms": 60_000 });
        Api::of(&self.name).change("PUT", "/ebb/v1/fetch-limit", limit);
    }

    /// The size of its own page cache.
    pub fn cache(&mut self) -> u64 {
        let meminfo = self.shell.run("cat /proc/meminfo");
        ["\nBuffers:", "\nCached:"].iter().map(|key| number_after::<u64>(&meminfo, key) << 10).sum()
    }
}

/// The lab host's `cp` would fill in the holes.
fn copy_sparse(from: &Path, to: &Path) {
    let (from, mut to, mut end) = (File::open(from).unwrap(), File::create(to).unwrap(), 0);
    to.set_len(from.metadata().unwrap().len()).unwrap();
    while let Ok(start) = seek(&from, SeekFrom::Data(end)) {
        end = seek(&from, SeekFrom::Hole(start)).unwrap();
        for file in [&from, &to] {
            seek(file, SeekFrom::Start(start)).unwrap();
        }
        io::copy(&mut (&from).take(end - start), &mut to).unwrap();
    }
}

/// Starts guests.
pub struct Fleet<'a> {
    pub setup: Setup,
    pub meter: Meter,
    firecracker: Option<&'a Path>,
    initramfs: PathBuf,
    folder: tempfile::TempDir,
}

impl<'a> Fleet<'a> {
    /// `cgroup` is an empty one, for the guests' own. Their scratch disks go in `folder`.
    pub fn new(setup: Setup, cgroup: Cgroup, folder: &Path, firecracker: Option<&'a Path>) -> Self {
        fs::write(cgroup.0.join("cgroup.subtree_control"), "+memory").unwrap();
        if setup == Setup::EbbNoSwap {
            fs::write(cgroup.0.join("memory.swap.max"), "0").unwrap();
        }
        let folder = tempfile::tempdir_in(folder.canonicalize().unwrap()).unwrap();
        let image = match setup {
            Setup::EbbImage => output_of(ebb("image add").arg(debian::archive())).trim_end().into(),
            _ => debian::image(),
        };
        let initramfs = folder.path().join("initramfs");
        let archive = if place::is_in_lab() {
            fs::read(linux::INITRAMFS).unwrap()
        } else {
            debian::root().archive()
        };
        fs::write(&initramfs, archive).unwrap();
        // The image is charged to the guests. The kernel, its modules and the VMM's program are read here first, so they are not.
        page_cache::evict(&image);
        page_cache::load(&Kernel::Cloud.path());
        if setup == Setup::EbbImage {
            let run =
                ebb("run --image").arg(debian::archive()).args(["--", "sh", "-c", ":"]).status();
            assert!(run.unwrap().success());
            page_cache::evict(&image);
        }
        let meter = Meter { cgroup, image, initial_pool: host::zram_bytes() };
        Self { setup, meter, firecracker, initramfs, folder }
    }

    /// The flags of `ebb host` for these guests.
    pub fn service_flags(&self) -> String {
        let vmm = if self.setup.is_firecracker() { "firecracker" } else { "qemu" };
        let sockets = self.folder.path().join("*").join(SOCKET);
        self.setup
            .unmanaged()
            .map_or(String::new(), |_| format!("--manage {vmm}={}", sockets.display()))
    }

    fn job(&self) -> &'static str {
        if self.setup == Setup::EbbImage { "/job" } else { debian::JOB }
    }

    /// Boots these guests at the same time.
    pub fn boot(&self, numbers: std::ops::Range<usize>) -> Vec<Guest> {
        let started: Vec<_> =
            numbers.map(|number| self.start(format!("runner-{number}"))).collect();
        let attach = |(name, cgroup, vmm)| {
            let mut shell = Shell::attach(vmm);
            if self.setup != Setup::EbbImage {
                shell.run(&debian::mount(self.setup.has_pmem()));
            }
            Guest { name, shell, job: self.job(), cgroup }
        };
        started.into_iter().map(attach).collect()
    }

    fn start(&self, name: String) -> (String, Cgroup, Running) {
        let scratch = self.make_folder(&name).join(SCRATCH);
        debian::make_scratch_disk(&scratch);
        page_cache::evict(&scratch);
        let parts = Parts {
            name: &name,
            initramfs: &self.initramfs,
            image: &self.meter.image,
            scratch: &scratch,
        };
        let command = self.setup.command(&parts, self.firecracker);
        self.launch(name, command)
    }

    fn make_folder(&self, name: &str) -> PathBuf {
        let folder = self.folder.path().join(name);
        fs::create_dir(&folder).unwrap();
        folder
    }

    /// Saves a guest and ends it. Returns its folder, which then has the snapshot.
    pub fn save(&self, guest: Guest) -> PathBuf {
        let folder = self.folder.path().join(&guest.name);
        if self.setup.is_ebb() {
            eprint!(
                "{}",
                output_of(
                    ebb(&format!("snapshot --trim {}", guest.name)).arg(folder.join("snapshot"))
                )
            );
        } else {
            let api = Api(folder.join(SOCKET));
            api.change("PATCH", "/vm", json!({ "state": "Paused" }));
            api.change(
                "PUT",
                "/snapshot/create",
                json!({ "snapshot_path": "state", "mem_file_path": "memory" }),
            );
        }
        drop(guest);
        // The clones are charged for what they read of these.
        let memory = folder.join(if self.setup.is_ebb() { "snapshot/memory" } else { "memory" });
        [&memory, &self.meter.image].iter().for_each(|file| page_cache::evict(file));
        folder
    }

    /// Starts a clone from what [`Self::save`] has returned.
    pub fn restore(&self, saved: &Path, number: usize) -> Guest {
        let name = format!("clone-{number}");
        let folder = self.make_folder(&name);
        let (name, cgroup, vmm) = match self.firecracker.filter(|_| self.setup.is_firecracker()) {
            None => {
                let mut command = ebb(&format!("run --name {name} --ephemeral --restore"));
                command.arg(saved.join("snapshot"));
                self.launch(name, command)
            }
            Some(binary) => {
                copy_sparse(&saved.join(SCRATCH), &folder.join(SCRATCH));
                let mut command = Command::new(binary);
                command.args(["--api-sock", SOCKET, "--level", "Error"]);
                let (started, api) = (self.launch(name, command), Api(folder.join(SOCKET)));
                eventually("its socket", || api.0.exists(), |&exists| exists);
                let (state, memory) = (saved.join("state"), saved.join("memory"));
                api.change(
                    "PUT",
                    "/snapshot/load",
                    json!({ "snapshot_path": state, "mem_file_path": memory, "resume_vm": true }),
                );
                started
            }
        };
        let mut shell = Shell { vmm };
        shell.run("true");
        Guest { name, shell, job: self.job(), cgroup }
    }

    fn launch(&self, name: String, mut command: Command) -> (String, Cgroup, Running) {
        let cgroup = Cgroup(self.meter.cgroup.0.join(&name));
        command.current_dir(self.folder.path().join(&name));
        page_cache::load_program(Path::new(command.get_program()));

        fs::create_dir(&cgroup.0).unwrap();
        let members = File::options().write(true).open(cgroup.0.join("cgroup.procs")).unwrap();
        // SAFETY: this makes one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(move || (&members).write_all(b"0")) };
        (name, cgroup, Running::start(&mut command))
    }
}
