# Runs benchd with Prometheus, Alertmanager, an OpenTelemetry Collector, Tempo and Grafana.
#   To probe the built-in simulator:  docker compose up -d
#   To probe your own server:         BENCHD_TARGET=http://host:8000 docker compose up -d
# Then open Grafana at http://127.0.0.1:3000. See docs/deployment.md for more options.
name: benchd

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  logging: {driver: json-file, options: {max-size: 10m, max-file: "3"}}

x-benchd: &benchd
  <<: *service
  build: {context: ., dockerfile: deploy/Dockerfile}
  read_only: true
  cap_drop: [ALL]

services:
  benchd:
    <<: *benchd
    # The --energy flag is part of the default value of BENCHD_TARGET. Setting BENCHD_TARGET drops
    # the flag, so the simulator's energy is never attributed to a real server.
    command: >-
      run --listen=0.0.0.0:9788
      --target='${BENCHD_TARGET:-http://simulator:8000' --energy='http://simulator:8000/dcgm/metrics}'
      ${BENCHD_TOKEN:+--token-env=BENCHD_TOKEN}
      ${BENCHD_NOTIFY:+--notify-env=BENCHD_NOTIFY --web-external-url=http://127.0.0.1:9788}
      ${BENCHD_FLAGS:-}
    environment:
      BENCHD_TOKEN: ${BENCHD_TOKEN:-}
      BENCHD_NOTIFY: ${BENCHD_NOTIFY:-}
      OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4318
      OTEL_METRICS_EXPORTER: none # Prometheus scrapes the metrics, so OTLP carries only traces
    extra_hosts: ["host.docker.internal:host-gateway"]
    ports: ["127.0.0.1:9788:9788"]
    volumes: ["benchd:/var/lib/benchd"]
    stop_grace_period: 15s
    depends_on:
      simulator: {condition: service_healthy}

  simulator:
    <<: *benchd
    command: simulate --listen=0.0.0.0:8000
    # Published on 9789, because a real server on this host is likely to be using port 8000.
    ports: ["127.0.0.1:9789:8000"]
    healthcheck:
      test: [CMD, python3, -c, "import socket; socket.create_connection(('127.0.0.1', 8000))"]
      interval: 5s
      start_period: 1m

  prometheus:
    <<: *service
    image: prom/prometheus:v3.15.1
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --enable-feature=exemplar-storage
      - --web.external-url=http://127.0.0.1:9090
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/compose/prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ./deploy/rules:/etc/rules:ro
      - prometheus:/prometheus

  alertmanager:
    <<: *service
    image: prom/alertmanager:v0.34.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yaml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
      - --web.external-url=http://127.0.0.1:9093
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ./deploy/alertmanager.yaml:/etc/alertmanager/alertmanager.yaml:ro
      - ./deploy/alertmanager-slack.tmpl:/etc/alertmanager/alertmanager-slack.tmpl:ro
      - alertmanager:/alertmanager

  collector:
    <<: *service
    image: otel/opentelemetry-collector:0.159.0
    command: [--config=/etc/collector.yaml]
    volumes: ["./deploy/compose/collector.yaml:/etc/collector.yaml:ro"]

  tempo:
    <<: *service
    image: grafana/tempo:2.10.8
    command: [-config.file=/etc/tempo.yaml]
    volumes:
      - ./deploy/compose/tempo.yaml:/etc/tempo.yaml:ro
      - tempo:/var/tempo

  grafana:
    <<: *service
    image: grafana/grafana:13.2.4
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # anonymous users get the Viewer role
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/fleet.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_AUTO_UPDATE: "false" # keep the image's data source plugin versions
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/compose/grafana-datasources.yaml:/etc/grafana/provisioning/datasources/benchd.yaml:ro
      - ./deploy/compose/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/benchd.yaml:ro
      - ./dashboards:/etc/dashboards:ro
      - grafana:/var/lib/grafana

  dcgm-exporter:
    <<: *service
    profiles: [gpu]
    image: nvcr.io/nvidia/k8s/dcgm-exporter:4.5.2-4.8.1-ubuntu22.04
    environment:
      DCGM_EXPORTER_COLLECTORS: /etc/dcgm-exporter/benchd.csv
      DCGM_EXPORTER_INTERVAL: "1000" # milliseconds; benchd reads the exporter once per second
    volumes: ["./deploy/compose/dcgm-counters.csv:/etc/dcgm-exporter/benchd.csv:ro"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes: {benchd: {}, prometheus: {}, alertmanager: {}, tempo: {}, grafana: {}}
