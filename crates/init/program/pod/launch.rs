//! Starting a process in a container's namespaces and cgroup.

use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};
use core::convert::Infallible;
use core::mem::MaybeUninit;

use ebb_init::pod::{Container, Number, Process};
use ebb_init::tree::quoted;
use rustix::fd::{AsFd, OwnedFd};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, Uid, openat2};
use rustix::io::{IoSlice, IoSliceMut, Result};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};
use rustix::process::{
    DumpableBehavior, Pid, PidfdFlags, fchdir, pidfd_open, set_dumpable_behavior,
};
use rustix::system::sethostname;
use rustix::thread::{ThreadNameSpaceType as Namespaces, move_into_thread_name_spaces};

use super::cgroup::Cgroup;
use super::{LeaderFile, apparmor, credentials, mounts, set_sysctls};
use crate::command::{self, Command, FailureReport};
use crate::failure::{Explain, Outcome};
use crate::streams::{Kind, SessionEnds, Streams};
use crate::users::User;
use crate::{process, procfs, signals};

/// Room for the three descriptors of the streams.
type Ancillary = [MaybeUninit<u8>; rustix::cmsg_space!(ScmRights(3))];

/// A process that is to be started.
#[derive(Clone, Copy)]
pub enum Launch<'a> {
    /// The first of a new container.
    First(&'a Container),
    /// One more in a container that is running.
    Further(&'a Process),
}

impl<'a> Launch<'a> {
    pub fn process(self) -> &'a Process {
        match self {
            Self::First(container) => &container.process,
            Self::Further(process) => process,
        }
    }

    /// Returns once the process runs its program.
    pub fn start(self, number: Number) -> Outcome<Command> {
        match self {
            Self::First(container) => start_first(number, container),
            Self::Further(process) => {
                let leader = Leader::of(number)?;
                leader.join(Namespaces::PROCESS_ID)?;
                let others = Namespaces::MOUNT
                    | Namespaces::INTER_PROCESS_COMMUNICATION
                    | Namespaces::HOST_NAME_AND_NIS_DOMAIN_NAME
                    | Namespaces::CONTROL_GROUP
                    | Namespaces::NETWORK;
                spawn(&Cgroup::of_process(leader.pid), 0, process, false, || leader.join(others))
            }
        }
    }
}

fn start_first(number: Number, container: &Container) -> Outcome<Command> {
    let cgroup = Cgroup::of(number);
    cgroup.create(container)?;
    for &(flag, owner) in &container.shared_namespaces {
        Leader::of(owner)?.join(Namespaces::from_bits_retain(flag))?;
    }
    // The root of a cgroup namespace is the cgroup of the process that makes it, so the child does.
    let of_cgroup = container.new_namespaces & Namespaces::CONTROL_GROUP.bits();
    let set_up = || {
        process::unshare(of_cgroup).cannot("make a cgroup namespace")?;
        if !container.hostname.is_empty() {
            sethostname(container.hostname.as_bytes()).cannot("set the host name")?;
        }
        set_sysctls(&container.sysctls)?;
        mounts::enter(number, container)
    };
    spawn(&cgroup, container.new_namespaces & !of_cgroup, &container.process, true, set_up)
}

/// The first process of a running container.
struct Leader {
    pid: Pid,
    handle: OwnedFd,
}

impl Leader {
    fn of(number: Number) -> Outcome<Self> {
        let open = |pid| Some(Self { pid, handle: pidfd_open(pid, PidfdFlags::empty()).ok()? });
        let leader = LeaderFile::of(number).read().and_then(open);
        leader.ok_or_else(|| String::from("the container to join is not running").into())
    }

    fn join(&self, namespaces: Namespaces) -> Outcome<()> {
        move_into_thread_name_spaces(self.handle.as_fd(), namespaces)
            .cannot("join a container's namespaces")
    }
}

/// Forks into the cgroup and into new `namespaces`. The child calls `enter`, and becomes the process.
fn spawn(
    cgroup: &Cgroup,
    namespaces: u32,
    process: &Process,
    is_first: bool,
    enter: impl FnOnce() -> Outcome<()>,
) -> Outcome<Command> {
    // A terminal must come from the container's own devpts, so the child opens the streams, and
    // sends this process its ends.
    let pair = socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None);
    let (own_end, child_end) = pair.cannot("open a socket")?;
    let report = FailureReport::open()?;
    let forked = cgroup.open().and_then(|folder| process::fork_into(&folder, namespaces));
    let Some(pid) = forked.cannot("start a process")? else {
        let Err(failure) = become_process(process, is_first, enter, &child_end);
        report.exit_with(failure)
    };
    drop(child_end);
    report.wait()?;
    let mut ends = receive_ends(&own_end).cannot("get the process's streams")?.into_iter();
    if ends.len() == 0 {
        let cause = if cgroup.has_had_oom_kill() { ", for lack of memory" } else { "" };
        return Err(format!("the container's process was killed as it started{cause}").into());
    }
    Ok(Command {
        pid,
        ends: SessionEnds { input: ends.next(), outputs: [ends.next(), ends.next()] },
    })
}

fn become_process(
    process: &Process,
    is_first: bool,
    enter: impl FnOnce() -> Outcome<()>,
    session: &OwnedFd,
) -> Outcome<Infallible> {
    procfs::write("self/oom_score_adj", &format!("{}", process.oom_score))
        .cannot("set the process's oom_score_adj")?;
    process.apparmor.iter().try_for_each(apparmor::prepare)?;
    // The container's processes can see this one, which still has the init's descriptors.
    set_dumpable_behavior(DumpableBehavior::NotDumpable).cannot("protect the process")?;
    enter()?;

    let kind =
        process.terminal.map_or(Kind::Pipes, |size| Kind::Terminal { size, takes_errors: true });
    let attach = || {
        let streams = Streams::open(kind, Uid::from_raw(process.uid))?;
        streams.attach()?;
        send_ends(session, &streams.into_session_ends())?;
        signals::unblock_all()
    };
    attach().cannot("attach the process's streams")?;
    if is_first && process.terminal.is_some() {
        mounts::bind_console();
    }
    enter_directory(process.directory.as_bytes())?;

    let home = User::find(&format!("{}", process.uid))?.home;
    let home = format!("HOME={home}");
    let environment = [&home].into_iter().chain(&process.environment).map(String::as_bytes);
    let arguments = process.arguments.iter().map(String::as_bytes);
    credentials::assume(process)?;
    command::execute(arguments, environment)
}

fn enter_directory(path: &[u8]) -> Outcome<()> {
    // A link in /proc could lead to a folder that the init has open, outside the container.
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let open = || openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS);
    open().and_then(fchdir).cannot(&format!("enter the working directory {}", quoted(path)))
}

fn send_ends(socket: &OwnedFd, ends: &SessionEnds) -> Result<()> {
    let files = ends.input.iter().chain(ends.outputs.iter().flatten());
    let files: Vec<_> = files.map(AsFd::as_fd).collect();
    let mut space: Ancillary = [MaybeUninit::uninit(); _];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut ancillary, SendFlags::empty()).map(drop)
}

fn receive_ends(socket: &OwnedFd) -> Result<Vec<OwnedFd>> {
    let mut space: Ancillary = [MaybeUninit::uninit(); _];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, RecvFlags::CMSG_CLOEXEC)?;
    Ok(match ancillary.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(files)) => files.collect(),
        _ => vec![],
    })
}
