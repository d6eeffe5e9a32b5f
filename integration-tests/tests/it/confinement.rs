//! What a VMM can still do if its guest has taken it over. The test stands in for that guest by
//! using ptrace to inject system calls into the VMM's threads.

use std::ffi::c_void;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::ptr::null_mut;

use ebb_integration_tests::lab::{self, host};
use ebb_integration_tests::process::Running;
use ebb_integration_tests::product::runtime_dir;
use libc::c_long;
use procfs::process::Process;

/// Starts a guest as an ordinary user, with `/tmp/disk` as a read-only disk.
fn start(flags: &str) -> Running {
    let script = format!(
        "exec ebb run --name taken --memory 64M --workload burst,size=8M,hold=1h --disk /tmp/disk,ro {flags}"
    );
    let mut guest = Running::start(
        Command::new("su").env("EBB_RUNTIME_DIR", runtime_dir()).args(["user", "-c", &script]),
    );
    guest.expect("filled");
    guest
}

/// A placeholder argument, which [`inject_syscall`] replaces with the address of its `path`.
const PATH: u64 = u64::MAX;

/// Makes the VMM's thread named `thread`, which must be blocked in a system call, make the system
/// call `number`. Returns the call's result. If the call raises a signal, the signal is delivered
/// to the thread and this returns `None`.
fn inject_syscall(
    vmm: &Running,
    thread: &str,
    number: c_long,
    arguments: [u64; 3],
    path: &str,
) -> Option<i64> {
    let mut tasks = Process::new(vmm.pid()).unwrap().tasks().unwrap().map(Result::unwrap);
    let id = tasks.find(|task| task.stat().unwrap().comm == thread).expect(thread).tid;
    let trace = |request, data: *mut c_void| {
        // SAFETY: only `PTRACE_GETREGS` and `PTRACE_SETREGS` use `data` as a pointer, and both are
        // given a whole `user_regs_struct`.
        assert_eq!(unsafe { libc::ptrace(request, id, 0usize, data) }, 0);
    };
    let stop_signal = || {
        let mut status = 0;
        // SAFETY: `waitpid` writes one integer to `status`, which outlives the call.
        assert_eq!(unsafe { libc::waitpid(id, &raw mut status, libc::__WALL) }, id);
        libc::WSTOPSIG(status)
    };
    let registers = || {
        // SAFETY: `user_regs_struct` has only integer fields, so all zeros is a valid value.
        let mut registers: libc::user_regs_struct = unsafe { std::mem::zeroed() };
        trace(libc::PTRACE_GETREGS, (&raw mut registers).cast());
        registers
    };
    trace(libc::PTRACE_SEIZE, null_mut());
    trace(libc::PTRACE_INTERRUPT, null_mut());
    stop_signal();

    let mut saved = registers();
    assert_ne!(saved.orig_rax, u64::MAX, "{thread} is not in a system call");
    let memory = File::options().write(true).open(format!("/proc/{id}/mem")).unwrap();
    // The path goes in the unused part of the thread's stack.
    let path_address = saved.rsp - 1024;
    memory.write_all_at(format!("{path}\0").as_bytes(), path_address).unwrap();
    let [rdi, rsi, rdx] =
        arguments.map(|argument| if argument == PATH { path_address } else { argument });
    // Rewind to the two-byte `syscall` instruction by which the thread entered the kernel.
    let rip = saved.rip - 2;
    let rax = number.cast_unsigned();
    let mut forged =
        libc::user_regs_struct { rip, rax, orig_rax: u64::MAX, rdi, rsi, rdx, ..saved };
    trace(libc::PTRACE_SETREGS, (&raw mut forged).cast());
    trace(libc::PTRACE_SINGLESTEP, null_mut());
    let signal = stop_signal();
    let result = registers().rax.cast_signed();
    if signal != libc::SIGTRAP {
        trace(libc::PTRACE_DETACH, std::ptr::without_provenance_mut(signal.try_into().unwrap()));
        return None;
    }
    trace(libc::PTRACE_SETREGS, (&raw mut saved).cast());
    trace(libc::PTRACE_DETACH, null_mut());
    std::thread::sleep(std::time::Duration::from_millis(100));
    Some(result)
}

#[test]
fn lab_an_ordinary_users_vmm_can_reach_only_its_own_files_and_dies_of_a_forbidden_call() {
    lab::inside(|| {
        host::add_user();
        host::change("truncate -s 1M /tmp/disk; touch /tmp/other; chown 1000 /tmp/disk /tmp/other");
        let open = |guest: &Running, path, flags: i32| {
            inject_syscall(
                guest,
                "balloon",
                libc::SYS_open,
                [PATH, flags.try_into().unwrap(), 0],
                path,
            )
            .unwrap()
        };
        let socket =
            [libc::AF_UNIX, libc::SOCK_STREAM, 0].map(|argument| argument.try_into().unwrap());

        let unconfined = start("--no-confinement");
        assert!(open(&unconfined, "/tmp/other", libc::O_RDWR) > 0);
        assert!(inject_syscall(&unconfined, "balloon", libc::SYS_socket, socket, "").unwrap() > 0);
        drop(unconfined);

        let guest = start("--cpus 2");
        let tasks: Vec<_> = fs::read_dir(format!("/proc/{}/task", guest.pid())).unwrap().collect();
        assert!(tasks.len() >= 6);
        for task in tasks {
            let status = fs::read_to_string(task.unwrap().path().join("status")).unwrap();
            let lines =
                ["NoNewPrivs:\t1", "Seccomp:\t2", "Uid:\t1000", "CapEff:\t0000000000000000"];
            assert!(lines.iter().all(|line| status.contains(line)), "{status}");
        }
        assert!(open(&guest, "/tmp/disk", libc::O_RDONLY) > 0);
        let denied = i64::from(-libc::EACCES);
        for (path, flags) in [
            ("/tmp/other", libc::O_RDONLY),
            ("/tmp/disk", libc::O_RDWR),
            ("/proc/self/mem", libc::O_RDWR),
        ] {
            assert_eq!(open(&guest, path, flags), denied, "{path}");
        }
        assert_eq!(
            inject_syscall(&guest, "balloon", libc::SYS_unlink, [PATH, 0, 0], "/tmp/other"),
            Some(denied)
        );
        drop(guest);

        for (thread, number, arguments, name) in [
            ("balloon", libc::SYS_socket, socket, "socket (41)"),
            ("balloon", libc::SYS_open, [PATH, libc::O_TRUNC.try_into().unwrap(), 0], "open (2)"),
            ("vcpu0", libc::SYS_execve, [PATH, 0, 0], "execve (59)"),
            ("disk disk0", libc::SYS_clone, [0; 3], "clone (56)"),
            ("console-out", libc::SYS_ioctl, [0, libc::TIOCSTI, PATH], "ioctl (16)"),
            ("console-in", libc::SYS_mprotect, [0, 4096, 7], "mprotect (10)"),
        ] {
            let guest = start("");
            assert_eq!(
                inject_syscall(&guest, thread, number, arguments, "/bin/true"),
                None,
                "{name}"
            );
            let ended = guest.wait();
            assert!(
                ended.status.is_none()
                    && ended.stderr.contains(&format!("forbidden system call, {name}")),
                "{ended:?}"
            );
        }
    });
}
