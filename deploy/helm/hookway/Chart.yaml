apiVersion: v2
name: hookway
description: A sidecar injector, cluster DNS, and the agents and gateway that let an API server reach its own cluster
type: application
version: 0.1.0
appVersion: 0.1.0
# This is the oldest version that has the preStop sleep action, and the matchConditions that the injector registers.
kubeVersion: ">=1.30.0-0"
