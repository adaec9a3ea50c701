global:
  scrape_interval: 5s

scrape_configs:
  # The service's name has an address for each replica.
  - job_name: whisperq
    dns_sd_configs:
      - names: [worker]
        type: A
        port: 9090
        refresh_interval: 5s
