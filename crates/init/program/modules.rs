//! The kernel's modules, which are on a read-only disk that all guests of that kernel share.
//!
//! Few images have `modprobe`, which the kernel runs when it needs a module. So this program acts
//! as that too, when it is run under that name.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use rustix::fs::{
    Advice, CWD, FileType, Mode, OFlags, chmod, fadvise, makedev, mkdir, mknodat, open, stat,
};
use rustix::io::{Errno, Result};
use rustix::mount::{MountFlags, mount_bind};
use rustix::system::{finit_module, uname};

use crate::failure::{Explain, Outcome};
use crate::{io, mounting};

/// Where the job and the kernel find this program.
const MODPROBE: &str = "/dev/.ebb/modprobe";
/// The flag with which the kernel decompresses a module itself.
const COMPRESSED_FILE: i32 = 4;
/// Devices whose module is loaded when they are opened: the path, the minor number and the mode.
const ON_DEMAND: [(&str, u32, u32); 3] =
    [("/dev/fuse", 229, 0o666), ("/dev/net/tun", 200, 0o666), ("/dev/loop-control", 237, 0o600)];
const MISC_MAJOR: u32 = 10;

fn folder() -> String {
    format!("/lib/modules/{}", String::from_utf8_lossy(uname().release().to_bytes()))
}

/// Binds this program, which is in the initramfs, to [`MODPROBE`].
pub fn bind_modprobe() -> Result<()> {
    io::create_parents(MODPROBE.as_bytes())?;
    io::write_file(MODPROBE, b"")?;
    mount_bind("/init", MODPROBE)
}

/// Mounts the modules from the disk with this index, unless the image has its own.
pub fn mount(disk: u8) -> Outcome<()> {
    let folder = folder();
    if stat(format!("{folder}/modules.dep")).is_err() {
        let device = format!("/dev/vd{}", char::from(b'a' + disk));
        mounting::wait_for_device(&device, "virtio_blk")?;
        io::create_folders(folder.as_bytes()).cannot(&format!("create {folder}"))?;
        mounting::mount_at(&device, &folder, "erofs", MountFlags::RDONLY, c"")?;
        io::write_file("/proc/sys/kernel/modprobe", MODPROBE.as_bytes())
            .cannot("name the program that loads modules")?;
    }
    let _ = mkdir("/dev/net", Mode::from(0o755));
    for (path, minor, mode) in ON_DEMAND {
        // The node exists already if its driver is built in.
        let device = makedev(MISC_MAJOR, minor);
        let _ = mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), device);
        let _ = chmod(path, Mode::from(mode));
    }
    Ok(())
}

/// Runs `modprobe [-q] [--] NAME [PARAMETER=VALUE]...`, and returns its exit status.
pub fn modprobe(arguments: &[&[u8]]) -> u8 {
    let words = arguments.iter().filter_map(|word| str::from_utf8(word).ok());
    let words: Vec<_> = words.skip_while(|word| word.starts_with('-')).collect();
    let outcome = match words.split_first() {
        Some((name, parameters)) => load_by_name(name, &parameters.join(" ")),
        None => Err(String::from("name a module").into()),
    };
    let Err(failure) = outcome else { return 0 };
    io::write_to_stderr(format!("modprobe: {}\n", failure.message).as_bytes());
    1
}

/// Linux takes `-` and `_` in a name to be the same.
fn normalized(name: &str) -> String {
    name.replace('-', "_")
}

fn module_in(path: &str) -> String {
    let file = path.rsplit('/').next().unwrap_or(path);
    normalized(file.split_once(".ko").map_or(file, |(name, _)| name))
}

fn load_by_name(name: &str, parameters: &str) -> Outcome<()> {
    let folder = folder();
    let read = |file| io::read_text(&format!("{folder}/{file}"));
    let dependencies = read("modules.dep");
    let find = |module: &str| {
        let mut entries = dependencies.lines().filter_map(|line| line.split_once(':'));
        entries.find(|(path, _)| module_in(path) == module)
    };
    let wanted = normalized(name);
    let mut entries = Vec::from_iter(find(&wanted));
    if entries.is_empty() {
        if read("modules.builtin").lines().any(|path| module_in(path) == wanted) {
            return Ok(());
        }
        // The aliases that the kernel asks for have at most a final `*`.
        let matches = |alias: &str| match normalized(alias).strip_suffix('*') {
            Some(start) => wanted.starts_with(start),
            None => normalized(alias) == wanted,
        };
        let aliases = read("modules.alias");
        let aliases =
            aliases.lines().filter_map(|line| line.strip_prefix("alias ")?.split_once(' '));
        entries.extend(aliases.filter(|(alias, _)| matches(alias)).filter_map(|(_, to)| find(to)));
    }
    // One alias can stand for several drivers, of which only some suit the machine.
    let outcomes = entries.into_iter().map(|(path, needed)| {
        // A module's dependencies are listed with the most basic last.
        needed.split_whitespace().rev().try_for_each(|path| load(&folder, path, ""))?;
        load(&folder, path, parameters)
    });
    let outcome = outcomes.reduce(Outcome::or);
    outcome.unwrap_or_else(|| Err(format!("there is no module {name:?} in {folder}").into()))
}

fn load(folder: &str, path: &str, parameters: &str) -> Outcome<()> {
    if stat(format!("/sys/module/{}/initstate", module_in(path))).is_ok() {
        return Ok(());
    }
    let action = format!("load {path}");
    let file = open(format!("{folder}/{path}"), OFlags::CLOEXEC, Mode::empty()).cannot(&action)?;
    let flags = if path.ends_with(".ko") { 0 } else { COMPRESSED_FILE };
    let parameters = alloc::ffi::CString::new(parameters).unwrap_or_default();
    let outcome = finit_module(&file, &parameters, flags);
    // The kernel has its own copy now.
    let _ = fadvise(&file, 0, None, Advice::DontNeed);
    if outcome == Err(Errno::EXIST) { Ok(()) } else { outcome.cannot(&action) }
}
