//! Setting the guest's host name, clock, network and name servers.

use alloc::format;
use alloc::string::String;
use core::net::Ipv4Addr;

use ebb_init::Setup;
use rustix::fs::{Mode, OFlags, fstat, ftruncate, open, stat, unlink};
use rustix::io::Result;
use rustix::time::{ClockId, Timespec, clock_settime};

use crate::failure::{Explain, Outcome};
use crate::{io, mac, network};

/// The entries of `/etc/hosts` for the addresses that every machine has.
const STANDARD_HOSTS: &str = "127.0.0.1 localhost
::1 localhost ip6-localhost ip6-loopback
fe00:: ip6-localnet
ff00:: ip6-mcastprefix
ff02::1 ip6-allnodes
ff02::2 ip6-allrouters
";
/// The address of the guest's name, if it has no other.
const OWN_LOOPBACK: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 1);

/// What the latest set-up has done, which that of a clone must undo.
#[derive(Default)]
pub struct Identity {
    /// The address of `eth0`, which a clone keeps unless it is given another.
    address: Option<Ipv4Addr>,
    /// The lines that were added to `/etc/hosts` for this guest alone.
    own_hosts: String,
}

impl Identity {
    pub fn apply(&mut self, setup: &Setup) -> Outcome<()> {
        let Setup { hostname, nameservers, .. } = setup;
        rustix::system::sethostname(hostname.as_bytes()).cannot("set the host name")?;
        // A clone must fault in any code that it runs for the first time, which is slow, so it
        // skips what it does not need.
        let is_clone = setup.defaults.is_none();
        if !is_clone || !setup.addresses.is_empty() {
            network::configure(setup)?;
        }
        mac::set_all(&setup.macs)?;
        let write = |path, contents: &str| match is_clone {
            true => overwrite(path, contents).or_else(|_| replace(path, contents)),
            false => replace(path, contents),
        };
        write("/etc/hostname", &format!("{hostname}\n"))?;
        write("/etc/hosts", &self.hosts(setup))?;
        let servers: String =
            nameservers.iter().map(|server| format!("nameserver {server}\n")).collect();
        if !servers.is_empty() || (!is_clone && stat("/etc/resolv.conf").is_err()) {
            write("/etc/resolv.conf", &(servers + &setup.resolver_options))?;
        }
        Ok(())
    }

    /// The new `/etc/hosts`: the standard entries, what the image or the job has put there, and
    /// this guest's own.
    fn hosts(&mut self, setup: &Setup) -> String {
        let old = io::read_text("/etc/hosts");
        let is_replaced = |line: &&str| {
            STANDARD_HOSTS.lines().chain(self.own_hosts.lines()).any(|known| known == *line)
        };
        let kept: String =
            old.lines().filter(|line| !is_replaced(line)).map(|line| format!("{line}\n")).collect();
        self.address = setup.addresses.first().map(|&(address, _)| address).or(self.address);
        let others = setup.hosts.iter().map(|(address, name)| format!("{address} {name}\n"));
        let own = format!("{} {}\n", self.address.unwrap_or(OWN_LOOPBACK), setup.hostname);
        self.own_hosts = others.chain([own]).collect();
        format!("{STANDARD_HOSTS}{kept}{}", self.own_hosts)
    }
}

pub fn set_clock(setup: &Setup) -> Outcome<()> {
    let Some(time) = setup.time else { return Ok(()) };
    let time =
        Timespec { tv_sec: time.as_secs().cast_signed(), tv_nsec: time.subsec_nanos().into() };
    clock_settime(ClockId::Realtime, time).cannot("set the clock")
}

/// Writes a new file. The old one is unlinked first, since in an image it may be a dangling
/// symbolic link.
fn replace(path: &str, contents: &str) -> Outcome<()> {
    let _ = unlink(path);
    io::write_file(path, contents.as_bytes()).cannot(&format!("write {path}"))
}

/// Changes a file in place, which needs no request to the disk.
fn overwrite(path: &str, contents: &str) -> Result<()> {
    let file = open(path, OFlags::WRONLY | OFlags::NONBLOCK, Mode::empty())?;
    io::write_all(&file, contents.as_bytes())?;
    let length = contents.len() as u64;
    if fstat(&file)?.st_size.cast_unsigned() > length { ftruncate(&file, length) } else { Ok(()) }
}
