#!/bin/sh
# Starts containerd, with a registry on loopback that stands for every other, and a CNI bridge.
ip link add node0 type veth peer name node1
ip address add 192.0.2.1/24 dev node0
ip link set node0 up
ip link set node1 up
ip route add default dev node0
mount --make-rshared /
tar -xf /apparmor.tar -C /
mkdir -p /etc/apparmor.d/tunables/home.d /etc/apparmor.d/tunables/xdg-user-dirs.d /etc/apparmor /var/cache/apparmor
: >/etc/apparmor/parser.conf
: >/etc/resolv.conf
ln -s xtables-legacy-multi /usr/sbin/iptables

mkdir -p /etc/containerd /etc/cni/net.d /images
cat >/etc/containerd/config.toml <<'END'
version = 2

[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:1"
  cni.bin_dir = "/usr/lib/cni"
  registry.mirrors."*".endpoint = ["http://127.0.0.1:5000"]

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  options.SystemdCgroup = true
END
cat >/etc/cni/net.d/pods.conflist <<'END'
{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {"type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true,
   "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.88.0.0/16"}]], "routes": [{"dst": "0.0.0.0/0"}]}},
  {"type": "portmap", "capabilities": {"portMappings": true}}]}
END
cat >/registry.yml <<'END'
{version: 0.1, log: {level: error, accesslog: {disabled: true}}, http: {addr: "127.0.0.1:5000"},
 storage: {filesystem: {rootdirectory: /images/registry}}}
END
systemd-run --quiet --unit registry docker-registry serve /registry.yml
systemctl start containerd
tar -xf /images.tar -C /images
