rule_files: [alerts.yml]
scrape_configs:
  - job_name: endpoint
    scrape_interval: 30s
    scheme: https
    authorization: { credentials_file: hub-token } # of a token that may call the endpoint
    static_configs:
      - targets: [YOUR-ENDPOINT]
