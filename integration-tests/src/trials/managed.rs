//! Stock Linux under other VMMs, managed by `ebb host`.

use std::fs;
use std::os::fd::IntoRawFd;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use ebb_reclaim::Action;
use rustix::process::Signal;
use serde_json::json;

use crate::api::Api;
use crate::lab::{COMMAND_LINE, Kernel, Lab, Shell, host};
use crate::libvirt::{self, virsh};
use crate::process::{Running, output_of, shell};
use crate::product::ebb;
use crate::report::Figures;
use crate::service::{Cgroup, RECLAIM_IDLE, Service};
use crate::{MIB, TIMEOUT, debian, eventually, eventually_within, linux, number_after, terminal};

const COLD_MIB: u64 = 96;
const READ_DISK: &str = "dd if=/dev/vda of=/dev/null bs=1M 2>/dev/null";
/// The service's config file. It gives the guest a minimum, so that the guest has a `memory.low` at
/// all times.
const RULES: &str = "[[guest]]\nname = 'd?'\nmin-memory = '32M'\n";

/// A VMM that `--manage` takes. Its binary is on the lab host's `PATH`.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Peer {
    /// QEMU, through libvirtd
    Libvirt,
    /// Firecracker
    Firecracker,
    /// Cloud Hypervisor
    CloudHypervisor,
}

/// Gives a lab host what a [`Guest`] boots from.
pub fn provide(lab: &mut Lab) {
    linux::provide(lab);
    lab.root.add(linux::INITRAMFS, debian::root().archive());
}

/// How large a [`Guest`] is.
#[derive(Clone, Copy)]
pub struct Size {
    /// The size of the guest's RAM.
    pub memory_mib: u64,
    /// The size of the guest's disk, all of which it reads into its page cache.
    pub cache_mib: u64,
}

/// A guest that is named `db`, with a disk.
pub struct Guest {
    peer: Peer,
    size: Size,
    shell: Shell,
    pid: i32,
    cgroup: Cgroup,
    /// The guest's footprint when its page cache had just been filled.
    full: u64,
    /// libvirtd, if the guest runs under libvirt.
    pub daemon: Option<Running>,
}

/// Starts the guest under libvirt, and returns a command whose standard input and output are its
/// console.
fn start_domain(memory_mib: u64) -> Command {
    let kernel = Kernel::Cloud.path().display().to_string();
    let initramfs = linux::INITRAMFS;
    let xml = format!(
        "<domain type='kvm'><name>db</name><memory unit='MiB'>{memory_mib}</memory><features><acpi/></features><cpu mode='host-passthrough'/>
         <os><type machine='pc'>hvm</type><kernel>{kernel}</kernel><initrd>{initramfs}</initrd><cmdline>{COMMAND_LINE}</cmdline></os>
         <devices><disk type='file'><driver type='raw'/><source file='/tmp/disk'/><target dev='vda' bus='virtio'/></disk>
         <controller type='usb' model='none'/><serial type='pipe'><source path='/tmp/console'/></serial>
         <memballoon model='virtio' autodeflate='on' freePageReporting='on'/></devices></domain>"
    );
    fs::write("/tmp/db.xml", xml).unwrap();
    shell("mkfifo /tmp/console.in /tmp/console.out");
    virsh("create /tmp/db.xml");
    let mut console = Command::new("sh");
    console.args(["-c", "cat /tmp/console.out & exec cat >/tmp/console.in"]);
    console
}

/// Returns a command that runs `command` in a new cgroup that is named `db`.
fn in_cgroup(command: &[&str]) -> Command {
    let mut shell = Command::new("sh");
    let script = format!("echo $$ >{}/cgroup.procs; exec \"$@\"", host::cgroup("db").display());
    shell.args(["-c", &script, "sh"]).args(command);
    shell
}

impl Guest {
    /// Boots the guest, with the balloon settings that the manual recommends.
    pub fn boot(peer: Peer, size: Size) -> Self {
        host::add_swap();
        shell(&format!("truncate -s {}M /tmp/disk", size.cache_mib));
        fs::write("/tmp/rules.toml", RULES).unwrap();
        let kernel = Kernel::Cloud.path();
        let daemon = (peer == Peer::Libvirt).then(libvirt::start);
        let mut command = match peer {
            Peer::Libvirt => start_domain(size.memory_mib),
            Peer::Firecracker => {
                let config = json!({
                    "boot-source": { "kernel_image_path": kernel, "initrd_path": linux::INITRAMFS, "boot_args": COMMAND_LINE },
                    "drives": [{ "drive_id": "disk", "path_on_host": "/tmp/disk", "is_root_device": false, "is_read_only": false }],
                    "machine-config": { "vcpu_count": 1, "mem_size_mib": size.memory_mib },
                    "balloon": { "amount_mib": 0, "deflate_on_oom": true, "stats_polling_interval_s": 60, "free_page_reporting": true },
                });
                fs::write("/tmp/db.json", config.to_string()).unwrap();
                in_cgroup(&[
                    "firecracker",
                    "--level",
                    "Off",
                    "--api-sock",
                    "/tmp/db.sock",
                    "--config-file",
                    "/tmp/db.json",
                ])
            }
            Peer::CloudHypervisor => {
                let flags = format!("cloud-hypervisor --api-socket /tmp/db.sock --memory size={}M --serial tty --console off --disk path=/tmp/disk,image_type=raw
                     --balloon size=0,deflate_on_oom=on,free_page_reporting=on --initramfs", size.memory_mib);
                // Cloud Hypervisor takes console input only from a terminal.
                let (keyboard, terminal) = terminal::open();
                let [keyboard, terminal] = [keyboard.into(), terminal]
                    .map(|end| rustix::io::dup(end).unwrap().into_raw_fd());
                let script = format!(
                    "exec 99<&0; sh -c 'echo 0 >/sys/fs/cgroup/cgroup.procs; exec cat' <&99 >&{keyboard} & exec \"$@\" <&{terminal}"
                );
                let words = ["sh", "-c", &script, "sh"].into_iter().chain(flags.split_whitespace());
                let mut command = in_cgroup(&words.collect::<Vec<_>>());
                command.args([linux::INITRAMFS, "--cmdline", COMMAND_LINE, "--kernel"]).arg(kernel);
                command
            }
        };
        let shell = Shell::attach(Running::start(&mut command));
        let pid = match peer {
            Peer::Libvirt => {
                fs::read_to_string("/run/libvirt/qemu/db.pid").unwrap().trim().parse().unwrap()
            }
            _ => shell.vmm.pid(),
        };
        let member_of = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
        assert_eq!(member_of.trim().ends_with("/emulator"), peer == Peer::Libvirt, "{member_of}");
        let cgroup = Cgroup(
            Path::new("/sys/fs/cgroup")
                .join(member_of.trim().trim_start_matches("0::/").trim_end_matches("/emulator")),
        );
        Self { peer, size, shell, pid, cgroup, full: 0, daemon }
    }

    /// The flags with which `ebb host` and `ebb doctor` find the guest.
    pub fn flags(&self) -> String {
        let name = self.peer.to_possible_value().unwrap().get_name().to_owned();
        let sockets = if self.peer == Peer::Libvirt { "" } else { "=/tmp/*.sock" };
        format!("--manage {name}{sockets} --config-file /tmp/rules.toml")
    }

    /// Starts a service that takes all it can from the guest once that is idle.
    fn start_reclaiming(&self) -> Service {
        Service::start(&format!("{} {RECLAIM_IDLE}", self.flags()))
    }

    fn status(&self, key: &str) -> u64 {
        number_after::<u64>(&fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap(), key)
            << 10
    }

    /// The bytes that the host holds for the guest, in memory and in swap.
    fn footprint(&self) -> u64 {
        self.status("RssAnon:") + self.status("VmSwap:")
    }

    fn cache(&mut self) -> u64 {
        number_after::<u64>(&self.shell.run("cat /proc/meminfo"), "Buffers:") << 10
    }

    /// Asks the VMM's own tools for the bytes in the balloon, and for the period of its statistics
    /// in seconds.
    pub fn balloon(&self) -> (u64, u64) {
        if self.peer == Peer::Libvirt {
            let xml = virsh("dumpxml db").replace(['\'', '<', '>'], " ");
            let period =
                if xml.contains("stats period") { number_after(&xml, "stats period=") } else { 0 };
            let left = number_after::<u64>(&xml, "currentMemory unit= KiB") << 10;
            return (self.size.memory_mib * MIB - left, period);
        }
        let balloon = Api("/tmp/db.sock".into()).get("/balloon");
        (
            balloon["amount_mib"].as_u64().unwrap() * MIB,
            balloon["stats_polling_interval_s"].as_u64().unwrap(),
        )
    }

    /// Fills the guest's page cache from its disk, and its tmpfs with data that then stays cold.
    pub fn fill(&mut self) {
        // Linux drops a disk's cache when nothing has the disk open.
        self.shell.run(&format!(
            "sleep 9999 </dev/vda >/dev/null 2>&1 &\n {} >/tmp/cold",
            linux::yes(COLD_MIB * MIB)
        ));
        self.shell.run(READ_DISK);
        self.full = self.footprint();
    }

    /// The guest rereads its cache for longer than it takes an idle guest to be trimmed.
    pub fn reread(&mut self) -> Figures {
        let cache = self.cache();
        self.shell.run(&format!(
            "touch /run/go; (while [ -e /run/go ]; do {READ_DISK}; done) >/dev/null 2>&1 &"
        ));
        let service = self.start_reclaiming();
        service.wait_until("the guest", || service.sum("ebb_guest_up", "db") == 1.0);
        sleep(Duration::from_secs(40));
        self.shell.run("rm /run/go");
        let mut figures = Figures::default();
        figures.set("rereading: cache kept, %", self.cache() as f64 / cache as f64 * 100.0);
        figures.set("rereading: trims", service.count(Action::Trim));
        service.process.signal(Signal::TERM);
        let ended = service.process.wait();
        assert_eq!((ended.status, self.cgroup.amount("memory.low")), (Some(143), 0), "{ended:?}");
        figures
    }

    /// Kills the service in the middle of a trim, and has `ebb host --undo` put everything back.
    pub fn outlive_service(&mut self) {
        let before = self.balloon();
        let service = self.start_reclaiming();
        let is_inflated = || service.sum("ebb_balloon_actual_bytes", "db") > (64 * MIB) as f64;
        service.wait_until("the balloon to inflate", || {
            is_inflated() && self.cgroup.amount("memory.low") > 0
        });
        eprintln!("{}", service.process.log());
        drop(service);
        assert!(
            self.balloon().0 > 64 * MIB
                && self.balloon().1 == 1
                && self.cgroup.amount("memory.low") > 0
        );
        output_of(&mut ebb("host --undo"));
        assert_eq!(self.cgroup.amount("memory.low"), 0);
        eventually("the balloon to deflate", || self.balloon(), |&now| now == before);
    }

    /// The guest idles until `watch` after a trim, and then reads its cold data. libvirtd is
    /// restarted on the way.
    pub fn idle(&mut self, watch: Duration) -> Figures {
        self.shell.run(READ_DISK);
        let service = self.start_reclaiming();
        let started = Instant::now();
        let mut figures = Figures::default();
        service.wait_until("the guest", || service.sum("ebb_guest_up", "db") == 1.0);
        if self.daemon.take().is_some() {
            service.process.expect_log("tried again");
            self.daemon = Some(libvirt::start());
        }
        let cache = self.size.cache_mib * MIB;
        let percent = |bytes: u64| bytes as f64 / cache as f64 * 100.0;
        if self.peer != Peer::CloudHypervisor {
            // QEMU's balloon takes over 2 minutes for this in the lab host.
            let poll = || {
                sleep(Duration::from_secs(2));
                (service.has_trimmed(), service.process.log())
            };
            eventually_within(2 * TIMEOUT, "a trim to finish", poll, |&(is_done, _)| is_done);
            eprintln!("The guest has been trimmed");
            service
                .wait_until("the release", || service.sum("ebb_balloon_actual_bytes", "db") == 0.0);
            figures.set("idle: seconds until it is trimmed", started.elapsed().as_secs_f64());
            figures.set(
                "idle: cache back with the host at once, %",
                percent(self.full.saturating_sub(self.footprint())),
            );
        }
        // khugepaged scans at full speed for this measurement, and at its usual pace otherwise.
        let before = self.footprint();
        host::run_khugepaged();
        figures
            .set_mib("idle: refilled by khugepaged, MiB", self.footprint().saturating_sub(before));
        sleep(watch);
        figures.set(
            "idle: cache back with the host in the end, %",
            percent(self.full.saturating_sub(self.footprint())),
        );
        figures.set_mib("idle: resident in the end, MiB", self.status("RssAnon:"));
        service
            .wait_until("cold memory to be offloaded", || self.status("VmSwap:") > COLD_MIB * MIB);
        figures.set_mib("idle: offloaded, MiB", self.status("VmSwap:"));
        let responses = || service.count(Action::BackOff) + service.count(Action::Protect);
        let before = responses();
        assert_eq!(self.shell.run("tr -d 'y\\n' </tmp/cold | wc -c").trim(), "0");
        service.wait_until("a back-off", || responses() > before);
        figures.set(
            "OOM kills in the guest",
            number_after(&self.shell.run("cat /proc/vmstat"), "oom_kill "),
        );
        eprintln!("{}", service.process.log());
        service.process.signal(Signal::TERM);
        assert_eq!(service.process.wait().status, Some(143));
        figures
    }

    /// Sets the balloon with the VMM's own tools during an `ebb trim`, and checks that the service
    /// leaves that target alone.
    pub fn override_a_trim(&mut self) {
        self.shell.run(READ_DISK);
        let service = Service::start(&self.flags());
        service.wait_until("the guest", || service.sum("ebb_guest_up", "db") == 1.0);
        let trim = Running::start(&mut ebb("trim db"));
        service.wait_until("the balloon to inflate", || self.balloon().0 > 100 * MIB);
        match self.peer {
            Peer::Libvirt => {
                drop(virsh(&format!("setmem db {}M --live", self.size.memory_mib - 50)))
            }
            _ => {
                Api("/tmp/db.sock".into()).change("PATCH", "/balloon", json!({ "amount_mib": 50 }))
            }
        }
        service.process.expect_log("someone else has set its balloon");
        trim.wait();
        service.process.signal(Signal::TERM);
        assert_eq!(service.process.wait().status, Some(143));
        sleep(Duration::from_secs(2));
        assert_eq!(self.balloon().0, 50 * MIB);
    }
}
