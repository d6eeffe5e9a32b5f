//! What pods can do under a real kubelet, after one `kubectl apply`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ebb_integration_tests::report::{Goal, Section};
use serde_json::Value;

use crate::node::{BUSYBOX, Node, pod, prepared};

type Check = fn(&mut Node);

const CHECKS: [(&str, Check); 12] = [
    ("a Job", job),
    ("two containers, an init container and volumes", shared_volumes),
    ("a sidecar and lifecycle hooks", lifecycle),
    ("the network and port forwarding", network),
    ("the security context", security_context),
    ("limits and requests", limits),
    ("an emptyDir in memory", memory_volume),
    ("a resize in place", resize),
    ("what is refused", refusals),
    ("the dashboard", dashboard),
    ("restarts of containerd, a VMM and a container", restarts),
    ("deletion and the grace period", deletion),
];

pub fn run() -> Section {
    let mut lab = Node::lab(3072);
    // Debian's Prometheus is built without Kubernetes.
    lab.root.add_program("/bin/prometheus", &prepared("conda/bin/prometheus"));
    lab.root.add_programs(&["curl"]);
    // This Prometheus is outside the cluster, and so needs credentials.
    let scraping = include_str!("../../../../dashboards/prometheus/kubernetes.yml");
    lab.root.add(
        "/prometheus/kubernetes.yml",
        scraping.replace("role: pod", "role: pod\n        kubeconfig_file: /root/.kube/config"),
    );
    lab.root
        .add("/prometheus/rules.yml", include_str!("../../../../dashboards/prometheus/rules.yml"));
    let mut node = Node::start_cluster(lab, "busybox");
    let mut section = Section::new("Pods under a kubelet");
    let mut failures = 0;
    for (name, check) in CHECKS {
        eprintln!("Checking {name}");
        let has_passed = catch_unwind(AssertUnwindSafe(|| check(&mut node))).is_ok();
        section.add(name, "passed", u8::from(has_passed).into());
        failures += u8::from(!has_passed);
    }
    section.target("checks that fail", failures.into(), Goal::AtMost(0.0));
    section
}

/// A pod of ebb's with this `spec`, in which `BUSYBOX` stands for that image.
fn manifest(name: &str, spec: &str) -> String {
    format!("{{apiVersion: v1, kind: Pod, metadata: {{name: {name}}}, spec: {{runtimeClassName: ebb, {spec}}}}}")
        .replace("BUSYBOX", &format!("\"{BUSYBOX}\""))
}

/// Waits until a field of a pod has this value.
fn await_field(node: &mut Node, name: &str, field: &str, value: &str) {
    node.run(&format!(
        "kubectl wait pod/{name} --timeout 120s --for 'jsonpath={{{field}}}={value}'"
    ));
}

fn job(node: &mut Node) {
    node.apply(&format!(
        "{{apiVersion: batch/v1, kind: Job, metadata: {{name: job}}, spec: {{template: {{spec: {{runtimeClassName: ebb, restartPolicy: Never,
          containers: [{{name: job, image: '{BUSYBOX}', command: [sh, -c, 'head -n 1 /proc/1/mounts; seq 100000 >&2; echo why >/dev/termination-log']}}]}}}}}}}}"
    ));
    let log = node.run("kubectl wait job/job --for condition=Complete --timeout 300s >/dev/null; kubectl logs job/job");
    assert!(log.contains("overlay / overlay rw,relatime,lowerdir=/image1,"), "{}", &log[..300]);
    assert_eq!(log.lines().count(), 100_001);
    let message = node.run("kubectl get pods -l job-name=job -o 'jsonpath={..terminated.message}'");
    assert_eq!(message, "why");
}

fn shared_volumes(node: &mut Node) {
    node.run("kubectl create configmap settings --from-literal greeting=one; kubectl create secret generic key --from-literal key=sesame; mkdir /host-folder");
    let mounts = "volumeMounts: [{name: settings, mountPath: /settings}, {name: key, mountPath: /key}, {name: shared, mountPath: /shared},
        {name: host, mountPath: /host}, {name: settings, mountPath: /greeting, subPath: greeting}]";
    node.start_pod("web", &manifest("web", &format!(
        "volumes: [{{name: settings, configMap: {{name: settings}}}}, {{name: key, secret: {{secretName: key}}}}, {{name: shared, emptyDir: {{}}}},
             {{name: host, hostPath: {{path: /host-folder}}}}],
         initContainers: [{{name: first, image: BUSYBOX, command: [sh, -c, 'echo page >/shared/index.html; mkfifo /shared/fifo'], {mounts}}}],
         containers: [
           {{name: server, image: BUSYBOX, command: [sh, -c, 'echo serving; httpd -p 127.0.0.1:81 -h /key; exec httpd -f -h /shared'], {mounts},
             readinessProbe: {{httpGet: {{port: 80}}, periodSeconds: 2}}}},
           {{name: sidecar, image: BUSYBOX, command: [sh, -c, 'exec sleep 1d'], {mounts},
             readinessProbe: {{exec: {{command: [test, -e, /shared/index.html]}}, periodSeconds: 2}}}}]"
    )));
    assert_eq!(node.run("kubectl logs web -c server"), "serving");
    let seen = node.run(
        "kubectl exec web -c server -- sh -c 'echo memory >/dev/shm/file; echo written >/host/file; touch /own; echo piped >/shared/fifo' &
         kubectl exec web -c sidecar -- sh -c 'cat /shared/fifo /dev/shm/file; wget -qO- localhost; hostname; cat /settings/greeting /greeting /key/key
             test ! -e /own; ! touch /settings/new 2>/dev/null; test -s /var/run/secrets/kubernetes.io/serviceaccount/token'
         wait; echo; cat /host-folder/file; echo input | kubectl exec -i web -c server -- cat
         yes unread | timeout 60 kubectl exec -i web -c server -- sh -c 'sleep 2; head -n 1'",
    );
    assert_eq!(seen, "piped\nmemory\npage\nweb\noneonesesame\nwritten\ninput\nunread");
    node.run(
        r#"kubectl patch configmap settings -p '{"data": {"greeting": "two"}}'
           await 120 kubectl exec web -c sidecar -- grep two /settings/greeting
           kubectl exec web -c server -- rm /shared/index.html; kubectl wait pod/web --for condition=Ready=false --timeout 60s
           kubectl exec web -c server -- sh -c 'echo page >/shared/index.html'; kubectl wait pod/web --for condition=Ready --timeout 60s"#,
    );
    // Each container has a PID namespace of its own, unless a debugger asks for another's.
    let debugged = node.run(&format!(
        "kubectl debug -q web --image {BUSYBOX} --target sidecar -c debugger -- cat /proc/1/comm 2>/dev/null
         await 60 sh -c 'kubectl logs web -c debugger | grep .'; cat /run/awaited"
    ));
    assert_eq!(debugged, "sleep");
}

/// The sidecar starts before the main container and stops after it, and each hook runs in its turn.
fn lifecycle(node: &mut Node) {
    let container = |name| {
        format!(
            "name: {name}, image: BUSYBOX, volumeMounts: [{{name: host, mountPath: /host}}],
             command: [sh, -c, 'trap \"echo {name} ends >>/host/order; exit\" TERM; touch /ready; sleep 1d & wait']"
        )
    };
    let hook = |text| {
        format!(
            "{{exec: {{command: [sh, -c, 'until test -e /ready; do sleep 1; done; echo {text} >>/host/order']}}}}"
        )
    };
    let spec = format!(
        "volumes: [{{name: host, hostPath: {{path: /host-folder}}}}],
         initContainers: [{{{}, restartPolicy: Always, lifecycle: {{postStart: {}}}}}],
         containers: [{{{}, lifecycle: {{postStart: {}, preStop: {}}}}}]",
        container("sidecar"),
        hook("sidecar starts"),
        container("main"),
        hook("main starts"),
        hook("main stops"),
    );
    node.start_pod("hooked", &manifest("hooked", &spec));
    let order = node.run("kubectl delete pod hooked >/dev/null; cat /host-folder/order");
    assert_eq!(order, "sidecar starts\nmain starts\nmain stops\nmain ends\nsidecar ends");
}

fn network(node: &mut Node) {
    node.start_pod("client", &pod("client", "ebb", BUSYBOX));
    node.start_pod("plain", &pod("plain", "runc", BUSYBOX));
    let address = |node: &mut Node, name| {
        node.run(&format!("kubectl get pod {name} -o 'jsonpath={{.status.podIP}}'"))
    };
    let [web, client] = ["web", "client"].map(|name| address(node, name));
    let pages = node.run(&format!(
        "kubectl exec client -- httpd -h /www; kubectl exec web -c sidecar -- wget -qO- {client}
         for pod in client plain; do kubectl exec $pod -- wget -qO- {web}; done
         kubectl port-forward web 8081:81 >/dev/null & await 30 wget -qO- 127.0.0.1:8081/key; kill $!; cat /run/awaited"
    ));
    assert_eq!(pages, "hello\npage\npage\nsesame");
}

fn security_context(node: &mut Node) {
    node.start_pod("confined", &manifest(
        "confined",
        "securityContext: {runAsUser: 1000, runAsGroup: 2000, supplementalGroups: [3000], seccompProfile: {type: RuntimeDefault}},
         containers: [{name: confined, image: BUSYBOX, command: [sleep, 1d], securityContext: {readOnlyRootFilesystem: true,
           allowPrivilegeEscalation: false, capabilities: {drop: [ALL], add: [NET_BIND_SERVICE]}}}]",
    ));
    let seen = node.run(
        "kubectl exec confined -- sh -c 'id -u; id -g; grep -E \"^(CapEff|CapBnd|NoNewPrivs|Seccomp):\" /proc/1/status; touch /tmp/file; unshare -U true; id -G' 2>&1",
    );
    for expected in [
        "1000\n2000\nCapEff:\t0000000000000000\nCapBnd:\t0000000000000400\nNoNewPrivs:\t1\nSeccomp:\t2",
        "Read-only file system",
        "Operation not permitted",
        " 3000",
    ] {
        assert!(seen.contains(expected), "{seen}");
    }
    let spec = "containers: [{name: one, image: BUSYBOX, command: [sleep, 1d], securityContext: {privileged: true}}]";
    node.start_pod("privileged", &manifest("privileged", spec));
    node.run("kubectl exec privileged -- sh -ec 'for name in kmsg net/tun fuse loop-control; do test -c /dev/$name; : </dev/$name; done
        truncate -s 1M /disk; losetup -f /disk'");
}

fn limits(node: &mut Node) {
    // Each round fills the page cache, and then needs that memory for a buffer.
    let filler = |name, mib: u32| {
        manifest(name, &format!(
            "restartPolicy: Never, containers: [{{name: fill, image: BUSYBOX, resources: {{requests: {{cpu: 10m}}, limits: {{memory: 256Mi, cpu: 1}}}},
               command: [sh, -c, 'for round in 1 2 3; do dd if=/dev/zero of=/file bs=1M count=300; dd if=/dev/zero of=/dev/null bs={mib}M count=1 || exit; done']}}]"
        ))
    };
    for (name, mib, reason) in [("within", 245, "Completed"), ("beyond", 270, "OOMKilled")] {
        node.apply(&filler(name, mib));
        await_field(node, name, ".status.containerStatuses[0].state.terminated.reason", reason);
    }
    node.start_pod("huge", &pod("huge", "ebb", BUSYBOX).replace("1Gi", "256Gi"));
    node.start_pod("sized", &pod("sized", "ebb", BUSYBOX).replace("16Mi", "512Mi"));
    let cgroup = node.pod_cgroup("sized");
    let guests = node.run("kubectl -n ebb exec daemonset/ebb -c host -- ebb ls --json");
    let guests: Vec<Value> = serde_json::from_str(&guests).unwrap();
    let guest = guests.iter().find(|guest| guest["pod"]["name"] == "sized").unwrap();
    assert_eq!(guest["memory_bytes"], 1280 << 20);
    assert!((508..=512).contains(&(guest["min_memory_bytes"].as_u64().unwrap() >> 20)), "{guest}");
    assert_eq!(guest["weight"], 7);
    let own = node.run(&format!("sed 's,^0::,/sys/fs/cgroup,' /proc/{}/cgroup", guest["pid"]));
    assert!(own.starts_with(&cgroup), "{own} is not in {cgroup}");
    node.run(
        r#"await 60 sh -c "kubectl get --raw /api/v1/nodes/lab/proxy/metrics/resource | grep -E '^container_memory_working_set_bytes.*\"sized\"} [1-9]'"
           await 60 sh -c "kubectl get --raw /api/v1/nodes/lab/proxy/metrics/resource | grep -E '^pod_memory_working_set_bytes.*\"sized\"} [1-9]'""#,
    );
}

fn memory_volume(node: &mut Node) {
    let container = |name, command, mount| {
        format!(
            "{{name: {name}, image: BUSYBOX, command: [sh, -c, '{command}'], resources: {{limits: {{memory: 64Mi}}}},
              volumeMounts: [{{name: memory, mountPath: /memory, {mount}}}]}}"
        )
    };
    let spec = |first, sub_path| {
        format!(
            "restartPolicy: Never, securityContext: {{runAsUser: 1000, fsGroup: 2000}}, volumes: [{{name: memory, emptyDir: {{medium: Memory, sizeLimit: 50Mi}}}}],
             initContainers: [{}], containers: [{}, {}]",
            container("first", first, ""),
            container("whole", "exec sleep 1d", ""),
            container("part", "exec sleep 1d", sub_path),
        )
    };
    node.start_pod(
        "memory",
        &manifest("memory", &spec("mkdir /memory/a; echo first >/memory/a/file", "subPath: a/b c")),
    );
    let seen = node.run(
        "kubectl exec memory -c part -- sh -c 'echo part >/memory/file'
         kubectl exec memory -c whole -- sh -c 'cd /memory; cat a/file a/b?c/file; stat -c %g a/b?c/file; stat -fc %b .
             dd if=/dev/zero of=file bs=1M count=45 2>/dev/null; exec dd if=/dev/zero of=/dev/null bs=45M count=1' 2>/dev/null || echo $?
         kubectl exec memory -c part -- cat /memory/file",
    );
    assert_eq!(seen, "first\npart\n2000\n12800\n137\npart");

    node.apply(&manifest("link", &spec("ln -s / /memory/link", "subPath: link")));
    await_field(node, "link", ".status.containerStatuses[0].state.terminated.reason", "StartError");
}

fn resize(node: &mut Node) {
    let cgroup = node.pod_cgroup("sized");
    let host_limit = node.run(&format!("cat {cgroup}/memory.max"));
    let patch = |limit| {
        format!(
            r#"kubectl patch pod sized --subresource resize -p '{{"spec": {{"containers": [{{"name": "main", "resources": {{"limits": {{"memory": "{limit}"}}}}}}]}}}}'"#
        )
    };
    node.run(&patch("600Mi"));
    await_field(node, "sized", ".status.containerStatuses[0].resources.limits.memory", "600Mi");
    let limits = node.run(&format!(
        "sleep 5; kubectl exec sized -- cat /sys/fs/cgroup/memory.max; cat {cgroup}/memory.max"
    ));
    assert_eq!(limits, format!("{}\n{host_limit}", 600 << 20));
    node.run(&patch("2Gi"));
    node.run("await 60 sh -c 'kubectl get pod sized -o yaml | grep \"room for\"'; kubectl delete pod sized --grace-period 1");
}

fn refusals(node: &mut Node) {
    let container = "containers: [{name: one, image: BUSYBOX, volumeMounts: [{name: socket, mountPath: /socket}]}],
        volumes: [{name: socket, hostPath: {path: /run/containerd/containerd.sock}}]";
    let large = "containers: [{name: one, image: BUSYBOX, resources: {requests: {memory: 512Mi}}}]";
    node.run("mkdir -p /etc/ebb; echo 'memory = \"256M\"' >/etc/ebb/containerd.toml");
    for (name, spec, cause) in [
        ("host-network", &*format!("hostNetwork: true, {container}"), "(hostNetwork)"),
        ("socket", container, "it is a socket"),
        ("large", large, "requests more memory than the 256"),
    ] {
        node.apply(&manifest(name, spec));
        node.run(&format!("await 90 sh -c 'kubectl describe pod {name} | grep -F \"{cause}\"'; kubectl delete pod {name}"));
    }
    node.run("rm /etc/ebb/containerd.toml");
}

/// A real Prometheus finds the service by the shipped settings, and every panel has data for each grouping.
fn dashboard(node: &mut Node) {
    node.run("systemd-run --quiet --unit prometheus prometheus --config.file /prometheus/kubernetes.yml; sleep 70");
    let dashboard: Value =
        serde_json::from_str(include_str!("../../../../dashboards/grafana/pods.json")).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    for query in targets.map(|target| target["expr"].as_str().unwrap()) {
        for (group, expected) in
            [("node", "lab"), ("namespace", "default"), ("namespace, pod", "web")]
        {
            let query = query.replace("${group:raw}", group).replace("$__rate_interval", "1m");
            let query = query.replace("$node", ".*").replace("$namespace", ".*");
            let reply = node.run(&format!(
                "curl -sS --data-urlencode 'query={query}' 127.0.0.1:9090/api/v1/query"
            ));
            let label = group.rsplit(' ').next().unwrap();
            assert!(reply.contains(&format!("\"{label}\":\"{expected}\"")), "{query}\n{reply}");
        }
    }
    node.run("systemctl stop prometheus");
}

fn restarts(node: &mut Node) {
    const RESTARTS: &str = ".status.containerStatuses[0].restartCount";
    let boot_id = "kubectl exec client -- cat /proc/sys/kernel/random/boot_id";
    let first = node.run(boot_id);
    node.run(&format!("systemctl daemon-reload; systemctl restart containerd; await 60 {boot_id}"));
    assert_eq!(node.run(boot_id), first);

    // A container that ends is started again in the same guest, with a new root.
    node.run("kubectl exec web -c server -- touch /old");
    node.run("ctr -n k8s.io task kill -s KILL $(kubectl get pod web -o 'jsonpath={.status.containerStatuses[0].containerID}' | cut -d / -f 3)");
    await_field(node, "web", RESTARTS, "1");
    node.run("await 60 kubectl exec web -c server -- test ! -e /old -a -e /dev/shm/file");

    node.run("kill -KILL $(ps -A -o pid,args | awk '/pod-vmm [c]lient-/ { print $1 }')");
    await_field(node, "client", RESTARTS, "1");
    node.run(&format!("await 60 {boot_id}"));
    assert_ne!(node.run(boot_id), first);
}

fn deletion(node: &mut Node) {
    node.start_pod("graceful", &manifest(
        "graceful",
        "terminationGracePeriodSeconds: 8, volumes: [{name: host, hostPath: {path: /host-folder}}],
         containers: [{name: one, image: BUSYBOX, volumeMounts: [{name: host, mountPath: /host}],
           command: [sh, -c, 'trap \"while true; do echo >>/host/seconds; sleep 1; done\" TERM; sleep 1d & wait']}]",
    ));
    let seconds: u32 = node
        .run("kubectl delete pod graceful >/dev/null; wc -l </host-folder/seconds")
        .parse()
        .unwrap();
    assert!((7..=9).contains(&seconds), "it had {seconds} s");
    node.run("kubectl delete job,pods --all --grace-period 1");
    node.check_nothing_is_left();
}
