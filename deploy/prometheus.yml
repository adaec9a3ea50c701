global:
  scrape_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  # The service's name has an address for each replica.
  - job_name: whisperq
    dns_sd_configs:
      - names: [worker]
        type: A
        port: 9090
        refresh_interval: 5s
  - job_name: whisperq-gateway
    dns_sd_configs:
      - names: [gateway]
        type: A
        port: 8000
        refresh_interval: 5s
