//! `ebb doctor` and `ebb top`, in the lab host.

use std::io::{Read, Write};
use std::sync::{Arc, Mutex};

use ebb_integration_tests::lab::{self, Lab, host};
use ebb_integration_tests::process::{output_of, shell};
use ebb_integration_tests::product::{ebb, run};
use ebb_integration_tests::service::Service;
use ebb_integration_tests::{eventually, terminal};
use rustix::process::Signal;
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};

use crate::control::start;

#[test]
fn lab_doctor_names_each_prerequisite_that_is_taken_away() {
    let provide = |lab: &mut Lab| lab.root.install_kernel(lab.root.kernel());
    lab::inside_with(provide, || {
        host::add_swap();
        host::add_user();
        host::change("echo madvise >/sys/kernel/mm/transparent_hugepage/enabled");
        let report = output_of(&mut ebb("doctor"));
        assert!(
            report.lines().count() >= 9 && report.lines().all(|line| line.starts_with("ok ")),
            "{report}"
        );

        for (take_away, finding, remedy) in [
            ("chmod 600 /dev/kvm", "FAIL  KVM", "kvm group"),
            ("rm /dev/kvm", "FAIL  KVM", "kvm_amd"),
            (
                "echo never >/sys/kernel/mm/transparent_hugepage/enabled",
                "warn  huge pages",
                "echo madvise",
            ),
            ("umount /sys/fs/cgroup", "warn  cgroup v2", "unified_cgroup_hierarchy"),
            ("mount -t tmpfs tmpfs /proc/pressure", "warn  PSI", "psi=1"),
            ("swapoff /dev/zram0", "warn  swap", "swapon"),
            ("sysctl vm.overcommit_memory=2", "warn  overcommit", "overcommit_memory=0"),
            ("ulimit -l 64", "warn  memlock", "LimitMEMLOCK"),
            ("ulimit -n 256", "warn  open files", "LimitNOFILE"),
            ("sysctl vm.max_map_count=1000", "warn  mappings", "max_map_count"),
            ("chmod 600 /boot/vmlinuz-*", "warn  kernel", "chmod a+r"),
        ] {
            let doctor = "su user -c 'ebb doctor' || echo status $?";
            let limits = "ulimit -l unlimited; ulimit -n 8192";
            let before = shell(&format!("{limits}; {doctor}"));
            assert!(!before.contains(finding) || take_away.starts_with("rm"), "{before}");
            let report = host::change(&format!("{limits}; {take_away}; {doctor}"));
            let advice = report.split_once(finding).and_then(|(_, rest)| rest.lines().nth(1));
            assert!(advice.is_some_and(|advice| advice.contains(remedy)), "{take_away}:\n{report}");
            assert!(report.ends_with("status 1\n"), "{report}");
        }
    });
}

#[test]
fn lab_top_shows_live_guests_on_wide_and_narrow_screens() {
    lab::counted(
        |_| {},
        || {
            host::prepare_for_reclaim(host::Lru::Generations);
            let mut busy = run(
                "--name busy --cgroup guests --memory 128M --workload stream,size=64M,pause=20ms",
            );
            busy.expect("filled");
            let (stopped, _) = start("stopped", "");
            stopped.signal(Signal::STOP);

            let (keyboard, terminal) = terminal::open();
            let screen = Arc::new(Mutex::new(vt100::Parser::default()));
            let resize = |columns| {
                screen.lock().unwrap().screen_mut().set_size(10, columns);
                tcsetwinsize(
                    &terminal,
                    Winsize { ws_row: 10, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
                )
                .unwrap();
            };
            resize(150);
            let mut output = keyboard.try_clone().unwrap();
            let shared = Arc::clone(&screen);
            std::thread::spawn(move || {
                let mut bytes = [0; 4096];
                while let Ok(length @ 1..) = output.read(&mut bytes) {
                    shared.lock().unwrap().process(&bytes[..length]);
                }
            });
            let modes = || tcgetattr(&terminal).unwrap().local_modes;
            let original = modes();
            let mut command = std::process::Command::new("setsid");
            command
                .args(["-c", "ebb", "top"])
                .env("EBB_RUNTIME_DIR", ebb_integration_tests::product::runtime_dir());
            let mut top = command
                .stdin(terminal.try_clone().unwrap())
                .stdout(terminal.try_clone().unwrap())
                .spawn()
                .unwrap();

            // Waits until the screen has all of `words` and none of `lacks`.
            let shows = |words: &[&str], lacks: &[&str]| {
                let text = || screen.lock().unwrap().screen().contents();
                eventually(&format!("{words:?}"), text, |text| {
                    words.iter().all(|word| text.contains(word))
                        && !lacks.iter().any(|word| text.contains(word))
                })
            };
            shows(
                &[
                    "2 guests",
                    "`ebb host` is not running",
                    "busy",
                    "128 MiB",
                    "▅▅",
                    "silent",
                    "BALLOON",
                ],
                &[],
            );
            drop(stopped);
            let _service = Service::start("--budget 40M");
            let text =
                shows(&["1 guest of", "Budget 40 MiB", "offload: budget", "█"], &["stopped"]);
            println!("{text}");
            resize(40);
            println!("{}", shows(&["busy", "CHARGED", "WORKING"], &["BALLOON", "DECISION"]));

            (&keyboard).write_all(b"q").unwrap();
            assert!(top.wait().unwrap().success() && modes() == original);
            assert!(output_of(&mut ebb("top")).contains("\nbusy "));
        },
    );
}
