//! Pods whose limits add up to far more than their node has.

use std::fs;

use ebb_integration_tests::debian;
use ebb_integration_tests::process::shell;
use ebb_integration_tests::report::{Figures, Goal, Section};

use crate::both;
use crate::node::{Node, RUNTIMES, pod};

const NODE_MIB: u64 = 2048;
const PODS: u32 = 24;
const ROUNDS: u32 = 2;
const PAUSE_SECONDS: u32 = 2;
const IMAGE: &str = "localhost/job:1";
const LOST: &str = "pods evicted or killed";
const EVICTED: &str = "pods evicted";
const FULL: &str = "pods that hold their memory at the end";
const JOB: &str = "mean job, ms";

/// Pods that each fill this much with data that compresses as a job's does, and then sleep.
const HOLDERS: u32 = 6;
const HOLDER: &str = "import signal; library = open('/sources.tar', 'rb').read(50 << 20); held = [bytearray(library) for _ in range(3)]; \
    open('/work/full', 'w'); signal.pause()";

/// The kubelet of their node evicts when less than this is available.
const THRESHOLD_MIB: u32 = 500;

/// Starts a cluster that has the image of the benchmarks' job.
fn start_node() -> Node {
    let folder = tempfile::tempdir().unwrap();
    shell(&format!(
        "cd '{}'; umoci init --layout layout; umoci new --image layout:job; umoci raw add-layer --image layout:job '{}'
         umoci config --image layout:job --config.env PATH=/usr/bin:/bin
         skopeo --insecure-policy copy -q oci:layout:job docker-archive:job.tar:{IMAGE}",
        folder.path().display(),
        debian::archive().display()
    ));
    let mut lab = Node::lab(NODE_MIB);
    lab.root.add("/job.tar", fs::read(folder.path().join("job.tar")).unwrap());
    let mut node = Node::start_cluster(lab, "pause");
    node.run("ctr -n k8s.io image import /job.tar; rm /job.tar");
    node
}

/// How many pods of the default namespace have failed, or have had a container restarted.
fn lost_pods(node: &mut Node) -> f64 {
    let states = node.run(
        r#"kubectl get pods -o 'jsonpath={range .items[*]}{.status.phase} {.status.containerStatuses[0].restartCount}{"\n"}{end}'"#,
    );
    states.lines().filter(|&state| state != "Running 0").count() as f64
}

/// Runs the job in a pod, checks its result, and returns its milliseconds.
fn run_job(node: &mut Node, name: &str, number: u32) -> f64 {
    let timed = format!("cat=\"/bin/busybox cat /proc/uptime\"; $cat; /job {number}; $cat");
    let output = node.run(&format!("kubectl exec {name} -- /bin/sh -c '{timed}'"));
    let [start, result, end] = output.lines().collect::<Vec<_>>()[..] else { panic!("{output}") };
    assert_eq!(result, format!("passed {}", u64::from(number) * 27_999 * 28_000 / 2));
    let seconds = |line: &str| line.split(' ').next().unwrap().parse::<f64>().unwrap();
    (seconds(end) - seconds(start)) * 1000.0
}

fn add_memory(figures: &mut Figures, node: &mut Node) {
    let mib =
        |node: &mut Node, script| node.run(script).parse::<f64>().unwrap() / f64::from(1 << 20);
    figures.set(
        "the pods' cgroups at the end, MiB",
        mib(node, "cat /sys/fs/cgroup/kubepods.slice/memory.current"),
    );
    figures.set("zram then, MiB", mib(node, "awk '{ print $3 }' /sys/block/zram0/mm_stat"));
}

pub fn take_turns() -> Section {
    let trial = |runtime| {
        let mut node = start_node();
        let names: Vec<_> = (0..PODS).map(|index| format!("runner{index}")).collect();
        names.iter().for_each(|name| node.start_pod(name, &pod(name, runtime, IMAGE)));
        let cpu_before = node.cpu_ms();
        let turns = (0..ROUNDS).flat_map(|_| &names).zip(1..);
        let turn = |(name, number): (&String, _)| {
            node.run(&format!("sleep {PAUSE_SECONDS}"));
            run_job(&mut node, name, number)
        };
        let jobs: Vec<_> = turns.map(turn).collect();
        let mut figures = Figures::default();
        figures.set(JOB, jobs.iter().sum::<f64>() / jobs.len() as f64);
        figures.set("slowest job, ms", jobs.iter().copied().fold(0.0, f64::max));
        figures.set(
            "the node's CPU for each job, ms",
            (node.cpu_ms() - cpu_before) / jobs.len() as f64,
        );
        add_memory(&mut figures, &mut node);
        node.run("sleep 30");
        figures.set(LOST, lost_pods(&mut node));
        figures
    };
    let mut section = Section::new("24 pods of 1 GiB take turns on a node of 2 GiB");
    both(RUNTIMES, trial).iter().for_each(|(runtime, figures)| section.add_all(runtime, figures));
    section.target(LOST, section.median(LOST, "ebb"), Goal::AtMost(0.0));
    section
}

/// With the default threshold and zram, the kernel swaps before the kubelet evicts. So this node has a
/// higher one, as the nodes of many clusters do.
pub fn hold_memory() -> Section {
    const CASES: [&str; 2] = ["ebb, no service", "ebb"];
    let trial = |case| {
        let mut node = start_node();
        node.run(&format!(
            "sed -i 's/failSwapOn: false,/& evictionHard: {{memory.available: {THRESHOLD_MIB}Mi}},/' /kubelet.yaml
             systemctl restart kubelet"
        ));
        node.run(&match case == CASES[0] {
            true => "kubectl -n ebb delete daemonset ebb".into(),
            false => format!(
                "sed s/threshold=100M/threshold={THRESHOLD_MIB}M/ /ebb.yaml | kubectl apply -f -
                 kubectl -n ebb rollout status daemonset/ebb --timeout 300s"
            ),
        });
        node.start_pod("runner", &pod("runner", "ebb", IMAGE));
        run_job(&mut node, "runner", 1);
        let cpu_before = node.cpu_ms();
        for index in 0..HOLDERS {
            let holder = pod(&format!("holder{index}"), "ebb", IMAGE);
            node.apply(
                &holder
                    .replace("[/bin/busybox, sleep, 1d]", &format!("[python3, -c, \"{HOLDER}\"]")),
            );
            node.run("sleep 30");
        }
        let mut figures = Figures::default();
        figures.set("the node's CPU while they fill, s", (node.cpu_ms() - cpu_before) / 1000.0);
        add_memory(&mut figures, &mut node);
        figures.set("a job beside them, ms", run_job(&mut node, "runner", 2));
        node.run("sleep 30");
        let full = node.run(
            "for pod in $(kubectl get pods -o name | grep holder); do
                 kubectl exec $pod -- /bin/busybox ls /work/full 2>/dev/null || true
             done",
        );
        figures.set(FULL, full.lines().count() as f64);
        let reasons = node.run("kubectl get pods -o 'jsonpath={.items[*].status.reason}'");
        figures.set(EVICTED, reasons.matches("Evicted").count() as f64);
        figures
    };
    let mut section = Section::new("6 pods hold 200 MiB each on a node of 2 GiB");
    both(CASES, trial).iter().for_each(|(case, figures)| section.add_all(case, figures));
    section.target(
        "pods evicted with no service",
        section.median(EVICTED, CASES[0]),
        Goal::AtLeast(1.0),
    );
    section.target(EVICTED, section.median(EVICTED, "ebb"), Goal::AtMost(0.0));
    section.target(FULL, section.median(FULL, "ebb"), Goal::AtLeast(HOLDERS.into()));
    section
}
