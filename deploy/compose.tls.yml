# The same three nodes with TLS, and the certificates from the recipe in docs/access-control.md:
#
#   docker compose -f docker-compose.yml -f deploy/compose.tls.yml up --wait

x-node: &node
  environment:
    BROKER_TLS_CERT: /etc/broker/tls/tls.crt
    BROKER_TLS_KEY: /etc/broker/tls/tls.key
    BROKER_TLS_CA: /etc/broker/tls/ca.crt
    BROKER_TLS_OPTIONAL: ${BROKER_TLS_OPTIONAL:-}
    # For the image's health check, so the certificate must name 127.0.0.1.
    BROKER_URL: brokers://${BROKER_DEFAULT_USER:-admin}:${BROKER_DEFAULT_PASSWORD:-change-me}@127.0.0.1:7670/
    BROKER_CA_FILE: /etc/broker/tls/ca.crt
  # The directory, since a file that is mounted alone does not follow its replacement.
  volumes: ["./tls/node:/etc/broker/tls:ro"]

services:
  node1: *node
  node2: *node
  node3: *node
  haproxy:
    environment: { TLS_CA: /etc/broker/ca.crt }
    volumes: ["./tls/node/ca.crt:/etc/broker/ca.crt:ro"]
