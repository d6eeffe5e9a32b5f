//! A container's process, or one that is added to it.

use anyhow::{Context, ensure};
use ebb_init::WindowSize;
use ebb_init::pod::{self, Seccomp};
use rustix::thread::CapabilitySet;
use serde::Deserialize;

use super::apparmor;

/// The names of the resource limits, in the order of their numbers.
const RLIMITS: &str = "CPU FSIZE DATA STACK CORE RSS NPROC NOFILE MEMLOCK AS LOCKS SIGPENDING MSGQUEUE NICE RTPRIO RTTIME";
const DEFAULT_UMASK: u32 = 0o022;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Process {
    terminal: bool,
    console_size: ConsoleSize,
    user: User,
    args: Vec<String>,
    env: Vec<String>,
    cwd: String,
    capabilities: Capabilities,
    rlimits: Vec<Rlimit>,
    no_new_privileges: bool,
    apparmor_profile: String,
    pub oom_score_adj: i32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ConsoleSize {
    height: u16,
    width: u16,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct User {
    uid: u32,
    gid: u32,
    umask: Option<u32>,
    additional_gids: Vec<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Capabilities {
    bounding: Vec<String>,
    effective: Vec<String>,
    permitted: Vec<String>,
    inheritable: Vec<String>,
    ambient: Vec<String>,
}

#[derive(Deserialize)]
struct Rlimit {
    r#type: String,
    soft: u64,
    hard: u64,
}

impl Process {
    /// `seccomp` is the filter of its container.
    pub fn translate(&self, seccomp: Option<Seccomp>) -> anyhow::Result<pod::Process> {
        let Self { user, capabilities, apparmor_profile, console_size, .. } = self;
        ensure!(!self.args.is_empty(), "the process has no command");
        // To the kernel, this ID means that the present one stays, which is root's.
        ensure!(user.uid != u32::MAX && user.gid != u32::MAX, "the process's user is not valid");
        let size = WindowSize { rows: console_size.height, columns: console_size.width };
        Ok(pod::Process {
            arguments: self.args.clone(),
            environment: self.env.clone(),
            directory: if self.cwd.is_empty() { "/".into() } else { self.cwd.clone() },
            terminal: self.terminal.then_some(size),
            uid: user.uid,
            gid: user.gid,
            groups: user.additional_gids.clone(),
            umask: user.umask.unwrap_or(DEFAULT_UMASK),
            capabilities: pod::Capabilities {
                bounding: bits(&capabilities.bounding)?,
                effective: bits(&capabilities.effective)?,
                permitted: bits(&capabilities.permitted)?,
                inheritable: bits(&capabilities.inheritable)?,
                ambient: bits(&capabilities.ambient)?,
            },
            has_no_new_privileges: self.no_new_privileges,
            rlimits: self.rlimits.iter().map(Rlimit::translate).collect::<anyhow::Result<_>>()?,
            oom_score: self.oom_score_adj,
            seccomp,
            apparmor: apparmor::find(apparmor_profile)?,
        })
    }
}

fn bits(names: &[String]) -> anyhow::Result<u64> {
    names.iter().try_fold(0, |bits, name| {
        let known = name.strip_prefix("CAP_").and_then(CapabilitySet::from_name);
        Ok(bits | known.with_context(|| format!("there is no capability {name:?}"))?.bits())
    })
}

impl Rlimit {
    fn translate(&self) -> anyhow::Result<(i32, u64, u64)> {
        let name = self.r#type.strip_prefix("RLIMIT_");
        let found = (0..).zip(RLIMITS.split(' ')).find(|&(_, known)| Some(known) == name);
        let (number, _) = found.with_context(|| format!("there is no limit {:?}", self.r#type))?;
        Ok((number, self.soft, self.hard))
    }
}
