//! The lab host: a whole KVM host, emulated by QEMU.
//!
//! It needs no privilege and no KVM outside. It runs stock Linux guests, and its swap, cgroups and
//! huge page pool are the test's to change.

mod emulator;
mod files;
pub mod host;
mod shell;
mod systemd;

pub use self::emulator::Clock;
pub use self::files::{COMMAND_LINE, Kernel, Root, SERVE, packaged, program};
pub use self::shell::Shell;
use crate::environment::{LAB_MARKER, is_in_lab};
use crate::{TIMEOUT, product};

/// Set to `lab` to leave this machine's KVM alone.
const KVM_CHOICE: &str = "EBB_TEST_KVM";
/// Set to `6.1` to have lab hosts run that kernel by default.
const KERNEL_CHOICE: &str = "EBB_TEST_LAB_KERNEL";

/// Where a program in the lab host can serve [`Lab::metrics_port`].
pub const METRICS_ADDRESS: &str = "10.0.2.15:9464";

/// A lab host that has not been started yet.
pub struct Lab {
    /// The host's root file system, which has `ebb` on its `PATH`.
    pub root: Root,
    /// The size of the host's RAM.
    pub memory_mib: u64,
    /// A loopback port of this machine that leads to [`METRICS_ADDRESS`] inside.
    pub metrics_port: Option<u16>,
    /// The size of a disk that holds the root file system. Without a disk the files take up the
    /// host's RAM, and cannot be evicted as page cache can.
    pub disk_mib: Option<u64>,
    /// The host's clock, which also decides how many CPUs it can have.
    pub clock: Clock,
    /// The model of the host's CPU, as QEMU names it. It must be one of AMD's.
    pub cpu: &'static str,
}

impl Default for Lab {
    fn default() -> Self {
        let is_old = std::env::var(KERNEL_CHOICE).as_deref() == Ok("6.1");
        Self::on(if is_old { Kernel::Generic } else { Kernel::Cloud })
    }
}

/// Checks that a test which boots a lab host is named `lab_*`, since `integration-tests/run quick`
/// leaves tests out by that prefix. On a machine without KVM any test may need a lab host, so the
/// check is skipped there.
fn check_test_name() {
    let thread = std::thread::current();
    let test = thread.name().and_then(|path| path.rsplit_once("::")).filter(|_| has_kvm());
    assert!(
        test.is_none_or(|(_, name)| name.starts_with("lab_")),
        "a test that boots a lab host must be named lab_*"
    );
}

impl Lab {
    /// Describes a lab host that runs `kernel`.
    pub fn on(kernel: Kernel) -> Self {
        let mut root = Root::new(kernel, &["kvm-amd"], &["zram", "tun", "null_blk"]);
        if kernel == Kernel::Generic {
            // This kernel's zram module looks its compressor up by name, and does not list it as a
            // dependency.
            root.add_modules(&["lzo-rle"]);
        }
        root.add(LAB_MARKER, "");
        root.add_program("/bin/ebb", product::binary());
        Self {
            root,
            memory_mib: 3072,
            metrics_port: None,
            disk_mib: None,
            clock: Clock::Real { cpus: 1 },
            cpu: "EPYC",
        }
    }

    /// Boots the lab host, and returns its shell.
    pub fn start(mut self) -> Shell {
        check_test_name();
        let network = ["virtio_pci", "virtio_net"];
        if self.metrics_port.is_some() {
            self.root.add_modules(&network);
        }
        let disk = self.disk_mib.map(|mib| self.root.ext4_file(mib));
        if disk.is_some() {
            self.root = Root::new(self.root.kernel(), &["nfit", "nd_pmem", "ext4"], &[]);
            self.root.add("/switch-to-root-disk", "");
        }
        let mut shell = emulator::boot(&self, disk.as_ref().map(|disk| disk.path()));
        if self.metrics_port.is_some() {
            shell.run(&format!(
                "load {}
                 ip addr add 10.0.2.15/24 dev eth0; ip link set eth0 up; ip route add default via 10.0.2.2",
                network.join(" ")
            ));
        }
        shell
    }

    /// Boots the lab host, and runs a copy of the current program there with `arguments`. Returns
    /// that program's standard output.
    #[track_caller]
    pub fn run_self(mut self, arguments: &str) -> String {
        self.root.add_program("/bin/self", &std::env::current_exe().unwrap());
        let mut shell = self.start();
        let cold =
            if product::boots_cold() { format!("{}=1", product::COLD) } else { String::new() };
        let ended = shell.follow(&format!("{cold} self {arguments}"), 3 * TIMEOUT);
        assert_eq!(
            ended.status,
            Some(0),
            "in the lab host:\n{}{}\nThe end of its kernel's log:\n{}",
            ended.stdout,
            ended.stderr,
            shell.run("dmesg | tail -n 30")
        );
        ended.stdout
    }
}

/// Runs the calling test's `body` in a lab host of its own, which `prepare` may add to.
#[track_caller]
pub fn inside_with(prepare: impl FnOnce(&mut Lab), body: impl FnOnce()) {
    if is_in_lab() {
        return body();
    }
    let mut lab = Lab::default();
    prepare(&mut lab);
    let thread = std::thread::current();
    let output = lab.run_self(&format!(
        "--exact --nocapture --include-ignored {}",
        thread.name().expect("a test's thread")
    ));
    assert!(
        output.contains("test result: ok. 1 passed"),
        "the test did not run in the lab host:\n{output}"
    );
    print!("{output}");
}

/// Runs the calling test's `body` in a lab host of its own.
#[track_caller]
pub fn inside(body: impl FnOnce()) {
    inside_with(|_| {}, body);
}

/// Like [`inside_with`], on a counted clock, for a test that spends much of its time waiting.
#[track_caller]
pub fn counted(prepare: impl FnOnce(&mut Lab), body: impl FnOnce()) {
    let prepare = |lab: &mut Lab| {
        prepare(lab);
        lab.clock = Clock::TEST;
    };
    inside_with(prepare, body);
}

/// Whether this process can open `/dev/kvm`, and `EBB_TEST_KVM` allows it to.
pub fn has_kvm() -> bool {
    let is_wanted = std::env::var(KVM_CHOICE).as_deref() != Ok("lab");
    is_wanted && std::fs::File::options().read(true).write(true).open("/dev/kvm").is_ok()
}

/// Runs a test of the built-in guest on this machine's KVM, or in the lab host if there is none.
#[track_caller]
pub fn with_kvm(body: impl FnOnce()) {
    with_kvm_and(&[], body);
}

/// Like [`with_kvm`], for a test that also runs these installed programs.
#[track_caller]
pub fn with_kvm_and(programs: &[&str], body: impl FnOnce()) {
    if has_kvm() {
        return body();
    }
    inside_with(|lab| lab.root.add_programs(programs), body);
}
