#!/bin/busybox sh
# shellcheck shell=dash
# Prints what a job finds of its environment, as a line `NAME: VALUE` for each probe.
# shellcheck disable=SC2016

probe() {
    printf '%s: %s\n' "$1" "$(eval "$2" 2>&1 | tr -s '\t\n' '  ')"
}

# The type of the file system that is mounted on a path, and its restrictions.
mounted() {
    awk -v path="$1" '$2 == path { last = $3 "," $4 } END { print last }' /proc/mounts |
        tr , '\n' | grep -xE '[a-z0-9]+' | grep -vE 'atime|inode64|nsdelegate|discard'
}

status() {
    awk -v name="$1:" '$1 == name { print $2 }' /proc/1/status
}

probe pid 'echo $$ $PPID'
probe session 'cut -d " " -f 5-7 /proc/1/stat'
probe processes 'cat /proc/[0-9]*/cmdline | tr "\0" " " | grep -ciE "init|kthread"'
echo 'output of pid 1: reached' >/proc/1/fd/1
echo '/dev/stdout: reached' >/dev/stdout
probe 'standard input' 'cat; tty'
probe descriptors 'ls /proc/self/fd'
probe signals 'status SigBlk; grep SigIgn /proc/self/status'
probe 'oom score' 'cat /proc/self/oom_score_adj'
probe capabilities 'status CapEff'
probe 'bounding set' 'status CapBnd'
probe 'no new privileges' 'status NoNewPrivs'
probe seccomp 'status Seccomp'

probe user 'id -u; id -g; id -G | tr " " "\n" | sort -un'
probe umask umask
probe 'working directory' pwd
probe variables 'env | sort'
for limit in 'open files' 'core file size' 'stack size' 'locked memory' processes 'file size'; do
    probe "limit on $limit" "grep '^Max $limit' /proc/1/limits | cut -c 27-68"
done

probe 'host name' 'hostname; cat /etc/hostname'
probe 'own address' 'ip -4 -o address show dev eth0 | grep -c " $(hostname -i)/"'
probe /etc/hosts 'grep -E "localhost|ip6-" /etc/hosts | sed "s/::0/::/"'
probe /etc/resolv.conf 'grep -q ^nameserver /etc/resolv.conf && echo has a server'
probe 'default route' 'ip route | grep -c "^default via .* dev eth0"'
probe loopback 'cat /sys/class/net/lo/flags'
probe 'port 80' 'httpd -p 80 -h /usr/share && wget -qO - 127.0.0.1/numbers | tail -n 1; killall httpd'
for name in ipv4/ip_unprivileged_port_start ipv4/ping_group_range ipv4/ip_local_port_range core/somaxconn; do
    probe "net/$name" "cat /proc/sys/net/$name"
done

for path in / /proc /sys /sys/fs/cgroup /dev /dev/pts /dev/shm /dev/mqueue /data; do
    probe "mount $path" "mounted $path"
done
probe 'writable sysctls' 'grep -c " /proc/sys proc ro" /proc/mounts'
probe 'size of /dev/shm' 'df /dev/shm | awk "END { print \$2 }"'
for name in null zero full random urandom tty shm mqueue pts/ptmx; do
    probe "/dev/$name" "stat -Lc '%F %a %u %t:%T' /dev/$name"
done
probe /dev/ptmx 'stat -Lc "%F %a %t:%T" /dev/ptmx'
for path in /dev/fd /dev/stdin /dev/stderr /dev/core /etc/mtab; do
    probe "link $path" "readlink $path"
done
probe 'other devices' 'test -e /dev/kmsg && echo some'
probe /.dockerenv 'test -e /.dockerenv && echo exists'
probe /tmp 'stat -c %a /tmp'
probe root 'stat -c "%a %u" /'
probe 'device numbers' 'touch /home/app/new; stat -c %d / /bin /bin/busybox /usr/share/numbers /home/app/new | sort -u | wc -l'
probe 'du -x' 'du -xa /usr | cut -f 2'
probe volume 'stat -c "%a %u:%g" /data /data/seed /empty; cat /data/seed; touch /data/new'
