#!/bin/sh
# Functions for the scripts of the test under containerd.

await() {
    for _ in $(seq 100); do
        "$@" 2>/dev/null && return
        sleep 0.2
    done
    "$@"
}

start_containerd() {
    printf '%s\n' 'version = 2' 'disabled_plugins = ["io.containerd.grpc.v1.cri"]' >/containerd.toml
    containerd --config /containerd.toml --log-level warn >>/containerd.log 2>&1 &
    echo $! >/containerd.pid
    await test -S /run/containerd/containerd.sock
    ctr events >>/events 2>&1 &
}

stop_containerd() {
    kill -KILL "$(cat /containerd.pid)"
    rm /run/containerd/containerd.sock
}

# The shell would run BusyBox's own, which has no namespaces.
ip() {
    /bin/ip "$@"
}

run() {
    ctr run --runtime io.containerd.ebb.v2 "$@"
}

# Runs a container in the pod whose sandbox is the task `pod`.
member() {
    namespaces=/proc/$(pid_of pod)/ns
    run --annotation io.kubernetes.cri.container-type=container --annotation io.kubernetes.cri.sandbox-id=pod \
        --with-ns "network:$namespaces/net" --with-ns "ipc:$namespaces/ipc" "$@"
}

# in_task TASK WORD...
in_task() {
    task=$1
    shift
    ctr task exec --exec-id further "$task" sh -c "$*"
}

pid_of() {
    ctr task ls | awk -v task="$1" '$1 == task { print $2 }'
}

state() {
    ctr task ls | awk -v task="$1" '$1 == task { print $3 }'
}

has_state() {
    [ "$(state "$1")" = "$2" ]
}

is_clean() {
    ! {
        grep -las 'pod-vm[m]\|shim-eb[b]' /proc/[0-9]*/cmdline
        find /run/ebb /run/containerd/s /sys/fs/cgroup/default -mindepth 1 \( -type d -o ! -path '/sys/*' \)
        grep containerd /proc/mounts
    } | grep . >&2
}

check_nothing_is_left() {
    await is_clean
}
