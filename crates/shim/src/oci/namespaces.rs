//! A container's namespaces. The guest's own network namespace stands for the pod's.

use std::path::PathBuf;

use ebb_init::pod::Number;
use serde::Deserialize;

use super::unsupported;

const OWN_KERNEL: &str = "a guest has a kernel of its own, so run this with runc";
const NETWORK: &str = "network";
/// Each type that the guest can make, with its flag, and the name of the setting for the host's own
/// if leaving the type out means that.
const TYPES: [(&str, i32, Option<&str>); 5] = [
    ("pid", libc::CLONE_NEWPID, Some("the host's PID namespace (hostPID)")),
    ("ipc", libc::CLONE_NEWIPC, Some("the host's IPC namespace (hostIPC)")),
    ("mount", libc::CLONE_NEWNS, Some("the host's mount namespace")),
    ("uts", libc::CLONE_NEWUTS, Some("the host's UTS namespace")),
    ("cgroup", libc::CLONE_NEWCGROUP, None),
];

#[derive(Deserialize)]
pub struct Namespace {
    r#type: String,
    #[serde(default)]
    path: String,
}

/// The namespaces of a container in the guest.
#[derive(Debug, Default, PartialEq)]
pub struct Namespaces {
    pub new: u32,
    pub shared: Vec<(u32, Number)>,
}

impl Namespace {
    /// The process whose namespace this is, as containerd names it.
    fn process(&self) -> Option<u32> {
        self.path.strip_prefix("/proc/")?.split_once("/ns/")?.0.parse().ok()
    }
}

fn network(all: &[Namespace]) -> anyhow::Result<&Namespace> {
    let found = all.iter().find(|namespace| namespace.r#type == NETWORK);
    found.ok_or_else(|| unsupported("the host's network (hostNetwork)", OWN_KERNEL))
}

/// The network namespace that a pod's first container names, or `None` if it wants a new one.
pub fn network_path(all: &[Namespace]) -> anyhow::Result<Option<PathBuf>> {
    Ok(Some(&network(all)?.path).filter(|path| !path.is_empty()).map(Into::into))
}

/// `container_of` finds the container of the pod that has a process ID. It is `None` for the first.
pub fn translate(
    all: &[Namespace],
    container_of: Option<&dyn Fn(u32) -> Option<Number>>,
) -> anyhow::Result<Namespaces> {
    let owner = |namespace: &Namespace| {
        let found = container_of.zip(namespace.process()).and_then(|(find, pid)| find(pid));
        let setting = format!("the {} namespace {:?}", namespace.r#type, namespace.path);
        found.ok_or_else(|| unsupported(setting, "it is not that of a container in the same pod"))
    };
    let network = network(all)?;
    if container_of.is_some() {
        owner(network)?;
    }
    let is_known = |name: &str| name == NETWORK || TYPES.iter().any(|(known, ..)| *known == name);
    if let Some(other) = all.iter().find(|namespace| !is_known(&namespace.r#type)) {
        let setting = format!("a namespace of type {:?}", other.r#type);
        return Err(unsupported(setting, "the guest has users and clocks of its own"));
    }
    let mut namespaces = Namespaces::default();
    for (name, flag, of_host) in TYPES {
        let flag = flag.cast_unsigned();
        match (all.iter().find(|namespace| namespace.r#type == name), of_host) {
            (None, None) => {}
            (None, Some(setting)) => return Err(unsupported(setting, OWN_KERNEL)),
            (Some(namespace), _) if namespace.path.is_empty() => namespaces.new |= flag,
            (Some(_), _) if name == "mount" => {
                return Err(unsupported(
                    "a shared mount namespace",
                    "each container has its own root",
                ));
            }
            (Some(namespace), _) => namespaces.shared.push((flag, owner(namespace)?)),
        }
    }
    Ok(namespaces)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Translates `TYPE[=PID]` words for a container whose pod has one other, with process 7.
    fn of(words: &str) -> Result<Namespaces, String> {
        let parse = |word: &str| {
            let (name, pid) =
                word.split_once('=').map_or((word, None), |(name, pid)| (name, Some(pid)));
            let path = pid.map(|pid| format!("/proc/{pid}/ns/{name}")).unwrap_or_default();
            Namespace { r#type: name.into(), path }
        };
        let all: Vec<_> = words.split(' ').map(parse).collect();
        translate(&all, Some(&|pid| (pid == 7).then_some(1))).map_err(|error| error.to_string())
    }

    #[test]
    fn a_container_shares_namespaces_with_its_pod_and_never_with_the_host() {
        let [pid, mount, ipc, uts] =
            [libc::CLONE_NEWPID, libc::CLONE_NEWNS, libc::CLONE_NEWIPC, libc::CLONE_NEWUTS]
                .map(i32::cast_unsigned);
        let expected = Namespaces { new: pid | mount, shared: vec![(ipc, 1), (uts, 1)] };
        assert_eq!(of("pid mount ipc=7 uts=7 network=7"), Ok(expected));
        for (words, cause) in [
            ("pid mount ipc uts", "hostNetwork"),
            ("mount ipc uts network=7", "hostPID"),
            ("pid=1 mount ipc uts network=7", "\"/proc/1/ns/pid\""),
            ("pid mount ipc uts network=1", "same pod"),
            ("pid mount ipc uts network=7 user", "type \"user\""),
        ] {
            assert!(of(words).unwrap_err().contains(cause), "{words}");
        }
    }
}
