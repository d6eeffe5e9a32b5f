//! Compiling an OCI seccomp profile to classic BPF. `seccompiler` cannot, since a profile has many
//! actions and several architectures, and libseccomp is a C library.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use ebb_init::pod::Seccomp;
use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET, BPF_W,
    SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_KILL_THREAD,
    SECCOMP_RET_LOG, SECCOMP_RET_TRACE, SECCOMP_RET_TRAP,
};
use serde::Deserialize;

use super::unsupported;

/// The offsets in the kernel's `seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;
const X86_64: u32 = 0xc000_003e;
const X86: u32 = 0x4000_0003;
/// x32's calls have numbers from here on, under the architecture of x86-64.
const FIRST_X32: u32 = 1 << 30;
/// The calls of 32-bit programs that stand for many others, and would get round a rule for one of those.
const MULTIPLEXERS: [&str; 2] = ["socketcall", "ipc"];
const NO_SUCH_CALL: u32 = SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned();

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Profile {
    default_action: String,
    default_errno_ret: Option<u16>,
    architectures: Vec<String>,
    flags: Vec<String>,
    syscalls: Vec<Rule>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Rule {
    names: Vec<String>,
    action: String,
    errno_ret: Option<u16>,
    args: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    index: u32,
    value: u64,
    value_two: u64,
    op: String,
}

/// The bytes of a `sock_filter`.
type Instruction = [u8; 8];
/// Code that ends by returning an action, or that goes on to what follows it.
type Code = Vec<Instruction>;

/// `skips` are how far to jump if the instruction's test holds, and if it does not.
fn instruction(code: u32, skips: [u8; 2], value: u32) -> Instruction {
    let [low, high, ..] = code.to_le_bytes();
    let [a, b, c, d] = value.to_le_bytes();
    [low, high, skips[0], skips[1], a, b, c, d]
}

fn load(offset: u32) -> Instruction {
    instruction(BPF_LD | BPF_W | BPF_ABS, [0; 2], offset)
}

fn finish(action: u32) -> Instruction {
    instruction(BPF_RET, [0; 2], action)
}

fn jump(test: u32, value: u32, skips: [u8; 2]) -> Instruction {
    instruction(BPF_JMP | test, skips, value)
}

/// Follows `test` with `body`. The test enters the body by skipping one instruction, and passes it
/// by skipping none.
fn guarded(test: &[Instruction], body: &[Instruction]) -> Code {
    [test, &[jump(BPF_JA, body.len().try_into().unwrap_or(u32::MAX), [0; 2])], body].concat()
}

fn action(name: &str, errno: Option<u16>) -> anyhow::Result<u32> {
    let errno = errno.map_or(libc::EPERM.cast_unsigned(), u32::from);
    Ok(match name.strip_prefix("SCMP_ACT_").unwrap_or_default() {
        "ALLOW" => SECCOMP_RET_ALLOW,
        "ERRNO" => SECCOMP_RET_ERRNO | errno,
        "KILL" | "KILL_THREAD" => SECCOMP_RET_KILL_THREAD,
        "KILL_PROCESS" => SECCOMP_RET_KILL_PROCESS,
        "LOG" => SECCOMP_RET_LOG,
        "TRACE" => SECCOMP_RET_TRACE | errno,
        "TRAP" => SECCOMP_RET_TRAP,
        "NOTIFY" => {
            bail!(unsupported(name, "a listener on the host cannot act for a process of the guest"))
        }
        _ => bail!("{name:?} is not a seccomp action"),
    })
}

impl Condition {
    /// Code that runs `body` if the condition holds. A 32-bit program's argument has no high half.
    fn around(&self, body: &[Instruction], is_wide: bool) -> anyhow::Result<Code> {
        ensure!(self.index < 6, "a system call has no argument {}", self.index);
        let operator = self.op.strip_prefix("SCMP_CMP_").unwrap_or_default();
        let (test, is_negated) = match operator {
            "EQ" | "MASKED_EQ" => (BPF_JEQ, false),
            "NE" => (BPF_JEQ, true),
            "GT" => (BPF_JGT, false),
            "LE" => (BPF_JGT, true),
            "GE" => (BPF_JGE, false),
            "LT" => (BPF_JGE, true),
            _ => bail!("{:?} is not a seccomp operator", self.op),
        };
        let (mask, value) = if operator == "MASKED_EQ" {
            (self.value, self.value_two)
        } else {
            (u64::MAX, self.value)
        };
        #[expect(clippy::cast_possible_truncation, reason = "each is one half")]
        let half = |number: u64, index: u32| (number >> (32 * index)) as u32;
        let fetch = |index| {
            let keep = instruction(BPF_ALU | BPF_AND, [0; 2], half(mask, index));
            [load(ARGUMENTS + 8 * self.index + 4 * index), keep]
        };
        let [holds, fails] = if is_negated { [0, 1] } else { [1, 0] };
        let low = [&fetch(0)[..], &[jump(test, half(value, 0), [holds, fails])]].concat();
        if !is_wide {
            return Ok(guarded(&low, body));
        }
        // The high half decides unless it is equal. The skips count from each jump to the end of `low`.
        let if_greater = if test == BPF_JEQ { fails } else { holds };
        let high = [
            jump(BPF_JGT, half(value, 1), [4 + if_greater, 0]),
            jump(BPF_JEQ, half(value, 1), [0, 3 + fails]),
        ];
        Ok(guarded(&[&fetch(1)[..], &high, &low].concat(), body))
    }
}

impl Rule {
    fn compile(&self, is_wide: bool) -> anyhow::Result<Code> {
        let body = vec![finish(action(&self.action, self.errno_ret)?)];
        let conditions = &self.args;
        let is_repeated = |one: &Condition| {
            conditions.iter().filter(|other| other.index == one.index).count() > 1
        };
        // runc takes any one condition as enough if two of them are on the same argument.
        if conditions.iter().any(is_repeated) {
            let each = conditions.iter().map(|condition| condition.around(&body, is_wide));
            return Ok(each.collect::<anyhow::Result<Vec<_>>>()?.concat());
        }
        conditions.iter().try_fold(body, |body, condition| condition.around(&body, is_wide))
    }
}

impl Profile {
    /// Returns `None` if the configuration has no profile.
    pub fn compile(&self) -> anyhow::Result<Option<Seccomp>> {
        if self.default_action.is_empty() && self.syscalls.is_empty() {
            return Ok(None);
        }
        let on = |architecture, code: Code| guarded(&[jump(BPF_JEQ, architecture, [1, 0])], &code);
        let mut program = vec![load(ARCHITECTURE)];
        let number = |name: &str| name.parse().ok().map(|call: syscalls::x86_64::Sysno| call.id());
        program.extend(on(X86_64, self.compile_for(number, true)?));
        if self.architectures.iter().any(|name| name == "SCMP_ARCH_X86") {
            let number = |name: &str| name.parse().ok().map(|call: syscalls::x86::Sysno| call.id());
            program.extend(on(X86, self.compile_for(number, false)?));
        }
        program.push(finish(SECCOMP_RET_KILL_THREAD));
        ensure!(program.len() <= 4096, "the seccomp profile is longer than Linux allows");
        let flags = self.flags.iter().try_fold(0, |flags, name| {
            let known =
                ["TSYNC", "LOG", "SPEC_ALLOW"].map(|end| format!("SECCOMP_FILTER_FLAG_{end}"));
            let bit = known.iter().position(|known| known == name);
            anyhow::Ok(flags | 1 << bit.with_context(|| format!("{name:?} is not a seccomp flag"))?)
        })?;
        Ok(Some(Seccomp { program, flags }))
    }

    /// The code for one architecture. A name that `number` does not know is that of another's call.
    fn compile_for(
        &self,
        number: impl Fn(&str) -> Option<i32>,
        is_wide: bool,
    ) -> anyhow::Result<Code> {
        let default = action(&self.default_action, self.default_errno_ret)?;
        let number = |name: &str| number(name).map(i32::cast_unsigned);
        // A rule without conditions overrides those that have some, as in libseccomp.
        let (plain, conditional): (Vec<_>, Vec<_>) =
            self.syscalls.iter().partition(|rule| rule.args.is_empty());
        let mut calls: BTreeMap<u32, Code> = BTreeMap::new();
        for rule in conditional {
            let code = rule.compile(is_wide)?;
            for call in rule.names.iter().filter_map(|name| number(name)) {
                calls.entry(call).or_default().extend(&code);
            }
        }
        calls.values_mut().for_each(|code| code.push(finish(default)));
        for rule in plain.into_iter().rev() {
            let code = rule.compile(is_wide)?;
            calls.extend(rule.names.iter().filter_map(|name| Some((number(name)?, code.clone()))));
        }
        let newest = calls.last_key_value().map_or(0, |(&call, _)| call);
        for call in MULTIPLEXERS.into_iter().filter_map(number) {
            calls.entry(call).or_insert(vec![finish(NO_SUCH_CALL)]);
        }

        // Neighbouring calls with the same code share one test.
        let mut ranges: Vec<(u32, Code)> = Vec::new();
        for call in 0..=calls.last_key_value().map_or(0, |(&call, _)| call) {
            let code = calls.remove(&call).unwrap_or(vec![finish(default)]);
            ranges.pop_if(|(_, last)| *last == code);
            ranges.push((call, code));
        }
        // A call that is newer than a list of allowed ones is said not to exist, so that libc tries an older one.
        let is_permissive = [SECCOMP_RET_ALLOW, SECCOMP_RET_LOG].contains(&default);
        ranges.push((
            FIRST_X32 - 1,
            vec![finish(if is_permissive || newest == 0 { default } else { NO_SUCH_CALL })],
        ));
        let tests =
            ranges.iter().flat_map(|(last, code)| guarded(&[jump(BPF_JGT, *last, [0, 1])], code));
        Ok([load(NUMBER)].into_iter().chain(tests).chain([finish(NO_SUCH_CALL)]).collect())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Makes a system call on a thread of its own, under the profile. Returns the error's number, or 0.
    fn call_under(profile: &Value, call: libc::c_long, arguments: [u64; 2]) -> i32 {
        let profile: Profile = crate::oci::parse(profile.to_string().as_bytes()).unwrap();
        let mut program = profile.compile().unwrap().unwrap().program;
        let run = move || {
            rustix::thread::set_no_new_privs(true).unwrap();
            let filter = libc::sock_fprog {
                len: program.len().try_into().unwrap(),
                filter: program.as_mut_ptr().cast(),
            };
            // SAFETY: the first call copies the program, and the second is one that ignores its arguments.
            let outcome = unsafe {
                assert_eq!(
                    libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter),
                    0
                );
                libc::syscall(call, arguments[0], arguments[1])
            };
            if outcome < 0 { std::io::Error::last_os_error().raw_os_error().unwrap() } else { 0 }
        };
        std::thread::spawn(run).join().unwrap()
    }

    fn denying(conditions: Value) -> Value {
        let rule = json!({"names": ["getppid", "of_no_architecture"], "action": "SCMP_ACT_ERRNO", "errnoRet": 42, "args": conditions});
        json!({"defaultAction": "SCMP_ACT_ALLOW", "architectures": ["SCMP_ARCH_X86"], "syscalls": [rule]})
    }

    #[test]
    fn the_kernel_compares_arguments_as_the_profile_says() {
        const VALUE: u64 = 5 << 32 | 5;
        const MASK: u64 = 6 << 32 | 6;
        for argument in [4, 5, 6].into_iter().flat_map(|high| [4, 5, 6].map(|low| high << 32 | low))
        {
            for (operator, value, holds) in [
                ("EQ", VALUE, argument == VALUE),
                ("NE", VALUE, argument != VALUE),
                ("LT", VALUE, argument < VALUE),
                ("LE", VALUE, argument <= VALUE),
                ("GT", VALUE, argument > VALUE),
                ("GE", VALUE, argument >= VALUE),
                ("MASKED_EQ", MASK, argument & MASK == VALUE & MASK),
            ] {
                let op = format!("SCMP_CMP_{operator}");
                let profile = denying(
                    json!([{"index": 1, "op": op, "value": value, "valueTwo": VALUE & MASK}]),
                );
                let error = call_under(&profile, libc::SYS_getppid, [0, argument]);
                assert_eq!(error, if holds { 42 } else { 0 }, "{argument:x} {operator}");
            }
        }
    }

    #[test]
    fn conditions_must_all_hold_unless_they_are_on_one_argument() {
        let equal = |index, value| json!({"index": index, "op": "SCMP_CMP_EQ", "value": value});
        let errors = |profile| {
            [[1, 2], [1, 0], [2, 0], [3, 2]].map(|two| call_under(&profile, libc::SYS_getppid, two))
        };
        assert_eq!(errors(denying(json!([equal(0, 1), equal(1, 2)]))), [42, 0, 0, 0]);
        assert_eq!(errors(denying(json!([equal(0, 1), equal(0, 2)]))), [42, 42, 42, 0]);
    }

    #[test]
    fn a_list_of_allowed_calls_denies_the_others_and_hides_those_that_are_newer() {
        use syscalls::x86_64::Sysno;
        let older =
            Sysno::iter().filter(|&call| call < Sysno::munlockall && call != Sysno::getppid);
        let names: Vec<_> = older.map(|call| call.name()).chain(["futex", "exit_group"]).collect();
        let profile = json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [{"names": names, "action": "SCMP_ACT_ALLOW"}]});
        let calls = [libc::SYS_getpid, libc::SYS_getppid, libc::SYS_getpgrp, libc::SYS_getcpu];
        assert_eq!(
            calls.map(|call| call_under(&profile, call, [0; 2])),
            [0, libc::EPERM, 0, libc::ENOSYS]
        );
    }
}
