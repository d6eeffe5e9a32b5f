#!/bin/sh
# Starts a control plane and a kubelet, and waits until the node takes pods.
echo 'secret,admin,1,system:masters' >/tokens.csv
mkdir -p /root/.kube
cat >/root/.kube/config <<'END'
---
{apiVersion: v1, kind: Config, current-context: lab, contexts: [{name: lab, context: {cluster: lab, user: admin}}],
 clusters: [{name: lab, cluster: {server: "https://127.0.0.1:6443", insecure-skip-tls-verify: true}}],
 users: [{name: admin, user: {token: secret}}]}
END
# The thresholds for eviction are the defaults.
cat >/kubelet.yaml <<'END'
---
{apiVersion: kubelet.config.k8s.io/v1beta1, kind: KubeletConfiguration, cgroupDriver: systemd, failSwapOn: false,
 makeIPTablesUtilChains: false, syncFrequency: 10s, authorization: {mode: AlwaysAllow},
 authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}}
END

start() {
    systemd-run --quiet --unit "$1" "$@"
}

start etcd --data-dir /var/lib/etcd --logger zap --log-level error
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir /certificates --token-auth-file /tokens.csv \
    --service-account-issuer lab --service-account-key-file /accounts.key --service-account-signing-key-file /accounts.key \
    --service-cluster-ip-range 10.96.0.0/24 --allow-privileged --kubelet-preferred-address-types InternalIP
await 60 kubectl get --raw /readyz
start kube-controller-manager --kubeconfig /root/.kube/config --leader-elect=false --secure-port 0 \
    --root-ca-file /certificates/apiserver.crt --controllers \
    daemonset,job,serviceaccount,root-ca-cert-publisher,nodelifecycle,garbagecollector,namespace
start kube-scheduler --kubeconfig /root/.kube/config --leader-elect=false --secure-port 0
start kubelet --kubeconfig /root/.kube/config --config /kubelet.yaml --node-ip 192.0.2.1 \
    --container-runtime-endpoint unix:///run/containerd/containerd.sock
await 60 kubectl wait --for condition=Ready node/lab
await 60 kubectl get serviceaccount default
