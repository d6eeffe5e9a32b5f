# The --metrics-addr of each host's `ebb host`. Prometheus notices changes here without a reload.
- targets:
    - host1.example.com:9464
    - host2.example.com:9464
