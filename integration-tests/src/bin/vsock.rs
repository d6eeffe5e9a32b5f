//! A program for a test's guest, which is run as `vsock serve` or `vsock call PORT COUNT`.
//!
//! The server echoes on port 1, discards on port 2, and sends without end on port 3. `call` makes
//! `COUNT` connections to the host at once, and echoes on each until the host has finished.

use std::fs::File;
use std::io::{Error, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::thread;

use rustix::net::{self, AddressFamily, Shutdown, SocketType};

type Call = unsafe extern "C" fn(i32, *const libc::sockaddr, libc::socklen_t) -> i32;

/// Opens a socket, and binds or connects it to an address. `call` is `libc::bind` or
/// `libc::connect`.
fn open(call: Call, cid: u32, port: u32) -> OwnedFd {
    let socket = net::socket(AddressFamily::VSOCK, SocketType::STREAM, None).unwrap();
    let address = libc::sockaddr_vm {
        svm_family: AddressFamily::VSOCK.as_raw(),
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: cid,
        svm_zero: [0; 4],
    };
    let length = size_of_val(&address).try_into().unwrap();
    // SAFETY: `bind` and `connect` only read `length` bytes at the pointer, which is the size of
    // `address`.
    let status = unsafe { call(socket.as_raw_fd(), (&raw const address).cast(), length) };
    assert_eq!(status, 0, "{}", Error::last_os_error());
    socket
}

fn echo(mut stream: File) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(count @ 1..) = stream.read(&mut buffer) {
        stream.write_all(&buffer[..count]).unwrap();
    }
    let _ = net::shutdown(&stream, Shutdown::Write);
}

fn discard(mut stream: File) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(1..) = stream.read(&mut buffer) {}
}

fn send(mut stream: File) {
    let buffer = vec![1; 64 << 10];
    while stream.write_all(&buffer).is_ok() {}
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    thread::scope(|scope| match &arguments[..] {
        [_serve] => {
            for (port, handle) in (1..).zip([echo, discard, send]) {
                let listener = open(libc::bind, libc::VMADDR_CID_ANY, port);
                net::listen(&listener, 1000).unwrap();
                scope.spawn(move || {
                    while let Ok(stream) = net::accept(&listener) {
                        scope.spawn(move || handle(stream.into()));
                    }
                });
            }
            println!("listening");
        }
        [_call, port, count] => {
            let connect = |_| open(libc::connect, libc::VMADDR_CID_HOST, port.parse().unwrap());
            for stream in (0..count.parse().unwrap()).map(connect).collect::<Vec<_>>() {
                scope.spawn(move || echo(stream.into()));
            }
        }
        _ => panic!("usage: vsock serve, or vsock call PORT COUNT"),
    });
}
