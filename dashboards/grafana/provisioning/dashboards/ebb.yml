apiVersion: 1
providers:
  - name: ebb
    folder: ebb
    type: file
    options:
      # Grafana loads every *.json below this path, so provisioning/ must hold only YAML.
      path: /usr/share/ebb/dashboards/grafana
