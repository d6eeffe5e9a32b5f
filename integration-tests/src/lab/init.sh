#!/bin/sh
# The first process of the lab host and of its Linux guests: sets the machine up. serve.sh is
# appended to it.
export PATH=/bin:/usr/bin
/bin/busybox mkdir -p /proc /sys /dev /tmp /run
/bin/busybox mount -t proc proc /proc
/bin/busybox --install -s /bin
mount -t sysfs sysfs /sys
grep -q ' /dev ' /proc/mounts || mount -t devtmpfs devtmpfs /dev
# The options are those that systemd mounts with.
mount -t cgroup2 -o nsdelegate,memory_recursiveprot cgroup2 /sys/fs/cgroup
mount -t tmpfs -o size=100% tmpfs /tmp
mount -t tmpfs tmpfs /run
ip link set lo up
# KVM keeps the TSC's frequency from the moment that it is loaded. If Linux refines that upwards afterwards, the TSC
# of every vCPU stands still.
if grep -q kvm /modules/at-boot; then
    while grep -q tsc-early /sys/devices/system/clocksource/clocksource0/current_clocksource; do sleep 0.05; done
fi
xargs load </modules/at-boot

if [ -e /switch-to-root-disk ]; then
    mkdir /disk
    until mount -t ext4 "$(sed 's/.*root=\([^ ]*\).*/\1/' /proc/cmdline)" /disk; do sleep 1; done
    exec switch_root /disk /init
fi

if [ -e /before-systemd ]; then
    sh -e /before-systemd
    exec /lib/systemd/systemd --show-status=no
fi

# Ctrl-Alt-Del, once a test has set kernel.ctrl-alt-del to 0.
trap 'echo "shutting down"; reboot -f' INT
stty raw -echo
