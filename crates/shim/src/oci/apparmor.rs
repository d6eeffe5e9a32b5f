//! Taking a process's AppArmor profile from the host's kernel, for the guest's to load.

use std::fs;

use anyhow::Context;
use ebb_init::pod::AppArmor;

const PROFILES: &str = "/sys/kernel/security/apparmor/policy/profiles";
/// The profiles that engines apply unasked. They keep a container from the host's kernel files and
/// mounts, which a guest cannot reach at all. Loading them would tie every pod to a guest kernel that
/// understands the host's policy.
const DEFAULTS: [&str; 5] =
    ["", "unconfined", "cri-containerd.apparmor.d", "docker-default", "nerdctl-default"];

pub fn find(name: &str) -> anyhow::Result<Option<AppArmor>> {
    if DEFAULTS.contains(&name) {
        return Ok(None);
    }
    let mut folders =
        fs::read_dir(PROFILES).into_iter().flatten().flatten().map(|entry| entry.path());
    let folder = folders.find(|folder| {
        fs::read_to_string(folder.join("name")).is_ok_and(|found| found.trim_end() == name)
    });
    let folder =
        folder.with_context(|| format!("the host has not loaded the AppArmor profile {name:?}"))?;
    let policy = fs::read(folder.join("raw_data")).with_context(|| {
        format!("cannot read the AppArmor profile {name:?}, for which the host needs apparmor.export_binary=1")
    })?;
    Ok(Some(AppArmor { name: name.into(), policy }))
}
