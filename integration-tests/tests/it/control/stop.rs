//! `ebb stop`, when the power button does not end the guest.

use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::sync::mpsc;
use std::time::Duration;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::eventually;
use ebb_integration_tests::lab::with_kvm;
use ebb_integration_tests::process::Running;
use ebb_integration_tests::product::ebb;
use rustix::process::Signal;

use super::{http_ok, start};

#[test]
fn a_guest_that_is_killed_meanwhile_is_not_said_to_have_shut_down() {
    with_kvm(|| {
        let (guest, _) = start("doomed", "");
        guest.signal(Signal::STOP);
        let stop = Running::start(&mut ebb("stop doomed"));
        let has_found_the_process = || {
            let files = std::fs::read_dir(format!("/proc/{}/fd", stop.pid())).unwrap().flatten();
            let mut targets = files.filter_map(|file| file.path().read_link().ok());
            targets.any(|target| target.to_string_lossy().contains("pidfd"))
        };
        eventually("`ebb stop` to find the VMM", has_found_the_process, |&has| has);
        guest.signal(Signal::KILL);
        assert_eq!(stop.succeed().trim(), "doomed was killed before it had shut down");
    });
}

#[test]
fn ctrl_alt_del_is_sent_only_once_the_guest_has_stopped_writing() {
    with_kvm(|| {
        let mut status = start("real", "").1.get("/ebb/v1/guest");
        let listener = UnixListener::bind(Api::of("writer").0).unwrap();
        let (sender, receiver) = mpsc::channel();
        std::thread::spawn(move || {
            let mut polls = 0;
            for mut stream in listener.incoming().map(Result::unwrap) {
                let mut request = [0; 4096];
                let _ = stream.read(&mut request);
                if request.starts_with(b"PUT /actions") {
                    return sender.send(polls).unwrap();
                }
                if request.starts_with(b"GET /ebb/v1/guest") {
                    polls += 1;
                    // The count grows until the second poll, so the third finds the disks quiet.
                    status["disk_written_bytes"] = (polls.min(2) * 4096).into();
                }
                let _ = stream.write_all(http_ok(&status.to_string()).as_bytes());
            }
        });
        // This process stands in for the VMM, so the test must end `ebb stop` before its timeout,
        // when it would kill the VMM.
        let _stop = Running::start(&mut ebb("stop writer --timeout 24s"));
        assert_eq!(receiver.recv_timeout(Duration::from_secs(22)), Ok(3));
    });
}
