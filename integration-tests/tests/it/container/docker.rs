//! Docker runs inside a guest, and its container, which runc makes, is compared with a guest of the
//! same image.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Stdio;

use ebb_integration_tests::lab;
use ebb_integration_tests::process::output_of;
use ebb_integration_tests::service::Cgroup;
use ebb_integration_tests::{MIB, eventually, number_after};

use super::{SMALL_IMAGE, make_small_image, provide_packages};
use crate::user::{Detached, NO_MITIGATIONS, USERS_CGROUP, as_user, exec, inside, log_in, outcome};

const DOCKER_IMAGE: &str = "/docker.tar";
const PROBES: &str = include_str!("probes.sh");
const MANUAL: &str = include_str!("../../../../docs/containers.md");

/// The probes whose results differ, each with the words of the manual that say so.
const DIFFERENCES: [(&str, &str); 0] = [];

#[test]
fn lab_docker_runs_in_a_guest_and_its_container_differs_from_a_guest_as_the_manual_says() {
    let prepare = |lab: &mut lab::Lab| {
        lab.root.install_whole_kernel(lab.root.kernel());
        let unused = "ctr dnet ovrouter containerd-shim containerd-shim-runc-v1";
        provide_packages(lab, "docker", unused, DOCKER_IMAGE);
        lab.disk_mib = Some(8192);
    };
    lab::inside_with(prepare, || {
        log_in();
        make_small_image();
        let flags = format!("--cmdline {NO_MITIGATIONS} --network user --dns 127.0.0.53");
        let volumes = format!("-v /var/lib/docker -v {SMALL_IMAGE}:/small.tar:ro");
        let run = format!("run --detach --name box {flags} {volumes} {DOCKER_IMAGE}");
        output_of(as_user(&run).stdin(Stdio::null()));
        let guest = Detached("box");
        output_of(&mut as_user("exec box /bin/busybox --install -s /bin"));
        modules_load_on_demand_and_cost_a_guest_only_what_it_uses();

        let image = start_docker();
        let users = ["app", "root"];
        let under_runc = users.map(|user| {
            let run =
                format!("exec box docker run --rm --hostname probe --user {user} {image} sh -c");
            output_of(as_user(&run).arg(PROBES).stdin(Stdio::null()))
        });
        drop(guest);
        let under_ebb = users.map(|user| {
            let run = format!("run --rm --name probe {flags} --user {user} {SMALL_IMAGE} sh -c");
            output_of(as_user(&run).arg(PROBES).stdin(Stdio::null()))
        });
        compare(&under_runc, &under_ebb);
    });
}

fn modules_load_on_demand_and_cost_a_guest_only_what_it_uses() {
    let loaded = || inside("box", "cut -d ' ' -f 1 /proc/modules");
    assert!(!loaded().contains("nf_tables"));
    let anon = || Cgroup::of(USERS_CGROUP.as_ref(), "box").stat("anon");
    let before = anon();
    let rules = "nft add table inet t; nft add chain inet t c; nft add rule inet t c ct state new";
    assert!(inside("box", &format!("{rules}; nft list ruleset")).contains("ct state new"));
    assert!(loaded().contains("nf_conntrack"));
    // This is kmod's, which reads the binary indexes.
    inside("box", "/sbin/modprobe dummy && test -e /sys/module/dummy");
    let fuse = "mkdir /mirror; bindfs /etc /mirror; grep -q ' /mirror fuse' /proc/mounts; cat /mirror/hostname";
    assert_eq!(inside("box", &format!("set -e; {fuse}")), "box\n");
    let all = number_after::<u64>(&inside("box", "du -sk /lib/modules"), "") << 10;
    assert!(all > 15 * MIB && anon() < before + 40 * MIB, "{all} {before} {}", anon());
}

/// Starts Docker with its defaults, and returns the ID of the small image there.
fn start_docker() -> String {
    inside("box", "ln -s xtables-nft-multi /usr/sbin/iptables");
    output_of(as_user("exec --detach box sh -c").arg("exec dockerd >/dockerd.log 2>&1"));
    let log = || inside("box", "sleep 2; cat /dockerd.log");
    let log = eventually("Docker", log, |log| {
        log.contains("API listen") || log.contains("failed to start")
    });
    assert!(log.contains("API listen") && log.contains("graphdriver(s)=overlay2"), "{log}");
    let loaded = outcome(&mut exec("box", "docker load -qi /small.tar"));
    let id = loaded.stdout.trim().strip_prefix("Loaded image ID: ");
    id.unwrap_or_else(|| panic!("{loaded:?}")).into()
}

fn compare(under_runc: &[String], under_ebb: &[String]) {
    fn parse(output: &str) -> BTreeMap<&str, &str> {
        output.lines().map(|line| line.split_once(": ").expect(line)).collect()
    }
    let mut differing = BTreeSet::new();
    for (runc, ebb) in under_runc.iter().zip(under_ebb) {
        let [runc, ebb] = [parse(runc), parse(ebb)];
        assert!(runc.len() > 60 && runc.keys().eq(ebb.keys()), "{runc:#?} {ebb:#?}");
        for (name, value) in runc {
            println!("{name}: {value:?} {}", if value == ebb[name] { "" } else { "DIFFERS" });
            if value != ebb[name] {
                println!("{name}: {:?} under ebb", ebb[name]);
                differing.insert(name);
            }
        }
    }
    assert_eq!(differing, DIFFERENCES.iter().map(|&(name, _)| name).collect());
    for (name, words) in DIFFERENCES {
        assert!(MANUAL.contains(words), "the manual does not say that {name} differs");
    }
}
