global:
  scrape_interval: 5s

scrape_configs:
  - job_name: samebits
    static_configs:
      - targets: ["replica-1:8000", "replica-2:8000", "replica-3:8000"]
  - job_name: router
    static_configs:
      - targets: ["router:29000"]
