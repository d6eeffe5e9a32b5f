//! The host's side of the `vsock` program in a Linux guest.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;

use crate::TIMEOUT;
use crate::lab::{Lab, Shell};
use crate::linux;

/// The guest's ports.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "the program describes them")]
pub enum Port {
    Echo = 1,
    Discard,
    Send,
    Closed,
}

/// Like [`linux::provide`], with the driver and with `program` in the guest.
pub fn provide(lab: &mut Lab, program: &Path) {
    linux::provide(lab);
    let mut root = linux::root();
    root.add_modules(&["vmw_vsock_virtio_transport"]);
    root.add_program("/bin/vsock", program);
    lab.root.add(linux::INITRAMFS, root.archive());
}

/// Loads the driver, and starts the server.
pub fn serve(guest: &mut Shell) {
    guest.run(
        "load vmw_vsock_virtio_transport; vsock serve >/tmp/vsock.log 2>&1 &
         until grep -q listening /tmp/vsock.log; do sleep 0.1; done",
    );
}

/// Connects to a port of the guest. Returns `None` if it refuses.
pub fn connect(socket: &Path, port: Port) -> Option<UnixStream> {
    let mut stream = UnixStream::connect(socket).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(format!("CONNECT {}\n", port as u32).as_bytes()).unwrap();
    let mut reply = Vec::new();
    while !reply.ends_with(b"\n") {
        if (&stream).take(1).read_to_end(&mut reply).unwrap() == 0 {
            return None;
        }
    }
    assert!(reply.starts_with(b"OK "), "{reply:?}");
    Some(stream)
}

/// Sends `blocks` blocks of 64 KiB, no two alike, and checks that the same blocks come back.
pub fn check_echo(mut stream: &UnixStream, seed: u64, blocks: u64) {
    const BLOCK_BYTES: usize = 64 << 10;
    let mut noise = vec![0; 2 * BLOCK_BYTES];
    fastrand::Rng::with_seed(seed).fill(&mut noise);
    let block =
        |number: u64| &noise[usize::try_from(number * 7).unwrap() % BLOCK_BYTES..][..BLOCK_BYTES];
    thread::scope(|scope| {
        scope
            .spawn(move || (0..blocks).for_each(|number| stream.write_all(block(number)).unwrap()));
        let mut received = vec![0; BLOCK_BYTES];
        for number in 0..blocks {
            stream.read_exact(&mut received).unwrap();
            assert!(received == block(number), "block {number} has changed");
        }
    });
}
