//! The system calls that rustix leaves out, and small conveniences over the others.

use alloc::vec::Vec;
use core::ffi::{CStr, c_char};

use rustix::event::{Timespec, poll};
use rustix::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use rustix::fs::{Mode, OFlags, open};
use rustix::io::{Errno, Result, read, write};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{Pid, Signal};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use syscalls::{Sysno, syscall};

const HOST_CID: u32 = 2;
const ANY_CID: u32 = u32::MAX;
const BACKLOG: i32 = 128;

/// Linux's `sockaddr_vm`.
#[derive(Default)]
#[repr(C)]
struct VsockAddress {
    family: u16,
    reserved: u16,
    port: u32,
    cid: u32,
    flags: u32,
}

fn checked(outcome: core::result::Result<usize, syscalls::Errno>) -> Result<i32> {
    let value = outcome.map_err(|error| Errno::from_raw_os_error(error.into_raw()))?;
    i32::try_from(value).map_err(|_| Errno::RANGE)
}

pub fn log(message: &str) {
    for part in ["ebb-init: ", message, "\n"] {
        write_to_console(part.as_bytes());
    }
}

pub fn write_to_console(bytes: &[u8]) {
    // SAFETY: the kernel opens the console as this descriptor, and nothing here closes it.
    let _ = write_all(unsafe { rustix::stdio::stdout() }, bytes);
}

pub fn write_all(file: impl AsFd, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[write(&file, bytes)?..];
    }
    Ok(())
}

pub fn write_file(path: &str, contents: &[u8]) -> Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC;
    write_all(open(path, flags, Mode::from(0o644))?, contents)
}

/// Reads at most 1 MiB.
pub fn read_file(path: &str) -> Result<Vec<u8>> {
    let file = open(path, OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())?;
    let mut contents = Vec::new();
    let mut buffer = [0; 4096];
    while contents.len() < 1 << 20
        && let count @ 1.. = read(&file, &mut buffer)?
    {
        contents.extend(&buffer[..count]);
    }
    Ok(contents)
}

pub fn sleep_ms(millis: u32) {
    let _ = poll(&mut [], Some(&Timespec { tv_sec: 0, tv_nsec: i64::from(millis) * 1_000_000 }));
}

/// A descriptor that becomes readable after this many seconds.
pub fn timer(seconds: i64) -> Result<OwnedFd> {
    let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
    let it_value = Timespec { tv_sec: seconds, tv_nsec: 0 };
    let once = Itimerspec { it_interval: Timespec::default(), it_value };
    timerfd_settime(&timer, TimerfdTimerFlags::empty(), &once).map(|_| timer)
}

pub fn exit(status: u8) -> ! {
    loop {
        // SAFETY: the call takes no pointer, and does not return.
        let _ = unsafe { syscall!(Sysno::exit_group, status) };
    }
}

/// Returns `None` in the child.
pub fn fork() -> Result<Option<Pid>> {
    // SAFETY: this program has one thread, so the child's copy of its memory is consistent.
    checked(unsafe { syscall!(Sysno::fork) }).map(Pid::from_raw)
}

/// Runs `work` in a new process, which does not keep `listener` open. What `work` returns is the exit status.
pub fn spawn(listener: &OwnedFd, work: impl FnOnce() -> u8) -> Result<Pid> {
    Ok(fork()?.unwrap_or_else(|| {
        // SAFETY: this process exits without returning to the descriptor's owner.
        unsafe { rustix::io::close(listener.as_raw_fd()) };
        exit(work())
    }))
}

/// Returns only if it fails.
pub fn execute(
    path: &CStr,
    arguments: &[impl AsRef<CStr>],
    environment: &[impl AsRef<CStr>],
) -> Errno {
    fn pointers(strings: &[impl AsRef<CStr>]) -> Vec<*const c_char> {
        strings.iter().map(|string| string.as_ref().as_ptr()).chain([core::ptr::null()]).collect()
    }
    let arguments = pointers(arguments);
    let environment = pointers(environment);
    // SAFETY: each list ends with a null pointer, and points to strings that outlive the call.
    let outcome =
        unsafe { syscall!(Sysno::execve, path.as_ptr(), arguments.as_ptr(), environment.as_ptr()) };
    checked(outcome).err().unwrap_or(Errno::INVAL)
}

/// Blocks the signals that have their bit set, and no others.
pub fn block_signals(mask: u64) -> Result<()> {
    let how = linux_raw_sys::general::SIG_SETMASK;
    // SAFETY: the call reads a mask of the size that it is told.
    checked(unsafe { syscall!(Sysno::rt_sigprocmask, how, &raw const mask, 0, size_of::<u64>()) })
        .map(drop)
}

/// Blocks every signal. The descriptor gives `SIGCHLD`, and those with which programs ask an init to shut down.
pub fn take_signals() -> Result<OwnedFd> {
    block_signals(u64::MAX)?;
    let wanted = [Signal::CHILD, Signal::INT, Signal::TERM, Signal::USR1, Signal::USR2];
    let mask: u64 = wanted.iter().map(|signal| 1 << (signal.as_raw() - 1)).sum();
    let flags = OFlags::CLOEXEC.bits();
    // SAFETY: the call reads a mask of the size that it is told, and returns a new descriptor.
    unsafe {
        let fd = syscall!(Sysno::signalfd4, usize::MAX, &raw const mask, size_of::<u64>(), flags);
        Ok(OwnedFd::from_raw_fd(checked(fd)?))
    }
}

/// Takes a signal from the descriptor of [`take_signals`], and says whether it is `SIGCHLD`.
pub fn is_from_child(signals: &OwnedFd) -> bool {
    let mut record = [0; 128];
    read(signals, &mut record).is_err() || record.starts_with(&Signal::CHILD.as_raw().to_ne_bytes())
}

/// Signals every process but the init.
pub fn signal_all(signal: Signal) {
    kill(-1, signal.as_raw());
}

/// Linux's `kill`, for any signal number.
pub fn kill(target: i32, signal: i32) {
    // SAFETY: the call takes no pointer.
    let _ = unsafe { syscall!(Sysno::kill, target.cast_unsigned(), signal.cast_unsigned()) };
}

pub fn listen() -> Result<OwnedFd> {
    let family = AddressFamily::VSOCK;
    let socket = socket_with(
        family,
        SocketType::STREAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?;
    let address = VsockAddress {
        family: family.as_raw(),
        port: ebb_init::PORT,
        cid: ANY_CID,
        ..VsockAddress::default()
    };
    let fd = socket.as_raw_fd().cast_unsigned();
    // SAFETY: the call reads an address of the size that it is told.
    checked(unsafe { syscall!(Sysno::bind, fd, &raw const address, size_of::<VsockAddress>()) })?;
    rustix::net::listen(&socket, BACKLOG).map(|()| socket)
}

/// Accepts a connection from the host. One from inside the guest could be an ordinary user's, and is closed.
pub fn accept(listener: &OwnedFd) -> Option<OwnedFd> {
    let mut peer = VsockAddress::default();
    let mut length = u32::try_from(size_of::<VsockAddress>()).ok()?;
    let fd = listener.as_raw_fd().cast_unsigned();
    let flags = (SocketFlags::CLOEXEC | SocketFlags::NONBLOCK).bits();
    // SAFETY: the call fills in an address of at most `length` bytes, and returns a new descriptor.
    let socket = unsafe {
        OwnedFd::from_raw_fd(
            checked(syscall!(Sysno::accept4, fd, &raw mut peer, &raw mut length, flags)).ok()?,
        )
    };
    (peer.cid == HOST_CID).then_some(socket)
}

/// # Safety
///
/// `T` must be the structure that `request` takes, and hold no pointer.
pub unsafe fn ioctl<T>(file: &OwnedFd, request: u32, mut argument: T) -> Result<()> {
    // SAFETY: the caller has matched the structure to the request.
    checked(unsafe {
        syscall!(Sysno::ioctl, file.as_raw_fd().cast_unsigned(), request, &raw mut argument)
    })
    .map(drop)
}
