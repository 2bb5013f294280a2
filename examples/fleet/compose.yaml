# Three replicas with a shared store, behind vllm-router. docs/containers.md describes it.
#
#   SAMEBITS_API_KEY=... docker compose up --build --wait
#
# Only the gateway and Grafana publish a port. The others authenticate nobody, so keep them on this network.
# Services stop in the reverse order of `depends_on`, so requests finish, and the store takes the last writes.

name: samebits

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local  # Unlike the default driver, it rotates its files.

x-replica: &replica
  <<: *confined
  build: { context: ../.., target: cpu }
  command: ["${MODEL:-Qwen/Qwen3.5-0.8B}", --port, "8000", --store, "valkey://valkey:6379"]
  environment: [HF_TOKEN]
  volumes: ["cache:/cache"]
  tmpfs: [/tmp]
  # A replica takes its threads and the sizes of its pools from these. Without them, each would plan for the whole machine.
  cpus: ${REPLICA_CPUS:-2}
  mem_limit: ${REPLICA_MEMORY:-8g}
  stop_grace_period: 45s
  depends_on: [valkey]

services:
  replica-1: *replica
  replica-2: *replica
  replica-3: *replica

  valkey:
    <<: *confined
    image: valkey/valkey:9.1-alpine
    user: valkey
    command: [valkey-server, --save, "", --maxmemory, "${STORE_MEMORY:-8gb}", --maxmemory-policy, allkeys-lru]

  router:
    <<: *confined
    build: { context: ../.., target: router }
    command: >-
      --host 0.0.0.0 --port 8000 --prometheus-host 0.0.0.0 --prometheus-port 29000
      --worker-urls http://replica-1:8000 http://replica-2:8000 http://replica-3:8000
      --policy cache_aware --balance-abs-threshold 4
      --cb-failure-threshold 1 --cb-timeout-duration-secs 5
      --health-check-interval-secs 1 --health-failure-threshold 2 --worker-startup-check-interval 1
    stop_grace_period: 45s
    depends_on:
      replica-1: { condition: service_healthy }
      replica-2: { condition: service_healthy }
      replica-3: { condition: service_healthy }

  gateway:
    <<: *confined
    image: haproxy:3.2-alpine
    environment:
      SAMEBITS_API_KEY: ${SAMEBITS_API_KEY:?choose the key that clients must send}
      LISTEN: ":8000"
      ROUTER: router:8000
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]
    stop_grace_period: 45s
    depends_on:
      router: { condition: service_healthy }

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.13.2
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:13.2.3
    read_only: false
    environment:
      # There are no accounts: whoever reaches the port may look, and change nothing.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/samebits.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    volumes:
      - ./grafana-datasource.yml:/etc/grafana/provisioning/datasources/samebits.yml:ro
      - ./grafana-provider.yml:/etc/grafana/provisioning/dashboards/samebits.yml:ro
      - ./grafana-dashboard.json:/etc/grafana/dashboards/samebits.json:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]

volumes:
  cache:
  grafana:
  prometheus:
