//! An ordinary user runs jobs from a Debian image, on the lab host's own kernel.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::mpsc;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::{self, host};
use ebb_integration_tests::process::{Running, output_of, shell};
use ebb_integration_tests::product;
use ebb_integration_tests::service::Cgroup;
use ebb_integration_tests::{MIB, TIMEOUT, debian, eventually, number_after, terminal};
use rustix::process::{Pid, Signal, kill_process};
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};
use serde_json::json;

use crate::user::{Detached, NO_MITIGATIONS, USERS_CGROUP, as_user, exec, inside, log_in, outcome};

#[test]
fn lab_an_ordinary_user_runs_jobs_from_a_debian_image_with_the_packaged_binary() {
    let prepare = |lab: &mut lab::Lab| {
        debian::provide_archive(lab);
        lab.root.add_program("/sbin/ip", &lab::program("ip"));
        lab.root.add_program("/bin/ebb", &product::static_binary());
    };
    lab::inside_with(prepare, || {
        log_in();
        one_command_runs_a_job();
        host::change(
            "mkdir -p /dev/net; load tun; /sbin/ip tuntap add tap0 mode tap user 1000; chmod 666 /dev/net/tun; ip addr add 10.9.0.1/24 dev tap0; ip link set tap0 up",
        );
        let flags = "--name box --env A=default --net tap0 --ip 10.9.0.2/24 --gateway 10.9.0.1 --dns 10.9.0.1";
        let started = outcome(
            as_user(&format!("run --detach {flags} --cmdline {NO_MITIGATIONS} --image"))
                .arg(debian::archive()),
        );
        let _guest = Detached("box");
        assert_eq!((started.status, &*started.stdout, &*started.stderr), (Some(0), "box\n", ""));
        the_guest_is_set_up();
        commands_get_their_arguments_environment_and_user_and_give_their_status();
        data_passes_both_ways();
        signals_reach_the_command();
        a_shell_works_in_a_terminal();
        a_trim_needs_no_balloon();
        a_trim_uses_the_balloon_if_the_init_cannot_drop_the_cache();
        a_command_a_packet_or_a_hang_up_cancels_an_order();
        clones_take_commands();
    });
}

fn one_command_runs_a_job() {
    let source = || shell(&format!("stat -c '%s %y %z' {}", debian::archive().display()));
    let before = source();
    let mut make = as_user("run --rm --image");
    make.arg(debian::archive()).args([
        "--",
        "make",
        "-sf",
        "/dev/null",
        "--eval",
        "test:; /job; echo complaint >&2; exit 7",
        "test",
    ]);
    let ended = outcome(&mut make);
    assert!(
        ended.status == Some(2)
            && ended.stdout.starts_with("passed ")
            && ended.stdout.lines().count() == 1,
        "{ended:?}"
    );
    assert!(ended.stderr.starts_with("ebb: converting the image\ncomplaint\nmake: "), "{ended:?}");
    assert_eq!(source(), before);
    assert_eq!(fs::read_dir(product::runtime_dir()).unwrap().count(), 0);
}

/// The cgroup of the guest `box`.
fn cgroup() -> Cgroup {
    Cgroup::of(USERS_CGROUP.as_ref(), "box")
}

fn the_guest_is_set_up() {
    assert_eq!(cgroup().read("cgroup.procs").lines().count(), 1);
    let found = inside(
        "box",
        "hostname; test ! -e /work/job; cat /etc/resolv.conf; ping -c 1 10.9.0.1; ip route; cat /proc/1/status",
    );
    assert!(
        found.starts_with("box\nnameserver 10.9.0.1\n") && found.contains("default via 10.9.0.1"),
        "{found}"
    );
    assert!(number_after::<u64>(&found, "VmRSS:") < 512, "{found}");
    // The init must reap an orphaned process, or this loop would never end.
    inside(
        "box",
        "(sleep 0.1 & echo $! >/orphan); while [ -e /proc/$(cat /orphan) ]; do sleep 0.1; done",
    );
}

fn commands_get_their_arguments_environment_and_user_and_give_their_status() {
    let odd = std::ffi::OsStr::from_bytes(b"a b\n$HOME '\" * \xff");
    let mut show =
        as_user("exec box --user 1234:56 --workdir /new/folder --env PASSED --env B=x=y -- sh -c");
    show.arg(r#"printf '[%s]' "$0" "$@" "$A" "$B" "$PASSED" $PWD $(id -u):$(id -g) >/dev/stdout"#)
        .arg(odd)
        .args(["", "--help"]);
    let output = show.env("PASSED", odd).stdin(Stdio::null()).output().unwrap();
    let expected = [
        b"[",
        odd.as_bytes(),
        b"][][--help][default][x=y][",
        odd.as_bytes(),
        b"][/new/folder][1234:56]",
    ]
    .concat();
    assert_eq!(output.stdout, expected, "{output:?}");

    inside("box", "echo true >/text; chmod +x /text");
    for (arguments, status, cause) in [
        ("-- absent", 127, "no command \"absent\""),
        ("-- /text", 126, "neither an x86-64 program nor a script"),
        ("-- /usr", 126, "Permission denied"),
        ("--user absent -- make", 125, "no user \"absent\""),
        ("--workdir /text -- make", 125, "working directory"),
    ] {
        let ended = outcome(&mut as_user(&format!("exec box {arguments}")));
        assert!(ended.status == Some(status) && ended.stderr.contains(cause), "{ended:?}");
    }
    // A background process that keeps the output open must not delay the exit of `ebb exec`.
    let ended = outcome(&mut exec("box", "sleep 1000 & echo out; echo err >&2; kill -9 $$"));
    assert_eq!((ended.status, &*ended.stdout, &*ended.stderr), (Some(137), "out\n", "err\n"));
}

fn data_passes_both_ways() {
    let mut data = vec![0; 100 << 20];
    fastrand::Rng::with_seed(17).fill(&mut data);
    fs::write("/tmp/data", &data).unwrap();
    let output = exec("box", "cat >/data && cat /data")
        .stdin(File::open("/tmp/data").unwrap())
        .output()
        .unwrap();
    assert!(
        output.status.success() && output.stdout == data,
        "{} bytes, {:?}",
        output.stdout.len(),
        output.status
    );
}

fn signals_reach_the_command() {
    let mut command = Running::start(&mut exec(
        "box",
        "trap 'echo caught; exit 9' TERM; echo ready; sleep 1000 & wait",
    ));
    command.expect("ready");
    // The signal must not have to wait behind input that the command does not read.
    let mut input = command.input();
    std::thread::spawn(move || input.write_all(&vec![0; 4 << 20]));
    command.signal(Signal::TERM);
    command.expect("caught");
    assert_eq!(command.wait().status, Some(9));

    let mut command =
        Running::start(&mut exec("box", "echo $$ >/left; echo ready; exec sleep 1000"));
    command.expect("ready");
    command.signal(Signal::KILL);
    inside("box", "while [ -e /proc/$(cat /left) ]; do sleep 0.1; done");
}

fn a_shell_works_in_a_terminal() {
    let (keyboard, terminal) = terminal::open();
    let resize = |ws_row, ws_col| {
        tcsetwinsize(&keyboard, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap()
    };
    let modes =
        || tcgetattr(&terminal).map(|modes| (modes.local_modes, modes.output_modes)).unwrap();
    let original = modes();
    let stream = || terminal.try_clone().unwrap();
    let mut command = as_user("exec box -- sh");
    resize(24, 80);
    let mut child = command.stdin(stream()).stdout(stream()).stderr(stream()).spawn().unwrap();

    let (sender, bytes) = mpsc::channel();
    let mut screen = keyboard.try_clone().unwrap();
    std::thread::spawn(move || {
        let mut byte = [0];
        while screen.read_exact(&mut byte).is_ok() && sender.send(byte[0]).is_ok() {}
    });
    let type_and_await = |keys: &str, awaited: &str| {
        (&keyboard).write_all(keys.as_bytes()).unwrap();
        let mut shown = Vec::new();
        while !shown.ends_with(awaited.as_bytes()) {
            shown.push(
                bytes
                    .recv_timeout(TIMEOUT)
                    .unwrap_or_else(|_| panic!("no {awaited:?} in {}", shown.escape_ascii())),
            );
        }
    };
    type_and_await("", "# ");
    type_and_await("stty size\r", "24 80\r\n");
    resize(50, 132);
    // The kernel would send `SIGWINCH` itself if this were the controlling terminal of `ebb exec`.
    kill_process(Pid::from_child(&child), Signal::WINCH).unwrap();
    type_and_await("while [ \"$(stty size)\" = '24 80' ]; do :; done; stty size\r", "50 132\r\n");
    type_and_await("sh -c 'echo $((6 * 7)); exec sleep 1000'\r", "42\r\n");
    type_and_await("\x03", "# ");
    type_and_await("exit $?\r", "");
    assert_eq!((child.wait().unwrap().code(), modes()), (Some(130), original));
}

fn a_trim_needs_no_balloon() {
    let watch =
        "echo ready; while [ ! -e /trimmed ]; do sleep 1; grep MemAvailable /proc/meminfo; done";
    let mut watcher = Running::start(&mut exec("box", watch));
    watcher.expect("ready");
    let before = cgroup().stat("anon");
    output_of(&mut as_user("trim box"));
    let after = cgroup().stat("anon");
    // The trim has dropped the cache of the 100 MiB file `/data`, and the file must still be
    // intact.
    assert!(after + 90 * MIB < before, "{before} {after}");
    assert_eq!(inside("box", "touch /trimmed; md5sum </data"), shell("md5sum </tmp/data"));
    let samples = watcher.succeed();
    let least = samples
        .lines()
        .filter(|line| line.contains(':'))
        .map(|line| number_after::<u64>(line, ":"))
        .min();
    // An inflated balloon would have lowered the guest's `MemAvailable` during the trim.
    assert!(least > Some(700 << 10), "{samples}");
}

fn a_trim_uses_the_balloon_if_the_init_cannot_drop_the_cache() {
    const CONTROL: &str = "/proc/sys/vm/drop_caches";
    inside("box", &format!("busybox mount --bind /dev/full {CONTROL}"));
    let before = cgroup().stat("anon");
    let ended = outcome(&mut as_user("trim box"));
    let after = cgroup().stat("anon");
    let warning = "the balloon is used, because cannot drop the page cache";
    assert!(ended.status == Some(0) && ended.stderr.contains(warning), "{ended:?}");
    assert!(after + 50 * MIB < before, "{before} {after}");
    inside("box", &format!("busybox umount {CONTROL}"));
}

fn a_command_a_packet_or_a_hang_up_cancels_an_order() {
    let api = Api::of("box");
    let balloon = || api.status("/balloon/actual_bytes");
    let start_trim = || {
        let order = json!({ "action": "trim", "bytes": u64::MAX, "idle_ms": 0 }).to_string();
        let mut stream = UnixStream::connect(&api.0).unwrap();
        let head = format!("POST /ebb/v1/reclaim HTTP/1.0\r\ncontent-length: {}", order.len());
        write!(stream, "{head}\r\n\r\n{order}").unwrap();
        eventually("the balloon to inflate", balloon, |&actual| actual > 0);
        stream
    };
    let causes: [fn() -> String; 2] = [|| inside("box", "true"), || shell("ping -c 1 10.9.0.2")];
    for cause in causes {
        let stream = start_trim();
        cause();
        let reply = std::io::read_to_string(stream).unwrap();
        assert!(reply.contains(r#""reason":"busy""#), "{reply}");
        eventually("the release", balloon, |&actual| actual == 0);
    }
    drop(start_trim());
    let has_ended = |&actual: &u64| {
        assert!(actual < 512 * MIB, "the trim has gone on");
        actual == 0
    };
    eventually("the release", balloon, has_ended);
}

fn clones_take_commands() {
    inside("box", "rm /data; echo saved >/note; sync");
    output_of(&mut as_user("snapshot box saved"));
    let mut server = Running::start(&mut exec(
        "box",
        "trap 'sleep 1; exit 4' TERM; echo ready; sleep 1000 & wait",
    ));
    server.expect("ready");
    assert!(output_of(&mut as_user("stop box")).contains("has shut down"));
    assert_eq!(server.wait().status, Some(4));
    assert!(!cgroup().0.exists());
    // The snapshot contains the root image, so clones must work after the image cache is pruned.
    assert!(output_of(&mut as_user("image prune")).contains("removed"));

    let ended = outcome(as_user("run --restore saved --name c -- sh -c").arg(
        "cat /note; hostname; cat /etc/hostname; tail -n 1 /etc/hosts; echo changed >/note; exit 3",
    ));
    assert_eq!(
        (ended.status, &*ended.stdout, &*ended.stderr),
        (Some(3), "saved\nc\nc\n10.9.0.2 c\n", "")
    );
    output_of(&mut as_user("run --restore saved --detach --name clone --ip 10.9.0.3/24"));
    let _clone = Detached("clone");
    assert_eq!(
        inside("clone", "cat /note; echo $A; python3 -c 'print(6 * 7)'"),
        "saved\ndefault\n42\n"
    );
    assert!(inside("clone", "ip addr").contains("10.9.0.3/24"));
    // A clone can be saved over its own folder.
    output_of(&mut as_user("snapshot clone saved"));

    inside("clone", "echo last >/dev/console");
    eventually(
        "the console",
        || outcome(&mut as_user("logs clone")).stdout,
        |log| log.ends_with("last\r\n"),
    );
}
