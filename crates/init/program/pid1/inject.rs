//! Making another process call `wait4`, as a debugger calls a function. The process is traced only
//! for that moment, and sees no more than it would of `SIGSTOP` and `SIGCONT`.

use rustix::io::{Errno, Result};
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use crate::process;
use crate::procfs::Status;

const CONT: i32 = 7;
const GETREGS: i32 = 12;
const SETREGS: i32 = 13;
const DETACH: i32 = 17;
const SYSCALL: i32 = 24;
const SEIZE: i32 = 0x4206;
const INTERRUPT: i32 = 0x4207;
const OPTION_MARK_SYSCALL_STOPS: usize = 1;
/// The status of the stop that `INTERRUPT` causes, and of one at a system call's entry or exit.
const INTERRUPT_STOP: i32 = 0x8005;
const SYSCALL_STOP: i32 = 0x85;

/// Linux's `user_regs_struct`, and the indexes of some registers in it.
type Registers = [usize; 27];
const R10: usize = 7;
const RAX: usize = 10;
const RDX: usize = 12;
const RSI: usize = 13;
const RDI: usize = 14;
const ORIG_RAX: usize = 15;
const RIP: usize = 16;
const CS: usize = 17;
const CS_64_BIT: usize = 0x33;
const SYSCALL_INSTRUCTION_BYTES: usize = 2;
/// The value of `ORIG_RAX` outside a system call.
const NO_SYSCALL: usize = usize::MAX;

/// A process that this one traces until the value is dropped.
struct Tracee {
    pid: Pid,
    /// A signal that arrived meanwhile, which the process gets when it is released.
    signal: usize,
}

impl Tracee {
    /// Makes a request whose data is a number.
    fn request(&self, request: i32, data: usize) -> Option<()> {
        // SAFETY: none of the requests that are passed here treats its data as a pointer.
        unsafe { nc::ptrace(request, self.pid.as_raw_pid(), 0, data) }.ok().map(drop)
    }

    fn transfer(&self, request: i32, registers: &mut Registers) -> Option<()> {
        let address = registers.as_mut_ptr() as usize;
        // SAFETY: `GETREGS` and `SETREGS` access one `user_regs_struct` at that address.
        unsafe { nc::ptrace(request, self.pid.as_raw_pid(), 0, address) }.ok().map(drop)
    }

    /// Makes a request, and waits for the next stop. Fails unless that is the `expected` one.
    fn run(&mut self, request: i32, expected: i32) -> Option<()> {
        self.request(request, 0)?;
        // `NOWAIT` leaves an exit status for the session to collect.
        let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let stop = waitid(WaitId::Pid(self.pid), options).ok()??.trapping_signal()?;
        if stop <= 64 {
            self.signal = stop.try_into().ok()?;
        }
        (stop == expected).then_some(())
    }

    /// Runs `wait4` for one zombie. `interrupted` are the registers at the end of a system call, so
    /// the instruction before theirs makes another.
    fn reap(&mut self, interrupted: &Registers, zombie: usize) -> Option<()> {
        let mut registers = *interrupted;
        registers[RIP] -= SYSCALL_INSTRUCTION_BYTES;
        registers[ORIG_RAX] = NO_SYSCALL;
        registers[RAX] = nc::SYS_WAIT4;
        registers[RDI] = zombie;
        registers[RSI] = 0;
        registers[RDX] = linux_raw_sys::general::WNOHANG as usize;
        registers[R10] = 0;
        self.transfer(SETREGS, &mut registers)?;
        self.run(SYSCALL, SYSCALL_STOP)?;
        self.run(SYSCALL, SYSCALL_STOP)
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        self.request(DETACH, self.signal);
    }
}

/// Starts a process that makes `parent` reap these zombies, whose IDs are those of its own namespace.
/// It is worth trying again later if this fails, or if that process does.
pub fn start(parent: Pid, zombies: &[usize]) -> Result<Option<Pid>> {
    let status = Status::of(parent.as_raw_pid());
    // A seccomp filter might kill the process for the call.
    if !matches!(status.field("Seccomp"), "" | "0") {
        return Ok(None);
    }
    // A process that sleeps is almost always in a system call.
    if !status.field("State").starts_with('S') {
        return Err(Errno::AGAIN);
    }
    Ok(Some(process::fork()?.unwrap_or_else(|| {
        // SAFETY: this process exits without returning to the descriptors' owners.
        let _ = unsafe { nc::close_range(3, u32::MAX, 0) };
        process::exit(reap_traced(parent, zombies).is_none().into())
    })))
}

fn reap_traced(pid: Pid, zombies: &[usize]) -> Option<()> {
    let mut tracee = Tracee { pid, signal: 0 };
    tracee.request(SEIZE, OPTION_MARK_SYSCALL_STOPS)?;
    tracee.run(INTERRUPT, INTERRUPT_STOP)?;
    let mut interrupted = [0; 27];
    tracee.transfer(GETREGS, &mut interrupted)?;
    if interrupted[CS] != CS_64_BIT {
        return Some(());
    }
    if interrupted[ORIG_RAX] == NO_SYSCALL {
        return None;
    }
    let outcome = zombies.iter().try_for_each(|&zombie| tracee.reap(&interrupted, zombie));
    tracee.transfer(SETREGS, &mut interrupted)?;
    outcome?;
    // The kernel restarts the interrupted call only on its way out of signal handling, so the
    // process is stopped there once more.
    tracee.request(INTERRUPT, 0)?;
    tracee.run(CONT, INTERRUPT_STOP)
}
