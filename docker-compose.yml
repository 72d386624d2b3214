# Three nodes on this machine: docker compose up --wait
#
#   alias broker='BROKER_URL=broker://admin:change-me@127.0.0.1:7670,127.0.0.1:7671,127.0.0.1:7672/ broker'
#
# AMQP is on ports 5672 to 5674, and the web page on 15672 to 15674. To use other credentials, set
# BROKER_DEFAULT_USER, BROKER_DEFAULT_PASSWORD and BROKER_CLUSTER_SECRET before the first start.
# deploy/compose.tls.yml adds TLS.
name: mini-broker

x-node: &node
  build:
    context: .
    dockerfile: deploy/Dockerfile
    args: [BASE_IMAGE]
  restart: unless-stopped
  stop_grace_period: 30s

x-settings: &settings
  BROKER_PEERS: node1:7670,node2:7670,node3:7670
  BROKER_CLUSTER_SECRET: ${BROKER_CLUSTER_SECRET:-change-this-secret}
  BROKER_CLUSTER_SECRET_PREVIOUS: ${BROKER_CLUSTER_SECRET_PREVIOUS:-}
  # Not `guest`, who may connect over loopback only: a published port is not loopback in here.
  BROKER_DEFAULT_USER: ${BROKER_DEFAULT_USER:-admin}
  BROKER_DEFAULT_PASSWORD: ${BROKER_DEFAULT_PASSWORD:-change-me}
  # For the image's health check, `broker status`, and for `docker compose exec`.
  BROKER_URL: broker://${BROKER_DEFAULT_USER:-admin}:${BROKER_DEFAULT_PASSWORD:-change-me}@127.0.0.1:7670/

services:
  node1:
    <<: *node
    environment:
      <<: *settings
      BROKER_NAME: node1
      BROKER_ADVERTISE: node1:7670
    ports: ["127.0.0.1:7670:7670", "127.0.0.1:5672:5672", "127.0.0.1:15672:15672"]
    volumes: ["node1:/var/lib/broker"]
  node2:
    <<: *node
    environment:
      <<: *settings
      BROKER_NAME: node2
      BROKER_ADVERTISE: node2:7670
    ports: ["127.0.0.1:7671:7670", "127.0.0.1:5673:5672", "127.0.0.1:15673:15672"]
    volumes: ["node2:/var/lib/broker"]
  node3:
    <<: *node
    environment:
      <<: *settings
      BROKER_NAME: node3
      BROKER_ADVERTISE: node3:7670
    ports: ["127.0.0.1:7672:7670", "127.0.0.1:5674:5672", "127.0.0.1:15674:15672"]
    volumes: ["node3:/var/lib/broker"]
  # One address for all three nodes: docker compose --profile proxy up --wait
  haproxy:
    profiles: [proxy]
    image: haproxy:2.6-alpine
    restart: unless-stopped
    depends_on: [node1, node2, node3]
    environment: { FOLLOW_DNS: 1 }
    ports: ["127.0.0.1:7680:7670", "127.0.0.1:5680:5672", "127.0.0.1:15680:15672"]
    volumes: ["./deploy/haproxy:/usr/local/etc/haproxy:ro"]

volumes:
  node1:
  node2:
  node3:
