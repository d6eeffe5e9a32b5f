//! Landlock: the files that the VMM may open or remove.

use std::path::PathBuf;

use anyhow::Context;
use ebb_api::RuntimeDir;
use ebb_cgroup::{Cgroup, Own};
use ebb_machine::MachineConfig;
use ebb_share::Volume;
use landlock::{
    ABI, Access, AccessFs, AccessNet, AddRuleError, AddRulesError, BitFlags, PathBeneath, PathFd,
    Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, Scope, make_bitflags,
};

use super::reach::Reach;
use crate::Config;

/// The Landlock ABI to request. An older kernel enforces the subset that it supports.
const LANDLOCK_ABI: ABI = ABI::V9;

/// The threads that a Landlock ruleset applies to.
#[derive(Clone, Copy)]
pub enum Threads<'a> {
    /// All the threads of `ebb run`.
    All,
    /// The vCPU and device threads of `ebb firecracker`.
    Machine,
    /// The API threads of `ebb firecracker`, where a request can name a file for a drive or a
    /// snapshot.
    Api(&'a Reach),
}

/// Whether the kernel has Landlock turned on.
pub fn has_landlock() -> bool {
    const LANDLOCK_CREATE_RULESET_VERSION: libc::c_uint = 1;
    // SAFETY: with this flag the call reads no memory, and makes no descriptor.
    unsafe {
        libc::syscall(
            libc::SYS_landlock_create_ruleset,
            0usize,
            0usize,
            LANDLOCK_CREATE_RULESET_VERSION,
        ) > 0
    }
}

/// What the guest may do in a volume. That never includes making a device node.
fn volume_access(volume: &Volume) -> BitFlags<AccessFs> {
    let read = make_bitflags!(AccessFs::{ReadFile | ReadDir});
    let write = make_bitflags!(AccessFs::{
        WriteFile | Truncate | RemoveDir | RemoveFile | MakeDir | MakeReg | MakeSock | MakeFifo | MakeSym | Refer
    });
    let access = if volume.is_read_only { read } else { read | write };
    if volume.host.is_dir() { access } else { access & AccessFs::from_file(LANDLOCK_ABI) }
}

/// The paths that `threads` may use, and the access that they get to each.
fn grants(
    config: &MachineConfig,
    runtime: Option<&RuntimeDir>,
    own_cgroup: Option<&Own>,
    threads: Threads<'_>,
) -> Vec<(PathBuf, BitFlags<AccessFs>)> {
    let read = BitFlags::from(AccessFs::ReadFile);
    let write = BitFlags::from(AccessFs::WriteFile);
    let device = read | write | AccessFs::IoctlDev;
    let mut grants =
        vec![("/proc".into(), read), ("/sys".into(), read), ("/dev/kvm".into(), device)];
    if config.taps().next().is_some() {
        grants.push(("/dev/net/tun".into(), device));
    }
    if config.memory.fault_around > 1 {
        grants.push(("/dev/userfaultfd".into(), device));
    }
    // A connection from the guest goes to the socket `PATH_PORT`, which may not exist yet, so the
    // rule is for the whole folder.
    if let Some(vsock) = config
        .vsock
        .as_ref()
        .filter(|vsock| vsock.has_socket() && !matches!(threads, Threads::Api(_)))
    {
        grants.push((vsock.path.with_file_name("."), AccessFs::ResolveUnix.into()));
    }
    if let Threads::Api(Reach::Folders { writable, readable }) = threads {
        let replace = AccessFs::MakeReg | AccessFs::RemoveFile | AccessFs::ReadDir;
        grants.extend(writable.iter().map(|folder| (folder.clone(), device | replace)));
        grants.extend(readable.iter().map(|folder| (folder.clone(), read)));
    }
    grants.extend(config.volumes.iter().map(|volume| (volume.host.clone(), volume_access(volume))));
    // A rule on a folder would cover everything in it, so a path that is a folder gets none.
    let mut grant_file = |path: &PathBuf, access| {
        if !path.is_dir() {
            grants.push((path.clone(), access));
        }
    };
    // Discarding from a block device takes an ioctl.
    for disk in &config.disks {
        grant_file(&disk.path, if disk.is_read_only { read } else { device });
        disk.base.iter().for_each(|base| grant_file(base, read));
    }
    for image in &config.pmem {
        grant_file(&image.path, read);
    }
    if let Some(cgroup) = Cgroup::current().filter(|cgroup| cgroup.holds_only(std::process::id())) {
        for name in ["memory.low", "memory.high", "memory.reclaim"] {
            grant_file(&cgroup.path().join(name), write);
        }
    }

    // The access needed to clean up at exit. A rule covers everything beneath its folder, so none
    // is added for a socket outside the runtime folder, where disk images may be. The next guest
    // replaces that socket.
    grants.extend(runtime.map(|runtime| (runtime.path().into(), AccessFs::RemoveFile.into())));
    if let Some(own_cgroup) = own_cgroup {
        grants.push((own_cgroup.origin().path().join("cgroup.procs"), write));
        grants.extend(
            own_cgroup
                .cgroup()
                .path()
                .parent()
                .map(|parent| (parent.into(), AccessFs::RemoveDir.into())),
        );
    }
    grants
}

/// Applies a Landlock ruleset. It restricts only the calling thread and the threads that this
/// starts later, so call it before starting any.
pub fn restrict_files(
    config: &Config,
    runtime: Option<&RuntimeDir>,
    own_cgroup: Option<&Own>,
    threads: Threads<'_>,
) -> anyhow::Result<()> {
    // The file must be opened before the ruleset forbids writing to `/proc`.
    std::sync::LazyLock::force(&crate::leases::OOM_SCORE);
    // The API threads get no signal scope, because they signal the vCPU threads, which are under
    // another ruleset. Some kernels forbid that even within one process.
    let scopes = if matches!(threads, Threads::Api(_)) {
        Scope::AbstractUnixSocket.into()
    } else {
        Scope::from_all(LANDLOCK_ABI)
    };
    // Landlock knows ports and not addresses, so it is the network's filter that limits connections.
    let mut network_access = AccessNet::from_all(LANDLOCK_ABI);
    if config.user_network.connects_out() {
        network_access.remove(AccessNet::ConnectTcp);
    }
    let restrict = || {
        let mut rules = Ruleset::default()
            .handle_access(AccessFs::from_all(LANDLOCK_ABI))?
            .handle_access(network_access)?
            .scope(scopes)?
            .create()?;
        for (path, access) in grants(&config.machine, runtime, own_cgroup, threads) {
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
