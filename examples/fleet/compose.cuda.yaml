# Gives each replica one GPU. They must be of one architecture, or the replicas' bits and fingerprints differ.
#
#   docker compose -f compose.yaml -f compose.cuda.yaml up --build --wait

services:
  replica-1:
    build: { target: cuda }
    cpus: ${REPLICA_CPUS:-4}
    mem_limit: ${REPLICA_MEMORY:-32g}
    deploy: { resources: { reservations: { devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }] } } }
  replica-2:
    build: { target: cuda }
    cpus: ${REPLICA_CPUS:-4}
    mem_limit: ${REPLICA_MEMORY:-32g}
    deploy: { resources: { reservations: { devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }] } } }
  replica-3:
    build: { target: cuda }
    cpus: ${REPLICA_CPUS:-4}
    mem_limit: ${REPLICA_MEMORY:-32g}
    deploy: { resources: { reservations: { devices: [{ driver: nvidia, device_ids: ["2"], capabilities: [gpu] }] } } }
