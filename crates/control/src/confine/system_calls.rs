//! seccomp: the system calls that the VMM may make once its guest runs.

use std::collections::BTreeMap;
use std::io::{Cursor, Write};
use std::sync::OnceLock;

use anyhow::Context;
use ebb_memory::Backing;
use libc::*;
use linux_raw_sys::general::pm_scan_arg;
use linux_raw_sys::ioctl::{BLKDISCARD, UFFDIO_COPY, UFFDIO_WAKE};
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};
use syscalls::Sysno;

use crate::Config;

/// A function that ends the process after a fatal signal, once this crate's own handler has run. It
/// must be async-signal-safe.
pub type FatalSignalHandler = extern "C" fn(c_int);

/// System calls that every machine may make with any arguments. None creates a socket, a process or
/// a file, or runs a program.
const ALLOWED: &[&[c_long]] = &[
    // Descriptors that are open already.
    &[
        SYS_read,
        SYS_write,
        SYS_writev,
        SYS_pread64,
        SYS_pwrite64,
        SYS_preadv2,
        SYS_pwritev2,
        SYS_lseek,
        SYS_close,
    ],
    // Detaching from the terminal.
    &[SYS_dup2, SYS_setsid],
    &[SYS_poll, SYS_ppoll, SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait],
    &[SYS_accept4, SYS_recvfrom, SYS_sendto, SYS_shutdown],
    // Reading kernel statistics, and cleaning up at exit. Landlock restricts the paths.
    &[
        SYS_fstat,
        SYS_fstatfs,
        SYS_newfstatat,
        SYS_statx,
        SYS_sysinfo,
        Sysno::cachestat as c_long,
        SYS_unlink,
        SYS_rmdir,
    ],
    // The backtrace of a panic.
    &[SYS_getcwd, SYS_readlink],
    // Memory.
    &[SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_process_madvise, SYS_mincore],
    // Threads, time and signals.
    &[SYS_futex, SYS_sched_yield, SYS_sched_getaffinity, SYS_set_robust_list, SYS_rseq, SYS_clone3],
    &[SYS_clock_gettime, SYS_clock_nanosleep, SYS_nanosleep, SYS_restart_syscall, SYS_getrandom],
    &[SYS_timer_create, SYS_timer_settime],
    &[SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack],
    &[SYS_getpid, SYS_gettid, SYS_getpgid, SYS_getpgrp, SYS_exit, SYS_exit_group],
];

/// The `ioctl` requests of every machine, other than those to KVM.
const IOCTLS: [Ioctl; 8] = [
    _IOWR::<pm_scan_arg>(b'f' as u32, 16), // PAGEMAP_SCAN
    FIONBIO,
    TIOCGPGRP,
    TIOCGWINSZ,
    TCGETS,
    TCSETS,
    TCGETS2,
    TCSETS2,
];

/// The bits of an `ioctl` request that name its driver, and their value for KVM.
const IOCTL_TYPE_MASK: u64 = 0xff00;
const KVM_IOCTL_TYPE: u64 = 0xae00;

static ON_FATAL_SIGNAL: OnceLock<FatalSignalHandler> = OnceLock::new();

/// The allowed system calls. A call must match one of its rules, unless it has none.
type Rules = BTreeMap<c_long, Vec<SeccompRule>>;

/// The system calls that this VM's devices and features need.
fn rules(config: &Config) -> Result<Rules, seccompiler::BackendError> {
    let machine = &config.machine;
    let when = |argument, test: SeccompCmpOp, value: u64| {
        SeccompRule::new(vec![SeccompCondition::new(
            argument,
            SeccompCmpArgLen::Dword,
            test,
            value,
        )?])
    };
    let bits = |flags: c_int| u64::from(flags.cast_unsigned());
    let without = |argument, flags| when(argument, MaskedEq(bits(flags)), 0);
    let own_pid = std::process::id().into();
    let mut calls = ALLOWED.concat();
    let mut fcntls = vec![F_GETFD];
    let mut ioctls = [&ebb_machine::RUNTIME_IOCTLS.concat()[..], &IOCTLS].concat();
    let mut forbidden_open_flags = O_CREAT | O_TRUNC | O_TMPFILE & !O_DIRECTORY;
    if config.firecracker_id.is_some() {
        // `PUT /snapshot/create` writes files.
        calls.extend([SYS_flock, SYS_fsync, SYS_rename, SYS_renameat2]);
        fcntls.push(F_OFD_GETLK);
        forbidden_open_flags &= !O_CREAT;
    }
    if !machine.disks.is_empty() {
        // `PATCH /drives` opens and locks a new image.
        fcntls.push(F_OFD_SETLK);
    }
    if machine.disks.iter().any(|disk| !disk.is_read_only) {
        calls.extend([SYS_fdatasync, SYS_sync_file_range, SYS_fallocate, SYS_fadvise64]);
        ioctls.push(BLKDISCARD.into());
    }
    if config.has_init() && machine.locks_code {
        // The init says where the kernel's text is.
        calls.push(SYS_mlock2);
    }
    if matches!(machine.memory.backing, Backing::Memfd | Backing::Hugetlb) {
        calls.push(SYS_fallocate);
    }
    if machine.taps().next().is_some() {
        ioctls.push(TUNSETOFFLOAD);
    }
    if machine.has_user_network() {
        calls.extend(ebb_network::SYSTEM_CALLS);
    }
    if !machine.volumes.is_empty() {
        calls.extend(ebb_share::SYSTEM_CALLS);
        fcntls.extend(ebb_share::FCNTLS);
    }
    if config.pod.is_some() {
        // Adding an image makes a device, and port forwarding asks which port a connection is for.
        calls.extend([SYS_eventfd2, SYS_getsockname]);
        fcntls.push(F_DUPFD_CLOEXEC);
        ioctls.extend(ebb_machine::HOTPLUG_IOCTLS);
    }
    if machine.memory.fault_around > 1 {
        ioctls.extend([UFFDIO_COPY, UFFDIO_WAKE].map(Ioctl::from));
    }
    let mut families = Vec::new();
    if machine.vsock.as_ref().is_some_and(ebb_machine::Vsock::has_socket) {
        calls.push(SYS_connect);
        families.push(when(0, Eq, bits(AF_UNIX))?);
    }
    if config.user_network.connects_out() {
        families.extend([when(0, Eq, bits(AF_INET))?, when(0, Eq, bits(AF_INET6))?]);
    }
    let mut sockets = Vec::new();
    // An empty list of rules would allow every family.
    if !families.is_empty() {
        sockets.push((SYS_socket, families));
    }
    if config.has_init() {
        sockets.push((SYS_socketpair, vec![when(0, Eq, bits(AF_UNIX))?]));
    }
    let second_argument_in = |values: Vec<u64>| {
        values.into_iter().map(|value| when(1, Eq, value)).collect::<Result<_, _>>()
    };
    let mut ioctls: Vec<_> = second_argument_in(ioctls)?;
    if machine.lists_empty_slots && config.pod.is_none() {
        // Making a template sets the guest's clocks and registers.
        ioctls.push(when(1, MaskedEq(IOCTL_TYPE_MASK), KVM_IOCTL_TYPE)?);
    }
    let conditional = [
        (SYS_ioctl, ioctls),
        (SYS_fcntl, second_argument_in(fcntls.into_iter().map(bits).collect())?),
        (SYS_open, vec![without(1, forbidden_open_flags)?]),
        (SYS_openat, vec![without(2, forbidden_open_flags)?]),
        (SYS_mmap, vec![without(2, PROT_EXEC)?]),
        (SYS_mprotect, vec![without(2, PROT_EXEC)?]),
        (SYS_clone, vec![when(0, MaskedEq(bits(CLONE_THREAD)), bits(CLONE_THREAD))?]),
        (SYS_prctl, vec![when(0, Eq, bits(PR_SET_NAME))?]),
        (SYS_tgkill, vec![when(0, Eq, own_pid)?]),
        (SYS_pidfd_open, vec![when(0, Eq, own_pid)?]),
    ];
    Ok(calls.into_iter().map(|call| (call, Vec::new())).chain(conditional).chain(sockets).collect())
}

/// Applies the seccomp filter to every thread, present and future, and sets `no_new_privs`. `on_fatal_signal`
/// ends the process after a forbidden call.
pub fn restrict_system_calls(
    config: &Config,
    on_fatal_signal: FatalSignalHandler,
) -> anyhow::Result<()> {
    ON_FATAL_SIGNAL.get_or_init(|| on_fatal_signal);
    let apply = |rules, otherwise, matched| {
        let program = BpfProgram::try_from(SeccompFilter::new(
            rules,
            otherwise,
            matched,
            TargetArch::x86_64,
        )?)?;
        seccompiler::apply_filter_all_threads(&program)
    };
    vmm_sys_util::signal::register_signal_handler(SIGSYS, report_and_die)?;
    // seccomp cannot inspect the flags of `clone3`. Returning `ENOSYS` makes libc fall back to
    // `clone`.
    let enosys = SeccompAction::Errno(ENOSYS.cast_unsigned());
    apply(Rules::from([(SYS_clone3, Vec::new())]), SeccompAction::Allow, enosys)
        .and_then(|()| apply(rules(config)?, SeccompAction::Trap, SeccompAction::Allow))
        .context("cannot confine the VMM with seccomp; --no-confinement runs without")
}

/// The `SIGSYS` handler. The kernel has already blocked the call, so security does not depend on
/// this running.
extern "C" fn report_and_die(signal: c_int, info: *mut siginfo_t, _: *mut c_void) {
    const SYS_SECCOMP: c_int = 1;
    // SAFETY: the kernel passes a whole `siginfo_t`, and any bytes of it make an integer.
    let number = unsafe {
        let info =
            &(*info.cast::<linux_raw_sys::general::siginfo>()).__bindgen_anon_1.__bindgen_anon_1;
        (info.si_code == SYS_SECCOMP).then_some(info._sifields._sigsys._syscall)
    };
    if let Some(number) = number {
        let name =
            usize::try_from(number).ok().and_then(Sysno::new).map_or("unknown", |call| call.name());
        // A signal handler must not take locks or allocate.
        let mut line = Cursor::new([0; 256]);
        let _ = writeln!(
            line,
            "ebb: stopped for a forbidden system call, {name} ({number}); this is a fault in ebb, or an attack by the guest"
        );
        let length = usize::try_from(line.position()).unwrap_or(0);
        let _ = rustix::io::write(rustix::stdio::stderr(), &line.get_ref()[..length]);
    }
    if let Some(on_fatal_signal) = ON_FATAL_SIGNAL.get() {
        on_fatal_signal(signal);
    }
}
