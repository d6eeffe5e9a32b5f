//! The guest of a pod. Its own root is a small tmpfs, and each container gets its namespaces, its
//! cgroup and its root from the session that starts it.

mod apparmor;
mod cgroup;
mod credentials;
mod forward;
mod launch;
mod mounts;
mod session;

use alloc::format;
use alloc::string::String;

use ebb_init::Reply;
use ebb_init::pod::netlink::Socket;
use ebb_init::pod::network::Network;
use ebb_init::pod::{Number, PodRequest, Setting};
use rustix::fd::OwnedFd;
use rustix::fs::unlink;
use rustix::mount::MountFlags;
use rustix::process::{Pid, fchdir};

use self::cgroup::Cgroup;
use self::launch::Launch;
use crate::connection::Connection;
use crate::failure::{Explain, Outcome};
use crate::mounting::{mount_at, wait_for_device};
use crate::{hotplug, io, process, procfs, volumes};

/// The settings that the boot has given Docker's values, with the kernel's own. A pod's
/// configuration has them if it wants others.
const KERNEL_DEFAULTS: [(&str, &str); 2] =
    [("net/ipv4/ip_unprivileged_port_start", "1024"), ("net/ipv4/ping_group_range", "1 0")];

/// Readies the guest for its first container.
pub fn set_up(network: &Network) -> Outcome<()> {
    let socket = Socket::open().cannot("open a routing socket")?;
    network.apply(&socket).or_else(|(step, error)| Err(error).cannot(&step))?;
    set_sysctls(&KERNEL_DEFAULTS.map(|(name, value)| (name.into(), value.into())))?;
    mount_at(volumes::TAG, mounts::VOLUMES, "virtiofs", MountFlags::empty(), c"")?;
    cgroup::enable_controllers();
    Ok(())
}

/// Sets sysctls in the caller's namespaces.
fn set_sysctls(settings: &[Setting]) -> Outcome<()> {
    settings.iter().try_for_each(|(name, value)| {
        procfs::write(&format!("sys/{name}"), value)
            .cannot(&format!("set the sysctl {name:?} to {value:?}"))
    })
}

/// Carries out a request. What can take long is left to a new process, which closes `listener`.
pub fn handle(
    request: PodRequest,
    connection: &mut Connection,
    listener: &OwnedFd,
    scratch: &OwnedFd,
) -> Outcome<()> {
    let mut spawn = |work: &dyn Fn(&mut Connection) -> Outcome<()>| {
        let serve = || {
            // The scratch disk has no path, so its files are reached from the working directory.
            let entered = fchdir(scratch).cannot("enter the scratch disk");
            if let Err(failure) = entered.and_then(|()| work(connection)) {
                connection.send(&failure.into());
            }
            connection.wait_for_close();
            0
        };
        process::spawn(listener, serve).map(drop).cannot("start a process")
    };
    match request {
        PodRequest::Start(number, container) => {
            mounts::provide_shared_memory(&container.mounts)?;
            return spawn(&|host| session::run(host, number, Launch::First(&container)));
        }
        PodRequest::Exec(number, process) => {
            return spawn(&|host| session::run(host, number, Launch::Further(&process)));
        }
        PodRequest::Connect(port) => return spawn(&|host| forward::run(host, port)),
        PodRequest::Remove(number) => {
            return spawn(&|host| {
                Cgroup::of(number).remove();
                mounts::remove_upper_layer(number)?;
                host.send(&Reply::Done);
                Ok(())
            });
        }
        PodRequest::Read(number, names) => {
            let cgroup = Cgroup::of(number);
            connection.send(&Reply::Done);
            connection.send(&Reply::Files(names.iter().map(|name| cgroup.read(name)).collect()));
            return Ok(());
        }
        PodRequest::SignalAll(number, signal) => Cgroup::of(number).signal_all(signal),
        PodRequest::Configure(number, settings) => Cgroup::of(number).configure(&settings)?,
        PodRequest::MountImage { slot, image } => {
            let device = format!("/dev/pmem{image}");
            hotplug::tell_driver("bind", slot).cannot("find the device of a container's image")?;
            wait_for_device(&device, "virtio_pmem and nd_pmem")?;
            let folder = mounts::image_path(image);
            mount_at(&device, &folder, "erofs", MountFlags::RDONLY, c"dax=always")?;
        }
    }
    connection.send(&Reply::Done);
    Ok(())
}

/// The file that has the ID of a container's first process, for as long as that runs. The sessions
/// are separate processes, and find each other's containers through it.
struct LeaderFile(String);

impl LeaderFile {
    fn of(number: Number) -> Self {
        Self(format!("/leader{number}"))
    }

    fn write(&self, pid: Pid) -> Outcome<()> {
        io::write_file(&self.0, format!("{}", pid.as_raw_pid()).as_bytes())
            .cannot("record the container's process")
    }

    fn read(&self) -> Option<Pid> {
        Pid::from_raw(io::read_text(&self.0).parse().ok()?)
    }

    fn remove(&self) {
        let _ = unlink(&self.0);
    }
}
