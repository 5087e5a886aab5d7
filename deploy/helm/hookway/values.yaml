# Everything is off here. Each file in uses/ turns one use on, and they can be combined.

image:
  # The image is not published. This is the name that `make image` gives it.
  repository: localhost/hookway
  # Empty is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of Secrets.
  pullSecrets: []

clusterDomain: cluster.local
logLevel: info
logFormat: text

# The Deployment, which runs the injector, DNS and the gateway.
server:
  replicas: 2
  # How long a stopping pod goes on serving, while Services stop sending to it.
  stopDelaySeconds: 5
  extraArgs: []
  # Enough for all three roles with every shared bound reached.
  # docs/reference/limits.md gives the parts, and how to size a limit.
  resources:
    requests: {cpu: 20m, memory: 288Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

injector:
  enabled: false
  # Sidecar definitions for every namespace: any key, and the definition as text.
  sidecars: {}
  # What templates in definitions see as `values`.
  values: {}
  # Namespaces, which must exist, whose ConfigMaps may define sidecars for their own pods. Or ["*"].
  teamNamespaces: []

dns:
  enabled: false
  # The address to give kubelets as clusterDNS. Empty lets the cluster choose.
  clusterIP: ""
  # Each is [ZONE=]IP[:PORT]. With none, the node's resolvers are used.
  upstreams: []

gateway:
  enabled: false
  # auto, tunnel or direct.
  route: auto
  # Further names and addresses that clients call the egress listener by.
  names: []
  service:
    type: ClusterIP
    annotations: {}

# The DaemonSet.
agent:
  enabled: false
  # On each node's loopback. A control-plane host's own Hookway has 15020.
  adminPort: 15021
  extraArgs: []
  # Enough for a full --tunnel-buffer. An agent with `--tunnel-buffer=16` in extraArgs needs 56Mi.
  resources:
    requests: {cpu: 10m, memory: 128Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical

# A second Deployment, on the nodes' own network. `helm uninstall` keeps it, and `hookway uninstall --relay` removes it.
relay:
  enabled: false
  # At most one on each node. A Service that is called on two ports needs four, so that each port has a spare.
  replicas: 2
  # The one port that the control plane must reach on the nodes.
  port: 15444
  # Relay every webhook's Service that has a selector, and is not annotated hookway.dev/relay: "false".
  all: false
  # The control plane's ranges. Empty admits every source.
  sourceRanges: []
  # On each node's loopback.
  adminPort: 15022
  extraArgs: []
  resources:
    requests: {cpu: 20m, memory: 64Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: system-cluster-critical
