# docker compose -f infra/compose.yaml up --build
name: clickloom

x-clickloom: &clickloom
  image: clickloom:0.2.0
  pull_policy: never
  init: true
  restart: unless-stopped
  stop_grace_period: 60s
  cap_drop: [ALL]
  environment:
    CLICKLOOM_KAFKA__BOOTSTRAP_SERVERS: kafka:9092
    CLICKLOOM_COUNTERS__SHARED_FOLDER: /tables
  volumes:
    - project:/project
    - tables:/tables
  depends_on:
    init: {condition: service_completed_successfully}

services:
  kafka:
    image: apache/kafka:4.1.1
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_NUM_PARTITIONS: 4
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: [CMD, bash, -c, "</dev/tcp/localhost/9092"]
      interval: 5s
      retries: 24

  init:
    <<: *clickloom
    build: {context: .., dockerfile: infra/Dockerfile}
    command: [clickloom, init]
    restart: "no"
    depends_on:
      kafka: {condition: service_healthy}

  traffic:
    <<: *clickloom
    command: [clickloom, simulate, --kafka, --impressions, "2000000", --rate, "200"]
    restart: "no"

  worker:
    <<: *clickloom
    command: [clickloom, worker, --metrics-host, 0.0.0.0, --metrics-port, "9464"]

  trainer:
    <<: *clickloom
    command: [clickloom, train, --every, 10m, --metrics-host, 0.0.0.0, --metrics-port, "9464"]

  feast:
    <<: *clickloom
    command: [feast, serve, --host, 0.0.0.0, --port, "6566"]
    ports: ["127.0.0.1:6566:6566"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - ./prometheus:/etc/prometheus:ro
    ports: ["127.0.0.1:9090:9090"]

volumes:
  kafka:
  project:
  # Readers map the worker's tables, so all mount the same memory.
  tables:
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=1g,uid=10001,gid=10001,mode=0750"}
