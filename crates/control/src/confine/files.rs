//! Landlock: the files that the VMM may open or remove.

use std::path::PathBuf;

use anyhow::Context;
use ebb_api::RuntimeDir;
use ebb_cgroup::{Cgroup, Own};
use ebb_machine::MachineConfig;
use landlock::{
    ABI, Access, AccessFs, AccessNet, AddRuleError, AddRulesError, BitFlags, PathBeneath, PathFd,
    Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, Scope,
};

/// The Landlock ABI to request. An older kernel enforces the subset that it supports.
const VERSION: ABI = ABI::V9;

/// The threads that a ruleset is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Threads {
    /// The whole process.
    All,
    /// The vCPUs and the devices.
    Machine,
    /// Those that serve Firecracker's API, whose requests can name any file for a drive or a snapshot.
    Api,
}

/// Whether the kernel has Landlock turned on.
pub fn has_landlock() -> bool {
    const ASK_FOR_VERSION: libc::c_uint = 1;
    // SAFETY: with this flag the call reads no memory, and makes no descriptor.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, ASK_FOR_VERSION) > 0 }
}

fn grants(
    config: &MachineConfig,
    runtime: Option<&RuntimeDir>,
    own: Option<&Own>,
    threads: Threads,
) -> Vec<(PathBuf, BitFlags<AccessFs>)> {
    let read = BitFlags::from(AccessFs::ReadFile);
    let write = BitFlags::from(AccessFs::WriteFile);
    let device = read | write | AccessFs::IoctlDev;
    let mut grants =
        vec![("/proc".into(), read), ("/sys".into(), read), ("/dev/kvm".into(), device)];
    if !config.interfaces.is_empty() {
        grants.push(("/dev/net/tun".into(), device));
    }
    if config.memory.fault_around > 1 {
        grants.push(("/dev/userfaultfd".into(), device));
    }
    // The guest's connections go to sockets beside this one, which may not exist yet.
    if let Some(vsock) =
        config.vsock.as_ref().filter(|vsock| vsock.has_socket() && threads != Threads::Api)
    {
        grants.push((vsock.path.with_file_name("."), AccessFs::ResolveUnix.into()));
    }
    if threads == Threads::Api {
        let replace = AccessFs::MakeReg | AccessFs::RemoveFile | AccessFs::ReadDir;
        grants.push(("/".into(), device | replace));
    }
    // A rule on a folder would cover all that is in it.
    let mut file =
        |path: &PathBuf, access| grants.extend((!path.is_dir()).then(|| (path.clone(), access)));
    // Discarding from a block device takes an ioctl.
    for disk in &config.disks {
        file(&disk.path, if disk.is_read_only { read } else { device });
    }
    for image in &config.pmem {
        file(&image.path, read);
    }
    if let Some(cgroup) = Cgroup::current().filter(|cgroup| cgroup.holds_only(std::process::id())) {
        ["memory.low", "memory.high", "memory.reclaim"]
            .iter()
            .for_each(|name| file(&cgroup.path().join(name), write));
    }

    // The access needed to clean up at exit. A rule covers everything beneath its folder, so none
    // is added for a socket outside the runtime folder, where disk images may be. The next guest
    // replaces that socket.
    grants.extend(runtime.map(|runtime| (runtime.path().into(), AccessFs::RemoveFile.into())));
    if let Some(own) = own {
        grants.push((own.origin().path().join("cgroup.procs"), write));
        grants.extend(
            own.cgroup().path().parent().map(|parent| (parent.into(), AccessFs::RemoveDir.into())),
        );
    }
    grants
}

/// Landlock restricts only the calling thread and threads started later, so call this before starting any.
pub fn restrict_files(
    config: &MachineConfig,
    runtime: Option<&RuntimeDir>,
    own: Option<&Own>,
    threads: Threads,
) -> anyhow::Result<()> {
    std::sync::LazyLock::force(&crate::leases::OOM_SCORE);
    // The API's threads signal the vCPUs. Some kernels forbid that across rulesets, even within a process.
    let scopes = if threads == Threads::Api {
        Scope::AbstractUnixSocket.into()
    } else {
        Scope::from_all(VERSION)
    };
    let restrict = || {
        let mut rules = Ruleset::default()
            .handle_access(AccessFs::from_all(VERSION))?
            .handle_access(AccessNet::from_all(VERSION))?
            .scope(scopes)?
            .create()?;
        for (path, access) in grants(config, runtime, own, threads) {
            // A file that cannot be found gets its own error when it is opened.
            let Ok(file) = PathFd::new(path) else { continue };
            match (&mut rules).add_rule(PathBeneath::new(file, access)) {
                // Landlock has no rules for a pipe or a memfd, and does not restrict them either.
                Err(RulesetError::AddRules(AddRulesError::Fs(AddRuleError::AddRuleCall {
                    source,
                    ..
                }))) if source.raw_os_error() == Some(libc::EBADFD) => {}
                outcome => drop(outcome?),
            }
        }
        rules.restrict_self()
    };
    let status = restrict()
        .context("cannot confine the VMM with Landlock; --no-confinement runs without")?;
    tracing::debug!("Landlock is {:?}", status.ruleset);
    Ok(())
}
