//! What an idle pod costs its node, and how long it takes to start, beside runc's.

use ebb_integration_tests::report::{Figures, Goal, Section};

use crate::both;
use crate::node::{BUSYBOX, Node, RUNTIMES, pod};

/// The pods that are measured, after a first that also pays for the image and the template.
const PODS: u32 = 10;
const IDLE_SECONDS: u32 = 60;
const FIRST_START: &str = "the first pod's start, ms";
const START: &str = "a later pod's start, ms";
const MEMORY: &str = "each later pod, MiB";

/// Prints the KiB that the node uses once it has dropped what cache it can, without the heaps of the
/// cluster's own programs, which come and go by tens of MiB.
const USED: &str = r#"sync; echo 3 >/proc/sys/vm/drop_caches
    for unit in etcd kube-apiserver kube-controller-manager kube-scheduler kubelet containerd registry; do
        grep RssAnon "/proc/$(systemctl show -P MainPID $unit)/status"
    done | cat - /proc/meminfo | awk '/^MemTotal/ { sum += $2 } /^(MemFree|RssAnon)/ { sum -= $2 } END { print sum }'"#;

/// Prints the seconds that containerd's log shows it to have spent on the three calls that start a pod.
const START_SECONDS: &str = r#"journalctl -u containerd --cursor-file /cursor -o short-monotonic | tr -d '[]' |
    awk '/msg="(RunPodSandbox|CreateContainer|StartContainer) / { sum += /returns/ ? $1 : -$1 } END { print sum }'"#;

pub fn run() -> Section {
    let mut section = Section::new("An idle pod");
    for (runtime, (figures, starts)) in both(RUNTIMES, measure) {
        starts.into_iter().for_each(|ms| section.add(START, runtime, ms));
        section.add_all(runtime, &figures);
    }
    section.target("an idle pod, MiB", section.median(MEMORY, "ebb"), Goal::AtMost(24.0));
    let ratio = section.median(START, "ebb") / section.median(START, "runc");
    section.target("its start, over runc's", ratio, Goal::AtMost(2.0));
    section
}

fn measure(runtime: &str) -> (Figures, Vec<f64>) {
    let mut node = Node::start_cluster(Node::lab(3072), "busybox");
    let number = |node: &mut Node, script: &str| node.run(script).parse::<f64>().unwrap();
    let settled_mib =
        |node: &mut Node| number(node, &format!("sleep {IDLE_SECONDS}; {USED}")) / 1024.0;
    let start = |node: &mut Node, name: &str| {
        node.run(START_SECONDS);
        node.start_pod(name, &pod(name, runtime, BUSYBOX));
        number(node, START_SECONDS) * 1000.0
    };
    let mut figures = Figures::default();
    // A pod under runc pulls both images, so that no start includes that.
    node.start_pod("pull", &pod("pull", "runc", BUSYBOX));
    let empty = settled_mib(&mut node);
    figures.set(FIRST_START, start(&mut node, "first"));
    let with_one = settled_mib(&mut node);
    let cpu_with_one = node.cpu_ms_per_second(IDLE_SECONDS);
    let starts = (0..PODS).map(|index| start(&mut node, &format!("idle{index}"))).collect();
    let with_all = settled_mib(&mut node);
    let cpu_with_all = node.cpu_ms_per_second(IDLE_SECONDS);

    figures.set("the first pod, MiB", with_one - empty);
    figures.set(MEMORY, (with_all - with_one) / f64::from(PODS));
    let cgroup = node.pod_cgroup("idle0");
    figures.set(
        "its cgroup's memory.current, MiB",
        number(&mut node, &format!("cat {cgroup}/memory.current")) / f64::from(1 << 20),
    );
    figures.set(
        "the node's CPU for each idle pod, ms a second",
        (cpu_with_all - cpu_with_one) / f64::from(PODS),
    );
    (figures, starts)
}
