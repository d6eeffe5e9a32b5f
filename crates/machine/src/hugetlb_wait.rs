//! Waiting for a page from an empty hugetlb pool.
//!
//! A huge page that the guest gave back may have been taken by another process by the time that the
//! guest touches it again. No data is lost, so the guest waits until the pool has a page. The
//! failed fault shows up in one of three ways:
//!
//! - `KVM_RUN` fails with `EFAULT`, if the guest had interrupts off.
//! - Otherwise KVM hands the fault to a kernel thread, ignores its failure, and lets the guest
//!   fault again without end. Only the vCPU's statistics show that: see [`SpinDetector`].
//! - A device thread gets `SIGBUS`: see [`retry_bus_errors`].

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use ebb_memory::GuestRam;
use kvm_ioctls::VcpuFd;
use vm_memory::GuestMemoryBackend;
use vmm_sys_util::signal::register_signal_handler;

use crate::kvm::KVM_GET_STATS_FD;

pub const RETRY_PERIOD: Duration = Duration::from_millis(200);

const WARNING: &str =
    "the hugetlb pool is empty, and the guest is waiting for a page; raise nr_hugepages";
/// A vCPU is checked each time that it has used this much CPU time, so an idle vCPU is never woken
/// for a check.
const CHECK_PERIOD_NS: i64 = 20_000_000;
/// A vCPU is spinning once it has taken this many faults in a row that KVM could not resolve.
const SPIN_FAULTS: u64 = 100;

static HAS_WARNED: AtomicBool = AtomicBool::new(false);

pub fn warn_once() {
    if !HAS_WARNED.swap(true, SeqCst) {
        tracing::warn!("{WARNING}");
    }
}

/// Notices a vCPU that keeps taking page faults which KVM cannot resolve.
pub struct SpinDetector {
    statistics: File,
    /// The offset in `statistics` of the count of all page faults.
    taken_offset: u64,
    /// The offsets of the counts of faults that were resolved, one for each way of resolving them.
    resolved_offsets: Vec<u64>,
    /// The count of all faults at the last check that found a newly resolved one.
    taken_at_progress: u64,
    /// The sum of the resolved faults at the last check.
    last_resolved: u64,
}

impl SpinDetector {
    /// Starts a CPU timer that sends `signal` to the calling thread when a check is due. Returns
    /// `None` before Linux 5.19.
    pub fn start(vcpu: &VcpuFd, signal: libc::c_int) -> Option<Self> {
        // SAFETY: the request takes no argument.
        let fd = unsafe { libc::ioctl(vcpu.as_raw_fd(), KVM_GET_STATS_FD, 0) };
        // SAFETY: the descriptor is new, and nothing else owns it.
        let statistics = (fd >= 0).then(|| unsafe { File::from_raw_fd(fd) })?;
        let counters = counter_offsets(&statistics).ok()?;
        let offset =
            |wanted: &str| counters.iter().find(|(name, _)| name == wanted).map(|found| found.1);
        let resolved = ["pf_fixed", "pf_emulate", "pf_spurious", "pf_guest"].map(offset);
        let detector = Self {
            statistics,
            taken_offset: offset("pf_taken")?,
            resolved_offsets: resolved.into_iter().collect::<Option<_>>()?,
            taken_at_progress: 0,
            last_resolved: 0,
        };
        start_cpu_timer(signal).then_some(detector)
    }

    pub fn is_spinning(&mut self) -> bool {
        let read = |&offset: &u64| {
            let mut value = [0; 8];
            self.statistics
                .read_exact_at(&mut value, offset)
                .map_or(0, |()| u64::from_ne_bytes(value))
        };
        let taken = read(&self.taken_offset);
        let resolved = self.resolved_offsets.iter().map(read).sum();
        if resolved != self.last_resolved {
            self.taken_at_progress = taken;
            self.last_resolved = resolved;
        }
        taken.saturating_sub(self.taken_at_progress) >= SPIN_FAULTS
    }
}

/// The name and the file offset of each counter in KVM's binary statistics.
fn counter_offsets(statistics: &File) -> io::Result<Vec<(String, u64)>> {
    const DESCRIPTOR_BYTES: usize = 16;
    let word = |bytes: &[u8], index: usize| u32::from_ne_bytes(bytes.as_chunks().0[index]);
    let mut header = [0; 24];
    statistics.read_exact_at(&mut header, 0)?;
    // These are the 32-bit fields of `kvm_stats_header`.
    let name_bytes = word(&header, 1);
    let count = word(&header, 2);
    let descriptors_at = word(&header, 4);
    let data_at = word(&header, 5);
    let stride = DESCRIPTOR_BYTES + name_bytes as usize;
    let mut descriptors = vec![0; stride * count as usize];
    statistics.read_exact_at(&mut descriptors, descriptors_at.into())?;
    let counters = descriptors.chunks(stride).map(|descriptor| {
        let name = String::from_utf8_lossy(&descriptor[DESCRIPTOR_BYTES..]);
        let offset_in_data = word(descriptor, 2);
        (name.trim_end_matches('\0').into(), u64::from(data_at) + u64::from(offset_in_data))
    });
    Ok(counters.collect())
}

/// Starts a timer on the calling thread's CPU time, which sends it `signal` periodically. Returns
/// whether that worked. The timer is never deleted, so it lasts as long as the process does.
fn start_cpu_timer(signal: libc::c_int) -> bool {
    let period = libc::timespec { tv_sec: 0, tv_nsec: CHECK_PERIOD_NS };
    let schedule = libc::itimerspec { it_interval: period, it_value: period };
    // SAFETY: all zeros is a valid `sigevent`, and each pointer is to a live value of the right
    // type.
    unsafe {
        let mut event = std::mem::zeroed::<libc::sigevent>();
        let mut timer = std::ptr::null_mut();
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_signo = signal;
        event.sigev_notify_thread_id = libc::gettid();
        libc::timer_create(libc::CLOCK_THREAD_CPUTIME_ID, &mut event, &mut timer) == 0
            && libc::timer_settime(timer, 0, &schedule, std::ptr::null_mut()) == 0
    }
}

/// Makes a thread that gets `SIGBUS` on `ram` wait and try again. Any other `SIGBUS` goes to
/// `fatal`.
pub fn retry_bus_errors(ram: &GuestRam, fatal: extern "C" fn(libc::c_int)) -> io::Result<()> {
    static START: AtomicUsize = AtomicUsize::new(0);
    static LAST: AtomicUsize = AtomicUsize::new(0);
    static FATAL: std::sync::OnceLock<extern "C" fn(libc::c_int)> = std::sync::OnceLock::new();

    extern "C" fn handle(signal: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
        // SAFETY: the kernel passes a whole `siginfo_t`, and any bytes of it make an address.
        let (code, address) = unsafe { ((*info).si_code, (*info).si_addr().addr()) };
        let is_in_ram = (START.load(SeqCst)..=LAST.load(SeqCst)).contains(&address);
        if code != libc::BUS_ADRERR || !is_in_ram {
            if let Some(fatal) = FATAL.get() {
                fatal(signal);
            }
            return;
        }
        // The warning is written directly, because the logger takes locks and allocates, which a
        // signal handler must not do.
        if !HAS_WARNED.swap(true, SeqCst) {
            let line = ["ebb: ", WARNING, "\n"].map(|part| io::IoSlice::new(part.as_bytes()));
            let _ = rustix::io::writev(rustix::stdio::stderr(), &line);
        }
        // Returning from the handler retries the access.
        std::thread::sleep(RETRY_PERIOD);
    }

    let last_offset = usize::try_from(ram.memory().last_addr().0).map_err(io::Error::other)?;
    START.store(ram.host_base(), SeqCst);
    LAST.store(ram.host_base() + last_offset, SeqCst);
    FATAL.get_or_init(|| fatal);
    Ok(register_signal_handler(libc::SIGBUS, handle)?)
}
