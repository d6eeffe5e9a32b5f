//! What a restore hands to KVM. The tests edit a state file to hold what other hosts would have
//! saved.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use ebb_integration_tests::lab::{self, Kernel, Lab, with_kvm, with_kvm_and};
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::{binary, ebb, guest_image, run, runtime_dir};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};
use serde_json::{Value, json};

use crate::bad_input::refuses;

const WORKLOAD: &str = "burst,size=2M,rounds=1,cue=on";
const MSR_TSC: u32 = 0x10;
const MSR_WALL_CLOCK: u32 = 0x4b56_4d00;

/// A snapshot's folder, and the JSON of its state file.
struct Snapshot {
    folder: PathBuf,
    state: Value,
    _parent: tempfile::TempDir,
}

impl Snapshot {
    /// Saves the running guest `name`, and parses the JSON after its state file's 24-byte header.
    fn of(name: &str) -> Self {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("saved");
        output_of(ebb(&format!("snapshot {name}")).arg(&folder));
        let state = serde_json::from_slice(&fs::read(folder.join("state")).unwrap()[24..]).unwrap();
        Self { folder, state, _parent: parent }
    }

    /// Saves a new built-in guest that has two vCPUs.
    fn new() -> Self {
        let mut guest = run(&format!("--name parent --cpus 2 --memory 64M --workload {WORKLOAD}"));
        guest.send("\n");
        guest.expect("filled");
        Self::of("parent")
    }

    fn vcpu(&mut self, id: usize) -> &mut Value {
        &mut self.state["machine"]["vcpus"][id]
    }

    /// Returns a vCPU's saved MSRs. Each is the 16 bytes of a `kvm_msr_entry`, with the index first
    /// and the value last.
    fn msrs(&mut self, id: usize) -> Vec<[u8; 16]> {
        serde_json::from_value(self.vcpu(id)["msrs"].clone()).unwrap()
    }

    fn msr(&mut self, id: usize, index: u32) -> u64 {
        let entry = self.msrs(id).into_iter().find(|entry| entry.starts_with(&index.to_le_bytes()));
        u64::from_le_bytes(*entry.unwrap().last_chunk().unwrap())
    }

    /// Sets a saved MSR, and moves it to the front of the list. If KVM refuses it, the restore
    /// still has to set all the others.
    fn set_msr(&mut self, id: usize, index: u32, value: u64) {
        let mut entries = self.msrs(id);
        entries.retain(|entry| !entry.starts_with(&index.to_le_bytes()));
        entries.insert(0, (u128::from(value) << 64 | u128::from(index)).to_le_bytes());
        self.vcpu(id)["msrs"] = json!(entries);
    }

    /// Writes the state file, and returns the command that restores it.
    fn restore_command(&self) -> Command {
        let path = self.folder.join("state");
        let body = self.state.to_string();
        let mut file = fs::read(&path).unwrap();
        file.truncate(12);
        file.extend(crc32fast::hash(body.as_bytes()).to_le_bytes());
        file.extend((body.len() as u64).to_le_bytes());
        file.extend(body.bytes());
        fs::write(path, file).unwrap();
        let mut command = ebb("run --name clone --restore");
        command.arg(&self.folder);
        command
    }
}

/// Starts a clone, saves it at once, and lets it finish its workload. Returns the clone's snapshot.
fn restore_and_save(command: &mut Command) -> Snapshot {
    let mut clone = Running::start(command);
    clone.expect_log("starting");
    let saved = Snapshot::of("clone");
    clone.send("\n\n");
    assert!(clone.succeed().contains("every page intact"));
    saved
}

#[test]
fn an_msr_that_kvm_refuses_fails_a_restore_only_if_the_guest_would_lose_its_value() {
    const KERNEL_GS_BASE: u32 = 0xc000_0102;
    const UNKNOWN: u32 = 0x1234_5678;
    with_kvm(|| {
        let mut snapshot = Snapshot::new();
        snapshot.set_msr(1, KERNEL_GS_BASE, 0x7654_3000);
        // Every KVM reads MTRRcap (0xfe) as 0x508 and refuses to set it. Linux 5.15 does the same
        // with AMD's performance counters, such as 0xc0010200.
        snapshot.set_msr(1, 0xfe, 0x508);
        snapshot.set_msr(1, 0xc001_0200, 0);
        // An Intel host saves this value for PERF_CAPABILITIES, which a guest without a PMU cannot
        // read.
        snapshot.set_msr(1, 0x345, 0x2000);
        snapshot.set_msr(1, UNKNOWN, 0);
        let mut clone = restore_and_save(&mut snapshot.restore_command());
        assert_eq!(clone.msr(1, KERNEL_GS_BASE), 0x7654_3000);

        snapshot.set_msr(1, UNKNOWN, 7);
        refuses(&mut snapshot.restore_command(), 1, &["MSR 0x12345678", "0x7"]);
        snapshot.set_msr(1, KERNEL_GS_BASE, 1 << 63);
        refuses(&mut snapshot.restore_command(), 1, &["MSR 0xc0000102"]);
    });
}

#[test]
fn a_restore_does_not_repeat_the_guests_last_request_for_the_wall_clock() {
    const UNUSED_ADDRESS: usize = 0xd_e000;
    with_kvm(|| {
        let mut snapshot = Snapshot::new();
        snapshot.set_msr(0, MSR_WALL_CLOCK, UNUSED_ADDRESS as u64);
        let clone = restore_and_save(&mut snapshot.restore_command());
        let memory = fs::read(clone.folder.join("memory")).unwrap();
        assert_eq!(memory[UNUSED_ADDRESS..][..12], [0; 12]);
    });
}

#[test]
fn a_shadow_stack_pointer_that_kvm_refuses_fails_the_restore() {
    with_kvm(|| {
        let mut snapshot = Snapshot::new();
        // A KVM with CET refuses this address, and any other refuses the register.
        snapshot.vcpu(0)["shadow_stack_pointer"] = json!(1_u64 << 63);
        refuses(&mut snapshot.restore_command(), 1, &["cannot set the shadow stack pointer"]);
    });
}

#[test]
fn a_state_file_without_the_optional_vcpu_fields_is_restored() {
    with_kvm(|| {
        let mut snapshot = Snapshot::new();
        let fields = ["pdptrs", "shadow_stack_pointer", "is_timer_complete"];
        for id in [0, 1] {
            let vcpu = snapshot.vcpu(id).as_object_mut().unwrap();
            assert!(fields.iter().all(|&field| vcpu.remove(field).is_some()));
        }
        let mut clone = restore_and_save(&mut snapshot.restore_command());
        assert_eq!(clone.vcpu(0)["is_timer_complete"], true);
    });
}

/// Makes KVM answer as Linux 5.15 does, which has no attribute for the TSC offset.
fn hide_tsc_offset(command: &mut Command) -> &mut Command {
    const KVM_GET_DEVICE_ATTR: u64 = 0x4018_aee2;
    let request =
        SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, KVM_GET_DEVICE_ATTR);
    let calls = [(libc::SYS_ioctl, vec![SeccompRule::new(vec![request.unwrap()]).unwrap()])];
    let refusal = SeccompAction::Errno(libc::EINVAL.cast_unsigned());
    let filter =
        SeccompFilter::new(calls.into(), SeccompAction::Allow, refusal, TargetArch::x86_64);
    let program: BpfProgram = filter.unwrap().try_into().unwrap();
    // SAFETY: applying a filter only makes system calls, and an error made from an `ErrorKind`
    // allocates nothing, so the closure is safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            seccompiler::apply_filter(&program).or(Err(std::io::ErrorKind::Other.into()))
        })
    }
}

#[test]
fn lab_linux_6_1_restores_page_directory_pointers_and_tscs_that_are_in_sync_with_kvmclock() {
    const SECOND: u64 = 1_000_000_000;
    lab::inside_with(
        |lab| *lab = Lab::on(Kernel::Generic),
        || {
            super::check_page_directory_pointers();

            let mut snapshot = Snapshot::new();
            let khz = snapshot.state["machine"]["platform"]["cpu"]["tsc_khz"].as_u64().unwrap();
            // In the first case the guest is under a second old, and Linux 6.1 would take a plain
            // write of its TSC back to 0. In the second, one vCPU's TSC was read 10 s after the
            // other's.
            for times in [[SECOND * 9 / 10; 2], [100 * SECOND, 110 * SECOND]] {
                snapshot.state["machine"]["platform"]["kvmclock_ns"] = times[1].into();
                for (id, time) in times.into_iter().enumerate() {
                    snapshot.set_msr(id, MSR_TSC, time * khz / 1_000_000);
                }
                for mut clone in [
                    restore_and_save(&mut snapshot.restore_command()),
                    restore_and_save(hide_tsc_offset(&mut snapshot.restore_command())),
                ] {
                    let kvmclock =
                        clone.state["machine"]["platform"]["kvmclock_ns"].as_u64().unwrap();
                    let tscs = [0, 1].map(|id| clone.msr(id, MSR_TSC) * 1_000_000 / khz);
                    // The TSCs are set before kvmclock and read after it, so they can only be
                    // ahead.
                    let expected = kvmclock - SECOND / 100..kvmclock + 5 * SECOND;
                    assert!(
                        kvmclock >= times[1] && tscs.iter().all(|tsc| expected.contains(tsc)),
                        "{times:?} became {tscs:?}, with kvmclock at {kvmclock}"
                    );
                }
            }
        },
    );
}

/// Starts `ebb` under strace, which writes its `ioctl` requests to `log`.
fn traced(command: &Command, log: &Path) -> Running {
    let mut strace = Command::new("strace");
    strace.args(["-fq", "-e", "trace=ioctl", "-o"]).arg(log).arg(binary()).args(command.get_args());
    Running::start(strace.env("EBB_RUNTIME_DIR", runtime_dir()))
}

/// A wrong order loses a timer interrupt only if the timer expires between two ioctls, and for the
/// local APIC's timer only with APICv. A test cannot bring that about, so this one checks the order
/// of the ioctls.
#[test]
fn timers_are_saved_and_restored_in_an_order_that_loses_no_interrupt() {
    with_kvm_and(&["strace"], || {
        let image = guest_image();
        let log = tempfile::NamedTempFile::new().unwrap();
        // Whether the last `first` in the log comes before the last `second`.
        let is_last_before = |first: &str, second: &str| {
            let requests = fs::read_to_string(&log).unwrap();
            requests.rfind(first).expect(first) < requests.rfind(second).expect(second)
        };
        // A guest has a PIT only if it boots from a kernel file.
        let mut boot = ebb(&format!(
            "run --name parent --memory 64M --cmdline ebb.workload={WORKLOAD} --kernel"
        ));
        let mut parent = traced(boot.arg(image.path()), log.path());
        parent.send("\n");
        parent.expect("filled");
        let snapshot = Snapshot::of("parent");
        parent.send("\n\n");
        parent.succeed();
        assert!(is_last_before("KVM_GET_MSRS", "KVM_GET_LAPIC"));

        let mut clone = traced(&snapshot.restore_command(), log.path());
        clone.send("\n\n");
        clone.succeed();
        assert!(is_last_before("KVM_SET_LAPIC", "KVM_SET_MSRS"));
        assert!(is_last_before("KVM_SET_IRQCHIP", "KVM_SET_PIT2"));
    });
}
