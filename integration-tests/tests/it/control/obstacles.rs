//! The commands, when other clients, other commands or the host's limits are in their way.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;
use std::time::Duration;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::{self, host, with_kvm};
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::{binary, ebb, run, runtime_dir};
use ebb_integration_tests::service::Service;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};
use rustix::process::Signal;

use super::{http_ok, start};
use crate::bad_input::refuses;

#[test]
fn a_stopped_vmm_with_a_full_backlog_is_counted_and_can_be_killed() {
    with_kvm(|| {
        let (guest, api) = start("frozen", "");
        guest.signal(Signal::STOP);
        let address = SocketAddrUnix::new(&api.0).unwrap();
        let try_connect = || {
            connect(
                socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::NONBLOCK, None)?,
                &address,
            )
        };
        assert_eq!(
            std::iter::repeat_with(try_connect).find_map(Result::err),
            Some(rustix::io::Errno::AGAIN)
        );

        let service = Service::start("");
        service.process.expect_log(&format!("frozen: found, as process {}", guest.pid()));
        service.wait_until("its memory to count", || {
            service.sum("ebb_host_resident_bytes", "") > 64e6
        });
        refuses(&mut ebb("run --name frozen"), 1, &["running already"]);
        assert_eq!(
            output_of(&mut ebb("stop frozen --timeout 0")),
            "frozen did not answer, and was killed\n"
        );
        assert_eq!(guest.wait().status, None);
    });
}

#[test]
fn a_guest_is_listed_and_stopped_while_another_client_holds_every_connection() {
    with_kvm(|| {
        let (guest, api) = start("besieged", "");
        let _held: Vec<_> = (0..300).map(|_| UnixStream::connect(&api.0).unwrap()).collect();
        assert!(output_of(&mut ebb("ls")).contains("besieged  running"));
        assert_eq!(output_of(&mut ebb("stop besieged")), "besieged has shut down\n");
        guest.succeed();
    });
}

#[test]
fn a_suspended_holder_of_the_folders_lock_delays_only_the_reuse_of_a_killed_guests_name() {
    with_kvm(|| {
        drop(start("killed", ""));
        let folder = File::open(runtime_dir()).unwrap();
        folder.lock().unwrap();
        let _guest = start("fresh", "");
        let _service = Service::start("");
        assert_eq!(output_of(&mut ebb("ls")).lines().count(), 2);
        refuses(&mut ebb("run --name killed"), 1, &["holds the lock", "suspended ebb command"]);
        folder.unlock().unwrap();
        start("killed", "");
    });
}

#[test]
fn of_many_guests_that_start_under_one_stale_name_exactly_one_runs() {
    with_kvm(|| {
        drop(start("wanted", ""));
        let mut guests: Vec<_> = (0..8)
            .map(|_| run("--name wanted --memory 64M --workload burst,size=2M,hold=1h"))
            .collect();
        let running = || {
            guests.retain_mut(|guest| !guest.has_ended());
            guests.len()
        };
        ebb_integration_tests::eventually("the others to give up", running, |&running| {
            running <= 1
        });
        guests[0].expect("filled");
        assert_eq!(Api::of("wanted").status("/pid"), u64::try_from(guests[0].pid()).unwrap());
    });
}

#[test]
fn sockets_work_in_a_folder_of_any_depth() {
    with_kvm(|| {
        let top = tempfile::tempdir().unwrap();
        let deep = top.path().join("d".repeat(150));
        fs::create_dir(&deep).unwrap();
        let in_deep = |arguments: &str| {
            let mut command = ebb(arguments);
            command.current_dir(&deep).env("EBB_RUNTIME_DIR", "runtime");
            command
        };
        for flags in ["", "--api-sock api"] {
            let mut guest = Running::start(&mut in_deep(&format!(
                "run --name deep --workload burst,size=2M,hold=1h {flags}"
            )));
            guest.expect("filled");
            assert_eq!(deep.join("api").exists(), !flags.is_empty());
            assert_eq!(output_of(&mut in_deep("stop deep")), "deep has shut down\n");
        }
    });
}

/// Stands in for a VMM: answers each request with `reply`, after `delay`.
fn mock_vmm(name: &str, delay: Duration, reply: String) {
    let listener = UnixListener::bind(Api::of(name).0).unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let _ = stream.read(&mut [0; 4096]);
            std::thread::sleep(delay);
            let _ = stream.write_all(reply.as_bytes());
        }
    });
}

#[test]
fn more_slow_guests_than_the_file_limit_are_all_listed_and_missing_figures_are_not_shown_as_zero() {
    with_kvm(|| {
        let (guest, api) = start("real", "");
        let status = http_ok(&api.fetch("/ebb/v1/guest").unwrap());
        (0..40).for_each(|n| {
            mock_vmm(&format!("slow{n}"), Duration::from_millis(400), status.clone())
        });
        let overview = r#"{"budget_bytes": 1073741824, "resident_bytes": 0, "charged_bytes": 0,
            "dry_run": false, "guests": []}"#;
        mock_vmm("_host", Duration::from_secs(1), http_ok(overview));
        let limited = |command: &str| {
            let script = format!("ulimit -n 36; exec {} {command}", binary().display());
            output_of(
                Command::new("sh").args(["-c", &script]).env("EBB_RUNTIME_DIR", runtime_dir()),
            )
        };
        assert_eq!(limited("ls").matches("running").count(), 41);
        let frame = limited("top");
        assert!(
            frame.starts_with("41 guests of 10.3 GiB cost") && frame.contains("Budget 1 GiB"),
            "{frame}"
        );

        drop(guest);
        mock_vmm("other", Duration::ZERO, "220 this is no HTTP\r\n".into());
        let frame = limited("top");
        assert!(
            frame.starts_with("41 guests: 40 of 10 GiB cost")
                && frame.contains("and 1 with no figures"),
            "{frame}"
        );
        refuses(&mut ebb("trim other"), 1, &["does not answer as an ebb guest does"]);
    });
}

#[test]
fn a_guest_that_stops_during_a_request_is_said_to_have_stopped() {
    let path = Api::of("brief").0;
    let listener = UnixListener::bind(&path).unwrap();
    std::thread::spawn(move || listener.accept().unwrap().0.read(&mut [0; 4096]).unwrap());
    refuses(&mut ebb("trim brief"), 1, &["brief stopped before it had answered"]);
}

#[test]
fn lab_read_only_or_shared_runtime_folders_and_a_locked_cgroup() {
    lab::inside(|| {
        a_read_only_runtime_folder_is_refused_and_a_locked_cgroup_is_usable();
        a_users_fallback_folder_must_be_private();
    });
}

fn a_read_only_runtime_folder_is_refused_and_a_locked_cgroup_is_usable() {
    host::change("mkdir /tmp/ro; mount -t tmpfs -o ro tmpfs /tmp/ro");
    for command in ["run", "host"] {
        refuses(
            ebb(command).env("EBB_RUNTIME_DIR", "/tmp/ro"),
            1,
            &["cannot make the socket", "Read-only", "set EBB_RUNTIME_DIR"],
        );
    }
    let parent = File::open(host::cgroup("guests")).unwrap();
    parent.lock().unwrap();
    start("patient", "--cgroup guests");
}

fn a_users_fallback_folder_must_be_private() {
    use std::os::unix::process::CommandExt;
    let ls = || {
        let mut command = ebb("ls");
        command.env_remove("EBB_RUNTIME_DIR").uid(1000);
        command
    };
    output_of(&mut ls());
    assert_eq!(fs::metadata("/tmp/ebb-1000").unwrap().mode() & 0o777, 0o700);
    fs::set_permissions("/tmp/ebb-1000", fs::Permissions::from_mode(0o777)).unwrap();
    refuses(&mut ls(), 1, &["not private"]);
    output_of(ls().env("XDG_RUNTIME_DIR", "/tmp/xdg"));
    output_of(ls().uid(0));
    assert!(fs::exists("/tmp/xdg/ebb").unwrap() && fs::exists("/run/ebb").unwrap());
}
