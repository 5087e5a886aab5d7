# A gateway in the cluster, for a hosted control plane or any other client that has a certificate from
# `hookway certs issue`.
#
#   that client -> the Service hookway-egress, port 8131 -> the Deployment, port 8131 (CONNECT in mutual TLS)
#   each node's agent -> each pod of the Deployment, port 15443 (mutual TLS)
gateway:
  enabled: true
agent:
  enabled: true
