//! Guests of one setup on the Debian image, each in a cgroup of its own.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use super::meter::Meter;
use super::setup::{GUEST_ADDRESS, Parts, SOCKET, Setup, Vmm, run_image};
use crate::lab::{Kernel, Shell};
use crate::process::{Running, output_of};
use crate::product::ebb;
use crate::service::{Cgroup, Service};
use crate::{environment, linux, page_cache};

/// The number of entries in the table that `job.sh` fills.
const JOB_ENTRIES: u64 = 28_000;

/// A guest that is ready for a job.
pub struct Guest {
    name: String,
    /// The shell on the guest's console.
    pub shell: Shell,
    /// Where the image is mounted, unless it is the root file system.
    image: Option<&'static str>,
    /// The cgroup that holds the guest's VMM.
    pub cgroup: Cgroup,
}

impl Guest {
    /// A script that runs a command with the image as its root.
    fn in_image(&self, command: &str) -> String {
        self.image.map_or(command.into(), |image| format!("chroot {image} {command}"))
    }

    /// Runs the job, whose result depends on `number`, and checks that result.
    #[track_caller]
    pub fn run_job(&mut self, number: u64, limit: Duration) {
        let ended = self.shell.try_run(&self.in_image(&format!("/job {number}")), limit);
        let expected = format!("passed {}\n", number * JOB_ENTRIES * (JOB_ENTRIES - 1) / 2);
        assert!(ended.status == Some(0) && ended.stdout == expected, "the job failed: {ended:?}");
    }

    /// Runs `ebb wake` on the guest.
    #[track_caller]
    pub fn wake(&self) {
        output_of(&mut ebb(&format!("wake {}", self.name)));
    }

    /// Starts a web server on port 80, whose index page is `page`.
    #[track_caller]
    pub fn start_server(&mut self, page: &str) {
        let server = self.in_image("/usr/bin/python3 -B -m http.server -d /work 80");
        let index = format!("{}/work/index.html", self.image.unwrap_or_default());
        self.shell.run(&format!("echo {page} >{index}; {server} >/dev/null 2>&1 &"));
    }
}

/// Starts guests that all have the same [`Setup`].
pub struct Launcher {
    setup: Setup,
    /// Measures what the guests cost the host.
    pub meter: Meter,
    initramfs: PathBuf,
    folder: tempfile::TempDir,
}

impl Launcher {
    /// Creates a launcher. `cgroup` must be empty, and becomes the parent of the guests' cgroups.
    /// Their scratch disks go in `folder`.
    pub fn new(setup: Setup, cgroup: Cgroup, folder: &Path) -> Self {
        fs::write(cgroup.0.join("cgroup.subtree_control"), "+memory").unwrap();
        let folder = tempfile::tempdir_in(folder.canonicalize().unwrap()).unwrap();
        let initramfs = folder.path().join("initramfs");
        let archive = if environment::is_in_lab() {
            fs::read(linux::INITRAMFS).unwrap()
        } else {
            super::root().archive()
        };
        fs::write(&initramfs, archive).unwrap();
        // Page cache is charged to the cgroup that first reads a file. The guests should pay for
        // the image and the template, so those are evicted. They should not pay for the kernel, its
        // modules or the VMM's binary, so this process reads those first.
        page_cache::load(&Kernel::Cloud.path());
        let image = if setup.vmm == Vmm::EbbImage {
            output_of(run_image("").args(["--", "sh", "-c", ":"]));
            let image = output_of(ebb("image add").arg(super::archive()));
            let image = PathBuf::from(image.trim_end());
            page_cache::evict(&super::archive());
            let cache = fs::read_dir(image.parent().unwrap()).unwrap();
            let files = cache.map(|entry| entry.unwrap().path());
            let is_template =
                |path: &PathBuf| path.extension().is_some_and(|kind| kind == "template");
            files.filter(is_template).for_each(|template| page_cache::evict(&template));
            image
        } else {
            super::image()
        };
        page_cache::evict(&image);
        Self { setup, meter: Meter::new(cgroup, image), initramfs, folder }
    }

    /// Starts `ebb host` for these guests, if their setup has it.
    pub fn start_service(&self) -> Option<Service> {
        let sockets = self.folder.path().join("*").join(SOCKET);
        let flags = match self.setup.vmm {
            Vmm::Ebb | Vmm::EbbImage => String::new(),
            Vmm::Qemu => format!("--manage qemu={}", sockets.display()),
            Vmm::Firecracker(_) => format!("--manage firecracker={}", sockets.display()),
        };
        self.setup.service.as_ref().map(|own| Service::start(&format!("{flags} {own}")))
    }

    /// Boots a guest. With a tap, it has [`GUEST_ADDRESS`].
    pub fn boot(&self, name: &str, tap: Option<&str>) -> Guest {
        let scratch = self.make_folder(name).join("scratch");
        super::make_scratch_disk(&scratch);
        page_cache::evict(&scratch);
        let parts = Parts {
            name,
            initramfs: &self.initramfs,
            image: &self.meter.image,
            scratch: &scratch,
            tap,
        };
        let mut guest = self.launch(name, self.setup.command(&parts));
        guest.shell.vmm.expect("@ready");
        if self.setup.vmm != Vmm::EbbImage {
            guest.shell.run(super::MOUNT);
            if tap.is_some() {
                guest.shell.run(&format!(
                    "load virtio_net; ip addr add {GUEST_ADDRESS}/24 dev eth0; ip link set eth0 up"
                ));
            }
        }
        guest
    }

    fn make_folder(&self, name: &str) -> PathBuf {
        let folder = self.folder.path().join(name);
        fs::create_dir(&folder).unwrap();
        folder
    }

    /// Trims and saves a guest of ebb, and ends it. Returns the snapshot's folder.
    pub fn save(&self, guest: Guest) -> PathBuf {
        let snapshot = self.folder.path().join(&guest.name).join("snapshot");
        output_of(ebb(&format!("snapshot --trim {}", guest.name)).arg(&snapshot));
        drop(guest);
        // Evict the memory file, so that the clones are charged for what they read of it.
        page_cache::evict(&snapshot.join("memory"));
        snapshot
    }

    /// Starts a clone from what [`Self::save`] has returned.
    pub fn restore(&self, snapshot: &Path, name: &str) -> Guest {
        self.make_folder(name);
        let mut command = ebb(&format!("run --name {name} --ephemeral --restore"));
        command.arg(snapshot);
        let mut guest = self.launch(name, command);
        guest.shell.run("true");
        guest
    }

    fn launch(&self, name: &str, mut command: Command) -> Guest {
        // The cgroup is named as systemd would name it, so that the guest's VMM accepts a limit
        // there.
        let cgroup = Cgroup(self.meter.cgroup.0.join(format!("{name}.scope")));
        command.current_dir(self.folder.path().join(name));
        page_cache::load_program(Path::new(command.get_program()));

        fs::create_dir(&cgroup.0).unwrap();
        let members = File::options().write(true).open(cgroup.0.join("cgroup.procs")).unwrap();
        // SAFETY: this makes one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(move || (&members).write_all(b"0")) };
        let shell = Shell { vmm: Running::start(&mut command) };
        let image = (self.setup.vmm != Vmm::EbbImage).then_some("/image");
        Guest { name: name.into(), shell, image, cgroup }
    }
}
