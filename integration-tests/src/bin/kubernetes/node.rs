//! A Kubernetes node in a lab host: Debian under systemd, on the counted clock.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use ebb_integration_tests::environment::checkout;
use ebb_integration_tests::lab::{Clock, Lab, Shell, host};
use ebb_integration_tests::process::output_of;
use ebb_integration_tests::{TIMEOUT, containerd};

/// The image with BusyBox, by the name that pods ask for.
pub const BUSYBOX: &str = "localhost/e2e-test-images/busybox:1.29-2";
/// The longest that one script may take, by this machine's clock.
const STEP_TIMEOUT: Duration = Duration::from_secs(10 * TIMEOUT.as_secs());

/// The reference, and ebb.
pub const RUNTIMES: [&str; 2] = ["runc", "ebb"];

/// What CNI's port mapping needs.
const IPTABLES_MODULES: [&str; 9] = [
    "iptable_nat",
    "iptable_filter",
    "xt_nat",
    "xt_tcpudp",
    "xt_comment",
    "xt_multiport",
    "xt_MASQUERADE",
    "xt_mark",
    "xt_addrtype",
];
const KUBERNETES: [&str; 6] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kubectl"];

/// Functions for every script. `await SECONDS COMMAND...` runs the command until it succeeds.
const FUNCTIONS: &str = r#"await() {
    end=$(($(cut -d . -f 1 /proc/uptime) + $1)); shift
    until "$@" >/run/awaited 2>&1; do
        [ "$(cut -d . -f 1 /proc/uptime)" -lt $end ] || { echo "waited in vain for $*:"; cat /run/awaited; return 1; } >&2
        sleep 2
    done
}
"#;

/// Installs the shim from ebb's image, as the DaemonSet would.
const INSTALL: &str = "#!/bin/sh -e
mkdir /node-image; cd /node-image; tar -xOf /ebb-node.tar layer.tar | tar -x; usr/bin/ebb install-shim --kernel kernel.deb >&2";

pub struct Node(Shell);

/// The manifest of a pod that sleeps, with a small request and a limit of 1 GiB.
pub fn pod(name: &str, runtime: &str, image: &str) -> String {
    let class = if runtime == "ebb" { "runtimeClassName: ebb," } else { "" };
    format!(
        "{{apiVersion: v1, kind: Pod, metadata: {{name: {name}}}, spec: {{{class} containers: [{{name: main, image: '{image}',
          command: [/bin/busybox, sleep, 1d], resources: {{requests: {{memory: 16Mi}}, limits: {{memory: 1Gi}}}}}}]}}}}"
    )
}

/// A file that `integration-tests/setup-kubernetes` has made.
pub fn prepared(name: &str) -> PathBuf {
    checkout().join("target/lab/kubernetes").join(name)
}

impl Node {
    /// Describes a node with zram, which a caller may add to.
    pub fn lab(memory_mib: u64) -> Lab {
        let mut lab =
            Lab { memory_mib, clock: Clock::BENCHMARK, disk_mib: Some(8192), ..Lab::default() };
        containerd::provide(&mut lab);
        let root = &mut lab.root;
        root.boot_systemd("rm /bin/ebb");
        root.add_modules(&IPTABLES_MODULES);
        let extensions = [
            "standard",
            "tcp",
            "comment",
            "multiport",
            "DNAT",
            "MASQUERADE",
            "MARK",
            "mark",
            "addrtype",
        ];
        let extensions =
            extensions.map(|name| format!("usr/lib/x86_64-linux-gnu/xtables/libxt_{name}.so"));
        let files = [
            "usr/sbin/runc",
            "usr/sbin/xtables-legacy-multi",
            "lib/systemd/system/containerd.service",
        ];
        for path in files.into_iter().chain(extensions.iter().map(String::as_str)) {
            root.add_packaged("docker", path);
        }
        for plugin in ["bridge", "host-local", "loopback", "portmap"] {
            root.add_packaged("cni", &format!("usr/lib/cni/{plugin}"));
        }
        root.add_packaged("apparmor", "sbin/apparmor_parser");
        root.add_packaged("registry", "usr/bin/docker-registry");
        root.add_programs(&["skopeo", "ip"]);
        root.add("/bin/install-ebb", INSTALL);
        for file in ["images.tar", "apparmor.tar", "ebb-node.tar"] {
            root.add(format!("/{file}"), fs::read(prepared(file)).unwrap());
        }
        lab
    }

    /// Boots the node, starts containerd, and gives the registry the images whose names match `pattern`.
    pub fn start(lab: Lab, pattern: &str) -> Self {
        let mut node = Self(lab.start());
        let modules = [&containerd::MODULES[..], &IPTABLES_MODULES].concat().join(" ");
        node.run(&format!(
            "{}; load {modules}
{}
await 30 wget -qO- 127.0.0.1:5000
             grep -E 'pause|{pattern}' /images/names | while read -r tag name; do
                 skopeo --insecure-policy copy -q --dest-tls-verify=false oci:/images/layout:$tag docker://127.0.0.1:5000/$name
             done
             ctr -n k8s.io image import /ebb-node.tar",
            host::ADD_SWAP,
            include_str!("node.sh")
        ));
        node
    }

    /// Like [`Self::start`], with a whole cluster on the node, to which ebb's manifest has been applied.
    pub fn start_cluster(mut lab: Lab, pattern: &str) -> Self {
        for program in KUBERNETES {
            lab.root.add_program(&format!("/bin/{program}"), &prepared("conda/bin").join(program));
        }
        lab.root.add("/accounts.key", output_of(Command::new("openssl").arg("genrsa")));
        lab.root.add("/ebb.yaml", include_str!("../../../../packaging/kubernetes/ebb.yaml"));
        let mut node = Self::start(lab, pattern);
        node.run(include_str!("cluster.sh"));
        node.run("kubectl apply -f /ebb.yaml; kubectl -n ebb rollout status daemonset/ebb --timeout 300s");
        node
    }

    /// Runs a script that must succeed, and returns its output without the last newline.
    #[track_caller]
    pub fn run(&mut self, script: &str) -> String {
        let ended = self.0.try_run(&format!("{FUNCTIONS}{script}"), STEP_TIMEOUT);
        if ended.status != Some(0) {
            let state = "kubectl get pods -A; kubectl get events | tail; journalctl -u containerd -o cat | grep -v level=info | tail | cut -c -400";
            let state = self.0.try_run(&format!("set +e; {state}"), STEP_TIMEOUT).stdout;
            panic!("{script}\n{}{}\nThe node's state:\n{state}", ended.stdout, ended.stderr);
        }
        ended.stdout.trim_end().into()
    }

    /// Creates the objects of a manifest.
    #[track_caller]
    pub fn apply(&mut self, manifest: &str) {
        self.run(&format!("kubectl apply -f - <<'MANIFEST'\n---\n{manifest}\nMANIFEST"));
    }

    /// Creates a pod, and waits until it is ready.
    #[track_caller]
    pub fn start_pod(&mut self, name: &str, manifest: &str) {
        self.apply(manifest);
        self.run(&format!("kubectl wait pod/{name} --for condition=Ready --timeout 300s"));
    }

    /// The folder of a pod's cgroup.
    pub fn pod_cgroup(&mut self, name: &str) -> String {
        let uid = self.run(&format!("kubectl get pod {name} -o 'jsonpath={{.metadata.uid}}'"));
        self.run(&format!("find /sys/fs/cgroup -name '*pod{}.slice'", uid.replace('-', "_")))
    }

    /// The node's CPU time so far.
    pub fn cpu_ms(&mut self) -> f64 {
        self.run("awk '{ print ($1 - $2) * 1000 }' /proc/uptime").parse().unwrap()
    }

    /// The node's use of its CPU over the next seconds.
    pub fn cpu_ms_per_second(&mut self, seconds: u32) -> f64 {
        let before = self.cpu_ms();
        self.run(&format!("sleep {seconds}"));
        (self.cpu_ms() - before) / f64::from(seconds)
    }

    /// Checks that no process, socket or cgroup of a pod of ebb's is left, and that none has logged a warning.
    #[track_caller]
    pub fn check_nothing_is_left(&mut self) {
        self.run(
            r#"left() {
                   ps -A -o args | grep -E '[c]ontainerd-shim-ebb|[p]od-vmm'; ls /run/ebb | grep -v '^_'; find /sys/fs/cgroup -name '*.ebb'
               }
               is_clean() { ! left 2>/dev/null | grep .; }
               await 60 is_clean
               ! journalctl -u containerd -o cat | grep -E ' (WARN|ERROR) |^ebb: '"#,
        );
    }
}
