//! TCP between a Linux guest and its host, through the user-mode network and through a tap.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use ebb_integration_tests::environment::is_in_lab;
use ebb_integration_tests::lab::{self, Clock, Lab, host};
use ebb_integration_tests::process::output_of;
use ebb_integration_tests::product::ebb;
use ebb_integration_tests::report::Goal::AtLeast;
use ebb_integration_tests::report::Section;
use ebb_integration_tests::{debian, number_after};

use crate::Args;

const USER: &str = "user-mode network";
const TAP: &str = "tap";
/// Each row, and the label of its figure in the output of [`CLIENT`].
const ROWS: [(&str, &str); 6] = [
    ("guest to host, MiB/s", "upload"),
    ("host to guest, MiB/s", "download"),
    ("guest to host, beside 32 idle connections, MiB/s", "crowded-up"),
    ("host to guest, beside 32 idle connections, MiB/s", "crowded-down"),
    ("a round trip of one byte, µs", "round-trip"),
    ("connecting, a round trip and closing, µs", "connection"),
];

/// The guest's side. The first byte of a connection tells [`serve`] what to do.
const CLIENT: &str = r"
import socket, sys, time
buffer = bytearray(1 << 20)
def connect(request):
    peer = socket.socket()
    peer.connect((sys.argv[1], 9000))
    peer.sendall(request)
    return peer
def upload(mib):
    with connect(b'u') as peer:
        for _ in range(mib): peer.sendall(buffer)
        peer.shutdown(socket.SHUT_WR)
        assert int(peer.recv(32)) == mib << 20
def download(mib):
    with connect(b'd') as peer:
        left = mib << 20
        while left > 0:
            count = peer.recv_into(buffer)
            assert count
            left -= count
def echo(count):
    with connect(b'e') as peer:
        for _ in range(count):
            peer.send(b'x')
            assert peer.recv(1)
def connections(count):
    for _ in range(count): echo(1)
def seconds_each(work, count):
    started = time.monotonic()
    work(count)
    return (time.monotonic() - started) / count
print('upload', 1 / seconds_each(upload, 256))
print('download', 1 / seconds_each(download, 256))
print('round-trip', 1e6 * seconds_each(echo, 1000))
print('connection', 1e6 * seconds_each(connections, 200))
idle = [connect(b'e') for _ in range(32)]
print('crowded-up', 1 / seconds_each(upload, 64))
print('crowded-down', 1 / seconds_each(download, 64))
";

fn serve(mut guest: TcpStream) -> io::Result<()> {
    let mut request = [0];
    guest.read_exact(&mut request)?;
    match &request {
        b"u" => {
            let mut buffer = vec![0; 1 << 20];
            let mut total = 0;
            while let count @ 1.. = guest.read(&mut buffer)? {
                total += count;
            }
            guest.write_all(total.to_string().as_bytes())
        }
        b"d" => {
            let buffer = vec![1; 1 << 20];
            loop {
                guest.write_all(&buffer)?;
            }
        }
        _ => loop {
            guest.read_exact(&mut request)?;
            guest.write_all(&request)?;
        },
    }
}

pub fn beside_tap(args: &Args) -> Section {
    if !is_in_lab() {
        let mut lab = Lab { clock: Clock::BENCHMARK, ..Lab::default() };
        debian::provide_archive(&mut lab);
        lab.root.add_program("/sbin/ip", &lab::program("ip"));
        let output = lab.run_self(&format!("user-network --rounds {}", args.rounds));
        return serde_json::from_str(&output).unwrap();
    }
    host::change(
        "mkdir -p /dev/net; load tun; /sbin/ip tuntap add tap0 mode tap
         ip addr add 10.9.0.1/24 dev tap0; ip link set tap0 up",
    );
    let listener = TcpListener::bind("0.0.0.0:9000").unwrap();
    thread::spawn(move || {
        for guest in listener.incoming() {
            // The guest ends a download and an echo by closing, which is an error here.
            thread::spawn(|| serve(guest?));
        }
    });
    let links = [
        (USER, "user", "--allow 127.0.0.1:9000", "10.0.2.2"),
        (TAP, "tap", "--net tap0 --ip 10.9.0.2/24", "10.9.0.1"),
    ];
    for (_, name, flags, _) in links {
        let mut run = ebb(&format!("run --detach --name {name} {flags} --image"));
        output_of(run.arg(debian::archive()));
    }

    let mut section = Section::new("TCP between a guest and its host, by the counted clock");
    for _ in section.rounds(args.rounds) {
        for (column, name, _, server) in links {
            let output =
                output_of(ebb(&format!("exec {name} -- python3 -c")).args([CLIENT, server]));
            for (row, label) in ROWS {
                section.add(row, column, number_after(&output, label));
            }
        }
    }
    for (_, name, ..) in links {
        output_of(&mut ebb(&format!("stop {name}")));
    }
    for (row, _) in &ROWS[..2] {
        let ratio = section.median(row, USER) / section.median(row, TAP);
        let direction = row.trim_end_matches(", MiB/s");
        section.target(&format!("{direction}, over a tap"), ratio, AtLeast(0.5));
    }
    section
}
