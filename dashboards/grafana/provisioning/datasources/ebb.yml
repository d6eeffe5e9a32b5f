# Leave this out if Grafana has a Prometheus data source already: the dashboards work with any.
apiVersion: 1
datasources:
  - name: ebb
    uid: ebb-prometheus
    type: prometheus
    access: proxy
    url: http://localhost:9090
    jsonData:
      # Keep this equal to scrape_interval, since Grafana sizes its rate windows by it.
      timeInterval: 15s
