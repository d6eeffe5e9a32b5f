//! The fleet's web server, and the client that times it.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use ebb_integration_tests::debian::{GUEST_ADDRESS, Guest, Launcher};
use ebb_integration_tests::eventually;
use ebb_integration_tests::lab::program;
use ebb_integration_tests::process::output_of;
use fastrand::Rng;

const TAP: &str = "server0";
const HOST_ADDRESS: &str = "192.0.2.1/24";
const PAGE: &str = "the-server-is-well";
const REQUEST_GAP_MS: std::ops::Range<u64> = 1_000..5_000;
/// A request that waits for longer than this counts as failed.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// Boots the guest, and waits until it answers. This process must have a network namespace of its
/// own.
pub fn boot(launcher: &Launcher) -> Guest {
    for arguments in [
        format!("tuntap add {TAP} mode tap"),
        format!("address add {HOST_ADDRESS} dev {TAP}"),
        format!("link set {TAP} up"),
    ] {
        output_of(Command::new(program("ip")).args(arguments.split(' ')));
    }
    let mut guest = launcher.boot("server", Some(TAP));
    guest.start_server(PAGE);
    eventually("the server to answer", request, Result::is_ok).unwrap();
    guest
}

fn request() -> io::Result<Duration> {
    let address = SocketAddr::new(GUEST_ADDRESS.parse().unwrap(), 80);
    let started = Instant::now();
    let mut stream = TcpStream::connect_timeout(&address, REQUEST_TIMEOUT)?;
    stream.set_read_timeout(Some(REQUEST_TIMEOUT))?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply)?;
    if !reply.ends_with(&format!("\r\n\r\n{PAGE}\n")) {
        return Err(io::Error::other(format!("a wrong reply: {reply:?}")));
    }
    Ok(started.elapsed())
}

/// Makes requests until the sender of `stop` is dropped. Returns the seconds that each took, or
/// `None` if it failed.
pub fn time_requests(seed: u64, stop: &Receiver<()>) -> Vec<Option<f64>> {
    let mut random = Rng::with_seed(seed);
    let mut times = Vec::new();
    while stop.recv_timeout(Duration::from_millis(random.u64(REQUEST_GAP_MS)))
        == Err(RecvTimeoutError::Timeout)
    {
        let time = request().inspect_err(|error| eprintln!("a request failed: {error}"));
        times.push(time.ok().map(|time| time.as_secs_f64()));
    }
    times
}
