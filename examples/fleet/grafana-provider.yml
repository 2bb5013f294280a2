apiVersion: 1

providers:
  - name: samebits
    type: file
    options:
      path: /etc/grafana/dashboards
