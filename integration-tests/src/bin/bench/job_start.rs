//! The time from a command to its job's first output, by the counted clock.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use ebb_integration_tests::api::Api;
use ebb_integration_tests::environment::is_in_lab;
use ebb_integration_tests::lab::{Clock, Lab, Shell, host};
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::ebb;
use ebb_integration_tests::report::Goal::AtMost;
use ebb_integration_tests::report::Section;
use ebb_integration_tests::{debian, firecracker, number_after};
use serde_json::{Value, json};

use crate::Args;
use crate::host::millis;

const COLUMN: &str = "ms";
const ECHO: [&str; 3] = ["/bin/busybox", "echo", "first"];
const CLONE: &str = "ebb run --image";
const COLD: &str = "with --cold";
const EMPTY_DISK: &str = "--restore, with an empty scratch disk";
const FULL_DISK: &str = "--restore, with 1 GiB on its scratch disk";
/// How long a guest gets to report what it has freed, before it is saved.
const SETTLE_TIME: Duration = Duration::from_secs(40);
/// The pause before each start, in which the host finishes cleaning up after the last.
const PAUSE: Duration = Duration::from_secs(1);

pub fn measure(args: &Args) -> Section {
    if is_in_lab() {
        return measure_in_lab(args);
    }
    let mut lab = Lab { clock: Clock::BENCHMARK, ..Lab::default() };
    debian::provide_archive(&mut lab);
    lab.root.add_packaged("docker", "usr/sbin/runc");
    let mut arguments = format!("job --rounds {}", args.rounds);
    if let Some(binary) = &args.firecracker {
        debian::provide(&mut lab);
        lab.root.add_program("/bin/firecracker", binary);
        arguments += " --firecracker /bin/firecracker";
    }
    serde_json::from_str(&lab.run_self(&arguments)).unwrap()
}

fn run(flags: &str) -> Command {
    let mut command = ebb(&format!("run {flags} --image"));
    command.arg(debian::archive());
    command
}

fn exec(script: &str) -> String {
    output_of(ebb("exec guest -- sh -c").arg(script))
}

/// The milliseconds until `command` has printed what [`ECHO`] does.
fn time(command: &mut Command) -> f64 {
    sleep(PAUSE);
    let started = Instant::now();
    let mut job = Running::start(command);
    job.expect("first");
    let time = millis(started.elapsed());
    job.succeed();
    time
}

fn measure_in_lab(args: &Args) -> Section {
    let mut section =
        Section::new("From the command to the first output of a job from the Debian image");
    let echo = |mut command: Command| time(command.arg("--").args(ECHO));
    host::change("mkdir /project");
    // This converts the image and packs the modules.
    echo(run("--cold"));
    section.add("the first job, which makes the template", COLUMN, echo(run("")));
    let init_kib = save_guests();
    make_bundle();
    if let Some(binary) = &args.firecracker {
        save_firecracker(binary);
    }
    for _ in section.rounds(args.rounds) {
        for (row, command) in [
            (CLONE, run("")),
            ("with a volume and --network user", run("-v /project:/src --network user")),
            (COLD, run("--cold")),
            (EMPTY_DISK, ebb("run --restore /empty")),
            (FULL_DISK, ebb("run --restore /full")),
            ("ebb exec in a running guest", ebb("exec guest")),
        ] {
            section.add(row, COLUMN, echo(command));
        }
        let runc = ["run", "--no-pivot", "--bundle", "/bundle", "job"];
        section.add("runc run", COLUMN, time(Command::new("/usr/sbin/runc").args(runc)));
        if let Some(binary) = &args.firecracker {
            section.add("a Firecracker snapshot", COLUMN, time_firecracker(binary));
        }
    }
    output_of(&mut ebb("stop guest"));
    let [clone, cold, empty, full] =
        [CLONE, COLD, EMPTY_DISK, FULL_DISK].map(|row| section.median(row, COLUMN));
    section.target("ebb run --image, ms", clone, AtMost(150.0));
    section.target("that, over a cold start", clone / cold, AtMost(0.1));
    section.target(
        "--restore with 1 GiB on the disk, over an empty disk",
        full / empty,
        AtMost(1.2),
    );
    section.target("the init's program, data and page tables, KiB", init_kib, AtMost(1024.0));
    section
}

/// Saves a guest before and after it has filled its scratch disk, and leaves it running. Returns the
/// KiB that its init takes.
fn save_guests() -> f64 {
    output_of(&mut run("--detach --name guest"));
    let status = exec("cat /proc/1/status; du -Lk /proc/1/exe");
    let program: f64 = number_after(status.lines().last().unwrap(), "");
    let data: f64 =
        ["RssAnon:", "VmPTE:"].iter().map(|key| number_after::<f64>(&status, key)).sum();
    let fill =
        "/bin/busybox yes | /bin/busybox dd of=/data bs=1M count=1024 iflag=fullblock conv=fsync";
    for (script, folder) in [("true", "/empty"), (fill, "/full")] {
        exec(script);
        sleep(SETTLE_TIME);
        output_of(&mut ebb(&format!("snapshot --trim guest {folder}")));
    }
    program + data
}

/// Unpacks the image for runc, with its default settings.
fn make_bundle() {
    host::change(&format!(
        "mkdir -p /bundle/rootfs; cd /bundle; tar -xf {} -C rootfs; /usr/sbin/runc spec; sync",
        debian::archive().display()
    ));
    let mut config: Value =
        serde_json::from_slice(&fs::read("/bundle/config.json").unwrap()).unwrap();
    config["process"]["terminal"] = json!(false);
    config["process"]["args"] = json!(ECHO);
    fs::write("/bundle/config.json", config.to_string()).unwrap();
}

fn quiet(binary: &Path) -> Command {
    let mut command = Command::new(binary);
    command.args(["--level", "Error"]);
    command
}

/// Saves a guest of Firecracker with the same kernel, memory and image, which runs the job for each
/// line on its console.
fn save_firecracker(binary: &Path) {
    let (vmm, api) = firecracker::start(&mut quiet(binary), "/run/parent".as_ref());
    let mut boot_source = firecracker::linux();
    // The guests of `--image` have their CPU mitigations on.
    boot_source["boot_args"] =
        json!(boot_source["boot_args"].as_str().unwrap().replace("mitigations=off", ""));
    api.change("PUT", "/boot-source", boot_source);
    api.change(
        "PUT",
        "/machine-config",
        json!({ "vcpu_count": 1, "mem_size_mib": debian::GUEST_MIB }),
    );
    api.change(
        "PUT",
        "/pmem/image",
        json!({ "id": "image", "path_on_host": debian::image(), "read_only": true }),
    );
    firecracker::boot(&api);
    let mut shell = Shell::attach(vmm);
    shell.begin(&format!(
        "mkdir /image; until mount -t ext4 -o ro,dax /dev/pmem0 /image; do sleep 1; done
         exec </dev/console >/dev/console; echo waiting
         while read -r line; do chroot /image {}; done",
        ECHO.join(" ")
    ));
    shell.vmm.expect("waiting");
    sleep(SETTLE_TIME);
    api.change("PATCH", "/vm", json!({ "state": "Paused" }));
    api.change(
        "PUT",
        "/snapshot/create",
        json!({ "snapshot_path": "/state", "mem_file_path": "/memory" }),
    );
}

fn time_firecracker(binary: &Path) -> f64 {
    let api = Api("/run/clone".into());
    let _ = fs::remove_file(&api.0);
    sleep(PAUSE);
    let started = Instant::now();
    let mut vmm = Running::start(quiet(binary).arg("--api-sock").arg(&api.0));
    while std::os::unix::net::UnixStream::connect(&api.0).is_err() {
        sleep(Duration::from_micros(200));
    }
    let backend = json!({ "backend_type": "File", "backend_path": "/memory" });
    let request = json!({ "snapshot_path": "/state", "mem_backend": backend, "resume_vm": true });
    api.send("PUT", "/snapshot/load", &request.to_string()).unwrap();
    vmm.send("\n");
    vmm.expect("first");
    millis(started.elapsed())
}
