//! However a guest of `--image` ends, its disks must be intact and its user must be told the cause.
//!
//! The first case boots a guest and saves it. Most of the others run in a clone of that guest,
//! because a restore is far quicker than a boot in the lab host.

use std::collections::BTreeSet;
use std::fs;
use std::panic::catch_unwind;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::faults::under_strace;
use ebb_integration_tests::lab::{self, host};
use ebb_integration_tests::process::{Ended, Running, output_of, shell};
use ebb_integration_tests::product::ebb;
use ebb_integration_tests::{eventually, linux};
use rustix::process::{Pid, Signal, kill_process};

use super::kernel::package;
use super::{NO_MITIGATIONS, outcome};
use crate::snapshot::stalled_save;
use crate::storage::assert_is_unmounted_with;
use crate::user::Detached;

/// A script that mounts the guest's second disk and links `/m` to it. It makes the disk hard to
/// unmount: the disk has a mount on top of it, an open file, and a space in its mount point.
const MOUNT: &str = "mkdir '/my disk'; mount /dev/vdb '/my disk'; ln -s '/my disk' /m
    mkdir -p /m/proc; mount -t proc proc /m/proc; sleep 9999 >/m/open 2>&1 &";
const IGNORE_SIGTERM: &str = "trap '' TERM; while :; do sleep 1; done";
const KERNEL: &str = "/linux.deb";
const PANIC: &str = "echo c >/proc/sysrq-trigger";
const PANIC_LINE: &str = "Kernel panic - not syncing: sysrq triggered crash";

#[test]
fn lab_every_ending_leaves_the_disks_whole_and_reports_its_cause() {
    let prepare = |lab: &mut lab::Lab| {
        // This host has no kernel in /boot, like many that are not Debian's.
        lab.root.add(KERNEL, fs::read(package(lab.root.kernel(), "gzip", &[]).path()).unwrap());
        lab.root.add_program("/bin/mkfs.ext4", &lab::program("mke2fs"));
        lab.root.add_programs(&["strace"]);
        lab.disk_mib = Some(4096);
    };
    lab::inside_with(prepare, || {
        host::change(
            "mkdir -p /image/bin /small; cp /bin/busybox /image/bin/sh
             mount -t tmpfs -o size=48M tmpfs /small
             /bin/mkfs.ext4 -qF -b 4096 -O has_journal,extent /first 64M",
        );
        let cases: [fn(); _] = [
            a_guest_boots_quietly_is_saved_and_is_ended_by_sigterm,
            a_commands_exit_unmounts_the_disk,
            a_stop_that_runs_out_of_time_unmounts_the_disk,
            sigterm_ends_a_detached_command_that_ignores_it,
            a_clone_may_keep_its_scratch_disk,
            a_job_whose_scratch_disk_has_no_room_fails,
            a_job_whose_disk_fills_as_it_ends_fails,
            a_job_fails_if_the_host_has_dropped_its_writes,
            a_detached_guest_waits_for_room_and_loses_nothing,
            a_clone_has_the_status_of_the_job_that_was_saved,
            a_panic_is_reported_with_the_kernels_message,
            an_oom_kill_is_reported,
            clones_are_reseeded_without_vmgenid,
            a_command_waits_for_a_save,
        ];
        // Run every case even if one fails, so that one run shows all the failures.
        let failures = cases.into_iter().filter(|&case| catch_unwind(case).is_err());
        assert_eq!(failures.count(), 0);
    });
}

/// Runs a script in a guest, and returns its standard output. The script must succeed.
#[track_caller]
fn inside(guest: &str, script: &str) -> String {
    output_of(ebb(&format!("exec {guest} -- sh -ec")).arg(script))
}

/// Runs a script as the job of a clone, whose disk is the new file `disk`.
fn job(disk: &str, script: &str) -> Ended {
    outcome(ebb(&format!("run --restore /saved --disk {disk} -- sh -c")).arg(script))
}

/// Starts a detached clone, whose disk is the new file `/NAME`. It runs `script` as its command, if
/// there is one.
fn detached(name: &'static str, script: Option<&str>) -> Detached {
    let mut command = ebb(&format!("run --restore /saved --detach --name {name} --disk /{name}"));
    output_of(command.args(script.iter().flat_map(|script| ["--", "sh", "-c", script])));
    Detached(name)
}

/// Sends `SIGTERM` to a guest's VMM, and waits for the VMM to exit.
fn terminate(guest: &str) {
    let pid = Api::of(guest).status("/pid").try_into().unwrap();
    // `timeout` and a closing terminal send two signals, and the second must not cut the shutdown
    // short.
    for _ in 0..2 {
        kill_process(Pid::from_raw(pid).unwrap(), Signal::TERM).unwrap();
        sleep(Duration::from_millis(10));
    }
    eventually("the guest to end", || Api::of(guest).0.exists(), |exists| !exists);
}

/// Returns a script that writes a note to the disk without syncing it. [`assert_is_whole`] looks
/// for that note.
fn write_note(name: &str) -> String {
    format!("printf 'written by %s' {name} >/m/note")
}

/// Asserts that the disk `/NAME` was unmounted cleanly, and has the note from [`write_note`].
#[track_caller]
fn assert_is_whole(name: &str) {
    assert_is_unmounted_with(&Path::new("/").join(name), &format!("written by {name}"));
}

#[track_caller]
fn assert_fails(ended: &Ended, status: i32, words: &[&str]) {
    let has_words = words.iter().all(|words| ended.stderr.contains(words));
    assert!(ended.status == Some(status) && has_words, "{ended:?}");
}

fn a_guest_boots_quietly_is_saved_and_is_ended_by_sigterm() {
    // Keep Linux's VMGenID driver from starting, so that only ebb's init can reseed a clone. The
    // misspelling "plaform" is Linux's own.
    let without_vmgenid = "initcall_blacklist=vmgenid_plaform_driver_init,vmgenid_driver_init";
    let mut run = ebb("run --detach --image /image --name first --memory 256M --disk /first");
    run.args(["--cmdline", &format!("{without_vmgenid} {NO_MITIGATIONS}")]);
    output_of(run.env("EBB_KERNEL", KERNEL));
    let _guest = Detached("first");
    let log = output_of(&mut ebb("logs first"));
    inside("first", MOUNT);
    output_of(&mut ebb("snapshot first /saved"));
    inside("first", &write_note("first"));
    terminate("first");
    assert_is_whole("first");
    assert_eq!(log, "");
}

fn a_commands_exit_unmounts_the_disk() {
    let ended = job("/exit", &format!("{}; exit 3", write_note("exit")));
    assert_eq!((ended.status, &*ended.stderr), (Some(3), ""));
    assert_is_whole("exit");
}

fn a_stop_that_runs_out_of_time_unmounts_the_disk() {
    for (name, timeout, outcome) in
        [("late", "1s", "has shut down"), ("forced", "0", "was stopped by force")]
    {
        let _guest = detached(name, None);
        inside(name, &format!("{}; ({IGNORE_SIGTERM}) >/dev/null 2>&1 &", write_note(name)));
        let reply = output_of(&mut ebb(&format!("stop {name} --timeout {timeout}")));
        assert_eq!(reply, format!("{name} {outcome}\n"));
        assert_is_whole(name);
    }
}

fn sigterm_ends_a_detached_command_that_ignores_it() {
    let _guest = detached("deaf", Some(IGNORE_SIGTERM));
    inside("deaf", &write_note("deaf"));
    terminate("deaf");
    assert_is_whole("deaf");
}

fn a_clone_may_keep_its_scratch_disk() {
    let ended = job("/scratch --disk /beside", &format!("{}; seq 3 >/kept", write_note("beside")));
    assert_eq!(ended.status, Some(0), "{ended:?}");
    assert_is_whole("beside");
    // Offset 1082 is `s_state` in the ext4 superblock, and 1 means that it was unmounted cleanly.
    assert_eq!(shell("od -An -tu2 -j1082 -N2 /scratch").trim(), "1", "its state is not clean");
    let read = "mkdir /s; mount -o ro /dev/vdb /s; cat /s/upper/kept";
    assert_eq!(
        output_of(
            ebb(&format!("run --kernel {KERNEL} --image /image --disk /scratch,ro -- sh -ec"))
                .arg(read)
        ),
        "1\n2\n3\n"
    );
}

fn a_job_whose_scratch_disk_has_no_room_fails() {
    shell("cp /first /other");
    let script = format!(
        "{MOUNT}\n{}; {} >/large; sync; echo 3 >/proc/sys/vm/drop_caches; md5sum /large",
        write_note("other"),
        linux::yes(80_000_000)
    );
    let mut command = ebb(&format!("run --kernel {KERNEL} --image /image --disk /other -- sh -c"));
    // Copy the cached kernel to the small cache, so that ebb need not unpack the package again.
    shell("mkdir /small/cache; cp /cache/*.kernel /small/cache");
    let ended = outcome(command.arg(script).env("EBB_CACHE_DIR", "/small/cache"));
    shell("rm -r /small/cache");
    assert_fails(&ended, 125, &["ebb: the job was ended", "\"/small/cache\"", "No space left"]);
    assert!(ended.stdout.is_empty() && !ended.stderr.contains("/proc"), "{ended:?}");
    assert_is_whole("other");
}

fn a_job_whose_disk_fills_as_it_ends_fails() {
    shell("fallocate -l 40000000 /small/filler");
    let ended = job("/small/disk", &format!("{} >/m/large", linux::yes(12_000_000)));
    shell("rm /small/*");
    assert_fails(&ended, 125, &["\"/small/disk\"", "No space left"]);
}

fn a_job_fails_if_the_host_has_dropped_its_writes() {
    let mut job = ebb("run --restore /saved --disk /dropped -- sh -c");
    job.arg("seq 9999 >/file; sync; echo 3 >/proc/sys/vm/drop_caches; cat /file; true");
    // strace injects the error by replacing the system call with another, which the VMM's seccomp
    // filter must allow.
    let fault = "trace=sync_file_range --inject=sync_file_range:error=ENOSPC:syscall=getpid";
    assert_fails(&outcome(&mut under_strace(&job, fault)), 125, &["the host has lost writes"]);
}

fn a_detached_guest_waits_for_room_and_loses_nothing() {
    const SUMS: &str = "echo 3 >/proc/sys/vm/drop_caches; cd /m; md5sum -c sums";
    shell("fallocate -l 36000000 /small/filler");
    output_of(&mut ebb("run --restore /saved --detach --name patient --disk /small/disk"));
    let _guest = Detached("patient");
    let is_full = || {
        let metrics = Api::of("patient").fetch("/metrics").unwrap();
        let is_listed = output_of(&mut ebb("ls")).contains("patient  disk-full");
        (is_listed, metrics.contains("\nebb_guest_disk_full{vm=\"patient\"} 1\n"))
    };
    let script = "cd /m; head -c 65536 /dev/urandom >/seed
        for n in $(seq 12); do
            for i in $(seq 32); do echo $n $i; cat /seed; done >/tmp/part
            cp /tmp/part $n; md5sum </tmp/part | sed s/-/$n/ >>sums; sync $n
        done";
    let mut writer = Running::start(ebb("exec patient -- sh -ec").arg(script));
    for free_space in ["truncate -s 30000000", "rm"] {
        eventually("the disk to be full", is_full, |&now| now == (true, true));
        sleep(Duration::from_secs(1));
        assert!(!writer.has_ended());
        let written = || Api::of("patient").status("/disk_written_bytes");
        let before = written();
        shell(&format!("{free_space} /small/filler"));
        eventually("the guest to go on", written, |&now| now > before);
    }
    writer.succeed();
    assert_eq!(is_full(), (false, false));
    assert_eq!(inside("patient", SUMS).matches(": OK").count(), 12);
    assert_eq!(output_of(&mut ebb("stop patient")), "patient has shut down\n");
    shell("rm /small/disk");
}

fn a_clone_has_the_status_of_the_job_that_was_saved() {
    let script = format!(
        "while [ $(hostname) = parent ]; do sleep 0.1; done; {}; exit 7",
        write_note("child")
    );
    let _parent = detached("parent", Some(&script));
    output_of(&mut ebb("snapshot parent /job"));
    let ended = outcome(&mut ebb("run --restore /job --disk /child"));
    assert_eq!(ended.status, Some(7), "{ended:?}");
    assert_is_whole("child");
    let ended = outcome(ebb("run --restore /job --ephemeral -- sh -c").arg("sleep 999"));
    assert_fails(&ended, 125, &["saved with exited with status 7"]);
}

fn a_panic_is_reported_with_the_kernels_message() {
    let ended = job("/panics", PANIC);
    assert_fails(&ended, 125, &[&format!("ebb: the guest crashed with a panic: {PANIC_LINE}")]);

    // A guest that only prints a panic message to its console has not panicked.
    output_of(&mut ebb("run --restore /saved --detach --name liar --ephemeral"));
    let _liar = Detached("liar");
    inside("liar", &format!("echo '{PANIC_LINE}' >/dev/console"));
    let stop = outcome(&mut ebb("stop liar --timeout 0"));
    assert_eq!((stop.status, &*stop.stdout), (Some(0), "liar was stopped by force\n"));

    // A panic during a shutdown is reported both by `ebb stop` and by `ebb exec`.
    let _guest = detached("dying", None);
    let script = format!("trap '{PANIC}' TERM; echo ready; sleep 999 & wait");
    let mut command = Running::start(ebb("exec dying -- sh -c").arg(script));
    command.expect("ready");
    let stop = outcome(&mut ebb("stop dying"));
    assert_fails(&stop, 3, &[PANIC_LINE]);
    assert_eq!(stop.stdout, "");
    assert_fails(&command.wait(), 125, &[PANIC_LINE]);
}

fn an_oom_kill_is_reported() {
    let ended = job("/greedy", "exec dd if=/dev/zero of=/dev/null bs=200M count=1");
    assert_fails(&ended, 137, &["ran out of memory", "Killed process", "--memory"]);
}

fn clones_are_reseeded_without_vmgenid() {
    // Without a reseed, all clones would produce one sequence of numbers, each from a slightly
    // different point. So the test looks for any overlap between long outputs.
    let script = "dd if=/dev/urandom bs=16 count=500 | xxd -p -c 16; dmesg | grep 'crng reseeded'";
    let outputs: Vec<_> = (0..3).map(|n| job(&format!("/random{n}"), script).stdout).collect();
    assert!(outputs.iter().all(|output| output.lines().count() == 500), "{outputs:?}");
    let numbers: BTreeSet<_> = outputs.iter().flat_map(|output| output.lines()).collect();
    assert_eq!(numbers.len(), 1500);
}

fn a_command_waits_for_a_save() {
    let _guest = detached("saving", None);
    let save = stalled_save(&Api::of("saving"));
    let mut command = Running::start(ebb("exec saving -- sh -c").arg("echo done"));
    sleep(Duration::from_secs(2));
    assert!(!command.has_ended());
    drop(save);
    assert_eq!(command.succeed(), "done");
}
