//! Snapshots that an earlier release has made, with that release's init inside them.

use std::fs;
use std::path::Path;
use std::process::Command;

use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::{self, host};
use ebb_integration_tests::process::{Ended, Running, output_of};
use ebb_integration_tests::product::{ebb, ebb_from, released_binary};
use ebb_integration_tests::{MIB, linux};

use super::bad_files::edited;
use crate::bad_input::refuses;

const OLD_EBB: &str = "/bin/ebb-041fbe2";
const OLD_INIT: &str = "the snapshot's init is from an older ebb, and cannot";
const DATA_BYTES: u64 = 24 * MIB;

fn old_ebb(arguments: &str) -> Command {
    ebb_from(Path::new(OLD_EBB), arguments)
}

fn run_to_end(command: &mut Command) -> Ended {
    Running::start(command).wait()
}

#[track_caller]
fn exec(guest: &str, script: &str) -> String {
    output_of(ebb(&format!("exec {guest} -- sh -ec")).arg(script))
}

fn format_of(folder: &str) -> String {
    output_of(&mut ebb(&format!("firecracker --describe-snapshot {folder}/state")))
}

#[test]
fn lab_an_image_guest_that_041fbe2_saved_runs_commands_is_trimmed_and_is_saved_again() {
    let prepare = |lab: &mut lab::Lab| {
        lab.root.install_kernel(lab.root.kernel());
        lab.root.add_program(OLD_EBB, &released_binary("041fbe2"));
        lab.root.add_program("/sbin/ip", &lab::program("ip"));
        lab.disk_mib = Some(4096);
    };
    lab::inside_with(prepare, || {
        host::change(
            "mkdir -p /image/bin /dev/net; cp /bin/busybox /image/bin/sh; truncate -s 1M /disk
             load tun; /sbin/ip tuntap add tap0 mode tap; ip addr add 10.9.0.1/24 dev tap0; ip link set tap0 up",
        );
        let digest = save_with_the_old_release();
        assert_eq!(format_of("/old"), "v1.0.0\n");

        // The clone's image, scratch disk, own disk and network all work.
        let check = "md5sum </data; head -c 4 /dev/vdb; echo; ping -c 1 10.9.0.1 >/dev/null";
        let started = run_to_end(&mut ebb("run --restore /old --detach --name clone --disk /copy"));
        let lacks = format!("{OLD_INIT} reseed the kernel's random numbers, or unmount the disks");
        assert!(started.status == Some(0) && started.stderr.contains(&lacks), "{started:?}");
        assert_eq!(exec("clone", check), format!("{digest}note\n"));
        assert_eq!(exec("clone", "hostname; echo $GIVEN; echo since >/since"), "clone\nat boot\n");

        // A trim drops the file from the guest's page cache, into which a clone has had to copy it.
        exec("clone", "cp /data /more; sync");
        let pid: i32 = Api::of("clone").status("/pid").try_into().unwrap();
        let anonymous_kib =
            || procfs::process::Process::new(pid).unwrap().status().unwrap().rssanon.unwrap();
        let before = anonymous_kib();
        output_of(&mut ebb("trim clone"));
        let after = anonymous_kib();
        assert!((after << 10) + DATA_BYTES * 3 / 4 < before << 10, "{before} KiB, then {after}");

        // The new snapshot has the present format, and still has the old init.
        output_of(&mut ebb("snapshot clone /new"));
        assert_eq!(format_of("/new"), "v2.0.0\n");
        // That init cannot kill its processes at once, so it is asked to shut down instead.
        exec("clone", "printf last >/dev/vdb");
        run_to_end(&mut ebb("stop clone --timeout 0"));
        assert!(!Api::of("clone").0.exists());
        assert!(fs::read("/copy").unwrap().starts_with(b"last"));

        let script = format!("{check}; md5sum </more; cat /since; exit 7");
        let job = run_to_end(ebb("run --restore /new --ephemeral -- sh -ec").arg(script));
        assert_eq!((job.status, job.stdout), (Some(7), format!("{digest}note\n{digest}since")));
        assert!(job.stderr.contains(&format!("{OLD_INIT} reseed")), "{}", job.stderr);

        // An init from a later release is refused before the guest runs.
        let state = edited(&fs::read("/new/state").unwrap(), |json| {
            assert_eq!(std::mem::replace(&mut json["init_version"], 99.into()), 1);
        });
        fs::write("/new/state", state).unwrap();
        refuses(&mut ebb("run --restore /new --ephemeral"), 1, &["version 99", "upgrade ebb"]);

        a_saved_job_ends_with_a_warning_in_place_of_its_status();
    });
}

/// Boots a guest with a device of every kind, and saves it to `/old`. Returns the digest of a file
/// that it has written.
fn save_with_the_old_release() -> String {
    let flags = "--name old --memory 256M --disk /disk --net tap0 --ip 10.9.0.2/24 --cmdline mitigations=off";
    output_of(old_ebb(&format!("run --detach --image /image {flags} --env")).arg("GIVEN=at boot"));
    let script =
        format!("{} >/data; printf note >/dev/vdb; sync; md5sum </data", linux::yes(DATA_BYTES));
    let digest = output_of(old_ebb("exec old -- sh -ec").arg(script));
    output_of(&mut old_ebb("snapshot old /old"));
    output_of(&mut old_ebb("stop old"));
    digest
}

fn a_saved_job_ends_with_a_warning_in_place_of_its_status() {
    let script = "until [ -e /go ]; do sleep 1; done; exit 3";
    output_of(old_ebb("run --restore /old --detach --name job -- sh -c").arg(script));
    output_of(&mut old_ebb("snapshot job /job"));
    run_to_end(&mut old_ebb("stop job --timeout 0"));

    let clone = Running::start(&mut ebb("run --restore /job --name rest --ephemeral"));
    clone.expect_log(&format!("{OLD_INIT} reseed"));
    // The guest may end before this command has reported its own exit.
    run_to_end(ebb("exec rest -- sh -c").arg("touch /go"));
    let ended = clone.wait();
    let warning = format!("{OLD_INIT} say how a saved command has ended");
    assert!(ended.status == Some(0) && ended.stderr.contains(&warning), "{ended:?}");
}
