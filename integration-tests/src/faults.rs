//! Makes system calls fail in a program, and in all that it starts.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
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
    let failure = SeccompAction::Errno(errno.cast_unsigned());
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, failure, TargetArch::x86_64);
    let program = BpfProgram::try_from(filter.unwrap()).unwrap();
    let apply =
        move || seccompiler::apply_filter(&program).map_err(|_| std::io::ErrorKind::Other.into());
    // SAFETY: this makes two system calls and allocates nothing, which is safe between fork and exec.
    unsafe { command.pre_exec(apply) }
}
