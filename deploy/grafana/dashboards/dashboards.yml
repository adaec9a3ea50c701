apiVersion: 1
providers:
  - { name: whisperq, type: file, options: { path: /etc/grafana/provisioning/dashboards } }
