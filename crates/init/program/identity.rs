//! Setting the guest's host name, clock, network and name servers.

use alloc::format;
use alloc::string::String;

use ebb_init::Setup;
use rustix::fs::{Mode, OFlags, fstat, ftruncate, mkdir, open, unlink};
use rustix::io::Result;
use rustix::time::{ClockId, Timespec, clock_settime};

use crate::failure::{Explain, Outcome};
use crate::{io, network};

pub fn apply(setup: &Setup) -> Outcome<()> {
    let Setup { hostname, time, nameservers, .. } = setup;
    rustix::system::sethostname(hostname.as_bytes()).cannot("set the host name")?;
    if let Some(time) = time {
        let time =
            Timespec { tv_sec: time.as_secs().cast_signed(), tv_nsec: time.subsec_nanos().into() };
        clock_settime(ClockId::Realtime, time).cannot("set the clock")?;
    }
    // A clone must fault in any code that it runs for the first time, which is slow, so it skips
    // what it does not need.
    let is_clone = setup.defaults.is_none();
    if !is_clone || !setup.addresses.is_empty() {
        network::configure(setup)?;
    }
    let name = format!("{hostname}\n");
    let host = format!("127.0.1.1 {hostname}\n");
    if !is_clone || update_names(&name, &host).is_err() {
        replace("/etc/hostname", &name)?;
        replace("/etc/hosts", &(hosts() + &host))?;
    }
    let servers: String =
        nameservers.iter().map(|server| format!("nameserver {server}\n")).collect();
    if servers.is_empty() { Ok(()) } else { replace("/etc/resolv.conf", &servers) }
}

/// Writes a new file in `/etc`. The old one is unlinked first, since in an image it may be a
/// dangling symbolic link.
fn replace(path: &str, contents: &str) -> Outcome<()> {
    let _ = mkdir("/etc", Mode::from(0o755));
    let _ = unlink(path);
    io::write_file(path, contents.as_bytes()).cannot(&format!("write {path}"))
}

/// The image's `/etc/hosts`, with `localhost` in it.
fn hosts() -> String {
    let old = io::read_file("/etc/hosts").unwrap_or_default();
    let old = String::from_utf8_lossy(&old);
    let local = if old.contains("localhost") { "" } else { "127.0.0.1 localhost\n::1 localhost\n" };
    local.lines().chain(old.lines()).map(|line| format!("{line}\n")).collect()
}

/// Appends `host` to `/etc/hosts` and writes `name` over `/etc/hostname`. Changing the files in
/// place needs no request to the disk.
fn update_names(name: &str, host: &str) -> Result<()> {
    let open = |path, flags| open(path, flags | OFlags::WRONLY | OFlags::NONBLOCK, Mode::empty());
    io::write_all(open("/etc/hosts", OFlags::APPEND)?, host.as_bytes())?;
    let file = open("/etc/hostname", OFlags::empty())?;
    io::write_all(&file, name.as_bytes())?;
    if fstat(&file)?.st_size.cast_unsigned() > name.len() as u64 {
        ftruncate(&file, name.len() as u64)
    } else {
        Ok(())
    }
}
