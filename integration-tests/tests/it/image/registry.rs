//! Images of several layers that umoci and skopeo have made: in archives, and in a registry on
//! loopback.

use std::fs;
use std::process::{Command, Stdio};

use ebb_integration_tests::eventually;
use ebb_integration_tests::lab::{self, Kernel, Lab, host};
use ebb_integration_tests::process::{Running, output_of, shell};
use ebb_integration_tests::product::ebb;

use super::{add, cache_files, outcome, unpack};
use crate::user::{as_user, log_in};

/// Makes `layout`, `oci.tar` and `docker.tar` in a new folder.
fn make_images() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    shell(&format!(
        r#"cd '{}'; mkdir -p one/bin one/etc one/old two/srv three/old
        cp '{}' one/bin; ln -s busybox one/bin/sh; touch one/deleted one/old/file three/old/.wh..wh..opq three/old/new three/.wh.deleted
        echo 'app:x:1500:1600::/home/app:/bin/sh' >one/etc/passwd; echo 'extra:x:1700:other,app' >one/etc/group
        echo data >two/srv/file; ln two/srv/file two/srv/link; chmod 4750 two/srv/file
        umoci init --layout layout; umoci new --image layout:job
        for layer in one:0 two:1500 three:0; do
            tar -C ${{layer%:*}} --owner=${{layer#*:}} --group=70000 -cf layer.tar $(ls -A ${{layer%:*}})
            umoci raw add-layer --image layout:job layer.tar
        done
        umoci config --image layout:job --config.user app --config.workingdir /srv --config.env 'A=from the image' \
            --config.entrypoint sh --config.entrypoint -c --config.cmd 'echo the default; exit 5'
        skopeo --insecure-policy copy -q oci:layout:job oci-archive:oci.tar
        skopeo --insecure-policy copy -q oci:layout:job docker-archive:docker.tar:job:1"#,
        folder.path().display(),
        lab::packaged("busybox", "busybox").display()
    ));
    folder
}

#[test]
fn a_layout_and_both_kinds_of_archive_give_the_same_files() {
    let folder = make_images();
    shell(&format!("cd '{}'; gzip -1k docker.tar", folder.path().display()));
    for source in ["layout", "oci.tar", "docker.tar", "docker.tar.gz"] {
        let found = unpack(&add(&folder.path().join(source)));
        let listing = shell(&format!(
            "cd '{}/root'; find . ! -type d | sort | xargs",
            found.path().display()
        ));
        assert_eq!(
            listing,
            "./bin/busybox ./bin/sh ./etc/group ./etc/passwd ./old/new ./srv/file ./srv/link\n"
        );
    }
}

/// Gives a lab host skopeo, and a registry that `/registry.yml` has listen on 127.0.0.1:5000.
pub fn provide_registry(lab: &mut Lab) {
    lab.root.add_programs(&["skopeo"]);
    lab.root.add_packaged("registry", "usr/bin/docker-registry");
    lab.root
        .add("/etc/containers/policy.json", r#"{"default": [{"type": "insecureAcceptAnything"}]}"#);
    lab.root.add("/registry.yml", "version: 0.1\nlog: {level: error, accesslog: {disabled: true}}\nstorage: {filesystem: {rootdirectory: /tmp/registry}}\nhttp: {addr: '127.0.0.1:5000'}\n");
}

fn provide(lab: &mut Lab) {
    lab.root.add("/guest/oci.tar", fs::read(make_images().path().join("oci.tar")).unwrap());
    lab.root.install_kernel(lab.root.kernel());
    lab.root.install_kernel(Kernel::Generic);
    provide_registry(lab);
    lab.disk_mib = Some(2048);
}

#[test]
fn lab_an_image_runs_with_its_own_settings_from_an_archive_and_from_a_registry() {
    lab::inside_with(provide, || {
        log_in();
        let script = "id -u; id -G; echo $PWD $HOME $A; stat -c '%a %u %g %h' link; ls / /old | xargs; echo more >>file; cat link; uname -r";
        let old_kernel = shell("ls /boot/vmlinuz-6.1.*");
        let ended = outcome(
            as_user(&format!("run --kernel {old_kernel} --image /guest/oci.tar --")).arg(script),
        );
        let expected = "1500\n1600 1700\n/srv /home/app from the image\n4750 1500 70000 2\n/: bin dev etc lib old proc srv sys tmp /old: new\ndata\nmore\n6.1.";
        assert!(ended.status == Some(0) && ended.stdout.starts_with(expected), "{ended:?}");

        let registry = Running::start(
            Command::new("/usr/bin/docker-registry").args(["serve", "/registry.yml"]),
        );
        eventually("the registry", || shell("netstat -ltn"), |sockets| sockets.contains(":5000"));
        shell(
            "mkdir -p /var/tmp; skopeo copy -q --dest-tls-verify=false oci-archive:/guest/oci.tar docker://127.0.0.1:5000/job:1",
        );
        let pull = |arguments: &str| {
            let mut command = as_user(arguments);
            outcome(command.env("HOME", "/home").env("XDG_RUNTIME_DIR", "/home"))
        };
        let ended = pull("run --image 127.0.0.1:5000/job:1");
        assert_eq!((ended.status, &*ended.stdout), (Some(5), "the default\n"), "{ended:?}");
        let again = pull("image add --pull always 127.0.0.1:5000/job:1");
        let absent = pull("image add 127.0.0.1:5000/job:2");
        assert_eq!((again.status, &*again.stderr), (Some(0), ""));
        assert!(
            absent.status == Some(1) && absent.stderr.contains("manifest unknown"),
            "{absent:?}"
        );
        drop(registry);
        let offline = pull("run --image 127.0.0.1:5000/job:1");
        assert_eq!((offline.status, &*offline.stderr), (Some(5), ""), "{offline:?}");
        let entries = ["erofs", "json", "stamp", "template"];
        assert!(cache_files().iter().all(|kind| entries.contains(&&**kind)));

        a_disk_is_flushed_though_stdout_is_closed();
        each_failure_of_ebb_names_its_cause();
    });
}

/// Without its ACL, the file's mask would become the rights of its group.
#[test]
fn lab_a_guest_enforces_an_archives_acls_and_sees_its_times() {
    let provide = |lab: &mut Lab| {
        let folder = tempfile::tempdir().unwrap();
        shell(&format!(
            r#"cd '{}'; mkdir -p root/bin; cp '{}' root/bin; ln -s busybox root/bin/sh
            echo secret >root/file; chmod 600 root/file; setfacl -m u:4242:r root/file
            touch -d '1960-01-01 00:00:00.25 UTC' root/file
            tar -C root --acls --owner=:0 --group=:4243 -cf acl.tar ."#,
            folder.path().display(),
            lab::packaged("busybox", "busybox").display()
        ));
        lab.root.add("/guest/acl.tar", fs::read(folder.path().join("acl.tar")).unwrap());
        lab.root.install_kernel(lab.root.kernel());
        lab.disk_mib = Some(2048);
    };
    lab::inside_with(provide, || {
        log_in();
        let read_as = |user: &str| {
            let mut command =
                as_user(&format!("run --image /guest/acl.tar --user {user} -- sh -c"));
            outcome(command.arg("stat -c %y /file; cat /file"))
        };
        let of_the_group = read_as("5:4243");
        assert!(of_the_group.stderr.contains("Permission denied"), "{of_the_group:?}");
        let named = read_as("4242:5");
        assert_eq!(named.stdout, "1960-01-01 00:00:00.250000000 +0000\nsecret\n", "{named:?}");
    });
}

fn a_disk_is_flushed_though_stdout_is_closed() {
    shell("truncate -s 1M /home/disk; chown 1000 /home/disk");
    let mut command = as_user("run --image /guest/oci.tar --user root --disk /home/disk --");
    let mut job = command
        .arg("exec 3>/dev/vdb; echo written >&3; yes")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    drop(job.stdout.take());
    assert_eq!(job.wait().unwrap().code(), Some(141));
    assert!(fs::read("/home/disk").unwrap().starts_with(b"written\n"));
}

fn each_failure_of_ebb_names_its_cause() {
    let run = |flags: &str| {
        let mut command = as_user(&format!("run --image /guest/oci.tar {flags} --"));
        command.arg("echo c >/proc/sysrq-trigger");
        command
    };
    let assert_fails = |command: &mut Command, cause: &str| {
        let ended = outcome(command);
        assert!(ended.status == Some(125) && ended.stderr.contains(cause), "{ended:?}");
    };
    assert_fails(&mut run("--user root"), "sysrq triggered crash; its console ends with");

    host::change("mkdir /small; mount -t tmpfs -o size=1500k,uid=1000 tmpfs /small");
    assert_fails(
        run("").env("EBB_CACHE_DIR", "/small"),
        "No space left on device (os error 28); free some space",
    );
    assert_eq!(shell("ls /small"), "");
    host::change("chmod 600 /boot/vmlinuz-*");
    assert_fails(&mut run(""), "chmod a+r /boot/vmlinuz-");
    assert_eq!(output_of(&mut ebb("ls --json")).trim(), "[]");
}
