# ebb on every node of a cluster. docs/kubernetes.md explains it.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: ebb
handler: ebb
overhead:
  # What an idle pod costs its node, with its VMM and its shim. docs/performance.md has the measurement.
  podFixed:
    memory: 14Mi
---
apiVersion: v1
kind: Namespace
metadata:
  name: ebb
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ebb
  namespace: ebb
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ebb
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ebb
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      tolerations:
        - operator: Exists
      # The service is needed most when memory is short, so the kubelet must not evict it.
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      # The installation reaches the node's files through its first process, and the service measures the VMMs.
      hostPID: true
      initContainers:
        - name: install
          image: localhost/ebb-node:0.1.0
          args: [install-shim, --kernel=/kernel.deb]
          securityContext:
            privileged: true
      containers:
        - name: host
          image: localhost/ebb-node:0.1.0
          # The threshold is the kubelet's evictionHard or evictionSoft for memory.available, whichever is higher.
          args: [host, --eviction-threshold=100M, --metrics-addr=0.0.0.0:9464]
          ports:
            - name: metrics
              containerPort: 9464
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            privileged: true
          volumeMounts:
            - name: sockets
              mountPath: /run/ebb
      volumes:
        - name: sockets
          hostPath:
            path: /run/ebb
            type: DirectoryOrCreate
