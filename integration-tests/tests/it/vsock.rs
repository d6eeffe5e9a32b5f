//! `--vsock` with Linux's own driver. The cases that need a custom driver are in the fuzz crate.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::thread;

use ebb_integration_tests::lab::{self, Lab};
use ebb_integration_tests::vsock::{self, Port, check_echo, connect};
use ebb_integration_tests::{TIMEOUT, eventually, linux};

/// Checks on all streams at once that data is echoed, including data that is sent just before a
/// half-close.
fn check_echoes_concurrently(streams: Vec<UnixStream>) {
    thread::scope(|scope| {
        for (seed, mut stream) in (0..).zip(streams) {
            scope.spawn(move || {
                check_echo(&stream, seed, 2);
                stream.write_all(b"last").unwrap();
                stream.shutdown(Shutdown::Write).unwrap();
                let mut rest = Vec::new();
                stream.read_to_end(&mut rest).unwrap();
                assert_eq!(rest, b"last");
            });
        }
    });
}

#[test]
fn lab_vsock_carries_data_both_ways_on_many_connections_beside_one_that_is_stalled() {
    let prepare = |lab: &mut Lab| vsock::provide(lab, Path::new(env!("CARGO_BIN_EXE_vsock")));
    lab::inside_with(prepare, || {
        let socket = Path::new("/tmp/v.sock");
        let mut guest = linux::boot("--vsock /tmp/v.sock", "");
        vsock::serve(&mut guest);
        let descriptors = guest.vmm.descriptors();
        assert!(connect(socket, Port::Closed).is_none());
        assert_ne!(
            guest.try_run("vsock call 9 1", TIMEOUT).status,
            Some(0),
            "nothing listens there"
        );

        let never_read = connect(socket, Port::Send).unwrap();
        check_echo(&connect(socket, Port::Echo).unwrap(), 1, 1024);
        check_echoes_concurrently((0..100).map(|_| connect(socket, Port::Echo).unwrap()).collect());

        let listener = UnixListener::bind("/tmp/v.sock_9").unwrap();
        guest.begin("vsock call 9 100");
        check_echoes_concurrently(listener.incoming().take(100).map(Result::unwrap).collect());
        assert_eq!(guest.finish(TIMEOUT).status, Some(0));

        drop(never_read);
        eventually(
            "every connection to close",
            || guest.vmm.descriptors(),
            |&now| now == descriptors,
        );
    });
}
