//! The machine that the benchmarks run on.

use std::ffi::c_void;
use std::time::{Duration, Instant};

use ebb_integration_tests::process::{Running, shell};
use ebb_integration_tests::{GIB, TIMEOUT};
use procfs::{CpuInfo, Current};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub fn describe() -> String {
    let cpu = CpuInfo::current().unwrap();
    let is_hardware =
        cpu.flags(0).unwrap_or_default().iter().any(|flag| ["vmx", "svm"].contains(flag));
    format!(
        "{} cores of {}, Linux {}, KVM {} VMX or SVM, QEMU {}.",
        cpu.num_cores(),
        cpu.model_name(0).unwrap_or("an unknown CPU"),
        shell("uname -r | cut -d . -f 1,2").trim(),
        if is_hardware { "with" } else { "without" },
        shell("qemu-system-x86_64 --version | awk 'NR == 1 { print $4 }'").trim(),
    )
}

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// An anonymous mapping on transparent huge pages, all of which is resident.
struct Touched {
    start: *mut c_void,
    len: usize,
}

impl Touched {
    fn new(bytes: u64) -> Self {
        let len = usize::try_from(bytes).unwrap();
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, and nothing refers to it.
        unsafe {
            let start =
                mm::mmap_anonymous(std::ptr::null_mut(), len, protection, MapFlags::PRIVATE)
                    .unwrap();
            mm::madvise(start, len, Advice::LinuxHugepage).unwrap();
            mm::madvise(start, len, Advice::LinuxPopulateWrite).unwrap();
            Self { start, len }
        }
    }
}

impl Drop for Touched {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing refers to it.
        unsafe { mm::munmap(self.start, self.len) }.unwrap();
    }
}

/// Returns the milliseconds that one `MADV_DONTNEED` of 1 GiB takes with no guest, which is the
/// lower bound for any VMM.
pub fn bare_madvise() -> f64 {
    let memory = Touched::new(GIB);
    let started = Instant::now();
    // SAFETY: the mapping is ours, and nothing refers to it.
    unsafe { mm::madvise(memory.start, memory.len, Advice::LinuxDontNeed) }.unwrap();
    millis(started.elapsed())
}

/// Touches and frees more memory than a guest is about to use. If this machine is itself a VM, its
/// free memory may have been returned to its own host, whose page faults would distort the timing.
pub fn warm(bytes: u64) {
    drop(Touched::new(bytes + GIB / 2));
}

/// Raises this process's limit on open files as far as it may.
pub fn raise_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
}

/// Polls every `period` until the process's resident size is down to `bytes`.
pub fn wait_for_resident(process: &Running, bytes: u64, period: Duration) {
    let started = Instant::now();
    while process.resident() > bytes {
        let is_late = started.elapsed() > TIMEOUT / 2;
        assert!(
            !is_late,
            "{} bytes are still resident, not {bytes}:\n{}",
            process.resident(),
            process.log()
        );
        std::thread::sleep(period);
    }
}
