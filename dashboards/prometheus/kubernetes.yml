# For a Prometheus in a cluster that has ebb's DaemonSet. It must be allowed to list the pods of the namespace ebb.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: ebb
    kubernetes_sd_configs:
      - role: pod
        namespaces:
          names: [ebb]
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_container_port_name]
        regex: metrics
        action: keep
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: node
      # The other dashboards and the alerts then name a node too, and not the address of its service's pod.
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: instance
