//! The shim under a real containerd, through `ctr`. `integration-tests/run kubernetes` has the rest.

use std::fs;

use ebb_integration_tests::lab::{self, Clock, Lab, Shell};
use ebb_integration_tests::{TIMEOUT, containerd};

use crate::image::archives::{Item, docker_archive, tar};

/// The functions that the scripts use.
const PRELUDE: &str = include_str!("prelude.sh");

struct Host(Shell);

impl Host {
    fn start() -> Self {
        let mut lab = Lab { clock: Clock::TEST, disk_mib: Some(2048), ..Lab::default() };
        containerd::provide(&mut lab);
        lab.root.add_programs(&["ip", "tc", "script", "curl"]);
        lab.root.install_kernel(lab.root.kernel());
        let busybox = fs::read(lab::packaged("busybox", "busybox")).unwrap();
        let layers = [
            tar(&[("bin/busybox", Item::File(&busybox)), ("deleted", Item::File(b""))]),
            tar(&[("bin/sh", Item::Symlink("busybox")), (".wh.deleted", Item::File(b""))]),
        ];
        lab.root.add("/image.tar", docker_archive(&layers, |_| {}));
        lab.root.add("/prelude", PRELUDE);
        lab.root.add("/etc/ebb/containerd.toml", "memory = '256M'");
        let mut host = Self(lab.start());
        host.run(&format!(
            "load {}; mkdir /dev/pts; mount -t devpts devpts /dev/pts; ln -s ebb /bin/containerd-shim-ebb-v2; start_containerd
             ctr image import --index-name image /image.tar",
            containerd::MODULES.join(" ")
        ));
        host
    }

    #[track_caller]
    fn run(&mut self, script: &str) -> String {
        let ended = self.0.try_run(&format!(". /prelude\n{script}"), TIMEOUT);
        let log = (ended.status != Some(0)).then(|| self.0.run("tail -n 20 /containerd.log"));
        assert!(log.is_none(), "{script}\n{}{}{}", ended.stdout, ended.stderr, log.unwrap());
        ended.stdout
    }
}

#[test]
fn lab_tasks_and_pods_run_under_containerd_and_leave_nothing_behind() {
    let mut host = Host::start();
    streams_and_status(&mut host);
    life_of_a_task(&mut host);
    end_while_containerd_is_down(&mut host);
    pod(&mut host);
}

fn streams_and_status(host: &mut Host) {
    let output = host.run(
        "run --rm --memory-limit 268435456 image streams sh -c 'seq 200000; echo error >&2; mknod /dev/disk b 254 0
             cat /dev/disk; exit 7' 2>/errors >/output || echo status $?
         seq 200000 | cmp - /output; cat /errors
         run --rm --net-host image refused sh 2>&1 | grep -o 'does not support.*(hostNetwork)'",
    );
    let refusal = "does not support the host's network (hostNetwork)";
    assert_eq!(
        output,
        format!(
            "status 7\nerror\ncat: can't open '/dev/disk': Operation not permitted\n{refusal}\n"
        )
    );
}

fn life_of_a_task(host: &mut Host) {
    let output = host.run(
        r#"run -d image task sh -c 'trap "echo kept >/file; exit 9" USR1; yes & while true; do sleep 0.1; done'
           echo input | in_task task cat; in_task task head -c 250000 /dev/zero | (sleep 8; wc -c)
           sleep 5 | script -qec 'stty rows 30 cols 90; ctr task exec -t --exec-id terminal task sh -c "sleep 1; tty; stty size"' /dev/null | tr -d '\r\0'
           ctr task pause task; state task; ctr task resume task
           ctr task metrics task | awk '$1 == "pids.current" && $2 > 1 || $1 == "memory.usage" && $2 > 0 { print $1 }'
           curl -sS --unix-socket /run/ebb/task-*.sock -X PATCH -d '{"state": "Paused"}' localhost/vm
           timeout 5 ctr task metrics task 2>&1 | grep -o 'no metrics'; ebb resume "$(ebb ls -q)" >/dev/null
           ebb exec "$(ebb ls -q)" true 2>&1 | grep -o 'with kubectl or ctr'
           stop_containerd; start_containerd; state task
           ctr task kill -s USR1 task; await has_state task STOPPED; ctr task rm task 2>&1 | grep -o 'code [0-9]*'
           check_nothing_is_left; grep -o ' /tasks/[a-z-]*' /events | sort -u | xargs"#,
    );
    let events = "create delete exec-added exec-started exit paused resumed start";
    let events: Vec<_> = events.split(' ').map(|name| format!("/tasks/{name}")).collect();
    let expected = "input\n250000\n/dev/pts/0\n30 90\nPAUSED\npids.current\nmemory.usage\nno metrics\nwith kubectl or ctr\nRUNNING\ncode 9";
    assert_eq!(output, format!("{expected}\n{}\n", events.join(" ")));

    // What the task has written to its root is in its snapshot, so it is there at the next start.
    let output = host.run(
        "ctr task start -d --null-io task; in_task task cat /file
         kill -KILL $(pid_of task); await has_state task STOPPED; ctr task rm task 2>&1 | grep -o 'code [0-9]*'
         check_nothing_is_left",
    );
    assert_eq!(output, "kept\ncode 137\n");
}

/// The output is more than a FIFO holds.
fn end_while_containerd_is_down(host: &mut Host) {
    let output = host.run(
        r#"mkdir /signals /fifos
           run -d --fifo-dir /fifos --mount type=bind,src=/signals,dst=/signals,options=rbind image late sh -c \
               'until test -e /signals/go; do sleep 0.1; done; seq 20000; exit 3'
           stop_containerd; touch /signals/go; sleep 5; start_containerd; await has_state late STOPPED
           timeout 5 head -n 20000 /fifos/*/late-stdout | tail -n 1; ctr task rm late 2>&1 | grep -o 'code [0-9]*'
           check_nothing_is_left"#,
    );
    assert_eq!(output, "20000\ncode 3\n");
}

/// The annotations and namespaces are those that containerd's CRI plugin would give.
fn pod(host: &mut Host) {
    let output = host.run(
        r#"ip netns add pod; ip link add outer type veth peer name inner netns pod; ip link set outer up
           ip address add 10.0.0.1/24 dev outer; ip -n pod address add 10.0.0.2/32 dev inner; ip -n pod link set inner up
           ip -n pod link set lo up; ip -n pod route add 10.0.0.1 dev inner; ip -n pod route add default via 10.0.0.1
           mkdir /volume; echo page >/volume/index.html
           run -d --null-io --annotation io.kubernetes.cri.container-type=sandbox --with-ns network:/run/netns/pod image pod sh -c 'sleep 1d'
           member -d --null-io --mount type=bind,src=/volume,dst=/www,options=rbind:ro image server sh -c 'exec httpd -f -h /www'
           await wget -qO- 10.0.0.2; ip netns exec pod wget -qO- 127.0.0.1
           member --rm --seccomp image second sh -c 'grep -o "^overlay / .*/image1" /proc/mounts; ip route | head -n 1
               test ! -e /deleted -a ! -e /www; wget -qO- 127.0.0.1; grep Seccomp: /proc/self/status'
           member --rm --memory-limit 16777216 image greedy sh -c 'exec dd if=/dev/zero of=/dev/null bs=32M' || echo status $?
           grep -o '/tasks/oom.*' /events
           kill -KILL $(pidof containerd-shim-ebb-v2); check_nothing_is_left; /bin/tc -n pod qdisc | grep -c ingress || true"#,
    );
    let inside = "overlay / overlay rw,relatime,lowerdir=/image1\ndefault via 10.0.0.1 dev inner \npage\nSeccomp:\t2";
    assert_eq!(
        output,
        format!(
            "page\npage\n{inside}\nstatus 137\n/tasks/oom {{\"container_id\":\"greedy\"}}\n0\n"
        )
    );
}
