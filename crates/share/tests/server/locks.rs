//! Locks between the guest's owners, and between the guest and the host.

use std::fs::File;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use ebb_share::Outcome;
use ebb_share::limits::{MAX_LOCK_WAITS, MAX_LOCKED_RANGES};
use ebb_share::protocol::*;
use libc::{F_RDLCK, F_UNLCK, F_WRLCK};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use crate::guest::{Guest, Open, THREAD};

fn open(guest: &mut Guest) -> Open {
    let node = guest.node(guest.rw, "file");
    guest.open(node, libc::O_RDWR).unwrap()
}

fn range(file: Open, owner: u32, kind: i32, start: u64, end: u64) -> LockIn {
    let lock = FileLock { start, end, kind, pid: owner };
    LockIn { fh: file.fh, owner: owner.into(), lock, ..Default::default() }
}

fn whole(file: Open) -> LockIn {
    LockIn { lock_flags: LOCK_FLOCK, ..range(file, 0, F_WRLCK, 0, 0) }
}

fn set(guest: &mut Guest, file: Open, request: LockIn) -> Result<()> {
    guest.ask(Opcode::Setlk, file.node, &[request.as_bytes()])
}

fn park(guest: &mut Guest, file: Open, request: LockIn) {
    let outcome = guest.send(Opcode::Setlkw, file.node, &[request.as_bytes()]);
    assert!(matches!(outcome, Outcome::Parked(_)), "{outcome:?}");
}

/// The error numbers of the parked requests that are answered now.
fn answers(guest: &mut Guest) -> Vec<i32> {
    guest.server.finish_waits(guest.now).iter().map(|(_, reply)| -reply.error).collect()
}

fn waiting_threads(guest: &Guest) -> Poll<Vec<u32>> {
    pin!(guest.waits.threads()).poll(&mut Context::from_waker(Waker::noop()))
}

#[test]
fn owners_conflict_until_one_of_them_closes_the_file() {
    let mut guest = Guest::new();
    let file = open(&mut guest);
    let other_handle = open(&mut guest);
    set(&mut guest, file, range(file, 1, F_WRLCK, 10, 19)).unwrap();
    set(&mut guest, file, range(other_handle, 1, F_WRLCK, 10, 19)).unwrap();
    set(&mut guest, file, range(file, 2, F_WRLCK, 20, 29)).unwrap();
    let wanted = range(file, 2, F_RDLCK, 0, 99);
    assert_eq!(set(&mut guest, file, wanted), Err(Errno::AGAIN));
    let found = guest.ask(Opcode::Getlk, file.node, &[wanted.as_bytes()]);
    assert_eq!(found, Ok(FileLock { start: 10, end: 19, kind: F_WRLCK, pid: 1 }));

    park(&mut guest, file, wanted);
    assert_eq!(answers(&mut guest), []);
    let close = CloseIn { fh: other_handle.fh, lock_owner: 1, ..Default::default() };
    guest.call(Opcode::Flush, file.node, &[close.as_bytes()]).unwrap();
    assert_eq!(answers(&mut guest), [0]);
    assert_eq!(guest.server.next_due(guest.now), None);
}

#[test]
fn the_guests_locks_hold_on_the_host_until_the_handle_is_released() {
    let mut guest = Guest::new();
    let file = open(&mut guest);
    let on_host = File::options().write(true).open(guest.path("rw/file")).unwrap();
    let are_free = || {
        let ranges = fcntl_lock(&on_host, FlockOperation::NonBlockingLockExclusive);
        [on_host.try_lock().is_ok(), ranges.is_ok()]
    };
    set(&mut guest, file, whole(file)).unwrap();
    set(&mut guest, file, range(file, 1, F_RDLCK, 0, 0)).unwrap();
    assert_eq!(are_free(), [false; 2]);
    guest.release(file);
    assert_eq!(are_free(), [true; 2]);
}

#[test]
fn a_wait_for_the_hosts_lock_ends_with_the_lock_or_with_an_interrupt() {
    let mut guest = Guest::new();
    let file = open(&mut guest);
    let on_host = File::open(guest.path("rw/file")).unwrap();
    on_host.lock().unwrap();
    assert_eq!(waiting_threads(&guest), Poll::Pending);
    park(&mut guest, file, whole(file));
    assert_eq!(waiting_threads(&guest), Poll::Ready(vec![THREAD]));
    guest.waits.interrupt(THREAD + 1);
    assert_eq!(answers(&mut guest), []);
    guest.waits.interrupt(THREAD);
    assert_eq!(answers(&mut guest), [libc::EINTR]);
    assert_eq!(waiting_threads(&guest), Poll::Pending);

    park(&mut guest, file, whole(file));
    drop(on_host);
    guest.now = guest.server.next_due(guest.now).unwrap();
    assert_eq!(answers(&mut guest), [0]);
}

#[test]
fn ranges_and_waits_meet_their_limits() {
    let mut guest = Guest::new();
    let file = open(&mut guest);
    let byte = |offset| range(file, 1, F_WRLCK, offset, offset);
    let locked = (0..).step_by(2).take_while(|&at| set(&mut guest, file, byte(at)).is_ok()).count();
    assert_eq!(locked, MAX_LOCKED_RANGES);
    assert_eq!(set(&mut guest, file, byte(1)), Err(Errno::NOLCK));
    set(&mut guest, file, range(file, 1, F_UNLCK, 1, i64::MAX.cast_unsigned())).unwrap();

    let wanted = range(file, 2, F_WRLCK, 0, 0);
    (0..MAX_LOCK_WAITS).for_each(|_| park(&mut guest, file, wanted));
    assert_eq!(guest.call(Opcode::Setlkw, file.node, &[wanted.as_bytes()]), Err(Errno::NOLCK));
}

#[test]
fn a_lock_is_granted_only_once_the_guest_would_read_the_present_contents() {
    let mut guest = Guest::new();
    let file = open(&mut guest);
    std::fs::write(guest.path("rw/file"), "changed").unwrap();
    let outcome = guest.send(Opcode::Setlk, file.node, &[whole(file).as_bytes()]);
    assert!(matches!(outcome, Outcome::Parked(_)), "{outcome:?}");
    assert!(File::open(guest.path("rw/file")).unwrap().try_lock().is_err());
    guest.now += Duration::from_millis(900);
    guest.waits.interrupt(THREAD);
    assert_eq!(answers(&mut guest), []);
    guest.now += Duration::from_millis(400);
    assert_eq!(answers(&mut guest), [0]);

    // From now on the guest asks before each read, so no lock has to wait.
    assert_eq!(guest.look_up(guest.rw, "file").unwrap().attr_valid, 0);
    std::fs::write(guest.path("rw/file"), "changed again").unwrap();
    set(&mut guest, file, whole(file)).unwrap();
}
