//! A container's device nodes, and the filter that decides which devices it may use.

use anyhow::bail;
use ebb_init::pod;
use ebb_init::pod::bpf::Instruction;
use serde::Deserialize;

use super::unsupported;

/// The devices that the specification gives every container.
const STANDARD: [(&str, (u32, u32)); 6] = [
    ("/dev/null", (1, 3)),
    ("/dev/zero", (1, 5)),
    ("/dev/full", (1, 7)),
    ("/dev/random", (1, 8)),
    ("/dev/urandom", (1, 9)),
    ("/dev/tty", (5, 0)),
];
/// Further devices that the guest has its own of.
const IN_GUEST: [(&str, (u32, u32)); 4] = [
    ("/dev/kmsg", (1, 11)),
    ("/dev/net/tun", (10, 200)),
    ("/dev/fuse", (10, 229)),
    ("/dev/loop-control", (10, 237)),
];
const LOOP_MAJOR: u32 = 7;
/// The loop devices that the guest's driver starts with.
const LOOP_DEVICES: u32 = 8;
const PTMX: (u32, u32) = (5, 2);
const PTS_MAJOR: u32 = 136;
const DEFAULT_MODE: u32 = 0o666;

/// The kernel's `bpf_cgroup_dev_ctx`. The low half of its first word has one of the two kinds, and
/// the high half the access that is wanted.
const KIND_AND_ACCESS: i16 = 0;
const MAJOR: i16 = 4;
const MINOR: i16 = 8;
const BLOCK: i32 = 1;
const CHARACTER: i32 = 2;
const ACCESS: [(char, i32); 3] = [('m', 1 << 16), ('r', 2 << 16), ('w', 4 << 16)];
const ANY_ACCESS: i32 = 7 << 16;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Device {
    path: String,
    r#type: String,
    major: u32,
    minor: u32,
    file_mode: Option<u32>,
    uid: u32,
    gid: u32,
}

/// A rule of the device cgroup. A number that is missing or negative stands for any.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Rule {
    allow: bool,
    r#type: String,
    major: Option<i32>,
    minor: Option<i32>,
    access: String,
}

/// The nodes to create: those that are listed, the standard ones, and the guest's others if it is privileged.
pub fn nodes(listed: &[Device], is_privileged: bool) -> anyhow::Result<Vec<pod::Device>> {
    let translate = |device: &Device| {
        let number = (device.major, device.minor);
        let mut own = STANDARD.iter().chain(&IN_GUEST).map(|&(_, number)| number);
        if !["c", "u"].contains(&device.r#type.as_str()) || !own.any(|own| own == number) {
            bail!(unsupported(
                format!("the host's device {:?}", device.path),
                "no device is passed to a guest; for a privileged container, set privileged_without_host_devices"
            ));
        }
        let mode = libc::S_IFCHR | device.file_mode.unwrap_or(DEFAULT_MODE) & 0o777;
        Ok(pod::Device { path: device.path.clone(), number, mode, owner: (device.uid, device.gid) })
    };
    let given = STANDARD.into_iter().chain(IN_GUEST.into_iter().filter(|_| is_privileged));
    let given = given.map(|(path, number)| (path.into(), number, libc::S_IFCHR | DEFAULT_MODE));
    let loops = (0..LOOP_DEVICES)
        .filter(|_| is_privileged)
        .map(|minor| (format!("/dev/loop{minor}"), (LOOP_MAJOR, minor), libc::S_IFBLK | 0o660));
    let given = given
        .chain(loops)
        .map(|(path, number, mode)| Ok(pod::Device { path, number, mode, owner: (0, 0) }));
    listed.iter().map(translate).chain(given).collect()
}

/// Compiles the rules, of which the last that matches decides. Returns `None` if they allow everything.
pub fn filter(rules: &[Rule]) -> anyhow::Result<Option<Vec<Instruction>>> {
    if rules
        .last()
        .is_some_and(|last| last.allow && last.tests().is_ok_and(|tests| tests.is_empty()))
    {
        return Ok(None);
    }
    let standard = STANDARD.iter().map(|&(_, number)| number).chain([PTMX]);
    let standard = standard.map(|(major, minor)| (major, Some(minor))).chain([(PTS_MAJOR, None)]);
    let usable = standard.map(|(major, minor)| Rule {
        allow: true,
        r#type: "c".into(),
        major: Some(major.cast_signed()),
        minor: minor.map(u32::cast_signed),
        access: String::new(),
    });
    // As under runc, any node may be made, and only its use is limited.
    let always: Vec<_> =
        usable.chain([Rule { allow: true, access: "m".into(), ..Rule::default() }]).collect();
    let mut program = Vec::new();
    for rule in [Rule::default()].iter().chain(rules).chain(&always).rev() {
        let tests = rule.tests()?;
        let is_last = tests.is_empty();
        let mut code = vec![Instruction::set(0, rule.allow.into()), Instruction::EXIT];
        for test in tests {
            code.splice(..0, test.skipping(code.len().try_into()?));
        }
        program.extend(code);
        // The kernel refuses a program with code that cannot be reached.
        if is_last {
            break;
        }
    }
    Ok(Some(program))
}

/// A condition on some bits of one word of the context.
struct Test {
    word: i16,
    mask: i32,
    /// The value that the bits must have, or `None` if any of them must be set.
    value: Option<i32>,
}

impl Test {
    /// Code that skips `count` instructions unless the condition holds.
    fn skipping(&self, count: i16) -> [Instruction; 3] {
        let skip = match self.value {
            Some(value) => Instruction::skip_unless_equal(2, value, count),
            None => Instruction::skip_if_equal(2, 0, count),
        };
        [Instruction::load_context(2, self.word), Instruction::and(2, self.mask), skip]
    }
}

impl Rule {
    fn tests(&self) -> anyhow::Result<Vec<Test>> {
        let kind = match self.r#type.as_str() {
            "" | "a" => None,
            "b" => Some(BLOCK),
            "c" => Some(CHARACTER),
            other => bail!("{other:?} is not a type of device"),
        };
        let equal = |word, mask, value: Option<i32>| {
            value.filter(|&value| value >= 0).map(|value| Test { word, mask, value: Some(value) })
        };
        let named = ACCESS
            .iter()
            .filter(|&&(letter, _)| self.access.is_empty() || self.access.contains(letter));
        let named: i32 = named.map(|(_, bit)| bit).sum();
        // A rule that allows must cover all that is wanted, and one that denies any of it.
        let access = (named != ANY_ACCESS).then_some(match self.allow {
            true => Test { word: KIND_AND_ACCESS, mask: ANY_ACCESS & !named, value: Some(0) },
            false => Test { word: KIND_AND_ACCESS, mask: named, value: None },
        });
        let numbers = [equal(MAJOR, -1, self.major), equal(MINOR, -1, self.minor)];
        Ok([equal(KIND_AND_ACCESS, 0xffff, kind), access]
            .into_iter()
            .chain(numbers)
            .flatten()
            .collect())
    }
}
