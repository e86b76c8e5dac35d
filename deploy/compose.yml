# docker compose -f deploy/compose.yml up
# docker compose -f deploy/compose.yml exec seawall seawall ctl open
services:
  seawall:
    build: { context: .., dockerfile: deploy/Dockerfile }
    ports: ["8080:8080", "127.0.0.1:9090:9090"]
    configs: [{ source: seawall, target: /etc/seawall/seawall.toml }]
    volumes: ["state:/var/lib/seawall"]
    stop_grace_period: 35s

  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    volumes: ["redis:/data"]

  # Put your service here.
  app:
    image: python:3-alpine
    command: [python3, -m, http.server, "3000", --directory, /srv]
    deploy: { replicas: 2 }

configs:
  seawall:
    content: |
      listen = "0.0.0.0:8080"
      admin = "0.0.0.0:9090"
      redis.url = "redis://redis:6379"

      [upstream.app]
      endpoints = ["app:3000"]

      [[route]]
      upstream = "app"

volumes:
  state:
  redis:
