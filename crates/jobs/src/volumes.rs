//! A job's volumes: those that the user asks for, and those that its image declares.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};
use ebb_init::VolumeSource;
use ebb_share::Volume;

/// Docker's options for SELinux and for macOS, which mean nothing to a guest.
const IGNORED_OPTIONS: [&str; 5] = ["z", "Z", "cached", "consistent", "delegated"];

/// One `--volume`.
#[derive(Clone, Debug, PartialEq)]
pub struct VolumeSpec {
    /// `None` stands for a folder of the scratch disk.
    shared: Option<Volume>,
    target: PathBuf,
}

impl VolumeSpec {
    /// Parses `HOST:GUEST[:OPTIONS]` or `GUEST`. It is read from the end, so `HOST` may have colons.
    pub fn parse(text: &OsStr) -> Result<Self, String> {
        let mut parts: Vec<_> = text.as_bytes().split(|&byte| byte == b':').collect();
        let has_options = parts.len() > 2;
        let options = parts.pop_if(|last| has_options && !last.starts_with(b"/"));
        let mut is_read_only = false;
        for option in options.map(String::from_utf8_lossy).iter().flat_map(|list| list.split(',')) {
            match option {
                "ro" => is_read_only = true,
                _ if option == "rw" || IGNORED_OPTIONS.contains(&option) => {}
                _ => return Err(format!("{option:?} is not an option of a volume; use ro or rw")),
            }
        }
        let target = Path::new(OsStr::from_bytes(parts.pop().unwrap_or_default()));
        if !target.is_absolute() {
            return Err(format!(
                "the guest's path {target:?} is not absolute; give HOST:/GUEST[:ro]"
            ));
        }
        let target = normalize(target).ok_or("a volume cannot replace the guest's root")?;
        let host = PathBuf::from(OsStr::from_bytes(&parts.join(&b':')));
        if !parts.is_empty() && host.as_os_str().is_empty() {
            return Err("the host's path is empty; give HOST:/GUEST[:ro]".into());
        }
        let volume = Volume { host, guest: target.clone(), is_read_only };
        Ok(Self { shared: (!parts.is_empty()).then_some(volume), target })
    }

    /// Whether the volume is a file or a folder of the host.
    pub fn is_shared(&self) -> bool {
        self.shared.is_some()
    }
}

/// Makes a path of the guest absolute, without `.` or `..`. Returns `None` for the root.
fn normalize(path: &Path) -> Option<PathBuf> {
    let mut normal = PathBuf::from("/");
    for component in path.components() {
        match component {
            Component::Normal(name) => normal.push(name),
            Component::ParentDir => drop(normal.pop()),
            _ => {}
        }
    }
    normal.parent().is_some().then_some(normal)
}

/// The host's side of the volumes. A missing folder that is to be written to is created, as Docker
/// does.
pub fn shared_volumes(specs: &[VolumeSpec]) -> anyhow::Result<Vec<Volume>> {
    for (index, VolumeSpec { target, .. }) in specs.iter().enumerate() {
        let is_repeated = specs[..index].iter().any(|earlier| earlier.target == *target);
        ensure!(!is_repeated, "two volumes have the path {target:?} in the guest; remove one");
    }
    let volumes: Vec<_> = specs.iter().filter_map(|spec| spec.shared.clone()).collect();
    let missing = volumes.iter().filter(|volume| matches!(volume.host.try_exists(), Ok(false)));
    for Volume { host, is_read_only, .. } in missing {
        ensure!(
            host.as_os_str().as_bytes().contains(&b'/'),
            "there is no {host:?} to share, and ebb has no named volumes; write {:?} to create that folder",
            Path::new(".").join(host)
        );
        ensure!(!is_read_only, "there is no {host:?} to share");
        std::fs::create_dir_all(host)
            .with_context(|| format!("cannot create {host:?} to share it"))?;
    }
    Ok(volumes)
}

/// The guest's side of the volumes, in an order in which none hides another. `declared` are the
/// image's, each of which is on the scratch disk unless the user has a volume at that path.
pub fn mounts<'a>(
    specs: &[VolumeSpec],
    declared: impl Iterator<Item = &'a String>,
) -> Vec<ebb_init::Volume> {
    let declared = declared.filter_map(|path| normalize(path.as_ref()));
    // A path sorts before those beneath it.
    let mut sources: BTreeMap<_, _> = declared.map(|path| (path, VolumeSource::Scratch)).collect();
    let mut indexes = 0..;
    for VolumeSpec { shared, target } in specs {
        let source = shared.as_ref().and_then(|&Volume { is_read_only, .. }| {
            Some(VolumeSource::Shared { index: indexes.next()?, is_read_only })
        });
        sources.insert(target.clone(), source.unwrap_or(VolumeSource::Scratch));
    }
    let mount = |(target, source): (PathBuf, _)| ebb_init::Volume {
        source,
        target: target.into_os_string().into_vec(),
    };
    sources.into_iter().map(mount).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<VolumeSpec, String> {
        VolumeSpec::parse(text.as_ref())
    }

    #[test]
    fn a_volume_is_read_as_docker_reads_it_and_the_hosts_path_may_have_colons() {
        for (text, host, is_read_only) in [
            (".:/src", ".", false),
            ("/a b:/src/:ro", "/a b", true),
            ("/12:30:/x/../src:Z,ro", "/12:30", true),
            ("/12:30:/src", "/12:30", false),
        ] {
            let shared = Some(Volume { host: host.into(), guest: "/src".into(), is_read_only });
            assert_eq!(parse(text), Ok(VolumeSpec { shared, target: "/src".into() }), "{text}");
        }
        assert_eq!(parse("/src").unwrap().shared, None);
        for (text, cause) in [
            ("a:src", "not absolute"),
            ("/src:ro", "not absolute"),
            ("a:/src:readonly", "\"readonly\" is not an option"),
            (":/src", "is empty"),
            ("a:/src/..", "root"),
        ] {
            assert!(parse(text).unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn a_volume_is_mounted_after_those_above_it_and_replaces_the_images() {
        let specs = ["a:/app/cache:ro", "/tmp", "b:/app"].map(|text| parse(text).unwrap());
        let declared = ["/app/".into(), "app/data".into(), "/".into()];
        let mounts = mounts(&specs, declared.iter());
        let found: Vec<_> = mounts.iter().map(|mount| (&mount.target[..], mount.source)).collect();
        let expected: [(&[u8], _); 4] = [
            (b"/app", VolumeSource::Shared { index: 1, is_read_only: false }),
            (b"/app/cache", VolumeSource::Shared { index: 0, is_read_only: true }),
            (b"/app/data", VolumeSource::Scratch),
            (b"/tmp", VolumeSource::Scratch),
        ];
        assert_eq!(found, expected);
    }
}
