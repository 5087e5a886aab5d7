# Everything that Hookway may do: on control-plane hosts as `hookway-host` or the user `hookway`, and as an agent.
# `hookway install host` applies this.
apiVersion: v1
kind: Namespace
metadata:
  name: hookway-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hookway-host
  namespace: hookway-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hookway
rules:
  # The dns and proxy roles.
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # The proxy role: what the API server calls, and telling a Service's owner of a refusal.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # DNS watches pods only where it meets addresses that are not private.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    verbs: [list, watch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list, watch]
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    verbs: [list, watch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  # Checking the token of an agent that runs in a pod.
  - nonResourceURLs: [/openid/v1/jwks]
    verbs: [get]
  # The injector: namespaces' default sidecars.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  # The injector's registration. RBAC cannot limit `create` by name.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    verbs: [create]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [hookway-injector]
    verbs: [update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hookway
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: hookway}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: hookway}
  - {kind: ServiceAccount, name: hookway-host, namespace: hookway-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: hookway
  namespace: hookway-system
rules:
  - apiGroups: [""]
    resources: [configmaps, secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [hookway-ca, hookway-egress-ca]
    verbs: [get, list, update, watch]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [hookway-roots]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, delete, list, patch, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: hookway
  namespace: hookway-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hookway}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: hookway}
  - {kind: ServiceAccount, name: hookway-host, namespace: hookway-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: hookway
  namespace: kube-system
rules:
  # The CA of kubelets' client certificates.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [extension-apiserver-authentication]
    verbs: [list, watch]
  # Each API server keeps a Lease here. The injector fails closed once every one has an injector beside it, and
  # the shield is applied once every one has a gateway.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: hookway
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hookway}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: hookway}
  - {kind: ServiceAccount, name: hookway-host, namespace: hookway-system}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hookway-agent
  namespace: hookway-system
---
# Agents find the gateways, and the roots to check them against.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: hookway-agent
  namespace: hookway-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [hookway-roots]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: hookway-agent
  namespace: hookway-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hookway-agent}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
  - {kind: ServiceAccount, name: hookway-agent, namespace: hookway-system}
