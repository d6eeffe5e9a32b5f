//! Bad flags, bad config files, and sockets that are no VMM's.

use std::io::Write;
use std::os::unix::net::{UnixListener, UnixStream};
use std::{fs, thread};

use ebb_integration_tests::MIB;
use ebb_integration_tests::lab::with_kvm;
use ebb_integration_tests::product::{ebb, run};
use ebb_integration_tests::service::Service;

use super::listed;
use crate::bad_input::refuses;

#[test]
fn a_bad_source_or_config_file_is_refused_with_its_cause() {
    for (source, cause) in [
        ("xen", "use libvirt[=URI]"),
        ("qemu", "name its sockets"),
        ("qemu=/run/[a", "Pattern syntax error"),
        ("firecracker=/**/api.sock", "a * for each level"),
        ("libvirt=qemu+ssh://far/system", "only this host's"),
    ] {
        refuses(&mut ebb(&format!("host --manage {source}")), 2, &[cause]);
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "[[guest]]\nname = 'a'\nwieght = 2").unwrap();
    refuses(
        ebb("host --manage qemu=none --config-file").arg(file.path()),
        2,
        &["line 3", "wieght"],
    );
}

#[test]
fn sockets_that_are_stale_hang_or_send_garbage_delay_no_guest_and_do_not_grow_the_service() {
    with_kvm(|| {
        let folder = tempfile::tempdir().unwrap();
        let listen = |name: &str| UnixListener::bind(folder.path().join(name)).unwrap();
        drop(listen("stale"));
        let _hangs = listen("hangs");
        // Each has a name, what it sends first, and what it then sends without end.
        let senders: [(&str, &[u8], &[u8]); 4] = [
            ("ssh", b"SSH-2.0-server\r\n", b""),
            ("endless", b"", b"xxxxxxxx"),
            ("events", b"{\"QMP\": {}}\n", b"{\"event\": \"STOP\"}\n"),
            ("body", b"HTTP/1.1 200 OK\r\n\r\n", b"[[[[[[[["),
        ];
        for (name, start, rest) in senders {
            let listener = listen(name);
            let rest = rest.repeat(1000);
            let send = move |mut stream: UnixStream| {
                let mut is_open = stream.write_all(start).is_ok();
                while is_open && !rest.is_empty() {
                    is_open = stream.write_all(&rest).is_ok();
                }
            };
            thread::spawn(move || listener.incoming().flatten().for_each(send));
        }
        let place = folder.path().display();
        let service = Service::start(&format!(
            "--manage qemu={place}/* --manage firecracker={place}/* --manage cloud-hypervisor={place}/* --manage libvirt=qemu:///system?socket={place}/endless"
        ));
        let mut own = run("--name own --workload burst,size=2M,hold=1h");
        own.expect("filled");
        service.wait_until("its first poll", || service.sum("ebb_guest_up", "own") == 1.0);
        assert!(!service.process.log().contains("hangs"), "the guest has waited for a timeout");
        for cause in [
            "does not speak QMP",
            "over 1 MiB",
            "no usable HTTP reply",
            "does not speak libvirt's protocol",
            "hangs is not managed",
        ] {
            service.process.expect_log(cause);
        }
        let log = service.process.log();
        assert!(!log.contains("stale") && log.lines().count() < 30, "{log}");
        assert!(
            listed().len() == 1 && service.process.resident() < 48 * MIB,
            "{}",
            service.process.resident()
        );
    });
}
