//! Fault injection: system calls that fail or stall, and damaged files.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

/// Makes every system call that discards memory do nothing and return `errno`. With 0, the calls
/// appear to succeed.
pub fn break_discards(command: &mut Command, errno: i32) -> &mut Command {
    let rules = |argument| {
        let advice = [libc::MADV_DONTNEED, libc::MADV_DONTNEED_LOCKED, libc::MADV_FREE];
        let rule = |advice: i32| {
            let value = advice.try_into().unwrap();
            let is_it =
                SeccompCondition::new(argument, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value);
            SeccompRule::new(vec![is_it.unwrap()]).unwrap()
        };
        advice.map(rule).to_vec()
    };
    let calls =
        BTreeMap::from([(libc::SYS_madvise, rules(2)), (libc::SYS_process_madvise, rules(3))]);
    fail(command, calls, errno)
}

/// Makes `O_TMPFILE` fail, as it does on NFS and on overlayfs before Linux 6.10.
pub fn without_unnamed_files(command: &mut Command) -> &mut Command {
    let rules = |argument| {
        let flag = libc::O_TMPFILE.try_into().unwrap();
        let has_it = SeccompCmpOp::MaskedEq(flag);
        let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, has_it, flag);
        vec![SeccompRule::new(vec![condition.unwrap()]).unwrap()]
    };
    let calls = BTreeMap::from([(libc::SYS_open, rules(1)), (libc::SYS_openat, rules(2))]);
    fail(command, calls, libc::EOPNOTSUPP)
}

/// Returns the command wrapped in strace. `options` are strace's long options, separated by spaces,
/// and the first is given without its leading dashes.
pub fn under_strace(command: &Command, options: &str) -> Command {
    let mut strace = Command::new("strace");
    // With -D the command is the child, so it gets the signals and gives the exit status.
    strace.args(["-Dfqqo", "/dev/null"]).args(format!("--{options}").split(' '));
    strace.arg(command.get_program()).args(command.get_args());
    strace.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    strace
}

/// Flips a bit of a file, and puts its time of modification back. Doing it again repairs the file.
pub fn damage(path: &Path, offset: u64) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    let mut byte = [0];
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 1], offset).unwrap();
    file.set_modified(modified).unwrap();
}

/// Gives the command a seccomp filter under which `calls` return `errno`. The command's children
/// inherit the filter.
fn fail(command: &mut Command, calls: BTreeMap<i64, Vec<SeccompRule>>, errno: i32) -> &mut Command {
    let failure = SeccompAction::Errno(errno.cast_unsigned());
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, failure, TargetArch::x86_64);
    let program = BpfProgram::try_from(filter.unwrap()).unwrap();
    let apply =
        move || seccompiler::apply_filter(&program).map_err(|_| std::io::ErrorKind::Other.into());
    // SAFETY: this makes two system calls and allocates nothing, which is safe between fork and
    // exec.
    unsafe { command.pre_exec(apply) }
}
