//! Faults on the host must not harm a guest: discards that fail, a blocked console, API clients
//! that misbehave, and a cgroup or a service that goes away.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::faults::break_discards;
use ebb_integration_tests::lab::{self, host, with_kvm, with_kvm_and};
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::{binary, ebb, run, runtime_dir};
use ebb_integration_tests::service::{Cgroup, Service};
use ebb_integration_tests::{MIB, eventually, trials};
use rustix::process::Signal;

use crate::control::start;

const BURSTS: &str =
    "run --name bursts --memory 256M --advice dontneed --workload burst,size=128M,rounds=2,cue=on";

/// Takes a guest of [`BURSTS`] through both rounds, and asserts that it loses no page and that the
/// VMM logs the failed discards once. Returns the bytes whose discard failed, and the bytes that
/// stayed resident.
fn run_bursts(mut guest: Running) -> (u64, u64) {
    let api = Api::of("bursts");
    for answer in ["filled", "every page intact", "filled", "every page intact"] {
        guest.send("\n");
        guest.expect(answer);
    }
    let freed = || {
        api.status("/discards/skipped_bytes/failed")
            + api.status("/discards/discarded_bytes/report/dontneed")
    };
    eventually("the reports", freed, |&bytes| bytes >= 120 * MIB);
    let failed = api.status("/discards/skipped_bytes/failed");
    let resident = api.status("/resident_bytes");
    guest.send("\n");
    let ended = guest.wait();
    assert_eq!(
        (ended.status, ended.stderr.matches("cannot give guest memory back").count()),
        (Some(0), 1),
        "{ended:?}"
    );
    (failed, resident)
}

#[test]
fn discards_that_fail_always_or_intermittently_are_counted_and_lose_nothing() {
    with_kvm_and(&["strace"], || {
        let (failed, resident) =
            run_bursts(Running::start(break_discards(&mut ebb(BURSTS), libc::EIO)));
        assert!(failed >= 120 * MIB && resident >= 128 * MIB, "{failed} {resident}");

        let mut strace = Command::new("strace");
        strace.args(["-fqo", "/dev/null", "-e", "trace=madvise,process_madvise"]);
        strace.args([
            "-e",
            "inject=process_madvise:error=EINTR:syscall=getpid",
            "-e",
            "inject=madvise:error=ENOMEM:when=4+2:syscall=getpid",
        ]);
        strace.arg(binary()).args(BURSTS.split(' ')).env("EBB_RUNTIME_DIR", runtime_dir());
        run_bursts(Running::start(&mut strace));
    });
}

#[test]
fn a_guest_outlives_a_console_that_is_closed_or_never_read() {
    with_kvm(|| {
        for is_closed in [true, false] {
            // The guest prints 200 KiB, which is more than the pipe and the VMM's output buffer
            // hold.
            let mut command =
                ebb("run --memory 64M --workload burst,size=2M,hold=0,idle=0,rounds=2600");
            let mut guest = command
                .stdin(Stdio::null())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap();
            if is_closed {
                drop((guest.stdout.take(), guest.stderr.take()));
            }
            let status =
                eventually("the guest to finish", || guest.try_wait().unwrap(), Option::is_some);
            assert!(status.is_some() && guest.wait().unwrap().success());
        }
    });
}

#[test]
fn clients_that_never_read_or_never_finish_are_limited_and_block_no_other() {
    with_kvm(|| {
        let (guest, api) = start("besieged", "");
        let connect = || UnixStream::connect(&api.0).unwrap();
        let reply = |request: &[u8]| {
            let mut stream = connect();
            let mut reply = Vec::new();
            // The server may close the connection before it has read the whole request, so the
            // reply is read even if the write fails.
            let _ = stream.write_all(request).and_then(|()| stream.read_to_end(&mut reply));
            let _ = stream.read_to_end(&mut reply);
            String::from_utf8(reply).unwrap()
        };
        assert!(
            reply(format!("GET / HTTP/1.1\r\nx: {}", "y".repeat(20_000)).as_bytes())
                .contains(" 431 ")
        );
        let before = guest.resident_data();
        let descriptors = guest.descriptors();

        let client_that_never_reads = |_| {
            let mut stream = connect();
            stream.set_write_timeout(Some(Duration::from_millis(20))).unwrap();
            while stream.write_all(&b"GET /vm/config HTTP/1.1\r\n\r\n".repeat(1000)).is_ok() {}
            stream
        };
        let mut clients: Vec<_> = (0..8).map(client_that_never_reads).collect();
        assert!(api.fetch("/ebb/v1/guest").is_some());
        clients.extend((8..32).map(|_| connect()));
        let refusal = reply(b"GET / HTTP/1.1\r\n\r\n");
        assert!(
            refusal.contains(" 503 ") && refusal.contains("limit of 32 connections"),
            "{refusal}"
        );
        assert!(guest.resident_data() < before + 2 * MIB);

        // The server closes these connections by itself, while the clients still hold them open.
        eventually(
            "the connections to be closed",
            || guest.descriptors(),
            |&now| now <= descriptors,
        );
        assert!(output_of(&mut ebb("ls")).contains("running"));
        drop(clients);
    });
}

#[test]
fn a_flood_of_garbage_neither_grows_the_vmm_nor_fills_its_log() {
    with_kvm(|| {
        let figures = trials::flood::flood(Duration::from_secs(3));
        assert!(figures["growth of the VMM's own memory, KiB"] <= 512.0, "{figures:?}");
        assert!(figures["lines logged"] <= 20.0 && figures["reported, MiB"] > 0.0, "{figures:?}");
    });
}

#[test]
fn lab_guests_outlive_their_cgroups_and_a_service_that_is_stopped() {
    lab::counted(
        |_| {},
        || {
            let parent = host::prepare_for_reclaim(host::Lru::Generations);
            let guests = ["moved", "stays"].map(|name| {
                let workload = "--workload burst,size=64M,rounds=1,cue=on";
                let mut guest =
                    run(&format!("--name {name} --cgroup guests --min-memory 16M {workload}"));
                guest.send("\n");
                guest.expect("filled");
                guest
            });
            let service = Service::start("--budget 100M");
            let low = |name| Cgroup::of(&parent, name).amount("memory.low");
            service.wait_until("protection", || low("moved") > 0 && low("stays") > 0);
            host::change(&format!(
                "cd /sys/fs/cgroup; echo {} >cgroup.procs; rmdir guests/moved.ebb",
                guests[0].pid()
            ));
            service.process.expect_log("without a cgroup of its own");
            assert_eq!(service.sum("ebb_guest_up", ""), 2.0);

            // A request must not kill a VMM whose cgroup allows it no more threads.
            host::change(
                "cd /sys/fs/cgroup; echo +pids >cgroup.subtree_control; echo 1 >guests/pids.max",
            );
            assert_eq!(output_of(&mut ebb("ls")).matches("running").count(), 2);

            service.process.signal(Signal::STOP);
            eventually("the lease to lapse", || low("stays"), |&low| low == 0);
            service.process.signal(Signal::CONT);
            service.wait_until("protection again", || low("stays") > 0);
            for mut guest in guests {
                guest.send("\n\n");
                assert!(guest.succeed().contains("every page intact"));
            }
        },
    );
}

#[test]
fn a_short_soak_leaves_nothing_wrong_and_nothing_behind() {
    let report =
        output_of(Command::new(env!("CARGO_BIN_EXE_soak")).args(["--time", "25s", "--no-linux"]));
    assert!(report.contains("no wrong page, no hang, and no leak"), "{report}");
}
