//! Reaping the orphans that PID 1 leaves as zombies.
//!
//! A command such as `sleep` or Python waits only for the children that it has forked. Nothing but
//! PID 1 can reap the others, so [`inject`] makes it do that. The status of a child that it has
//! forked must be left for it to collect, and only the kernel's process events tell the two kinds
//! apart. Without those events, orphans are left to PID 1.

use alloc::collections::BTreeSet;
use alloc::format;
use alloc::vec::Vec;
use core::num::NonZeroU32;

use rustix::fd::{AsRawFd, OwnedFd};
use rustix::io::{Errno, read, write};
use rustix::net::addr::SocketAddrStorage;
use rustix::net::{
    AddressFamily, Protocol, SocketAddrAny, SocketFlags, SocketType, bind, socket_with,
};
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::time::{ClockId, clock_gettime};

use super::inject;
use crate::io;
use crate::procfs::{self, Status};

const NETLINK_CONNECTOR: Protocol = Protocol::from_raw(NonZeroU32::new(11).unwrap());
/// `PROC_CN_MCAST_LISTEN`, as 32-bit words: a netlink header, a connector header, and the request.
const SUBSCRIBE: [u32; 10] = [40, 3, 0, 0, 1, 1, 0, 0, 4, 1];

// The kinds of event, and the indexes of the 32-bit words in a message that has one.
const FORK: u32 = 1;
const EXIT: u32 = 1 << 31;
const KIND: usize = 9;
const FORK_PARENT: usize = 14;
const FORK_CHILD: usize = 16;
const EXIT_PARENT: usize = 18;

/// How long PID 1 gets to reap a zombie by itself.
const DELAY: core::time::Duration = core::time::Duration::from_secs(1);
/// The unit of a process's start time in `/proc`.
const TICKS_PER_SECOND: i64 = 100;

/// A subscription to the kernel's process events. Take it before PID 1 starts, so that none of its
/// forks is missed.
pub struct Events(OwnedFd);

impl Events {
    pub fn subscribe() -> Option<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let family = AddressFamily::NETLINK;
        let socket = socket_with(family, SocketType::DGRAM, flags, Some(NETLINK_CONNECTOR)).ok()?;
        // A `sockaddr_nl` with the multicast group of process events.
        let address: [u32; 3] = [family.as_raw().into(), 0, 1];
        // SAFETY: the pointer leads to a whole socket address of that length.
        let address =
            unsafe { SocketAddrAny::read(address.as_ptr().cast::<SocketAddrStorage>(), 12) };
        bind(&socket, &address).ok()?;
        write(&socket, SUBSCRIBE.map(u32::to_ne_bytes).as_flattened()).ok()?;
        Some(Self(socket))
    }

    /// Has the kernel drop the events that are not about a child of `parent`, so that a build with
    /// many processes does not wake this one. A failure only costs time.
    fn filter(&self, parent: i32) {
        #[repr(C)]
        struct Instruction(u16, u8, u8, u32);
        #[repr(C)]
        struct Program(u16, *const Instruction);
        const LOAD_WORD: u16 = 0x20;
        const JUMP_IF_EQUAL: u16 = 0x15;
        const RETURN: u16 = 0x06;
        // A socket filter loads words as big-endian.
        let parent = parent.cast_unsigned().swap_bytes();
        let offset = |word: usize| u32::try_from(word * 4).unwrap_or(0);
        let instructions = [
            Instruction(LOAD_WORD, 0, 0, offset(FORK_PARENT)),
            Instruction(JUMP_IF_EQUAL, 2, 0, parent),
            Instruction(LOAD_WORD, 0, 0, offset(EXIT_PARENT)),
            Instruction(JUMP_IF_EQUAL, 0, 1, parent),
            Instruction(RETURN, 0, 0, u32::MAX),
            Instruction(RETURN, 0, 0, 0),
        ];
        let program = Program(6, instructions.as_ptr());
        let program = (&raw const program).cast();
        // SAFETY: the option takes a `sock_fprog`, which is 16 bytes, and copies its instructions.
        let _ = unsafe {
            nc::setsockopt(self.0.as_raw_fd(), nc::SOL_SOCKET, nc::SO_ATTACH_FILTER, program, 16)
        };
    }
}

/// Watches the children of PID 1. Process IDs are those of the init's namespace.
pub struct Orphans {
    events: Events,
    leader: Pid,
    /// The children that PID 1 has forked itself.
    forked: BTreeSet<i32>,
    /// When events were last lost, in ticks since the boot. PID 1 may have forked any process that
    /// had started by then.
    lost_at: i64,
    /// Expires when it is time to look for zombies.
    timer: Option<OwnedFd>,
    /// The process that is having PID 1 reap zombies. PID 1 can take long to stop for that, as when
    /// it waits for a lock on a volume, and its output must go on meanwhile.
    tracer: Option<Pid>,
}

impl Orphans {
    pub fn new(events: Events, leader: Pid) -> Self {
        events.filter(leader.as_raw_pid());
        Self { events, leader, forked: BTreeSet::new(), lost_at: -1, timer: None, tracer: None }
    }

    /// The descriptors to poll before the next [`Self::update`].
    pub fn watched(&self) -> impl Iterator<Item = &OwnedFd> {
        [&self.events.0].into_iter().chain(&self.timer)
    }

    /// Reads the new events, and reaps zombies if that is due.
    pub fn update(&mut self) {
        self.read_events();
        let mut must_repeat = false;
        if let Some(Ok(Some((_, status)))) =
            self.tracer.map(|tracer| waitpid(Some(tracer), WaitOptions::NOHANG))
        {
            self.tracer = None;
            must_repeat = status.exit_status() != Some(0);
        }
        if self.timer.take_if(|timer| read(timer, &mut [0; 8]).is_ok()).is_some() {
            must_repeat |= self.tracer.is_some() || self.start_reaping().is_err();
        }
        if must_repeat {
            self.timer = io::timer(DELAY).ok();
        }
    }

    fn read_events(&mut self) {
        let mut message = [0; 128];
        loop {
            let outcome = read(&self.events.0, &mut message);
            let word = |index: usize| i32::from_ne_bytes(message.as_chunks().0[index]);
            let is_leader = |index| word(index) == self.leader.as_raw_pid();
            let may_have_zombie = match (outcome, word(KIND).cast_unsigned()) {
                (Ok(_), FORK) if is_leader(FORK_PARENT) => {
                    self.forked.insert(word(FORK_CHILD));
                    false
                }
                (Ok(_), kind) => kind == EXIT && is_leader(EXIT_PARENT),
                (Err(Errno::NOBUFS), _) => {
                    // The kernel reports no further loss until the queue has been emptied.
                    while read(&self.events.0, &mut message).is_ok() {}
                    let now = clock_gettime(ClockId::Boottime);
                    self.lost_at = (now.tv_sec + 1) * TICKS_PER_SECOND;
                    true
                }
                (Err(_), _) => return,
            };
            if may_have_zombie && self.timer.is_none() {
                self.timer = io::timer(DELAY).ok();
            }
        }
    }

    /// Starts to have PID 1 reap the zombies that it has not forked.
    fn start_reaping(&mut self) -> Result<(), Errno> {
        let leader = self.leader.as_raw_pid();
        self.forked.retain(|&pid| Status::of(pid).field("PPid").parse() == Ok(leader));
        let children = procfs::text(&format!("{leader}/task/{leader}/children"));
        let children = children.split(' ').filter_map(|pid| pid.parse().ok());
        let zombies: Vec<_> = children
            .map(|pid| (pid, Status::of(pid)))
            .filter(|(_, status)| status.field("State").starts_with('Z'))
            .collect();
        // A process has its fork event queued before it runs, so this learns of every zombie above.
        self.read_events();
        let orphans: Vec<_> = zombies
            .iter()
            .filter(|(pid, _)| !self.forked.contains(pid) && start_time(*pid) > Some(self.lost_at))
            .filter_map(|(_, status)| status.field("NSpid").split('\t').nth(1)?.parse().ok())
            .collect();
        if !orphans.is_empty() {
            self.tracer = inject::start(self.leader, &orphans)?;
        }
        Ok(())
    }
}

/// When a process started, in ticks since the boot.
fn start_time(pid: i32) -> Option<i64> {
    let stat = procfs::text(&format!("{pid}/stat"));
    // The fields are counted from the end of the process's name, which may have spaces.
    stat.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()
}
