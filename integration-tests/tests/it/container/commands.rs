//! A job's processes, how it is stopped, and the commands for running many.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::panic::catch_unwind;
use std::process::Command;

use ebb_integration_tests::lab::{self, host};
use ebb_integration_tests::process::{Ended, Running, output_of, shell};
use ebb_integration_tests::{eventually, terminal};
use rustix::process::Signal;

use super::{SMALL_IMAGE, make_small_image};
use crate::user::{Detached, NO_MITIGATIONS, as_user, exec, inside, log_in, outcome};

#[test]
fn lab_a_job_starts_and_stops_as_a_container_does() {
    let prepare = |lab: &mut lab::Lab| {
        lab.root.install_kernel(lab.root.kernel());
        lab.disk_mib = Some(8192);
    };
    lab::inside_with(prepare, || {
        log_in();
        make_small_image();
        let cases: [fn(); _] = [
            the_main_command_is_pid_1_and_only_it_gets_the_stop_signal,
            a_guest_is_saved_for_the_cases_that_follow,
            files_are_copied_in_and_out,
            exec_detaches_leaves_input_alone_and_times_out,
            ctrl_c_ends_a_job_that_has_no_handler,
            a_clones_own_command_gets_the_grace_and_is_then_killed,
            a_command_below_init_is_an_ordinary_process,
            a_job_with_volumes_times_out_and_is_not_saved,
            a_long_log_keeps_its_streams_apart,
            logs_leave_room_for_new_guests,
        ];
        // Run every case even if one fails, so that one run shows all the failures.
        let failures = cases.into_iter().filter(|&case| catch_unwind(case).is_err());
        assert_eq!(failures.count(), 0);
    });
}

/// An `ebb run` that boots the small image, and runs `script` in it.
fn boot(flags: &str, script: &str) -> Command {
    let mut command =
        as_user(&format!("run -m 256m --cmdline {NO_MITIGATIONS} {flags} {SMALL_IMAGE} sh -c"));
    command.arg(script);
    command
}

fn ebb(arguments: &str) -> Ended {
    outcome(&mut as_user(arguments))
}

#[track_caller]
fn assert_ends(ended: &Ended, status: i32, output: &str, complaint: &str) {
    let is_right = ended.status == Some(status) && ended.stdout == output;
    assert!(is_right && ended.stderr.contains(complaint), "{ended:?}");
}

fn detached_clone(name: &'static str) -> Detached {
    output_of(&mut as_user(&format!("run --restore saved --detach --name {name}")));
    Detached(name)
}

fn the_main_command_is_pid_1_and_only_it_gets_the_stop_signal() {
    // The job logs through a child, and takes longer to end than the default grace. It ends as a
    // program that reaps no children.
    let script = "mkfifo log; cat log & exec >log
        trap 'sleep 12; echo last words; sleep 1; exit 5' USR1
        echo $$ $(id -un); while :; do sleep 1 & wait $!; done";
    output_of(&mut boot("--detach --name first", script));
    let _guest = Detached("first");
    eventually("the handler", || ebb("logs first").stdout, |log| log == "1 app\n");
    inside("first", "echo through pid 1 >/proc/1/fd/1");
    let overlay =
        "cd /data; mkdir l u w m; mount -t overlay -o lowerdir=l,upperdir=u,workdir=w overlay m";
    output_of(as_user("exec -u root first sh -ec").arg(overlay));
    let waiter = Running::start(&mut as_user("wait first"));
    assert_ends(&ebb("stop --timeout 120s first"), 0, "first has shut down\n", "");
    assert_ends(&waiter.wait(), 5, "5", "");
    assert_ends(&ebb("wait first"), 5, "5\n", "");
    assert_ends(&ebb("stop first"), 0, "first has already ended\n", "");
    assert_ends(&ebb("logs first"), 0, "1 app\nthrough pid 1\nlast words\n", "status 5");
    assert!(
        ebb("ls --all").stdout.contains("it was stopped, and its command exited with status 5")
    );
}

fn a_guest_is_saved_for_the_cases_that_follow() {
    // `sleep` is PID 1 here, and reaps nothing by itself.
    output_of(&mut boot("--detach --name parent", "exec sleep 9999"));
    let _guest = Detached("parent");
    inside(
        "parent",
        "(sleep 0.1 & echo $! >orphan); while [ -e /proc/$(cat orphan) ]; do sleep 0.1; done",
    );
    output_of(&mut as_user("snapshot parent saved"));
    let _clone = detached_clone("twin");
    assert_eq!(ebb("ls --quiet").stdout, "parent\ntwin\n");
    // Neither handles its stop signal, which still ends it.
    let stopped = ebb("stop parent absent twin");
    assert!(
        stopped.status == Some(1) && stopped.stdout.matches("has shut down").count() == 2,
        "{stopped:?}"
    );
    assert_ends(&ebb("wait parent twin"), 138, "138\n138\n", "");

    let id = ebb("image ls").stdout.lines().find(|line| line.ends_with(SMALL_IMAGE)).unwrap()[..12]
        .to_owned();
    assert_ends(&ebb(&format!("run --rm --name by-id {id} absent")), 127, "", "no command");
    assert_ends(&ebb("wait by-id"), 125, "", "no guest named by-id");
}

fn files_are_copied_in_and_out() {
    let _guest = detached_clone("files");
    host::change(
        "cd /home; mkdir -p tree/sub; seq 99999 >tree/sub/file; ln -s sub/file tree/link; echo kept >victim; chown -R 1000 tree victim",
    );
    assert_ends(&ebb("cp tree files:/data"), 0, "", "");
    assert_eq!(inside("files", "md5sum </data/tree/link"), shell("md5sum </home/tree/link"));
    let plant = "cd /data/tree; ln -s /home/victim trap; chmod 4755 sub/file; mknod device c 1 3";
    output_of(as_user("exec -u root files sh -ec").arg(plant));
    assert_ends(&ebb("cp files:/data/tree out"), 0, "", "are not copied, and there were 1");
    let copied = fs::metadata("/home/out/link").unwrap();
    assert_eq!((copied.uid(), copied.mode() & 0o7777, copied.len()), (1000, 0o755, 588_888));

    // A link from an earlier copy is never written through.
    output_of(
        as_user("exec -u root files sh -ec")
            .arg("cd /data/tree; rm trap device; echo hostile >trap"),
    );
    for destination in ["out/trap", "out/trap/", "out/trap/below"] {
        let copy = ebb(&format!("cp files:/data/tree/trap {destination}"));
        assert_ends(&copy, 1, "", "is a symbolic link");
    }
    assert_ends(&ebb("cp files:/data/tree/. out"), 0, "", "");
    assert_eq!(shell("cat /home/out/trap /home/victim"), "hostile\nkept\n");

    assert_ends(&ebb("cp files:/absent ."), 1, "", "\"/absent\": No such file");
    assert_ends(&ebb("cp absent files:/"), 1, "", "\"absent\": No such file");
    assert_ends(&ebb("cp tree files:/proc/x"), 1, "", "cannot write");
}

fn exec_detaches_leaves_input_alone_and_times_out() {
    let _guest = detached_clone("box");
    assert_ends(&outcome(as_user("exec -d box sh -c").arg("sleep 1; echo later >note")), 0, "", "");
    eventually(
        "the note",
        || outcome(&mut exec("box", "cat note")).stdout,
        |note| note == "later\n",
    );
    assert_ends(&ebb("exec -d box absent"), 127, "", "no command");

    let (mut reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"for the next command").unwrap();
    assert_eq!(output_of(as_user("exec -n box cat").stdin(reader.try_clone().unwrap())), "");
    drop(writer);
    assert_eq!(std::io::read_to_string(&mut reader).unwrap(), "for the next command");
    assert_ends(&ebb("exec -nt box cat"), 0, "", "");
    assert!(ebb("exec -t box tty").stdout.starts_with("/dev/pts/"));

    let deaf = "trap 'echo term' TERM; echo $$ >deaf; while :; do sleep 1; done";
    assert_ends(
        &outcome(as_user("exec --timeout 3s box sh -c").arg(deaf)),
        124,
        "term\n",
        "--timeout",
    );
    inside("box", "test ! -e /proc/$(cat deaf)");
    assert_ends(&ebb("exec --timeout 1h box false"), 1, "", "");

    fs::write("/home/env", "\u{feff}# comment\r\nA=\"x\" y\r\nB=file\r\n").unwrap();
    let show = "exec --env-file env -e B=flag box sh -c";
    assert_ends(&outcome(as_user(show).arg("echo $A $B $FROM_IMAGE")), 0, "\"x\" y flag a b\n", "");
}

fn ctrl_c_ends_a_job_that_has_no_handler() {
    let (mut keyboard, terminal) = terminal::open();
    let stream = || terminal.try_clone().unwrap();
    let mut command = boot("-it", r#"exec awk 'BEGIN { print "ready"; getline }'"#);
    let mut child = command.stdin(stream()).stdout(stream()).stderr(stream()).spawn().unwrap();
    let mut shown = [0; 5];
    keyboard.read_exact(&mut shown).unwrap();
    assert_eq!(&shown, b"ready");
    keyboard.write_all(b"\x03").unwrap();
    let status = eventually("the job to end", || child.try_wait().unwrap(), Option::is_some);
    assert_eq!(status.unwrap().code(), Some(130));

    let mut job =
        Running::start(&mut boot("", "sh -c 'echo ready; exec sleep 9999'; echo went on"));
    job.expect("ready");
    job.signal(Signal::INT);
    assert_eq!(job.wait().status, Some(130));
}

fn a_clones_own_command_gets_the_grace_and_is_then_killed() {
    for (handler, timeout, status) in [("sleep 2; exit 5", "60s", 5), ("", "2s", 137)] {
        let script = format!("trap '{handler}' USR1; echo ready; while :; do sleep 1; done");
        output_of(as_user("run --restore saved --detach --name clone sh -c").arg(script));
        let _guest = Detached("clone");
        eventually("the handler", || ebb("logs clone").stdout, |log| log == "ready\n");
        output_of(&mut as_user("snapshot clone again"));
        output_of(&mut as_user("run --restore again --detach --name second"));
        let _second = Detached("second");
        let stopped = ebb(&format!("stop -t {timeout} clone second"));
        assert_eq!(stopped.stdout.matches("has shut down").count(), 2, "{stopped:?}");
        assert_ends(&ebb("wait clone second"), status, &format!("{status}\n{status}\n"), "");
    }
}

fn a_command_below_init_is_an_ordinary_process() {
    // The volume on the scratch disk starts with the image's files, even below one of the host's.
    let flags = "--init -v ./tree:/usr -v /usr/share";
    let ended = outcome(&mut boot(flags, "ls /usr/share; kill $$; sleep 5; echo went on"));
    assert_ends(&ended, 143, "numbers\n", "");
}

fn a_job_with_volumes_times_out_and_is_not_saved() {
    let script = "trap 'echo stopped >/out/note; exit' USR1; echo ready; while :; do sleep 1; done";
    let mut job = Running::start(&mut boot("--name late --timeout 20s -v ./new/out:/out", script));
    job.expect("ready");
    assert_ends(&ebb("snapshot late refused"), 1, "", "it has volumes");
    assert_ends(&job.wait(), 124, "ready", "its --timeout had passed");
    assert_eq!(fs::read_to_string("/home/new/out/note").unwrap(), "stopped\n");
    assert_ends(&ebb("wait late"), 124, "124\n", "");
}

fn a_long_log_keeps_its_streams_apart() {
    let script = "seq 99999; echo complaint >&2; sleep 1; echo last";
    output_of(as_user("run --restore saved --detach --name chatty sh -c").arg(script));
    assert_ends(&ebb("wait chatty"), 0, "0\n", "");
    assert_ends(&ebb("logs chatty"), 0, &shell("seq 99999; echo last"), "complaint\n");
    assert_ends(&ebb("logs --tail 1 chatty"), 0, "last\n", "exited with status 0");
}

fn logs_leave_room_for_new_guests() {
    host::change("mkdir /cramped; mount -t tmpfs -o size=2m,uid=1000,mode=700 tmpfs /cramped");
    let ebb = |arguments| outcome(as_user(arguments).env("EBB_RUNTIME_DIR", "/cramped"));
    let run = ebb("run --restore saved --detach --name full head -c 3000000 /dev/zero");
    assert_ends(&run, 0, "full\n", "");
    assert_ends(&ebb("wait full"), 0, "0\n", "");
    assert!(ebb("logs full").stderr.contains("bytes are missing here"));
    let folder = rustix::fs::statvfs("/cramped").unwrap();
    assert!(folder.f_bavail >= folder.f_blocks / 10, "{} blocks are free", folder.f_bavail);
    assert_ends(&ebb("run --restore saved true"), 0, "", "");
    assert!(ebb("logs full").stderr.contains("has left no log"));
}
