# Every component is off by default. Each file in uses/ turns one on, and the files can be combined.

image:
  # The image is not published. This is the name that `make image` gives it.
  repository: localhost/hookway
  # If this is empty, the tag is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of the Secrets that hold the registry's credentials.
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
  # The memory request is enough for all three roles with every shared buffer and cache full.
  # docs/reference/limits.md explains the figure, and how to choose a limit.
  resources:
    requests: {cpu: 20m, memory: 288Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

injector:
  enabled: false
  # Sidecar definitions that pods in every namespace can use. A key is any name, and its value the definition as text.
  sidecars: {}
  # What templates in definitions see as `values`.
  values: {}
  # The namespaces whose ConfigMaps may define sidecars for their own pods. Each must exist. ["*"] means all of them.
  teamNamespaces: []

dns:
  enabled: false
  # The address to give kubelets as clusterDNS. If it is empty, the cluster chooses one.
  clusterIP: ""
  # The resolvers for names outside the cluster, each as [ZONE=]IP[:PORT] or [ZONE=]tls://[NAME@]IP[:PORT]. If there
  # are none, the node's are used.
  upstreams: []
  # The root certificates of the upstreams over TLS, in PEM. The image has none of its own.
  upstreamCA: ""
  # Static names, in the format of /etc/hosts. A change reaches the running pods when the kubelet updates their volume.
  hosts: ""
  # Names that get a Service's records, each as app.example=web.shop.svc or *.example=*.shop.svc.
  rewrites: []
  # The ranges that may look up names outside the cluster. If there are none, private ranges, pods and nodes may.
  allow: []
  # Whether a name such as 1-2-3-4.NAMESPACE.pod resolves to the address that it spells.
  podRecords: false
  # Whether to log every query.
  queryLog: false

gateway:
  enabled: false
  # How the gateway reaches pods: `direct`, through an agent (`tunnel`), or by whichever works (`auto`).
  route: auto
  # Further names and addresses that clients call the egress listener by.
  names: []
  service:
    type: ClusterIP
    annotations: {}

# The DaemonSet of agents, which connect to the gateways and dial pods for them.
agent:
  enabled: false
  # The admin port, on each node's loopback address. It is not 15020, which a control-plane host's own Hookway uses.
  adminPort: 15021
  # Let the agents shield Services that are annotated hookway.dev/shield: "true". They then run as root with NET_ADMIN,
  # and no other capability. See docs/guides/shield.md.
  shield: false
  extraArgs: []
  # Environment variables, as in a container's `env`. HTTPS_PROXY and NO_PROXY apply to the tunnel too.
  extraEnv: []
  # The memory request is enough for a full --tunnel-buffer. With `--tunnel-buffer=16` in extraArgs, 56Mi is enough.
  resources:
    requests: {cpu: 10m, memory: 128Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical

# The relay, which is a second Deployment on the nodes' own network. Webhooks depend on it, so `helm uninstall` keeps
# it. `hookway uninstall --relay` restores the webhooks and removes it.
relay:
  enabled: false
  # Each node runs at most one replica. A Service that is called on two ports needs four, so that each port has a spare.
  replicas: 2
  # The one port that the control plane must reach on the nodes.
  port: 15444
  # Relay every webhook's Service that has a selector, and is not annotated hookway.dev/relay: "false".
  all: false
  # The address ranges of the control plane. If this is empty, every source may connect.
  sourceRanges: []
  # The admin port, on each node's loopback address.
  adminPort: 15022
  extraArgs: []
  resources:
    requests: {cpu: 20m, memory: 64Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: system-cluster-critical
