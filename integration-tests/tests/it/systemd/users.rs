//! Root's service with a jailed guest and the guests of two ordinary users.

use ebb_integration_tests::lab::{Lab, METRICS_ADDRESS, Shell};
use ebb_integration_tests::{MIB, TIMEOUT, eventually};
use serde_json::{Value, json};

use super::{boot, login, wait_for};
use crate::dashboards::{Prometheus, free_port};

const BUDGET_MIB: u64 = 192;
/// Three of these hold twice the budget. Each checks its pages when it gets a line of input.
const WORKLOAD: &str = "burst,size=128M,rounds=1,hold=1h";

/// Starts a guest as Firecracker's jailer does: in a cgroup, in namespaces and a chroot of its own, and
/// under an ID that has no name.
fn jail() -> String {
    let config = json!({
        "boot-source": { "kernel_image_path": "guest", "boot_args": format!("ebb.workload={WORKLOAD}") },
        "machine-config": { "vcpu_count": 1, "mem_size_mib": 256 },
    });
    format!(
        "mkdir -p /srv/jail/dev /srv/jail/run /sys/fs/cgroup/firecracker/job; cd /srv/jail
         cp /usr/lib/ebb/firecracker .; mknod dev/kvm c 10 232; ebb guest-image >guest; echo '{config}' >vm.json; chown -R 4321 .
         echo +memory >/sys/fs/cgroup/firecracker/cgroup.subtree_control
         unshare --mount --pid --net --fork sh -c 'echo 0 >/sys/fs/cgroup/firecracker/job/cgroup.procs
             exec env -i /usr/sbin/chroot --userspec=4321:4321 . /firecracker --id job --config-file vm.json' >/srv/console 2>&1 &"
    )
}

fn json_of(host: &mut Shell, script: &str) -> Value {
    serde_json::from_str(&host.run(script)).unwrap()
}

#[test]
fn lab_roots_service_keeps_a_jailed_guest_and_two_users_guests_in_one_budget() {
    let port = free_port();
    let prometheus = Prometheus::start(port);
    let mut lab = Lab { metrics_port: Some(port), ..Lab::default() };
    lab.root.add_programs(&["curl"]);
    let mut host = boot(lab);
    host.run(&format!(
        r#"dpkg -i /ebb.deb; useradd -mG kvm alice; useradd -mG kvm bob
           echo 'EBB_HOST_FLAGS="--budget {BUDGET_MIB}M --metrics-addr {METRICS_ADDRESS} --max-weight alice=2 --max-min-memory alice=16M"' >/etc/default/ebb-host
           systemctl start ebb-host"#
    ));
    host.run(&jail());
    // Both ask for more than they may have, and log out.
    let start = format!(
        "ebb run --name job --detach --memory 256M --weight 100 --min-memory 256M --workload {WORKLOAD}"
    );
    for user in ["alice", "bob"] {
        host.run(&login(user, &start));
    }
    wait_for(&mut host, "[ $(ebb ls -q | xargs | tr ' ' ,) = job@4321,job@alice,job@bob ]");

    let find = "for vmm in $(pidof ebb firecracker); do [ ! -e /proc/$vmm/fd/235 ] || cut -d : -f 3 /proc/$vmm/cgroup; done | sort";
    let cgroups: Vec<_> =
        host.run(find).lines().map(|path| format!("/sys/fs/cgroup{path}")).collect();
    assert_eq!(cgroups.len(), 3, "{cgroups:?}");
    for cgroup in &cgroups[1..] {
        assert_eq!(host.run(&format!("cat {cgroup}/pids.max")), "128\n");
    }
    let amounts = |host: &mut Shell, file: &str| -> Vec<u64> {
        let read = |cgroup| host.run(&format!("cat {cgroup}/{file}")).trim_end().parse().unwrap();
        cgroups.iter().map(read).collect()
    };
    let read = || (amounts(&mut host, "memory.current"), amounts(&mut host, "memory.swap.current"));
    eventually("the guests to fit, with each giving its part", read, |(held, swapped)| {
        let is_filled = held.iter().zip(swapped).all(|(held, swapped)| held + swapped > 128 * MIB);
        is_filled
            && held.iter().sum::<u64>() < BUDGET_MIB * MIB
            && swapped.iter().all(|&bytes| bytes > 0)
    });
    let scraped = || {
        let reply = prometheus.get(
            "query",
            &[("query", "ebb_guest_swapped_bytes > 0 and ebb_guest_resident_bytes > 0")],
        );
        let mut names: Vec<_> = reply["result"]
            .as_array()
            .unwrap()
            .iter()
            .map(|series| series["metric"]["vm"].to_string())
            .collect();
        names.sort();
        names.concat()
    };
    eventually("Prometheus to have all three", scraped, |names| {
        names == r#""job@4321""job@alice""job@bob""#
    });

    for (user, weight, minimum) in [("alice", 2, 16 * MIB), ("bob", 1, 0)] {
        let explanation = json_of(&mut host, &login(user, "ebb why job --json"));
        assert_eq!(
            explanation["granted"],
            json!({ "weight": weight, "min_memory_bytes": minimum })
        );
        assert_ne!(explanation["decisions"], json!([]));
    }
    neither_user_can_reach_the_others_guest(&mut host, "alice", "bob");
    neither_user_can_reach_the_others_guest(&mut host, "bob", "alice");
    a_guest_without_a_cgroup_is_explained(&mut host);

    host.run("ebb stop job@bob job@4321 --timeout 0");
    wait_for(&mut host, "[ $(ebb ls -q) = job@alice ]");
    host.run(&login("alice", "ebb stop job --timeout 0"));
    wait_for(&mut host, "[ -z \"$(ebb ls -q; loginctl --no-legend)\" ]");
}

fn neither_user_can_reach_the_others_guest(host: &mut Shell, user: &str, other: &str) {
    let pid = host.run(&format!("ebb why job@{other} >/dev/null; curl -sSf --unix-socket /run/ebb/_host.sock host/ebb/v1/guests/job@{other}/process"));
    let uid = host.run(&format!("id -u {other}")).trim_end().to_owned();
    let users_socket = "curl -sSf --unix-socket /run/ebb-host/users.sock";
    assert_eq!(host.run(&login(user, "ebb ls -q")), "job\n");
    let overview = json_of(host, &login(user, &format!("{users_socket} host/ebb/v1/host")));
    assert_eq!(overview["guests"].as_array().unwrap().len(), 1, "{overview}");
    assert_ne!(overview["guests"][0]["status"]["pid"].to_string(), pid);
    for attempt in [
        format!("ebb stop job@{other}"),
        format!("ebb why job@{other}"),
        format!("EBB_RUNTIME_DIR=/run/ebb ebb park job@{other}"),
        format!("EBB_RUNTIME_DIR=/run/user/{uid}/ebb ebb stop job"),
        format!("curl -sS --unix-socket /proc/{pid}/fd/235 vmm/"),
        format!("{users_socket} host/ebb/v1/guests/job@{other}/decisions"),
        format!("{users_socket} host/metrics"),
    ] {
        let ended = host.try_run(&login(user, &attempt), TIMEOUT);
        assert!(ended.status != Some(0) && ended.stdout.is_empty(), "{attempt}: {ended:?}");
    }
}

/// `setpriv` makes no login, so the guest would have to leave the unit that runs this test's scripts.
fn a_guest_without_a_cgroup_is_explained(host: &mut Shell) {
    let output = host.run(
        "exec 2>&1; setpriv --reuid bob --regid kvm --clear-groups env HOME=/home/bob sh -c '
         ebb run --name bare --detach --memory 64M --workload burst,size=8M,hold=1h; ebb ls; ebb doctor; ebb stop bare --timeout 0'",
    );
    assert_eq!(output.matches("it would leave the systemd service").count(), 2, "{output}");
    assert!(
        host.run(&login("bob", "ebb doctor || true")).contains("a scope of this user's systemd")
    );
}
