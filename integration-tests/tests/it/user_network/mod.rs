//! An ordinary user's Linux guests on the user-mode network. The tests of `ebb-network` cover the
//! filter and the ends of connections, on frames.

pub mod servers;

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream, UdpSocket};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use ebb_integration_tests::lab::{self, host};
use ebb_integration_tests::process::{Running, is_guest_ram, output_of};
use ebb_integration_tests::service::Cgroup;
use ebb_integration_tests::{MIB, TIMEOUT, debian, eventually, number_after};
use procfs::process::Process;

use self::servers::{ECHO_PORT, OWN, PRIVATE, PUBLIC};
use crate::user::{Detached, NO_MITIGATIONS, USERS_CGROUP, as_user, inside, log_in, outcome};

const HOST: &str = "host.ebb.internal";

#[test]
fn lab_an_ordinary_user_gives_guests_the_user_mode_network() {
    let prepare = |lab: &mut lab::Lab| {
        debian::provide_archive(lab);
        lab.root.add_program("/sbin/ip", &lab::program("ip"));
        lab.root.add_modules(&["veth"]);
    };
    lab::inside_with(prepare, || {
        log_in();
        servers::start();
        let guest = start("box", "--network user -p 8080:80 -p 5353:53/udp");
        the_guest_reaches_public_addresses_and_the_resolver_only();
        published_ports_lead_to_the_guest();
        a_guest_with_connections_is_saved();
        a_guest_that_connects_without_end_meets_the_limit();
        drop(guest);
        a_clone_reaches_only_what_its_own_flags_allow();
        a_job_that_exits_at_once_loses_none_of_its_data();
        an_idle_guest_with_a_volume_and_connections_wakes_no_device();
    });
}

fn start(name: &'static str, flags: &str) -> Detached {
    let run = format!("run --detach --name {name} {flags} --cmdline {NO_MITIGATIONS} --image");
    output_of(as_user(&run).arg(debian::archive()).stdin(Stdio::null()));
    Detached(name)
}

/// Returns a command that runs a Python program. `how` is an `ebb exec` or an `ebb run`.
fn python(how: &str, program: &str) -> Command {
    let mut command = as_user(&format!("{how} -- python3 -uSc"));
    command.arg(format!("from _socket import *\n{program}"));
    command
}

/// Tries the echo server at each of `hosts`, and returns what became of each attempt.
fn attempts(guest: &str, hosts: &[&str]) -> Vec<String> {
    let program = format!(
        "for host in {hosts:?}:
    try:
        peer = socket(); peer.connect((host.encode(), {ECHO_PORT})); peer.send(b'echo')
        print(peer.recv(4).decode())
    except ConnectionRefusedError: print('refused')
    except gaierror: print('no name')"
    );
    let output = output_of(python(&format!("exec {guest}"), &program).stdin(Stdio::null()));
    output.lines().map(String::from).collect()
}

fn vmm(guest: &str) -> Process {
    let processes = Cgroup::of(USERS_CGROUP.as_ref(), guest).read("cgroup.procs");
    Process::new(number_after(&processes, "")).unwrap()
}

fn the_guest_reaches_public_addresses_and_the_resolver_only() {
    assert_eq!(inside("box", "cat /etc/resolv.conf"), "nameserver 10.0.2.3\nsearch test\n");
    assert_eq!(attempts("box", &[PUBLIC, "public"]), ["echo"; 2]);
    // Each of these has a server that the host itself reaches.
    for address in [OWN, PRIVATE, "127.0.0.1"] {
        TcpStream::connect((address, ECHO_PORT)).unwrap();
    }
    assert_eq!(attempts("box", &[OWN, PRIVATE, "private", HOST]), ["refused"; 4]);

    host::change("ip addr add 44.0.0.2/24 dev near");
    assert_eq!(attempts("box", &["44.0.0.2"]), ["refused"], "the host has gained that address");

    let taken = outcome(as_user("run --detach -p 8080:80 --image").arg(debian::archive()));
    assert!(taken.stderr.contains("cannot publish TCP port 127.0.0.1:8080"), "{taken:?}");
}

/// Starts a server that echoes one datagram on port 53, and then one connection on port 80.
fn serve_in(guest: &str) -> Running {
    let program = "udp = socket(AF_INET, SOCK_DGRAM); udp.bind(('', 53))
tcp = socket(); tcp.setsockopt(SOL_SOCKET, SO_REUSEADDR, 1); tcp.bind(('', 80)); tcp.listen()
print('listening')
udp.sendto(*udp.recvfrom(65536))
client = socket(fileno=tcp._accept()[0])
while data := client.recv(1 << 20): client.sendall(data)";
    let mut server = Running::start(&mut python(&format!("exec {guest}"), program));
    server.expect("listening");
    server
}

fn use_published_ports(server: Running, length: usize) {
    let mut data = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut data);
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    udp.set_read_timeout(Some(TIMEOUT)).unwrap();
    udp.send_to(&data[..30_000], "127.0.0.1:5353").unwrap();
    let mut echoed = vec![0; 30_000];
    udp.recv(&mut echoed).unwrap();
    assert!(echoed == data[..30_000]);

    let tcp = TcpStream::connect("127.0.0.1:8080").unwrap();
    echoed.clear();
    thread::scope(|scope| {
        scope.spawn(|| (&tcp).write_all(&data).and_then(|()| tcp.shutdown(Shutdown::Write)));
        (&tcp).read_to_end(&mut echoed).unwrap();
    });
    assert!(echoed == data, "{} bytes came back", echoed.len());
    server.succeed();
}

fn published_ports_lead_to_the_guest() {
    assert!(TcpStream::connect((OWN, 8080)).is_err(), "the port is not only on loopback");
    use_published_ports(serve_in("box"), 8 << 20);
}

fn a_guest_with_connections_is_saved() {
    let listener = servers::listen_on_other_machine(9000);
    // The program outlives its command, so that a clone has it too. It only waits for data.
    let program = format!(
        "import posix
peer = socket(); peer.connect((b'{PUBLIC}', 9000))
if posix.fork(): posix._exit(0)
posix.setsid(); posix.closerange(0, 3)
try: result = peer.recv(16)
except ConnectionResetError: result = b'reset'
open('/result', 'wb', 0).write(result)"
    );
    output_of(python("exec box", &program).stdin(Stdio::null()));
    let (mut peer, _) = listener.accept().unwrap();
    output_of(&mut as_user("snapshot box /home/saved"));
    peer.write_all(b"still open").unwrap();
    assert_eq!(result_in("box"), "still open");
}

fn result_in(guest: &str) -> String {
    inside(guest, "for _ in $(seq 300); do [ -s /result ] && break; sleep 0.1; done; cat /result")
}

fn a_guest_that_connects_without_end_meets_the_limit() {
    let own_memory = || {
        let mappings = vmm("box").smaps().unwrap().into_iter().filter(|map| !is_guest_ram(map));
        mappings.map(|map| map.extension.map["Anonymous"]).sum::<u64>()
    };
    let before = own_memory();
    // Nothing accepts or reads these connections, so the data stays in the buffers on its way.
    let listener = servers::listen_on_other_machine(9001);
    rustix::net::sockopt::set_socket_recv_buffer_size(&listener, 4096).unwrap();
    let program = format!(
        "import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
peers, refused = [], 0
while refused < 200 and len(peers) < 2000:
    peer = socket()
    if peer.connect_ex((b'{PUBLIC}', 9001)): refused += 1
    else: peers.append(peer); peer.send(bytes(65536), MSG_DONTWAIT)
print('opened', len(peers))
input()
for peer in peers: peer.setsockopt(SOL_SOCKET, SO_LINGER, b'\\1' + bytes(7))"
    );
    let mut flood = Running::start(&mut python("exec box", &program));
    assert_eq!(flood.expect("opened"), "opened 1024");
    let grown = own_memory().saturating_sub(before);
    println!("the VMM has grown by {} KiB", grown >> 10);
    assert!(grown < 70 * MIB);
    flood.send("\n");
    flood.succeed();
    let descriptors = || vmm("box").fd_count().unwrap();
    eventually("the sockets to be closed", descriptors, |&count| count < 100);
    eventually("their memory to be given back", own_memory, |&now| now < before + 2 * MIB);
    assert_eq!(attempts("box", &[PUBLIC]), ["echo"]);
}

fn start_clone(flags: &str) -> Detached {
    let run = format!("run --detach --name clone --restore /home/saved {flags}");
    output_of(as_user(&run).stdin(Stdio::null()));
    Detached("clone")
}

fn a_clone_reaches_only_what_its_own_flags_allow() {
    let clone = start_clone("");
    assert_eq!(result_in("clone"), "reset");
    assert_eq!(attempts("clone", &[PUBLIC, HOST, "public"]), ["refused", "refused", "no name"]);
    assert!(TcpStream::connect("127.0.0.1:8080").is_err());
    drop(clone);

    let _clone = start_clone(&format!("--allow {PRIVATE} --allow dns -p 8080:80 -p 5353:53/udp"));
    assert_eq!(attempts("clone", &["private", PUBLIC, HOST]), ["echo", "refused", "refused"]);
    use_published_ports(serve_in("clone"), 1 << 16);
}

fn a_job_that_exits_at_once_loses_none_of_its_data() {
    let listener = servers::listen(9002);
    let reader = thread::spawn(move || {
        let (mut job, _) = listener.accept().unwrap();
        let mut total = 0;
        // This is slower than the job, so the job leaves data in every buffer.
        while let count @ 1.. = job.read(&mut [0; 1 << 16]).unwrap() {
            total += count;
            thread::sleep(Duration::from_millis(20));
        }
        total
    });
    let program =
        format!("peer = socket(); peer.connect((b'{HOST}', 9002)); peer.sendall(bytes(12 << 20))");
    let mut job = python("run --restore /home/saved --allow 127.0.0.1:9002", &program);
    output_of(job.stdin(Stdio::null()));
    assert_eq!(reader.join().unwrap(), 12 << 20);
}

fn an_idle_guest_with_a_volume_and_connections_wakes_no_device() {
    fs::create_dir("/home/shared").unwrap();
    fs::write("/home/shared/file", "data").unwrap();
    let _guest = start("idle", "-v /home/shared:/shared --allow 127.0.0.1");
    let program = format!(
        "file = open('/shared/file', 'rb'); data = file.read()
peers = [socket() for _ in range(40)]
for peer in peers: peer.connect((b'{HOST}', {ECHO_PORT})); peer.send(data); peer.recv(4)
print('open'); input()
for peer in peers: peer.send(data); assert peer.recv(4) == b'data'"
    );
    let mut holder = Running::start(&mut python("exec idle", &program));
    holder.expect("open");

    // A vCPU still wakes for the guest's own timers.
    let wake_ups = || {
        let threads = vmm("idle").tasks().unwrap().map(|task| task.unwrap().status().unwrap());
        let others = threads.filter(|thread| !thread.name.starts_with("vcpu"));
        let switches = |thread: procfs::process::Status| {
            (thread.name, thread.voluntary_ctxt_switches, thread.nonvoluntary_ctxt_switches)
        };
        others.map(switches).collect::<Vec<_>>()
    };
    assert!(wake_ups().iter().any(|(name, ..)| name == "net user"), "{:?}", wake_ups());
    let over_five_seconds = || {
        let before = wake_ups();
        thread::sleep(Duration::from_secs(5));
        wake_ups().into_iter().filter(|thread| !before.contains(thread)).collect::<Vec<_>>()
    };
    eventually("the VMM to stay asleep", over_five_seconds, Vec::is_empty);
    holder.send("\n");
    holder.succeed();
}
