//! The built-in guest under real QEMU.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use ebb_integration_tests::lab;
use ebb_integration_tests::lab::host::{self, Lru};
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::{ebb, guest_image, run, runtime_dir};
use ebb_integration_tests::service::{Cgroup, Service};
use ebb_integration_tests::{MIB, eventually, number_after, peers};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::listed;
use crate::bad_input::refuses;

/// A workload that frees 128 MiB, which the host still holds unless the guest reports it.
const WASTEFUL: &str = "burst,size=128M,hold=0,idle=1h";

fn command(socket: &Path, image: &Path, memory_mib: u64, workload: &str) -> Command {
    let mut qemu = peers::qemu(image, memory_mib, workload);
    qemu.arg("-qmp").arg(format!("unix:{},server=on,wait=off", socket.display()));
    qemu
}

fn wasteful(socket: &Path, deflates_on_oom: bool) -> Running {
    let image = guest_image();
    let mut qemu = command(socket, image.path(), 256, WASTEFUL);
    let settings = format!("device.balloon.deflate-on-oom={deflates_on_oom}");
    let mut qemu = Running::start(qemu.args([
        "-set",
        &settings,
        "-set",
        "device.balloon.free-page-reporting=off",
    ]));
    qemu.expect("freed");
    qemu
}

/// Runs a command as an operator's tool would, on the socket that the service uses too.
fn qmp(socket: &Path, command: &str, arguments: Value) -> Value {
    let mut stream = UnixStream::connect(socket).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    write!(
        stream,
        "{}{}",
        json!({ "execute": "qmp_capabilities" }),
        json!({ "execute": command, "arguments": arguments })
    )
    .unwrap();
    let messages = BufReader::new(stream)
        .lines()
        .map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let reply = messages
        .filter(|message| message.get("return").or(message.get("error")).is_some())
        .nth(1)
        .unwrap();
    reply.get("return").unwrap_or_else(|| panic!("{reply}")).clone()
}

/// The guest's size, and the period of its statistics.
fn balloon(socket: &Path) -> (u64, u64) {
    let period = json!({ "path": "balloon", "property": "guest-stats-polling-interval" });
    (
        qmp(socket, "query-balloon", json!({}))["actual"].as_u64().unwrap(),
        qmp(socket, "qom-get", period).as_u64().unwrap(),
    )
}

fn with_qemu(body: impl FnOnce()) {
    if lab::has_kvm() { body() } else { lab::inside_with(peers::provide_qemu, body) }
}

fn manage(folder: &Path, flags: &str) -> Service {
    Service::start(&format!("--manage qemu={}/*.qmp {flags}", folder.display()))
}

#[test]
fn qemu_guests_come_and_go_under_safe_names_and_the_commands_cover_them() {
    with_qemu(|| {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("web.qmp");
        let rules = folder.path().join("rules.toml");
        fs::write(&rules, "\u{feff}[[guest]]\r\nname = 'db*'\r\nexclude = true\r\n[[guest]]\r\nname = 'web'\r\nweight = 3\r\n").unwrap();
        let web = wasteful(&socket, true);
        let _odd = wasteful(&folder.path().join("a\x1b[2J\"b.qmp"), false);
        let _others =
            ["db.qmp", "unnamed.sock"].map(|name| wasteful(&folder.path().join(name), true));
        let service = manage(folder.path(), &format!("--config-file {}", rules.display()));
        let names = || {
            listed()
                .iter()
                .map(|guest| format!("{} {}", guest["name"].as_str().unwrap(), guest["weight"]))
                .collect::<Vec<_>>()
        };
        eventually("the guests", names, |names| *names == ["a__2J_b 1", "web 3"]);
        assert_eq!(service.sum("ebb_guest_info", r#"vm="web",vmm="qemu""#), 1.0);
        assert!(!service.scrape().contains("ebb_reported_bytes"), "an unknown value is left out");
        assert!(
            output_of(&mut ebb("top")).contains("web")
                && output_of(&mut ebb("why web")).contains("It needs nothing back")
        );
        let report = output_of(&mut ebb("doctor"));
        assert!(
            report.lines().any(|line| line.contains("a__2J_b") && line.contains("deflate on OOM"))
                && report.contains("deflate-on-oom=on"),
            "{report}"
        );
        refuses(&mut ebb("trim a__2J_b"), 1, &["safely", "ebb doctor"]);
        for command in ["stop web", "balloon web 1M", "snapshot web saved"] {
            refuses(&mut ebb(command), 1, &["runs under QEMU"]);
        }

        let before = web.resident();
        output_of(&mut ebb("trim web"));
        assert!(web.resident() + 100 * MIB < before && balloon(&socket).0 == 256 * MIB);
        assert!(output_of(&mut ebb("wake web")).contains("host memory went from"));
        qmp(&socket, "stop", json!({}));
        refuses(&mut ebb("park web"), 1, &["paused"]);

        // A second QEMU takes over the socket while the first is still running.
        let web = wasteful(&socket, true);
        eventually("the new guest of that name", listed, |guests| {
            guests.iter().any(|guest| guest["name"] == "web" && guest["pid"] == web.pid())
        });
        let mut own = run("--name web --workload burst,size=2M,hold=1h");
        own.expect("filled");
        eventually("the managed guest to be renamed", names, |names| {
            *names == ["a__2J_b 1", "web 1", "web@2 3"]
        });
        service.process.signal(Signal::TERM);
        assert_eq!((service.process.wait().status, balloon(&socket)), (Some(143), (256 * MIB, 0)));
    });
}

#[test]
fn the_advice_for_a_proxmox_guest_changes_the_balloon_that_it_has() {
    with_qemu(|| {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("100.qmp");
        // Proxmox VE gives each guest this balloon, and puts the guest's `args:` after it.
        let report_with = |args: &[&str]| {
            let mut qemu = Command::new("qemu-system-x86_64");
            qemu.args(["-S", "-nodefaults", "-display", "none", "-qmp"])
                .arg(format!("unix:{},server=on,wait=off", socket.display()))
                .args(["-device", "virtio-balloon-pci,id=balloon0,free-page-reporting=on"]);
            let _qemu = Running::start(qemu.args(args));
            let doctor = || {
                output_of(&mut ebb(&format!(
                    "doctor --manage qemu={}/*.qmp",
                    folder.path().display()
                )))
            };
            eventually("the guest", doctor, |report| report.contains("has given no statistics"))
        };
        let report = report_with(&[]);
        assert!(
            report.contains("deflate on OOM") && !report.contains("-device virtio"),
            "{report}"
        );
        let args = report.split('`').find(|quoted| quoted.starts_with("-global")).expect(&report);
        let report = report_with(&args.split_whitespace().collect::<Vec<_>>());
        assert!(!report.contains("deflate on OOM"), "{report}");
    });
}

#[test]
fn the_next_service_undoes_what_a_killed_one_did_and_a_dry_run_only_sums_up() {
    with_qemu(|| {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("web.qmp");
        let _web = wasteful(&socket, true);
        qmp(&socket, "balloon", json!({ "value": 240 * MIB }));
        qmp(
            &socket,
            "qom-set",
            json!({ "path": "balloon", "property": "guest-stats-polling-interval", "value": 2 }),
        );
        let operators = (240 * MIB, 2);
        eventually("the operator's target", || balloon(&socket), |&now| now == operators);

        let service = manage(folder.path(), "--dry-run --budget 32M");
        service.process.expect_log("would take unreported free memory");
        refuses(&mut ebb("park web"), 1, &["--dry-run"]);
        assert_eq!(
            (balloon(&socket), fs::read_dir(runtime_dir()).unwrap().count()),
            (operators, 1)
        );
        service.process.signal(Signal::TERM);
        let log = service.process.wait().stderr;
        assert!(
            number_after::<f64>(&log, "web: could give up ") > 100.0
                && log.contains("the guests cost"),
            "{log}"
        );

        // Under so tight a budget a part of the balloon stays inflated.
        let service = manage(folder.path(), "--budget 32M");
        service.wait_until("a trim", || balloon(&socket).0 < 232 * MIB);
        drop(service);
        assert_eq!(balloon(&socket).1, 1);
        let _service = Service::start("");
        eventually("the operator's settings", || balloon(&socket), |&now| now == operators);
    });
}

#[test]
fn lab_a_restored_guest_is_parked_and_an_ebb_guest_and_a_qemu_guest_share_a_budget_by_weight() {
    lab::inside_with(peers::provide_qemu, || {
        let parent = host::prepare_for_reclaim(Lru::Generations);
        let image = guest_image();
        let socket = Path::new("/tmp/heavy.qmp");
        super::restored::park_and_wake();

        let mut own = run("--name light --memory 512M --cgroup guests --workload zipf,size=256M");
        own.expect("filled");
        let cgroups = [Cgroup::of(&parent, "light"), Cgroup(parent.join("heavy"))];
        let qemu = command(socket, image.path(), 512, "zipf,size=256M");
        let mut scoped = Command::new("sh");
        let script =
            format!("mkdir {0}; echo $$ >{0}/cgroup.procs; exec \"$@\"", cgroups[1].0.display());
        let mut qemu = Running::start(
            scoped.args(["-c", &script, "sh"]).arg(qemu.get_program()).args(qemu.get_args()),
        );
        qemu.expect("filled");
        fs::write("/tmp/rules.toml", "[[guest]]\nname = 'heavy'\nweight = 3").unwrap();
        let service = manage(Path::new("/tmp"), "--budget 256M --config-file /tmp/rules.toml");
        let held = || cgroups.each_ref().map(|cgroup| cgroup.stat("anon") as f64);
        service.wait_until("the budget to be met", || {
            held().iter().sum::<f64>() <= (256 * MIB) as f64
        });
        // How soon the shares move apart depends on how much of the CPU the service gets.
        service.wait_until(
            "the weights to take effect",
            || matches!(held(), [light, heavy] if heavy > 2.0 * light),
        );
        sleep(Duration::from_secs(10));
        let mut samples = Vec::new();
        for _ in 0..40 {
            samples.push(held());
            sleep(Duration::from_millis(230));
        }
        let sum = |guest: usize| samples.iter().map(|held| held[guest]).sum::<f64>();
        eprintln!("the ratio is {:.2}", sum(1) / sum(0));
        assert!((2.4..=3.6).contains(&(sum(1) / sum(0))), "{samples:?}\n{}", service.process.log());
        assert_eq!(qmp(socket, "query-status", json!({}))["running"], true);
    });
}
